/*
 * All-reduce, residual and RMSNorm within a team. Ranks take a call's groups in turn: each gets its
 * groups from all, sums them in rank order, and shares the results. Two ranks both sum all instead.
 * One block then normalises each row, in an order that depends only on the row's length.
 *
 * A short call travels as packets, which all blocks help to send and sum. In a long one a block
 * keeps to its own rows, and exchanges flags with the same block of the other ranks.
 */
#pragma once

#include "devkernels/experts/peers.h"

#define GDA_NORM_LOADS 8U /* of a lane's sum that are in flight together */
#define GDA_GROUP_PACKETS (2 * GDA_GROUP_VECTORS)

struct gda_norm_run {
    const struct gda_norm_call *call;
    gda_type type;
    bool packets;
    unsigned held; /* vectors for each lane */
    uint64_t number;
    gda_status status;
};

GDA_DEVICE uint32_t gda_norm_flag(const struct gda_norm_run *run)
{
    return (uint32_t)run->number | 1U << 31;
}

GDA_DEVICE char *gda_window_of(uint32_t rank)
{
    return gda_experts_smem()->norm.windows[rank];
}

GDA_DEVICE char *gda_set_in(const struct gda_norm_run *run, char *window)
{
    return window + run->call->sets_at + run->number % GDA_NORM_SETS * run->call->set_bytes;
}

GDA_DEVICE char *gda_plain_in(const struct gda_norm_run *run, char *window)
{
    return window + run->call->plain_at + run->number % 2 * run->call->half_bytes;
}

GDA_DEVICE uint64_t *gda_packet_in(const struct gda_norm_run *run, char *window, uint32_t packet)
{
    return (uint64_t *)(gda_set_in(run, window) + GDA_NORM_PACKETS_AT) + 2 * (uint64_t)packet;
}

/* A vector's first packet. Its second is in the group's other half, so that accesses coalesce. */
GDA_DEVICE uint32_t gda_packet_of(uint32_t vector)
{
    return 2 * vector - vector % GDA_GROUP_VECTORS;
}

GDA_OUTLINED gda_status gda_await_packet(const gda_dev_comm *comm, const uint64_t *packet,
                                         uint32_t flag, uint32_t source)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;

    while (status == GDA_OK && !gda_packet_has(gda_arch_load_pair(packet), flag))
        status = gda_spin_on_member(&spin, comm, GDA_FUNC_ALL_REDUCE_NORM, (int)source);
    return status;
}

/* The rank that writes a packet here. */
GDA_DEVICE uint32_t gda_writer_of(const struct gda_norm_call *call, uint32_t packet)
{
    uint32_t results = 2 * call->ranks * call->share;

    if (call->one_shot)
        return 1 - (uint32_t)call->comm.rank;
    return packet < results ? packet / (2 * call->share)
                            : (packet - results) / GDA_GROUP_PACKETS % call->ranks;
}

/* Items that are `stride` packets apart. Each is `halves` packets, and only the first are `wanted`.
 */
struct gda_packet_items {
    uint32_t first, stride, wanted;
    unsigned count, halves;
};

/* Polls all the packets together. One that is not wanted gives 0. */
GDA_DEVICE void gda_receive_items(struct gda_norm_run *run, struct gda_packet_items items,
                                  uint64_t *data)
{
    const uint64_t *first = gda_packet_in(run, run->call->window.base, items.first);
    uint32_t flag = gda_norm_flag(run);

    GDA_NO_UNROLL
    for (unsigned polls = 1;; polls++) {
        bool missing = false;
        GDA_EACH_OF (i, items.count * items.halves) {
            struct gda_pair pair = {(uint64_t)flag << 32, (uint64_t)flag << 32};
            if (i / items.halves < items.wanted)
                pair = gda_arch_load_pair(first + 2 * (i / items.halves * items.stride +
                                                       i % items.halves * GDA_GROUP_VECTORS));
            data[i] = gda_packet_data(pair);
            missing |= !gda_packet_has(pair, flag);
        }
        if (GDA_LIKELY(!missing) || run->status != GDA_OK)
            return;
        if (GDA_SLOW_LANES && GDA_LIKELY(polls < GDA_QUICK_SPINS))
            continue;
        GDA_NO_UNROLL
        for (uint32_t i = 0;
             run->status == GDA_OK && i < gda_least(items.wanted, items.count) * items.halves;
             i++) {
            uint32_t at = i / items.halves * items.stride + i % items.halves * GDA_GROUP_VECTORS;
            run->status = gda_await_packet(&run->call->comm, first + 2 * at, flag,
                                           gda_writer_of(run->call, items.first + at));
        }
    }
}

/* Tells the same block of every rank that this one has written, and waits for theirs. */
GDA_DEVICE bool gda_norm_barrier(struct gda_norm_run *run, unsigned stage)
{
    const struct gda_norm_call *call = run->call;
    uint64_t at = call->flags_at + sizeof(uint64_t) * gda_block_index() * call->ranks;
    uint64_t value = 2 * run->number + stage;

    gda_sync(gda_block());
    /* Pairs with the acquire below. */
    GDA_EACH (peer, 0, call->ranks)
        gda_arch_store_release(
            (uint64_t *)(gda_set_in(run, gda_window_of(peer)) + at) + call->comm.rank, value);
    GDA_EACH (peer, 0, call->ranks) {
        const uint64_t *flag = (const uint64_t *)(gda_set_in(run, call->window.base) + at) + peer;
        struct gda_spin spin = {0, 0};
        while (run->status == GDA_OK && gda_arch_load_acquire(flag) < value)
            run->status =
                gda_spin_on_member(&spin, &call->comm, GDA_FUNC_ALL_REDUCE_NORM, (int)peer);
    }
    return gda_block_succeeds(&call->comm, run->status);
}

GDA_DEVICE void gda_norm_scatter(const struct gda_norm_run *run, uint32_t begin, uint32_t end)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank;

    GDA_NO_UNROLL
    for (; begin < end; begin += run->held * gda_block().size) {
        struct gda_vector held[GDA_HELD];
        GDA_EACH_OF (i, run->held)
            held[i] =
                gda_vector_load(call->send, begin + gda_held_at(i), begin + gda_held_at(i) < end);
        GDA_EACH_OF (i, run->held) {
            uint32_t at = begin + gda_held_at(i), group = at / GDA_GROUP_VECTORS;
            if (at >= end)
                continue;
            uint32_t turn = gda_divide(group, call->per_rank);
            char *theirs = gda_window_of(call->one_shot ? 1 - self : group - turn * call->ranks);
            if (!call->one_shot)
                at = self * call->share + turn * GDA_GROUP_VECTORS + at % GDA_GROUP_VECTORS;
            if (!run->packets)
                gda_vector_store(gda_plain_in(run, theirs), at, held[i]);
            GDA_EACH_OF (half, run->packets ? 2U : 0U)
                gda_packet_store(
                    gda_packet_in(run, theirs, gda_packet_of(at) + half * GDA_GROUP_VECTORS),
                    held[i].words[2 * half] | (uint64_t)held[i].words[2 * half + 1] << 32,
                    gda_norm_flag(run));
        }
    }
}

/* The groups of this rank before that one. */
GDA_DEVICE uint32_t gda_owned_before(const struct gda_norm_call *call, uint32_t group)
{
    return gda_divide(group + call->ranks - 1 - (uint32_t)call->comm.rank, call->per_rank);
}

GDA_DEVICE struct gda_vector gda_vector_from(uint64_t low, uint64_t high)
{
    struct gda_vector vector = {
        {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
    return vector;
}

/* Sums this rank's groups between those two. A lane takes a packet, whose result goes to every
 * rank, or a plain vector, whose result stays here. */
GDA_DEVICE void gda_norm_reduce(struct gda_norm_run *run, uint32_t begin, uint32_t end)
{
    const struct gda_norm_call *call = run->call;
    const uint32_t units = run->packets ? GDA_GROUP_PACKETS : GDA_GROUP_VECTORS;
    uint32_t ranks = call->ranks, share = run->packets ? 2 * call->share : call->share;

    GDA_EACH (owned, gda_owned_before(call, begin) * units, gda_owned_before(call, end) * units) {
        struct gda_values sum = {{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
        GDA_NO_UNROLL
        for (uint32_t rank = 0; rank < ranks; rank += GDA_NORM_LOADS) {
            struct gda_packet_items items = {rank * share + owned, share, ranks - rank,
                                             GDA_NORM_LOADS, 1};
            struct gda_vector parts[GDA_NORM_LOADS];
            uint64_t data[GDA_NORM_LOADS];
            if (run->packets)
                gda_receive_items(run, items, data);
            GDA_EACH_OF (i, GDA_NORM_LOADS)
                parts[i] = run->packets
                               ? gda_vector_from(data[i], 0)
                               : gda_vector_load(gda_plain_in(run, call->window.base),
                                                 items.first + i * share, i < items.wanted);
            GDA_EACH_OF (i, GDA_NORM_LOADS)
                if (i < items.wanted)
                    gda_values_add(&sum, gda_values_of(run->type, parts[i]));
        }
        struct gda_vector result = gda_vector_of(run->type, sum);
        uint32_t at = ranks * share + (owned / units * ranks + (uint32_t)call->comm.rank) * units +
                      owned % units;
        if (!run->packets)
            gda_vector_store(gda_plain_in(run, call->window.base), at, result);
        else if (run->status == GDA_OK)
            for (uint32_t rank = 0; rank < ranks; rank++)
                gda_packet_store(gda_packet_in(run, gda_window_of(rank), at),
                                 result.words[0] | (uint64_t)result.words[1] << 32,
                                 gda_norm_flag(run));
    }
}

/* Gets the sums of the held vectors, or in a one-shot the other rank's. */
GDA_DEVICE void gda_norm_gather(struct gda_norm_run *run, uint32_t base, uint32_t end,
                                struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    uint32_t skip = call->one_shot ? 0 : call->ranks * call->share;

    if (run->packets) {
        uint32_t first = base + gda_held_at(0), apart = gda_held_at(1) - gda_held_at(0);
        struct gda_packet_items items = {gda_packet_of(skip + first), gda_packet_of(apart), 0,
                                         run->held, 2};
        uint64_t data[2 * GDA_HELD];
        GDA_EACH_OF (i, run->held)
            items.wanted += base + gda_held_at(i) < end;
        gda_receive_items(run, items, data);
        GDA_EACH_OF (i, run->held)
            held[i] = gda_vector_from(data[2 * i], data[2 * i + 1]);
        return;
    }
    GDA_EACH_OF (i, run->held) {
        uint32_t at = base + gda_held_at(i), group = at / GDA_GROUP_VECTORS;
        char *window = call->one_shot
                           ? call->window.base
                           : gda_window_of(group - gda_divide(group, call->per_rank) * call->ranks);
        held[i] =
            gda_vector_load(gda_plain_in(run, window), skip + at, at < end && call->ranks > 1);
    }
}

GDA_DEVICE struct gda_vector gda_vector_sum(gda_type type, struct gda_vector a, struct gda_vector b)
{
    struct gda_values sum = gda_values_of(type, a);

    gda_values_add(&sum, gda_values_of(type, b));
    return gda_vector_of(type, sum);
}

/* Adds the residual to the held vectors' sums, and notes each group's sum of squares. */
GDA_DEVICE void gda_norm_add(struct gda_norm_run *run, uint32_t base, uint32_t end, float *squares,
                             struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    struct gda_vector own[GDA_HELD], residuals[GDA_HELD];
    float sums[GDA_HELD];

    GDA_EACH_OF (i, run->held) {
        uint32_t at = base + gda_held_at(i);
        own[i] = gda_vector_load(call->send, at, at < end && call->one_shot);
        residuals[i] = gda_vector_load(call->residual, at, at < end && call->residual);
    }
    gda_norm_gather(run, base, end, held);
    if (call->one_shot)
        GDA_EACH_OF (i, run->held)
            held[i] = call->ranks > 1 ? gda_vector_sum(run->type, own[i], held[i]) : own[i];
    if (call->residual)
        GDA_EACH_OF (i, run->held)
            held[i] = gda_vector_sum(run->type, held[i], residuals[i]);
    GDA_EACH_OF (i, run->held) {
        struct gda_values values = gda_values_of(run->type, held[i]);
        if (base + gda_held_at(i) < end)
            gda_vector_store(call->recv_residual, base + gda_held_at(i), held[i]);
        sums[i] = values.at[0] * values.at[0];
        GDA_EACH_OF (j, 7)
            sums[i] += values.at[j + 1] * values.at[j + 1];
    }
    gda_fold_groups(sums, run->held, GDA_SUM);
    GDA_EACH_OF (i, run->held)
        if (base + gda_held_at(i) < end && gda_held_at(i) % GDA_GROUP_VECTORS == 0)
            squares[gda_held_at(i) / GDA_GROUP_VECTORS] = sums[i];
}

GDA_DEVICE void gda_norm_load_gammas(const struct gda_norm_run *run, uint32_t base,
                                     struct gda_vector *gammas)
{
    const struct gda_norm_call *call = run->call;

    GDA_EACH_OF (i, run->held) {
        uint32_t at = base + gda_held_at(i);
        gammas[i] = gda_vector_load(call->gamma,
                                    at - gda_divide(at, call->per_row) * (call->hidden / 8), true);
    }
}

GDA_DEVICE void gda_norm_store_fp8(const struct gda_norm_run *run, uint32_t base, uint32_t end,
                                   const struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    float magnitudes[GDA_HELD];

    GDA_EACH_OF (i, run->held)
        magnitudes[i] =
            gda_float_of(gda_small_decode(run->type, gda_magnitude_of(run->type, &held[i], 1)));
    gda_fold_groups(magnitudes, run->held, GDA_MAX);
    GDA_EACH_OF (i, run->held) {
        uint32_t at = base + gda_held_at(i);
        struct gda_scale scale = gda_scale_for(magnitudes[i], false);
        if (at >= end)
            continue;
        ((gda_any_word *)call->recv)[at] = gda_fp8_of(
            gda_values_of(run->type, held[i]), call->scale ? 1 / *call->scale : scale.factor);
        if (call->recv_scales && at % GDA_GROUP_VECTORS == 0)
            call->recv_scales[at / GDA_GROUP_VECTORS] = scale.scale;
    }
}

GDA_DEVICE void gda_norm_scale(const struct gda_norm_run *run, uint32_t base, uint32_t end,
                               uint32_t first_row, struct gda_vector *held,
                               const struct gda_vector *gammas)
{
    const struct gda_norm_call *call = run->call;

    GDA_EACH_OF (i, run->held) {
        uint32_t row = gda_divide(gda_least(base + gda_held_at(i), end - 1), call->per_row);
        struct gda_values gamma = gda_values_of(run->type, gammas[i]);
        struct gda_values values = gda_values_times(
            gda_values_of(run->type, held[i]), gda_experts_smem()->norm.factors[row - first_row]);
        GDA_EACH_OF (j, 8)
            values.at[j] *= gamma.at[j] + call->gamma_bias;
        held[i] = gda_vector_of(run->type, values);
    }
    if (GDA_UNLIKELY(call->scale || call->recv_scales)) {
        gda_norm_store_fp8(run, base, end, held);
        return;
    }
    GDA_EACH_OF (i, run->held)
        if (base + gda_held_at(i) < end)
            gda_vector_store(call->recv, base + gda_held_at(i), held[i]);
}

GDA_DEVICE float gda_norm_factor(const struct gda_norm_call *call, const float *squares)
{
    uint32_t groups = call->hidden / GDA_SCALE_VALUES, group = 0;
    float sums[4] = {0, 0, 0, 0};

    GDA_NO_UNROLL
    for (; group + 32 <= groups; group += 32)
        GDA_EACH_OF (i, 32)
            sums[i % 4] += squares[group + i];
    GDA_NO_UNROLL
    for (; group < groups; group += 4)
        GDA_EACH_OF (i, 4)
            sums[i] += group + i < groups ? squares[group + i] : 0;
    return 1 / gda_square_root((sums[0] + sums[1] + (sums[2] + sums[3])) / (float)call->hidden +
                               call->epsilon);
}

/* Normalises rows whose groups fit shared memory. The second pass goes backwards, so it starts with
 * the vectors that the lanes still hold. */
GDA_DEVICE void gda_norm_rows(struct gda_norm_run *run, uint32_t first_row, uint32_t rows)
{
    const struct gda_norm_call *call = run->call;
    union gda_experts_smem *smem = gda_experts_smem();
    uint32_t groups = call->hidden / GDA_SCALE_VALUES, step = run->held * gda_block().size;
    uint32_t begin = first_row * (call->hidden / 8), end = begin + rows * (call->hidden / 8);
    uint32_t base = begin;
    struct gda_vector held[GDA_HELD], gammas[GDA_HELD];

    GDA_NO_UNROLL
    for (;; base += step) {
        gda_norm_add(run, base, end, smem->norm.squares + (base - begin) / GDA_GROUP_VECTORS, held);
        if (end - base <= step)
            break;
    }
    gda_norm_load_gammas(run, base, gammas);
    gda_sync(gda_block());
    GDA_EACH (row, 0, rows)
        smem->norm.factors[row] = gda_norm_factor(call, smem->norm.squares + row * groups);
    gda_sync(gda_block());
    GDA_NO_UNROLL
    for (;;) {
        gda_norm_scale(run, base, end, first_row, held, gammas);
        if (base == begin)
            break;
        base -= step;
        GDA_EACH_OF (i, run->held)
            held[i] = gda_vector_load(call->recv_residual, base + gda_held_at(i), true);
        gda_norm_load_gammas(run, base, gammas);
    }
}

/* Each rank compares its call with the one before it. The lane also clears one packet of the set
 * that is out of use, so that none outlasts the flags' range. */
GDA_DEVICE void gda_norm_sign(struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank, before = (self ? self : call->ranks) - 1;
    uint64_t *own = (uint64_t *)gda_set_in(run, call->window.base);
    char *unused =
        call->window.base + call->sets_at + (run->number - 1) % GDA_NORM_SETS * call->set_bytes;

    gda_packet_store(
        (uint64_t *)gda_set_in(run, gda_window_of(self + 1 < call->ranks ? self + 1 : 0)),
        call->signature, gda_norm_flag(run));
    gda_packet_store((uint64_t *)unused +
                         2 * (size_t)((uint32_t)(run->number / GDA_NORM_SETS) % call->packets),
                     0, 0);
    run->status = gda_await_packet(&call->comm, own, gda_norm_flag(run), before);
    uint64_t differs = gda_packet_data(gda_arch_load_pair(own)) ^ call->signature;
    if (run->status == GDA_OK && differs)
        run->status =
            gda_raise(&call->comm, GDA_FAULT(GDA_ERR_MISMATCH, GDA_FUNC_ALL_REDUCE_NORM,
                                             differs & 1 ? GDA_MISMATCH_TYPE : GDA_MISMATCH_COUNT,
                                             self, before));
}

/* Returns false after a fault. */
GDA_DEVICE bool gda_norm_exchange(struct gda_norm_run *run, uint32_t row, uint32_t end_row)
{
    const struct gda_norm_call *call = run->call;
    uint32_t block = gda_block_index(), groups = call->hidden / GDA_SCALE_VALUES;
    /* A one-shot's results need not wait for this rank's data, which they may overwrite. */
    bool spreads = run->packets && !call->one_shot;
    uint32_t begin = spreads ? gda_share_start(call->tokens * groups, block) : row * groups;
    uint32_t end = spreads ? gda_share_start(call->tokens * groups, block + 1) : end_row * groups;

    gda_norm_scatter(run, begin * GDA_GROUP_VECTORS, end * GDA_GROUP_VECTORS);
    if (block == 0 && gda_block().rank == gda_block().size - 1)
        gda_norm_sign(run);
    if (!run->packets && !gda_norm_barrier(run, 0))
        return false;
    if (call->one_shot)
        return true;
    gda_norm_reduce(run, begin, end);
    return run->packets || gda_norm_barrier(run, 1);
}

/* What comes before it waits for the stream reads only what never changes. */
GDA_DEVICE void gda_all_reduce_norm_run(const struct gda_norm_call *call, gda_type type,
                                        bool packets)
{
    struct gda_norm_run run = {call, type, packets, GDA_HELD_IF(packets), 0, GDA_OK};
    uint64_t *calls = (uint64_t *)call->window.base + gda_block_index();
    uint32_t row = gda_share_start(call->tokens, gda_block_index());
    uint32_t end_row = gda_share_start(call->tokens, gda_block_index() + 1);

    GDA_EACH (peer, 0, call->ranks)
        gda_experts_smem()->norm.windows[peer] = call->window.extents[peer].base;
    gda_sync(gda_block());
    gda_arch_await_stream();
    run.number = *calls + 1;
    if (call->ranks > 1 && !gda_norm_exchange(&run, row, end_row))
        return;
    GDA_NO_UNROLL
    for (; row < end_row; row += call->rows_at_once)
        gda_norm_rows(&run, row, gda_least(end_row - row, call->rows_at_once));
    if (gda_block_succeeds(&call->comm, run.status) && gda_block().rank == 0)
        *calls = run.number;
}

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

struct gda_norm_run {
    const struct gda_norm_call *call;
    gda_type type;
    bool packets;
    uint64_t number;
    uint32_t flag;
    char *set; /* this rank's */
    gda_status status;
};

GDA_DEVICE char *gda_set_of(uint32_t rank)
{
    return gda_experts_smem()->norm.sets[rank];
}

/* A vector is two packets. Those of a group lie in two runs, so that a warp's accesses coalesce. */
GDA_DEVICE uint64_t *gda_packets_at(char *set, uint32_t index)
{
    return (uint64_t *)(set + GDA_NORM_PACKETS_AT) + 2 * (2 * index - index % GDA_GROUP_VECTORS);
}

GDA_DEVICE void gda_norm_store(const struct gda_norm_run *run, char *set, uint32_t index,
                               struct gda_vector vector)
{
    if (!run->packets) {
        gda_vector_store(set + run->call->plain_at, index, vector);
        return;
    }
    GDA_EACH_OF (i, 2)
        gda_packet_store(gda_packets_at(set, index) + 2 * GDA_GROUP_VECTORS * i,
                         vector.words[2 * i] | (uint64_t)vector.words[2 * i + 1] << 32, run->flag);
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

/* Where a vector is read. It is left as 0 unless it is `wanted`. */
struct gda_norm_source {
    uint32_t index, rank; /* that wrote it */
    bool wanted;
};

/* Loads `count` vectors together. Plain ones lie with their writers if `remote`, and else here. */
GDA_DEVICE void gda_norm_load(struct gda_norm_run *run, const struct gda_norm_source *sources,
                              unsigned count, bool remote, struct gda_vector *vectors)
{
    if (!run->packets) {
        GDA_EACH_OF (i, count)
            vectors[i] = gda_vector_load(
                (remote && sources[i].wanted ? gda_set_of(sources[i].rank) : run->set) +
                    run->call->plain_at,
                sources[i].index, sources[i].wanted);
        return;
    }
    GDA_NO_UNROLL
    for (unsigned polls = 1;; polls++) {
        const uint64_t *missing = NULL;
        uint32_t rank = 0;
        GDA_EACH_OF (i, 2 * count) {
            const uint64_t *packet =
                gda_packets_at(run->set, sources[i / 2].index) + 2 * GDA_GROUP_VECTORS * (i % 2);
            struct gda_pair pair = {(uint64_t)run->flag << 32, (uint64_t)run->flag << 32};
            if (sources[i / 2].wanted)
                pair = gda_arch_load_pair(packet);
            vectors[i / 2].words[i % 2 * 2] = (uint32_t)pair.low;
            vectors[i / 2].words[i % 2 * 2 + 1] = (uint32_t)pair.high;
            bool late = !gda_packet_has(pair, run->flag);
            missing = late ? packet : missing;
            rank = late ? sources[i / 2].rank : rank;
        }
        if (GDA_LIKELY(!missing) || run->status != GDA_OK)
            return;
        if (!GDA_SLOW_LANES || polls >= GDA_QUICK_SPINS)
            run->status = gda_await_packet(&run->call->comm, missing, run->flag, rank);
    }
}

/* Tells the same block of every rank that this one has written, and waits for theirs. */
GDA_DEVICE bool gda_norm_barrier(struct gda_norm_run *run, unsigned stage)
{
    const struct gda_norm_call *call = run->call;
    uint64_t first = (uint64_t)gda_block_index() * call->ranks, value = 2 * run->number + stage;

    gda_sync(gda_block());
    /* Pairs with the acquire below. */
    GDA_EACH (peer, 0, call->ranks)
        gda_arch_store_release(
            (uint64_t *)(gda_set_of(peer) + call->flags_at) + first + call->comm.rank, value);
    GDA_EACH (peer, 0, call->ranks) {
        const uint64_t *flag = (const uint64_t *)(run->set + call->flags_at) + first + peer;
        struct gda_spin spin = {0, 0};
        while (run->status == GDA_OK && gda_arch_load_acquire(flag) < value)
            run->status =
                gda_spin_on_member(&spin, &call->comm, GDA_FUNC_ALL_REDUCE_NORM, (int)peer);
    }
    return gda_block_succeeds(&call->comm, run->status);
}

GDA_DEVICE uint32_t gda_owner_of(const struct gda_norm_call *call, uint32_t at)
{
    return at / GDA_GROUP_VECTORS % call->ranks;
}

/* A vector's number among those of its owner. */
GDA_DEVICE uint32_t gda_owned_at(const struct gda_norm_call *call, uint32_t at)
{
    return at / GDA_GROUP_VECTORS / call->ranks * GDA_GROUP_VECTORS + at % GDA_GROUP_VECTORS;
}

GDA_DEVICE void gda_norm_scatter(struct gda_norm_run *run, uint32_t begin, uint32_t end)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank;

    GDA_NO_UNROLL
    for (; begin < end; begin += GDA_HELD * gda_block().size) {
        struct gda_vector held[GDA_HELD];
        GDA_EACH_OF (i, GDA_HELD)
            held[i] =
                gda_vector_load(call->send, begin + gda_held_at(i), begin + gda_held_at(i) < end);
        GDA_EACH_OF (i, GDA_HELD) {
            uint32_t at = begin + gda_held_at(i);
            if (at < end)
                gda_norm_store(run, gda_set_of(call->one_shot ? 1 - self : gda_owner_of(call, at)),
                               call->one_shot ? at : self * call->share + gda_owned_at(call, at),
                               held[i]);
        }
    }
}

/* The groups of this rank before that vector, in vectors. */
GDA_DEVICE uint32_t gda_owned_before(const struct gda_norm_call *call, uint32_t at)
{
    return (at / GDA_GROUP_VECTORS + call->ranks - 1 - (uint32_t)call->comm.rank) / call->ranks *
           GDA_GROUP_VECTORS;
}

/* Sums this rank's vectors between those two. Packets go to every rank, and plain results stay. */
GDA_DEVICE void gda_norm_reduce(struct gda_norm_run *run, uint32_t begin, uint32_t end)
{
    const struct gda_norm_call *call = run->call;
    uint32_t ranks = call->ranks;

    GDA_EACH (owned, gda_owned_before(call, begin), gda_owned_before(call, end)) {
        struct gda_values sum = {{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
        GDA_NO_UNROLL
        for (uint32_t rank = 0; rank < ranks; rank += GDA_NORM_LOADS) {
            struct gda_norm_source sources[GDA_NORM_LOADS];
            struct gda_vector parts[GDA_NORM_LOADS];
            GDA_EACH_OF (i, GDA_NORM_LOADS) {
                struct gda_norm_source source = {(rank + i) * call->share + owned, rank + i,
                                                 rank + i < ranks};
                sources[i] = source;
            }
            gda_norm_load(run, sources, GDA_NORM_LOADS, false, parts);
            GDA_EACH_OF (i, GDA_NORM_LOADS)
                if (rank + i < ranks)
                    gda_values_add(&sum, gda_values_of(run->type, parts[i]));
        }
        struct gda_vector result = gda_vector_of(run->type, sum);
        uint32_t at = (ranks + (uint32_t)call->comm.rank) * call->share + owned;
        GDA_NO_UNROLL
        for (uint32_t rank = 0; run->status == GDA_OK && rank < (run->packets ? ranks : 1); rank++)
            gda_norm_store(run, run->packets ? gda_set_of(rank) : run->set, at, result);
    }
}

GDA_DEVICE struct gda_vector gda_vector_sum(gda_type type, struct gda_vector a, struct gda_vector b)
{
    struct gda_values sum = gda_values_of(type, a);

    gda_values_add(&sum, gda_values_of(type, b));
    return gda_vector_of(type, sum);
}

/* Gets the held vectors' sums, adds the residual, and notes each group's sum of squares. */
GDA_DEVICE void gda_norm_add(struct gda_norm_run *run, uint32_t base, uint32_t end, float *squares,
                             struct gda_vector held[GDA_HELD])
{
    const struct gda_norm_call *call = run->call;
    struct gda_norm_source sources[GDA_HELD];
    struct gda_vector own[GDA_HELD], residuals[GDA_HELD];
    float sums[GDA_HELD];

    GDA_EACH_OF (i, GDA_HELD) {
        uint32_t at = base + gda_held_at(i), owner = gda_owner_of(call, at);
        struct gda_norm_source source = {
            call->one_shot ? at : (call->ranks + owner) * call->share + gda_owned_at(call, at),
            call->one_shot ? 1 - (uint32_t)call->comm.rank : owner, at < end && call->ranks > 1};
        sources[i] = source;
        own[i] = gda_vector_load(call->send, at, at < end && call->one_shot);
        residuals[i] = gda_vector_load(call->residual, at, at < end && call->residual);
    }
    gda_norm_load(run, sources, GDA_HELD, !call->one_shot, held);
    GDA_EACH_OF (i, GDA_HELD) {
        if (call->one_shot)
            held[i] = call->ranks > 1 ? gda_vector_sum(run->type, own[i], held[i]) : own[i];
        if (call->residual)
            held[i] = gda_vector_sum(run->type, held[i], residuals[i]);
        if (base + gda_held_at(i) < end)
            gda_vector_store(call->recv_residual, base + gda_held_at(i), held[i]);
        struct gda_values values = gda_values_of(run->type, held[i]);
        sums[i] = 0;
        GDA_EACH_OF (j, 8)
            sums[i] += values.at[j] * values.at[j];
    }
    gda_fold_groups(sums, GDA_SUM);
    GDA_EACH_OF (i, GDA_HELD)
        if (base + gda_held_at(i) < end && gda_held_at(i) % GDA_GROUP_VECTORS == 0)
            squares[gda_held_at(i) / GDA_GROUP_VECTORS] = sums[i];
}

GDA_DEVICE void gda_norm_load_gammas(const struct gda_norm_call *call, uint32_t base,
                                     struct gda_vector gammas[GDA_HELD])
{
    GDA_EACH_OF (i, GDA_HELD)
        gammas[i] =
            gda_vector_load(call->gamma, (base + gda_held_at(i)) % (call->hidden / 8), true);
}

GDA_DEVICE void gda_norm_scale(const struct gda_norm_run *run, uint32_t base, uint32_t end,
                               uint32_t first_row, struct gda_vector held[GDA_HELD],
                               const struct gda_vector gammas[GDA_HELD])
{
    const struct gda_norm_call *call = run->call;
    float magnitudes[GDA_HELD];

    GDA_EACH_OF (i, GDA_HELD) {
        uint32_t row = gda_least(base + gda_held_at(i), end - 1) / (call->hidden / 8);
        struct gda_values gamma = gda_values_of(run->type, gammas[i]);
        struct gda_values values = gda_values_times(
            gda_values_of(run->type, held[i]), gda_experts_smem()->norm.factors[row - first_row]);
        GDA_EACH_OF (j, 8)
            values.at[j] *= gamma.at[j] + call->gamma_bias;
        held[i] = gda_vector_of(run->type, values);
    }
    if (!call->scale && !call->recv_scales) {
        GDA_EACH_OF (i, GDA_HELD)
            if (base + gda_held_at(i) < end)
                gda_vector_store(call->recv, base + gda_held_at(i), held[i]);
        return;
    }
    GDA_EACH_OF (i, GDA_HELD)
        magnitudes[i] = gda_magnitude_of(run->type, held[i]);
    gda_fold_groups(magnitudes, GDA_MAX);
    GDA_EACH_OF (i, GDA_HELD) {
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

/* Normalises rows whose groups fit shared memory. The second pass goes backwards, so it starts with
 * the vectors that the lanes still hold. */
GDA_DEVICE void gda_norm_rows(struct gda_norm_run *run, uint32_t first_row, uint32_t rows)
{
    const struct gda_norm_call *call = run->call;
    union gda_experts_smem *smem = gda_experts_smem();
    uint32_t groups = call->hidden / GDA_SCALE_VALUES, step = GDA_HELD * gda_block().size;
    uint32_t begin = first_row * (call->hidden / 8), end = begin + rows * (call->hidden / 8);
    uint32_t base = begin;
    struct gda_vector held[GDA_HELD], gammas[GDA_HELD];

    GDA_NO_UNROLL
    for (;; base += step) {
        gda_norm_add(run, base, end, smem->norm.squares + (base - begin) / GDA_GROUP_VECTORS, held);
        if (end - base <= step)
            break;
    }
    gda_norm_load_gammas(call, base, gammas);
    gda_sync(gda_block());
    GDA_EACH (row, 0, rows) {
        float sums[4] = {0, 0, 0, 0};
        for (uint32_t group = 0; group < groups; group += 4)
            GDA_EACH_OF (i, 4)
                sums[i] += group + i < groups ? smem->norm.squares[row * groups + group + i] : 0;
        float mean = (sums[0] + sums[1] + (sums[2] + sums[3])) / (float)call->hidden;
        smem->norm.factors[row] = 1 / gda_square_root(mean + call->epsilon);
    }
    gda_sync(gda_block());
    GDA_NO_UNROLL
    for (;;) {
        gda_norm_scale(run, base, end, first_row, held, gammas);
        if (base == begin)
            break;
        base -= step;
        GDA_EACH_OF (i, GDA_HELD)
            held[i] = gda_vector_load(call->recv_residual, base + gda_held_at(i), true);
        gda_norm_load_gammas(call, base, gammas);
    }
}

/* Each rank compares its call with the one before it. The lane also clears one packet of the set
 * that is out of use, so that none outlasts the flags' range. */
GDA_DEVICE void gda_norm_sign(struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank, before = (self + call->ranks - 1) % call->ranks;
    char *unused = call->window.base + call->sets_at +
                   (run->number + GDA_NORM_SETS - 1) % GDA_NORM_SETS * call->set_bytes;

    gda_packet_store((uint64_t *)gda_set_of((self + 1) % call->ranks), call->signature, run->flag);
    gda_packet_store(
        (uint64_t *)unused + 2 * ((uint32_t)(run->number / GDA_NORM_SETS) % call->packets), 0, 0);
    run->status = gda_await_packet(&call->comm, (uint64_t *)run->set, run->flag, before);
    uint64_t differs = gda_packet_data(gda_arch_load_pair((uint64_t *)run->set)) ^ call->signature;
    if (run->status == GDA_OK && differs)
        run->status =
            gda_raise(&call->comm, GDA_FAULT(GDA_ERR_MISMATCH, GDA_FUNC_ALL_REDUCE_NORM,
                                             differs & 1 ? GDA_MISMATCH_TYPE : GDA_MISMATCH_COUNT,
                                             self, before));
}

/* Takes the next number, and finds every rank's set for it. */
GDA_DEVICE void gda_norm_start(struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    uint64_t *calls = (uint64_t *)call->window.base + gda_block_index();

    run->number = *calls + 1;
    run->flag = (uint32_t)run->number | 1U << 31;
    uint64_t at = call->sets_at + run->number % GDA_NORM_SETS * call->set_bytes;
    run->set = call->window.base + at;
    GDA_EACH (peer, 0, call->ranks)
        gda_experts_smem()->norm.sets[peer] = call->window.extents[peer].base + at;
    gda_sync(gda_block());
    if (gda_block().rank == 0)
        *calls = run->number;
}

GDA_DEVICE void gda_all_reduce_norm_run(const struct gda_norm_call *call, gda_type type,
                                        bool packets)
{
    struct gda_norm_run run = {call, type, packets, 0, 0, call->window.base, GDA_OK};
    uint32_t block = gda_block_index(), groups = call->hidden / GDA_SCALE_VALUES;
    uint32_t row = gda_share_start(call->tokens, block);
    uint32_t end_row = gda_share_start(call->tokens, block + 1);

    if (call->ranks > 1) {
        /* A one-shot's results need not wait for this rank's data, which they may overwrite. */
        bool spreads = packets && !call->one_shot;
        uint32_t begin = spreads ? gda_share_start(call->tokens * groups, block) : row * groups;
        uint32_t end =
            spreads ? gda_share_start(call->tokens * groups, block + 1) : end_row * groups;
        gda_norm_start(&run);
        gda_norm_scatter(&run, begin * GDA_GROUP_VECTORS, end * GDA_GROUP_VECTORS);
        if (block == 0 && gda_block().rank == gda_block().size - 1)
            gda_norm_sign(&run);
        if (!packets && !gda_norm_barrier(&run, 0))
            return;
        if (!call->one_shot)
            gda_norm_reduce(&run, begin * GDA_GROUP_VECTORS, end * GDA_GROUP_VECTORS);
        if (!packets && !call->one_shot && !gda_norm_barrier(&run, 1))
            return;
    }
    GDA_NO_UNROLL
    for (; row < end_row; row += GDA_NORM_GROUPS / groups)
        gda_norm_rows(&run, row, gda_least(end_row - row, GDA_NORM_GROUPS / groups));
    gda_block_succeeds(&call->comm, run.status);
}

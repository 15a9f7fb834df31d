/*
 * All-reduce, residual and RMSNorm within a team. Each rank sums a slice of the call in rank order,
 * and shares the result. In a one-shot every rank sums all instead. One block then normalises each
 * row, in an order that depends only on the row's length.
 *
 * A short call is polled: its words are written as their complements to memory that holds 0, so
 * they need neither flags nor fences. A long one is read where it lies, if that is mapped.
 */
#pragma once

#include "devkernels/experts/grid.h"
#include "devkernels/experts/values.h"

#define GDA_NORM_LOADS 8U /* of a lane's sums that are in flight together */

struct gda_norm_run {
    const struct gda_norm_call *call;
    gda_type type;
    bool polled;
    unsigned held; /* vectors for each lane */
    struct gda_worker worker;
    uint64_t number;
    uint64_t set_at, data_at; /* in the windows; the second is in the set if the call is polled */
    struct gda_pair report;
    gda_status status;
};

GDA_DEVICE char *gda_data_in(const struct gda_norm_run *run, uint32_t rank)
{
    return gda_experts_smem()->norm.windows[rank] + run->data_at;
}

/* Four values of all ones would look absent. They are NaNs, and stay so with one bit less. */
GDA_DEVICE uint64_t gda_polled_word(uint32_t low, uint32_t high)
{
    return (uint64_t)~high << 32 | ((low & high) == UINT32_MAX ? 1 : ~low);
}

GDA_DEVICE void gda_norm_store(const struct gda_norm_run *run, char *data, uint32_t at,
                               struct gda_vector vector)
{
    struct gda_pair pair = {gda_polled_word(vector.words[0], vector.words[1]),
                            gda_polled_word(vector.words[2], vector.words[3])};

    if (run->polled)
        gda_arch_store_pair((uint64_t *)data + 2 * (uint64_t)at, pair);
    else
        gda_vector_store(data, at, vector);
}

GDA_DEVICE void gda_norm_store_at_all(const struct gda_norm_run *run, uint32_t at,
                                      struct gda_vector vector)
{
    GDA_NO_UNROLL
    for (uint32_t rank = 0; rank < run->call->ranks; rank += 4)
        GDA_EACH_OF (i, 4)
            if (rank + i < run->call->ranks)
                gda_norm_store(run, gda_data_in(run, rank + i), at, vector);
}

GDA_DEVICE bool gda_has_arrived(struct gda_pair pair)
{
    return (pair.low != 0) & (pair.high != 0);
}

GDA_OUTLINED gda_status gda_await_pair(const gda_dev_comm *comm, const uint64_t *pair,
                                       uint32_t writer)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;

    while (status == GDA_OK && !gda_has_arrived(gda_arch_load_pair(pair)))
        status = gda_spin_on_member(&spin, comm, GDA_FUNC_ALL_REDUCE_NORM, (int)writer);
    return status;
}

/* What a lane loads at once: vectors that are `step` apart, each from 2 to the `bits` ranks. Only
 * the vectors below `end` and the first `ranks` are wanted. */
struct gda_norm_loads {
    uint32_t first, step, end, ranks;
    unsigned bits;
};

GDA_DEVICE uint32_t gda_vector_of_load(struct gda_norm_loads loads, unsigned i)
{
    return loads.first + (i >> loads.bits) * loads.step;
}

GDA_DEVICE uint32_t gda_rank_of_load(struct gda_norm_loads loads, unsigned i)
{
    return i & ((1U << loads.bits) - 1);
}

GDA_DEVICE bool gda_wants_load(struct gda_norm_loads loads, unsigned i)
{
    return gda_vector_of_load(loads, i) < loads.end && gda_rank_of_load(loads, i) < loads.ranks;
}

/* Polls all together, in the shares from number `share` on. One that is not wanted gives 0. */
GDA_DEVICE void gda_norm_poll(struct gda_norm_run *run, uint32_t share, struct gda_norm_loads loads,
                              unsigned count, struct gda_vector *vectors)
{
    const struct gda_norm_call *call = run->call;
    const uint64_t *data = (const uint64_t *)(call->window.base + run->data_at);

    GDA_NO_UNROLL
    for (unsigned polls = 1;; polls++) {
        bool arrived = true;
        GDA_EACH_OF (i, count) {
            uint32_t at =
                (share + gda_rank_of_load(loads, i)) * call->share + gda_vector_of_load(loads, i);
            struct gda_pair pair = {UINT64_MAX, UINT64_MAX};
            if (gda_wants_load(loads, i))
                pair = gda_arch_load_pair(data + 2 * (uint64_t)at);
            arrived &= gda_has_arrived(pair);
            vectors[i] = gda_vector_from(~pair.low, ~pair.high);
        }
        if (GDA_LIKELY(arrived) || run->status != GDA_OK)
            return;
        if (GDA_SLOW_LANES && GDA_LIKELY(polls < GDA_QUICK_SPINS))
            continue;
        GDA_NO_UNROLL
        for (unsigned i = 0; run->status == GDA_OK && i < count; i++) {
            uint32_t at =
                (share + gda_rank_of_load(loads, i)) * call->share + gda_vector_of_load(loads, i);
            if (gda_wants_load(loads, i))
                run->status = gda_await_pair(&call->comm, data + 2 * (uint64_t)at,
                                             gda_divide(at, call->per_share) % call->ranks);
        }
    }
}

/* No rank may overwrite a flag that is still awaited, so calls of one stage take both in turn. */
GDA_DEVICE struct gda_flags gda_norm_flags(const struct gda_norm_run *run, unsigned stage)
{
    const struct gda_norm_call *call = run->call;
    struct gda_flags flags = {&call->comm,
                              &call->window,
                              call->flags_at +
                                  (call->one_shot ? run->number % 2 : stage) * call->flags_bytes,
                              run->number,
                              call->per_rank,
                              GDA_FUNC_ALL_REDUCE_NORM};
    return flags;
}

/* A header has the call's signature, and where its reader finds this rank's input, if anywhere. */
GDA_DEVICE void gda_norm_send_headers(const struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    struct gda_peer_pointers input = {NULL, 0, 0};

    if (!run->polled)
        input = gda_pointers_now(call->input);
    GDA_EACH (peer, 0, call->ranks) {
        uint64_t *header = (uint64_t *)(gda_experts_smem()->norm.windows[peer] + run->set_at) +
                           2 * (uint32_t)call->comm.rank;
        gda_arch_store(header, call->signature);
        /* With the fence that starts the call, it pairs with the acquire below. */
        gda_publish(header + 1, gda_pointer_at(input, (int)peer) | 1);
    }
}

/* Leaves the offers of these ranks in shared memory. Returns false after a fault. */
GDA_DEVICE bool gda_norm_read_headers(const struct gda_norm_run *run, uint32_t begin, uint32_t end)
{
    const struct gda_norm_call *call = run->call;
    gda_status status = run->status;

    GDA_EACH (peer, begin, end) {
        const uint64_t *header = (const uint64_t *)(call->window.base + run->set_at) + 2 * peer;
        struct gda_pair pair = gda_arch_load_pair(header);
        if (status == GDA_OK && !gda_has_arrived(pair)) {
            status = gda_await_pair(&call->comm, header, peer);
            pair = gda_arch_load_pair(header);
        }
        if (GDA_UNLIKELY(status == GDA_OK && pair.low != call->signature))
            status = gda_raise(
                &call->comm,
                GDA_FAULT(GDA_ERR_MISMATCH, GDA_FUNC_ALL_REDUCE_NORM,
                          (pair.low ^ call->signature) & 1 ? GDA_MISMATCH_TYPE : GDA_MISMATCH_COUNT,
                          call->comm.rank, peer));
        if (!run->polled)
            gda_observe(header + 1);
        gda_experts_smem()->offers[peer].rows = (char *)(pair.high & ~UINT64_C(1));
    }
    return gda_block_succeeds(&call->comm, status);
}

/* Writes each vector to the rank that sums it, or in a one-shot to all. One that is not polled has
 * two ranks. */
GDA_DEVICE void gda_norm_scatter(const struct gda_norm_run *run, struct gda_interval span,
                                 struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank;

    GDA_NO_UNROLL
    for (;;) {
        GDA_EACH_OF (i, run->held) {
            uint32_t at = span.begin + gda_place_held(i), owner = gda_divide(at, call->per_share);
            uint32_t to = (self - owner) * call->share + at;
            if (at >= span.end || (!run->polled && !call->one_shot && owner == self))
                continue;
            if (run->polled && call->one_shot)
                gda_norm_store_at_all(run, to, held[i]);
            else
                gda_norm_store(run, gda_data_in(run, call->one_shot ? 1 - self : owner), to,
                               held[i]);
        }
        span.begin += run->held * gda_block().size;
        if (span.begin >= span.end)
            return;
        gda_load_held(call->send, span, run->held, held);
    }
}

GDA_DEVICE const char *gda_norm_staged(const struct gda_norm_run *run, uint32_t rank)
{
    return run->call->window.base + run->data_at + 16 * (uint64_t)rank * run->call->share;
}

/* Where a rank's part of this rank's slice is, in a call that is not polled. */
GDA_DEVICE const char *gda_norm_source(const struct gda_norm_run *run, uint32_t rank)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank;
    const char *input = rank == self ? call->send : gda_experts_smem()->offers[rank].rows;

    return input ? input + 16 * (uint64_t)self * call->share : gda_norm_staged(run, rank);
}

/* Sums this rank's slice. The result goes to every rank if the call is polled, and else stays. */
GDA_DEVICE void gda_norm_reduce(struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    uint32_t ranks = call->ranks, lanes = gda_block().size;
    uint32_t start = (uint32_t)call->comm.rank * call->share;
    uint32_t owned = gda_least(call->share, call->vectors - gda_least(start, call->vectors));
    struct gda_interval span = gda_vectors_of(run->worker, owned);
    unsigned bits = run->polled || ranks > 4 ? 3 : ranks > 2 ? 2 : 1;

    GDA_NO_UNROLL
    for (uint32_t first = span.begin + gda_block().rank; first < span.end;
         first += (GDA_NORM_LOADS >> bits) * lanes) {
        struct gda_values sum = gda_no_values();
        GDA_NO_UNROLL
        for (uint32_t rank = 0; rank < ranks; rank += GDA_NORM_LOADS) {
            struct gda_norm_loads loads = {first, lanes, span.end, ranks - rank, bits};
            struct gda_vector parts[GDA_NORM_LOADS];
            if (run->polled)
                gda_norm_poll(run, rank, loads, GDA_NORM_LOADS, parts);
            GDA_EACH_OF (i, run->polled ? 0 : GDA_NORM_LOADS)
                parts[i] = gda_vector_load(
                    gda_experts_smem()->norm.sources[rank + gda_rank_of_load(loads, i)],
                    gda_vector_of_load(loads, i), gda_wants_load(loads, i));
            GDA_EACH_OF (i, GDA_NORM_LOADS) {
                if (gda_rank_of_load(loads, i) < loads.ranks)
                    gda_values_add(&sum, gda_values_of(run->type, parts[i]));
                if (i % 2 == 0 || gda_rank_of_load(loads, i + 1) || loads.ranks > GDA_NORM_LOADS ||
                    gda_vector_of_load(loads, i) >= span.end || run->status != GDA_OK)
                    continue;
                struct gda_vector result = gda_vector_of(run->type, sum);
                uint32_t at = ranks * call->share + start + gda_vector_of_load(loads, i);
                if (run->polled)
                    gda_norm_store_at_all(run, at, result);
                else
                    gda_norm_store(run, call->window.base + run->data_at, at, result);
                sum = gda_no_values();
            }
        }
    }
}

/* Sums the held vectors of all ranks, in a one-shot. */
GDA_DEVICE void gda_norm_sum_all(struct gda_norm_run *run, struct gda_norm_loads loads,
                                 struct gda_vector *held)
{
    struct gda_vector parts[2 * GDA_HELD];
    struct gda_values sums[GDA_HELD];

    loads.bits = 1;
    loads.ranks = 2;
    if (run->call->ranks == 2) {
        gda_norm_poll(run, 0, loads, 2 * run->held, parts);
        GDA_EACH_OF (i, run->held)
            held[i] = gda_vector_sum(run->type, parts[2 * i], parts[2 * i + 1]);
        return;
    }
    GDA_EACH_OF (i, run->held)
        sums[i] = gda_no_values();
    GDA_NO_UNROLL
    for (uint32_t rank = 0; rank < run->call->ranks; rank += 2) {
        loads.ranks = run->call->ranks - rank;
        gda_norm_poll(run, rank, loads, 2 * run->held, parts);
        GDA_EACH_OF (i, 2 * run->held)
            if (i % 2 == 0 || loads.ranks > 1)
                gda_values_add(&sums[i / 2], gda_values_of(run->type, parts[i]));
    }
    GDA_EACH_OF (i, run->held)
        held[i] = gda_vector_of(run->type, sums[i]);
}

/* Gets the sums of the held vectors. */
GDA_DEVICE void gda_norm_gather(struct gda_norm_run *run, struct gda_interval span,
                                struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    struct gda_norm_loads loads = {span.begin + gda_place_held(0),
                                   gda_place_held(1) - gda_place_held(0), span.end, 1, 0};

    if (run->polled && call->one_shot)
        gda_norm_sum_all(run, loads, held);
    else if (run->polled)
        gda_norm_poll(run, call->ranks, loads, run->held, held);
    GDA_EACH_OF (i, run->polled ? 0 : run->held) {
        uint32_t at = span.begin + gda_place_held(i);
        uint32_t owner = at < span.end ? gda_divide(at, call->per_share) : 0;
        held[i] = gda_vector_load(gda_experts_smem()->norm.results[owner], at, at < span.end);
    }
    if (run->polled || !call->one_shot)
        return;
    struct gda_vector own[GDA_HELD];
    gda_load_held(call->send, span, run->held, own);
    GDA_EACH_OF (i, run->held)
        held[i] = gda_vector_sum(run->type, own[i], held[i]);
}

/* Adds the residual to the held vectors' sums, and notes each group's sum of squares. */
GDA_DEVICE void gda_norm_add(struct gda_norm_run *run, struct gda_interval span, float *squares,
                             struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    struct gda_interval with_residual = {span.begin, call->residual ? span.end : 0};
    struct gda_vector residuals[GDA_HELD];
    float sums[GDA_HELD];

    gda_load_held(call->residual, with_residual, run->held, residuals);
    gda_norm_gather(run, span, held);
    if (call->residual)
        GDA_EACH_OF (i, run->held)
            held[i] = gda_vector_sum(run->type, held[i], residuals[i]);
    GDA_EACH_OF (i, run->held) {
        struct gda_values values = gda_values_of(run->type, held[i]);
        if (span.begin + gda_place_held(i) < span.end)
            gda_vector_store(call->recv_residual, span.begin + gda_place_held(i), held[i]);
        sums[i] = values.at[0] * values.at[0];
        GDA_EACH_OF (j, 7)
            sums[i] += values.at[j + 1] * values.at[j + 1];
    }
    gda_fold_groups(sums, run->held, GDA_SUM);
    GDA_EACH_OF (i, run->held)
        if (span.begin + gda_place_held(i) < span.end && gda_place_held(i) % GDA_GROUP_VECTORS == 0)
            squares[gda_place_held(i) / GDA_GROUP_VECTORS] = sums[i];
}

GDA_DEVICE void gda_norm_load_gammas(const struct gda_norm_run *run, uint32_t base,
                                     struct gda_vector *gammas)
{
    const struct gda_norm_call *call = run->call;

    GDA_EACH_OF (i, run->held) {
        uint32_t at = base + gda_place_held(i);
        gammas[i] = gda_vector_load(call->gamma,
                                    at - gda_divide(at, call->per_row) * (call->hidden / 8), true);
    }
}

GDA_DEVICE void gda_norm_store_fp8(const struct gda_norm_run *run, struct gda_interval span,
                                   const struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    float magnitudes[GDA_HELD];

    GDA_EACH_OF (i, run->held)
        magnitudes[i] =
            gda_float_of(gda_small_decode(run->type, gda_magnitude_of(run->type, &held[i], 1)));
    gda_fold_groups(magnitudes, run->held, GDA_MAX);
    GDA_EACH_OF (i, run->held) {
        uint32_t at = span.begin + gda_place_held(i);
        struct gda_scale scale = gda_scale_for(magnitudes[i], false);
        if (at >= span.end)
            continue;
        ((gda_any_word *)call->recv)[at] = gda_fp8_of(
            gda_values_of(run->type, held[i]), call->scale ? 1 / *call->scale : scale.factor);
        if (call->recv_scales && at % GDA_GROUP_VECTORS == 0)
            call->recv_scales[at / GDA_GROUP_VECTORS] = scale.scale;
    }
}

GDA_DEVICE void gda_norm_scale(const struct gda_norm_run *run, struct gda_interval span,
                               uint32_t first_row, struct gda_vector *held,
                               const struct gda_vector *gammas)
{
    const struct gda_norm_call *call = run->call;

    GDA_EACH_OF (i, run->held) {
        uint32_t row =
            gda_divide(gda_least(span.begin + gda_place_held(i), span.end - 1), call->per_row);
        struct gda_values gamma = gda_values_of(run->type, gammas[i]);
        struct gda_values values = gda_values_times(
            gda_values_of(run->type, held[i]), gda_experts_smem()->norm.factors[row - first_row]);
        GDA_EACH_OF (j, 8)
            values.at[j] *= gamma.at[j] + call->gamma_bias;
        held[i] = gda_vector_of(run->type, values);
    }
    if (GDA_UNLIKELY(call->scale || call->recv_scales)) {
        gda_norm_store_fp8(run, span, held);
        return;
    }
    GDA_EACH_OF (i, run->held)
        if (span.begin + gda_place_held(i) < span.end)
            gda_vector_store(call->recv, span.begin + gda_place_held(i), held[i]);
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
    struct gda_experts_smem *smem = gda_experts_smem();
    uint32_t groups = call->hidden / GDA_SCALE_VALUES, step = run->held * gda_block().size;
    uint32_t begin = first_row * (call->hidden / 8);
    struct gda_interval span = {begin, begin + rows * (call->hidden / 8)};
    struct gda_vector held[GDA_HELD], gammas[GDA_HELD];

    GDA_NO_UNROLL
    for (;; span.begin += step) {
        if (run->polled)
            gda_norm_load_gammas(run, span.begin, gammas);
        gda_norm_add(run, span, smem->norm.squares + (span.begin - begin) / GDA_GROUP_VECTORS,
                     held);
        if (span.end - span.begin <= step)
            break;
    }
    if (!run->polled)
        gda_norm_load_gammas(run, span.begin, gammas);
    gda_sync(gda_block());
    GDA_EACH (row, 0, rows)
        smem->norm.factors[row] = gda_norm_factor(call, smem->norm.squares + row * groups);
    gda_sync(gda_block());
    GDA_NO_UNROLL
    for (;;) {
        gda_norm_scale(run, span, first_row, held, gammas);
        if (span.begin == begin)
            break;
        span.begin -= step;
        gda_load_held(call->recv_residual, span, run->held, held);
        gda_norm_load_gammas(run, span.begin, gammas);
    }
}

/* Clears what the last call polled. No rank writes there before it has this rank's next call. */
GDA_DEVICE void gda_norm_clear(const struct gda_norm_run *run, struct gda_pair last)
{
    const struct gda_norm_call *call = run->call;
    uint64_t *set = (uint64_t *)(call->window.base + call->sets_at +
                                 last.low % GDA_NORM_SETS * call->set_bytes);
    struct gda_interval span = gda_vectors_of(run->worker, (uint32_t)last.high);
    struct gda_pair zero = {0, 0};

    GDA_EACH (at, span.begin, span.end)
        gda_arch_store_pair(set + 2 * at, zero);
}

/* Sends this rank's input, of which `held` is the start, and sums its slice. Returns false after a
 * fault. */
GDA_DEVICE bool gda_norm_exchange(struct gda_norm_run *run, struct gda_pair last,
                                  struct gda_interval span, struct gda_vector *held)
{
    const struct gda_norm_call *call = run->call;
    uint32_t self = (uint32_t)call->comm.rank;
    bool leads = run->worker.index == 0, stages = run->polled || !call->input.views;

    /* Releases the input and the last call's clearing, and acquires the peers' clearing. */
    if (!GDA_KERNEL_END_RELEASES)
        gda_arch_fence();
    if (leads)
        gda_norm_send_headers(run);
    if (!stages && call->input.serial) {
        if (!gda_norm_read_headers(run, self, self + 1))
            return false;
        stages = gda_arch_any(gda_block(), !gda_experts_smem()->offers[self].rows);
    }
    if (stages && !run->polled)
        gda_load_held(call->send, span, run->held, held);
    if (stages)
        gda_norm_scatter(run, span, held);
    if (stages && !run->polled)
        gda_flags_store(gda_norm_flags(run, 0), run->worker, 0, GDA_RELEASE);
    gda_report_start(&call->grid, run->worker, run->report, 1, GDA_FUNC_ALL_REDUCE_NORM);
    gda_norm_clear(run, last);
    if ((leads || !run->polled) && !gda_norm_read_headers(run, 0, call->ranks))
        return false;
    gda_report_idle(&call->grid, run->worker);
    if (!run->polled) {
        GDA_EACH (rank, 0, call->ranks)
            gda_experts_smem()->norm.sources[rank] = gda_norm_source(run, rank);
        if (!gda_flags_await(gda_norm_flags(run, 0), GDA_AWAIT_STAGING))
            return false;
    }
    if (call->one_shot)
        return true;
    gda_norm_reduce(run);
    if (!run->polled)
        gda_flags_store(gda_norm_flags(run, 1), run->worker, 0, GDA_RELEASE);
    return run->polled || gda_flags_await(gda_norm_flags(run, 1), GDA_AWAIT_ALL);
}

GDA_DEVICE void gda_norm_work(struct gda_norm_run *run)
{
    const struct gda_norm_call *call = run->call;
    uint64_t *states = (uint64_t *)call->window.base;
    struct gda_pair last = gda_arch_load_pair(states + 2 * run->worker.index);
    struct gda_interval input = gda_vectors_of(run->worker, call->vectors);
    struct gda_interval rows = gda_share_of(run->worker, call->tokens);
    struct gda_vector held[GDA_HELD];

    run->report = gda_report_load(&call->grid, &call->comm, run->worker);
    if (run->polled)
        gda_load_held(call->send, input, run->held, held);
    run->number = last.low + 1;
    run->set_at = call->sets_at + run->number % GDA_NORM_SETS * call->set_bytes;
    run->data_at = run->polled ? run->set_at + 16 * call->headers
                               : call->plain_at + run->number % 2 * call->half_bytes;
    if (!run->polled) {
        GDA_EACH (rank, 0, call->ranks)
            gda_experts_smem()->norm.results[rank] =
                call->ranks == 1 ? call->send
                : call->one_shot
                    ? gda_norm_staged(run, 1 - (uint32_t)call->comm.rank)
                    : gda_data_in(run, rank) + 16 * (uint64_t)call->ranks * call->share;
        gda_sync(gda_block());
    }
    if (!run->polled && call->ranks == 1)
        gda_report_start(&call->grid, run->worker, run->report, call->comm.size == 1,
                         GDA_FUNC_NONE);
    else if (!gda_norm_exchange(run, last, input, held))
        return;
    GDA_NO_UNROLL
    for (; rows.begin < rows.end; rows.begin += call->rows_at_once)
        gda_norm_rows(run, rows.begin, gda_least(rows.end - rows.begin, call->rows_at_once));
    struct gda_pair next = {run->number, call->polled_vectors};
    if (gda_block_succeeds(&call->comm, run->status) && gda_block().rank == 0)
        GDA_EACH_BLOCK_OF (block, run->worker)
            gda_arch_store_pair(states + 2 * block, next);
}

/* What comes before it waits for the stream reads only what never changes. */
GDA_DEVICE void gda_all_reduce_norm_run(const struct gda_norm_call *call, gda_type type,
                                        bool polled)
{
    struct gda_norm_run run = {call, type,   polled, GDA_HELD_IF(polled), {0, 0}, 0, 0,
                               0,    {0, 0}, GDA_OK};

    GDA_EACH (peer, 0, call->ranks)
        gda_experts_smem()->norm.windows[peer] = call->window.extents[peer].base;
    gda_sync(gda_block());
    gda_arch_await_stream();
    run.worker = gda_worker_enter(&call->grid);
    if (!run.worker.count)
        return;
    gda_norm_work(&run);
    gda_worker_leave(&call->grid);
}

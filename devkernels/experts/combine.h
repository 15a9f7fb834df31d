/* Combine: returns the rows of a dispatch to their tokens' ranks, which sum them. */
#pragma once

#include "devkernels/experts/peers.h"
#include "devkernels/experts/ranges.h"

#define GDA_LANDED UINT32_MAX /* in place of a range's first row, if its rows have been copied */
#define GDA_SUMMED_AT_ONCE 8U

GDA_DEVICE uint32_t gda_weights_of_row(const struct gda_experts_shape *shape)
{
    return shape->by_rank ? shape->top_k : 1;
}

GDA_DEVICE bool gda_within(uint32_t first, uint32_t count, uint32_t limit)
{
    return (uint64_t)first + count <= limit;
}

/* The handle is the caller's memory, so it may hold anything. */
GDA_DEVICE bool gda_rows_fit(const struct gda_combine_call *call, struct gda_row_range range)
{
    return !range.count || (gda_within(range.first, range.count, call->rows) &&
                            gda_within(range.landing, range.count, call->shape.landing_rows) &&
                            gda_within(range.before, range.count, call->shape.pair_rows));
}

/* Whether the rank of their tokens reads its rows where they are. */
GDA_DEVICE bool gda_rows_stay(const struct gda_combine_call *call, struct gda_experts_step step,
                              uint32_t rank)
{
    return call->zero_copy || step.offers ||
           (call->reads_own && rank == (uint32_t)call->shape.comm.rank);
}

/* Copies rows and their weights to a mapped rank's landing rows, or else stages them for a put. */
GDA_DEVICE void gda_return_rows(const struct gda_combine_call *call, struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint32_t *starts = gda_experts_smem()->routing.starts, ranks = (uint32_t)shape->comm.size;
    uint32_t width = gda_weights_of_row(shape), bytes = 2 * shape->hidden;
    uint64_t half = gda_half_at(shape, step);

    GDA_EACH (number, 0, shape->buckets) {
        struct gda_row_range range = gda_ranges_of(call->handle)[number];
        bool wanted = gda_rows_fit(call, range) && !gda_route_to(shape, number % ranks)->masked &&
                      (call->send_weights || !gda_rows_stay(call, step, number % ranks));
        starts[number] = wanted ? range.count : 0;
    }
    gda_prefix_sums(starts, shape->buckets);
    struct gda_interval own_rows = gda_share_of(step.worker, starts[shape->buckets]);
    GDA_EACH_ROW (row, own_rows.begin, own_rows.end) {
        uint32_t number = gda_range_of(starts, shape->buckets, row), index = row - starts[number];
        struct gda_row_range range = gda_ranges_of(call->handle)[number];
        char *theirs = gda_route_to(shape, number % ranks)->window, *own = shape->window.base;
        char *rows = theirs ? theirs + half + shape->landed_at : own + shape->staged_at;
        char *weights =
            theirs ? theirs + half + shape->landed_weights_at : own + shape->staged_weights_at;
        uint64_t from = range.first + index;
        uint64_t to =
            (theirs ? range.landing : number % ranks * shape->pair_rows + range.before) + index;
        if (!gda_rows_stay(call, step, number % ranks))
            gda_copy_row(rows + to * bytes, call->send + from * bytes, bytes, GDA_KEEP_TARGET);
        if (call->send_weights)
            GDA_EACH_IN_WARP (k, width)
                ((float *)weights)[to * width + k] = call->send_weights[from * width + k];
    }
}

GDA_OUTLINED void gda_put_range(const struct gda_combine_call *call, struct gda_experts_step step,
                                uint32_t peer, struct gda_row_range range)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint64_t half = gda_half_at(shape, step), staged = peer * shape->pair_rows + range.before;
    uint64_t bytes = 2 * (uint64_t)shape->hidden, width = sizeof(float) * gda_weights_of_row(shape);

    gda_put_to(shape, peer, half + shape->landed_at + range.landing * bytes,
               call->zero_copy ? shape->buffer_at + range.first * bytes
                               : shape->staged_at + staged * bytes,
               range.count * bytes);
    if (call->send_weights)
        gda_put_to(shape, peer, half + shape->landed_weights_at + range.landing * width,
                   shape->staged_weights_at + staged * width, range.count * width);
}

/* For one block: tells each mapped rank where its rows are, and puts the others'. */
GDA_DEVICE gda_status gda_publish_ranges(const struct gda_combine_call *call,
                                         struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint32_t ranks = (uint32_t)shape->comm.size, self = (uint32_t)shape->comm.rank;
    bool fits = ((const struct gda_handle_head *)call->handle)->tokens == call->tokens;

    GDA_EACH (number, 0, shape->buckets) {
        struct gda_row_range range = gda_ranges_of(call->handle)[number];
        const struct gda_route *route = gda_route_to(shape, number % ranks);
        fits &= gda_rows_fit(call, range);
        if (!fits || route->masked)
            continue;
        if (route->window) {
            char *half = route->window + gda_half_at(shape, step);
            ((uint32_t *)(half + shape->firsts_at))[self * shape->rank_buckets + number / ranks] =
                gda_rows_stay(call, step, number % ranks) ? range.first : GDA_LANDED;
            if (number < ranks)
                ((uint64_t *)half)[self] = gda_stamp_of(step);
        } else if (range.count) {
            gda_put_range(call, step, number % ranks, range);
        }
    }
    return fits ? GDA_OK : gda_step_fails(shape, step, GDA_ERR_INVALID, GDA_MISMATCH_NONE, 0);
}

GDA_DEVICE bool gda_slot_is_live(const struct gda_experts_shape *shape, struct gda_entry_slot slot)
{
    return (uint32_t)slot.bucket < shape->buckets && slot.landing < shape->landing_rows &&
           !gda_route_to(shape, (uint32_t)slot.bucket / shape->rank_buckets)->masked;
}

/* With `by_rank`, each of the token's rows has a part of it. */
GDA_DEVICE float gda_returned_weight(const struct gda_combine_call *call, const char *half,
                                     uint32_t entry)
{
    const struct gda_experts_shape *shape = &call->shape;
    const float *landed = (const float *)(half + shape->landed_weights_at);
    uint32_t width = gda_weights_of_row(shape), k = entry % width;
    float sum = 0;

    for (uint32_t other = entry - k; other < entry - k + width; other++) {
        struct gda_entry_slot slot = gda_slots_of(shape, call->handle)[other];
        if (gda_slot_is_live(shape, slot) && !(shape->by_rank && slot.repeats))
            sum += landed[(uint64_t)slot.landing * width + k];
    }
    return sum;
}

/* Where a rank's rows are if they stay. */
GDA_DEVICE struct gda_offer gda_rows_of(const struct gda_combine_call *call, uint32_t rank)
{
    const struct gda_experts_shape *shape = &call->shape;
    char *window = gda_route_to(shape, rank)->window;
    struct gda_offer own = {(char *)call->send, call->rows};
    struct gda_offer buffer = {window ? window + shape->buffer_at : NULL, shape->buffer_rows};

    if (call->reads_own && rank == (uint32_t)shape->comm.rank)
        return own;
    return shape->flagged && gda_experts_smem()->offers[rank].rows
               ? gda_experts_smem()->offers[rank]
               : buffer;
}

/* Leaves in shared memory the address and weight of these tokens' entries. The block that has the
 * start of a token also gives it its returned weights. */
GDA_DEVICE void gda_look_up_entries(const struct gda_combine_call *call,
                                    struct gda_experts_step step, uint32_t begin, uint32_t end,
                                    uint32_t first_whole)
{
    const struct gda_experts_shape *shape = &call->shape;
    const char *half = shape->window.base + gda_half_at(shape, step);
    uint32_t top_k = shape->top_k;
    uint64_t bytes = 2 * (uint64_t)shape->hidden;

    GDA_EACH (entry, begin * top_k, end * top_k) {
        struct gda_entry_slot slot = gda_slots_of(shape, call->handle)[entry];
        float weight = call->weights ? call->weights[entry] : 1;
        bool live = gda_slot_is_live(shape, slot);
        uint32_t bucket = live ? (uint32_t)slot.bucket : 0;
        struct gda_offer source = gda_rows_of(call, bucket / shape->rank_buckets);
        uint32_t first = live && source.rows ? ((const uint32_t *)(half + shape->firsts_at))[bucket]
                                             : GDA_LANDED;
        const char *row = (uint64_t)first + slot.index < source.count
                              ? source.rows + (first + slot.index) * bytes
                              : half + shape->landed_at + (live ? slot.landing : 0) * bytes;
        bool summed = live && (call->weights || !slot.repeats);
        gda_experts_smem()->combine.rows[entry - begin * top_k] =
            summed ? (const struct gda_vector *)row : NULL;
        gda_experts_smem()->combine.weights[entry - begin * top_k] = summed ? weight : 0;
        if (call->recv_weights && entry >= first_whole * top_k)
            call->recv_weights[entry] = gda_returned_weight(call, half, entry);
    }
}

GDA_DEVICE struct gda_vector gda_sum_entries(const struct gda_combine_call *call,
                                             uint32_t first_token, uint32_t at)
{
    const struct gda_experts_smem *smem = gda_experts_smem();
    struct gda_values sum = {{0, 0, 0, 0, 0, 0, 0, 0}};
    uint32_t width = call->shape.hidden / 8, top_k = call->shape.top_k;
    uint32_t token = gda_divide(at / GDA_GROUP_VECTORS, call->shape.per_group);
    uint32_t first = (token - first_token) * top_k, column = at - token * width;

    GDA_EACH_OF (i, 2)
        if (GDA_UNLIKELY(call->bias[i]))
            gda_values_add(&sum,
                           gda_values_of(GDA_BFLOAT16, gda_vector_load(call->bias[i], at, true)));
    GDA_NO_UNROLL
    for (uint32_t k = 0; k < top_k; k += GDA_SUMMED_AT_ONCE) {
        struct gda_vector loaded[GDA_SUMMED_AT_ONCE];
        GDA_EACH_OF (i, GDA_SUMMED_AT_ONCE) {
            const struct gda_vector *row = k + i < top_k ? smem->combine.rows[first + k + i] : NULL;
            loaded[i] = gda_vector_take(row, column, row != NULL);
        }
        /* An entry without a row adds 0, which changes no sum that starts from 0. */
        GDA_EACH_OF (i, GDA_SUMMED_AT_ONCE)
            if (k + i < top_k)
                gda_values_add(&sum, gda_values_times(gda_values_of(GDA_BFLOAT16, loaded[i]),
                                                      smem->combine.weights[first + k + i]));
    }
    return gda_vector_of(GDA_BFLOAT16, sum);
}

/* Blocks share out groups and not tokens, of which there may be few. */
GDA_DEVICE void gda_sum_tokens(const struct gda_combine_call *call, struct gda_experts_step step)
{
    uint32_t width = call->shape.hidden / 8, top_k = call->shape.top_k;
    struct gda_interval own = gda_vectors_of(step.worker, call->tokens * width);
    uint32_t begin = own.begin, end = own.end;

    GDA_NO_UNROLL
    while (begin < end) {
        uint32_t token = begin / width;
        uint32_t last = gda_least(token + GDA_COMBINE_ENTRIES / top_k, (end + width - 1) / width);
        gda_look_up_entries(call, step, token, last, (begin + width - 1) / width);
        gda_sync(gda_block());
        GDA_EACH (at, begin, gda_least(end, last * width))
            gda_vector_store(call->recv, at, gda_sum_entries(call, token, at));
        gda_sync(gda_block());
        begin = last * width;
    }
}

/* The next combine stages its rows in the same place. */
GDA_OUTLINED gda_status gda_flush_staged(const struct gda_experts_shape *shape,
                                         struct gda_experts_step step)
{
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        if (!gda_is_other(shape, peer) || gda_route_to(shape, peer)->window)
            continue;
        gda_channel channel = gda_channel_to(&shape->comm, (int)peer, 0);
        gda_request request = {0, false};
        gda_call call = {0, &request};
        gda_status status = gda_signal(gda_thread(), channel, gda_by(shape->signal, 0), &call);
        if (status == GDA_OK)
            status = gda_request_wait(gda_thread(), channel, &request, shape->mask_timeout);
        /* With masking, the next call finds that rank missing. */
        if (status != GDA_OK && !shape->mask_timeout)
            return gda_step_fails(shape, step, status, GDA_MISMATCH_NONE, peer);
    }
    return GDA_OK;
}

/* Returns false after a fault. */
GDA_DEVICE bool gda_combine_send(const struct gda_combine_call *call, struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;

    if (!(call->zero_copy || step.offers) || call->send_weights)
        gda_return_rows(call, step);
    bool publishes = shape->flagged ? step.worker.index == 0 : gda_sent_last(shape, step);
    if (publishes && !gda_block_succeeds(&shape->comm, gda_publish_ranges(call, step)))
        return false;
    if (shape->flagged)
        gda_flag_sent(shape, step);
    else if (publishes)
        gda_announce(shape, step);
    return true;
}

GDA_DEVICE void gda_combine_run(const struct gda_combine_call *call, struct gda_worker worker)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_step step =
        gda_step_begin(shape, &call->grid, worker, call->phases, GDA_KIND_COMBINE);

    step.offers = gda_offer_rows(shape, step, call->offered, call->rows);
    if (call->phases & GDA_PHASE_SEND && !gda_combine_send(call, step))
        return;
    if (!(call->phases & GDA_PHASE_RECEIVE) || !gda_await_ranks(shape, step))
        return;
    gda_report_idle(&call->grid, worker);
    gda_sum_tokens(call, step);
    if (gda_any_rank(shape, true))
        gda_flags_store(gda_flags_of(shape, step, 1), worker, 0, GDA_READS_DONE);
    /* The caller may overwrite its rows once this kernel has ended. */
    if (step.offers && worker.index == 0)
        gda_flags_await(gda_flags_of(shape, step, 1), GDA_AWAIT_ALL);
    if ((!call->zero_copy || call->send_weights) && !shape->all_mapped && worker.index == 0)
        gda_block_succeeds(&shape->comm, gda_flush_staged(shape, step));
}

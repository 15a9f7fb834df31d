/* The receiving side of a dispatch: finds this rank's rows in the outboxes, and copies them. */
#pragma once

#include "devkernels/experts/routing.h"

#define GDA_LEAST_RUN (2 * GDA_WARP) /* of rows, for which a lookup of their own pays */

/* Where this rank's buckets start in a source's order. */
GDA_DEVICE const uint32_t *gda_starts_in(const struct gda_experts_shape *shape, const char *outbox)
{
    return gda_all_starts_in(outbox) + (uint32_t)shape->comm.rank * shape->rank_buckets;
}

/* Leaves in shared memory the prefix sums of the ranges, and each part's first row. A rank that has
 * masked this one may be rewriting its outbox, so whatever is read from one is bounded. */
GDA_DEVICE gda_status gda_count_rows(const struct gda_dispatch_call *call,
                                     struct gda_experts_step step, bool arrived)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint32_t *starts = gda_experts_smem()->routing.starts, ranks = (uint32_t)shape->comm.size;
    uint32_t *firsts = gda_experts_smem()->routing.other, align = shape->alignment;
    gda_status status = GDA_OK;

    GDA_EACH (range, 0, shape->buckets) {
        uint32_t part = gda_divide(range, shape->per_rank), source = range - part * ranks;
        const uint32_t *theirs = gda_starts_in(shape, gda_outbox_of(shape, step, source)) + part;
        bool live = arrived & !gda_route_to(shape, source)->masked;
        starts[range] = live ? gda_least(theirs[1] - theirs[0], shape->max_tokens) : 0;
    }
    gda_prefix_sums(starts, shape->buckets);
    GDA_EACH (part, 0, shape->rank_buckets) {
        uint32_t count = starts[(part + 1) * ranks] - starts[part * ranks];
        firsts[part] = align ? (count + align - 1) / align * align : part * call->capacity;
    }
    if (align)
        gda_prefix_sums(firsts, shape->rank_buckets);
    else
        gda_sync(gda_block());
    GDA_EACH (range, 0, shape->buckets) {
        uint32_t part = gda_divide(range, shape->per_rank);
        if (starts[range + 1] > starts[range] &&
            (align ? firsts[part] : 0) + starts[range + 1] - starts[part * ranks] > call->capacity)
            status = gda_step_fails(shape, step, GDA_ERR_INVALID, GDA_MISMATCH_RECV_CAPACITY,
                                    range % ranks);
    }
    return status;
}

GDA_DEVICE void gda_write_ranges(const struct gda_dispatch_call *call, struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    const uint32_t *starts = gda_experts_smem()->routing.starts;
    uint32_t ranks = (uint32_t)shape->comm.size;
    struct gda_interval own = gda_share_of(step.worker, shape->buckets);

    GDA_EACH (number, own.begin, own.end) {
        uint32_t part = gda_divide(number, shape->per_rank), source = number - part * ranks;
        struct gda_row_range range = {gda_experts_smem()->routing.other[part] + starts[number] -
                                          starts[part * ranks],
                                      starts[number + 1] - starts[number], 0, 0};
        if (range.count) {
            const uint32_t *theirs = gda_starts_in(shape, gda_outbox_of(shape, step, source));
            range.landing =
                gda_landing_of(shape, (uint32_t)shape->comm.rank, theirs[part], theirs[0]);
            range.before = theirs[part] - theirs[0];
        }
        gda_ranges_of(call->handle)[number] = range;
        if (call->counts && shape->by_rank)
            call->counts[number] = (int32_t)range.count;
        else if (call->counts && source == 0)
            call->counts[part] = (int32_t)(starts[number + ranks] - starts[number]);
    }
}

/* Lists received row `number` at `index` in shared memory. */
GDA_DEVICE void gda_find_row(const struct gda_dispatch_call *call, struct gda_experts_step step,
                             uint32_t number, uint32_t index)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_smem *smem = gda_experts_smem();
    const uint32_t *starts = smem->routing.starts;
    uint32_t range = gda_range_of(starts, shape->buckets, number);
    uint32_t ranks = (uint32_t)shape->comm.size, part = gda_divide(range, shape->per_rank);
    uint32_t source = range - part * ranks;
    struct gda_received found = {gda_outbox_of(shape, step, source), 0,
                                 smem->routing.other[part] + number - starts[part * ranks]};

    uint32_t at = gda_starts_in(shape, found.outbox)[part] + number - starts[range];
    at = gda_least(at, shape->max_tokens * shape->top_k - 1);
    found.token =
        gda_least(((const uint32_t *)(found.outbox + shape->order_at))[at], shape->max_tokens - 1);
    if (call->sources)
        call->sources[found.row] = (int32_t)(source * shape->max_tokens + found.token);
    smem->routing.received[index] = found;
    smem->routing.parts[index] = (uint16_t)part;
    smem->routing.written[index] = step.offers && smem->offers[source].rows;
}

GDA_DEVICE const char *gda_record_of(const struct gda_dispatch_call *call, struct gda_received row)
{
    return row.outbox + call->shape.rows_at + (uint64_t)row.token * call->record_bytes;
}

GDA_DEVICE void gda_store_scale(const struct gda_dispatch_call *call, uint32_t number,
                                uint32_t group, float scale)
{
    uint64_t row = gda_experts_smem()->routing.received[number].row;
    uint64_t groups = call->shape.hidden / GDA_SCALE_VALUES, capacity = call->capacity;
    uint64_t first =
                 call->shape.alignment ? 0 : gda_experts_smem()->routing.parts[number] * capacity,
             index = row - first;

    if (call->ue8m0)
        call->recv_scales[first * groups + (group / 4 * capacity + index) * 4 + group % 4] =
            (char)(gda_bits_of(scale) >> 23);
    else
        ((float *)call->recv_scales)[call->transposes ? first * groups + group * capacity + index
                                                      : row * groups + group] = scale;
}

/* With `by_rank` a row gets its token's entry number `k`, and else the weight of its expert. */
GDA_DEVICE void gda_store_choice(const struct gda_dispatch_call *call, uint32_t number, uint32_t k)
{
    struct gda_received row = gda_experts_smem()->routing.received[number];
    const struct gda_experts_shape *shape = &call->shape;
    const struct gda_choice *choices =
        (const struct gda_choice *)(row.outbox + shape->choices_at) + row.token * shape->top_k;
    int64_t first = (int64_t)shape->comm.rank * shape->rank_experts;

    if (shape->by_rank) {
        struct gda_choice choice = choices[k];
        bool here = (uint64_t)(choice.id - first) < shape->rank_experts;
        uint64_t at = (uint64_t)row.row * shape->top_k + k;
        if (call->recv_ids)
            call->recv_ids[at] = here ? choice.id - first : -1;
        if (call->recv_weights)
            call->recv_weights[at] = here ? choice.weight : 0;
        return;
    }
    float weight = 0;
    /* Another team puts no choices without weights. */
    for (k = 0; ((const struct gda_outbox_head *)row.outbox)->weighted && k < shape->top_k; k++)
        weight += choices[k].id == first + gda_experts_smem()->routing.parts[number]
                      ? choices[k].weight
                      : 0;
    call->recv_weights[row.row] = weight;
}

/* For rows of scales that are whole vectors. */
GDA_DEVICE void gda_gather_scale_vectors(const struct gda_dispatch_call *call, uint32_t rows)
{
    uint32_t width = call->shape.hidden / GDA_SCALE_VALUES / 4, lanes = gda_block().size;

    GDA_NO_UNROLL
    for (uint32_t base = gda_block().rank; base < rows * width; base += 8 * lanes) {
        struct gda_vector held[8];
        uint64_t to[8];
        GDA_EACH_OF (i, 8) {
            uint32_t at = base + i * lanes, number = gda_divide(4 * at, call->shape.per_group);
            struct gda_received row =
                gda_experts_smem()->routing.received[gda_least(number, rows - 1)];
            uint32_t column = at - number * width;
            to[i] = (uint64_t)row.row * width + column;
            held[i] =
                gda_vector_load(gda_record_of(call, row) + call->row_bytes, column, number < rows);
        }
        GDA_EACH_OF (i, 8)
            if (base + i * lanes < rows * width)
                gda_vector_store(call->recv_scales, to[i], held[i]);
    }
}

/* Neighbouring lanes store neighbouring scales, which if transposed are those of different rows. */
GDA_DEVICE void gda_gather_scales(const struct gda_dispatch_call *call, uint32_t rows)
{
    const struct gda_received *received = gda_experts_smem()->routing.received;
    uint32_t groups = call->shape.hidden / GDA_SCALE_VALUES, lanes = gda_block().size;
    bool across = call->transposes || call->ue8m0;
    uint32_t spans = (rows + 7) / 8, end = across ? 8 * spans * groups : rows * groups;

    if (!across && groups % 4 == 0 && (uintptr_t)call->recv_scales % 16 == 0) {
        gda_gather_scale_vectors(call, rows);
        return;
    }
    GDA_NO_UNROLL
    for (uint32_t base = gda_block().rank; base < end; base += 8 * lanes) {
        uint32_t numbers[8], columns[8];
        float scales[8];
        GDA_EACH_OF (i, 8) {
            uint32_t at = base + i * lanes, run = across ? at / 8 : at;
            uint32_t whole = gda_divide(run, call->shape.per_group);
            numbers[i] = across ? 8 * whole + at % 8 : whole;
            columns[i] = run - whole * groups;
            scales[i] = numbers[i] < rows
                            ? ((const float *)(gda_record_of(call, received[numbers[i]]) +
                                               call->row_bytes))[columns[i]]
                            : 0;
        }
        GDA_EACH_OF (i, 8)
            if (numbers[i] < rows)
                gda_store_scale(call, numbers[i], columns[i], scales[i]);
    }
}

/* Lanes find the rows together, so that a warp's copies need not wait for lookups between them. */
GDA_DEVICE void gda_gather_rows(const struct gda_dispatch_call *call, struct gda_experts_step step,
                                uint32_t first, uint32_t rows)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_received *received = gda_experts_smem()->routing.received;

    GDA_EACH (i, 0, rows)
        gda_find_row(call, step, first + i, i);
    gda_sync(gda_block());
    GDA_EACH_ROW (i, 0, rows)
        if (!gda_experts_smem()->routing.written[i])
            gda_copy_row(call->recv + (uint64_t)received[i].row * call->row_bytes,
                         gda_record_of(call, received[i]), call->row_bytes, GDA_KEEP_SOURCE);
    if (call->fp8)
        gda_gather_scales(call, rows);
    if (call->recv_ids || call->recv_weights)
        GDA_EACH (at, 0, shape->by_rank ? rows * shape->top_k : rows) {
            uint32_t i = shape->by_rank ? gda_divide(at, shape->per_token) : at;
            gda_store_choice(call, i, at - i * shape->top_k);
        }
    gda_sync(gda_block());
}

/* A block takes a run of rows, so that the blocks read from different ranks. Of long ranges it
 * takes a run of each, so that all ranks read a token at about the same time, and find it in a
 * cache. */
GDA_DEVICE void gda_gather_share(const struct gda_dispatch_call *call, struct gda_experts_step step)
{
    const uint32_t *starts = gda_experts_smem()->routing.starts;
    uint32_t ranges = call->shape.buckets, block = step.worker.index;
    bool by_range = !step.offers && starts[ranges] >= GDA_LEAST_RUN * ranges * step.worker.count;

    GDA_NO_UNROLL
    for (uint32_t turn = 0; turn < (by_range ? ranges : 1); turn++) {
        uint32_t range = by_range ? (block + turn) % ranges : 0, start = starts[range];
        uint32_t rows = starts[by_range ? range + 1 : ranges] - start;
        struct gda_interval own = gda_share_of(step.worker, rows);
        uint32_t end = start + own.end;
        GDA_NO_UNROLL
        for (uint32_t first = start + own.begin; first < end; first += GDA_ROWS_AT_ONCE)
            gda_gather_rows(call, step, first, gda_least(end - first, GDA_ROWS_AT_ONCE));
    }
}

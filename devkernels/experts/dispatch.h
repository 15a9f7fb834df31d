/* Dispatch: fills this rank's outbox, and gathers its rows from everyone's. */
#pragma once

#include "devkernels/experts/peers.h"
#include "devkernels/experts/ranges.h"

#define GDA_NO_BUCKET UINT32_MAX
#define GDA_LEAST_RUN (2 * GDA_WARP) /* of rows, for which a lookup of their own pays */

/* The tokens that a block sends. */
struct gda_tokens {
    uint32_t begin, end;
};

GDA_DEVICE uint64_t gda_own_outbox_at(const struct gda_experts_shape *shape,
                                      struct gda_experts_step step)
{
    return gda_half_at(shape, step) + shape->outboxes_at;
}

/* Makes fp8 of the block's tokens. A record is a token's row, and then its scales. */
GDA_DEVICE void gda_convert_rows(const struct gda_dispatch_call *call, struct gda_tokens own,
                                 char *records)
{
    const unsigned batch = GDA_ADJACENT < GDA_GROUP_VECTORS ? 4 : 1,
                   parts = GDA_GROUP_VECTORS / GDA_ADJACENT;
    uint32_t width = call->shape.hidden / (8 * GDA_ADJACENT), end = own.end * width;

    GDA_NO_UNROLL
    for (uint32_t base = own.begin * width; base < end; base += batch * gda_block().size) {
        struct gda_vector held[4][GDA_ADJACENT];
        GDA_EACH_OF (i, batch) {
            uint32_t at = base + i * gda_block().size + gda_block().rank;
            GDA_EACH_OF (j, GDA_ADJACENT)
                held[i][j] = gda_vector_take(call->send, (uint64_t)at * GDA_ADJACENT + j, at < end);
        }
        GDA_EACH_OF (i, batch) {
            uint32_t at = base + i * gda_block().size + gda_block().rank;
            uint32_t most =
                gda_largest_in_group(gda_magnitude_of(GDA_BFLOAT16, held[i], GDA_ADJACENT));
            if (at >= end)
                continue;
            uint32_t token = gda_divide(at / parts, call->shape.per_group),
                     column = at - token * width;
            char *record = records + (uint64_t)token * call->record_bytes;
            struct gda_scale scale = gda_scale_for(gda_float_of(most << 16), call->rounds);
            GDA_EACH_OF (j, GDA_ADJACENT / 2) {
                uint64_t low =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j]), scale.factor);
                uint64_t high =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j + 1]), scale.factor);
                struct gda_vector fp8 = {
                    {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
                gda_vector_store(record, column * (GDA_ADJACENT / 2) + j, fp8);
            }
            if (column % parts == 0)
                ((float *)(record + call->row_bytes))[column / parts] = scale.scale;
        }
    }
}

GDA_DEVICE void gda_copy_rows(const struct gda_dispatch_call *call, struct gda_tokens own,
                              char *records)
{
    uint32_t groups = call->shape.hidden / GDA_SCALE_VALUES;

    GDA_EACH_ROW (token, own.begin, own.end)
        gda_copy_row(records + (uint64_t)token * call->record_bytes,
                     call->send + (uint64_t)token * call->row_bytes, call->row_bytes,
                     GDA_KEEP_TARGET);
    if (!call->send_scales)
        return;
    GDA_EACH (at, own.begin * groups, own.end * groups) {
        uint32_t token = gda_divide(at, call->shape.per_group);
        char *record = records + (uint64_t)token * call->record_bytes;
        ((float *)(record + call->row_bytes))[at - token * groups] = call->send_scales[at];
    }
}

/* The bucket of an entry's id, and whether an earlier entry of its token has that too. */
GDA_DEVICE uint32_t gda_bucket_of(const struct gda_dispatch_call *call, uint32_t entry, int64_t id,
                                  bool *repeats)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint32_t width = shape->by_rank ? shape->rank_experts : 1;
    uint32_t bucket = gda_divide((uint32_t)id, shape->per_bucket);
    uint32_t before = entry - gda_divide(entry, shape->per_token) * shape->top_k;

    *repeats = false;
    GDA_NO_UNROLL
    for (uint32_t back = 1; back <= before; back += 8)
        GDA_EACH_OF (i, 8)
            *repeats |= back + i <= before &&
                        (uint32_t)(call->ids + entry - back)[-(int)i] - bucket * width < width;
    return (uint64_t)id < shape->experts ? bucket : GDA_NO_BUCKET;
}

/* Every block counts all entries. That leaves in shared memory where each bucket starts, and how
 * many rows earlier blocks have in it. `next` is the lane's first id. Returns whether it saw a bad
 * one. */
GDA_DEVICE bool gda_count_entries(const struct gda_dispatch_call *call, struct gda_tokens own,
                                  int64_t next)
{
    const struct gda_experts_shape *shape = &call->shape;
    union gda_experts_smem *smem = gda_experts_smem();
    uint32_t entries = call->tokens * shape->top_k;
    bool repeats, bad = false;

    GDA_EACH (bucket, 0, shape->buckets)
        smem->routing.starts[bucket] = smem->routing.other[bucket] = 0;
    gda_sync(gda_block());
    GDA_EACH (entry, 0, entries) {
        int64_t id = next;
        next = entry + gda_block().size < entries ? call->ids[entry + gda_block().size] : -1;
        uint32_t bucket = gda_bucket_of(call, entry, id, &repeats);
        bad |= id < -1 || id >= (int64_t)shape->experts;
        if (bucket == GDA_NO_BUCKET || repeats)
            continue;
        gda_count_in_block(&smem->routing.starts[bucket]);
        if (entry < own.begin * shape->top_k)
            gda_count_in_block(&smem->routing.other[bucket]);
    }
    gda_prefix_sums(smem->routing.starts, shape->buckets);
    return bad;
}

/* Gives the block's entries their places in their buckets, in the order of the tokens. */
GDA_DEVICE void gda_place_entries(const struct gda_dispatch_call *call, struct gda_tokens own,
                                  char *outbox)
{
    const struct gda_experts_shape *shape = &call->shape;
    union gda_experts_smem *smem = gda_experts_smem();
    const uint32_t *starts = smem->routing.starts;
    uint32_t lane = gda_block().rank, end = own.end * shape->top_k;

    GDA_NO_UNROLL
    for (uint32_t base = own.begin * shape->top_k; base < end; base += gda_block().size) {
        uint32_t entry = base + lane, bucket = GDA_NO_BUCKET;
        struct gda_entry_slot slot = {-1, 0, 0, 0};
        bool repeats = false;
        if (entry < end) {
            struct gda_choice choice = {(int32_t)call->ids[entry],
                                        call->weights ? call->weights[entry] : 0};
            ((struct gda_choice *)(outbox + shape->choices_at))[entry] = choice;
            bucket = gda_bucket_of(call, entry, choice.id, &repeats);
        }
        smem->routing.tile[lane] = repeats ? GDA_NO_BUCKET : bucket;
        gda_sync(gda_block());
        if (bucket != GDA_NO_BUCKET) {
            slot.bucket = (int32_t)bucket;
            slot.repeats = repeats;
            slot.index = smem->routing.other[bucket] - repeats;
            for (uint32_t earlier = 0; earlier < lane; earlier++)
                slot.index += smem->routing.tile[earlier] == bucket;
            uint32_t rank = shape->mask_timeout ? bucket / shape->rank_buckets : 0;
            slot.landing = slot.index + gda_landing_of(shape, rank, starts[bucket],
                                                       starts[rank * shape->rank_buckets]);
        }
        if (entry < end)
            gda_slots_of(shape, call->handle)[entry] = slot;
        gda_sync(gda_block());
        if (bucket != GDA_NO_BUCKET && !repeats) {
            ((uint32_t *)(outbox + shape->order_at))[starts[bucket] + slot.index] =
                gda_divide(entry, shape->per_token);
            gda_count_in_block(&smem->routing.other[bucket]);
        }
    }
}

GDA_DEVICE int gda_relay_of(const struct gda_experts_shape *shape, int64_t id)
{
    const struct gda_route *route =
        gda_route_to(shape, id < 0 ? 0 : (uint32_t)id / shape->rank_experts);
    return id < 0 || route->masked ? -1 : route->relay;
}

/* Puts a part of the outbox to the same place in a relay's copy. */
GDA_DEVICE void gda_put_outbox(const struct gda_experts_shape *shape, struct gda_experts_step step,
                               uint32_t relay, uint64_t at, uint64_t bytes)
{
    at += gda_own_outbox_at(shape, step);
    gda_put_to(shape, relay, at + gda_route_to(shape, relay)->relay_copy * shape->outbox_bytes, at,
               bytes);
}

/* Puts each of the block's tokens once to each relay that needs it. */
GDA_OUTLINED void gda_put_records(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step, struct gda_tokens own)
{
    const struct gda_experts_shape *shape = &call->shape;

    GDA_EACH (entry, own.begin * shape->top_k, own.end * shape->top_k) {
        int relay = gda_relay_of(shape, call->ids[entry]);
        bool wanted = relay >= 0;
        for (uint32_t earlier = entry - entry % shape->top_k; wanted && earlier < entry; earlier++)
            wanted = gda_relay_of(shape, call->ids[earlier]) != relay;
        if (wanted)
            gda_put_outbox(shape, step, (uint32_t)relay,
                           shape->rows_at + (uint64_t)(entry / shape->top_k) * call->record_bytes,
                           call->record_bytes);
    }
}

GDA_OUTLINED void gda_put_routing(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint64_t listed = gda_experts_smem()->routing.starts[shape->buckets];

    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        if (!gda_is_other(shape, peer) || gda_route_to(shape, peer)->relay != (int)peer)
            continue;
        gda_put_outbox(shape, step, peer, 0, shape->order_at + listed * sizeof(uint32_t));
        if (call->weights || shape->by_rank)
            gda_put_outbox(shape, step, peer, shape->choices_at,
                           (uint64_t)call->tokens * shape->top_k * sizeof(struct gda_choice));
    }
}

GDA_DEVICE bool gda_dispatch_send(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_tokens own = {gda_share_start(call->tokens, gda_block_index()),
                             gda_share_start(call->tokens, gda_block_index() + 1)};
    char *outbox = shape->window.base + gda_own_outbox_at(shape, step);
    uint32_t lane = gda_block().rank;
    int64_t first_id = lane < call->tokens * shape->top_k ? call->ids[lane] : -1;

    if (call->fp8 && !call->send_scales)
        gda_convert_rows(call, own, outbox + shape->rows_at);
    else
        gda_copy_rows(call, own, outbox + shape->rows_at);
    gda_status status = gda_count_entries(call, own, first_id)
                            ? gda_step_fails(shape, step, GDA_ERR_INVALID, GDA_MISMATCH_NONE, 0)
                            : GDA_OK;
    if (!gda_block_succeeds(&shape->comm, status))
        return false;
    if (!shape->all_mapped)
        gda_put_records(call, step, own);
    gda_place_entries(call, own, outbox);
    if (gda_block_index() == 0) {
        GDA_EACH (bucket, 0, shape->buckets + 1)
            ((uint32_t *)(outbox + GDA_STARTS_AT))[bucket] =
                gda_experts_smem()->routing.starts[bucket];
        if (gda_block().rank == 0) {
            *(uint64_t *)outbox = gda_stamp_of(step);
            ((struct gda_handle_head *)call->handle)->tokens = call->tokens;
        }
    }
    if (shape->flagged) {
        gda_flag_sent(shape, step);
    } else if (gda_sent_last(shape)) {
        if (!shape->all_mapped)
            gda_put_routing(call, step);
        gda_announce(shape, step);
    }
    return true;
}

/* Where this rank's buckets start in a source's order. */
GDA_DEVICE const uint32_t *gda_starts_in(const struct gda_experts_shape *shape, const char *outbox)
{
    return (const uint32_t *)(outbox + GDA_STARTS_AT) +
           (uint32_t)shape->comm.rank * shape->rank_buckets;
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

    GDA_EACH (number, gda_share_start(shape->buckets, gda_block_index()),
              gda_share_start(shape->buckets, gda_block_index() + 1)) {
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

GDA_DEVICE struct gda_received gda_find_row(const struct gda_dispatch_call *call,
                                            struct gda_experts_step step, uint32_t number)
{
    const struct gda_experts_shape *shape = &call->shape;
    const uint32_t *starts = gda_experts_smem()->routing.starts;
    uint32_t range = gda_range_of(starts, shape->buckets, number);
    uint32_t ranks = (uint32_t)shape->comm.size;
    struct gda_received found;

    found.part = gda_divide(range, shape->per_rank);
    uint32_t source = range - found.part * ranks;
    found.outbox = gda_outbox_of(shape, step, source);
    found.row = gda_experts_smem()->routing.other[found.part] + number - starts[found.part * ranks];
    uint32_t at = gda_starts_in(shape, found.outbox)[found.part] + number - starts[range];
    at = gda_least(at, shape->max_tokens * shape->top_k - 1);
    found.token =
        gda_least(((const uint32_t *)(found.outbox + shape->order_at))[at], shape->max_tokens - 1);
    if (call->sources)
        call->sources[found.row] = (int32_t)(source * shape->max_tokens + found.token);
    return found;
}

GDA_DEVICE const char *gda_record_of(const struct gda_dispatch_call *call, struct gda_received row)
{
    return row.outbox + call->shape.rows_at + (uint64_t)row.token * call->record_bytes;
}

GDA_DEVICE void gda_store_scale(const struct gda_dispatch_call *call, struct gda_received row,
                                uint32_t group, float scale)
{
    uint64_t groups = call->shape.hidden / GDA_SCALE_VALUES, capacity = call->capacity;
    uint64_t first = call->shape.alignment ? 0 : row.part * capacity, index = row.row - first;

    if (call->ue8m0)
        call->recv_scales[first * groups + (group / 4 * capacity + index) * 4 + group % 4] =
            (char)(gda_bits_of(scale) >> 23);
    else
        ((float *)call->recv_scales)[call->transposes ? first * groups + group * capacity + index
                                                      : row.row * groups + group] = scale;
}

/* With `by_rank` a row gets its token's entry number `k`, and else the weight of its expert. */
GDA_DEVICE void gda_store_choice(const struct gda_dispatch_call *call, struct gda_received row,
                                 uint32_t k)
{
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
    for (k = 0; k < shape->top_k; k++)
        weight += choices[k].id == first + row.part ? choices[k].weight : 0;
    call->recv_weights[row.row] = weight;
}

/* Neighbouring lanes store neighbouring scales, which if transposed are those of different rows. */
GDA_DEVICE void gda_gather_scales(const struct gda_dispatch_call *call, uint32_t rows)
{
    const struct gda_received *received = gda_experts_smem()->routing.received;
    uint32_t groups = call->shape.hidden / GDA_SCALE_VALUES, lanes = gda_block().size;
    bool across = call->transposes || call->ue8m0;
    uint32_t spans = (rows + 7) / 8, end = across ? 8 * spans * groups : rows * groups;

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
                gda_store_scale(call, received[numbers[i]], columns[i], scales[i]);
    }
}

/* Lanes find the rows together, so that a warp's copies need not wait for lookups between them. */
GDA_DEVICE void gda_gather_rows(const struct gda_dispatch_call *call, struct gda_experts_step step,
                                uint32_t first, uint32_t rows)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_received *received = gda_experts_smem()->routing.received;

    GDA_EACH (i, 0, rows)
        received[i] = gda_find_row(call, step, first + i);
    gda_sync(gda_block());
    GDA_EACH_ROW (i, 0, rows)
        gda_copy_row(call->recv + (uint64_t)received[i].row * call->row_bytes,
                     gda_record_of(call, received[i]), call->row_bytes, GDA_KEEP_SOURCE);
    if (call->fp8)
        gda_gather_scales(call, rows);
    if (call->recv_ids || call->recv_weights)
        GDA_EACH (at, 0, shape->by_rank ? rows * shape->top_k : rows) {
            uint32_t i = shape->by_rank ? gda_divide(at, shape->per_token) : at;
            gda_store_choice(call, received[i], at - i * shape->top_k);
        }
    gda_sync(gda_block());
}

/* A block takes a run of rows, so that the blocks read from different ranks. Of long ranges it
 * takes a run of each, so that all ranks read a token at about the same time, and find it in a
 * cache. */
GDA_DEVICE void gda_gather_share(const struct gda_dispatch_call *call, struct gda_experts_step step)
{
    const uint32_t *starts = gda_experts_smem()->routing.starts;
    uint32_t ranges = call->shape.buckets, block = gda_block_index();
    bool by_range = starts[ranges] >= GDA_LEAST_RUN * ranges * gda_block_count();

    GDA_NO_UNROLL
    for (uint32_t turn = 0; turn < (by_range ? ranges : 1); turn++) {
        uint32_t range = by_range ? (block + turn) % ranges : 0, start = starts[range];
        uint32_t rows = starts[by_range ? range + 1 : ranges] - start;
        uint32_t end = start + gda_share_start(rows, block + 1);
        GDA_NO_UNROLL
        for (uint32_t first = start + gda_share_start(rows, block); first < end;
             first += GDA_ROWS_AT_ONCE)
            gda_gather_rows(call, step, first, gda_least(end - first, GDA_ROWS_AT_ONCE));
    }
}

/* After a fault every count is 0, so that the stream's next kernels stay within their buffers. */
GDA_DEVICE void gda_dispatch_receive(const struct gda_dispatch_call *call,
                                     struct gda_experts_step step, bool sent)
{
    const struct gda_experts_shape *shape = &call->shape;
    bool arrived = sent && gda_await_ranks(shape, step);

    GDA_NO_UNROLL
    while (!gda_block_succeeds(&shape->comm, gda_count_rows(call, step, arrived)))
        arrived = false;
    gda_gather_share(call, step);
    gda_write_ranges(call, step);
    if (!call->recv_ids)
        return;
    uint32_t rows = gda_experts_smem()->routing.starts[shape->buckets];
    uint32_t spare = (call->capacity - rows) * shape->top_k;
    GDA_EACH (at, gda_share_start(spare, gda_block_index()),
              gda_share_start(spare, gda_block_index() + 1))
        call->recv_ids[(uint64_t)rows * shape->top_k + at] = -1;
}

GDA_DEVICE void gda_dispatch_run(const struct gda_dispatch_call *call)
{
    struct gda_experts_step step =
        gda_step_of(&call->shape, call->phases, call->fp8 ? GDA_KIND_FP8 : GDA_KIND_BFLOAT16);
    const uint64_t *fault = call->shape.comm.wait.abort_flag;
    bool sent = call->phases & GDA_PHASE_SEND ? gda_dispatch_send(call, step)
                                              : !gda_arch_any(gda_block(), gda_arch_load(fault));

    if (call->phases & GDA_PHASE_RECEIVE)
        gda_dispatch_receive(call, step, sent);
}

/* Dispatch: fills this rank's outbox, and gathers its rows from everyone's. */
#pragma once

#include "devkernels/experts/peers.h"
#include "devkernels/experts/ranges.h"

#define GDA_NO_BUCKET UINT32_MAX
#define GDA_LEAST_RUN (2 * GDA_WARP) /* of rows, for which a lookup of their own pays */

GDA_DEVICE uint64_t gda_own_outbox_at(const struct gda_experts_shape *shape,
                                      struct gda_experts_step step)
{
    return gda_half_at(shape, step) + shape->outboxes_at;
}

/* Makes fp8 of tokens. A record is a token's row, if `keeps`, and then its scales. With `fanout`,
 * the row also goes to each of the token's targets in shared memory. */
GDA_DEVICE void gda_convert_rows(const struct gda_dispatch_call *call, struct gda_interval own,
                                 char *records, bool keeps, uint32_t fanout)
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
            char *const *targets =
                gda_experts_smem()->routing.targets + (token - own.begin) * fanout;
            struct gda_scale scale = gda_scale_for(gda_float_of(most << 16), call->rounds);
            GDA_EACH_OF (j, GDA_ADJACENT / 2) {
                uint64_t low =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j]), scale.factor);
                uint64_t high =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j + 1]), scale.factor);
                uint32_t to = column * (GDA_ADJACENT / 2) + j;
                if (keeps)
                    gda_vector_store(record, to, gda_vector_from(low, high));
                for (uint32_t k = 0; k < fanout; k++)
                    if (targets[k])
                        gda_store_streamed((struct gda_vector *)targets[k] + to,
                                           gda_vector_from(low, high));
            }
            if (column % parts == 0)
                ((float *)(record + call->row_bytes))[column / parts] = scale.scale;
        }
    }
}

/* The same for any call. */
GDA_DEVICE void gda_write_tokens(const struct gda_dispatch_call *call, struct gda_experts_step step,
                                 struct gda_interval own, bool keeps, uint32_t fanout)
{
    const struct gda_experts_shape *shape = &call->shape;
    char *records = shape->window.base + gda_own_outbox_at(shape, step) + shape->rows_at;
    uint32_t groups = shape->hidden / GDA_SCALE_VALUES;

    if (call->fp8 && !call->send_scales) {
        gda_convert_rows(call, own, records, keeps, fanout);
        return;
    }
    GDA_EACH_ROW (token, own.begin, keeps ? own.end : 0)
        gda_copy_row(records + (uint64_t)token * call->record_bytes,
                     call->send + (uint64_t)token * call->row_bytes, call->row_bytes,
                     GDA_KEEP_TARGET);
    GDA_EACH_ROW (token, own.begin, fanout ? own.end : 0)
        for (uint32_t k = 0; k < fanout; k++) {
            char *target = gda_experts_smem()->routing.targets[(token - own.begin) * fanout + k];
            if (target)
                gda_copy_row(target, call->send + (uint64_t)token * call->row_bytes,
                             call->row_bytes, GDA_KEEP_SOURCE);
        }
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

/* Adds a token's buckets to `counts`, each once. Returns whether it has a bad id. */
GDA_DEVICE bool gda_count_token(const struct gda_dispatch_call *call, uint32_t token,
                                uint32_t *counts)
{
    const struct gda_experts_shape *shape = &call->shape;
    const int64_t *ids = call->ids + token * shape->top_k;
    bool bad = false;

    GDA_NO_UNROLL
    for (uint32_t k = 0; k < shape->top_k; k += 8) {
        uint32_t buckets[8];
        GDA_EACH_OF (i, 8) {
            int64_t id = k + i < shape->top_k ? ids[k + i] : -1;
            bad |= (uint64_t)id + 1 > shape->experts;
            buckets[i] = (uint64_t)id < shape->experts ? gda_divide((uint32_t)id, shape->per_bucket)
                                                       : GDA_NO_BUCKET;
        }
        GDA_NO_UNROLL
        for (uint32_t earlier = 0; earlier < k; earlier++)
            GDA_EACH_OF (i, 8)
                if (ids[earlier] >= 0 &&
                    gda_divide((uint32_t)ids[earlier], shape->per_bucket) == buckets[i])
                    buckets[i] = GDA_NO_BUCKET;
        GDA_EACH_OF (i, 8) {
            bool counted = buckets[i] != GDA_NO_BUCKET;
            GDA_EACH_OF (j, i)
                counted &= buckets[j] != buckets[i];
            if (counted)
                gda_count_in_block(&counts[buckets[i]]);
        }
    }
    return bad;
}

/* Every block counts all entries. That leaves in shared memory where each bucket starts, and how
 * many rows earlier blocks have in it. Returns whether the lane saw a bad id. */
GDA_DEVICE bool gda_count_entries(const struct gda_dispatch_call *call, struct gda_interval own)
{
    uint32_t *starts = gda_experts_smem()->routing.starts, buckets = call->shape.buckets;
    uint32_t *earlier = gda_experts_smem()->routing.other;
    bool bad = false;

    GDA_EACH (bucket, 0, buckets)
        starts[bucket] = earlier[bucket] = 0;
    gda_sync(gda_block());
    GDA_EACH (token, 0, call->tokens)
        bad |= gda_count_token(call, token, token < own.begin ? earlier : starts);
    gda_sync(gda_block());
    GDA_EACH (bucket, 0, buckets)
        starts[bucket] += earlier[bucket];
    gda_prefix_sums(starts, buckets);
    return bad;
}

/* How many of the lanes before this one have left `bucket` in the tile. */
GDA_DEVICE uint32_t gda_count_in_tile(uint32_t bucket)
{
    const struct gda_vector *tile = gda_experts_smem()->routing.tile;
    uint32_t lane = gda_block().rank, count = 0;

    for (uint32_t at = 0; at < lane / 4; at++) {
        struct gda_vector four = tile[at];
        GDA_EACH_OF (i, 4)
            count += four.words[i] == bucket;
    }
    for (uint32_t i = 0; i < lane % 4; i++)
        count += tile[lane / 4].words[i] == bucket;
    return count;
}

/* Gives the block's entries their places in their buckets, in the order of the tokens. */
GDA_DEVICE void gda_place_entries(const struct gda_dispatch_call *call, struct gda_interval own,
                                  char *outbox)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_smem *smem = gda_experts_smem();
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
        smem->routing.tile[lane / 4].words[lane % 4] = repeats ? GDA_NO_BUCKET : bucket;
        gda_sync(gda_block());
        if (bucket != GDA_NO_BUCKET) {
            slot.bucket = (int32_t)bucket;
            slot.repeats = repeats;
            slot.index = smem->routing.other[bucket] - repeats + gda_count_in_tile(bucket);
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
                                  struct gda_experts_step step, struct gda_interval own)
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
    struct gda_interval own = gda_share_of(step.worker, call->tokens);
    char *outbox = shape->window.base + gda_own_outbox_at(shape, step);

    if (!step.offers)
        gda_write_tokens(call, step, own, true, 0);
    gda_status status = gda_count_entries(call, own)
                            ? gda_step_fails(shape, step, GDA_ERR_INVALID, GDA_MISMATCH_NONE, 0)
                            : GDA_OK;
    if (!gda_block_succeeds(&shape->comm, status))
        return false;
    if (!shape->all_mapped)
        gda_put_records(call, step, own);
    gda_place_entries(call, own, outbox);
    if (step.worker.index == 0) {
        GDA_EACH (bucket, 0, shape->buckets + 1)
            ((uint32_t *)(outbox + sizeof(struct gda_outbox_head)))[bucket] =
                gda_experts_smem()->routing.starts[bucket];
        if (gda_block().rank == 0) {
            struct gda_outbox_head head = {gda_stamp_of(step), call->weights != NULL};
            *(struct gda_outbox_head *)outbox = head;
            ((struct gda_handle_head *)call->handle)->tokens = call->tokens;
        }
    }
    if (shape->flagged) {
        gda_flag_sent(shape, step);
    } else if (gda_sent_last(shape, step)) {
        if (!shape->all_mapped)
            gda_put_routing(call, step);
        gda_announce(shape, step);
    }
    return true;
}

GDA_DEVICE const uint32_t *gda_all_starts_in(const char *outbox)
{
    return (const uint32_t *)(outbox + sizeof(struct gda_outbox_head));
}

/* Where this rank's buckets start in a source's order. */
GDA_DEVICE const uint32_t *gda_starts_in(const struct gda_experts_shape *shape, const char *outbox)
{
    return gda_all_starts_in(outbox) + (uint32_t)shape->comm.rank * shape->rank_buckets;
}

/* The rows that all ranks have in a bucket, and in `earlier` those of the ranks before this one. */
GDA_DEVICE uint32_t gda_rows_from(const struct gda_experts_shape *shape,
                                  struct gda_experts_step step, uint32_t bucket, uint32_t *earlier)
{
    uint32_t ranks = (uint32_t)shape->comm.size, total = 0;

    GDA_NO_UNROLL
    for (uint32_t first = 0; first < ranks; first += 8) {
        uint32_t counts[8];
        GDA_EACH_OF (i, 8) {
            const uint32_t *theirs =
                gda_all_starts_in(gda_outbox_of(shape, step, gda_least(first + i, ranks - 1)));
            counts[i] = theirs[bucket + 1] - theirs[bucket];
        }
        GDA_EACH_OF (i, 8) {
            *earlier = first + i == (uint32_t)shape->comm.rank ? total : *earlier;
            total += first + i < ranks ? counts[i] : 0;
        }
    }
    return total;
}

/* Leaves in shared memory the row at which this rank's tokens start in each bucket, as its rank
 * will place them. A rank that has offered too few rows is found here, before any is written. */
GDA_DEVICE gda_status gda_place_rows(const struct gda_dispatch_call *call,
                                     struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_smem *smem = gda_experts_smem();
    uint32_t *starts = smem->routing.starts, *firsts = smem->routing.other;
    uint32_t align = shape->alignment ? shape->alignment : 1;
    gda_status status = GDA_OK;

    GDA_EACH (bucket, 0, shape->buckets) {
        uint32_t earlier = 0, total = gda_rows_from(shape, step, bucket, &earlier);
        starts[bucket] = (total + align - 1) / align * align;
        firsts[bucket] = earlier;
    }
    gda_prefix_sums(starts, shape->buckets);
    GDA_EACH (bucket, 0, shape->buckets) {
        uint32_t rank = bucket / shape->rank_buckets, part = bucket % shape->rank_buckets;
        uint32_t first = shape->alignment ? starts[bucket] - starts[bucket - part] : 0;
        struct gda_offer offer = smem->offers[rank];
        uint32_t padded = starts[bucket + 1] - starts[bucket], earlier = 0;
        if (GDA_UNLIKELY(offer.rows && padded && first + padded > offer.count) &&
            first + gda_rows_from(shape, step, bucket, &earlier) > offer.count)
            status = gda_raise(&shape->comm,
                               GDA_FAULT(GDA_ERR_INVALID, GDA_FUNC_DISPATCH,
                                         GDA_MISMATCH_RECV_CAPACITY, rank, shape->comm.rank));
        firsts[bucket] += shape->alignment ? first : part * offer.count;
    }
    return status;
}

/* For a rank that has made an offer: writes its tokens to the others that have, and to its outbox
 * for the rest. Returns false after a fault. */
GDA_DEVICE bool gda_deliver_tokens(const struct gda_dispatch_call *call,
                                   struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_smem *smem = gda_experts_smem();
    struct gda_interval own = gda_share_of(step.worker, call->tokens);
    uint32_t top_k = shape->top_k;
    bool keeps = gda_any_rank(shape, false);

    if (!gda_block_succeeds(&shape->comm, gda_place_rows(call, step)))
        return false;
    GDA_NO_UNROLL
    while (own.begin < own.end) {
        struct gda_interval some = {own.begin,
                                    gda_least(own.end, own.begin + GDA_COMBINE_ENTRIES / top_k)};
        GDA_EACH (entry, some.begin * top_k, some.end * top_k) {
            struct gda_entry_slot slot = gda_slots_of(shape, call->handle)[entry];
            uint32_t bucket = (uint32_t)slot.bucket;
            char *rows = slot.bucket < 0 || slot.repeats
                             ? NULL
                             : smem->offers[bucket / shape->rank_buckets].rows;
            smem->routing.targets[entry - some.begin * top_k] =
                rows ? rows + (uint64_t)(smem->routing.other[bucket] + slot.index) * call->row_bytes
                     : NULL;
        }
        gda_sync(gda_block());
        gda_write_tokens(call, step, some, keeps, top_k);
        gda_sync(gda_block());
        own.begin = some.end;
    }
    gda_flags_store(gda_flags_of(shape, step, 1), step.worker, 0, GDA_RELEASE);
    return true;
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

/* After a fault every count is 0, so that the stream's next kernels stay within their buffers. */
GDA_DEVICE void gda_dispatch_receive(const struct gda_dispatch_call *call,
                                     struct gda_experts_step step, bool sent)
{
    const struct gda_experts_shape *shape = &call->shape;
    bool arrived = sent && gda_await_ranks(shape, step);

    if (arrived)
        gda_report_idle(&call->grid, step.worker);
    if (arrived && step.offers)
        arrived = gda_deliver_tokens(call, step);
    if (arrived && gda_any_rank(shape, true))
        arrived = gda_flags_await(gda_flags_of(shape, step, 1), GDA_AWAIT_OFFERING);
    GDA_NO_UNROLL
    while (!gda_block_succeeds(&shape->comm, gda_count_rows(call, step, arrived)))
        arrived = false;
    gda_gather_share(call, step);
    gda_write_ranges(call, step);
    if (!call->recv_ids)
        return;
    uint32_t rows = gda_experts_smem()->routing.starts[shape->buckets];
    struct gda_interval spare = gda_share_of(step.worker, (call->capacity - rows) * shape->top_k);
    GDA_EACH (at, spare.begin, spare.end)
        call->recv_ids[(uint64_t)rows * shape->top_k + at] = -1;
}

GDA_DEVICE void gda_dispatch_run(const struct gda_dispatch_call *call, struct gda_worker worker)
{
    enum gda_call_kind kind = call->rounds ? GDA_KIND_FP8_ROUNDED
                              : call->fp8  ? GDA_KIND_FP8
                                           : GDA_KIND_BFLOAT16;
    struct gda_experts_step step =
        gda_step_begin(&call->shape, &call->grid, worker, call->phases, kind);
    const uint64_t *fault = call->shape.comm.wait.abort_flag;

    step.offers = gda_offer_rows(&call->shape, step, call->offered, call->capacity);
    bool sent = call->phases & GDA_PHASE_SEND ? gda_dispatch_send(call, step)
                                              : !gda_arch_any(gda_block(), gda_arch_load(fault));

    if (call->phases & GDA_PHASE_RECEIVE)
        gda_dispatch_receive(call, step, sent);
}

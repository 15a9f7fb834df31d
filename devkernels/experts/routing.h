/* Counts a dispatch's entries, and gives each its place in its bucket. */
#pragma once

#include "devkernels/experts/peers.h"
#include "devkernels/experts/ranges.h"

#define GDA_NO_BUCKET UINT32_MAX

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

    /* A warp's lanes keep together, so that they read the same words. */
    for (uint32_t at = 0; at < lane / GDA_WARP * GDA_WARP / 4; at++) {
        struct gda_vector four = tile[at];
        GDA_EACH_OF (i, 4)
            count += four.words[i] == bucket;
    }
    GDA_NO_UNROLL
    for (uint32_t at = lane / GDA_WARP * GDA_WARP / 4; 4 * at < lane; at++)
        GDA_EACH_OF (i, 4)
            count += 4 * at + i < lane && tile[at].words[i] == bucket;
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

GDA_DEVICE const uint32_t *gda_all_starts_in(const char *outbox)
{
    return (const uint32_t *)(outbox + sizeof(struct gda_outbox_head));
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

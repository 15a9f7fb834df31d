/* Prefix sums in shared memory, and the ranges and slots of a handle. */
#pragma once

#include "devkernels/experts/lanes.h"

/* Replaces `count` numbers by the sums of those before them, and puts the total after them. */
GDA_DEVICE void gda_prefix_sums(uint32_t *numbers, uint32_t count)
{
    uint32_t *sums = gda_experts_smem()->routing.sums, runs = count / 16 + 1;

    gda_sync(gda_block());
    GDA_EACH (run, 0, runs) {
        uint32_t sum = 0;
        GDA_EACH_OF (i, 16)
            sum += 16 * run + i < count ? numbers[16 * run + i] : 0;
        sums[run] = sum;
    }
    gda_sync(gda_block());
    GDA_EACH (run, 0, runs) {
        uint32_t sum = 0, own[16];
        for (uint32_t earlier = 0; earlier < run; earlier++)
            sum += sums[earlier];
        GDA_EACH_OF (i, 16)
            own[i] = 16 * run + i < count ? numbers[16 * run + i] : 0;
        GDA_EACH_OF (i, 16) {
            if (16 * run + i <= count)
                numbers[16 * run + i] = sum;
            sum += own[i];
        }
    }
    gda_sync(gda_block());
}

/* The range that holds `row`, given their prefix sums. */
GDA_DEVICE uint32_t gda_range_of(const uint32_t *starts, uint32_t count, uint32_t row)
{
    uint32_t low = 0;

    while (count > 1) {
        uint32_t half = count / 2;
        low += starts[low + half] <= row ? half : 0;
        count -= half;
    }
    return low;
}

/* Shares the rows from `begin` up to `end` out among a block's warps. */
#define GDA_EACH_ROW(row, begin, end)                                                              \
    GDA_NO_UNROLL                                                                                  \
    for (uint32_t row = (begin) + gda_block().rank / GDA_WARP; (row) < (end);                      \
         (row) += (gda_block().size + GDA_WARP - 1) / GDA_WARP)

#define GDA_EACH_IN_WARP(i, count)                                                                 \
    GDA_NO_UNROLL                                                                                  \
    for (uint32_t i = gda_warp().rank; (i) < (count); (i) += gda_warp().size)

/* Range number `local bucket * ranks + source`. */
GDA_DEVICE struct gda_row_range *gda_ranges_of(const char *handle)
{
    return (struct gda_row_range *)(handle + sizeof(struct gda_handle_head));
}

GDA_DEVICE struct gda_entry_slot *gda_slots_of(const struct gda_experts_shape *shape,
                                               const char *handle)
{
    return (struct gda_entry_slot *)(gda_ranges_of(handle) + shape->buckets);
}

/*
 * Reduce-copy, whose inner loops differ by target. Each of these makes the block's share of the
 * work that its shared memory lists, and has a sync before and after it:
 *
 *   gda_block_reduce(type, reduction)  reduces several sources in order into several targets
 *   gda_block_copy(count, partition)   makes a list of copies
 */
#pragma once

#include <gdactl/device/arch/arch.h>

#if GDA_GPU
#include "devkernels/primitives/copy_gpu.h"
#else
#include "devkernels/primitives/reduce_copy_cpu.h"
#endif

/* Shares the entries of a table in shared memory out among a block's lanes. */
#define GDA_EACH_ENTRY(i, count)                                                                   \
    GDA_NO_UNROLL                                                                                  \
    for (int i = (int)gda_block().rank; (i) < (count); (i) += (int)gda_block().size)

GDA_DEVICE uint64_t gda_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* How much of `length` bytes lies in the `span` from `at` on. */
GDA_DEVICE uint64_t gda_clip(uint64_t length, uint64_t at, uint64_t span)
{
    return at < length ? gda_min(length - at, span) : 0;
}

GDA_DEVICE struct gda_partition gda_whole_grid(void)
{
    struct gda_partition partition = {gda_block_index(), gda_block_count()};
    return partition;
}

GDA_DEVICE struct gda_partition gda_this_block(void)
{
    struct gda_partition partition = {0, 1};
    return partition;
}

GDA_DEVICE void gda_list_copy(int entry, char *to, const char *from, uint64_t bytes)
{
    struct gda_operands *operands = &gda_smem()->operands;

    operands->to[entry] = to;
    operands->from[entry] = from;
    operands->bytes[entry] = to == from ? 0 : bytes;
}

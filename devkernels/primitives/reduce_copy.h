/*
 * Reduce-copy, whose inner loops differ by target. Each supplies
 *
 *   gda_reduction_run(number, chunk, partition)
 *   gda_copies_run(number, chunk, partition)
 *
 * with which a warp makes its share of one chunk of a work in shared memory. They have no sync, so
 * warps overlap each other's latency. They return the warp's `part` for the next work, which goes
 * first to the warps that had least of this one.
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

GDA_DEVICE struct gda_partition gda_all_warps(void)
{
    struct gda_partition partition = {gda_block().rank / GDA_WARP,
                                      (gda_block().size + GDA_WARP - 1) / GDA_WARP};
    return partition;
}

GDA_DEVICE struct gda_operands *gda_operands_of(unsigned work)
{
    return &gda_smem()->works[work].operands;
}

GDA_DEVICE void gda_list_copy(unsigned work, int entry, char *to, const char *from, uint64_t bytes)
{
    struct gda_operands *operands = gda_operands_of(work);

    operands->to[entry] = to;
    operands->from[entry] = from;
    operands->bytes[entry] = to == from ? 0 : bytes;
}

/* These two say what a work's operands are for. Every lane calls them, and a sync must follow. */
GDA_DEVICE void gda_set_reduction(unsigned work, struct gda_reduction reduction)
{
    if (gda_block().rank == 0)
        gda_smem()->works[work].reduction = reduction;
}

GDA_DEVICE void gda_set_copies(unsigned work, int count)
{
    struct gda_reduction copies = {0, 0, 0, count, 0, 0, GDA_UINT8};
    gda_set_reduction(work, copies);
}

GDA_DEVICE struct gda_chunk gda_whole_work(void)
{
    struct gda_chunk chunk = {0, UINT64_MAX, 0};
    return chunk;
}

/* With these two the whole block makes the first work, between two syncs. */
GDA_DEVICE void gda_block_reduce(struct gda_reduction reduction)
{
    gda_set_reduction(0, reduction);
    gda_sync(gda_block());
    gda_reduction_run(0, gda_whole_work(), gda_all_warps());
    gda_sync(gda_block());
}

GDA_DEVICE void gda_block_copy(int count, struct gda_chunk chunk)
{
    gda_set_copies(0, count);
    gda_sync(gda_block());
    gda_copies_run(0, chunk, gda_all_warps());
    gda_sync(gda_block());
}

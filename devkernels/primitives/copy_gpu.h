/* Shares a list of copies out among a GPU's lanes, a tile at a time. */
#pragma once

#include "devkernels/primitives/reduce_gpu.h"

/* A group of lanes takes a tile at a time, and has all of its loads in flight together. */
#define GDA_TILE_LANES 32U
#define GDA_IN_FLIGHT 16U
#define GDA_TILE (GDA_TILE_LANES * GDA_IN_FLIGHT * 16U)

/* Loads each aligned vector once for all the copies. Each lane has two vectors of a tile. */
GDA_DEVICE void gda_fan_out(int count, const char *from, uint64_t bytes,
                            struct gda_partition partition)
{
    const struct gda_operands *operands = &gda_smem()->operands;
    const uint32_t step = partition.parts * GDA_TILE, tiles = 4;

    static_assert(GDA_VECTOR_AT(2) == GDA_TILE, "a tile must go to the block that it always does");
    GDA_ASSUME_GLOBAL(from);
    GDA_NO_UNROLL
    for (uint64_t at = partition.part * GDA_TILE + 16 * threadIdx.x; at < bytes;
         at += tiles * step) {
        uint4 vectors[2 * tiles] = {};
        GDA_UNROLL
        for (unsigned i = 0; i < 2 * tiles; i++)
            if (at + (i / 2 * step + GDA_VECTOR_AT(i % 2)) < bytes)
                vectors[i] = *(const uint4 *)(from + at + (i / 2 * step + GDA_VECTOR_AT(i % 2)));
        GDA_NO_UNROLL
        for (int copy = 0; copy < count; copy++) {
            char *to = operands->to[copy] + at;
            uint64_t end = operands->bytes[copy];
            GDA_ASSUME_GLOBAL(to);
            GDA_UNROLL
            for (unsigned i = 0; i < 2 * tiles; i++)
                if (at + (i / 2 * step + GDA_VECTOR_AT(i % 2)) < end)
                    *(uint4 *)(to + (i / 2 * step + GDA_VECTOR_AT(i % 2))) = vectors[i];
        }
    }
}

/* Makes the block's share of the first `count` listed copies, between two syncs. */
GDA_OUTLINED void gda_block_copy(int count, struct gda_partition partition)
{
    const struct gda_operands *operands = &gda_smem()->operands;
    unsigned groups = blockDim.x / GDA_TILE_LANES, first = threadIdx.x / GDA_TILE_LANES;
    uint64_t longest = 0;

    __syncthreads();
    for (int i = 0; i < count; i++)
        longest = operands->bytes[i] > longest ? operands->bytes[i] : longest;
    int own = (int)threadIdx.x < count ? (int)threadIdx.x : 0;
    uintptr_t ends_of_own =
        (uintptr_t)operands->from[own] | (uintptr_t)operands->to[own] | operands->bytes[own];
    if (!__syncthreads_or(operands->from[own] != operands->from[0] || ends_of_own % 16) &&
        count > 1) {
        gda_fan_out(count, operands->from[0], longest, partition);
        longest = 0;
    }
    /* Groups move on to another copy with every tile, so that one long copy keeps them all busy. */
    GDA_NO_UNROLL
    for (uint64_t at = (uint64_t)partition.part * GDA_TILE; at < longest;
         at += (uint64_t)partition.parts * GDA_TILE) {
        GDA_NO_UNROLL
        for (int i = (int)first; i < count; i += (int)groups) {
            uint64_t bytes = operands->bytes[i];
            if (at < bytes)
                gda_copy_share<GDA_IN_FLIGHT, GDA_IN_FLIGHT>(
                    threadIdx.x % GDA_TILE_LANES, GDA_TILE_LANES, operands->to[i] + at,
                    operands->from[i] + at,
                    bytes - at < GDA_TILE ? (uint32_t)(bytes - at) : GDA_TILE);
        }
        first = first ? first - 1 : groups - 1;
    }
    __syncthreads();
}

/* The GPU's inner loops of a list of copies, which warps take a tile at a time. */
#pragma once

#include "devkernels/primitives/reduce_gpu.h"

#define GDA_IN_FLIGHT 16U
#define GDA_TILE GDA_VECTOR_AT(GDA_IN_FLIGHT)

/* Copies `bytes` of one aligned source to every target that is not empty, with one load for all. */
GDA_DEVICE uint32_t gda_fan_out(const struct gda_work *work, struct gda_chunk chunk, uint64_t bytes,
                                struct gda_partition partition)
{
    const unsigned unroll = 8;
    const char *from = gda_chunk_of(work->operands.from[0], chunk);

    GDA_ASSUME_GLOBAL(from);
    GDA_NO_UNROLL
    for (uint64_t at = partition.part * GDA_VECTOR_AT(unroll) + 16 * (threadIdx.x % GDA_WARP);
         at < bytes; at += partition.parts * GDA_VECTOR_AT(unroll)) {
        uint32_t left = gda_bytes_left(at, bytes);
        uint4 vectors[unroll] = {};
        GDA_UNROLL
        for (unsigned i = 0; i < unroll; i++)
            if (GDA_VECTOR_AT(i) < left)
                vectors[i] = *(const uint4 *)(from + at + GDA_VECTOR_AT(i));
        GDA_NO_UNROLL
        for (int copy = 0; copy < work->reduction.targets; copy++) {
            char *to = gda_chunk_of(work->operands.to[copy], chunk) + at;
            uint32_t wanted = work->operands.bytes[copy] ? left : 0;
            GDA_ASSUME_GLOBAL(to);
            GDA_UNROLL
            for (unsigned i = 0; i < unroll; i++)
                if (GDA_VECTOR_AT(i) < wanted)
                    *(uint4 *)(to + GDA_VECTOR_AT(i)) = vectors[i];
        }
    }
    return gda_part_after(partition, bytes / GDA_VECTOR_AT(unroll));
}

/* The length of the copies, if all that are not empty are the same but for an aligned target, or
 * else 0. */
GDA_DEVICE uint64_t gda_fan_out_bytes(const struct gda_work *work)
{
    const struct gda_operands *operands = &work->operands;
    bool differs = false;

    if (work->reduction.targets < 2)
        return 0;
    uint64_t bytes = operands->bytes[0] | operands->bytes[1];
    GDA_EACH_OPERAND (i, work->reduction.targets)
        differs |= operands->from[i] != operands->from[0] ||
                   (operands->bytes[i] && operands->bytes[i] != bytes) ||
                   ((uintptr_t)operands->from[i] | (uintptr_t)operands->to[i] | bytes) % 16;
    return gda_arch_any(gda_warp(), differs) ? 0 : bytes;
}

GDA_OUTLINED uint32_t gda_copy_tiles(unsigned number, uint64_t first, uint64_t span,
                                     uint32_t slot_at, uint32_t part, uint32_t parts)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_operands *operands = &work->operands;
    struct gda_chunk chunk = {first, span, slot_at};
    struct gda_partition partition = {part, parts};
    uint64_t each = gda_fan_out_bytes(work);

    if (each)
        return gda_fan_out(work, chunk, gda_clip(each, first, span), partition);
    GDA_NO_UNROLL
    for (int i = 0; i < work->reduction.targets; i++) {
        uint64_t bytes = gda_clip(operands->bytes[i], first, span);
        uint64_t at = (uint64_t)partition.part * GDA_TILE;
        GDA_NO_UNROLL
        for (; at < bytes; at += parts * GDA_TILE)
            gda_copy_share<GDA_IN_FLIGHT, GDA_IN_FLIGHT>(
                threadIdx.x % GDA_WARP, GDA_WARP, gda_chunk_of(operands->to[i], chunk) + at,
                gda_chunk_of(operands->from[i], chunk) + at,
                (uint32_t)gda_min(bytes - at, GDA_TILE));
        /* The warp's next tile lies this many past the copy's last. */
        partition.part = (uint32_t)(at - bytes) / GDA_TILE;
    }
    return partition.part;
}

GDA_DEVICE uint32_t gda_copies_run(unsigned number, struct gda_chunk chunk,
                                   struct gda_partition partition)
{
    if (!gda_smem()->works[number].reduction.targets)
        return partition.part;
    return gda_copy_tiles(number, chunk.at, chunk.span, chunk.slot_at, partition.part,
                          partition.parts);
}

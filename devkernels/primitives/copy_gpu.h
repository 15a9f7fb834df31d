/* The GPU's inner loops of a list of copies, which warps take a tile at a time. */
#pragma once

#include "devkernels/primitives/reduce_gpu.h"

#define GDA_IN_FLIGHT 16U
#define GDA_TILE GDA_VECTOR_AT(GDA_IN_FLIGHT)

/* Makes `bytes` of the copies from `first` to `end` that are not empty, with one load for all. */
GDA_DEVICE uint32_t gda_fan_out(const struct gda_work *work, int first, int end,
                                struct gda_chunk chunk, uint64_t bytes,
                                struct gda_partition partition)
{
    const unsigned unroll = 8;
    const char *from = gda_chunk_of(work->operands.from[first], chunk);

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
        for (int copy = first; copy < end; copy++) {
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

/* The end of the run of copies that are empty, or the same as `first` but for an aligned target. */
GDA_DEVICE int gda_fan_out_end(const struct gda_work *work, int first)
{
    const struct gda_operands *operands = &work->operands;
    const char *from = operands->from[first];
    uint64_t bytes = operands->bytes[first];
    int end = first + 1;

    if (((uintptr_t)from | (uintptr_t)operands->to[first] | bytes) % 16)
        return end;
    GDA_NO_UNROLL
    for (int i = end; i < work->reduction.targets && operands->from[i] == from; i++) {
        if (operands->bytes[i] && (operands->bytes[i] != bytes || (uintptr_t)operands->to[i] % 16))
            break;
        end = operands->bytes[i] ? i + 1 : end;
    }
    return end;
}

GDA_OUTLINED uint32_t gda_copy_tiles(unsigned number, uint64_t first, uint64_t span,
                                     uint32_t slot_at, uint32_t part, uint32_t parts)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_operands *operands = &work->operands;
    struct gda_chunk chunk = {first, span, slot_at};
    struct gda_partition partition = {part, parts};

    GDA_NO_UNROLL
    for (int i = 0, end; i < work->reduction.targets; i = end) {
        uint64_t bytes = gda_clip(operands->bytes[i], first, span);
        end = bytes ? gda_fan_out_end(work, i) : i + 1;
        if (end > i + 1) {
            partition.part = gda_fan_out(work, i, end, chunk, bytes, partition);
            continue;
        }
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

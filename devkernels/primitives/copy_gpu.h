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
GDA_DEVICE int gda_fan_out_end(const struct gda_work *work, int first, int last)
{
    const struct gda_operands *operands = &work->operands;
    const char *from = operands->from[first];
    uint64_t bytes = operands->bytes[first];
    int end = first + 1;

    if (((uintptr_t)from | (uintptr_t)operands->to[first] | bytes) % 16)
        return end;
    GDA_NO_UNROLL
    for (int i = end; i < last && operands->from[i] == from; i++) {
        if (operands->bytes[i] && (operands->bytes[i] != bytes || (uintptr_t)operands->to[i] % 16))
            break;
        end = operands->bytes[i] ? i + 1 : end;
    }
    return end;
}

/* Makes the runs that share a source among the copies from `first` to `last`. The lanes of their
 * entries are left with no `*tiles`. */
GDA_DEVICE uint32_t gda_fan_outs(const struct gda_work *work, int first, int last,
                                 struct gda_chunk chunk, struct gda_partition partition,
                                 uint32_t *tiles)
{
    int own = first + (int)(threadIdx.x % GDA_WARP);

    GDA_NO_UNROLL
    for (int i = first, end; i < last; i = end) {
        uint64_t bytes = gda_clip(work->operands.bytes[i], chunk.at, chunk.span);
        end = bytes ? gda_fan_out_end(work, i, last) : i + 1;
        if (end == i + 1)
            continue;
        partition.part = gda_fan_out(work, i, end, chunk, bytes, partition);
        *tiles = own >= i && own < end ? 0 : *tiles;
    }
    return partition.part;
}

/* In each of the first `lanes`, the sum of its value and those of the lanes before it. */
GDA_DEVICE uint32_t gda_warp_scan(uint32_t value, unsigned lanes)
{
    unsigned lane = threadIdx.x % GDA_WARP;

    GDA_NO_UNROLL
    for (unsigned distance = 1; distance < lanes; distance *= 2) {
        uint32_t earlier = gda_arch_shuffle(value, lane - distance);
        value += lane >= distance ? earlier : 0;
    }
    return lane < lanes ? value : UINT32_MAX;
}

/* Each lane counts one copy's tiles, so that a warp finds its own without a walk along the list,
 * during which it would have no loads in flight. */
GDA_OUTLINED uint32_t gda_copy_tiles(unsigned number, uint64_t first, uint64_t span,
                                     uint32_t slot_at, uint32_t part, uint32_t parts)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_operands *operands = &work->operands;
    const unsigned lane = threadIdx.x % GDA_WARP;
    struct gda_chunk chunk = {first, span, slot_at};

    GDA_NO_UNROLL
    for (int base = 0; base < work->reduction.targets; base += GDA_WARP) {
        int own = base + (int)lane, last = min(base + (int)GDA_WARP, work->reduction.targets);
        uint64_t bytes = own < last ? gda_clip(operands->bytes[own], first, span) : 0;
        uint32_t tiles = (uint32_t)((bytes + GDA_TILE - 1) / GDA_TILE);
        if (gda_arch_count(tiles && lane && operands->from[own] == operands->from[own - 1]))
            part = gda_fan_outs(work, base, last, chunk, {part, parts}, &tiles);
        unsigned count = (unsigned)(last - base);
        uint32_t end = gda_warp_scan(tiles, count), total = gda_arch_shuffle(end, count - 1);
        GDA_NO_UNROLL
        for (; part < total; part += parts) {
            unsigned owner = gda_arch_count(end <= part), i = (unsigned)base + owner;
            uint64_t at = (uint64_t)(part - gda_arch_shuffle(end - tiles, owner)) * GDA_TILE;
            gda_copy_share<GDA_IN_FLIGHT, GDA_IN_FLIGHT>(
                lane, GDA_WARP, gda_chunk_of(operands->to[i], chunk) + at,
                gda_chunk_of(operands->from[i], chunk) + at,
                (uint32_t)gda_min(gda_clip(operands->bytes[i], first, span) - at, GDA_TILE));
        }
        part -= total;
    }
    return part;
}

GDA_DEVICE uint32_t gda_copies_run(unsigned number, struct gda_chunk chunk,
                                   struct gda_partition partition)
{
    if (!gda_smem()->works[number].reduction.targets)
        return partition.part;
    return gda_copy_tiles(number, chunk.at, chunk.span, chunk.slot_at, partition.part,
                          partition.parts);
}

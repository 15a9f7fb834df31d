/* A copy and a sum for short calls, whose time goes in instructions. They take whole, aligned
 * vectors, spread them over all lanes, and have none of reduce-copy's cases. */
#pragma once

#include <assert.h>

#include "devkernels/primitives/reduce_copy.h"

static_assert(GDA_SHORT_MEMBERS * 64 <= GDA_GPU_LANES, "each member gets one of the widest warps");

typedef struct {
    uint64_t words[2];
} __attribute__((aligned(16), may_alias)) gda_vector;

GDA_DEVICE gda_vector *gda_vector_at(const char *base, uint32_t at)
{
    gda_vector *vector = (gda_vector *)((uintptr_t)base + at);

    GDA_ASSUME_GLOBAL(vector);
    return vector;
}

GDA_OUTLINED void gda_short_copy_any(uint32_t lane, uint32_t lanes, char *to, const char *from,
                                     uint32_t bytes)
{
    gda_group run = gda_block();

    run.rank = lane;
    run.size = lanes;
    gda_arch_copy(run, to, from, bytes);
}

/* One lane's part of a copy of up to GDA_SHORT_COPY_LOADS vectors for each. A warp takes one piece,
 * so that its offsets are constants. With no loop, the loads need not wait for the target. */
GDA_DEVICE void gda_short_copy(uint32_t lane, uint32_t lane_bits, char *to, const char *from,
                               uint32_t bytes, bool aligned, bool writes)
{
    if (!GDA_SLOW_LANES || GDA_UNLIKELY(!aligned)) {
        gda_short_copy_any(lane, 1U << lane_bits, to, from, writes ? bytes : 0);
        return;
    }
    const int32_t apart = 16 * GDA_WARP;
    uint32_t piece = ((bytes + (16U << lane_bits) - 1) >> lane_bits) / 16 * (uint32_t)apart;
    uint32_t start = lane / GDA_WARP * piece, at = start + 16 * (lane % GDA_WARP);
    int32_t left = (int32_t)(start + piece < bytes ? start + piece : bytes) - (int32_t)at;
    gda_vector vectors[GDA_SHORT_COPY_LOADS];

    GDA_UNROLL
    for (int32_t i = 0; i < (int32_t)GDA_SHORT_COPY_LOADS; i++)
        if (i * apart < left)
            vectors[i] = gda_vector_at(from, at)[i * (int32_t)GDA_WARP];
    left = writes ? left : 0;
    GDA_UNROLL
    for (int32_t i = 0; i < (int32_t)GDA_SHORT_COPY_LOADS; i++)
        if (i * apart < left)
            gda_vector_at(to, at)[i * (int32_t)GDA_WARP] = vectors[i];
}

/* Sums the first work's sources, one for each member. The result goes to those of its targets that
 * are not NULL, and likewise to `also`. */
struct gda_listed_sum {
    uint32_t bytes;
    int members;
    float factor;
    char *also;
};

GDA_DEVICE gda_vector gda_vectors_sum(gda_type type, const gda_vector *vectors, int batch,
                                      struct gda_listed_sum sum)
{
    gda_vector result;

    GDA_UNROLL
    for (int word = 0; word < 2; word++) {
        struct gda_partial partial;
        gda_partial_start(type, GDA_SUM, &partial);
        GDA_UNROLL
        for (int i = 0; i < batch; i++)
            if (i < sum.members)
                gda_partial_reduce(type, GDA_SUM, &partial, vectors[i].words[word], 0);
        result.words[word] = gda_partial_times(type, &partial, sum.factor);
    }
    return result;
}

/* For at most `batch` members. A lane's loads of a pass are all in flight together. */
GDA_DEVICE void gda_listed_sum_of(gda_type type, int batch, struct gda_listed_sum sum)
{
    const struct gda_operands *operands = gda_operands_of(0);
    const uint32_t apart = 16 * gda_block().size, depth = GDA_SHORT_MEMBERS / (uint32_t)batch;

    GDA_NO_UNROLL
    for (uint32_t first = 16 * gda_block().rank; first < sum.bytes; first += depth * apart) {
        gda_vector vectors[GDA_SHORT_MEMBERS] = {{{0, 0}}};
        GDA_UNROLL
        for (int i = 0; i < GDA_SHORT_MEMBERS; i++) {
            uint32_t at = first + (uint32_t)(i / batch) * apart;
            if (i % batch < sum.members && at < sum.bytes)
                vectors[i] = *gda_vector_at(operands->from[i % batch], at);
        }
        GDA_UNROLL
        for (uint32_t i = 0; i < depth; i++) {
            uint32_t at = first + i * apart;
            gda_vector result = gda_vectors_sum(type, vectors + i * (uint32_t)batch, batch, sum);
            if (sum.also && at < sum.bytes)
                *gda_vector_at(sum.also, at) = result;
            GDA_UNROLL
            for (int member = 0; member < batch; member++)
                if (member < sum.members && at < sum.bytes && operands->to[member])
                    *gda_vector_at(operands->to[member], at) = result;
        }
    }
}

GDA_DEVICE void gda_listed_sum_as(gda_type type, struct gda_listed_sum sum)
{
    if (sum.members > 4)
        gda_listed_sum_of(type, 8, sum);
    else if (sum.members > 2)
        gda_listed_sum_of(type, 4, sum);
    else
        gda_listed_sum_of(type, 2, sum);
}

GDA_DEVICE void gda_listed_sum_run(gda_type type, struct gda_listed_sum sum)
{
    if (type == GDA_FLOAT32)
        gda_listed_sum_as(GDA_FLOAT32, sum);
    else if (type == GDA_BFLOAT16)
        gda_listed_sum_as(GDA_BFLOAT16, sum);
    else
        gda_listed_sum_as(GDA_FLOAT16, sum);
}

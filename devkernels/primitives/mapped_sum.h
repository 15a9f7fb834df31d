/* A short sum straight from and to the buffers that the members' headers name. It makes no lists,
 * and spreads over all lanes, which saves a GPU a microsecond over reduce-copy. */
#pragma once

#include "devkernels/primitives/header.h"

typedef struct {
    uint64_t words[2];
} __attribute__((aligned(16), may_alias)) gda_vector;

/* The block's bytes of each input. They go to `output`, or if that is NULL to every member's. */
struct gda_mapped_sum {
    uint64_t at;
    uint32_t bytes;
    int members, self;
    const char *own_input, *slots; /* for the members whose headers name no input */
    uint32_t slot_stride;
    char *output;
};

/* Whether the headers allow such a sum. Each warp works it out, which spares the block a sync. */
GDA_DEVICE bool gda_headers_fit_sum(const struct gda_large_call *call)
{
    const struct gda_header *headers = gda_smem()->large.headers;
    bool may_stage = call->common.func == GDA_FUNC_REDUCE_SCATTER && call->chunks == 1;
    bool unfit = (uintptr_t)call->common.send % 16 != 0;
    gda_group warp = gda_warp();

    GDA_EACH_MEMBER (member, warp, &call->common.comm) {
        struct gda_header header = headers[member];
        unfit |=
            (!header.send & !may_stage) | !header.recv | ((header.send | header.recv) % 16 != 0);
    }
    return !gda_arch_any(warp, unfit);
}

GDA_DEVICE uint64_t gda_sum_input(const struct gda_mapped_sum *sum, int member)
{
    uint64_t mapped = gda_smem()->large.headers[member].send;

    return mapped ? mapped + sum->at
                  : (uintptr_t)(member == sum->self
                                    ? sum->own_input
                                    : sum->slots + (uint32_t)member * sum->slot_stride);
}

GDA_DEVICE gda_vector *gda_vector_at(uint64_t address)
{
    gda_vector *vector = (gda_vector *)address;

    GDA_ASSUME_GLOBAL(vector);
    return vector;
}

GDA_DEVICE gda_vector gda_vectors_sum(gda_type type, const gda_vector *vectors, int batch,
                                      int count)
{
    gda_vector sum;

    GDA_UNROLL
    for (int word = 0; word < 2; word++) {
        struct gda_partial partial;
        gda_partial_start(type, GDA_SUM, &partial);
        GDA_UNROLL
        for (int i = 0; i < batch; i++)
            if (i < count)
                gda_partial_reduce(type, GDA_SUM, &partial, vectors[i].words[word], 0);
        sum.words[word] = gda_partial_finish(type, &partial, 0);
    }
    return sum;
}

/* For at most `batch` members. A lane's loads of a pass are all in flight together. */
GDA_DEVICE void gda_mapped_sum_of(gda_type type, int batch, struct gda_mapped_sum sum)
{
    const struct gda_header *headers = gda_smem()->large.headers;
    const uint32_t apart = 16 * gda_block().size, depth = GDA_MAPPED_SUM_LOADS / (uint32_t)batch;

    GDA_NO_UNROLL
    for (uint32_t first = 16 * gda_block().rank; first < sum.bytes; first += depth * apart) {
        gda_vector vectors[GDA_MAPPED_SUM_LOADS] = {{{0, 0}}};
        GDA_UNROLL
        for (int i = 0; i < GDA_MAPPED_SUM_LOADS; i++) {
            uint32_t at = first + (uint32_t)(i / batch) * apart;
            if (i % batch < sum.members && at < sum.bytes)
                vectors[i] = *gda_vector_at(gda_sum_input(&sum, i % batch) + at);
        }
        GDA_UNROLL
        for (uint32_t i = 0; i < depth; i++) {
            uint32_t at = first + i * apart;
            gda_vector result =
                gda_vectors_sum(type, vectors + i * (uint32_t)batch, batch, sum.members);
            if (sum.output && at < sum.bytes)
                *gda_vector_at((uintptr_t)sum.output + at) = result;
            GDA_UNROLL
            for (int member = 0; member < batch; member++)
                if (!sum.output && member < sum.members && at < sum.bytes)
                    *gda_vector_at(headers[member].recv + sum.at + at) = result;
        }
    }
}

GDA_DEVICE void gda_mapped_sum_as(gda_type type, struct gda_mapped_sum sum)
{
    if (sum.members > 4)
        gda_mapped_sum_of(type, 8, sum);
    else if (sum.members > 2)
        gda_mapped_sum_of(type, 4, sum);
    else
        gda_mapped_sum_of(type, 2, sum);
}

GDA_DEVICE void gda_mapped_sum_run(gda_type type, struct gda_mapped_sum sum)
{
    if (type == GDA_FLOAT32)
        gda_mapped_sum_as(GDA_FLOAT32, sum);
    else if (type == GDA_BFLOAT16)
        gda_mapped_sum_as(GDA_BFLOAT16, sum);
    else
        gda_mapped_sum_as(GDA_FLOAT16, sum);
}

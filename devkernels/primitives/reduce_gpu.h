/* The GPU's inner loop of a reduction. */
#pragma once

#include "devkernels/primitives/smem.h"

GDA_DEVICE struct gda_smem *gda_smem(void)
{
    __shared__ struct gda_smem smem;
    return &smem;
}

GDA_DEVICE void gda_vector_store(char *to, ulonglong2 vector)
{
    GDA_ASSUME_GLOBAL(to);
    if (GDA_LIKELY((uintptr_t)to % 16 == 0)) {
        *(ulonglong2 *)to = vector;
        return;
    }
    unsigned size = (uintptr_t)to % 4 == 0 ? 4 : (uintptr_t)to % 2 == 0 ? 2 : 1;
    GDA_NO_UNROLL
    for (unsigned at = 0; at < 16; at += size) {
        gda_element_store(size == 4   ? GDA_UINT32
                          : size == 2 ? GDA_FLOAT16
                                      : GDA_UINT8,
                          to + at, 0, vector.x);
        vector.x = vector.x >> 8 * size | vector.y << (64 - 8 * size);
        vector.y >>= 8 * size;
    }
}

/* A lane works on `unroll` vectors at a time, which lie a block's width apart. */
#define GDA_VECTOR_AT(vector) ((vector) * 16 * GDA_COLLECTIVE_LANES)

/* Starts the loads of the next `batch` sources, as far as they and the bytes go. */
template <int batch, int unroll>
GDA_DEVICE void gda_load_vectors(const struct gda_reduction *reduction, int first, uint64_t at,
                                 uint64_t end, ulonglong2 (*vectors)[unroll])
{
    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        bool exists = first + i < reduction->sources;
        const char *from =
            gda_source(&gda_smem()->operands, reduction->stride, exists ? first + i : 0) + at;
        GDA_ASSUME_GLOBAL(from);
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++)
            if (exists && at + GDA_VECTOR_AT(vector) < end)
                vectors[i][vector] = *(const ulonglong2 *)(from + GDA_VECTOR_AT(vector));
    }
}

template <int batch, int unroll>
GDA_DEVICE void gda_reduce_batch(gda_type type, unsigned op, int first, int sources, int vector,
                                 const ulonglong2 (*vectors)[unroll],
                                 struct gda_partial partials[2])
{
    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        if (first + i >= sources)
            continue;
        uint64_t scale =
            op == GDA_PREMUL_SUM ? gda_widen(type, gda_smem()->operands.scale[first + i]) : 0;
        gda_partial_reduce(type, op, &partials[0], vectors[i][vector].x, scale);
        gda_partial_reduce(type, op, &partials[1], vectors[i][vector].y, scale);
    }
}

/* Reduces the bytes from `start` to `end`, where every source is 16-byte aligned. */
template <int unroll>
GDA_DEVICE void gda_reduce_vectors(gda_type type, const struct gda_reduction *reduction,
                                   uint64_t start, uint64_t end)
{
    const int batch = 4;

    GDA_NO_UNROLL
    for (uint64_t at = start + reduction->partition.part * GDA_VECTOR_AT(unroll) + 16 * threadIdx.x;
         at < end; at += reduction->partition.parts * GDA_VECTOR_AT(unroll)) {
        struct gda_partial partials[unroll][2];
        GDA_UNROLL
        for (int i = 0; i < 2 * unroll; i++)
            gda_partial_start(type, reduction->op, &partials[i / 2][i % 2]);
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->sources; first += batch) {
            ulonglong2 vectors[batch][unroll] = {};
            gda_load_vectors<batch, unroll>(reduction, first, at, end, vectors);
#define GDA_REDUCE(op)                                                                             \
    GDA_UNROLL                                                                                     \
    for (int vector = 0; vector < unroll; vector++)                                                \
    gda_reduce_batch<batch, unroll>(type, op, first, reduction->sources, vector, vectors,          \
                                    partials[vector])
            GDA_WITH_CONSTANT_OP(reduction->op, GDA_REDUCE);
#undef GDA_REDUCE
        }
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++) {
            ulonglong2 result = {
                gda_partial_finish(type, &partials[vector][0], reduction->divisor),
                gda_partial_finish(type, &partials[vector][1], reduction->divisor)};
            GDA_NO_UNROLL
            for (int target = 0; at + GDA_VECTOR_AT(vector) < end && target < reduction->targets;
                 target++)
                gda_vector_store(gda_smem()->operands.to[target] + at + GDA_VECTOR_AT(vector),
                                 result);
        }
    }
}

/* The same for a sum of at most `batch` sources into aligned targets. Memory runs at its rate only
 * with about 64 KiB in flight on each SM, so the next loads start before the stores. */
template <int batch, int unroll>
GDA_DEVICE void gda_sum_vectors(gda_type type, const struct gda_reduction *reduction,
                                uint64_t start, uint64_t end)
{
    uint64_t at = start + reduction->partition.part * GDA_VECTOR_AT(unroll) + 16 * threadIdx.x;
    ulonglong2 vectors[batch][unroll] = {}, results[unroll];

    gda_load_vectors<batch, unroll>(reduction, 0, at, end, vectors);
    GDA_NO_UNROLL
    for (uint64_t next; at < end; at = next) {
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++) {
            struct gda_partial partials[2];
            gda_partial_start(type, GDA_SUM, &partials[0]);
            gda_partial_start(type, GDA_SUM, &partials[1]);
            gda_reduce_batch<batch, unroll>(type, GDA_SUM, 0, reduction->sources, vector, vectors,
                                            partials);
            results[vector].x = gda_partial_finish(type, &partials[0], reduction->divisor);
            results[vector].y = gda_partial_finish(type, &partials[1], reduction->divisor);
        }
        next = at + reduction->partition.parts * GDA_VECTOR_AT(unroll);
        if (next < end)
            gda_load_vectors<batch, unroll>(reduction, 0, next, end, vectors);
        GDA_NO_UNROLL
        for (int target = 0; target < reduction->targets; target++) {
            char *to = gda_smem()->operands.to[target] + at;
            GDA_ASSUME_GLOBAL(to);
            GDA_UNROLL
            for (int vector = 0; vector < unroll; vector++)
                if (at + GDA_VECTOR_AT(vector) < end)
                    *(ulonglong2 *)(to + GDA_VECTOR_AT(vector)) = results[vector];
        }
    }
}

/* Reduces everything outside `start` to `end`, one element a lane. */
GDA_DEVICE void gda_reduce_rest(gda_type type, const struct gda_reduction *reduction,
                                uint64_t start, uint64_t end)
{
    const struct gda_operands *operands = &gda_smem()->operands;
    const unsigned size = GDA_SIZE_OF(type), batch = 4;
    uint64_t rest = reduction->bytes - (end - start);

    GDA_NO_UNROLL
    for (uint64_t i = size * (reduction->partition.part * GDA_COLLECTIVE_LANES + threadIdx.x);
         i < rest; i += size * reduction->partition.parts * GDA_COLLECTIVE_LANES) {
        uint64_t at = i < start ? i : i + (end - start), value = gda_identity(type, reduction->op);
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->sources; first += batch) {
            uint64_t elements[batch];
            int count = reduction->sources - first;
            GDA_UNROLL
            for (int m = 0; m < (int)batch; m++) {
                const char *from =
                    gda_source(operands, reduction->stride, first + (m < count ? m : 0));
                elements[m] = gda_element_load(type, from + at, 0);
            }
            GDA_NO_UNROLL
            for (int m = 0; m < (int)batch && m < count; m++) {
                uint64_t scale = reduction->op == GDA_PREMUL_SUM ? operands->scale[first + m] : 0;
                value = gda_reduce_element(type, reduction->op, value, gda_widen(type, elements[0]),
                                           gda_widen(type, scale));
                GDA_UNROLL
                for (unsigned next = 1; next < batch; next++)
                    elements[next - 1] = elements[next];
            }
        }
        if (reduction->divisor)
            value = gda_average(type, value, reduction->divisor);
        GDA_NO_UNROLL
        for (int target = 0; target < reduction->targets; target++)
            gda_element_store(type, operands->to[target] + at, 0, gda_narrow(type, value));
    }
}

/* With `tail`, leaves out the whole vectors. A struct would be passed through memory. */
GDA_OUTLINED void gda_reduce_any(gda_type type, uint64_t bytes, uint32_t stride, int32_t sources,
                                 int32_t targets, int32_t divisor, uint32_t op, uint32_t part,
                                 uint32_t parts, bool tail)
{
    const struct gda_reduction job = {bytes, stride, sources, targets, divisor, op, {part, parts}};
    const char *const *from = gda_smem()->operands.from;
    int source = !stride && (int)threadIdx.x < sources ? (int)threadIdx.x : 0;
    uint64_t start = -(uintptr_t)from[0] % 16, end = 0;

    if (__syncthreads_or((uintptr_t)(from[source] + start) % 16 != 0) || start > bytes)
        start = 0;
    else
        end = bytes - (bytes - start) % 16;
    switch (type) {
#define GDA_CASE(type)                                                                             \
    case type:                                                                                     \
        gda_reduce_vectors<GDA_SIZE_OF(type) == 1 ? 1 : 2>(type, &job, start, tail ? start : end); \
        gda_reduce_rest(type, &job, start, end);                                                   \
        break;
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    }
}

GDA_DEVICE void gda_sum_as(gda_type type, const struct gda_reduction *job, uint64_t start,
                           uint64_t end)
{
    if (job->sources > 4)
        gda_sum_vectors<8, 2>(type, job, start, end);
    else
        gda_sum_vectors<4, 4>(type, job, start, end);
}

/* Sums of the common floats from a few sources get twice the loads in flight. */
GDA_OUTLINED void gda_quick_sum(gda_type type, uint64_t start, uint64_t end, uint32_t stride,
                                int32_t sources, int32_t targets, int32_t divisor, uint32_t part,
                                uint32_t parts)
{
    const struct gda_reduction job = {end,     stride,  sources,      targets,
                                      divisor, GDA_SUM, {part, parts}};

    if (type == GDA_FLOAT32)
        gda_sum_as(GDA_FLOAT32, &job, start, end);
    else if (type == GDA_BFLOAT16)
        gda_sum_as(GDA_BFLOAT16, &job, start, end);
    else
        gda_sum_as(GDA_FLOAT16, &job, start, end);
}

/* Makes the block's share of the reduction whose operands are listed, between two syncs. */
GDA_DEVICE void gda_block_reduce(gda_type type, struct gda_reduction job)
{
    const struct gda_operands *operands = &gda_smem()->operands;
    int lane = (int)threadIdx.x;

    __syncthreads();
    uintptr_t first = (uintptr_t)operands->from[0], start = -first % 16;
    uintptr_t source = !job.stride && lane < job.sources ? (uintptr_t)operands->from[lane] : first;
    uintptr_t target = lane < job.targets ? (uintptr_t)operands->to[lane] : first;
    bool aligned = !__syncthreads_or(((source ^ first) | (target ^ first)) % 16 != 0);
    bool common = type == GDA_FLOAT32 || type == GDA_BFLOAT16 || type == GDA_FLOAT16;
    bool quick = aligned && common && (job.op == GDA_SUM || job.op == GDA_AVG) &&
                 job.sources <= 8 && start <= job.bytes;

    if (quick)
        gda_quick_sum(type, start, job.bytes - (job.bytes - start) % 16, job.stride, job.sources,
                      job.targets, job.divisor, job.partition.part, job.partition.parts);
    if (!quick || (start | job.bytes) % 16)
        gda_reduce_any(type, job.bytes, job.stride, job.sources, job.targets, job.divisor, job.op,
                       job.partition.part, job.partition.parts, quick);
    __syncthreads();
}

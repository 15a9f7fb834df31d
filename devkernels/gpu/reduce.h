/* The GPU's inner loop of a reduction. */
#ifndef DEVKERNELS_GPU_REDUCE_H
#define DEVKERNELS_GPU_REDUCE_H

#include "devkernels/collectives/numeric.h"

/* The members whose loads a lane has in flight before its first add. */
#define GDA_BATCH 8

GDA_DEVICE struct gda_sources *gda_port_sources(void)
{
    __shared__ struct gda_sources sources;
    return &sources;
}

GDA_DEVICE ulonglong2 gda_vector_load(const char *from)
{
    GDA_ASSUME_GLOBAL(from);
    return *(const ulonglong2 *)from;
}

GDA_DEVICE uint64_t gda_element_load(gda_type type, const char *from)
{
    GDA_ASSUME_GLOBAL(from);
    switch (GDA_SIZE_OF(type)) {
    case 1: return *(const uint8_t *)from;
    case 2: return *(const uint16_t *)from;
    case 4: return *(const uint32_t *)from;
    default: return *(const uint64_t *)from;
    }
}

GDA_DEVICE void gda_element_store(gda_type type, char *to, uint64_t element)
{
    GDA_ASSUME_GLOBAL(to);
    switch (GDA_SIZE_OF(type)) {
    case 1: *(uint8_t *)to = (uint8_t)element; break;
    case 2: *(uint16_t *)to = (uint16_t)element; break;
    case 4: *(uint32_t *)to = (uint32_t)element; break;
    default: *(uint64_t *)to = element;
    }
}

GDA_DEVICE void gda_vector_store(gda_type type, char *to, uint64_t low, uint64_t high)
{
    GDA_ASSUME_GLOBAL(to);
    if (GDA_LIKELY((uintptr_t)to % 16 == 0)) {
        *(ulonglong2 *)to = make_ulonglong2(low, high);
        return;
    }
    GDA_EACH_ELEMENT (i, type) {
        gda_element_store(type, to + i * GDA_SIZE_OF(type), low >> 8 * GDA_SIZE_OF(type) * i);
        gda_element_store(type, to + 8 + i * GDA_SIZE_OF(type), high >> 8 * GDA_SIZE_OF(type) * i);
    }
}

/* Folds the next `batch` members' vectors in, at each of a lane's places. */
template <int batch, int places>
GDA_DEVICE void gda_fold_vectors(gda_type type, unsigned op, const struct gda_reduction *reduction,
                                 int first, const uint64_t *at, const bool *live,
                                 struct gda_partial (*partials)[2])
{
    ulonglong2 vectors[batch][places];
    int count = reduction->members - first;

    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        GDA_UNROLL
        for (int place = 0; place < places; place++)
            if (i < count && live[place])
                vectors[i][place] =
                    gda_vector_load(reduction->sources->from[first + i] + at[place]);
            else
                vectors[i][place] = make_ulonglong2(0, 0);
    }
    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        if (i >= count)
            continue;
        uint64_t scale = op == GDA_PREMUL_SUM ? reduction->sources->scale[first + i] : 0;
        GDA_UNROLL
        for (int place = 0; place < places; place++) {
            gda_partial_fold(type, op, &partials[place][0], vectors[i][place].x, scale);
            gda_partial_fold(type, op, &partials[place][1], vectors[i][place].y, scale);
        }
    }
}

/* Reduces the bytes from `start` to `end`, where every input is 16-byte aligned. */
template <int batch, int places>
GDA_DEVICE void gda_reduce_vectors(gda_type type, const struct gda_reduction *reduction,
                                   uint64_t start, uint64_t end)
{
    uint64_t step = 16 * (uint64_t)gridDim.x * blockDim.x;

    GDA_NO_UNROLL
    for (start += 16 * (blockIdx.x * blockDim.x + threadIdx.x); start < end;
         start += places * step) {
        struct gda_partial partials[places][2];
        uint64_t at[places];
        bool live[places];
        GDA_UNROLL
        for (int place = 0; place < places; place++) {
            at[place] = start + place * step;
            live[place] = at[place] < end;
            gda_partial_start(type, reduction->op, &partials[place][0]);
            gda_partial_start(type, reduction->op, &partials[place][1]);
        }
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->members; first += batch) {
#define GDA_FOLD(op) gda_fold_vectors<batch, places>(type, op, reduction, first, at, live, partials)
            GDA_WITH_CONSTANT_OP(reduction->op, GDA_FOLD);
#undef GDA_FOLD
        }
        GDA_UNROLL
        for (int place = 0; place < places; place++)
            if (live[place])
                gda_vector_store(type, reduction->to + at[place],
                                 gda_partial_finish(type, &partials[place][0], reduction->divisor),
                                 gda_partial_finish(type, &partials[place][1], reduction->divisor));
    }
}

/* Reduces everything outside `start` to `end`, one element a lane. */
GDA_DEVICE void gda_reduce_rest(gda_type type, const struct gda_reduction *reduction,
                                uint64_t start, uint64_t end)
{
    const struct gda_sources *sources = reduction->sources;
    uint64_t size = GDA_SIZE_OF(type), rest = reduction->bytes - (end - start);

    GDA_NO_UNROLL
    for (uint64_t i = size * (blockIdx.x * blockDim.x + threadIdx.x); i < rest;
         i += size * gridDim.x * blockDim.x) {
        uint64_t at = i < start ? i : i + (end - start), value = gda_identity(type, reduction->op);
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->members; first += GDA_BATCH) {
            uint64_t elements[GDA_BATCH];
            int count = reduction->members - first;
            GDA_UNROLL
            for (int m = 0; m < GDA_BATCH; m++)
                elements[m] = m < count ? gda_element_load(type, sources->from[first + m] + at) : 0;
            GDA_UNROLL
            for (int m = 0; m < GDA_BATCH; m++)
                if (m < count)
                    value = gda_fold(type, reduction->op, value, gda_widen(type, elements[m]),
                                     sources->scale[first + m]);
        }
        if (reduction->divisor)
            value = gda_average(type, value, reduction->divisor);
        gda_element_store(type, reduction->to + at, gda_narrow(type, value));
    }
}

GDA_DEVICE void gda_port_reduce(gda_type type, const struct gda_reduction *reduction)
{
    const char *const *from = reduction->sources->from;
    uint64_t start = -(uintptr_t)from[0] % 16, end = 0;
    int member = (int)threadIdx.x < reduction->members ? (int)threadIdx.x : 0;
    bool skewed = __syncthreads_or((uintptr_t)(from[member] + start) % 16 != 0);

    if (skewed || start > reduction->bytes)
        start = 0;
    else
        end = reduction->bytes - (reduction->bytes - start) % 16;
    /* Memory runs at its rate only with about 64 KiB in flight on each processor. */
    if (reduction->members <= 2)
        gda_reduce_vectors<2, 4>(type, reduction, start, end);
    else
        gda_reduce_vectors<GDA_BATCH, 2>(type, reduction, start, end);
    gda_reduce_rest(type, reduction, start, end);
}

#endif

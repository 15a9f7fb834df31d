/* The GPU's inner loop of a reduction. */
#ifndef DEVKERNELS_GPU_REDUCE_H
#define DEVKERNELS_GPU_REDUCE_H

#include "devkernels/collectives/desk.h"

GDA_DEVICE union gda_desk *gda_port_desk(void)
{
    __shared__ union gda_desk desk;
    return &desk;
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

/* A lane's `places` vectors, which lie a block's width apart. */
template <int places> struct gda_vectors {
    uint64_t at;
    bool live[places];
    struct gda_partial partials[places][2];
};

#define GDA_PLACE(place) ((place) * 16 * GDA_COLLECTIVE_LANES)

/* Folds the next `batch` sources in. All their loads are in flight before the first add. */
template <int batch, int places>
GDA_DEVICE void gda_fold_vectors(gda_type type, unsigned op, const struct gda_reduction *reduction,
                                 int first, struct gda_vectors<places> *own)
{
    const struct gda_ends *ends = &gda_port_desk()->large.ends;
    ulonglong2 vectors[batch][places];
    int count = reduction->sources - first;

    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        const char *from =
            gda_source(ends, reduction->stride, first + (i < count ? i : 0)) + own->at;
        GDA_ASSUME_GLOBAL(from);
        GDA_UNROLL
        for (int place = 0; place < places; place++)
            vectors[i][place] = i < count && own->live[place]
                                    ? *(const ulonglong2 *)(from + GDA_PLACE(place))
                                    : make_ulonglong2(0, 0);
    }
    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        if (i >= count)
            continue;
        uint64_t scale = op == GDA_PREMUL_SUM ? gda_widen(type, ends->scale[first + i]) : 0;
        GDA_UNROLL
        for (int place = 0; place < places; place++) {
            gda_partial_fold(type, op, &own->partials[place][0], vectors[i][place].x, scale);
            gda_partial_fold(type, op, &own->partials[place][1], vectors[i][place].y, scale);
        }
    }
}

/* Reduces the bytes from `start` to `end`, where every source is 16-byte aligned. Unless it may
 * take `any` operation, it adds and does not divide. */
template <int batch, int places, bool any>
GDA_DEVICE void gda_reduce_vectors(gda_type type, const struct gda_reduction *reduction,
                                   uint64_t start, uint64_t end)
{
    const unsigned op = any ? reduction->op : (unsigned)GDA_SUM;
    struct gda_vectors<places> own;

    GDA_NO_UNROLL
    for (own.at = start + reduction->share.part * GDA_PLACE(places) + 16 * threadIdx.x;
         own.at < end; own.at += reduction->share.parts * GDA_PLACE(places)) {
        ulonglong2 results[places];
        GDA_UNROLL
        for (int place = 0; place < places; place++) {
            own.live[place] = own.at + GDA_PLACE(place) < end;
            gda_partial_start(type, op, &own.partials[place][0]);
            gda_partial_start(type, op, &own.partials[place][1]);
        }
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->sources; first += batch) {
#define GDA_FOLD(op) gda_fold_vectors<batch, places>(type, op, reduction, first, &own)
            GDA_WITH_CONSTANT_OP(op, GDA_FOLD);
#undef GDA_FOLD
        }
        int32_t divisor = any || gda_is_float(type) ? reduction->divisor : 0;
        GDA_UNROLL
        for (int place = 0; place < places; place++)
            results[place] =
                make_ulonglong2(gda_partial_finish(type, &own.partials[place][0], divisor),
                                gda_partial_finish(type, &own.partials[place][1], divisor));
        GDA_NO_UNROLL
        for (int target = 0; target < reduction->targets; target++) {
            char *to = gda_port_desk()->large.ends.to[target] + own.at;
            GDA_UNROLL
            for (int place = 0; place < places; place++)
                if (own.live[place])
                    gda_vector_store(to + GDA_PLACE(place), results[place]);
        }
    }
}

/* Reduces everything outside `start` to `end`, one element a lane. */
GDA_DEVICE void gda_reduce_rest(gda_type type, const struct gda_reduction *reduction,
                                uint64_t start, uint64_t end)
{
    const struct gda_ends *ends = &gda_port_desk()->large.ends;
    const unsigned size = GDA_SIZE_OF(type), batch = 4;
    uint64_t rest = reduction->bytes - (end - start);

    GDA_NO_UNROLL
    for (uint64_t i = size * (reduction->share.part * GDA_COLLECTIVE_LANES + threadIdx.x); i < rest;
         i += size * reduction->share.parts * GDA_COLLECTIVE_LANES) {
        uint64_t at = i < start ? i : i + (end - start), value = gda_identity(type, reduction->op);
        GDA_NO_UNROLL
        for (int first = 0; first < reduction->sources; first += batch) {
            uint64_t elements[batch];
            int count = reduction->sources - first;
            GDA_UNROLL
            for (int m = 0; m < (int)batch; m++) {
                const char *from = gda_source(ends, reduction->stride, first + (m < count ? m : 0));
                elements[m] = gda_element_load(type, from + at, 0);
            }
            GDA_NO_UNROLL
            for (int m = 0; m < (int)batch && m < count; m++) {
                uint64_t scale = reduction->op == GDA_PREMUL_SUM ? ends->scale[first + m] : 0;
                value = gda_fold(type, reduction->op, value, gda_widen(type, elements[0]),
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
            gda_element_store(type, ends->to[target] + at, 0, gda_narrow(type, value));
    }
}

/* Memory runs at its rate only with about 64 KiB in flight on each processor. Sums of the common
 * floats get that with any number of sources. The rest get half, for far less code. */
GDA_DEVICE void gda_reduce_as(gda_type type, const struct gda_reduction *reduction, uint64_t start,
                              uint64_t end)
{
    bool common = type == GDA_FLOAT32 || type == GDA_BFLOAT16 || type == GDA_FLOAT16;
    bool sums = reduction->op == GDA_SUM || reduction->op == GDA_AVG;

    if (common && sums && reduction->sources > 4)
        gda_reduce_vectors<8, 2, false>(type, reduction, start, end);
    else if (common && sums)
        gda_reduce_vectors<4, 4, false>(type, reduction, start, end);
    else if (GDA_SIZE_OF(type) > 1)
        gda_reduce_vectors<4, 2, true>(type, reduction, start, end);
    else
        gda_reduce_vectors<4, 1, true>(type, reduction, start, end);
    if (end - start != reduction->bytes)
        gda_reduce_rest(type, reduction, start, end);
}

/* A struct would be passed through memory. */
GDA_OUTLINED void gda_reduce_any(gda_type type, uint64_t bytes, uint32_t stride, int32_t sources,
                                 int32_t targets, int32_t divisor, uint32_t op, uint32_t part,
                                 uint32_t parts)
{
    const struct gda_reduction reduction = {bytes,   stride, sources,      targets,
                                            divisor, op,     {part, parts}};
    const char *const *from = gda_port_desk()->large.ends.from;
    int source = !reduction.stride && (int)threadIdx.x < reduction.sources ? (int)threadIdx.x : 0;

    __syncthreads();
    uint64_t start = -(uintptr_t)from[0] % 16, end = 0;
    bool skewed = __syncthreads_or((uintptr_t)(from[source] + start) % 16 != 0);
    if (skewed || start > reduction.bytes)
        start = 0;
    else
        end = reduction.bytes - (reduction.bytes - start) % 16;
    switch (type) {
#define GDA_CASE(type)                                                                             \
    case type: gda_reduce_as(type, &reduction, start, end); break;
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    }
    __syncthreads();
}

/* Makes the block's share of the reduction whose ends are on the desk, between two syncs. */
GDA_DEVICE void gda_port_reduce(gda_type type, struct gda_reduction job)
{
    gda_reduce_any(type, job.bytes, job.stride, job.sources, job.targets, job.divisor, job.op,
                   job.share.part, job.share.parts);
}

#endif

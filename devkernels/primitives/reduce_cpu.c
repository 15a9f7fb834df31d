/* The CPU's reduction: plain loops over a tile in L1, for the compiler to vectorise. */
#include "devkernels/primitives/reduce_copy_cpu.h"

#include <stdalign.h>
#include <string.h>

#ifdef __F16C__
#include <immintrin.h>
#endif

#ifndef GDA_REDUCER
#define GDA_REDUCER gda_reduce_portable
#endif

#define TILE 256
#define AHEAD 2048
#define UNCACHED (1U << 20) /* bytes that will not all be in a core's own caches */

/* A target may be a source, but only element for element. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* The type in which elements are reduced. */
GDA_DEVICE gda_type wide(gda_type type)
{
    return GDA_SIZE_OF(type) == 8 ? GDA_UINT64 : GDA_UINT32;
}

GDA_DEVICE void widen(gda_type type, char *restrict tile, const char *from, size_t count)
{
    size_t i = 0;

#ifdef __F16C__
    for (; type == GDA_FLOAT16 && i + 8 <= count; i += 8)
        _mm256_store_ps((float *)tile + i,
                        _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + 2 * i))));
#endif
    for (; i < count; i++)
        gda_element_store(wide(type), tile, i, gda_widen(type, gda_element_load(type, from, i)));
}

GDA_DEVICE void narrow(gda_type type, char *to, const char *restrict tile, size_t count)
{
    size_t i = 0;

#ifdef __F16C__
    for (; type == GDA_FLOAT16 && i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(to + 2 * i),
                         _mm256_cvtps_ph(_mm256_load_ps((const float *)tile + i), 0));
#endif
    for (; i < count; i++)
        gda_element_store(type, to, i, gda_narrow(type, gda_element_load(wide(type), tile, i)));
}

/* Reduces two rows of wide elements. */
GDA_DEVICE void reduce_rows(gda_type type, unsigned op, char *to, const char *so_far,
                            const char *next, uint64_t scale, size_t count)
{
    INDEPENDENT
    for (size_t i = 0; i < count; i++)
        gda_element_store(wide(type), to, i,
                          gda_reduce_element(type, op, gda_element_load(wide(type), so_far, i),
                                             gda_element_load(wide(type), next, i), scale));
}

/* A type that is its own wide form is read where it lies, and its last row goes to the target. */
GDA_DEVICE void reduce_tile(gda_type type, const struct gda_reduction *job,
                            const struct gda_operands *operands, uint64_t at, size_t count)
{
    alignas(64) char tiles[2][TILE * 8];
    char *sum = tiles[0], *to = operands->to[0] + at;
    const char *so_far = sum;
    bool small = GDA_SIZE_OF(type) < 4;
    int source = 0;

    if (job->op == GDA_PREMUL_SUM) {
        for (size_t i = 0; i < count; i++)
            gda_element_store(wide(type), sum, i, gda_identity(type, GDA_SUM));
    } else if (small) {
        widen(type, sum, operands->from[source++] + at, count);
    } else {
        so_far = operands->from[source++] + at;
    }
    for (; source < job->sources; source++) {
        const char *next = gda_source(operands, job->stride, source) + at;
        char *into = !small && !job->divisor && source + 1 == job->sources ? to : sum;
        if (small) {
            widen(type, tiles[1], next, count);
            next = tiles[1];
        }
#define REDUCE_ROWS(op)                                                                            \
    reduce_rows(type, op, into, so_far, next,                                                      \
                (op) == GDA_PREMUL_SUM ? gda_widen(type, operands->scale[source]) : 0, count)
        GDA_WITH_CONSTANT_OP(job->op, REDUCE_ROWS);
        so_far = into;
    }
    if (job->divisor) {
        INDEPENDENT
        for (size_t i = 0; i < count; i++)
            gda_element_store(
                wide(type), sum, i,
                gda_average(type, gda_element_load(wide(type), so_far, i), job->divisor));
        so_far = sum;
    }
    if (small)
        narrow(type, to, sum, count);
    else if (so_far != to)
        memcpy(to, so_far, count * GDA_SIZE_OF(type));
    for (int target = 1; target < job->targets; target++)
        memcpy(operands->to[target] + at, to, count * GDA_SIZE_OF(type));
}

/* A sum whose sources or target are wide. `at` counts bytes of the type itself. */
GDA_DEVICE void sum_wide_tile(gda_type type, const struct gda_reduction *job,
                              const struct gda_operands *operands, uint64_t at, size_t count)
{
    alignas(64) char tiles[2][TILE * 4];
    char *sum = tiles[0];

    for (int source = 0; !source || source < job->sources; source++) {
        const char *from = gda_source(operands, job->stride, source);
        if (job->op & GDA_WIDE_SOURCES)
            widen(gda_wide_type(type), tiles[source > 0], from + 2 * at, count);
        else
            widen(type, tiles[source > 0], from + at, count);
        if (source)
            reduce_rows(type, GDA_SUM, sum, sum, tiles[1], 0, count);
    }
    if (job->op & GDA_WIDE_TARGETS) {
        for (size_t i = 0; i < count; i++)
            gda_element_store(gda_wide_type(type), operands->to[0] + 2 * at, i,
                              gda_wide_encode(type, GDA_ELEMENT(32, sum, i)));
        return;
    }
    for (size_t i = 0; i < count; i++)
        GDA_ELEMENT(32, sum, i) = gda_wide_average(type, GDA_ELEMENT(32, sum, i), job->divisor);
    narrow(type, operands->to[0] + at, sum, count);
}

/* The processor's own prefetcher starts afresh on each page of each stream. */
GDA_DEVICE void prefetch(const struct gda_reduction *job, const struct gda_operands *operands,
                         uint64_t at, uint64_t bytes)
{
    for (uint64_t line = at; line < at + bytes; line += 64) {
        for (int source = 0; source < job->sources; source++)
            __builtin_prefetch(gda_source(operands, job->stride, source) + line, 0, 2);
        for (int target = 0; target < job->targets; target++)
            __builtin_prefetch(operands->to[target] + line, 1, 2);
    }
}

GDA_DEVICE void reduce(gda_type type, const struct gda_reduction *reduction,
                       const struct gda_operands *operands, uint64_t start, uint64_t end)
{
    const struct gda_reduction job = *reduction; /* a copy that the stores cannot alias */
    const uint64_t whole = TILE * GDA_SIZE_OF(type);
    const uint64_t last = end - start > UNCACHED ? end - AHEAD - whole : 0;

    for (uint64_t at = start; at < end; at += whole) {
        if (at < last)
            prefetch(&job, operands, at + AHEAD, whole);
        size_t count = (end - at < whole ? end - at : whole) / GDA_SIZE_OF(type);
        if (GDA_HAS_SHORT_RANGE(type) && job.op & GDA_WIDE_OPERANDS)
            sum_wide_tile(type, &job, operands, at, count);
        else
            reduce_tile(type, &job, operands, at, count);
    }
}

/* Each type and operation gets loops of its own, even where inlining is not forced. */
__attribute__((flatten)) void GDA_REDUCER(const struct gda_reduction *reduction,
                                          const struct gda_operands *operands, uint64_t start,
                                          uint64_t end)
{
    switch (reduction->type) {
#define CASE(constant)                                                                             \
    case constant: reduce(constant, reduction, operands, start, end); break;
        GDA_EACH_TYPE(CASE)
    }
}

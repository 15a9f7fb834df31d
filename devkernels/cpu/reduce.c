/* Plain loops over a tile of fixed length, which the compiler turns into vector code. */
#include "devkernels/cpu/reduce.h"

#include <string.h>

#ifdef __F16C__
#include <immintrin.h>
#endif

#ifndef GDA_REDUCER
#define GDA_REDUCER gda_reduce_portable
#endif

#define TILE 64

/* Only the array of the type's own width is used, so that vectors have no idle lanes. */
struct tile {
    uint32_t narrow[TILE];
    uint64_t wide[TILE];
};

GDA_DEVICE uint64_t get(gda_type type, const struct tile *tile, unsigned i)
{
    return GDA_SIZE_OF(type) == 8 ? tile->wide[i] : tile->narrow[i];
}

GDA_DEVICE void set(gda_type type, struct tile *tile, unsigned i, uint64_t value)
{
    if (GDA_SIZE_OF(type) == 8)
        tile->wide[i] = value;
    else
        tile->narrow[i] = (uint32_t)value;
}

#define ELEMENT(bits, base, i) (((uint##bits##_t __attribute__((may_alias)) *)(base))[i])

GDA_DEVICE void load(gda_type type, struct tile *tile, const char *from)
{
#ifdef __F16C__
    if (type == GDA_FLOAT16) {
        for (unsigned i = 0; i < TILE; i += 8)
            _mm256_storeu_ps((float *)&tile->narrow[i],
                             _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + 2 * i))));
        return;
    }
#endif
    for (unsigned i = 0; i < TILE; i++) {
        switch (GDA_SIZE_OF(type)) {
        case 1: set(type, tile, i, gda_widen(type, ELEMENT(8, from, i))); break;
        case 2: set(type, tile, i, gda_widen(type, ELEMENT(16, from, i))); break;
        case 4: set(type, tile, i, ELEMENT(32, from, i)); break;
        default: set(type, tile, i, ELEMENT(64, from, i));
        }
    }
}

GDA_DEVICE void store(gda_type type, char *to, const struct tile *tile)
{
#ifdef __F16C__
    if (type == GDA_FLOAT16) {
        for (unsigned i = 0; i < TILE; i += 8)
            _mm_storeu_si128((__m128i *)(to + 2 * i),
                             _mm256_cvtps_ph(_mm256_loadu_ps((const float *)&tile->narrow[i]), 0));
        return;
    }
#endif
    for (unsigned i = 0; i < TILE; i++) {
        uint64_t element = gda_narrow(type, get(type, tile, i));
        switch (GDA_SIZE_OF(type)) {
        case 1: ELEMENT(8, to, i) = (uint8_t)element; break;
        case 2: ELEMENT(16, to, i) = (uint16_t)element; break;
        case 4: ELEMENT(32, to, i) = (uint32_t)element; break;
        default: ELEMENT(64, to, i) = element;
        }
    }
}

GDA_DEVICE void fold(gda_type type, unsigned op, struct tile *sum, const struct tile *next,
                     uint64_t scale)
{
    for (unsigned i = 0; i < TILE; i++)
        set(type, sum, i, gda_fold(type, op, get(type, sum, i), get(type, next, i), scale));
}

GDA_DEVICE void reduce(gda_type type, const struct gda_reduction *reduction, uint64_t start,
                       uint64_t end)
{
    const struct gda_reduction job = *reduction; /* a copy that the stores cannot alias */
    const uint64_t whole = TILE * GDA_SIZE_OF(type), identity = gda_identity(type, job.op);
    uint64_t padded[TILE];

    for (uint64_t at = start; at < end; at += whole) {
        bool partial = GDA_UNLIKELY(end - at < whole);
        struct tile sum, next;

        if (partial)
            memset(padded, 0, whole);
        for (unsigned i = 0; i < TILE; i++)
            set(type, &sum, i, identity);
        for (int member = 0; member < job.members; member++) {
            const char *from = job.sources->from[member] + at;
            load(type, &next, partial ? memcpy(padded, from, end - at) : from);
#define FOLD(op) fold(type, op, &sum, &next, job.sources->scale[member])
            GDA_WITH_CONSTANT_OP(job.op, FOLD);
        }
        if (job.divisor)
            for (unsigned i = 0; i < TILE; i++)
                set(type, &sum, i, gda_average(type, get(type, &sum, i), job.divisor));
        store(type, partial ? (char *)padded : job.to + at, &sum);
        if (partial)
            memcpy(job.to + at, padded, end - at);
    }
}

void GDA_REDUCER(gda_type type, const struct gda_reduction *reduction, uint64_t start, uint64_t end)
{
    switch (type) {
#define CASE(constant)                                                                             \
    case constant: reduce(constant, reduction, start, end); break;
        GDA_EACH_TYPE(CASE)
    }
}

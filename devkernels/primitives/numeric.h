/* What a reduction computes, for every target and algorithm. Values travel as bits in a uint64_t;
 * `type` and `op` are constants where speed matters, and the compiler keeps only what they select.
 * Types under 32 bits are widened to 32 while they are reduced. */
#pragma once

#include "devkernels/launch/kernels.h"
#include "devkernels/primitives/small_floats.h"

GDA_DEVICE bool gda_is_float(gda_type type)
{
    return type >= GDA_FLOAT16;
}

GDA_DEVICE bool gda_is_signed(gda_type type)
{
    return type == GDA_INT8 || type == GDA_INT32 || type == GDA_INT64;
}

/* What most programs reduce, and so gets the fastest code. An average is a sum at first. */
GDA_DEVICE bool gda_is_common_sum(gda_type type, unsigned op)
{
    return (type == GDA_FLOAT32 || type == GDA_BFLOAT16 || type == GDA_FLOAT16) &&
           (op == GDA_SUM || op == GDA_AVG);
}

/* Takes the element in the low bits of `raw`, whatever stands above it. */
GDA_DEVICE uint64_t gda_widen(gda_type type, uint64_t raw)
{
    if (GDA_SIZE_OF(type) == 8)
        return raw;
    if (GDA_SIZE_OF(type) == 4)
        return (uint32_t)raw;
    if (GDA_SIZE_OF(type) == 2)
        return gda_small_decode(type, (uint16_t)raw);
    if (gda_is_float(type))
        return gda_small_decode(type, (uint8_t)raw);
    return type == GDA_INT8 ? (uint32_t)(int8_t)raw : (uint8_t)raw;
}

GDA_DEVICE uint64_t gda_narrow(gda_type type, uint64_t wide)
{
    if (GDA_SIZE_OF(type) >= 4)
        return wide;
    return gda_is_float(type) ? gda_small_encode(type, (uint32_t)wide) : (uint8_t)wide;
}

/* Between teams, a partial sum of a mean of fp16 or fp8 is rounded as that type would round it, but
 * keeps fp32's range. It is stored as an fp32 or a bf16, in twice the bytes. A sum below the type's
 * normal numbers is exact already. */
GDA_DEVICE gda_type gda_wide_type(gda_type type)
{
    return type == GDA_FLOAT16 ? GDA_FLOAT32 : GDA_BFLOAT16;
}

GDA_DEVICE uint32_t gda_wide_encode(gda_type type, uint32_t sum)
{
    unsigned places = 23 - gda_format_of(type).mantissa;
    uint32_t rounded =
        (sum & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : gda_round_off(sum, places) << places;

    return type == GDA_FLOAT16 ? rounded : rounded >> 16;
}

/* A NaN loses to any number, and -0 is below +0. Equal numbers differ at most in their sign bit. */
#define GDA_FLOAT_EXTREME(op, a, b, x, y)                                                          \
    ((x) == (y) ? ((op) == GDA_MIN ? (a) | (b) : (a) & (b))                                        \
     : (((op) == GDA_MIN ? (y) < (x) : (y) > (x)) | __builtin_isnan(x)) ? (b)                      \
                                                                        : (a))

GDA_DEVICE uint32_t gda_combine_32(gda_type type, unsigned op, uint32_t a, uint32_t b)
{
    float x = gda_float_of(a), y = gda_float_of(b), extreme = 0;

    if (op == GDA_SUM)
        return gda_is_float(type) ? gda_bits_of(x + y) : a + b;
    if (op == GDA_PROD)
        return gda_is_float(type) ? gda_bits_of(x * y) : a * b;
    if (gda_is_float(type))
        return gda_arch_min_max(op, x, y, &extreme) ? gda_bits_of(extreme)
                                                    : GDA_FLOAT_EXTREME(op, a, b, x, y);
    return (gda_is_signed(type) ? (int32_t)a < (int32_t)b : a < b) == (op == GDA_MIN) ? a : b;
}

GDA_DEVICE uint64_t gda_combine_64(gda_type type, unsigned op, uint64_t a, uint64_t b)
{
    double x = gda_double_of(a), y = gda_double_of(b);

    if (op == GDA_SUM)
        return gda_is_float(type) ? gda_bits_of_double(x + y) : a + b;
    if (op == GDA_PROD)
        return gda_is_float(type) ? gda_bits_of_double(x * y) : a * b;
    if (gda_is_float(type))
        return GDA_FLOAT_EXTREME(op, a, b, x, y);
    return (gda_is_signed(type) ? (int64_t)a < (int64_t)b : a < b) == (op == GDA_MIN) ? a : b;
}

GDA_DEVICE uint64_t gda_combine(gda_type type, unsigned op, uint64_t a, uint64_t b)
{
    if (GDA_SIZE_OF(type) == 8)
        return gda_combine_64(type, op, a, b);
    return gda_combine_32(type, op, (uint32_t)a, (uint32_t)b);
}

/* The widened value that leaves the first rank's element as it is, its sign of zero included. */
GDA_DEVICE uint64_t gda_identity(gda_type type, unsigned op)
{
    bool wide = GDA_SIZE_OF(type) == 8;
    uint64_t top = wide ? UINT64_C(1) << 63 : UINT64_C(1) << 31, ones = top | (top - 1);

    if (op == GDA_PROD)
        return !gda_is_float(type) ? 1 : wide ? gda_bits_of_double(1) : gda_bits_of(1);
    if (op != GDA_MIN && op != GDA_MAX)
        return gda_is_float(type) ? top : 0;
    if (gda_is_float(type))
        return ones; /* a NaN */
    return (op == GDA_MIN ? ones : 0) ^ (gda_is_signed(type) ? top : 0);
}

/* Adds one rank's widened element to a reduction. `scale` is that rank's widened scalar. */
GDA_DEVICE uint64_t gda_reduce_element(gda_type type, unsigned op, uint64_t so_far,
                                       uint64_t element, uint64_t scale)
{
    if (op == GDA_PREMUL_SUM)
        element = gda_combine(type, GDA_PROD, element, scale);
    return gda_combine(type, op >= GDA_AVG ? (unsigned)GDA_SUM : op, so_far, element);
}

/* Divides a widened sum. An integer sum first wraps to its own width. */
GDA_DEVICE uint64_t gda_average(gda_type type, uint64_t sum, int32_t ranks)
{
    if (type == GDA_FLOAT64)
        return gda_bits_of_double(gda_double_of(sum) / ranks);
    if (gda_is_float(type))
        return gda_bits_of(gda_float_of((uint32_t)sum) / (float)ranks);
    if (GDA_SIZE_OF(type) == 8)
        return gda_is_signed(type) ? (uint64_t)((int64_t)sum / ranks) : sum / (uint32_t)ranks;
    uint32_t wrapped = (uint32_t)gda_widen(type, sum);
    return gda_is_signed(type) ? (uint32_t)((int32_t)wrapped / ranks) : wrapped / (uint32_t)ranks;
}

/* The same for wide partial sums. Those of thousands of ranks can have been rounded up by so much
 * that the mean of finite values would overflow. */
GDA_DEVICE uint32_t gda_wide_average(gda_type type, uint32_t sum, int32_t ranks)
{
    uint32_t mean = (uint32_t)gda_average(type, sum, ranks), magnitude = mean & 0x7fffffff;
    uint32_t largest = gda_bits_of(65504);

    return magnitude > largest && magnitude < 0x7f800000 ? mean - magnitude + largest : mean;
}

/* The elements of one 8-byte word while they are reduced. */
struct gda_partial {
    uint64_t element[8];
};

/* The bound is a plain constant, so that the loop unrolls before `type` is known. */
#define GDA_EACH_ELEMENT(i, type)                                                                  \
    GDA_UNROLL                                                                                     \
    for (unsigned i = 0; (i) < 8; (i)++)                                                           \
        if ((i) * GDA_SIZE_OF(type) < 8)

GDA_DEVICE void gda_partial_start(gda_type type, unsigned op, struct gda_partial *partial)
{
    GDA_EACH_ELEMENT (i, type)
        partial->element[i] = gda_identity(type, op);
}

GDA_DEVICE void gda_partial_reduce(gda_type type, unsigned op, struct gda_partial *partial,
                                   uint64_t word, uint64_t scale)
{
    GDA_EACH_ELEMENT (i, type) {
        uint64_t element = gda_widen(type, word >> 8 * GDA_SIZE_OF(type) * i);
        partial->element[i] = gda_reduce_element(type, op, partial->element[i], element, scale);
    }
}

/* `divisor` is 0 except in an average. */
GDA_DEVICE uint64_t gda_partial_finish(gda_type type, struct gda_partial *partial, int32_t divisor)
{
    uint64_t word = 0;

    if (divisor) {
        GDA_EACH_ELEMENT (i, type)
            partial->element[i] = gda_average(type, partial->element[i], divisor);
    }
    GDA_EACH_ELEMENT (i, type)
        word |= gda_narrow(type, partial->element[i]) << 8 * GDA_SIZE_OF(type) * i;
    return word;
}

/* The same for floats of up to 32 bits, where the divisor has an exact inverse. */
GDA_DEVICE uint64_t gda_partial_times(gda_type type, struct gda_partial *partial, float factor)
{
    GDA_EACH_ELEMENT (i, type)
        partial->element[i] = gda_bits_of(gda_float_of((uint32_t)partial->element[i]) * factor);
    return gda_partial_finish(type, partial, 0);
}

/* Runs `call(op)` with the operation as a constant. An average reduces as a sum. */
#define GDA_WITH_CONSTANT_OP(op, call)                                                             \
    do {                                                                                           \
        if (GDA_LIKELY((op) == GDA_SUM || (op) == GDA_AVG))                                        \
            call(GDA_SUM);                                                                         \
        else if ((op) == GDA_PROD)                                                                 \
            call(GDA_PROD);                                                                        \
        else if ((op) == GDA_MAX)                                                                  \
            call(GDA_MAX);                                                                         \
        else if ((op) == GDA_MIN)                                                                  \
            call(GDA_MIN);                                                                         \
        else                                                                                       \
            call(GDA_PREMUL_SUM);                                                                  \
    } while (0)

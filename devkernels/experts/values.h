/* Arithmetic on vectors, and fp8 with a scale for each group. */
#pragma once

#include "devkernels/experts/grid.h"

#define GDA_FP8_MAX 448.0F
#define GDA_LEAST_MAGNITUDE 1e-4F /* that a group's scale is made for */

struct gda_values {
    float at[8];
};

GDA_DEVICE struct gda_vector gda_vector_load(const void *base, uint64_t index, bool wanted)
{
    struct gda_vector vector = {{0, 0, 0, 0}};

    if (wanted) {
        GDA_ASSUME_GLOBAL(base);
        vector = ((const struct gda_vector *)base)[index];
    }
    return vector;
}

/* The first `count` of a lane's vectors in a span, and 0 for those beyond it. */
GDA_DEVICE void gda_load_held(const void *base, struct gda_interval span, unsigned count,
                              struct gda_vector *held)
{
    GDA_EACH_OF (i, count)
        held[i] = gda_vector_load(base, span.begin + gda_place_held(i),
                                  span.begin + gda_place_held(i) < span.end);
}

/* A worker's share of vectors that make whole groups. */
GDA_DEVICE struct gda_interval gda_vectors_of(struct gda_worker worker, uint32_t vectors)
{
    struct gda_interval groups = gda_share_of(worker, vectors / GDA_GROUP_VECTORS);
    struct gda_interval span = {groups.begin * GDA_GROUP_VECTORS, groups.end * GDA_GROUP_VECTORS};
    return span;
}

GDA_DEVICE struct gda_vector gda_vector_from(uint64_t low, uint64_t high)
{
    struct gda_vector vector = {
        {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
    return vector;
}

/* As gda_vector_load, for what no one reads again. */
GDA_DEVICE struct gda_vector gda_vector_take(const void *base, uint64_t index, bool wanted)
{
    struct gda_vector zero = {{0, 0, 0, 0}};

    return wanted ? gda_load_streamed((const struct gda_vector *)base + index) : zero;
}

GDA_DEVICE void gda_vector_store(void *base, uint64_t index, struct gda_vector vector)
{
    GDA_ASSUME_GLOBAL(base);
    ((struct gda_vector *)base)[index] = vector;
}

GDA_DEVICE struct gda_values gda_values_of(gda_type type, struct gda_vector vector)
{
    struct gda_values values;

    GDA_EACH_OF (i, 4) {
        values.at[2 * i] = gda_float_of(gda_small_decode(type, vector.words[i] & 0xffff));
        values.at[2 * i + 1] =
            gda_float_of(type == GDA_BFLOAT16 ? vector.words[i] & 0xffff0000
                                              : gda_small_decode(type, vector.words[i] >> 16));
    }
    return values;
}

GDA_DEVICE struct gda_vector gda_vector_of(gda_type type, struct gda_values values)
{
    struct gda_vector vector;

    GDA_EACH_OF (i, 4)
        vector.words[i] = gda_encode_two(type, values.at[2 * i], values.at[2 * i + 1]);
    return vector;
}

GDA_DEVICE struct gda_vector gda_vector_sum(gda_type type, struct gda_vector a, struct gda_vector b)
{
    GDA_EACH_OF (i, 4)
        a.words[i] = gda_add_halves(type, a.words[i], b.words[i]);
    return a;
}

/* The start of a sum that keeps the sign of a zero. */
GDA_DEVICE struct gda_values gda_no_values(void)
{
    struct gda_values none = {{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
    return none;
}

GDA_DEVICE void gda_values_add(struct gda_values *sum, struct gda_values values)
{
    GDA_EACH_OF (i, 8)
        sum->at[i] += values.at[i];
}

GDA_DEVICE struct gda_values gda_values_times(struct gda_values values, float factor)
{
    GDA_EACH_OF (i, 8)
        values.at[i] *= factor;
    return values;
}

/* The code of the largest magnitude. Infinity and NaN count as the type's largest number, so that a
 * scale is always finite. */
GDA_DEVICE uint32_t gda_magnitude_of(gda_type type, const struct gda_vector *vectors,
                                     unsigned count)
{
    uint32_t most = 0;

    GDA_EACH_OF (i, 4 * count)
        most = gda_larger_halves(most, vectors[i / 4].words[i % 4] & 0x7fff7fff);
    return gda_least(gda_larger_halves(most, most << 16) >> 16,
                     type == GDA_BFLOAT16 ? 0x7f7f : 0x7bff);
}

struct gda_scale {
    float scale, factor; /* values are multiplied by the second */
};

GDA_DEVICE struct gda_scale gda_scale_for(float magnitude, bool rounds)
{
    float most = magnitude > GDA_LEAST_MAGNITUDE ? magnitude : GDA_LEAST_MAGNITUDE;
    struct gda_scale found = {most / GDA_FP8_MAX, GDA_FP8_MAX / most};

    if (rounds) {
        uint32_t exponent = (gda_bits_of(found.scale) + 0x7fffff) >> 23;
        found.scale = gda_float_of(exponent << 23);
        found.factor = gda_float_of((254 - exponent) << 23);
    }
    return found;
}

GDA_DEVICE uint64_t gda_fp8_of(struct gda_values values, float factor)
{
    uint32_t pairs[4];

    values = gda_values_times(values, factor);
    GDA_EACH_OF (i, 4)
        pairs[i] = gda_encode_two(GDA_FLOAT8_E4M3, values.at[2 * i], values.at[2 * i + 1]);
    return (pairs[0] | pairs[1] << 16) | (uint64_t)(pairs[2] | pairs[3] << 16) << 32;
}

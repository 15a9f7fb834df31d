/* The reference that judges the kernels is itself held to values worked out by hand. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "cli/bench/reference.h"
#include "tests/support/suite.h"

#define COUNT(table) (sizeof(table) / sizeof *(table))

static void check_row(size_t row, uint64_t got, uint64_t wanted)
{
    if (got != wanted)
        printf("\nrow %zu gave %#" PRIx64 ", not %#" PRIx64 "\n", row, got, wanted);
    CU_ASSERT_EQUAL(got, wanted);
}

static void rounds_to_nearest_even(void)
{
    static const struct {
        gda_type type;
        double value;
        uint64_t bits;
    } cases[] = {
        {GDA_FLOAT16, 1, 0x3c00},
        {GDA_FLOAT16, -0.0, 0x8000},
        {GDA_FLOAT16, 2049, 0x6800},
        {GDA_FLOAT16, 2051, 0x6802},
        {GDA_FLOAT16, 65519, 0x7bff},
        {GDA_FLOAT16, 65520, 0x7c00},
        {GDA_FLOAT16, 0x1p-24, 0x0001},
        {GDA_FLOAT16, 0x1p-25, 0x0000},
        {GDA_FLOAT16, 0x1.ffcp-15, 0x0400},
        {GDA_BFLOAT16, -2.5, 0xc020},
        {GDA_BFLOAT16, 257, 0x4380},
        {GDA_BFLOAT16, 259, 0x4382},
        {GDA_BFLOAT16, 0x1.ffp127, 0x7f80},
        {GDA_FLOAT8_E4M3, 1, 0x38},
        {GDA_FLOAT8_E4M3, 17, 0x58},
        {GDA_FLOAT8_E4M3, 0x1p-9, 0x01},
        {GDA_FLOAT8_E4M3, 1000, 0x7e},
        {GDA_FLOAT8_E4M3, -INFINITY, 0xfe},
        {GDA_FLOAT8_E4M3, NAN, 0x7f},
        {GDA_FLOAT8_E5M2, 1.375, 0x3e},
        {GDA_FLOAT8_E5M2, 0x1p-16, 0x01},
        {GDA_FLOAT8_E5M2, INFINITY, 0x7b},
        {GDA_FLOAT8_E4M3_FNUZ, 1, 0x40},
        {GDA_FLOAT8_E4M3_FNUZ, -1000, 0xff},
        {GDA_FLOAT8_E4M3_FNUZ, 0x1p-10, 0x01},
        {GDA_FLOAT8_E4M3_FNUZ, -0x1p-12, 0x00},
        {GDA_FLOAT8_E5M2_FNUZ, NAN, 0x80},
        {GDA_FLOAT8_E5M2_FNUZ, 57344, 0x7f},
    };

    for (size_t i = 0; i < COUNT(cases); i++)
        check_row(i, reference_from_double(cases[i].type, cases[i].value), cases[i].bits);
}

static void small_floats_survive_a_round_trip(void)
{
    static const struct {
        gda_type type;
        int nans, infinities;
    } cases[] = {
        {GDA_FLOAT16, 2046, 2},  {GDA_BFLOAT16, 254, 2},       {GDA_FLOAT8_E4M3, 2, 0},
        {GDA_FLOAT8_E5M2, 6, 2}, {GDA_FLOAT8_E4M3_FNUZ, 1, 0}, {GDA_FLOAT8_E5M2_FNUZ, 1, 0},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        gda_type type = cases[i].type;
        int nans = 0, infinities = 0, changed = 0;
        for (uint64_t bits = 0; bits < UINT64_C(1) << 8 * reference_size(type); bits++) {
            double value = reference_to_double(type, bits);
            nans += reference_is_nan(type, bits);
            infinities += isinf(value) != 0;
            changed += isfinite(value) && reference_from_double(type, value) != bits;
        }
        CU_ASSERT_EQUAL(nans, cases[i].nans);
        CU_ASSERT_EQUAL(infinities, cases[i].infinities);
        CU_ASSERT_EQUAL(changed, 0);
    }
}

static void wide_floats_agree_with_the_processor(void)
{
    int wrong = 0;

    for (uint64_t i = 0; i < 100000; i++) {
        uint64_t bits = reference_random(1, 2, i);
        uint32_t narrow_bits;
        double wide;
        memcpy(&wide, &bits, sizeof wide);
        if (!isfinite(wide))
            continue;
        float narrow = (float)wide;
        memcpy(&narrow_bits, &narrow, sizeof narrow);
        wrong += reference_to_double(GDA_FLOAT64, bits) != wide ||
                 reference_from_double(GDA_FLOAT64, wide) != bits ||
                 reference_to_double(GDA_FLOAT32, narrow_bits) != narrow ||
                 reference_from_double(GDA_FLOAT32, wide) != narrow_bits;
    }
    CU_ASSERT_EQUAL(wrong, 0);
}

static void reduces(void)
{
    static const struct {
        gda_type type;
        int op;
        uint64_t inputs[3], result, scalars[3];
    } cases[] = {
        {GDA_INT8, GDA_SUM, {100, 100, 100}, .result = 44},
        {GDA_INT8, GDA_MIN, {1, 0x80, 0xff}, .result = 0x80},
        {GDA_INT8, GDA_MAX, {1, 0x80, 0xff}, .result = 1},
        {GDA_UINT8, GDA_MAX, {1, 0x80, 0xff}, .result = 0xff},
        {GDA_INT8, GDA_AVG, {0xfc, 0xfc, 0}, .result = 0xfe}, /* -8 / 3 goes towards zero */
        {GDA_UINT8, GDA_AVG, {0xfc, 0xfc, 0}, .result = 82},  /* the sum wraps first */
        {GDA_UINT32, GDA_PROD, {0x10000, 0x10001, 3}, .result = 0x30000},
        {GDA_INT64, GDA_MIN, {0, UINT64_MAX, 5}, .result = UINT64_MAX},
        {GDA_INT32, REFERENCE_MULSUM, {1, 2, 3}, 0xfffffffa, {1, 10, 0xfffffff7}},
        /* 2^24 + 1 + 1 loses each one in turn, but 1 + 1 + 2^24 keeps both. */
        {GDA_FLOAT32, GDA_SUM, {0x4b800000, 0x3f800000, 0x3f800000}, .result = 0x4b800000},
        {GDA_FLOAT32, GDA_SUM, {0x3f800000, 0x3f800000, 0x4b800000}, .result = 0x4b800001},
        /* Small floats round only at the end: 2048 + 1 + 1, 256 + 1 + 1, and 448 + 448 - 448. */
        {GDA_FLOAT16, GDA_SUM, {0x6800, 0x3c00, 0x3c00}, .result = 0x6801},
        {GDA_BFLOAT16, GDA_SUM, {0x4380, 0x3f80, 0x3f80}, .result = 0x4381},
        {GDA_FLOAT8_E4M3, GDA_SUM, {0x7e, 0x7e, 0xfe}, .result = 0x7e},
        {GDA_FLOAT8_E5M2, GDA_PROD, {0x7b, 0x7b, 0xbc}, .result = 0xfb},
        {GDA_FLOAT32, GDA_AVG, {0x3f800000, 0, 0}, .result = 0x3eaaaaab},
        {GDA_FLOAT16, GDA_MIN, {0x0000, 0x8000, 0x0000}, .result = 0x8000},
        {GDA_FLOAT16, GDA_MAX, {0x8000, 0x0000, 0x8000}, .result = 0x0000},
        {GDA_FLOAT16, GDA_MAX, {0x7e00, 0xbc00, 0x7e00}, .result = 0xbc00}, /* NaN loses */
        /* 1 * 2 + 2 * 0.5 + 3 * -2 */
        {GDA_FLOAT16, REFERENCE_MULSUM, {0x3c00, 0x4000, 0x4200}, 0xc200, {0x4000, 0x3800, 0xc000}},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        uint64_t result =
            reference_reduce(cases[i].type, cases[i].op, cases[i].inputs, cases[i].scalars, 3, 3);
        check_row(i, result, cases[i].result);
    }
}

/* Inputs that repeat from rank to rank, or run to run, would hide a read from the wrong place. */
static void inputs_differ_by_seed_rank_and_index(void)
{
    for (gda_type type = 0; type < (gda_type)REFERENCE_TYPES; type++) {
        int same_seed = 0, same_rank = 0, same_index = 0;
        for (uint64_t i = 0; i < 1000; i++) {
            uint64_t input = reference_input(type, GDA_SUM, 1, 0, i);
            same_seed += input == reference_input(type, GDA_SUM, 2, 0, i);
            same_rank += input == reference_input(type, GDA_SUM, 1, 1, i);
            same_index += input == reference_input(type, GDA_SUM, 1, 0, i + 1);
        }
        CU_ASSERT(same_seed < 100 && same_rank < 100 && same_index < 100);
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(rounds_to_nearest_even),
        TEST(small_floats_survive_a_round_trip),
        TEST(wide_floats_agree_with_the_processor),
        TEST(reduces),
        TEST(inputs_differ_by_seed_rank_and_index),
    };
    return SUITE_RUN(argc, argv, tests);
}

/* Each of the CPU's inner loops, on every small float and at every length of tail. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "devkernels/primitives/reduce_copy_cpu.h"
#include "tests/collectives/specials.h"
#include "tests/support/suite.h"

#define RANKS 3

static gda_cpu_reducer *reducer;
static uint64_t inputs[RANKS][SPECIALS], outputs[2][SPECIALS + 1];
static struct gda_operands operands = {.to = {(char *)outputs[0], (char *)outputs[1]}};

static struct gda_reduction prepare(gda_type type, int op, int ranks, uint64_t count)
{
    size_t size = reference_size(type);

    for (int rank = 0; rank < ranks; rank++) {
        for (uint64_t i = 0; i < count; i++)
            memcpy((char *)inputs[rank] + i * size, &(uint64_t){special_input(type, rank, i)},
                   size);
        operands.from[rank] = (const char *)inputs[rank];
        operands.scale[rank] = reference_input(type, GDA_PROD, 0, rank, 0);
    }
    return (struct gda_reduction){.type = type,
                                  .bytes = count * size,
                                  .stride = count % 2 * sizeof *inputs,
                                  .sources = ranks,
                                  .targets = 2,
                                  .divisor = op == GDA_AVG ? ranks : 0,
                                  .op = (uint32_t)op};
}

static void check(gda_type type, int op, int ranks, uint64_t count)
{
    struct gda_reduction reduction = prepare(type, op, ranks, count);
    size_t size = reference_size(type);
    uint64_t wrong = 0;

    operands.to[0][reduction.bytes] = operands.to[1][reduction.bytes] = 0x5a;
    reducer(&reduction, &operands, 0, reduction.bytes);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t got = 0;
        memcpy(&got, operands.to[1] + i * size, size);
        if (!special_matches(type, got, special_result(type, op, ranks, i)) && !wrong++)
            printf("\ntype %d, op %d, %d ranks: element %d is wrong\n", type, op, ranks, (int)i);
    }
    CU_ASSERT(wrong == 0 && operands.to[0][reduction.bytes] == 0x5a &&
              memcmp(operands.to[0], operands.to[1], reduction.bytes + 1) == 0);
}

static void corner_values_match_the_reference(void)
{
    for (int type = 0; type < REFERENCE_ALL_TYPES; type++) {
        bool small = type >= GDA_FLOAT16 && reference_size((gda_type)type) <= 2;
        for (int op = 0; op < REFERENCE_OPS; op++) {
            check((gda_type)type, op, 2, small ? SPECIALS : 4096);
            check((gda_type)type, op, 1 + op % 2 * 2, 4096);
        }
    }
}

static void a_tail_of_any_length_stops_at_its_end(void)
{
    for (int type = 0; type < REFERENCE_TYPES; type++)
        for (uint64_t count = 0; count < 530; count += 1 + count / 270)
            check((gda_type)type, (int)(count % REFERENCE_OPS), RANKS, count);
}

/* Two groups of 4,101 ranks, whose partial sums have been rounded up. */
static void the_mean_of_many_large_values_is_finite(void)
{
    uint32_t partial = gda_wide_encode(GDA_FLOAT16, gda_bits_of(4101 * 65504.0F));
    uint32_t sums[] = {partial, partial | 0x80000000U, gda_bits_of(INFINITY)};
    uint16_t means[3];
    struct gda_operands wide = {.from = {(char *)sums, (char *)sums}, .to = {(char *)means}};

    reducer(&(struct gda_reduction){sizeof means, 0, 2, 1, 2 * 4101, GDA_SUM | GDA_WIDE_SOURCES,
                                    GDA_FLOAT16},
            &wide, 0, sizeof means);
    CU_ASSERT(gda_float_of(partial) / 4101 >= 65520);
    CU_ASSERT(means[0] == 0x7bff && means[1] == 0xfbff && means[2] == 0x7c00);
}

/* Whether the fp32 magnitudes from `first` to `last` round to `code`, with either sign. */
static bool all_round_to(gda_type type, uint32_t first, uint32_t last, uint32_t code, uint32_t step)
{
    uint32_t sign = gda_is_fnuz(type) && !code ? 0 : 1U << (8 * reference_size(type) - 1),
             wrong = 0;

    for (uint32_t next = first; next < last + step; next += step) {
        uint32_t bits = next < last ? next : last;
        wrong |= (gda_small_encode(type, bits) ^ code) |
                 (gda_small_encode(type, bits | 0x80000000U) ^ code ^ sign);
    }
    return !wrong;
}

/* Finds where each code's numbers end by the reference, and tries both ends and some between, or
 * with GDA_TEST_LONG, every fp32 number. */
static void every_small_float_converts_both_ways(void)
{
    static const gda_type types[] = {GDA_FLOAT16,     GDA_BFLOAT16,         GDA_FLOAT8_E4M3,
                                     GDA_FLOAT8_E5M2, GDA_FLOAT8_E4M3_FNUZ, GDA_FLOAT8_E5M2_FNUZ};
    uint32_t step = getenv("GDA_TEST_LONG") ? 1 : 4099, infinity = 0x7f800000;

    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        gda_type type = types[i];
        bool right = reference_is_nan(type, gda_small_encode(type, infinity + 1));
        for (uint32_t code = 0; code < 1U << 8 * reference_size(type); code++) {
            float wide = gda_float_of(gda_small_decode(type, code));
            right &= reference_is_nan(type, code)
                         ? isnan(wide) != 0
                         : gda_bits_of(wide) == gda_bits_of((float)reference_to_double(type, code));
        }
        for (uint32_t first = 0, last; first <= infinity; first = last + 1) {
            uint64_t code = reference_from_double(type, gda_float_of(first));
            last = first;
            for (uint32_t leap = 1U << 30; leap; leap /= 2)
                if (leap <= infinity - last &&
                    reference_from_double(type, gda_float_of(last + leap)) == code)
                    last += leap;
            right &= all_round_to(type, first, last, (uint32_t)code, step);
        }
        CU_ASSERT(right);
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(corner_values_match_the_reference),
        TEST(every_small_float_converts_both_ways),
        TEST(the_mean_of_many_large_values_is_finite),
        TEST(a_tail_of_any_length_stops_at_its_end),
    };
    const char *name = argc > 1 ? argv[1] : "";

    reducer = gda_cpu_reducer_for(strcmp(name, "avx512") == 0 ? GDA_ISA_AVX512
                                  : strcmp(name, "avx2") == 0 ? GDA_ISA_AVX2
                                                              : GDA_ISA_PORTABLE);
    if (!reducer)
        suite_skip("this processor lacks those instructions");
    return SUITE_RUN(1, argv, tests);
}

/* Software floating point and integer reductions, one element at a time. */
#include "cli/bench/reference.h"

#include <assert.h>
#include <math.h>

#define MOST_LEVELS 4

static const struct layout {
    int bits;
    bool is_signed;
    int mantissa; /* 0 for an integer */
    double largest;
    bool has_infinity, saturates;
    bool fnuz; /* the bias is one more, and -0's code is the only NaN */
} layouts[REFERENCE_ALL_TYPES] = {
    [GDA_INT8] = {.bits = 8, .is_signed = true},
    [GDA_UINT8] = {.bits = 8},
    [GDA_INT32] = {.bits = 32, .is_signed = true},
    [GDA_UINT32] = {.bits = 32},
    [GDA_INT64] = {.bits = 64, .is_signed = true},
    [GDA_UINT64] = {.bits = 64},
    [GDA_FLOAT16] = {16, true, 10, 65504, true, false, false},
    [GDA_FLOAT32] = {32, true, 23, 0x1.fffffep127, true, false, false},
    [GDA_FLOAT64] = {64, true, 52, 0x1.fffffffffffffp1023, true, false, false},
    [GDA_BFLOAT16] = {16, true, 7, 0x1.fep127, true, false, false},
    [GDA_FLOAT8_E4M3] = {8, true, 3, 448, false, true, false},
    [GDA_FLOAT8_E5M2] = {8, true, 2, 57344, true, true, false},
    [GDA_FLOAT8_E4M3_FNUZ] = {8, true, 3, 240, false, true, true},
    [GDA_FLOAT8_E5M2_FNUZ] = {8, true, 2, 57344, false, true, true},
};

static uint64_t ones(int bits)
{
    assert(bits >= 0);
    return bits >= 64 ? UINT64_MAX : (UINT64_C(1) << bits) - 1;
}

static int exponent_bits(const struct layout *layout)
{
    return layout->bits - 1 - layout->mantissa;
}

static int lowest_exponent(const struct layout *layout)
{
    return 1 - (int)ones(exponent_bits(layout) - 1) - layout->fnuz;
}

size_t reference_size(gda_type type)
{
    return (size_t)layouts[type].bits / 8;
}

double reference_to_double(gda_type type, uint64_t element)
{
    const struct layout *layout = &layouts[type];

    assert(layout->mantissa > 0 && layout->mantissa < 64);
    uint64_t fraction = element & ones(layout->mantissa);
    int field = (int)(element >> layout->mantissa & ones(exponent_bits(layout)));
    double significand = (double)(field ? fraction + ones(layout->mantissa) + 1 : fraction);
    double value =
        ldexp(significand, (field ? field - 1 : 0) + lowest_exponent(layout) - layout->mantissa);

    if (layout->fnuz && element == 0x80)
        return NAN;
    if (value > layout->largest)
        value = layout->has_infinity && !fraction ? INFINITY : NAN;
    return element >> (layout->bits - 1) & 1 ? -value : value;
}

uint64_t reference_from_double(gda_type type, double value)
{
    const struct layout *layout = &layouts[type];
    uint64_t sign = signbit(value) ? UINT64_C(1) << (layout->bits - 1) : 0;
    double magnitude = fabs(value);
    int lowest = lowest_exponent(layout);

    if (isnan(value))
        return ones(layout->bits - 1) + layout->fnuz;
    if (layout->saturates)
        magnitude = fmin(magnitude, layout->largest);
    uint64_t infinity = ones(exponent_bits(layout)) << layout->mantissa;
    if (isinf(magnitude))
        return sign | infinity;

    int exponent = magnitude < ldexp(1, lowest) ? lowest : ilogb(magnitude);
    double places = nearbyint(ldexp(magnitude, layout->mantissa - exponent));
    if (ldexp(places, exponent - layout->mantissa) > layout->largest)
        return sign | infinity;
    if (layout->fnuz && places == 0)
        return 0;
    /* The leading one, and a carry from rounding, both count up the exponent. */
    return sign | (((uint64_t)(exponent - lowest) << layout->mantissa) + (uint64_t)places);
}

bool reference_is_nan(gda_type type, uint64_t element)
{
    return layouts[type].mantissa && isnan(reference_to_double(type, element));
}

uint64_t reference_random(uint64_t seed, uint64_t a, uint64_t b)
{
    const uint64_t parts[] = {seed, a, b, 0};
    uint64_t state = 0;

    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        state = (state + parts[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
        state ^= state >> 31;
    }
    return state;
}

uint64_t reference_input(gda_type type, int op, uint64_t seed, int rank, uint64_t index)
{
    const struct layout *layout = &layouts[type];
    uint64_t random = reference_random(seed, (uint64_t)rank, index);

    if (!layout->mantissa)
        return (random | (op == GDA_PROD)) & ones(layout->bits);
    /* Any sign and fraction, from 0.5 up to 2. */
    uint64_t field = (uint64_t)-lowest_exponent(layout) + (random >> 62 & 1);
    return random >> 63 << (layout->bits - 1) | field << layout->mantissa |
           (random & ones(layout->mantissa));
}

static double extreme(int op, double a, double b)
{
    if (isnan(a) || isnan(b))
        return isnan(a) ? b : a;
    bool below = a < b || (a == b && signbit(a));
    return below == (op == GDA_MIN) ? a : b;
}

/* A sum, product or quotient of two floats, rounded to double and then to float, is exact. */
static double rounded(gda_type type, double value)
{
    return type == GDA_FLOAT64 ? value : (double)(float)value;
}

/* `scalars` is read only for REFERENCE_MULSUM. */
static double fold(gda_type type, int op, const uint64_t *inputs, const uint64_t *scalars,
                   int count, gda_type held_as)
{
    double result = 0;

    for (int i = 0; i < count; i++) {
        double value = reference_to_double(held_as, inputs[i]);
        if (op == REFERENCE_MULSUM)
            value = rounded(type, value * reference_to_double(type, scalars[i]));
        if (i == 0)
            result = value;
        else if (op == GDA_MIN || op == GDA_MAX)
            result = extreme(op, result, value);
        else
            result = rounded(type, op == GDA_PROD ? result * value : result + value);
    }
    return result;
}

static uint64_t finish(gda_type type, int op, double result, int ranks)
{
    return reference_from_double(type, op == GDA_AVG ? rounded(type, result / ranks) : result);
}

static uint64_t reduce_integers(const struct layout *layout, int op, const uint64_t *inputs,
                                const uint64_t *scalars, int count, int ranks)
{
    uint64_t mask = ones(layout->bits), sign = layout->is_signed ? mask / 2 + 1 : 0, result = 0;

    for (int i = 0; i < count; i++) {
        uint64_t value = op == REFERENCE_MULSUM ? inputs[i] * scalars[i] : inputs[i];
        if (i == 0)
            result = value;
        else if (op == GDA_MIN || op == GDA_MAX)
            result = ((result ^ sign) < (value ^ sign)) == (op == GDA_MIN) ? result : value;
        else
            result = op == GDA_PROD ? result * value : result + value;
        result &= mask;
    }
    if (op != GDA_AVG)
        return result;
    return result & sign ? -((-result & mask) / (uint64_t)ranks) & mask : result / (uint64_t)ranks;
}

uint64_t reference_reduce(gda_type type, int op, const uint64_t *inputs, const uint64_t *scalars,
                          int count, int ranks)
{
    if (layouts[type].mantissa)
        return finish(type, op, fold(type, op, inputs, scalars, count, type), ranks);
    return reduce_integers(&layouts[type], op, inputs, scalars, count, ranks);
}

/* A mean's partial sums of fp16 and fp8 have the type's digits, but do not overflow. */
static gda_type partial_type(gda_type type, int op)
{
    return op == GDA_AVG && layouts[type].mantissa && layouts[type].largest < 65536 ? GDA_FLOAT64
                                                                                    : type;
}

static uint64_t reduce_partly(gda_type type, int op, const uint64_t *inputs,
                              const uint64_t *scalars, int count, gda_type held_as)
{
    if (!layouts[type].mantissa)
        return reduce_integers(&layouts[type], op == GDA_AVG ? GDA_SUM : op, inputs, scalars, count,
                               1);
    double result = fold(type, op, inputs, scalars, count, held_as);
    if (partial_type(type, op) == type)
        return reference_from_double(type, result);
    if (isfinite(result)) {
        int excess = fabs(result) > 1 ? ilogb(result) : 0;
        uint64_t digits = reference_from_double(type, ldexp(result, -excess));
        result = ldexp(reference_to_double(type, digits), excess);
    }
    return reference_from_double(GDA_FLOAT64, result);
}

static int gather_team(struct reference_teams teams, int team, const uint64_t *all, uint64_t *own)
{
    int members = 0;

    for (int rank = 0; rank < teams.ranks; rank++)
        if (teams.team_of[rank] == team)
            own[members++] = all[rank];
    return members;
}

uint64_t reference_reduce_teams(gda_type type, int op, const uint64_t *inputs,
                                const uint64_t *scalars, struct reference_teams teams,
                                uint64_t *partials)
{
    uint64_t own_inputs[GDA_MAX_TEAM], own_scalars[GDA_MAX_TEAM];
    gda_type held_as = partial_type(type, op);
    int count = 0;

    while (gather_team(teams, count, inputs, own_inputs))
        count++;
    if (count == 1)
        return reference_reduce(type, op, inputs, scalars, teams.ranks, teams.ranks);
    for (int team = 0; team < count; team++) {
        gather_team(teams, team, scalars, own_scalars);
        partials[team] = reduce_partly(type, op, own_inputs, own_scalars,
                                       gather_team(teams, team, inputs, own_inputs), type);
    }
    op = op == REFERENCE_MULSUM ? GDA_SUM : op;
    for (int level = 1; teams.radix && count > teams.radix && level < MOST_LEVELS; level++) {
        int64_t groups = (count + teams.radix - 1) / teams.radix;
        for (int64_t group = 0; group < groups; group++) {
            int64_t first = group * count / groups, end = (group + 1) * count / groups;
            partials[group] =
                reduce_partly(type, op, partials + first, NULL, (int)(end - first), held_as);
        }
        count = (int)groups;
    }
    if (!layouts[type].mantissa)
        return reduce_integers(&layouts[type], op, partials, NULL, count, teams.ranks);
    double result = fold(type, op, partials, NULL, count, held_as);
    if (held_as != type && isfinite(result) && fabs(result) > layouts[type].largest * teams.ranks)
        return reference_from_double(type, copysign(layouts[type].largest, result));
    return finish(type, op, result, teams.ranks);
}

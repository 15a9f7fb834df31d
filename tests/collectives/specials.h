/* Inputs that reach the corners of each type: signed zeros, subnormals, infinities, NaNs, wrap. */
#pragma once

#include "cli/bench/reference.h"

/* Between them, ranks 0 and 1 hold every 16-bit value and every pair of 8-bit values. */
#define SPECIALS 65536

static inline uint64_t special_input(gda_type type, int rank, uint64_t index)
{
    unsigned bits = 8 * (unsigned)reference_size(type);
    uint64_t mask = UINT64_MAX >> (64 - bits), top = mask / 2 + 1;
    uint64_t random = reference_random(type, (uint64_t)rank, index);
    uint64_t infinity = type >= GDA_FLOAT16 ? reference_from_double(type, 1e300 * 1e300) : top - 2;
    const uint64_t corners[] = {0, 1, 3, infinity, infinity - 1, top - 1, infinity / 2, top / 64};

    index %= SPECIALS;
    if (bits <= 16 && (unsigned)rank < 16 / bits)
        return index >> 8 * rank & mask;
    return random % 3 ? corners[random >> 8 & 7] | (random & top) : random & mask;
}

static inline uint64_t special_result(gda_type type, int op, int ranks, uint64_t index)
{
    uint64_t inputs[GDA_MAX_TEAM], scalars[GDA_MAX_TEAM];

    for (int rank = 0; rank < ranks; rank++) {
        inputs[rank] = special_input(type, rank, index);
        scalars[rank] = reference_input(type, GDA_PROD, 0, rank, 0);
    }
    return reference_reduce(type, op, inputs, scalars, ranks, ranks);
}

/* Which NaN comes out is left open. */
static inline bool special_matches(gda_type type, uint64_t got, uint64_t expected)
{
    return got == expected || (reference_is_nan(type, got) && reference_is_nan(type, expected));
}

/* What a reduction must give, worked out the slow and plain way, with no code of the kernels'. */
#pragma once

#include <gdactl/types.h>

enum {
    REFERENCE_TYPES = GDA_FLOAT8_E5M2 + 1, /* that every processor reduces */
    REFERENCE_ALL_TYPES = GDA_FLOAT8_E5M2_FNUZ + 1,
    REFERENCE_MULSUM = GDA_AVG + 1,
    REFERENCE_OPS,
};

/* An element is its bits, in the low end of a uint64_t. */
size_t reference_size(gda_type type);
bool reference_is_nan(gda_type type, uint64_t element);
uint64_t reference_from_double(gda_type type, double value);
double reference_to_double(gda_type type, uint64_t element);

uint64_t reference_random(uint64_t seed, uint64_t a, uint64_t b);

/* A random element that does not soon sum or multiply to zero or infinity. */
uint64_t reference_input(gda_type type, int op, uint64_t seed, int rank, uint64_t index);

/* Reduces `count` inputs in order. `scalars` is for REFERENCE_MULSUM, and `ranks` for GDA_AVG. */
uint64_t reference_reduce(gda_type type, int op, const uint64_t *inputs, const uint64_t *scalars,
                          int count, int ranks);

struct reference_teams {
    const int *team_of; /* teams are numbered by their lowest rank */
    int ranks;
    int radix; /* or 0 */
};

/* Reduces each team's inputs, and then the teams' results, for which `partials` is room. */
uint64_t reference_reduce_teams(gda_type type, int op, const uint64_t *inputs,
                                const uint64_t *scalars, struct reference_teams teams,
                                uint64_t *partials);

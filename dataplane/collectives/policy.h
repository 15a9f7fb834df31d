/* Chooses the algorithm, grid and staging of a collective. Every rank comes to the same answer. */
#pragma once

#include <gdactl/types.h>

#define GDA_STAGING_LIMIT (UINT64_C(64) << 20)

struct gda_shape {
    bool gpu;
    unsigned ranks, teams;
    unsigned members, fewest; /* of this rank's team, and of the smallest */
    unsigned fixed_blocks;    /* or 0 */
};

struct gda_limits {
    struct gda_shape shape;
    unsigned blocks; /* no grid is larger */
    unsigned lanes;

    /* The blocks that have staging and LL buffers, and the packets of data in an LL buffer. */
    unsigned staged_blocks, packet_units;
    unsigned slots;                   /* for the results of other teams' ranks */
    unsigned chunk, all_to_all_chunk; /* or 0, where there are too many ranks to stage for */
    unsigned pipes, pipe_share_bits, intra_ring, inter_ring;
};

/* The bytes of each area of staging. */
struct gda_areas {
    uint64_t intra_block, intra_pipes; /* in the control words */
    uint64_t inter_block, inter_pipes; /* in a window */
};

struct gda_plan {
    unsigned blocks, lanes;
    unsigned units; /* packets of data from each block to each member, or 0 for a large call */
    unsigned chunk;
};

/* The blocks that each of `sharers` ranks may run on a GPU that holds `capacity` at once. */
unsigned gda_policy_share(unsigned capacity, unsigned sharers);

/* The caller then lowers `blocks` to the smallest share that any rank has, which is at least 1. */
struct gda_limits gda_policy_limits(struct gda_shape shape);
struct gda_areas gda_policy_areas(const struct gda_limits *limits);

/* Clamps a grid to the barrier pool and to what can be resident together. Every launch calls it. */
unsigned gda_policy_grid(const struct gda_limits *limits, uint64_t wanted);

/* The grid for moving this many bytes. */
unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes);

/* The most bytes that go from one rank to another as packets, where there is one team. */
uint64_t gda_policy_small_limit(const struct gda_limits *limits);
/* For that many or fewer. Otherwise `units` is 0. */
struct gda_plan gda_policy_small(const struct gda_limits *limits, uint64_t bytes);

/* For slices of this many bytes, of which the staging holds `chunk` at a time. */
struct gda_plan gda_policy_large(const struct gda_limits *limits, uint64_t slice, unsigned chunk);

/* Chooses the algorithm and grid of a collective. Every rank must come to the same answer. */
#ifndef DATAPLANE_COLLECTIVES_POLICY_H
#define DATAPLANE_COLLECTIVES_POLICY_H

#include <gdactl/types.h>

struct gda_limits {
    bool gpu;
    unsigned blocks; /* no grid is larger */
    unsigned pin;    /* or 0 */
    unsigned lanes, members;
    unsigned packet_blocks, packet_units;
};

struct gda_plan {
    bool packets;
    unsigned blocks, lanes;
};

/* The blocks that each of `sharers` ranks may run on a GPU that holds `capacity` at once. */
unsigned gda_policy_share(unsigned capacity, unsigned sharers);

/* `share` is the smallest that any rank has, and at least 1. */
struct gda_limits gda_policy_limits(bool gpu, unsigned members, unsigned share, unsigned pin);

/* Holds any grid to the barrier pool and to what is resident together. All launches pass here. */
unsigned gda_policy_grid(const struct gda_limits *limits, uint64_t wanted);

/* The grid for moving this many bytes. */
unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes);

/* For a collective whose output on one rank is this many bytes. */
struct gda_plan gda_policy_plan(const struct gda_limits *limits, uint64_t bytes);

#endif

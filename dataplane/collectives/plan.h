/* Chooses the algorithm and grid of a collective. Every rank comes to the same answer. */
#pragma once

#include "dataplane/collectives/policy.h"
#include "devkernels/launch/collectives.h"

struct gda_plan {
    unsigned kernel; /* for a one-shot, the general one */
    unsigned blocks, lanes;
    uint64_t slice; /* the most bytes that go from one rank to another in one phase */

    /* By packets: */
    unsigned units; /* of data from each block to each member, in one trip */

    /* A two-shot by packets, or a short one: */
    unsigned width_bits; /* log2 of the lanes for each member */
    bool two_trips;

    /* Otherwise: */
    unsigned chunk;
    unsigned inputs, results; /* the chunks of each kind in a slot of a pipeline */
    bool reads_results;
    bool returns_results; /* an all-reduce's results overwrite their staged inputs; CPU only */
};

/* `bytes` are those of the call's count. */
struct gda_plan gda_plan_of(const struct gda_limits *limits, enum gda_func func, uint64_t bytes);
/* The plan that takes any size and any operation. A short two-shot makes only some sums. */
struct gda_plan gda_plan_large(const struct gda_limits *limits, enum gda_func func, uint64_t bytes);

/* In ns, and bytes for each ns. */
struct gda_costs {
    uint64_t launch, packet_trip, fenced_trip, network_trip;
    uint64_t block_rate, team_rate, network_rate;
};

const struct gda_costs *gda_costs_of(struct gda_shape shape);

/* How long the plan should take, in ns. A send or receive counts as the function GDA_FUNC_SEND. */
uint64_t gda_plan_estimate(const struct gda_limits *limits, enum gda_func func, uint64_t bytes);

/* The most bytes that a one-shot takes, where there is one team. */
uint64_t gda_one_shot_limit(const struct gda_limits *limits);

/* Plans a call for a job that is only described, and adds up its messages. */
#pragma once

#include "dataplane/collectives/plan.h"
#include "dataplane/private.h"

/* Those of a rank in the largest team, with a GPU to itself. */
struct gda_limits gda_described_limits(const struct gda_described_call *call);
/* The schedule of a team's first rank. The root is rank 0. */
struct gda_schedule gda_described_schedule(const struct gda_limits *limits,
                                           const struct gda_described_call *call, unsigned team);
/* Leaves out the algorithm's name, and returns its kernel, or GDA_KERNELS if there is none. */
unsigned gda_describe(const struct gda_described_call *call, struct gda_plan_summary *summary);

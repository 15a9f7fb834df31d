/* How the ranks of `bench pairs` talk: through the job's service alone, so that it does not depend
 * on the links under test. A member is a rank's place among those that are still alive. */
#pragma once

#include "ctrl/client/identity.h"

struct pairs_control {
    struct bootstrap_group *group;
    gda_exchange exchange;
    int member, members;
    uint64_t timeout;
    uint64_t steps; /* the same on all members */
};

gda_status control_join(struct pairs_control *control, const struct identity *identity,
                        const gda_job_options *job);
/* After a call has failed, goes on with the survivors. Fails with that call's error if the job may
 * not shrink, or if no rank has died. */
gda_status control_shrink(struct pairs_control *control, gda_status failure);
void control_leave(struct pairs_control *control);

/* All members call these. */
gda_status control_share(struct pairs_control *control, const void *mine, size_t bytes, void *all);
gda_status control_barrier(struct pairs_control *control);

/* An exchange with one other member, in which the lower is rank 0. Two members may open one
 * between two of the calls above. */
gda_status control_open_pair(const struct pairs_control *control, int other, gda_exchange *pair);
/* Gives one other member `bytes`, and replaces them with as many of that member's. */
gda_status control_trade(const struct pairs_control *control, int other, void *record,
                         size_t bytes);

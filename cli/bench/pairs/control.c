/* Gathers among all ranks or two, on the job's bootstrap groups. */
#include "cli/bench/pairs/control.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/client.h"
#include "dataplane/base/error.h"

static void adopt(struct pairs_control *control, struct bootstrap_group *group)
{
    control->group = group;
    control->exchange = bootstrap_exchange(group);
    control->member = group->header.member;
    control->members = group->header.members;
    control->steps = 0;
}

gda_status control_join(struct pairs_control *control, const struct identity *identity,
                        const gda_job_options *job)
{
    struct bootstrap_group *group = NULL;

    GDA_TRY(bootstrap_join(identity, job->liveness, job->timeout, &group));
    control->timeout = job->timeout;
    adopt(control, group);
    return GDA_OK;
}

gda_status control_shrink(struct pairs_control *control, gda_status failure)
{
    struct bootstrap_group *group = NULL;
    int before = control->members;
    char why[GDA_ERROR_TEXT];

    snprintf(why, sizeof why, "%s", gda_last_error());
    if (bootstrap_shrink(control->group, 0, control->timeout, &group) == GDA_OK) {
        control_leave(control);
        adopt(control, group);
    }
    return control->members < before ? GDA_OK : gda_fail(failure, "%s", why);
}

void control_leave(struct pairs_control *control)
{
    control->exchange.release(control->exchange.context);
}

gda_status control_share(struct pairs_control *control, const void *mine, size_t bytes, void *all)
{
    control->steps++;
    return control->exchange.all_gather(control->exchange.context, mine, all, bytes,
                                        control->timeout);
}

gda_status control_barrier(struct pairs_control *control)
{
    char none = 0;

    return control_share(control, &none, 0, &none);
}

gda_status control_open_pair(const struct pairs_control *control, int other, gda_exchange *pair)
{
    uint64_t members = (uint64_t)control->members;
    uint64_t lower = (uint64_t)MIN(control->member, other);
    uint64_t higher = (uint64_t)MAX(control->member, other);

    return control->exchange.split(control->exchange.context, control->member > other, 2,
                                   (control->steps * members + lower) * members + higher, pair);
}

gda_status control_trade(const struct pairs_control *control, int other, void *record, size_t bytes)
{
    gda_exchange pair;
    char *both = malloc(2 * bytes);
    gda_status status = both ? control_open_pair(control, other, &pair) : gda_out_of_memory();

    if (status == GDA_OK) {
        status = pair.all_gather(pair.context, record, both, bytes, control->timeout);
        pair.release(pair.context);
    }
    if (status == GDA_OK)
        memcpy(record, both + (control->member > other ? 0 : bytes), bytes);
    free(both);
    return status;
}

/* Finds from the ranks' reports which members of a group the others are waiting for. */
#include <stdio.h>

#include "ctrl/files/text.h"
#include "ctrl/server/groups.h"

static const struct group_report *report_on(const struct service_group *group, int member)
{
    const struct rank_entry *entry = group->members[member].entry;

    for (int i = 0; entry && i < REPORTED_GROUPS; i++)
        if (entry->summary.report.groups[i].group == group->number)
            return &entry->summary.report.groups[i];
    return NULL;
}

/* How many collectives the leading member has started, or 0 unless it has been at that number for
 * so long that every other member has reported since. */
static uint64_t settled_lead(const struct service *service, const struct service_group *group)
{
    uint64_t lead = 0, unchanged = 0;

    for (int member = 0; member < group->size; member++) {
        const struct group_report *report = report_on(group, member);
        if (report && (report->started > lead ||
                       (report->started == lead && report->unchanged > unchanged))) {
            lead = report->started;
            unchanged = report->unchanged;
        }
    }
    return unchanged > service_heartbeat_period(service) / 2 * 3 ? lead : 0;
}

/* A member that is still in an earlier call is waiting too, as behind a cut link. */
static bool is_behind(const struct service_group *group, int member, uint64_t lead)
{
    const struct group_report *report = report_on(group, member);

    return report && report->started < lead && !*report->collective;
}

static void mark_laggards(struct service *service, const struct service_group *group)
{
    const struct round *round = group->rounds;
    uint64_t lead = settled_lead(service, group);
    char cause[CAUSE_SIZE];
    bool stalled = round && round->waiting &&
                   service->clock - round->opened > service_heartbeat_period(service) &&
                   !laggards_wait_in(service, group, round, cause);

    for (int member = 0; member < group->size; member++) {
        const struct group_member *own = &group->members[member];
        if (own->entry && ((stalled && !own->waits_in) || is_behind(group, member, lead)))
            own->entry->summary.lags = true;
    }
}

void groups_mark_laggards(struct service *service)
{
    for (int rank = 0; rank < service->job.size; rank++)
        service->entries[rank].summary.lags = false;
    EACH_GROUP(group, service)
    mark_laggards(service, group);
}

void laggards_append(const struct service *service, const struct service_group *group,
                     char cause[static CAUSE_SIZE])
{
    uint64_t lead = settled_lead(service, group);
    struct rank_list behind = {0};

    for (int member = 0; lead && member < group->size; member++)
        if (is_behind(group, member, lead))
            rank_list_add(&behind, member);
    if (behind.count)
        text_append(cause, CAUSE_SIZE, "; %s never entered the collective",
                    rank_list_text(&behind));
}

bool laggards_wait_in(const struct service *service, const struct service_group *group,
                      const struct round *round, char cause[static CAUSE_SIZE])
{
    uint64_t lead = settled_lead(service, group);
    struct rank_list behind = {0}, ahead = {0};
    const char *collective = NULL;
    bool leaving = true;

    for (int member = 0; lead && member < group->size; member++) {
        const struct group_member *own = &group->members[member];
        const struct group_report *report = report_on(group, member);
        if (own->waits_in == round && is_behind(group, member, lead)) {
            rank_list_add(&behind, member);
            leaving &= own->leaving;
        } else if (report && report->started == lead && *report->collective && !report->may_mask) {
            rank_list_add(&ahead, member);
            collective = report->collective;
        }
    }
    if (!behind.count || !collective)
        return false;
    snprintf(cause, CAUSE_SIZE, "%s %s, and never entered the %s in which %s wait%s",
             rank_list_text(&behind), leaving ? "left early" : "made another call", collective,
             rank_list_text(&ahead), ahead.count > 1 ? "" : "s");
    return true;
}

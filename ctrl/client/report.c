/* The report that a rank sends with each heartbeat, for `gdactl status`. */
#include <stdio.h>
#include <string.h>

#include "ctrl/client/client.h"

const char *bootstrap_note_activity(struct bootstrap_group *group)
{
    gda_activity activity = {.struct_size = sizeof activity};

    if (!group->comm || gda_comm_activity(group->comm, &activity) != GDA_OK)
        return NULL;
    if (activity.started != group->started)
        group->started_at = gda_now();
    group->started = activity.started;
    return activity.call;
}

void bootstrap_add_traffic(const struct bootstrap_group *group, struct traffic *traffic)
{
    gda_activity activity = {.struct_size = sizeof activity};
    gda_counters counters = {.struct_size = sizeof counters};

    gda_comm_activity(group->comm, &activity);
    traffic->collectives += activity.started;
    traffic->collective_bytes += activity.bytes;
    for (int peer = 0; group->paths & ~GDA_PATH_MAPPED && peer < group->header.members; peer++)
        for (unsigned channel = 0;
             gda_comm_counters(group->comm, peer, channel, &counters) == GDA_OK; channel++)
            traffic->sent_bytes += counters.bytes;
}

void client_send_heartbeat(struct client *client)
{
    struct report report;
    size_t count = 0;

    memset(&report, 0, sizeof report);
    report.traffic = client->past;
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        if (!group->comm)
            continue;
        report.gpu = gda_comm_gpu(group->comm);
        snprintf(report.nics, sizeof report.nics, "%s", gda_comm_nics(group->comm));
        report.paths |= group->paths;
        bootstrap_add_traffic(group, &report.traffic);
        const char *call = bootstrap_note_activity(group);
        /* Where there are too many groups, prefer one that is in a collective. */
        if (group->header.generation != client->welcome.generation ||
            (count == REPORTED_GROUPS && !call))
            continue;
        count += count < REPORTED_GROUPS;
        struct group_report *entry = &report.groups[count - 1];
        *entry = (struct group_report){group->header.group, group->started,
                                       gda_now() - group->started_at, ""};
        snprintf(entry->collective, sizeof entry->collective, "%s", call ? call : "");
    }
    /* With no communicator, the last report stands. */
    size_t bytes = count ? offsetof(struct report, groups) + count * sizeof *report.groups : 0;
    client_send(client, MSG_HEARTBEAT, &report, bytes, NULL, 0);
}

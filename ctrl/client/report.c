/* What a rank says of itself with each beat, for `gdactl status`. */
#include <stdio.h>
#include <string.h>

#include "ctrl/client/client.h"

const char *party_note_activity(struct party *party)
{
    gda_activity activity = {.struct_size = sizeof activity};

    if (!party->comm || gda_comm_activity(party->comm, &activity) != GDA_OK)
        return NULL;
    if (activity.started != party->started)
        party->started_at = gda_now();
    party->started = activity.started;
    return activity.call;
}

void party_add_traffic(const struct party *party, struct traffic *traffic)
{
    gda_activity activity = {.struct_size = sizeof activity};
    gda_counters counters = {.struct_size = sizeof counters};

    gda_comm_activity(party->comm, &activity);
    traffic->collectives += activity.started;
    traffic->collective_bytes += activity.bytes;
    for (int peer = 0; party->paths & ~GDA_PATH_MAPPED && peer < party->place.members; peer++)
        for (unsigned channel = 0;
             gda_comm_counters(party->comm, peer, channel, &counters) == GDA_OK; channel++)
            traffic->sent_bytes += counters.bytes;
}

static void add_communicator(const struct party *party, struct report *report)
{
    report->gpu = gda_comm_gpu(party->comm);
    snprintf(report->nics, sizeof report->nics, "%s", gda_comm_nics(party->comm));
    report->paths |= party->paths;
    party_add_traffic(party, &report->traffic);
}

void client_beat(struct client *client)
{
    struct report report;
    size_t count = 0;

    memset(&report, 0, sizeof report);
    report.traffic = client->past;
    for (struct party *party = client->parties; party; party = party->next) {
        if (!party->comm)
            continue;
        add_communicator(party, &report);
        const char *call = party_note_activity(party);
        /* Where there are too many, one that is in a collective says the most. */
        if (party->place.generation != client->welcome.generation ||
            (count == REPORTED_GROUPS && !call))
            continue;
        count += count < REPORTED_GROUPS;
        struct group_report *group = &report.groups[count - 1];
        *group = (struct group_report){party->place.group, party->started,
                                       gda_now() - party->started_at, ""};
        snprintf(group->inside, sizeof group->inside, "%s", call ? call : "");
    }
    /* With no communicator, the last report stands. */
    size_t bytes = count ? offsetof(struct report, groups) + count * sizeof *report.groups : 0;
    client_send(client, MSG_BEAT, &report, bytes, NULL, 0);
}

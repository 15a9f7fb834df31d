/* The report that a rank sends with each heartbeat, for `gdactl status`. */
#include <stdio.h>
#include <string.h>

#include "ctrl/client/client.h"
#include "ctrl/files/text.h"
#include "dataplane/base/options.h"

/* A wait whose record has not changed for this long has ended. */
#define WAIT_FRESH (GDA_SECOND / 2)
/* Shorter waits are how collectives work, and not worth a report. */
#define WAIT_REPORTED (50 * GDA_MILLISECOND)

static void note_waits(struct bootstrap_group *group)
{
    struct group_view *view = &group->view;
    struct gda_progress progress;
    uint64_t now = gda_now();

    gda_private_progress(group->comm, &progress);
    for (unsigned slot = 0; slot < GDA_LATE_WAITS; slot++)
        if (progress.late_waits[slot] != view->late_waits[slot])
            view->changed_at[slot] = now;
    memcpy(view->late_waits, progress.late_waits, sizeof view->late_waits);
}

const char *bootstrap_note_activity(struct bootstrap_group *group)
{
    gda_activity activity = {.struct_size = sizeof activity};

    if (!group->comm || gda_comm_activity(group->comm, &activity) != GDA_OK)
        return NULL;
    note_waits(group);
    if (activity.started != group->started)
        group->started_at = gda_now();
    group->started = activity.started;
    return activity.call;
}

void bootstrap_add_traffic(const struct bootstrap_group *group, struct traffic *traffic)
{
    gda_activity activity = {.struct_size = sizeof activity};
    struct gda_progress progress;

    gda_comm_activity(group->comm, &activity);
    gda_private_progress(group->comm, &progress);
    traffic->collectives += activity.started;
    traffic->collective_bytes += activity.bytes;
    traffic->sent_bytes += gda_private_sent_bytes(group->comm) + progress.mapped_bytes;
    traffic->waited += progress.waited;
}

bool report_is_fallback(const gda_comm *comm, gda_path path)
{
    struct gda_comm_shape shape = gda_private_shape(comm);

    if (!(shape.paths & path) || !*gda_comm_passed_over(comm, path))
        return false;
    if (path == GDA_PATH_MAPPED)
        return shape.lacks_peer_access || (shape.lowest_on_host != gda_comm_rank(comm) &&
                                           gda_comm_path(comm, shape.lowest_on_host) != path);
    /* Only an RDMA NIC is named with its port. */
    return path == GDA_PATH_TCP || shape.paths != GDA_DEFAULT_PATHS ||
           strchr(gda_comm_nics(comm), ':');
}

/* Of several, the last that was tried, which has cost the most. */
static void note_fallback(const gda_comm *comm, struct fallback_report *fallback)
{
    for (unsigned path = GDA_PATH_MAPPED; path <= GDA_PATH_TCP; path *= 2) {
        if (path < fallback->path || !report_is_fallback(comm, path))
            continue;
        *fallback = (struct fallback_report){.path = path};
        text_append(fallback->why, sizeof fallback->why, "%s", gda_comm_passed_over(comm, path));
    }
}

/* Keeps the longest, in order. */
static void list_waits(const struct group_view *view, struct wait_report *waits)
{
    uint64_t now = gda_now();

    for (unsigned slot = 0; slot < GDA_LATE_WAITS; slot++) {
        struct wait_report wait = {.age = GDA_LATE_WAIT_NS(view->late_waits[slot]),
                                   .peer = GDA_LATE_WAIT_PEER(view->late_waits[slot])};
        if (wait.age < WAIT_REPORTED || now - view->changed_at[slot] > WAIT_FRESH)
            continue;
        for (int i = 0; i < REPORTED_WAITS; i++) {
            struct wait_report listed = waits[i];
            if (wait.age > listed.age) {
                waits[i] = wait;
                wait = listed;
            }
        }
    }
}

/* The last calls outlast their communicator, so that a job's end can be explained. */
static void consider_activity(struct client_view *chosen, const struct bootstrap_group *group)
{
    struct activity_report activity = {.group = group->header.group};
    struct gda_progress progress;

    list_waits(&group->view, activity.waits);
    bool newer = group->started && group->started_at >= chosen->active_at;
    if (activity.waits->age <= chosen->activity.waits->age &&
        (chosen->activity.waits->age || !newer))
        return;
    gda_private_progress(group->comm, &progress);
    memcpy(activity.calls, progress.calls, sizeof activity.calls);
    activity.finished = progress.finished;
    if (activity.waits->age)
        activity.unacknowledged.age =
            gda_private_unacknowledged(group->comm, &activity.unacknowledged.peer);
    chosen->activity = activity;
    chosen->active_at = group->started ? group->started_at : 0;
}

static uint64_t idleness(const struct group_report *entry)
{
    return *entry->collective ? 0 : entry->unchanged;
}

/* Of too many groups, those in a collective count, and then those that were in one last: the others
 * may be waiting for this rank there. */
static void replace_idlest(struct group_report *entries, struct group_report entry)
{
    struct group_report *idlest = entries;

    for (struct group_report *each = entries; each < entries + REPORTED_GROUPS; each++)
        idlest = idleness(each) > idleness(idlest) ? each : idlest;
    if (idleness(&entry) < idleness(idlest))
        *idlest = entry;
}

void client_send_heartbeat(struct client *client)
{
    struct report report;
    size_t count = 0;

    memset(&report, 0, sizeof report);
    memset(client->view.activity.waits, 0, sizeof client->view.activity.waits);
    client->view.activity.unacknowledged.age = 0;
    report.traffic = client->past;
    report.clock = gda_now();
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        if (!group->comm)
            continue;
        report.gpu = gda_comm_gpu(group->comm);
        snprintf(report.nics, sizeof report.nics, "%s", gda_comm_nics(group->comm));
        report.paths |= gda_private_paths(group->comm);
        note_fallback(group->comm, &report.fallback);
        bootstrap_add_traffic(group, &report.traffic);
        /* Read first, or a masking call that has just ended could be reported as another kind. */
        struct gda_progress progress;
        gda_private_progress(group->comm, &progress);
        const char *call = bootstrap_note_activity(group);
        if (group->header.generation != client->welcome.generation)
            continue;
        consider_activity(&client->view, group);
        struct group_report entry = {group->header.group, group->started,
                                     gda_now() - group->started_at, "", progress.may_mask};
        snprintf(entry.collective, sizeof entry.collective, "%s", call ? call : "");
        if (count < REPORTED_GROUPS)
            report.groups[count++] = entry;
        else
            replace_idlest(report.groups, entry);
    }
    report.activity = client->view.activity;
    /* With no communicator, the last report stands. */
    size_t bytes = count ? offsetof(struct report, groups) + count * sizeof *report.groups : 0;
    client_send(client, MSG_HEARTBEAT, &report, bytes, NULL, 0);
}

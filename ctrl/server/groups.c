/* The service's all-gathers and all-to-alls. A result is held once for all its ranks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/server/state.h"

struct group_member {
    struct rank_entry *entry; /* NULL until its first message */
    bool waits, closed;
    struct frame *reply; /* in an all-gather, all members share the first one's */
};

struct service_group {
    struct service_group *next;
    uint64_t number;
    int size, closed;
    gda_status failure;
    bool all_notified; /* every member knows of the failure, not only those that were waiting */
    char cause[CAUSE_SIZE];

    /* The gather under way */
    bool pairwise;
    size_t bytes; /* that each member brings */
    int arrived, first_member;
    uint64_t opened, deadline;
    bool has_gathered;

    struct group_member members[];
};

enum recipients {
    TO_WAITING, /* the members that are in the gather */
    TO_ALL,     /* that have not closed the group */
};

static struct service_group **slot_of(struct service *service, uint64_t number)
{
    struct service_group **slot = &service->groups[number % GROUP_BUCKETS];

    while (*slot && (*slot)->number != number)
        slot = &(*slot)->next;
    return slot;
}

static void forget_records(struct service_group *group)
{
    for (int member = 0; member < group->size; member++) {
        frame_release(group->members[member].reply);
        group->members[member].reply = NULL;
    }
    group->arrived = 0;
}

/* Ends the gather under way, with the group's failure if it has one. */
static void answer(struct service *service, struct service_group *group, enum recipients to)
{
    for (int i = 0; i < group->size; i++) {
        struct group_member *member = &group->members[i];
        if (!member->entry || member->closed || !(member->waits || to == TO_ALL))
            continue;
        struct session *session = member->entry->session;
        if (group->failure)
            session_send_failure(service, session, group->number, group->failure, group->cause);
        else
            session_send_frame(service, session, group->members[group->pairwise ? i : 0].reply);
        if (member->waits)
            member->entry->summary.gathering = false;
        member->waits = false;
    }
    forget_records(group);
}

static void fail(struct service *service, struct service_group *group, gda_status status,
                 const char *cause, enum recipients to)
{
    if (group->all_notified)
        return;
    group->failure = status;
    snprintf(group->cause, sizeof group->cause, "%s", cause);
    group->all_notified = to == TO_ALL;
    if (to == TO_ALL || group->arrived)
        answer(service, group, to);
    if (to == TO_ALL && service->hooks.failed)
        service->hooks.failed(service->hooks.context, cause);
}

static void discard(struct service_group **slot)
{
    struct service_group *group = *slot;

    *slot = group->next;
    forget_records(group);
    free(group);
}

void groups_clear(struct service *service)
{
    for (int bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        while (service->groups[bucket])
            discard(&service->groups[bucket]);
    for (int rank = 0; rank < service->job.size; rank++)
        service->entries[rank].summary.gathering = false;
}

/* Most gathers agree on a status, so their records are equal, and only one is sent back. */
static void finish(struct service *service, struct service_group *group)
{
    struct frame *reply = group->members[0].reply;
    struct gathered *head = (struct gathered *)reply->body;
    const char *records = reply->body + sizeof *head;

    head->alike = !group->pairwise &&
                  memcmp(records, records + group->bytes, (group->size - 1) * group->bytes) == 0;
    if (head->alike)
        reply->header.size = (uint32_t)(sizeof *head + group->bytes);
    group->has_gathered = true;
    answer(service, group, TO_WAITING);
}

static gda_status take_records(struct service_group *group, const struct gather *gather,
                               size_t bytes)
{
    struct gathered head = {.group = gather->group, .generation = gather->generation};
    uint64_t deadline = gda_deadline(gather->timeout);
    bool pairwise = gather->kind != GATHER_ALL;
    size_t replies = pairwise ? (size_t)group->size : 1, each = bytes / replies;

    if (!group->arrived) {
        group->pairwise = pairwise;
        group->bytes = bytes;
        group->first_member = gather->member;
        group->opened = gda_now();
        group->deadline = deadline;
    }
    if (bytes != group->bytes || pairwise != group->pairwise)
        return gda_fail(GDA_ERR_MISMATCH, "ranks %d and %d are in different calls",
                        group->first_member, gather->member);
    for (size_t to = 0; to < replies; to++) {
        struct frame **reply = &group->members[to].reply;
        if (!*reply)
            *reply = frame_create(MSG_GATHERED, &head, sizeof head, NULL, group->size * each);
        if (!*reply)
            return gda_fail(GDA_ERR_NO_MEMORY, "the job's service cannot hold %d times %zu bytes",
                            group->size, bytes);
        memcpy((*reply)->body + sizeof head + gather->member * each,
               (const char *)(gather + 1) + to * each, each);
    }
    group->deadline = deadline < group->deadline ? deadline : group->deadline;
    group->arrived++;
    return GDA_OK;
}

static void arrive(struct service *service, struct service_group *group,
                   const struct message *message)
{
    const struct gather *gather = (const struct gather *)message->body;
    struct group_member *member = &group->members[gather->member];

    if (group->failure) {
        session_send_failure(service, member->entry->session, group->number, group->failure,
                             group->cause);
        return;
    }
    member->waits = true;
    member->entry->summary.gathering = true;
    gda_status status = take_records(group, gather, message->size - sizeof *gather);
    if (status != GDA_OK)
        fail(service, group, status, gda_last_error(), TO_ALL);
    else if (group->arrived == group->size)
        finish(service, group);
}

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
    return unchanged > heartbeat_period(service->welcome.liveness) / 2 * 3 ? lead : 0;
}

static bool is_behind(const struct service_group *group, int member, uint64_t lead)
{
    const struct group_report *report = report_on(group, member);

    return report && report->started < lead;
}

static void mark_laggards(struct service *service, const struct service_group *group)
{
    uint64_t lead = settled_lead(service, group);
    bool stalled =
        group->arrived && gda_now() - group->opened > heartbeat_period(service->welcome.liveness);

    for (int member = 0; member < group->size; member++) {
        const struct group_member *own = &group->members[member];
        if (own->entry && ((stalled && !own->waits) || is_behind(group, member, lead)))
            own->entry->summary.lags = true;
    }
}

void groups_mark_laggards(struct service *service)
{
    for (int rank = 0; rank < service->job.size; rank++)
        service->entries[rank].summary.lags = false;
    for (int bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        for (const struct service_group *group = service->groups[bucket]; group;
             group = group->next)
            mark_laggards(service, group);
}

/* A rank that timed out knows only whom it waited for, and that rank may have been waiting too. So
 * this adds the ranks that never entered the collective. */
static bool handle_failure(struct service *service, const struct message *message)
{
    const struct failure *failure = (const struct failure *)message->body;
    struct rank_list behind = {0};
    char cause[CAUSE_SIZE] = "";

    if (message->size < sizeof *failure || failure->status <= GDA_PENDING)
        return false;
    struct service_group *group = *slot_of(service, failure->group);
    if (!group || group->all_notified || failure->generation != service->welcome.generation)
        return true;
    uint64_t lead = failure->status == GDA_ERR_TIMEOUT ? settled_lead(service, group) : 0;
    for (int member = 0; lead && member < group->size; member++)
        if (is_behind(group, member, lead))
            rank_list_add(&behind, member);
    text_append(cause, sizeof cause, "%s", message->body + sizeof *failure);
    if (behind.count)
        text_append(cause, sizeof cause, "; %s never entered the collective",
                    rank_list_text(&behind));
    fail(service, group, (gda_status)failure->status, cause, TO_ALL);
    return true;
}

bool groups_handle(struct service *service, struct rank_entry *entry, const struct message *message)
{
    const struct gather *gather = (const struct gather *)message->body;
    char cause[CAUSE_SIZE];

    if (message->type == MSG_FAILED)
        return handle_failure(service, message);
    if ((message->type != MSG_GATHER && message->type != MSG_CLOSE) ||
        message->size < sizeof *gather || gather->member < 0 || gather->member >= gather->members ||
        gather->members > service->job.size)
        return false;
    /* The rank has been told that this generation is over. */
    if (service->failure || gather->generation != service->welcome.generation)
        return true;

    struct service_group **slot = slot_of(service, gather->group);
    if (!*slot) {
        *slot = calloc(1, sizeof **slot + gather->members * sizeof(struct group_member));
        if (!*slot)
            return false;
        (*slot)->number = gather->group;
        (*slot)->size = gather->members;
    }
    struct service_group *group = *slot;
    struct group_member *member =
        gather->members == group->size ? &group->members[gather->member] : NULL;
    if (!member || member->closed || (member->entry && member->entry != entry) ||
        (member->waits && message->type == MSG_GATHER))
        return false;
    member->entry = entry;
    if (message->type == MSG_GATHER) {
        arrive(service, group, message);
        return true;
    }
    member->closed = true;
    snprintf(cause, sizeof cause, "rank %d has left the communicator", gather->member);
    if (!group->failure)
        fail(service, group, GDA_ERR_ABORTED, cause, TO_WAITING);
    if (++group->closed == group->size)
        discard(slot);
    return true;
}

static void expire(struct service *service, struct service_group *group)
{
    struct rank_list missing = {0};
    char cause[CAUSE_SIZE];

    for (int member = 0; member < group->size; member++)
        if (!group->members[member].waits)
            rank_list_add(&missing, member);
    snprintf(cause, sizeof cause, "%s did not %s in time", rank_list_text(&missing),
             group->has_gathered ? "arrive" : "join");
    service->abandoned = true;
    fail(service, group, GDA_ERR_TIMEOUT, cause, TO_ALL);
}

void groups_tick(struct service *service)
{
    uint64_t now = gda_now();

    for (int bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        for (struct service_group *group = service->groups[bucket]; group; group = group->next)
            if (group->arrived && now >= group->deadline)
                expire(service, group);
}

/* The service's all-gathers and all-to-alls. A result is held once, however many ranks it goes
 * to. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/server/state.h"

struct group_member {
    int rank; /* in the job; -1 until its first message */
    bool waits, closed;
    struct frame *reply; /* what it is to get of a pairwise gather */
};

struct service_group {
    struct service_group *next;
    uint64_t number;
    int size, closed;
    gda_status failure;
    bool all_notified; /* every member knows of the failure, not only those that were waiting */
    char cause[CAUSE_SIZE];

    /* The gather under way */
    struct frame *result; /* unless it is pairwise */
    size_t bytes;         /* that each member brings */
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
    frame_release(group->result);
    group->result = NULL;
    group->arrived = 0;
}

/* Ends the gather under way. Sends the frame, or without one each member's own reply. */
static void answer(struct service *service, struct service_group *group, struct frame *frame,
                   enum recipients to)
{
    for (struct group_member *member = group->members; member < group->members + group->size;
         member++) {
        if (member->rank < 0 || member->closed || !(member->waits || to == TO_ALL))
            continue;
        session_send_frame(service, service->entries[member->rank].session,
                           frame ? frame : member->reply);
        if (member->waits)
            service->entries[member->rank].summary.gathering = false;
        member->waits = false;
    }
    forget_records(group);
}

static struct frame *failure_of(const struct service *service, const struct service_group *group)
{
    return failure_frame(
        MSG_FAILED, (struct failure){group->number, service->welcome.generation, group->failure},
        group->cause);
}

static void fail(struct service *service, struct service_group *group, gda_status status,
                 const char *cause, enum recipients to)
{
    if (group->all_notified)
        return;
    group->failure = status;
    snprintf(group->cause, sizeof group->cause, "%s", cause);
    group->all_notified = to == TO_ALL;
    if (to == TO_WAITING && !group->arrived)
        return;
    struct frame *frame = failure_of(service, group);
    answer(service, group, frame, to);
    frame_release(frame);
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
    struct frame *result = group->result;
    struct gathered head = {.group = group->number, .generation = service->welcome.generation};

    if (result) {
        const char *records = result->body + sizeof head;
        head.alike = memcmp(records, records + group->bytes, (group->size - 1) * group->bytes) == 0;
        if (head.alike)
            result->size = (uint32_t)(sizeof head + group->bytes);
        memcpy(result->body, &head, sizeof head);
    }
    for (int member = 0; !result && member < group->size; member++)
        memcpy(group->members[member].reply->body, &head, sizeof head);
    group->has_gathered = true;
    answer(service, group, result, TO_WAITING);
}

static bool allocate_replies(struct service_group *group, enum gather_kind kind)
{
    bool pairwise = kind != GATHER_ALL;
    size_t size = sizeof(struct gathered) + (pairwise ? 1 : (size_t)group->size) * group->bytes;

    for (int member = 0; member < (pairwise ? group->size : 1); member++) {
        struct frame **frame = pairwise ? &group->members[member].reply : &group->result;
        *frame = frame_create(MSG_GATHERED, size);
        if (!*frame)
            return false;
    }
    return true;
}

static gda_status take_records(struct service_group *group, const struct gather *gather,
                               size_t bytes)
{
    uint64_t deadline = gda_deadline(gather->timeout);
    size_t count = gather->kind != GATHER_ALL ? (size_t)group->size : 1, each = bytes / count;

    if (!group->arrived) {
        group->bytes = bytes;
        group->first_member = gather->member;
        group->opened = gda_now();
        group->deadline = deadline;
        if (!allocate_replies(group, gather->kind))
            return gda_fail(GDA_ERR_NO_MEMORY, "the job's service cannot hold %d times %zu bytes",
                            group->size, bytes);
    }
    if (bytes != group->bytes || (gather->kind != GATHER_ALL) != !group->result)
        return gda_fail(GDA_ERR_MISMATCH, "ranks %d and %d are in different calls",
                        group->first_member, gather->member);
    for (size_t to = 0; to < count; to++) {
        struct frame *frame = group->result ? group->result : group->members[to].reply;
        memcpy(frame->body + sizeof(struct gathered) + gather->member * each,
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
    struct rank_entry *entry = &service->entries[member->rank];

    if (group->failure) {
        struct frame *frame = failure_of(service, group);
        session_send_frame(service, entry->session, frame);
        frame_release(frame);
        return;
    }
    member->waits = true;
    entry->summary.gathering = true;
    gda_status status = take_records(group, gather, message->size - sizeof *gather);
    if (status != GDA_OK)
        fail(service, group, status, gda_last_error(), TO_ALL);
    else if (group->arrived == group->size)
        finish(service, group);
}

static bool open_group(struct service_group **slot, const struct gather *gather)
{
    struct service_group *group =
        calloc(1, sizeof *group + gather->members * sizeof *group->members);

    if (!group)
        return false;
    group->number = gather->group;
    group->size = gather->members;
    for (int member = 0; member < group->size; member++)
        group->members[member].rank = -1;
    *slot = group;
    return true;
}

static const struct group_report *report_on(const struct service *service,
                                            const struct service_group *group, int member)
{
    int rank = group->members[member].rank;

    for (int i = 0; rank >= 0 && i < REPORTED_GROUPS; i++)
        if (service->entries[rank].summary.report.groups[i].group == group->number)
            return &service->entries[rank].summary.report.groups[i];
    return NULL;
}

/* How many collectives the leading member has started, or 0 unless it has been at that number for
 * so long that every other member has reported since. */
static uint64_t settled_lead(const struct service *service, const struct service_group *group)
{
    uint64_t lead = 0, unchanged = 0;

    for (int member = 0; member < group->size; member++) {
        const struct group_report *report = report_on(service, group, member);
        if (report && (report->started > lead ||
                       (report->started == lead && report->unchanged > unchanged))) {
            lead = report->started;
            unchanged = report->unchanged;
        }
    }
    return unchanged > heartbeat_period(service->welcome.liveness) / 2 * 3 ? lead : 0;
}

static bool is_behind(const struct service *service, const struct service_group *group, int member,
                      uint64_t lead)
{
    const struct group_report *report = report_on(service, group, member);

    return report && report->started < lead;
}

static void mark_laggards(struct service *service, const struct service_group *group)
{
    uint64_t lead = settled_lead(service, group);
    bool stalled =
        group->arrived && gda_now() - group->opened > heartbeat_period(service->welcome.liveness);

    for (int member = 0; member < group->size; member++) {
        const struct group_member *own = &group->members[member];
        if (own->rank >= 0 && ((stalled && !own->waits) || is_behind(service, group, member, lead)))
            service->entries[own->rank].summary.lags = true;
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
        if (is_behind(service, group, member, lead))
            rank_list_add(&behind, member);
    text_append(cause, sizeof cause, "%s", message->body + sizeof *failure);
    if (behind.count)
        text_append(cause, sizeof cause, "; %s never entered the collective",
                    rank_list_text(&behind));
    fail(service, group, (gda_status)failure->status, cause, TO_ALL);
    return true;
}

bool groups_handle(struct service *service, int rank, const struct message *message)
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
    if (!*slot && !open_group(slot, gather))
        return false;
    struct service_group *group = *slot;
    struct group_member *member =
        gather->members == group->size ? &group->members[gather->member] : NULL;
    if (!member || member->closed || (member->rank >= 0 && member->rank != rank) ||
        (member->waits && message->type == MSG_GATHER))
        return false;
    member->rank = rank;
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

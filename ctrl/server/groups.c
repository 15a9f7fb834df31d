/* The service's groups: their members, and how they fail, time out and close. */
#include "ctrl/server/groups.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"

enum recipients {
    TO_WAITING, /* the members that are in a gather */
    TO_ALL,     /* that have not closed the group */
};

static struct service_group **slot_of(struct service *service, uint64_t number)
{
    struct service_group **slot = &service->groups[number % GROUP_BUCKETS];

    while (*slot && (*slot)->number != number)
        slot = &(*slot)->next;
    return slot;
}

int groups_job_rank(struct service *service, uint64_t number, int member)
{
    const struct service_group *group = *slot_of(service, number);
    bool known = group && member >= 0 && member < group->size && group->members[member].entry;

    return known ? (int)(group->members[member].entry - service->entries) : -1;
}

static struct session *session_of(const struct group_member *member)
{
    return member->entry && !member->closed ? member->entry->session : NULL;
}

/* Another member may leave while the answer is still on its way down the tree. An independent rank
 * hears of that as a departure, and knows itself whether it must fail. */
static bool is_told_of_leaver(const struct service *service, bool in_tree)
{
    return !in_tree || !service->standbys;
}

static void fail(struct service *service, struct service_group *group, gda_status status,
                 const char *cause, enum recipients to)
{
    if (group->all_notified)
        return;
    group->failure = status;
    snprintf(group->cause, sizeof group->cause, "%s", cause);
    group->all_notified = to == TO_ALL;
    for (int i = 0; (to == TO_ALL || group->rounds) && i < group->size; i++)
        if (to == TO_ALL || (group->members[i].waits_in &&
                             is_told_of_leaver(service, group->members[i].waits_in->in_tree)))
            session_send_failure(service, session_of(&group->members[i]), group->number, status,
                                 cause);
    rounds_clear(group);
    if (to == TO_ALL)
        observer_note_failure(service, cause);
    if (to == TO_ALL && service->hooks.failed)
        service->hooks.failed(service->hooks.context, cause);
}

static void discard(struct service_group **slot)
{
    struct service_group *group = *slot;

    *slot = group->next;
    rounds_clear(group);
    directory_clear(group);
    free(group->departures.records);
    free(group);
}

void groups_clear(struct service *service)
{
    for (int bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        while (service->groups[bucket])
            discard(&service->groups[bucket]);
}

/* A rank that timed out knows only whom it waited for, and that rank may have been waiting too. */
static bool handle_failure(struct service *service, const struct message *message)
{
    const struct failure *failure = (const struct failure *)message->body;
    char cause[CAUSE_SIZE] = "";

    if (message->size < sizeof *failure || failure->status <= GDA_PENDING)
        return false;
    struct service_group *group = *slot_of(service, failure->group);
    if (!group || group->all_notified || failure->generation != service->welcome.generation)
        return true;
    text_append(cause, sizeof cause, "%s", message->body + sizeof *failure);
    if (failure->status == GDA_ERR_TIMEOUT)
        laggards_append(service, group, cause);
    fail(service, group, (gda_status)failure->status, cause, TO_ALL);
    return true;
}

static void arrive(struct service *service, struct service_group *group,
                   const struct message *message)
{
    const struct gather *gather = (const struct gather *)message->body;
    gda_status status = group->failure ? GDA_OK : round_arrive(service, group, message);

    if (status != GDA_OK)
        fail(service, group, status, gda_last_error(), TO_ALL);
    else if (group->failure &&
             (group->all_notified || (!(gather->flags & GATHER_ANSWERED) &&
                                      is_told_of_leaver(service, gather->flags & GATHER_IN_TREE))))
        session_send_failure(service, session_of(&group->members[gather->member]), group->number,
                             group->failure, group->cause);
}

static void look_up(struct service *service, struct service_group *group,
                    const struct message *message)
{
    gda_status status = directory_handle(service, group, message);

    if (status != GDA_OK)
        fail(service, group, status, gda_last_error(), TO_ALL);
}

static void close_member(struct service *service, struct service_group **slot, int member,
                         const char *why)
{
    struct service_group *group = *slot;
    char cause[CAUSE_SIZE];

    why = *why ? why : "has left the communicator";
    group->members[member].closed = true;
    snprintf(cause, sizeof cause, "rank %d %s", member, why);
    if (strncmp(why, HAS_FAILED, strlen(HAS_FAILED)) == 0)
        observer_note_failure(service, cause);
    if (!group->failure)
        fail(service, group, GDA_ERR_ABORTED, cause, TO_WAITING);
    if (++group->closed == group->size)
        discard(slot);
    else if (service->standbys)
        departures_add(service, &group->departures, member, why);
}

bool groups_handle(struct service *service, struct rank_entry *entry, const struct message *message)
{
    const struct gather *gather = (const struct gather *)message->body;

    if (message->type == MSG_FAILED)
        return handle_failure(service, message);
    if (message->size < sizeof *gather || gather->member < 0 || gather->member >= gather->members ||
        gather->members > service->job.size)
        return false;
    /* The rank has been told that this generation is over. */
    if (service->failure || gather->generation != service->welcome.generation)
        return true;

    struct service_group **slot = slot_of(service, gather->group);
    if (!*slot) {
        *slot = calloc(1, sizeof **slot + gather->members * sizeof(struct group_member));
        if (!*slot) {
            service_stop(service, "the job's service has run out of memory");
            return true;
        }
        (*slot)->number = gather->group;
        (*slot)->size = gather->members;
    }
    struct service_group *group = *slot;
    struct group_member *member =
        gather->members == group->size ? &group->members[gather->member] : NULL;
    if (!member || member->closed || (member->entry && member->entry != entry) ||
        (member->waits_in && message->type == MSG_GATHER))
        return false;
    if (!member->entry)
        departures_repeat(service, &group->departures, group->number, entry->session);
    member->entry = entry;
    switch (message->type) {
    case MSG_GATHER: arrive(service, group, message); return true;
    case MSG_WITHDRAW: round_withdraw(group, member); return true;
    case MSG_CLOSE:
        close_member(service, slot, gather->member, message->body + sizeof *gather);
        return true;
    case MSG_PUT:
    case MSG_GET: look_up(service, group, message); return true;
    default: return false;
    }
}

static void expire(struct service *service, struct service_group *group, const struct round *round)
{
    struct rank_list missing = {0};
    char cause[CAUSE_SIZE];

    /* In a tree, the others need a member for as long as the round lasts. */
    for (int i = 0; i < group->size; i++)
        if (!group->members[i].waits_in || (round->in_tree && group->members[i].entry->paused))
            rank_list_add(&missing, i);
    if (!missing.count)
        snprintf(cause, sizeof cause, "every rank arrived, but two are cut off from each other");
    else if (!laggards_wait_in(service, group, round, cause))
        snprintf(cause, sizeof cause, "%s did not %s in time", rank_list_text(&missing),
                 group->has_gathered ? "arrive" : "join");
    service->abandoned = true;
    fail(service, group, GDA_ERR_TIMEOUT, cause, TO_ALL);
}

/* A member that is destroying its communicator will never enter the others' collective. */
static bool has_early_leaver(const struct service *service, const struct service_group *group,
                             const struct round *round, char cause[static CAUSE_SIZE])
{
    for (int member = 0; member < group->size; member++)
        if (group->members[member].waits_in == round && !group->members[member].leaving)
            return false;
    return laggards_wait_in(service, group, round, cause);
}

void groups_tick(struct service *service)
{
    char cause[CAUSE_SIZE];

    EACH_GROUP(group, service)
    {
        const struct round *round = NULL;
        for (const struct round *each = group->rounds; each; each = each->next)
            if (each->waiting && (!round || each->deadline < round->deadline))
                round = each;
        if (round && service->clock >= round->deadline)
            expire(service, group, round);
        else if (round && has_early_leaver(service, group, round, cause))
            fail(service, group, GDA_ERR_MISMATCH, cause, TO_ALL);
    }
}

void groups_announce(struct service *service)
{
    EACH_GROUP(group, service)
    {
        struct frame *news = departures_take_news(&group->departures, group->number);
        for (int member = 0; news && member < group->size; member++)
            session_send_frame(service, session_of(&group->members[member]), news);
        frame_release(news);
    }
}

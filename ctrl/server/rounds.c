/* The service's all-gathers. A result is held once for all its ranks. */
#include <stdlib.h>
#include <string.h>

#include "ctrl/server/groups.h"

static void discard(struct round **slot)
{
    struct round *round = *slot;

    *slot = round->next;
    frame_release(round->reply);
    free(round);
}

static void stop_waiting(struct group_member *member)
{
    if (member->waits_in)
        member->entry->summary.gathering = false;
    member->waits_in = NULL;
}

void rounds_clear(struct service_group *group)
{
    for (int member = 0; member < group->size; member++)
        stop_waiting(&group->members[member]);
    while (group->rounds)
        discard(&group->rounds);
}

void round_withdraw(struct service_group *group, struct group_member *member)
{
    struct round *round = member->waits_in, **slot = &group->rounds;

    stop_waiting(member);
    if (!round || --round->waiting)
        return;
    while (*slot != round)
        slot = &(*slot)->next;
    discard(slot);
}

/* The service's own process comes last, as it may end as soon as its call has returned. */
static void answer(struct service *service, struct service_group *group, const struct round *round)
{
    for (int own = 0; own < 2; own++) {
        for (int i = 0; i < group->size; i++) {
            struct group_member *member = &group->members[i];
            if (member->waits_in != round || (member->entry->summary.pid == service->job.pid) > own)
                continue;
            session_send_frame(service, member->entry->session, round->reply);
            stop_waiting(member);
        }
    }
}

/* Most gathers agree on a status, so their records are equal, and only one is sent back. */
static void finish(struct service *service, struct service_group *group, struct round *round)
{
    struct frame *reply = round->reply;
    struct gathered *head = (struct gathered *)reply->body;
    const char *records = reply->body + sizeof *head;

    head->alike = memcmp(records, records + round->bytes, (group->size - 1) * round->bytes) == 0;
    if (head->alike)
        reply->header.size = (uint32_t)(sizeof *head + round->bytes);
    group->has_gathered = true;
    answer(service, group, round);
    round->waiting = 0;
    /* Every member has come this far, so none needs an earlier round. */
    for (struct round **slot = &group->rounds; *slot;) {
        if (!(*slot)->waiting)
            discard(slot);
        else
            slot = &(*slot)->next;
    }
}

static struct round *open_round(const struct service *service, struct service_group *group,
                                const struct gather *gather, size_t bytes)
{
    bool in_tree = gather->flags & GATHER_IN_TREE;
    struct round *round = group->rounds;

    while (round && (round->sequence != gather->sequence || round->in_tree != in_tree))
        round = round->next;
    if (round)
        return round;
    round = malloc(sizeof *round);
    if (!round)
        return NULL;
    *round = (struct round){.next = group->rounds,
                            .sequence = gather->sequence,
                            .in_tree = in_tree,
                            .bytes = bytes,
                            .first_member = gather->member,
                            .opened = service->clock,
                            .deadline = UINT64_MAX};
    return group->rounds = round;
}

static gda_status take_record(const struct service_group *group, struct round *round,
                              const struct gather *gather)
{
    struct gathered head = {.group = gather->group, .generation = gather->generation};

    if (!round->reply)
        round->reply =
            frame_create(MSG_GATHERED, &head, sizeof head, NULL, group->size * round->bytes);
    if (!round->reply)
        return gda_fail(GDA_ERR_NO_MEMORY, "the job's service cannot hold %d times %zu bytes",
                        group->size, round->bytes);
    memcpy(round->reply->body + sizeof head + gather->member * round->bytes, gather + 1,
           round->bytes);
    return GDA_OK;
}

gda_status round_arrive(struct service *service, struct service_group *group,
                        const struct message *message)
{
    const struct gather *gather = (const struct gather *)message->body;
    struct group_member *member = &group->members[gather->member];
    size_t bytes = message->size - sizeof *gather;
    struct round *round = open_round(service, group, gather, bytes);

    if (!round)
        return gda_fail(GDA_ERR_NO_MEMORY, "the job's service has run out of memory");
    if (!(gather->flags & GATHER_ANSWERED)) {
        uint64_t deadline = service_deadline(service, gather->timeout);
        round->deadline = deadline < round->deadline ? deadline : round->deadline;
        round->waiting++;
        member->waits_in = round;
        member->leaving = gather->flags & GATHER_LEAVING;
        member->entry->summary.gathering = true;
    }
    if (bytes != round->bytes)
        return gda_fail(GDA_ERR_MISMATCH, "ranks %d and %d are in different calls",
                        round->first_member, gather->member);
    if (round->in_tree)
        return GDA_OK;
    GDA_TRY(take_record(group, round, gather));
    if (++round->arrived == group->size)
        finish(service, group, round);
    return GDA_OK;
}

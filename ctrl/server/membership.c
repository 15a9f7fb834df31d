/* Membership: ranks that join, leave and die, and their agreement to shrink or grow. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/server/state.h"

#define NAMED_RANKS 8

static const struct rank_entry fresh_entry = {.summary.report.gpu = -1, .probe = -1};

void rank_list_add(struct rank_list *list, int rank)
{
    if (++list->count <= NAMED_RANKS)
        text_append(list->names, sizeof list->names, "%s%d", *list->names ? ", " : "", rank);
}

const char *rank_list_text(struct rank_list *list)
{
    snprintf(list->text, sizeof list->text, "rank%s %s", list->count > 1 ? "s" : "", list->names);
    if (list->count > NAMED_RANKS)
        text_append(list->text, sizeof list->text, " and %d more", list->count - NAMED_RANKS);
    return list->text;
}

gda_status membership_open(struct service *service, int size)
{
    if (size < 1 || size > GDA_MAX_RANKS)
        return gda_fail(GDA_ERR_INVALID, "a job cannot have %d ranks", size);
    GDA_TRY(net_reserve((size_t)size + (size_t)service->hosts));
    service->entries = calloc((size_t)size, sizeof *service->entries);
    if (!service->entries)
        return gda_out_of_memory();
    for (int rank = 0; rank < size; rank++)
        service->entries[rank] = fresh_entry;
    service->job.size = service->absent = size;
    return GDA_OK;
}

static void fail_job(struct service *service, const char *cause)
{
    if (service->failure)
        return;
    service->failure = GDA_ERR_ABORTED;
    snprintf(service->job.cause, sizeof service->job.cause, "%s", cause);
    groups_clear(service);
    for (int rank = 0; rank < service->job.size; rank++)
        session_send_failure(service, service->entries[rank].session, WHOLE_JOB, service->failure,
                             cause);
}

static void begin_generation(struct service *service)
{
    groups_clear(service);
    service->welcome.generation++;
    service->failure = GDA_OK;
    *service->job.cause = '\0';
}

bool service_is_empty(const struct service *service)
{
    return !service->job.joined || service->standbys;
}

bool service_is_done(const struct service *service)
{
    if (service->standbys)
        return service->entries[service->own_rank].summary.state > RANK_JOINED;
    return service->entries && !service->job.joined && (!service->absent || service->abandoned);
}

bool service_is_needed(const struct service *service)
{
    return !service_is_empty(service) && (!service->failure || service->shrinking);
}

const struct rank_summary *service_rank(const struct service *service, int rank)
{
    return &service->entries[rank].summary;
}

/* A launcher's command may run several programs, each of which joins. */
static void begin_again(struct service *service)
{
    char cause[CAUSE_SIZE] = "";

    begin_generation(service);
    service->abandoned = false;
    service->absent = 0;
    for (int rank = 0; rank < service->job.size; rank++) {
        struct rank_entry *entry = &service->entries[rank];
        if (entry->reaped)
            snprintf(cause, sizeof cause, "rank %d has ended, and cannot join again", rank);
        else
            *entry = fresh_entry;
        service->absent += !entry->reaped;
    }
    if (*cause)
        fail_job(service, cause);
}

/* Under a launcher, no rank has a number beyond the job's. */
static bool is_newcomer(const struct service *service, const struct service_hello *hello)
{
    if (service->standbys || hello->independent || !service->job.joined || hello->index < 0 ||
        hello->index >= hello->size || hello->size > GDA_MAX_RANKS)
        return false;
    return hello->index < service->job.size
               ? service->entries[hello->index].summary.state > RANK_JOINED
               : !service->absent && !service->hooks.agent;
}

/* No group points at the entries, since the generation has failed. */
static gda_status add_entries(struct service *service, int size)
{
    GDA_TRY(net_reserve((size_t)size));
    struct rank_entry *entries = realloc(service->entries, (size_t)size * sizeof *entries);
    if (entries)
        service->entries = entries;
    if (!entries || !trace_file_grow(service, size))
        return gda_out_of_memory();
    for (; service->job.size < size; service->job.size++) {
        entries[service->job.size] = fresh_entry;
        entries[service->job.size].summary.state = RANK_ENDED;
    }
    free(service->observer.rounds);
    service->observer.rounds = NULL;
    return GDA_OK;
}

/* A newcomer tries again until the others call gda_job_grow. */
static gda_status make_place(struct service *service, int rank)
{
    if (!service->shrinking || service->job.joined >= service->grows_to)
        return rank < service->job.size
                   ? gda_fail(GDA_PENDING,
                              "the job has had a rank %d, and its other ranks are not done", rank)
                   : gda_fail(GDA_PENDING, "the job has %d ranks, and is not growing",
                              service->job.size);
    if (rank >= service->job.size)
        GDA_TRY(add_entries(service, rank + 1));
    service->entries[rank] = fresh_entry;
    service->entries[rank].is_new = true;
    service->absent++;
    return GDA_OK;
}

gda_status membership_admit(struct service *service, struct session *session,
                            const struct service_hello *hello)
{
    if (!service->job.size)
        GDA_TRY(membership_open(service, hello->size));
    if (is_newcomer(service, hello))
        GDA_TRY(make_place(service, hello->index));
    else if (hello->size != service->job.size)
        return gda_fail(GDA_ERR_MISMATCH, "the job has %d ranks, not %d", service->job.size,
                        hello->size);
    if (hello->index < 0 || hello->index >= hello->size)
        return gda_fail(GDA_ERR_INVALID, "the job has no rank %d", hello->index);

    struct rank_entry *entry = &service->entries[hello->index];
    if (service->hooks.agent && service_is_done(service) && !service->stopped)
        begin_again(service);
    if (entry->summary.state == RANK_JOINED)
        return gda_fail(GDA_ERR_MISMATCH, "the job already has a rank %d: process %d on %s",
                        hello->index, entry->summary.pid, entry->summary.host);
    if (entry->summary.state != RANK_ABSENT && service->standbys)
        return gda_fail(GDA_ERR_ABORTED, "rank %d was cut off, and the job has gone on without it",
                        hello->index);
    if (entry->summary.state != RANK_ABSENT)
        return gda_fail(GDA_PENDING, "the job has had a rank %d, and its other ranks are not done",
                        hello->index);
    entry->session = session;
    entry->summary =
        (struct rank_summary){.state = RANK_JOINED, .pid = hello->pid, .report.gpu = -1};
    memcpy(entry->summary.host, hello->host, sizeof hello->host - 1);
    service->absent--;
    service->job.joined++;
    service->used = true;
    service->last_arrival = service->clock;
    if (!service->welcome.liveness)
        service->welcome.liveness = hello->liveness ? hello->liveness : DEFAULT_LIVENESS;
    departures_stop_probe(entry);
    session->may_pause = hello->independent;
    if (session->may_pause)
        net_keep_alive(session->connection->fd, longest_silence(service->welcome.liveness));
    return GDA_OK;
}

static void answer_shrinkers(struct service *service, struct frame *frame)
{
    for (int rank = 0; rank < service->job.size; rank++) {
        struct rank_entry *entry = &service->entries[rank];
        if (entry->summary.shrinking)
            session_send_frame(service, entry->session, frame);
        entry->summary.shrinking = false;
    }
    service->shrinking = 0;
    frame_release(frame);
}

static void remove_rank(struct service *service, struct rank_entry *entry, enum rank_state state);

static void refuse_shrinkers(struct service *service, gda_status status, const char *cause)
{
    struct failure failure = {THE_SHRINK, service->welcome.generation, status};

    answer_shrinkers(service,
                     frame_create(MSG_FAILED, &failure, sizeof failure, cause, strlen(cause)));
    for (int rank = 0; rank < service->job.size; rank++)
        if (service->entries[rank].is_new)
            remove_rank(service, &service->entries[rank], RANK_ENDED);
}

void service_stop(struct service *service, const char *cause)
{
    fail_job(service, cause);
    service->stopped = true;
    refuse_shrinkers(service, GDA_ERR_ABORTED, "it has been stopped");
}

/* A launcher knows which ranks will not come back. Otherwise this is false. */
static bool cannot_grow_to(const struct service *service, int size, char cause[CAUSE_SIZE])
{
    struct rank_list ended = {0};

    for (int rank = 0; size && rank < service->job.size; rank++)
        if (service->entries[rank].reaped)
            rank_list_add(&ended, rank);
    if (size > service->job.size)
        snprintf(cause, CAUSE_SIZE, "its launcher starts only %d ranks", service->job.size);
    else
        snprintf(cause, CAUSE_SIZE, "%s will not be restarted", rank_list_text(&ended));
    return service->hooks.agent && size > service->job.size - ended.count;
}

/* Once every living rank has asked, and they are enough, they are the next generation. */
static void try_to_shrink(struct service *service)
{
    int count = service->shrinking;

    if (!count || count < service->job.joined || count < service->grows_to)
        return;
    if (service->grows_to && count > service->grows_to) {
        refuse_shrinkers(service, GDA_ERR_INVALID, "it has more living ranks than that");
        return;
    }
    begin_generation(service);
    service->job.shrinks++;

    struct gathered head = {.group = THE_SHRINK, .generation = service->welcome.generation};
    struct frame *frame =
        frame_create(MSG_SURVIVORS, &head, sizeof head, NULL, (size_t)count * sizeof(int32_t));
    for (int rank = 0, listed = 0; frame && rank < service->job.size; rank++)
        if (service->entries[rank].summary.shrinking)
            ((int32_t *)(frame->body + sizeof head))[listed++] = rank;
    for (int rank = 0; rank < service->job.size; rank++)
        service->entries[rank].is_new = false;
    answer_shrinkers(service, frame);
    if (service->hooks.shrunk)
        service->hooks.shrunk(service->hooks.context, count);
}

/* Where ranks disagree, those that would grow are refused, and can then shrink too. */
static bool may_ask_for(struct service *service, int rank, int size)
{
    const char *differ = "not all of its ranks are growing it to the same size";
    struct session *session = service->entries[rank].session;
    char cause[CAUSE_SIZE];

    if (cannot_grow_to(service, size, cause)) {
        session_send_failure(service, session, THE_SHRINK, GDA_ERR_UNREACHABLE, cause);
        return false;
    }
    if (!service->shrinking || size == service->grows_to)
        return true;
    if (size)
        session_send_failure(service, session, THE_SHRINK, GDA_ERR_MISMATCH, differ);
    if (service->grows_to)
        refuse_shrinkers(service, GDA_ERR_MISMATCH, differ);
    return !size && service->entries[rank].session;
}

static bool ask_to_shrink(struct service *service, int rank, const struct message *message)
{
    struct rank_summary *summary = &service->entries[rank].summary;
    char cause[CAUSE_SIZE];

    if (message->size < sizeof(struct gather) || summary->shrinking || !service->welcome.may_shrink)
        return false;
    int size = ((const struct gather *)message->body)->members;
    snprintf(cause, sizeof cause, "rank %d is %s the job", rank, size ? "growing" : "shrinking");
    if (message->size > sizeof(struct gather))
        text_append(cause, sizeof cause, ", after: %s", message->body + sizeof(struct gather));
    fail_job(service, cause);
    if (!may_ask_for(service, rank, size))
        return true;
    service->grows_to = size;

    uint64_t deadline = service_deadline(service, ((const struct gather *)message->body)->timeout);
    if (!service->shrinking++ || deadline < service->shrink_deadline)
        service->shrink_deadline = deadline;
    summary->shrinking = true;
    if (service->stopped)
        service_stop(service, cause);
    try_to_shrink(service);
    return true;
}

void membership_tick(struct service *service)
{
    struct rank_list missing = {0};
    char cause[CAUSE_SIZE];

    /* A failed job waits only so long to tell the ranks that have not come. */
    if (service->job.joined || !service->failure)
        service->last_needed = service->clock;
    service->abandoned |= service->clock - service->last_needed > GDA_DEFAULT_DEADLINE;
    if (!service->shrinking || service->clock < service->shrink_deadline)
        return;
    for (int rank = 0; rank < service->job.size; rank++)
        if (service->entries[rank].session && !service->entries[rank].summary.shrinking)
            rank_list_add(&missing, rank);
    if (missing.count)
        snprintf(cause, sizeof cause, "%s did not call gda_job_%s in time",
                 rank_list_text(&missing), service->grows_to ? "grow" : "shrink");
    else
        snprintf(cause, sizeof cause, "only %d of %d ranks came in time", service->job.joined,
                 service->grows_to);
    refuse_shrinkers(service, GDA_ERR_TIMEOUT, cause);
}

static void remove_rank(struct service *service, struct rank_entry *entry, enum rank_state state)
{
    if (entry->session)
        entry->session->closing = true;
    entry->session = NULL;
    departures_stop_probe(entry);
    service->job.joined -= entry->summary.state == RANK_JOINED;
    service->absent -= entry->summary.state == RANK_ABSENT;
    service->shrinking -= (int)entry->summary.shrinking;
    entry->summary.shrinking = entry->summary.gathering = entry->is_new = false;
    entry->summary.state = state;
    try_to_shrink(service);
}

void membership_lose(struct service *service, int rank, enum loss loss)
{
    struct rank_entry *entry = &service->entries[rank];
    char cause[CAUSE_SIZE];

    if (service->standbys) {
        snprintf(cause, sizeof cause, "(process %d on %s) %s", entry->summary.pid,
                 entry->summary.host, loss == LOSS_SILENCE ? "cannot be reached" : "has ended");
        departures_add(service, &service->departures, rank, cause);
        remove_rank(service, entry, RANK_DEAD);
        return;
    }
    snprintf(cause, sizeof cause, "rank %d (process %d on %s) ", rank, entry->summary.pid,
             entry->summary.host);
    if (loss == LOSS_SILENCE)
        text_append(cause, sizeof cause, "has been silent for %.3g s: it is stopped or cut off",
                    (double)longest_silence(service->welcome.liveness) / (double)GDA_SECOND);
    else
        text_append(cause, sizeof cause,
                    loss == LOSS_EXIT ? "has exited without leaving the job" : "has died");
    /* The lost rank is told too, in case it was only stopped. */
    fail_job(service, cause);
    if (service->hooks.lost)
        service->hooks.lost(service->hooks.context, rank, loss, cause);
    remove_rank(service, entry, RANK_DEAD);
}

void service_rank_reaped(struct service *service, int rank, const char *cause, bool is_replaced)
{
    struct rank_entry *entry = &service->entries[rank];
    char why[CAUSE_SIZE];

    entry->reaped = !is_replaced;
    if (service->shrinking && cannot_grow_to(service, service->grows_to, why))
        refuse_shrinkers(service, GDA_ERR_UNREACHABLE, why);
    /* A rank waits for its MSG_LEAVE to be acknowledged, so none can still be in flight. */
    if (entry->summary.state != RANK_ABSENT && entry->summary.state != RANK_JOINED)
        return;
    fail_job(service, cause);
    remove_rank(service, entry, entry->summary.state == RANK_JOINED ? RANK_DEAD : RANK_ENDED);
}

void service_rank_started(struct service *service, int rank, const char *host, int pid)
{
    struct rank_summary *summary = &service->entries[rank].summary;

    if (summary->state != RANK_ABSENT)
        return;
    snprintf(summary->host, sizeof summary->host, "%s", host);
    summary->pid = pid;
}

static bool take_report(struct service *service, struct report *report,
                        const struct message *message)
{
    if (message->size > sizeof *report)
        return false;
    if (!message->size)
        return true;
    memset(report, 0, sizeof *report);
    memcpy(report, message->body, message->size);
    report->nics[sizeof report->nics - 1] = '\0';
    for (int i = 0; i < REPORTED_GROUPS; i++)
        report->groups[i].collective[sizeof report->groups[i].collective - 1] = '\0';
    observer_take_report(service, report);
    return true;
}

bool membership_handle(struct service *service, struct session *session,
                       const struct message *message)
{
    struct rank_entry *entry = &service->entries[session->index];

    switch (message->type) {
    case MSG_HEARTBEAT:
        session_send(service, session, MSG_HEARTBEAT, NULL, 0);
        return take_report(service, &entry->summary.report, message);
    case MSG_TRACE: return trace_file_handle(service, session->index, message);
    case MSG_SHRINK: return ask_to_shrink(service, session->index, message);
    case MSG_EXIT: membership_lose(service, session->index, LOSS_EXIT); return true;
    case MSG_LEAVE:
        if (service->standbys)
            departures_add(service, &service->departures, session->index, "has left the job");
        remove_rank(service, entry, RANK_LEFT);
        return true;
    default: return groups_handle(service, entry, message);
    }
}

/* For a job of independent ranks: finds which have gone or are paused, and tells the others. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/server/state.h"

/* The ranks that are absent are probed once none has found the service for this long. */
#define PROBE_DELAY(ranks) (100 * GDA_MILLISECOND + 100 * GDA_MICROSECOND * (uint64_t)(ranks))

void departures_add(struct service *service, struct departures *list, int index, const char *why)
{
    int32_t number = index;
    size_t size = list->size + sizeof number + strlen(why) + 1;
    char *records = realloc(list->records, size);

    if (!records) {
        service->out_of_memory = true;
        return;
    }
    memcpy(records + list->size, &number, sizeof number);
    memcpy(records + list->size + sizeof number, why, strlen(why) + 1);
    list->records = records;
    list->size = size;
}

static struct frame *frame_of(const struct departures *list, uint64_t group, size_t from, size_t to)
{
    struct gathered head = {.group = group};

    return frame_create(MSG_GONE, &head, sizeof head, list->records + from, to - from);
}

struct frame *departures_take_news(struct departures *list, uint64_t group)
{
    struct frame *news =
        list->announced < list->size ? frame_of(list, group, list->announced, list->size) : NULL;

    if (news)
        list->announced = list->size;
    return news;
}

void departures_repeat(struct service *service, const struct departures *list, uint64_t group,
                       struct session *session)
{
    if (!list->announced)
        return;
    struct frame *frame = frame_of(list, group, 0, list->announced);
    session_send_frame(service, session, frame);
    frame_release(frame);
}

static const struct standby *standby_of(const struct service *service, int rank)
{
    return (const struct standby *)service->standbys->body + rank;
}

static bool knows_all(const struct service *service, int rank)
{
    return service->entries[rank].is_successor || service->succession.window == service->job.size;
}

/* The addresses of the successors from `first` on. */
static struct frame *list_successors(const struct service *service, int first)
{
    struct standby list[TREE_SUCCESSORS];

    for (int i = first; i < service->named; i++)
        list[i] = *standby_of(service, service->successors[i]);
    return frame_create(MSG_STANDBYS, list + first, (size_t)(service->named - first) * sizeof *list,
                        NULL, 0);
}

/* Names further successors in the place of those that have gone. */
static void name_successors(struct service *service)
{
    const struct succession *succession = &service->succession;
    int kept = 0;

    if (succession->window == succession->size)
        return;
    for (int i = 0; i < service->named; i++)
        if (service->entries[service->successors[i]].summary.state <= RANK_JOINED)
            service->successors[kept++] = service->successors[i];
    service->named = kept;
    while (service->named < succession->window && service->places < succession->size) {
        int rank = succession_rank(succession, service->places++);
        if (service->entries[rank].summary.state > RANK_JOINED)
            continue;
        service->entries[rank].is_successor = true;
        service->successors[service->named++] = rank;
        session_send_frame(service, service->entries[rank].session, service->standbys);
    }
    if (service->named == kept)
        return;
    struct frame *news = list_successors(service, kept);
    for (int rank = 0; rank < service->job.size; rank++)
        if (!knows_all(service, rank))
            session_send_frame(service, service->entries[rank].session, news);
    frame_release(news);
}

void departures_greet(struct service *service, struct session *session)
{
    bool all = knows_all(service, session->index);
    struct frame *list = all ? NULL : list_successors(service, 0);

    session_send_frame(service, session, all ? service->standbys : list);
    frame_release(list);
    departures_repeat(service, &service->departures, WHOLE_JOB, session);
}

/* Once a tick, since a message for each departure would make the square of the ranks. */
void departures_announce(struct service *service)
{
    name_successors(service);
    groups_announce(service);
    struct frame *news = departures_take_news(&service->departures, WHOLE_JOB);
    for (int rank = 0; news && rank < service->job.size; rank++)
        session_send_frame(service, service->entries[rank].session, news);
    frame_release(news);
}

void departures_note_pause(struct service *service, int rank, uint64_t silence)
{
    struct rank_entry *entry = &service->entries[rank];
    bool paused = silence > longest_silence(service->welcome.liveness);
    char text[CAUSE_SIZE];

    if (paused == entry->paused)
        return;
    entry->paused = paused;
    pause_text(text, rank, entry->summary.pid, entry->summary.host, paused ? silence : 0);
    for (int other = 0; other < service->job.size; other++)
        if (other != rank)
            session_send(service, service->entries[other].session, MSG_WARNING, text, strlen(text));
}

/* A rank that has not found this service may be paused. But its standby socket takes a connection
 * even then, and resets it when the process ends. */
static void probe(struct service *service, int rank, uint64_t silence)
{
    struct rank_entry *entry = &service->entries[rank];
    uint64_t longest = longest_silence(service->welcome.liveness);

    if (entry->probe < 0) {
        struct address address =
            standby_address(standby_of(service, rank), &service->first_address);
        entry->probe = net_start_connecting(&address);
        net_keep_alive(entry->probe, longest);
    }
    int error = entry->probe < 0 ? errno : net_error(entry->probe);
    if (error == ECONNREFUSED || error == ECONNRESET)
        membership_lose(service, rank, LOSS_DEATH);
    else if (silence > longest &&
             (net_is_unreachable(error) || net_is_cut_off(entry->probe, longest)))
        membership_lose(service, rank, LOSS_SILENCE);
    else
        departures_note_pause(service, rank, silence);
    if (error)
        departures_stop_probe(entry);
}

void departures_stop_probe(struct rank_entry *entry)
{
    net_close(entry->probe);
    entry->probe = -1;
}

void departures_tick(struct service *service)
{
    bool overdue =
        service->absent && service->clock - service->last_arrival > PROBE_DELAY(service->job.size);

    for (int rank = 0; overdue && rank < service->job.size; rank++)
        if (service->entries[rank].summary.state == RANK_ABSENT)
            probe(service, rank, service->clock);
    if (service->out_of_memory)
        service_stop(service, "the job's service has run out of memory");
    departures_announce(service);
}

gda_status departures_open(struct service *service, const struct service_options *options)
{
    const struct standby *standbys = options->standbys;

    GDA_TRY(net_reserve(2 * (size_t)service->job.size));
    service->standbys =
        frame_create(MSG_STANDBYS, standbys, (size_t)service->job.size * sizeof *standbys, NULL, 0);
    if (!service->standbys)
        return gda_out_of_memory();
    service->succession = options->succession;
    for (int rank = 0; rank < service->job.size; rank++) {
        service_rank_started(service, rank, standbys[rank].host, standbys[rank].pid);
        if (options->gone[rank])
            membership_lose(service, rank, LOSS_DEATH);
    }
    name_successors(service);
    return GDA_OK;
}

/* Sends a rank's traced calls to the job's service, with their times on the service's clock. */
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/client.h"

#define BATCH_CALLS 1024
/* A rank asks for the time this often in a row, since only the quickest answer counts. */
#define FIRST_QUESTIONS 16
#define QUESTION_PERIOD (GDA_SECOND / 4)
#define CONFIRM_TIMEOUT (3 * GDA_SECOND)

static struct trace_head head_of(const struct bootstrap_group *group, enum trace_kind kind)
{
    return (struct trace_head){.kind = kind,
                               .generation = group->header.generation,
                               .group = group->header.group,
                               .members = group->header.members};
}

static void ask(struct client *client, enum trace_kind kind)
{
    struct trace_head head = {.kind = kind, .asked_at = gda_now()};

    client->view.asked_at = head.asked_at;
    client->view.questions++;
    client_send(client, MSG_TRACE, &head, sizeof head, NULL, 0);
}

void trace_take_answer(struct client *client, const struct message *message)
{
    const struct trace_head *head = (const struct trace_head *)message->body;

    if (message->size != sizeof *head)
        return;
    gda_clock_bounds_add(&client->view.clock, head->asked_at, head->answered_at, gda_now());
    client->view.answers++;
    if (client->view.questions < FIRST_QUESTIONS)
        ask(client, TRACE_CLOCK);
    pthread_cond_broadcast(&client->changed);
}

/* A better estimate of a clock must not make a call overlap the one before. */
static void align(struct gda_traced_call *call, uint64_t offset, uint64_t *last_end)
{
    call->arrival = MAX(call->arrival + offset, *last_end);
    if (call->end)
        *last_end = call->end = MAX(call->end + offset, call->arrival);
}

/* Sends at most a ring's worth, so that a fast rank cannot keep its thread here. */
static void send_calls(struct bootstrap_group *group)
{
    uint64_t offset = (uint64_t)gda_clock_offset(&group->client->view.clock);
    struct gda_traced_call calls[BATCH_CALLS];
    struct group_view *view = &group->view;
    size_t count = BATCH_CALLS;

    for (int batch = 0; batch < 64 && count == BATCH_CALLS; batch++) {
        struct trace_head head = head_of(group, TRACE_CALLS);
        count = gda_private_trace_read(group->comm, calls, BATCH_CALLS);
        size_t ended = count - (count && !calls[count - 1].end);
        if (!ended && (!count || calls->call.number == view->last_sent))
            return;
        for (size_t i = 0; i < count; i++)
            align(&calls[i], offset, &view->last_end);
        if (ended) {
            head.lost = calls[ended - 1].call.number - view->last_ended - ended;
            view->last_ended = calls[ended - 1].call.number;
        }
        view->last_sent = calls[count - 1].call.number;
        client_send(group->client, MSG_TRACE, &head, sizeof head, calls, count * sizeof *calls);
    }
}

static void open_group(struct bootstrap_group *group)
{
    const char *path = group->client->view.trace_path;
    struct trace_head head = head_of(group, TRACE_OPEN);

    client_send(group->client, MSG_TRACE, &head, sizeof head, path, strlen(path));
    ask(group->client, TRACE_CLOCK);
}

void trace_begin_again(struct client *client)
{
    client->view.clock = (struct gda_clock_bounds){0};
    client->view.questions = client->view.answers = 0;
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        group->view.last_end = group->view.last_sent = 0;
        if (group->comm && client->view.trace_path)
            open_group(group);
    }
}

/* A connection that is closed at once may lose what was sent last. */
static void await_delivery(struct client *client, enum trace_kind kind)
{
    const struct client_view *view = &client->view;
    uint64_t deadline = gda_deadline(CONFIRM_TIMEOUT);

    if (view->questions)
        ask(client, kind);
    while (view->answers < view->questions && !client->disconnected &&
           gda_cond_wait(&client->changed, &client->lock, deadline))
        continue;
}

void trace_begin(struct bootstrap_group *group, gda_comm *comm)
{
    pthread_mutex_lock(&group->client->lock);
    bool traced = group->client->view.trace_path;
    if (traced)
        open_group(group);
    pthread_mutex_unlock(&group->client->lock);

    gda_status status = traced ? gda_private_trace_start(comm) : GDA_OK;
    if (status != GDA_OK) {
        gda_fail(status, "rank %d cannot trace: %s", group->header.member, gda_last_error());
        gda_comm_fail(comm, status, gda_last_error());
    }
}

void trace_end(struct bootstrap_group *group)
{
    gda_private_trace_stop(group->comm);
    pthread_mutex_lock(&group->client->lock);
    /* For the service's time, which a short-lived communicator may not have yet. */
    await_delivery(group->client, TRACE_CLOCK);
    send_calls(group);
    await_delivery(group->client, TRACE_CLOCK);
    pthread_mutex_unlock(&group->client->lock);
}

void trace_progress(struct client *client)
{
    const struct client_view *view = &client->view;

    /* While the service is behind, calls stay in their ring, and memory stays bounded. */
    if (!view->answers || view->answers < view->questions || client->disconnected)
        return;
    if (gda_now() - view->asked_at > QUESTION_PERIOD)
        ask(client, TRACE_CLOCK);
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        if (group->comm)
            send_calls(group);
}

void trace_exit(struct client *client)
{
    await_delivery(client, TRACE_CLOCK);
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        if (group->comm)
            send_calls(group);
    await_delivery(client, TRACE_EXIT);
}

/* The agent's thread. It sleeps on its sockets, and keeps time only while a peer owes something. */
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"

#define EVENTS 64
/* Silence is counted in ticks and not by the clock, so that this process's own pause is only one.
 */
#define TICKS 8U
#define TICKS_TO_PING 2U
#define TRIGGER_POLL (20 * GDA_MICROSECOND)
#define CLOSING_POLL GDA_MILLISECOND

void agent_wake(gda_agent *agent)
{
    if (agent->sleeping && !agent->woken)
        eventfd_write(agent->alarm, 1);
    agent->woken = true;
}

gda_status agent_helper_start(gda_agent *agent, void *(*help)(void *), void *argument)
{
    GDA_TRY(gda_thread_start(help, argument, NULL));
    agent->helpers++;
    return GDA_OK;
}

void agent_helper_end(gda_agent *agent)
{
    pthread_mutex_lock(&agent->lock);
    agent->helpers--;
    agent_wake(agent);
    pthread_cond_broadcast(&agent->changed);
    pthread_mutex_unlock(&agent->lock);
}

static bool is_awaited(const struct agent_peer *peer)
{
    return !TAILQ_EMPTY(&peer->requests) || !TAILQ_EMPTY(&peer->batches) || peer->arriving_count ||
           peer->lists_answered != peer->lists_asked || !TAILQ_EMPTY(&peer->streams->out);
}

static void count_silence(struct agent_peer *peer)
{
    for (struct agent_stream *each = peer->streams; each < peer->streams + peer->stream_count;
         each++) {
        if (++each->silence == TICKS_TO_PING)
            agent_send(each, (struct agent_header){.kind = AGENT_PING}, NULL);
        if (each->silence > TICKS)
            agent_peer_fail(peer, gda_fail(GDA_ERR_TIMEOUT, "it has not answered for %g s",
                                           (double)peer->agent->boot.timeout / GDA_SECOND));
    }
}

/* Returns whether a NIC must be polled for it. */
static bool serve(struct agent_peer *peer, bool ticks)
{
    if (ticks && is_awaited(peer))
        count_silence(peer);
    if (peer->queues)
        agent_queues_poll(peer);
    agent_advance(peer);
    agent_answer_withdrawals(peer);
    for (unsigned i = 0; i < peer->stream_count; i++)
        if (!peer->streams[i].blocked)
            agent_stream_write(&peer->streams[i]);
    return peer->queues && agent_queues_poll(peer);
}

/* Returns when the next pass is due, if nothing wakes the thread. */
static uint64_t make_pass(gda_agent *agent, uint64_t *next_tick)
{
    uint64_t now = gda_now(), due = TAILQ_EMPTY(&agent->armed) ? GDA_FOREVER : now + TRIGGER_POLL;
    bool ticks = now >= *next_tick;

    if (ticks)
        *next_tick = gda_deadline(agent->boot.timeout / TICKS);
    agent_poll_triggers(agent);
    if (agent->gpu) {
        agent_gpu_poll(agent);
        agent->gpu->crowded = false;
    }
    for (struct agent_peer *next, *peer = TAILQ_FIRST(&agent->peers); peer; peer = next) {
        if (peer->state == AGENT_CONNECTED && peer->failure == GDA_OK && serve(peer, ticks))
            due = 0;
        bool closed = peer->failure != GDA_OK && agent_peer_close(peer);
        if (peer->state != AGENT_JOINING && (peer->failure != GDA_OK || is_awaited(peer)))
            due = MIN(due, peer->failure != GDA_OK ? now + CLOSING_POLL : *next_tick);
        next = TAILQ_NEXT(peer, link);
        if (closed)
            agent_peer_free(peer);
    }
    uint64_t kernels = agent->gpu ? agent_gpu_poll(agent) : GDA_FOREVER;
    return now < agent->polls_until ? 0 : MIN(due, kernels);
}

/* Gives up the lock meanwhile. */
static int await_sockets(gda_agent *agent, uint64_t due, struct epoll_event events[EVENTS])
{
    bool hurries = agent->woken;

    agent->sleeping = due && !hurries;
    pthread_mutex_unlock(&agent->lock);
    if (!hurries && !due)
        sched_yield();
    else if (!hurries && due != GDA_FOREVER)
        gda_fd_wait(agent->poller, POLLIN, due);
    int count = epoll_wait(agent->poller, events, EVENTS, !hurries && due == GDA_FOREVER ? -1 : 0);
    pthread_mutex_lock(&agent->lock);
    agent->sleeping = false;
    return count;
}

static void *run(void *argument)
{
    gda_agent *agent = argument;
    struct epoll_event events[EVENTS];
    uint64_t next_tick = 0;

    pthread_mutex_lock(&agent->lock);
    while (!agent->closing || agent->helpers || !TAILQ_EMPTY(&agent->peers)) {
        for (int i = await_sockets(agent, agent->due, events); i-- > 0;) {
            struct agent_stream *stream = events[i].data.ptr;
            if (!stream)
                eventfd_read(agent->alarm, &(eventfd_t){0});
            else if (events[i].events & ~(uint32_t)EPOLLOUT)
                agent_stream_read(stream);
            if (stream && events[i].events & EPOLLOUT)
                agent_stream_write(stream);
        }
        agent->woken = false;
        agent->due = make_pass(agent, &next_tick);
    }
    pthread_mutex_unlock(&agent->lock);
    return NULL;
}

gda_status agent_start(gda_agent *agent)
{
    agent->poller = epoll_create1(EPOLL_CLOEXEC);
    agent->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (agent->poller < 0 || agent->alarm < 0 ||
        epoll_ctl(agent->poller, EPOLL_CTL_ADD, agent->alarm, &(struct epoll_event){EPOLLIN, {0}}))
        return gda_fail_errno("cannot watch an agent's sockets");
    GDA_TRY(gda_thread_start(run, agent, &agent->thread));
    pthread_setname_np(agent->thread, "gdactl-agent");
    agent->running = true;
    return GDA_OK;
}

/* Takes requests through their stages. */
#include <poll.h>
#include <string.h>

#include "dataplane/agent/agent.h"

static void announce(gda_agent_request *request)
{
    struct agent_stream *stream = request->peer->streams;

    if (request->announced || request->serves)
        return;
    agent_send(stream,
               (struct agent_header){AGENT_BEGIN, 0, (uint32_t)request->notification_bytes,
                                     request->id, request->notification != NULL},
               request->notification);
    request->announced = stream->queued;
}

static void begin_moving(gda_agent_request *request)
{
    gda_status status =
        request->failure == GDA_OK && !request->submitted ? agent_check(request) : request->failure;

    if (status == GDA_PENDING)
        return;
    if (status != GDA_OK)
        agent_request_fail(request, status);
    request->stage = AGENT_MOVING;
    request->next = request->submitted ? request->count : 0;
    request->taken = 0;
    if (status != GDA_OK || !request->by_kernel)
        announce(request);
    else if (!request->announced && !request->serves)
        agent_mapped_count(request, true);
    if (request->peer->reaches_host)
        pthread_cond_broadcast(&request->agent->changed); /* for a waiter, which can help */
}

/* It may free the request. */
static void end_moving(gda_agent_request *request)
{
    bool fails = request->failure != GDA_OK, serves = request->serves;

    if (fails)
        announce(request);
    if (request->announced || serves)
        agent_send(request->peer->streams,
                   (struct agent_header){serves ? AGENT_REPLY : AGENT_END,
                                         (uint16_t)request->failure,
                                         fails ? (uint32_t)strlen(request->cause) : 0,
                                         .id = serves ? request->serves : request->id},
                   request->cause);
    request->stage = AGENT_ENDING;
    if (!request->announced)
        agent_request_end(request);
}

/* Copies with the CPU at most once, so that others have their turn, and then takes that out of
 * `routes`. Returns whether it has. */
static bool step(gda_agent_request *request, unsigned *routes)
{
    struct agent_peer *peer = request->peer;
    unsigned before = *routes;

    if (request->stage == AGENT_QUEUED) {
        if (request->notification)
            announce(request);
        request->stage = AGENT_CHECKING;
    }
    if (request->stage == AGENT_CHECKING)
        begin_moving(request);
    /* No byte moves until the peer would learn of the request even if this process died. */
    if (peer->streams->sent < request->announced && peer->mapped)
        agent_stream_write_short(peer->streams);
    for (unsigned started; request->stage == AGENT_MOVING && request->next < request->count &&
                           request->failure == GDA_OK && peer->failure == GDA_OK &&
                           peer->streams->sent >= request->announced &&
                           (started = agent_batch_start(request, *routes));)
        *routes &= ~(started & 1U << AGENT_BY_CPU);
    if (request->stage == AGENT_MOVING && !request->batches && peer->failure == GDA_OK &&
        (request->next == request->count || request->failure != GDA_OK))
        end_moving(request);
    return *routes != before;
}

/* A request that copies has a batch, so no other thread ends it while the lock is given up. Its
 * neighbours may go, so the walk then starts again. */
void agent_advance(struct agent_peer *peer)
{
    unsigned open = 0, routes = ~0U;

    for (gda_agent_request *next, *request = TAILQ_FIRST(&peer->requests);
         request && (request->serves || open++ < AGENT_OPEN_REQUESTS); request = next) {
        next = TAILQ_NEXT(request, in_peer);
        if (step(request, &routes)) {
            next = TAILQ_FIRST(&peer->requests);
            open = 0;
        }
    }
}

bool agent_help(gda_agent_request *request, unsigned routes)
{
    gda_agent *agent = request->agent;
    struct agent_peer *peer = request->peer;

    /* Only the agent's thread knows when it is the turn of a request that has had to queue. */
    if (!peer->mapped ||
        (request->stage == AGENT_QUEUED && peer->own_requests > AGENT_OPEN_REQUESTS)) {
        if (request->stage == AGENT_QUEUED)
            agent_wake(agent);
        return false;
    }
    enum agent_stage stage = request->stage;
    bool copied = step(request, &routes);
    /* While its kernel runs: a peer that has ended, unnoticed so far, must fail the request. */
    if (request->quiet && stage != request->stage && gda_fd_wait(peer->streams->fd, POLLRDHUP, 0))
        announce(request);
    bool alone =
        request->quiet && !request->watched && request->next == request->count && request->batches;
    if (!TAILQ_EMPTY(&peer->streams->out) || (peer->own_requests >= AGENT_OPEN_REQUESTS) ||
        (request->peer && stage != request->stage &&
         (!alone || agent->due > gda_deadline(AGENT_QUIET_POLL))))
        agent_wake(agent);
    return copied;
}

/* The program's side of a request: preparing, posting, waiting, and kernels' triggers. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include <gdactl/device/agent_words.h>

#include "dataplane/agent/agent.h"
#include "dataplane/base/backoff.h"

static size_t length_of(const gda_agent_list *list)
{
    return !list ? 0 : list->indices ? list->chosen : list->count;
}

static gda_status pick(const gda_agent_list *list, size_t i, const char *side, gda_agent_span *span)
{
    size_t index = list->indices ? list->indices[i] : i;

    if (!list->spans || index >= list->count)
        return gda_fail(GDA_ERR_INVALID, "entry %zu names %s span %zu, and there are %zu", i, side,
                        index, list->spans ? list->count : 0);
    *span = list->spans[index];
    return GDA_OK;
}

static gda_status pair_up(gda_agent_request *request, const gda_agent_list *local,
                          const gda_agent_list *remote)
{
    uint64_t low[2] = {UINT64_MAX, UINT64_MAX}, high[2] = {0}, bits = 0;

    for (size_t i = 0, count = length_of(local); i < count; i++) {
        gda_agent_span here = {0}, there = {0};
        GDA_TRY(pick(local, i, "local", &here));
        GDA_TRY(pick(remote, i, "remote", &there));
        if (here.bytes != there.bytes)
            return gda_fail(GDA_ERR_INVALID,
                            "entry %zu pairs %" PRIu64 " local bytes with %" PRIu64 " remote ones",
                            i, here.bytes, there.bytes);
        if (here.bytes)
            request->pairs[request->count++] =
                (struct agent_pair){here.address, there.address, here.bytes};
        low[0] = MIN(low[0], here.address);
        low[1] = MIN(low[1], there.address);
        high[0] = MAX(high[0], here.address + here.bytes);
        high[1] = MAX(high[1], there.address + here.bytes);
        bits |= here.address | there.address | here.bytes;
    }
    /* Below this, no end has wrapped. */
    if (request->count && bits <= INT64_MAX) {
        request->local = (gda_agent_span){low[0], high[0] - low[0]};
        request->remote = (gda_agent_span){low[1], high[1] - low[1]};
    }
    return GDA_OK;
}

gda_status gda_agent_prepare(gda_agent *agent, gda_peer_id peer, unsigned flags,
                             const gda_agent_list *local, const gda_agent_list *remote,
                             gda_agent_request **request)
{
    size_t count = length_of(local);

    if (!agent || !request || flags > (GDA_AGENT_WRITE | GDA_AGENT_WATCH))
        return gda_fail(GDA_ERR_INVALID,
                        "gda_agent_prepare: agent or request is NULL, or a flag is unknown");
    if (count != length_of(remote))
        return gda_fail(GDA_ERR_INVALID, "the local list has %zu entries, and the remote one %zu",
                        count, length_of(remote));
    gda_agent_request *made =
        count > UINT32_MAX ? NULL : malloc(sizeof *made + count * sizeof *made->pairs);
    if (!made)
        return gda_out_of_memory();
    *made = (gda_agent_request){agent,
                                peer,
                                flags & GDA_AGENT_WRITE,
                                flags & GDA_AGENT_WATCH,
                                .result = GDA_ERR_INVALID,
                                .cause = "the request has not been posted"};
    gda_status status = pair_up(made, local, remote);
    if (status != GDA_OK) {
        free(made);
        return status;
    }
    pthread_mutex_lock(&agent->lock);
    TAILQ_INSERT_TAIL(&agent->requests, made, in_agent);
    pthread_mutex_unlock(&agent->lock);
    *request = made;
    return GDA_OK;
}

static bool is_pending(const gda_agent_request *request)
{
    return __atomic_load_n(&request->result, __ATOMIC_ACQUIRE) == GDA_PENDING;
}

/* A request that is not running is its caller's alone. */
static gda_status set_notification(gda_agent_request *request, const void *data, size_t bytes)
{
    if (!request)
        return GDA_FAIL(GDA_ERR_INVALID, "the request is NULL");
    if (bytes > GDA_MAX_NOTIFICATION || (bytes && !data))
        return gda_fail(GDA_ERR_INVALID, "a notification of %zu bytes is NULL, or longer than %d",
                        bytes, GDA_MAX_NOTIFICATION);
    if (request->pinner || is_pending(request))
        return gda_fail(GDA_ERR_INVALID, "the request is still running, or is armed for kernels");
    char *copy = data ? malloc(bytes + 1) : NULL;
    if (data && !copy)
        return gda_out_of_memory();
    free(request->notification);
    request->notification = data ? memcpy(copy, data, bytes) : NULL;
    request->notification_bytes = bytes;
    return GDA_OK;
}

static void tell_kernels(gda_agent_request *request, gda_status status)
{
    uint64_t *words = (uint64_t *)request->trigger.base;

    if (!words[GDA_TRIGGER_STATUS])
        __atomic_store_n(words + GDA_TRIGGER_STATUS, status, __ATOMIC_RELAXED);
    /* Pairs with the acquire in gda_trigger_test. */
    __atomic_store_n(words + GDA_TRIGGER_ENDED, request->triggered, __ATOMIC_RELEASE);
}

static gda_status start(gda_agent_request *request)
{
    struct agent_peer *peer = agent_peer_find(request->agent, request->peer_id);

    request->failure = GDA_OK;
    if (!peer)
        agent_request_fail(request, GDA_ERR_UNREACHABLE);
    __atomic_store_n(&request->result, peer ? GDA_PENDING : GDA_ERR_UNREACHABLE, __ATOMIC_RELEASE);
    if (!peer)
        return GDA_ERR_UNREACHABLE;
    request->peer = peer;
    request->id = ++request->agent->serial;
    request->stage = AGENT_QUEUED;
    request->announced = request->listed = request->submitted = false;
    TAILQ_INSERT_TAIL(&peer->requests, request, in_peer);
    peer->own_requests++;
    return GDA_OK;
}

gda_status agent_request_serve(struct agent_peer *peer, const struct agent_header *header,
                               const struct agent_pair *pairs)
{
    gda_agent_request *made = malloc(sizeof *made + header->length);

    if (!made)
        return gda_out_of_memory();
    *made = (gda_agent_request){peer->agent, .writes = header->value, .serves = header->id,
                                .peer = peer, .count = header->length / sizeof *pairs};
    memcpy(made->pairs, pairs, header->length);
    TAILQ_INSERT_HEAD(&peer->requests, made, in_peer);
    peer->serving++;
    return GDA_OK;
}

gda_status gda_agent_post(gda_agent_request *request, const void *notification, size_t bytes)
{
    GDA_TRY(set_notification(request, notification, bytes));
    pthread_mutex_lock(&request->agent->lock);
    gda_status status = start(request);
    if (status == GDA_OK)
        agent_help(request, 1U << AGENT_BY_GPU);
    pthread_mutex_unlock(&request->agent->lock);
    return status;
}

void agent_request_fail(gda_agent_request *request, gda_status status)
{
    if (request->failure != GDA_OK)
        return;
    request->failure = status;
    snprintf(request->cause, sizeof request->cause, "%s", gda_last_error());
}

void agent_request_end(gda_agent_request *request)
{
    struct agent_event *event = request->watched ? agent_event_make(request->peer, NULL, 0) : NULL;
    gda_agent *agent = request->agent;

    if (event) {
        event->public.request = request;
        agent_event_post(agent, event, GDA_EVENT_FINISHED, request->failure, request->cause);
    }
    TAILQ_REMOVE(&request->peer->requests, request, in_peer);
    if (request->serves) {
        request->peer->serving--;
        free(request);
        return;
    }
    /* If the connection has failed, the count is how the peer learns of this request. */
    if (request->peer->failure == GDA_OK)
        agent_mapped_count(request, false);
    request->quiet = false;
    request->peer->own_requests--;
    agent_direct_ready(request);
    request->peer = NULL;
    /* Pairs with the acquires in gda_agent_wait and is_pending. */
    __atomic_store_n(&request->result, request->failure, __ATOMIC_RELEASE);
    if (request->trigger.base)
        tell_kernels(request, request->failure);
    pthread_cond_broadcast(&agent->changed);
}

/* Gives up the lock, and polls until the request has ended or, if it is quiet and so this thread's
 * to end, until some kernel has. Returns false if neither came in time. */
static bool poll_kernels(gda_agent_request *request, uint64_t seen, uint64_t deadline)
{
    gda_agent *agent = request->agent;
    const struct agent_gpu *gpu = request->quiet ? agent->gpu : NULL;
    struct gda_backoff backoff = {MIN(deadline, gda_deadline(AGENT_POLL_TIME)), 0};
    bool in_time = true;

    pthread_mutex_unlock(&agent->lock);
    while (in_time && is_pending(request) && (!gpu || agent_gpu_progress(gpu) == seen)) {
        backoff.spins = 0; /* a yield could cost as much as sleeping */
        in_time = gda_backoff(&backoff);
    }
    pthread_mutex_lock(&agent->lock);
    return in_time;
}

static void await(gda_agent_request *request, uint64_t deadline)
{
    gda_agent *agent = request->agent;
    unsigned routes = 1U << AGENT_BY_GPU | 1U << AGENT_BY_CPU;

    for (bool polls = true; request->peer;) {
        uint64_t seen = request->quiet ? agent_gpu_progress(agent->gpu) : 0;
        if (request->quiet)
            agent_gpu_poll(agent);
        bool copied = agent_help(request, routes);
        if (!request->peer || gda_now() >= deadline)
            return;
        if (copied)
            continue;
        if (polls && request->by_kernel) {
            polls = poll_kernels(request, seen, deadline);
            if (!polls)
                agent_wake(agent);
        } else {
            gda_cond_wait(&agent->changed, &agent->lock, deadline);
        }
    }
}

gda_status gda_agent_wait(gda_agent_request *request, uint64_t timeout)
{
    uint64_t deadline = gda_deadline(timeout);

    if (!request)
        return gda_fail(GDA_ERR_INVALID, "the request is NULL");
    gda_status status = __atomic_load_n(&request->result, __ATOMIC_ACQUIRE);
    if (status == GDA_OK)
        return GDA_OK;
    /* A test does not wait for the lock, which the agent's thread holds over some calls to a GPU.
     */
    if (timeout || status != GDA_PENDING)
        pthread_mutex_lock(&request->agent->lock);
    else if (pthread_mutex_trylock(&request->agent->lock) != 0)
        return GDA_PENDING;
    if (timeout || request->quiet)
        await(request, deadline);
    status = request->result;
    if (status > GDA_PENDING)
        gda_fail(status, "%s", request->cause);
    pthread_mutex_unlock(&request->agent->lock);
    return status;
}

gda_status gda_agent_test(gda_agent_request *request)
{
    return gda_agent_wait(request, 0);
}

void gda_agent_release(gda_agent_request *request)
{
    if (!request)
        return;
    gda_agent *agent = request->agent;
    pthread_mutex_lock(&agent->lock);
    if (request->pinner) {
        agent_poll_triggers(agent); /* the NICs may be at work on a post that it has not seen */
        TAILQ_REMOVE(&agent->armed, request, in_armed);
    }
    if (request->peer) {
        agent_request_fail(
            request, gda_fail(GDA_ERR_ABORTED, "'%s' has cancelled the request", agent->name));
        agent_wake(agent);
    }
    while (request->peer)
        pthread_cond_wait(&agent->changed, &agent->lock);
    for (struct agent_event *next, *event = TAILQ_FIRST(&agent->events); event && request->watched;
         event = next) {
        next = TAILQ_NEXT(event, link);
        if (event->public.request == request) {
            agent_event_remove(agent, event);
            free(event);
        }
    }
    TAILQ_REMOVE(&agent->requests, request, in_agent);
    int gpu = agent->device.gpu, outer = -1;
    pthread_mutex_unlock(&agent->lock);
    agent_direct_drop(request->direct);
    if (request->pinner && request->pinner->enter(gpu, &outer) == GDA_OK) {
        gda_pinned_free(request->pinner, &request->trigger);
        request->pinner->leave(outer);
    }
    free(request->notification);
    free(request);
}

gda_status gda_agent_notify(gda_agent *agent, gda_peer_id peer, const void *notification,
                            size_t bytes)
{
    gda_agent_request *request = NULL;

    GDA_TRY(gda_agent_prepare(agent, peer, GDA_AGENT_WRITE, NULL, NULL, &request));
    gda_status status = gda_agent_post(request, notification || bytes ? notification : "", bytes);
    if (status == GDA_OK)
        status = gda_agent_wait(request, GDA_FOREVER);
    gda_agent_release(request);
    return status;
}

/* The request is among the armed ones before it can be ready, so that a withdrawal finds it. */
static gda_status arm(gda_agent_request *request, size_t list_bytes, uint64_t **trigger)
{
    gda_agent *agent = request->agent;

    GDA_TRY(gda_pinned_alloc(agent->device.backend,
                             GDA_TRIGGER_WORDS * sizeof **trigger + list_bytes, &request->trigger,
                             (void **)trigger));
    request->pinner = agent->device.backend;
    pthread_mutex_lock(&agent->lock);
    TAILQ_INSERT_TAIL(&agent->armed, request, in_armed);
    agent_wake(agent);
    pthread_mutex_unlock(&agent->lock);
    if (list_bytes)
        agent_direct_arm(request);
    return GDA_OK;
}

gda_status gda_agent_arm(gda_agent_request *request, const void *notification, size_t bytes,
                         uint64_t **trigger)
{
    int outer = -1;

    if (!trigger)
        return gda_fail(GDA_ERR_INVALID, "gda_agent_arm: trigger is NULL");
    GDA_TRY(set_notification(request, notification, bytes));
    gda_agent *agent = request->agent;
    pthread_mutex_lock(&agent->lock);
    agent_direct_drop(request->direct); /* of an earlier try */
    request->direct = NULL;
    size_t list_bytes = agent_direct_connect(request);
    pthread_mutex_unlock(&agent->lock);

    pthread_mutex_lock(&agent->registering);
    gda_status status = agent->device.backend->enter(agent->device.gpu, &outer);
    if (status == GDA_OK)
        status = arm(request, list_bytes, trigger);
    agent->device.backend->leave(outer);
    pthread_mutex_unlock(&agent->registering);
    return status;
}

void agent_poll_triggers(gda_agent *agent)
{
    AGENT_EACH (gda_agent_request, request, &agent->armed, in_armed) {
        const uint64_t *words = (uint64_t *)request->trigger.base;
        /* Pairs with the release in gda_trigger_post. */
        if (request->peer ||
            __atomic_load_n(words + GDA_TRIGGER_POSTED, __ATOMIC_ACQUIRE) == request->triggered)
            continue;
        request->triggered++;
        if (start(request) != GDA_OK)
            tell_kernels(request, request->failure);
        else if (__atomic_load_n(words + GDA_TRIGGER_SENT, __ATOMIC_RELAXED) == request->triggered)
            agent_direct_begin(request);
    }
}

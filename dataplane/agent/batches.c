/* Takes requests through their stages, and cuts them into batches for the routes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"

/* What one warp copies. */
#define KERNEL_SPAN_BYTES 32768U

static const struct {
    unsigned spans;
    uint64_t span_bytes, bytes;
} limits[AGENT_ROUTES] = {
    [AGENT_BY_SOCKET] = {AGENT_BATCH_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_NIC] = {AGENT_NIC_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_CPU] = {AGENT_BATCH_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_GPU] = {GDA_COPY_LIST_ENTRIES, KERNEL_SPAN_BYTES, UINT64_MAX},
};

struct agent_batch *agent_batch_make(struct agent_peer *peer, unsigned spans)
{
    struct agent_batch *batch = malloc(sizeof *batch + spans * sizeof *batch->local);

    if (!batch) {
        agent_peer_fail(peer, gda_out_of_memory());
        return NULL;
    }
    *batch = (struct agent_batch){peer, .serial = ++peer->agent->serial, .low = UINTPTR_MAX};
    TAILQ_INSERT_TAIL(&peer->batches, batch, link);
    return batch;
}

void agent_batch_cover(struct agent_batch *batch, const struct agent_region *here)
{
    batch->low = MIN(batch->low, here->record.address);
    batch->high = MAX(batch->high, here->record.address + here->record.bytes);
    batch->on_gpu |= here->record.gpu >= 0;
}

void agent_batch_end(struct agent_batch *batch, gda_status status)
{
    struct agent_peer *peer = batch->peer;
    uint64_t *moved = batch->route == AGENT_BY_SOCKET ? &peer->info.tcp_bytes
                      : batch->route == AGENT_BY_NIC  ? &peer->info.verbs_bytes
                                                      : &peer->info.mapped_bytes;

    if (batch->request) {
        peer->load[batch->route][batch->channel]--;
        batch->request->batches--;
        if (status == GDA_OK)
            *moved += batch->bytes;
        else
            agent_request_fail(batch->request, status);
    }
    agent_gpu_unstage(peer->agent, batch);
    TAILQ_REMOVE(&peer->batches, batch, link);
    free(batch);
    if (peer->agent->withdraws)
        pthread_cond_broadcast(&peer->agent->changed);
    agent_wake(peer->agent);
}

static inline bool holds(gda_agent_span span, uint64_t address, uint64_t bytes)
{
    return bytes <= span.bytes && address - span.address <= span.bytes - bytes;
}

/* Counts the pairs from `first` on, up to `most`, that lie in the registrations of the first. */
static size_t run_length(const struct agent_pair *first, size_t most, const struct agent_copy *copy)
{
    gda_agent_span here = {copy->here->record.address, copy->here->record.bytes};
    gda_agent_span there = {copy->there->record.address, copy->there->record.bytes};
    size_t count = 1;

    while (count < most && holds(here, first[count].local, first[count].bytes) &&
           holds(there, first[count].remote, first[count].bytes))
        count++;
    return count;
}

/* Finds the registrations of a pair. */
static gda_status resolve(const gda_agent_request *request, const struct agent_pair *pair,
                          struct agent_copy *copy)
{
    const struct agent_peer *peer = request->peer;

    copy->here = agent_region_at(&peer->agent->by_address, pair->local, pair->bytes);
    copy->there = agent_region_at(&peer->by_address, pair->remote, pair->bytes);
    if (!copy->here)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "'%s' has no registration that holds %" PRIu64 " bytes at %#" PRIx64,
                        peer->agent->name, pair->bytes, pair->local);
    if (!copy->there)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "'%s' has no registration that holds %" PRIu64 " bytes at %#" PRIx64,
                        peer->info.name, pair->bytes, pair->remote);
    if (!(copy->there->record.access & (request->writes ? GDA_PEERS_WRITE : GDA_PEERS_READ)))
        return GDA_FAIL(GDA_ERR_INVALID, "'%s' does not let peers %s its memory at %#" PRIx64,
                        peer->info.name, request->writes ? "write" : "read", pair->remote);
    return GDA_OK;
}

static enum agent_route route_of(const struct agent_peer *peer, const struct agent_copy *copy)
{
    const struct agent_record *here = &copy->here->record, *there = &copy->there->record;

    if (here->gpu >= 0 && copy->there->view)
        return AGENT_BY_GPU;
    if (here->gpu < 0 && there->gpu < 0 && peer->reaches_host)
        return AGENT_BY_CPU;
    return peer->queues && here->has_keys && there->has_keys ? AGENT_BY_NIC : AGENT_BY_SOCKET;
}

static gda_status check_socket(struct agent_peer *peer, const struct agent_copy *copy)
{
    if (peer->queues) {
        const char *why = gda_skip_reason(&peer->agent->boot, GDA_PATH_VERBS);
        gda_fail(GDA_ERR_UNSUPPORTED, "%s",
                 copy->here->record.has_keys ? "its NICs have not taken some of its memory" : why);
        agent_pass_over(peer, GDA_PATH_VERBS);
    } else if (peer->mapped && (copy->here->record.gpu < 0) != (copy->there->record.gpu < 0)) {
        gda_fail(GDA_ERR_UNSUPPORTED, "copies between a GPU and host memory take a socket");
        agent_pass_over(peer, GDA_PATH_MAPPED);
    }
    return peer->paths & GDA_PATH_TCP
               ? GDA_OK
               : gda_fail(GDA_ERR_UNREACHABLE, "no allowed path takes this memory to '%s'; %s",
                          peer->info.name, peer->info.passed_over);
}

/* All of it comes first, so that a bad list moves nothing. */
static gda_status check(const gda_agent_request *request)
{
    struct agent_copy copy = {0};

    for (size_t i = 0; i < request->count;
         i += run_length(request->pairs + i, request->count - i, &copy)) {
        GDA_TRY(resolve(request, request->pairs + i, &copy));
        if (route_of(request->peer, &copy) == AGENT_BY_SOCKET)
            GDA_TRY(check_socket(request->peer, &copy));
    }
    return GDA_OK;
}

/* Returns false if all are full. Sockets and NICs are taken in turn. */
static bool find_channel(struct agent_peer *peer, enum agent_route route, unsigned *channel)
{
    bool slots = route == AGENT_BY_CPU || route == AGENT_BY_GPU;
    unsigned count = slots                   ? AGENT_DEPTH
                     : route == AGENT_BY_NIC ? peer->info.channels
                                             : peer->stream_count;

    for (unsigned i = 0; i < count; i++) {
        *channel = peer->turn++ % count;
        if (route == AGENT_BY_GPU ? !peer->agent->gpu->slots[*channel].batch
                                  : peer->load[route][*channel] < (slots ? 1 : AGENT_DEPTH))
            return true;
    }
    return false;
}

/* Takes the request's next bytes, as far as they have the batch's route, into the agent's copies
 * or the GPU's list. Returns how many copies that makes. */
static unsigned fill(gda_agent_request *request, struct agent_batch *batch)
{
    const struct agent_pair *pair = request->pairs + request->next, *run_end = pair;
    const struct agent_pair *end = request->pairs + request->count;
    uint64_t taken = request->taken, room = limits[batch->route].bytes;
    uint64_t longest = limits[batch->route].span_bytes;
    struct agent_copy *copies = request->agent->copies, found = {0};
    unsigned count = 0, most = limits[batch->route].spans;
    gda_entry *entries = batch->route == AGENT_BY_GPU
                             ? agent_list_in(request->agent->gpu->host_lists, batch)->entries
                             : NULL;
    uint64_t shift = 0; /* from the peer's addresses to their mapping */
    bool writes = request->writes;

    while (pair < end && count < most && room) {
        if (pair == run_end) {
            if (resolve(request, pair, &found) != GDA_OK ||
                route_of(batch->peer, &found) != batch->route)
                break;
            run_end += run_length(pair, MIN((size_t)(end - pair), most - count), &found);
            agent_batch_cover(batch, found.here);
            shift = (uintptr_t)found.there->view - found.there->record.address;
        }
        uint64_t bytes = MIN(MIN(pair->bytes - taken, longest), room);
        uint64_t local = pair->local + taken, remote = pair->remote + taken;
        if (entries)
            entries[count++] = writes ? (gda_entry){remote + shift, local, bytes}
                                      : (gda_entry){local, remote + shift, bytes};
        else
            copies[count++] = (struct agent_copy){local, remote, bytes, found.here, found.there};
        room -= bytes;
        taken += bytes;
        if (taken == pair->bytes) {
            pair++;
            taken = 0;
        }
    }
    request->next = (size_t)(pair - request->pairs);
    request->taken = taken;
    batch->bytes = limits[batch->route].bytes - room;
    if (batch->route == AGENT_BY_SOCKET || batch->route == AGENT_BY_CPU)
        for (const struct agent_copy *copy = copies; copy < copies + count; copy++)
            batch->local[batch->count++] = (struct iovec){(void *)copy->local, copy->bytes};
    return count;
}

static gda_status send_batch(struct agent_batch *batch, unsigned count)
{
    const struct agent_copy *copies = batch->peer->agent->copies;
    bool writes = batch->request->writes;
    gda_agent_span spans[AGENT_BATCH_SPANS];

    for (unsigned i = 0; i < count; i++)
        spans[i] = (gda_agent_span){copies[i].remote, copies[i].bytes};
    struct agent_message *message = agent_send(
        &batch->peer->streams[batch->channel],
        (struct agent_header){writes ? AGENT_PUT : AGENT_GET, .length = count * sizeof *spans},
        spans);
    if (!message)
        return GDA_ERR_NO_MEMORY;
    message->batch = batch;
    message->has_payload = writes;
    return GDA_OK;
}

/* Starts the request's next batch, if that takes one of `routes` and there is room. Returns the
 * route as a bit, or 0. */
static unsigned start_batch(gda_agent_request *request, unsigned routes)
{
    struct agent_peer *peer = request->peer;
    struct agent_copy first = {0};
    unsigned channel = 0;

    if (request->stage != AGENT_MOVING || request->next == request->count ||
        request->failure != GDA_OK || peer->failure != GDA_OK)
        return 0;
    if (resolve(request, &request->pairs[request->next], &first) != GDA_OK) {
        agent_request_fail(request, GDA_ERR_INVALID);
        agent_wake(peer->agent);
        return 0;
    }
    enum agent_route route = route_of(peer, &first);
    struct agent_batch *batch = routes & 1U << route && find_channel(peer, route, &channel)
                                    ? agent_batch_make(peer, AGENT_BATCH_SPANS)
                                    : NULL;
    if (!batch)
        return 0;
    batch->request = request;
    batch->route = route;
    batch->channel = channel;
    peer->load[route][channel]++;
    request->batches++;

    unsigned count = fill(request, batch);
    gda_status status = route == AGENT_BY_SOCKET ? send_batch(batch, count)
                        : route == AGENT_BY_NIC  ? agent_queues_post(batch, count)
                        : route == AGENT_BY_GPU  ? agent_mapped_launch(batch, count)
                                                 : agent_mapped_copy(batch, count);
    if (status != GDA_OK || route == AGENT_BY_CPU)
        agent_batch_end(batch, status);
    return 1U << route;
}

bool agent_help(gda_agent_request *request)
{
    return start_batch(request, 1U << AGENT_BY_CPU);
}

/* What the peer has registered since it last answered is asked for only when a list needs it. */
static void begin_moving(gda_agent_request *request)
{
    struct agent_peer *peer = request->peer;
    bool maps = peer->mapped && peer->agent->gpu;
    gda_status status = request->checked > peer->agent->last_withdrawal ? GDA_OK : check(request);

    if (request->stage == AGENT_ANNOUNCED && request->count &&
        (status != GDA_OK || (maps && !peer->asked_for_handles))) {
        agent_send(peer->streams, (struct agent_header){AGENT_LIST, .value = maps}, NULL);
        peer->asked_for_handles |= maps;
        request->awaited = ++peer->lists_asked;
        request->stage = AGENT_LISTING;
        return;
    }
    if (status != GDA_OK)
        agent_request_fail(request, status);
    else
        request->checked = ++peer->agent->serial;
    request->stage = AGENT_MOVING;
    if (peer->reaches_host)
        pthread_cond_broadcast(&peer->agent->changed); /* for a waiter, which can help */
}

void agent_advance(struct agent_peer *peer)
{
    struct agent_stream *stream = peer->streams;
    unsigned open = 0, routes = ~0U;

    for (gda_agent_request *request = TAILQ_FIRST(&peer->requests);
         request && open++ < AGENT_OPEN_REQUESTS; request = TAILQ_NEXT(request, in_peer)) {
        if (request->stage == AGENT_QUEUED) {
            agent_send(stream,
                       (struct agent_header){AGENT_BEGIN, 0, (uint32_t)request->notification_bytes,
                                             request->id, request->notification != NULL},
                       request->notification);
            request->awaited = stream->queued;
            request->stage = AGENT_ANNOUNCED;
        }
        /* No byte moves until the peer would learn of the request even if this process died. */
        if (request->stage == AGENT_ANNOUNCED
                ? stream->sent >= request->awaited && peer->lists_answered == peer->lists_asked
                : request->stage == AGENT_LISTING && peer->lists_answered >= request->awaited)
            begin_moving(request);
        /* This thread copies one batch a pass, so that other peers have their turn. */
        for (unsigned started; (started = start_batch(request, routes));)
            routes &= ~(started & 1U << AGENT_BY_CPU);
        if (request->stage == AGENT_MOVING && !request->batches &&
            (request->next == request->count || request->failure != GDA_OK)) {
            size_t length = request->failure == GDA_OK ? 0 : strlen(request->cause);
            agent_send(stream,
                       (struct agent_header){AGENT_END, (uint16_t)request->failure,
                                             (uint32_t)length, .id = request->id},
                       request->cause);
            request->stage = AGENT_ENDING;
        }
    }
}

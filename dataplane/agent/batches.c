/* Cuts requests into batches for the routes. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"

/* What one warp copies. */
#define KERNEL_SPAN_BYTES 16384U

static const struct {
    unsigned spans;
    uint64_t span_bytes, bytes;
} limits[AGENT_ROUTES] = {
    [AGENT_BY_SOCKET] = {AGENT_BATCH_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_NIC] = {AGENT_NIC_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_CPU] = {AGENT_BATCH_SPANS, AGENT_BATCH_BYTES, AGENT_BATCH_BYTES},
    [AGENT_BY_GPU] = {GDA_COPY_LIST_ENTRIES, KERNEL_SPAN_BYTES, UINT64_MAX},
    [AGENT_BY_PEER] = {AGENT_BATCH_SPANS, 16 * AGENT_BATCH_BYTES, 16 * AGENT_BATCH_BYTES},
};

static struct agent_batch *allocate(struct agent_peer *peer, unsigned spans)
{
    struct agent_batch *batch = malloc(sizeof *batch + spans * sizeof *batch->local);

    if (!batch) {
        agent_peer_fail(peer, gda_out_of_memory());
        return NULL;
    }
    uint64_t serial = ++peer->agent->serial;
    *batch = (struct agent_batch){peer, NULL, serial, serial, .extent.low = UINTPTR_MAX};
    TAILQ_INSERT_TAIL(&peer->batches, batch, link);
    return batch;
}

struct agent_batch *agent_batch_serve(struct agent_peer *peer, unsigned spans)
{
    peer->serving++;
    return allocate(peer, spans);
}

struct agent_batch *agent_batch_make(gda_agent_request *request, enum agent_route route,
                                     unsigned channel)
{
    bool lists_spans = route == AGENT_BY_SOCKET || route == AGENT_BY_CPU;
    struct agent_batch *batch = allocate(request->peer, lists_spans ? AGENT_BATCH_SPANS : 0);

    if (!batch)
        return NULL;
    batch->request = request;
    batch->route = route;
    batch->channel = channel;
    request->peer->load[route][channel]++;
    request->batches++;
    return batch;
}

void agent_batch_cover(struct agent_batch *batch, const struct agent_region *here)
{
    struct agent_extent *extent = &batch->extent;

    extent->low = MIN(extent->low, here->record.address);
    extent->high = MAX(extent->high, here->record.address + here->record.bytes);
    extent->on_gpu |= here->record.gpu >= 0;
    extent->on_host |= here->record.gpu < 0;
}

void agent_batch_end(struct agent_batch *batch, gda_status status)
{
    struct agent_peer *peer = batch->peer;
    gda_agent_request *request = batch->request;
    uint64_t *moved = batch->route == AGENT_BY_SOCKET   ? &peer->info.tcp_bytes
                      : batch->route == AGENT_BY_NIC    ? &peer->info.verbs_bytes
                      : batch->route == AGENT_BY_DIRECT ? &peer->info.direct_bytes
                                                        : &peer->info.mapped_bytes;

    if (request) {
        peer->load[batch->route][batch->channel]--;
        request->batches--;
        if (status != GDA_OK)
            agent_request_fail(request, status);
        else if (!request->serves)
            *moved += batch->extent.bytes;
    } else {
        peer->serving--;
    }
    agent_gpu_unstage(peer->agent, batch);
    TAILQ_REMOVE(&peer->batches, batch, link);
    free(batch);
    if (peer->agent->withdraws)
        pthread_cond_broadcast(&peer->agent->changed);
    /* A quiet request is ended by whoever tests it, or soon by the thread. */
    if (!request || !request->quiet || status != GDA_OK || !peer->agent->sleeping)
        agent_wake(peer->agent);
}

static bool holds_next_part(const struct agent_slot *slot, const gda_agent_request *request)
{
    return slot->part.checked == request->checked && slot->part.first == request->next &&
           slot->part.first_taken == request->taken &&
           request->checked > request->agent->last_withdrawal;
}

/* Prefers the one that has the list already, and then the one that has been idle longest. */
static bool find_slot(const gda_agent_request *request, unsigned *channel)
{
    struct agent_gpu *gpu = request->agent->gpu;
    uint64_t best = UINT64_MAX;

    for (unsigned i = 0; i < AGENT_DEPTH; i++) {
        uint64_t used = holds_next_part(&gpu->slots[i], request) ? 0 : gpu->slots[i].launched;
        if (!gpu->slots[i].batch && used < best) {
            best = used;
            *channel = i;
        }
    }
    if (best == UINT64_MAX && !gpu->crowded) {
        gpu->crowded = true;
        agent_wake(request->agent);
    }
    return best != UINT64_MAX;
}

/* Returns false if all are full. Sockets and NICs are taken in turn. */
static bool find_channel(const gda_agent_request *request, enum agent_route route,
                         unsigned *channel)
{
    struct agent_peer *peer = request->peer;
    unsigned count = route == AGENT_BY_CPU   ? AGENT_DEPTH
                     : route == AGENT_BY_NIC ? peer->info.channels
                                             : peer->stream_count;

    if (route == AGENT_BY_GPU)
        return find_slot(request, channel);
    for (unsigned i = 0; i < count; i++) {
        *channel = peer->turn++ % count;
        if (peer->load[route][*channel] < (route == AGENT_BY_CPU ? 1 : AGENT_DEPTH))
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
    uint64_t near = 0, far = 0; /* from the two ends' addresses to those of kernels */
    bool writes = request->writes;

    while (pair < end && count < most && room) {
        if (pair == run_end) {
            if (agent_resolve(request, pair, &found) != GDA_OK ||
                agent_route_of(batch->peer, &found) != batch->route)
                break;
            run_end +=
                agent_run_length(request, pair, MIN((size_t)(end - pair), most - count), &found);
            agent_batch_cover(batch, found.here);
            near = (uintptr_t)found.here->view - found.here->record.address;
            far = (uintptr_t)found.there->view - found.there->record.address;
        }
        /* A kernel takes only some 8 ns a page, so whole ones have a loop of their own. */
        for (;
             entries && !taken && pair + 1 < run_end && count + 1 < most && pair->bytes <= longest;
             pair++) {
            uint64_t ends[] = {pair->local + near, pair->remote + far};
            entries[count++] =
                (gda_entry){writes ? ends[1] : ends[0], writes ? ends[0] : ends[1], pair->bytes};
            room -= pair->bytes;
        }
        uint64_t bytes = MIN(MIN(pair->bytes - taken, longest), room);
        uint64_t local = pair->local + taken, remote = pair->remote + taken;
        if (entries)
            entries[count++] = writes ? (gda_entry){remote + far, local + near, bytes}
                                      : (gda_entry){local + near, remote + far, bytes};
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
    batch->extent.bytes = limits[batch->route].bytes - room;
    if (batch->route == AGENT_BY_SOCKET || batch->route == AGENT_BY_CPU)
        for (const struct agent_copy *copy = copies; copy < copies + count; copy++)
            batch->local[batch->count++] = (struct iovec){(void *)copy->local, copy->bytes};
    return count;
}

static gda_status launch(gda_agent_request *request, struct agent_batch *batch)
{
    struct agent_slot *slot = &request->agent->gpu->slots[batch->channel];
    bool is_new = !holds_next_part(slot, request);

    if (is_new) {
        struct agent_part part = {request->checked, request->next, request->taken, 0, 0};
        slot->count = fill(request, batch);
        slot->extent = batch->extent;
        slot->part = part;
        slot->part.next = request->next;
        slot->part.taken = request->taken;
    }
    batch->extent = slot->extent;
    request->next = slot->part.next;
    request->taken = slot->part.taken;
    return agent_gpu_launch(batch, is_new);
}

static gda_status send_batch(struct agent_batch *batch, unsigned count)
{
    const struct agent_copy *copies = batch->peer->agent->copies;
    bool writes = batch->request->writes, by_peer = batch->route == AGENT_BY_PEER;
    struct agent_header header = {writes ? AGENT_PUT : AGENT_GET, 0, count * sizeof(gda_agent_span),
                                  batch->id, batch->request->id};

    if (by_peer)
        header = (struct agent_header){AGENT_COPY, 0, count * sizeof(struct agent_pair), batch->id,
                                       !writes};
    struct agent_message *message = agent_send(&batch->peer->streams[batch->channel], header, NULL);
    if (!message)
        return GDA_ERR_NO_MEMORY;
    for (const struct agent_copy *copy = copies; copy < copies + count; copy++)
        if (by_peer)
            ((struct agent_pair *)message->body)[copy - copies] =
                (struct agent_pair){copy->remote, copy->local, copy->bytes};
        else
            ((gda_agent_span *)message->body)[copy - copies] =
                (gda_agent_span){copy->remote, copy->bytes};
    message->batch = batch;
    message->has_payload = writes && !by_peer;
    return GDA_OK;
}

unsigned agent_batch_start(gda_agent_request *request, unsigned routes)
{
    struct agent_peer *peer = request->peer;
    struct agent_copy first = {0};
    unsigned channel = 0;

    if (agent_resolve(request, &request->pairs[request->next], &first) != GDA_OK) {
        agent_request_fail(request, GDA_ERR_INVALID);
        return 0;
    }
    enum agent_route route = agent_route_of(peer, &first);
    struct agent_batch *batch = routes & 1U << route && find_channel(request, route, &channel)
                                    ? agent_batch_make(request, route, channel)
                                    : NULL;
    if (!batch)
        return 0;

    unsigned count = route == AGENT_BY_GPU ? 0 : fill(request, batch);
    gda_status status = route == AGENT_BY_GPU   ? launch(request, batch)
                        : route == AGENT_BY_NIC ? agent_queues_post(batch, count)
                        : route == AGENT_BY_CPU ? agent_mapped_copy(batch, count)
                                                : send_batch(batch, count);
    if (status != GDA_OK || route == AGENT_BY_CPU)
        agent_batch_end(batch, status);
    return 1U << route;
}

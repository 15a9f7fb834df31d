/* Acts on a peer's messages. It checks every field, and one that is not valid ends that peer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/agent/agent.h"

/* Of one peer's batches. It starts no more than this. */
#define MOST_SERVED (AGENT_DEPTH * (GDA_ADDRESSES + 1))

static gda_status refuse(const struct agent_stream *stream)
{
    return gda_fail(GDA_ERR_INVALID, "it sent a message that is not valid here (kind %u)",
                    stream->header.kind);
}

static gda_status take_begin(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;

    if (peer->arriving_count == AGENT_OPEN_REQUESTS)
        return refuse(stream);
    struct agent_event *event =
        agent_event_make(peer, stream->header.value ? stream->body : NULL, stream->header.length);
    if (!event)
        return gda_out_of_memory();
    event->id = stream->header.id;
    event->serial = peer->agent->serial;
    if (peer->mapped && peer->agent->gpu) /* its end will come soon */
        peer->agent->polls_until = gda_deadline(AGENT_POLL_TIME);
    TAILQ_INSERT_TAIL(&peer->arriving, event, link);
    peer->arriving_count++;
    return GDA_OK;
}

static struct agent_event *find_arriving(const struct agent_peer *peer, uint64_t id)
{
    struct agent_event *event = TAILQ_FIRST(&peer->arriving);

    while (event && event->id != id)
        event = TAILQ_NEXT(event, link);
    return event;
}

static gda_status take_end(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    struct agent_event *event = find_arriving(peer, stream->header.id);
    gda_status status = stream->header.status;
    bool taken = true;

    if (!event)
        return refuse(stream);
    TAILQ_REMOVE(&peer->arriving, event, link);
    peer->arriving_count--;
    if (status == GDA_OK && !event->public.data)
        free(event);
    else
        taken = agent_event_post(peer->agent, event,
                                 status == GDA_OK ? GDA_EVENT_NOTIFIED : GDA_EVENT_FAILED, status,
                                 stream->body);
    agent_send(stream,
               (struct agent_header){AGENT_CONFIRM, taken ? GDA_OK : GDA_ERR_NO_MEMORY,
                                     .id = stream->header.id},
               NULL);
    /* At once, since the program may exit as soon as it has the event. */
    agent_stream_write(stream);
    return GDA_OK;
}

static gda_status take_confirmation(const struct agent_stream *stream)
{
    AGENT_EACH (gda_agent_request, request, &stream->peer->requests, in_peer) {
        if (request->id != stream->header.id || request->stage != AGENT_ENDING)
            continue;
        if (stream->header.status != GDA_OK)
            agent_request_fail(request, gda_fail(GDA_ERR_NO_MEMORY,
                                                 "peer '%s' has left too many events unread, and "
                                                 "did not take the notification",
                                                 stream->peer->info.name));
        agent_request_end(request);
        return GDA_OK;
    }
    return refuse(stream);
}

static gda_status take_region(const struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    struct agent_record record;

    if (stream->header.length != sizeof record || peer->lists_answered == peer->lists_asked)
        return refuse(stream);
    memcpy(&record, stream->body, sizeof record);
    if (record.address + record.bytes <= record.address)
        return refuse(stream);
    struct agent_region *region = calloc(1, sizeof *region);
    if (!region)
        return gda_out_of_memory();
    region->record = record;
    region->serial = ++peer->agent->serial;
    gda_status status =
        gda_ranges_add(&peer->by_address, (void *)record.address, record.bytes, region);
    if (status != GDA_OK)
        free(region);
    return status;
}

static gda_status take_about_region(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    struct agent_region *region = agent_region_at(&peer->by_address, stream->header.id, 1);

    if (!region)
        return refuse(stream);
    if (stream->header.kind == AGENT_WITHDRAW) {
        gda_ranges_remove(&peer->by_address, region);
        TAILQ_INSERT_TAIL(&peer->withdrawn, region, link);
        region->serial = agent_forget_checks(peer->agent);
        return GDA_OK;
    }
    if (!peer->mapped || region->for_kernels == AGENT_UNWANTED)
        return refuse(stream);
    if (agent_mapped_import(stream, region) != GDA_OK)
        agent_pass_over(peer, GDA_PATH_MAPPED);
    return GDA_OK;
}

/* Memory may have been withdrawn since the peer last heard, so that refuses only the batch. So does
 * memory that was registered after the request began: the addresses have been used again. */
static gda_status take_put_or_get(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    unsigned count = stream->header.length / sizeof(gda_agent_span);
    const struct agent_event *begun = find_arriving(peer, stream->header.value);
    bool puts = stream->header.kind == AGENT_PUT;

    if (!count || count > AGENT_BATCH_SPANS || stream->header.length % sizeof(gda_agent_span) ||
        !(peer->paths & GDA_PATH_TCP) || peer->serving == MOST_SERVED)
        return refuse(stream);
    struct agent_batch *batch = agent_batch_serve(peer, count);
    if (!batch)
        return GDA_ERR_NO_MEMORY;
    batch->id = stream->header.id;
    for (const gda_agent_span *span = (gda_agent_span *)stream->body; count--; span++) {
        if (!span->bytes || span->bytes > AGENT_BATCH_BYTES - batch->extent.bytes)
            return refuse(stream);
        const struct agent_region *region =
            agent_region_at(&peer->agent->by_address, span->address, span->bytes);
        batch->refused |= !region || (begun && region->serial > begun->serial) ||
                          !(region->record.access & (puts ? GDA_PEERS_WRITE : GDA_PEERS_READ));
        if (region)
            agent_batch_cover(batch, region);
        batch->local[batch->count++] = (struct iovec){(void *)span->address, span->bytes};
        batch->extent.bytes += span->bytes;
    }
    if (puts) {
        stream->filling = batch;
    } else if (batch->refused) {
        agent_take_payload(stream, batch);
    } else {
        struct agent_message *reply =
            agent_send(stream, (struct agent_header){AGENT_REPLY, .id = batch->id}, NULL);
        if (!reply)
            return GDA_ERR_NO_MEMORY;
        reply->batch = batch;
        reply->has_payload = true;
    }
    return GDA_OK;
}

void agent_take_payload(struct agent_stream *stream, struct agent_batch *batch)
{
    if (!batch->request)
        agent_send(stream,
                   (struct agent_header){AGENT_REPLY, batch->refused ? GDA_ERR_INVALID : GDA_OK,
                                         .id = batch->id},
                   NULL);
    agent_batch_end(batch, GDA_OK);
}

static gda_status take_copy(const struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;

    if (!peer->mapped || !stream->header.id || stream->header.length % sizeof(struct agent_pair) ||
        peer->serving == MOST_SERVED)
        return refuse(stream);
    return agent_request_serve(peer, &stream->header, (const struct agent_pair *)stream->body);
}

static gda_status take_reply(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    struct agent_batch *batch = TAILQ_FIRST(&peer->batches);
    gda_status status = stream->header.status;

    while (batch && !(batch->sent && batch->id == stream->header.id))
        batch = TAILQ_NEXT(batch, link);
    if (!batch || peer->streams + batch->channel != stream)
        return refuse(stream);
    gda_agent_request *request = batch->request;
    if (batch->route == AGENT_BY_PEER && status == GDA_ERR_UNSUPPORTED) {
        /* The request starts again, on another route. */
        if (!*peer->info.passed_over)
            snprintf(peer->info.passed_over, sizeof peer->info.passed_over, "%s", stream->body);
        peer->will_not_copy = true;
        agent_forget_checks(peer->agent);
        request->stage = AGENT_CHECKING;
        batch->extent.bytes = 0;
        status = GDA_OK;
    } else if (status != GDA_OK) {
        gda_fail(status, "peer '%s': %s", peer->info.name,
                 *stream->body ? stream->body : "it has withdrawn the registration");
    } else if (batch->route == AGENT_BY_SOCKET && !request->writes) {
        stream->filling = batch;
        return GDA_OK;
    }
    agent_batch_end(batch, status);
    return GDA_OK;
}

gda_status agent_take_message(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;

    if (stream->header.status == GDA_PENDING || stream->header.status > GDA_ERR_LAYOUT)
        return refuse(stream);
    switch (stream->header.kind) {
    case AGENT_BEGIN: return take_begin(stream);
    case AGENT_END: return take_end(stream);
    case AGENT_CONFIRM: return take_confirmation(stream);
    case AGENT_LIST: agent_list_regions(peer, stream->header.id); return GDA_OK;
    case AGENT_REGION: return take_region(stream);
    case AGENT_HANDLE:
    case AGENT_PIECE:
    case AGENT_WITHDRAW: return take_about_region(stream);
    case AGENT_LISTED:
        pthread_cond_broadcast(&peer->agent->changed);
        return peer->lists_answered++ == peer->lists_asked ? refuse(stream) : GDA_OK;
    case AGENT_WITHDRAWN:
        if (!peer->withdrawals)
            return refuse(stream);
        peer->withdrawals--;
        pthread_cond_broadcast(&peer->agent->changed);
        return GDA_OK;
    case AGENT_PUT:
    case AGENT_GET: return take_put_or_get(stream);
    case AGENT_COPY: return take_copy(stream);
    case AGENT_REPLY: return take_reply(stream);
    case AGENT_QUEUES: agent_direct_take(stream); return GDA_OK;
    case AGENT_PING:
        agent_send(stream, (struct agent_header){.kind = AGENT_PONG}, NULL);
        return GDA_OK;
    case AGENT_PONG: return GDA_OK;
    case AGENT_BYE: peer->chosen = true; return gda_fail(GDA_ERR_ABORTED, "it has disconnected");
    default: return refuse(stream);
    }
}

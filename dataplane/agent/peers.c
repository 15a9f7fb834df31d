/* A peer's life. Whatever ends it, its requests are reported only once no copy can go on. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"

struct agent_peer *agent_peer_make(gda_agent *agent)
{
    struct agent_peer *peer = calloc(1, sizeof *peer);

    if (!peer)
        return NULL;
    peer->agent = agent;
    peer->id = ++agent->serial;
    peer->stream_count = 1;
    for (struct agent_stream *each = peer->streams; each < peer->streams + GDA_ADDRESSES; each++) {
        *each = (struct agent_stream){peer, .fd = -1, .passed = -1};
        TAILQ_INIT(&each->out);
    }
    TAILQ_INIT(&peer->requests);
    TAILQ_INIT(&peer->batches);
    TAILQ_INIT(&peer->arriving);
    TAILQ_INIT(&peer->withdrawn);
    TAILQ_INSERT_HEAD(&agent->peers, peer, link);
    return peer;
}

static struct agent_peer *find(const gda_agent *agent, gda_peer_id id)
{
    AGENT_EACH (struct agent_peer, peer, &agent->peers, link)
        if (peer->id == id && peer->state != AGENT_JOINING)
            return peer;
    return NULL;
}

struct agent_peer *agent_peer_find(const gda_agent *agent, gda_peer_id id)
{
    struct agent_peer *peer = find(agent, id);

    if (!peer)
        gda_fail(GDA_ERR_UNREACHABLE, "peer %" PRIu64 " has gone, or was never connected", id);
    return peer;
}

void agent_peer_fail(struct agent_peer *peer, gda_status status)
{
    if (peer->failure != GDA_OK)
        return;
    peer->failure = status;
    snprintf(peer->cause, sizeof peer->cause, "peer '%s': %s", peer->info.name, gda_last_error());
    agent_wake(peer->agent);
}

void agent_pass_over(struct agent_peer *peer, gda_path path)
{
    if (!*peer->info.passed_over)
        snprintf(peer->info.passed_over, sizeof peer->info.passed_over, "%s: %s",
                 gda_path_name(path), gda_last_error());
}

static void report(struct agent_peer *peer)
{
    gda_agent *agent = peer->agent;

    for (gda_agent_request *request; (request = TAILQ_FIRST(&peer->requests));) {
        agent_request_fail(request, gda_fail(peer->failure, "%s", peer->cause));
        agent_request_end(request);
    }
    for (struct agent_event *event; (event = TAILQ_FIRST(&peer->arriving));) {
        TAILQ_REMOVE(&peer->arriving, event, link);
        agent_event_post(agent, event, GDA_EVENT_FAILED, peer->failure, peer->cause);
    }
    for (unsigned quiet = peer->mapped ? agent_mapped_quiet(peer->mapped) : 0; quiet; quiet--)
        agent_event_post(agent, agent_event_make(peer, NULL, 0), GDA_EVENT_FAILED, peer->failure,
                         peer->cause);
    agent_event_post(agent, agent_event_make(peer, NULL, 0), GDA_EVENT_LEFT,
                     peer->chosen ? GDA_OK : peer->failure, peer->cause);
}

bool agent_peer_close(struct agent_peer *peer)
{
    if (peer->state != AGENT_CLOSING) {
        peer->state = AGENT_CLOSING;
        agent_queues_close(peer);
        for (unsigned i = 0; i < peer->stream_count; i++)
            agent_stream_close(&peer->streams[i]);
        gda_fail(peer->failure, "%s", peer->cause);
        for (struct agent_batch *next, *each = TAILQ_FIRST(&peer->batches); each; each = next) {
            next = TAILQ_NEXT(each, link);
            if (each->route != AGENT_BY_CPU && each->route != AGENT_BY_GPU)
                agent_batch_end(each, peer->failure);
        }
    }
    if ((peer->mapped && !agent_mapped_revoke(peer->mapped)) || !TAILQ_EMPTY(&peer->batches))
        return false;
    report(peer);
    return true;
}

void agent_peer_free(struct agent_peer *peer)
{
    agent_queues_close(peer);
    for (unsigned i = 0; i < GDA_ADDRESSES; i++)
        agent_stream_close(&peer->streams[i]);
    for (size_t i = 0; i < peer->by_address.count; i++)
        agent_region_free(peer->agent, peer->by_address.sorted[i].item);
    for (struct agent_region *next, *each = TAILQ_FIRST(&peer->withdrawn); each; each = next) {
        next = TAILQ_NEXT(each, link);
        agent_region_free(peer->agent, each);
    }
    free(peer->by_address.sorted);
    agent_mapped_close(peer);
    TAILQ_REMOVE(&peer->agent->peers, peer, link);
    pthread_cond_broadcast(&peer->agent->changed);
    free(peer);
}

void gda_agent_disconnect(gda_agent *agent, gda_peer_id peer)
{
    pthread_mutex_lock(&agent->lock);
    for (struct agent_peer *found; (found = find(agent, peer));) {
        found->chosen |= found->failure == GDA_OK;
        agent_peer_fail(found, gda_fail(GDA_ERR_ABORTED, "this agent has disconnected it"));
        pthread_cond_wait(&agent->changed, &agent->lock);
    }
    pthread_mutex_unlock(&agent->lock);
}

gda_status gda_agent_query(gda_agent *agent, gda_peer_id peer, gda_agent_peer *info)
{
    if (!agent || !info || info->struct_size < sizeof info->struct_size)
        return gda_fail(GDA_ERR_INVALID,
                        "pass an agent, and a gda_agent_peer with its struct_size");
    pthread_mutex_lock(&agent->lock);
    struct agent_peer *found = agent_peer_find(agent, peer);
    if (found) {
        found->info.struct_size = MIN(info->struct_size, sizeof *info);
        memcpy(info, &found->info, found->info.struct_size);
    }
    pthread_mutex_unlock(&agent->lock);
    return found ? GDA_OK : GDA_ERR_UNREACHABLE;
}

/*
 * Decides when to repair a peer's connections. A transport says that a peer is cut, and the engine
 * then starts handshakes until one has moved the traffic. While some is on a detour, it starts one
 * now and then to move it back.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/thread.h"
#include "dataplane/net/connect/handshake.h"

#define MOST_THREADS 16U
#define AGAIN (20 * GDA_MILLISECOND)
/* For which a peer may stay cut. */
#define PATIENCE (60 * GDA_SECOND)

static void schedule(struct gda_net *net, struct gda_net_peer *peer, uint64_t when)
{
    peer->repair_due = when;
    if (when && (!net->repairs_due || when < net->repairs_due))
        net->repairs_due = when;
}

void gda_net_cut(struct gda_net *net, struct gda_net_peer *peer, const char *cause)
{
    if (cause) {
        gda_count(&peer->endpoints->counters.errors, 1);
        gda_log(net->boot, "failing over: %s", cause);
        gda_note_path(net->boot,
                      peer->transport == &gda_tcp_transport ? GDA_PATH_TCP : GDA_PATH_VERBS,
                      "it has failed over: %s", cause);
    }
    if (!peer->cut_since) {
        peer->cut_since = gda_now();
        schedule(net, peer, peer->cut_since);
    }
}

void gda_net_repaired(struct gda_net *net, struct gda_net_peer *peer, enum gda_repair outcome)
{
    uint64_t now = gda_now();
    /* The higher rank is the slower, so that the two seldom call each other at once. */
    uint64_t pause = net->boot->options.retry_time * (net->boot->rank < peer->rank ? 2 : 3);

    if (peer->cut_since && outcome != GDA_CUT_AGAIN)
        gda_log(net->boot, "traffic to rank %d flows on %s", peer->rank,
                outcome == GDA_RESTORED ? "its own NICs" : "other NICs");
    peer->cut_since = outcome == GDA_CUT_AGAIN ? now : 0;
    schedule(net, peer, outcome == GDA_RESTORED ? 0 : outcome == GDA_DETOURED ? now + pause : now);
}

static void *call_to_repair(void *argument)
{
    struct gda_handshake *handshake = argument;
    struct gda_connector *connector = handshake->net->connector;
    struct gda_net_peer *peer = handshake->peer;

    pthread_mutex_lock(&connector->lock);
    gda_status status = gda_connector_call(handshake);
    if (status != GDA_OK) {
        free(peer->cause);
        peer->cause = strdup(gda_last_error());
    }
    peer->refuses = status == GDA_ERR_ABORTED;
    if (peer->state == GDA_PEER_IDLE)
        peer->state = GDA_PEER_CONNECTED;
    connector->threads--;
    pthread_cond_broadcast(&connector->changed);
    pthread_mutex_unlock(&connector->lock);
    free(handshake);
    return NULL;
}

/* Under both locks. Without the means, it is tried again. */
static void start_repair(struct gda_net *net, struct gda_net_peer *peer)
{
    struct gda_handshake *handshake = malloc(sizeof *handshake);

    if (handshake)
        *handshake = gda_handshake_with(net, peer);
    if (!handshake || gda_thread_start(call_to_repair, handshake, NULL) != GDA_OK) {
        free(handshake);
        return;
    }
    peer->state = GDA_PEER_IDLE;
    net->connector->threads++;
}

/* Returns when to look again, or 0. */
static uint64_t attend(struct gda_net *net, struct gda_net_peer *peer, uint64_t now)
{
    struct gda_connector *connector = net->connector;
    uint64_t next = now + AGAIN;

    pthread_mutex_lock(&connector->lock);
    bool at_rest = peer->state == GDA_PEER_CONNECTED;
    bool lost = at_rest && peer->cut_since &&
                (peer->refuses || now - peer->cut_since > MIN(PATIENCE, net->boot->timeout / 2));
    if (lost) {
        gda_fail(GDA_ERR_ABORTED, "cannot fail over to another link to rank %d (on %s): %s",
                 peer->rank, gda_host_name(net->boot, peer->rank),
                 peer->cause ? peer->cause : "it took too long");
    } else if (at_rest && connector->threads < MOST_THREADS) {
        start_repair(net, peer);
        next = now + (peer->cut_since ? 5 * AGAIN : 2 * net->boot->options.retry_time);
    }
    pthread_mutex_unlock(&connector->lock);
    if (lost)
        gda_net_fail(net, peer, GDA_ERR_ABORTED);
    return lost ? 0 : next;
}

void gda_net_start_repairs(struct gda_net *net)
{
    uint64_t now = gda_now();

    if (now < net->repairs_due)
        return;
    net->repairs_due = 0;
    GDA_EACH_PEER (peer, net)
        schedule(net, peer,
                 peer->repair_due && peer->repair_due <= now ? attend(net, peer, now)
                                                             : peer->repair_due);
}

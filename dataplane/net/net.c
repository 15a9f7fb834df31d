/* Chooses a transport for each peer, by offering the peers to the transports in turn. */
#include "dataplane/net/net.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Just short of wrapping, so that every endpoint tests that. */
#define FIRST_SERIAL (-UINT64_C(5))

gda_status gda_net_list_peers(struct gda_net *net)
{
    const struct gda_bootstrap *boot = net->boot;

    net->peers = calloc((size_t)boot->connected, sizeof *net->peers);
    if (!net->peers)
        return gda_out_of_memory();
    for (int i = 0; i < boot->connected; i++)
        net->peers[i] = (struct gda_net_peer){.rank = boot->peers[i], .local_index = -1};
    for (int local = 0; local < boot->local_count; local++) {
        struct gda_net_peer *peer = gda_peer_of(net, boot->local_ranks[local]);
        peer->local_index = local;
        if (boot->team_of[peer->rank] == boot->team_of[boot->rank]) {
            peer->path = GDA_PATH_MAPPED;
            peer->ready = true;
            peer->signals_on_gpu = net->device->gpu >= 0;
        }
    }
    net->own_peer = gda_peer_of(net, boot->rank);
    return GDA_OK;
}

void gda_net_lock(struct gda_net *net)
{
    __atomic_fetch_add(&net->wanted, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&net->lock);
    __atomic_fetch_sub(&net->wanted, 1, __ATOMIC_RELAXED);
}

void gda_net_unlock(struct gda_net *net)
{
    pthread_mutex_unlock(&net->lock);
}

gda_status gda_net_claim(struct gda_net *net, struct gda_net_peer *peer, gda_path path)
{
    const struct gda_open_transport *opening = &net->opened[net->transports];
    unsigned channels = peer->path == GDA_PATH_MAPPED ? 1 : net->boot->channels;

    peer->endpoints = calloc(channels, sizeof *peer->endpoints);
    if (!peer->endpoints)
        return gda_out_of_memory();
    for (unsigned channel = 0; channel < channels; channel++)
        peer->endpoints[channel] = (struct gda_endpoint){
            .peer = peer,
            .channel = channel,
            .queued = FIRST_SERIAL,
            .taken = FIRST_SERIAL,
            .finished = FIRST_SERIAL,
            .quieted = FIRST_SERIAL,
        };
    peer->transport = opening->transport;
    peer->shared = &opening->state;
    peer->on_network = opening->transport->connect != NULL;
    peer->channels = peer->on_network ? 0 : channels;
    if (peer->path != GDA_PATH_MAPPED) {
        peer->path = path;
        peer->ready = !peer->on_network;
    }
    return GDA_OK;
}

/* What does not change is not written, since other threads read it without the lock. */
void gda_net_adopt(struct gda_net *net, struct gda_net_peer *peer, const void *state, gda_path path)
{
    bool mapped = peer->path == GDA_PATH_MAPPED;

    GDA_EACH_TRANSPORT (each, net) {
        if (each->state == state && peer->shared != &each->state) {
            peer->transport = each->transport;
            peer->shared = &each->state;
        }
    }
    if (!mapped && peer->path != path)
        __atomic_store_n(&peer->path, path, __ATOMIC_RELAXED);
    /* Pairs with the acquire in gda_engine_counters. */
    __atomic_store_n(&peer->channels, mapped || path == GDA_PATH_DIRECT ? 1 : net->boot->channels,
                     __ATOMIC_RELEASE);
}

unsigned gda_net_descriptors(const struct gda_net *net, struct pollfd watched[GDA_WATCHED])
{
    GDA_EACH_TRANSPORT (each, net)
        if (each->transport->descriptors)
            return each->transport->descriptors(each->state, watched);
    return 0;
}

/* A peer outside the team cannot do without a path, so its rank learns why each one failed. */
static gda_status check_peers(const struct gda_net *net)
{
    for (const struct gda_net_peer *peer = net->peers; peer < net->peers + net->boot->connected;
         peer++) {
        char why[GDA_ERROR_TEXT] = "";
        if (peer->path != GDA_PATH_NONE || !net->boot->listed[peer->rank])
            continue;
        for (unsigned path = 1; gda_path_name(path); path *= 2)
            if (net->boot->options.paths & path)
                snprintf(why + strlen(why), sizeof why - strlen(why), "; %s: %s",
                         gda_path_name(path), gda_skip_reason(net->boot, (gda_path)path));
        return gda_fail(GDA_ERR_UNREACHABLE, "no allowed path leads to rank %d (on %s) from %s%s",
                        peer->rank, gda_host_name(net->boot, peer->rank),
                        gda_host_name(net->boot, net->boot->rank), why);
    }
    return GDA_OK;
}

/* Collective. With a tree, ranks know only their own machine's name until they have connected. */
static gda_status name_far_hosts(struct gda_net *net)
{
    char why[GDA_ERROR_TEXT];

    snprintf(why, sizeof why, "%s", gda_last_error());
    GDA_TRY(gda_learn_all_hosts(net->boot));
    GDA_TRY(gda_agree_on(net->boot, GDA_STEP_CONNECT, check_peers(net)));
    return gda_fail(GDA_ERR_UNREACHABLE, "%s", why);
}

/* A handshake that a peer begins makes no GPU call, so the buffers are pinned beforehand. */
static gda_status open_bounce(struct gda_net *net)
{
    for (int i = 0; net->device->gpu >= 0 && i < net->boot->connected; i++)
        if (net->peers[i].on_network && !net->bounce.memory.base)
            GDA_TRY(gda_bounce_open(&net->bounce, &net->copy_stream));
    return GDA_OK;
}

gda_status gda_net_isolate_copies(struct gda_net *net)
{
    const struct gda_backend *backend = net->device->backend;
    struct gda_copy_stream spare = {0};
    void *context;

    if (!backend->context_find || net->copy_stream.context)
        return GDA_OK;
    GDA_TRY(backend->context_find(&context));
    gda_status status = gda_copy_stream_open(&spare, backend, context);
    gda_net_lock(net);
    if (status == GDA_OK && net->copy_stream.issued)
        status = gda_fail(GDA_ERR_UNSUPPORTED, "the engine has already copied GPU memory");
    if (status == GDA_OK) {
        struct gda_copy_stream unused = net->copy_stream;
        net->copy_stream = spare;
        spare = unused;
    }
    gda_net_unlock(net);
    gda_copy_stream_close(&spare);
    return status;
}

gda_status gda_net_open(struct gda_net *net)
{
    gda_status status = GDA_OK;

    if (net->device->gpu >= 0)
        status = gda_copy_stream_open(&net->copy_stream, net->device->backend, NULL);
    for (int i = 0; i < GDA_TRANSPORTS; i++) {
        const struct gda_transport *transport = net->choices[i].transport;
        if (!(net->boot->options.paths & net->choices[i].paths))
            continue;
        if (!transport->opens_alone)
            GDA_TRY(gda_agree_on(net->boot, GDA_STEP_CONNECT, status));
        if (status != GDA_OK)
            continue;
        struct gda_open_transport *next = &net->opened[net->transports];
        *next = (struct gda_open_transport){transport, NULL};
        status = transport->open(net, &next->state);
        net->transports += next->state != NULL;
        if (!transport->opens_alone)
            GDA_TRY(status);
    }
    status = status == GDA_OK ? check_peers(net) : status;
    status = gda_connector_open(net, status == GDA_OK ? open_bounce(net) : status);
    GDA_TRY(status == GDA_ERR_UNREACHABLE && net->boot->tree ? name_far_hosts(net) : status);
    for (gda_window *window = net->windows->newest; window; window = window->next)
        if (gda_window_numbered(net->windows, window->handle.number) == window)
            GDA_TRY(gda_net_add_window(net, window));
    return GDA_OK;
}

gda_status gda_net_add_window(struct gda_net *net, gda_window *window)
{
    GDA_EACH_TRANSPORT (each, net)
        if (each->transport->add_window)
            GDA_TRY(each->transport->add_window(each->state, window));
    return GDA_OK;
}

void gda_net_remove_window(struct gda_net *net, gda_window *window)
{
    GDA_EACH_TRANSPORT (each, net)
        if (each->transport->remove_window)
            each->transport->remove_window(each->state, window);
}

void gda_endpoint_pop(struct gda_net *net, struct gda_endpoint *endpoint)
{
    const struct gda_task *task = gda_endpoint_peek(endpoint);

    if (task->opcode == GDA_DO_MESSAGE) {
        free((void *)task->operand);
        __atomic_fetch_sub(&net->messages, 1, __ATOMIC_RELAXED);
    }
    endpoint->taken++;
}

void gda_net_close(struct gda_net *net)
{
    gda_connector_close(net);
    net->in_use = false;
    for (gda_window *window = net->windows->newest; window; window = window->next)
        gda_net_remove_window(net, window);
    while (net->transports) {
        const struct gda_open_transport *last = &net->opened[--net->transports];
        last->transport->close(last->state);
    }
    for (struct gda_net_peer *peer = net->peers; peer < net->peers + net->boot->connected; peer++) {
        for (unsigned channel = 0; channel < peer->channels; channel++) {
            while (gda_endpoint_peek(&peer->endpoints[channel]))
                gda_endpoint_pop(net, &peer->endpoints[channel]);
            free(peer->endpoints[channel].tasks);
        }
        free(peer->endpoints);
        peer->endpoints = NULL;
        peer->channels = 0;
        peer->transport = NULL;
        peer->on_network = false;
        peer->state = GDA_PEER_IDLE;
        peer->established = false;
        peer->cut_since = peer->repair_due = 0;
        free(peer->cause);
        peer->cause = NULL;
    }
    gda_copy_stream_close(&net->copy_stream); /* first, since its copies use the bounce buffers */
    gda_pinned_free(net->device->backend, &net->bounce.memory);
}

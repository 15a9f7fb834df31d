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
    size_t count = (size_t)boot->connected;

    net->peers = gda_sparse_alloc(
        count, sizeof *net->peers + boot->channels * sizeof *net->endpoints + sizeof(bool));
    if (!net->peers)
        return gda_out_of_memory();
    net->endpoints = (struct gda_endpoint *)(net->peers + count);
    net->is_known = (bool *)(net->endpoints + count * boot->channels);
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

static void assign(const struct gda_open_transport *opened, struct gda_net_peer *peer,
                   gda_path path)
{
    peer->transport = opened->transport;
    peer->shared = &opened->state;
    peer->on_network = opened->transport->connect != NULL;
    if (peer->path != GDA_PATH_MAPPED) {
        peer->path = path;
        peer->ready = !peer->on_network;
    }
}

static void make_endpoints(struct gda_net *net, struct gda_net_peer *peer)
{
    unsigned channels = peer->path == GDA_PATH_MAPPED ? 1 : net->boot->channels;

    peer->endpoints = net->endpoints + gda_endpoint_number(net, peer, 0);
    for (unsigned channel = 0; channel < channels; channel++)
        peer->endpoints[channel] = (struct gda_endpoint){
            .peer = peer,
            .channel = channel,
            .queued = FIRST_SERIAL,
            .taken = FIRST_SERIAL,
            .finished = FIRST_SERIAL,
            .quieted = FIRST_SERIAL,
            .awaited = FIRST_SERIAL,
        };
    if (!peer->on_network)
        peer->channels = channels;
}

void gda_net_claim(struct gda_net *net, struct gda_net_peer *peer, gda_path path)
{
    assign(&net->opened[net->transports], peer, path);
    make_endpoints(net, peer);
}

/* Field by field, since the engine reads `channels` for any number that a trigger has. */
static void describe(const struct gda_net *net, int index, struct gda_net_peer *peer)
{
    peer->rank = net->boot->peers[index];
    peer->local_index = -1;
    GDA_EACH_TRANSPORT (each, net) {
        gda_path path = peer->transport || !each->transport->expect
                            ? GDA_PATH_NONE
                            : each->transport->expect(each->state, peer);
        if (path != GDA_PATH_NONE)
            assign(each, peer, path);
    }
}

void gda_net_add_peer(struct gda_net *net, int index)
{
    struct gda_net_peer *peer = &net->peers[index];

    pthread_mutex_lock(&net->adding);
    if (!net->is_known[index]) {
        describe(net, index, peer);
        if (peer->transport)
            make_endpoints(net, peer);
        peer->next = net->newest_peer;
        /* These pair with the acquires in GDA_EACH_PEER and gda_peer_is_known. */
        __atomic_store_n(&net->newest_peer, peer, __ATOMIC_RELEASE);
        __atomic_store_n(&net->is_known[index], true, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&net->adding);
}

const struct gda_net_peer *gda_net_peek_peer(const struct gda_net *net, int index,
                                             struct gda_net_peer *spare)
{
    if (gda_peer_is_known(net, index))
        return &net->peers[index];
    *spare = (struct gda_net_peer){0};
    describe(net, index, spare);
    return spare;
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
    gda_wake_engine(net->control);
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
    struct gda_net_peer spare;

    for (int i = 0; !(net->boot->options.paths & GDA_PATH_TCP) && i < net->boot->connected; i++) {
        const struct gda_net_peer *peer = gda_net_peek_peer(net, i, &spare);
        if (peer->path != GDA_PATH_NONE || !net->boot->listed[peer->rank])
            continue;
        char why[GDA_ERROR_TEXT] = "";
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
    struct gda_net_peer spare;

    for (int i = 0; net->device->gpu >= 0 && i < net->boot->connected; i++)
        if (gda_net_peek_peer(net, i, &spare)->on_network)
            return gda_bounce_open(&net->bounce, &net->copy_stream);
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
    bool may_have_failed = net->device->gpu >= 0;

    if (net->device->gpu >= 0)
        status = gda_copy_stream_open(&net->copy_stream, net->device->backend, NULL);
    for (int i = 0; i < GDA_TRANSPORTS; i++) {
        const struct gda_transport *transport = net->choices[i].transport;
        if (!(net->boot->options.paths & net->choices[i].paths))
            continue;
        if (!transport->opens_alone && may_have_failed)
            GDA_TRY(gda_agree_on(net->boot, GDA_STEP_CONNECT, status));
        may_have_failed = transport->opens_alone;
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
    GDA_EACH_PEER (peer, net) {
        for (unsigned channel = 0; channel < peer->channels; channel++) {
            while (gda_endpoint_peek(&peer->endpoints[channel]))
                gda_endpoint_pop(net, &peer->endpoints[channel]);
            free(peer->endpoints[channel].tasks);
        }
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

void gda_net_free(struct gda_net *net)
{
    gda_sparse_free(net->peers);
    pthread_mutex_destroy(&net->adding);
    pthread_mutex_destroy(&net->lock);
}

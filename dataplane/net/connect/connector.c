/*
 * Connects a communicator's peers pair by pair, when either end asks.
 *
 *   IDLE -> DIALING -> HANDSHAKING -> CONNECTED or FAILED
 *
 * A call that comes in takes an IDLE peer straight to HANDSHAKING. Where both ends are DIALING, the
 * higher rank's call is the one that is accepted. To repair, a CONNECTED peer goes round again.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"
#include "dataplane/net/connect/handshake.h"

/* The most peers that one call dials at once. */
#define DIALERS 16U
/* How long a call that was crossed waits for the other before it is made again. */
#define REDIAL (100 * GDA_MILLISECOND)
/* How long a failure waits for a fault that explains it. */
#define ROOT_CAUSE_TIME (200 * GDA_MILLISECOND)
/* A repair's own connection may be cut too. */
#define REPAIR_TIME (20 * GDA_SECOND)

/* Both ends go through the same transports, from the one that claimed the peer. */
static gda_status try_transports(struct gda_handshake *handshake)
{
    struct gda_net *net = handshake->net;
    gda_status status = GDA_PENDING;

    if (handshake->repairs)
        return handshake->peer->transport->repair(*handshake->peer->shared, handshake);
    GDA_TRY(gda_contacts_swap(handshake));
    GDA_EACH_TRANSPORT (each, net) {
        if (status == GDA_PENDING ? &each->state != handshake->peer->shared
                                  : !each->transport->connect)
            continue;
        status = each->transport->connect(each->state, handshake);
        if (status == GDA_OK || handshake->broken)
            break;
    }
    return status;
}

static gda_status name_both(const struct gda_handshake *handshake, gda_status status)
{
    const struct gda_bootstrap *boot = handshake->net->boot;
    int from = handshake->dials ? boot->rank : handshake->peer->rank;
    int to = handshake->dials ? handshake->peer->rank : boot->rank;

    return GDA_FAIL(status, "rank %d (on %s) cannot connect to rank %d (on %s): %s", from,
                    gda_host_name(boot, from), to, gda_host_name(boot, to), gda_last_error());
}

/* Takes the peer from HANDSHAKING to CONNECTED or FAILED. It begins and ends under the lock. */
static void shake_hands(struct gda_handshake *handshake)
{
    struct gda_connector *connector = handshake->net->connector;

    pthread_mutex_unlock(&connector->lock);
    gda_status status = try_transports(handshake);
    gda_close(&handshake->fd);
    pthread_mutex_lock(&connector->lock);
    if (status != GDA_OK) {
        handshake->peer->failure = name_both(handshake, status);
        free(handshake->peer->cause);
        handshake->peer->cause = strdup(gda_last_error());
    }
    gda_close(&handshake->arrived);
    handshake->peer->handshake = NULL;
    handshake->peer->established |= status == GDA_OK;
    handshake->peer->state = handshake->peer->established ? GDA_PEER_CONNECTED : GDA_PEER_FAILED;
    pthread_cond_broadcast(&connector->changed);
}

struct gda_handshake gda_handshake_with(struct gda_net *net, struct gda_net_peer *peer)
{
    uint64_t timeout =
        peer->established ? REPAIR_TIME : net->boot->peer_info[net->boot->rank].timeout;
    return (struct gda_handshake){
        net, peer, -1, -1, .repairs = peer->established, .deadline = gda_deadline(timeout)};
}

/* It makes no GPU call, since one could wait for a kernel that is waiting for the caller. */
static void *answer_call(void *argument)
{
    struct gda_handshake *handshake = argument;
    struct gda_connector *connector = handshake->net->connector;

    pthread_mutex_lock(&connector->lock);
    shake_hands(handshake);
    free(handshake);
    connector->threads--;
    pthread_mutex_unlock(&connector->lock);
    return NULL;
}

/* Under the lock, for which the new thread waits. It takes the descriptor, or returns NULL. */
static struct gda_handshake *start_handshake(struct gda_connector *connector,
                                             struct gda_net_peer *peer, int index_there, int *fd)
{
    struct gda_handshake *handshake = malloc(sizeof *handshake);

    if (!handshake)
        return NULL;
    *handshake = gda_handshake_with(connector->net, peer);
    handshake->fd = *fd;
    if (gda_thread_start(answer_call, handshake, NULL) != GDA_OK) {
        free(handshake);
        return NULL;
    }
    *fd = -1;
    connector->threads++;
    if (!peer->established)
        peer->index_there = index_there;
    peer->handshake = handshake;
    peer->state = GDA_PEER_HANDSHAKING;
    return handshake;
}

/* Without a thread, the descriptor is left, and closing it fails the other end's handshake. */
void gda_connector_relay(struct gda_net *net, struct gda_net_peer *peer, int index_there, int *fd)
{
    pthread_mutex_lock(&net->connector->lock);
    struct gda_handshake *handshake = start_handshake(net->connector, peer, index_there, fd);
    if (handshake) {
        handshake->relayed = true;
        handshake->dials = net->boot->rank > peer->rank;
    }
    pthread_mutex_unlock(&net->connector->lock);
}

static void take_call(struct gda_acceptor *acceptor, int fd, const struct gda_hello *hello,
                      enum gda_answer answer)
{
    struct gda_connector *connector = (struct gda_connector *)acceptor;
    const struct gda_net *net = connector->net;
    struct gda_net_peer *peer = gda_peer_of(net, hello->rank);

    pthread_mutex_lock(&connector->lock);
    /* Any answer would have the caller wait for a handshake that has already failed. */
    if (peer && connector->contacts && gda_has_handshake(net, peer) &&
        peer->state != GDA_PEER_FAILED) {
        bool adds = hello->purpose == GDA_TO_ADD_SOCKET;
        bool yields = peer->established == (hello->purpose == GDA_TO_REPAIR) &&
                      (peer->state == GDA_PEER_DIALING ? hello->rank > net->boot->rank
                                                       : peer->state != GDA_PEER_HANDSHAKING);
        bool awaited = peer->handshake && peer->handshake->arrived < 0;
        if (answer == GDA_ACCEPTED && !(adds ? awaited : yields))
            answer = GDA_CROSSED;
        if (answer == GDA_ACCEPTED && !adds) {
            /* Without the means to answer, it hangs up, and the caller tries again. If the answer
             * fails, so does the handshake. */
            if (start_handshake(connector, peer, hello->index, &fd))
                gda_hello_send(net, peer, peer->handshake->fd,
                               (struct gda_hello){.answer = GDA_ACCEPTED});
        } else if (gda_hello_send(net, peer, fd, (struct gda_hello){.answer = (uint8_t)answer}) &&
                   answer == GDA_ACCEPTED) {
            peer->handshake->arrived = fd;
            fd = -1;
        }
    }
    pthread_mutex_unlock(&connector->lock);
    gda_close(&fd);
}

/* It begins and ends under the lock. Success only says that the peer's state tells the rest. */
static gda_status dial(struct gda_handshake *handshake)
{
    struct gda_connector *connector = handshake->net->connector;
    struct gda_net_peer *peer = handshake->peer;

    peer->state = GDA_PEER_DIALING;
    pthread_mutex_unlock(&connector->lock);
    gda_status status = gda_handshake_dial(handshake, 0, &handshake->fd);
    pthread_mutex_lock(&connector->lock);
    if (peer->state != GDA_PEER_DIALING) {
        gda_close(&handshake->fd);
        return GDA_OK;
    }
    peer->state = status == GDA_OK ? GDA_PEER_HANDSHAKING : GDA_PEER_IDLE;
    if (status == GDA_OK)
        shake_hands(handshake);
    else if (status == GDA_PENDING)
        gda_cond_wait(&connector->changed, &connector->lock, gda_deadline(REDIAL));
    return status == GDA_PENDING ? GDA_OK : status;
}

gda_status gda_connector_call(struct gda_handshake *handshake)
{
    struct gda_connector *connector = handshake->net->connector;
    const struct gda_net_peer *peer = handshake->peer;
    gda_status status = GDA_OK;

    handshake->dials = true;
    while (status == GDA_OK && peer->state < GDA_PEER_CONNECTED &&
           peer->established == handshake->repairs) {
        status = gda_handshake_may_wait(handshake);
        if (status == GDA_OK && peer->state == GDA_PEER_IDLE)
            status = dial(handshake);
        else if (status == GDA_OK)
            gda_cond_wait(&connector->changed, &connector->lock, gda_deadline(REDIAL));
    }
    if (status != GDA_OK)
        return name_both(handshake, status);
    return peer->state == GDA_PEER_FAILED
               ? gda_fail(peer->failure, "%s", peer->cause ? peer->cause : "out of host memory")
               : GDA_OK;
}

static gda_status connect_peer(struct gda_net *net, struct gda_net_peer *peer)
{
    pthread_mutex_lock(&net->connector->lock);
    struct gda_handshake handshake = gda_handshake_with(net, peer);
    pthread_mutex_unlock(&net->connector->lock);
    gda_status status = gda_contact_await(&handshake);
    if (status != GDA_OK) {
        handshake.dials = true;
        return name_both(&handshake, status);
    }
    pthread_mutex_lock(&net->connector->lock);
    status = peer->established ? GDA_OK : gda_connector_call(&handshake);
    pthread_mutex_unlock(&net->connector->lock);
    return status;
}

static gda_status prepare_peer(struct gda_net *net, struct gda_net_peer *peer)
{
    gda_status status = GDA_OK;

    pthread_mutex_lock(&net->connector->preparing);
    if (!peer->ready) {
        if (peer->transport->prepare)
            status = peer->transport->prepare(*peer->shared, peer);
        if (status == GDA_OK && net->update_tables)
            status = net->update_tables(net->tables_owner, peer);
        /* Pairs with the acquire in gda_peer_ready. */
        __atomic_store_n(&peer->ready, status == GDA_OK, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&net->connector->preparing);
    return status;
}

/* The peers that one call connects. */
struct batch {
    struct gda_net *net;
    const int *ranks;
    size_t count, first;
    bool with_team;
    size_t taken;       /* atomic */
    gda_status failure; /* atomic; whoever sets it writes the cause */
    char cause[GDA_ERROR_TEXT];
};

/* NULL if there is nothing to do for it. */
static struct gda_net_peer *needy_peer(const struct batch *batch, size_t i)
{
    struct gda_net_peer *peer = gda_peer_of(batch->net, batch->ranks[i]);
    bool needed = !gda_peer_ready(peer) || (batch->with_team && peer->local_index >= 0);

    return needed && gda_has_handshake(batch->net, peer) ? peer : NULL;
}

/* A peer that hangs up has often failed, and its reason is on its way. Where ranks are independent,
 * that fails only the call. */
static gda_status give_up(struct gda_net *net, struct gda_net_peer *peer, gda_status status)
{
    struct gda_control *control = net->control;
    bool gone = status == GDA_ERR_ABORTED;

    for (uint64_t end = gda_deadline(ROOT_CAUSE_TIME);
         gone && !gda_fault(control) && !gda_has_gone(control, peer->rank) && gda_now() < end;)
        gda_sleep(GDA_MILLISECOND);
    if (gda_fault(control))
        return gda_fault_status(control);
    if (gone && net->boot->options.independent) {
        gda_fault_lose(control, peer->rank, gda_last_error(), GDA_BY_TRANSPORT);
        pthread_mutex_lock(&control->lock);
        gda_gone_explain(control, peer->rank);
        pthread_mutex_unlock(&control->lock);
        return status;
    }
    gda_fault_raise_own(control, status, GDA_FUNC_TRANSPORT, gda_last_error());
    return gda_fault_status(control);
}

/* The GPU calls are made here, and not on the caller's thread, which may be capturing a graph. */
static void *connect_batch(void *argument)
{
    struct batch *batch = argument;
    struct gda_net *net = batch->net;
    gda_status status = net->device->backend->bind_thread(net->device->gpu);

    while (status == GDA_OK && __atomic_load_n(&batch->failure, __ATOMIC_RELAXED) == GDA_OK) {
        size_t i = __atomic_fetch_add(&batch->taken, 1, __ATOMIC_RELAXED);
        if (i >= batch->count)
            break;
        struct gda_net_peer *peer = needy_peer(batch, (batch->first + i) % batch->count);
        if (peer)
            status = connect_peer(net, peer);
        if (peer && status == GDA_OK)
            status = prepare_peer(net, peer);
        if (peer && status != GDA_OK && net->in_use)
            status = give_up(net, peer, status);
    }
    if (status != GDA_OK &&
        __atomic_compare_exchange_n(&batch->failure, &(gda_status){GDA_OK}, status, false,
                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        snprintf(batch->cause, sizeof batch->cause, "%s", gda_last_error());
    return NULL;
}

static gda_status run_batch(struct batch *batch)
{
    pthread_t threads[DIALERS];
    unsigned wanted = 0, started = 0;
    gda_status status = GDA_OK;

    for (size_t i = 0; i < batch->count && wanted < DIALERS; i++)
        wanted += needy_peer(batch, i) != NULL;
    if (!wanted)
        return GDA_OK;
    /* One request for all. If it fails, so does each peer's own, which then reports that. */
    (void)gda_contacts_fetch(batch->net, batch->ranks, batch->count);
    /* Each rank starts elsewhere, or all would call the same peer at once. */
    batch->first = (size_t)batch->net->boot->rank + 1;
    bool here = wanted == 1 && batch->net->device->gpu < 0;
    if (here)
        connect_batch(batch);
    while (!here && started < wanted &&
           (status = gda_thread_start(connect_batch, batch, &threads[started])) == GDA_OK)
        started++;
    for (unsigned i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    if (!here && !started)
        return status;
    return batch->failure == GDA_OK ? GDA_OK : gda_fail(batch->failure, "%s", batch->cause);
}

/* The peers that have launched the same call would otherwise wait for this rank. */
static gda_status fail_if_gone(struct gda_net *net, gda_status status)
{
    if (status == GDA_ERR_ABORTED && net->in_use)
        gda_fault_raise_own(net->control, status, GDA_FUNC_TRANSPORT, gda_last_error());
    return status;
}

static gda_status connect_ranks(struct gda_net *net, const int *ranks, size_t count)
{
    bool ready = true;

    gda_use_engine(net->control);
    for (size_t i = 0; i < count; i++) {
        if (!gda_is_peer(net->boot, ranks[i]))
            return gda_fail(GDA_ERR_UNREACHABLE,
                            "rank %d is not connected: it is not among this communicator's peers",
                            ranks[i]);
        ready &= gda_peer_ready(gda_peer_of(net, ranks[i]));
    }
    return ready ? GDA_OK : run_batch(&(struct batch){net, ranks, .count = count});
}

gda_status gda_net_connect(struct gda_net *net, const int *ranks, size_t count)
{
    return fail_if_gone(net, connect_ranks(net, ranks, count));
}

gda_status gda_net_connect_one_sided(struct gda_net *net, int rank)
{
    return connect_ranks(net, &rank, 1);
}

gda_status gda_net_connect_all(struct gda_net *net)
{
    const struct gda_bootstrap *boot = net->boot;

    /* Pairs with the release below. */
    if (__atomic_load_n(&net->all_ready, __ATOMIC_ACQUIRE))
        return GDA_OK;
    gda_use_engine(net->control);
    struct batch batch = {net, boot->peers, .count = (size_t)boot->connected};
    GDA_TRY(fail_if_gone(net, run_batch(&batch)));
    __atomic_store_n(&net->all_ready, true, __ATOMIC_RELEASE);
    return GDA_OK;
}

/* The rank with this one's place in the next team, so that the teams form a ring on each rail. */
static int next_on_rail(const struct gda_bootstrap *boot)
{
    int team = (boot->team_of[boot->rank] + 1) % boot->teams, found = boot->rank;

    for (int rank = 0, member = 0; rank < boot->size && member <= boot->member; rank++) {
        if (boot->team_of[rank] == team) {
            found = rank;
            member++;
        }
    }
    return found;
}

gda_status gda_net_connect_set(struct gda_net *net, enum gda_peer_set set)
{
    const struct gda_bootstrap *boot = net->boot;

    if (set == GDA_FIRST_PEERS)
        return boot->complete && !boot->forwards
                   ? gda_net_connect(net, &(int){next_on_rail(boot)}, 1)
                   : gda_net_connect_all(net);
    bool all = set == GDA_ALL_PEERS;
    return run_batch(&(struct batch){net, all ? boot->peers : boot->local_ranks,
                                     (size_t)(all ? boot->connected : boot->local_count),
                                     .with_team = true});
}

static gda_status start_listening(struct gda_connector *connector)
{
    const struct gda_net *net = connector->net;
    const gda_comm_options *options = &net->boot->options;
    bool any = false, one_host = true;

    for (int i = 0; (one_host || !any) && i < net->boot->connected; i++) {
        struct gda_net_peer spare;
        const struct gda_net_peer *peer = gda_net_peek_peer(net, i, &spare);
        any |= gda_has_handshake(net, peer);
        one_host &= gda_on_this_host(net, peer);
    }
    if (!any)
        return GDA_OK;
    gda_reserve_descriptors(gda_endpoint_count(net->boot));
    GDA_TRY(gda_random(connector->own.secret, sizeof connector->own.secret));
    GDA_TRY(gda_random(connector->own.reply, sizeof connector->own.reply));
    GDA_TRY(gda_tcp_addresses(options->interface, &connector->own));
    struct gda_listen_options where = {options->first_port, options->last_port,
                                       .loopback_only = one_host && connector->own.has_loopback};
    return gda_acceptor_open(&connector->acceptor, where, &connector->own.port);
}

gda_status gda_connector_open(struct gda_net *net, gda_status mine)
{
    struct gda_connector *connector = net->connector = calloc(1, sizeof *connector);

    if (!connector)
        return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_out_of_memory());
    connector->acceptor = (struct gda_acceptor){connector->own.secret, .take = take_call};
    connector->net = net;
    pthread_mutex_init(&connector->lock, NULL);
    pthread_mutex_init(&connector->preparing, NULL);
    gda_cond_init(&connector->changed);
    return gda_contacts_share(net, mine == GDA_OK ? start_listening(connector) : mine);
}

void gda_connector_wait(struct gda_net *net)
{
    struct gda_connector *connector = net->connector;

    pthread_mutex_lock(&connector->lock);
    while (connector->threads)
        pthread_cond_wait(&connector->changed, &connector->lock);
    pthread_mutex_unlock(&connector->lock);
}

void gda_connector_close(struct gda_net *net)
{
    struct gda_connector *connector = net->connector;

    if (!connector)
        return;
    gda_acceptor_close(&connector->acceptor);
    __atomic_store_n(&connector->closing, true, __ATOMIC_RELAXED);
    gda_connector_wait(net);
    pthread_cond_destroy(&connector->changed);
    pthread_mutex_destroy(&connector->preparing);
    pthread_mutex_destroy(&connector->lock);
    gda_sparse_free(connector->contacts);
    free(connector);
    net->connector = NULL;
}

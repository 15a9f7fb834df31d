/* The transport's table, and the choice between direct, verbs and neither. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/net/rdma/qp.h"

/* The most that all of a communicator's queue pairs together wait for addresses to resolve. */
#define RETRY_BUDGET (30 * GDA_SECOND)

/* All that every rank learns of every other's NICs. Peers swap the rest when they connect. */
struct rdma_summary {
    uint8_t nics;
    bool on_gpu, direct, atomics;
};

static void rdma_close(void *state)
{
    struct rdma *rdma = state;

    GDA_EACH_PEER (base, rdma->net) {
        struct rdma_peer *peer = rdma_peer_of(rdma, base);
        if (peer->rdma)
            rdma_disconnect(peer);
        if (peer != rdma->self)
            free(peer->info);
    }
    gda_pinned_free(rdma->device->backend, &rdma->exported);
    rdma_direct_close(rdma);
    rdma_nics_close(rdma);
    pthread_mutex_destroy(&rdma->making);
    free(rdma->summaries);
    gda_sparse_free(rdma);
}

static void note_why(struct rdma *rdma)
{
    snprintf(rdma->why, sizeof rdma->why, "%s", gda_last_error());
}

static gda_status open_signals_on_gpu(struct rdma *rdma)
{
    GDA_TRY(rdma_signals_open(rdma, GDA_MEMORY_GPU));
    return rdma_connect_self(rdma);
}

/* Nothing orders two routes to a GPU, so windows will take the one that the signals have taken. */
static gda_status reach_gpu(struct rdma *rdma)
{
    if (rdma->boot->options.gpudirect == GDA_SWITCH_OFF)
        return gda_fail(GDA_ERR_UNSUPPORTED, "gpudirect is off");
    rdma->data_direct = rdma_nics_have_data_direct(rdma);
    gda_status status = open_signals_on_gpu(rdma);
    if (status == GDA_OK || !rdma->data_direct)
        return status;
    note_why(rdma);
    rdma->data_direct = false;
    GDA_TRY(open_signals_on_gpu(rdma));
    RDMA_NOTE(rdma, "it does without Data Direct: %s", rdma->why);
    *rdma->why = '\0';
    return GDA_OK;
}

/* GPU memory can register and still be out of a NIC's reach. Data is then staged on the host. */
static gda_status open_signals(struct rdma *rdma)
{
    if (rdma->device->gpu >= 0) {
        if (reach_gpu(rdma) == GDA_OK)
            return GDA_OK;
        note_why(rdma);
        gda_note_path(rdma->boot, GDA_PATH_VERBS, "it stages GPU data in host memory: %s",
                      rdma->why);
    }
    GDA_TRY(rdma_signals_open(rdma, GDA_MEMORY_HOST));
    /* On host memory only accumulates need that. */
    if (rdma_connect_self(rdma) != GDA_OK)
        RDMA_NOTE(rdma, "engines perform the accumulates, since a NIC cannot reach itself: %s",
                  gda_last_error());
    return GDA_OK;
}

/* Only a bad setting is an error. Any other failure goes in `why`, and rules a path out. */
static gda_status open_locally(struct rdma *rdma, bool direct, struct rdma_summary *summary)
{
    struct rdma_info *info = &rdma->info;
    struct rdma_gid_filter filter;

    GDA_TRY(rdma_gid_parse(rdma->boot->options.gid, &filter));

    gda_status status = rdma_nics_open(rdma, &filter);
    if (status == GDA_OK)
        status = open_signals(rdma);
    if (status == GDA_OK && !*rdma->why && direct && gda_fails_over(rdma->boot))
        status = gda_fail(GDA_ERR_UNSUPPORTED,
                          "failover is on, and kernels cannot post again what a NIC has lost");
    else if (status == GDA_OK && !*rdma->why && direct)
        status = rdma_direct_open(rdma);
    else if (status != GDA_OK)
        info->nics = 0;
    if (status != GDA_OK)
        note_why(rdma);
    *summary = (struct rdma_summary){(uint8_t)info->nics, info->on_gpu, direct && !*rdma->why,
                                     info->nics && rdma->self->qps && info->ports[0].atomics};
    return status == GDA_ERR_INVALID ? status : GDA_OK;
}

/* Collective. `lacking` ranks cannot use the path. Those that can are told the lowest one's reason.
 */
static gda_status share_reason(struct rdma *rdma, gda_path path, int lacking, bool lacks)
{
    struct gda_bootstrap *boot = rdma->boot;

    if (!lacking)
        return GDA_OK;
    if (lacks)
        gda_skip_path(boot, path, "rank %d: %s", boot->rank, rdma->why);
    if (lacking == boot->size)
        return GDA_OK;
    gda_status status = gda_agree_on(
        boot, GDA_STEP_CONNECT, lacks ? gda_fail(GDA_ERR_UNSUPPORTED, "%s", rdma->why) : GDA_OK);
    if (status != GDA_ERR_UNSUPPORTED || boot->exchange_broken)
        return status;
    gda_skip_path(boot, path, "%s", gda_last_error());
    return GDA_OK;
}

static const struct rdma_summary *summary_of(const struct rdma *rdma, int rank)
{
    return &rdma->summaries[rdma->summary_count > 1 ? rank : 0];
}

/* Both ends of a pair come to the same answer. */
static gda_path rdma_expect(const void *state, struct gda_net_peer *base)
{
    const struct rdma *rdma = state;
    const struct rdma_summary *theirs = summary_of(rdma, base->rank);
    bool remote_allowed = rdma->queues || rdma->boot->options.paths & GDA_PATH_VERBS;

    if (!rdma->info.nics || !theirs->nics || (base->path != GDA_PATH_MAPPED && !remote_allowed) ||
        (base == rdma->net->own_peer && rdma->atomic_domain == GDA_ATOMICS_ENGINE))
        return GDA_PATH_NONE;
    if (base->path != GDA_PATH_MAPPED) {
        size_t first =
            (size_t)gda_peer_index(rdma->boot, base->rank) * rdma->boot->channels * GDA_NET_SIGNALS;
        base->signals = (uint64_t *)rdma->signals_device_ptr + first;
        base->host_signals = (uint64_t *)rdma->signals.base + first;
        base->signals_on_gpu = rdma->info.on_gpu;
        base->reaches_gpu = rdma->info.on_gpu && theirs->on_gpu;
    }
    return rdma->queues ? GDA_PATH_DIRECT : GDA_PATH_VERBS;
}

/* Returns whether it serves any peer, known or not. */
static bool claim_peers(struct rdma *rdma)
{
    struct gda_net *net = rdma->net;
    bool any = false;

    GDA_EACH_PEER (base, net) {
        gda_path path = base->transport ? GDA_PATH_NONE : rdma_expect(rdma, base);
        if (path == GDA_PATH_NONE)
            continue;
        any = true;
        gda_net_claim(net, base, path);
        if (base == net->own_peer)
            rdma_adopt(rdma->self);
    }
    for (int i = 0; !any && rdma->info.nics && i < rdma->boot->connected; i++)
        any = !gda_peer_is_known(net, i) &&
              rdma_expect(rdma, &(struct gda_net_peer){.rank = rdma->boot->peers[i]}) !=
                  GDA_PATH_NONE;
    return any;
}

static gda_status choose_paths(struct rdma *rdma, bool direct, bool *unused)
{
    const struct rdma_summary *all = rdma->summaries, *own = summary_of(rdma, rdma->boot->rank);
    int each = rdma->boot->size / rdma->summary_count; /* the ranks for which one stands */
    int without_nics = 0, without_direct = 0;
    bool atomics = !gda_fails_over(rdma->boot); /* one that is lost may or may not have happened */

    for (const struct rdma_summary *one = all; one < all + rdma->summary_count; one++) {
        without_nics += one->nics ? 0 : each;
        without_direct += one->direct ? 0 : each;
        atomics &= one->atomics;
        rdma->most_nics = MAX(rdma->most_nics, MIN(one->nics, GDA_MAX_NICS));
    }
    if (direct)
        GDA_TRY(share_reason(rdma, GDA_PATH_DIRECT, without_direct, !own->direct));
    GDA_TRY(share_reason(rdma, GDA_PATH_VERBS, without_nics, !own->nics));
    if (without_direct)
        rdma_direct_close(rdma);
    rdma->atomic_domain = !atomics              ? GDA_ATOMICS_ENGINE
                          : rdma->most_nics > 1 ? GDA_ATOMICS_FIRST_CHANNEL
                                                : GDA_ATOMICS_NIC;
    *unused = !claim_peers(rdma);
    return without_nics == rdma->boot->size
               ? GDA_OK
               : gda_agree_if(rdma->boot, GDA_STEP_CONNECT, GDA_OK, unused);
}

struct rdma_peer *rdma_peer_open(struct rdma *rdma, struct gda_net_peer *base)
{
    struct rdma_peer *peer = rdma_peer_of(rdma, base);

    peer->rdma = rdma;
    peer->base = base;
    peer->number = (unsigned)(peer - rdma->peers);
    return peer;
}

static void initialise(struct rdma *rdma, struct gda_net *net)
{
    rdma->net = net;
    rdma->boot = net->boot;
    rdma->device = net->device;
    rdma->timeout = net->boot->timeout;
    rdma->retry_budget = (int64_t)MIN(rdma->timeout / 4, RETRY_BUDGET);
    rdma->mtu = IBV_MTU_4096;
    rdma->endpoints = gda_endpoint_count(net->boot);
    pthread_mutex_init(&rdma->making, NULL);
    rdma->self = rdma_peer_open(rdma, net->own_peer);
    rdma->self->info = &rdma->info;
    net->own_peer->index_there = (int)rdma->self->number;
}

static gda_status rdma_open(struct gda_net *net, void **state)
{
    size_t count = (size_t)net->boot->connected;
    struct rdma *rdma = *state = gda_sparse_alloc(1, sizeof *rdma + count * sizeof *rdma->peers);
    struct rdma_summary own = {0};
    bool all_served = true, unused = true;

    if (!rdma)
        return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_out_of_memory());
    initialise(rdma, net);
    for (int i = 0; all_served && i < net->boot->connected; i++)
        all_served = gda_peer_is_known(net, i) && net->peers[i].path != GDA_PATH_NONE;
    if (!net->boot->complete) /* or it is the same on all ranks */
        GDA_TRY(gda_agree_if(net->boot, GDA_STEP_CONNECT, GDA_OK, &all_served));

    /* A team's proxy fallbacks go through the engine, and need no raw queues. */
    bool direct = !all_served && net->boot->options.paths & GDA_PATH_DIRECT;
    GDA_TRY(gda_bootstrap_gather_alike(net->boot, GDA_STEP_CONNECT,
                                       open_locally(rdma, direct, &own), &own, sizeof own,
                                       &rdma->summaries, &rdma->summary_count));
    gda_status status = choose_paths(rdma, direct, &unused);
    /* A rank without NICs stays while others use theirs, to take its part in making windows. */
    if (status == GDA_OK && unused) {
        rdma_close(rdma);
        *state = NULL;
    }
    return status;
}

const struct gda_transport gda_rdma_transport = {
    .open = rdma_open,
    .expect = rdma_expect,
    .post = rdma_post,
    .close = rdma_close,
    .connect = rdma_connect,
    .repair = rdma_repair,
    .prepare = rdma_prepare,
    .progress = rdma_progress,
    .send_fault = rdma_send_fault,
    .add_window = rdma_add_window,
    .remove_window = rdma_remove_window,
    .add_empty_windows = rdma_add_empty_windows,
    .set_own_part = rdma_set_own_part,
    .set_peer_part = rdma_set_peer_part,
    .count = rdma_direct_count,
};

/* The transport's table, and the choice between direct, verbs and neither. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/net/rdma/qp.h"

/* The most that all of a communicator's queue pairs together wait for addresses to resolve. */
#define RETRY_BUDGET (30 * GDA_SECOND)

/* All that every rank learns of every other's NICs. Peers swap the rest when they connect. */
struct summary {
    uint8_t nics;
    bool on_gpu, direct, atomics;
};

static void rdma_close(void *state)
{
    struct rdma *rdma = state;

    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++) {
        rdma_disconnect(peer);
        if (peer != rdma->self)
            free(peer->info);
    }
    gda_pinned_free(rdma->device->backend, &rdma->exported);
    rdma_direct_close(rdma);
    rdma_nics_close(rdma);
    pthread_mutex_destroy(&rdma->making);
    free(rdma);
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
static gda_status open_locally(struct rdma *rdma, bool direct, struct summary *summary)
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
    *summary = (struct summary){(uint8_t)info->nics, info->on_gpu, direct && !*rdma->why,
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

static gda_status claim(struct rdma_peer *peer, const struct summary *theirs)
{
    struct rdma *rdma = peer->rdma;
    struct gda_net_peer *base = peer->base;

    GDA_TRY(gda_net_claim(rdma->net, base, rdma->queues ? GDA_PATH_DIRECT : GDA_PATH_VERBS));
    if (base->path != GDA_PATH_MAPPED) {
        size_t first = (size_t)gda_endpoint_number(rdma->net, base, 0) * GDA_NET_SIGNALS;
        base->signals = (uint64_t *)rdma->signals_device_ptr + first;
        base->host_signals = (uint64_t *)rdma->signals.base + first;
        base->signals_on_gpu = rdma->info.on_gpu;
        base->reaches_gpu = rdma->info.on_gpu && theirs->on_gpu;
    }
    return GDA_OK;
}

/* Both ends of a pair come to the same answer. */
static gda_status claim_peers(struct rdma *rdma, const struct summary *all, bool *unused)
{
    bool remote_allowed = rdma->queues || rdma->boot->options.paths & GDA_PATH_VERBS;

    for (struct rdma_peer *peer = rdma->peers; rdma->info.nics && peer < rdma->end; peer++) {
        const struct summary *theirs = &all[peer->base->rank];
        if (peer->base->transport || !theirs->nics ||
            (peer->base->path != GDA_PATH_MAPPED && !remote_allowed) ||
            (peer == rdma->self && rdma->atomic_domain == GDA_ATOMICS_ENGINE))
            continue;
        *unused = false;
        GDA_TRY(claim(peer, theirs));
        if (peer == rdma->self)
            rdma_adopt(peer);
    }
    return GDA_OK;
}

static gda_status choose_paths(struct rdma *rdma, const struct summary *all, bool direct,
                               bool *unused)
{
    const struct summary *own = &all[rdma->boot->rank];
    int without_nics = 0, without_direct = 0;
    bool atomics = !gda_fails_over(rdma->boot); /* one that is lost may or may not have happened */

    for (const struct summary *one = all; one < all + rdma->boot->size; one++) {
        without_nics += !one->nics;
        without_direct += !one->direct;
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
    return gda_agree_if(rdma->boot, GDA_STEP_CONNECT, claim_peers(rdma, all, unused), unused);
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
    rdma->end = rdma->peers + net->boot->connected;
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++) {
        unsigned number = (unsigned)(peer - rdma->peers);
        *peer = (struct rdma_peer){rdma, &net->peers[number], .number = number};
    }
    rdma->self = rdma->peers + (net->own_peer - net->peers);
    rdma->self->info = &rdma->info;
    net->own_peer->index_there = (int)rdma->self->number;
}

static gda_status rdma_open(struct gda_net *net, void **state)
{
    size_t count = (size_t)net->boot->connected;
    struct rdma *rdma = *state = calloc(1, sizeof *rdma + count * sizeof *rdma->peers);
    struct summary own = {0}, *all = NULL;
    bool all_served = true, unused = true;

    if (!rdma)
        return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_out_of_memory());
    initialise(rdma, net);
    for (size_t i = 0; i < count; i++)
        all_served &= net->peers[i].path != GDA_PATH_NONE;
    GDA_TRY(gda_agree_if(net->boot, GDA_STEP_CONNECT, GDA_OK, &all_served));

    /* A team's proxy fallbacks go through the engine, and need no raw queues. */
    bool direct = !all_served && net->boot->options.paths & GDA_PATH_DIRECT;
    GDA_TRY(gda_bootstrap_gather(net->boot, GDA_STEP_CONNECT, open_locally(rdma, direct, &own),
                                 &own, sizeof own, &all));
    gda_status status = choose_paths(rdma, all, direct, &unused);
    free(all);
    /* A rank without NICs stays while others use theirs, to take its part in making windows. */
    if (status == GDA_OK && unused) {
        rdma_close(rdma);
        *state = NULL;
    }
    return status;
}

const struct gda_transport gda_rdma_transport = {
    .open = rdma_open,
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

/* The transport's table, and the choice between direct, verbs and neither. */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/net/rdma/qp.h"

static void rdma_close(void *state)
{
    struct rdma *rdma = state;

    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        rdma_disconnect(peer);
    rdma_direct_close(rdma);
    rdma_nics_close(rdma);
    free(rdma->qps);
    free(rdma->peer_info);
    free(rdma);
}

/* Only a bad setting is an error. Any other failure goes in the info, and rules the path out. */
static gda_status write_info(struct rdma *rdma, bool direct)
{
    struct rdma_info *info = &rdma->info;
    struct rdma_gid_filter filter;

    GDA_TRY(rdma_gid_parse(rdma->boot->options.gid, &filter));

    gda_status status = rdma_nics_open(rdma, &filter);
    if (status == GDA_OK && !*info->why && direct)
        status = rdma_direct_open(rdma);
    else if (status != GDA_OK)
        info->nics = 0;
    if (status != GDA_OK)
        snprintf(info->why, sizeof info->why, "%s", gda_last_error());
    info->direct = direct && !*info->why;
    return status == GDA_ERR_INVALID ? status : GDA_OK;
}

static gda_status claim(struct rdma_peer *peer, gda_path path)
{
    struct rdma *rdma = peer->rdma;
    struct gda_net_peer *base = peer->base;

    GDA_TRY(gda_net_claim(rdma->net, base, path));
    for (unsigned channel = 0; channel < base->channels; channel++) {
        struct rdma_qp *qp = &peer->qps[channel];
        qp->endpoint = &base->endpoints[channel];
        qp->endpoint->state = qp;
        if (rdma->info.ports[qp->nic].atomics && peer->info->ports[qp->their_nic].atomics)
            continue;
        qp->totals = calloc(GDA_NET_SIGNALS, sizeof *qp->totals);
        if (!qp->totals)
            return gda_out_of_memory();
    }
    if (base->path != GDA_PATH_MAPPED) {
        size_t first = (size_t)gda_endpoint_number(rdma->net, base, 0) * GDA_NET_SIGNALS;
        base->signals = (uint64_t *)rdma->signals_device_ptr + first;
        base->host_signals = (uint64_t *)rdma->signals.base + first;
        base->signals_on_gpu = rdma->info.on_gpu;
        base->reaches_gpu = rdma->info.on_gpu && peer->info->on_gpu;
    }
    return rdma_stream_open(peer->stream);
}

/* A NIC can add for a window only if all writers come through it, the owner included. */
static gda_status choose_atomic_domain(struct rdma *rdma)
{
    bool adds = rdma->info.nics && rdma->info.ports[0].atomics, single = true;

    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        adds &= peer->qps != NULL;
    for (int rank = 0; rank < rdma->boot->size; rank++)
        single &= rdma->peer_info[rank].nics == 1;
    GDA_TRY(gda_agree_if(rdma->boot, GDA_STEP_CONNECT, GDA_OK, &adds));
    rdma->atomic_domain = !adds    ? GDA_ATOMICS_ENGINE
                          : single ? GDA_ATOMICS_NIC
                                   : GDA_ATOMICS_FIRST_CHANNEL;
    return GDA_OK;
}

static gda_status claim_peers(struct rdma *rdma, bool direct, bool *unused)
{
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++) {
        if (!peer->qps || (peer == rdma->self && rdma->atomic_domain == GDA_ATOMICS_ENGINE))
            continue;
        if (rdma->info.unordered && !rdma->self->qps)
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s cannot reach itself, which this GPU needs",
                            rdma->nics[0].name);
        *unused = false;
        GDA_TRY(claim(peer, direct ? GDA_PATH_DIRECT : GDA_PATH_VERBS));
    }
    return GDA_OK;
}

static gda_status open_peers(struct rdma *rdma, bool direct, bool *unused)
{
    bool equipped = false;

    for (int rank = 0; rank < rdma->boot->size; rank++) {
        struct rdma_info *info = &rdma->peer_info[rank];
        info->why[sizeof info->why - 1] = '\0';
        if (direct && !info->direct)
            gda_skip_path(rdma->boot, GDA_PATH_DIRECT, "rank %d: %s", rank, info->why);
        direct &= info->direct;
        equipped |= info->nics != 0;
    }
    if (!equipped) {
        gda_skip_path(rdma->boot, GDA_PATH_VERBS, "rank %d: %s", rdma->boot->rank, rdma->info.why);
        return GDA_OK;
    }
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        peer->info = &rdma->peer_info[peer->base->rank];
    if (!direct)
        rdma_direct_close(rdma);
    GDA_TRY(rdma_connect(rdma, &direct));
    GDA_TRY(choose_atomic_domain(rdma));
    return gda_agree_if(rdma->boot, GDA_STEP_CONNECT, claim_peers(rdma, direct, unused), unused);
}

static gda_status rdma_open(struct gda_net *net, void **state)
{
    unsigned count = (unsigned)net->boot->connected;
    struct rdma *rdma = *state = calloc(1, sizeof *rdma + count * sizeof *rdma->peers);
    bool all_served = true, unused = true;

    if (!rdma)
        return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_out_of_memory());
    rdma->net = net;
    rdma->boot = net->boot;
    rdma->device = net->device;
    rdma->endpoints = gda_endpoint_count(net->boot);
    rdma->self = rdma->peers + (net->own_peer - net->peers);
    rdma->end = rdma->peers + count;
    for (unsigned i = 0; i < count; i++) {
        rdma->peers[i] = (struct rdma_peer){rdma, &net->peers[i], &rdma->info, .number = i};
        all_served &= net->peers[i].path != GDA_PATH_NONE;
    }
    GDA_TRY(gda_agree_if(net->boot, GDA_STEP_CONNECT, GDA_OK, &all_served));

    /* A team's proxy fallbacks go through the engine, and need no raw queues. */
    bool direct = !all_served && net->boot->options.paths & GDA_PATH_DIRECT;
    GDA_TRY(gda_bootstrap_gather(net->boot, GDA_STEP_CONNECT, write_info(rdma, direct), &rdma->info,
                                 sizeof rdma->info, (void *)&rdma->peer_info));
    GDA_TRY(open_peers(rdma, direct, &unused));
    /* A rank without NICs stays while others use theirs, to take its part in making windows. */
    if (unused) {
        rdma_close(rdma);
        *state = NULL;
    }
    return GDA_OK;
}

const struct gda_transport gda_rdma_transport = {
    .open = rdma_open,
    .post = rdma_post,
    .progress = rdma_progress,
    .close = rdma_close,
    .send_fault = rdma_send_fault,
    .add_window = rdma_add_window,
    .remove_window = rdma_remove_window,
    .count = rdma_direct_count,
};

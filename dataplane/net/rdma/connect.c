/* Makes the queue pairs to every peer that RDMA may reach, and keeps those that answer. */
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/base/backoff.h"
#include "dataplane/net/rdma/qp.h"

#define DEEPEST 256U
#define SHALLOWEST 16U
/* Queue pairs get shallower once a NIC's would together hold more requests than this. */
#define MOST_REQUESTS 32767U
#define PROBE_TIME (20 * GDA_SECOND)
/* Just short of wrapping the 32 bits that a completion carries, so that every run tests that. */
#define FIRST_SERIAL (UINT32_MAX - UINT64_C(100))

static void skip_paths(struct rdma *rdma, const char *why)
{
    gda_skip_path(rdma->boot, GDA_PATH_VERBS, "%s", why);
    gda_skip_path(rdma->boot, GDA_PATH_DIRECT, "%s", why);
}

/* Both ends come to the same answer. */
static bool may_reach(const struct rdma_peer *peer)
{
    struct rdma *rdma = peer->rdma;
    const struct rdma_info *own = &rdma->info;
    bool remote = peer->base->path != GDA_PATH_MAPPED;

    if (peer->base->transport)
        return false;
    if (!own->nics || !peer->info->nics) {
        gda_fail(GDA_OK, "rank %d: %s", own->nics ? peer->base->rank : rdma->boot->rank,
                 own->nics ? peer->info->why : own->why);
        if (remote)
            skip_paths(rdma, gda_last_error());
        return false;
    }
    for (unsigned channel = 0; channel < (remote ? rdma->boot->channels : 1); channel++) {
        unsigned nic = rdma_nic_of(own, channel);
        if (rdma_common_family(&own->ports[nic],
                               &peer->info->ports[rdma_nic_of(peer->info, channel)]) ==
            RDMA_FAMILIES) {
            gda_fail(GDA_OK, "%s and the NIC of rank %d have no kind of link and address in common",
                     rdma->nics[nic].name, peer->base->rank);
            skip_paths(rdma, gda_last_error());
            return false;
        }
    }
    return true;
}

/* Not counting the stream. On the direct path, the spare ones let the probe test every NIC. */
static unsigned qps_for(const struct rdma_peer *peer, bool direct)
{
    const struct rdma *rdma = peer->rdma;

    if (peer->base->path == GDA_PATH_MAPPED)
        return peer == rdma->self ? rdma->info.nics : 1;
    if (direct)
        return MAX(rdma->info.nics, peer->info->nics);
    return rdma->boot->channels;
}

/* A stream needs room for more than a few frames only where it carries a GPU's data. */
static size_t stream_slot_bytes(const struct rdma_peer *peer)
{
    const struct rdma *rdma = peer->rdma;
    bool staged = rdma->device->gpu >= 0 && !(rdma->info.on_gpu && peer->info->on_gpu);

    return MIN(staged ? 65536U : 4096U, rdma_largest(peer, 0));
}

/* Gives the peer its range of the queue pairs, and returns the bytes that their slots need. */
static size_t lay_out(struct rdma_peer *peer, unsigned count)
{
    struct rdma *rdma = peer->rdma;
    size_t bytes = 0;

    peer->qps = rdma->qps + rdma->qp_count;
    peer->stream = peer->qps + count;
    rdma->qp_count += count + 1;
    for (struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++) {
        qp->peer = peer;
        qp->channel = qp == peer->stream ? 0 : (unsigned)(qp - peer->qps);
        qp->nic = rdma_nic_of(&rdma->info, qp->channel);
        qp->their_nic = rdma_nic_of(peer->info, qp->channel);
        qp->largest = rdma_largest(peer, qp->channel);
        qp->posted = qp->done = FIRST_SERIAL;
        qp->slot_bytes = qp == peer->stream ? stream_slot_bytes(peer) : sizeof(struct gda_message);
        bytes += qp->slot_bytes * 2 * RDMA_SLOTS;
    }
    return bytes;
}

/* After an error every request completes, signalled or not, so there is room for them all. */
static gda_status make_completion_queues(struct rdma *rdma)
{
    size_t qps[RDMA_MAX_NICS] = {0};

    for (size_t i = 0; i < rdma->qp_count; i++)
        qps[rdma->qps[i].nic]++;
    rdma->depth = DEEPEST;
    while (rdma->depth > SHALLOWEST && qps[0] * (rdma->depth + RDMA_SLOTS) > MOST_REQUESTS)
        rdma->depth /= 2;
    for (unsigned i = 0; i < rdma->info.nics; i++) {
        struct rdma_nic *nic = &rdma->nics[i];
        size_t entries = qps[i] * (rdma->depth + RDMA_SLOTS) + 1;
        if (entries > (size_t)nic->most_completions + 1)
            return gda_fail(GDA_ERR_UNSUPPORTED,
                            "%s cannot serve %zu queue pairs; use fewer channels", nic->name,
                            qps[i]);
        nic->completions =
            verbs.ibv_create_cq(nic->context, entries > 1 ? (int)entries - 1 : 1, NULL, NULL, 0);
        if (!nic->completions)
            return rdma_verb_failed(nic, 0, "make a completion queue");
        GDA_TRY(rdma_register_local(nic, &rdma->slots, &nic->slots));
    }
    return GDA_OK;
}

static gda_status make_qp(struct rdma_qp *qp)
{
    const struct rdma *rdma = qp->peer->rdma;
    const struct rdma_nic *nic = &rdma->nics[qp->nic];

    /* No verb tells how much a NIC takes inline. Signals and packets need 16 bytes. */
    for (unsigned bytes = RDMA_INLINE; !qp->handle && bytes >= 16; bytes /= 2) {
        struct ibv_qp_init_attr attributes = {
            .send_cq = nic->completions,
            .recv_cq = nic->completions,
            .cap = {rdma->depth, RDMA_SLOTS, 1, 1, bytes},
            .qp_type = IBV_QPT_RC,
        };
        qp->most_inline = bytes;
        qp->handle = verbs.ibv_create_qp(nic->domain, &attributes);
        if (!qp->handle && errno != EINVAL)
            break;
    }
    return qp->handle ? GDA_OK : rdma_verb_failed(nic, 0, "make a queue pair");
}

static gda_status make_qps(struct rdma *rdma, bool direct)
{
    size_t count = 0, bytes = 0;

    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        count += peer->wanted ? qps_for(peer, direct) + 1 : 0;
    if (!count)
        return GDA_OK;
    rdma->qps = calloc(count, sizeof *rdma->qps);
    if (!rdma->qps)
        return gda_out_of_memory();
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        bytes += peer->wanted ? lay_out(peer, qps_for(peer, direct)) : 0;
    GDA_TRY(gda_pinned_alloc(&gda_host_backend, bytes, &rdma->slots, &(void *){0}));
    GDA_TRY(make_completion_queues(rdma));

    char *slots = rdma->slots.base;
    for (struct rdma_qp *qp = rdma->qps; qp < rdma->qps + count; qp++) {
        qp->slots = slots;
        slots += qp->slot_bytes * 2 * RDMA_SLOTS;
        GDA_TRY(make_qp(qp));
    }
    return GDA_OK;
}

void rdma_disconnect(struct rdma_peer *peer)
{
    for (struct rdma_qp *qp = peer->qps; qp && qp <= peer->stream; qp++) {
        free(qp->framer);
        free(qp->totals);
        if (qp->handle)
            verbs.ibv_destroy_qp(qp->handle);
        *qp = (struct rdma_qp){0};
    }
    peer->qps = peer->stream = NULL;
    if (peer != peer->rdma->self)
        rdma_queues_destroy(peer);
}

/* This rank's own raw queues are connected already. */
static bool has_queues(const struct rdma_peer *peer)
{
    return peer->queue_count && peer != peer->rdma->self;
}

/* A record has the numbers of the engine's queue pairs, and then those of the raw ones. */
static void write_numbers(const struct rdma_peer *peer, uint32_t *numbers)
{
    for (const struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++)
        *numbers++ = qp->handle->qp_num;
    for (unsigned i = 0; has_queues(peer) && i < peer->queue_count; i++)
        numbers[i] = peer->queues[i].qp->qp_num;
}

static gda_status connect_peer(struct rdma_peer *peer, const uint32_t *numbers)
{
    for (struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++) {
        GDA_TRY(rdma_qp_connect(peer, qp->channel, qp->handle, *numbers++));
        for (unsigned slot = 0; slot < RDMA_SLOTS; slot++)
            rdma_post_recv(qp, slot);
    }
    return has_queues(peer) ? rdma_queues_connect(peer, numbers) : GDA_OK;
}

/* On RoCE, connecting already fails where there is no route. That counts as a failed probe. */
static void refuse(struct rdma_peer *peer)
{
    gda_fail(GDA_OK, "at start-up: %s", gda_last_error());
    skip_paths(peer->rdma, gda_last_error());
    peer->wanted = false;
}

static gda_status connect_peers(struct rdma *rdma, gda_status status)
{
    size_t each = RDMA_MAX_NICS + 1 + rdma->boot->channels;
    uint32_t *ours = calloc((size_t)rdma->boot->size * each, sizeof *ours), *theirs = NULL;

    if (!ours && status == GDA_OK)
        status = gda_out_of_memory();
    for (struct rdma_peer *peer = rdma->peers; status == GDA_OK && peer < rdma->end; peer++)
        if (peer->qps)
            write_numbers(peer, ours + (size_t)peer->base->rank * each);
    status = gda_bootstrap_all_to_all(rdma->boot, GDA_STEP_CONNECT, status, ours,
                                      each * sizeof *ours, (void *)&theirs);
    free(ours);
    GDA_TRY(status);
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        if (peer->qps && connect_peer(peer, theirs + (size_t)peer->base->rank * each) != GDA_OK)
            refuse(peer);
    free(theirs);
    return GDA_OK;
}

/* Keeps a peer only if it keeps this rank too. */
static gda_status compare_answers(struct rdma *rdma)
{
    uint8_t *ours = calloc((size_t)rdma->boot->size, 1), *theirs;

    for (struct rdma_peer *peer = rdma->peers; ours && peer < rdma->end; peer++)
        ours[peer->base->rank] = peer->wanted;
    gda_status status =
        gda_bootstrap_all_to_all(rdma->boot, GDA_STEP_CONNECT, ours ? GDA_OK : gda_out_of_memory(),
                                 ours, 1, (void *)&theirs);
    free(ours);
    GDA_TRY(status);
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++) {
        if (peer->wanted && !theirs[peer->base->rank]) {
            gda_fail(GDA_OK, "rank %d cannot reach this one", peer->base->rank);
            refuse(peer);
        }
        if (!peer->wanted)
            rdma_disconnect(peer);
    }
    free(theirs);
    return GDA_OK;
}

/* Queue pairs connect whether or not a packet can pass, so each sends an empty write. */
static void probe(struct rdma *rdma)
{
    uint64_t deadline = gda_deadline(MIN(rdma->boot->timeout / 2, PROBE_TIME));
    struct rdma_qp *end = rdma->qps + rdma->qp_count;

    for (struct rdma_qp *qp = rdma->qps; qp < end; qp++) {
        if (!qp->handle)
            continue;
        struct gda_key signals = rdma_signals_at(qp->peer, qp->channel);
        struct ibv_send_wr *request = rdma_add(qp, IBV_WR_RDMA_WRITE, 0, 0, 0);
        request->wr.rdma.remote_addr = signals.address;
        request->wr.rdma.rkey = signals.relaxed;
        rdma_post_batch(rdma);
    }
    for (struct rdma_qp *qp = rdma->qps; qp < end; qp++) {
        struct gda_backoff backoff = {deadline, 0};
        while (qp->done != qp->posted && !qp->error)
            if (!rdma_poll(rdma) && !gda_backoff(&backoff))
                rdma_qp_fail(qp, IBV_WC_RESP_TIMEOUT_ERR);
        if (qp->error) {
            rdma_explain(qp->peer, qp->channel, qp->error);
            refuse(qp->peer);
        }
    }
    rdma->failed = NULL;
}

/* If any rank cannot make its raw queues, no rank uses the direct path. */
static gda_status make_queues(struct rdma *rdma, bool *direct)
{
    for (struct rdma_peer *peer = rdma->peers; *direct && peer < rdma->end; peer++) {
        if (peer->wanted && peer->base->path != GDA_PATH_MAPPED &&
            rdma_queues_make(peer) != GDA_OK) {
            gda_skip_path(rdma->boot, GDA_PATH_DIRECT, "%s", gda_last_error());
            *direct = false;
        }
    }
    GDA_TRY(gda_agree_if(rdma->boot, GDA_STEP_CONNECT, GDA_OK, direct));
    if (!*direct) {
        gda_skip_path(rdma->boot, GDA_PATH_DIRECT, "another rank cannot make its queues");
        rdma_direct_close(rdma);
    }
    return GDA_OK;
}

gda_status rdma_connect(struct rdma *rdma, bool *direct)
{
    for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
        peer->wanted = may_reach(peer);
    if (*direct)
        GDA_TRY(make_queues(rdma, direct));
    if (!*direct && !(rdma->boot->options.paths & GDA_PATH_VERBS))
        for (struct rdma_peer *peer = rdma->peers; peer < rdma->end; peer++)
            peer->wanted &= peer->base->path == GDA_PATH_MAPPED;
    GDA_TRY(connect_peers(rdma, make_qps(rdma, *direct)));
    GDA_TRY(compare_answers(rdma));
    probe(rdma);
    return compare_answers(rdma);
}

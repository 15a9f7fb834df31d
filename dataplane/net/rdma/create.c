/* Makes and destroys the engine's queue pairs to one peer, with their slots and completion queues.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/net/rdma/qp.h"

#define DEEPEST 256U
#define SHALLOWEST 16U
#define MOST_COMPLETIONS 32767U
/* Just short of wrapping the 32 bits that a completion carries, so that every run tests that. */
#define FIRST_SERIAL (UINT32_MAX - UINT64_C(100))

/* Each of a NIC's completion queues serves shallower queue pairs than the one before. */
static gda_status add_cq(struct rdma *rdma, struct rdma_nic *nic)
{
    size_t most_qps = rdma->endpoints + (size_t)rdma->boot->connected;
    unsigned depth = nic->cqs ? MAX(nic->cqs->depth / 2, SHALLOWEST) : DEEPEST;
    size_t room =
        MIN(most_qps * (depth + RDMA_SLOTS), MIN(MOST_COMPLETIONS, (size_t)nic->most_completions));
    struct rdma_cq *cq = malloc(sizeof *cq);

    if (!cq)
        return gda_out_of_memory();
    *cq = (struct rdma_cq){verbs.ibv_create_cq(nic->context, (int)room, NULL, NULL, 0), depth, room,
                           nic->cqs};
    if (!cq->handle) {
        gda_status status = rdma_verb_failed(nic, 0, "make a completion queue");
        free(cq);
        return status;
    }
    gda_net_lock(rdma->net);
    nic->cqs = cq;
    gda_net_unlock(rdma->net);
    return GDA_OK;
}

/* After an error every request completes, signalled or not, so there is room for them all. */
static gda_status reserve_completions(struct rdma_qp *qp)
{
    struct rdma *rdma = qp->peer->rdma;
    struct rdma_nic *nic = &rdma->nics[qp->nic];
    gda_status status = GDA_OK;

    pthread_mutex_lock(&rdma->making);
    if (!nic->cqs || nic->cqs->room < nic->cqs->depth + RDMA_SLOTS)
        status = add_cq(rdma, nic);
    if (status == GDA_OK && nic->cqs) {
        qp->depth = nic->cqs->depth;
        nic->cqs->room -= MIN(nic->cqs->room, qp->depth + RDMA_SLOTS);
        qp->cq = nic->cqs;
    }
    pthread_mutex_unlock(&rdma->making);
    return status;
}

static gda_status make_handle(struct rdma_qp *qp)
{
    const struct rdma_nic *nic = &qp->peer->rdma->nics[qp->nic];

    GDA_TRY(reserve_completions(qp));
    /* No verb tells how much a NIC takes inline. Signals and packets need 16 bytes. */
    for (unsigned bytes = RDMA_INLINE; !qp->handle && bytes >= 16; bytes /= 2) {
        struct ibv_qp_init_attr attributes = {
            .send_cq = qp->cq->handle,
            .recv_cq = qp->cq->handle,
            .cap = {qp->depth, RDMA_SLOTS, 1, 1, bytes},
            .qp_type = IBV_QPT_RC,
        };
        qp->most_inline = bytes;
        qp->handle = verbs.ibv_create_qp(nic->domain, &attributes);
        if (!qp->handle && errno != EINVAL)
            break;
    }
    return qp->handle ? GDA_OK : rdma_verb_failed(nic, 0, "make a queue pair");
}

gda_status rdma_qp_make_handle(struct rdma_qp *qp, unsigned route)
{
    struct rdma_peer *peer = qp->peer;
    struct rdma *rdma = peer->rdma;
    struct rdma_qp made = {.peer = peer, .nic = rdma_nic_of(&rdma->info, route)};

    if (!peer->slot_keys[made.nic])
        GDA_TRY(rdma_register_block(&rdma->nics[made.nic], &peer->slots, IBV_ACCESS_REMOTE_WRITE,
                                    &peer->slot_keys[made.nic]));
    gda_status status = make_handle(&made);
    gda_net_lock(rdma->net);
    qp->handle = made.handle;
    qp->cq = made.cq;
    qp->depth = made.depth;
    qp->most_inline = made.most_inline;
    qp->route = route;
    qp->nic = made.nic;
    qp->their_nic = rdma_nic_of(peer->info, route);
    qp->largest = rdma_largest(peer, route);
    qp->adds = rdma->info.ports[qp->nic].atomics && peer->info->ports[qp->their_nic].atomics;
    gda_net_unlock(rdma->net);
    return status;
}

void rdma_qp_drop_handle(struct rdma_qp *qp)
{
    struct ibv_qp *handle = qp->handle;

    if (!qp->cq)
        return;
    struct rdma *rdma = qp->peer->rdma;
    gda_net_lock(rdma->net);
    qp->handle = NULL;
    gda_net_unlock(rdma->net);
    if (handle)
        verbs.ibv_destroy_qp(handle);
    pthread_mutex_lock(&rdma->making);
    qp->cq->room += qp->depth + RDMA_SLOTS;
    pthread_mutex_unlock(&rdma->making);
    qp->cq = NULL;
}

static gda_status make_qp(struct rdma_qp *qp, bool is_stream)
{
    bool journals = gda_fails_over(qp->peer->rdma->boot) && !is_stream;

    GDA_TRY(rdma_qp_make_handle(qp, qp->channel));
    if (journals)
        qp->journal = calloc(1, sizeof *qp->journal);
    if (journals || !qp->adds)
        qp->totals = calloc(GDA_NET_SIGNALS, sizeof *qp->totals);
    return (journals && !qp->journal) || ((journals || !qp->adds) && !qp->totals)
               ? gda_out_of_memory()
               : GDA_OK;
}

/* A stream needs room for more than a few frames only where it carries a GPU's data. */
static size_t stream_slot_bytes(const struct rdma_peer *peer)
{
    const struct rdma *rdma = peer->rdma;
    bool staged = rdma->device->gpu >= 0 && !(rdma->info.on_gpu && peer->info->on_gpu);

    return MIN(staged ? 65536U : 4096U, rdma_largest(peer, 0));
}

/* Returns the bytes that their slots need. */
static size_t lay_out(struct rdma_peer *peer, struct rdma_qp *qps, unsigned count)
{
    size_t bytes = 0;

    for (unsigned i = 0; i <= count; i++) {
        struct rdma_qp *qp = &qps[i];
        qp->peer = peer;
        qp->channel = i == count ? 0 : i;
        qp->posted = qp->done = FIRST_SERIAL;
        qp->slot_bytes = i == count ? stream_slot_bytes(peer) : sizeof(struct gda_message);
        bytes += qp->slot_bytes * 2 * RDMA_SLOTS;
    }
    return bytes;
}

static gda_status make_all(struct rdma_peer *peer, struct rdma_qp *qps, unsigned count)
{
    GDA_TRY(
        gda_pinned_alloc(&gda_host_backend, lay_out(peer, qps, count), &peer->slots, &(void *){0}));
    char *slots = peer->slots.base;
    for (struct rdma_qp *qp = qps; qp <= qps + count; qp++) {
        qp->slots = slots;
        slots += qp->slot_bytes * 2 * RDMA_SLOTS;
        GDA_TRY(make_qp(qp, qp == qps + count));
    }
    return rdma_stream_open(qps + count);
}

gda_status rdma_qps_make(struct rdma_peer *peer, unsigned count)
{
    struct rdma_qp *qps = calloc(count + 1, sizeof *qps);

    if (!qps)
        return gda_out_of_memory();
    gda_status status = make_all(peer, qps, count);
    gda_net_lock(peer->rdma->net);
    peer->qps = qps;
    peer->stream = qps + count;
    gda_net_unlock(peer->rdma->net);
    return status;
}

void rdma_qps_destroy(struct rdma_peer *peer)
{
    struct rdma_qp *qps = peer->qps, *stream = peer->stream;

    if (!qps)
        return;
    gda_net_lock(peer->rdma->net);
    for (struct rdma_qp **link = &peer->rdma->active; *link;)
        if ((*link)->peer == peer)
            *link = (*link)->next_active;
        else
            link = &(*link)->next_active;
    peer->qps = peer->stream = NULL;
    gda_net_unlock(peer->rdma->net);
    for (struct rdma_qp *qp = qps; qp <= stream; qp++) {
        free(qp->framer);
        free(qp->totals);
        free(qp->journal);
        rdma_qp_drop_handle(qp);
    }
    free(qps);
    for (struct ibv_mr **key = peer->slot_keys; key < peer->slot_keys + GDA_MAX_NICS; key++) {
        if (*key)
            verbs.ibv_dereg_mr(*key);
        *key = NULL;
    }
    gda_pinned_free(&gda_host_backend, &peer->slots);
}

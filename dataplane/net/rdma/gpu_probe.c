/* Tries a queue on the GPU against its peer. A handshake may make no GPU call, so the NIC's
 * loopback queue pair carries the WQEs to the queue, and the completion back. */
#include "dataplane/base/backoff.h"
#include "dataplane/net/rdma/qp.h"

struct gpu_probe {
    struct rdma_peer *peer;
    unsigned nic;
    uint64_t deadline;
};

/* The host's copies of a queue's parts, in a slot for receiving, which is not in use yet. */
struct copies {
    uint64_t requests[RDMA_PROBE_WQES][GDA_MLX5_WORDS], entry[GDA_MLX5_WORDS];
    uint32_t record;
};

/* Writes to the queues' memory or reads from it, and waits for that. */
static gda_status move(const struct gpu_probe *probe, enum ibv_wr_opcode opcode, void *on_host,
                       const void *on_gpu, uint32_t bytes)
{
    struct rdma *rdma = probe->peer->rdma;
    struct rdma_qp *qp = rdma->self->qps + probe->nic;
    /* It outlasts the probe, since the slots must not be freed under the NIC. */
    struct gda_backoff backoff = {gda_deadline(rdma->timeout), 0};
    enum ibv_wc_status error;
    uint64_t awaited = 0;
    bool done;

    do {
        gda_net_lock(rdma->net);
        if (!awaited && qp->posted - qp->done < qp->depth) {
            rdma_set_remote(rdma_add(qp, opcode, (uintptr_t)on_host, bytes,
                                     probe->peer->slot_keys[probe->nic]->lkey),
                            (uintptr_t)on_gpu, rdma->gpu_queues.region.remote[probe->nic].strict);
            rdma_post_batch(rdma);
            awaited = qp->posted;
        }
        rdma_poll(rdma);
        done = awaited && qp->done >= awaited;
        error = qp->error;
        gda_net_unlock(rdma->net);
    } while (!done && !error && gda_backoff(&backoff));
    return done ? GDA_OK
                : rdma_explain(rdma->self, probe->nic, error ? error : IBV_WC_RESP_TIMEOUT_ERR);
}

static gda_status await(const struct gpu_probe *probe, const struct rdma_queue *queue,
                        uint64_t *entry)
{
    struct gda_backoff backoff = {probe->deadline, 0};
    unsigned channel = (unsigned)(queue - probe->peer->queues), kind;

    do {
        GDA_TRY(move(probe, IBV_WR_RDMA_READ, entry + GDA_MLX5_WORDS - 1,
                     queue->entries + GDA_MLX5_WORDS - 1, sizeof *entry));
        kind = gda_mlx5_completion(entry, queue->depth, 0).kind;
    } while (kind == GDA_MLX5_UNWRITTEN && gda_backoff(&backoff));
    if (kind == GDA_MLX5_DONE)
        return GDA_OK;
    GDA_TRY(move(probe, IBV_WR_RDMA_READ, entry + GDA_MLX5_SYNDROME_WORD,
                 queue->entries + GDA_MLX5_SYNDROME_WORD, sizeof *entry));
    return rdma_explain(probe->peer, channel,
                        kind == GDA_MLX5_UNWRITTEN
                            ? IBV_WC_RESP_TIMEOUT_ERR
                            : rdma_direct_error_in(entry[GDA_MLX5_SYNDROME_WORD]));
}

gda_status rdma_gpu_queue_probe(struct rdma_peer *peer, unsigned channel,
                                const struct gda_wqe *wqes, uint64_t deadline)
{
    struct gpu_probe probe = {peer, rdma_nic_of(&peer->rdma->info, channel), deadline};
    struct rdma_queue *queue = peer->queues + channel;
    struct copies *copies = (struct copies *)(peer->stream->slots + peer->stream->slot_bytes);

    for (unsigned i = 0; i < RDMA_PROBE_WQES; i++)
        gda_mlx5_encode(copies->requests[i], queue->number, i, wqes + i,
                        i + 1 == RDMA_PROBE_WQES ? GDA_MLX5_SIGNALLED : 0);
    copies->record = htobe32(RDMA_PROBE_WQES);
    queue->probed = true;
    GDA_TRY(move(&probe, IBV_WR_RDMA_WRITE, copies->requests, queue->requests,
                 sizeof copies->requests));
    GDA_TRY(move(&probe, IBV_WR_RDMA_WRITE, &copies->record, queue->record, sizeof *queue->record));
    /* Only a read shows that those have arrived. */
    GDA_TRY(move(&probe, IBV_WR_RDMA_READ, &copies->record, queue->record, sizeof *queue->record));
    gda_mlx5_ring(&copies->record, queue->doorbell, queue->number, RDMA_PROBE_WQES, false);
    gda_arch_fence_nic();
    return await(&probe, queue, copies->entry);
}

/* The direct path's raw mlx5 queues, which the host makes and kernels post to. */
#ifndef DATAPLANE_NET_RDMA_DIRECT_H
#define DATAPLANE_NET_RDMA_DIRECT_H

#include "dataplane/net/rdma/rdma.h"

struct rdma_queue {
    struct ibv_td *threads;
    struct ibv_pd *domain;
    struct ibv_cq *completions;
    struct ibv_qp *qp;
    uint64_t *requests, *entries, *doorbell; /* as in struct gda_sq, with the host's addresses */
    uint32_t *record, depth;
    struct gda_sq_shadow *shadow;
    void *page; /* the doorbell's, while kernels have it mapped */
    uint64_t rung, checked, errors;
};

/* raw_queue.c: a peer's raw queues, by channel. */
gda_status rdma_queues_make(struct rdma_peer *peer);
gda_status rdma_queues_connect(struct rdma_peer *peer, const uint32_t *their_numbers);
void rdma_queues_destroy(struct rdma_peer *peer);

static inline struct gda_sq *rdma_shared_queues(const struct rdma *rdma)
{
    return (struct gda_sq *)rdma->queue_table.base;
}

/* direct.c */
/* Makes each NIC's queue to itself, and tries it. */
gda_status rdma_direct_open(struct rdma *rdma);
void rdma_direct_close(struct rdma *rdma);
bool rdma_direct_ring(struct rdma *rdma);
/* Polls a few queues for a failed completion, and gives that queue's endpoint. */
enum ibv_wc_status rdma_direct_poll_errors(struct rdma *rdma, size_t *endpoint);
void rdma_direct_count(void *state, uint32_t endpoint, gda_counters *counters);

#endif

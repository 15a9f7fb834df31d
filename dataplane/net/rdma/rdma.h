/*
 * The verbs and direct paths, which share their NICs, keys and connections.
 *
 * The engine has a queue pair for each of a peer's endpoints, and one more, the stream, that
 * carries frames. It also has a loopback one on each NIC. On the direct path each channel also has
 * a raw queue, to which kernels post.
 */
#ifndef DATAPLANE_RDMA_H
#define DATAPLANE_RDMA_H

#include "dataplane/net/net.h"
#include "dataplane/net/rdma/keys.h"
#include "dataplane/net/rdma/pinned.h"

/* What a rank publishes about its NICs. Without NICs, or without `direct`, it says why. */
struct rdma_info {
    uint32_t nics, first_packet;
    bool on_gpu;    /* its signals are in GPU memory */
    bool unordered; /* its GPU may show a NIC's writes out of order until that NIC has read it */
    bool direct;
    struct rdma_port ports[RDMA_MAX_NICS];
    struct gda_key signals[RDMA_MAX_NICS];
    char why[GDA_ERROR_TEXT / 2];
};

struct rdma_peer {
    struct rdma *rdma;
    struct gda_net_peer *base;
    const struct rdma_info *info;
    struct rdma_qp *qps, *stream; /* the stream comes last; NULL for a peer without RDMA */
};

#define RDMA_BATCH 32U

/* Requests of one queue pair that go to the NIC together. */
struct rdma_batch {
    struct rdma_qp *qp;
    unsigned count;
    struct ibv_send_wr requests[RDMA_BATCH];
    struct ibv_sge pieces[RDMA_BATCH];
    uint64_t words[RDMA_BATCH][2];
};

struct rdma {
    struct gda_net *net;
    struct rdma_info info, *peer_info; /* the second by rank */
    struct rdma_nic nics[RDMA_MAX_NICS];
    struct gda_block signals; /* GDA_NET_SIGNALS for each endpoint */
    void *signals_device_ptr;
    struct rdma_region signal_region;
    struct gda_block scratch, slots;
    enum gda_atomic_domain atomic_domain; /* of the windows that every NIC has taken */

    struct rdma_peer *peers; /* in the order of net->peers */
    struct rdma_qp *qps, *active;
    size_t qp_count;
    unsigned depth;
    struct rdma_batch batch;
    struct rdma_qp *failed; /* the one whose error is likeliest to be the root cause */

    struct rdma_queue *queues; /* by endpoint; this rank's own are each NIC's loopback */
    struct gda_block queue_table, window_table;
    struct rdma_pinned pinned;
    size_t next_to_check;
    bool engine_rings;
};

/* Channel 0 is on the first NIC at both ends. */
static inline unsigned rdma_nic_of(const struct rdma_info *info, unsigned channel)
{
    return channel % info->nics;
}

static inline size_t rdma_peer_number(const struct rdma_peer *peer)
{
    return (size_t)(peer - peer->rdma->peers);
}

static inline size_t rdma_endpoints(const struct rdma *rdma)
{
    return gda_endpoint_count(rdma->net->boot);
}

static inline struct rdma_peer *rdma_self(const struct rdma *rdma)
{
    return rdma->peers + (rdma->net->own_peer - rdma->net->peers);
}

#endif

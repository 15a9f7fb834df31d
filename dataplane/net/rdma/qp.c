/* Connects a queue pair of either path, and explains its errors. */
#include "dataplane/net/rdma/qp.h"

#include <arpa/inet.h>
#include <string.h>
#include <sys/param.h>

/* Some NICs take 7 to mean for ever, and never report a dead peer. */
#define RETRIES 6
#define RECEIVER_RETRIES_FOR_EVER 7
#define RECEIVER_PAUSE 8 /* 160 microseconds */
#define LOOKUPS 8
#define LOOKUP_PAUSE (5 * GDA_MILLISECOND)

/* A try lasts 4,096 ns times two to this power. */
static uint64_t retry_time(uint8_t power)
{
    return (UINT64_C(4096) << power) * (RETRIES + 1);
}

/* By default all tries end well within the ranks' timeout. */
static uint8_t ack_timeout(const struct rdma *rdma)
{
    uint64_t wanted = rdma->boot->options.retry_time;
    uint8_t power = wanted ? 1 : 20;

    while (wanted && power < 31 && retry_time(power) < wanted)
        power++;
    while (!wanted && power > 14 && retry_time(power) > rdma->timeout / 4)
        power--;
    return power;
}

static const struct rdma_port *port_of(const struct rdma_info *info, unsigned channel)
{
    return &info->ports[rdma_nic_of(info, channel)];
}

unsigned rdma_largest(const struct rdma_peer *peer, unsigned channel)
{
    return MIN(port_of(&peer->rdma->info, channel)->largest, port_of(peer->info, channel)->largest);
}

static enum ibv_mtu mtu_of(const struct rdma_peer *peer, unsigned channel)
{
    uint8_t ports =
        MIN(port_of(&peer->rdma->info, channel)->mtu, port_of(peer->info, channel)->mtu);
    return (enum ibv_mtu)MIN(ports, peer->mtu);
}

/* The attributes that a queue pair needs to enter each state. */
static const int needs[] = {
    [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                    IBV_QP_MAX_QP_RD_ATOMIC,
};

/* On RoCE the kernel looks the peer's address up, and gives that only a second. */
static int modify(const struct rdma_peer *peer, unsigned channel, struct ibv_qp *handle,
                  struct ibv_qp_attr *attributes)
{
    struct rdma *rdma = peer->rdma;
    unsigned nic = rdma_nic_of(&rdma->info, channel);

    for (int tries = 1;; tries++) {
        uint64_t began = gda_now();
        int error = handle ? verbs.ibv_modify_qp(handle, attributes,
                                                 IBV_QP_STATE | needs[attributes->qp_state])
                           : rdma_devx_modify(&rdma->nics[nic], rdma->info.ports[nic].ethernet,
                                              &peer->queues[channel], attributes);
        if (error != ETIMEDOUT || tries == LOOKUPS ||
            __atomic_sub_fetch(&rdma->retry_budget, (int64_t)(gda_now() - began),
                               __ATOMIC_RELAXED) < 0)
            return error;
        gda_sleep(LOOKUP_PAUSE);
    }
}

struct rdma_qp_address rdma_qp_address(struct ibv_qp *handle)
{
    struct ibv_ece ece = {0};

    verbs.ibv_query_ece(handle, &ece);
    return (struct rdma_qp_address){handle->qp_num, ece.vendor_id, ece.options};
}

/* Each subnet of a routed InfiniBand fabric is told by the low 16 bits of a GID's prefix. */
static bool same_subnet(const struct rdma_port *ours, const struct rdma_port *theirs,
                        enum rdma_family family)
{
    size_t skip = ours->floating_lid || theirs->floating_lid ? 6 : 0;
    return memcmp(ours->gids[family].raw + skip, theirs->gids[family].raw + skip, 8 - skip) == 0;
}

/* Without a handle, it connects the channel's queue on the GPU. */
gda_status rdma_qp_connect(const struct rdma_peer *peer, unsigned channel, struct ibv_qp *handle,
                           struct rdma_qp_address address)
{
    struct rdma *rdma = peer->rdma;
    const gda_comm_options *options = &rdma->boot->options;
    const struct rdma_nic *nic = &rdma->nics[rdma_nic_of(&rdma->info, channel)];
    const struct rdma_port *ours = port_of(&rdma->info, channel),
                           *theirs = port_of(peer->info, channel);
    enum rdma_family family = rdma_common_family(ours, theirs);
    uint8_t reads = MIN(ours->reads, theirs->reads);
    struct ibv_qp_attr attributes = {
        .port_num = nic->port,
        .pkey_index = nic->pkey_index,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                           (ours->atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0),
        .path_mtu = mtu_of(peer, channel),
        .dest_qp_num = address.number,
        .rq_psn = peer->info->first_packet & 0xffffff,
        .max_dest_rd_atomic = reads,
        .min_rnr_timer = RECEIVER_PAUSE,
        .ah_attr = {.dlid = theirs->lid,
                    .sl = (uint8_t)options->service_level,
                    .port_num = nic->port},
        .sq_psn = rdma->info.first_packet & 0xffffff,
        .timeout = ack_timeout(rdma),
        .retry_cnt = RETRIES,
        .rnr_retry = RECEIVER_RETRIES_FOR_EVER,
        .max_rd_atomic = reads,
    };

    /* An InfiniBand LID holds only within one subnet. */
    bool routed = !same_subnet(ours, theirs, family);
    if (routed && theirs->floating_lid)
        attributes.ah_attr.dlid = theirs->floating_lid;
    if (ours->global || theirs->global || routed) {
        attributes.ah_attr.is_global = 1;
        attributes.ah_attr.grh = (struct ibv_global_route){
            .dgid = theirs->gids[family],
            .sgid_index = (uint8_t)ours->gid_indices[family],
            .hop_limit = UINT8_MAX,
            .traffic_class = (uint8_t)options->traffic_class,
        };
    }
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        attributes.qp_state = (enum ibv_qp_state)state;
        /* They hold for the next change of state. Another vendor's are refused at both ends. */
        if (state == IBV_QPS_RTR && handle && address.options && rdma_qp_address(handle).options)
            verbs.ibv_set_ece(handle, &(struct ibv_ece){address.vendor, address.options, 0});
        int error = modify(peer, channel, handle, &attributes);
        if (error)
            return handle ? rdma_verb_failed(nic, error, "connect a queue pair") : GDA_ERR_SYSTEM;
    }
    return GDA_OK;
}

void rdma_log_route(const struct rdma_peer *peer, unsigned channel)
{
    const struct rdma *rdma = peer->rdma;
    const struct rdma_nic *nic = &rdma->nics[rdma_nic_of(&rdma->info, channel)];
    const struct rdma_port *ours = port_of(&rdma->info, channel),
                           *theirs = port_of(peer->info, channel);
    enum rdma_family family = rdma_common_family(ours, theirs);
    char gid[INET6_ADDRSTRLEN];

    gda_log(rdma->boot,
            "channel %u to rank %d takes %s: %s, %s, GID %d (%s; the first kind that both have), "
            "partition index %u, MTU %u (the least of the two ports and the route)",
            channel, peer->base->rank, peer->queue_count ? "direct" : "verbs", nic->name,
            ours->ethernet ? "RoCE" : "InfiniBand", ours->gid_indices[family],
            inet_ntop(AF_INET6, ours->gids[family].raw, gid, sizeof gid), nic->pkey_index,
            128U << mtu_of(peer, channel));
}

static const char *likely_cause(enum ibv_wc_status error)
{
    switch (error) {
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR:
        return "the rank has ended, a link is down, or the network does not carry this GID or MTU";
    case IBV_WC_REM_ACCESS_ERR: return "the rank has ended, or has failed and freed the window";
    case IBV_WC_LOC_PROT_ERR:
        return "a window's memory was freed, or the NIC cannot reach it (see gdactl doctor)";
    case IBV_WC_REM_OP_ERR: return "its NIC cannot reach the memory (see gdactl doctor there)";
    case IBV_WC_REM_INV_REQ_ERR: return "its NIC does not take this operation or length";
    case IBV_WC_FATAL_ERR:
        return "the rank may have ended or a link is down; with queues=host the NIC would say "
               "which";
    case IBV_WC_WR_FLUSH_ERR: return "the NIC has stopped the queue; that rank's error may say why";
    default: return "the NIC has failed, or its queue was overwritten (see dmesg)";
    }
}

gda_status rdma_explain(const struct rdma_peer *peer, unsigned channel, enum ibv_wc_status error)
{
    const struct rdma *rdma = peer->rdma;
    int rank = peer->base->rank;
    /* The kernel takes a dead process's keys away before its queue pairs. */
    bool gone = error == IBV_WC_RETRY_EXC_ERR || error == IBV_WC_RESP_TIMEOUT_ERR ||
                error == IBV_WC_REM_ACCESS_ERR || error == IBV_WC_FATAL_ERR;

    return gda_fail(
        gone ? GDA_ERR_ABORTED : GDA_ERR_SYSTEM, "%s to rank %d (on %s), channel %u: %s: %s",
        rdma->nics[rdma_nic_of(&rdma->info, channel)].name, rank, rdma->boot->peer_info[rank].host,
        channel, verbs.ibv_wc_status_str(error), likely_cause(error));
}

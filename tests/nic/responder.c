/* The target's end of a connection. */
#include "tests/nic/nic.h"

enum {
    INVALID = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
    DENIED = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
    FAILED = MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
};

static bool addressed(const struct device *device, const struct route *route)
{
    struct ibv_gid_entry entry;

    if (route->link == LINK_IB && route->subnet == device->set.subnet)
        return route->lid == device->index + 1;
    if (route->link == LINK_IB)
        return route->lid == FLOATING_LID + device->index &&
               route->gid.raw[7] == device->set.subnet;
    for (unsigned i = 0; i < GID_TABLE; i++)
        if (gid_at(device, i, &entry) && entry.gid_type == route->gid_type &&
            memcmp(&entry.gid, &route->gid, sizeof entry.gid) == 0)
            return true;
    return false;
}

static int check_route(const struct qp *qp, const struct packet *packet)
{
    const struct route *route = &packet->route;

    if (!addressed(qp->device, route))
        return qp_violation(qp, GONE, "QP %#x sends to an address that is not this port's",
                            route->from);
    if (qp->route.to != route->from)
        return qp_violation(qp, GONE, "QP %#x sends here, but this one is connected to %#x",
                            route->from, qp->route.to);
    if ((qp->attr.rq_psn ^ route->psn) & 0xffffff)
        return qp_violation(qp, GONE, "sequence numbers start at %#x here and %#x at the sender",
                            qp->attr.rq_psn, route->psn);
    if (qp->route.mtu != route->mtu)
        return qp_violation(qp, GONE, "the path MTU is %u here and %u at the sender",
                            128U << qp->route.mtu, 128U << route->mtu);
    if (qp->route.ece != route->ece)
        return qp_violation(qp, GONE, "the ECE options are %#x here and %#x at the sender",
                            qp->route.ece, route->ece);
    if (fetches(packet->opcode) && route->reads > qp->attr.max_dest_rd_atomic)
        return qp_violation(qp, INVALID, "the sender's max_rd_atomic of %u exceeds this end's %u",
                            route->reads, qp->attr.max_dest_rd_atomic);
    return 0;
}

static int find_target(const struct qp *qp, const struct packet *packet, struct place *place)
{
    unsigned access = fetches(packet->opcode) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;

    if (packet->length > qp->device->set.max_message)
        return qp_violation(qp, INVALID, "%u bytes exceed the target's largest message, %u",
                            packet->length, qp->device->set.max_message);
    if (is_send(packet->opcode))
        return 0;
    if (is_atomic(packet->opcode)) {
        access = IBV_ACCESS_REMOTE_ATOMIC;
        if (!qp->device->set.atomics)
            return qp_violation(qp, INVALID, "the target has no atomics");
        if (packet->address % 8)
            return qp_violation(qp, INVALID, "an atomic's target is not aligned");
    }
    if (!(qp->attr.qp_access_flags & access))
        return qp_violation(qp, INVALID, "the queue pair lacks access flag %#x", access);
    /* The key of an empty transfer is not looked at. */
    if (packet->length &&
        !key_resolve(qp, packet->key, packet->address, packet->length, access, place))
        return DENIED;
    return 0;
}

/*
 * A NIC reads a word and writes it back. If another NIC's update arrived after this request was
 * fetched, the two were in flight together, and this one may have read before that one wrote.
 */
static bool update(const struct qp *qp, const struct packet *packet, struct place place,
                   uint64_t *old)
{
    static struct update {
        const char *at;
        const struct device *device;
        uint64_t before, after, when;
    } recent[256];
    struct update *last = &recent[(uintptr_t)place.at / 8 % 256];

    if (!dma_read(old, place, 8))
        return false;
    if (nic.set.delay_us && last->at == place.at && last->device != qp->device &&
        last->after == *old && last->when > packet->fetched_at) {
        nic.counts.lost_atomics += *old != last->before;
        *old = last->before;
    }
    bool adds = packet->opcode == MLX5_OPCODE_ATOMIC_FA;
    uint64_t next =
        adds ? *old + packet->operand : (*old == packet->compare ? packet->operand : *old);
    *last = (struct update){place.at, qp->device, *old, next, now_ns()};
    return dma_write(place, &next, 8, !(packet->key & KEY_RELAXED));
}

static void receive_complete(struct qp *qp, struct mlx5_cqe64 entry, int syndrome)
{
    entry.wqe_counter = htobe16(qp->nic.receives_used);
    ADD(qp->nic.receives_used, 1);
    cq_push((struct cq *)qp->verbs.recv_cq, qp, &entry, syndrome);
}

void receives_flush(struct qp *qp)
{
    pthread_mutex_lock(&nic.memory);
    while (qp->nic.receives_used != LOAD(qp->receives_posted))
        receive_complete(qp, (struct mlx5_cqe64){.op_own = MLX5_CQE_RESP_SEND << 4},
                         MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    pthread_mutex_unlock(&nic.memory);
}

/* Returns the receive's syndrome. */
static int scatter(const struct qp *qp, const struct packet *packet, char *data)
{
    size_t slot = qp->nic.receives_used & (qp->attr.cap.max_recv_wr - 1);
    const struct mlx5_wqe_data_seg *list = (void *)(qp->ring.base + slot * qp->receive_stride);
    unsigned count = qp->receives[slot].number;
    uint64_t room = 0;

    for (unsigned i = 0; i < count; i++)
        room += be32toh(list[i].byte_count);
    if (packet->length > room)
        return qp_violation(qp, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
                            "a send of %u bytes meets a receive of %u", packet->length,
                            (unsigned)room);
    return list_move(qp, list, count, packet->offset, packet->bytes, data, true)
               ? 0
               : MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
}

static int receive(struct qp *qp, const struct packet *packet, char *data)
{
    int syndrome = is_send(packet->opcode) ? scatter(qp, packet, data) : 0;
    unsigned kind = packet->opcode == MLX5_OPCODE_SEND ? MLX5_CQE_RESP_SEND
                    : is_send(packet->opcode)          ? MLX5_CQE_RESP_SEND_IMM
                                                       : MLX5_CQE_RESP_WR_IMM;

    if (syndrome || packet->last)
        receive_complete(qp,
                         (struct mlx5_cqe64){.imm_inval_pkey = packet->immediate,
                                             .byte_cnt = htobe32(packet->length),
                                             .op_own = kind << 4 | packet->solicited << 1},
                         syndrome);
    if (!syndrome)
        return 0;
    return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR ? INVALID : FAILED;
}

static int carry_out(struct qp *qp, const struct packet *packet, struct place place, char *data)
{
    bool receives = is_send(packet->opcode) || packet->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;

    if (receives) {
        if (qp->nic.receives_used == LOAD(qp->receives_posted))
            return NO_RECEIVE;
        dma_acquire(&qp->receives_posted);
    }
    if (is_atomic(packet->opcode))
        return qp->device->set.atomics != ATOMICS_FAIL &&
                       update(qp, packet, place, (uint64_t *)data)
                   ? 0
                   : FAILED;
    if (place.at) {
        place.at += packet->offset;
        if (fetches(packet->opcode)
                ? !dma_read(data, place, packet->bytes)
                : !dma_write(place, data, packet->bytes, !(packet->key & KEY_RELAXED)))
            return FAILED;
    }
    return receives ? receive(qp, packet, data) : 0;
}

static int serve(struct qp *qp, const struct packet *packet, char *data)
{
    struct place place = {0};

    if (!qp || LOAD(qp->state) == IBV_QPS_ERR || LOAD(qp->device->set.down) ||
        qp->device->set.link != packet->route.link)
        return GONE;
    if (LOAD(qp->state) < IBV_QPS_RTR)
        return NOT_READY;
    if (packet->refusal)
        return packet->refusal;

    int outcome = packet->probe ? check_route(qp, packet) : 0;
    if (!outcome)
        outcome = find_target(qp, packet, &place);
    if (!outcome && !packet->probe)
        outcome = carry_out(qp, packet, place, data);
    return outcome;
}

int respond(const struct packet *packet, char *data)
{
    pthread_mutex_lock(&nic.memory);
    struct qp *qp = nic.qps[packet->route.to % MAX_QPS];
    int outcome = serve(qp, packet, data);
    if (!packet->probe && (outcome == INVALID || outcome == DENIED || outcome == FAILED)) {
        STORE(qp->state, IBV_QPS_ERR);
        events_push(&context_of(qp->verbs.context)->events,
                    outcome == DENIED ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR, qp);
    }
    pthread_mutex_unlock(&nic.memory);
    return outcome;
}

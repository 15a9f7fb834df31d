/* Posted verbs: fills the rings and rings the doorbell, as a raw user would. */
#include "tests/nic/nic.h"

static int opcode_of(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_RDMA_WRITE: return MLX5_OPCODE_RDMA_WRITE;
    case IBV_WR_RDMA_WRITE_WITH_IMM: return MLX5_OPCODE_RDMA_WRITE_IMM;
    case IBV_WR_SEND: return MLX5_OPCODE_SEND;
    case IBV_WR_SEND_WITH_IMM: return MLX5_OPCODE_SEND_IMM;
    case IBV_WR_RDMA_READ: return MLX5_OPCODE_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return MLX5_OPCODE_ATOMIC_CS;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return MLX5_OPCODE_ATOMIC_FA;
    default: return -1;
    }
}

static int check_send(const struct qp *qp, const struct ibv_send_wr *wr)
{
    const struct ibv_qp_cap *cap = &qp->attr.cap;
    int opcode = opcode_of(wr->opcode);
    uint64_t bytes = 0;

    if (qp->raw)
        return qp_violation(qp, EINVAL, "ibv_post_send is mixed with raw access to the queue");
    if (LOAD(qp->state) < IBV_QPS_RTS)
        return qp_violation(qp, EINVAL, "a send is posted before the queue is ready to send");
    if (opcode < 0 || (is_atomic(opcode) && !qp->device->set.atomics))
        return qp_violation(qp, EOPNOTSUPP, "the device lacks operation %d", wr->opcode);
    if ((unsigned)wr->num_sge > cap->max_send_sge)
        return qp_violation(qp, ENOMEM, "%d gather entries exceed the queue's %u", wr->num_sge,
                            cap->max_send_sge);
    for (int i = 0; i < wr->num_sge; i++)
        bytes += wr->sg_list[i].length;
    if (wr->send_flags & IBV_SEND_INLINE && (fetches(opcode) || bytes > cap->max_inline_data))
        return qp_violation(qp, ENOMEM, "only writes and sends of up to %u bytes can be inline",
                            cap->max_inline_data);
    if (bytes >> 31)
        return qp_violation(qp, EINVAL, "a length of 2 GiB or more does not fit a request");
    return qp->sends_posted - LOAD(qp->sends_polled) < cap->max_send_wr ? 0 : ENOMEM;
}

union segment {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    struct mlx5_wqe_atomic_seg atomic;
    struct mlx5_wqe_data_seg data;
    struct mlx5_wqe_inl_data_seg inlined;
};

/* Returns the end of what it wrote. */
static union segment *encode_data(union segment *next, const struct ibv_send_wr *wr)
{
    uint32_t inlined = 0;

    for (const struct ibv_sge *entry = wr->sg_list; entry < wr->sg_list + wr->num_sge; entry++) {
        if (!entry->length)
            continue;
        if (wr->send_flags & IBV_SEND_INLINE) {
            memcpy((char *)next + 4 + inlined, (void *)entry->addr, entry->length);
            inlined += entry->length;
        } else {
            mlx5dv_set_data_seg(&next++->data, entry->length, entry->lkey, entry->addr);
        }
    }
    if (!inlined)
        return next;
    next->inlined.byte_count = htobe32(MLX5_INLINE_SEG | inlined);
    return next + (inlined + 4 + 15) / 16;
}

/* Returns the request's first eight bytes. */
static uint64_t encode(struct qp *qp, const struct ibv_send_wr *wr)
{
    union segment segments[64] = {0}, *next = segments + 1;
    uint8_t opcode = opcode_of(wr->opcode), flags = 0;
    uint64_t head;

    if (is_atomic(opcode)) {
        bool swaps = opcode == MLX5_OPCODE_ATOMIC_CS;
        next++->remote = (struct mlx5_wqe_raddr_seg){htobe64(wr->wr.atomic.remote_addr),
                                                     htobe32(wr->wr.atomic.rkey), 0};
        next++->atomic = (struct mlx5_wqe_atomic_seg){
            htobe64(swaps ? wr->wr.atomic.swap : wr->wr.atomic.compare_add),
            htobe64(swaps ? wr->wr.atomic.compare_add : 0)};
    } else if (!is_send(opcode)) {
        next++->remote = (struct mlx5_wqe_raddr_seg){htobe64(wr->wr.rdma.remote_addr),
                                                     htobe32(wr->wr.rdma.rkey), 0};
    }
    unsigned count = encode_data(next, wr) - segments;
    flags |= wr->send_flags & IBV_SEND_SIGNALED || qp->signals_all ? MLX5_WQE_CTRL_CQ_UPDATE : 0;
    flags |= wr->send_flags & IBV_SEND_SOLICITED ? MLX5_WQE_CTRL_SOLICITED : 0;
    flags |= wr->send_flags & IBV_SEND_FENCE ? MLX5_WQE_CTRL_FENCE : 0;
    mlx5dv_set_ctrl_seg(&segments->control, qp->filled, opcode, 0, qp->verbs.qp_num, flags, count,
                        0, wr->imm_data);

    qp->sends[qp->filled & (qp->blocks - 1)] = (struct posted){wr->wr_id, qp->sends_posted++};
    for (size_t i = 0; i < blocks_of(count); i++)
        memcpy(block_at(qp, qp->filled++), &segments[4 * i], MLX5_SEND_WQE_BB);
    memcpy(&head, segments, sizeof head);
    return head;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct qp *qp = (struct qp *)verbs;
    uint32_t *record = (uint32_t *)qp->record.base + MLX5_SND_DBR;
    uint64_t head = 0;
    int error = 0;

    pthread_mutex_lock(&qp->posting);
    for (; wr && !(error = check_send(qp, wr)); wr = wr->next)
        head = encode(qp, wr);
    if (head) {
        caller_release(record);
        STORE(*record, htobe32(qp->filled & 0xffff));
        STORE(*qp->doorbell, head);
    }
    pthread_mutex_unlock(&qp->posting);
    if (error)
        *bad = wr;
    return error;
}

static int add_receive(struct qp *qp, const struct ibv_recv_wr *wr)
{
    const struct ibv_qp_cap *cap = &qp->attr.cap;

    if (LOAD(qp->state) == IBV_QPS_RESET)
        return qp_violation(qp, EINVAL, "a receive is posted to a queue in reset");
    if (qp->receives_posted - LOAD(qp->receives_polled) >= cap->max_recv_wr)
        return ENOMEM;
    if ((unsigned)wr->num_sge > cap->max_recv_sge)
        return qp_violation(qp, EINVAL, "%d scatter entries exceed the queue's %u", wr->num_sge,
                            cap->max_recv_sge);

    size_t slot = qp->receives_posted & (cap->max_recv_wr - 1);
    struct mlx5_wqe_data_seg *list = (void *)(qp->ring.base + slot * qp->receive_stride);
    for (int i = 0; i < wr->num_sge; i++)
        mlx5dv_set_data_seg(&list[i], wr->sg_list[i].length, wr->sg_list[i].lkey,
                            wr->sg_list[i].addr);
    qp->receives[slot] = (struct posted){wr->wr_id, wr->num_sge};
    caller_release(&qp->receives_posted);
    ADD(qp->receives_posted, 1);
    return 0;
}

int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct qp *qp = (struct qp *)verbs;
    int error = 0;

    pthread_mutex_lock(&qp->posting);
    while (wr && !(error = add_receive(qp, wr)))
        wr = wr->next;
    pthread_mutex_unlock(&qp->posting);
    if (error)
        *bad = wr;
    return error;
}

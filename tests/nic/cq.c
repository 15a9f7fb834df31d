/* Completion queues: the NIC's end, which writes entries, and the library's, which polls them. */
#include <sched.h>
#include <stdlib.h>

#include "tests/nic/nic.h"

#define COUNT_MASK 0xffffffU

static struct mlx5_cqe64 *entry_at(const struct cq *cq, uint32_t count)
{
    return (struct mlx5_cqe64 *)(cq->ring.base + ((count & (cq->entries - 1)) + 1) * cq->stride) -
           1;
}

static void cq_free(struct cq *cq)
{
    buffer_free(cq->domain, &cq->record);
    buffer_free(cq->domain, &cq->ring);
    free(cq);
}

struct ibv_cq_ex *nic_cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                unsigned stride)
{
    static unsigned made;
    const char *setting = getenv("MLX5_CQE_SIZE");
    bool has_domain = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD;
    struct domain *domain = has_domain ? (struct domain *)attr->parent_domain : NULL;

    if (nic_call_fails())
        return NULL;
    if (!attr->cqe || attr->cqe >= 1 << 22 || attr->comp_vector)
        return nic_refuse(EINVAL);
    if (has_domain && (!domain || domain->base == domain))
        return nic_refuse(
            nic_misuse(EINVAL, "a completion queue's domain must be a parent domain"));

    struct cq *cq = nic_zeroed(sizeof *cq);
    cq->domain = domain;
    cq->entries = power_of_two(attr->cqe + 1);
    cq->stride = stride ? stride : (setting && strcmp(setting, "128") == 0 ? 128 : 64);
    cq->ignores_overrun = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS &&
                          attr->flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    if (!buffer_alloc(domain, MLX5DV_RES_TYPE_CQ, (size_t)cq->entries * cq->stride, &cq->ring) ||
        !buffer_alloc(domain, MLX5DV_RES_TYPE_DBR, 8, &cq->record)) {
        cq_free(cq);
        return nic_refuse(ENOMEM);
    }
    for (uint32_t i = 0; i < cq->entries; i++)
        entry_at(cq, i)->op_own = MLX5_CQE_INVALID << 4;
    cq->verbs.cq = (struct ibv_cq){.context = context,
                                   .channel = attr->channel,
                                   .cq_context = attr->cq_context,
                                   .handle = ADD(made, 1),
                                   .cqe = (int)cq->entries - 1};
    if (domain)
        ADD(domain->users, 1);
    if (attr->channel)
        ADD(attr->channel->refcnt, 1);
    object_made(&context_of(context)->users);
    return &cq->verbs.ex;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = cqe, .cq_context = cq_context, .channel = channel, .comp_vector = comp_vector};
    return (struct ibv_cq *)nic_cq_create(context, &attr, 0);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct cq *self = (struct cq *)cq;
    struct domain *domain = self->domain;

    if (LOAD(self->unacknowledged))
        return nic_misuse(EBUSY, "destroying a completion queue with unacknowledged events hangs");
    if (object_release("a completion queue", &self->users, &context_of(cq->context)->users))
        return errno;
    events_forget(&context_of(cq->context)->events, cq);
    if (cq->channel) {
        events_forget(&((struct channel *)cq->channel)->events, cq);
        ADD(cq->channel->refcnt, -1);
    }
    cq_free(self);
    if (domain)
        ADD(domain->users, -1);
    return 0;
}

static bool has_room(struct cq *cq, const struct qp *qp, int syndrome)
{
    const uint32_t *record = (uint32_t *)cq->record.base;

    if (cq->ignores_overrun)
        return true;
    if (cq->overrun)
        return false;
    uint32_t consumed = be32toh(LOAD(*record));
    dma_acquire(record);
    if (((cq->produced - consumed) & COUNT_MASK) < cq->entries)
        return true;
    /* After an error, nobody need be polling. */
    if (syndrome != MLX5_CQE_SYNDROME_WR_FLUSH_ERR)
        qp_violation(qp, 0, "completion queue overrun: %u entries, %u written, %u consumed",
                     cq->entries, cq->produced & COUNT_MASK, consumed & COUNT_MASK);
    cq->overrun = true;
    events_push(&context_of(cq->verbs.cq.context)->events, IBV_EVENT_CQ_ERR, cq);
    return false;
}

static void notify(struct cq *cq, bool solicited)
{
    /* Pairs with the fence in cq_arm: either the poller sees the entry, or this sees it armed. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    unsigned armed = LOAD(cq->armed);
    if (armed == 1 || (armed && solicited)) {
        STORE(cq->armed, 0);
        events_push(&((struct channel *)cq->verbs.cq.channel)->events, IBV_EVENT_CQ_ERR, cq);
    }
}

int cq_arm(struct ibv_cq *verbs, int solicited_only)
{
    STORE(((struct cq *)verbs)->armed, solicited_only ? 2 : 1);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return 0;
}

static void write_entry(const struct cq *cq, struct place slot, const struct mlx5_cqe64 *entry,
                        int syndrome)
{
    const size_t head = offsetof(struct mlx5_cqe64, sop_drop_qpn);
    uint64_t last;

    memcpy(&last, (const char *)entry + head, sizeof last);
    if (slot.gpu && nic.set.sink && !syndrome) {
        gpu_store_later(slot.gpu, cq->worker, slot.at + head, last);
        return;
    }
    /* Such a queue has no receives, whose completions come with this lock held. */
    if (slot.gpu)
        pthread_mutex_lock(&nic.memory);
    dma_write(slot, entry, head, false);
    slot.at += head;
    dma_write(slot, &last, sizeof last, true);
    if (slot.gpu)
        pthread_mutex_unlock(&nic.memory);
}

void cq_push(struct cq *cq, const struct qp *qp, struct mlx5_cqe64 *entry, int syndrome)
{
    entry->srqn_uidx = htobe32(qp->serial);
    entry->sop_drop_qpn |= htobe32(qp->verbs.qp_num);
    if (syndrome) {
        bool sent = mlx5dv_get_cqe_opcode(entry) == MLX5_CQE_REQ;
        entry->op_own = (sent ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR) << 4;
        ((uint8_t *)entry)[offsetof(struct mlx5_err_cqe, syndrome)] = syndrome;
    }
    while (__atomic_test_and_set(&cq->writing, __ATOMIC_ACQUIRE))
        sched_yield();
    if (has_room(cq, qp, syndrome)) {
        struct place slot = {(char *)entry_at(cq, cq->produced), cq->devx_ring.gpu};

        mlx5dv_set_cqe_owner(entry, (cq->produced++ & cq->entries) != 0);
        if (cq->devx_ring.at)
            slot.at = cq->devx_ring.at + (slot.at - cq->ring.base);
        write_entry(cq, slot, entry, syndrome);
        if (cq->verbs.cq.channel)
            notify(cq, syndrome || mlx5dv_get_cqe_se(entry));
    }
    __atomic_clear(&cq->writing, __ATOMIC_RELEASE);
}

static enum ibv_wc_status status_of(uint8_t syndrome)
{
    switch (syndrome) {
    case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: return IBV_WC_LOC_LEN_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: return IBV_WC_LOC_QP_OP_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return IBV_WC_LOC_PROT_ERR;
    case MLX5_CQE_SYNDROME_WR_FLUSH_ERR: return IBV_WC_WR_FLUSH_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: return IBV_WC_REM_INV_REQ_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return IBV_WC_REM_ACCESS_ERR;
    case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: return IBV_WC_RETRY_EXC_ERR;
    case MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR: return IBV_WC_RNR_RETRY_EXC_ERR;
    default: return IBV_WC_REM_OP_ERR;
    }
}

static enum ibv_wc_opcode opcode_of(const struct mlx5_cqe64 *entry)
{
    if (entry->op_own >> 4 != MLX5_CQE_REQ)
        return entry->op_own >> 4 == MLX5_CQE_RESP_WR_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    switch (be32toh(entry->sop_drop_qpn) >> 24) {
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM: return IBV_WC_RDMA_WRITE;
    case MLX5_OPCODE_RDMA_READ: return IBV_WC_RDMA_READ;
    case MLX5_OPCODE_ATOMIC_FA: return IBV_WC_FETCH_ADD;
    case MLX5_OPCODE_ATOMIC_CS: return IBV_WC_COMP_SWAP;
    default: return IBV_WC_SEND;
    }
}

/* Says no to an entry whose queue pair has since been reset or destroyed. */
static bool translate(const struct mlx5_cqe64 *entry, struct ibv_wc *wc)
{
    struct qp *qp = LOAD(nic.qps[be32toh(entry->sop_drop_qpn) % MAX_QPS]);
    unsigned kind = entry->op_own >> 4, counter = be16toh(entry->wqe_counter);

    if (!qp || qp->serial != be32toh(entry->srqn_uidx))
        return false;
    if (kind == MLX5_CQE_REQ || kind == MLX5_CQE_REQ_ERR) {
        const struct posted *send = &qp->sends[counter & (qp->blocks - 1)];
        wc->wr_id = send->id;
        STORE(qp->sends_polled, send->number + 1);
    } else {
        wc->wr_id = qp->receives[counter & (qp->attr.cap.max_recv_wr - 1)].id;
        ADD(qp->receives_polled, 1);
    }
    wc->qp_num = qp->verbs.qp_num;
    wc->vendor_err = 0;
    wc->wc_flags =
        kind == MLX5_CQE_RESP_WR_IMM || kind == MLX5_CQE_RESP_SEND_IMM ? IBV_WC_WITH_IMM : 0;
    if (kind >= MLX5_CQE_REQ_ERR) {
        /* The other fields of a failed completion are undefined, so nobody may get used to them. */
        wc->status = status_of(((const uint8_t *)entry)[offsetof(struct mlx5_err_cqe, syndrome)]);
        wc->opcode = IBV_WC_DRIVER3;
        return true;
    }
    wc->status = IBV_WC_SUCCESS;
    wc->opcode = opcode_of(entry);
    wc->byte_len = be32toh(entry->byte_cnt);
    wc->imm_data = entry->imm_inval_pkey;
    return true;
}

int cq_poll(struct ibv_cq *verbs, int count, struct ibv_wc *wc)
{
    struct cq *cq = (struct cq *)verbs;
    int found = 0;

    if (cq->raw)
        return -nic_misuse(EINVAL, "ibv_poll_cq is mixed with raw access to the queue");
    pthread_mutex_lock(&cq->polling);
    while (found < count) {
        const struct mlx5_cqe64 *entry = entry_at(cq, cq->consumed);
        uint8_t last = LOAD(entry->op_own);

        if (last >> 4 == MLX5_CQE_INVALID || (last & 1) != ((cq->consumed & cq->entries) != 0))
            break;
        caller_acquire(&entry->op_own);
        found += translate(entry, &wc[found]);
        STORE(*(uint32_t *)cq->record.base, htobe32(++cq->consumed & COUNT_MASK));
    }
    pthread_mutex_unlock(&cq->polling);
    return found;
}

/* Creates and destroys queue pairs, with the sizes that the mlx5 provider would choose. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/nic/nic.h"

enum {
    LARGEST_REQUEST = 1024,
    SEGMENT = 16
};

static uint32_t round_up(uint32_t bytes, uint32_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

/* Bytes before the data, in the longest request that may be posted. */
static uint32_t overhead_of(const struct ibv_qp_init_attr_ex *attr)
{
    uint64_t ops = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS ? attr->send_ops_flags : ~0ULL;

    if (ops & (IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV))
        return 12 * SEGMENT;
    if (ops & (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD))
        return 3 * SEGMENT;
    return ops & ~(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM) ? 2 * SEGMENT : SEGMENT;
}

static bool choose_sizes(struct qp *qp, const struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp_cap cap = attr->cap;
    uint32_t overhead = overhead_of(attr);

    if (cap.max_send_wr > MAX_BLOCKS || cap.max_recv_wr > MAX_BLOCKS ||
        cap.max_send_sge > MAX_SEGMENTS || cap.max_recv_sge > MAX_SEGMENTS ||
        cap.max_inline_data > LARGEST_REQUEST)
        return false;
    if (cap.max_send_wr) {
        uint32_t gathered = cap.max_send_sge * SEGMENT;
        uint32_t inlined = cap.max_inline_data ? round_up(cap.max_inline_data + 4, SEGMENT) : 0;
        uint32_t request =
            round_up(overhead + (gathered > inlined ? gathered : inlined), MLX5_SEND_WQE_BB);
        uint32_t bytes = power_of_two(cap.max_send_wr * request);

        qp->blocks = bytes / MLX5_SEND_WQE_BB;
        if (request > LARGEST_REQUEST || qp->blocks > MAX_BLOCKS)
            return false;
        cap.max_send_wr = bytes / request;
        cap.max_inline_data = request > overhead ? request - overhead - 4 : 0;
    }
    if (cap.max_recv_wr) {
        cap.max_recv_sge = power_of_two(cap.max_recv_sge);
        qp->receive_stride = cap.max_recv_sge * SEGMENT;
        cap.max_recv_wr = power_of_two(cap.max_recv_wr);
        while (cap.max_recv_wr * qp->receive_stride < MLX5_SEND_WQE_BB)
            cap.max_recv_wr *= 2;
    }
    qp->attr.cap = cap;
    return true;
}

static void qp_free(struct qp *qp)
{
    buffer_free(qp->domain, &qp->record);
    buffer_free(qp->domain, &qp->ring);
    free(qp->sends);
    free(qp->receives);
    free(qp);
}

static bool allocate(struct qp *qp)
{
    size_t receiving = (size_t)qp->attr.cap.max_recv_wr * qp->receive_stride;
    size_t bytes = receiving + (size_t)qp->blocks * MLX5_SEND_WQE_BB;

    if (!buffer_alloc(qp->domain, MLX5DV_RES_TYPE_QP, bytes ? bytes : 1, &qp->ring) ||
        !buffer_alloc(qp->domain, MLX5DV_RES_TYPE_DBR, 8, &qp->record))
        return false;
    qp->send_ring = qp->ring.base + receiving;
    qp->sends = nic_zeroed(qp->blocks * sizeof *qp->sends);
    qp->receives = nic_zeroed(qp->attr.cap.max_recv_wr * sizeof *qp->receives);
    return true;
}

/* Under the lock. */
void qp_reset(struct qp *qp)
{
    static uint32_t serial;

    for (struct request *request; (request = qp->nic.first); free(request))
        qp->nic.first = request->next;
    qp->serial = ++serial;
    qp->nic = (struct progress){.random = (uint64_t)nic.set.seed << 32 | qp->serial};
    qp->filled = qp->sends_posted = qp->sends_polled = 0;
    qp->receives_posted = qp->receives_polled = 0;
    qp->doorbell[0] = qp->doorbell[REGISTER_HALF / 8] = 0;
    *(uint64_t *)qp->record.base = 0;
}

/* Numbers go round, so that a late packet does not find another queue pair in its place. */
static bool enrol(struct qp *qp)
{
    static unsigned index, turn;
    struct cq *cq = (struct cq *)qp->verbs.send_cq;

    for (unsigned tries = 0; nic.qps[index = (index + 1) % MAX_QPS];)
        if (++tries == MAX_QPS)
            return false;
    qp->doorbell = register_take(context_of(qp->verbs.context));
    if (!qp->doorbell)
        return false;
    qp->verbs.qp_num = nic.slot << INDEX_BITS | index;
    qp_reset(qp);
    STORE(nic.qps[index], qp);

    /* One worker serves all who share a completion queue, and neighbours on a GPU. */
    size_t choice = cq->devx_ring.gpu ? (uintptr_t)cq->devx_ring.at / PIECE : turn++;
    if (!cq->worker)
        cq->worker = &nic.workers[choice % nic.worker_count];
    qp->next = cq->worker->qps;
    cq->worker->qps = qp;
    return true;
}

struct ibv_qp *nic_qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                             bool scatters)
{
    if (nic_call_fails())
        return NULL;
    if (attr->qp_type != IBV_QPT_RC || attr->srq)
        return nic_refuse(EOPNOTSUPP);
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd || attr->pd->context != context ||
        !attr->send_cq || attr->send_cq->context != context || !attr->recv_cq ||
        attr->recv_cq->context != context)
        return nic_refuse(nic_misuse(
            EINVAL, "a queue pair needs a domain and both completion queues, of its own context"));
    /* Without a thread domain, a context's first 16 take a doorbell each, and the rest share. */
    struct context *owner = context_of(context);
    if (!((struct domain *)attr->pd)->parent.td && LOAD(owner->plain_qps) < 16) {
        if (!doorbell_reserve(owner->device))
            return nic_refuse(ENOMEM);
        ADD(owner->plain_qps, 1);
    }

    struct qp *qp = nic_zeroed(sizeof *qp);
    qp->verbs = (struct ibv_qp){.context = context,
                                .qp_context = attr->qp_context,
                                .pd = attr->pd,
                                .send_cq = attr->send_cq,
                                .recv_cq = attr->recv_cq,
                                .qp_type = IBV_QPT_RC};
    qp->device = context_of(context)->device;
    qp->domain = (struct domain *)attr->pd;
    qp->signals_all = attr->sq_sig_all;
    qp->scatters = scatters;

    int error = !choose_sizes(qp, attr) ? EINVAL : (allocate(qp) ? 0 : ENOMEM);
    if (!error) {
        nic_lock();
        error = enrol(qp) ? 0 : ENOMEM;
        nic_unlock();
    }
    if (error) {
        qp_free(qp);
        return nic_refuse(error);
    }
    attr->cap = qp->attr.cap;
    ADD(((struct cq *)attr->send_cq)->users, 1);
    ADD(((struct cq *)attr->recv_cq)->users, 1);
    object_made(&qp->domain->users);
    return &qp->verbs;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct ibv_qp_init_attr_ex attr = {0};

    memcpy(&attr, qp_init_attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    attr.comp_mask = IBV_QP_INIT_ATTR_PD;
    attr.pd = pd;
    struct ibv_qp *qp = nic_qp_create(pd->context, &attr, true);
    qp_init_attr->cap = attr.cap;
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct qp *self = (struct qp *)qp;
    struct cq *cqs[] = {(struct cq *)qp->send_cq, (struct cq *)qp->recv_cq};
    struct domain *domain = self->domain;

    /* Another thread may have taken an event, and be about to acknowledge it. */
    events_forget(&context_of(qp->context)->events, qp);
    for (int waits = 0; LOAD(self->unacknowledged) && waits < 500; waits++)
        usleep(1000);
    if (LOAD(self->unacknowledged))
        return nic_misuse(EBUSY, "destroying a queue pair with unacknowledged events hangs");
    nic_lock();
    struct qp **link = &cqs[0]->worker->qps;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    STORE(nic.qps[qp->qp_num % MAX_QPS], NULL);
    qp_reset(self);
    nic_unlock();

    events_forget(&context_of(qp->context)->events, qp);
    for (int i = 0; i < 2; i++) {
        /* Waits out a poller that had already found this queue pair. */
        pthread_mutex_lock(&cqs[i]->polling);
        pthread_mutex_unlock(&cqs[i]->polling);
        ADD(cqs[i]->users, -1);
    }
    qp_free(self);
    return object_release("a queue pair", NULL, &domain->users);
}

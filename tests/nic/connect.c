/* A queue pair's states, and what each change of state must be given. */
#include <stdlib.h>

#include "tests/nic/nic.h"

static const struct change {
    enum ibv_qp_state from, to;
    int needed, optional;
} changes[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
     IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
};

static int check_change(const struct qp *qp, enum ibv_qp_state to, int mask)
{
    static const struct change leaving = {0};
    const struct change *change = to == IBV_QPS_RESET || to == IBV_QPS_ERR ? &leaving : NULL;

    for (size_t i = 0; i < sizeof changes / sizeof *changes; i++)
        if (changes[i].from == qp->state && changes[i].to == to)
            change = &changes[i];
    if (!change || !(mask & IBV_QP_STATE))
        return qp_violation(qp, EINVAL, "no change leads from state %d to %d", qp->state, to);
    if (change->needed & ~mask)
        return qp_violation(qp, EINVAL, "the change to state %d lacks attributes %#x", to,
                            change->needed & ~mask);
    mask &= ~(IBV_QP_STATE | change->needed | change->optional);
    return mask ? qp_violation(qp, EINVAL, "the change to state %d takes no %#x", to, mask) : 0;
}

/* On RoCE, the kernel's search for the next hop. */
static int look_up(struct device *device, const struct ibv_global_route *route)
{
    struct ibv_gid_entry own = {0};

    if (!gid_at(device, route->sgid_index, &own))
        return EINVAL;
    if (device->set.gids == GIDS_POD && own.gid_index / 2 == 1)
        return ENODEV;
    ADD(nic.counts.lookups, 1);
    if (ADD(device->lookups, 1) <= device->set.slow_lookups)
        return ETIMEDOUT;
    /* As for any route, it needs both ends in one address family. */
    return own.gid.raw[0] == route->dgid.raw[0] ? 0 : ENETUNREACH;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct device *device = context_of(pd->context)->device;

    if (nic_call_fails())
        return NULL;
    int error = device->set.link == LINK_ROCE ? look_up(device, &attr->grh) : EOPNOTSUPP;
    if (error)
        return nic_refuse(error);

    struct address_handle *made = nic_zeroed(sizeof *made);
    made->verbs = (struct ibv_ah){pd->context, pd, 0};
    made->av.rlid = htobe16(0xc123); /* the UDP source port */
    mac_of(&attr->grh.dgid, made->av.rmac);
    object_made(&((struct domain *)pd)->users);
    return &made->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    object_release("an address handle", NULL, &((struct domain *)ah->pd)->users);
    free(ah);
    return 0;
}

static int set_route(struct qp *qp, const struct ibv_qp_attr *attr)
{
    const struct ibv_ah_attr *address = &attr->ah_attr;
    const struct settings *set = &qp->device->set;
    struct ibv_gid_entry own = {0};

    if (address->port_num != 1 || address->sl > 15 || attr->dest_qp_num >> 24)
        return qp_violation(qp, EINVAL, "the port, service level or peer is out of range");
    if (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > set->mtu)
        return qp_violation(qp, EINVAL, "the path MTU does not fit the local port's");
    if (set->link == LINK_ROCE && !address->is_global)
        return qp_violation(qp, EINVAL, "RoCE needs a global route header");
    if (address->is_global && !gid_at(qp->device, address->grh.sgid_index, &own))
        return qp_violation(qp, EINVAL, "GID %u is a hole in the table", address->grh.sgid_index);
    if (set->link == LINK_ROCE && set->gids != GIDS_LINK_LOCAL &&
        (own.gid_index < 2 || own.gid_type != IBV_GID_TYPE_ROCE_V2 || address->grh.hop_limit < 2))
        return qp_violation(qp, EINVAL, "GID %u with hop limit %u does not pass a router",
                            own.gid_index, address->grh.hop_limit);
    int error =
        set->link == LINK_ROCE && !qp->devx_ring.at ? look_up(qp->device, &address->grh) : 0;
    if (error)
        return error;
    qp->route = (struct route){.from = qp->verbs.qp_num,
                               .to = attr->dest_qp_num,
                               .link = set->link,
                               .gid_type = own.gid_type,
                               .mtu = attr->path_mtu,
                               .subnet = set->subnet,
                               .ece = qp->ece & set->ece,
                               .lid = address->dlid,
                               .gid = address->grh.dgid};
    return 0;
}

static int modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    int error = check_change(qp, attr->qp_state, mask);

    if (error)
        return error;
#define EXCEEDS(bit, field, most) (mask & (bit) && attr->field > (most))
    if ((mask & IBV_QP_PORT && attr->port_num != 1) ||
        EXCEEDS(IBV_QP_PKEY_INDEX, pkey_index, 2 * qp->device->set.partitions) ||
        EXCEEDS(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, MAX_READS) ||
        EXCEEDS(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, MAX_READS) ||
        EXCEEDS(IBV_QP_TIMEOUT, timeout, 31) || EXCEEDS(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 31) ||
        EXCEEDS(IBV_QP_RETRY_CNT, retry_cnt, 7) || EXCEEDS(IBV_QP_RNR_RETRY, rnr_retry, 7))
        return qp_violation(qp, EINVAL, "an attribute of state %d is out of range", attr->qp_state);
    if (attr->qp_state == IBV_QPS_RTS && (qp->doorbell[0] || qp->doorbell[REGISTER_HALF / 8]))
        return qp_violation(qp, EINVAL, "the doorbell rang before the queue was ready to send");
    error = mask & IBV_QP_AV ? set_route(qp, attr) : 0;
    if (error)
        return error;

#define TAKE(bit, field) qp->attr.field = (mask & (bit) ? attr : &qp->attr)->field
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    TAKE(IBV_QP_PORT, port_num);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index);
    TAKE(IBV_QP_AV, ah_attr);
    TAKE(IBV_QP_PATH_MTU, path_mtu);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num);
    TAKE(IBV_QP_RQ_PSN, rq_psn);
    TAKE(IBV_QP_SQ_PSN, sq_psn);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    TAKE(IBV_QP_TIMEOUT, timeout);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry);
    qp->route.psn = qp->attr.sq_psn;
    qp->route.reads = qp->attr.max_rd_atomic;
    if (attr->qp_state == IBV_QPS_RESET)
        qp_reset(qp);
    qp->verbs.state = attr->qp_state;
    STORE(qp->state, attr->qp_state);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    bool releasing = attr->qp_state == IBV_QPS_ERR || attr->qp_state == IBV_QPS_RESET;

    if (!releasing && nic_call_fails())
        return errno;
    nic_lock();
    int error = modify((struct qp *)qp, attr, attr_mask);
    nic_unlock();
    if (error)
        errno = error;
    return error;
}

/* A queue pair offers all of its NIC's options, until connecting has narrowed them. */
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    const struct qp *self = (struct qp *)qp;

    *ece = (struct ibv_ece){0x15b3,
                            qp->state < IBV_QPS_RTR ? self->device->set.ece : self->route.ece, 0};
    return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    struct qp *self = (struct qp *)qp;

    if (qp->state != IBV_QPS_INIT)
        return nic_misuse(EINVAL, "options count only just before the change to RTR");
    if (ece->vendor_id != 0x15b3 || !self->device->set.ece)
        return errno = EOPNOTSUPP;
    self->ece = ece->options;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    const struct qp *self = (struct qp *)qp;

    (void)attr_mask;
    if (nic_call_fails())
        return errno;
    nic_lock();
    *attr = self->attr;
    attr->qp_state = attr->cur_qp_state = self->state;
    nic_unlock();
    *init_attr = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq,      NULL,
                                           attr->cap,      IBV_QPT_RC,  self->signals_all};
    return 0;
}

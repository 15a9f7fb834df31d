/* Takes completions, and makes a failed one of either path the communicator's error. */
#include "dataplane/net/rdma/qp.h"

#define AT_ONCE 32
#define EVENT_INTERVAL (100 * GDA_MILLISECOND)

/* An error stops its queue pair, and all else on it then fails as "flushed". */
void rdma_qp_fail(struct rdma_qp *qp, enum ibv_wc_status error)
{
    struct rdma *rdma = qp->peer->rdma;
    bool first = !qp->error;
    /* The third is what Soft-RoCE says when its own interface is down. */
    bool by_link = error == IBV_WC_RETRY_EXC_ERR || error == IBV_WC_RESP_TIMEOUT_ERR ||
                   error == IBV_WC_LOC_QP_OP_ERR;

    if (first || qp->error == IBV_WC_WR_FLUSH_ERR)
        qp->error = error;
    if (qp->peer->connected && gda_fails_over(rdma->boot) &&
        (by_link || error == IBV_WC_WR_FLUSH_ERR)) {
        if (by_link)
            rdma_explain(qp->peer, qp->route, error);
        if (first || by_link)
            gda_net_cut(rdma->net, qp->peer->base, by_link ? gda_last_error() : NULL);
        return;
    }
    if (qp->peer->connected && !qp->peer->lost &&
        (!rdma->failed || rdma->failed->error == IBV_WC_WR_FLUSH_ERR))
        rdma->failed = qp;
}

void rdma_report_flushes(struct rdma_qp *qp)
{
    for (; qp->flush_count && qp->flushes[qp->first_flush].after <= qp->done; qp->flush_count--) {
        gda_endpoint_finish(qp->endpoint, &qp->flushes[qp->first_flush].task);
        qp->first_flush = (qp->first_flush + 1) % RDMA_FLUSHES;
    }
}

static void take(struct rdma *rdma, const struct rdma_nic *nic, const struct ibv_wc *completion)
{
    size_t place = (completion->wr_id & ~RDMA_RECEIVED) >> 32, index = place % (1U << RDMA_QP_BITS);
    const struct rdma_peer *peer = &rdma->peers[place >> RDMA_QP_BITS];
    struct rdma_qp *qp =
        peer->qps && index <= (size_t)(peer->stream - peer->qps) ? &peer->qps[index] : NULL;

    /* Some NICs keep the completions of a queue pair that was destroyed when its probe failed. */
    if (!qp || !qp->handle || qp->handle->qp_num != completion->qp_num ||
        nic != &rdma->nics[qp->nic])
        return;
    if (completion->status != IBV_WC_SUCCESS) {
        rdma_qp_fail(qp, completion->status);
    } else if (completion->wr_id & RDMA_RECEIVED) {
        qp->lengths[qp->arrived++ % RDMA_SLOTS] = completion->byte_len;
        rdma_activate(qp);
    } else {
        qp->done += (uint32_t)(completion->wr_id - qp->done);
        rdma_report_flushes(qp);
    }
}

static void fail_nic(const struct rdma *rdma, const struct rdma_nic *nic)
{
    gda_net_fail(rdma->net, NULL,
                 GDA_FAIL(GDA_ERR_SYSTEM, "%s (on %s) has failed; see dmesg", nic->name,
                          rdma->boot->peer_info[rdma->boot->rank].host));
}

bool rdma_poll(struct rdma *rdma)
{
    struct ibv_wc completions[AT_ONCE];
    bool busy = false;

    for (const struct rdma_nic *nic = rdma->nics; nic < rdma->nics + rdma->info.nics; nic++) {
        for (const struct rdma_cq *cq = nic->cqs; cq; cq = cq->next) {
            int count = ibv_poll_cq(cq->handle, AT_ONCE, completions);
            if (count < 0)
                fail_nic(rdma, nic);
            for (int i = 0; i < count; i++)
                take(rdma, nic, &completions[i]);
            busy |= count > 0;
        }
    }
    return busy;
}

static void fail(struct rdma *rdma, struct rdma_peer *peer, unsigned channel,
                 enum ibv_wc_status error)
{
    struct gda_net_peer *base = peer->base;

    if (base->path == GDA_PATH_DIRECT)
        gda_count(&peer->queues[channel].errors, 1);
    else if (channel < base->channels)
        gda_count(&base->endpoints[channel].counters.errors, 1);
    gda_net_fail(rdma->net, base, rdma_explain(peer, channel, error));

    /* Independent ranks go on, and another peer's error may have come at the same time. */
    peer->lost = true;
    rdma->failed = NULL;
    GDA_EACH_PEER (each, rdma->net) {
        const struct rdma_peer *other = rdma_peer_of(rdma, each);
        for (struct rdma_qp *qp = other->qps; other->connected && qp <= other->stream; qp++)
            if (qp->error)
                rdma_qp_fail(qp, qp->error);
    }
}

/* An idle queue pair has no completion by which to learn that its NIC has failed. */
static void take_events(struct rdma *rdma)
{
    if (++rdma->passes % 64 || gda_now() < rdma->events_due)
        return;
    rdma->events_due = gda_deadline(EVENT_INTERVAL);
    for (const struct rdma_nic *nic = rdma->nics; nic < rdma->nics + rdma->info.nics; nic++) {
        for (enum ibv_event_type type; rdma_device_event(nic, &type);)
            gda_log(rdma->boot, "%s reports an event: %s", nic->name,
                    verbs.ibv_event_type_str(type));
        if (rdma_device_failed(nic))
            fail_nic(rdma, nic);
    }
    rdma_direct_query(rdma);
}

bool rdma_progress(void *state, bool receive)
{
    struct rdma *rdma = state;
    unsigned channels = rdma->boot->channels;
    size_t endpoint = 0;
    bool busy = rdma_direct_ring(rdma);

    take_events(rdma);
    if (receive)
        busy |= rdma_poll(rdma);
    busy |= rdma_serve_active(rdma, receive);
    enum ibv_wc_status error = receive ? rdma_direct_poll_errors(rdma, &endpoint) : IBV_WC_SUCCESS;
    if (!error && !rdma->failed)
        return busy;

    /* A peer that failed first has sent its reason, which is the root cause. */
    while (rdma_poll(rdma) && !gda_fault_for_engine(rdma->net->control))
        rdma_serve_active(rdma, GDA_SEND_AND_RECEIVE);
    rdma_serve_active(rdma, GDA_SEND_AND_RECEIVE);
    if (gda_fault_for_engine(rdma->net->control))
        return true;

    const struct rdma_qp *qp = rdma->failed;
    if (error)
        fail(rdma, &rdma->peers[endpoint / channels], endpoint % channels, error);
    else
        fail(rdma, qp->peer, qp->channel, qp->error);
    return true;
}

bool rdma_send_fault(void *state, uint64_t fault, const char *reason)
{
    struct rdma *rdma = state;
    bool fault_sent = true;

    rdma_poll(rdma);
    GDA_EACH_PEER (base, rdma->net) {
        const struct rdma_peer *peer = rdma_peer_of(rdma, base);
        const struct rdma_qp *stream = peer->stream;
        if (peer->connected && !stream->error && peer != rdma->self)
            fault_sent &= gda_framer_send_fault(stream->framer, fault, reason) &&
                          stream->done == stream->posted;
    }
    return fault_sent;
}

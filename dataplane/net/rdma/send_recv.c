/* Two-sided sends and receives: active messages, and on a peer's stream its frames. */
#include <string.h>
#include <sys/param.h>

#include "dataplane/net/rdma/qp.h"

static char *incoming(const struct rdma_qp *qp, uint64_t number)
{
    return qp->slots + number % RDMA_SLOTS * qp->slot_bytes;
}

static uint32_t key_of_slots(const struct rdma_qp *qp)
{
    return qp->peer->slot_keys[qp->nic]->lkey;
}

char *rdma_send_slot(const struct rdma_qp *qp)
{
    bool in_flight = qp->done < qp->sent_as[qp->sent % RDMA_SLOTS];
    return in_flight ? NULL : incoming(qp, qp->sent) + RDMA_SLOTS * qp->slot_bytes;
}

void rdma_send(struct rdma_qp *qp, size_t bytes)
{
    struct ibv_send_wr *request =
        rdma_add(qp, IBV_WR_SEND, (uintptr_t)rdma_send_slot(qp), (uint32_t)bytes, key_of_slots(qp));

    request->send_flags |= bytes <= qp->most_inline ? IBV_SEND_INLINE : 0;
    qp->sent_lengths[qp->sent % RDMA_SLOTS] = (uint32_t)bytes;
    qp->sent_as[qp->sent++ % RDMA_SLOTS] = qp->posted;
}

void rdma_post_recv(struct rdma_qp *qp, uint64_t number)
{
    if (qp->error)
        return;

    struct ibv_sge slot = {(uintptr_t)incoming(qp, number), (uint32_t)qp->slot_bytes,
                           key_of_slots(qp)};
    struct ibv_recv_wr request = {rdma_request_id(qp, 0) | RDMA_RECEIVED, NULL, &slot, 1}, *refused;

    if (ibv_post_recv(qp->handle, &request, &refused) != 0)
        rdma_qp_fail(qp, IBV_WC_LOC_QP_OP_ERR);
}

enum slot_copy {
    TO_SLOT,
    FROM_SLOT,
};

/* Copies between a slot and the parts, from `skip` bytes into these. Returns how much fitted. */
static size_t copy_parts(char *slot, size_t room, const struct iovec *parts, unsigned count,
                         size_t skip, enum slot_copy direction)
{
    bool outward = direction == TO_SLOT;
    size_t copied = 0;

    for (const struct iovec *part = parts; part < parts + count && copied < room; part++) {
        size_t skipped = MIN(skip, part->iov_len);
        size_t bytes = MIN(part->iov_len - skipped, room - copied);
        char *start = (char *)part->iov_base + skipped;
        memcpy(outward ? slot + copied : start, outward ? start : slot + copied, bytes);
        skip -= skipped;
        copied += bytes;
    }
    return copied;
}

static size_t stream_write(struct gda_stream_ops *ops, struct gda_parts_out parts)
{
    struct rdma_qp *qp = (struct rdma_qp *)ops;
    size_t wrote = 0;

    for (char *slot; !qp->error && (slot = rdma_send_slot(qp));) {
        size_t bytes = copy_parts(slot, qp->slot_bytes, parts.list, parts.count, wrote, TO_SLOT);
        if (!bytes)
            break;
        rdma_send(qp, bytes);
        rdma_post_batch(qp->peer->rdma);
        wrote += bytes;
    }
    return wrote;
}

static size_t stream_read(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct rdma_qp *qp = (struct rdma_qp *)ops;
    size_t got = 0;

    while (qp->taken != qp->arrived) {
        size_t left = qp->lengths[qp->taken % RDMA_SLOTS] - qp->read;
        size_t bytes =
            copy_parts(incoming(qp, qp->taken) + qp->read, left, parts, count, got, FROM_SLOT);
        got += bytes;
        qp->read += bytes;
        if (bytes < left)
            break;
        qp->read = 0;
        rdma_post_recv(qp, qp->taken++);
    }
    return got;
}

gda_status rdma_stream_open(struct rdma_qp *stream)
{
    stream->ops = (struct gda_stream_ops){stream_write, stream_read};
    return gda_framer_open(stream->peer->rdma->net, stream->peer->base, &stream->ops,
                           &stream->framer);
}

/* A full message queue keeps the slots taken, which is the sender's back-pressure. */
static bool deliver_messages(struct rdma_qp *qp)
{
    const struct gda_net *net = qp->peer->rdma->net;
    uint64_t taken = qp->taken;

    while (qp->taken != qp->arrived) {
        struct gda_message message = {0};
        memcpy(&message, incoming(qp, qp->taken), qp->lengths[qp->taken % RDMA_SLOTS]);
        message.source = qp->peer->base->rank;
        if (message.bytes > sizeof message.data ||
            (message.channel >= net->boot->channels && message.channel != GDA_TO_ENGINE))
            rdma_qp_fail(qp, IBV_WC_BAD_RESP_ERR);
        if (qp->error || !gda_message_push(net->control->own, &message))
            break;
        rdma_post_recv(qp, qp->taken++);
    }
    return qp->taken != taken;
}

void rdma_activate(struct rdma_qp *qp)
{
    if (qp->active)
        return;
    qp->active = true;
    qp->next_active = qp->peer->rdma->active;
    qp->peer->rdma->active = qp;
}

bool rdma_serve_active(struct rdma *rdma, bool receive)
{
    struct rdma_qp *next = rdma->active;
    bool busy = false;

    rdma->active = NULL;
    for (struct rdma_qp *qp = next; qp; qp = next) {
        struct gda_framer *framer = qp->framer;
        next = qp->next_active;
        if (receive)
            busy |= framer ? gda_framer_receive(framer) : deliver_messages(qp);
        if (framer)
            busy |= gda_framer_send(framer);
        bool repeats = qp->journal && !qp->error && !rdma_repeat(qp);
        qp->active = false;
        if (repeats || qp->taken != qp->arrived ||
            (framer && (gda_framer_must_send(framer) || gda_framer_must_receive(framer))))
            rdma_activate(qp);
    }
    return busy;
}

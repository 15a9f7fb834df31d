/* What lanes send and receive: the host's messages, and on a peer's stream its wire. */
#include <string.h>

#include "dataplane/net/rdma/rdma.h"

static char *incoming(const struct rdma_lane *lane, uint64_t number)
{
    return lane->slots + number % RDMA_SLOTS * lane->slot_bytes;
}

static uint32_t key_of_slots(const struct rdma_lane *lane)
{
    return lane->peer->rdma->nics[lane->nic].slots->lkey;
}

char *rdma_outgoing(const struct rdma_lane *lane)
{
    bool in_flight = lane->done < lane->sent_as[lane->sent % RDMA_SLOTS];
    return in_flight ? NULL : incoming(lane, lane->sent) + RDMA_SLOTS * lane->slot_bytes;
}

void rdma_send(struct rdma_lane *lane, size_t bytes)
{
    struct ibv_send_wr *request = rdma_add(lane, IBV_WR_SEND, (uintptr_t)rdma_outgoing(lane),
                                           (uint32_t)bytes, key_of_slots(lane));

    request->send_flags |= bytes <= lane->most_inline ? IBV_SEND_INLINE : 0;
    lane->sent_as[lane->sent++ % RDMA_SLOTS] = lane->posted;
}

void rdma_expect(struct rdma_lane *lane, uint64_t number)
{
    struct ibv_sge slot = {(uintptr_t)incoming(lane, number), (uint32_t)lane->slot_bytes,
                           key_of_slots(lane)};
    struct ibv_recv_wr request = {rdma_request_id(lane, 0) | RDMA_RECEIVED, NULL, &slot, 1},
                       *refused;

    if (ibv_post_recv(lane->pair, &request, &refused) != 0)
        rdma_lane_fail(lane, IBV_WC_LOC_QP_OP_ERR);
}

/* Copies between a slot and the parts, from `skip` bytes into these. Returns how much fitted. */
static size_t copy_parts(char *slot, size_t room, const struct iovec *parts, unsigned count,
                         size_t skip, bool outward)
{
    size_t copied = 0;

    for (const struct iovec *part = parts; part < parts + count && copied < room; part++) {
        size_t skipped = skip < part->iov_len ? skip : part->iov_len,
               left = part->iov_len - skipped;
        size_t bytes = left < room - copied ? left : room - copied;
        char *start = (char *)part->iov_base + skipped;
        memcpy(outward ? slot + copied : start, outward ? start : slot + copied, bytes);
        skip -= skipped;
        copied += bytes;
    }
    return copied;
}

static size_t stream_write(struct gda_carrier *carrier, const struct iovec *parts, unsigned count)
{
    struct rdma_lane *lane = (struct rdma_lane *)carrier;
    size_t wrote = 0;

    for (char *slot; !lane->error && (slot = rdma_outgoing(lane));) {
        size_t bytes = copy_parts(slot, lane->slot_bytes, parts, count, wrote, true);
        if (!bytes)
            break;
        rdma_send(lane, bytes);
        rdma_ring(lane->peer->rdma);
        wrote += bytes;
    }
    return wrote;
}

static size_t stream_read(struct gda_carrier *carrier, const struct iovec *parts, unsigned count)
{
    struct rdma_lane *lane = (struct rdma_lane *)carrier;
    size_t got = 0;

    while (lane->taken != lane->arrived) {
        size_t left = lane->lengths[lane->taken % RDMA_SLOTS] - lane->read;
        size_t bytes =
            copy_parts(incoming(lane, lane->taken) + lane->read, left, parts, count, got, false);
        got += bytes;
        lane->read += bytes;
        if (bytes < left)
            break;
        lane->read = 0;
        rdma_expect(lane, lane->taken++);
    }
    return got;
}

gda_status rdma_stream_open(struct rdma_lane *stream)
{
    stream->carrier = (struct gda_carrier){stream_write, stream_read};
    return gda_wire_open(stream->peer->rdma->engine, stream->peer->link, &stream->carrier,
                         &stream->wire);
}

/* A full lobby keeps the slots taken, and so in the end holds the sender up. */
static bool deliver_letters(struct rdma_lane *lane)
{
    const gda_comm *comm = lane->peer->rdma->comm;
    uint64_t taken = lane->taken;

    while (lane->taken != lane->arrived) {
        struct gda_letter letter = {0};
        memcpy(&letter, incoming(lane, lane->taken), lane->lengths[lane->taken % RDMA_SLOTS]);
        letter.source = lane->peer->link->rank;
        if (letter.bytes > sizeof letter.data || letter.channel >= comm->handle.channels)
            rdma_lane_fail(lane, IBV_WC_BAD_RESP_ERR);
        if (lane->error || !gda_letter_deliver(gda_lobby_of(comm, comm->near_self), &letter))
            break;
        rdma_expect(lane, lane->taken++);
    }
    return lane->taken != taken;
}

void rdma_list(struct rdma_lane *lane)
{
    if (lane->listed)
        return;
    lane->listed = true;
    lane->next_listed = lane->peer->rdma->listed;
    lane->peer->rdma->listed = lane;
}

bool rdma_serve(struct rdma *rdma, bool receive)
{
    struct rdma_lane *next = rdma->listed;
    bool busy = false;

    rdma->listed = NULL;
    for (struct rdma_lane *lane = next; lane; lane = next) {
        struct gda_wire *wire = lane->wire;
        next = lane->next_listed;
        if (receive)
            busy |= wire ? gda_wire_pull(wire) : deliver_letters(lane);
        if (wire)
            busy |= gda_wire_push(wire);
        lane->listed = false;
        if (lane->taken != lane->arrived ||
            (wire && (gda_wire_must_push(wire) || gda_wire_must_pull(wire))))
            rdma_list(lane);
    }
    return busy;
}

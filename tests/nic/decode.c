/* Copies a work request out of its ring, and checks its form. */
#include "tests/nic/nic.h"

#define MALFORMED(...) qp_violation(qp, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, __VA_ARGS__)
#define BAD_LENGTH(...) qp_violation(qp, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, __VA_ARGS__)

/* How many segments precede the data, or 0 for an unknown operation. */
static unsigned header_of(uint8_t opcode)
{
    if (opcode == MLX5_OPCODE_NOP || opcode == OPCODE_DUMP || is_send(opcode))
        return 1;
    if (opcode == MLX5_OPCODE_RDMA_WRITE || opcode == MLX5_OPCODE_RDMA_WRITE_IMM ||
        opcode == MLX5_OPCODE_RDMA_READ)
        return 2;
    return is_atomic(opcode) ? 3 : 0;
}

static int decode_data(const struct qp *qp, struct request *request, unsigned segments)
{
    struct packet *packet = &request->packet;
    uint32_t first = segments ? be32toh(request->data->byte_count) : 0;
    uint64_t length = 0;

    if (first & MLX5_INLINE_SEG) {
        length = first & ~MLX5_INLINE_SEG;
        if (fetches(packet->opcode) || packet->opcode == OPCODE_DUMP)
            return MALFORMED("operation %#x cannot be inline", packet->opcode);
        if (segments != (length + 4 + 15) / 16)
            return MALFORMED("the segment count gives %u segments to %u inline bytes", segments,
                             (unsigned)length);
        request->inlined = (const char *)request->data + 4;
    } else {
        request->segments = segments;
    }
    for (unsigned i = 0; i < request->segments; i++) {
        uint32_t bytes = be32toh(request->data[i].byte_count);
        if (!bytes || bytes & MLX5_INLINE_SEG)
            return BAD_LENGTH("a data segment has length %#x", bytes);
        length += bytes;
    }
    if (is_atomic(packet->opcode) && (segments != 1 || length != 8))
        return BAD_LENGTH("an atomic needs one data segment of eight bytes");
    if (length > qp->device->set.max_message)
        return BAD_LENGTH("%llu bytes exceed the largest message, %u", (unsigned long long)length,
                          qp->device->set.max_message);
    request->high = packet->length = length;
    return 0;
}

static int decode(const struct qp *qp, struct request *request)
{
    const struct mlx5_wqe_ctrl_seg *control = (const void *)request->copy;
    const struct mlx5_wqe_raddr_seg *remote = (const void *)(control + 1);
    const struct mlx5_wqe_atomic_seg *atomic = (const void *)(control + 2);
    struct packet *packet = &request->packet;
    uint32_t head = be32toh(control->opmod_idx_opcode), number = be32toh(control->qpn_ds) >> 8;
    unsigned segments = be32toh(control->qpn_ds) & 0xff, header = header_of(packet->opcode);
    unsigned fence = control->fm_ce_se >> 5;

    if ((uint16_t)(head >> 8) != (uint16_t)request->index)
        return MALFORMED("request %u was rung, but its block holds index %u: unwritten or stale",
                         (uint16_t)request->index, (uint16_t)(head >> 8));
    if (number != qp->verbs.qp_num)
        return MALFORMED("request %u names QP %#x", (uint16_t)request->index, number);
    if (!header || (is_atomic(packet->opcode) && !qp->device->set.atomics))
        return MALFORMED("the device lacks operation %#x", packet->opcode);
    if (segments < header || blocks_of(segments) != request->blocks)
        return MALFORMED("a segment count of %u does not suit operation %#x, or was not all rung",
                         segments, packet->opcode);
    if (head >> 24 || control->signature || control->dci_stream_channel_id || fence > 4 ||
        control->fm_ce_se & 0x15 || (header > 1 && remote->reserved))
        return MALFORMED("request %u has reserved bits set", (uint16_t)request->index);
    if (fetches(packet->opcode) && qp->raw && (qp->scatters || qp->signals_all))
        return MALFORMED("a result may arrive in the completion entry: set "
                         "MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE and leave sq_sig_all zero");
    if (fetches(packet->opcode) && !qp->route.reads)
        return MALFORMED("a read or atomic needs a max_rd_atomic above zero");

    request->signalled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    request->fenced = fence > 1;
    packet->solicited = control->fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    packet->immediate = control->imm;
    if (header > 1) {
        packet->address = be64toh(remote->raddr);
        packet->key = be32toh(remote->rkey);
    }
    if (header > 2) {
        packet->operand = be64toh(atomic->swap_add);
        packet->compare = be64toh(atomic->compare);
    }
    request->data = (const void *)(control + header);
    return packet->opcode == MLX5_OPCODE_NOP ? 0 : decode_data(qp, request, segments - header);
}

struct request *request_fetch(const struct qp *qp)
{
    uint64_t index = qp->nic.fetched;
    uint64_t head = be64toh(LOAD(*(uint64_t *)block_at(qp, index)));
    unsigned blocks = blocks_of((uint8_t)head);

    if (!blocks || blocks > 16 || blocks > qp->nic.rung - index)
        blocks = 1;

    struct request *request = nic_zeroed(sizeof *request + blocks * MLX5_SEND_WQE_BB);
    request->index = index;
    request->blocks = blocks;
    request->packet.route = qp->route;
    request->packet.opcode = head >> 32;
    if (LOAD(qp->state) == IBV_QPS_ERR) {
        request->syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
        return request;
    }
    for (size_t i = 0; i < blocks; i++) {
        if (qp->raw)
            dma_note_read(block_at(qp, index + i), MLX5_SEND_WQE_BB);
        memcpy((char *)request->copy + i * MLX5_SEND_WQE_BB, block_at(qp, index + i),
               MLX5_SEND_WQE_BB);
    }
    request->syndrome = decode(qp, request);
    return request;
}

/* Hardware fetches a request again whenever it retransmits. */
bool request_unchanged(const struct qp *qp, const struct request *request)
{
    for (size_t i = 0; i < request->blocks; i++)
        if (memcmp((const char *)request->copy + i * MLX5_SEND_WQE_BB,
                   block_at(qp, request->index + i), MLX5_SEND_WQE_BB) != 0)
            return qp_violation(qp, false, "request %u was overwritten before it completed",
                                (uint16_t)request->index);
    return true;
}

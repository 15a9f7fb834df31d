/* Serves a send queue: admits requests in order, and delivers them in any that is allowed. */
#include <stdlib.h>

#include "tests/nic/nic.h"

enum {
    WINDOW = 64,
    SINK_AFTER = 64, /* requests, so that a start-up check passes */
    RECEIVER_NOT_READY_NS = 640000,
};

/* SplitMix64 */
static uint64_t draw(struct qp *qp)
{
    uint64_t bits = qp->nic.random += 0x9e3779b97f4a7c15;

    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static uint64_t delay(struct qp *qp)
{
    uint64_t most = nic.set.delay_us * 1000ULL;
    return most ? draw(qp) % (draw(qp) % 128 ? most : 25 * most) : 0;
}

static bool stays_local(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_NOP || opcode == OPCODE_DUMP;
}

static int move_local(const struct qp *qp, const struct request *request, uint32_t offset,
                      uint32_t bytes, char *staged)
{
    pthread_mutex_lock(&nic.memory);
    bool moved = list_move(qp, request->data, request->segments, offset, bytes, staged,
                           fetches(request->packet.opcode));
    pthread_mutex_unlock(&nic.memory);
    return moved ? 0 : MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
}

static int transmit(const struct qp *qp, const struct packet *packet, char *data)
{
    const struct settings *set = &qp->device->set;
    bool dropped = packet->length > set->route_mtu && 128U << packet->route.mtu > set->route_mtu;
    /* Two limited members of a partition cannot talk. */
    bool shut_out = set->partitions && !qp->attr.pkey_index;
    bool astray = set->devx == DEVX_ASTRAY && qp->devx_ring.at && qp->route.to != qp->verbs.qp_num;

    if (set->no_route && LOAD(set->down))
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    return LOAD(set->down) || dropped || shut_out || astray ? GONE : wire_send(packet, data);
}

/* A peer that is not yet receiving gets as long as the retries last. A timeout of 0 is for ever. */
static bool keeps_trying(struct qp *qp, int outcome, uint64_t now)
{
    if (outcome != NOT_READY)
        return outcome == GONE && !qp->attr.timeout;
    if (!qp->nic.refused_since)
        qp->nic.refused_since = now;
    return !qp->attr.timeout ||
           now - qp->nic.refused_since < (4096ULL << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
}

/* Finds a request's faults before it arrives, so that nothing after a faulty one can arrive either.
 */
static int vet(struct qp *qp, struct request *request)
{
    struct packet probe = request->packet;
    int outcome = move_local(qp, request, 0, probe.length, NULL);

    probe.probe = true;
    return outcome || stays_local(probe.opcode) ? outcome : transmit(qp, &probe, NULL);
}

static bool admit(struct worker *worker, struct qp *qp, uint64_t now)
{
    struct progress *at = &qp->nic;
    struct device *device = qp->device;

    if (at->fetched == at->rung || at->in_flight == (nic.set.sink ? 1 : WINDOW) ||
        (at->first && at->last->syndrome))
        return false;

    struct request *request = request_fetch(qp);
    struct packet *packet = &request->packet;
    if (!request->syndrome) {
        if (device->set.fail_link && ADD(device->sent, 1) >= device->set.fail_link)
            link_fail(device);
        int outcome = vet(qp, request);
        if (keeps_trying(qp, outcome, now)) {
            free(request);
            return false;
        }
        request->syndrome = outcome == NOT_READY ? GONE : outcome;
        if (outcome == MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR ||
            outcome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR)
            packet->refusal = outcome;
    }
    packet->fetched_at = now;
    request->delivered = request->syndrome;
    request->due = qp->nic.clock + delay(qp);
    request->relaxed = packet->key & KEY_RELAXED && packet->length &&
                       (packet->opcode == MLX5_OPCODE_RDMA_WRITE || is_atomic(packet->opcode));
    request->tail_first =
        request->relaxed && packet->length >= 128 && nic.set.delay_us && draw(qp) % 4 == 0;
    *(at->first ? &at->last->next : &at->first) = request;
    at->last = request;
    at->fetched += request->blocks;
    at->in_flight++;
    at->admitted++;
    worker->requests++;
    return true;
}

/* Pieces end on the target's cache lines. */
static void choose_piece(const struct request *request, struct packet *piece)
{
    uint32_t from = request->low, to = request->high;

    if (request->tail_first) {
        from = to > PIECE ? to - PIECE / 2 : to / 2;
        from -= (piece->address + from) % 64;
    } else if (to - from > PIECE) {
        to = from + PIECE - (piece->address + from) % 64;
    }
    piece->offset = from;
    piece->bytes = to - from;
    piece->last = piece->bytes == request->high - request->low;
}

static int move_piece(const struct qp *qp, const struct request *request,
                      const struct packet *piece, char *staged)
{
    int outcome = 0;

    if (request->inlined)
        memcpy(staged, request->inlined + piece->offset, piece->bytes);
    else if (!fetches(piece->opcode))
        outcome = move_local(qp, request, piece->offset, piece->bytes, staged);
    if (!outcome && !stays_local(piece->opcode))
        outcome = transmit(qp, piece, staged);
    if (outcome || !fetches(piece->opcode))
        return outcome;
    if (is_atomic(piece->opcode) && qp->raw)
        *(uint64_t *)staged = htobe64(*(uint64_t *)staged);
    return move_local(qp, request, piece->offset, piece->bytes, staged);
}

static void advance(struct worker *worker, struct qp *qp, struct request *request, uint64_t now)
{
    struct packet piece = request->packet;

    choose_piece(request, &piece);
    int outcome = move_piece(qp, request, &piece, worker->staging);
    if (outcome == NO_RECEIVE && qp->attr.rnr_retry != 7 && request->tries >= qp->attr.rnr_retry)
        outcome = MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
    if (outcome == NO_RECEIVE || keeps_trying(qp, outcome, now)) {
        request->tries++;
        request->due = qp->nic.clock + RECEIVER_NOT_READY_NS;
        return;
    }
    request->syndrome = outcome == NOT_READY ? GONE : outcome;
    request->delivered = outcome || piece.last;
    if (request->delivered || request->tail_first)
        request->due = qp->nic.clock + delay(qp);
    if (request->tail_first)
        request->high = piece.offset;
    else
        request->low += piece.bytes;
    request->tail_first = false;
}

/* What has yet to arrive, ahead of the request in hand. */
struct ahead {
    bool reads, atomics, writes;
};

static bool overlaps_earlier(const struct qp *qp, const struct request *atomic)
{
    for (const struct request *other = qp->nic.first; other != atomic; other = other->next)
        if (!other->delivered && other->packet.address < atomic->packet.address + 8 &&
            atomic->packet.address < other->packet.address + other->packet.length)
            return true;
    return false;
}

static bool only_reads(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_RDMA_READ || opcode == OPCODE_DUMP;
}

static bool may_deliver(const struct qp *qp, const struct request *request, struct ahead ahead)
{
    if (!nic.set.delay_us || only_reads(request->packet.opcode))
        return !ahead.reads && !ahead.atomics && !ahead.writes;
    if (is_atomic(request->packet.opcode))
        return (request->relaxed || !ahead.writes) && !overlaps_earlier(qp, request);
    if (qp->device->set.adaptive && request->packet.opcode == MLX5_OPCODE_RDMA_WRITE)
        return true;
    return request->relaxed || (!ahead.atomics && !ahead.writes);
}

static bool deliver(struct worker *worker, struct qp *qp, uint64_t now)
{
    struct ahead ahead = {0};
    bool moved = false;

    for (struct request *request = qp->nic.first; request; request = request->next) {
        uint8_t opcode = request->packet.opcode;

        if (request->fenced && (ahead.reads || ahead.atomics))
            break;
        if (!request->delivered && request->due <= qp->nic.clock &&
            may_deliver(qp, request, ahead)) {
            advance(worker, qp, request, now);
            worker->overtakes +=
                request->delivered && (ahead.reads || ahead.atomics || ahead.writes);
            moved = true;
        }
        if (request->syndrome || (request->tries && !request->delivered))
            break;
        if (!request->delivered)
            *(only_reads(opcode)  ? &ahead.reads
              : is_atomic(opcode) ? &ahead.atomics
                                  : &ahead.writes) = true;
    }
    return moved;
}

static void report(struct qp *qp, uint64_t index, unsigned blocks, const struct packet *packet,
                   int syndrome)
{
    struct mlx5_cqe64 entry = {.byte_cnt = htobe32(fetches(packet->opcode) ? packet->length : 0),
                               .sop_drop_qpn = htobe32((uint32_t)packet->opcode << 24),
                               .wqe_counter = htobe16(index),
                               .op_own = MLX5_CQE_REQ << 4};

    qp->nic.reported = index + blocks;
    cq_push((struct cq *)qp->verbs.send_cq, qp, &entry, syndrome);
}

static bool retire(struct qp *qp)
{
    struct request *request = qp->nic.first;

    if (!request)
        return false;
    if (LOAD(qp->state) == IBV_QPS_ERR && !request->syndrome)
        request->syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    else if (!request->syndrome && (!request->delivered || request->due > qp->nic.clock))
        return false;
    /* It has arrived, but its acknowledgement is lost with the link. */
    if (!request->syndrome && LOAD(qp->device->set.down))
        request->syndrome = GONE;
    if (!request->syndrome && !request_unchanged(qp, request))
        request->syndrome = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    /* A refusal stops the target too, but only now that all before it have arrived. */
    if (request->packet.refusal && request->syndrome == request->packet.refusal)
        transmit(qp, &request->packet, NULL);
    if (request->syndrome)
        STORE(qp->state, IBV_QPS_ERR);
    if (request->syndrome || request->signalled)
        report(qp, request->index, request->blocks, &request->packet, request->syndrome);
    qp->nic.first = request->next;
    qp->nic.in_flight--;
    /* Whatever else went wrong, only the first cause is reported. */
    if (request->syndrome && request->next)
        request->next->syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    free(request);
    return true;
}

/* Completes relaxed writes from their first 32 bytes, up to the first request of another kind. */
uint64_t requester_sink(struct worker *worker, struct qp *qp, const char *blocks, uint64_t count)
{
    static const struct packet write = {.opcode = MLX5_OPCODE_RDMA_WRITE};
    struct progress *at = &qp->nic;
    uint64_t first = at->fetched, done = 0;

    if (!nic.set.sink || at->first || at->admitted < SINK_AFTER || LOAD(qp->state) != IBV_QPS_RTS)
        return 0;
    for (; done < count; done++) {
        const struct mlx5_wqe_ctrl_seg *control = (const void *)(blocks + done * MLX5_SEND_WQE_BB);
        const struct mlx5_wqe_raddr_seg *remote = (const void *)(control + 1);
        uint64_t index = first + done;

        __builtin_prefetch((const char *)control + 2048);
        /* Only those of one block, so that the next one's place need not wait for this load. */
        if (be32toh(control->opmod_idx_opcode) != ((index & 0xffff) << 8 | write.opcode) ||
            !(be32toh(remote->rkey) & KEY_RELAXED) ||
            blocks_of(be32toh(control->qpn_ds) & 0xff) != 1)
            break;
        /* An entry on a GPU is slow to write, so a later one stands for it where that is near. */
        if (control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE &&
            (!qp->devx_ring.gpu || at->rung - index <= WINDOW))
            report(qp, index, 1, &write, 0);
    }
    at->fetched += done;
    worker->requests += done;
    return done;
}

bool requester_step(struct worker *worker, struct qp *qp)
{
    bool moved = doorbell_listen(qp);

    worker->doorbells += moved;
    while (requester_sink(worker, qp, block_at(qp, qp->nic.fetched),
                          blocks_in_a_row(qp, qp->nic.fetched, qp->nic.rung)))
        moved = true;
    if (!qp->nic.first && qp->nic.fetched == qp->nic.rung)
        return moved;

    /* Were the clock to leap while the model waits for a core, all would arrive at once, in order.
     */
    uint64_t now = now_ns(), passed = now - qp->nic.stepped_at, most = nic.set.delay_us * 500ULL;
    qp->nic.clock += most && passed > most ? most : passed;
    qp->nic.stepped_at = now;
    while (admit(worker, qp, now))
        moved = true;
    if (LOAD(qp->state) != IBV_QPS_ERR)
        moved |= deliver(worker, qp, now);
    while (retire(qp))
        moved = true;
    return moved;
}

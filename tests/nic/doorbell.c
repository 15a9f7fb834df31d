/* Hears a send queue's doorbell, and checks it against the record and the room in the ring. */
#include <inttypes.h>
#include <sys/param.h>

#include "tests/nic/nic.h"

enum {
    SPANS_PER_QUEUE = MAX_BLOCKS * MLX5_SEND_WQE_BB / PIECE + 1,
    QUEUES_AT_ONCE = MAX_SPANS / SPANS_PER_QUEUE,
};

static const uint32_t *record_of(const struct qp *qp)
{
    return (uint32_t *)qp->record.base + MLX5_SND_DBR;
}

static bool deaf(const struct qp *qp)
{
    return (qp->raw && qp->device->set.mlx5 == MLX5_DEAF) ||
           (qp->devx_ring.at && qp->device->set.devx == DEVX_DEAF);
}

static void halt(struct qp *qp)
{
    STORE(qp->state, IBV_QPS_ERR);
    events_push(&context_of(qp->verbs.context)->events, IBV_EVENT_QP_FATAL, qp);
}

/* `step` is how far the ring goes beyond the one before. */
static bool sound(const struct qp *qp, uint64_t value, uint16_t step, uint32_t record)
{
    const struct progress *at = &qp->nic;
    uint32_t number = be64toh(value) >> 8 & 0xffffff;
    uint16_t index = be64toh(value) >> 40;
    uint64_t recorded = at->rung + (uint16_t)(record - at->rung);

    if (LOAD(qp->state) != IBV_QPS_RTS)
        return qp_violation(qp, false, "the doorbell rang before the queue was ready to send");
    if (number != qp->verbs.qp_num)
        return qp_violation(qp, false, "the doorbell names QP %#x", number);
    if (step > MAX_BLOCKS)
        return qp_violation(qp, false, "the doorbell went back from %u to %u", (uint16_t)at->asked,
                            (uint16_t)(at->asked + step));
    if (at->asked + step - at->reported > qp->blocks)
        return qp_violation(qp, false,
                            "send queue overrun: %" PRIu64 " blocks are rung and %" PRIu64
                            " reported complete, in a ring of %u",
                            at->asked + step, at->reported, qp->blocks);
    if (record >> 16 || recorded - at->reported > qp->blocks)
        return qp_violation(qp, false,
                            "the doorbell record holds %#x, which is not between the %u rung and "
                            "an overrun",
                            record, (uint16_t)at->rung);
    if (step && !qp->devx_ring.at && (uint8_t)be64toh(value) &&
        value != LOAD(*(uint64_t *)block_at(qp, index)))
        return qp_violation(qp, false, "the doorbell differs from request %u", index);
    return true;
}

/* Lists a DevX queue's blocks from `first` on, as far as they have been rung. */
static size_t spans_since(const struct qp *qp, uint64_t first, struct span *spans)
{
    size_t count = 0;

    for (uint64_t blocks; first < qp->nic.rung && count < SPANS_PER_QUEUE; first += blocks) {
        uint64_t place = first % qp->blocks;
        size_t at = place * MLX5_SEND_WQE_BB;
        blocks = MIN(MIN(qp->nic.rung - first, qp->blocks - place), PIECE / MLX5_SEND_WQE_BB);
        spans[count++] =
            (struct span){qp->send_ring + at, qp->devx_ring.at + at, blocks * MLX5_SEND_WQE_BB};
    }
    return count;
}

static void hear(struct qp *qp, uint64_t value, unsigned half)
{
    struct progress *at = &qp->nic;
    /* With no segment count, the index is already that of the next free block. */
    uint16_t next = (be64toh(value) >> 40) + blocks_of((uint8_t)be64toh(value));
    uint16_t step = next - at->asked;
    uint32_t record = be32toh(LOAD(*record_of(qp)));

    dma_acquire(qp->record.base);
    dma_acquire(record_of(qp));
    dma_acquire(qp->doorbell + half * REGISTER_HALF / 8);
    /* The register's two halves are not read at one instant. */
    if (step > MAX_BLOCKS && (half != at->last_half || LOAD(qp->state) == IBV_QPS_ERR))
        return;
    if (LOAD(qp->state) != IBV_QPS_ERR && !sound(qp, value, step, record)) {
        halt(qp);
        return;
    }
    uint64_t recorded = at->rung + (uint16_t)(record - at->rung);
    at->asked += step;
    at->rung = at->asked < recorded ? at->asked : recorded;
    at->last_half = half;
    at->half_rung_since = 0;
}

bool doorbell_rang(const struct qp *qp)
{
    return (LOAD(qp->doorbell[0]) || LOAD(qp->doorbell[REGISTER_HALF / 8])) && !deaf(qp);
}

static void take(const struct qp *qp, uint64_t values[2])
{
    for (unsigned half = 0; half < 2; half++) {
        uint64_t *word = qp->doorbell + half * REGISTER_HALF / 8;
        values[half] = LOAD(*word) ? __atomic_exchange_n(word, 0, __ATOMIC_ACQ_REL) : 0;
    }
}

/* Returns how many spans of a DevX queue must now be copied. */
static size_t hear_both(struct qp *qp, const uint64_t values[2], struct span *spans)
{
    uint64_t before = qp->nic.rung;

    for (unsigned half = 0; half < 2; half++)
        if (values[half])
            hear(qp, values[half], half);
    return qp->devx_ring.at ? spans_since(qp, before, spans) : 0;
}

bool doorbell_listen(struct qp *qp)
{
    struct span spans[SPANS_PER_QUEUE];
    uint64_t values[2];

    if (!doorbell_rang(qp) || qp->devx_ring.gpu)
        return false;
    take(qp, values);
    if (qp->devx_record.at) {
        dma_read(qp->record.base, qp->devx_record, 8);
        dma_acquire((uint32_t *)qp->devx_record.at + MLX5_SND_DBR);
    }
    for (size_t i = 0, count = hear_both(qp, values, spans); i < count; i++)
        dma_read(spans[i].to, (struct place){(char *)spans[i].from, NULL}, spans[i].bytes);
    return true;
}

/* One copy takes as long as a thousand requests, so the queues share theirs. Those of one umem
 * only, since nothing need lie between two. */
void doorbells_listen_on_gpus(struct worker *worker)
{
    for (struct qp *qp = worker->qps; qp;) {
        struct qp *rung[QUEUES_AT_ONCE];
        struct span spans[MAX_SPANS];
        uint64_t values[QUEUES_AT_ONCE][2];
        size_t count = 0, listed = 0;

        for (; qp && count < QUEUES_AT_ONCE; qp = qp->next) {
            if (!qp->devx_ring.gpu || !doorbell_rang(qp))
                continue;
            if (count && qp->umem != rung[0]->umem)
                break;
            take(qp, values[count]);
            spans[count] = (struct span){qp->record.base, qp->devx_record.at, 8};
            rung[count++] = qp;
        }
        if (!count)
            return;
        gpu_gather(rung[0]->devx_ring.gpu, worker, spans, count);
        for (size_t i = 0; i < count; i++)
            listed += hear_both(rung[i], values[i], spans + listed);
        gpu_gather(rung[0]->devx_ring.gpu, worker, spans, listed);
        worker->doorbells += count;
    }
}

/* Explains what would otherwise be a silent hang. */
void doorbell_watch(struct qp *qp, uint64_t now)
{
    struct progress *at = &qp->nic;
    uint32_t record = be32toh(LOAD(*record_of(qp)));

    if ((at->asked == at->rung && record == (uint16_t)at->rung) || doorbell_rang(qp) ||
        LOAD(qp->state) != IBV_QPS_RTS || deaf(qp) || !at->half_rung_since) {
        at->half_rung_since = now;
    } else if (now - at->half_rung_since > timeout_ns() && at->asked > at->rung) {
        qp_violation(qp, 0, "the doorbell rang for %u before the record said so, and not again",
                     (uint16_t)at->asked);
        halt(qp);
    } else if (now - at->half_rung_since > timeout_ns() && !at->noted) {
        fprintf(stderr, "nic-model: note: QP %#x has recorded %u but rung only %u\n",
                qp->verbs.qp_num, record, (uint16_t)at->rung);
        at->noted = true;
    }
}

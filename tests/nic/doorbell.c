/* Hears a send queue's doorbell, and checks it against the record and the room in the ring. */
#include <inttypes.h>
#include <sys/param.h>

#include "tests/nic/nic.h"

#define QUEUES_AT_ONCE (MAX_STORES / 2)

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

/* How far a doorbell goes beyond the one before. With no segment count, its index is already that
 * of the next free block. */
static uint16_t step_of(const struct qp *qp, uint64_t value)
{
    return (be64toh(value) >> 40) + blocks_of((uint8_t)be64toh(value)) - qp->nic.asked;
}

static void hear(struct qp *qp, uint64_t value, unsigned half)
{
    struct progress *at = &qp->nic;
    uint16_t step = step_of(qp, value);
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

/* Returns how far the queue had been rung before. */
static uint64_t hear_both(struct qp *qp, const uint64_t values[2])
{
    uint64_t before = qp->nic.rung;

    for (unsigned half = 0; half < 2; half++)
        if (values[half])
            hear(qp, values[half], half);
    return before;
}

static char *devx_block_at(const struct qp *qp, uint64_t index)
{
    return qp->devx_ring.at + (block_at(qp, index) - qp->send_ring);
}

bool doorbell_listen(struct qp *qp)
{
    uint64_t values[2];

    if (!doorbell_rang(qp) || qp->devx_ring.gpu)
        return false;
    take(qp, values);
    if (qp->devx_record.at) {
        dma_read(qp->record.base, qp->devx_record, 8);
        dma_acquire((uint32_t *)qp->devx_record.at + MLX5_SND_DBR);
    }
    for (uint64_t at = hear_both(qp, values); qp->devx_ring.at && at < qp->nic.rung; at++)
        dma_read(block_at(qp, at), (struct place){devx_block_at(qp, at), NULL}, MLX5_SEND_WQE_BB);
    return true;
}

/* Queues on a GPU whose doorbells have been taken. One copy takes as long as a thousand requests,
 * so they share their copies. */
struct group {
    struct qp *qps[QUEUES_AT_ONCE];
    uint64_t values[QUEUES_AT_ONCE][2];
    unsigned count, span_count;
    struct range ranges[2];
    struct span spans[MAX_STORES];
};

static struct range joined(struct range range, const char *start, size_t bytes)
{
    return (struct range){range.start ? MIN(range.start, start) : start,
                          MAX(range.end, start + bytes), NULL};
}

/* Those of one umem only, since nothing need lie between two. */
static bool fits(const struct group *group, const struct qp *qp)
{
    struct range records = joined(group->ranges[0], qp->devx_record.at, 8);
    struct range rings =
        joined(group->ranges[1], qp->devx_ring.at, (size_t)qp->blocks * MLX5_SEND_WQE_BB);

    return !group->count ||
           (group->count < QUEUES_AT_ONCE && qp->umem == group->qps[0]->umem &&
            records.end - records.start <= MOST_FETCHED && rings.end - rings.start <= MOST_FETCHED);
}

/* Asks for all the blocks that its doorbells could start. */
static void add(struct group *group, struct qp *qp)
{
    uint64_t *values = group->values[group->count], step = 0;

    group->qps[group->count++] = qp;
    take(qp, values);
    for (unsigned half = 0; half < 2; half++)
        if (values[half] && step_of(qp, values[half]) <= MAX_BLOCKS)
            step = MAX(step, step_of(qp, values[half]));
    uint64_t end = MIN(qp->nic.asked + step, qp->nic.rung + qp->blocks);
    group->ranges[0] = joined(group->ranges[0], qp->devx_record.at, 8);
    for (uint64_t at = qp->nic.rung, count; at < end; at += count) {
        count = blocks_in_a_row(qp, at, end);
        struct span span = {devx_block_at(qp, at), count * MLX5_SEND_WQE_BB};
        group->spans[group->span_count++] = span;
        group->ranges[1] = joined(group->ranges[1], span.start, span.bytes);
    }
}

static const char *copy_of(struct range range, const char *address)
{
    return range.copy + (address - range.start);
}

static void serve(struct worker *worker, struct group *group)
{
    if (!gpu_fetch(group->qps[0]->devx_ring.gpu, worker, group->ranges, group->spans,
                   group->span_count))
        return;
    for (unsigned i = 0; i < group->count; i++) {
        struct qp *qp = group->qps[i];
        memcpy(qp->record.base, copy_of(group->ranges[0], qp->devx_record.at), 8);
        for (uint64_t at = hear_both(qp, group->values[i]), count; at < qp->nic.rung; at += count) {
            const char *blocks = copy_of(group->ranges[1], devx_block_at(qp, at));
            count = blocks_in_a_row(qp, at, qp->nic.rung);
            uint64_t sunk = qp->nic.fetched == at ? requester_sink(worker, qp, blocks, count) : 0;
            memcpy(block_at(qp, at + sunk), blocks + sunk * MLX5_SEND_WQE_BB,
                   (count - sunk) * MLX5_SEND_WQE_BB);
        }
    }
    worker->doorbells += group->count;
}

bool doorbells_listen_on_gpus(struct worker *worker)
{
    bool any = false;

    for (struct qp *qp = worker->qps; qp;) {
        struct group group;
        group.count = group.span_count = 0;
        group.ranges[0] = group.ranges[1] = (struct range){0};
        for (; qp; qp = qp->next) {
            if (!qp->devx_ring.gpu || !doorbell_rang(qp))
                continue;
            if (!fits(&group, qp))
                break;
            add(&group, qp);
        }
        if (group.count)
            serve(worker, &group);
        any |= group.count != 0;
    }
    return any;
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

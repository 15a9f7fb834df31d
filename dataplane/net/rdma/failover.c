/*
 * Moves a peer's queue pairs to other NICs. A route is the pair of NICs that some channel would
 * have. The two ends find which routes work, stop the queue pairs that must move, and make them
 * anew. Each then repeats what is not known to have arrived:
 *
 *   the stream    from the count of sends that the other end has received
 *   signals       unless the peer's counter, which is read, shows them
 *   puts          unless a later signal has arrived, since their memory may be in use again
 *   gets, flushes always
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/backoff.h"
#include "dataplane/net/connect/handshake.h"
#include "dataplane/net/rdma/qp.h"

#define PROBE_TIME (2 * GDA_SECOND)
#define COUNTER_BYTES (GDA_NET_SIGNALS * sizeof(uint64_t))
#define QPS (GDA_MAX_CHANNELS + 1)
/* Enough to empty any completion queue. */
#define POLLS 2048

struct repair {
    struct rdma_peer *peer;
    struct gda_handshake *handshake;
    unsigned routes, working;  /* how many, and a bit for each */
    struct gda_block counters; /* the peer's, by channel */
    bool moves[QPS];
};

/* A queue pair that the engine does not know of. */
struct probe {
    struct ibv_mr *key;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
};

static gda_status open_probe(const struct repair *repair, const struct rdma_nic *nic,
                             struct probe *probe)
{
    if (!rdma_port_is_active(nic))
        return gda_fail(GDA_ERR_UNREACHABLE, "the port of %s is not active", nic->name);
    GDA_TRY(rdma_register_block(nic, &repair->counters, 0, &probe->key));
    probe->cq = verbs.ibv_create_cq(nic->context, 2, NULL, NULL, 0);
    if (probe->cq)
        probe->qp =
            verbs.ibv_create_qp(nic->domain, &(struct ibv_qp_init_attr){.send_cq = probe->cq,
                                                                        .recv_cq = probe->cq,
                                                                        .cap = {1, 1, 1, 1, 0},
                                                                        .qp_type = IBV_QPT_RC});
    return probe->qp ? GDA_OK : rdma_verb_failed(nic, 0, "make a queue pair");
}

static gda_status read_channel(const struct repair *repair, const struct probe *probe,
                               unsigned channel, unsigned route, uint32_t bytes)
{
    struct gda_key from = rdma_signals_at(repair->peer, channel, route);
    struct ibv_sge to = {(uintptr_t)repair->counters.base + channel * COUNTER_BYTES, bytes,
                         probe->key->lkey};
    struct ibv_send_wr request = {.sg_list = &to,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_RDMA_READ,
                                  .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    struct gda_backoff backoff = {gda_deadline(PROBE_TIME), 0};
    struct ibv_wc completion = {.status = IBV_WC_RESP_TIMEOUT_ERR};

    rdma_set_remote(&request, from.address, from.strict);
    if (ibv_post_send(probe->qp, &request, &refused) != 0)
        completion.status = IBV_WC_LOC_QP_OP_ERR;
    else
        while (!ibv_poll_cq(probe->cq, 1, &completion) && gda_backoff(&backoff))
            continue;
    return completion.status ? rdma_explain(repair->peer, route, completion.status) : GDA_OK;
}

/* Tries a route, and reads over it the counters of the channels that move, once those are chosen.
 * It fails at both ends or at neither. */
static gda_status read_counters(const struct repair *repair, unsigned route)
{
    const struct rdma_peer *peer = repair->peer;
    const struct rdma *rdma = peer->rdma;
    unsigned nic = rdma_nic_of(&rdma->info, route);
    struct rdma_qp_address theirs = {0};
    struct probe probe = {0};

    gda_status status =
        rdma_common_family(&rdma->info.ports[nic],
                           &peer->info->ports[rdma_nic_of(peer->info, route)]) == RDMA_FAMILIES
            ? gda_fail(GDA_ERR_UNREACHABLE, "%s has no kind of address in common",
                       rdma->nics[nic].name)
            : open_probe(repair, &rdma->nics[nic], &probe);
    status =
        gda_handshake_swap(repair->handshake, status,
                           &(struct rdma_qp_address){.number = probe.qp ? probe.qp->qp_num : 0},
                           &theirs, sizeof theirs);
    if (status == GDA_OK)
        status =
            gda_handshake_agree(repair->handshake, rdma_qp_connect(peer, route, probe.qp, theirs));
    if (status == GDA_OK && probe.qp) {
        status = read_channel(repair, &probe, 0, route, sizeof(uint64_t));
        for (unsigned channel = 0; status == GDA_OK && channel < peer->base->channels; channel++)
            if (repair->moves[channel])
                status = read_channel(repair, &probe, channel, route, COUNTER_BYTES);
        status = gda_handshake_agree(repair->handshake, status);
    }
    if (probe.qp)
        verbs.ibv_destroy_qp(probe.qp);
    if (probe.cq)
        verbs.ibv_destroy_cq(probe.cq);
    if (probe.key)
        verbs.ibv_dereg_mr(probe.key);
    return status;
}

/* Its own if that works. Otherwise the channels of a dead route take the others in turn. */
static unsigned route_for(const struct repair *repair, const struct rdma_qp *qp)
{
    unsigned working = repair->working;

    if (working >> qp->channel % repair->routes & 1)
        return qp->channel % repair->routes;
    for (unsigned skip = qp->channel / repair->routes % (unsigned)__builtin_popcount(working); skip;
         skip--)
        working &= working - 1;
    return (unsigned)__builtin_ctz(working);
}

/* Sets `*any` unless all queue pairs may stay as they are. */
static gda_status choose_moves(struct repair *repair, bool *any)
{
    const struct rdma_peer *peer = repair->peer;
    bool theirs[QPS];

    for (unsigned route = 0; route < repair->routes && !repair->handshake->broken; route++)
        repair->working |= (unsigned)(read_counters(repair, route) == GDA_OK) << route;
    if (!repair->routes || !repair->working || repair->handshake->broken)
        return GDA_ERR_UNREACHABLE;
    gda_net_lock(peer->rdma->net);
    for (const struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++)
        repair->moves[qp - peer->qps] =
            qp->error || qp->route % repair->routes != route_for(repair, qp);
    gda_net_unlock(peer->rdma->net);
    GDA_TRY(gda_handshake_swap(repair->handshake, GDA_OK, repair->moves, theirs, sizeof theirs));
    for (unsigned i = 0; i < QPS; i++)
        *any |= repair->moves[i] |= theirs[i];
    return GDA_OK;
}

#define EACH_MOVING(qp, repair)                                                                    \
    for (struct rdma_qp *qp = (repair)->peer->qps; (qp) <= (repair)->peer->stream; (qp)++)         \
        if ((repair)->moves[(qp) - (repair)->peer->qps])

/* Afterwards nothing more arrives on them, and all that has is counted. */
static void stop(const struct repair *repair)
{
    struct rdma *rdma = repair->peer->rdma;

    gda_net_lock(rdma->net);
    gda_net_cut(rdma->net, repair->peer->base, NULL);
    EACH_MOVING (qp, repair)
        rdma_qp_fail(qp, IBV_WC_WR_FLUSH_ERR);
    gda_net_unlock(rdma->net);
    /* A peer that still posts would take the silence for a lost link. */
    (void)gda_handshake_agree(repair->handshake, GDA_OK);
    EACH_MOVING (qp, repair)
        if (qp->handle)
            verbs.ibv_modify_qp(qp->handle, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR},
                                IBV_QP_STATE);
    gda_net_lock(rdma->net);
    for (int polls = 0; polls < POLLS && rdma_poll(rdma); polls++)
        continue;
    gda_net_unlock(rdma->net);
    EACH_MOVING (qp, repair)
        rdma_qp_drop_handle(qp);
}

/* Under the engine's lock. */
static void rewind_journal(struct rdma_qp *qp, const uint64_t *counters)
{
    struct rdma_journal *journal = qp->journal;
    bool vouched = false;

    rdma_journal_trim(qp);
    memcpy(qp->totals, counters, COUNTER_BYTES);
    for (uint64_t i = journal->end; i-- > journal->first;) {
        struct rdma_entry *entry = &journal->entries[i % RDMA_JOURNAL];
        bool arrived = entry->task.opcode == GDA_DO_SIGNAL && (int64_t)entry->task.operand > 0 &&
                       (int64_t)(counters[entry->task.signal] - entry->total) >= 0;
        if (arrived || (vouched && entry->task.opcode == GDA_DO_PUT))
            entry->task = (struct gda_task){0};
        vouched |= arrived;
    }
    journal->next = journal->first;
    journal->begun = false;
    if (journal->head_kept && gda_endpoint_peek(qp->endpoint))
        *gda_endpoint_peek(qp->endpoint) = journal->entries[journal->end % RDMA_JOURNAL].task;
}

/* What the ends tell each other of a queue pair. */
struct qp_position {
    uint32_t number;
    uint64_t arrived;
};

/* Under the engine's lock. Whatever the old queue pair wrote was placed long ago. */
static void resume(const struct repair *repair, struct rdma_qp *qp, uint64_t delivered)
{
    uint64_t sent = qp->sent;

    if (qp->journal)
        rewind_journal(qp, (const uint64_t *)(repair->counters.base + qp->channel * COUNTER_BYTES));
    qp->error = IBV_WC_SUCCESS;
    qp->done = qp->fence_end = qp->posted;
    qp->dirty = qp->fence_next = false;
    qp->host_write.address = qp->flush_count = 0;
    for (uint64_t number = qp->arrived; number < qp->taken + RDMA_SLOTS; number++)
        rdma_post_recv(qp, number);
    for (qp->sent = delivered; qp->sent < sent;)
        rdma_send(qp, qp->sent_lengths[qp->sent % RDMA_SLOTS]);
    rdma_post_batch(qp->peer->rdma);
    rdma_activate(qp);
}

static gda_status move(const struct repair *repair)
{
    struct rdma_peer *peer = repair->peer;
    struct qp_position ours[QPS], theirs[QPS];
    gda_status status = GDA_OK;

    stop(repair);
    GDA_TRY(read_counters(repair, (unsigned)__builtin_ctz(repair->working)));
    memset(ours, 0, sizeof ours);
    EACH_MOVING (qp, repair) {
        status = status == GDA_OK ? rdma_qp_make_handle(qp, route_for(repair, qp)) : status;
        ours[qp - peer->qps].number = qp->handle ? qp->handle->qp_num : 0;
        ours[qp - peer->qps].arrived = qp->arrived;
    }
    GDA_TRY(gda_handshake_swap(repair->handshake, status, ours, theirs, sizeof ours));
    EACH_MOVING (qp, repair) {
        struct qp_position other = theirs[qp - peer->qps];
        if (qp->sent - other.arrived > RDMA_SLOTS)
            status = gda_fail(GDA_ERR_SYSTEM, "data was lost that a NIC had acknowledged");
        if (status == GDA_OK)
            status = rdma_qp_connect(peer, qp->route, qp->handle,
                                     (struct rdma_qp_address){.number = other.number});
    }
    GDA_TRY(gda_handshake_agree(repair->handshake, status));
    gda_net_lock(peer->rdma->net);
    EACH_MOVING (qp, repair)
        resume(repair, qp, theirs[qp - peer->qps].arrived);
    gda_net_unlock(peer->rdma->net);
    return GDA_OK;
}

gda_status rdma_repair(void *state, struct gda_handshake *handshake)
{
    struct rdma *rdma = state;
    struct rdma_peer *peer = rdma_peer_of(rdma, handshake->peer);
    struct repair repair = {peer, handshake, .routes = MAX(rdma->info.nics, peer->info->nics)};
    enum gda_repair outcome = GDA_RESTORED;
    bool any = false;

    gda_status status = gda_handshake_may_wait(handshake);
    if (status == GDA_OK)
        status = gda_pinned_alloc(&gda_host_backend, peer->base->channels * COUNTER_BYTES,
                                  &repair.counters, &(void *){0});
    status = gda_handshake_agree(handshake, status);
    if (status == GDA_OK)
        status = choose_moves(&repair, &any);
    if (status == GDA_OK && any)
        status = move(&repair);
    gda_pinned_free(&gda_host_backend, &repair.counters);
    GDA_TRY(status);
    gda_net_lock(rdma->net);
    for (const struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++)
        outcome =
            MAX(outcome, qp->error                                                  ? GDA_CUT_AGAIN
                         : qp->route % repair.routes != qp->channel % repair.routes ? GDA_DETOURED
                                                                                    : GDA_RESTORED);
    gda_net_repaired(rdma->net, peer->base, outcome);
    gda_net_unlock(rdma->net);
    return GDA_OK;
}

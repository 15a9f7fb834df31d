/*
 * The verbs path: turns an endpoint's tasks into work requests, by the rules of rdma_order.h. A
 * read or atomic that proves that earlier writes have arrived covers them. A queue pair has:
 *
 *   dirty           the memory of the peer's signals has been written since the last cover
 *   host_write      a place so written in a host window, if the peer's signals are on its GPU
 *   cover           the last such request, which may be a signal
 *   fence_end       the cover of what came before the last fence; puts are strict until it is done
 *   fence_held      a fenced request has followed that cover, so later ones need not be
 *   accumulate_end  the last accumulate
 *
 * What only the peer's engine can do goes to it as frames. The queue pair and the framer are each
 * drained before the other is used. With failover, so does all that must not happen twice but for
 * signals, and the rest is kept in a journal.
 */
#include <string.h>

#include "dataplane/net/rdma/qp.h"

#define NOT_YET_POSTED UINT64_MAX
/* Two covers, and the request itself. */
#define MOST_REQUESTS 3

struct ibv_send_wr *rdma_add(struct rdma_qp *qp, enum ibv_wr_opcode opcode, uint64_t local,
                             uint32_t bytes, uint32_t local_key)
{
    struct rdma_batch *batch = &qp->peer->rdma->batch;

    if (batch->qp != qp || batch->count == RDMA_BATCH)
        rdma_post_batch(qp->peer->rdma);
    struct ibv_send_wr *request = &batch->requests[batch->count];
    batch->qp = qp;
    batch->pieces[batch->count] = (struct ibv_sge){local, bytes, local_key};
    request->wr_id = rdma_request_id(qp, ++qp->posted);
    request->next = request + 1;
    request->sg_list = &batch->pieces[batch->count++];
    request->num_sge = bytes != 0;
    request->opcode = opcode;
    request->send_flags = qp->fence_next ? IBV_SEND_FENCE : 0;
    qp->fence_next = false;
    return request;
}

/* One completion stands for the whole batch. */
void rdma_post_batch(struct rdma *rdma)
{
    struct rdma_batch *batch = &rdma->batch;
    struct ibv_send_wr *refused;

    if (!batch->count)
        return;
    batch->requests[batch->count - 1].next = NULL;
    batch->requests[batch->count - 1].send_flags |= IBV_SEND_SIGNALED;
    batch->count = 0;
    if (ibv_post_send(batch->qp->handle, batch->requests, &refused) != 0)
        rdma_qp_fail(batch->qp, IBV_WC_LOC_QP_OP_ERR);
    if (batch->qp->endpoint)
        gda_count(&batch->qp->endpoint->counters.doorbells, 1);
}

static bool has_room(const struct rdma_qp *qp)
{
    return qp->posted - qp->done + MOST_REQUESTS <= qp->depth;
}

struct ibv_send_wr *rdma_add_to_scratch(struct rdma_qp *qp, enum ibv_wr_opcode opcode,
                                        uint32_t bytes)
{
    const struct rdma *rdma = qp->peer->rdma;
    return rdma_add(qp, opcode, (uintptr_t)rdma->scratch.base, bytes,
                    rdma->nics[qp->nic].scratch->lkey);
}

/* For when the request just added covers all before it. */
static void covered(struct rdma_qp *qp)
{
    qp->dirty = false;
    qp->cover = qp->posted;
    if (qp->fence_end == NOT_YET_POSTED)
        qp->fence_end = qp->cover;
}

static void cover(struct rdma_qp *qp)
{
    struct gda_key signals = rdma_signals_at(qp->peer, qp->channel, qp->route),
                   host_write = qp->host_write;

    if (!qp->dirty && !host_write.address)
        return;
    if (qp->dirty)
        rdma_set_remote(rdma_add_to_scratch(qp, IBV_WR_RDMA_READ, 1), signals.address,
                        signals.strict);
    if (host_write.address) {
        rdma_set_remote(rdma_add_to_scratch(qp, IBV_WR_RDMA_READ, 1), host_write.address,
                        host_write.strict);
        qp->host_write.address = 0;
        qp->fence_next = true;
    }
    covered(qp);
}

/* Has the NIC hold the next request back until all earlier writes have been delivered. */
static void hold(struct rdma_qp *qp)
{
    cover(qp);
    qp->fence_next |= qp->done < qp->cover;
}

static bool nic_drained(struct rdma_qp *qp)
{
    cover(qp);
    return qp->done == qp->posted;
}

static bool framer_drained(struct rdma_qp *qp)
{
    struct rdma_qp *stream = qp->peer->stream;

    if (qp->framed && gda_framer_mark(stream->framer, &qp->passed, qp->marked + 1)) {
        qp->marked++;
        qp->framed = false;
        rdma_activate(stream);
    }
    return !qp->framed && qp->passed == qp->marked;
}

/* Writes words that need not outlive the call. */
static struct ibv_send_wr *add_words(struct rdma_qp *qp, const uint64_t *words, uint32_t bytes)
{
    struct rdma_batch *batch = &qp->peer->rdma->batch;
    struct ibv_send_wr *request = rdma_add(qp, IBV_WR_RDMA_WRITE, 0, bytes, 0);

    request->sg_list->addr =
        (uintptr_t)memcpy(batch->words[request - batch->requests], words, bytes);
    request->send_flags |= IBV_SEND_INLINE;
    return request;
}

void rdma_add_atomic(struct rdma_qp *qp, uint64_t address, uint32_t key, uint64_t value)
{
    struct ibv_send_wr *request =
        rdma_add_to_scratch(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, sizeof value);

    request->wr.atomic.remote_addr = address;
    request->wr.atomic.rkey = key;
    request->wr.atomic.compare_add = value;
    request->wr.atomic.swap = 0;
}

static uint32_t count_key(const struct rdma_qp *qp, struct gda_key key, uint32_t chosen)
{
    if (chosen == key.strict)
        gda_count(&qp->endpoint->counters.strict_writes, 1);
    return chosen;
}

static void add_signal(struct rdma_qp *qp, const struct gda_task *task)
{
    struct gda_key signals = rdma_signals_at(qp->peer, qp->channel, qp->route);
    uint64_t address = signals.address + sizeof(uint64_t) * task->signal;
    uint32_t key = count_key(qp, signals, signals.strict);

    if (!qp->adds || gda_strict_key_fails(qp->host_write.address, qp->peer->info->unordered))
        hold(qp);
    qp->fence_next |= gda_signal_is_fenced(qp->done < qp->accumulate_end,
                                           task->after_signals && qp->done < qp->cover);
    if (qp->totals)
        qp->totals[task->signal] += task->operand;
    /* Nobody else writes this counter, so its new total does as well as an addition. */
    if (!qp->adds && qp->totals) {
        rdma_set_remote(add_words(qp, &qp->totals[task->signal], sizeof(uint64_t)), address, key);
        qp->dirty = true; /* or the next total could be placed first */
        return;
    }
    rdma_add_atomic(qp, address, key, task->operand);
    covered(qp);
}

static struct gda_key key_at(const gda_window *window, size_t place, uint64_t offset)
{
    struct gda_key key = window->registration->keys[place];

    key.address += key.address ? offset : 0;
    return key;
}

static struct gda_key their_key(const struct rdma_qp *qp, const struct gda_task *task)
{
    size_t place = RDMA_KEY_AT(qp->peer->number, qp->their_nic);

    return task->opcode == GDA_DO_GET ? key_at(task->from, place, task->from_offset)
                                      : key_at(task->to, place, task->to_offset);
}

static struct gda_key own_key(const struct rdma_qp *qp, const struct gda_task *task)
{
    return task->opcode == GDA_DO_GET ? key_at(task->to, qp->nic, task->to_offset)
                                      : key_at(task->from, qp->nic, task->from_offset);
}

/* A put's next `bytes`, a packet or an accumulate. */
static void add_write(struct rdma_qp *qp, const struct gda_task *task, uint32_t bytes)
{
    struct gda_key remote = their_key(qp, task);
    bool after_fence = qp->done < qp->fence_end,
         host_write = qp->peer->info->on_gpu && !task->to->on_gpu;
    uint32_t key = count_key(qp, remote, gda_key_for(remote, task->opcode, after_fence));
    uint64_t words[2];

    if (after_fence && !qp->fence_held)
        hold(qp);
    qp->fence_held = true;

    if (task->opcode == GDA_DO_ACCUMULATE) {
        rdma_add_atomic(qp, remote.address, key, task->operand);
        qp->accumulate_end = qp->posted;
    } else if (task->opcode == GDA_DO_PACKET) {
        gda_packet_store(words, task->operand, task->signal);
        rdma_set_remote(add_words(qp, words, sizeof words), remote.address, key);
    } else {
        struct gda_key local = own_key(qp, task);
        bool inlined = bytes <= qp->most_inline && !task->from->on_gpu;
        struct ibv_send_wr *request =
            rdma_add(qp, IBV_WR_RDMA_WRITE,
                     inlined ? (uintptr_t)task->from->base + task->from_offset : local.address,
                     bytes, local.relaxed);
        request->send_flags |= inlined ? IBV_SEND_INLINE : 0;
        rdma_set_remote(request, remote.address, key);
    }
    if (host_write)
        qp->host_write = remote;
    qp->dirty |= !host_write;
}

static bool add_transfer(struct rdma_qp *qp, struct gda_task *task)
{
    while (task->bytes && has_room(qp)) {
        uint32_t bytes = task->bytes < qp->largest ? (uint32_t)task->bytes : qp->largest;
        if (task->opcode == GDA_DO_GET) {
            struct gda_key local = own_key(qp, task), remote = their_key(qp, task);
            rdma_set_remote(rdma_add(qp, IBV_WR_RDMA_READ, local.address, bytes, local.relaxed),
                            remote.address, remote.relaxed);
            qp->has_gets |= task->to->on_gpu && qp->peer->rdma->info.unordered;
        } else {
            add_write(qp, task, bytes);
        }
        task->to_offset += bytes;
        task->from_offset += bytes;
        task->bytes -= bytes;
    }
    return !task->bytes;
}

/* A completion in host memory announces a message, so only GPU data could arrive later. */
static bool add_message(struct rdma_qp *qp, const struct gda_message *message)
{
    size_t bytes = offsetof(struct gda_message, data) + message->bytes;
    char *slot = rdma_send_slot(qp);

    if (!slot)
        return false;
    if (qp->peer->info->on_gpu)
        hold(qp);
    memcpy(slot, message, bytes);
    rdma_send(qp, bytes);
    /* A fence before it is settled behind it, so that later puts take no strict key. */
    if (qp->done < qp->fence_end && !qp->fence_held)
        hold(qp);
    qp->fence_end = qp->done;
    return true;
}

/* A get's data is visible on this rank's GPU only once the same NIC has read from that GPU. */
static bool gets_visible(struct rdma_qp *qp)
{
    struct rdma_qp *loopback = qp->peer->rdma->self->qps + qp->nic;

    if (qp->has_gets && nic_drained(qp) && has_room(loopback)) {
        loopback->dirty = true;
        cover(loopback);
        qp->flush_read = loopback->posted;
        qp->has_gets = false;
    }
    return !qp->has_gets && (!qp->flush_read || qp->flush_read <= loopback->done);
}

static bool add_flush(struct rdma_qp *qp, const struct gda_task *task)
{
    if (qp->flush_count == RDMA_FLUSHES || ((qp->has_gets || qp->flush_read) && !gets_visible(qp)))
        return false;
    cover(qp);
    unsigned place = (qp->first_flush + qp->flush_count++) % RDMA_FLUSHES;
    qp->flushes[place].after = qp->posted;
    qp->flushes[place].task = *task;
    rdma_report_flushes(qp);
    return true;
}

static bool needs_framer(const struct rdma_qp *qp, const struct gda_task *task)
{
    /* Such a get needs a read through the NIC's loopback queue pair, which is not repaired. */
    if (qp->journal &&
        (task->opcode == GDA_DO_PACKET || task->opcode == GDA_DO_MESSAGE ||
         (task->opcode == GDA_DO_GET && task->to->on_gpu && qp->peer->rdma->info.unordered)))
        return true;
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return !their_key(qp, task).address || !own_key(qp, task).address;
    case GDA_DO_PACKET: return !their_key(qp, task).address;
    case GDA_DO_ACCUMULATE: return task->to->handle.atomics < GDA_ATOMICS_NIC;
    default: return false;
    }
}

/* Returns false where the task, or what is left of it, must wait. */
static bool execute(struct rdma_qp *qp, struct gda_task *task)
{
    if (task->opcode == GDA_DO_FENCE) {
        /* What a later put has vouched for must never be repeated. */
        if (qp->journal && (!has_room(qp) || !nic_drained(qp)))
            return false;
        if (qp->framed && !gda_framer_post(qp->peer->stream->framer, qp->endpoint, task))
            return false;
        qp->fence_end = qp->dirty || qp->host_write.address ? NOT_YET_POSTED : qp->cover;
        qp->fence_held = false;
        return true;
    }
    if (!has_room(qp))
        return false;
    if (needs_framer(qp, task)) {
        if (!nic_drained(qp))
            return false;
        qp->framed = true;
        rdma_activate(qp->peer->stream);
        return gda_framer_post(qp->peer->stream->framer, qp->endpoint, task);
    }
    if (!framer_drained(qp))
        return false;
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return add_transfer(qp, task);
    case GDA_DO_ACCUMULATE:
    case GDA_DO_PACKET: add_write(qp, task, 0); return true;
    case GDA_DO_SIGNAL: add_signal(qp, task); return true;
    case GDA_DO_MESSAGE: return add_message(qp, (const struct gda_message *)task->operand);
    default: return add_flush(qp, task);
    }
}

void rdma_journal_trim(const struct rdma_qp *qp)
{
    struct rdma_journal *journal = qp->journal;

    while (journal->first < journal->next &&
           journal->entries[journal->first % RDMA_JOURNAL].after <= qp->done)
        journal->first++;
}

static bool execute_and_keep(struct rdma_qp *qp, struct gda_task *task)
{
    struct rdma_journal *journal = qp->journal;
    struct rdma_entry *entry = &journal->entries[journal->end % RDMA_JOURNAL];

    if (task->opcode == GDA_DO_FENCE || needs_framer(qp, task))
        return execute(qp, task);
    rdma_journal_trim(qp);
    if (journal->end - journal->first == RDMA_JOURNAL)
        return false;
    if (!journal->head_kept)
        entry->task = *task;
    journal->head_kept = !execute(qp, task);
    if (journal->head_kept)
        return false;
    entry->after = qp->posted;
    entry->total = task->opcode == GDA_DO_SIGNAL ? qp->totals[task->signal] : 0;
    journal->next = ++journal->end;
    return true;
}

bool rdma_repeat(struct rdma_qp *qp)
{
    struct rdma_journal *journal = qp->journal;

    /* The windows of its tasks may have been freed. */
    if (journal->next < journal->end &&
        gda_has_gone(qp->peer->rdma->net->control, qp->peer->base->rank))
        journal->first = journal->next = journal->end;
    for (; journal->next < journal->end && !qp->error; journal->next++) {
        struct rdma_entry *entry = &journal->entries[journal->next % RDMA_JOURNAL];
        if (!journal->begun)
            journal->left = entry->task;
        if (entry->task.opcode == GDA_DO_SIGNAL)
            journal->left.operand = entry->total - qp->totals[entry->task.signal];
        journal->begun = entry->task.opcode && !execute(qp, &journal->left);
        if (journal->begun)
            break;
        entry->after = qp->posted;
    }
    rdma_post_batch(qp->peer->rdma);
    return journal->next == journal->end;
}

bool rdma_post(void *state, struct gda_endpoint *endpoint)
{
    struct rdma *rdma = state;
    struct rdma_qp *qp = endpoint->state;
    struct gda_task *task = gda_endpoint_peek(endpoint);
    uint64_t taken = endpoint->taken, left = task->bytes;

    if (qp->journal && !rdma_repeat(qp))
        return false;
    for (; task && !qp->error && (qp->journal ? execute_and_keep : execute)(qp, task);
         task = gda_endpoint_peek(endpoint))
        gda_endpoint_pop(rdma->net, endpoint);
    rdma_post_batch(rdma);
    return !task || endpoint->taken != taken || task->bytes != left;
}

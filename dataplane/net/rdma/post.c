/*
 * Turns a track's tasks into work requests, in the order that the promises need.
 *
 * A relaxed write may overtake earlier ones; a strict write, an atomic and a send may not. That
 * holds only within one memory, and a completion does not prove that a write has left the peer's
 * PCIe queues. A read or atomic that follows does prove it, and is called a cover here:
 *
 *   dirty   the memory of the peer's inboxes has been written since the last cover
 *   apart   and this is a place that has, in a host window of a peer whose inboxes are on its GPU
 *   cover   the last such request; a barrier's signal waits for it, as it may be another signal
 *   guard   the cover of what came before the last fence; puts are strict until it is done
 *   added   the last accumulate, which another atomic may overtake unless the NIC holds it back
 *
 * What only the peer's engine can do takes the peer's wire. Each route is drained before the other
 * is used.
 */
#include <string.h>

#include "dataplane/net/rdma/rdma.h"

#define NOT_YET_POSTED UINT64_MAX
/* Two covers, and the request itself. */
#define MOST_REQUESTS 3

struct ibv_send_wr *rdma_add(struct rdma_lane *lane, enum ibv_wr_opcode opcode, uint64_t local,
                             uint32_t bytes, uint32_t local_key)
{
    struct rdma_batch *batch = &lane->peer->rdma->batch;

    if (batch->lane != lane || batch->count == RDMA_BATCH)
        rdma_ring(lane->peer->rdma);
    struct ibv_send_wr *request = &batch->requests[batch->count];
    batch->lane = lane;
    batch->pieces[batch->count] = (struct ibv_sge){local, bytes, local_key};
    request->wr_id = rdma_request_id(lane, ++lane->posted);
    request->next = request + 1;
    request->sg_list = &batch->pieces[batch->count++];
    request->num_sge = bytes != 0;
    request->opcode = opcode;
    request->send_flags = lane->fence_next ? IBV_SEND_FENCE : 0;
    lane->fence_next = false;
    return request;
}

/* One completion stands for the whole batch. */
void rdma_ring(struct rdma *rdma)
{
    struct rdma_batch *batch = &rdma->batch;
    struct ibv_send_wr *refused;

    if (!batch->count)
        return;
    batch->requests[batch->count - 1].next = NULL;
    batch->requests[batch->count - 1].send_flags |= IBV_SEND_SIGNALED;
    batch->count = 0;
    if (ibv_post_send(batch->lane->pair, batch->requests, &refused) != 0)
        rdma_lane_fail(batch->lane, IBV_WC_LOC_QP_OP_ERR);
    if (batch->lane->track)
        gda_count(&batch->lane->track->counters.doorbells, 1);
}

static bool has_room(const struct rdma_lane *lane)
{
    return lane->posted - lane->done + MOST_REQUESTS <= lane->peer->rdma->depth;
}

static struct ibv_send_wr *add_to_sink(struct rdma_lane *lane, enum ibv_wr_opcode opcode,
                                       uint32_t bytes)
{
    const struct rdma *rdma = lane->peer->rdma;
    return rdma_add(lane, opcode, (uintptr_t)rdma->sink.base, bytes,
                    rdma->nics[lane->nic].sink->lkey);
}

static void aim(struct ibv_send_wr *request, uint64_t address, uint32_t key)
{
    request->wr.rdma.remote_addr = address;
    request->wr.rdma.rkey = key;
}

static struct gda_key inbox_of(const struct rdma_lane *lane)
{
    return rdma_inbox_at(lane->peer, (unsigned)(lane - lane->peer->lanes));
}

/* For when the request just added covers all before it. */
static void covered(struct rdma_lane *lane)
{
    lane->dirty = false;
    lane->cover = lane->posted;
    if (lane->guard == NOT_YET_POSTED)
        lane->guard = lane->cover;
}

static void cover(struct rdma_lane *lane)
{
    struct gda_key inbox = inbox_of(lane), apart = lane->apart;

    if (!lane->dirty && !apart.address)
        return;
    if (lane->dirty)
        aim(add_to_sink(lane, IBV_WR_RDMA_READ, 1), inbox.address, inbox.strict);
    if (apart.address) {
        aim(add_to_sink(lane, IBV_WR_RDMA_READ, 1), apart.address, apart.strict);
        lane->apart.address = 0;
        lane->fence_next = true;
    }
    covered(lane);
}

/* Has the NIC hold the next request back until all earlier writes have landed. */
static void hold(struct rdma_lane *lane)
{
    cover(lane);
    lane->fence_next |= lane->done < lane->cover;
}

static bool nic_drained(struct rdma_lane *lane)
{
    cover(lane);
    return lane->done == lane->posted;
}

static bool wire_drained(struct rdma_lane *lane)
{
    struct rdma_lane *stream = lane->peer->stream;

    if (lane->wired && gda_wire_mark(stream->wire, &lane->passed, lane->marked + 1)) {
        lane->marked++;
        lane->wired = false;
        rdma_list(stream);
    }
    return !lane->wired && lane->passed == lane->marked;
}

/* Writes words that need not outlive the call. */
static struct ibv_send_wr *add_words(struct rdma_lane *lane, const uint64_t *words, uint32_t bytes)
{
    struct rdma_batch *batch = &lane->peer->rdma->batch;
    struct ibv_send_wr *request = rdma_add(lane, IBV_WR_RDMA_WRITE, 0, bytes, 0);

    request->sg_list->addr =
        (uintptr_t)memcpy(batch->words[request - batch->requests], words, bytes);
    request->send_flags |= IBV_SEND_INLINE;
    return request;
}

static void add_atomic(struct rdma_lane *lane, uint64_t address, uint32_t key, uint64_t value)
{
    struct ibv_send_wr *request = add_to_sink(lane, IBV_WR_ATOMIC_FETCH_AND_ADD, sizeof value);

    request->wr.atomic.remote_addr = address;
    request->wr.atomic.rkey = key;
    request->wr.atomic.compare_add = value;
    request->wr.atomic.swap = 0;
}

static uint32_t choose_key(const struct rdma_lane *lane, struct gda_key key, bool strict)
{
    uint32_t chosen = strict ? key.strict : key.relaxed;

    if (chosen == key.strict)
        gda_count(&lane->track->counters.strict_writes, 1);
    return chosen;
}

static void add_signal(struct rdma_lane *lane, const struct gda_task *task)
{
    struct gda_key inbox = inbox_of(lane);
    uint64_t address = inbox.address + sizeof(uint64_t) * task->signal;
    uint32_t key = choose_key(lane, inbox, true);

    if (lane->apart.address || lane->peer->card->unordered)
        hold(lane);
    lane->fence_next |= lane->done < lane->added;
    lane->fence_next |= task->after_signals && lane->done < lane->cover;
    /* Nobody else writes this counter, so its new total does as well as an addition. */
    if (lane->totals) {
        lane->totals[task->signal] += task->operand;
        aim(add_words(lane, &lane->totals[task->signal], sizeof(uint64_t)), address, key);
        lane->dirty |= lane->peer->card->unordered; /* such a GPU may show the next one first */
        return;
    }
    add_atomic(lane, address, key, task->operand);
    covered(lane);
}

static struct gda_key key_at(const gda_window *window, size_t place, uint64_t offset)
{
    struct gda_key key = window->registration->keys[place];

    key.address += key.address ? offset : 0;
    return key;
}

static struct gda_key their_key(const struct rdma_lane *lane, const struct gda_task *task)
{
    size_t place = RDMA_KEY_AT(rdma_link_number(lane->peer), lane->their_nic);

    return task->opcode == GDA_DO_GET ? key_at(task->from, place, task->from_offset)
                                      : key_at(task->to, place, task->to_offset);
}

static struct gda_key own_key(const struct rdma_lane *lane, const struct gda_task *task)
{
    return task->opcode == GDA_DO_GET ? key_at(task->to, lane->nic, task->to_offset)
                                      : key_at(task->from, lane->nic, task->from_offset);
}

/* A put's next `bytes`, a packet or an accumulate. */
static void add_write(struct rdma_lane *lane, const struct gda_task *task, uint32_t bytes)
{
    struct gda_key remote = their_key(lane, task);
    bool guarded = lane->done < lane->guard, apart = lane->peer->card->on_gpu && !task->to->on_gpu;
    uint32_t key = choose_key(lane, remote, guarded || task->opcode == GDA_DO_ACCUMULATE);
    uint64_t words[2];

    if (guarded && (apart || lane->apart.address || lane->peer->card->unordered))
        hold(lane);
    else if (lane->guard == NOT_YET_POSTED && lane->cover <= lane->done)
        cover(lane); /* one at a time, however many fences there are */

    if (task->opcode == GDA_DO_ACCUMULATE) {
        add_atomic(lane, remote.address, key, task->operand);
        lane->added = lane->posted;
    } else if (task->opcode == GDA_DO_PACKET) {
        gda_packet_store(words, task->operand, task->signal);
        aim(add_words(lane, words, sizeof words), remote.address, key);
    } else {
        struct gda_key local = own_key(lane, task);
        bool inlined = bytes <= lane->most_inline && !task->from->on_gpu;
        struct ibv_send_wr *request =
            rdma_add(lane, IBV_WR_RDMA_WRITE,
                     inlined ? (uintptr_t)task->from->base + task->from_offset : local.address,
                     bytes, local.relaxed);
        request->send_flags |= inlined ? IBV_SEND_INLINE : 0;
        aim(request, remote.address, key);
    }
    if (apart)
        lane->apart = remote;
    lane->dirty |= !apart;
}

static bool add_transfer(struct rdma_lane *lane, struct gda_task *task)
{
    while (task->bytes && has_room(lane)) {
        uint32_t bytes = task->bytes < lane->largest ? (uint32_t)task->bytes : lane->largest;
        if (task->opcode == GDA_DO_GET) {
            struct gda_key local = own_key(lane, task), remote = their_key(lane, task);
            aim(rdma_add(lane, IBV_WR_RDMA_READ, local.address, bytes, local.relaxed),
                remote.address, remote.relaxed);
            lane->got |= task->to->on_gpu && lane->peer->rdma->card.unordered;
        } else {
            add_write(lane, task, bytes);
        }
        task->to_offset += bytes;
        task->from_offset += bytes;
        task->bytes -= bytes;
    }
    return !task->bytes;
}

/* Its arrival is told by a strict write to host memory, so only a GPU's data could come later. */
static bool add_message(struct rdma_lane *lane, const struct gda_letter *letter)
{
    size_t bytes = offsetof(struct gda_letter, data) + letter->bytes;
    char *slot = rdma_outgoing(lane);

    if (!slot)
        return false;
    if (lane->peer->card->on_gpu)
        hold(lane);
    memcpy(slot, letter, bytes);
    rdma_send(lane, bytes);
    return true;
}

/* This rank's GPU shows what a get has brought only once the same NIC has read it. */
static bool gets_shown(struct rdma_lane *lane)
{
    struct rdma_lane *loopback = rdma_self(lane->peer->rdma)->lanes + lane->nic;

    if (lane->got && nic_drained(lane) && has_room(loopback)) {
        loopback->dirty = true;
        cover(loopback);
        lane->seen = loopback->posted;
        lane->got = false;
    }
    return !lane->got && (!lane->seen || lane->seen <= loopback->done);
}

static bool add_flush(struct rdma_lane *lane, const struct gda_task *task)
{
    if (lane->flush_count == RDMA_FLUSHES || ((lane->got || lane->seen) && !gets_shown(lane)))
        return false;
    cover(lane);
    unsigned place = (lane->first_flush + lane->flush_count++) % RDMA_FLUSHES;
    lane->flushes[place].after = lane->posted;
    lane->flushes[place].task = *task;
    rdma_report_flushes(lane);
    return true;
}

static bool needs_wire(const struct rdma_lane *lane, const struct gda_task *task)
{
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return !their_key(lane, task).address || !own_key(lane, task).address;
    case GDA_DO_PACKET: return !their_key(lane, task).address;
    case GDA_DO_ACCUMULATE: return task->to->handle.agent < GDA_AGENT_NIC;
    default: return false;
    }
}

/* Returns false where the task, or what is left of it, must wait. */
static bool carry_out(struct rdma_lane *lane, struct gda_task *task)
{
    if (task->opcode == GDA_DO_FENCE) {
        if (lane->wired && !gda_wire_take(lane->peer->stream->wire, lane->track, task))
            return false;
        lane->guard = lane->dirty || lane->apart.address ? NOT_YET_POSTED : lane->cover;
        return true;
    }
    if (!has_room(lane))
        return false;
    if (needs_wire(lane, task)) {
        if (!nic_drained(lane))
            return false;
        lane->wired = true;
        rdma_list(lane->peer->stream);
        return gda_wire_take(lane->peer->stream->wire, lane->track, task);
    }
    if (!wire_drained(lane))
        return false;
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return add_transfer(lane, task);
    case GDA_DO_ACCUMULATE:
    case GDA_DO_PACKET: add_write(lane, task, 0); return true;
    case GDA_DO_SIGNAL: add_signal(lane, task); return true;
    case GDA_DO_MESSAGE: return add_message(lane, (const struct gda_letter *)task->operand);
    default: return add_flush(lane, task);
    }
}

bool rdma_post(void *state, struct gda_track *track)
{
    struct rdma *rdma = state;
    struct rdma_lane *lane = track->state;
    struct gda_task *task = gda_track_peek(track);
    uint64_t taken = track->taken, left = task->bytes;

    while (task && !lane->error && carry_out(lane, task)) {
        gda_track_pop(rdma->engine, track);
        task = gda_track_peek(track);
    }
    rdma_ring(rdma);
    return !task || track->taken != taken || task->bytes != left;
}

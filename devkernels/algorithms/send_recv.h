/* Send and recv over pipes, for any list from the host. Each work queue has a lane, which polls and
 * signals for it. So in one pass all queues poll at once, and the block makes their copies
 * together. A few small transfers take the eager code at the end. */
#pragma once

#include <gdactl/pipes.h>

#include "devkernels/primitives/budget.h"
#include "devkernels/primitives/grant.h"
#include "devkernels/primitives/header.h"

/* A release would wait for a store to the host, so a call reports only once it has taken long. */
#define GDA_PASSES_BEFORE_REPORT 64U

GDA_DEVICE struct gda_pipe gda_listed_open(gda_group group, const struct gda_send_recv_call *call,
                                           unsigned block, struct gda_listed listed)
{
    gda_transfer transfer = {listed.data, listed.count, (gda_type)listed.type, listed.peer,
                             listed.receive};
    struct gda_peer_pointers pointers =
        gda_pointers_at(group, listed.zero_copy, gda_serial_now(listed.zero_copy));

    return gda_pipe_open(&call->pipes, block, transfer, call->options,
                         gda_pointer_at(pointers, listed.member));
}

/* Opens the first transfer, from `index` on, in which the block has a share. */
GDA_DEVICE void gda_work_queue_open(const struct gda_send_recv_call *call,
                                    struct gda_work_queue *queue, unsigned block, unsigned index)
{
    GDA_NO_UNROLL
    do {
        struct gda_listed listed = call->list ? call->list[index] : call->transfers[index];
        struct gda_room room = {0, 0, 0};
        struct gda_peer_pointers unmapped = {NULL, 0, 0};
        if (listed.member == GDA_REMOTE) {
            room = listed.room;
            listed.zero_copy = unmapped;
        }
        queue->pipe = gda_listed_open(gda_thread(), call, block, listed);
        gda_grant_open(call, queue, room, listed.data);
        queue->live = block < queue->pipe.header.blocks;
        index = queue->next = listed.next;
    } while (!queue->live && index);
}

/* What a lane has seen of its queues in a pass. */
struct gda_pass {
    gda_status status;
    bool changed, live;
};

GDA_DEVICE void gda_work_queue_note(const struct gda_send_recv_call *call,
                                    struct gda_work_queue *queue, gda_status status,
                                    struct gda_pass *pass)
{
    pass->changed |= status == GDA_OK;
    if (GDA_UNLIKELY(status != GDA_OK && status != GDA_PENDING))
        pass->status = gda_pipe_fail(&call->pipes, queue->pipe.peer, queue->pipe.receive, status,
                                     GDA_MISMATCH_NONE);
}

/* A warp at a time. A sync must follow. */
GDA_DEVICE void gda_work_queues_move_packets(const struct gda_send_recv_call *call,
                                             struct gda_work_queue *queues, int count,
                                             struct gda_pass *pass)
{
    GDA_NO_UNROLL
    for (uint32_t i = gda_all_warps().part; i < (uint32_t)count; i += gda_all_warps().parts)
        if (queues[i].due && queues[i].pipe.by_packets)
            gda_work_queue_note(call, queues + i,
                                gda_pipe_move_packets(gda_warp(), &call->pipes, queues[i].pipe),
                                pass);
}

/* Makes one pass over up to GDA_SMEM_WORK_QUEUES queues. */
GDA_DEVICE void gda_work_queues_pass(const struct gda_send_recv_call *call,
                                     struct gda_work_queue *queues, int count,
                                     struct gda_pass *pass)
{
    bool due = false;

    GDA_EACH_ENTRY (i, count) {
        struct gda_work_queue *queue = queues + i;
        struct gda_pipe_copy piece = {NULL, NULL, 0, 0};
        queue->due = false;
        if (queue->live) {
            gda_status status =
                gda_pipe_poll(gda_thread(), &call->pipes, &queue->pipe, &queue->due);
            if (queue->own.bytes && status == GDA_OK)
                status = gda_grant_follow(&call->pipes, queue);
            gda_work_queue_note(call, queue, status, pass);
        }
        if (queue->due)
            piece =
                queue->in_rooms ? gda_room_copy(&call->pipes, queue) : gda_pipe_piece(&queue->pipe);
        gda_list_copy(0, i, piece.to, piece.from, piece.bytes);
        due |= piece.bytes != 0 || (queue->due && queue->pipe.by_packets);
    }
    if (gda_arch_any(gda_block(), due)) {
        gda_work_queues_move_packets(call, queues, count, pass);
        gda_block_copy(count, gda_whole_work());
    }
    GDA_EACH_ENTRY (i, count) {
        struct gda_work_queue *queue = queues + i;
        if (queue->due)
            gda_work_queue_note(call, queue,
                                queue->in_rooms && !queue->pipe.receive
                                    ? gda_room_send(&call->pipes, queue)
                                    : gda_pipe_notify(gda_thread(), &call->pipes, &queue->pipe),
                                pass);
        if (queue->live && gda_pipe_has_ended(&queue->pipe)) {
            queue->live = false;
            if (queue->next)
                gda_work_queue_open(call, queue, queue->pipe.block, queue->next);
        }
        pass->live |= queue->live;
    }
}

/* The last queue, if none is live. */
GDA_DEVICE const struct gda_work_queue *gda_first_live(const struct gda_work_queue *queue,
                                                       const struct gda_work_queue *end)
{
    while (queue + 1 < end && !queue->live)
        queue++;
    return queue;
}

/* The first live queue whose peer has gone, or else `queue` itself. */
GDA_DEVICE const struct gda_work_queue *gda_first_in_vain(const gda_dev_comm *comm,
                                                          const struct gda_work_queue *queue,
                                                          const struct gda_work_queue *end)
{
    GDA_NO_UNROLL
    for (const struct gda_work_queue *each = queue; comm->independent && each < end; each++)
        if (each->live && gda_rank_has_gone(comm->wait.host_abort_flag, (uint32_t)each->pipe.peer))
            return each;
    return queue;
}

GDA_DEVICE unsigned gda_nth_bit(uint32_t bits, unsigned nth)
{
    for (; nth; nth--)
        bits &= bits - 1;
    return (unsigned)__builtin_popcount((bits & -bits) - 1);
}

/* Serves the queues of the block and of those that it has adopted, all at once: a peer may need one
 * of those to end before it goes on to the call that another waits for. */
GDA_OUTLINED gda_status gda_work_queues_run(const struct gda_send_recv_call *call, uint32_t adopted)
{
    int count = (int)call->queues * (1 + __builtin_popcount(adopted));
    struct gda_work_queue *queues =
        count <= (int)GDA_SMEM_WORK_QUEUES
            ? gda_smem()->queues
            : call->overflow + (adopted ? call->pipes.blocks : gda_block_index()) * call->queues;
    uint64_t *activity = call->activity + GDA_ACTIVITY_TRANSFER, passes = 0;
    bool reports = gda_block_index() == 0 && gda_block().rank == 0;
    gda_status status = GDA_FAULT_STATUS(gda_arch_load(call->pipes.comm.wait.abort_flag));
    struct gda_spin spin = {0, 0};
    const struct gda_work_queue *oldest = queues;

    GDA_EACH_ENTRY (i, count)
        gda_work_queue_open(
            call, queues + i,
            gda_nth_bit(adopted | 1U << gda_block_index(), (unsigned)i / call->queues),
            (unsigned)i % call->queues);
    for (status = gda_group_status(gda_block(), status); status == GDA_OK;) {
        struct gda_pass pass = {GDA_OK, false, false};
        if (++passes == GDA_PASSES_BEFORE_REPORT && reports)
            gda_arch_store(activity, queues->pipe.receive ? GDA_FUNC_RECV : GDA_FUNC_SEND);
        GDA_NO_UNROLL
        for (int first = 0; first < count; first += GDA_SMEM_WORK_QUEUES)
            gda_work_queues_pass(call, queues + first,
                                 (int)gda_min((uint64_t)(count - first), GDA_SMEM_WORK_QUEUES),
                                 &pass);
        status = gda_group_status(gda_block(), pass.status);
        if (status != GDA_OK)
            break;
        if (!gda_arch_any(gda_block(), pass.live)) {
            if (passes >= GDA_PASSES_BEFORE_REPORT && reports)
                gda_arch_store(activity, 0);
            return GDA_OK;
        }
        if (gda_arch_any(gda_block(), pass.changed)) {
            spin.spins = 0;
            continue;
        }
        oldest = gda_first_live(oldest, queues + count);
        const struct gda_work_queue *awaited =
            gda_looks_for_gone(spin.spins + 1)
                ? gda_first_in_vain(&call->pipes.comm, oldest, queues + count)
                : oldest;
        status = gda_pipes_spin(gda_block(), &call->pipes, awaited->pipe.peer, &spin,
                                call->options.timeout);
    }
    oldest = gda_first_in_vain(&call->pipes.comm, gda_first_live(oldest, queues + count),
                               queues + count);
    return gda_pipes_fail(gda_block(), &call->pipes, oldest->pipe.peer, oldest->pipe.receive,
                          status, call->options.timeout);
}

/* Makes a step of a pipe that is `live`, and says whether it could. */
GDA_DEVICE bool gda_eager_step(const struct gda_send_recv_call *call, struct gda_pipe *pipe,
                               bool *live, gda_status *status)
{
    if (!*live || *status != GDA_OK)
        return false;
    if (!pipe->signals_out)
        __builtin_unreachable();
    gda_status outcome = gda_pipe_step(gda_warp(), &call->pipes, pipe);
    if (outcome == GDA_PENDING)
        return false;
    *status = outcome;
    *live = outcome != GDA_OK || !gda_pipe_has_ended(pipe);
    return true;
}

enum gda_warp_state {
    GDA_WARP_UNSTARTED,
    GDA_WARP_ENDED, /* it has made its one transfer already */
};

/* A warp makes at most one send and one receive, each of one piece, and keeps both in registers.
 * That saves a GPU the 5 us that work queues spend on instructions, and a peer cannot tell which of
 * the two was taken. */
GDA_DEVICE void gda_eager_run(const struct gda_send_recv_call *call, unsigned warps,
                              enum gda_warp_state state)
{
    unsigned warp = gda_block().rank / GDA_WARP, last = warps - 1 - warp;
    gda_status status = GDA_FAULT_STATUS(gda_arch_load(call->pipes.comm.wait.abort_flag));
    struct gda_listed send = call->transfers[warp < call->sends ? warp : 0];
    bool receives = last < call->count - call->sends, reported = false;
    struct gda_listed receive = call->transfers[receives ? call->sends + last : 0];

    /* Known already, but as constants they let the compiler drop the other direction's code. */
    send.receive = false;
    receive.receive = true;
    receive.zero_copy.views = NULL;
    receive.zero_copy.offset = receive.zero_copy.serial = 0;
    struct gda_pipe out = gda_listed_open(gda_warp(), call, gda_block_index(), send);
    struct gda_pipe in = gda_listed_open(gda_warp(), call, gda_block_index(), receive);
    bool sends = warp < call->sends && out.block < out.header.blocks && state != GDA_WARP_ENDED;
    struct gda_spin spin = {0, 0};

    receives &= in.block < in.header.blocks && state != GDA_WARP_ENDED;
    status = gda_group_status(gda_warp(), status);
    GDA_NO_UNROLL
    while ((sends || receives) && status == GDA_OK) {
        bool changed = gda_eager_step(call, &out, &sends, &status);
        if (gda_eager_step(call, &in, &receives, &status) || changed)
            continue;
        if (GDA_UNLIKELY(spin.spins == GDA_PASSES_BEFORE_REPORT) && gda_block_index() == 0) {
            gda_arch_store(call->activity + GDA_ACTIVITY_TRANSFER,
                           receives ? GDA_FUNC_RECV : GDA_FUNC_SEND);
            reported = true;
        }
        status = gda_pipes_spin(gda_warp(), &call->pipes, receives ? in.peer : out.peer, &spin,
                                call->options.timeout);
    }
    if (GDA_UNLIKELY(status != GDA_OK) && (sends || receives))
        status = gda_pipes_fail(gda_warp(), &call->pipes, receives ? in.peer : out.peer, receives,
                                status, call->options.timeout);
    if (GDA_LIKELY(!gda_arch_any(gda_block(), reported | (status != GDA_OK))))
        return;
    if (gda_group_status(gda_block(), status) != GDA_OK)
        gda_broadcast_fault(gda_block(), &call->pipes.comm);
    else if (gda_block().rank == 0)
        gda_arch_store(call->activity + GDA_ACTIVITY_TRANSFER, 0);
}

GDA_DEVICE void gda_send_recv_run(const struct gda_send_recv_call *args, enum gda_warp_state state)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;

    if (!gda_budget_enter(&args->budget))
        return;
    uint32_t adopted = gda_budget_applies(&args->budget) && gda_budget_leads()
                           ? gda_budget_adopt(&args->budget, GDA_ADOPT_ALL)
                           : 0;
    if (!adopted && args->eager && args->sends <= warps && args->count - args->sends <= warps) {
        gda_eager_run(args, warps, state);
    } else if (args->list && args->count) {
        GDA_EACH_ENTRY (i, (int)args->count)
            args->list[args->listed + (unsigned)i] = args->transfers[i];
    } else {
        gda_work_queues_run(args, adopted);
    }
    gda_budget_leave(&args->budget);
}

/* About 0.3 ms on a GPU. The waits that can fail answer later, and with fewer polls a ring of ranks
 * would keep each other in them. */
#define GDA_PACKET_POLLS 1024U

/* Tries a transfer by packets, in as few instructions as can be. */
GDA_DEVICE enum gda_warp_state gda_packets_try(const struct gda_send_recv_call *call,
                                               struct gda_listed listed, bool receive)
{
    gda_transfer transfer = {listed.data, listed.count, (gda_type)listed.type, listed.peer,
                             receive};
    gda_transfer_options options = {sizeof options, 1, 0, GDA_DEFAULT_TIMEOUT, true};
    uint64_t fault = gda_arch_load(call->pipes.comm.wait.abort_flag);
    struct gda_pipe pipe = gda_pipe_open(&call->pipes, 0, transfer, options, 0);

    if (!pipe.by_packets)
        __builtin_unreachable();
    if (gda_arch_any(gda_warp(), fault != 0))
        return GDA_WARP_UNSTARTED;
    GDA_NO_UNROLL
    for (unsigned polls = 0; GDA_UNLIKELY(!receive && !gda_pipe_may_send(&pipe)); polls++) {
        if (polls == GDA_PACKET_POLLS)
            return GDA_WARP_UNSTARTED;
        if (gda_pipe_test(gda_warp(), &call->pipes, &pipe) == GDA_OK)
            gda_pipe_take_credit(gda_warp(), &pipe);
    }
    if (!receive)
        gda_pipe_put_packets(gda_warp(), &pipe);
    else if (gda_arch_any(gda_warp(), !gda_pipe_get_packets(gda_warp(), &pipe, GDA_PACKET_POLLS)))
        return GDA_WARP_UNSTARTED;
    /* The next send would have to wait for this credit before it could begin. */
    if (!receive && pipe.owed == GDA_PIPE_CELLS - 1 &&
        gda_pipe_test(gda_warp(), &call->pipes, &pipe) == GDA_OK)
        pipe.owed--;
    gda_pipe_notify(gda_warp(), &call->pipes, &pipe);
    return GDA_WARP_ENDED;
}

/* For an eager call whose transfers all go by packets. A warp takes the one that gda_eager_run
 * would give it, and gda_send_recv_run must follow unless all have ended. */
GDA_DEVICE enum gda_warp_state gda_send_recv_packets(const struct gda_send_recv_call *call)
{
    struct gda_partition warps = gda_all_warps();
    uint32_t receive = call->sends + (warps.parts - 1 - warps.part);

    if (call->count > warps.parts)
        return GDA_WARP_UNSTARTED;
    if (warps.part < call->sends)
        return gda_packets_try(call, call->transfers[warps.part], false);
    return receive < call->count ? gda_packets_try(call, call->transfers[receive], true)
                                 : GDA_WARP_ENDED;
}

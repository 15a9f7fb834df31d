/* Send and recv over pipes, for any list from the host. Each work queue has a lane, which polls and
 * signals for it. So in one pass all queues poll at once, and the block makes their copies
 * together. A few small transfers take the eager code at the end. */
#pragma once

#include <gdactl/pipes.h>

#include "devkernels/primitives/budget.h"

/* A release would wait for a store to the host, so a call reports only once it has taken long. */
#define GDA_PASSES_BEFORE_REPORT 64U

GDA_DEVICE struct gda_pipe gda_listed_open(const struct gda_send_recv_call *call, unsigned block,
                                           struct gda_listed listed)
{
    gda_transfer transfer = {listed.data, listed.count, (gda_type)listed.type, listed.peer,
                             listed.receive};
    return gda_pipe_open(&call->pipes, block, transfer, call->options, listed.zero_copy);
}

/* Opens the first transfer, from `index` on, in which the block has a share. */
GDA_DEVICE void gda_work_queue_open(const struct gda_send_recv_call *call,
                                    struct gda_work_queue *queue, unsigned block, unsigned index)
{
    GDA_NO_UNROLL
    do {
        struct gda_listed listed = call->list ? call->list[index] : call->transfers[index];
        queue->pipe = gda_listed_open(call, block, listed);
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
        if (queue->live)
            gda_work_queue_note(
                call, queue, gda_pipe_poll(gda_thread(), &call->pipes, &queue->pipe, &queue->due),
                pass);
        if (queue->due)
            piece = gda_pipe_piece(&queue->pipe);
        gda_list_copy(0, i, piece.to, piece.from, piece.bytes);
        due |= piece.bytes != 0;
    }
    if (gda_arch_any(gda_block(), due))
        gda_block_copy(count, gda_whole_work());
    GDA_EACH_ENTRY (i, count) {
        struct gda_work_queue *queue = queues + i;
        if (queue->due)
            gda_work_queue_note(call, queue,
                                gda_pipe_notify(gda_thread(), &call->pipes, &queue->pipe), pass);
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

/* A warp makes at most one send and one receive, each of one piece, and keeps both in registers.
 * That saves a GPU the 5 us that work queues spend on instructions, and a peer cannot tell which of
 * the two was taken. */
GDA_DEVICE void gda_eager_run(const struct gda_send_recv_call *call, unsigned warps)
{
    unsigned warp = gda_block().rank / GDA_WARP, last = warps - 1 - warp;
    gda_status status = GDA_FAULT_STATUS(gda_arch_load(call->pipes.comm.wait.abort_flag));
    struct gda_listed send = call->transfers[warp < call->sends ? warp : 0];
    bool receives = last < call->count - call->sends, reported = false;
    struct gda_listed receive = call->transfers[receives ? call->sends + last : 0];

    /* Known already, but as constants they let the compiler drop the other direction's code. */
    send.receive = false;
    receive.receive = true;
    receive.zero_copy = 0;
    struct gda_pipe out = gda_listed_open(call, gda_block_index(), send);
    struct gda_pipe in = gda_listed_open(call, gda_block_index(), receive);
    bool sends = warp < call->sends && out.block < out.header.blocks;
    struct gda_spin spin = {0, 0};

    receives &= in.block < in.header.blocks;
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

GDA_DEVICE void gda_send_recv_run(const struct gda_send_recv_call *args)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;

    if (!gda_budget_enter(&args->budget))
        return;
    uint32_t adopted = gda_budget_applies(&args->budget) && gda_budget_leads()
                           ? gda_budget_adopt(&args->budget, GDA_ADOPT_ALL)
                           : 0;
    if (!adopted && args->eager && args->sends <= warps && args->count - args->sends <= warps) {
        gda_eager_run(args, warps);
    } else if (args->list && args->count) {
        GDA_EACH_ENTRY (i, (int)args->count)
            args->list[args->listed + (unsigned)i] = args->transfers[i];
    } else {
        gda_work_queues_run(args, adopted);
    }
    gda_budget_leave(&args->budget);
}

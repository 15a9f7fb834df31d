/* Send and recv over pipes, for any list from the host. Each work queue has a lane, which polls and
 * signals for it. So in one pass all queues poll at once, and the block makes their copies
 * together. A few small transfers take the eager code at the end. */
#pragma once

#include <gdactl/pipes.h>

#include "devkernels/primitives/reduce_copy.h"

/* A release would wait for a store to the host, so a call reports only once it has taken long. */
#define GDA_PASSES_BEFORE_REPORT 64U

GDA_DEVICE struct gda_pipe gda_listed_open(const struct gda_send_recv_call *call,
                                           struct gda_listed listed)
{
    gda_transfer transfer = {listed.data, listed.count, (gda_type)listed.type, listed.peer,
                             listed.receive};
    return gda_pipe_open(&call->pipes, gda_block_index(), transfer, call->options,
                         listed.zero_copy);
}

/* Opens the first transfer, from `index` on, in which this block has a share. */
GDA_DEVICE void gda_work_queue_open(const struct gda_send_recv_call *call,
                                    struct gda_work_queue *queue, unsigned index)
{
    GDA_NO_UNROLL
    do {
        struct gda_listed listed = call->list ? call->list[index] : call->transfers[index];
        queue->pipe = gda_listed_open(call, listed);
        queue->live = gda_block_index() < queue->pipe.header.blocks;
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
        if (queue->live && gda_pipe_covers(&queue->pipe, queue->pipe.cursor.taken)) {
            queue->live = false;
            if (queue->next)
                gda_work_queue_open(call, queue, queue->next);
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

GDA_OUTLINED gda_status gda_work_queues_run(const struct gda_send_recv_call *call)
{
    struct gda_work_queue *queues = call->queues <= GDA_SMEM_WORK_QUEUES
                                        ? gda_smem()->queues
                                        : call->overflow + gda_block_index() * call->queues;
    uint64_t *activity = call->activity + GDA_ACTIVITY_TRANSFER, passes = 0;
    bool reports = gda_block_index() == 0 && gda_block().rank == 0;
    gda_status status = GDA_FAULT_STATUS(gda_arch_load(call->pipes.comm.wait.abort_flag));
    struct gda_spin spin = {0, 0};
    int count = (int)call->queues;
    const struct gda_work_queue *oldest = queues;

    GDA_EACH_ENTRY (i, count)
        gda_work_queue_open(call, queues + i, (unsigned)i);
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

/* Waits for a pipe's one step to be possible, and makes it. */
GDA_DEVICE gda_status gda_eager_step(const struct gda_send_recv_call *call, struct gda_pipe *pipe,
                                     bool *reported)
{
    struct gda_spin spin = {0, 0};
    gda_status status;

    if (!pipe->signals_out)
        __builtin_unreachable();
    GDA_NO_UNROLL
    while ((status = gda_pipe_step(gda_warp(), &call->pipes, pipe)) == GDA_PENDING) {
        if (GDA_UNLIKELY(spin.spins == GDA_PASSES_BEFORE_REPORT) && gda_block_index() == 0) {
            gda_arch_store(call->activity + GDA_ACTIVITY_TRANSFER,
                           pipe->receive ? GDA_FUNC_RECV : GDA_FUNC_SEND);
            *reported = true;
        }
        status = gda_pipes_spin(gda_warp(), &call->pipes, pipe->peer, &spin, call->options.timeout);
        if (GDA_UNLIKELY(status != GDA_OK))
            break;
    }
    return GDA_LIKELY(status == GDA_OK)
               ? GDA_OK
               : gda_pipes_fail(gda_warp(), &call->pipes, pipe->peer, pipe->receive, status,
                                call->options.timeout);
}

/* A warp makes at most one send and one receive, each of one piece. The send needs no wait until
 * its credit, which nobody else waits for, so this order cannot deadlock. It saves a GPU the 5 us
 * that work queues spend on instructions, and a peer cannot tell which of the two was taken. */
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
    struct gda_pipe out = gda_listed_open(call, send), in = gda_listed_open(call, receive);
    bool sends = warp < call->sends && out.block < out.header.blocks;
    status = gda_group_status(gda_warp(), status);
    if (status == GDA_OK && sends)
        status = gda_eager_step(call, &out, &reported);
    if (status == GDA_OK && receives && in.block < in.header.blocks)
        status = gda_eager_step(call, &in, &reported);
    if (status == GDA_OK && sends)
        status = gda_eager_step(call, &out, &reported);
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

    if (args->eager && args->sends <= warps && args->count - args->sends <= warps) {
        gda_eager_run(args, warps);
    } else if (args->list && args->count) {
        GDA_EACH_ENTRY (i, (int)args->count)
            args->list[args->listed + (unsigned)i] = args->transfers[i];
    } else {
        gda_work_queues_run(args);
    }
}

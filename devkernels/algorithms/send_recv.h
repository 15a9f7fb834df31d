/*
 * Serves any list of the host's sends and receives. Each strand has a lane, which polls and signals
 * for it. So in a turn all strands look at once, and the block makes their copies together.
 */
#ifndef DEVKERNELS_ALGORITHMS_SEND_RECV_H
#define DEVKERNELS_ALGORITHMS_SEND_RECV_H

#include <gdactl/pipes.h>

#include "devkernels/primitives/header.h"

/* A release would wait for a store to the host, so a call reports only once it has taken long. */
#define GDA_QUIET_TURNS 64U

GDA_DEVICE struct gda_pipe gda_listed_open(const struct gda_transfers_call *call,
                                           struct gda_listed listed)
{
    gda_transfer transfer = {listed.data, listed.count, (gda_type)listed.type, listed.peer,
                             listed.receive};
    return gda_pipe_open(&call->pipes, gda_block_index(), transfer, call->options, listed.lent);
}

/* Opens the first transfer, from `index` on, in which this block has a share. */
GDA_DEVICE void gda_strand_open(const struct gda_transfers_call *call, struct gda_strand *strand,
                                unsigned index)
{
    GDA_NO_UNROLL
    do {
        struct gda_listed listed = call->list ? call->list[index] : call->transfers[index];
        strand->pipe = gda_listed_open(call, listed);
        strand->live = gda_block_index() < strand->pipe.head.blocks;
        index = strand->next = listed.next;
    } while (!strand->live && index);
}

/* What a lane has seen of its strands in a turn. */
struct gda_turn {
    gda_status status;
    bool changed, live;
};

GDA_DEVICE void gda_strand_note(const struct gda_transfers_call *call, struct gda_strand *strand,
                                gda_status status, struct gda_turn *turn)
{
    turn->changed |= status == GDA_OK;
    if (GDA_UNLIKELY(status != GDA_OK && status != GDA_PENDING))
        turn->status = gda_pipe_fail(&call->pipes, strand->pipe.peer, strand->pipe.receive, status,
                                     GDA_ON_NOTHING);
}

/* Gives a turn to as many strands as the desk has copies for. */
GDA_DEVICE void gda_strands_turn(const struct gda_transfers_call *call, struct gda_strand *strands,
                                 int count, struct gda_turn *turn)
{
    bool due = false;

    GDA_EACH_ENTRY (i, count) {
        struct gda_strand *strand = strands + i;
        struct gda_pipe_copy piece = {NULL, NULL, 0, 0};
        strand->due = false;
        if (strand->live)
            gda_strand_note(call, strand,
                            gda_pipe_look(gda_thread(), &call->pipes, &strand->pipe, &strand->due),
                            turn);
        if (strand->due)
            piece = gda_pipe_piece(&strand->pipe);
        gda_list_copy(i, piece.to, piece.from, piece.bytes);
        due |= piece.bytes != 0;
    }
    if (gda_port_any(gda_block(), due))
        gda_port_copy_all(count, gda_this_block());
    GDA_EACH_ENTRY (i, count) {
        struct gda_strand *strand = strands + i;
        if (strand->due)
            gda_strand_note(call, strand, gda_pipe_tell(gda_thread(), &call->pipes, &strand->pipe),
                            turn);
        if (strand->live && gda_pipe_covers(&strand->pipe, strand->pipe.cursor.taken)) {
            strand->live = false;
            if (strand->next)
                gda_strand_open(call, strand, strand->next);
        }
        turn->live |= strand->live;
    }
}

GDA_OUTLINED gda_status gda_strands_run(const struct gda_transfers_call *call)
{
    struct gda_strand *strands = call->strands <= GDA_DESK_STRANDS
                                     ? gda_port_desk()->transfers.strands
                                     : call->spare + gda_block_index() * call->strands;
    uint64_t *activity = call->activity + GDA_ACTIVITY_TRANSFER, turns = 0;
    bool reports = gda_block_index() == 0 && gda_block().rank == 0;
    gda_status status = GDA_FAULT_STATUS(gda_port_load(call->pipes.comm.watch.fault));
    struct gda_spin spin = {0, 0};
    int count = (int)call->strands;

    GDA_EACH_ENTRY (i, count)
        gda_strand_open(call, strands + i, (unsigned)i);
    for (status = gda_agree(gda_block(), status); status == GDA_OK;) {
        struct gda_turn turn = {GDA_OK, false, false};
        if (++turns == GDA_QUIET_TURNS && reports)
            gda_port_store(activity, strands->pipe.receive ? GDA_IN_RECV : GDA_IN_SEND);
        GDA_NO_UNROLL
        for (int first = 0; first < count; first += GDA_DESK_STRANDS)
            gda_strands_turn(call, strands + first,
                             (int)gda_least((uint64_t)(count - first), GDA_DESK_STRANDS), &turn);
        status = gda_agree(gda_block(), turn.status);
        if (status != GDA_OK)
            break;
        if (!gda_port_any(gda_block(), turn.live)) {
            if (turns >= GDA_QUIET_TURNS && reports)
                gda_port_store(activity, 0);
            return GDA_OK;
        }
        status = gda_pipes_rest(gda_block(), &call->pipes, &spin,
                                gda_port_any(gda_block(), turn.changed), call->options.timeout);
    }
    while (--count > 0 && !strands->live)
        strands++;
    return gda_pipes_fail(gda_block(), &call->pipes, strands->pipe.peer, strands->pipe.receive,
                          status, call->options.timeout);
}

/* Waits for a pipe's one step to be possible, and makes it. */
GDA_DEVICE gda_status gda_brief_step(const struct gda_transfers_call *call, struct gda_pipe *pipe,
                                     bool *reported)
{
    struct gda_spin spin = {0, 0};
    gda_status status;

    if (!pipe->outbox)
        __builtin_unreachable();
    GDA_NO_UNROLL
    while ((status = gda_pipe_step(gda_warp(), &call->pipes, pipe)) == GDA_PENDING) {
        if (GDA_UNLIKELY(spin.spins == GDA_QUIET_TURNS) && gda_block_index() == 0) {
            gda_port_store(call->activity + GDA_ACTIVITY_TRANSFER,
                           pipe->receive ? GDA_IN_RECV : GDA_IN_SEND);
            *reported = true;
        }
        status = gda_pipes_rest(gda_warp(), &call->pipes, &spin, false, call->options.timeout);
        if (GDA_UNLIKELY(status != GDA_OK))
            break;
    }
    return GDA_LIKELY(status == GDA_OK)
               ? GDA_OK
               : gda_pipes_fail(gda_warp(), &call->pipes, pipe->peer, pipe->receive, status,
                                call->options.timeout);
}

/*
 * A warp makes at most one send and one receive, each of one piece. The send needs no wait until
 * its answer, which nobody else waits for, so this order cannot deadlock. It saves a GPU the
 * 5 us that strands spend on instructions, and a peer cannot tell which of the two was taken.
 */
GDA_DEVICE void gda_brief_run(const struct gda_transfers_call *call, unsigned warps)
{
    unsigned warp = gda_block().rank / GDA_WARP, last = warps - 1 - warp;
    gda_status status = GDA_FAULT_STATUS(gda_port_load(call->pipes.comm.watch.fault));
    struct gda_listed send = call->transfers[warp < call->sends ? warp : 0];
    bool receives = last < call->count - call->sends, reported = false;
    struct gda_listed receive = call->transfers[receives ? call->sends + last : 0];

    /* Known already, but as constants they leave the compiler half of each step. */
    send.receive = false;
    receive.receive = true;
    receive.lent = 0;
    struct gda_pipe out = gda_listed_open(call, send), in = gda_listed_open(call, receive);
    bool sends = warp < call->sends && out.block < out.head.blocks;
    status = gda_agree(gda_warp(), status);
    if (status == GDA_OK && sends)
        status = gda_brief_step(call, &out, &reported);
    if (status == GDA_OK && receives && in.block < in.head.blocks)
        status = gda_brief_step(call, &in, &reported);
    if (status == GDA_OK && sends)
        status = gda_brief_step(call, &out, &reported);
    if (GDA_LIKELY(!gda_port_any(gda_block(), reported | (status != GDA_OK))))
        return;
    if (gda_agree(gda_block(), status) != GDA_OK)
        gda_spread_fault(gda_block(), &call->pipes.comm);
    else if (gda_block().rank == 0)
        gda_port_store(call->activity + GDA_ACTIVITY_TRANSFER, 0);
}

GDA_DEVICE void gda_transfers(const struct gda_transfers_call *args)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;

    if (args->brief && args->sends <= warps && args->count - args->sends <= warps) {
        gda_brief_run(args, warps);
    } else if (args->list && args->count) {
        GDA_EACH_ENTRY (i, (int)args->count)
            args->list[args->listed + (unsigned)i] = args->transfers[i];
    } else {
        gda_strands_run(args);
    }
}

#endif

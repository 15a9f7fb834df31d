/*
 * Serves any list of the host's sends and receives. Each strand has a lane, which polls and signals
 * for it. So in a turn all strands look at once, and the block makes their copies together.
 */
#ifndef DEVKERNELS_STRANDS_H
#define DEVKERNELS_STRANDS_H

#include <gdactl/pipes.h>

#include "devkernels/collectives/large.h"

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

#endif

/* The kernel behind the host's sends and receives, and its short way for a few small ones. */
#ifndef DEVKERNELS_TRANSFERS_H
#define DEVKERNELS_TRANSFERS_H

#include "devkernels/collectives/strands.h"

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

/* The kernel behind the host's sends and receives. */
#ifndef DEVKERNELS_TRANSFERS_H
#define DEVKERNELS_TRANSFERS_H

#include <gdactl/pipes.h>

#include "devkernels/collectives/call.h"
#include "devkernels/rounds.h"

GDA_KERNEL(collective_transfers, struct gda_transfers_call)
{
    uint64_t *activity = args->activity + GDA_ACTIVITY_TRANSFER;
    bool reports = gda_block_index() == 0 && gda_block().rank == 0;
    struct gda_cursor cursors[GDA_LAUNCH_TRANSFERS];

    if (reports)
        gda_port_store(activity, args->transfers[0].receive ? GDA_IN_RECV : GDA_IN_SEND);
    GDA_NO_UNROLL
    for (uint64_t done = 0; gda_rounds_go_on(&args->rounds, done); done++)
        if (gda_pipes_run(gda_block(), &args->pipes, gda_block_index(), args->transfers,
                          args->count, args->options, cursors) != GDA_OK)
            return;
    if (reports)
        gda_port_store(activity, 0);
}

#endif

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
    struct gda_docket docket = {args->transfers, cursors, args->count, false};

    if (args->list && args->count) {
        for (unsigned i = gda_block().rank; i < args->count; i += gda_block().size)
            args->list[args->listed + i] = args->transfers[i];
        return;
    }
    if (args->list) {
        docket.transfers = args->list;
        docket.cursors = (struct gda_cursor *)(args->list + GDA_MAX_TRANSFERS) +
                         gda_block_index() * GDA_MAX_TRANSFERS;
        docket.count = args->listed;
        docket.is_long = true;
    }
    if (reports)
        gda_port_store(activity, docket.transfers[0].receive ? GDA_IN_RECV : GDA_IN_SEND);
    GDA_NO_UNROLL
    for (uint64_t done = 0; gda_rounds_go_on(&args->rounds, done); done++)
        if (gda_pipes_run(gda_block(), &args->pipes, gda_block_index(), docket, args->options) !=
            GDA_OK)
            return;
    if (reports)
        gda_port_store(activity, 0);
}

#endif

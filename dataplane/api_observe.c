/* The calls of private.h that watch a communicator. */
#include "dataplane/comm.h"

void gda_private_progress(const gda_comm *comm, struct gda_progress *progress)
{
    gda_progress_read(&comm->collectives, progress);
}

uint64_t gda_private_unacknowledged(const gda_comm *comm, int *peer)
{
    return gda_engine_unacknowledged(comm->engine, peer);
}

gda_status gda_private_trace_start(gda_comm *comm)
{
    return gda_trace_start(&comm->collectives);
}

void gda_private_trace_stop(gda_comm *comm)
{
    gda_trace_stop(comm->collectives.trace);
}

size_t gda_private_trace_read(gda_comm *comm, struct gda_traced_call *calls, size_t most)
{
    return gda_trace_read(&comm->collectives, calls, most);
}

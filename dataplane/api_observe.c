/* The calls of private.h that watch a communicator. */
#include "dataplane/comm.h"

void gda_private_progress(const gda_comm *comm, struct gda_progress *progress)
{
    gda_progress_read(&comm->collectives, progress);
}

uint64_t gda_private_sent_bytes(const gda_comm *comm)
{
    uint64_t bytes = 0;

    GDA_EACH_PEER (peer, &comm->net)
        for (unsigned channel = 0; channel < comm->boot.channels; channel++)
            bytes += gda_engine_counters(comm->engine, peer, channel).bytes;
    return bytes;
}

unsigned gda_private_paths(const gda_comm *comm)
{
    unsigned paths = 0;

    GDA_EACH_PEER (peer, &comm->net)
        if (peer != comm->net.own_peer && gda_is_peer(&comm->boot, peer->rank))
            paths |= gda_peer_path(peer);
    return paths;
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

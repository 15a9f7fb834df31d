/* The calls of private.h that report a communicator's shape, or pass on to its back end. */
#include "dataplane/private.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "dataplane/comm.h"
#include "devkernels/launch/host_op.h"

struct gda_allocation {
    struct gda_block block;
};

struct gda_comm_shape gda_private_shape(const gda_comm *comm)
{
    return (struct gda_comm_shape){comm->boot.host_of[comm->boot.rank],
                                   comm->boot.teams,
                                   comm->boot.team_of,
                                   comm->boot.options.paths,
                                   comm->collectives.limits.blocks,
                                   comm->collectives.limits.lanes};
}

unsigned gda_private_blocks(const gda_comm *comm, uint64_t bytes)
{
    return gda_policy_blocks(&comm->collectives.limits, bytes);
}

const char *gda_private_backend_file(const gda_comm *comm)
{
    Dl_info info;

    dladdr(comm->device.backend, &info);
    return info.dli_fname;
}

gda_status gda_private_set_device(const gda_comm *comm)
{
    int outer;
    return comm->device.backend->enter(comm->device.gpu, &outer);
}

gda_status gda_private_alloc(const gda_comm *comm, size_t bytes, char **base,
                             struct gda_allocation **allocation)
{
    struct gda_allocation *made = malloc(sizeof *made);
    gda_status status =
        made ? comm->device.backend->alloc(bytes, &made->block) : gda_out_of_memory();

    if (status != GDA_OK) {
        free(made);
        return status;
    }
    *base = made->block.base;
    *allocation = made;
    return GDA_OK;
}

void gda_private_free(const gda_comm *comm, struct gda_allocation *allocation)
{
    if (allocation)
        comm->device.backend->free(&allocation->block);
    free(allocation);
}

gda_status gda_private_stream_warm(gda_comm *comm, void *stream)
{
    struct gda_host_op fence = {.opcode = GDA_DO_FENCE, .channel.path = GDA_PATH_MAPPED};

    GDA_TRY(gda_launch_in_order(&comm->collectives, GDA_KERNEL_HOST_OP, 1, 1, &fence, stream));
    return gda_comm_sync(comm, stream);
}

gda_status gda_private_copy(const gda_comm *comm, void *to, const void *from, size_t bytes)
{
    return comm->device.backend->copy(to, from, bytes);
}

gda_status gda_private_stream_open(const gda_comm *comm, void **stream)
{
    return comm->device.backend->stream_open(stream);
}

gda_status gda_private_stream_copy(const gda_comm *comm, void *to, const void *from, size_t bytes,
                                   void *stream)
{
    return comm->device.backend->stream_copy(to, from, bytes, stream);
}

void gda_private_stream_close(const gda_comm *comm, void *stream)
{
    comm->device.backend->stream_close(stream);
}

gda_status gda_private_graph_begin(const gda_comm *comm, void *stream)
{
    return comm->device.backend->graph_begin(stream);
}

gda_status gda_private_graph_end(const gda_comm *comm, void *stream, void **graph)
{
    return comm->device.backend->graph_end(stream, graph);
}

gda_status gda_private_graph_launch(const gda_comm *comm, void *graph, void *stream)
{
    return comm->device.backend->graph_launch(graph, stream);
}

void gda_private_graph_free(const gda_comm *comm, void *graph)
{
    comm->device.backend->graph_free(graph);
}

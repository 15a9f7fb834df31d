/* The calls of private.h that report a communicator's shape, or pass on to its back end. */
#include <dlfcn.h>

#include "dataplane/comm.h"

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

gda_status gda_private_set_device(const gda_comm *comm)
{
    int outer;
    return comm->device.backend->enter(comm->device.gpu, &outer);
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

void gda_private_on_failure(gda_comm *comm, enum gda_failure_mode mode)
{
    gda_arch_store(&comm->control.own->hold, mode == GDA_HOLD_STREAM);
}

bool gda_private_kernel_failed(const gda_comm *comm)
{
    return gda_arch_load(&comm->control.own->failed);
}

gda_status gda_private_drain(const gda_comm *comm)
{
    const struct gda_device *device = &comm->device;
    int outer;

    if (!device->queue)
        return GDA_OK;
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = device->backend->queue_drain(device->queue);
    device->backend->leave(outer);
    return status;
}

struct gda_runtime gda_private_runtime(const gda_comm *comm)
{
    const struct gda_backend *backend = comm->device.backend;
    Dl_info info;

    dladdr(backend, &info);
    return (struct gda_runtime){info.dli_fname,       backend->alloc,       backend->free,
                                backend->stream_open, backend->stream_copy, backend->stream_close,
                                backend->graph_begin, backend->graph_end,   backend->graph_launch,
                                backend->graph_free};
}

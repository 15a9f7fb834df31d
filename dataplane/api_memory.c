/* The public calls of <gdactl/memory.h> that take a communicator. */
#include "dataplane/comm.h"
#include "dataplane/engine/exports.h"

gda_status gda_buffer_register(gda_comm *comm, void *base, size_t bytes, gda_buffer **buffer)
{
    if (!comm || !buffer)
        return gda_fail(GDA_ERR_INVALID, "gda_buffer_register: comm or buffer is NULL");
    GDA_TRY(gda_buffers_register(&comm->buffers, base, bytes, buffer));
    gda_export_add(comm->engine, *buffer);
    return GDA_OK;
}

gda_status gda_buffer_deregister(gda_buffer *buffer)
{
    if (!buffer)
        return GDA_OK;
    const gda_comm *comm = (gda_comm *)((char *)buffer->buffers - offsetof(gda_comm, buffers));
    gda_export_remove(comm->engine, buffer);
    return gda_buffers_deregister(buffer);
}

gda_status gda_comm_suspend(gda_comm *comm)
{
    int outer;

    GDA_TRY(gda_comm_status(comm));
    GDA_TRY(gda_control_check_resumed(&comm->control));
    GDA_TRY(comm->device.backend->enter(comm->device.gpu, &outer));
    gda_status status = gda_rma_quiesce(&comm->rma, GDA_STEP_SUSPEND, 0);
    if (status == GDA_OK)
        status = gda_control_suspend(&comm->control);
    comm->device.backend->leave(outer);
    return status;
}

gda_status gda_comm_resume(gda_comm *comm)
{
    int outer;

    GDA_TRY(gda_comm_status(comm));
    if (!comm->control.suspended)
        return gda_fail(GDA_ERR_INVALID, "the communicator is not suspended");
    GDA_TRY(comm->device.backend->enter(comm->device.gpu, &outer));
    gda_status status = gda_control_resume(&comm->control);
    comm->device.backend->leave(outer);
    return status;
}

gda_status gda_comm_memory(const gda_comm *comm, gda_memory_use *use)
{
    if (!comm || !use || use->struct_size < sizeof *use)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_memory: an argument is NULL, or struct_size is not set");
    int self = comm->boot.local_self;

    use->total = comm->boot.stages_on_host ? 0 : comm->control.words.parts[self].bytes;
    for (const gda_window *window = comm->window_table.newest; window; window = window->next) {
        const struct gda_region *region = window->memory.parts[self].region;
        if (region && region->owned && region->backend == comm->device.backend)
            use->total += region->block.bytes;
    }
    use->suspendable = gda_control_suspendable(&comm->control);
    use->suspended = comm->control.suspended;
    return GDA_OK;
}

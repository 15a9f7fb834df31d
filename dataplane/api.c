/* The public calls that query a communicator, fail it, or wait for it. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/comm.h"

gda_status gda_comm_status(gda_comm *comm)
{
    return comm ? gda_fault_status(&comm->control) : GDA_FAIL(GDA_ERR_INVALID, "comm is NULL");
}

void gda_comm_abort(gda_comm *comm, const char *why)
{
    if (comm)
        gda_fault_raise_own(&comm->control, GDA_ERR_ABORTED, GDA_FUNC_NONE, why);
}

void gda_comm_fail(gda_comm *comm, gda_status status, const char *cause)
{
    bool error = status > GDA_PENDING && status <= GDA_ERR_LAYOUT;

    if (comm)
        gda_fault_raise_own(&comm->control, error ? status : GDA_ERR_ABORTED,
                            cause ? GDA_FUNC_TRANSPORT : GDA_FUNC_NONE, cause);
}

void gda_comm_lose(gda_comm *comm, int rank, const char *cause)
{
    if (comm && comm->boot.options.independent && cause && rank >= 0 && rank < comm->boot.size)
        gda_fault_lose(&comm->control, rank, cause, GDA_BY_EXCHANGE);
    else
        gda_comm_fail(comm, GDA_ERR_ABORTED, cause);
}

gda_status gda_comm_sync(gda_comm *comm, void *stream)
{
    int outer;

    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_comm_sync: comm is NULL");
    const struct gda_device *device = &comm->device;
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = device->backend->queue_sync(device->queue, stream);
    device->backend->leave(outer);
    return status == GDA_OK ? gda_comm_status(comm) : status;
}

gda_status gda_comm_share(gda_comm *comm, const void *mine, size_t bytes, void *all)
{
    gda_status status = GDA_OK;
    void *records = NULL;

    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_comm_share: comm is NULL");
    if (!bytes)
        return gda_agree_on(&comm->boot, GDA_STEP_SHARE, GDA_OK);
    if (!mine || !all)
        status = GDA_FAIL(GDA_ERR_INVALID, "gda_comm_share: a buffer is NULL");
    GDA_TRY(gda_bootstrap_gather(&comm->boot, GDA_STEP_SHARE, status, mine, bytes, &records));
    if (all && records)
        memcpy(all, records, bytes * (size_t)comm->boot.size);
    free(records);
    return GDA_OK;
}

int gda_comm_rank(const gda_comm *comm)
{
    return comm ? comm->boot.rank : -1;
}

int gda_comm_size(const gda_comm *comm)
{
    return comm ? comm->boot.size : 0;
}

int gda_comm_gpu(const gda_comm *comm)
{
    return comm ? comm->device.gpu : -1;
}

const char *gda_comm_nics(const gda_comm *comm)
{
    return comm && comm->boot.options.nics ? comm->boot.options.nics : "";
}

gda_path gda_comm_path(const gda_comm *comm, int peer)
{
    struct gda_net_peer spare;

    if (!comm || !gda_is_peer(&comm->boot, peer))
        return GDA_PATH_NONE;
    return gda_peer_path(gda_net_peek_peer(&comm->net, gda_peer_index(&comm->boot, peer), &spare));
}

const char *gda_comm_passed_over(const gda_comm *comm, gda_path path)
{
    return comm && gda_path_name(path) ? gda_skip_reason(&comm->boot, path) : "";
}

gda_status gda_comm_counters(const gda_comm *comm, int peer, unsigned channel,
                             gda_counters *counters)
{
    if (!comm || !gda_is_peer(&comm->boot, peer) || channel >= comm->boot.channels || !counters ||
        counters->struct_size < sizeof counters->struct_size)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_counters: there is no channel %u to rank %d, or no struct_size",
                        channel, peer);
    struct gda_net_peer spare;
    gda_counters found = gda_engine_counters(
        comm->engine, gda_net_peek_peer(&comm->net, gda_peer_index(&comm->boot, peer), &spare),
        channel);
    found.struct_size = counters->struct_size;
    memset(counters, 0, found.struct_size);
    memcpy(counters, &found, found.struct_size < sizeof found ? found.struct_size : sizeof found);
    return GDA_OK;
}

static gda_status check_handle(const void *object, unsigned layout, const void *handle)
{
    if (!object || !handle)
        return GDA_FAIL(GDA_ERR_INVALID, "cannot get a handle from or into NULL");
    if (layout != GDA_LAYOUT)
        return GDA_FAIL(GDA_ERR_LAYOUT,
                        "this program was built for device layout %u, and gdactl %s has layout %u; "
                        "rebuild it",
                        layout, GDA_VERSION, GDA_LAYOUT);
    return GDA_OK;
}

gda_status gda_comm_handle_as(const gda_comm *comm, unsigned layout, gda_dev_comm *handle)
{
    GDA_TRY(check_handle(comm, layout, handle));
    GDA_TRY(gda_net_connect_all(comm->rma.net));
    *handle = comm->rma.handle;
    return GDA_OK;
}

gda_status gda_window_handle_as(const gda_window *window, unsigned layout, gda_dev_window *handle)
{
    GDA_TRY(check_handle(window, layout, handle));
    *handle = window->handle;
    return GDA_OK;
}

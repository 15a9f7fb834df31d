/* The life of a communicator. */
#include "dataplane/comm.h"

#include <stdlib.h>
#include <unistd.h>

#include "dataplane/connect.h"
#include "dataplane/transports/mapped.h"

gda_status gda_upload(gda_comm *comm, const void *data, size_t bytes, struct gda_block *block)
{
    GDA_TRY(comm->backend->alloc(bytes, block));
    if (block->fd >= 0)
        close(block->fd);
    block->fd = -1;
    return comm->backend->copy(block->base, data, bytes);
}

/* Undoes as much as was done. */
static void release(gda_comm *comm)
{
    while (comm->windows)
        gda_window_release(comm->windows);
    gda_collectives_close(comm);
    if (comm->handle.watch.alarm)
        comm->backend->unpin(comm->alarms.parts[comm->handle.member].base);
    if (comm->tables.base)
        comm->backend->free(&comm->tables);
    gda_shared_release(comm, &comm->control);
    gda_shared_release(comm, &comm->alarms);
    if (comm->queue)
        comm->backend->queue_close(comm->queue);
    if (comm->mailbox >= 0)
        close(comm->mailbox);
    pthread_mutex_destroy(&comm->lock);
    free(comm->cards);
    free(comm->nics);
    free(comm);
}

gda_status gda_comm_create(const gda_comm_options *given, gda_comm **comm)
{
    gda_comm_options options;
    gda_exchange exchange = {0};
    int outer = -1;

    GDA_TRY(gda_options_copy(&options, sizeof options, given, "gda_comm_options"));
    options.size += !options.size && !options.exchange;
    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_comm_create: comm is NULL");
    if (options.size > GDA_MAX_RANKS || options.rank < 0 || options.rank >= options.size)
        return gda_fail(GDA_ERR_INVALID, "there is no rank %d in a communicator of %d (at most %d)",
                        options.rank, options.size, GDA_MAX_RANKS);
    if (options.exchange)
        GDA_TRY(gda_options_copy(&exchange, sizeof exchange, options.exchange, "gda_exchange"));
    if (options.size > 1 && !exchange.all_gather)
        return gda_fail(GDA_ERR_INVALID, "%d ranks need an exchange with an all_gather",
                        options.size);

    gda_comm *made = malloc(sizeof *made);
    if (!made)
        return gda_out_of_memory();
    *made = (gda_comm){
        .handle = {.layout = GDA_LAYOUT, .rank = options.rank, .size = options.size},
        .exchange = exchange,
        .backend = &gda_host_backend,
        .device = -1,
        .mailbox = -1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    made->handle.watch.timeout = options.timeout ? options.timeout : GDA_DEFAULT_DEADLINE;

    gda_status status = gda_connect(made, &options, &outer);
    const struct gda_backend *backend = made->backend;
    if (status == GDA_OK)
        *comm = made;
    else
        release(made);
    backend->leave(outer);
    return status;
}

gda_status gda_comm_destroy(gda_comm *comm)
{
    int outer = -1;

    if (!comm)
        return GDA_OK;
    const struct gda_backend *backend = comm->backend;
    gda_exchange exchange = comm->exchange;

    backend->enter(comm->device, &outer);
    gda_status status = gda_quiesce(comm, GDA_STEP_DESTROY, 0);
    for (gda_window *window = comm->windows; window; window = window->next)
        gda_shared_unmap(comm, &window->memory);
    gda_shared_unmap(comm, &comm->control);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_DESTROY, GDA_OK);
    release(comm);
    backend->leave(outer);
    if (exchange.release)
        exchange.release(exchange.context);
    return status;
}

gda_status gda_comm_sync(gda_comm *comm, void *stream)
{
    int outer;

    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_comm_sync: comm is NULL");
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    gda_status status = comm->backend->queue_sync(comm->queue, stream);
    comm->backend->leave(outer);
    return status == GDA_OK ? gda_comm_status(comm) : status;
}

int gda_comm_rank(const gda_comm *comm)
{
    return comm ? comm->handle.rank : -1;
}

int gda_comm_size(const gda_comm *comm)
{
    return comm ? comm->handle.size : 0;
}

int gda_comm_gpu(const gda_comm *comm)
{
    return comm ? comm->device : -1;
}

const char *gda_comm_nics(const gda_comm *comm)
{
    return comm ? comm->nics : "";
}

gda_path gda_comm_path(const gda_comm *comm, int peer)
{
    for (int member = 0; comm && member < comm->handle.members; member++)
        if (comm->team[member] == peer)
            return GDA_PATH_MAPPED;
    return GDA_PATH_NONE;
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
    *handle = comm->handle;
    return GDA_OK;
}

gda_status gda_window_handle_as(const gda_window *window, unsigned layout, gda_dev_window *handle)
{
    GDA_TRY(check_handle(window, layout, handle));
    *handle = window->handle;
    return GDA_OK;
}

/* The life of a communicator. */
#include "dataplane/comm.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "dataplane/connect.h"
#include "dataplane/engine/engine.h"
#include "dataplane/memory/ipc.h"

gda_status gda_upload(gda_comm *comm, const void *data, size_t bytes, struct gda_block *block)
{
    GDA_TRY(comm->backend->alloc(bytes, block));
    if (block->fd >= 0)
        close(block->fd);
    block->fd = -1;
    return data ? comm->backend->copy(block->base, data, bytes) : GDA_OK;
}

gda_status gda_quiesce(gda_comm *comm, enum gda_step step, uint64_t what)
{
    gda_status status = comm->backend->queue_drain(comm->queue);
    uint64_t *all = NULL;

    if (status == GDA_OK && comm->host_ops.stream)
        status = comm->backend->queue_sync(comm->queue, comm->host_ops.stream);
    if (status == GDA_OK)
        status = gda_engine_quiet(comm->engine);
    GDA_TRY(gda_comm_status(comm));
    GDA_TRY(gda_bootstrap_gather(comm, step, status, &what, sizeof what, &all));
    for (int rank = 1; status == GDA_OK && rank < comm->handle.size; rank++)
        if (all[rank] != all[0])
            status = gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d free different windows", rank);
    free(all);
    return status;
}

/* Undoes as much as was done. */
static void release(gda_comm *comm)
{
    gda_engine_stop(comm->engine);
    gda_copy_stream_close(&comm->host_ops);
    while (comm->windows)
        gda_window_release(comm->windows);
    gda_collectives_close(comm);
    gda_engine_free(comm->engine);
    if (comm->tables.base)
        comm->backend->free(&comm->tables);
    gda_shared_release(comm, &comm->control);
    gda_shared_release(comm, &comm->host_controls);
    if (comm->queue)
        comm->backend->queue_close(comm->queue);
    if (comm->ipc_socket >= 0)
        close(comm->ipc_socket);
    pthread_mutex_destroy(&comm->lock);
    pthread_mutex_destroy(&comm->host_ops_lock);
    free((void *)comm->host_handle.team);
    free(comm->consumed);
    free(comm->numbered);
    free(comm->peers);
    free(comm->team_of);
    free(comm->host_of);
    free(comm->peer_info);
    free((void *)comm->options.nics);
    free((void *)comm->options.interface);
    free((void *)comm->options.gid);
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

    gda_comm fresh = {
        .handle = {.layout = GDA_LAYOUT, .rank = options.rank, .size = options.size},
        .exchange = exchange,
        .backend = &gda_host_backend,
        .device = -1,
        .ipc_socket = -1,
        .host_ops_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    fresh.handle.watch.timeout = options.timeout ? options.timeout : GDA_DEFAULT_DEADLINE;
    gda_comm *made = malloc(sizeof *made);
    if (!made)
        return gda_agree_on(&fresh, GDA_STEP_CREATE, gda_out_of_memory());
    *made = fresh;

    gda_status status = gda_connect(made, &options, &outer);
    const struct gda_backend *backend = made->backend;
    if (status == GDA_OK)
        *comm = made;
    else
        release(made);
    backend->leave(outer);
    if (status == GDA_OK && exchange.watch)
        exchange.watch(exchange.context, made);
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
    gda_engine_stop(comm->engine);
    for (gda_window *window = comm->windows; window; window = window->next)
        gda_shared_unmap(comm, &window->memory);
    gda_shared_unmap(comm, &comm->control);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_DESTROY, GDA_OK);
    if (exchange.watch)
        exchange.watch(exchange.context, NULL);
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
    return comm && comm->options.nics ? comm->options.nics : "";
}

gda_path gda_comm_path(const gda_comm *comm, int rank)
{
    const struct gda_net_peer *peer = comm ? gda_peer_of(comm, rank) : NULL;
    return peer ? peer->path : GDA_PATH_NONE;
}

void gda_skip_path(gda_comm *comm, gda_path path, const char *format, ...)
{
    char *why = comm->passed_over[__builtin_ctz(path)];
    va_list args;

    va_start(args, format);
    if (!*why)
        vsnprintf(why, sizeof *comm->passed_over, format, args);
    va_end(args);
}

const char *gda_comm_passed_over(const gda_comm *comm, gda_path path)
{
    if (!comm || !gda_path_name(path))
        return "";
    return comm->options.paths & path ? comm->passed_over[__builtin_ctz(path)]
                                      : "it is not among the allowed paths";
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

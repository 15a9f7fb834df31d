/* Assembles a communicator from its parts, and takes it apart. */
#include "dataplane/comm.h"

#include <stdlib.h>
#include <string.h>

#include "dataplane/base/thread.h"

#define RELEASE_TIME (200 * GDA_MILLISECOND)

/* The copy transport comes twice: the second time it takes what the others have left. */
static const struct gda_transport_choice transports[GDA_TRANSPORTS] = {
    {&gda_copy_transport, GDA_PATH_COPY},
    {&gda_rdma_transport, GDA_PATH_DIRECT | GDA_PATH_VERBS},
    {&gda_tcp_transport, GDA_PATH_TCP},
    {&gda_copy_transport, ~0U},
};

/* Gives each part those below it. Afterwards release() is safe. */
static void assemble(gda_comm *comm)
{
    struct gda_bootstrap *boot = &comm->boot;
    struct gda_device *device = &comm->device;
    struct gda_control *control = &comm->control;
    struct gda_windows *windows = &comm->window_table;

    *device = (struct gda_device){&gda_host_backend, .gpu = -1};
    comm->ipc = (struct gda_ipc){boot, device};
    *control = (struct gda_control){&comm->ipc, .lock = PTHREAD_MUTEX_INITIALIZER};
    comm->net = (struct gda_net){boot,
                                 device,
                                 control,
                                 windows,
                                 .choices = transports,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .adding = PTHREAD_MUTEX_INITIALIZER};
    comm->rma =
        (struct gda_rma){comm,    boot,    device,     &comm->ipc,
                         control, windows, &comm->net, .host_ops_lock = PTHREAD_MUTEX_INITIALIZER};
    comm->collectives = (struct gda_collectives){
        boot, device, control, windows, &comm->net, .rma = &comm->rma, .buffers = &comm->buffers};
    comm->buffers = (struct gda_buffers){boot, device, control, .importer = {.ipc = &comm->ipc}};
}

/* Undoes as much as was done. */
static void release(gda_comm *comm)
{
    gda_engine_stop(comm->engine);
    if (comm->leaving && comm->boot.options.independent)
        comm->device.backend->wait_idle();
    gda_buffers_close(&comm->buffers);
    gda_importer_close(&comm->buffers.importer);
    gda_rma_close(&comm->rma);
    gda_collectives_close(&comm->collectives);
    gda_engine_free(comm->engine);
    gda_net_free(&comm->net);
    free(comm->window_table.numbered);
    gda_control_close(&comm->control);
    pthread_mutex_destroy(&comm->control.lock);
    gda_device_free(&comm->device, &comm->scratch);
    if (comm->device.queue)
        comm->device.backend->queue_close(comm->device.queue);
    gda_bootstrap_close(&comm->boot);
    free(comm);
}

/* All that a rank can do before it has heard from the others. */
static gda_status open_locally(gda_comm *comm, const gda_comm_options *given,
                               struct gda_peer_info *info, int *outer)
{
    struct gda_bootstrap *boot = &comm->boot;

    GDA_TRY(gda_bootstrap_configure(boot, given));
    comm->window_table.numbered = calloc(GDA_MAX_WINDOWS, sizeof(gda_window *));
    if (!comm->window_table.numbered)
        return gda_out_of_memory();
    GDA_TRY(gda_list_peers(boot, given, info));
    GDA_TRY(gda_device_open(&comm->device, given->memory, given->gpu, outer));
    boot->options.memory = comm->device.gpu < 0 ? GDA_MEMORY_HOST : GDA_MEMORY_GPU;
    gda_peer_info_write(boot, given, &comm->device, info);
    return gda_importer_open(&comm->buffers.importer, info);
}

/* The parts that need the teams, but no other rank. */
static gda_status make_parts(gda_comm *comm)
{
    GDA_TRY(gda_net_list_peers(&comm->net));
    GDA_TRY(gda_engine_make(&comm->net, &comm->engine));
    comm->rma.engine = comm->engine;
    return gda_buffers_open(&comm->buffers);
}

static gda_status form_teams(gda_comm *comm)
{
    gda_status status = gda_form_teams(&comm->boot, comm->boot.host_of);

    if (comm->device.gpu >= 0)
        GDA_TRY(gda_try_peer_access(&comm->ipc, status));
    gda_choose_channels(&comm->boot);
    if (status != GDA_OK)
        return gda_control_open(&comm->control, status, 0);
    size_t words = gda_collectives_lay_out(&comm->collectives);
    return gda_control_open(&comm->control, make_parts(comm), words);
}

/* Collective. Opens the parts from the bottom up. */
static gda_status open_parts(gda_comm *comm, const gda_comm_options *given, int *outer)
{
    struct gda_bootstrap *boot = &comm->boot;
    struct gda_device *device = &comm->device;
    struct gda_peer_info info;

    memset(&info, 0, sizeof info);
    gda_status status = open_locally(comm, given, &info, outer);
    GDA_TRY(gda_peer_info_gather(boot, status, &info));
    device->shares_runtime = gda_shares_runtime(boot);
    if (device->gpu >= 0)
        status = device->backend->queue_open(
            device->shares_runtime, boot->options.graph_mixing == GDA_SWITCH_ON, &device->queue);
    GDA_TRY(gda_find_hosts(boot, status));
    GDA_TRY(gda_number_peers(boot));
    GDA_TRY(form_teams(comm));
    GDA_TRY(gda_rma_open(&comm->rma));
    return gda_collectives_open(&comm->collectives);
}

gda_status gda_comm_create(const gda_comm_options *given, gda_comm **comm)
{
    gda_comm_options options;
    struct gda_bootstrap boot;
    int outer = -1;

    GDA_TRY(gda_options_copy(&options, sizeof options, given, "gda_comm_options"));
    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_comm_create: comm is NULL");
    GDA_TRY(gda_bootstrap_init(&boot, &options));
    gda_comm *made = calloc(1, sizeof *made);
    if (!made)
        return gda_agree_on(&boot, GDA_STEP_CREATE, gda_out_of_memory());
    made->boot = boot;
    assemble(made);

    gda_status status = open_parts(made, &options, &outer);
    const struct gda_backend *backend = made->device.backend;
    if (status == GDA_OK)
        *comm = made;
    else
        release(made);
    backend->leave(outer);
    if (status == GDA_OK && boot.exchange.watch)
        boot.exchange.watch(boot.exchange.context, made);
    return status;
}

/* Collective. Every rank has closed its imports before any frees what it exported. */
static gda_status stop_together(gda_comm *comm)
{
    gda_status status = gda_rma_quiesce(&comm->rma, GDA_STEP_DESTROY, 0);

    gda_engine_stop(comm->engine);
    comm->device.backend->wait_idle(); /* the program's own kernels may be using windows */
    gda_buffers_close(&comm->buffers);
    for (gda_window *window = comm->window_table.newest; window; window = window->next)
        gda_shared_unmap(&comm->ipc, &window->memory);
    gda_shared_unmap(&comm->ipc, &comm->control.words);
    return status == GDA_OK ? gda_agree_on(&comm->boot, GDA_STEP_DESTROY, GDA_OK) : status;
}

static gda_status stop_alone(gda_comm *comm)
{
    if (comm->device.queue)
        comm->device.backend->queue_drain(comm->device.queue);
    comm->engine->leave_by = gda_deadline(GDA_LEAVE_TIME);
    gda_rma_quiet(&comm->rma);
    if (comm->boot.forwards) {
        gda_engine_await_team(comm->engine);
        comm->engine->leave_by = gda_deadline(GDA_LEAVE_TIME);
        gda_rma_quiet(&comm->rma);
    }
    gda_engine_stop(comm->engine);
    return gda_comm_status(comm);
}

static void *release_on_device(void *argument)
{
    gda_comm *comm = argument;

    comm->device.backend->bind_thread(comm->device.gpu);
    release(comm);
    return NULL;
}

/* Freeing a GPU's memory waits for all its kernels, and another communicator's may be waiting for a
 * rank that is late. So that is left to a thread, if it takes long. */
static void release_soon(gda_comm *comm)
{
    struct timespec deadline = gda_timespec(gda_deadline(RELEASE_TIME));
    pthread_t thread;

    if (gda_thread_start(release_on_device, comm, &thread) != GDA_OK)
        release(comm);
    else if (pthread_clockjoin_np(thread, NULL, CLOCK_MONOTONIC, &deadline) != 0)
        pthread_detach(thread);
}

gda_status gda_comm_destroy(gda_comm *comm)
{
    int outer = -1;

    if (!comm)
        return GDA_OK;
    const struct gda_backend *backend = comm->device.backend;
    gda_exchange exchange = comm->boot.exchange;
    bool independent = comm->boot.options.independent;

    comm->leaving = true;
    backend->enter(comm->device.gpu, &outer);
    gda_status status = independent ? stop_alone(comm) : stop_together(comm);
    if (exchange.watch)
        exchange.watch(exchange.context, NULL);
    if (independent && comm->device.gpu >= 0 && status != GDA_OK)
        release_soon(comm);
    else
        release(comm);
    backend->leave(outer);
    if (exchange.release)
        exchange.release(exchange.context);
    return status;
}

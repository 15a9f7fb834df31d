/* The calls of private.h that report a communicator's shape, or pass on to its back end. */
#include <dlfcn.h>

#include "dataplane/collectives/describe.h"
#include "dataplane/comm.h"
#include "devkernels/launch/pack.h"

struct gda_comm_shape gda_private_shape(const gda_comm *comm)
{
    return (struct gda_comm_shape){comm->boot.host_of[comm->boot.rank],
                                   comm->boot.teams,
                                   comm->boot.team_of,
                                   comm->boot.options.paths,
                                   comm->collectives.limits.resident,
                                   comm->collectives.limits.lanes,
                                   comm->boot.lacks_peer_access,
                                   comm->collectives.limits.shape.radix};
}

bool gda_private_lacks_peer_access(const gda_comm *comm)
{
    return comm->boot.lacks_peer_access && comm->boot.options.paths & GDA_PATH_MAPPED;
}

uint64_t gda_private_estimate(const gda_comm *comm, enum gda_func func, uint64_t bytes)
{
    return gda_plan_estimate(&comm->collectives.limits, func, bytes);
}

gda_status gda_private_describe(const struct gda_described_call *call,
                                struct gda_plan_summary *summary)
{
    unsigned kernel = gda_describe(call, summary);

    if (kernel == GDA_KERNELS)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%u ranks are too many to stage an all-to-all for",
                        call->hosts * call->per_host);
    summary->algorithm = gda_private_call_names(GDA_LABEL(call->func, 0, 0, kernel, 0)).algorithm;
    return GDA_OK;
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

gda_status gda_private_isolate_copies(gda_comm *comm)
{
    int outer;

    if (comm->device.gpu < 0 || !comm->rma.stage_on_host)
        return GDA_OK;
    GDA_TRY(comm->device.backend->enter(comm->device.gpu, &outer));
    gda_status status = gda_net_isolate_copies(&comm->net);
    comm->device.backend->leave(outer);
    return status;
}

void gda_private_on_failure(gda_comm *comm, enum gda_failure_mode mode)
{
    gda_arch_store(&comm->control.own->hold, mode == GDA_HOLD_STREAM);
}

enum gda_failure_mode gda_private_failure_mode(const gda_comm *comm)
{
    return gda_arch_load(&comm->control.own->hold) ? GDA_HOLD_STREAM : GDA_END_KERNEL;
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

void gda_private_deliver(gda_comm *comm, uint64_t deadline)
{
    gda_engine_deliver(comm->engine, deadline);
}

int gda_private_current_gpu(void)
{
    return gda_gpu_backend()->current();
}

static gda_status order_streams(const struct gda_backend *backend, void *waiter, void *awaited)
{
    void *event;

    GDA_TRY(backend->event_open(&event));
    gda_status status = backend->event_record(event, awaited);
    if (status == GDA_OK)
        status = backend->event_wait(event, waiter);
    backend->event_close(event);
    return status;
}

gda_status gda_private_stream_wait(const gda_comm *comm, void *waiter, void *awaited)
{
    const struct gda_device *device = &comm->device;
    int outer;

    if (device->gpu < 0)
        return GDA_OK;
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = order_streams(device->backend, waiter, awaited);
    device->backend->leave(outer);
    return status;
}

gda_status gda_private_event_record(const gda_comm *comm, void *event, void *stream)
{
    const struct gda_device *device = &comm->device;
    int outer;

    if (device->gpu < 0)
        return GDA_OK;
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = device->backend->event_record(event, stream);
    device->backend->leave(outer);
    return status;
}

/* A window is quicker, but a large job's ranks should not each get every other's keys to it. */
gda_status gda_private_scratch(gda_comm *comm, size_t bytes, char **base)
{
    gda_window *window = NULL;
    int outer = -1;

    if (!comm->boot.tree || comm->boot.teams == 1) {
        GDA_TRY(gda_window_alloc(comm, bytes, &window));
        *base = gda_window_base(window);
        return GDA_OK;
    }
    gda_status status = comm->device.backend->enter(comm->device.gpu, &outer);
    if (status == GDA_OK)
        status = gda_upload(&comm->device, NULL, bytes, &comm->scratch);
    comm->device.backend->leave(outer);
    *base = comm->scratch.base;
    return gda_agree_on(&comm->boot, GDA_STEP_WINDOW, status);
}

gda_status gda_private_pack(const struct gda_pack_call *call, gda_comm *comm, void *stream)
{
    bool on_gpu = comm->device.gpu >= 0;
    unsigned blocks = (call->count * call->slices + 3) / 4;
    gda_status status = GDA_OK;

    gda_buffers_begin_call(&comm->buffers, stream);
    for (const struct gda_packed *one = call->buffers;
         status == GDA_OK && one < call->buffers + call->count; one++)
        status = gda_check_buffer(&comm->collectives, call->unpacks ? "recv" : "send", one->data,
                                  (size_t)one->bytes * call->slices, GDA_UINT8, NULL);
    gda_buffers_end_call(&comm->buffers);
    GDA_TRY(status);
    return gda_launch_in_order(&comm->collectives, GDA_KERNEL_PACK, on_gpu ? blocks : 1,
                               on_gpu ? GDA_PACK_LANES : 1, call, stream);
}

void gda_private_awake(gda_comm *comm, uint64_t nanoseconds)
{
    uint64_t *word = &comm->control.own->awake;
    uint64_t tick = (__atomic_load_n(word, __ATOMIC_RELAXED) & GDA_TICK_BITS) % GDA_TICK_BITS + 2;

    __atomic_store_n(word, (nanoseconds & ~(uint64_t)GDA_TICK_BITS) | tick, __ATOMIC_RELAXED);
}

bool gda_private_is_leaving(const gda_comm *comm)
{
    return comm->leaving;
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

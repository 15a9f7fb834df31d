/* The public calls on communicators, windows and channels. Each passes on to the part it is for. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/comm.h"

static const gda_host_place nowhere;

static struct gda_rma *rma_of(gda_comm *comm)
{
    return comm ? &comm->rma : NULL;
}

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
    const struct gda_net_peer *found = comm ? gda_peer_of(&comm->net, peer) : NULL;
    return found ? found->path : GDA_PATH_NONE;
}

const char *gda_comm_passed_over(const gda_comm *comm, gda_path path)
{
    return comm && gda_path_name(path) ? gda_skip_reason(&comm->boot, path) : "";
}

gda_status gda_comm_counters(const gda_comm *comm, int peer, unsigned channel,
                             gda_counters *counters)
{
    const struct gda_net_peer *to = comm ? gda_peer_of(&comm->net, peer) : NULL;

    if (!to || channel >= comm->boot.channels || !counters ||
        counters->struct_size < sizeof counters->struct_size)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_counters: there is no channel %u to rank %d, or no struct_size",
                        channel, peer);
    gda_counters found = gda_engine_counters(comm->engine, to, channel);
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
    *handle = comm->rma.handle;
    return GDA_OK;
}

gda_status gda_window_handle_as(const gda_window *window, unsigned layout, gda_dev_window *handle)
{
    GDA_TRY(check_handle(window, layout, handle));
    *handle = window->handle;
    return GDA_OK;
}

static gda_status create_window(gda_comm *comm, gda_status mine, const gda_window_options *options,
                                gda_window **window)
{
    return comm ? gda_rma_window_create(&comm->rma, mine, options, window) : gda_comm_status(comm);
}

gda_status gda_window_create(gda_comm *comm, const gda_window_options *given, gda_window **window)
{
    gda_window_options options;
    gda_status status = gda_options_copy(&options, sizeof options, given, "gda_window_options");
    return create_window(comm, status, &options, window);
}

gda_status gda_window_alloc(gda_comm *comm, size_t bytes, gda_window **window)
{
    return create_window(comm, GDA_OK, &(gda_window_options){.bytes = bytes}, window);
}

gda_status gda_window_register(gda_comm *comm, void *base, size_t bytes, gda_window **window)
{
    gda_status status = GDA_OK;

    if (!base && bytes)
        status = gda_fail(GDA_ERR_INVALID, "cannot register %zu bytes at NULL", bytes);
    return create_window(comm, status, &(gda_window_options){.base = base, .bytes = bytes}, window);
}

gda_status gda_window_free(gda_window *window)
{
    return window ? gda_rma_window_free(&window->comm->rma, window) : GDA_OK;
}

void *gda_window_base(const gda_window *window)
{
    return window ? window->base : NULL;
}

size_t gda_window_bytes(const gda_window *window)
{
    return window ? window->handle.bytes : 0;
}

static gda_status issue(gda_host_channel channel, struct gda_host_op *op, gda_host_place to,
                        gda_host_place from, const gda_call *call)
{
    return gda_rma_issue(rma_of(channel.comm), channel, op, to, from, call);
}

gda_status gda_host_put(gda_host_channel channel, gda_host_place to, gda_host_place from,
                        uint64_t bytes, const gda_call *call)
{
    return issue(channel, &(struct gda_host_op){GDA_DO_PUT, .bytes = bytes}, to, from, call);
}

gda_status gda_host_get(gda_host_channel channel, gda_host_place to, gda_host_place from,
                        uint64_t bytes, const gda_call *call)
{
    return issue(channel, &(struct gda_host_op){GDA_DO_GET, .bytes = bytes}, to, from, call);
}

gda_status gda_host_signal(gda_host_channel channel, gda_increment increment, const gda_call *call)
{
    return issue(channel, &(struct gda_host_op){GDA_DO_SIGNAL, .increment = increment}, nowhere,
                 nowhere, call);
}

gda_status gda_host_put_signal(gda_host_channel channel, gda_host_place to, gda_host_place from,
                               uint64_t bytes, gda_increment increment, const gda_call *call)
{
    return issue(channel,
                 &(struct gda_host_op){GDA_DO_PUT_SIGNAL, .bytes = bytes, .increment = increment},
                 to, from, call);
}

gda_status gda_host_accumulate(gda_host_channel channel, gda_host_place to, int64_t value,
                               const gda_call *call)
{
    return issue(
        channel,
        &(struct gda_host_op){GDA_DO_ACCUMULATE, .bytes = 8, .increment.by = (uint64_t)value}, to,
        nowhere, call);
}

gda_status gda_host_fence(gda_host_channel channel)
{
    return issue(channel, &(struct gda_host_op){.opcode = GDA_DO_FENCE}, nowhere, nowhere, NULL);
}

gda_status gda_host_put_list(gda_host_channel channel, gda_host_list list, gda_increment increment,
                             const gda_call *call)
{
    return gda_rma_put_list(rma_of(channel.comm), channel, list, increment, call);
}

gda_status gda_host_flush(gda_host_channel channel)
{
    return gda_rma_flush(rma_of(channel.comm), channel);
}

gda_status gda_host_wait(gda_host_channel channel, gda_condition condition, uint64_t timeout)
{
    return gda_rma_await_signal(rma_of(channel.comm), channel, condition, &timeout);
}

gda_status gda_host_test(gda_host_channel channel, gda_condition condition)
{
    return gda_rma_await_signal(rma_of(channel.comm), channel, condition, NULL);
}

gda_status gda_host_request_wait(gda_host_channel channel, gda_request *request, uint64_t timeout)
{
    return gda_rma_await_request(rma_of(channel.comm), channel, request, &timeout);
}

gda_status gda_host_request_test(gda_host_channel channel, gda_request *request)
{
    return gda_rma_await_request(rma_of(channel.comm), channel, request, NULL);
}

gda_status gda_host_message(gda_host_channel channel, const void *data, size_t bytes)
{
    return gda_rma_send_message(rma_of(channel.comm), channel, data, bytes);
}

gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context)
{
    return gda_rma_set_handler(rma_of(comm), handler, context);
}

gda_status gda_comm_progress(gda_comm *comm)
{
    if (comm) {
        gda_arch_progress(comm->rma.host_handle.wait.hook, GDA_SEND_AND_RECEIVE);
        gda_handle_messages(&comm->rma);
    }
    return gda_comm_status(comm);
}

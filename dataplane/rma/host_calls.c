/* The host's one-sided calls: checks their arguments, and makes them through the device API. */
#include <inttypes.h>

#include "dataplane/rma/rma.h"

static const gda_host_place nowhere;

gda_status gda_host_open(gda_host_channel channel, gda_channel *opened)
{
    const struct gda_rma *rma = gda_rma_of(channel.comm);

    if (!rma)
        return GDA_FAIL(GDA_ERR_INVALID, "the channel's comm is NULL");
    GDA_TRY(gda_control_check_resumed(rma->control));
    if (channel.peer >= 0 && channel.peer < rma->boot->size)
        GDA_TRY(gda_net_connect_one_sided(rma->net, channel.peer));
    *opened = gda_channel_to(&rma->host_handle, channel.peer, channel.index);
    if (opened->status != GDA_OK)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "there is no channel %u to rank %d: there are %u to each of %d ranks",
                        channel.index, channel.peer, rma->boot->channels, rma->boot->size);
    return GDA_OK;
}

gda_status gda_host_explain(gda_host_channel channel, gda_status status)
{
    const struct gda_rma *rma = gda_rma_of(channel.comm);

    if (status == GDA_OK)
        return GDA_OK;
    GDA_TRY(gda_fault_status(rma->control));
    if (status == GDA_ERR_ABORTED && gda_has_gone(rma->control, channel.peer)) {
        pthread_mutex_lock(&rma->control->lock);
        gda_gone_explain(rma->control, channel.peer);
        pthread_mutex_unlock(&rma->control->lock);
    }
    if (status == GDA_ERR_TIMEOUT)
        return gda_fail(status, "gave up waiting on channel %u to rank %d (on %s)", channel.index,
                        channel.peer, gda_host_name(rma->boot, channel.peer));
    return status;
}

/* Whether only the GPU can make the channel's calls, so that they queue on a stream. */
static bool needs_kernel(const struct gda_rma *rma, unsigned path)
{
    return rma->device->gpu >= 0 && (path == GDA_PATH_MAPPED || path == GDA_PATH_DIRECT);
}

/* Checks a place in that rank's part, and gives it as this thread's device calls take it. */
static gda_status open_place(const gda_comm *comm, int rank, gda_host_place place, uint64_t bytes,
                             gda_place *opened)
{
    if (!place.window || place.window->comm != comm)
        return GDA_FAIL(GDA_ERR_INVALID, "a window is NULL, or another communicator's");
    if (!gda_window_has(place.window, rank, place.offset, bytes))
        return gda_fail(GDA_ERR_INVALID,
                        "%" PRIu64 " bytes at offset %" PRIu64 " are not within rank %d's %" PRIu64,
                        bytes, place.offset, rank, place.window->extents[rank].bytes);
    *opened = gda_at(place.window->handle, place.offset);
    opened->window.extents = place.window->extents;
    return GDA_OK;
}

static gda_status check(gda_host_channel channel, struct gda_host_op *op, gda_host_place to,
                        gda_host_place from, const gda_call *call)
{
    GDA_TRY(gda_host_open(channel, &op->channel));
    int own = gda_rma_of(channel.comm)->boot->rank;
    bool gets = op->opcode == GDA_DO_GET, adds = op->opcode == GDA_DO_ACCUMULATE;

    if (call && call->flags > GDA_RING)
        return gda_fail(GDA_ERR_INVALID, "%#x is neither GDA_DEFER nor GDA_RING", call->flags);
    if (op->increment.signal >= GDA_SIGNALS)
        return gda_fail(GDA_ERR_INVALID, "there is no signal %u: a channel has %d",
                        op->increment.signal, GDA_SIGNALS);
    if (op->opcode && GDA_HAS_SOURCE(op->opcode))
        GDA_TRY(open_place(channel.comm, gets ? channel.peer : own, from, op->bytes, &op->from));
    else if (!adds)
        return GDA_OK;
    GDA_TRY(open_place(channel.comm, gets ? own : channel.peer, to, op->bytes, &op->to));
    if (adds && (op->to.window.atomics == GDA_ATOMICS_NONE ||
                 ((uintptr_t)to.window->extents[channel.peer].base + to.offset) % 8))
        return gda_fail(
            GDA_ERR_INVALID,
            "an accumulate needs an aligned word in a window with GDA_WINDOW_ACCUMULATE");
    return GDA_OK;
}

/* Fills in the op's channel and places, and runs or queues it. */
static gda_status issue(gda_host_channel channel, struct gda_host_op *op, gda_host_place to,
                        gda_host_place from, const gda_call *call)
{
    struct gda_rma *rma = gda_rma_of(channel.comm);
    gda_request *request = call ? call->request : NULL;

    GDA_TRY(check(channel, op, to, from, call));
    GDA_TRY(gda_fault_status(rma->control));
    if (request)
        *request = (gda_request){0};
    if (needs_kernel(rma, op->channel.path))
        return gda_host_op_post(rma, *op, to.window, from.window, request);
    return gda_host_explain(channel, gda_host_op_run(op, call));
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
    struct gda_host_op op = {GDA_DO_SIGNAL, .increment = increment};
    return issue(channel, &op, nowhere, nowhere, call);
}

gda_status gda_host_put_signal(gda_host_channel channel, gda_host_place to, gda_host_place from,
                               uint64_t bytes, gda_increment increment, const gda_call *call)
{
    struct gda_host_op op = {GDA_DO_PUT_SIGNAL, .bytes = bytes, .increment = increment};
    return issue(channel, &op, to, from, call);
}

gda_status gda_host_accumulate(gda_host_channel channel, gda_host_place to, int64_t value,
                               const gda_call *call)
{
    struct gda_host_op op = {GDA_DO_ACCUMULATE, .bytes = 8, .increment.by = (uint64_t)value};
    return issue(channel, &op, to, nowhere, call);
}

gda_status gda_host_fence(gda_host_channel channel)
{
    return issue(channel, &(struct gda_host_op){.opcode = GDA_DO_FENCE}, nowhere, nowhere, NULL);
}

gda_status gda_host_put_list(gda_host_channel channel, gda_host_list list, gda_increment increment,
                             const gda_call *call)
{
    struct gda_host_op signal = {GDA_DO_SIGNAL, .increment = increment};

    GDA_TRY(check(channel, &signal, nowhere, nowhere, call));
    if (!list.entries && list.count)
        return gda_fail(GDA_ERR_INVALID, "the list's entries are NULL");
    for (int checked = 0; checked < 2; checked++) {
        for (uint64_t i = 0; i < list.count; i++) {
            struct gda_host_op put = {GDA_DO_PUT, .bytes = list.entries[i].bytes};
            gda_host_place to = {list.to, list.entries[i].to},
                           from = {list.from, list.entries[i].from};
            gda_status status = checked
                                    ? issue(channel, &put, to, from, &(gda_call){GDA_DEFER, NULL})
                                    : check(channel, &put, to, from, NULL);
            if (status != GDA_OK)
                return gda_fail(status, "entry %" PRIu64 ": %s", i, gda_last_error());
        }
    }
    return issue(channel, &signal, nowhere, nowhere, call);
}

gda_status gda_host_flush(gda_host_channel channel)
{
    gda_request request;

    GDA_TRY(issue(channel, &(struct gda_host_op){.opcode = GDA_DO_FLUSH}, nowhere, nowhere,
                  &(gda_call){0, &request}));
    return gda_host_request_wait(channel, &request, GDA_DEFAULT_TIMEOUT);
}

void *gda_host_peer_pointer(gda_host_channel channel, gda_host_place place, uint64_t bytes)
{
    gda_channel opened;
    gda_place theirs;

    if (gda_host_open(channel, &opened) != GDA_OK ||
        open_place(channel.comm, channel.peer, place, bytes, &theirs) != GDA_OK)
        return NULL;
    void *pointer = gda_peer_pointer(opened, theirs, bytes);
    if (!pointer)
        gda_fail(GDA_ERR_UNSUPPORTED, "rank %d's part of the window is not mapped", channel.peer);
    return pointer;
}

/* issue, for the caller's stream. */
static gda_status queue(gda_host_channel channel, struct gda_stream_op *args, gda_host_place to,
                        gda_host_place from, void *stream)
{
    struct gda_rma *rma = gda_rma_of(channel.comm);

    GDA_TRY(check(channel, &args->op, to, from, NULL));
    GDA_TRY(gda_fault_status(rma->control));
    GDA_TRY(gda_stream_op_post(rma, args, to.window, from.window, stream));
    return rma->device->gpu < 0 ? gda_fault_status(rma->control) : GDA_OK;
}

gda_status gda_stream_put(gda_host_channel channel, gda_host_place to, gda_host_place from,
                          uint64_t bytes, void *stream)
{
    struct gda_stream_op args = {.op = {GDA_DO_PUT, .bytes = bytes}};
    return queue(channel, &args, to, from, stream);
}

gda_status gda_stream_get(gda_host_channel channel, gda_host_place to, gda_host_place from,
                          uint64_t bytes, void *stream)
{
    struct gda_stream_op args = {.op = {GDA_DO_GET, .bytes = bytes}};
    return queue(channel, &args, to, from, stream);
}

gda_status gda_stream_signal(gda_host_channel channel, gda_increment increment, void *stream)
{
    struct gda_stream_op args = {.op = {GDA_DO_SIGNAL, .increment = increment}};
    return queue(channel, &args, nowhere, nowhere, stream);
}

gda_status gda_stream_put_signal(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                 uint64_t bytes, gda_increment increment, void *stream)
{
    struct gda_stream_op args = {.op = {GDA_DO_PUT_SIGNAL, .bytes = bytes, .increment = increment}};
    return queue(channel, &args, to, from, stream);
}

gda_status gda_stream_wait(gda_host_channel channel, gda_condition condition, void *stream)
{
    struct gda_stream_op args = {
        .op.increment.signal = condition.signal, .waits = true, .condition = condition};
    return queue(channel, &args, nowhere, nowhere, stream);
}

static gda_status poll_signal(struct gda_rma *rma, gda_channel channel, const void *argument)
{
    const gda_condition *condition = argument;
    uint64_t copy[GDA_SIGNALS];

    if (rma->device->gpu >= 0)
        channel.consumed =
            rma->consumed + (size_t)(channel.first_endpoint + channel.index) * GDA_SIGNALS;
    if (gda_peer_of(rma->net, channel.peer)->signals_on_gpu) {
        int outer;
        GDA_TRY(rma->device->backend->enter(rma->device->gpu, &outer));
        gda_status status = rma->device->backend->copy(copy, channel.signals_in, sizeof copy);
        rma->device->backend->leave(outer);
        GDA_TRY(status);
        channel.signals_in = copy;
    }
    return gda_test(gda_thread(), channel, *condition);
}

static gda_status poll_request(struct gda_rma *rma, gda_channel channel, const void *argument)
{
    gda_request request = *(const gda_request *)argument;

    if (!needs_kernel(rma, channel.path))
        return gda_request_test(gda_thread(), channel, &request);
    return request.open ? gda_host_op_test(rma, request.ticket) : GDA_OK;
}

/* With no `timeout`, polls once. */
static gda_status await(gda_host_channel channel,
                        gda_status (*poll)(struct gda_rma *, gda_channel, const void *),
                        const void *argument, const uint64_t *timeout)
{
    struct gda_rma *rma = gda_rma_of(channel.comm);
    struct gda_spin spin = {0, 0};
    gda_channel opened;
    gda_status status;

    GDA_TRY(gda_host_open(channel, &opened));
    struct gda_wait_control wait = opened.wait;
    wait.timeout = rma->handle.wait.timeout;
    opened.wait.hook = timeout ? NULL : wait.hook; /* a wait drives as it spins */
    do {
        gda_handle_messages(rma);
        status = poll(rma, opened, argument);
    } while (status == GDA_PENDING && timeout &&
             (status = gda_spin_again(&spin, wait, *timeout)) == GDA_OK);
    return gda_host_explain(channel, status);
}

static gda_status await_signal(gda_host_channel channel, gda_condition condition,
                               const uint64_t *timeout)
{
    if (condition.signal >= GDA_SIGNALS)
        return gda_fail(GDA_ERR_INVALID, "there is no signal %u: a channel has %d",
                        condition.signal, GDA_SIGNALS);
    return await(channel, poll_signal, &condition, timeout);
}

gda_status gda_host_wait(gda_host_channel channel, gda_condition condition, uint64_t timeout)
{
    return await_signal(channel, condition, &timeout);
}

gda_status gda_host_test(gda_host_channel channel, gda_condition condition)
{
    return await_signal(channel, condition, NULL);
}

gda_status gda_host_request_wait(gda_host_channel channel, gda_request *request, uint64_t timeout)
{
    return request ? await(channel, poll_request, request, &timeout)
                   : gda_fail(GDA_ERR_INVALID, "the request is NULL");
}

gda_status gda_host_request_test(gda_host_channel channel, gda_request *request)
{
    return request ? await(channel, poll_request, request, NULL)
                   : gda_fail(GDA_ERR_INVALID, "the request is NULL");
}

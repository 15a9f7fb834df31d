/* The host's one-sided calls: checks their arguments, and makes them through the device API. */
#include <inttypes.h>

#include "dataplane/rma/rma.h"

static const gda_host_place nowhere;

gda_status gda_host_open(const struct gda_rma *rma, gda_host_channel channel, gda_channel *opened)
{
    if (!rma)
        return GDA_FAIL(GDA_ERR_INVALID, "the channel's comm is NULL");
    *opened = gda_channel_to(&rma->host_handle, channel.peer, channel.index);
    if (opened->status == GDA_ERR_UNREACHABLE)
        return GDA_FAIL(GDA_ERR_UNREACHABLE, "rank %d is not among this communicator's peers",
                        channel.peer);
    if (opened->status != GDA_OK)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "there is no channel %u to rank %d: there are %u to each of %d ranks",
                        channel.index, channel.peer, rma->boot->channels, rma->boot->size);
    return GDA_OK;
}

gda_status gda_host_explain(struct gda_rma *rma, gda_host_channel channel, gda_status status)
{
    if (status == GDA_OK)
        return GDA_OK;
    GDA_TRY(gda_fault_status(rma->control));
    if (status == GDA_ERR_TIMEOUT)
        return gda_fail(status, "gave up waiting on channel %u to rank %d (on %s)", channel.index,
                        channel.peer, rma->boot->peer_info[channel.peer].host);
    return status;
}

/* Whether only the GPU can make the channel's calls, so that they queue on a stream. */
static bool needs_kernel(const struct gda_rma *rma, unsigned path)
{
    return rma->device->gpu >= 0 && (path == GDA_PATH_MAPPED || path == GDA_PATH_DIRECT);
}

static gda_place host_place(gda_host_place place)
{
    gda_dev_window handle = place.window->handle;

    handle.extents = place.window->extents;
    return gda_at(handle, place.offset);
}

static gda_status check_place(const struct gda_rma *rma, int rank, gda_host_place place,
                              uint64_t bytes)
{
    if (!place.window || place.window->comm != rma->comm)
        return GDA_FAIL(GDA_ERR_INVALID, "a window is NULL, or another communicator's");
    if (!gda_window_has(place.window, rank, place.offset, bytes))
        return gda_fail(GDA_ERR_INVALID,
                        "%" PRIu64 " bytes at offset %" PRIu64 " are not within rank %d's %" PRIu64,
                        bytes, place.offset, rank, place.window->extents[rank].bytes);
    return GDA_OK;
}

static gda_status check(struct gda_rma *rma, gda_host_channel channel, struct gda_host_op *op,
                        gda_host_place to, gda_host_place from, const gda_call *call)
{
    GDA_TRY(gda_host_open(rma, channel, &op->channel));
    int own = rma->boot->rank;
    bool gets = op->opcode == GDA_DO_GET, adds = op->opcode == GDA_DO_ACCUMULATE;

    if (call && call->flags > GDA_RING)
        return gda_fail(GDA_ERR_INVALID, "%#x is neither GDA_DEFER nor GDA_RING", call->flags);
    if (op->increment.signal >= GDA_SIGNALS)
        return gda_fail(GDA_ERR_INVALID, "there is no signal %u: a channel has %d",
                        op->increment.signal, GDA_SIGNALS);
    if (GDA_HAS_SOURCE(op->opcode)) {
        GDA_TRY(check_place(rma, gets ? channel.peer : own, from, op->bytes));
        op->from = host_place(from);
    } else if (!adds) {
        return GDA_OK;
    }
    GDA_TRY(check_place(rma, gets ? own : channel.peer, to, op->bytes));
    op->to = host_place(to);
    if (adds && (op->to.window.atomics == GDA_ATOMICS_NONE ||
                 ((uintptr_t)to.window->extents[channel.peer].base + to.offset) % 8))
        return gda_fail(
            GDA_ERR_INVALID,
            "an accumulate needs an aligned word in a window with GDA_WINDOW_ACCUMULATE");
    return GDA_OK;
}

gda_status gda_rma_issue(struct gda_rma *rma, gda_host_channel channel, struct gda_host_op *op,
                         gda_host_place to, gda_host_place from, const gda_call *call)
{
    gda_request *request = call ? call->request : NULL;

    GDA_TRY(check(rma, channel, op, to, from, call));
    GDA_TRY(gda_fault_status(rma->control));
    if (request)
        *request = (gda_request){0};
    if (needs_kernel(rma, op->channel.path))
        return gda_host_op_post(rma, *op, to.window, from.window, request);
    return gda_host_explain(rma, channel, gda_host_op_run(op, call));
}

gda_status gda_rma_put_list(struct gda_rma *rma, gda_host_channel channel, gda_host_list list,
                            gda_increment increment, const gda_call *call)
{
    struct gda_host_op signal = {GDA_DO_SIGNAL, .increment = increment};

    GDA_TRY(check(rma, channel, &signal, nowhere, nowhere, call));
    if (!list.entries && list.count)
        return gda_fail(GDA_ERR_INVALID, "the list's entries are NULL");
    for (int checked = 0; checked < 2; checked++) {
        for (uint64_t i = 0; i < list.count; i++) {
            struct gda_host_op put = {GDA_DO_PUT, .bytes = list.entries[i].bytes};
            gda_host_place to = {list.to, list.entries[i].to},
                           from = {list.from, list.entries[i].from};
            gda_status status =
                checked ? gda_rma_issue(rma, channel, &put, to, from, &(gda_call){GDA_DEFER, NULL})
                        : check(rma, channel, &put, to, from, NULL);
            if (status != GDA_OK)
                return gda_fail(status, "entry %" PRIu64 ": %s", i, gda_last_error());
        }
    }
    return gda_rma_issue(rma, channel, &signal, nowhere, nowhere, call);
}

gda_status gda_rma_flush(struct gda_rma *rma, gda_host_channel channel)
{
    gda_request request;

    GDA_TRY(gda_rma_issue(rma, channel, &(struct gda_host_op){.opcode = GDA_DO_FLUSH}, nowhere,
                          nowhere, &(gda_call){0, &request}));
    return gda_rma_await_request(rma, channel, &request, &(uint64_t){GDA_DEFAULT_TIMEOUT});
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
static gda_status await(struct gda_rma *rma, gda_host_channel channel,
                        gda_status (*poll)(struct gda_rma *, gda_channel, const void *),
                        const void *argument, const uint64_t *timeout)
{
    struct gda_spin spin = {0, 0};
    gda_channel opened;
    gda_status status;

    GDA_TRY(gda_host_open(rma, channel, &opened));
    struct gda_wait_control wait = opened.wait;
    wait.timeout = rma->handle.wait.timeout;
    opened.wait.hook = timeout ? NULL : wait.hook; /* a wait drives as it spins */
    do {
        gda_handle_messages(rma);
        status = poll(rma, opened, argument);
    } while (status == GDA_PENDING && timeout &&
             (status = gda_spin_again(&spin, wait, *timeout)) == GDA_OK);
    return gda_host_explain(rma, channel, status);
}

gda_status gda_rma_await_signal(struct gda_rma *rma, gda_host_channel channel,
                                gda_condition condition, const uint64_t *timeout)
{
    if (condition.signal >= GDA_SIGNALS)
        return gda_fail(GDA_ERR_INVALID, "there is no signal %u: a channel has %d",
                        condition.signal, GDA_SIGNALS);
    return await(rma, channel, poll_signal, &condition, timeout);
}

gda_status gda_rma_await_request(struct gda_rma *rma, gda_host_channel channel,
                                 const gda_request *request, const uint64_t *timeout)
{
    return request ? await(rma, channel, poll_request, request, timeout)
                   : gda_fail(GDA_ERR_INVALID, "the request is NULL");
}

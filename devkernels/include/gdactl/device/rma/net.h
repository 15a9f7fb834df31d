/*
 * Calls that go through the engine or a NIC, and not by the kernel's own loads and stores. One lane
 * makes each. Private.
 *
 * A call falls back to the engine when its channel's path cannot carry it: the peer could not map
 * the window, or an accumulate's atomic domain lies elsewhere. It then takes the peer's first
 * endpoint, and has been delivered when it returns, so that no later signal needs to know of it.
 */
#pragma once

#include <gdactl/device/rma/direct.h>
#include <gdactl/device/rma/trigger_ring.h>

/* A CPU lets this many slots pile up before it runs the engine unasked. */
#define GDA_LAZY_SLOTS 1024U
#define GDA_MAX_BACKOFF_NS 400000U

/* For a `fallback` that is known beforehand. */
enum {
    GDA_OWN_PATH,
    GDA_FALLBACK,
};

GDA_DEVICE struct gda_trigger gda_trigger_of(enum gda_opcode opcode, const gda_call *call)
{
    struct gda_trigger trigger = {(uint32_t)opcode, call ? call->flags : 0, 0, 0, 0, 0, 0, 0, 0, 0};
    return trigger;
}

GDA_DEVICE uint64_t gda_address_of(gda_place place)
{
    return GDA_ADDRESS(place.window.number, place.offset);
}

GDA_DEVICE gda_status gda_net_push(const gda_channel *channel, struct gda_trigger trigger,
                                   bool fallback, uint64_t *end)
{
    const struct gda_net_queues *net = channel->net;
    unsigned opcode = trigger.opcode;
    /* A get overwrites what the group may have read, and a signal lets the peer do so. */
    bool fenced = opcode < GDA_DO_ACCUMULATE;
    bool awaited = opcode != GDA_DO_PUT && opcode != GDA_DO_GET && opcode != GDA_DO_ACCUMULATE &&
                   opcode != GDA_DO_FENCE;

    trigger.endpoint = channel->first_endpoint + (fallback ? 0 : channel->index);
    gda_status status = gda_ring_push(net->ring, channel->wait, trigger, fenced, end);
    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_channel_fault(channel, GDA_FUNC_QUEUE_WAIT, status);
    /* The engine's thread would get there too, but later, and on a core that may be taken. */
    if (trigger.flags == GDA_RING || (awaited && !GDA_START(trigger.flags)) ||
        *end % GDA_LAZY_SLOTS < GDA_TRIGGER_SLOTS(opcode))
        gda_arch_progress(channel->wait.hook, GDA_SEND_ONLY);
    return GDA_OK;
}

/* A GPU's polls of one word of host memory go one at a time, and its copies queue behind them. So a
 * wait that began at `start` pauses for 1/16 of the time that it has waited, which is returned. */
GDA_DEVICE uint64_t gda_net_backoff(struct gda_spin *spin, uint64_t start)
{
    uint64_t now = gda_clock_ns(), age = now > start ? now - start : 0, pause = age / 16;

    if (pause >= GDA_MAX_BACKOFF_NS) {
        pause = GDA_MAX_BACKOFF_NS;
        spin->spins |= GDA_SPINS_PER_CHECK - 1; /* each poll now looks for a fault too */
    }
    while (gda_clock_ns() - now < pause)
        continue;
    return age;
}

GDA_DEVICE gda_status gda_net_await(const gda_channel *channel, uint32_t endpoint, uint64_t ticket,
                                    uint64_t timeout)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;
    uint64_t start = GDA_SLOW_HOST_READS ? gda_clock_ns() : 0;

    while (status == GDA_OK && !gda_ring_finished(channel->net->ring, endpoint, ticket)) {
        bool late = GDA_SLOW_HOST_READS &&
                    gda_net_backoff(&spin, start) >= (timeout ? timeout : channel->wait.timeout);
        status = gda_spin_again(&spin, channel->wait, timeout);
        status = status == GDA_OK && late ? GDA_ERR_TIMEOUT : status;
    }
    return status;
}

/* The next signal would overtake an undelivered fallback, so its timeout must become a fault. */
GDA_DEVICE gda_status gda_fallback_await(const gda_channel *channel, uint64_t ticket)
{
    gda_status status =
        gda_net_await(channel, channel->first_endpoint, ticket, GDA_DEFAULT_TIMEOUT);
    return status == GDA_OK ? GDA_OK : gda_channel_fault(channel, GDA_FUNC_FALLBACK, status);
}

/* A call on a direct channel. Where the NICs lack its windows' keys it falls back, between two
 * waits. It and its callees take pointers, since a kernel has as many registers as its deepest
 * call. */
GDA_OUTLINED gda_status gda_net_direct(const gda_channel *channel, struct gda_trigger *trigger,
                                       gda_request *request)
{
    gda_status status = gda_direct_post(channel, trigger, request);

    if (GDA_LIKELY(status != GDA_PENDING))
        return status;
    struct gda_trigger part = gda_trigger_of(GDA_DO_FLUSH, NULL);
    gda_request flush = {0, false};
    uint64_t end = 0;
    status = gda_direct_post(channel, &part, &flush);
    if (status == GDA_OK)
        status = gda_direct_finish(channel, flush.ticket, GDA_DEFAULT_TIMEOUT, GDA_BLOCKING);

    bool signals = trigger->opcode == GDA_DO_PUT_SIGNAL;
    trigger->opcode = signals ? (uint32_t)GDA_DO_PUT : trigger->opcode;
    part.opcode = GDA_DO_QUIET;
    GDA_NO_UNROLL
    for (int i = 0; i < 2 && status == GDA_OK; i++)
        status = gda_net_push(channel, *(i ? &part : trigger), GDA_FALLBACK, &end);
    if (status == GDA_OK)
        status = gda_fallback_await(channel, end);
    trigger->opcode = GDA_DO_SIGNAL;
    return status == GDA_OK && signals ? gda_direct_post(channel, trigger, request) : status;
}

GDA_OUTLINED gda_status gda_net_post_any(gda_channel channel, struct gda_trigger trigger,
                                         bool fallback, gda_request *request)
{
    uint64_t end = 0;

    if (!gda_left_out(GDA_PATH_DIRECT) && channel.path == GDA_PATH_DIRECT && !fallback) {
        /* Copies, so that the other paths keep theirs in registers. */
        gda_channel kept = channel;
        struct gda_trigger own = trigger;
        return gda_net_direct(&kept, &own, request);
    }
    if (request && trigger.opcode == GDA_DO_PUT_SIGNAL) {
        trigger.opcode = GDA_DO_PUT_SIGNAL_FLUSH;
        trigger.flags = GDA_RING;
    }
    bool flushes = trigger.opcode == GDA_DO_PUT_SIGNAL_FLUSH || trigger.opcode >= GDA_DO_FLUSH;
    gda_status status = gda_net_push(&channel, trigger, fallback, &end);
    if (request && !flushes && status == GDA_OK)
        status = gda_net_push(&channel, gda_trigger_of(GDA_DO_FLUSH, NULL), fallback, &end);
    if (request) {
        request->ticket = end;
        request->open = status == GDA_OK;
    }
    return status;
}

/* Posts a trigger. The request, if there is one, stands for it and all before it. */
GDA_DEVICE gda_status gda_net_post(gda_channel channel, struct gda_trigger trigger, bool fallback,
                                   gda_request *request)
{
    gda_status status = GDA_PENDING;

    if (!gda_left_out(GDA_PATH_DIRECT) && channel.path == GDA_PATH_DIRECT && !fallback &&
        (trigger.opcode == GDA_DO_PUT || trigger.opcode == GDA_DO_PUT_SIGNAL) && !request) {
        struct gda_wait_control wait = channel.wait;
        trigger.endpoint = channel.first_endpoint + channel.index;
        status = gda_direct_put(channel.net, &wait, trigger);
    }
    if (status == GDA_PENDING)
        return gda_net_post_any(channel, trigger, fallback, request);
    return status == GDA_OK ? GDA_OK : gda_channel_fault(&channel, GDA_FUNC_QUEUE_WAIT, status);
}

GDA_OUTLINED gda_status gda_net_finish(gda_channel channel, gda_request request, uint64_t timeout,
                                       enum gda_wait_mode mode)
{
    uint32_t endpoint = channel.first_endpoint + channel.index;

    if (!request.open)
        return GDA_OK;
    if (!gda_left_out(GDA_PATH_DIRECT) && channel.path == GDA_PATH_DIRECT) {
        gda_channel kept = channel;
        return gda_direct_finish(&kept, request.ticket, timeout, mode);
    }
    if (mode == GDA_BLOCKING)
        return gda_net_await(&channel, endpoint, request.ticket, timeout);
    gda_arch_progress(channel.wait.hook, GDA_SEND_AND_RECEIVE);
    return gda_ring_finished(channel.net->ring, endpoint, request.ticket)
               ? GDA_OK
               : gda_pending(channel.wait);
}

/* Follows a signal's arrival on a direct channel. */
GDA_OUTLINED gda_status gda_net_flush_gpu(gda_channel channel)
{
    return channel.net->direct.needs_flush ? gda_direct_flush_gpu(&channel) : GDA_OK;
}

/* Waits until a fallback has been delivered. */
GDA_OUTLINED gda_status gda_net_quiet(gda_channel channel)
{
    gda_request request = {0, false};
    gda_status status =
        gda_net_post(channel, gda_trigger_of(GDA_DO_QUIET, NULL), GDA_FALLBACK, &request);

    if (status != GDA_OK)
        return status;
    return gda_fallback_await(&channel, request.ticket);
}

/* Whether a put, get or packet falls back. `theirs` is the window at the peer. */
GDA_DEVICE bool gda_falls_back(gda_channel channel, gda_dev_window theirs)
{
    return (channel.path == GDA_PATH_MAPPED) & !theirs.mapped;
}

GDA_DEVICE bool gda_accumulate_falls_back(gda_channel channel, gda_dev_window window)
{
    if (channel.path == GDA_PATH_MAPPED)
        return window.atomics != GDA_ATOMICS_PROCESSORS;
    if (window.atomics < GDA_ATOMICS_NIC)
        return channel.path == GDA_PATH_DIRECT;
    return window.atomics == GDA_ATOMICS_FIRST_CHANNEL && channel.index != 0;
}

/* One trigger for a group that has just synchronised. */
GDA_DEVICE gda_status gda_net_call(gda_group group, gda_channel channel, struct gda_trigger trigger,
                                   bool fallback, const gda_call *call)
{
    gda_status status = GDA_OK;

    if (gda_mapped_only() || gda_left_out(channel.path))
        return GDA_ERR_UNREACHABLE;
    if (group.rank == 0) {
        status = gda_net_post(channel, trigger, fallback, call && !fallback ? call->request : NULL);
        if (status == GDA_OK && fallback)
            status = gda_net_quiet(channel);
    }
    return gda_group_status(group, status);
}

/*
 * Calls that are not the kernel's own loads and stores. One lane makes each. Private.
 *
 * A call takes a detour when its channel's path cannot carry it: a window that the peer could not
 * map, or an accumulate whose agent lies elsewhere. It then goes through the engine on the peer's
 * first track, and has landed when it returns, so that no later signal needs to know of it.
 */
#ifndef GDACTL_DEVICE_RMA_NET_H
#define GDACTL_DEVICE_RMA_NET_H

#include <gdactl/device/rma/direct.h>
#include <gdactl/device/rma/trigger_ring.h>

/* A CPU leaves this many slots to pile up before it drives the engine unasked. */
#define GDA_LAZY_SLOTS 1024U
#define GDA_LONGEST_REST 400000U /* nanoseconds */

GDA_DEVICE struct gda_trigger gda_trigger_of(enum gda_opcode opcode, const gda_call *call)
{
    struct gda_trigger trigger = {(uint32_t)opcode, call ? call->flags : 0, 0, 0, 0, 0, 0, 0, 0, 0};
    return trigger;
}

GDA_DEVICE uint64_t gda_address_of(gda_place place)
{
    return GDA_ADDRESS(place.window.number, place.offset);
}

GDA_DEVICE gda_status gda_far_push(const gda_channel *channel, struct gda_trigger trigger,
                                   bool detour, uint64_t *end)
{
    const struct gda_links *links = channel->links;
    unsigned opcode = trigger.opcode;
    /* A get overwrites what the group may have read, and a signal lets the peer do so. */
    bool fenced = opcode < GDA_DO_ACCUMULATE;
    bool awaited = opcode != GDA_DO_PUT && opcode != GDA_DO_GET && opcode != GDA_DO_ACCUMULATE &&
                   opcode != GDA_DO_FENCE;

    trigger.track = channel->first_track + (detour ? 0 : channel->index);
    gda_status status = gda_ring_push(links->ring, channel->watch, trigger, fenced, end);
    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_channel_fault(channel, GDA_IN_RING, status);
    /* The engine's thread would get there too, but later, and on a core that may be taken. */
    if (trigger.flags == GDA_RING || (awaited && !GDA_START(trigger.flags)) ||
        *end % GDA_LAZY_SLOTS < GDA_TRIGGER_SLOTS(opcode))
        gda_port_drive(channel->watch.hook, false);
    return GDA_OK;
}

/*
 * A GPU's polls of one word of host memory go one at a time, and its copies queue behind them. So a
 * wait that began at `start` rests for a small part of its age, which is returned.
 */
GDA_DEVICE uint64_t gda_far_rest(struct gda_spin *spin, uint64_t start)
{
    uint64_t now = gda_clock_ns(), age = now > start ? now - start : 0, rest = age / 16;

    if (rest >= GDA_LONGEST_REST) {
        rest = GDA_LONGEST_REST;
        spin->spins |= GDA_SPINS_PER_CHECK - 1; /* each poll now looks for a fault too */
    }
    while (gda_clock_ns() - now < rest)
        continue;
    return age;
}

GDA_DEVICE gda_status gda_far_await(const gda_channel *channel, uint32_t track, uint64_t ticket,
                                    uint64_t timeout)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;
    uint64_t start = GDA_SLOW_HOST_READS ? gda_clock_ns() : 0;

    while (status == GDA_OK && !gda_ring_finished(channel->links->ring, track, ticket)) {
        bool late = GDA_SLOW_HOST_READS &&
                    gda_far_rest(&spin, start) >= (timeout ? timeout : channel->watch.timeout);
        status = gda_spin_again(&spin, channel->watch, timeout);
        status = status == GDA_OK && late ? GDA_ERR_TIMEOUT : status;
    }
    return status;
}

/* A detour that has not landed would be overtaken by the next signal, so it cannot just expire. */
GDA_DEVICE gda_status gda_detour_await(const gda_channel *channel, uint64_t ticket)
{
    gda_status status = gda_far_await(channel, channel->first_track, ticket, GDA_DEFAULT_TIMEOUT);
    return status == GDA_OK ? GDA_OK : gda_channel_fault(channel, GDA_IN_DETOUR, status);
}

/*
 * A call on a direct channel. Where the NICs have not taken its windows it is a detour, between two
 * waits. All from here on takes pointers, since a kernel has as many registers as its deepest call.
 */
GDA_OUTLINED gda_status gda_far_direct(const gda_channel *channel, struct gda_trigger *trigger,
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
        status = gda_direct_finish(channel, flush.ticket, GDA_DEFAULT_TIMEOUT, false);

    bool signals = trigger->opcode == GDA_DO_PUT_SIGNAL;
    trigger->opcode = signals ? (uint32_t)GDA_DO_PUT : trigger->opcode;
    part.opcode = GDA_DO_SETTLE;
    GDA_NO_UNROLL
    for (int i = 0; i < 2 && status == GDA_OK; i++)
        status = gda_far_push(channel, *(i ? &part : trigger), true, &end);
    if (status == GDA_OK)
        status = gda_detour_await(channel, end);
    trigger->opcode = GDA_DO_SIGNAL;
    return status == GDA_OK && signals ? gda_direct_post(channel, trigger, request) : status;
}

/* Posts a trigger. The request, if there is one, stands for it and all before it. */
GDA_OUTLINED gda_status gda_far_post(gda_channel channel, struct gda_trigger trigger, bool detour,
                                     gda_request *request)
{
    uint64_t end = 0;

    if (channel.path == GDA_PATH_DIRECT && !detour) {
        /* Copies, so that the other paths keep theirs in registers. */
        gda_channel kept = channel;
        struct gda_trigger own = trigger;
        return gda_far_direct(&kept, &own, request);
    }
    if (request && trigger.opcode == GDA_DO_PUT_SIGNAL) {
        trigger.opcode = GDA_DO_PUT_SIGNAL_FLUSH;
        trigger.flags = GDA_RING;
    }
    bool flushes = trigger.opcode == GDA_DO_PUT_SIGNAL_FLUSH || trigger.opcode >= GDA_DO_FLUSH;
    gda_status status = gda_far_push(&channel, trigger, detour, &end);
    if (request && !flushes && status == GDA_OK)
        status = gda_far_push(&channel, gda_trigger_of(GDA_DO_FLUSH, NULL), detour, &end);
    if (request) {
        request->ticket = end;
        request->open = status == GDA_OK;
    }
    return status;
}

/* With `once`, returns GDA_PENDING where it would wait. */
GDA_OUTLINED gda_status gda_far_finish(gda_channel channel, gda_request request, uint64_t timeout,
                                       bool once)
{
    uint32_t track = channel.first_track + channel.index;

    if (!request.open)
        return GDA_OK;
    if (channel.path == GDA_PATH_DIRECT) {
        gda_channel kept = channel;
        return gda_direct_finish(&kept, request.ticket, timeout, once);
    }
    if (!once)
        return gda_far_await(&channel, track, request.ticket, timeout);
    gda_port_drive(channel.watch.hook, true);
    return gda_ring_finished(channel.links->ring, track, request.ticket)
               ? GDA_OK
               : gda_pending(channel.watch);
}

/* Follows a signal's arrival on a direct channel. */
GDA_OUTLINED gda_status gda_far_see(gda_channel channel)
{
    return channel.links->direct.flushes ? gda_direct_see(&channel) : GDA_OK;
}

/* Ends a detour. */
GDA_OUTLINED gda_status gda_far_settle(gda_channel channel)
{
    gda_request request = {0, false};
    gda_status status = gda_far_post(channel, gda_trigger_of(GDA_DO_SETTLE, NULL), true, &request);

    if (status != GDA_OK)
        return status;
    return gda_detour_await(&channel, request.ticket);
}

/* Whether a put, get or packet takes a detour. `theirs` is the window at the peer's end. */
GDA_DEVICE bool gda_detours(gda_channel channel, gda_dev_window theirs)
{
    return (channel.path == GDA_PATH_MAPPED) & !theirs.mapped;
}

GDA_DEVICE bool gda_accumulate_detours(gda_channel channel, gda_dev_window window)
{
    if (channel.path == GDA_PATH_MAPPED)
        return window.agent != GDA_AGENT_PROCESSORS;
    if (window.agent < GDA_AGENT_NIC)
        return channel.path == GDA_PATH_DIRECT;
    return window.agent == GDA_AGENT_FIRST_CHANNEL && channel.index != 0;
}

/* One trigger for a group that has just synchronised. */
GDA_DEVICE gda_status gda_far_call(gda_group group, gda_channel channel, struct gda_trigger trigger,
                                   bool detour, const gda_call *call)
{
    gda_status status = GDA_OK;

    if (group.rank == 0) {
        status = gda_far_post(channel, trigger, detour, call && !detour ? call->request : NULL);
        if (status == GDA_OK && detour)
            status = gda_far_settle(channel);
    }
    return gda_agree(group, status);
}

/*
 * One lane's share of one half of a barrier with the ranks outside the team. In the first half
 * every channel carries a signal, behind its puts. The second tells each rank that all have landed.
 */
GDA_OUTLINED gda_status gda_far_meet(gda_dev_comm comm, unsigned lane, unsigned lanes,
                                     unsigned index, uint64_t step, bool first)
{
    uint64_t channels = first ? comm.channels : 1;
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_SIGNAL, NULL);
    gda_status status = GDA_OK;

    trigger.flags = first ? GDA_AFTER_SIGNALS : 0;
    trigger.signal = GDA_ALL_SIGNALS + index;
    trigger.operand = 1;
    GDA_NO_UNROLL
    for (int waits = 0; waits < 2; waits++) {
        GDA_NO_UNROLL
        for (uint64_t i = lane; i < channels * (uint64_t)comm.size; i += lanes) {
            gda_channel channel =
                gda_channel_to(&comm, (int)(i / channels), (unsigned)(i % channels));
            uint64_t due = channel.index ? step : 2 * step - first;
            struct gda_spin spin = {0, 0};
            if (channel.status != GDA_OK || channel.path == GDA_PATH_MAPPED)
                continue;
            if (!waits)
                status = gda_far_post(channel, trigger, false, NULL);
            /* Pairs with the release in gda_land_signal. */
            while (waits && status == GDA_OK &&
                   gda_port_load_acquire(channel.inbox + trigger.signal) < due)
                status = gda_spin_again(&spin, comm.watch, GDA_DEFAULT_TIMEOUT);
            if (waits && first && status == GDA_OK && channel.path == GDA_PATH_DIRECT)
                status = gda_far_see(channel);
            if (status != GDA_OK)
                return gda_raise(&comm, GDA_FAULT(status, GDA_IN_BARRIER, GDA_ON_NOTHING, comm.rank,
                                                  channel.peer));
        }
    }
    return GDA_OK;
}

#endif

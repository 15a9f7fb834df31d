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

GDA_DEVICE void gda_post_open(struct gda_post *post, gda_channel channel)
{
    post->trigger.endpoint = channel.first_endpoint + channel.index;
    /* A copy of the whole would keep each byte of its padding in a register. */
    post->wait.abort_flag = channel.wait.abort_flag;
    post->wait.host_abort_flag = channel.wait.host_abort_flag;
    post->wait.timeout = channel.wait.timeout;
    post->wait.hook = channel.wait.hook;
    post->wait.awaited = channel.wait.awaited;
    post->net = channel.net;
    post->peer = channel.peer;
    post->first_endpoint = channel.first_endpoint;
}

GDA_OUTLINED gda_status gda_net_push(struct gda_post *post)
{
    const struct gda_trigger *trigger = &post->trigger;
    /* A get overwrites what the group may have read, and a signal lets the peer do so. */
    bool fenced = trigger->opcode < GDA_DO_ACCUMULATE;
    gda_status status =
        gda_ring_push(&gda_queues_of(post)->ring, &post->wait, trigger, fenced, &post->ticket);

    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_post_fault(post, GDA_FUNC_QUEUE_WAIT, status);
    unsigned opcode = trigger->opcode;
    bool awaited = opcode != GDA_DO_PUT && opcode != GDA_DO_GET && opcode != GDA_DO_ACCUMULATE &&
                   opcode != GDA_DO_FENCE;
    /* The engine's thread would get there too, but later, and on a core that may be taken. */
    if (trigger->flags == GDA_RING || (awaited && !GDA_START(trigger->flags)) ||
        post->ticket % GDA_LAZY_SLOTS < GDA_TRIGGER_SLOTS(opcode))
        gda_arch_progress(post->wait.hook, GDA_SEND_ONLY);
    return GDA_OK;
}

/* Follows the post's trigger with a flush or a quiet. */
GDA_DEVICE gda_status gda_net_push_flush(struct gda_post *post, enum gda_opcode opcode)
{
    uint32_t endpoint = post->trigger.endpoint;

    post->trigger = gda_trigger_of(opcode, NULL);
    post->trigger.endpoint = endpoint;
    return gda_net_push(post);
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

GDA_OUTLINED gda_status gda_net_await(const struct gda_post *post, uint64_t timeout)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;
    uint64_t start = GDA_SLOW_HOST_READS ? gda_clock_ns() : 0;

    while (status == GDA_OK &&
           !gda_ring_finished(gda_queues_of(post)->ring, post->trigger.endpoint, post->ticket)) {
        bool late = GDA_SLOW_HOST_READS &&
                    gda_net_backoff(&spin, start) >= (timeout ? timeout : post->wait.timeout);
        status = gda_spin_outlined(&spin, &post->wait, timeout);
        status = status == GDA_OK && late ? GDA_ERR_TIMEOUT : status;
    }
    return status;
}

/* Waits until the fallbacks have been delivered. The next signal would overtake one that is not, so
 * a timeout must become a fault. */
GDA_OUTLINED gda_status gda_fallback_await(struct gda_post *post)
{
    post->trigger.endpoint = post->first_endpoint;
    gda_status status = gda_net_push_flush(post, GDA_DO_QUIET);

    if (status != GDA_OK)
        return status;
    status = gda_net_await(post, GDA_DEFAULT_TIMEOUT);
    return status == GDA_OK ? GDA_OK : gda_post_fault(post, GDA_FUNC_FALLBACK, status);
}

/* Delivers all of the post's trigger but its signal, and leaves that or a flush in its place. */
GDA_OUTLINED gda_status gda_fall_back(struct gda_post *post)
{
    struct gda_trigger *trigger = &post->trigger;

    post->whole = *trigger;
    trigger->opcode = trigger->opcode == GDA_DO_PUT_SIGNAL ? (uint32_t)GDA_DO_PUT : trigger->opcode;
    trigger->endpoint = post->first_endpoint;
    trigger->has_word = 0;
    gda_status status = gda_net_push(post);
    if (status == GDA_OK)
        status = gda_fallback_await(post);
    *trigger = post->whole;
    trigger->opcode = trigger->opcode == GDA_DO_PUT_SIGNAL ? GDA_DO_SIGNAL : GDA_DO_FLUSH;
    return status;
}

/* A call whose keys the NICs lack falls back, once the earlier calls have finished. */
GDA_DEVICE gda_status gda_direct_fall_back(struct gda_post *post)
{
    post->whole = post->trigger;
    post->trigger.opcode = GDA_DO_FLUSH;
    post->trigger.flags = GDA_RING;
    gda_status status = gda_direct_post(post);

    if (status == GDA_OK)
        status = gda_sq_await(post, GDA_DEFAULT_TIMEOUT);
    post->trigger = post->whole;
    if (status == GDA_OK)
        status = gda_fall_back(post);
    bool goes_on = post->requested || post->trigger.opcode == GDA_DO_SIGNAL;
    return status == GDA_OK && goes_on ? gda_direct_post(post) : status;
}

GDA_DEVICE gda_status gda_net_post_to_engine(struct gda_post *post)
{
    struct gda_trigger *trigger = &post->trigger;

    if (post->delivers) {
        gda_status status = gda_fall_back(post);
        /* Pairs with the acquire in gda_poll. */
        if (status == GDA_OK && trigger->opcode == GDA_DO_SIGNAL)
            gda_arch_add_release(post->signals_out + trigger->signal, trigger->operand);
        return status;
    }
    if (post->requested && trigger->opcode == GDA_DO_PUT_SIGNAL) {
        trigger->opcode = GDA_DO_PUT_SIGNAL_FLUSH;
        trigger->flags = GDA_RING;
    }
    gda_status status = gda_net_push(post);
    bool flushes = trigger->opcode == GDA_DO_PUT_SIGNAL_FLUSH || trigger->opcode >= GDA_DO_FLUSH;
    return status == GDA_OK && post->requested && !flushes ? gda_net_push_flush(post, GDA_DO_FLUSH)
                                                           : status;
}

GDA_DEVICE gda_status gda_net_post_any(struct gda_post *post)
{
    if (gda_left_out(GDA_PATH_DIRECT) || !post->direct)
        return gda_net_post_to_engine(post);
    if (post->stage != GDA_PUT_NOT_BEGUN)
        return gda_direct_put_late(post);
    gda_status status = gda_direct_post(post);
    return GDA_LIKELY(status != GDA_PENDING) ? status : gda_direct_fall_back(post);
}

/* Posts are made out of line, so that all of a kernel's calls share one frame. */
GDA_OUTLINED gda_status gda_net_go_on(gda_channel channel, struct gda_trigger trigger, bool direct,
                                      bool delivers, enum gda_put_stage stage, uint64_t first,
                                      gda_request *request)
{
    struct gda_post post;

    gda_post_open(&post, channel);
    post.trigger = trigger;
    post.signals_out = channel.signals_out;
    post.stage = (uint8_t)stage;
    post.direct = direct;
    post.requested = request != NULL;
    post.delivers = delivers;
    post.first = first;
    gda_status status = gda_net_post_any(&post);
    if (request) {
        request->open = status == GDA_OK;
        request->ticket = request->open ? post.ticket : 0;
    }
    return status;
}

GDA_DEVICE gda_status gda_net_start(gda_channel channel, struct gda_trigger trigger, bool fallback,
                                    bool delivers, gda_request *request)
{
    bool direct = !gda_left_out(GDA_PATH_DIRECT) && channel.path == GDA_PATH_DIRECT && !fallback;
    enum gda_put_stage stage = GDA_PUT_NOT_BEGUN;
    uint64_t first = 0;

    trigger.endpoint = channel.first_endpoint + (fallback ? 0 : channel.index);
    if (direct && (trigger.opcode == GDA_DO_PUT || trigger.opcode == GDA_DO_PUT_SIGNAL) && !request)
        stage = gda_direct_put(channel.net, channel.wait.hook, trigger, &first);
    if (stage == GDA_PUT_DONE)
        return GDA_OK;
    return gda_net_go_on(channel, trigger, direct, delivers, stage, first, request);
}

/* Posts a trigger. The request, if there is one, stands for it and all before it. */
GDA_DEVICE gda_status gda_net_post(gda_channel channel, struct gda_trigger trigger, bool fallback,
                                   gda_request *request)
{
    return gda_net_start(channel, trigger, fallback, false, request);
}

GDA_OUTLINED gda_status gda_net_finish(gda_channel channel, gda_request request, uint64_t timeout,
                                       enum gda_wait_mode mode)
{
    struct gda_post post;

    if (!request.open)
        return GDA_OK;
    gda_post_open(&post, channel);
    post.ticket = request.ticket;
    if (!gda_left_out(GDA_PATH_DIRECT) && channel.path == GDA_PATH_DIRECT)
        return gda_direct_finish(&post, timeout, mode);
    if (mode == GDA_BLOCKING)
        return gda_net_await(&post, timeout);
    gda_arch_progress(channel.wait.hook, GDA_SEND_AND_RECEIVE);
    return gda_ring_finished(channel.net->ring, post.trigger.endpoint, request.ticket)
               ? GDA_OK
               : gda_pending(channel.wait);
}

/* Follows a signal's arrival on a direct channel. */
GDA_OUTLINED gda_status gda_net_flush_gpu(gda_channel channel)
{
    struct gda_post post;

    if (!channel.net->direct.needs_flush)
        return GDA_OK;
    gda_post_open(&post, channel);
    return gda_direct_flush_gpu(&post);
}

GDA_OUTLINED gda_status gda_net_quiet(gda_channel channel)
{
    struct gda_post post;

    gda_post_open(&post, channel);
    return gda_fallback_await(&post);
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
    if (group.rank == 0)
        status = gda_net_start(channel, trigger, fallback, fallback,
                               call && !fallback ? call->request : NULL);
    return gda_group_status(group, status);
}

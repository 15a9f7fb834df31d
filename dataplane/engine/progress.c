/* The engine's progress loop. Host threads that post or wait run it, and else thread.c. */
#include "dataplane/engine/engine.h"

#define FAULT_SEND_TIME (200 * GDA_MILLISECOND)
#define DELIVERY_BATCHES 1024 /* more than the rings hold; a kernel may go on pushing */

/* After a fault no data moves, and the engine stops once the peers have been told. */
static void send_fault(struct gda_engine *engine, uint64_t fault)
{
    const char *reason = gda_fault_reason(engine->net->control, fault);
    bool fault_sent = true;

    gda_fault_raise(engine->net->control, fault, NULL);
    GDA_EACH_TRANSPORT (each, engine->net)
        if (each->transport->send_fault && gda_fault_spreads(engine->net->control, fault))
            fault_sent &= each->transport->send_fault(each->state, fault, reason);
    engine->stopped = fault_sent;
}

/* Under the lock. The first time it queues a quiet behind all that has been pushed. */
static bool has_delivered(struct gda_engine *engine, bool first)
{
    struct gda_net *net = engine->net;
    bool delivered = true;

    for (int batch = 0; first && batch < DELIVERY_BATCHES && gda_engine_take(engine); batch++)
        continue;
    GDA_EACH_PEER (peer, net) {
        for (unsigned i = 0; i < peer->channels && !gda_has_gone(net->control, peer->rank); i++) {
            struct gda_endpoint *endpoint = &peer->endpoints[i];
            if (first &&
                (endpoint->quieted == endpoint->queued || gda_endpoint_quiet(engine, endpoint)))
                endpoint->awaited = endpoint->queued;
            delivered &= (int64_t)(endpoint->awaited - endpoint->quieted) <= 0;
        }
    }
    return delivered;
}

/* Carries out the quiet that a teammate has handed over, and holds up nothing meanwhile. */
static void report_forwarded(struct gda_engine *engine)
{
    uint64_t *forwarded = &engine->net->control->own->forwarded, asked = engine->quiet_asked;

    if (!asked)
        return;
    if (has_delivered(engine, engine->quiet_begun != asked)) {
        /* Pairs with the acquire in gda_engine_late_forwarder. */
        gda_arch_store_release(forwarded, asked);
        engine->quiet_asked = 0;
    }
    engine->quiet_begun = asked;
}

static bool progress(struct gda_engine *engine, bool receive)
{
    uint64_t fault = gda_fault_for_engine(engine->net->control);

    if (!engine->stopped && fault)
        send_fault(engine, fault);
    if (engine->stopped || fault)
        return false;

    bool busy = gda_engine_take(engine);
    busy |= gda_engine_listen(engine);
    report_forwarded(engine);
    busy |= gda_engine_post(engine);
    GDA_EACH_TRANSPORT (each, engine->net)
        if (each->transport->progress)
            busy |= each->transport->progress(each->state, receive);
    if (engine->net->repairs_due)
        gda_net_start_repairs(engine->net);
    gda_copy_stream_submit(&engine->net->copy_stream);
    if (engine->net->copy_stream.failure != GDA_OK)
        gda_net_fail(engine->net, NULL, engine->net->copy_stream.failure);
    if (receive)
        gda_fault_settle(engine->net->control, busy);
    return busy;
}

bool gda_engine_try_progress(struct gda_engine *engine, bool receive)
{
    if (!gda_net_try_lock(engine->net))
        return false;
    bool busy = progress(engine, receive);
    gda_net_unlock(engine->net);
    return busy;
}

bool gda_engine_drive(struct gda_progress_hook *hook, bool receive)
{
    struct gda_engine *engine = (struct gda_engine *)hook;

    /* Pairs with the release in start, in open.c. */
    if (!__atomic_load_n(&engine->open, __ATOMIC_ACQUIRE))
        return false;
    if (!gda_arch_load(&engine->callers))
        gda_arch_store(&engine->callers, 1);
    bool busy = gda_engine_try_progress(engine, receive);
    /* Its thread no longer sees what this one has read, and the caller may leave work undone. */
    if (busy && __atomic_load_n(&engine->idle, __ATOMIC_RELAXED))
        gda_wake_engine(engine->net->control);
    return busy;
}

/* Makes progress once, for a caller that holds the lock and waits for `peer`. */
static gda_status progress_or_wait(struct gda_engine *engine, struct gda_net_peer *peer,
                                   uint64_t deadline)
{
    if (!progress(engine, GDA_SEND_AND_RECEIVE)) {
        struct pollfd watched[GDA_WATCHED];
        unsigned count = gda_net_descriptors(engine->net, watched);
        gda_net_unlock(engine->net);
        ppoll(watched, count, &(struct timespec){.tv_nsec = 50 * GDA_MICROSECOND}, NULL);
        gda_net_lock(engine->net);
    }
    if (engine->leave_by && gda_now() > engine->leave_by)
        return GDA_PENDING;
    if (gda_now() > deadline)
        gda_net_fail(
            engine->net, peer,
            GDA_FAIL(GDA_ERR_TIMEOUT, "rank %d does not take what was sent to it", peer->rank));
    return gda_fault_for_engine(engine->net->control) ? gda_fault_status(engine->net->control)
                                                      : GDA_OK;
}

/* Other threads may go on pushing, so it goes only as far as the heads that it is given. */
static gda_status quiet_all(struct gda_engine *engine, const uint64_t heads[GDA_RINGS])
{
    struct gda_net *net = engine->net;
    const struct gda_message_queue *heard = &net->control->own->for_engine;
    uint64_t deadline = gda_deadline(net->boot->timeout);

    for (uint64_t sent = gda_arch_load(&heard->sent);
         (int64_t)(sent - gda_arch_load(&heard->taken)) > 0;)
        GDA_TRY(progress_or_wait(engine, net->own_peer, deadline));
    for (int ring = 0; ring < GDA_RINGS; ring++)
        while ((int64_t)(heads[ring] - engine->positions[ring]) > 0)
            GDA_TRY(progress_or_wait(
                engine, engine->first_due ? engine->first_due->peer : net->own_peer, deadline));
    GDA_EACH_PEER (peer, net) {
        for (unsigned channel = 0; channel < peer->channels; channel++) {
            struct gda_endpoint *endpoint = &peer->endpoints[channel];
            while (!gda_has_gone(net->control, peer->rank) &&
                   endpoint->quieted != endpoint->queued && !gda_endpoint_quiet(engine, endpoint))
                GDA_TRY(progress_or_wait(engine, peer, deadline));
            endpoint->awaited = endpoint->queued;
        }
    }
    GDA_EACH_PEER (peer, net)
        for (struct gda_endpoint *endpoint = peer->endpoints;
             endpoint < peer->endpoints + peer->channels; endpoint++)
            while (!gda_has_gone(net->control, peer->rank) &&
                   (int64_t)(endpoint->awaited - endpoint->quieted) > 0)
                GDA_TRY(progress_or_wait(engine, peer, deadline));
    for (int late = gda_engine_late_forwarder(engine, true); late >= 0;
         late = gda_engine_late_forwarder(engine, false))
        GDA_TRY(progress_or_wait(engine, gda_peer_of(net, late), deadline));
    return GDA_OK;
}

gda_status gda_engine_quiet(struct gda_engine *engine)
{
    uint64_t heads[GDA_RINGS] = {0};

    if (engine->net->device->gpu < 0) {
        heads[GDA_KERNELS_RING] = gda_arch_load(engine->kernels_ring.head);
    } else {
        heads[GDA_HOST_RING] = gda_arch_load(engine->rings[GDA_HOST_RING].head);
        GDA_TRY(
            engine->net->device->backend->copy(heads, engine->kernels_ring.head, sizeof *heads));
    }
    gda_net_lock(engine->net);
    gda_status status = quiet_all(engine, heads);
    gda_net_unlock(engine->net);
    return status;
}

void gda_engine_deliver(struct gda_engine *engine, uint64_t deadline)
{
    /* Pairs with the release in start, in open.c. */
    bool done = !__atomic_load_n(&engine->open, __ATOMIC_ACQUIRE);

    for (bool first = true; !done && gda_now() < deadline;) {
        if (gda_net_try_lock(engine->net)) {
            done = engine->stopped || gda_fault_for_engine(engine->net->control);
            if (!done) {
                done = has_delivered(engine, first);
                gda_engine_take(engine); /* a full forwarder may have stalled the ring */
                done &= gda_engine_late_forwarder(engine, true) < 0;
            }
            first = false;
            gda_net_unlock(engine->net);
        }
        if (!done)
            gda_sleep(50 * GDA_MICROSECOND);
    }
}

/* One thread may be about to end all of its process's ranks in turn. */
void gda_engine_await_team(struct gda_engine *engine)
{
    const struct gda_bootstrap *boot = engine->net->boot;
    struct gda_control *control = engine->net->control;
    uint64_t deadline = gda_deadline(boot->timeout);

    /* Pairs with the acquire below. */
    gda_arch_store_release(&control->own->leaving, 1);
    for (int member = 0; member < boot->members; member++) {
        int rank = boot->team[member], local = boot->local_self - boot->member + member;
        while (!gda_arch_load_acquire(&gda_host_control_of(control, local)->leaving) &&
               !gda_same_process(&boot->peer_info[rank], &boot->peer_info[boot->rank]) &&
               !gda_has_gone(control, rank) && !gda_fault(control) && gda_now() < deadline)
            gda_sleep(GDA_MILLISECOND);
    }
}

void gda_engine_halt(struct gda_engine *engine)
{
    gda_net_lock(engine->net);
    for (uint64_t end = gda_deadline(FAULT_SEND_TIME);
         gda_fault_for_engine(engine->net->control) && !engine->stopped && gda_now() < end;) {
        progress(engine, GDA_SEND_ONLY);
        gda_sleep(50 * GDA_MICROSECOND);
    }
    engine->stopped = true;
    gda_arch_store(&engine->net->control->own->forwarded, UINT64_MAX); /* none is to wait for it */
    if (engine->net->copy_stream.stream)
        engine->net->device->backend->queue_sync(NULL, engine->net->copy_stream.stream);
    gda_net_unlock(engine->net);
}

void gda_engine_stop(struct gda_engine *engine)
{
    if (engine && gda_engine_detach(engine))
        gda_engine_halt(engine);
}

void gda_engine_remove_window(struct gda_engine *engine, gda_window *window)
{
    gda_window **entry = &engine->net->windows->numbered[window->handle.number];

    /* After a fault there was no quiet, so a transport may still be using this window. */
    if (gda_fault(engine->net->control))
        gda_engine_stop(engine);
    gda_net_lock(engine->net);
    if (*entry == window)
        __atomic_store_n(entry, NULL, __ATOMIC_RELAXED);
    gda_net_unlock(engine->net);
    /* This may free GPU memory, and so wait for kernels that wait for the engine. */
    gda_net_remove_window(engine->net, window);
}

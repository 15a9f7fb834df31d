/*
 * How the ranks of a dispatch or combine signal and wait for each other, and mask those that fail.
 *
 * Calls are numbered from 1. A rank that has sent call n brings its signal at each peer to 2n, and
 * later perhaps to 2n + 1: with forwarding once its copies of outboxes have arrived, and with
 * masking to say that it is itself waiting. Every call waits for every rank, so whoever sends call
 * n + 2 knows that all have finished call n, whose half of the window it reuses.
 *
 * One team without a mask needs no signals. Each block stores a flag at every rank instead. After
 * an offer there is a second round of flags, which says that the offered rows have been used.
 */
#pragma once

#include "devkernels/experts/values.h"

/* A stamp is a call's number and its kind, which ranks must agree on. */
enum gda_call_kind {
    GDA_KIND_BFLOAT16,
    GDA_KIND_FP8,
    GDA_KIND_FP8_ROUNDED,
    GDA_KIND_COMBINE,
    GDA_KIND_CLEAR,
    GDA_KIND_OFFERS = 8, /* is added in a flag */
};

struct gda_experts_step {
    uint64_t number;
    enum gda_call_kind kind;
    struct gda_worker worker;
    bool offers;
};

GDA_DEVICE uint64_t gda_stamp_of(struct gda_experts_step step)
{
    return step.number << GDA_FLAG_BITS | step.kind;
}

GDA_DEVICE struct gda_experts_state *gda_state_of(const struct gda_experts_shape *shape)
{
    return (struct gda_experts_state *)shape->window.base;
}

GDA_DEVICE struct gda_route *gda_route_to(const struct gda_experts_shape *shape, uint32_t rank)
{
    return (struct gda_route *)(shape->window.base + shape->routes_at) + rank;
}

GDA_DEVICE struct gda_experts_step gda_step_of(const struct gda_experts_shape *shape,
                                               struct gda_worker worker, uint32_t phases,
                                               enum gda_call_kind kind)
{
    struct gda_experts_state *state = gda_state_of(shape);
    const uint64_t *sent = shape->flagged ? &state->calls[worker.index] : &state->sent;
    struct gda_experts_step step = {gda_arch_load(sent) + (phases & GDA_PHASE_SEND), kind, worker,
                                    false};

    return step;
}

GDA_DEVICE uint64_t gda_half_at(const struct gda_experts_shape *shape, struct gda_experts_step step)
{
    return shape->halves_at + step.number % 2 * shape->half_bytes;
}

GDA_DEVICE const char *gda_outbox_of(const struct gda_experts_shape *shape,
                                     struct gda_experts_step step, uint32_t rank)
{
    return gda_route_to(shape, rank)->outbox + step.number % 2 * shape->half_bytes;
}

/* The first landing row of a range. A masked rank may write late, so then each has its own rows. */
GDA_DEVICE uint32_t gda_landing_of(const struct gda_experts_shape *shape, uint32_t rank,
                                   uint32_t start, uint32_t ranks_start)
{
    return shape->mask_timeout ? rank * shape->pair_rows + start - ranks_start : start;
}

GDA_DEVICE enum gda_func gda_func_of(struct gda_experts_step step)
{
    return step.kind == GDA_KIND_COMBINE ? GDA_FUNC_COMBINE : GDA_FUNC_DISPATCH;
}

/* Numbers the launch's call, and tells the host of it. */
GDA_DEVICE struct gda_experts_step gda_step_begin(const struct gda_experts_shape *shape,
                                                  const struct gda_grid *grid,
                                                  struct gda_worker worker, uint32_t phases,
                                                  enum gda_call_kind kind)
{
    struct gda_pair loaded = gda_report_load(grid, &shape->comm, worker);
    struct gda_experts_step step = gda_step_of(shape, worker, phases, kind);

    gda_report_start(grid, worker, loaded, phases & GDA_PHASE_SEND,
                     phases & GDA_PHASE_RECEIVE ? gda_func_of(step) : GDA_FUNC_NONE);
    return step;
}

/* The block must then call gda_block_succeeds. */
GDA_DEVICE gda_status gda_step_fails(const struct gda_experts_shape *shape,
                                     struct gda_experts_step step, gda_status status,
                                     enum gda_mismatch mismatch, uint32_t peer)
{
    return gda_raise(&shape->comm,
                     GDA_FAULT(status, gda_func_of(step), mismatch, shape->comm.rank, peer));
}

/* These calls fail only with the communicator or the peer, which the next wait reports. */
GDA_OUTLINED void gda_put_to(const struct gda_experts_shape *shape, uint32_t peer, uint64_t to,
                             uint64_t from, uint64_t bytes)
{
    gda_put(gda_thread(), gda_channel_to(&shape->comm, (int)peer, 0), gda_at(shape->window, to),
            gda_at(shape->window, from), bytes, NULL);
}

GDA_DEVICE void gda_signal_up_to(const struct gda_experts_shape *shape, uint32_t peer,
                                 uint64_t value)
{
    struct gda_route *route = gda_route_to(shape, peer);
    gda_channel channel = gda_channel_to(&shape->comm, (int)peer, 0);
    uint64_t sent = route->sent;

    route->sent = value;
    gda_signal(gda_thread(), channel, gda_by(shape->signal, value - sent), NULL);
}

GDA_DEVICE gda_status gda_await_value(const struct gda_experts_shape *shape, uint32_t peer,
                                      uint64_t value, uint64_t timeout)
{
    return gda_wait(gda_thread(), gda_channel_to(&shape->comm, (int)peer, 0),
                    gda_until(shape->signal, gda_route_to(shape, peer)->origin + value), timeout);
}

GDA_DEVICE bool gda_is_other(const struct gda_experts_shape *shape, uint32_t peer)
{
    return peer != (uint32_t)shape->comm.rank && !gda_route_to(shape, peer)->masked;
}

GDA_DEVICE struct gda_flags gda_flags_of(const struct gda_experts_shape *shape,
                                         struct gda_experts_step step, unsigned round)
{
    struct gda_flags flags = {&shape->comm,
                              &shape->window,
                              gda_half_at(shape, step) + shape->flags_at +
                                  round * shape->flags_bytes,
                              step.number,
                              shape->per_rank,
                              gda_func_of(step)};
    return flags;
}

/* Offers `count` rows to every rank if they are mapped, and returns whether they are. In a graph
 * that may change at any time, so the first worker decides for all. */
GDA_DEVICE bool gda_offer_rows(const struct gda_experts_shape *shape, struct gda_experts_step step,
                               struct gda_peer_pointers pointers, uint32_t count)
{
    uint64_t *decided = &gda_state_of(shape)->offers, seen = 0;

    if (!pointers.views || (step.worker.index && !pointers.serial))
        return pointers.views;
    if (step.worker.index) {
        /* After a fault the workers may differ in their counts of calls. */
        struct gda_spin spin = {0, 0};
        while (gda_block().rank == 0 && (seen = gda_arch_load(decided)) / 2 != step.number &&
               gda_spin_again(&spin, shape->comm.wait, GDA_FOREVER) == GDA_OK)
            continue;
        return gda_arch_any(gda_block(), seen == 2 * step.number + 1);
    }
    pointers = gda_pointers_now(pointers);
    if (gda_block().rank == 0)
        gda_arch_store(decided, 2 * step.number + (pointers.views != NULL));
    GDA_EACH (peer, 0, pointers.views ? (uint32_t)shape->comm.size : 0) {
        char *half = gda_route_to(shape, peer)->window + gda_half_at(shape, step);
        struct gda_offer offer = {(char *)gda_pointer_at(pointers, (int)peer), count};
        ((struct gda_offer *)(half + shape->offers_at))[shape->comm.rank] = offer;
    }
    return pointers.views;
}

GDA_DEVICE void gda_flag_sent(const struct gda_experts_shape *shape, struct gda_experts_step step)
{
    gda_flags_store(gda_flags_of(shape, step, 0), step.worker,
                    step.kind | (step.offers ? GDA_KIND_OFFERS : 0), GDA_RELEASE);
    if (gda_block().rank == gda_block().size - 1)
        GDA_EACH_BLOCK_OF (block, step.worker)
            gda_arch_store(&gda_state_of(shape)->calls[block], step.number);
}

/* Leaves the ranks' offers in shared memory. */
GDA_DEVICE gda_status gda_await_sent(const struct gda_experts_shape *shape,
                                     struct gda_experts_step step)
{
    const struct gda_offer *offers =
        (const struct gda_offer *)(shape->window.base + gda_half_at(shape, step) +
                                   shape->offers_at);
    struct gda_flags flags = gda_flags_of(shape, step, 0);

    GDA_EACH_FLAG (flag, flags) {
        struct gda_offer none = {NULL, 0};
        unsigned bits = 0;
        gda_status status = gda_flag_await(flags, flag, &bits);
        if (GDA_UNLIKELY(status != GDA_OK))
            return status;
        if (GDA_UNLIKELY(bits % GDA_KIND_OFFERS != step.kind))
            return gda_step_fails(shape, step, GDA_ERR_MISMATCH,
                                  step.kind == GDA_KIND_COMBINE ||
                                          bits % GDA_KIND_OFFERS == GDA_KIND_COMBINE
                                      ? GDA_MISMATCH_COLLECTIVE
                                      : GDA_MISMATCH_TYPE,
                                  gda_rank_of_flag(flags, flag));
        if (flag < (uint32_t)shape->comm.size)
            gda_experts_smem()->offers[flag] = bits & GDA_KIND_OFFERS ? offers[flag] : none;
    }
    return GDA_OK;
}

/* Whether any rank has made an offer, or with `offers` false whether any has not. */
GDA_DEVICE bool gda_any_rank(const struct gda_experts_shape *shape, bool offers)
{
    bool found = false;

    GDA_EACH (rank, 0, shape->flagged ? (uint32_t)shape->comm.size : 0)
        found |= (gda_experts_smem()->offers[rank].rows != NULL) == offers;
    return gda_arch_any(gda_block(), found);
}

/* Whether this is the last block to have sent, which then sees what all have written. */
GDA_DEVICE bool gda_sent_last(const struct gda_experts_shape *shape, struct gda_experts_step step)
{
    uint64_t *done = &gda_state_of(shape)->blocks_done;
    bool last = false;

    gda_sync(gda_block());
    if (gda_block().rank == 0 && gda_count_in_device(done) == step.worker.count - 1) {
        gda_arch_store(done, 0);
        last = true;
    }
    return gda_arch_any(gda_block(), last);
}

/* For the last block, after its puts. */
GDA_DEVICE void gda_announce(const struct gda_experts_shape *shape, struct gda_experts_step step)
{
    gda_sync(gda_block());
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        const struct gda_route *route = gda_route_to(shape, peer);
        if (gda_is_other(shape, peer) &&
            (step.kind >= GDA_KIND_COMBINE || route->window || route->relay == (int)peer))
            gda_signal_up_to(shape, peer, 2 * step.number);
    }
    /* The block that goes on to mask or forward must find the routes at rest. */
    if (shape->mask_timeout || shape->forwards)
        gda_sync(gda_block());
    /* Pairs with the acquire in gda_await_word. */
    if (gda_block().rank == gda_block().size - 1)
        gda_arch_store_release(&gda_state_of(shape)->sent, step.number);
}

/* Waits for another block of this kernel, which ends only with a fault. */
GDA_DEVICE gda_status gda_await_word(const struct gda_experts_shape *shape, const uint64_t *word,
                                     uint64_t value)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;

    /* Pairs with the releases in gda_announce and gda_await_ranks. */
    if (gda_block().rank == gda_block().size - 1)
        while (status == GDA_OK && gda_arch_load_acquire(word) != value)
            status = gda_spin_again(&spin, shape->comm.wait, GDA_FOREVER);
    return status;
}

/* Compares a peer's stamp. One that is of another call comes from a rank that has masked this one.
 */
GDA_DEVICE gda_status gda_check_stamp(const struct gda_experts_shape *shape,
                                      struct gda_experts_step step, uint32_t peer)
{
    struct gda_route *route = gda_route_to(shape, peer);
    bool combines = step.kind == GDA_KIND_COMBINE;

    if (!gda_is_other(shape, peer) || step.kind == GDA_KIND_CLEAR || (combines && !route->window))
        return GDA_OK;
    uint64_t stamp = combines
                         ? ((const uint64_t *)(shape->window.base + gda_half_at(shape, step)))[peer]
                         : *(const uint64_t *)gda_outbox_of(shape, step, peer);
    if (GDA_LIKELY(stamp == gda_stamp_of(step)))
        return GDA_OK;
    bool same_call = stamp >> GDA_FLAG_BITS == step.number;
    if (same_call || !shape->mask_timeout)
        return gda_step_fails(shape, step, GDA_ERR_MISMATCH,
                              same_call ? GDA_MISMATCH_TYPE : GDA_MISMATCH_COLLECTIVE, peer);
    route->masked = 1;
    return GDA_OK;
}

/* Waits for the ranks that signal this one, or with `forwarded` for its members' second signals. */
GDA_DEVICE gda_status gda_await_signals(const struct gda_experts_shape *shape,
                                        struct gda_experts_step step, bool forwarded)
{
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        const struct gda_route *route = gda_route_to(shape, peer);
        bool signals =
            route->window ||
            (!forwarded && (step.kind >= GDA_KIND_COMBINE || route->holder == shape->comm.rank));
        gda_status status =
            signals && peer != (uint32_t)shape->comm.rank
                ? gda_await_value(shape, peer, 2 * step.number + forwarded, GDA_DEFAULT_TIMEOUT)
                : GDA_OK;
        if (GDA_UNLIKELY(status != GDA_OK))
            return gda_step_fails(shape, step, status, GDA_MISMATCH_NONE, peer);
    }
    return GDA_OK;
}

GDA_OUTLINED gda_status gda_await_until(const struct gda_experts_shape *shape, uint32_t peer,
                                        uint64_t value, uint64_t deadline)
{
    uint64_t now = gda_clock_ns();
    return gda_await_value(shape, peer, value, deadline > now ? deadline - now : 1);
}

/* A rank that fails may have signalled some peers and not others. The first then wait, in their
 * next call, for the second, who are still waiting for it. So a rank that has waited for half of
 * the timeout says so, and is given twice as long. */
GDA_OUTLINED gda_status gda_await_or_mask(const struct gda_experts_shape *shape,
                                          struct gda_experts_step step)
{
    uint32_t ranks = (uint32_t)shape->comm.size;
    uint64_t start = gda_clock_ns(), timeout = shape->mask_timeout, value = 2 * step.number;
    bool late = false;

    GDA_EACH (peer, 0, ranks)
        late |= gda_is_other(shape, peer) &&
                gda_await_until(shape, peer, value, start + timeout / 2) != GDA_OK;
    if (GDA_LIKELY(!gda_arch_any(gda_block(), late)))
        return GDA_OK;
    GDA_EACH (peer, 0, ranks)
        if (gda_is_other(shape, peer))
            gda_signal_up_to(shape, peer, value + 1);
    GDA_EACH (peer, 0, ranks) {
        if (!gda_is_other(shape, peer) ||
            (gda_await_until(shape, peer, value - 1, start + timeout) == GDA_OK &&
             gda_await_until(shape, peer, value, start + 2 * timeout) == GDA_OK))
            continue;
        uint64_t fault = gda_read_fault(shape->comm.wait);
        if (fault)
            return GDA_FAULT_STATUS(fault);
        gda_route_to(shape, peer)->masked = 1;
    }
    return GDA_OK;
}

GDA_OUTLINED gda_status gda_forward(const struct gda_experts_shape *shape,
                                    struct gda_experts_step step)
{
    if (!gda_block_succeeds(&shape->comm, gda_await_signals(shape, step, false)))
        return GDA_ERR_ABORTED;
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size)
        if (gda_is_other(shape, peer) && gda_route_to(shape, peer)->window)
            gda_signal_up_to(shape, peer, 2 * step.number + 1);
    return gda_await_signals(shape, step, true);
}

/* Waits until every rank that is not masked has sent, and returns false after a fault. Blocks must
 * agree on the mask, so there the first one waits for all. */
GDA_DEVICE bool gda_await_ranks(const struct gda_experts_shape *shape, struct gda_experts_step step)
{
    struct gda_experts_state *state = gda_state_of(shape);
    bool first = step.worker.index == 0;
    bool forwards = shape->forwards && step.kind < GDA_KIND_COMBINE;
    bool led = shape->mask_timeout || forwards;

    if (shape->flagged)
        return gda_block_succeeds(&shape->comm, gda_await_sent(shape, step));
    gda_status status =
        gda_await_word(shape, led && !first ? &state->arrived : &state->sent, step.number);
    if (led && !gda_block_succeeds(&shape->comm, status))
        return false;
    if (led && !first)
        return true;
    if (status == GDA_OK)
        status = !led       ? gda_await_signals(shape, step, false)
                 : forwards ? gda_forward(shape, step)
                            : gda_await_or_mask(shape, step);
    if (!gda_block_succeeds(&shape->comm, status))
        return false;
    if (!first)
        return true;
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size)
        status = status == GDA_OK ? gda_check_stamp(shape, step, peer) : status;
    if (!gda_block_succeeds(&shape->comm, status))
        return false;
    /* Pairs with the acquire in gda_await_word. */
    if (led && gda_block().rank == 0)
        gda_arch_store_release(&state->arrived, step.number);
    return true;
}

/* Clearing a mask starts the next run of numbers, since a masked rank has missed calls. */
#define GDA_RUN_OF_CALLS (UINT64_C(1) << 40)

GDA_DEVICE void gda_experts_open(const struct gda_experts_shape *shape)
{
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        struct gda_route *route = gda_route_to(shape, peer);
        gda_channel channel = gda_channel_to(&shape->comm, (int)peer, 0);
        if (peer == (uint32_t)shape->comm.rank) {
            route->window = shape->window.base;
        } else {
            route->window = (char *)gda_peer_pointer(channel, gda_at(shape->window, 0), 0);
            route->origin = gda_arch_load(channel.signals_in + shape->signal);
        }
    }
    gda_sync(gda_block());
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        struct gda_route *route = gda_route_to(shape, peer);
        route->outbox = gda_route_to(shape, (uint32_t)route->holder)->window + shape->halves_at +
                        shape->outboxes_at + route->copy * shape->outbox_bytes;
    }
}

/* A rank that has missed a clearing must still come to the others' run. So after each, a rank
 * tells those that stay masked that it has gone on, by the signal of the run's first call. */
GDA_DEVICE void gda_clear_together(const struct gda_experts_shape *shape)
{
    struct gda_worker alone = {0, 1};
    struct gda_experts_step step = gda_step_of(shape, alone, 0, GDA_KIND_CLEAR);
    uint64_t run = step.number / GDA_RUN_OF_CALLS + 1;
    uint32_t ranks = (uint32_t)shape->comm.size;

    uint64_t seen = 0;
    GDA_EACH (peer, 0, ranks) {
        if (!gda_is_other(shape, peer))
            continue;
        gda_channel channel = gda_channel_to(&shape->comm, (int)peer, 0);
        uint64_t call = (gda_arch_load(channel.signals_in + shape->signal) -
                         gda_route_to(shape, peer)->origin) /
                        2;
        seen = call > seen ? call : seen;
    }
    while (gda_arch_any(gda_block(), seen > run * GDA_RUN_OF_CALLS))
        run++;
    step.number = run * GDA_RUN_OF_CALLS;
    gda_announce(shape, step);
    if (!gda_await_ranks(shape, step))
        return;
    GDA_EACH (peer, 0, ranks)
        if (peer != (uint32_t)shape->comm.rank && gda_route_to(shape, peer)->masked)
            gda_signal_up_to(shape, peer, 2 * (step.number + 1));
}

/* For one block. */
GDA_DEVICE void gda_experts_command(const struct gda_experts_control *call)
{
    const struct gda_experts_shape *shape = &call->shape;

    if (call->order == GDA_EXPERTS_OPEN) {
        gda_experts_open(shape);
        return;
    }
    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        uint64_t *masked = &gda_route_to(shape, peer)->masked;
        if (call->order == GDA_EXPERTS_GET_MASK)
            call->mask[peer] = (int32_t)*masked;
        else if (call->rank < 0 || call->rank == (int)peer)
            *masked = call->order == GDA_EXPERTS_SET_MASK;
    }
    if (call->order == GDA_EXPERTS_CLEAR_MASK)
        gda_clear_together(shape);
}

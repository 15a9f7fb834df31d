/*
 * An mlx5 send queue that any number of threads share: reserve, fill, publish in order, ring.
 * Private. Indices count WQEs: finished <= rung <= published <= reserved.
 *
 * Every GDA_SQ_STRIDE-th WQE is signalled and rung whatever its caller asked for. So a thread that
 * waits for room finds one such among the WQEs before its own, and never waits for ever.
 *
 * A failed completion is never consumed. The engine finds it there or in the shadow, and ends every
 * wait.
 */
#pragma once

#ifndef __cplusplus
#include <assert.h>
#include <stdalign.h>
#endif

#include <gdactl/device/rma/mlx5_wqe.h>
#include <gdactl/device/rma/rdma_order.h>

#define GDA_SQ_STRIDE 64U
#define GDA_SQ_MIN_DEPTH 256U
#define GDA_SQ_MAX_WQES 2U /* that one lane submits at once */
#define GDA_SQ_YIELDS 16U
/* The NIC counts from 0 in 16 bits. This wraps with it the first time, so that tests get there. */
#define GDA_SQ_START (-UINT64_C(65536))

struct gda_sq_counts {
    uint64_t operations, bytes, strict_writes, doorbells;
};

/* What the host may know of a queue without a GPU call. */
struct gda_sq_shadow {
    alignas(64) struct gda_sq_counts counts; /* as of the last doorbell */
    uint64_t wanted;                         /* how far the engine is to ring, where it does so */
    uint64_t polled;
    uint64_t failure; /* the word of a failed completion that has its syndrome */
};

/* In the memory of those who post. Words that different threads spin on have a line each. */
struct gda_sq {
    alignas(128) uint64_t *requests; /* these three are in host memory unless `on_gpu` */
    const uint64_t *completions;
    uint32_t *record;
    uint64_t *doorbell; /* NULL where the engine rings */
    struct gda_sq_shadow *shadow;
    struct gda_key peer_signals; /* the channel's */
    struct gda_key scratch;      /* a word for unwanted results */
    uint32_t number, depth;      /* the completion queue is as deep */
    uint32_t largest;            /* bytes in one WQE */
    uint32_t own_key, their_key; /* places in a window's keys */
    uint32_t loopback;           /* the queue from the same NIC to itself */
    bool unordered;              /* the peer's GPU may see writes out of order until it is read */
    bool on_gpu;

    alignas(128) uint64_t reserved;
    alignas(128) uint64_t published; /* twice the index, plus 1 while a doorbell is owed */
    alignas(128) uint64_t finished;
    uint64_t polling;        /* twice the completions consumed, plus 1 while a thread is at it */
    uint64_t fence_end;      /* puts take the strict key until this much has finished */
    uint64_t accumulate_end; /* the end of the last accumulate */
    uint64_t has_gets;       /* there has been a get */
    alignas(128) struct gda_sq_counts counts;
};

static_assert(sizeof(struct gda_key) == sizeof(struct gda_pair), "a key is loaded as a pair");
static_assert(sizeof(struct gda_sq_shadow) == 64, "the shadow is one cache line");
#ifdef offsetof /* which NVRTC lacks */
static_assert(offsetof(struct gda_sq, reserved) == 128, "what never changes fits in one line");
#endif
static_assert(sizeof(struct gda_sq) == 5 * 128, "every target lays a queue out alike");
static_assert(GDA_MAX_COALESCED * GDA_SQ_MAX_WQES + GDA_SQ_STRIDE <= GDA_SQ_MIN_DEPTH,
              "a signalled WQE lies between the room that a group waits for and its own WQEs");

GDA_DEVICE bool gda_sq_before(uint64_t index, uint64_t other)
{
    return (int64_t)(index - other) < 0;
}

/* Whether the WQEs before `end` have finished. One thread at a time polls the completions. */
GDA_OUTLINED bool gda_sq_poll(struct gda_sq *queue, uint64_t end)
{
    if (!gda_sq_before(gda_arch_load_device(&queue->finished), end))
        return true;
    uint64_t state = gda_arch_load_device(&queue->polling), polled = state / 2;
    if (state % 2 || gda_arch_cas(&queue->polling, state, state + 1) != state)
        return false;

    bool reached = false;
    while (!reached) {
        struct gda_completion entry = gda_mlx5_completion(queue->completions, queue->depth, polled);
        if (entry.kind == GDA_MLX5_FAILED)
            gda_arch_store(&queue->shadow->failure,
                           gda_arch_load(queue->completions +
                                         (polled & (queue->depth - 1)) * GDA_MLX5_WORDS +
                                         GDA_MLX5_SYNDROME_WORD));
        if (entry.kind != GDA_MLX5_DONE)
            break;
        /* No more than the queue's depth is in flight, so 16 bits tell the rest. */
        uint64_t finished = gda_arch_load_device(&queue->finished);
        finished += (uint16_t)(entry.index + 1 - finished);
        polled++;
        if (!queue->on_gpu)
            gda_arch_store(&queue->shadow->polled, polled);
        gda_arch_store_device(&queue->finished, finished);
        reached = !gda_sq_before(finished, end);
    }
    /* Pairs with the next poller's acquire of an entry, so that `finished` never goes back. */
    if (polled != state / 2)
        gda_mlx5_fence(queue->on_gpu);
    gda_arch_store_device(&queue->polling, 2 * polled);
    return reached;
}

/* gda_sq_poll, without its trip to the L2 cache where an earlier load of `finished` is enough. */
GDA_DEVICE bool gda_sq_reached(struct gda_sq *queue, uint64_t finished, uint64_t end)
{
    return GDA_LIKELY(!gda_sq_before(finished, end)) || gda_sq_poll(queue, end);
}

GDA_DEVICE gda_status gda_sq_await(struct gda_sq *queue, const struct gda_wait_control *wait,
                                   uint64_t end, uint64_t timeout)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;

    while (status == GDA_OK && !gda_sq_poll(queue, end))
        status = gda_spin_again(&spin, *wait, timeout);
    return status;
}

/* For the thread that is publishing. The counts are used last, so that a fence hides their loads.
 */
GDA_DEVICE void gda_sq_ring(struct gda_sq *queue, uint64_t end)
{
    struct gda_sq_counts *counts = &queue->counts;
    struct gda_sq_shadow *shadow = queue->shadow;
    bool on_gpu = queue->on_gpu;
    uint64_t *doorbell = queue->doorbell;
    struct gda_pair moved = gda_arch_load_pair(&counts->operations);
    struct gda_pair how = gda_arch_load_pair(&counts->strict_writes);

    if (doorbell)
        gda_mlx5_ring(queue->record, doorbell, queue->number, end, on_gpu);
    else /* Pairs with the acquire in rdma_direct_ring. */
        gda_arch_store_release(&shadow->wanted, end);
    gda_arch_store_device(&counts->doorbells, ++how.high);
    gda_arch_store_pair(&shadow->counts.operations, moved);
    gda_arch_store_pair(&shadow->counts.strict_writes, how);
    /* Pairs with the next publisher's stores to the same places, which must arrive later. */
    gda_mlx5_fence(on_gpu);
}

/* A coalesced group's WQEs. */
struct gda_sq_slots {
    uint64_t first, end;
    uint64_t published; /* as the first lane saw it on reserving */
    gda_status status;
};

/* For the thread whose turn it is. `last` says that no other is known to have reserved since. */
GDA_DEVICE void gda_sq_publish(struct gda_sq *queue, struct gda_progress_hook *hook,
                               struct gda_sq_slots slots, unsigned flags, bool last)
{
    /* Whoever has reserved since is about to come by, and can ring once for both. */
    bool owed = slots.published % 2 || flags != GDA_DEFER;
    bool rings = flags == GDA_RING || (owed && last) || (slots.first ^ slots.end) >= GDA_SQ_STRIDE;

    if (rings)
        gda_sq_ring(queue, slots.end);
    gda_arch_store_device(&queue->published, 2 * slots.end + (owed && !rings));
    if (rings && !queue->doorbell)
        gda_arch_progress(hook, GDA_SEND_ONLY);
}

GDA_DEVICE bool gda_sq_has_turn(struct gda_sq_slots slots)
{
    return (slots.published ^ 2 * slots.first) <= 1;
}

GDA_DEVICE gda_status gda_sq_publish_in_turn(struct gda_sq *queue,
                                             const struct gda_wait_control *wait,
                                             struct gda_sq_slots slots, unsigned flags)
{
    gda_status status = GDA_PENDING;

    /* The work is inside the loop, since a lane that has left it may wait for its warp. */
    for (struct gda_spin spin = {0, 0}; status == GDA_PENDING;) {
        slots.published = gda_arch_load_device(&queue->published);
        bool last = gda_arch_load_device(&queue->reserved) == slots.end;
        if (gda_sq_has_turn(slots)) {
            gda_sq_publish(queue, wait->hook, slots, flags, last);
            status = GDA_OK;
        } else {
            status = gda_spin_again(&spin, *wait, GDA_DEFAULT_TIMEOUT);
            status = status == GDA_OK ? GDA_PENDING : status;
        }
    }
    return status;
}

/* With more threads than cores, each publisher would wait for the one before it to be scheduled. */
GDA_DEVICE void gda_sq_yield(const struct gda_sq *queue)
{
    for (uint64_t spins = 0;
         GDA_PREEMPTED_LANES && spins < GDA_SPINS_PER_CHECK + GDA_SQ_YIELDS &&
         (gda_arch_load(&queue->published) ^ 2 * gda_arch_load(&queue->reserved)) > 1;
         spins++)
        gda_arch_relax(spins);
}

/* Gives each lane `count` slots. A thread that is alone pays one trip to the L2 cache for that. A
 * failure from here on leaves a gap in the queue, so it must become a fault. */
GDA_DEVICE struct gda_sq_slots gda_sq_reserve(struct gda_sq *queue,
                                              const struct gda_wait_control *wait,
                                              struct gda_coalesced coalesced, unsigned count)
{
    struct gda_sq_slots slots = {0, 0, 0, GDA_OK};
    unsigned all = coalesced.size * count, depth = queue->depth;

    if (coalesced.rank == 0) {
        gda_sq_yield(queue);
        uint64_t finished = gda_arch_load_device(&queue->finished);
        slots.published = gda_arch_load_device(&queue->published);
        slots.first = gda_arch_reserve(&queue->reserved, all);
        if (GDA_UNLIKELY(gda_sq_before(finished, slots.first + all - depth)))
            slots.status =
                gda_sq_await(queue, wait, slots.first + all - depth, GDA_DEFAULT_TIMEOUT);
    }
    slots.first = gda_arch_broadcast(coalesced, slots.first);
    slots.status = (gda_status)gda_arch_broadcast(coalesced, slots.status);
    slots.end = slots.first + all;
    return slots;
}

GDA_DEVICE void gda_sq_fill(const struct gda_sq *queue, uint64_t index, const struct gda_wqe *wqe)
{
    gda_mlx5_encode(queue->requests + (index & (queue->depth - 1)) * GDA_MLX5_WORDS, queue->number,
                    index, wqe, (index + 1) % GDA_SQ_STRIDE ? 0 : GDA_MLX5_SIGNALLED);
}

/* Hands the filled slots to the NIC, with a call's flags. `on_gpu` says that all which they let
 * anyone read is on this GPU. */
GDA_DEVICE gda_status gda_sq_commit(struct gda_sq *queue, const struct gda_wait_control *wait,
                                    struct gda_coalesced coalesced, struct gda_sq_slots slots,
                                    unsigned flags, bool on_gpu)
{
    /* Pairs with the NIC's reads of the WQEs and their sources, whoever rings for them. */
    gda_mlx5_fence(on_gpu);
    gda_arch_broadcast(coalesced, 0);
    /* A thread whose turn had come at once is probably alone. */
    if (coalesced.rank == 0 && GDA_LIKELY(gda_sq_has_turn(slots)))
        gda_sq_publish(queue, wait->hook, slots, flags, true);
    else if (coalesced.rank == 0)
        slots.status = gda_sq_publish_in_turn(queue, wait, slots, flags);
    return (gda_status)gda_arch_broadcast(coalesced, slots.status);
}

/* Posts one lane's WQEs, and gives the index after them. */
GDA_OUTLINED gda_status gda_sq_submit(struct gda_sq *queue, const struct gda_wait_control *wait,
                                      const struct gda_wqe *wqes, unsigned count, unsigned flags,
                                      uint64_t *end)
{
    gda_status status = GDA_OK;

    GDA_ASSUME_GLOBAL(queue);
    GDA_COALESCE(coalesced, (uintptr_t)queue + 4 * count + flags)
    {
        struct gda_sq_slots slots = gda_sq_reserve(queue, wait, coalesced, count);
        status = slots.status;
        if (status != GDA_OK)
            continue;

        uint64_t index = slots.first + (uint64_t)coalesced.rank * count;
        GDA_NO_UNROLL
        for (unsigned i = 0; i < count; i++)
            gda_sq_fill(queue, index++, wqes + i);
        *end = index;
        status = gda_sq_commit(queue, wait, coalesced, slots, flags, queue->on_gpu);
    }
    return status;
}

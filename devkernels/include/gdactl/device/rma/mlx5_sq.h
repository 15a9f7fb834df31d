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

#include <gdactl/device/rma/post.h>
#include <gdactl/device/rma/rdma_order.h>

#define GDA_SQ_STRIDE 64U
#define GDA_SQ_MIN_DEPTH 256U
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

    uint64_t finished = 0;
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
        finished = polled == state / 2 ? gda_arch_load_device(&queue->finished) : finished;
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

GDA_DEVICE struct gda_sq *gda_sq_of(const struct gda_post *post)
{
    struct gda_sq *queue = post->queue;

    GDA_ASSUME_GLOBAL(queue);
    return queue;
}

/* Waits until the WQEs before the post's ticket have finished. */
GDA_OUTLINED gda_status gda_sq_await(struct gda_post *post, uint64_t timeout)
{
    gda_status status = GDA_OK;

    post->spin.spins = post->spin.since = 0;
    while (status == GDA_OK && !gda_sq_poll(gda_sq_of(post), post->ticket))
        status = gda_spin_outlined(&post->spin, &post->wait, timeout);
    return status;
}

/* What ringing needs of a queue. A fence would hold back its loads, so they can come early. */
struct gda_sq_ringer {
    uint32_t *record;
    uint64_t *doorbell;
    struct gda_sq_shadow *shadow;
    uint32_t number;
    bool on_gpu;
};

GDA_DEVICE struct gda_sq_ringer gda_sq_ringer_of(const struct gda_sq *queue)
{
    struct gda_sq_ringer ringer = {queue->record, queue->doorbell, queue->shadow, queue->number,
                                   queue->on_gpu};
    return ringer;
}

/* For the thread that is publishing. What it loads is used last, so that a fence hides the wait. */
GDA_DEVICE void gda_sq_ring(struct gda_sq *queue, struct gda_sq_ringer ringer, uint64_t end)
{
    struct gda_sq_counts *counts = &queue->counts;

    gda_arch_count_device(&counts->doorbells, 1);
    struct gda_pair moved = gda_arch_load_pair(&counts->operations);
    struct gda_pair how = gda_arch_load_pair(&counts->strict_writes);
    uint32_t reserved = (uint32_t)gda_arch_load_device(&queue->reserved);

    if (ringer.on_gpu || ringer.doorbell)
        gda_mlx5_ring(ringer.record, ringer.doorbell, ringer.number, end, ringer.on_gpu);
    else /* Pairs with the acquire in rdma_direct_ring. */
        gda_arch_store_release(&ringer.shadow->wanted, end);
    gda_arch_store_pair(&ringer.shadow->counts.operations, moved);
    gda_arch_store_pair(&ringer.shadow->counts.strict_writes, how);
    /* Pairs with the next publisher's stores to the same places, which must arrive later. One that
     * had not yet reserved makes an atomic and two fences before them. NVSHMEM relies on such a
     * lead for every doorbell; PTX does not promise that it is enough. */
    if (GDA_LIKELY(ringer.on_gpu & (reserved == (uint32_t)end)))
        gda_arch_fence_nic_block();
    else
        gda_mlx5_fence(ringer.on_gpu);
}

/* A coalesced group's WQEs. */
struct gda_sq_slots {
    uint64_t first, end;
    uint64_t published, finished; /* as the first lane saw them on reserving */
};

/* For the thread whose turn it is. `last` says that no other is known to have reserved since. */
GDA_DEVICE void gda_sq_publish(struct gda_sq *queue, struct gda_sq_ringer ringer,
                               struct gda_progress_hook *hook, struct gda_sq_slots slots,
                               unsigned flags, bool last)
{
    /* Whoever has reserved since is about to come by, and can ring once for both. */
    bool owed = slots.published % 2 || flags != GDA_DEFER;
    bool rings = flags == GDA_RING || (owed && last) || (slots.first ^ slots.end) >= GDA_SQ_STRIDE;

    if (rings)
        gda_sq_ring(queue, ringer, slots.end);
    gda_arch_store_device(&queue->published, 2 * slots.end + (owed && !rings));
    if (rings && !ringer.doorbell)
        gda_arch_progress(hook, GDA_SEND_ONLY);
}

GDA_DEVICE bool gda_sq_has_turn(struct gda_sq_slots slots)
{
    return (slots.published ^ 2 * slots.first) <= 1;
}

/* Publishes the slots of the post's group, if it is their turn. */
GDA_OUTLINED bool gda_sq_try_publish(const struct gda_post *post)
{
    struct gda_sq *queue = gda_sq_of(post);
    struct gda_sq_slots slots = {post->first, post->end, gda_arch_load_device(&queue->published),
                                 0};
    bool last = gda_arch_load_device(&queue->reserved) == slots.end;

    if (!gda_sq_has_turn(slots))
        return false;
    gda_sq_publish(queue, gda_sq_ringer_of(queue), post->wait.hook, slots, post->flags, last);
    return true;
}

/* The work is inside the loop, since a lane that has left it may wait for its warp. */
GDA_DEVICE gda_status gda_sq_publish_in_turn(struct gda_post *post)
{
    gda_status status = GDA_OK;

    post->spin.spins = post->spin.since = 0;
    while (status == GDA_OK && !gda_sq_try_publish(post))
        status = gda_spin_outlined(&post->spin, &post->wait, GDA_DEFAULT_TIMEOUT);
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

/* One trip to the L2 cache. A failure from here on leaves a gap in the queue, so it must become a
 * fault. */
GDA_DEVICE struct gda_sq_slots gda_sq_reserve(struct gda_sq *queue, unsigned count)
{
    struct gda_sq_slots slots;

    gda_sq_yield(queue);
    slots.first = gda_arch_fetch_add_device(&queue->reserved, count);
    slots.published = gda_arch_load_device(&queue->published);
    slots.finished = gda_arch_load_device(&queue->finished);
    slots.end = slots.first + count;
    return slots;
}

/* Waits until the slots of the post's group are free. It takes every completion that is there,
 * which spares the next posts a poll. */
GDA_DEVICE gda_status gda_sq_await_room(struct gda_post *post, uint64_t finished)
{
    post->ticket = post->end - gda_sq_of(post)->depth;
    if (GDA_LIKELY(!gda_sq_before(finished, post->ticket)))
        return GDA_OK;
    gda_sq_poll(gda_sq_of(post), post->end);
    return gda_sq_await(post, GDA_DEFAULT_TIMEOUT);
}

GDA_DEVICE unsigned gda_sq_stride_flag(uint64_t index)
{
    return (index + 1) % GDA_SQ_STRIDE ? 0 : GDA_MLX5_SIGNALLED;
}

GDA_DEVICE void gda_sq_fill(const struct gda_sq *queue, uint64_t index, const struct gda_wqe *wqe)
{
    gda_mlx5_encode(queue->requests + (index & (queue->depth - 1)) * GDA_MLX5_WORDS, queue->number,
                    index, wqe, gda_sq_stride_flag(index));
}

/* Every lane that has filled slots calls this before they are published. It pairs with the NIC's
 * reads of the WQEs and their sources, whoever rings for them. `on_gpu` says that all which they
 * let anyone read is on this GPU. */
GDA_DEVICE void gda_sq_commit(bool on_gpu)
{
    gda_mlx5_fence(on_gpu);
}

/* Writes the post's WQEs from slot `index` on, and commits them. `beyond_gpu` says that they may
 * let someone read memory that is not this GPU's. */
GDA_OUTLINED void gda_sq_fill_post(struct gda_post *post, uint64_t index, bool beyond_gpu)
{
    post->ticket = index + post->count;
    GDA_NO_UNROLL
    for (unsigned i = 0; i < post->count; i++)
        gda_sq_fill(gda_sq_of(post), post->ticket - post->count + i, post->wqes + i);
    gda_sq_commit(gda_sq_of(post)->on_gpu && !beyond_gpu);
}

/* Hands the post's WQEs to the NIC with its flags, and leaves its ticket after them. */
GDA_OUTLINED gda_status gda_sq_submit(struct gda_post *post)
{
    gda_status status = GDA_OK;

    GDA_COALESCE(coalesced, (uintptr_t)post->queue + 4 * post->count + post->flags)
    {
        if (coalesced.rank == 0) {
            struct gda_sq_slots slots =
                gda_sq_reserve(gda_sq_of(post), coalesced.size * post->count);
            post->first = slots.first;
            post->end = slots.end;
            status = gda_sq_await_room(post, slots.finished);
        }
        status = (gda_status)gda_arch_broadcast(coalesced, status);
        if (status != GDA_OK)
            continue;

        uint64_t first = gda_arch_broadcast(coalesced, coalesced.rank ? 0 : post->first);
        gda_sq_fill_post(post, first + coalesced.rank * post->count, false);
        gda_arch_broadcast(coalesced, 0);
        if (coalesced.rank == 0)
            status = gda_sq_publish_in_turn(post);
        status = (gda_status)gda_arch_broadcast(coalesced, status);
    }
    return status;
}

GDA_DEVICE gda_status gda_sq_submit_one(struct gda_post *post, struct gda_wqe wqe, unsigned flags)
{
    post->wqes[0] = wqe;
    post->count = 1;
    post->flags = flags;
    return gda_sq_submit(post);
}

/* The direct path: each call as WQEs in its channel's send queue, by rdma_order.h's rules. Private.
 */
#pragma once

#include <gdactl/device/rma/mlx5_sq.h>

/* Marks the keys of a window in host memory while the signals are on GPUs. */
#define GDA_KEYS_HOST_RESIDENT 1U
/* Marks those of registered buffers, which change while kernels run. No cache may serve them. */
#define GDA_KEYS_CHANGE 2U
#define GDA_KEY_MARKS (GDA_KEYS_HOST_RESIDENT | GDA_KEYS_CHANGE)

GDA_DEVICE struct gda_sq *gda_direct_queue(const struct gda_post *post)
{
    return gda_queues_of(post)->direct.queues + post->trigger.endpoint;
}

/* A read or an atomic whose result nobody needs. */
GDA_DEVICE struct gda_wqe gda_direct_scratch_wqe(const struct gda_sq *queue, unsigned opcode,
                                                 uint64_t address, uint32_t key, uint64_t operand)
{
    struct gda_wqe wqe = {address,
                          queue->scratch.address,
                          operand,
                          key,
                          queue->scratch.strict,
                          opcode == GDA_MLX5_ADD ? 8U : 1U,
                          (uint16_t)opcode,
                          0};
    return wqe;
}

GDA_DEVICE struct gda_wqe gda_direct_flush_read(const struct gda_sq *queue)
{
    struct gda_wqe wqe = gda_direct_scratch_wqe(queue, GDA_MLX5_READ, queue->peer_signals.address,
                                                queue->peer_signals.strict, 0);
    wqe.flags = GDA_MLX5_SIGNALLED;
    return wqe;
}

/* A window's entry is written before its handle exists, so the L1 cache may serve it. */
GDA_DEVICE uint64_t gda_direct_keys(const struct gda_net_queues *net, uint64_t address)
{
    const uint64_t *windows = net->direct.windows;

    GDA_ASSUME_GLOBAL(windows);
    return windows[GDA_ADDRESS_WINDOW(address)];
}

/* Where a NIC lacks the window, all of it is 0. */
GDA_DEVICE struct gda_key gda_direct_window_key(uint64_t keys, uint32_t place)
{
    struct gda_pair pair =
        gda_load_entry((const void *)(keys & ~(uint64_t)GDA_KEY_MARKS), (int)place);
    struct gda_key key = {pair.low, (uint32_t)pair.high, (uint32_t)(pair.high >> 32)};
    return key;
}

GDA_DEVICE struct gda_key gda_direct_key(uint64_t keys, uint32_t place, uint64_t address)
{
    const uint64_t *table = (const uint64_t *)(keys & ~(uint64_t)GDA_KEY_MARKS);
    struct gda_pair pair = keys & GDA_KEYS_CHANGE ? gda_arch_load_pair(table + 2 * place)
                                                  : gda_load_entry(table, (int)place);
    struct gda_key key = {pair.low, (uint32_t)pair.high, (uint32_t)(pair.high >> 32)};

    key.address += key.address ? GDA_ADDRESS_OFFSET(address) : 0;
    return key;
}

/* The WQE of a call on a window, as long as an accumulate or a packet. */
GDA_DEVICE struct gda_wqe gda_direct_window_wqe(struct gda_sq *queue, unsigned opcode,
                                                struct gda_key remote, struct gda_key local,
                                                bool after_fence)
{
    bool gets = opcode == GDA_DO_GET, adds = opcode == GDA_DO_ACCUMULATE;
    struct gda_wqe wqe = {remote.address,
                          local.address,
                          0,
                          gda_key_for(remote, opcode, after_fence),
                          local.relaxed,
                          adds ? 8U : 16U,
                          (uint16_t)(gets   ? GDA_MLX5_READ
                                     : adds ? GDA_MLX5_ADD
                                            : GDA_MLX5_WRITE),
                          (uint16_t)(after_fence ? GDA_MLX5_FENCED : 0)};

    if (gets)
        gda_arch_store_device(&queue->has_gets, 1);
    else if (wqe.remote_key == remote.strict)
        gda_arch_add(&queue->counts.strict_writes, 1);
    return wqe;
}

enum gda_resolved {
    GDA_NO_KEY,
    GDA_RESOLVED,
    GDA_WRITES_HOST,
};

/* Makes the first WQE that of what the trigger does to a window. */
GDA_OUTLINED enum gda_resolved gda_direct_resolve(struct gda_post *post, bool after_fence)
{
    const struct gda_trigger *trigger = &post->trigger;
    struct gda_sq *queue = gda_sq_of(post);
    bool gets = trigger->opcode == GDA_DO_GET;
    uint64_t theirs = gets ? trigger->from : trigger->to, ours = gets ? trigger->to : trigger->from;
    uint64_t keys = gda_direct_keys(gda_queues_of(post), theirs);
    struct gda_key remote = gda_direct_key(keys, queue->their_key, theirs), local = queue->scratch;

    if (GDA_HAS_SOURCE(trigger->opcode)) {
        uint64_t own = gda_direct_keys(gda_queues_of(post), ours);
        local = gda_direct_key(own, queue->own_key, ours);
        /* Pairs with the NIC's access to host memory, which the queue's own fences leave out. */
        if (queue->on_gpu && own & GDA_KEYS_HOST_RESIDENT)
            gda_arch_fence_nic();
    }
    if (!remote.address || !local.address)
        return GDA_NO_KEY;

    post->wqes[0] = gda_direct_window_wqe(queue, trigger->opcode, remote, local, after_fence);
    post->wqes[0].operand = trigger->operand;
    if (trigger->opcode == GDA_DO_PACKET) {
        post->packet[0] = trigger->bytes << 32 | (uint32_t)trigger->operand;
        post->packet[1] = trigger->bytes << 32 | trigger->operand >> 32;
        post->wqes[0].local = (uintptr_t)post->packet;
    }
    post->count = 1;
    return !gets && keys & GDA_KEYS_HOST_RESIDENT ? GDA_WRITES_HOST : GDA_RESOLVED;
}

/* Submits all of a transfer but its last piece, which stays in the WQE. */
GDA_DEVICE gda_status gda_direct_split(struct gda_post *post)
{
    struct gda_wqe *wqe = post->wqes;
    gda_status status = GDA_OK;

    wqe->bytes = gda_sq_of(post)->largest;
    while (status == GDA_OK && post->trigger.bytes > wqe->bytes) {
        status = gda_sq_submit(post);
        wqe->remote += wqe->bytes;
        wqe->local += wqe->bytes;
        post->trigger.bytes -= wqe->bytes;
    }
    wqe->bytes = (uint32_t)post->trigger.bytes;
    return status;
}

GDA_DEVICE void gda_direct_advance(uint64_t *index, uint64_t end)
{
    for (uint64_t known = gda_arch_load_device(index); gda_sq_before(known, end);) {
        uint64_t seen = gda_arch_cas(index, known, end);
        known = seen == known ? end : seen;
    }
}

GDA_DEVICE struct gda_wqe gda_direct_signal(struct gda_sq *queue, const struct gda_trigger *trigger,
                                            bool follows_add)
{
    struct gda_wqe wqe = gda_direct_scratch_wqe(
        queue, GDA_MLX5_ADD, queue->peer_signals.address + UINT64_C(8) * trigger->signal,
        queue->peer_signals.strict, trigger->operand);

    /* Its completion spares the next signals the fence. */
    wqe.flags = follows_add ? GDA_MLX5_SIGNALLED : 0;
    if (gda_signal_is_fenced(follows_add, trigger->flags & GDA_AFTER_SIGNALS))
        wqe.flags |= GDA_MLX5_FENCED;
    gda_arch_add(&queue->counts.strict_writes, 1);
    return wqe;
}

/* Whether the WQEs before the index in `*end` have finished. */
GDA_DEVICE bool gda_direct_reached(struct gda_sq *queue, const uint64_t *end)
{
    uint64_t index = gda_arch_load_device(end);
    return !gda_sq_before(gda_arch_load_device(&queue->finished), index) ||
           gda_sq_poll(queue, index);
}

GDA_DEVICE bool gda_direct_is_after_fence(const struct gda_post *post)
{
    struct gda_sq *queue = gda_sq_of(post);
    return post->trigger.opcode != GDA_DO_GET && !gda_direct_reached(queue, &queue->fence_end);
}

GDA_OUTLINED void gda_direct_add_signal(struct gda_post *post)
{
    bool follows_add = !gda_direct_reached(gda_sq_of(post), &gda_sq_of(post)->accumulate_end);

    post->wqes[post->count++] = gda_direct_signal(gda_sq_of(post), &post->trigger, follows_add);
}

/* Ends a put that gda_direct_put has begun, where there is something to wait for or to poll. */
GDA_OUTLINED gda_status gda_direct_put_late(struct gda_post *post)
{
    gda_status status = GDA_OK;

    post->queue = gda_direct_queue(post);
    post->end = post->first + (post->trigger.opcode == GDA_DO_PUT_SIGNAL ? 2 : 1);
    post->flags = GDA_START(post->trigger.flags);
    if (post->stage == GDA_PUT_RESERVED)
        status = gda_sq_await_room(post, gda_arch_load_device(&gda_sq_of(post)->finished));
    if (post->stage == GDA_PUT_RESERVED && status == GDA_OK) {
        gda_direct_resolve(post, gda_direct_is_after_fence(post));
        post->wqes[0].bytes = (uint32_t)post->trigger.bytes;
        if (post->trigger.opcode == GDA_DO_PUT_SIGNAL)
            gda_direct_add_signal(post);
        gda_sq_fill_post(post, post->first, post->trigger.opcode == GDA_DO_PUT_SIGNAL);
    }
    if (status == GDA_OK)
        status = gda_sq_publish_in_turn(post);
    return status == GDA_OK ? GDA_OK : gda_post_fault(post, GDA_FUNC_QUEUE_WAIT, status);
}

/* gda_direct_post for a lone lane's put between GPUs' windows, with its signal and no request: one
 * WQE through a relaxed key, of a word or too long to go inline. Nothing hides such a lane's
 * instructions and branches, so this has few, calls nothing and needs no stack. It gives how far it
 * came, and its first slot. */
GDA_DEVICE enum gda_put_stage gda_direct_put(const struct gda_net_queues *net,
                                             struct gda_progress_hook *hook,
                                             struct gda_trigger trigger, uint64_t *first)
{
    GDA_ASSUME_GLOBAL(net);
    struct gda_sq *queue = net->direct.queues + trigger.endpoint;
    GDA_ASSUME_GLOBAL(queue);
    bool signals = trigger.opcode == GDA_DO_PUT_SIGNAL;
    uint64_t theirs = gda_direct_keys(net, trigger.to), ours = gda_direct_keys(net, trigger.from);
    struct gda_key to = gda_direct_window_key(theirs, queue->their_key);
    struct gda_key from = gda_direct_window_key(ours, queue->own_key);
    uint64_t source = from.address + GDA_ADDRESS_OFFSET(trigger.from);
    bool is_word = (trigger.bytes == 8) & (source % 8 == 0);
    bool fits = is_word | ((trigger.bytes > GDA_MLX5_INLINE) & (trigger.bytes <= queue->largest));

    if (GDA_UNLIKELY(!(gda_arch_is_alone() & fits & (to.relaxed != to.strict) &
                       (from.address != 0) & !((theirs | ours) & GDA_KEY_MARKS))))
        return GDA_PUT_NOT_BEGUN;
    gda_arch_count_device(&queue->counts.operations, 1 + signals);
    gda_arch_count_device(&queue->counts.bytes, (uint32_t)trigger.bytes);
    uint64_t word = gda_arch_load_if((const void *)source, is_word);
    struct gda_sq_slots slots = gda_sq_reserve(queue, 1 + signals);
    uint64_t fence_end = gda_arch_load_device(&queue->fence_end);
    uint64_t accumulate_end = signals ? gda_arch_load_device(&queue->accumulate_end) : fence_end;

    struct gda_pair remote =
        gda_mlx5_remote(to.address + GDA_ADDRESS_OFFSET(trigger.to), to.relaxed);
    struct gda_pair data = is_word ? gda_mlx5_inline(GDA_MLX5_INLINE_LENGTH(8), word, 0)
                                   : gda_mlx5_data(source, from.relaxed, (uint32_t)trigger.bytes);
    *first = slots.first;
    bool full = gda_sq_before(slots.finished, slots.end - queue->depth);
    bool after_fence = gda_sq_before(slots.finished, fence_end);
    bool follows_add = gda_sq_before(slots.finished, accumulate_end);
    if (GDA_UNLIKELY(full | after_fence | follows_add))
        return GDA_PUT_RESERVED;

    uint64_t *requests = queue->requests;
    struct gda_sq_ringer ringer = gda_sq_ringer_of(queue);
    uint64_t *block = requests + ((uint32_t)slots.first & (queue->depth - 1)) * GDA_MLX5_WORDS;
    gda_arch_store_pair(block + 2, remote);
    gda_arch_store_pair(block + 4, data);
    gda_arch_store_pair(block, gda_mlx5_control(ringer.number, slots.first, GDA_MLX5_WRITE, 3,
                                                gda_sq_stride_flag(slots.first)));
    if (signals) {
        struct gda_wqe wqe = gda_direct_signal(queue, &trigger, false);
        gda_sq_fill(queue, slots.first + 1, &wqe);
    }
    /* The peer may answer a signal with a get from a host window. */
    gda_sq_commit(ringer.on_gpu && !signals);
    if (GDA_UNLIKELY(!gda_sq_has_turn(slots)))
        return GDA_PUT_WRITTEN;
    /* A thread whose turn had come at once is probably alone. */
    gda_sq_publish(queue, ringer, hook, slots, GDA_START(trigger.flags), true);
    return GDA_PUT_DONE;
}

/* Like gda_net_post. Returns GDA_PENDING, and has done nothing, where the call must fall back. */
GDA_OUTLINED gda_status gda_direct_post(struct gda_post *post)
{
    const struct gda_trigger *trigger = &post->trigger;
    struct gda_wqe *wqes = post->wqes, nothing = {0, 0, 0, 0, 0, 0, GDA_MLX5_NOP, 0};
    bool copies = GDA_HAS_SOURCE(trigger->opcode) && trigger->bytes;
    enum gda_resolved resolved = GDA_RESOLVED;
    gda_status status = GDA_OK;

    post->queue = gda_direct_queue(post);
    post->count = 0;
    post->flags = GDA_DEFER;
    if (copies || trigger->opcode == GDA_DO_ACCUMULATE || trigger->opcode == GDA_DO_PACKET)
        resolved = gda_direct_resolve(post, gda_direct_is_after_fence(post));
    if (resolved == GDA_NO_KEY)
        return GDA_PENDING;
    bool signals = trigger->opcode == GDA_DO_SIGNAL || trigger->opcode == GDA_DO_PUT_SIGNAL;
    if (post->count)
        gda_arch_add(&gda_sq_of(post)->counts.bytes, copies ? trigger->bytes : wqes[0].bytes);
    if (post->count + signals)
        gda_arch_add(&gda_sq_of(post)->counts.operations, post->count + signals);
    if (copies)
        status = gda_direct_split(post);
    /* Nothing later would order a write to a host window, so a read of it is waited for. */
    if (resolved == GDA_WRITES_HOST && status == GDA_OK) {
        wqes[post->count++] = gda_direct_scratch_wqe(gda_sq_of(post), GDA_MLX5_READ, wqes[0].remote,
                                                     wqes[0].remote_key, 0);
        status = gda_sq_submit(post);
        post->count = 1;
        wqes[0] = nothing;
        wqes[0].flags = GDA_MLX5_FENCED;
    }
    /* Pairs with a get that the peer makes in answer, which may read a host window. */
    if (gda_sq_of(post)->on_gpu && (signals || trigger->opcode >= GDA_DO_FENCE))
        gda_arch_fence_nic();
    if (signals)
        gda_direct_add_signal(post);
    else if (!post->count)
        wqes[post->count++] =
            trigger->opcode >= GDA_DO_FENCE ? gda_direct_flush_read(gda_sq_of(post)) : nothing;

    if (trigger->opcode != GDA_DO_FENCE)
        post->flags = post->requested ? (unsigned)GDA_RING : GDA_START(trigger->flags);
    if (post->requested)
        wqes[post->count - 1].flags |= GDA_MLX5_SIGNALLED;
    if (status == GDA_OK)
        status = gda_sq_submit(post);
    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_post_fault(post, GDA_FUNC_QUEUE_WAIT, status);
    struct gda_sq *queue = gda_sq_of(post);
    if (trigger->opcode == GDA_DO_FENCE || trigger->opcode == GDA_DO_ACCUMULATE)
        gda_direct_advance(trigger->opcode == GDA_DO_FENCE ? &queue->fence_end
                                                           : &queue->accumulate_end,
                           post->ticket);
    return GDA_OK;
}

/* This GPU may not yet see what the channel's NIC has written. A read by that NIC flushes it. */
GDA_OUTLINED gda_status gda_direct_flush_gpu(struct gda_post *post)
{
    post->queue = gda_queues_of(post)->direct.queues + gda_direct_queue(post)->loopback;
    gda_status status = gda_sq_submit_one(post, gda_direct_flush_read(gda_sq_of(post)), 0);

    if (status == GDA_OK)
        status = gda_sq_await(post, GDA_DEFAULT_TIMEOUT);
    /* Pairs with the NIC's write of the completion, which another thread may have polled. */
    gda_arch_fence_acquire();
    /* The signal may have been consumed, so a timeout here must become a fault. */
    return status == GDA_OK ? GDA_OK : gda_post_fault(post, GDA_FUNC_QUEUE_WAIT, status);
}

/* Like gda_net_finish. */
GDA_OUTLINED gda_status gda_direct_finish(struct gda_post *post, uint64_t timeout,
                                          enum gda_wait_mode mode)
{
    gda_status status = GDA_OK;

    post->queue = gda_direct_queue(post);
    if (mode == GDA_BLOCKING) {
        status = gda_sq_await(post, timeout);
    } else if (!gda_sq_poll(gda_sq_of(post), post->ticket)) {
        gda_arch_progress(post->wait.hook, GDA_SEND_AND_RECEIVE);
        status = gda_pending(post->wait);
    }
    if (status != GDA_OK || !gda_arch_load_device(&gda_sq_of(post)->has_gets))
        return status;
    /* As in gda_direct_flush_gpu. */
    gda_arch_fence_acquire();
    return gda_queues_of(post)->direct.needs_flush ? gda_direct_flush_gpu(post) : GDA_OK;
}

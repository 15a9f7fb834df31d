/* The direct path: each call as WQEs in its channel's send queue, by rdma_order.h's rules. Private.
 */
#pragma once

#include <gdactl/device/rma/mlx5_sq.h>

/* Marks the keys of a window in host memory while the signals are on GPUs. */
#define GDA_KEYS_HOST_RESIDENT 1U

GDA_DEVICE struct gda_sq *gda_direct_queue(const gda_channel *channel)
{
    return channel->net->direct.queues + channel->first_endpoint + channel->index;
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

GDA_DEVICE struct gda_key gda_direct_key(uint64_t keys, uint32_t place, uint64_t address)
{
    struct gda_pair pair =
        gda_load_entry((const void *)(keys & ~(uint64_t)GDA_KEYS_HOST_RESIDENT), (int)place);
    struct gda_key key = {pair.low ? pair.low + GDA_ADDRESS_OFFSET(address) : 0,
                          (uint32_t)pair.high, (uint32_t)(pair.high >> 32)};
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

/* Fills in the WQE for what a trigger does to a window. False if a NIC lacks a key for it. */
GDA_DEVICE bool gda_direct_resolve(const struct gda_net_queues *net, struct gda_sq *queue,
                                   const struct gda_trigger *trigger, struct gda_wqe *wqe,
                                   bool *host_resident)
{
    bool gets = trigger->opcode == GDA_DO_GET;
    uint64_t theirs = gets ? trigger->from : trigger->to, ours = gets ? trigger->to : trigger->from;
    uint64_t keys = gda_direct_keys(net, theirs);
    uint64_t fence_end = gda_arch_load_device(&queue->fence_end);
    struct gda_key remote = gda_direct_key(keys, queue->their_key, theirs), local = queue->scratch;

    if (GDA_HAS_SOURCE(trigger->opcode)) {
        uint64_t own = gda_direct_keys(net, ours);
        local = gda_direct_key(own, queue->own_key, ours);
        /* Pairs with the NIC's access to host memory, which the queue's own fences leave out. */
        if (queue->on_gpu && own & GDA_KEYS_HOST_RESIDENT)
            gda_arch_fence_nic();
    }
    if (!remote.address || !local.address)
        return false;

    bool after_fence = !gets && !gda_sq_poll(queue, fence_end);
    *host_resident = !gets && keys & GDA_KEYS_HOST_RESIDENT;
    *wqe = gda_direct_window_wqe(queue, trigger->opcode, remote, local, after_fence);
    wqe->operand = trigger->operand;
    return true;
}

/* Submits all of a transfer but its last piece, which stays in the WQE. */
GDA_DEVICE gda_status gda_direct_split(struct gda_sq *queue, const struct gda_wait_control *wait,
                                       struct gda_wqe *wqe, uint64_t bytes)
{
    gda_status status = GDA_OK;
    uint64_t end = 0;

    wqe->bytes = queue->largest;
    for (; status == GDA_OK && bytes > wqe->bytes; bytes -= wqe->bytes) {
        status = gda_sq_submit(queue, wait, wqe, 1, GDA_DEFER, &end);
        wqe->remote += wqe->bytes;
        wqe->local += wqe->bytes;
    }
    wqe->bytes = (uint32_t)bytes;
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

/* Makes a failed wait the communicator's error, where nothing could go on after it. */
GDA_DEVICE gda_status gda_channel_fault(const gda_channel *channel, enum gda_func func,
                                        gda_status status)
{
    gda_arch_cas(channel->wait.abort_flag, 0,
                 GDA_FAULT(status, func, GDA_MISMATCH_NONE, channel->net->rank, channel->peer));
    return GDA_FAULT_STATUS(gda_read_fault(channel->wait));
}

/* The keys of a put that one WQE can carry between GPUs' windows. */
struct gda_keyed_put {
    struct gda_key remote, local;
    bool possible;
};

GDA_DEVICE struct gda_keyed_put gda_direct_keyed_put(const struct gda_net_queues *net,
                                                     const struct gda_sq *queue,
                                                     const struct gda_trigger *trigger)
{
    uint64_t theirs = gda_direct_keys(net, trigger->to), ours = gda_direct_keys(net, trigger->from);
    struct gda_keyed_put put = {gda_direct_key(theirs, queue->their_key, trigger->to),
                                gda_direct_key(ours, queue->own_key, trigger->from), false};

    put.possible = !((theirs | ours) & GDA_KEYS_HOST_RESIDENT) & (put.remote.address != 0) &
                   (put.local.address != 0) & (trigger->bytes - 1 < queue->largest);
    return put;
}

/* The rest of gda_direct_put, where there is something to wait for or to poll. Slots that the put
 * cannot use get NOPs. */
GDA_OUTLINED gda_status gda_direct_put_late(const struct gda_net_queues *net,
                                            const struct gda_wait_control *wait,
                                            struct gda_trigger trigger, uint64_t first,
                                            bool counted)
{
    GDA_ASSUME_GLOBAL(net);
    struct gda_sq *queue = net->direct.queues + trigger.endpoint;
    GDA_ASSUME_GLOBAL(queue);
    bool signals = trigger.opcode == GDA_DO_PUT_SIGNAL;
    uint64_t end = first + 1 + signals, fence_end = gda_arch_load_device(&queue->fence_end);
    uint64_t accumulate_end = gda_arch_load_device(&queue->accumulate_end);
    uint64_t finished = gda_arch_load_device(&queue->finished);
    gda_status status = gda_sq_await_room(queue, wait, finished, end);

    if (status != GDA_OK)
        return status;
    bool after_fence = gda_sq_before(finished, fence_end) && !gda_sq_poll(queue, fence_end);
    bool follows_add =
        signals && gda_sq_before(finished, accumulate_end) && !gda_sq_poll(queue, accumulate_end);
    struct gda_keyed_put put = gda_direct_keyed_put(net, queue, &trigger);
    struct gda_wqe wqe = {0, 0, 0, 0, 0, 0, GDA_MLX5_NOP, 0};
    if (put.possible) {
        wqe = gda_direct_window_wqe(queue, GDA_DO_PUT, put.remote, put.local, after_fence);
        wqe.bytes = (uint32_t)trigger.bytes;
    }
    if (put.possible && !counted) {
        gda_arch_add(&queue->counts.operations, 1 + signals);
        gda_arch_add(&queue->counts.bytes, trigger.bytes);
    }
    gda_sq_fill(queue, first, &wqe);
    if (signals && put.possible)
        wqe = gda_direct_signal(queue, &trigger, follows_add);
    if (signals)
        gda_sq_fill(queue, first + 1, &wqe);
    gda_sq_commit(queue->on_gpu && !signals);
    if (!put.possible)
        status = gda_sq_publish_in_turn(queue, wait, first, end, GDA_DEFER);
    else
        return gda_sq_publish_in_turn(queue, wait, first, end, GDA_START(trigger.flags));
    return status == GDA_OK ? GDA_PENDING : status;
}

/* gda_direct_post for a lone lane's put, with its signal and no request. Nothing hides such a
 * lane's instructions and branches, so it reserves first and prepares all else while that is under
 * way. Returns GDA_PENDING where gda_direct_post must take the put. */
GDA_DEVICE gda_status gda_direct_put(const struct gda_net_queues *net,
                                     const struct gda_wait_control *wait,
                                     struct gda_trigger trigger)
{
    GDA_ASSUME_GLOBAL(net);
    struct gda_sq *queue = net->direct.queues + trigger.endpoint;
    GDA_ASSUME_GLOBAL(queue);
    bool signals = trigger.opcode == GDA_DO_PUT_SIGNAL;

    if (GDA_UNLIKELY(!gda_arch_is_alone()))
        return GDA_PENDING;
    struct gda_sq_slots slots = gda_sq_reserve(queue, 1 + signals);
    uint64_t fence_end = gda_arch_load_device(&queue->fence_end);
    uint64_t accumulate_end = signals ? gda_arch_load_device(&queue->accumulate_end) : fence_end;
    struct gda_keyed_put put = gda_direct_keyed_put(net, queue, &trigger);
    struct gda_sq_ringer ringer = gda_sq_ringer_of(queue);
    uint64_t *requests = (uint64_t *)gda_arch_load_if(&queue->requests, true);
    uint32_t depth = queue->depth;
    bool is_word = (trigger.bytes == 8) & (put.local.address % 8 == 0);
    bool plain = put.possible & (is_word | (trigger.bytes > GDA_MLX5_INLINE)) &
                 (put.remote.relaxed != put.remote.strict);
    uint64_t word = gda_arch_load_if((const void *)put.local.address, is_word & plain);
    if (GDA_UNLIKELY(!plain))
        return gda_direct_put_late(net, wait, trigger, slots.first, false);

    gda_arch_add(&queue->counts.operations, 1 + signals);
    gda_arch_add(&queue->counts.bytes, trigger.bytes);
    struct gda_pair remote = gda_mlx5_remote(put.remote.address, put.remote.relaxed);
    struct gda_pair data =
        is_word ? gda_mlx5_inline(GDA_MLX5_INLINE_LENGTH(8), word, 0)
                : gda_mlx5_data(put.local.address, put.local.relaxed, (uint32_t)trigger.bytes);
    if (GDA_UNLIKELY(gda_sq_before(slots.finished, slots.end - depth) |
                     gda_sq_before(slots.finished, fence_end) |
                     gda_sq_before(slots.finished, accumulate_end)))
        return gda_direct_put_late(net, wait, trigger, slots.first, true);

    uint64_t *block = requests + ((uint32_t)slots.first & (depth - 1)) * GDA_MLX5_WORDS;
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
        return gda_sq_publish_in_turn(queue, wait, slots.first, slots.end,
                                      GDA_START(trigger.flags));
    /* A thread whose turn had come at once is probably alone. */
    gda_sq_publish(queue, ringer, wait->hook, slots, GDA_START(trigger.flags), true);
    return GDA_OK;
}

/* Like gda_net_post. Returns GDA_PENDING, and has done nothing, where the call must fall back. */
GDA_OUTLINED gda_status gda_direct_post(const gda_channel *channel,
                                        const struct gda_trigger *trigger, gda_request *request)
{
    struct gda_sq *queue = gda_direct_queue(channel);
    struct gda_wqe wqes[GDA_SQ_MAX_WQES], nothing = {0, 0, 0, 0, 0, 0, GDA_MLX5_NOP, 0};
    unsigned opcode = trigger->opcode, count = 0;
    bool copies = GDA_HAS_SOURCE(opcode) && trigger->bytes, host_resident = false;
    bool signals = opcode == GDA_DO_SIGNAL || opcode == GDA_DO_PUT_SIGNAL;
    uint64_t end = 0, packet[2];
    gda_status status = GDA_OK;

    if (copies || opcode == GDA_DO_ACCUMULATE || opcode == GDA_DO_PACKET) {
        if (!gda_direct_resolve(channel->net, queue, trigger, &wqes[count++], &host_resident))
            return GDA_PENDING;
        gda_arch_add(&queue->counts.bytes, copies ? trigger->bytes : wqes[0].bytes);
    }
    if (count + signals)
        gda_arch_add(&queue->counts.operations, count + signals);
    if (copies)
        status = gda_direct_split(queue, &channel->wait, wqes, trigger->bytes);
    if (opcode == GDA_DO_PACKET) {
        packet[0] = trigger->bytes << 32 | (uint32_t)trigger->operand;
        packet[1] = trigger->bytes << 32 | trigger->operand >> 32;
        wqes[0].local = (uintptr_t)packet;
    }
    /* Nothing later would order a write to a host window, so a read of it is waited for. */
    if (host_resident && status == GDA_OK) {
        wqes[1] =
            gda_direct_scratch_wqe(queue, GDA_MLX5_READ, wqes[0].remote, wqes[0].remote_key, 0);
        status = gda_sq_submit(queue, &channel->wait, wqes, 2, GDA_DEFER, &end);
        wqes[0] = nothing;
        wqes[0].flags = GDA_MLX5_FENCED;
    }
    /* Pairs with a get that the peer makes in answer, which may read a host window. */
    if (queue->on_gpu && (signals || opcode >= GDA_DO_FENCE))
        gda_arch_fence_nic();
    if (signals)
        wqes[count++] = gda_direct_signal(
            queue, trigger, !gda_sq_poll(queue, gda_arch_load_device(&queue->accumulate_end)));
    else if (!count)
        wqes[count++] = opcode >= GDA_DO_FENCE ? gda_direct_flush_read(queue) : nothing;

    unsigned flags = request ? (unsigned)GDA_RING : GDA_START(trigger->flags);
    if (request)
        wqes[count - 1].flags |= GDA_MLX5_SIGNALLED;
    if (status == GDA_OK)
        status = gda_sq_submit(queue, &channel->wait, wqes, count,
                               opcode == GDA_DO_FENCE ? (unsigned)GDA_DEFER : flags, &end);
    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_channel_fault(channel, GDA_FUNC_QUEUE_WAIT, status);
    if (opcode == GDA_DO_FENCE || opcode == GDA_DO_ACCUMULATE)
        gda_direct_advance(opcode == GDA_DO_FENCE ? &queue->fence_end : &queue->accumulate_end,
                           end);
    if (request) {
        request->ticket = end;
        request->open = true;
    }
    return GDA_OK;
}

/* This GPU may not yet see what the channel's NIC has written. A read by that NIC flushes it. */
GDA_OUTLINED gda_status gda_direct_flush_gpu(const gda_channel *channel)
{
    const struct gda_direct *direct = &channel->net->direct;
    uint64_t end = 0;

    struct gda_sq *queue = direct->queues + gda_direct_queue(channel)->loopback;
    struct gda_wqe wqe = gda_direct_flush_read(queue);
    gda_status status = gda_sq_submit(queue, &channel->wait, &wqe, 1, 0, &end);
    if (status == GDA_OK)
        status = gda_sq_await(queue, &channel->wait, end, GDA_DEFAULT_TIMEOUT);
    /* Pairs with the NIC's write of the completion, which another thread may have polled. */
    gda_arch_fence_acquire();
    /* The signal may have been consumed, so a timeout here must become a fault. */
    return status == GDA_OK ? GDA_OK : gda_channel_fault(channel, GDA_FUNC_QUEUE_WAIT, status);
}

/* Like gda_net_finish. */
GDA_OUTLINED gda_status gda_direct_finish(const gda_channel *channel, uint64_t ticket,
                                          uint64_t timeout, enum gda_wait_mode mode)
{
    struct gda_sq *queue = gda_direct_queue(channel);
    gda_status status = GDA_OK;

    if (mode == GDA_BLOCKING) {
        status = gda_sq_await(queue, &channel->wait, ticket, timeout);
    } else if (!gda_sq_poll(queue, ticket)) {
        gda_arch_progress(channel->wait.hook, GDA_SEND_AND_RECEIVE);
        status = gda_pending(channel->wait);
    }
    if (status != GDA_OK || !gda_arch_load_device(&queue->has_gets))
        return status;
    /* As in gda_direct_flush_gpu. */
    gda_arch_fence_acquire();
    return channel->net->direct.needs_flush ? gda_direct_flush_gpu(channel) : GDA_OK;
}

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

/* A put whose keys have been found. */
struct gda_keyed_put {
    struct gda_sq *queue;
    struct gda_key remote, local;
    bool signals;
};

GDA_DEVICE gda_status gda_direct_submit_put(struct gda_keyed_put put,
                                            const struct gda_trigger *trigger,
                                            const struct gda_wait_control *wait,
                                            struct gda_coalesced coalesced)
{
    struct gda_sq *queue = put.queue;
    unsigned count = 1 + put.signals;
    /* These go to the L2 cache together with the reservation. */
    uint64_t fence_end = gda_arch_load_device(&queue->fence_end);
    uint64_t accumulate_end = put.signals ? gda_arch_load_device(&queue->accumulate_end) : 0;
    uint64_t finished = gda_arch_load_device(&queue->finished);
    struct gda_sq_slots slots = gda_sq_reserve(queue, wait, coalesced, count);
    uint64_t index = slots.first + (uint64_t)coalesced.rank * count;

    if (GDA_UNLIKELY(slots.status != GDA_OK))
        return slots.status;
    struct gda_wqe wqe = gda_direct_window_wqe(queue, GDA_DO_PUT, put.remote, put.local,
                                               !gda_sq_reached(queue, finished, fence_end));
    wqe.bytes = (uint32_t)trigger->bytes;
    gda_sq_fill(queue, index, &wqe);
    if (put.signals) {
        wqe = gda_direct_signal(queue, trigger, !gda_sq_reached(queue, finished, accumulate_end));
        gda_sq_fill(queue, index + 1, &wqe);
    }
    gda_arch_add(&queue->counts.operations, count);
    gda_arch_add(&queue->counts.bytes, trigger->bytes);
    /* The peer may answer a signal with a get from a host window. */
    return gda_sq_commit(queue, wait, coalesced, slots, GDA_START(trigger->flags),
                         queue->on_gpu && !put.signals);
}

/* gda_direct_post for a put of one WQE between GPUs' windows, with its signal and no request. One
 * lane's instructions are half of what a put costs, so this keeps all in registers. Returns
 * GDA_PENDING, and has done nothing, for any other put. */
GDA_OUTLINED gda_status gda_direct_put(const struct gda_net_queues *net,
                                       const struct gda_wait_control *wait,
                                       struct gda_trigger trigger)
{
    GDA_ASSUME_GLOBAL(net);
    struct gda_sq *queue = net->direct.queues + trigger.endpoint;
    GDA_ASSUME_GLOBAL(queue);
    uint64_t theirs = gda_direct_keys(net, trigger.to), ours = gda_direct_keys(net, trigger.from);
    struct gda_keyed_put put = {queue, gda_direct_key(theirs, queue->their_key, trigger.to),
                                gda_direct_key(ours, queue->own_key, trigger.from),
                                trigger.opcode == GDA_DO_PUT_SIGNAL};
    gda_status status = GDA_OK;

    if (GDA_UNLIKELY((theirs | ours) & GDA_KEYS_HOST_RESIDENT || !put.remote.address ||
                     !put.local.address || trigger.bytes - 1 >= queue->largest))
        return GDA_PENDING;
    if (gda_arch_is_alone()) {
        struct gda_coalesced alone = {0, 1, 0, 0};
        return gda_direct_submit_put(put, &trigger, wait, alone);
    }
    GDA_COALESCE(coalesced, (uintptr_t)queue + 4 * put.signals + GDA_START(trigger.flags))
    {
        status = gda_direct_submit_put(put, &trigger, wait, coalesced);
    }
    return status;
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

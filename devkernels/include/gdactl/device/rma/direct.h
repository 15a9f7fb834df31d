/*
 * The direct path: each call as requests in its channel's send queue. Private.
 *
 * A write through a relaxed key may overtake earlier ones, and one through a strict key may not. A
 * read cannot pass any of them, so once a read of the peer's inbox has finished, they have landed.
 */
#ifndef GDACTL_DEVICE_RMA_DIRECT_H
#define GDACTL_DEVICE_RMA_DIRECT_H

#include <gdactl/device/rma/trigger_ring.h>
#include <gdactl/device/rma/mlx5_sq.h>

/* Marks the keys of a window in host memory while the inboxes are on GPUs. */
#define GDA_KEYS_APART 1U

GDA_DEVICE struct gda_sq *gda_direct_queue(const gda_channel *channel)
{
    return channel->links->direct.queues + channel->first_track + channel->index;
}

/* A read or an atomic whose result nobody needs. */
GDA_DEVICE struct gda_work gda_direct_touch(const struct gda_sq *queue, unsigned opcode,
                                            uint64_t address, uint32_t key, uint64_t operand)
{
    struct gda_work work = {address,
                            queue->sink.address,
                            operand,
                            key,
                            queue->sink.strict,
                            opcode == GDA_MLX5_ADD ? 8U : 1U,
                            (uint16_t)opcode,
                            0};
    return work;
}

GDA_DEVICE struct gda_work gda_direct_landing(const struct gda_sq *queue)
{
    struct gda_work work =
        gda_direct_touch(queue, GDA_MLX5_READ, queue->inbox.address, queue->inbox.strict, 0);
    work.flags = GDA_MLX5_SIGNALLED;
    return work;
}

GDA_DEVICE struct gda_key gda_direct_key(uint64_t keys, uint32_t place, uint64_t address)
{
    struct gda_pair pair =
        gda_port_load_const((const void *)(keys & ~(uint64_t)GDA_KEYS_APART), (int)place, true);
    struct gda_key key = {pair.low ? pair.low + GDA_ADDRESS_OFFSET(address) : 0,
                          (uint32_t)pair.high, (uint32_t)(pair.high >> 32)};
    return key;
}

/* Fills in the work for what a trigger does to a window. False if a NIC lacks one of its ends. */
GDA_DEVICE bool gda_direct_aim(const struct gda_links *links, struct gda_sq *queue,
                               const struct gda_trigger *trigger, struct gda_work *work,
                               bool *apart)
{
    bool gets = trigger->opcode == GDA_DO_GET, adds = trigger->opcode == GDA_DO_ACCUMULATE;
    uint64_t theirs = gets ? trigger->from : trigger->to, ours = gets ? trigger->to : trigger->from;
    uint64_t keys = gda_port_load_near(links->direct.windows + GDA_ADDRESS_WINDOW(theirs));
    uint64_t guard = gda_port_load_near(&queue->guard);
    struct gda_key remote = gda_direct_key(keys, queue->their_key, theirs), local = queue->sink;

    if (GDA_HAS_SOURCE(trigger->opcode))
        local = gda_direct_key(gda_port_load_near(links->direct.windows + GDA_ADDRESS_WINDOW(ours)),
                               queue->own_key, ours);
    if (!remote.address || !local.address)
        return false;

    bool guarded = !gets && !gda_sq_poll(queue, guard);
    *apart = !gets && keys & GDA_KEYS_APART;
    work->remote = remote.address;
    work->local = local.address;
    work->operand = trigger->operand;
    work->remote_key = guarded || adds ? remote.strict : remote.relaxed;
    work->local_key = local.relaxed;
    work->bytes = adds ? 8 : 16;
    work->opcode = gets ? GDA_MLX5_READ : adds ? GDA_MLX5_ADD : GDA_MLX5_WRITE;
    /* A strict key orders nothing against another memory, nor within a GPU that reorders. */
    work->flags = guarded && (*apart || queue->unordered) ? GDA_MLX5_FENCED : 0;
    if (gets)
        gda_port_store_near(&queue->got, 1);
    else if (work->remote_key == remote.strict)
        gda_port_add(&queue->counts.strict_writes, 1);
    return true;
}

/* Submits all of a transfer but its last piece, which stays in the work. */
GDA_DEVICE gda_status gda_direct_split(struct gda_sq *queue, const struct gda_watch *watch,
                                       struct gda_work *work, uint64_t bytes)
{
    gda_status status = GDA_OK;
    uint64_t end = 0;

    work->bytes = queue->largest;
    for (; status == GDA_OK && bytes > work->bytes; bytes -= work->bytes) {
        status = gda_sq_submit(queue, watch, work, 1, GDA_DEFER, &end);
        work->remote += work->bytes;
        work->local += work->bytes;
    }
    work->bytes = (uint32_t)bytes;
    return status;
}

GDA_DEVICE void gda_direct_advance(uint64_t *index, uint64_t end)
{
    for (uint64_t known = gda_port_load_near(index); gda_sq_before(known, end);) {
        uint64_t seen = gda_port_cas(index, known, end);
        known = seen == known ? end : seen;
    }
}

GDA_DEVICE struct gda_work gda_direct_signal(struct gda_sq *queue,
                                             const struct gda_trigger *trigger)
{
    bool follows_add = !gda_sq_poll(queue, gda_port_load_near(&queue->added));
    struct gda_work work =
        gda_direct_touch(queue, GDA_MLX5_ADD, queue->inbox.address + UINT64_C(8) * trigger->signal,
                         queue->inbox.strict, trigger->operand);

    /* On PCIe one atomic may overtake another. Its completion spares the next signals this wait. */
    work.flags = follows_add ? GDA_MLX5_FENCED | GDA_MLX5_SIGNALLED : 0;
    if (trigger->flags & GDA_AFTER_SIGNALS)
        work.flags |= GDA_MLX5_FENCED;
    gda_port_add(&queue->counts.strict_writes, 1);
    return work;
}

/* Makes a failed wait the communicator's error, where nothing could go on after it. */
GDA_DEVICE gda_status gda_channel_fault(const gda_channel *channel, enum gda_site site,
                                        gda_status status)
{
    gda_port_cas(channel->watch.fault, 0,
                 GDA_FAULT(status, site, GDA_ON_NOTHING, channel->links->rank, channel->peer));
    return GDA_FAULT_STATUS(gda_watch_fault(channel->watch));
}

/* Like gda_far_post. Returns GDA_PENDING, and has done nothing, where the call needs a detour. */
GDA_OUTLINED gda_status gda_direct_post(const gda_channel *channel,
                                        const struct gda_trigger *trigger, gda_request *request)
{
    struct gda_sq *queue = gda_direct_queue(channel);
    struct gda_work works[GDA_SQ_MOST_WORKS], nothing = {0, 0, 0, 0, 0, 0, GDA_MLX5_NOP, 0};
    unsigned opcode = trigger->opcode, count = 0;
    bool copies = GDA_HAS_SOURCE(opcode) && trigger->bytes, apart = false;
    bool signals = opcode == GDA_DO_SIGNAL || opcode == GDA_DO_PUT_SIGNAL;
    uint64_t end = 0, packet[2];
    gda_status status = GDA_OK;

    if (copies || opcode == GDA_DO_ACCUMULATE || opcode == GDA_DO_PACKET) {
        if (!gda_direct_aim(channel->links, queue, trigger, &works[count++], &apart))
            return GDA_PENDING;
        gda_port_add(&queue->counts.bytes, copies ? trigger->bytes : works[0].bytes);
    }
    if (count + signals)
        gda_port_add(&queue->counts.operations, count + signals);
    if (copies)
        status = gda_direct_split(queue, &channel->watch, works, trigger->bytes);
    if (opcode == GDA_DO_PACKET) {
        packet[0] = trigger->bytes << 32 | (uint32_t)trigger->operand;
        packet[1] = trigger->bytes << 32 | trigger->operand >> 32;
        works[0].local = (uintptr_t)packet;
    }
    /* Nothing later would order such a write, so it is read back, and the queue waits for that. */
    if (apart && status == GDA_OK) {
        works[1] = gda_direct_touch(queue, GDA_MLX5_READ, works[0].remote, works[0].remote_key, 0);
        status = gda_sq_submit(queue, &channel->watch, works, 2, GDA_DEFER, &end);
        works[0] = nothing;
        works[0].flags = GDA_MLX5_FENCED;
    }
    if (signals)
        works[count++] = gda_direct_signal(queue, trigger);
    else if (!count)
        works[count++] = opcode >= GDA_DO_FENCE ? gda_direct_landing(queue) : nothing;

    unsigned flags = request ? (unsigned)GDA_RING : GDA_START(trigger->flags);
    if (request)
        works[count - 1].flags |= GDA_MLX5_SIGNALLED;
    if (status == GDA_OK)
        status = gda_sq_submit(queue, &channel->watch, works, count,
                               opcode == GDA_DO_FENCE ? (unsigned)GDA_DEFER : flags, &end);
    if (GDA_UNLIKELY(status != GDA_OK))
        return gda_channel_fault(channel, GDA_IN_RING, status);
    if (opcode == GDA_DO_FENCE || opcode == GDA_DO_ACCUMULATE)
        gda_direct_advance(opcode == GDA_DO_FENCE ? &queue->guard : &queue->added, end);
    if (request) {
        request->ticket = end;
        request->open = true;
    }
    return GDA_OK;
}

/* Has the channel's NIC read this GPU, which only then is sure to show that NIC's writes. */
GDA_OUTLINED gda_status gda_direct_see(const gda_channel *channel)
{
    const struct gda_direct *direct = &channel->links->direct;
    uint64_t end = 0;

    struct gda_sq *queue = direct->queues + gda_direct_queue(channel)->loopback;
    struct gda_work work = gda_direct_landing(queue);
    gda_status status = gda_sq_submit(queue, &channel->watch, &work, 1, 0, &end);
    if (status == GDA_OK)
        status = gda_sq_await(queue, &channel->watch, end, GDA_DEFAULT_TIMEOUT);
    /* Pairs with the NIC's write of the completion, which another thread may have polled. */
    gda_port_fence_acquire();
    /* The signal may have been consumed, so this cannot be left as a harmless expiry. */
    return status == GDA_OK ? GDA_OK : gda_channel_fault(channel, GDA_IN_RING, status);
}

/* Like gda_far_finish. */
GDA_OUTLINED gda_status gda_direct_finish(const gda_channel *channel, uint64_t ticket,
                                          uint64_t timeout, bool once)
{
    struct gda_sq *queue = gda_direct_queue(channel);
    gda_status status = GDA_OK;

    if (!once) {
        status = gda_sq_await(queue, &channel->watch, ticket, timeout);
    } else if (!gda_sq_poll(queue, ticket)) {
        gda_port_drive(channel->watch.hook, true);
        status = gda_pending(channel->watch);
    }
    if (status != GDA_OK || !gda_port_load_near(&queue->got))
        return status;
    /* As in gda_direct_see. */
    gda_port_fence_acquire();
    return channel->links->direct.flushes ? gda_direct_see(channel) : GDA_OK;
}

#endif

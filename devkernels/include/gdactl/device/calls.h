/* The calls of <gdactl/device.h> on the mapped path: the kernel's own loads, stores and atomics. */
#ifndef GDACTL_DEVICE_CALLS_H
#define GDACTL_DEVICE_CALLS_H

#include <gdactl/device/arguments.h>
#include <gdactl/device/packet.h>
#include <gdactl/device/wait.h>

GDA_DEVICE gda_status gda_move(gda_group group, gda_channel channel, struct gda_span to,
                               struct gda_span from, uint64_t bytes, const gda_call *call)
{
    gda_status status = gda_admit(channel, to.valid & from.valid, call);

    gda_sync(group);
    if (GDA_LIKELY(status == GDA_OK)) {
        gda_port_copy(group, to.start, from.start, bytes);
        gda_sync(group);
    }
    return status;
}

/* Follows a sync, so it covers every lane's writes. Pairs with the acquire in gda_poll. */
GDA_DEVICE void gda_send_signal(gda_group group, gda_channel channel, gda_increment increment)
{
    if (group.rank == 0)
        gda_port_add_release(channel.outbox + increment.signal, increment.by);
    gda_sync(group);
}

GDA_DEVICE gda_status gda_put(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call)
{
    return gda_move(group, channel, gda_remote_span(channel, to, bytes),
                    gda_local_span(channel, from, bytes), bytes, call);
}

GDA_DEVICE gda_status gda_get(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call)
{
    return gda_move(group, channel, gda_local_span(channel, to, bytes),
                    gda_remote_span(channel, from, bytes), bytes, call);
}

GDA_DEVICE gda_status gda_signal(gda_group group, gda_channel channel, gda_increment increment,
                                 const gda_call *call)
{
    gda_status status = gda_admit(channel, increment.signal < GDA_SIGNALS, call);

    gda_sync(group);
    if (GDA_LIKELY(status == GDA_OK))
        gda_send_signal(group, channel, increment);
    return status;
}

GDA_DEVICE gda_status gda_put_signal(gda_group group, gda_channel channel, gda_place to,
                                     gda_place from, uint64_t bytes, gda_increment increment,
                                     const gda_call *call)
{
    struct gda_span source = gda_local_span(channel, from, bytes);

    source.valid &= increment.signal < GDA_SIGNALS;
    gda_status status =
        gda_move(group, channel, gda_remote_span(channel, to, bytes), source, bytes, call);
    if (GDA_LIKELY(status == GDA_OK))
        gda_send_signal(group, channel, increment);
    return status;
}

GDA_DEVICE gda_status gda_put_list(gda_group group, gda_channel channel, gda_list list,
                                   gda_increment increment, const gda_call *call)
{
    bool listed = list.entries || !list.count, valid = listed && increment.signal < GDA_SIGNALS;

    gda_sync(group);
    for (uint64_t i = group.rank; listed && valid && i < list.count; i += group.size) {
        gda_entry entry = list.entries[i];
        valid = gda_remote_span(channel, gda_at(list.to, entry.to), entry.bytes).valid &&
                gda_local_span(channel, gda_at(list.from, entry.from), entry.bytes).valid;
    }
    gda_status status = gda_admit(channel, !gda_port_any(group, !valid), call);
    if (status != GDA_OK)
        return status;
    for (uint64_t i = 0; listed && i < list.count; i++) {
        gda_entry entry = list.entries[i];
        gda_port_copy(group, gda_remote_span(channel, gda_at(list.to, entry.to), 0).start,
                      list.from.base + entry.from, entry.bytes);
    }
    gda_sync(group);
    gda_send_signal(group, channel, increment);
    return GDA_OK;
}

GDA_DEVICE gda_status gda_accumulate(gda_group group, gda_channel channel, gda_place to,
                                     int64_t value, const gda_call *call)
{
    struct gda_span word = gda_remote_span(channel, to, 8);
    bool allowed = (to.window.accumulates != 0) & ((uintptr_t)word.start % 8 == 0);
    gda_status status = gda_admit(channel, word.valid & allowed, call);

    gda_sync(group);
    if (GDA_LIKELY(status == GDA_OK) && group.rank == 0)
        gda_port_add((uint64_t *)word.start, (uint64_t)value);
    gda_sync(group);
    return status;
}

/* The loads of the counter pair with the release in gda_send_signal. */
GDA_DEVICE bool gda_poll(gda_channel channel, gda_condition condition)
{
    uint64_t *counter = channel.inbox + condition.signal, *consumed = counter + GDA_SIGNALS;

    if (!condition.consume)
        return gda_port_load_acquire(counter) >= condition.value;
    for (uint64_t used = gda_port_load(consumed);;) {
        uint64_t arrived = gda_port_load_acquire(counter);
        if (arrived < used || arrived - used < condition.value)
            return false;
        uint64_t seen = gda_port_cas(consumed, used, used + condition.value);
        if (seen == used)
            return true;
        used = seen; /* another group consumed first */
    }
}

GDA_DEVICE gda_status gda_wait(gda_group group, gda_channel channel, gda_condition condition,
                               uint64_t timeout)
{
    gda_status status = gda_admit(channel, condition.signal < GDA_SIGNALS, NULL);
    struct gda_spin spin = {0, 0};

    if (group.rank == 0)
        while (status == GDA_OK && !gda_poll(channel, condition))
            status = gda_spin_again(&spin, channel.watch, timeout);
    return gda_agree(group, status);
}

GDA_DEVICE gda_status gda_test(gda_group group, gda_channel channel, gda_condition condition)
{
    gda_status status = gda_admit(channel, condition.signal < GDA_SIGNALS, NULL);

    if (group.rank == 0 && status == GDA_OK && !gda_poll(channel, condition)) {
        uint64_t fault = gda_watch_fault(channel.watch);
        status = fault ? GDA_FAULT_STATUS(fault) : GDA_PENDING;
    }
    return gda_agree(group, status);
}

GDA_DEVICE gda_status gda_fence(gda_group group, gda_channel channel)
{
    gda_sync(group);
    /* Pairs with the acquire of a reader at the target that has seen a later put. */
    if (group.rank == 0)
        gda_port_fence();
    gda_sync(group);
    return channel.status;
}

GDA_DEVICE gda_status gda_flush(gda_group group, gda_channel channel)
{
    return gda_fence(group, channel);
}

GDA_DEVICE gda_status gda_request_test(gda_group group, gda_channel channel, gda_request *request)
{
    gda_status status = gda_flush(group, channel);
    return status == GDA_OK && !request ? GDA_ERR_INVALID : status;
}

GDA_DEVICE gda_status gda_request_wait(gda_group group, gda_channel channel, gda_request *request,
                                       uint64_t timeout)
{
    (void)timeout;
    return gda_request_test(group, channel, request);
}

GDA_DEVICE gda_status gda_barrier(gda_group group, const gda_dev_comm *comm, unsigned index)
{
    gda_sync(group);
    if (comm->layout != GDA_LAYOUT)
        return GDA_ERR_LAYOUT;
    if (index >= GDA_BARRIERS)
        return GDA_ERR_INVALID;

    uint64_t *epoch = comm->control + GDA_EPOCH_AT(index), step = gda_port_load(epoch) + 1;
    gda_status status = gda_agree(group, GDA_FAULT_STATUS(gda_port_load(comm->watch.fault)));
    if (status == GDA_OK) {
        gda_arrive(group, comm, index, step);
        if (group.rank == 0)
            gda_port_store(epoch, step);
        status = gda_agree(group, gda_await(group, comm, GDA_IN_BARRIER, index, step));
    }
    if (GDA_UNLIKELY(status != GDA_OK))
        gda_spread_fault(group, comm);
    return status;
}

GDA_DEVICE void *gda_peer_pointer(gda_channel channel, gda_place place, uint64_t bytes)
{
    struct gda_span span = gda_remote_span(channel, place, bytes);
    return span.valid ? span.start : NULL;
}

GDA_DEVICE gda_status gda_admit_packet(gda_channel channel, struct gda_span span, const void *data,
                                       uint64_t bytes, uint32_t flag)
{
    bool usable = (flag != 0) & (bytes <= UINT64_MAX / 4) & ((data != NULL) | (bytes == 0));
    return gda_admit(channel, usable & span.valid & ((uintptr_t)span.start % 16 == 0), NULL);
}

GDA_DEVICE gda_status gda_packet_put(gda_group group, gda_channel channel, gda_place to,
                                     const void *data, uint64_t bytes, uint32_t flag)
{
    struct gda_span span = gda_remote_span(channel, to, GDA_PACKET_BYTES(bytes));
    gda_status status = gda_admit_packet(channel, span, data, bytes, flag);

    gda_sync(group);
    if (GDA_UNLIKELY(status != GDA_OK))
        return status;
    GDA_NO_UNROLL
    for (uint64_t at = 8 * (uint64_t)group.rank; at < bytes || at == 0; at += 8 * group.size) {
        uint64_t word = bytes ? gda_word_read((const char *)data + at, bytes - at) : 0;
        gda_packet_store((uint64_t *)(span.start + 2 * at), word, flag);
    }
    gda_sync(group);
    return GDA_OK;
}

GDA_DEVICE gda_status gda_packet_wait(gda_group group, gda_channel channel, void *data,
                                      gda_place from, uint64_t bytes, uint32_t flag,
                                      uint64_t timeout)
{
    struct gda_span span = gda_local_span(channel, from, GDA_PACKET_BYTES(bytes));
    gda_status status = gda_admit_packet(channel, span, data, bytes, flag);
    struct gda_spin spin = {0, 0};

    gda_sync(group);
    for (uint64_t at = 8 * (uint64_t)group.rank; status == GDA_OK && (at < bytes || at == 0);) {
        struct gda_pair packet = gda_port_load_pair((const uint64_t *)(span.start + 2 * at));
        if (gda_packet_has(packet, flag)) {
            if (bytes)
                gda_word_write((char *)data + at, bytes - at, gda_packet_data(packet));
            at += 8 * group.size;
        } else {
            status = gda_spin_again(&spin, channel.watch, timeout);
        }
    }
    return gda_agree(group, status);
}

#endif

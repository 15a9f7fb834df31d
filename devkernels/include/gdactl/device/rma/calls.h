/* The calls of <gdactl/device.h>. Each checks its arguments, and on the mapped path goes on with
 * the kernel's own loads, stores and atomics. net.h has the other paths. */
#pragma once

#include <gdactl/device/rma/arguments.h>
#include <gdactl/device/rma/barrier.h>
#include <gdactl/device/rma/packet.h>

GDA_DEVICE bool gda_is_mapped(gda_channel channel, gda_dev_window theirs)
{
    return (channel.path == GDA_PATH_MAPPED) & (theirs.mapped != 0);
}

GDA_DEVICE struct gda_trigger gda_trigger_between(enum gda_opcode opcode, gda_place to,
                                                  gda_place from, uint64_t bytes,
                                                  const gda_call *call)
{
    struct gda_trigger trigger = gda_trigger_of(opcode, call);

    trigger.to = gda_address_of(to);
    trigger.from = gda_address_of(from);
    trigger.bytes = bytes;
    return trigger;
}

/* A put or a get. */
GDA_DEVICE gda_status gda_put_or_get(gda_group group, gda_channel channel, enum gda_opcode opcode,
                                     gda_place to, gda_place from, uint64_t bytes,
                                     const gda_call *call)
{
    gda_place theirs = opcode == GDA_DO_PUT ? to : from, ours = opcode == GDA_DO_PUT ? from : to;
    struct gda_span remote = gda_remote_span(channel, theirs, bytes);
    struct gda_span local = gda_local_span(channel, ours, bytes);
    gda_status status = gda_check_call(group, channel, remote.valid & local.valid, call);

    gda_sync(group);
    if (GDA_LIKELY((status == GDA_OK) & gda_is_mapped(channel, theirs.window))) {
        gda_arch_copy(group, opcode == GDA_DO_PUT ? remote.start : local.start,
                      opcode == GDA_DO_PUT ? local.start : remote.start, bytes);
        gda_sync(group);
    } else if (status == GDA_OK) {
        status = gda_net_call(group, channel, gda_trigger_between(opcode, to, from, bytes, call),
                              gda_falls_back(channel, theirs.window), call);
    }
    return status;
}

/* Follows a sync, so it covers every lane's writes. Pairs with the acquire in gda_poll. */
GDA_DEVICE void gda_signal_member(gda_group group, gda_channel channel, gda_increment increment)
{
    if (group.rank == 0)
        gda_arch_add_release(channel.signals_out + increment.signal, increment.by);
    gda_sync(group);
}

GDA_DEVICE gda_status gda_send_signal(gda_group group, gda_channel channel, gda_increment increment,
                                      const gda_call *call)
{
    if (GDA_LIKELY(channel.path == GDA_PATH_MAPPED)) {
        gda_signal_member(group, channel, increment);
        return GDA_OK;
    }
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_SIGNAL, call);
    trigger.signal = increment.signal;
    trigger.operand = increment.by;
    return gda_net_call(group, channel, trigger, GDA_OWN_PATH, call);
}

GDA_DEVICE gda_status gda_put(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call)
{
    return gda_put_or_get(group, channel, GDA_DO_PUT, to, from, bytes, call);
}

GDA_DEVICE gda_status gda_get(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call)
{
    return gda_put_or_get(group, channel, GDA_DO_GET, to, from, bytes, call);
}

GDA_DEVICE gda_status gda_signal(gda_group group, gda_channel channel, gda_increment increment,
                                 const gda_call *call)
{
    gda_status status =
        gda_check_call(group, channel, increment.signal < channel.signal_count, call);

    gda_sync(group);
    return GDA_LIKELY(status == GDA_OK) ? gda_send_signal(group, channel, increment, call) : status;
}

GDA_DEVICE gda_status gda_put_signal(gda_group group, gda_channel channel, gda_place to,
                                     gda_place from, uint64_t bytes, gda_increment increment,
                                     const gda_call *call)
{
    struct gda_span source = gda_local_span(channel, from, bytes);

    gda_sync(group);
    /* A wait's acquire invalidates L1, so one word is read while the target is looked up. */
    bool has_word =
        GDA_SLOW_LANES & source.valid & (bytes == 8) & ((uintptr_t)source.start % 8 == 0);
    uint64_t word = gda_arch_load_if(source.start, has_word & (group.rank == 0));
    struct gda_pair extent = gda_remote_extent(channel, to.window);
    /* This changes no length. It makes ptxas start both loads before it waits for either. */
    extent.high &= word | UINT64_MAX / 2;
    struct gda_span target =
        gda_span_in(extent, gda_window_fits(channel, to.window), to.offset, bytes);
    gda_status status = gda_check_call(
        group, channel, target.valid & source.valid & (increment.signal < channel.signal_count),
        call);
    if (call) /* its lanes may share the request that they have just cleared */
        gda_sync(group);
    if (GDA_LIKELY((status == GDA_OK) & gda_is_mapped(channel, to.window))) {
        if (!(has_word & ((uintptr_t)target.start % 8 == 0))) {
            gda_arch_copy(group, target.start, source.start, bytes);
            gda_sync(group);
        } else if (group.rank == 0) {
            gda_arch_store((uint64_t *)target.start, word);
        }
        gda_signal_member(group, channel, increment);
    } else if (status == GDA_OK) {
        struct gda_trigger trigger = gda_trigger_between(GDA_DO_PUT_SIGNAL, to, from, bytes, call);
        trigger.signal = increment.signal;
        trigger.operand = increment.by;
        trigger.has_word = has_word;
        trigger.word = word;
        status = gda_net_call(group, channel, trigger, gda_falls_back(channel, to.window), call);
    }
    return status;
}

/* Ends a call in which every lane has posted its share. */
GDA_DEVICE gda_status gda_net_join(gda_group group, gda_channel channel, gda_status status,
                                   bool fallback)
{
    status = gda_group_status(group, status);
    if (!fallback || status != GDA_OK)
        return status;
    return gda_group_status(group, group.rank == 0 ? gda_net_quiet(channel) : GDA_OK);
}

GDA_DEVICE gda_status gda_accumulate(gda_group group, gda_channel channel, gda_place to,
                                     int64_t value, const gda_call *call)
{
    struct gda_span word = gda_remote_span(channel, to, 8);
    bool allowed = (to.window.atomics != GDA_ATOMICS_NONE) & ((uintptr_t)word.start % 8 == 0);
    bool own = gda_is_mapped(channel, to.window) & (to.window.atomics == GDA_ATOMICS_PROCESSORS);
    gda_status status = gda_check_call(group, channel, word.valid & allowed, call);

    gda_sync(group);
    if (GDA_LIKELY((status == GDA_OK) & own)) {
        if (group.rank == 0)
            gda_arch_add((uint64_t *)word.start, (uint64_t)value);
        gda_sync(group);
    } else if (status == GDA_OK) {
        struct gda_trigger trigger = gda_trigger_of(GDA_DO_ACCUMULATE, call);
        trigger.to = gda_address_of(to);
        trigger.operand = (uint64_t)value;
        status = gda_net_call(group, channel, trigger,
                              gda_accumulate_falls_back(channel, to.window), call);
    }
    return status;
}

/* The loads of the counter pair with the release in gda_signal_member or gda_deliver_signal. */
GDA_DEVICE bool gda_poll(gda_channel channel, gda_condition condition)
{
    uint64_t *counter = channel.signals_in + condition.signal,
             *consumed = channel.consumed + condition.signal;

    if (!condition.consume)
        return gda_arch_load_acquire(counter) >= condition.value;
    for (uint64_t used = gda_arch_load(consumed);;) {
        uint64_t arrived = gda_arch_load_acquire(counter);
        if (arrived < used || arrived - used < condition.value)
            return false;
        uint64_t seen = gda_arch_cas(consumed, used, used + condition.value);
        if (seen == used)
            return true;
        used = seen; /* another group consumed first */
    }
}

/* Ends a wait or a test: the data that came before the signal must be visible too. */
GDA_DEVICE gda_status gda_end_wait(gda_group group, gda_channel channel, gda_status status)
{
    if (!gda_left_out(GDA_PATH_DIRECT) && GDA_UNLIKELY(channel.path == GDA_PATH_DIRECT) &&
        group.rank == 0 && status == GDA_OK)
        status = gda_net_flush_gpu(channel);
    return gda_group_status(group, status);
}

GDA_DEVICE gda_status gda_wait(gda_group group, gda_channel channel, gda_condition condition,
                               uint64_t timeout)
{
    gda_status status =
        gda_check_call(group, channel, condition.signal < channel.signal_count, NULL);
    struct gda_spin spin = {0, 0};

    if (group.rank == 0)
        while (status == GDA_OK && !gda_poll(channel, condition))
            status = gda_spin_again(&spin, channel.wait, timeout);
    return gda_end_wait(group, channel, status);
}

GDA_DEVICE gda_status gda_test(gda_group group, gda_channel channel, gda_condition condition)
{
    gda_status status =
        gda_check_call(group, channel, condition.signal < channel.signal_count, NULL);

    if (group.rank == 0 && status == GDA_OK && !gda_poll(channel, condition)) {
        gda_arch_progress(channel.wait.hook, GDA_SEND_AND_RECEIVE);
        status = gda_pending(channel.wait);
    }
    return gda_end_wait(group, channel, status);
}

GDA_DEVICE gda_status gda_fence(gda_group group, gda_channel channel)
{
    gda_status status = gda_check_call(group, channel, true, NULL);

    gda_sync(group);
    if (status == GDA_OK && channel.path != GDA_PATH_MAPPED)
        return gda_net_call(group, channel, gda_trigger_of(GDA_DO_FENCE, NULL), GDA_OWN_PATH, NULL);
    /* Pairs with the acquire of a reader at the target that has seen a later put. */
    if (group.rank == 0)
        gda_arch_fence();
    gda_sync(group);
    return status;
}

GDA_DEVICE gda_status gda_finish(gda_group group, gda_channel channel, const gda_request *request,
                                 uint64_t timeout, enum gda_wait_mode mode)
{
    gda_status status = gda_check_call(group, channel, request != NULL, NULL);

    if (status != GDA_OK || !request)
        return gda_group_status(group, status);
    if (gda_mapped_only() || channel.path == GDA_PATH_MAPPED)
        return gda_fence(group, channel);
    return gda_group_status(
        group, group.rank == 0 ? gda_net_finish(channel, *request, timeout, mode) : GDA_OK);
}

GDA_DEVICE gda_status gda_flush(gda_group group, gda_channel channel)
{
    if (gda_mapped_only() || !gda_group_is_valid(group) ||
        GDA_LIKELY(channel.status != GDA_OK || channel.path == GDA_PATH_MAPPED))
        return gda_fence(group, channel);

    gda_request request = {0, false};
    gda_call call = {0, &request};
    gda_sync(group);
    gda_status status =
        gda_net_call(group, channel, gda_trigger_of(GDA_DO_FLUSH, NULL), GDA_OWN_PATH, &call);
    return status == GDA_OK
               ? gda_finish(group, channel, &request, GDA_DEFAULT_TIMEOUT, GDA_BLOCKING)
               : status;
}

GDA_DEVICE gda_status gda_request_test(gda_group group, gda_channel channel, gda_request *request)
{
    return gda_finish(group, channel, request, GDA_DEFAULT_TIMEOUT, GDA_POLL_ONCE);
}

GDA_DEVICE gda_status gda_request_wait(gda_group group, gda_channel channel, gda_request *request,
                                       uint64_t timeout)
{
    return gda_finish(group, channel, request, timeout, GDA_BLOCKING);
}

GDA_DEVICE gda_status gda_barrier(gda_group group, const gda_dev_comm *comm, unsigned index)
{
    gda_sync(group);
    if (comm->layout != GDA_LAYOUT)
        return GDA_ERR_LAYOUT;
    if (index >= GDA_BARRIERS || !gda_group_is_valid(group))
        return GDA_ERR_INVALID;
    if (gda_barrier_lacks_path(group, comm))
        return GDA_ERR_UNREACHABLE;

    uint64_t *epoch = comm->control + GDA_EPOCH_AT(index), step = gda_arch_load(epoch) + 1;
    gda_status status =
        gda_group_status(group, GDA_FAULT_STATUS(gda_arch_load(comm->wait.abort_flag)));
    bool inter_team = !gda_mapped_only() && comm->connected != comm->members;
    if (status == GDA_OK && inter_team)
        status = gda_group_status(
            group, gda_net_barrier(*comm, group.rank, group.size, index, step, GDA_FLUSH_CHANNELS));
    if (status == GDA_OK) {
        gda_barrier_arrive(group, comm, index, step, GDA_RELEASE);
        if (group.rank == 0)
            gda_arch_store(epoch, step);
        if (inter_team)
            status = gda_net_barrier(*comm, group.rank, group.size, index, step, GDA_CONFIRM);
        if (status == GDA_OK)
            status = gda_barrier_wait(group, comm, GDA_FUNC_BARRIER, index, step);
        status = gda_group_status(group, status);
    }
    if (GDA_UNLIKELY(status != GDA_OK))
        gda_broadcast_fault(group, comm);
    return status;
}

GDA_DEVICE void *gda_peer_pointer(gda_channel channel, gda_place place, uint64_t bytes)
{
    struct gda_span span = gda_remote_span(channel, place, bytes);
    return span.valid && gda_is_mapped(channel, place.window) ? span.start : NULL;
}

GDA_DEVICE gda_status gda_check_call_packet(gda_group group, gda_channel channel,
                                            struct gda_span span, const void *data, uint64_t bytes,
                                            uint32_t flag)
{
    bool usable = (flag != 0) & (bytes <= UINT64_MAX / 4) & ((data != NULL) | (bytes == 0));
    return gda_check_call(group, channel, usable & span.valid & ((uintptr_t)span.start % 16 == 0),
                          NULL);
}

GDA_DEVICE gda_status gda_packet_put(gda_group group, gda_channel channel, gda_place to,
                                     const void *data, uint64_t bytes, uint32_t flag)
{
    struct gda_span span = gda_remote_span(channel, to, GDA_PACKET_BYTES(bytes));
    gda_status status = gda_check_call_packet(group, channel, span, data, bytes, flag);

    gda_sync(group);
    bool mapped = (status == GDA_OK) & gda_is_mapped(channel, to.window);
    /* One whole word gets the shortest code. */
    bool one = GDA_SLOW_LANES & (bytes == 8) & (data != NULL) & ((uintptr_t)data % 8 == 0);
    uint64_t first = one ? *(const gda_any_word *)data : 0;
    if (GDA_LIKELY(mapped & one)) {
        if (group.rank == 0)
            gda_packet_store((uint64_t *)span.start, first, flag);
        gda_sync(group);
        return GDA_OK;
    }
    if (GDA_LIKELY(mapped)) {
        GDA_NO_UNROLL
        for (uint64_t at = 8 * (uint64_t)group.rank; at < bytes || at == 0; at += 8 * group.size) {
            uint64_t word = bytes ? gda_word_read((const char *)data + at, bytes - at) : 0;
            gda_packet_store((uint64_t *)(span.start + 2 * at), word, flag);
        }
        gda_sync(group);
        return GDA_OK;
    }
    if (status != GDA_OK)
        return status;
    if (gda_mapped_only())
        return GDA_ERR_UNREACHABLE;

    bool fallback = gda_falls_back(channel, to.window);
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_PACKET, NULL);
    trigger.bytes = flag;
    GDA_NO_UNROLL
    for (uint64_t at = 8 * (uint64_t)group.rank; status == GDA_OK && (at < bytes || at == 0);
         at += 8 * group.size) {
        trigger.to = gda_address_of(to) + 2 * at;
        trigger.operand = bytes ? gda_word_read((const char *)data + at, bytes - at) : 0;
        /* Each lane's last packet starts them all. */
        trigger.flags = at + 8 * group.size < bytes ? GDA_DEFER : 0;
        status = gda_net_post(channel, trigger, fallback, NULL);
    }
    return gda_net_join(group, channel, status, fallback);
}

GDA_DEVICE gda_status gda_packet_wait(gda_group group, gda_channel channel, void *data,
                                      gda_place from, uint64_t bytes, uint32_t flag,
                                      uint64_t timeout)
{
    struct gda_span span = gda_local_span(channel, from, GDA_PACKET_BYTES(bytes));
    gda_status status = gda_check_call_packet(group, channel, span, data, bytes, flag);
    struct gda_spin spin = {0, 0};

    gda_sync(group);
    for (uint64_t at = 8 * (uint64_t)group.rank; status == GDA_OK && (at < bytes || at == 0);
         at += 8 * group.size) {
        const uint64_t *words = (const uint64_t *)(span.start + 2 * at);
        struct gda_pair packet = gda_packet_poll(words, flag, GDA_SLOW_LANES ? GDA_QUICK_SPINS : 1);
        while (GDA_UNLIKELY(!gda_packet_has(packet, flag)) &&
               (status = gda_spin_again(&spin, channel.wait, timeout)) == GDA_OK)
            packet = gda_arch_load_pair(words);
        if (status == GDA_OK && bytes)
            gda_word_write((char *)data + at, bytes - at, gda_packet_data(packet));
    }
    return gda_group_status(group, status);
}

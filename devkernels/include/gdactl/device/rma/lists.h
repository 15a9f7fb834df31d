/* The calls of <gdactl/device.h> that take several ranges or conditions, which lanes share out. */
#pragma once

#include <gdactl/device/rma/calls.h>

/* The ranges of one call: a list's entries, or else `first` and others at `stride` from it. */
struct gda_copies {
    enum gda_opcode opcode;
    gda_list list;
    bool strided;
    gda_entry first, stride;
};

GDA_DEVICE gda_entry gda_range_at(struct gda_copies ranges, uint64_t i)
{
    gda_entry row = {ranges.first.to + i * ranges.stride.to,
                     ranges.first.from + i * ranges.stride.from, ranges.first.bytes};
    return ranges.strided ? row : ranges.list.entries[i];
}

GDA_DEVICE gda_dev_window gda_their_window(struct gda_copies ranges)
{
    return ranges.opcode == GDA_DO_PUT ? ranges.list.to : ranges.list.from;
}

/* One end of a range: its target, or else its source. */
GDA_DEVICE struct gda_span gda_range_span(gda_channel channel, struct gda_copies ranges,
                                          gda_entry entry, bool target)
{
    gda_place place =
        target ? gda_at(ranges.list.to, entry.to) : gda_at(ranges.list.from, entry.from);
    return target == (ranges.opcode == GDA_DO_PUT) ? gda_remote_span(channel, place, entry.bytes)
                                                   : gda_local_span(channel, place, entry.bytes);
}

GDA_DEVICE bool gda_range_fits(gda_channel channel, struct gda_copies ranges, uint64_t i)
{
    gda_entry entry = gda_range_at(ranges, i);
    return gda_range_span(channel, ranges, entry, true).valid &&
           gda_range_span(channel, ranges, entry, false).valid;
}

GDA_DEVICE bool gda_list_fits(gda_group group, gda_channel channel, struct gda_copies ranges)
{
    bool valid = true;

    gda_sync(group);
    for (uint64_t i = group.rank; valid && i < ranges.list.count; i += group.size)
        valid = ranges.list.entries && gda_range_fits(channel, ranges, i);
    return !gda_arch_any(group, !valid);
}

/* A short row would leave most lanes idle, so a few lanes take each one. */
GDA_DEVICE void gda_copy_ranges(gda_group group, gda_channel channel, struct gda_copies ranges)
{
    gda_group part = group;

    while (ranges.strided && part.size % 2 == 0 && ranges.first.bytes <= UINT64_C(32) * part.size)
        part.size /= 2;
    part.rank = ranges.strided ? group.rank % part.size : group.rank;
    unsigned parts = ranges.strided ? group.size / part.size : 1;
    GDA_NO_UNROLL
    for (uint64_t i = ranges.strided ? group.rank / part.size : 0; i < ranges.list.count;
         i += parts) {
        gda_entry entry = gda_range_at(ranges, i);
        gda_arch_copy(part, gda_range_span(channel, ranges, entry, true).start,
                      gda_range_span(channel, ranges, entry, false).start, entry.bytes);
    }
    gda_sync(group);
}

/* Moves checked ranges. Off the mapped path they are deferred, for the caller's next call to start.
 */
GDA_DEVICE gda_status gda_move_ranges(gda_group group, gda_channel channel,
                                      struct gda_copies ranges)
{
    gda_list list = ranges.list;
    gda_status status = GDA_OK;

    if (gda_is_mapped(channel, gda_their_window(ranges))) {
        gda_copy_ranges(group, channel, ranges);
        return GDA_OK;
    }
    if (gda_mapped_only())
        return list.count ? GDA_ERR_UNREACHABLE : GDA_OK;

    bool fallback = list.count && gda_falls_back(channel, gda_their_window(ranges));
    gda_call deferred = {GDA_DEFER, NULL};
    GDA_NO_UNROLL
    for (uint64_t i = group.rank; status == GDA_OK && i < list.count; i += group.size) {
        gda_entry entry = gda_range_at(ranges, i);
        status =
            gda_net_post(channel,
                         gda_trigger_between(ranges.opcode, gda_at(list.to, entry.to),
                                             gda_at(list.from, entry.from), entry.bytes, &deferred),
                         fallback, NULL);
    }
    return gda_net_join(group, channel, status, fallback);
}

/* For a call with no signal. Off the mapped path, its last range carries the call's options. */
GDA_DEVICE gda_status gda_start_ranges(gda_group group, gda_channel channel,
                                       struct gda_copies ranges, const gda_call *call)
{
    bool posts = !gda_mapped_only() && channel.path != GDA_PATH_MAPPED;
    bool has_last = posts && ranges.list.count;

    ranges.list.count -= has_last;
    gda_status status = gda_move_ranges(group, channel, ranges);
    if (!posts || status != GDA_OK)
        return status;
    struct gda_trigger last = gda_trigger_of(GDA_DO_FLUSH, NULL); /* starts earlier calls too */
    if (has_last) {
        gda_entry entry = gda_range_at(ranges, ranges.list.count);
        last = gda_trigger_between(ranges.opcode, gda_at(ranges.list.to, entry.to),
                                   gda_at(ranges.list.from, entry.from), entry.bytes, call);
    }
    return gda_net_call(group, channel, last, GDA_OWN_PATH, call);
}

GDA_DEVICE gda_status gda_put_list(gda_group group, gda_channel channel, gda_list list,
                                   gda_increment increment, const gda_call *call)
{
    struct gda_copies ranges = {GDA_DO_PUT, list, false, {0, 0, 0}, {0, 0, 0}};
    bool valid = gda_list_fits(group, channel, ranges);
    gda_status status =
        gda_check_call(group, channel, valid && increment.signal < channel.signal_count, call);

    if (status == GDA_OK)
        status = gda_move_ranges(group, channel, ranges);
    return status == GDA_OK ? gda_send_signal(group, channel, increment, call) : status;
}

GDA_DEVICE gda_status gda_get_list(gda_group group, gda_channel channel, gda_list list,
                                   const gda_call *call)
{
    struct gda_copies ranges = {GDA_DO_GET, list, false, {0, 0, 0}, {0, 0, 0}};
    gda_status status = gda_check_call(group, channel, gda_list_fits(group, channel, ranges), call);

    return status == GDA_OK ? gda_start_ranges(group, channel, ranges, call) : status;
}

GDA_DEVICE gda_status gda_put_strided(gda_group group, gda_channel channel, gda_rows rows,
                                      const gda_call *call)
{
    struct gda_copies ranges = {GDA_DO_PUT,
                                {rows.to.window, rows.from.window, NULL, rows.count},
                                true,
                                {rows.to.offset, rows.from.offset, rows.bytes},
                                {rows.to_stride, rows.from_stride, 0}};
    uint64_t last = rows.count - 1;
    /* Far beyond any window, and far short of an overflow. A GPU divides slowly. */
    bool near = (float)last * (float)(rows.to_stride | rows.from_stride) < 1e17F;
    bool valid = !rows.count ||
                 (near && (!last || rows.to_stride >= rows.bytes) &&
                  gda_range_fits(channel, ranges, 0) && gda_range_fits(channel, ranges, last));
    gda_status status = gda_check_call(group, channel, valid, call);

    ranges.list.count = rows.bytes ? rows.count : 0;
    gda_sync(group);
    return status == GDA_OK ? gda_start_ranges(group, channel, ranges, call) : status;
}

/* Gives every lane the least of their values, none of which is above `most`. */
GDA_DEVICE unsigned gda_group_least(gda_group group, unsigned value, unsigned most)
{
    unsigned least = 0;

    if (group.size == 1)
        return value;
    GDA_NO_UNROLL
    for (unsigned bit = 1U << 31; bit; bit >>= 1)
        if (bit <= most && !gda_arch_any(group, value < (least | bit)))
            least |= bit;
    return least;
}

/* Whether a test may succeed or fail. It orders nothing, and consumes nothing. */
GDA_DEVICE bool gda_worth_testing(const gda_dev_comm *comm, gda_wait_entry entry)
{
    gda_channel channel = gda_channel_to(comm, entry.peer, entry.channel);
    gda_condition condition = entry.condition;

    if (channel.status != GDA_OK)
        return true;
    uint64_t used = condition.consume ? gda_arch_load(channel.consumed + condition.signal) : 0;
    uint64_t arrived = gda_arch_load(channel.signals_in + condition.signal);
    return arrived >= used && arrived - used >= condition.value;
}

GDA_DEVICE gda_status gda_wait_any(gda_group group, const gda_dev_comm *comm,
                                   const gda_wait_entry *entries, unsigned count, unsigned *which,
                                   uint64_t timeout)
{
    gda_status status =
        entries && count && which && gda_group_is_valid(group) ? GDA_OK : GDA_ERR_INVALID;
    struct gda_spin spin = {0, 0};

    gda_sync(group);
    if (status != GDA_OK)
        return status;
    for (unsigned i = group.rank; status == GDA_OK && i < count; i += group.size)
        status = gda_check_call(group, gda_channel_to(comm, entries[i].peer, entries[i].channel),
                                entries[i].condition.signal < GDA_SIGNALS, NULL);
    while ((status = gda_group_status(group, status)) == GDA_OK) {
        unsigned first = group.rank;
        while (first < count && !gda_worth_testing(comm, entries[first]))
            first += group.size;
        if (gda_arch_any(group, first < count)) {
            first = gda_group_least(group, first < count ? first : count, count);
            gda_wait_entry entry = entries[first];
            status =
                gda_test(group, gda_channel_to(comm, entry.peer, entry.channel), entry.condition);
            if (status != GDA_PENDING) { /* or another group has consumed it */
                *which = first;
                break;
            }
            status = GDA_OK;
        }
        if (group.rank != 0)
            continue;
        /* The peers take turns, each for long enough that the wait notices if it has gone. */
        unsigned turn = (unsigned)(spin.spins / GDA_SPINS_PER_CHECK / GDA_CHECKS_PER_RECORD / 2);
        status =
            gda_spin_again(&spin, gda_wait_for(comm->wait, entries[turn % count].peer), timeout);
    }
    return status;
}

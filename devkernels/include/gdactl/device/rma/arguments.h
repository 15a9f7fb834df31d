/* Builds the small structs of <gdactl/device.h>, and checks them. */
#pragma once

GDA_DEVICE gda_channel gda_channel_to(const gda_dev_comm *comm, int peer, unsigned index)
{
    gda_channel channel = {GDA_OK,        peer, GDA_PATH_NONE, index, 0,         GDA_SIGNALS,
                           comm->control, NULL, NULL,          NULL,  comm->net, comm->wait};

    channel.wait.awaited = (uint32_t)peer + 1;
    if (comm->layout != GDA_LAYOUT) {
        channel.status = GDA_ERR_LAYOUT;
    } else if (peer < 0 || peer >= comm->size || index >= comm->channels) {
        channel.status = GDA_ERR_INVALID;
    } else {
        struct gda_pair entry = gda_load_entry(comm->peers, peer);
        uint64_t *words = (uint64_t *)entry.low;
        channel.path = (uint16_t)(entry.high >> 32);
        channel.first_endpoint = (uint32_t)entry.high * comm->channels;
        channel.consumed = comm->control + GDA_CONSUMED_AT(comm->members, comm->channels,
                                                           channel.first_endpoint + index);
        if (GDA_LIKELY(channel.path == GDA_PATH_MAPPED)) {
            channel.signals_out =
                words + GDA_SIGNALS_AT(comm->members, comm->channels, comm->member, index);
            channel.signals_in =
                comm->control +
                GDA_SIGNALS_AT(comm->members, comm->channels, (uint32_t)(entry.high >> 48), index);
        } else if (words && !gda_mapped_only() && !gda_left_out(channel.path)) {
            channel.signals_in = words + index * GDA_NET_SIGNALS;
        } else {
            channel.status = GDA_ERR_UNREACHABLE;
        }
    }
    return channel;
}

/* The same channel, with the collectives' signals too. */
GDA_DEVICE gda_channel gda_channel_private(gda_channel channel)
{
    channel.signal_count = GDA_ALL_SIGNALS;
    return channel;
}

GDA_DEVICE gda_place gda_at(gda_dev_window window, uint64_t offset)
{
    gda_place place = {window, offset};
    return place;
}

/* Checked bytes of a window. Checks pick values and do not branch, so they lift out of loops. */
struct gda_span {
    char *start;
    bool valid;
};

GDA_DEVICE bool gda_window_fits(gda_channel channel, gda_dev_window window)
{
    return (channel.status == GDA_OK) & (window.layout == GDA_LAYOUT) &
           (window.owner == channel.owner);
}

GDA_DEVICE struct gda_span gda_span_in(struct gda_pair extent, bool fits, uint64_t offset,
                                       uint64_t bytes)
{
    struct gda_span span = {(char *)(extent.low + offset), (bool)(fits & (offset <= extent.high) &
                                                                  (bytes <= extent.high - offset))};
    return span;
}

GDA_DEVICE struct gda_span gda_local_span(gda_channel channel, gda_place place, uint64_t bytes)
{
    struct gda_pair extent = {(uintptr_t)place.window.base, place.window.bytes};
    return gda_span_in(extent, gda_window_fits(channel, place.window), place.offset, bytes);
}

GDA_DEVICE struct gda_pair gda_remote_extent(gda_channel channel, gda_dev_window window)
{
    return gda_arch_load_const(window.extents, channel.peer, gda_window_fits(channel, window));
}

GDA_DEVICE struct gda_span gda_remote_span(gda_channel channel, gda_place place, uint64_t bytes)
{
    return gda_span_in(gda_remote_extent(channel, place.window),
                       gda_window_fits(channel, place.window), place.offset, bytes);
}

/* Decides whether a call goes ahead. */
GDA_DEVICE gda_status gda_check_call(gda_group group, gda_channel channel, bool valid,
                                     const gda_call *call)
{
    /* The channel may come from a file that was compiled with more paths. */
    if (gda_left_out(channel.path))
        return GDA_ERR_UNREACHABLE;
    valid &= gda_group_is_valid(group);
    if (call)
        valid &= call->flags <= GDA_RING;
    if (GDA_UNLIKELY(!(valid & (channel.status == GDA_OK))))
        return channel.status == GDA_OK ? GDA_ERR_INVALID : channel.status;
    /* On the mapped path a call has been carried out when it returns. */
    if (call && call->request) {
        call->request->ticket = 0;
        call->request->open = false;
    }
    return GDA_OK;
}

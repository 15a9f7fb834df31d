/*
 * A pipe's small buffered sends within the team, which travel as packets and so need no fence and
 * no signal. They take in turn the cells that lie before block 0's ring. A cell holds a header of
 * one word and then the packets, whose flag counts such sends. Private.
 */
#pragma once

#include <gdactl/device/rma/packet.h>

#define GDA_PIPE_PACKETS (GDA_PIPE_PACKET_BYTES / 8)
/* That a lane has in flight. */
#define GDA_PIPE_LANE_PACKETS 8U

/* Runs a statement for the packets of a batch that fall to this lane. */
#define GDA_EACH_PIPE_PACKET(i, unit, group, first)                                                \
    GDA_UNROLL                                                                                     \
    for (uint32_t i = 0, unit = (first) + (group).rank; (i) < GDA_PIPE_LANE_PACKETS;               \
         (i)++, (unit) += (group).size)

GDA_DEVICE uint64_t *gda_pipe_packet_cell(const struct gda_pipe *pipe)
{
    return (uint64_t *)(pipe->ring - GDA_PIPE_PACKET_AREA +
                        pipe->packet_sends % GDA_PIPE_CELLS * GDA_PIPE_PACKET_CELL);
}

GDA_DEVICE uint64_t *gda_pipe_packet(const struct gda_pipe *pipe, uint32_t unit)
{
    return gda_pipe_packet_cell(pipe) + (GDA_PIPE_HEAD / 8 + 2 * unit);
}

GDA_DEVICE uint64_t gda_pipe_packet_header(const struct gda_pipe *pipe)
{
    return pipe->header.number << 20 | pipe->header.count << 4 | pipe->header.type;
}

/* The header of the packets that have come for this transfer, or 0. A receiver that expects none
 * looks too, since its sender may disagree. */
GDA_DEVICE uint64_t gda_pipe_find_packets(const struct gda_pipe *pipe)
{
    if (!pipe->receive || !pipe->signals_out || pipe->block || pipe->cursor.moved)
        return 0;
    uint64_t word = gda_arch_load(gda_pipe_packet_cell(pipe));
    return (word ^ pipe->header.number << 20) >> 20 ? 0 : word;
}

GDA_DEVICE struct gda_pipe_header gda_pipe_header_of(uint64_t packet_header)
{
    struct gda_pipe_header header = {(packet_header & 0xfffff) >> 4,
                                     (uint32_t)packet_header & 15,
                                     1,
                                     0,
                                     0,
                                     true,
                                     packet_header >> 20,
                                     0,
                                     0};
    return header;
}

GDA_DEVICE void gda_pipe_put_packets(gda_group group, const struct gda_pipe *pipe)
{
    uint32_t bytes = (uint32_t)pipe->bytes, flag = pipe->packet_sends + 1;
    bool aligned = ((uintptr_t)pipe->data | bytes) % 8 == 0;

    GDA_NO_UNROLL
    for (uint32_t first = 0; 8 * first < bytes; first += GDA_PIPE_LANE_PACKETS * group.size) {
        uint64_t words[GDA_PIPE_LANE_PACKETS];
        GDA_EACH_PIPE_PACKET (i, unit, group, first)
            words[i] = gda_arch_load_if(pipe->data + 8 * unit, (8 * unit < bytes) & aligned);
        if (GDA_UNLIKELY(!aligned)) {
            GDA_EACH_PIPE_PACKET (i, unit, group, first)
                if (8 * unit < bytes)
                    words[i] = gda_read_unaligned(pipe->data + 8 * unit, bytes - 8 * unit);
        }
        GDA_EACH_PIPE_PACKET (i, unit, group, first)
            if (8 * unit < bytes)
                gda_packet_store(gda_pipe_packet(pipe, unit), words[i], flag);
    }
    if (group.rank != 0)
        return;
    gda_arch_store(gda_pipe_packet_cell(pipe), gda_pipe_packet_header(pipe));
    /* Each send also renews one packet, so that none keeps its flag until that comes again. */
    uint32_t renewed = flag / GDA_PIPE_CELLS % GDA_PIPE_PACKETS;
    if (8 * renewed >= bytes)
        gda_packet_store(gda_pipe_packet(pipe, renewed), 0, flag);
}

/* Says whether this lane found the header and its own packets within `polls` tries. It may have
 * written some of them either way. */
GDA_DEVICE bool gda_pipe_get_packets(gda_group group, const struct gda_pipe *pipe, unsigned polls)
{
    uint32_t bytes = (uint32_t)pipe->bytes, flag = pipe->packet_sends + 1, first = 0;
    bool aligned = ((uintptr_t)pipe->data | bytes) % 8 == 0;
    struct gda_pair packets[GDA_PIPE_LANE_PACKETS];

    GDA_EACH_PIPE_PACKET (i, unit, group, 0)
        packets[i].low = packets[i].high = (uint64_t)flag << 32;
    GDA_NO_UNROLL
    do {
        bool late;
        GDA_NO_UNROLL
        do {
            uint64_t header = gda_arch_load(gda_pipe_packet_cell(pipe));
            GDA_EACH_PIPE_PACKET (i, unit, group, first)
                if (8 * unit < bytes)
                    packets[i] = gda_arch_load_pair(gda_pipe_packet(pipe, unit));
            late = header != gda_pipe_packet_header(pipe);
            GDA_EACH_PIPE_PACKET (i, unit, group, first)
                late |= !gda_packet_has(packets[i], flag);
        } while (late && --polls);
        if (late)
            return false;
        if (GDA_LIKELY(aligned)) {
            GDA_EACH_PIPE_PACKET (i, unit, group, first)
                if (8 * unit < bytes)
                    *(gda_any_word *)(pipe->data + 8 * unit) = gda_packet_data(packets[i]);
        } else {
            GDA_EACH_PIPE_PACKET (i, unit, group, first)
                if (8 * unit < bytes)
                    gda_write_unaligned(pipe->data + 8 * unit, bytes - 8 * unit,
                                        gda_packet_data(packets[i]));
        }
        first += GDA_PIPE_LANE_PACKETS * group.size;
    } while (8 * first < bytes);
    return true;
}

/* Makes the copy of a transfer that is due, whose packets are at least on their way if it is a
 * receive. The pipe comes as a copy, so that the caller's can stay in registers. */
GDA_OUTLINED gda_status gda_pipe_move_packets(gda_group group, const gda_dev_pipes *pipes,
                                              struct gda_pipe pipe)
{
    struct gda_spin spin = {0, 0};
    gda_status status = GDA_OK;

    if (!pipe.receive)
        gda_pipe_put_packets(group, &pipe);
    GDA_NO_UNROLL
    while (pipe.receive && status == GDA_OK && !gda_pipe_get_packets(group, &pipe, 1))
        status =
            gda_spin_again(&spin, gda_wait_for(pipes->comm.wait, pipe.peer), GDA_DEFAULT_TIMEOUT);
    return gda_group_status(group, status);
}

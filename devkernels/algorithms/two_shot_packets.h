/*
 * Two-shot by packets: collectives of middling size in a single team, with no fence or barrier.
 *
 * The first trip scatters the slices to their owners, and the second spreads what the owners have
 * made of them. A collective that needs only one trip writes its output in place of the second.
 * Each member has a run of lanes, which send to it and receive from it a few packets each.
 */
#pragma once

#include "devkernels/primitives/call.h"

/* What one lane does. A unit is 8 bytes of the block's share of a slice. */
struct gda_packet_lane {
    int32_t member;
    uint32_t unit;  /* its first; the others follow a run's width apart */
    uint32_t at;    /* of that unit in a slice */
    uint32_t bytes; /* that the block has of the member's slice, from there on */
};

GDA_DEVICE uint32_t gda_share_bytes(const struct gda_packets_call *call, unsigned block, int member)
{
    return gda_slice_share(call->trips, member, 8 * block * call->units, 8 * call->units);
}

GDA_DEVICE struct gda_packet_lane gda_packet_lane_of(const struct gda_packets_call *call,
                                                     unsigned block, uint32_t index)
{
    uint32_t member = index >> call->width_bits, unit = index - (member << call->width_bits);
    uint32_t share = gda_share_bytes(call, block, (int)member);
    struct gda_packet_lane lane = {(int32_t)member, unit, 8 * (block * call->units + unit),
                                   share > 8 * unit ? share - 8 * unit : 0};
    return lane;
}

/* A GPU's block has a lane for each index. */
#define GDA_EACH_PACKET_LANE(index, call, state)                                                   \
    GDA_NO_UNROLL                                                                                  \
    for (uint32_t index = (state)->group.rank;                                                     \
         (index) < (uint32_t)(call)->common.comm.members << (call)->width_bits;                    \
         (index) += (state)->group.size)

/* The lane's packets, and how many bytes after its first each is in a slice. */
#define GDA_EACH_PACKET(i)                                                                         \
    GDA_UNROLL                                                                                     \
    for (uint32_t i = 0; (i) < GDA_LANE_PACKETS; (i)++)
#define GDA_PACKET_AT(call, i) ((i) * 8 << (call)->width_bits)

GDA_DEVICE void gda_packets_write(const struct gda_packets_call *call, uint32_t at, uint32_t left,
                                  uint64_t word)
{
    if (GDA_LIKELY(call->aligned))
        *(gda_any_word *)(call->common.recv + at) = word;
    else
        gda_write_unaligned(call->common.recv + at, left, word);
}

GDA_DEVICE uint64_t *gda_packets_to(const struct gda_call_state *state, int member)
{
    const gda_dev_comm *comm = &state->call->comm;
    return gda_packet_buffer(state, gda_member_of(comm, member).control, comm->member);
}

/* The signature opens the call, with the scalar behind it. */
GDA_DEVICE void gda_packets_scatter(const struct gda_packets_call *call,
                                    const struct gda_call_state *state, struct gda_packet_lane lane)
{
    const char *from = call->common.send + (lane.member * call->trips.send_stride + lane.at);
    uint32_t bytes = gda_is_among(call->trips.destinations, lane.member) ? lane.bytes : 0;
    uint64_t words[GDA_LANE_PACKETS];

    GDA_EACH_PACKET (i)
        words[i] = gda_arch_load_if(from + GDA_PACKET_AT(call, i),
                                    (GDA_PACKET_AT(call, i) < bytes) & call->aligned);
    uint64_t *buffer = gda_packets_to(state, lane.member);
    if (GDA_UNLIKELY(!call->aligned)) {
        GDA_EACH_PACKET (i)
            if (GDA_PACKET_AT(call, i) < bytes)
                words[i] = gda_read_unaligned(from + GDA_PACKET_AT(call, i),
                                              bytes - GDA_PACKET_AT(call, i));
    }
    GDA_EACH_PACKET (i)
        if (GDA_PACKET_AT(call, i) < bytes)
            gda_packet_store(buffer + (2 * (call->lead + lane.unit) + GDA_PACKET_AT(call, i) / 4),
                             words[i], gda_packet_flag(state));
    if (lane.unit == 0)
        gda_packet_store(buffer, call->common.signature, gda_packet_flag(state));
    if (GDA_UNLIKELY(call->common.op == GDA_PREMUL_SUM) && lane.unit == 0)
        gda_packet_store(buffer + 2, gda_own_scalar(&call->common), gda_packet_flag(state));
}

struct gda_awaited {
    uint64_t word;
    gda_status status;
};

/* The wait that can fail, for a packet that is late or a signature that differs. */
GDA_OUTLINED struct gda_awaited gda_packet_await(const struct gda_common *call, unsigned block,
                                                 uint64_t sequence, int member, uint32_t slot)
{
    struct gda_call_state state = {call, gda_block(), block, sequence, 0, 0};
    struct gda_awaited awaited = {0, GDA_OK};

    awaited.status = gda_packets_receive(&state, member, slot, 1, &awaited.word);
    return awaited;
}

/* Waits for `bytes` of a member's packets from `slot` on, and for its signature if `opens`. */
GDA_DEVICE gda_status gda_packets_poll(const struct gda_packets_call *call,
                                       const struct gda_call_state *state, int member,
                                       uint32_t slot, uint32_t bytes, bool opens, uint64_t *words)
{
    const struct gda_common *common = &call->common;
    const uint64_t *buffer = gda_packet_buffer(state, common->comm.control, member);
    uint32_t flag = gda_packet_flag(state);
    struct gda_pair present = {(uint64_t)flag << 32 | (uint32_t)common->signature,
                               (uint64_t)flag << 32 | common->signature >> 32};
    struct gda_pair packets[GDA_LANE_PACKETS], signature = present;

    GDA_EACH_PACKET (i)
        packets[i] = present;
    GDA_NO_UNROLL
    for (unsigned polls = 1;; polls++) {
        if (opens)
            signature = gda_arch_load_pair(buffer);
        GDA_EACH_PACKET (i)
            if (GDA_PACKET_AT(call, i) < bytes)
                packets[i] = gda_arch_load_pair(buffer + (2 * slot + GDA_PACKET_AT(call, i) / 4));
        bool unsigned_yet = (signature.low != present.low) | (signature.high != present.high);
        unsigned late = 0;
        GDA_EACH_PACKET (i)
            late |= (unsigned)!gda_packet_has(packets[i], flag) << i;
        if (!late & !unsigned_yet)
            break;
        if (GDA_LIKELY(polls < GDA_QUICK_SPINS))
            continue;
        uint32_t first = (uint32_t)__builtin_popcount((late & -late) - 1);
        gda_status status = gda_packet_await(common, state->block, state->sequence, member,
                                             unsigned_yet ? 0 : slot + (first << call->width_bits))
                                .status;
        if (status != GDA_OK)
            return status;
    }
    GDA_EACH_PACKET (i)
        words[i] = gda_packet_data(packets[i]);
    return GDA_OK;
}

GDA_DEVICE void gda_packets_output(const struct gda_packets_call *call, struct gda_packet_lane lane,
                                   uint32_t bytes, const uint64_t *words)
{
    GDA_EACH_PACKET (i)
        if (GDA_PACKET_AT(call, i) < bytes)
            gda_packets_write(
                call, lane.member * call->trips.recv_stride + lane.at + GDA_PACKET_AT(call, i),
                bytes - GDA_PACKET_AT(call, i), words[i]);
}

/* Receives the first trip: into shared memory if this rank is to make something of it. */
GDA_DEVICE gda_status gda_packets_collect(const struct gda_packets_call *call,
                                          const struct gda_call_state *state,
                                          struct gda_packet_lane lane, uint32_t own_bytes)
{
    uint32_t bytes = gda_is_among(call->trips.sources, lane.member) && own_bytes > 8 * lane.unit
                         ? own_bytes - 8 * lane.unit
                         : 0;
    uint64_t *kept = gda_smem()->packets + (lane.member * call->units + lane.unit);
    uint64_t words[GDA_LANE_PACKETS];
    gda_status status = gda_packets_poll(call, state, lane.member, call->lead + lane.unit, bytes,
                                         lane.unit == 0, words);

    if (GDA_UNLIKELY(status != GDA_OK))
        return status;
    if (!call->trips.two_trips && !call->trips.reduces) {
        gda_packets_output(call, lane, bytes, words);
        return GDA_OK;
    }
    GDA_EACH_PACKET (i)
        if (GDA_PACKET_AT(call, i) < bytes)
            kept[GDA_PACKET_AT(call, i) / 8] = words[i];
    if (GDA_LIKELY(call->common.op != GDA_PREMUL_SUM) || lane.unit != 0)
        return GDA_OK;
    struct gda_awaited scalar =
        gda_packet_await(&call->common, state->block, state->sequence, lane.member, 1);
    gda_smem()->scalars[lane.member] = scalar.word;
    return scalar.status;
}

GDA_DEVICE uint64_t gda_unit_reduce(const struct gda_packets_call *call, uint32_t unit,
                                    gda_type type, unsigned op)
{
    const struct gda_smem *smem = gda_smem();
    int members = call->common.comm.members;
    struct gda_partial partial;

    gda_partial_start(type, op, &partial);
    GDA_NO_UNROLL
    for (int member = 0; member < members; member++) {
#define GDA_REDUCE(op)                                                                             \
    gda_partial_reduce(type, op, &partial, smem->packets[member * call->units + unit],             \
                       (op) == GDA_PREMUL_SUM ? gda_widen(type, smem->scalars[member]) : 0)
        GDA_WITH_CONSTANT_OP(op, GDA_REDUCE);
#undef GDA_REDUCE
    }
    return gda_partial_finish(type, &partial, call->common.op == GDA_AVG ? members : 0);
}

/* The same for a common sum, with several loads in flight. */
GDA_DEVICE uint64_t gda_unit_sum(const struct gda_packets_call *call, uint32_t unit, gda_type type)
{
    const uint64_t *words = gda_smem()->packets + unit;
    int members = call->common.comm.members;
    struct gda_partial partial;

    gda_partial_start(type, GDA_SUM, &partial);
    GDA_NO_UNROLL
    for (int first = 0; first < members; first += 4) {
        GDA_UNROLL
        for (int member = first; member < first + 4; member++) {
            /* Negative zeros leave a sum as it is. */
            uint64_t zeros = type == GDA_FLOAT32 ? 0x8000000080000000U : 0x8000800080008000U;
            gda_partial_reduce(type, GDA_SUM, &partial,
                               member < members ? words[member * call->units] : zeros, 0);
        }
    }
    return gda_partial_finish(type, &partial, call->common.op == GDA_AVG ? members : 0);
}

GDA_OUTLINED uint64_t gda_unit_reduce_any(const struct gda_packets_call *call, uint32_t unit)
{
    switch (call->common.type) {
#define GDA_CASE(type)                                                                             \
    case type: return gda_unit_reduce(call, unit, type, call->common.op);
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    default: return 0;
    }
}

/* What an owner makes of one unit: the reduction, or a broadcast's one word. */
GDA_DEVICE uint64_t gda_unit_result(const struct gda_packets_call *call, uint32_t unit)
{
    gda_type type = (gda_type)call->common.type;

    if (!call->trips.reduces)
        return gda_smem()->packets[call->trips.sources.first * call->units + unit];
    if (!gda_is_common_sum(type, call->common.op))
        return gda_unit_reduce_any(call, unit);
    if (type == GDA_FLOAT32)
        return gda_unit_sum(call, unit, GDA_FLOAT32);
    return type == GDA_BFLOAT16 ? gda_unit_sum(call, unit, GDA_BFLOAT16)
                                : gda_unit_sum(call, unit, GDA_FLOAT16);
}

/* Where there are lanes to spare, several work out one result, and each sends it to a part of the
 * receivers. That needs no sync. */
GDA_DEVICE void gda_packets_own(const struct gda_packets_call *call,
                                const struct gda_call_state *state, uint32_t index,
                                uint32_t own_bytes)
{
    uint32_t part = index >> call->unit_bits, unit = index - (part << call->unit_bits);
    uint32_t end = (uint32_t)call->receivers.first + call->receivers.count;

    if (8 * unit >= own_bytes)
        return;
    uint64_t result = gda_unit_result(call, unit);
    if (!call->trips.two_trips)
        gda_packets_write(call, 8 * (state->block * call->units + unit), own_bytes - 8 * unit,
                          result);
    GDA_NO_UNROLL
    for (uint32_t member = call->receivers.first + part; member < end; member += call->parts)
        gda_packet_store(gda_packets_to(state, (int)member) + 2 * (call->lead + call->units + unit),
                         result, gda_packet_flag(state));
}

GDA_DEVICE gda_status gda_packets_gather(const struct gda_packets_call *call,
                                         const struct gda_call_state *state,
                                         struct gda_packet_lane lane)
{
    uint64_t words[GDA_LANE_PACKETS];
    gda_status status = gda_packets_poll(
        call, state, lane.member, call->lead + call->units + lane.unit, lane.bytes, false, words);

    if (GDA_LIKELY(status == GDA_OK))
        gda_packets_output(call, lane, lane.bytes, words);
    return status;
}

GDA_DEVICE gda_status gda_two_shot_packets_run(const struct gda_packets_call *call,
                                               struct gda_call_state *state)
{
    const struct gda_common *common = &call->common;
    *state = gda_call_begin(common, state->block);
    uint32_t own_bytes = gda_share_bytes(call, state->block, common->comm.member);

    GDA_EACH_PACKET_LANE (index, call, state)
        gda_packets_scatter(call, state, gda_packet_lane_of(call, state->block, index));
    gda_call_report_start(state);
    /* In place, a root or a gatherer writes back its own input. */
    gda_sync_before_rewrite(state->group);

    gda_status status = GDA_FAULT_STATUS(state->fault);
    GDA_EACH_PACKET_LANE (index, call, state)
        if (status == GDA_OK)
            status = gda_packets_collect(call, state, gda_packet_lane_of(call, state->block, index),
                                         own_bytes);
    status = gda_group_status(state->group, status);
    if (status != GDA_OK)
        return status;
    GDA_EACH_ENTRY (index, (int)(call->parts << call->unit_bits))
        gda_packets_own(call, state, (uint32_t)index, own_bytes);
    if (!gda_is_among(call->receivers, common->comm.member))
        return GDA_OK;
    GDA_EACH_PACKET_LANE (index, call, state)
        if (status == GDA_OK)
            status = gda_packets_gather(call, state, gda_packet_lane_of(call, state->block, index));
    return gda_group_status(state->group, status);
}

GDA_COLLECTIVE(gda_two_shot_packets, struct gda_packets_call, gda_two_shot_packets_run)

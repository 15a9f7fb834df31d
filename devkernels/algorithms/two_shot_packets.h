/*
 * Two-shot by packets: collectives of middling size in a single team, with no fence or barrier. A
 * lane takes the same 8 bytes of every member's slice, and keeps several members' loads in flight.
 *
 * The first trip scatters the slices to their owners, and the second spreads what the owners have
 * made of them. A collective that needs only one trip writes its output in place of the second.
 */
#pragma once

#include "devkernels/primitives/call.h"

#define GDA_PACKET_BATCH 8

/* The first member of each batch of a range. */
#define GDA_EACH_BATCH(member, range)                                                              \
    GDA_NO_UNROLL                                                                                  \
    for (int member = (range).first; (member) < (range).first + (range).count;                     \
         (member) += GDA_PACKET_BATCH)

#define GDA_EACH_IN_BATCH(i)                                                                       \
    GDA_UNROLL                                                                                     \
    for (int i = 0; (i) < GDA_PACKET_BATCH; (i)++)

/* One lane's 8 bytes of every slice. */
struct gda_unit {
    uint32_t at;   /* in a slice */
    uint32_t slot; /* of its packet in a buffer, on the first trip */
};

/* The bytes of a member's slice from `at` on. The last slices of two trips may be short. */
GDA_DEVICE uint32_t gda_slice_left(const struct gda_packets_call *call, int member, uint32_t at)
{
    uint32_t start = (uint32_t)member * call->bytes + at;
    return at >= call->bytes || start >= call->total ? 0
           : call->total - start < call->bytes - at  ? call->total - start
                                                     : call->bytes - at;
}

/* How many of a batch there are, and have bytes at `at`. Those come first. */
GDA_DEVICE int gda_batch_size(const struct gda_packets_call *call, struct gda_member_range range,
                              int first, uint32_t at)
{
    int end = range.first + range.count, with_bytes = call->whole_slices + (at < call->last_bytes);

    end = with_bytes < end ? with_bytes : end;
    return end - first;
}

GDA_OUTLINED uint64_t gda_read_unaligned(const char *from, uint32_t left)
{
    return gda_word_read(from, left);
}

GDA_OUTLINED void gda_write_unaligned(char *to, uint32_t left, uint64_t word)
{
    gda_word_write(to, left, word);
}

GDA_DEVICE void gda_packets_write(const struct gda_packets_call *call, int member, uint32_t at,
                                  uint64_t word)
{
    char *to = call->common.recv + (member * call->recv_stride + at);

    if (GDA_LIKELY(call->aligned))
        *(gda_any_word *)to = word;
    else
        gda_write_unaligned(to, gda_slice_left(call, member, at), word);
}

GDA_DEVICE void gda_packet_send(const struct gda_call_state *state, int member, uint32_t slot,
                                uint64_t word)
{
    const gda_dev_comm *comm = &state->call->comm;

    gda_packet_store(gda_packet_buffer(state, gda_member_of(comm, member).control, comm->member) +
                         2 * slot,
                     word, gda_packet_flag(state));
}

GDA_DEVICE void gda_packets_scatter(const struct gda_packets_call *call,
                                    const struct gda_call_state *state, struct gda_unit unit)
{
    GDA_EACH_BATCH (first, call->destinations) {
        int count = gda_batch_size(call, call->destinations, first, unit.at);
        const char *from = call->common.send + (first * call->send_stride + unit.at);
        uint64_t words[GDA_PACKET_BATCH];
        GDA_EACH_IN_BATCH (i)
            words[i] = gda_arch_load_if(from + i * call->send_stride, i < count && call->aligned);
        GDA_EACH_IN_BATCH (i)
            if (GDA_UNLIKELY(!call->aligned) && i < count)
                words[i] = gda_read_unaligned(from + i * call->send_stride,
                                              gda_slice_left(call, first + i, unit.at));
        GDA_EACH_IN_BATCH (i)
            if (i < count)
                gda_packet_send(state, first + i, unit.slot, words[i]);
    }
}

GDA_OUTLINED gda_status gda_packet_await(const struct gda_common *call, unsigned block,
                                         uint64_t sequence, int member, uint32_t slot)
{
    struct gda_call_state state = {call, gda_block(), block, sequence, 0, 0};
    uint64_t word;

    return gda_packets_receive(&state, member, slot, 1, &word);
}

/* Waits for one packet from each of a batch of members. */
GDA_DEVICE gda_status gda_packets_poll(const struct gda_call_state *state, int first, int count,
                                       uint32_t slot, uint64_t *words)
{
    const struct gda_common *call = state->call;
    const uint64_t *packet = gda_packet_buffer(state, call->comm.control, first) + 2 * slot;
    uint32_t flag = gda_packet_flag(state);

    GDA_NO_UNROLL
    for (unsigned polls = 1;; polls++) {
        struct gda_pair packets[GDA_PACKET_BATCH] = {{0, 0}};
        unsigned late = 0;
        GDA_EACH_IN_BATCH (i)
            if (i < count)
                packets[i] = gda_arch_load_pair(packet + i * call->buffer_words);
        GDA_EACH_IN_BATCH (i) {
            late |= (unsigned)(i < count && !gda_packet_has(packets[i], flag)) << i;
            words[i] = gda_packet_data(packets[i]);
        }
        if (!late)
            return GDA_OK;
        if (polls < GDA_QUICK_SPINS)
            continue;
        gda_status status = gda_packet_await(call, state->block, state->sequence,
                                             first + __builtin_popcount((late & -late) - 1), slot);
        if (status != GDA_OK)
            return status;
    }
}

/* Copies the unit from each source to the output. */
GDA_DEVICE gda_status gda_packets_gather(const struct gda_packets_call *call,
                                         const struct gda_call_state *state,
                                         struct gda_member_range sources, struct gda_unit unit)
{
    GDA_EACH_BATCH (first, sources) {
        int count = gda_batch_size(call, sources, first, unit.at);
        uint64_t words[GDA_PACKET_BATCH];
        gda_status status = gda_packets_poll(state, first, count, unit.slot, words);
        if (status != GDA_OK)
            return status;
        GDA_EACH_IN_BATCH (i)
            if (i < count)
                gda_packets_write(call, first + i, unit.at, words[i]);
    }
    return GDA_OK;
}

/* Adds a batch to a reduction, and returns the result if that was the last. */
GDA_DEVICE uint64_t gda_words_reduce(gda_type type, const struct gda_common *call, int first,
                                     uint64_t *words, struct gda_partial *partial)
{
    int members = call->comm.members, count = members - first;

    if (first == 0)
        gda_partial_start(type, call->op, partial);
    if (gda_is_common_sum(type, call->op)) {
        GDA_EACH_IN_BATCH (i)
            if (i < count)
                gda_partial_reduce(type, GDA_SUM, partial, words[i], 0);
    } else {
        GDA_NO_UNROLL
        for (int member = first; member < members && member < first + GDA_PACKET_BATCH; member++) {
#define GDA_REDUCE(op)                                                                             \
    gda_partial_reduce(type, op, partial, words[0],                                                \
                       (op) == GDA_PREMUL_SUM ? gda_widen(type, gda_smem()->packets[member]) : 0)
            GDA_WITH_CONSTANT_OP(call->op, GDA_REDUCE);
#undef GDA_REDUCE
            /* Registers cannot be indexed. */
            GDA_EACH_IN_BATCH (i)
                words[i] = words[(i + 1) % GDA_PACKET_BATCH];
        }
    }
    return count > GDA_PACKET_BATCH
               ? 0
               : gda_partial_finish(type, partial, call->op == GDA_AVG ? members : 0);
}

/* What an owner makes of the first trip: the reduction, or a broadcast's one word. */
GDA_DEVICE gda_status gda_packets_own(const struct gda_packets_call *call,
                                      const struct gda_call_state *state, struct gda_unit unit,
                                      uint64_t *result)
{
    struct gda_partial partial = {{0}};

    GDA_EACH_BATCH (first, call->sources) {
        uint64_t words[GDA_PACKET_BATCH];
        gda_status status = gda_packets_poll(
            state, first, call->sources.first + call->sources.count - first, unit.slot, words);
        if (status != GDA_OK)
            return status;
        *result = words[0];
        switch (call->reduces ? call->common.type : GDA_TYPES) {
#define GDA_CASE(type)                                                                             \
    case type: *result = gda_words_reduce(type, &call->common, first, words, &partial); break;
            GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
        default: break;
        }
    }
    return GDA_OK;
}

/* The signature opens the call, with the scalar behind it. */
GDA_DEVICE gda_status gda_packets_await_signatures(const struct gda_call_state *state)
{
    const struct gda_common *call = state->call;
    gda_status status = GDA_FAULT_STATUS(state->fault);

    GDA_EACH_HEADER (member, &call->comm) {
        uint64_t words[2] = {0, 0};
        if (status == GDA_OK)
            status = gda_packets_receive(state, member, 0, 2, words);
        gda_smem()->packets[member] = words[1];
    }
    return call->op == GDA_PREMUL_SUM ? gda_group_status(state->group, status) : status;
}

#define GDA_EACH_UNIT(unit, call, state)                                                           \
    GDA_NO_UNROLL                                                                                  \
    for (struct gda_unit unit = {8 * ((state)->block * (call)->units + (state)->group.rank),       \
                                 (call)->lead + (state)->group.rank};                              \
         (unit).slot < (call)->lead + (call)->units && (unit).at < (call)->bytes;                  \
         (unit).at += 8 * (state)->group.size, (unit).slot += (state)->group.size)

GDA_DEVICE gda_status gda_two_shot_packets_run(const struct gda_packets_call *call,
                                               struct gda_call_state *state)
{
    const struct gda_common *common = &call->common;
    *state = gda_call_begin(common, state->block);
    bool owns = call->two_trips || call->reduces;

    GDA_EACH_UNIT (unit, call, state)
        gda_packets_scatter(call, state, unit);
    GDA_EACH_HEADER (member, &common->comm) {
        gda_packet_send(state, member, 0, common->signature);
        gda_packet_send(state, member, 1, gda_own_scalar(common));
    }
    gda_call_report_start(state);

    gda_status status = gda_packets_await_signatures(state);
    GDA_EACH_UNIT (unit, call, state) {
        uint64_t result = 0;
        if (status != GDA_OK || !owns || !gda_slice_left(call, common->comm.member, unit.at))
            break;
        status = gda_packets_own(call, state, unit, &result);
        if (status == GDA_OK && !call->two_trips)
            gda_packets_write(call, 0, unit.at, result);
        GDA_EACH_BATCH (first, call->receivers)
            GDA_EACH_IN_BATCH (i)
                if (status == GDA_OK && first + i < call->receivers.first + call->receivers.count)
                    gda_packet_send(state, first + i, unit.slot + call->units, result);
    }
    GDA_EACH_UNIT (unit, call, state) {
        struct gda_unit last = {unit.at, unit.slot + (call->two_trips ? call->units : 0)};
        if (status == GDA_OK)
            status = gda_packets_gather(call, state, call->gathered, last);
    }
    return gda_group_status(state->group, status);
}

GDA_COLLECTIVE(gda_two_shot_packets, struct gda_packets_call, gda_two_shot_packets_run)

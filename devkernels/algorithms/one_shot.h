/* One-shot: any small collective of a single team, pushed as packets, with no fence or barrier. */
#pragma once

#include "devkernels/primitives/call.h"

/* One packet to a member, and the one in the same place from it. Each is one lane's work. */
struct gda_item {
    int32_t member;
    uint32_t slot; /* the signature, perhaps the scalar, and then data */
    uint32_t at;
};

/* `lead` is the call's, which a short sum knows to be 1. */
GDA_DEVICE struct gda_item gda_item_of(const struct gda_one_shot_call *call, uint32_t lead,
                                       unsigned block, uint32_t index)
{
    uint32_t member = index * call->reciprocal >> GDA_RECIPROCAL_BITS;
    uint32_t slot = index - member * call->width;
    struct gda_item item = {(int32_t)member, slot,
                            8 * block * (call->width - lead) + 8 * (slot - lead)};
    return item;
}

GDA_DEVICE bool gda_item_travels(const struct gda_one_shot_call *call, struct gda_item item,
                                 struct gda_member_range run)
{
    return (item.slot < call->lead) | ((item.at < call->bytes) & gda_is_among(run, item.member));
}

struct gda_outgoing {
    uint64_t *control; /* NULL when there is nothing to send */
    uint64_t word;
    uint32_t slot;
};

GDA_DEVICE struct gda_outgoing gda_one_shot_fetch(const struct gda_one_shot_call *call,
                                                  unsigned block, uint32_t index)
{
    const struct gda_common *common = &call->common;
    struct gda_item item = gda_item_of(call, call->lead, block, index);
    struct gda_outgoing outgoing = {NULL, common->signature, item.slot};

    if (item.member >= common->comm.members || !gda_item_travels(call, item, call->destinations))
        return outgoing;
    outgoing.control = gda_member_of(&common->comm, item.member).control;
    if (item.slot >= call->lead)
        outgoing.word = gda_word_read(common->send + (item.member * call->send_stride + item.at),
                                      call->bytes - item.at);
    else if (GDA_UNLIKELY(item.slot))
        outgoing.word = gda_own_scalar(common);
    return outgoing;
}

GDA_DEVICE gda_status gda_one_shot_receive(const struct gda_one_shot_call *call,
                                           const struct gda_call_state *state, uint32_t index)
{
    struct gda_item item = gda_item_of(call, call->lead, state->block, index);
    uint64_t word = 0;

    if (!gda_item_travels(call, item, call->sources))
        return GDA_OK;
    gda_status status = gda_packets_receive(state, item.member, item.slot, 1, &word);
    if (call->reduces)
        gda_smem()->packets[index] = word;
    else if (status == GDA_OK && item.slot >= call->lead)
        gda_word_write(call->common.recv + (item.member * call->recv_stride + item.at),
                       call->bytes - item.at, word);
    return status;
}

/* One element a lane. */
GDA_DEVICE void gda_one_shot_reduce(const struct gda_one_shot_call *call, unsigned block,
                                    gda_type type, unsigned op)
{
    const uint64_t *packets = gda_smem()->packets;
    uint32_t bytes = 8 * (call->width - call->lead), start = block * bytes;
    int members = call->common.comm.members;

    GDA_NO_UNROLL
    for (uint32_t at = gda_block().rank * GDA_SIZE_OF(type); at < bytes && start + at < call->bytes;
         at += gda_block().size * GDA_SIZE_OF(type)) {
        uint64_t value = gda_identity(type, op);
        GDA_NO_UNROLL
        for (int member = 0; member < members; member++) {
            const uint64_t *buffer = packets + member * call->width;
            uint64_t element = gda_element_load(type, (const char *)(buffer + call->lead) + at, 0);
            value = gda_reduce_element(type, op, value, gda_widen(type, element),
                                       op == GDA_PREMUL_SUM ? gda_widen(type, buffer[1]) : 0);
        }
        if (op == GDA_AVG)
            value = gda_average(type, value, members);
        gda_element_store(type, call->common.recv + (start + at), 0, gda_narrow(type, value));
    }
}

GDA_DEVICE gda_status gda_one_shot_run(const struct gda_one_shot_call *call,
                                       struct gda_call_state *state)
{
    const struct gda_common *common = &call->common;
    *state = gda_call_begin(common, state->block);
    uint32_t items = (uint32_t)common->comm.members * call->width;
    gda_group group = state->group;

    /* The first fetch comes before any use of the state, so that their loads overlap. */
    struct gda_outgoing next = gda_one_shot_fetch(call, state->block, group.rank);
    GDA_NO_UNROLL
    for (uint32_t index = group.rank;; next = gda_one_shot_fetch(call, state->block, index)) {
        if (next.control)
            gda_packet_store(gda_packet_buffer(state, next.control, common->comm.member) +
                                 2 * next.slot,
                             next.word, gda_packet_flag(state));
        index += group.size;
        if (GDA_LIKELY(index >= items))
            break;
    }
    gda_call_report_start(state);
    /* In place, a root or a gatherer writes back its own input. */
    gda_sync_before_rewrite(group);

    gda_status status = GDA_FAULT_STATUS(state->fault);
    GDA_NO_UNROLL
    for (uint32_t index = group.rank; status == GDA_OK && index < items; index += group.size)
        status = gda_one_shot_receive(call, state, index);
    status = gda_group_status(group, status);
    if (status != GDA_OK || !call->reduces)
        return status;

    if (GDA_LIKELY(common->op == GDA_SUM && common->type == GDA_FLOAT32)) {
        gda_one_shot_reduce(call, state->block, GDA_FLOAT32, GDA_SUM);
        return GDA_OK;
    }
    switch (common->type) {
#define GDA_CASE(type)                                                                             \
    case type: gda_one_shot_reduce(call, state->block, type, common->op); break;
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    default: break;
    }
    return GDA_OK;
}

GDA_COLLECTIVE(gda_one_shot, struct gda_one_shot_call, gda_one_shot_run)

/* What a short sum leaves to the general code. */
GDA_OUTLINED gda_status gda_sum_receive_late(const struct gda_one_shot_call *call, unsigned block,
                                             uint64_t sequence, uint64_t fault, uint32_t index)
{
    struct gda_call_state state = {&call->common, gda_block(), block, sequence, 0, fault};
    return fault ? GDA_FAULT_STATUS(fault) : gda_one_shot_receive(call, &state, index);
}

GDA_OUTLINED void gda_sum_end_rarely(const struct gda_common *call, unsigned block,
                                     uint64_t sequence, uint64_t barriers, gda_status status)
{
    struct gda_call_state state = {call, gda_block(), block, sequence, barriers, 0};

    if (gda_group_status(state.group, status) != GDA_OK || gda_call_end(&state) != GDA_OK)
        gda_broadcast_fault(state.group, &call->comm);
}

/* A GPU's block has a lane for each packet of a short sum, and so needs no loop. */
#define GDA_EACH_SUM_ITEM(index, call)                                                             \
    for (uint32_t index = gda_block().rank,                                                        \
                  end = GDA_SLOW_LANES ? (index) + 1                                               \
                                       : (call)->width * (uint32_t)(call)->common.comm.members;    \
         GDA_SLOW_LANES ? (index) != end : (index) < end;                                          \
         (index) += GDA_SLOW_LANES ? 1 : gda_block().size)

GDA_DEVICE bool gda_sum_item_travels(const struct gda_one_shot_call *call, struct gda_item item)
{
    return ((uint32_t)item.member < (uint32_t)call->common.comm.members) &
           ((item.slot == 0) | (item.at < call->bytes));
}

GDA_DEVICE void gda_sum_send(const struct gda_one_shot_call *call,
                             const struct gda_call_state *state, uint32_t index)
{
    const struct gda_common *common = &call->common;
    struct gda_item item = gda_item_of(call, 1, state->block, index);
    bool live = gda_sum_item_travels(call, item);
    uint64_t *control = (uint64_t *)gda_arch_load_const(common->comm.team, item.member, live).low;
    uint64_t word = common->signature;

    if (live & (item.slot != 0))
        word = gda_element_load(
            GDA_UINT64, common->send + ((uint32_t)item.member * call->send_stride + item.at), 0);
    if (live)
        gda_packet_store(gda_packet_buffer(state, control, common->comm.member) + 2 * item.slot,
                         word, gda_packet_flag(state));
}

GDA_DEVICE gda_status gda_sum_receive(const struct gda_one_shot_call *call,
                                      const struct gda_call_state *state, uint32_t index)
{
    const struct gda_common *common = &call->common;
    struct gda_item item = gda_item_of(call, 1, state->block, index);
    uint32_t flag = gda_packet_flag(state);

    if (!gda_sum_item_travels(call, item))
        return GDA_OK;
    struct gda_pair packet =
        gda_packet_poll(gda_packet_buffer(state, common->comm.control, item.member) + 2 * item.slot,
                        flag, GDA_QUICK_SPINS);
    gda_smem()->packets[index] = gda_packet_data(packet);
    bool late = !gda_packet_has(packet, flag),
         differs = gda_packet_data(packet) != common->signature;
    return GDA_UNLIKELY(late | (state->fault != 0) | ((item.slot == 0) & differs))
               ? gda_sum_receive_late(call, state->block, state->sequence, state->fault, index)
               : GDA_OK;
}

/* The same call for an all-reduce or a reduce-scatter that sums whole, aligned packets. One warp's
 * instructions are most of such a call's time, and this has a third of them. Its packets are those
 * of the general kernel, so each rank may choose for itself. */
GDA_DEVICE void gda_short_sum(const struct gda_one_shot_call *call, unsigned block, gda_type type)
{
    const struct gda_common *common = &call->common;
    struct gda_call_state state = gda_call_begin(common, block);
    gda_status status = GDA_OK;

    GDA_EACH_SUM_ITEM (index, call)
        gda_sum_send(call, &state, index);
    gda_call_report_start(&state);
    GDA_EACH_SUM_ITEM (index, call)
        if (status == GDA_OK)
            status = gda_sum_receive(call, &state, index);

    bool failed = gda_arch_any(state.group, status != GDA_OK);
    if (GDA_LIKELY(!failed))
        gda_one_shot_reduce(call, block, type, GDA_SUM);
    if (GDA_UNLIKELY(failed || gda_call_clears_packets(&state)))
        gda_sum_end_rarely(common, block, state.sequence, state.barriers, status);
    else
        gda_call_close(&state);
}

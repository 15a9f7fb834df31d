/* Any small collective of a single team, pushed as packets: one trip, with no fence or barrier. */
#ifndef DEVKERNELS_SMALL_H
#define DEVKERNELS_SMALL_H

#include "devkernels/collectives/round.h"

/* One packet to a member, and the one in the same place from it. Each is one lane's work. */
struct gda_item {
    int32_t member;
    uint32_t slot; /* the signature, perhaps the scalar, and then data */
    uint32_t at;
};

GDA_DEVICE uint32_t gda_small_start(const struct gda_small_call *call)
{
    return 8 * gda_block_index() * (call->width - call->lead);
}

GDA_DEVICE struct gda_item gda_item_of(const struct gda_small_call *call, uint32_t index)
{
    uint32_t member = index * call->reciprocal >> GDA_RECIPROCAL_BITS;
    uint32_t slot = index - member * call->width;
    struct gda_item item = {(int32_t)member, slot, gda_small_start(call) + 8 * (slot - call->lead)};
    return item;
}

GDA_DEVICE bool gda_item_travels(const struct gda_small_call *call, struct gda_item item, int from,
                                 int to)
{
    int only_from = call->common.only_from, only_to = call->common.only_to;

    return (item.slot < call->lead) |
           ((item.at < call->bytes) & ((only_from < 0) | (only_from == from)) &
            ((only_to < 0) | (only_to == to)));
}

GDA_DEVICE void gda_small_send(const struct gda_small_call *call, const struct gda_round *round,
                               uint32_t index)
{
    const struct gda_common *common = &call->common;
    struct gda_item item = gda_item_of(call, index);
    uint64_t *control = gda_member_of(&common->comm, item.member).control;
    uint64_t word = common->signature;

    if (!gda_item_travels(call, item, common->comm.member, item.member))
        return;
    if (item.slot >= call->lead)
        word = gda_word_read(common->send + (item.member * call->send_stride + item.at),
                             call->bytes - item.at);
    else if (item.slot)
        word = gda_own_scalar(common);
    gda_packet_store(gda_round_box(round, control, common->comm.member) + 2 * item.slot, word,
                     gda_round_flag(round));
}

GDA_DEVICE gda_status gda_small_take(const struct gda_small_call *call,
                                     const struct gda_round *round, uint32_t index)
{
    struct gda_item item = gda_item_of(call, index);
    uint64_t word;

    if (!gda_item_travels(call, item, item.member, call->common.comm.member))
        return GDA_OK;
    gda_status status = gda_round_take(round, item.member, item.slot, 1, &word);
    if (call->folds)
        gda_port_desk()->packets[index] = word;
    else if (status == GDA_OK && item.slot >= call->lead)
        gda_word_write(call->common.recv + (item.member * call->recv_stride + item.at),
                       call->bytes - item.at, word);
    return status;
}

/* One element a lane. */
GDA_DEVICE void gda_small_fold(const struct gda_small_call *call, gda_type type, unsigned op)
{
    const uint64_t *packets = gda_port_desk()->packets;
    uint32_t start = gda_small_start(call), bytes = 8 * (call->width - call->lead);
    int members = call->common.comm.members;

    GDA_NO_UNROLL
    for (uint32_t at = gda_block().rank * GDA_SIZE_OF(type); at < bytes && start + at < call->bytes;
         at += gda_block().size * GDA_SIZE_OF(type)) {
        uint64_t value = gda_identity(type, op);
        GDA_NO_UNROLL
        for (int member = 0; member < members; member++) {
            const uint64_t *box = packets + member * call->width;
            uint64_t element = gda_element_load(type, (const char *)(box + call->lead) + at, 0);
            value = gda_fold(type, op, value, gda_widen(type, element),
                             op == GDA_PREMUL_SUM ? gda_widen(type, box[1]) : 0);
        }
        if (op == GDA_AVG)
            value = gda_average(type, value, members);
        gda_element_store(type, call->common.recv + (start + at), 0, gda_narrow(type, value));
    }
}

GDA_DEVICE gda_status gda_small_round(const struct gda_small_call *call, struct gda_round *round)
{
    const struct gda_common *common = &call->common;
    uint32_t items = (uint32_t)common->comm.members * call->width;
    gda_group group = round->group;

    GDA_NO_UNROLL
    for (uint32_t index = group.rank; index < items; index += group.size)
        gda_small_send(call, round, index);
    gda_round_report(round, common->lengthy);
    /* In place, a root or a gatherer writes back the very bytes that other lanes read. That harms
     * nothing, but is a race in C. */
    if (!GDA_GPU)
        gda_sync(group);

    gda_status status = GDA_FAULT_STATUS(round->fault);
    GDA_NO_UNROLL
    for (uint32_t index = group.rank; status == GDA_OK && index < items; index += group.size)
        status = gda_small_take(call, round, index);
    status = gda_agree(group, status);
    if (status != GDA_OK || !call->folds ||
        (common->only_to >= 0 && common->only_to != common->comm.member))
        return status;

    /* Fetching instructions is much of the latency, so the usual case gets a short path. */
    if (GDA_LIKELY(common->op == GDA_SUM && common->type == GDA_FLOAT32)) {
        gda_small_fold(call, GDA_FLOAT32, GDA_SUM);
        return GDA_OK;
    }
    switch (common->type) {
#define GDA_CASE(type)                                                                             \
    case type: gda_small_fold(call, type, common->op); break;
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    default: break;
    }
    return GDA_OK;
}

GDA_COLLECTIVE_KERNEL(collective_small, struct gda_small_call, gda_small_round)

#endif

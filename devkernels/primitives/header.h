/* The header exchange that opens a large collective. A header says where a member's buffers are,
 * or that they go through the staging. */
#pragma once

#include "devkernels/primitives/call.h"

/* Only starts its load, so that several take one trip. */
GDA_DEVICE uint64_t gda_serial_now(struct gda_peer_pointers pointers)
{
    return pointers.serial ? gda_arch_load(pointers.views - 1) : 0;
}

/* What the group is to use of a buffer's pointers in this call, given their gda_serial_now. */
GDA_DEVICE struct gda_peer_pointers
gda_pointers_at(gda_group group, struct gda_peer_pointers pointers, uint64_t serial)
{
    struct gda_peer_pointers staged = {NULL, 0, 0};

    if (!pointers.serial)
        return pointers;
    /* Pairs with the host's writing of the serial after the views. */
    gda_observe(pointers.views - 1);
    return gda_arch_any(group, serial != pointers.serial) ? staged : pointers;
}

GDA_DEVICE struct gda_peer_pointers gda_pointers_now(struct gda_peer_pointers pointers)
{
    return gda_pointers_at(gda_block(), pointers, gda_serial_now(pointers));
}

GDA_DEVICE bool gda_has_pointers(struct gda_peer_pointers pointers)
{
    return pointers.views || pointers.offset;
}

GDA_DEVICE uint64_t gda_pointer_at(struct gda_peer_pointers pointers, int member)
{
    return (pointers.views ? pointers.views[member] : 0) + pointers.offset;
}

/* Where a block's staging starts in a member's control words. */
GDA_DEVICE char *gda_block_staging(const struct gda_large_call *call, unsigned block,
                                   uint64_t *control)
{
    return (char *)control + call->staging.intra_at + block * call->staging.intra_bytes;
}

/* The release of the headers, which pairs with the acquire in gda_header_receive. It is slow on a
 * GPU, so it comes as soon as the block has staged its input, and not at all where the end of the
 * last kernel has done its work. */
GDA_DEVICE void gda_header_release(const struct gda_common *call, struct gda_peer_pointers send)
{
    if (!(GDA_KERNEL_END_RELEASES && call->skips_release && gda_has_pointers(send)) &&
        gda_block().size - gda_block().rank <= (unsigned)call->comm.members)
        gda_prepare_publish();
}

/* Lists a member's header, and comes between gda_header_release and gda_header_exchange. */
GDA_DEVICE void gda_header_list(const struct gda_call_state *state, int member,
                                struct gda_header header)
{
    const gda_dev_comm *comm = &state->call->comm;
    struct gda_smem *smem = gda_smem();

    smem->large.controls[member] = gda_member_of(comm, member).control;
    smem->large.headers[member] = header;
}

/* To the member with these control words, from a lane that has made gda_header_release. */
GDA_DEVICE void gda_header_send(const struct gda_call_state *state, uint64_t *control,
                                uint64_t count, struct gda_header header)
{
    uint64_t *buffer = gda_packet_buffer(state, control, state->call->comm.member);
    uint64_t signature = state->call->signature;
    uint32_t flag = gda_packet_flag(state);

    gda_publish(buffer, (uint64_t)flag << 32 | (uint32_t)signature);
    gda_arch_store(buffer + 1, (uint64_t)flag << 32 | signature >> 32);
    gda_packet_store(buffer + 2, count, flag);
    gda_packet_store(buffer + 4, header.send, flag);
    gda_packet_store(buffer + 6, header.recv, flag);
    gda_packet_store(buffer + 8, header.scalar, flag);
}

GDA_DEVICE gda_status gda_header_receive(const struct gda_call_state *state, int member,
                                         uint64_t count, struct gda_header *header)
{
    const gda_dev_comm *comm = &state->call->comm;
    uint64_t words[GDA_HEADER_PACKETS];
    gda_status status = gda_packets_receive(state, member, 0, GDA_HEADER_PACKETS, words);

    if (GDA_UNLIKELY(status == GDA_OK && words[1] != count))
        status =
            gda_raise_mismatch(state->call, gda_member_of(comm, member).rank, GDA_MISMATCH_COUNT);
    /* Pairs with the release of the header, or the end of the kernels before it. */
    gda_observe(gda_packet_buffer(state, comm->control, member));
    header->send = words[2];
    header->recv = words[3];
    header->scalar = words[4];
    return status;
}

/* Sends the headers, and leaves the members' own in shared memory. It is also a barrier. */
GDA_DEVICE gda_status gda_header_exchange(const struct gda_large_call *call,
                                          const struct gda_call_state *state)
{
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_smem *smem = gda_smem();

    gda_sync(state->group);
    GDA_EACH_HEADER (member, comm)
        gda_header_send(state, smem->large.controls[member], call->count,
                        smem->large.headers[member]);
    gda_call_report_start(state);

    gda_status status = GDA_FAULT_STATUS(state->fault);
    GDA_EACH_HEADER (member, comm)
        if (status == GDA_OK)
            status = gda_header_receive(state, member, call->count, smem->large.headers + member);
    return gda_group_status(state->group, status);
}

/* Tells each member where this rank's input and output are. */
GDA_DEVICE gda_status gda_buffers_exchange(const struct gda_large_call *call,
                                           const struct gda_call_state *state,
                                           struct gda_peer_pointers send,
                                           struct gda_peer_pointers recv)
{
    gda_header_release(&call->common, send);
    GDA_EACH_ENTRY (member, call->common.comm.members) {
        struct gda_header header;
        header.send = gda_pointer_at(send, member);
        header.recv = gda_pointer_at(recv, member);
        header.scalar = gda_own_scalar(&call->common);
        gda_header_list(state, member, header);
    }
    return gda_header_exchange(call, state);
}

struct gda_mapped {
    bool all_inputs, any_input, all_outputs;
};

/* What the members' headers say. Each warp works it out, which spares the block a sync. */
GDA_DEVICE struct gda_mapped gda_members_mapped(const struct gda_common *call)
{
    const struct gda_header *headers = gda_smem()->large.headers;
    bool staged_input = false, mapped_input = false, staged_output = false;
    gda_group warp = gda_warp();

    GDA_EACH_MEMBER (member, warp, &call->comm) {
        staged_input |= !headers[member].send;
        mapped_input |= headers[member].send != 0;
        staged_output |= !headers[member].recv;
    }
    struct gda_mapped mapped = {!gda_arch_any(warp, staged_input), gda_arch_any(warp, mapped_input),
                                !gda_arch_any(warp, staged_output)};
    return mapped;
}

/* The header exchange that opens a large collective, and its staging. A header says where a
 * member's buffers are. If a single team has them all in windows, the grid works on them with no
 * copy. Otherwise each block takes its chunks of every slice through its own staging, a step at a
 * time. */
#pragma once

#include "devkernels/primitives/call.h"

/* Makes one copy for each rank. `list` is a statement that lists the copy for `rank` as `entry`. */
#define GDA_COPY_FOR_EACH_RANK(call, partition, list)                                              \
    GDA_NO_UNROLL                                                                                  \
    for (int batch = 0; batch < (call)->common.comm.size; batch += GDA_MAX_TEAM) {                 \
        int entries = (int)gda_min((uint64_t)((call)->common.comm.size - batch), GDA_MAX_TEAM);    \
        GDA_EACH_ENTRY (entry, entries) {                                                          \
            int rank = batch + entry;                                                              \
            list;                                                                                  \
        }                                                                                          \
        gda_block_copy(entries, partition);                                                        \
    }

GDA_DEVICE uint64_t gda_pointer_at(struct gda_peer_pointers pointers, int member)
{
    return (pointers.views ? pointers.views[member] : 0) + pointers.offset;
}

/* Where this block's staging starts in a member's control words. */
GDA_DEVICE char *gda_staged_result(const struct gda_large_call *call, int member)
{
    return (char *)gda_member_of(&call->common.comm, member).control + call->staging.intra_at +
           gda_block_index() * call->staging.intra_bytes;
}

GDA_DEVICE char *gda_staged_input(const struct gda_large_call *call, int member, int rank)
{
    return gda_staged_result(call, member) + (uint64_t)(rank + 1) * call->staging.chunk;
}

/* Headers are sent by the last lanes, while the first ones fetch what goes in them. */
#define GDA_EACH_HEADER(member, comm)                                                              \
    GDA_NO_UNROLL                                                                                  \
    for (int member = (int)(gda_block().size - 1 - gda_block().rank); (member) < (comm)->members;  \
         (member) += (int)gda_block().size)

/* The release of the headers, which pairs with the acquire in gda_header_exchange. It is slow on a
 * GPU, so it comes as soon as the block has staged its input, and not at all where the end of the
 * last kernel has done its work. */
GDA_DEVICE void gda_header_release(const struct gda_large_call *call)
{
    if (!(GDA_KERNEL_END_RELEASES && call->common.skips_release) &&
        gda_block().size - gda_block().rank <= (unsigned)call->common.comm.members)
        gda_prepare_publish();
}

/* Lists a member's header, and comes between gda_header_release and gda_header_exchange. */
GDA_DEVICE void gda_header_list(const struct gda_call_state *state, int member,
                                struct gda_header header)
{
    const gda_dev_comm *comm = &state->call->comm;
    struct gda_smem *smem = gda_smem();

    smem->large.header_buffers[member] =
        gda_packet_buffer(state, gda_member_of(comm, member).control, comm->member);
    smem->large.headers[member] = header;
    if (member == 0)
        smem->large.header_flag = gda_packet_flag(state);
}

/* Sends the headers, and leaves the members' own in shared memory. It is also a barrier. */
GDA_DEVICE gda_status gda_header_exchange(const struct gda_large_call *call,
                                          const struct gda_call_state *state)
{
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_smem *smem = gda_smem();

    gda_sync(state->group);
    GDA_EACH_HEADER (member, comm) {
        uint64_t *buffer = smem->large.header_buffers[member], signature = call->common.signature;
        uint32_t flag = smem->large.header_flag;
        struct gda_header header = smem->large.headers[member];
        gda_publish(buffer, (uint64_t)flag << 32 | (uint32_t)signature);
        gda_arch_store(buffer + 1, (uint64_t)flag << 32 | signature >> 32);
        gda_packet_store(buffer + 2, call->count, flag);
        gda_packet_store(buffer + 4, header.send, flag);
        gda_packet_store(buffer + 6, header.recv, flag);
        gda_packet_store(buffer + 8, header.scalar, flag);
    }
    gda_call_report_start(state);

    gda_status status = GDA_FAULT_STATUS(state->fault);
    GDA_EACH_HEADER (member, comm) {
        if (status != GDA_OK)
            break;
        uint64_t words[GDA_HEADER_PACKETS];
        status = gda_packets_receive(state, member, 0, GDA_HEADER_PACKETS, words);
        if (GDA_UNLIKELY(status == GDA_OK && words[1] != call->count))
            status = gda_raise_mismatch(&call->common, gda_member_of(comm, member).rank,
                                        GDA_MISMATCH_COUNT);
        /* Pairs with the release of the header, or the end of the kernels before it. */
        gda_observe(gda_packet_buffer(state, comm->control, member));
        struct gda_header header = {words[2], {words[3]}, {words[4]}};
        smem->large.headers[member] = header;
    }
    return gda_group_status(state->group, status);
}

enum gda_needs {
    GDA_NEEDS_INPUTS,
    GDA_NEEDS_BOTH_BUFFERS,
};

/* Whether any member stages a buffer that the others need, or there are other teams. */
GDA_DEVICE bool gda_must_stage(const struct gda_large_call *call, enum gda_needs needs)
{
    const struct gda_header *headers = gda_smem()->large.headers;
    bool staged = call->staging.teams > 1;

    GDA_EACH_ENTRY (member, call->common.comm.members)
        staged |=
            !headers[member].send | (needs == GDA_NEEDS_BOTH_BUFFERS && !headers[member].recv);
    return gda_arch_any(gda_block(), staged);
}

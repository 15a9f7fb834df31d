/*
 * All-to-all in one team, with equal or varying parts. The two stages of a pipeline are:
 *
 *   push     a member whose input is not mapped writes each part to its receiver's slots
 *   receive  a member copies each part from its slots, or from the sender's input
 */
#pragma once

#include "devkernels/primitives/parts.h"
#include "devkernels/primitives/pipeline.h"

enum {
    GDA_PUSH_PARTS,
    GDA_RECEIVE_PARTS,
    GDA_AWAIT_READERS,
};

/* The most bytes of a part that one block moves. */
GDA_DEVICE uint64_t gda_part_share(const struct gda_large_call *call, uint64_t bytes)
{
    return gda_varies(call) ? GDA_SHARE_OF(bytes, gda_block_count()) : call->share;
}

/* Lists the block's share of a part. An end that is in a slot is given with no offset. */
GDA_DEVICE void gda_list_part(const struct gda_large_call *call, unsigned block, unsigned stage,
                              int entry, char *to, const char *from, uint64_t bytes)
{
    uint64_t share = gda_part_share(call, bytes), start = gda_min(block * share, bytes);

    gda_list_copy(stage, entry, (uintptr_t)to & GDA_IN_SLOT ? to : to + start,
                  (uintptr_t)from & GDA_IN_SLOT ? from : from + start,
                  gda_clip(bytes, start, share));
}

GDA_DEVICE void gda_all_to_all_list_push(const struct gda_large_call *call, unsigned block)
{
    const gda_dev_comm *comm = &call->common.comm;

    GDA_EACH_ENTRY (entry, comm->members - 1) {
        int member = gda_member_in_turn(comm, entry);
        struct gda_part_range part = gda_part_to(call, member);
        gda_list_part(
            call, block, GDA_PUSH_PARTS, entry,
            gda_input_slots(call, block, gda_member_of(comm, member).control, comm->member),
            call->common.send + part.offset, part.bytes);
    }
}

GDA_DEVICE void gda_all_to_all_list_receive(const struct gda_large_call *call, unsigned block)
{
    const gda_dev_comm *comm = &call->common.comm;

    GDA_EACH_ENTRY (entry, comm->members) {
        int member = gda_member_in_turn(comm, entry);
        struct gda_part_range part = gda_part_from(call, block, member);
        uint64_t mapped_at = gda_smem()->large.headers[member].send;
        const char *from = member == comm->member
                               ? call->common.send + gda_part_to(call, member).offset
                           : mapped_at ? (const char *)mapped_at
                                       : gda_input_slots(call, block, comm->control, member);
        gda_list_part(call, block, GDA_RECEIVE_PARTS, entry,
                      call->common.recv + (part.bytes ? part.offset : 0), from, part.bytes);
    }
    gda_set_copies(GDA_RECEIVE_PARTS, comm->members);
    gda_set_copies(GDA_AWAIT_READERS, 0);
}

GDA_DEVICE gda_status gda_all_to_all_run(const struct gda_large_call *call,
                                         struct gda_call_state *state)
{
    *state = gda_call_begin(&call->common, state->block);
    struct gda_peer_pointers send = gda_pointers_now(call->send);
    uint64_t max_bytes = call->slice;
    gda_status status = gda_varies(call) ? gda_parts_measure(call, &max_bytes) : GDA_OK;

    if (status != GDA_OK)
        return status;
    if (!gda_has_pointers(send))
        gda_all_to_all_list_push(call, state->block);
    gda_pipeline_start(call, state, gda_has_pointers(send) ? 0 : call->common.comm.members - 1);
    status = gda_parts_exchange(call, state, send, max_bytes);
    if (status == GDA_OK && gda_varies(call))
        status = gda_parts_place(call, state->block, &max_bytes);
    if (status != GDA_OK)
        return status;

    struct gda_mapped mapped = gda_members_mapped(&call->common);
    uint64_t share = gda_part_share(call, max_bytes);
    struct gda_pipeline pipeline = {share, 1, mapped.any_input ? GDA_STAGES : 2};
    if (!mapped.all_inputs) {
        pipeline.span = call->chunk;
        pipeline.chunks = gda_varies(call) ? (uint32_t)(share / call->chunk + 1) : call->chunks;
    }
    gda_all_to_all_list_receive(call, state->block);
    return gda_pipeline_run(call, state, pipeline, mapped.all_inputs ? GDA_READS_DONE : GDA_RELEASE,
                            GDA_COPIES_ONLY);
}

GDA_COLLECTIVE(gda_all_to_all_team, struct gda_large_call, gda_all_to_all_run)

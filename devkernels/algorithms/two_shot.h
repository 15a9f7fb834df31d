/*
 * Two-shot all-reduce in one team (a reduce-scatter, then an all-gather), and the collectives that
 * are parts of it. Each member owns one slice, and the three stages of a pipeline are:
 *
 *   push    a member whose input is not mapped writes each slice of it to the owner's slots
 *   own     an owner reduces its slice, or copies it, to every output, or to the output's slots
 *   gather  a member whose output is not mapped copies the results from its slots
 *
 * With all buffers mapped, only the second has work, and takes it as one chunk.
 */
#pragma once

#include "devkernels/primitives/pipeline.h"

enum {
    GDA_PUSH_STAGE,
    GDA_OWN_STAGE,
    GDA_GATHER_STAGE,
};

/* A block's share of one slice, in a whole buffer. */
struct gda_slice {
    uint64_t at, bytes;
};

GDA_DEVICE bool gda_is_sliced(const struct gda_large_call *call)
{
    return call->common.func == GDA_FUNC_REDUCE_SCATTER || call->common.func == GDA_FUNC_ALL_GATHER;
}

/* Where the call itself has no slices, each block slices its own share, and so blocks need not
 * agree on the `owners`. */
GDA_DEVICE struct gda_slice gda_slice_of(const struct gda_large_call *call, unsigned block,
                                         struct gda_owners owners, int owner)
{
    uint64_t start = block * call->share, bytes = gda_clip(call->slice, start, call->share);
    uint64_t at = (uint64_t)(owner - (owners.except >= 0 && owner > owners.except)) * owners.slice;
    struct gda_slice slice = {start + at, gda_is_sliced(call) ? bytes
                                          : owner == owners.except
                                              ? 0
                                              : gda_clip(bytes, at, owners.slice)};
    return slice;
}

/* Sources are read fastest if they are aligned alike, so an owner whose input is not aligned like
 * the slots pushes to itself too. */
GDA_DEVICE bool gda_pushes_to_itself(const struct gda_large_call *call, struct gda_slice own)
{
    return GDA_SLOW_UNALIGNED && (uintptr_t)(call->common.send + own.at) % 16 != 0;
}

/* A broadcast's root that pushes its input copies it to its own output from the same loads. */
GDA_DEVICE bool gda_pushes_to_output(const struct gda_large_call *call)
{
    const gda_dev_comm *comm = &call->common.comm;
    return comm->member == call->broadcast_root && comm->members > 1 &&
           2 * comm->members <= GDA_MAX_TEAM;
}

/* Returns how many copies there are. */
GDA_DEVICE int gda_two_shot_list_push(const struct gda_large_call *call, unsigned block)
{
    const gda_dev_comm *comm = &call->common.comm;
    int each = gda_pushes_to_output(call) ? 2 : 1;

    GDA_EACH_ENTRY (entry, comm->members) {
        int owner = gda_member_in_turn(comm, entry);
        struct gda_slice slice = gda_slice_of(call, block, call->staged_owners, owner);
        bool pushes = owner != comm->member || gda_pushes_to_itself(call, slice);
        gda_list_copy(
            GDA_PUSH_STAGE, each * entry,
            gda_input_slots(call, block, gda_member_of(comm, owner).control, comm->member),
            call->common.send + slice.at, pushes ? slice.bytes : 0);
        if (each == 2)
            gda_list_copy(GDA_PUSH_STAGE, 2 * entry + 1, call->common.recv + slice.at,
                          call->common.send + slice.at, slice.bytes);
    }
    return each * comm->members;
}

/* Where this rank finds its own slice of a member's input. */
GDA_DEVICE const char *gda_two_shot_input(const struct gda_large_call *call, unsigned block,
                                          struct gda_slice own, int member)
{
    uint64_t mapped_at = gda_smem()->large.headers[member].send;
    int self = call->common.comm.member;

    if (member == self && (mapped_at || !gda_pushes_to_itself(call, own)))
        return call->common.send + own.at;
    return mapped_at ? (const char *)(mapped_at + own.at)
                     : gda_input_slots(call, block, call->common.comm.control, member);
}

/* How results reach the other members. */
enum gda_delivery {
    GDA_WRITE_RESULTS,
    GDA_READ_RESULTS, /* from the owner's own slots */
};

/* Where this rank writes its slice for a member. */
GDA_DEVICE char *gda_two_shot_output(const struct gda_large_call *call, unsigned block,
                                     struct gda_slice own, enum gda_delivery delivery, int member)
{
    uint64_t mapped_at = gda_smem()->large.headers[member].recv;
    int self = call->common.comm.member;

    if (member == self)
        return call->common.recv +
               (call->common.func == GDA_FUNC_REDUCE_SCATTER ? block * call->share : own.at);
    if (gda_returns_results(call) && !mapped_at)
        return gda_input_slots(call, block, call->common.comm.control, member);
    if (delivery == GDA_READ_RESULTS)
        return gda_result_slots(call, block, call->common.comm.control, self);
    return mapped_at ? (char *)(mapped_at + own.at)
                     : gda_result_slots(call, block, gda_smem()->large.controls[member], self);
}

/* The members that an owner writes to are the last `count` in turn, of which it is the very last.
 */
GDA_DEVICE int gda_two_shot_targets(const struct gda_large_call *call, enum gda_delivery delivery)
{
    if (call->common.func == GDA_FUNC_REDUCE_SCATTER || call->common.func == GDA_FUNC_REDUCE)
        return 1;
    return delivery == GDA_READ_RESULTS ? 2 : call->common.comm.members;
}

GDA_DEVICE void gda_two_shot_list_reduction(const struct gda_large_call *call, unsigned block,
                                            struct gda_slice own, enum gda_delivery delivery)
{
    const struct gda_common *common = &call->common;
    struct gda_operands *operands = gda_operands_of(GDA_OWN_STAGE);
    int members = common->comm.members, targets = gda_two_shot_targets(call, delivery);
    struct gda_reduction reduction = {own.bytes,
                                      0,
                                      members,
                                      targets,
                                      common->op == GDA_AVG ? members : 0,
                                      common->op,
                                      (gda_type)common->type};

    GDA_EACH_ENTRY (entry, members) {
        int member = call->reduce_root >= 0
                         ? call->reduce_root
                         : gda_member_in_turn(&common->comm, members - targets + entry);
        operands->from[entry] = gda_two_shot_input(call, block, own, entry);
        operands->scale[entry] = gda_smem()->large.headers[entry].scalar;
        if (entry < targets)
            operands->to[entry] = gda_two_shot_output(call, block, own, delivery, member);
    }
    gda_set_reduction(GDA_OWN_STAGE, reduction);
}

/* The second stage of an all-gather or a broadcast. A broadcast's root owns no slice, and copies
 * its own output unless it has pushed that. */
GDA_DEVICE void gda_two_shot_list_copies(const struct gda_large_call *call, unsigned block,
                                         struct gda_owners owners, enum gda_delivery delivery)
{
    const struct gda_common *common = &call->common;
    int members = common->comm.members, self = common->comm.member, root = call->broadcast_root;
    int targets = root == self ? members : gda_two_shot_targets(call, delivery);
    struct gda_slice own = gda_slice_of(call, block, owners, self);

    if (gda_pushes_to_output(call) && !gda_smem()->large.headers[self].send)
        targets = 0;
    GDA_EACH_ENTRY (entry, targets) {
        int member = gda_member_in_turn(&common->comm, members - targets + entry);
        if (root == self && members > 1) {
            struct gda_slice slice = gda_slice_of(call, block, owners, member);
            gda_list_copy(GDA_OWN_STAGE, entry, common->recv + slice.at, common->send + slice.at,
                          slice.bytes);
            continue;
        }
        bool wanted = member != root || member == self || delivery == GDA_READ_RESULTS;
        gda_list_copy(GDA_OWN_STAGE, entry, gda_two_shot_output(call, block, own, delivery, member),
                      root < 0 ? common->send + block * call->share
                               : gda_two_shot_input(call, block, own, root),
                      wanted ? own.bytes : 0);
    }
    gda_set_copies(GDA_OWN_STAGE, targets);
}

GDA_DEVICE void gda_two_shot_list_gather(const struct gda_large_call *call, unsigned block,
                                         struct gda_owners owners, enum gda_delivery delivery)
{
    const gda_dev_comm *comm = &call->common.comm;
    int self = comm->member;
    bool gathers = delivery == GDA_READ_RESULTS ? self != call->broadcast_root
                                                : !gda_smem()->large.headers[self].recv;
    int copies = gathers ? comm->members - 1 : 0;

    /* The last lanes do this, while the first list the second stage. */
    GDA_EACH_HEADER (entry, comm) {
        if (entry >= copies)
            break;
        int owner = gda_member_in_turn(comm, entry);
        struct gda_slice slice = gda_slice_of(call, block, owners, owner);
        gda_list_copy(
            GDA_GATHER_STAGE, entry, call->common.recv + slice.at,
            gda_returns_results(call)
                ? gda_input_slots(call, block, gda_smem()->large.controls[owner], self)
                : gda_result_slots(
                      call, block,
                      gda_smem()->large.controls[delivery == GDA_READ_RESULTS ? owner : self],
                      owner),
            slice.bytes);
    }
    gda_set_copies(GDA_GATHER_STAGE, copies);
}

/* Lists the last two stages by what the members have mapped, and runs the pipeline. */
GDA_DEVICE gda_status gda_two_shot_finish(const struct gda_large_call *call,
                                          struct gda_call_state *state)
{
    unsigned block = state->block;
    const struct gda_common *common = &call->common;
    struct gda_mapped mapped = gda_members_mapped(common);
    bool staged = !mapped.all_inputs || !mapped.all_outputs;
    bool scatters = common->func == GDA_FUNC_REDUCE_SCATTER;
    enum gda_delivery delivery =
        call->reads_results && !mapped.all_outputs ? GDA_READ_RESULTS : GDA_WRITE_RESULTS;
    struct gda_owners owners = staged ? call->staged_owners : call->owners;
    /* A rank cannot end while a peer may be reading its input, so that takes an empty stage. */
    struct gda_pipeline pipeline = {staged ? call->chunk : call->share, staged ? call->chunks : 1,
                                    scatters && !mapped.any_input ? 2 : GDA_STAGES};

    if (common->func == GDA_FUNC_ALL_GATHER || common->func == GDA_FUNC_BROADCAST)
        gda_two_shot_list_copies(call, block, owners, delivery);
    else
        gda_two_shot_list_reduction(
            call, block, gda_slice_of(call, block, owners, common->comm.member), delivery);
    gda_two_shot_list_gather(call, block, owners, delivery);
    /* A reduce's root that owns all, like a reduce-scatter of mapped inputs, writes only its own
     * memory. */
    bool only_reads =
        staged ? common->comm.members == 2 && common->comm.member == call->reduce_root : scatters;
    return gda_pipeline_run(call, state, pipeline, only_reads ? GDA_READS_DONE : GDA_RELEASE,
                            GDA_MAY_REDUCE);
}

GDA_DEVICE gda_status gda_two_shot_run(const struct gda_large_call *call,
                                       struct gda_call_state *state)
{
    *state = gda_call_begin(&call->common, state->block);
    uint64_t recv_serial = gda_serial_now(call->recv);
    struct gda_peer_pointers send = gda_pointers_now(call->send);
    struct gda_peer_pointers recv = gda_pointers_at(gda_block(), call->recv, recv_serial);

    gda_pipeline_start(call, state,
                       gda_has_pointers(send) ? 0 : gda_two_shot_list_push(call, state->block));
    gda_status status = gda_buffers_exchange(call, state, send, recv);
    /* For a barrier, the header exchange was all. */
    if (status != GDA_OK || !call->total)
        return status;
    return gda_two_shot_finish(call, state);
}

GDA_COLLECTIVE(gda_two_shot, struct gda_large_call, gda_two_shot_run)

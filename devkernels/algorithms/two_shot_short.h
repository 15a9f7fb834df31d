/*
 * Two-shot for calls in one team that are too long for packets, and fit one slot of the staging.
 *
 *   push    a member whose input is not mapped writes each slice of it to the owner's slot
 *   own     an owner sums its slice, or copies it, to the receivers' outputs or slots
 *   gather  a member whose output is not mapped copies the results from the slots
 *
 * As with packets, a collective that needs only one trip writes its output in the second stage, and
 * each member has a run of lanes for its copies. The slots take turns as those of pipeline.h do.
 */
#pragma once

#include "devkernels/primitives/header.h"
#include "devkernels/primitives/short_loops.h"

/* In a header's third word. */
enum {
    GDA_SHORT_RECEIVES = 1,    /* the member has an output for the second trip */
    GDA_SHORT_SHARES_INPUT = 2 /* others read its input where it is */
};

#define GDA_EACH_SHORT_LANE(index, call)                                                           \
    GDA_EACH_ENTRY (index, (call)->common.comm.members << (call)->width_bits)

GDA_DEVICE uint32_t gda_short_bytes(const struct gda_short_call *call, unsigned block, int member)
{
    return gda_slice_share(call->trips, member, block * call->share, call->share);
}

/* A slot has a chunk for each member's input, and then one for each member's result. */
GDA_DEVICE char *gda_short_chunk(const struct gda_short_call *call,
                                 const struct gda_call_state *state, uint64_t *control, int chunk)
{
    return (char *)control + call->staging.intra_at +
           (state->block * (uint32_t)call->staging.intra_bytes +
            (uint32_t)state->barriers % GDA_PIPELINE_SLOTS * call->staging.slot_bytes +
            (uint32_t)chunk * call->chunk);
}

GDA_DEVICE void gda_short_run_copy(const struct gda_short_call *call, int index, char *to,
                                   const char *from, uint32_t bytes, bool aligned, bool writes)
{
    uint32_t lane = (uint32_t)index & ((1U << call->width_bits) - 1);
    gda_short_copy(lane, call->width_bits, to, from, bytes, aligned, writes);
}

/* A rank that has failed writes nothing, since its peers may not have read the slot. */
GDA_DEVICE void gda_short_push(const struct gda_short_call *call,
                               const struct gda_call_state *state, int index)
{
    const gda_dev_comm *comm = &call->common.comm;
    int owner = index >> call->width_bits;
    bool pushes = gda_is_among(call->trips.destinations, owner) &&
                  (owner != comm->member || call->stages_own_input);

    gda_short_run_copy(
        call, index, gda_short_chunk(call, state, gda_member_of(comm, owner).control, comm->member),
        call->common.send +
            ((uint32_t)owner * call->trips.send_stride + state->block * call->share),
        pushes ? gda_short_bytes(call, state->block, owner) : 0, call->aligned, !state->fault);
}

/* The lanes that will send the headers list them. */
GDA_DEVICE void gda_short_list_headers(const struct gda_short_call *call,
                                       const struct gda_call_state *state,
                                       struct gda_peer_pointers send, struct gda_peer_pointers recv)
{
    bool shares = gda_has_pointers(send) && call->trips.destinations.count;

    GDA_EACH_HEADER (member, &call->common.comm) {
        struct gda_header header;
        header.send = gda_pointer_at(send, member);
        header.recv = gda_pointer_at(recv, member);
        header.flags =
            (call->receives ? GDA_SHORT_RECEIVES : 0) | (shares ? GDA_SHORT_SHARES_INPUT : 0);
        gda_header_list(state, member, header);
    }
}

/* Where this rank writes its slice's result for a member that maps nothing, or NULL. */
GDA_DEVICE char *gda_short_target(const struct gda_short_call *call,
                                  const struct gda_call_state *state, int member)
{
    const gda_dev_comm *comm = &call->common.comm;
    char *output = call->common.recv +
                   ((uint32_t)member * call->trips.recv_stride + state->block * call->share);
    char *slot = gda_short_chunk(call, state, gda_smem()->large.controls[member],
                                 comm->members + comm->member);

    if (!call->trips.two_trips && !call->trips.reduces)
        return gda_is_among(call->trips.sources, member) ? output : NULL;
    if (member == comm->member)
        return call->stages_own_output ? slot : output;
    return call->trips.two_trips && !call->reads_results ? slot : NULL;
}

/* Lists a member's operands as if it mapped nothing, while its header is on the way. The first work
 * is the second stage's, and the next is the last stage's. */
GDA_DEVICE void gda_short_list_staged(const struct gda_short_call *call,
                                      const struct gda_call_state *state, int member, uint32_t own)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint64_t *holder = call->reads_results ? gda_smem()->large.controls[member] : comm->control;

    gda_operands_of(0)->from[member] = member == comm->member && !call->stages_own_input
                                           ? call->common.send + own
                                           : gda_short_chunk(call, state, comm->control, member);
    gda_operands_of(0)->to[member] = gda_short_target(call, state, member);
    gda_operands_of(1)->from[member] = gda_short_chunk(call, state, holder, comm->members + member);
}

/* Returns with two trips whether the member's output is staged, and with one whether others read
 * its input. With two, the slices of an input and of an output lie alike. */
GDA_DEVICE bool gda_short_list_mapped(const struct gda_short_call *call, int member, uint32_t own,
                                      struct gda_header header)
{
    if (header.send)
        gda_operands_of(0)->from[member] = (const char *)(header.send + own);
    if (!call->trips.two_trips)
        return header.flags & GDA_SHORT_SHARES_INPUT;
    if (header.recv)
        gda_operands_of(0)->to[member] =
            header.flags & GDA_SHORT_RECEIVES ? (char *)(header.recv + own) : NULL;
    return !header.recv;
}

/* `*found` says whether gda_short_list_mapped returned true for any member. */
GDA_DEVICE gda_status gda_short_exchange(const struct gda_short_call *call,
                                         const struct gda_call_state *state,
                                         struct gda_peer_pointers send, bool *found)
{
    const gda_dev_comm *comm = &call->common.comm;
    const struct gda_large_smem *large = &gda_smem()->large;
    uint32_t own = (uint32_t)comm->member * call->trips.send_stride + state->block * call->share;
    gda_status status = GDA_FAULT_STATUS(state->fault);

    gda_header_release(&call->common, send);
    GDA_EACH_HEADER (member, comm)
        gda_header_send(state, large->controls[member], call->count, large->headers[member]);
    gda_call_report_start(state);
    *found = false;
    GDA_EACH_HEADER (member, comm) {
        struct gda_header header;
        gda_short_list_staged(call, state, member, own);
        if (status == GDA_OK)
            status = gda_header_receive(state, member, call->count, &header);
        if (status != GDA_OK)
            break;
        *found |= gda_short_list_mapped(call, member, own, header);
    }
    *found = gda_arch_any(state->group, *found);
    return gda_group_status(state->group, status);
}

GDA_DEVICE void gda_short_spread(const struct gda_short_call *call, int index, uint32_t own_bytes)
{
    int member = index >> call->width_bits;
    char *to = gda_operands_of(0)->to[member];
    const char *from =
        gda_operands_of(0)->from[call->trips.two_trips ? call->trips.sources.first : member];

    gda_short_run_copy(call, index, to, from, to && to != from ? own_bytes : 0,
                       ((uintptr_t)to | (uintptr_t)from) % 16 == 0, true);
}

GDA_DEVICE void gda_short_gather(const struct gda_short_call *call, unsigned block, int index,
                                 bool staged)
{
    int owner = index >> call->width_bits;
    bool gathers = owner == call->common.comm.member ? call->stages_own_output : staged;

    gda_short_run_copy(call, index,
                       call->common.recv +
                           ((uint32_t)owner * call->trips.recv_stride + block * call->share),
                       gda_operands_of(1)->from[owner],
                       gathers ? gda_short_bytes(call, block, owner) : 0, call->aligned, true);
}

GDA_DEVICE gda_status gda_two_shot_short_run(const struct gda_short_call *call,
                                             struct gda_call_state *state)
{
    const gda_dev_comm *comm = &call->common.comm;
    *state = gda_call_begin(&call->common, state->block);
    uint64_t recv_serial = gda_serial_now(call->recv);
    struct gda_peer_pointers send = gda_pointers_now(call->send);
    struct gda_peer_pointers recv = gda_pointers_at(gda_block(), call->recv, recv_serial);
    uint32_t own_bytes = gda_short_bytes(call, state->block, comm->member);
    bool found;

    if (!gda_has_pointers(send))
        GDA_EACH_SHORT_LANE (index, call)
            gda_short_push(call, state, index);
    gda_short_list_headers(call, state, send, recv);
    if (!gda_has_pointers(send))
        gda_sync(state->group);
    gda_status status = gda_short_exchange(call, state, send, &found);
    if (status != GDA_OK)
        return status;
    if (call->trips.reduces) {
        char *slot = gda_short_chunk(call, state, comm->control, comm->members + comm->member);
        struct gda_listed_sum sum = {own_bytes, comm->members, call->factor,
                                     found && call->reads_results ? slot : NULL};
        gda_listed_sum_run((gda_type)call->common.type, sum);
    } else {
        GDA_EACH_SHORT_LANE (index, call)
            gda_short_spread(call, index, own_bytes);
    }
    /* With one trip, a rank cannot end while a peer may be reading its input. */
    if (call->trips.two_trips || found) {
        status = gda_team_barrier(state, call->trips.two_trips ? GDA_RELEASE : GDA_READS_DONE);
    } else {
        state->barriers++;
        gda_sync(state->group);
    }
    if (status != GDA_OK || (gda_has_pointers(recv) && !call->stages_own_output))
        return status;
    GDA_EACH_SHORT_LANE (index, call)
        gda_short_gather(call, state->block, index, !gda_has_pointers(recv));
    gda_sync(state->group);
    return GDA_OK;
}

GDA_COLLECTIVE(gda_two_shot_short, struct gda_short_call, gda_two_shot_short_run)

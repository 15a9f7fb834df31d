/* All-to-all, with equal or varying parts. A receiver pulls from its team, and every other rank
 * pushes chunks to it. */
#pragma once

#include "devkernels/primitives/net_slots.h"

GDA_DEVICE bool gda_varies(const struct gda_large_call *call)
{
    return call->common.func == GDA_FUNC_ALL_TO_ALL_V;
}

GDA_DEVICE struct gda_part_range *gda_recv_parts(const struct gda_large_call *call)
{
    return (struct gda_part_range *)gda_staged_input(call, call->common.comm.member,
                                                     call->common.comm.size);
}

/* What goes to a rank, and what comes from it. */
GDA_DEVICE struct gda_part_range gda_part_to(const struct gda_large_call *call, int rank)
{
    struct gda_part_range part = {call->slice, (uint64_t)rank * call->slice, 0};

    if (gda_varies(call)) {
        part.bytes = call->varying.send_counts[rank] * GDA_SIZE_OF(call->common.type);
        part.offset = part.bytes ? call->varying.send_offsets[rank] : 0;
        part.offset *= GDA_SIZE_OF(call->common.type);
    }
    return part;
}

GDA_DEVICE struct gda_part_range gda_part_from(const struct gda_large_call *call, int rank)
{
    return gda_varies(call) ? gda_recv_parts(call)[rank] : gda_part_to(call, rank);
}

GDA_DEVICE bool gda_part_fits(uint64_t count, uint64_t offset, uint64_t capacity)
{
    return !count || (offset <= capacity && count <= capacity - offset);
}

/* Checks this rank's parts, and finds the longest. */
GDA_DEVICE gda_status gda_parts_measure(const struct gda_large_call *call, uint64_t *max_bytes)
{
    const struct gda_varying *parts = &call->varying;
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (rank, comm->size)
        if (!gda_part_fits(parts->send_counts[rank], parts->send_offsets[rank],
                           parts->send_capacity))
            status = gda_raise(comm, GDA_FAULT(GDA_ERR_INVALID, call->common.func,
                                               GDA_MISMATCH_SEND_CAPACITY, comm->rank, rank));
    *max_bytes = 0;
    for (int rank = 0; rank < comm->size; rank++)
        *max_bytes = parts->send_counts[rank] > *max_bytes ? parts->send_counts[rank] : *max_bytes;
    *max_bytes *= GDA_SIZE_OF(call->common.type);
    return gda_group_status(gda_block(), status);
}

/* Once every sender's count is in: gives each part its place, and finds the longest of any rank. */
GDA_DEVICE gda_status gda_parts_place(const struct gda_large_call *call, uint64_t *max_bytes)
{
    const struct gda_varying *parts = &call->varying;
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_part_range *from = gda_recv_parts(call);
    unsigned shift = (unsigned)__builtin_popcount(GDA_SIZE_OF(call->common.type) - 1);
    gda_status status = GDA_OK;

    gda_sync(gda_block());
    GDA_EACH_ENTRY (rank, comm->size) {
        uint64_t count = from[rank].bytes >> shift;
        uint64_t offset = parts->packs ? 0 : parts->recv_offsets[rank];
        for (int before = 0; parts->packs && before < rank; before++)
            offset += from[before].bytes >> shift;
        if (!parts->learns && count != parts->recv_counts[rank])
            status = gda_raise_mismatch(&call->common, rank, GDA_MISMATCH_COUNT);
        else if (!gda_part_fits(count, offset, parts->recv_capacity))
            status = gda_raise(comm, GDA_FAULT(GDA_ERR_INVALID, call->common.func,
                                               GDA_MISMATCH_RECV_CAPACITY, comm->rank, rank));
        from[rank].offset = offset << shift;
    }
    for (int rank = 0; rank < comm->size; rank++)
        *max_bytes = from[rank].max_bytes > *max_bytes ? from[rank].max_bytes : *max_bytes;
    status = gda_group_status(gda_block(), status);

    GDA_EACH_ENTRY (rank, status == GDA_OK && gda_block_index() == 0 ? comm->size : 0) {
        if (parts->learns && parts->recv_counts)
            parts->recv_counts[rank] = from[rank].bytes >> shift;
        if (parts->packs && parts->recv_offsets)
            parts->recv_offsets[rank] = from[rank].offset >> shift;
    }
    return status;
}

/* Stages one chunk for each rank that cannot read it where it is. */
GDA_DEVICE void gda_all_to_all_stage(const struct gda_large_call *call, uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    bool mapped = call->send.views || call->send.offset;

    if (mapped && call->staging.teams == 1)
        return;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_part_range part = gda_part_to(call, rank);
        bool in_team = call->staging.routes[rank].member >= 0;
        uint64_t slot = gda_all_to_all_slot(&call->staging, comm->size + rank);
        gda_list_copy(
            entry, in_team ? gda_staged_input(call, comm->member, rank) : gda_slot_data(call, slot),
            call->common.send + part.offset + at,
            in_team && (mapped || rank == comm->rank) ? 0 : gda_clip(part.bytes, at, call->chunk));
    })
}

GDA_DEVICE const char *gda_all_to_all_source(const struct gda_large_call *call, int rank,
                                             uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    int member = call->staging.teams > 1 ? call->staging.routes[rank].member : rank;

    if (rank == comm->rank)
        return call->common.send + gda_part_to(call, rank).offset + at;
    if (member < 0)
        return gda_slot_data(call, gda_all_to_all_slot(&call->staging, rank));
    uint64_t mapped_at = gda_smem()->large.headers[member].send;
    return mapped_at ? (const char *)(mapped_at + at) : gda_staged_input(call, member, comm->rank);
}

enum gda_all_to_all_phase {
    GDA_SEND_CHUNK,
    GDA_AWAIT_CHUNK,
    GDA_SEND_CREDIT,
    GDA_AWAIT_CREDIT,
};

GDA_DEVICE gda_status gda_all_to_all_with(const struct gda_large_call *call,
                                          const struct gda_call_state *state, int rank,
                                          enum gda_all_to_all_phase phase, uint64_t at,
                                          uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint64_t in = gda_all_to_all_slot(&call->staging, rank);
    uint64_t out = gda_all_to_all_slot(&call->staging, comm->size + rank);
    uint64_t theirs = gda_all_to_all_slot(&call->staging, comm->rank);
    uint64_t bytes = gda_part_to(call, rank).bytes;

    if (phase == GDA_SEND_CHUNK) {
        if (state->group.rank == 0) {
            gda_slot_write_header(call, state, out);
            gda_slot_header_of(call, out)->bytes = bytes;
            gda_slot_header_of(call, out)->max_bytes = max_bytes;
        }
        return gda_slot_send(call, rank, theirs, out, gda_clip(bytes, at, call->chunk));
    }
    if (phase == GDA_SEND_CREDIT)
        return gda_stripe_signal(&call->common, rank, gda_stripe_channel(comm, 0));
    if (phase == GDA_AWAIT_CREDIT)
        return gda_stripe_wait(&call->common, rank, gda_stripe_channel(comm, 0));

    gda_status status = gda_slot_open(call, state, rank, in);
    if (status != GDA_OK)
        return status;
    if (gda_varies(call) && state->group.rank == 0) {
        gda_recv_parts(call)[rank].bytes = gda_slot_header_of(call, in)->bytes;
        gda_recv_parts(call)[rank].max_bytes = gda_slot_header_of(call, in)->max_bytes;
    }
    gda_sync(state->group);
    return gda_slot_finish(call, rank, gda_clip(gda_part_from(call, rank).bytes, at, call->chunk));
}

/* Runs a phase and the one after it with every rank of the other teams. */
GDA_DEVICE gda_status gda_all_to_all_inter_team(const struct gda_large_call *call,
                                                const struct gda_call_state *state,
                                                enum gda_all_to_all_phase phase, uint64_t at,
                                                uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int i = 0; call->staging.teams > 1 && status == GDA_OK && i < 2 * comm->size; i++) {
        int rank = (comm->rank + i) % comm->size;
        if (call->staging.routes[rank].member < 0)
            status = gda_all_to_all_with(call, state, rank,
                                         (enum gda_all_to_all_phase)(phase + (i >= comm->size)), at,
                                         max_bytes);
    }
    return status;
}

/* Tells each member where its part is, how long that is, and how long the longest. */
GDA_DEVICE gda_status gda_all_to_all_open(const struct gda_large_call *call,
                                          const struct gda_call_state *state, uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    const struct gda_header *headers = gda_smem()->large.headers;

    gda_header_release(call);
    GDA_EACH_ENTRY (member, comm->members) {
        struct gda_part_range part = gda_part_to(call, gda_member_of(comm, member).rank);
        uint64_t mapped_at = gda_pointer_at(call->send, member);
        struct gda_header header;
        header.send = mapped_at ? mapped_at + part.offset : 0;
        header.part_bytes = part.bytes;
        header.max_part_bytes = max_bytes;
        gda_header_list(state, member, header);
    }
    gda_status status = gda_header_exchange(call, state);
    GDA_EACH_ENTRY (member, gda_varies(call) ? comm->members : 0) {
        struct gda_part_range *part = gda_recv_parts(call) + gda_member_of(comm, member).rank;
        part->bytes = headers[member].part_bytes;
        part->max_bytes = headers[member].max_part_bytes;
    }
    return status;
}

GDA_DEVICE gda_status gda_all_to_all_run(const struct gda_large_call *call,
                                         struct gda_call_state *state)
{
    *state = gda_call_begin(&call->common);
    uint64_t at = state->block * call->chunk, max_bytes = call->slice;
    gda_status status = gda_varies(call) ? gda_parts_measure(call, &max_bytes) : GDA_OK;

    for (bool first = true; status == GDA_OK && (first || at < max_bytes); first = false) {
        gda_all_to_all_stage(call, at);
        status = first ? gda_all_to_all_open(call, state, max_bytes)
                       : gda_team_barrier(state, GDA_RELEASE);
        if (status == GDA_OK)
            status = gda_all_to_all_inter_team(call, state, GDA_SEND_CHUNK, at, max_bytes);
        if (status == GDA_OK && first && gda_varies(call))
            status = gda_parts_place(call, &max_bytes);
        if (status != GDA_OK)
            break;

        /* With nothing staged, the grid does it all in one step. */
        bool staged = gda_must_stage(call, GDA_NEEDS_INPUTS);
        uint64_t span = staged ? call->chunk : max_bytes;
        at = staged ? at : 0;
        GDA_COPY_FOR_EACH_RANK(call, staged ? gda_this_block() : gda_whole_grid(), {
            struct gda_part_range part = gda_part_from(call, rank);
            uint64_t bytes = gda_clip(part.bytes, at, span);
            gda_list_copy(entry, bytes ? call->common.recv + part.offset + at : NULL,
                          bytes ? gda_all_to_all_source(call, rank, at) : NULL, bytes);
        })
        status = gda_all_to_all_inter_team(call, state, GDA_SEND_CREDIT, at, max_bytes);
        if (status == GDA_OK)
            status = gda_team_barrier(state, GDA_READS_DONE);
        at += gda_block_count() * span;
    }
    return status;
}

GDA_COLLECTIVE(gda_all_to_all_pairs, struct gda_large_call, gda_all_to_all_run)

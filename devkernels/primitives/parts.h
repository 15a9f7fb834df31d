/* The parts of an all-to-all, equal or varying: their checks, their headers and their places. */
#pragma once

#include "devkernels/primitives/header.h"

GDA_DEVICE bool gda_varies(const struct gda_large_call *call)
{
    return call->common.func == GDA_FUNC_ALL_TO_ALL_V;
}

/* By rank, at the end of the block's staging. */
GDA_DEVICE struct gda_part_range *gda_recv_parts(const struct gda_large_call *call, unsigned block)
{
    return (struct gda_part_range *)gda_block_staging(call, block + 1, call->common.comm.control) -
           call->common.comm.size;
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

GDA_DEVICE struct gda_part_range gda_part_from(const struct gda_large_call *call, unsigned block,
                                               int rank)
{
    return gda_varies(call) ? gda_recv_parts(call, block)[rank] : gda_part_to(call, rank);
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
GDA_DEVICE gda_status gda_parts_place(const struct gda_large_call *call, unsigned block,
                                      uint64_t *max_bytes)
{
    const struct gda_varying *parts = &call->varying;
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_part_range *from = gda_recv_parts(call, block);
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

    GDA_EACH_ENTRY (rank, status == GDA_OK && block == 0 ? comm->size : 0) {
        if (parts->learns && parts->recv_counts)
            parts->recv_counts[rank] = from[rank].bytes >> shift;
        if (parts->packs && parts->recv_offsets)
            parts->recv_offsets[rank] = from[rank].offset >> shift;
    }
    return status;
}

/* Tells each member where its part is, how long that is, and how long the longest. */
GDA_DEVICE gda_status gda_parts_exchange(const struct gda_large_call *call,
                                         const struct gda_call_state *state,
                                         struct gda_peer_pointers send, uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    const struct gda_header *headers = gda_smem()->large.headers;

    gda_header_release(&call->common, send);
    GDA_EACH_ENTRY (member, comm->members) {
        struct gda_part_range part = gda_part_to(call, gda_member_of(comm, member).rank);
        uint64_t mapped_at = gda_pointer_at(send, member);
        struct gda_header header;
        header.send = mapped_at ? mapped_at + part.offset : 0;
        header.part_bytes = part.bytes;
        header.max_part_bytes = max_bytes;
        gda_header_list(state, member, header);
    }
    gda_status status = gda_header_exchange(call, state);
    GDA_EACH_ENTRY (member, gda_varies(call) ? comm->members : 0) {
        struct gda_part_range *part =
            gda_recv_parts(call, state->block) + gda_member_of(comm, member).rank;
        part->bytes = headers[member].part_bytes;
        part->max_bytes = headers[member].max_part_bytes;
    }
    return status;
}

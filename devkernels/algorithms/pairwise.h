/* Pairwise all-to-all between teams, with equal or varying parts. A receiver pulls from its team,
 * and every other rank pushes chunks to it. */
#pragma once

#include "devkernels/primitives/net_slots.h"
#include "devkernels/primitives/parts.h"

/* Stages one chunk for each rank that cannot read it where it is. */
GDA_DEVICE void gda_pairwise_stage(const struct gda_large_call *call, uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    bool mapped = gda_has_pointers(gda_smem()->large.send);

    GDA_COPY_FOR_EACH_RANK(call, {
        struct gda_part_range part = gda_part_to(call, rank);
        bool in_team = call->staging.routes[rank].member >= 0;
        uint64_t slot = gda_pairwise_slot(&call->staging, comm->size + rank);
        gda_list_copy(
            0, entry,
            in_team ? gda_staged_input(call, comm->member, rank) : gda_slot_data(call, slot),
            call->common.send + part.offset + at,
            in_team && (mapped || rank == comm->rank) ? 0 : gda_clip(part.bytes, at, call->chunk));
    })
}

GDA_DEVICE const char *gda_pairwise_source(const struct gda_large_call *call, int rank, uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    int member = call->staging.routes[rank].member;

    if (rank == comm->rank)
        return call->common.send + gda_part_to(call, rank).offset + at;
    if (member < 0)
        return gda_slot_data(call, gda_pairwise_slot(&call->staging, rank));
    uint64_t mapped_at = gda_smem()->large.headers[member].send;
    return mapped_at ? (const char *)(mapped_at + at) : gda_staged_input(call, member, comm->rank);
}

enum gda_pairwise_phase {
    GDA_SEND_CHUNK,
    GDA_AWAIT_CHUNK,
    GDA_SEND_CREDIT,
    GDA_AWAIT_CREDIT,
};

GDA_DEVICE gda_status gda_pairwise_with(const struct gda_large_call *call,
                                        const struct gda_call_state *state, int rank,
                                        enum gda_pairwise_phase phase, uint64_t at,
                                        uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint64_t in = gda_pairwise_slot(&call->staging, rank);
    uint64_t out = gda_pairwise_slot(&call->staging, comm->size + rank);
    uint64_t theirs = gda_pairwise_slot(&call->staging, comm->rank);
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
        gda_recv_parts(call, state->block)[rank].bytes = gda_slot_header_of(call, in)->bytes;
        gda_recv_parts(call, state->block)[rank].max_bytes =
            gda_slot_header_of(call, in)->max_bytes;
    }
    gda_sync(state->group);
    return gda_slot_finish(
        call, rank, gda_clip(gda_part_from(call, state->block, rank).bytes, at, call->chunk));
}

/* Runs a phase and the one after it with every rank of the other teams. */
GDA_DEVICE gda_status gda_pairwise_inter_team(const struct gda_large_call *call,
                                              const struct gda_call_state *state,
                                              enum gda_pairwise_phase phase, uint64_t at,
                                              uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i < 2 * comm->size; i++) {
        int rank = (comm->rank + i) % comm->size;
        if (call->staging.routes[rank].member < 0)
            status = gda_pairwise_with(call, state, rank,
                                       (enum gda_pairwise_phase)(phase + (i >= comm->size)), at,
                                       max_bytes);
    }
    return status;
}

GDA_DEVICE gda_status gda_pairwise_run(const struct gda_large_call *given,
                                       struct gda_call_state *state)
{
    const struct gda_large_call *call = gda_call_in_smem(given);

    *state = gda_call_begin(&call->common, state->block);
    gda_inter_team_begin(call, state->block);
    uint64_t at = state->block * call->chunk, max_bytes = call->slice;
    gda_status status = gda_varies(call) ? gda_parts_measure(call, &max_bytes) : GDA_OK;

    for (bool first = true; status == GDA_OK && (first || at < max_bytes); first = false) {
        gda_pairwise_stage(call, at);
        status = first ? gda_parts_exchange(call, state, gda_smem()->large.send, max_bytes)
                       : gda_team_barrier(state, GDA_RELEASE);
        if (status == GDA_OK)
            status = gda_pairwise_inter_team(call, state, GDA_SEND_CHUNK, at, max_bytes);
        if (status == GDA_OK && first && gda_varies(call))
            status = gda_parts_place(call, state->block, &max_bytes);
        if (status != GDA_OK)
            break;
        GDA_COPY_FOR_EACH_RANK(call, {
            struct gda_part_range part = gda_part_from(call, state->block, rank);
            uint64_t bytes = gda_clip(part.bytes, at, call->chunk);
            gda_list_copy(0, entry, bytes ? call->common.recv + part.offset + at : NULL,
                          bytes ? gda_pairwise_source(call, rank, at) : NULL, bytes);
        })
        status = gda_pairwise_inter_team(call, state, GDA_SEND_CREDIT, at, max_bytes);
        if (status == GDA_OK)
            status = gda_team_barrier(state, GDA_READS_DONE);
        at += gda_block_count() * call->chunk;
    }
    return status;
}

GDA_COLLECTIVE(gda_pairwise, struct gda_large_call, gda_pairwise_run)

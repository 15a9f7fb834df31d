/* Pairwise all-to-all between teams, with equal or varying parts. A receiver pulls from its team,
 * and every other rank pushes chunks to it, through a slot for each pair. */
#pragma once

#include "devkernels/primitives/net_fifo.h"
#include "devkernels/primitives/parts.h"

/* The slots for what comes from each rank, and then those for what goes to each. A slot begins
 * with a struct gda_part_range. */
GDA_DEVICE uint64_t gda_pairwise_slot(const struct gda_inter_call *call, int index)
{
    return call->pairs_at +
           ((uint64_t)gda_own_block() * 2 * (uint32_t)call->large.common.comm.size +
            (uint32_t)index) *
               call->pair_bytes;
}

GDA_DEVICE char *gda_pairwise_data(const struct gda_inter_call *call, int index)
{
    return call->window.base + gda_pairwise_slot(call, index) + GDA_SLOT_HEAD;
}

GDA_DEVICE char *gda_pairwise_staged(const struct gda_large_call *call, int from, int to)
{
    return gda_block_staging(call, gda_own_block(),
                             gda_member_of(&call->common.comm, from).control) +
           (uint64_t)to * call->chunk;
}

/* Stages one chunk for each rank that cannot read it where it is. */
GDA_DEVICE void gda_pairwise_stage(const struct gda_inter_call *call, uint64_t at)
{
    const struct gda_large_call *large = &call->large;
    const gda_dev_comm *comm = &large->common.comm;
    bool mapped = gda_has_pointers(gda_smem()->large.send);

    GDA_COPY_EACH(rank, comm->size, {
        struct gda_part_range part = gda_part_to(large, rank);
        int member = gda_member_for(comm, rank);
        bool needed = member < 0 || (!mapped && rank != comm->rank);
        gda_list_copy(0, entry,
                      member < 0 ? gda_pairwise_data(call, comm->size + rank)
                                 : gda_pairwise_staged(large, comm->member, member),
                      large->common.send + part.offset + at,
                      needed ? gda_clip(part.bytes, at, large->chunk) : 0);
    })
}

GDA_DEVICE const char *gda_pairwise_source(const struct gda_inter_call *call, int rank, uint64_t at)
{
    const struct gda_large_call *large = &call->large;
    const gda_dev_comm *comm = &large->common.comm;
    int member = gda_member_for(comm, rank);

    if (rank == comm->rank)
        return large->common.send + gda_part_to(large, rank).offset + at;
    if (member < 0)
        return gda_pairwise_data(call, rank);
    uint64_t mapped_at = gda_smem()->large.headers[member].send;
    return mapped_at ? (const char *)(mapped_at + at)
                     : gda_pairwise_staged(large, member, comm->member);
}

enum gda_pairwise_phase {
    GDA_SEND_CHUNK,
    GDA_AWAIT_CHUNK,
    GDA_SEND_RECEIPT,
    GDA_AWAIT_RECEIPT,
};

/* One lane's work. */
GDA_DEVICE gda_status gda_pairwise_with(const struct gda_inter_call *call, int rank,
                                        enum gda_pairwise_phase phase, uint64_t at,
                                        uint64_t max_bytes)
{
    const struct gda_large_call *large = &call->large;
    const struct gda_common *common = &large->common;
    uint32_t turn = (uint32_t)(common->comm.rank + rank);

    if (phase == GDA_SEND_CHUNK) {
        struct gda_part_range part = {gda_part_to(large, rank).bytes, 0, max_bytes};
        struct gda_byte_range from = {gda_pairwise_slot(call, common->comm.size + rank),
                                      GDA_SLOT_HEAD + gda_clip(part.bytes, at, large->chunk)};
        *(struct gda_part_range *)(call->window.base + from.at) = part;
        return gda_fifo_send(call, rank, turn, GDA_SENT_UP,
                             gda_pairwise_slot(call, common->comm.rank), from);
    }
    if (phase == GDA_SEND_RECEIPT)
        return gda_fifo_signal(common, rank, turn, GDA_SENT_DOWN);
    gda_status status =
        gda_fifo_wait(common, rank, turn, phase == GDA_AWAIT_CHUNK ? GDA_SENT_UP : GDA_SENT_DOWN);
    if (status != GDA_OK || phase == GDA_AWAIT_RECEIPT)
        return status;

    struct gda_part_range part =
        *(const struct gda_part_range *)(call->window.base + gda_pairwise_slot(call, rank));
    if (gda_varies(large) && at == gda_own_block() * large->chunk)
        gda_recv_parts(large, gda_own_block())[rank] = part;
    return gda_fifo_receive(common, rank, turn, GDA_SENT_UP,
                            GDA_SLOT_HEAD + gda_clip(part.bytes, at, large->chunk), 1);
}

/* Runs a phase with every rank of the other teams. It follows a sync. */
GDA_OUTLINED gda_status gda_pairwise_run_phase(const struct gda_inter_call *call,
                                               enum gda_pairwise_phase phase, uint64_t at,
                                               uint64_t max_bytes)
{
    const gda_dev_comm *comm = &call->large.common.comm;
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (entry, status == GDA_OK ? comm->size : 0) {
        int rank = (comm->rank + entry) % comm->size;
        if (gda_member_for(comm, rank) < 0)
            status = gda_pairwise_with(call, rank, phase, at, max_bytes);
    }
    return gda_group_status(gda_block(), status);
}

GDA_DEVICE gda_status gda_pairwise_deliver(const struct gda_inter_call *call,
                                           struct gda_call_state *state, uint64_t at)
{
    const struct gda_large_call *large = &call->large;

    GDA_COPY_EACH(rank, large->common.comm.size, {
        struct gda_part_range part = gda_part_from(large, state->block, rank);
        uint64_t bytes = gda_clip(part.bytes, at, large->chunk);
        gda_list_copy(0, entry, bytes ? large->common.recv + part.offset + at : NULL,
                      bytes ? gda_pairwise_source(call, rank, at) : NULL, bytes);
    })
    gda_status status = gda_pairwise_run_phase(call, GDA_SEND_RECEIPT, at, 0);
    if (status == GDA_OK)
        status = gda_pairwise_run_phase(call, GDA_AWAIT_RECEIPT, at, 0);
    return status == GDA_OK ? gda_team_barrier(state, GDA_READS_DONE) : status;
}

GDA_DEVICE gda_status gda_pairwise_run(const struct gda_inter_call *given,
                                       struct gda_call_state *state)
{
    const struct gda_inter_call *call = gda_inter_team_begin(given, state);
    const struct gda_large_call *large = &call->large;
    uint64_t at = state->block * large->chunk, max_bytes = large->slice;
    gda_status status = gda_varies(large) ? gda_parts_measure(large, &max_bytes) : GDA_OK;

    for (bool first = true; status == GDA_OK && (first || at < max_bytes); first = false) {
        gda_pairwise_stage(call, at);
        status = first ? gda_parts_exchange(large, state, gda_smem()->large.send, max_bytes)
                       : gda_team_barrier(state, GDA_RELEASE);
        if (status == GDA_OK)
            status = gda_pairwise_run_phase(call, GDA_SEND_CHUNK, at, max_bytes);
        /* No member may take another collective's message for a chunk. */
        if (status == GDA_OK && first)
            status = gda_teams_agree(call, state, 0);
        if (status == GDA_OK && first)
            status = gda_team_barrier(state, GDA_READS_DONE);
        if (status == GDA_OK)
            status = gda_pairwise_run_phase(call, GDA_AWAIT_CHUNK, at, max_bytes);
        if (status == GDA_OK && first && gda_varies(large))
            status = gda_parts_place(large, state->block, &max_bytes);
        if (status == GDA_OK)
            status = gda_pairwise_deliver(call, state, at);
        at += gda_block_count() * large->chunk;
    }
    return status;
}

GDA_COLLECTIVE(gda_pairwise, struct gda_inter_call, gda_pairwise_run)

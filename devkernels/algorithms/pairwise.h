/*
 * Pairwise all-to-all between teams, with equal or varying parts. A receiver pulls from its own
 * team. All that one team sends another goes along their rails, of which there are as many as the
 * smaller team has members. A rail's message has a cell for each member of the larger team, which
 * the senders fill and the receivers empty in their teams' net windows.
 *
 * No credits are needed. A block sends every rail peer every chunk, and at most one ahead of those
 * that it has received, so the peer's team is never four chunks behind.
 */
#pragma once

#include "devkernels/primitives/net_fifo.h"
#include "devkernels/primitives/parts.h"

struct gda_pair_chunk {
    uint64_t at; /* in each part */
    uint32_t index, slot;
    uint32_t stride; /* between cells. That of a varying part begins with a struct gda_part_range */
};

GDA_DEVICE struct gda_pair_chunk gda_pair_chunk_at(const struct gda_large_call *call,
                                                   uint32_t index, uint64_t first_turn)
{
    uint64_t at = ((uint64_t)index * gda_block_count() + gda_own_block()) * call->chunk;
    uint64_t stride = gda_varies(call) ? GDA_CELL_HEAD + call->chunk
                                       : (gda_clip(call->slice, at, call->chunk) + 15) / 16 * 16;
    struct gda_pair_chunk chunk = {at, index, (uint32_t)((first_turn + index) % GDA_PAIR_SLOTS),
                                   (uint32_t)stride};
    return chunk;
}

/* Where the ranks of a team keep their message from or to another team, in the net window. */
GDA_DEVICE uint64_t gda_pair_message_at(const struct gda_inter_call *call,
                                        struct gda_pair_chunk chunk, enum gda_side side,
                                        uint32_t team, uint32_t other)
{
    uint64_t set = 2 * (gda_own_block() * GDA_PAIR_SLOTS + chunk.slot) + side;
    return call->pairs_at + (set * (call->teams - 1) + other - (other > team)) * call->pair_bytes;
}

/* The cell for what comes from a rank of another team, or goes to it. */
GDA_DEVICE char *gda_pair_cell(const struct gda_inter_call *call, struct gda_pair_chunk chunk,
                               enum gda_side side, struct gda_seat theirs)
{
    struct gda_seat own = call->seat;
    /* Between equal teams, the receiver's rail carries it. */
    bool own_rail =
        own.members == theirs.members ? side == GDA_INCOMING : own.members < theirs.members;

    return gda_smem()->large.net_bases[own_rail ? own.member : theirs.member] +
           gda_pair_message_at(call, chunk, side, own.team, theirs.team) +
           (uint64_t)(own_rail ? theirs.member : own.member) * chunk.stride;
}

GDA_DEVICE uint64_t gda_cell_head(const struct gda_large_call *call)
{
    return gda_varies(call) ? GDA_CELL_HEAD : 0;
}

GDA_DEVICE char *gda_pairwise_staged(const struct gda_large_call *call, struct gda_pair_chunk chunk,
                                     int from, int to)
{
    const gda_dev_comm *comm = &call->common.comm;

    return gda_block_staging(call, gda_own_block(), gda_member_of(comm, from).control) +
           (chunk.slot * (uint32_t)comm->members + (uint32_t)to) * call->chunk;
}

/* Stages one chunk for each rank that cannot read it where it is. */
GDA_OUTLINED void gda_pairwise_stage(const struct gda_inter_call *call, struct gda_pair_chunk chunk,
                                     uint64_t max_bytes)
{
    const struct gda_large_call *large = &call->large;
    const gda_dev_comm *comm = &large->common.comm;
    bool mapped = gda_has_pointers(gda_smem()->large.send);

    GDA_COPY_EACH(rank, comm->size, {
        struct gda_part_range part = gda_part_to(large, rank);
        struct gda_seat seat = call->seats[rank];
        bool remote = seat.team != call->seat.team;
        char *to = remote ? gda_pair_cell(call, chunk, GDA_OUTGOING, seat)
                          : gda_pairwise_staged(large, chunk, comm->member, seat.member);
        part.max_bytes = max_bytes;
        if (remote && gda_varies(large))
            *(struct gda_part_range *)to = part;
        gda_list_copy(0, entry, to + (remote ? gda_cell_head(large) : 0),
                      large->common.send + part.offset + chunk.at,
                      remote || (!mapped && rank != comm->rank)
                          ? gda_clip(part.bytes, chunk.at, large->chunk)
                          : 0);
    })
}

/* Where every team signs for every other, the signatures go with the first chunk. */
GDA_DEVICE bool gda_pairwise_signs(const struct gda_inter_call *call)
{
    return call->schedule.all_sign && !call->schedule.top;
}

/* Every rail reads the heads of varying parts, and so must know that their sender agrees. */
GDA_DEVICE bool gda_pair_has_signature(const struct gda_inter_call *call,
                                       struct gda_pair_chunk chunk)
{
    return !chunk.index && gda_pairwise_signs(call) &&
           (!call->seat.member || gda_varies(&call->large));
}

GDA_DEVICE int gda_rail_peer(const struct gda_inter_call *call, int entry)
{
    return call->rail_peers[(call->seat.team + 1 + (uint32_t)entry) % call->teams];
}

/* Whether nothing has come of a peer's first chunk. */
GDA_DEVICE bool gda_pair_is_late(const struct gda_inter_call *call, struct gda_pair_chunk chunk,
                                 int peer, uint64_t signatures)
{
    if (gda_pair_has_signature(call, chunk))
        return !gda_has_word(call, signatures + call->seats[peer].team * GDA_SIGNATURE_BYTES);
    return !gda_has_arrived(gda_fifo_channel(&call->common.comm, peer, 0), GDA_SENT_UP);
}

/* One lane's work. Equal parts go as one message, and varying ones cell by cell. */
GDA_DEVICE gda_status gda_pairwise_with(const struct gda_inter_call *call,
                                        struct gda_pair_chunk chunk, enum gda_side side, int peer,
                                        uint64_t signatures)
{
    const struct gda_large_call *large = &call->large;
    const struct gda_common *common = &large->common;
    struct gda_seat own = call->seat, theirs = call->seats[peer];
    uint32_t cells = own.members > theirs.members ? own.members : theirs.members;
    uint64_t here = gda_pair_message_at(call, chunk, side, own.team, theirs.team);
    uint64_t there = gda_pair_message_at(call, chunk, GDA_INCOMING, theirs.team, own.team);
    bool sends = side == GDA_OUTGOING;
    gda_status status = GDA_OK;

    if (gda_pair_has_signature(call, chunk))
        status =
            sends ? gda_signature_send(call, peer, signatures + own.team * GDA_SIGNATURE_BYTES)
                  : gda_signature_check(call, peer, signatures + theirs.team * GDA_SIGNATURE_BYTES);
    GDA_NO_UNROLL
    for (uint32_t cell = 0; status == GDA_OK && cell < (gda_varies(large) ? cells : 1); cell++) {
        uint64_t at = (uint64_t)cell * chunk.stride;
        struct gda_byte_range message = {here + at, (uint64_t)cells * chunk.stride};
        uint32_t turn = chunk.index + cell;
        status = sends ? GDA_OK : gda_fifo_wait(common, peer, turn, GDA_SENT_UP);
        if (status != GDA_OK)
            break;
        if (gda_varies(large))
            message.bytes =
                GDA_CELL_HEAD +
                gda_clip(((const struct gda_part_range *)(call->window.base + message.at))->bytes,
                         chunk.at, large->chunk);
        message.at = gda_in_net_window(call, message.at);
        status = sends ? gda_fifo_send(call, peer, turn, GDA_SENT_UP,
                                       gda_in_net_window(call, there + at), message)
                       : gda_fifo_receive(common, peer, turn, GDA_SENT_UP, message.bytes, 1);
    }
    return status;
}

/* Sends a chunk to this rank's rail peers, or waits for theirs. It follows a sync. */
GDA_OUTLINED gda_status gda_pairwise_exchange(const struct gda_inter_call *call,
                                              struct gda_pair_chunk chunk, enum gda_side side,
                                              uint64_t signatures)
{
    int others = (int)call->teams - 1;
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (entry, status == GDA_OK ? others : 0) {
        int peer = gda_rail_peer(call, entry);
        if (peer < 0)
            continue;
        GDA_WATCH_ENTRIES(status, &call->common, entry,
                          side == GDA_INCOMING && !chunk.index ? others : 0, later,
                          gda_rail_peer(call, later),
                          gda_pair_is_late(call, chunk, gda_rail_peer(call, later), signatures))
        if (status == GDA_OK)
            status = gda_pairwise_with(call, chunk, side, peer, signatures);
    }
    return gda_group_status(gda_block(), status);
}

/* Learns the varying parts of the other teams from their first cells. */
GDA_DEVICE gda_status gda_pairwise_place(const struct gda_inter_call *call,
                                         struct gda_pair_chunk chunk, uint64_t *max_bytes)
{
    const struct gda_large_call *large = &call->large;

    GDA_EACH_ENTRY (rank, large->common.comm.size) {
        struct gda_seat seat = call->seats[rank];
        if (seat.team != call->seat.team)
            gda_recv_parts(large, gda_own_block())[rank] =
                *(const struct gda_part_range *)gda_pair_cell(call, chunk, GDA_INCOMING, seat);
    }
    return gda_parts_place(large, gda_own_block(), max_bytes);
}

GDA_DEVICE const char *gda_pairwise_source(const struct gda_inter_call *call,
                                           struct gda_pair_chunk chunk, int rank)
{
    const struct gda_large_call *large = &call->large;
    struct gda_seat seat = call->seats[rank];

    if (rank == large->common.comm.rank)
        return large->common.send + gda_part_to(large, rank).offset + chunk.at;
    if (seat.team != call->seat.team)
        return gda_pair_cell(call, chunk, GDA_INCOMING, seat) + gda_cell_head(large);
    uint64_t mapped_at = gda_smem()->large.headers[seat.member].send;
    return mapped_at ? (const char *)(mapped_at + chunk.at)
                     : gda_pairwise_staged(large, chunk, seat.member, call->seat.member);
}

GDA_OUTLINED void gda_pairwise_deliver(const struct gda_inter_call *call,
                                       struct gda_pair_chunk chunk)
{
    const struct gda_large_call *large = &call->large;

    GDA_COPY_EACH(rank, large->common.comm.size, {
        struct gda_part_range part = gda_part_from(large, gda_own_block(), rank);
        uint64_t bytes = gda_clip(part.bytes, chunk.at, large->chunk);
        gda_list_copy(0, entry, bytes ? large->common.recv + part.offset + chunk.at : NULL,
                      bytes ? gda_pairwise_source(call, chunk, rank) : NULL, bytes);
    })
}

/* The header exchange stands for the first chunk's barrier. */
GDA_DEVICE gda_status gda_pairwise_send(const struct gda_inter_call *call,
                                        struct gda_call_state *state, struct gda_pair_chunk chunk,
                                        uint64_t max_bytes)
{
    gda_pairwise_stage(call, chunk, max_bytes);
    gda_status status =
        chunk.index ? gda_inter_team_barrier(state, GDA_RELEASE)
                    : gda_parts_exchange(&call->large, state, gda_smem()->large.send, max_bytes);
    if (status != GDA_OK)
        return status;
    return gda_pairwise_exchange(call, chunk, GDA_OUTGOING, gda_signatures_at(call, state, 0));
}

GDA_DEVICE gda_status gda_pairwise_receive(const struct gda_inter_call *call,
                                           struct gda_call_state *state,
                                           struct gda_pair_chunk chunk, uint64_t *max_bytes)
{
    bool agrees = !chunk.index && !gda_pairwise_signs(call);
    gda_status status = agrees ? gda_teams_agree(call, state, 0) : GDA_OK;

    if (status == GDA_OK && agrees && gda_varies(&call->large))
        status = gda_inter_team_barrier(state, GDA_READS_DONE);
    if (status == GDA_OK)
        status =
            gda_pairwise_exchange(call, chunk, GDA_INCOMING, gda_signatures_at(call, state, 0));
    if (status == GDA_OK)
        status = gda_inter_team_barrier(state, GDA_RELEASE);
    if (status == GDA_OK && !chunk.index && gda_varies(&call->large))
        status = gda_pairwise_place(call, chunk, max_bytes);
    if (status == GDA_OK)
        gda_pairwise_deliver(call, chunk);
    return status;
}

/* Only the first chunk tells whether the ranks agree, and how many there are to come. */
GDA_DEVICE gda_status gda_pairwise_run(const struct gda_inter_call *given,
                                       struct gda_call_state *state)
{
    const struct gda_inter_call *call = gda_inter_team_begin(given, state);
    const struct gda_large_call *large = &call->large;
    uint64_t *turns =
        large->common.comm.control + GDA_PAIR_TURNS_AT(large->common.buffers_at, state->block);
    uint64_t first_turn = gda_arch_load(turns), max_bytes = large->slice;
    gda_status status = gda_varies(large) ? gda_parts_measure(large, &max_bytes) : GDA_OK;
    uint32_t sent = 0, received = 0;

    GDA_NO_UNROLL
    while (status == GDA_OK) {
        struct gda_pair_chunk next = gda_pair_chunk_at(large, sent, first_turn);
        if (!sent || (received && next.at < max_bytes && sent < received + GDA_PAIR_SLOTS / 2)) {
            status = gda_pairwise_send(call, state, next, max_bytes);
            sent++;
        } else if (received < sent) {
            status = gda_pairwise_receive(
                call, state, gda_pair_chunk_at(large, received++, first_turn), &max_bytes);
        } else {
            break;
        }
    }
    if (state->group.rank == 0)
        gda_arch_store(turns, first_turn + sent);
    return status == GDA_OK ? gda_inter_team_barrier(state, GDA_READS_DONE) : status;
}

GDA_COLLECTIVE(gda_pairwise, struct gda_inter_call, gda_pairwise_run)

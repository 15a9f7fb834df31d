/*
 * Hierarchical all-reduce between teams, and the collectives that are parts of it. Each rank owns
 * one slice. In every other team, an owner's rail peer reduces the slice of that team's inputs and
 * sends the partial. It receives the result, which its team reads from it. A reduce has one output,
 * and a broadcast one input.
 */
#pragma once

#include "devkernels/primitives/net_slots.h"

/* A chunk of one slice, in a whole buffer. */
struct gda_byte_range {
    uint64_t at, bytes;
};

GDA_DEVICE struct gda_byte_range gda_range_of(const struct gda_large_call *call, int owner,
                                              struct gda_chunk chunk)
{
    uint64_t at = (uint64_t)owner * call->slice + chunk.at;
    struct gda_byte_range range = {
        at, gda_clip(call->total, at, gda_clip(call->slice, chunk.at, chunk.span))};
    return range;
}

GDA_DEVICE bool gda_hierarchical_reduces(const struct gda_large_call *call)
{
    return call->common.func != GDA_FUNC_ALL_GATHER && call->broadcast_root < 0;
}

/* A reduce-scatter writes only its own output, so it has nothing to release. */
GDA_DEVICE enum gda_barrier_order gda_hierarchical_exit_order(const struct gda_large_call *call)
{
    return call->common.func != GDA_FUNC_REDUCE_SCATTER ? GDA_RELEASE : GDA_READS_DONE;
}

/* Whether a team has inputs for other teams' slices, and whether it wants their results. */
GDA_DEVICE bool gda_team_sends(const struct gda_large_call *call, int team)
{
    int root = call->broadcast_root;
    return root < 0 ? call->common.func != GDA_FUNC_ALL_GATHER
                    : call->staging.routes[root].team == team;
}

GDA_DEVICE bool gda_team_receives(const struct gda_large_call *call, int team)
{
    int root = call->reduce_root;
    return root < 0 ? call->common.func != GDA_FUNC_REDUCE_SCATTER
                    : call->staging.routes[root].team == team;
}

GDA_DEVICE const char *gda_hierarchical_input(const struct gda_large_call *call, int member,
                                              int owner, struct gda_chunk chunk)
{
    uint64_t at = gda_range_of(call, owner, chunk).at,
             mapped_at = gda_smem()->large.headers[member].send;

    if (call->common.func == GDA_FUNC_ALL_GATHER)
        return call->common.send + chunk.at;
    if (member == call->common.comm.member)
        return call->common.send + at;
    return mapped_at ? (const char *)(mapped_at + at) : gda_staged_input(call, member, owner);
}

/* The one input of a broadcast or an all-gather, where it is in this team. */
GDA_DEVICE const char *gda_hierarchical_origin(const struct gda_large_call *call, int owner,
                                               struct gda_chunk chunk)
{
    int root = call->broadcast_root;
    return gda_hierarchical_input(call, root < 0 ? 0 : call->staging.routes[root].member, owner,
                                  chunk);
}

/* Copies to the first `targets` that are listed. */
GDA_DEVICE void gda_hierarchical_copy(const char *from, int targets, uint64_t bytes)
{
    struct gda_operands *operands = gda_operands_of(0);

    GDA_EACH_ENTRY (target, targets)
        gda_list_copy(0, target, operands->to[target], from, bytes);
    gda_block_copy(targets, gda_whole_work());
}

/* Reduces the team's inputs for one slice into the first `targets` that are listed. */
GDA_DEVICE void gda_hierarchical_reduce(const struct gda_large_call *call, int owner,
                                        struct gda_chunk chunk, int targets)
{
    const struct gda_common *common = &call->common;
    struct gda_reduction reduction = {gda_range_of(call, owner, chunk).bytes,
                                      0,
                                      common->comm.members,
                                      targets,
                                      0,
                                      common->op,
                                      (gda_type)common->type};

    GDA_EACH_ENTRY (member, common->comm.members) {
        gda_operands_of(0)->from[member] = gda_hierarchical_input(call, member, owner, chunk);
        gda_operands_of(0)->scale[member] = gda_smem()->large.headers[member].scalar;
    }
    gda_block_reduce(reduction);
}

/* Stages what other members will read of an input that they have not mapped. */
GDA_DEVICE void gda_hierarchical_stage(const struct gda_large_call *call, struct gda_chunk chunk)
{
    int self = call->common.comm.member;

    if (gda_has_pointers(gda_smem()->large.send))
        return;
    GDA_COPY_FOR_EACH_RANK(call, {
        struct gda_byte_range range = gda_range_of(call, rank, chunk);
        gda_list_copy(0, entry, gda_staged_input(call, self, rank), call->common.send + range.at,
                      call->staging.routes[rank].reducer == self ? 0 : range.bytes);
    })
}

/* This team's contribution to one slice, into the first `targets` that are listed. */
GDA_DEVICE void gda_hierarchical_contribute(const struct gda_large_call *call, int owner,
                                            struct gda_chunk chunk, int targets)
{
    if (gda_hierarchical_reduces(call))
        gda_hierarchical_reduce(call, owner, chunk, targets);
    else
        gda_hierarchical_copy(gda_hierarchical_origin(call, owner, chunk), targets,
                              gda_range_of(call, owner, chunk).bytes);
}

GDA_DEVICE void gda_hierarchical_target(int target, char *to)
{
    if (gda_block().rank == (unsigned)target % gda_block().size)
        gda_operands_of(0)->to[target] = to;
}

/* Lists where this rank's result goes, and returns how many places that is. */
GDA_DEVICE int gda_hierarchical_results(const struct gda_large_call *call, struct gda_chunk chunk)
{
    const struct gda_common *common = &call->common;

    if (common->func == GDA_FUNC_REDUCE_SCATTER) {
        gda_hierarchical_target(0, common->recv + chunk.at);
        return 1;
    }
    gda_hierarchical_target(0, gda_staged_result(call, common->comm.member));
    gda_hierarchical_target(1, gda_slot_data(call, gda_hierarchical_slot(&call->staging, 0)));
    return 2;
}

/* Sends this team's partials to their owners, and waits for those of this rank's own slice. */
GDA_DEVICE gda_status gda_hierarchical_partials(const struct gda_large_call *call,
                                                const struct gda_call_state *state,
                                                struct gda_chunk chunk)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t ours = gda_hierarchical_slot(staging, 1 + staging->team);
    uint64_t own_bytes = gda_range_of(call, call->common.comm.rank, chunk).bytes;
    bool sends = gda_team_sends(call, staging->team);
    gda_status status = GDA_OK;

    /* This rank's own slice comes last, while the others' partials travel. */
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i <= staging->remote_owner_count; i++) {
        struct gda_peer_slot remote_owner = staging->remote_owners[i];
        bool own = i == staging->remote_owner_count;
        uint64_t slot = own ? ours
                            : gda_hierarchical_slot(staging, 1 + staging->teams + staging->slots +
                                                                 remote_owner.slot);
        if (sends) {
            gda_hierarchical_target(0, gda_slot_data(call, slot));
            gda_hierarchical_contribute(call, remote_owner.rank, chunk, 1);
        }
        if (own)
            break;
        if (state->group.rank == 0)
            gda_slot_write_header(call, state, slot);
        status = gda_slot_send(call, remote_owner.rank, ours, slot,
                               sends ? gda_range_of(call, remote_owner.rank, chunk).bytes : 0);
    }
    GDA_NO_UNROLL
    for (int team = 0; status == GDA_OK && team < staging->teams; team++)
        if (team != staging->team)
            status = gda_slot_wait(call, state, staging->rail_peers[team].rank,
                                   gda_hierarchical_slot(staging, 1 + team),
                                   gda_team_sends(call, team) ? own_bytes : 0);
    return status;
}

/* Makes this rank's result from the teams' partials. */
GDA_DEVICE void gda_hierarchical_combine(const struct gda_large_call *call, uint64_t bytes,
                                         int targets)
{
    const struct gda_common *common = &call->common;
    const struct gda_staging *staging = &call->staging;
    int first = call->broadcast_root < 0 ? 0 : staging->routes[call->broadcast_root].team;
    const char *partials = gda_slot_data(call, gda_hierarchical_slot(staging, 1 + first));
    struct gda_reduction reduction = {bytes,
                                      GDA_SLOT_HEAD + staging->chunk,
                                      staging->teams,
                                      targets,
                                      common->op == GDA_AVG ? common->comm.size : 0,
                                      common->op == GDA_PREMUL_SUM ? (uint8_t)GDA_SUM : common->op,
                                      (gda_type)common->type};

    if (call->broadcast_root >= 0) {
        gda_hierarchical_copy(partials, targets, bytes);
        return;
    }
    if (gda_block().rank == 0)
        gda_operands_of(0)->from[0] = partials;
    gda_block_reduce(reduction);
}

/* Sends this rank's result to its rail peers, and waits for those of its remote owners. */
GDA_DEVICE gda_status gda_hierarchical_return(const struct gda_large_call *call,
                                              const struct gda_call_state *state,
                                              struct gda_chunk chunk)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t result = gda_hierarchical_slot(staging, 0);
    uint64_t bytes = gda_range_of(call, call->common.comm.rank, chunk).bytes;
    bool receives = gda_team_receives(call, staging->team);
    gda_status status = GDA_OK;

    if (state->group.rank == 0)
        gda_slot_write_header(call, state, result);
    /* Each team starts with the next, so that they do not all send to the same one at once. */
    GDA_NO_UNROLL
    for (int i = 1; status == GDA_OK && i < staging->teams; i++) {
        int team = (staging->team + i) % staging->teams;
        struct gda_peer_slot rail_peer = staging->rail_peers[team];
        status = gda_slot_send(call, rail_peer.rank,
                               gda_hierarchical_slot(staging, 1 + staging->teams + rail_peer.slot),
                               result, gda_team_receives(call, team) ? bytes : 0);
    }
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i < staging->remote_owner_count; i++) {
        struct gda_peer_slot remote_owner = staging->remote_owners[i];
        status =
            gda_slot_wait(call, state, remote_owner.rank,
                          gda_hierarchical_slot(staging, 1 + staging->teams + remote_owner.slot),
                          receives ? gda_range_of(call, remote_owner.rank, chunk).bytes : 0);
    }
    return status;
}

GDA_DEVICE const char *gda_hierarchical_result_of(const struct gda_large_call *call, int owner)
{
    const struct gda_staging *staging = &call->staging;
    struct gda_route route = staging->routes[owner];

    if (route.member >= 0)
        return gda_staged_result(call, route.member);
    return gda_smem()->large.net_bases[route.reducer] + GDA_SLOT_HEAD +
           gda_hierarchical_slot(staging, 1 + staging->teams + route.slot);
}

/* Follows a barrier behind the staging of the inputs. The barrier in here frees those, and the next
 * step's, or the next call's header, frees the results. */
GDA_DEVICE gda_status gda_hierarchical_step(const struct gda_large_call *call,
                                            struct gda_call_state *state, struct gda_chunk chunk)
{
    const struct gda_common *common = &call->common;
    gda_status status = gda_hierarchical_partials(call, state, chunk);

    if (status == GDA_OK && common->func == GDA_FUNC_BARRIER && state->block == 0)
        status = gda_await_puts(call);
    if (status != GDA_OK)
        return status;
    int targets = gda_hierarchical_results(call, chunk);
    if (common->func != GDA_FUNC_ALL_GATHER)
        gda_hierarchical_combine(call, gda_range_of(call, common->comm.rank, chunk).bytes, targets);
    else
        gda_hierarchical_contribute(call, common->comm.rank, chunk, targets);
    status = gda_hierarchical_return(call, state, chunk);
    if (status == GDA_OK)
        status = gda_team_barrier(state, gda_hierarchical_exit_order(call));
    if (status != GDA_OK || common->func == GDA_FUNC_REDUCE_SCATTER ||
        (call->reduce_root >= 0 && call->reduce_root != common->comm.rank))
        return status;
    GDA_COPY_FOR_EACH_RANK(call, {
        struct gda_byte_range range = gda_range_of(call, rank, chunk);
        gda_list_copy(0, entry, common->recv + range.at, gda_hierarchical_result_of(call, rank),
                      range.bytes);
    })
    return GDA_OK;
}

GDA_DEVICE struct gda_chunk gda_first_chunk(const struct gda_large_call *call)
{
    struct gda_chunk chunk = {gda_own_block() * call->chunk, call->chunk, 0};
    return chunk;
}

GDA_DEVICE gda_status gda_hierarchical_run(const struct gda_large_call *given,
                                           struct gda_call_state *state)
{
    const struct gda_large_call *call = gda_call_in_smem(given);
    const gda_dev_comm *comm = &call->common.comm;

    *state = gda_call_begin(&call->common, state->block);
    gda_inter_team_begin(call, state->block);
    GDA_EACH_ENTRY (member, comm->members)
        gda_smem()->large.net_bases[member] =
            (char *)gda_peer_pointer(gda_channel_to(comm, gda_member_of(comm, member).rank, 0),
                                     gda_at(call->staging.net_window, 0), 0);
    struct gda_chunk chunk = gda_first_chunk(call);
    gda_hierarchical_stage(call, chunk);
    /* No member writes to another's output. */
    struct gda_peer_pointers unmapped = {NULL, 0, 0};
    gda_status status = gda_buffers_exchange(call, state, gda_smem()->large.send, unmapped);
    while (status == GDA_OK) {
        status = gda_hierarchical_step(call, state, chunk);
        chunk.at += gda_block_count() * chunk.span;
        if (status != GDA_OK || chunk.at >= call->slice)
            break;
        gda_hierarchical_stage(call, chunk);
        status = gda_team_barrier(state, GDA_RELEASE);
    }
    return status;
}

GDA_COLLECTIVE(gda_hierarchical, struct gda_large_call, gda_hierarchical_run)

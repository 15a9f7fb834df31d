/*
 * Two-shot all-reduce (a reduce-scatter, then an all-gather), and the collectives that are parts of
 * it. Each rank owns one slice: it reduces that slice of every input, and the result goes to every
 * output. A reduce has one output, and a broadcast one input.
 *
 * Between teams it is hierarchical. In every other team, an owner's rail peer reduces the slice of
 * that team's inputs and sends the partial. It receives the result, which its team reads from it.
 */
#pragma once

#include "devkernels/primitives/net_slots.h"

/* The same range of every slice. */
struct gda_chunk {
    uint64_t at, span;
};

/* That chunk of one slice, in a whole buffer. */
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

GDA_DEVICE bool gda_two_shot_reduces(const struct gda_large_call *call)
{
    return call->common.func != GDA_FUNC_ALL_GATHER && call->broadcast_root < 0;
}

/* A reduce-scatter writes only its own output, so it has nothing to release. */
GDA_DEVICE enum gda_barrier_order gda_two_shot_exit_order(const struct gda_large_call *call)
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

GDA_DEVICE const char *gda_two_shot_input(const struct gda_large_call *call, int member, int owner,
                                          struct gda_chunk chunk)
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
GDA_DEVICE const char *gda_two_shot_origin(const struct gda_large_call *call, int owner,
                                           struct gda_chunk chunk)
{
    int root = call->broadcast_root;
    return gda_two_shot_input(call, root < 0 ? 0 : call->staging.routes[root].member, owner, chunk);
}

/* Copies to the first `targets` that are listed. */
GDA_DEVICE void gda_two_shot_copy(const char *from, int targets, uint64_t bytes)
{
    struct gda_operands *operands = &gda_smem()->operands;

    GDA_EACH_ENTRY (target, targets)
        gda_list_copy(target, operands->to[target], from, bytes);
    gda_block_copy(targets, gda_this_block());
}

/* Reduces the team's inputs for one slice into the first `targets` that are listed. */
GDA_DEVICE void gda_two_shot_reduce(const struct gda_large_call *call, int owner,
                                    struct gda_chunk chunk, int targets,
                                    struct gda_partition partition)
{
    const struct gda_common *common = &call->common;
    bool divides = common->op == GDA_AVG && call->staging.teams == 1;
    struct gda_reduction reduction = {gda_range_of(call, owner, chunk).bytes,
                                      0,
                                      common->comm.members,
                                      targets,
                                      divides ? common->comm.size : 0,
                                      common->op,
                                      partition};

    GDA_EACH_ENTRY (member, common->comm.members) {
        gda_smem()->operands.from[member] = gda_two_shot_input(call, member, owner, chunk);
        gda_smem()->operands.scale[member] = gda_smem()->large.headers[member].scalar;
    }
    gda_block_reduce((gda_type)common->type, reduction);
}

GDA_DEVICE void gda_two_shot_zero_copy(const struct gda_large_call *call)
{
    const struct gda_common *common = &call->common;
    struct gda_smem *smem = gda_smem();
    struct gda_chunk all = {0, call->slice};
    struct gda_byte_range range = gda_range_of(call, common->comm.rank, all);
    int members = common->comm.members;

    if (gda_two_shot_reduces(call)) {
        bool scatters = common->func == GDA_FUNC_REDUCE_SCATTER;
        int targets = scatters || call->reduce_root >= 0 ? 1 : members;
        GDA_EACH_ENTRY (target, targets) {
            uint64_t recv =
                smem->large.headers[call->reduce_root < 0 ? target : call->reduce_root].recv;
            smem->operands.to[target] = scatters ? common->recv : (char *)(recv + range.at);
        }
        gda_two_shot_reduce(call, common->comm.rank, all, targets, gda_whole_grid());
        return;
    }

    /* An owner reads its slice from a broadcast's root once, and passes its own copy on. */
    const char *from = gda_two_shot_origin(call, common->comm.rank, all);
    int done = -1;
    if (call->broadcast_root >= 0) {
        if (gda_block().rank == 0)
            gda_list_copy(0, common->recv + range.at, from, range.bytes);
        gda_block_copy(1, gda_whole_grid());
        done = smem->large.headers[call->broadcast_root].send ==
                       smem->large.headers[call->broadcast_root].recv
                   ? call->broadcast_root
                   : -1;
        from = common->recv + range.at;
    }
    GDA_EACH_ENTRY (member, members)
        gda_list_copy(member, (char *)(smem->large.headers[member].recv + range.at), from,
                      member == done ? 0 : range.bytes);
    gda_block_copy(members, gda_whole_grid());
}

/* Stages what other members will read of an input that they have not mapped. */
GDA_DEVICE void gda_two_shot_stage(const struct gda_large_call *call, struct gda_chunk chunk)
{
    int self = call->common.comm.member;

    if (call->send.views || call->send.offset)
        return;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_byte_range range = gda_range_of(call, rank, chunk);
        gda_list_copy(entry, gda_staged_input(call, self, rank), call->common.send + range.at,
                      call->staging.routes[rank].reducer == self ? 0 : range.bytes);
    })
}

/* This team's contribution to one slice, into the first `targets` that are listed. */
GDA_DEVICE void gda_two_shot_contribute(const struct gda_large_call *call, int owner,
                                        struct gda_chunk chunk, int targets)
{
    if (gda_two_shot_reduces(call))
        gda_two_shot_reduce(call, owner, chunk, targets, gda_this_block());
    else
        gda_two_shot_copy(gda_two_shot_origin(call, owner, chunk), targets,
                          gda_range_of(call, owner, chunk).bytes);
}

GDA_DEVICE void gda_two_shot_target(int target, char *to)
{
    if (gda_block().rank == (unsigned)target % gda_block().size)
        gda_smem()->operands.to[target] = to;
}

/* Whether an owner writes its result over the staged inputs that it has just read. Between a CPU's
 * caches those lines then move twice, where a result of its own would make it four times. */
GDA_DEVICE bool gda_result_replaces_input(const struct gda_large_call *call)
{
    return GDA_PRIVATE_CACHES && call->common.func == GDA_FUNC_ALL_REDUCE &&
           call->staging.teams == 1;
}

/* Lists where this rank's result goes, and returns how many places that is. */
GDA_DEVICE int gda_two_shot_results(const struct gda_large_call *call, struct gda_chunk chunk)
{
    const struct gda_common *common = &call->common;

    if (common->func == GDA_FUNC_REDUCE_SCATTER) {
        gda_two_shot_target(0, common->recv + chunk.at);
        return 1;
    }
    if (gda_result_replaces_input(call)) {
        int self = common->comm.member, members = common->comm.members;
        gda_two_shot_target(0, common->recv + gda_range_of(call, self, chunk).at);
        for (int target = 1; target < members; target++)
            gda_two_shot_target(target, gda_staged_input(call, (self + target) % members, self));
        return members;
    }
    gda_two_shot_target(0, gda_staged_result(call, common->comm.member));
    if (call->staging.teams == 1)
        return 1;
    gda_two_shot_target(1, gda_slot_data(call, gda_two_shot_slot(&call->staging, 0)));
    return 2;
}

/* Sends this team's partials to their owners, and waits for those of this rank's own slice. */
GDA_DEVICE gda_status gda_two_shot_partials(const struct gda_large_call *call,
                                            const struct gda_call_state *state,
                                            struct gda_chunk chunk)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t ours = gda_two_shot_slot(staging, 1 + staging->team);
    uint64_t own_bytes = gda_range_of(call, call->common.comm.rank, chunk).bytes;
    bool sends = gda_team_sends(call, staging->team);
    gda_status status = GDA_OK;

    /* This rank's own slice comes last, while the others' partials travel. */
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i <= staging->remote_owner_count; i++) {
        struct gda_peer_slot remote_owner = staging->remote_owners[i];
        bool own = i == staging->remote_owner_count;
        uint64_t slot = own ? ours
                            : gda_two_shot_slot(staging, 1 + staging->teams + staging->slots +
                                                             remote_owner.slot);
        if (sends) {
            gda_two_shot_target(0, gda_slot_data(call, slot));
            gda_two_shot_contribute(call, remote_owner.rank, chunk, 1);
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
                                   gda_two_shot_slot(staging, 1 + team),
                                   gda_team_sends(call, team) ? own_bytes : 0);
    return status;
}

/* Makes this rank's result from the teams' partials. */
GDA_DEVICE void gda_two_shot_combine(const struct gda_large_call *call, uint64_t bytes, int targets)
{
    const struct gda_common *common = &call->common;
    const struct gda_staging *staging = &call->staging;
    int first = call->broadcast_root < 0 ? 0 : staging->routes[call->broadcast_root].team;
    const char *partials = gda_slot_data(call, gda_two_shot_slot(staging, 1 + first));
    struct gda_reduction reduction = {bytes,
                                      GDA_SLOT_HEAD + staging->chunk,
                                      staging->teams,
                                      targets,
                                      common->op == GDA_AVG ? common->comm.size : 0,
                                      common->op == GDA_PREMUL_SUM ? (uint8_t)GDA_SUM : common->op,
                                      gda_this_block()};

    if (call->broadcast_root >= 0) {
        gda_two_shot_copy(partials, targets, bytes);
        return;
    }
    if (gda_block().rank == 0)
        gda_smem()->operands.from[0] = partials;
    gda_block_reduce((gda_type)common->type, reduction);
}

/* Sends this rank's result to its rail peers, and waits for those of its remote owners. */
GDA_DEVICE gda_status gda_two_shot_return(const struct gda_large_call *call,
                                          const struct gda_call_state *state,
                                          struct gda_chunk chunk)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t result = gda_two_shot_slot(staging, 0);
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
                               gda_two_shot_slot(staging, 1 + staging->teams + rail_peer.slot),
                               result, gda_team_receives(call, team) ? bytes : 0);
    }
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i < staging->remote_owner_count; i++) {
        struct gda_peer_slot remote_owner = staging->remote_owners[i];
        status = gda_slot_wait(call, state, remote_owner.rank,
                               gda_two_shot_slot(staging, 1 + staging->teams + remote_owner.slot),
                               receives ? gda_range_of(call, remote_owner.rank, chunk).bytes : 0);
    }
    return status;
}

GDA_DEVICE const char *gda_two_shot_result_of(const struct gda_large_call *call, int owner,
                                              const char *output)
{
    const struct gda_staging *staging = &call->staging;
    struct gda_route route = staging->routes[owner];
    int self = call->common.comm.member;

    if (gda_result_replaces_input(call))
        return owner == self ? output : gda_staged_input(call, self, owner);
    if (route.member >= 0)
        return gda_staged_result(call, route.member);
    return gda_smem()->large.net_bases[route.reducer] + GDA_SLOT_HEAD +
           gda_two_shot_slot(staging, 1 + staging->teams + route.slot);
}

/* Follows a barrier behind the staging of the inputs. The barrier in here frees those, and the next
 * step's, or the next call's header, frees the results. A result that replaces a staged input lies
 * where only that member reads it, before it stages again. */
GDA_DEVICE gda_status gda_two_shot_step(const struct gda_large_call *call,
                                        struct gda_call_state *state, struct gda_chunk chunk)
{
    const struct gda_common *common = &call->common;
    bool inter_team = call->staging.teams > 1;
    gda_status status = inter_team ? gda_two_shot_partials(call, state, chunk) : GDA_OK;

    if (inter_team && status == GDA_OK && common->func == GDA_FUNC_BARRIER && state->block == 0)
        status = gda_await_puts(call);
    if (status != GDA_OK)
        return status;
    int targets = gda_two_shot_results(call, chunk);
    if (inter_team && common->func != GDA_FUNC_ALL_GATHER)
        gda_two_shot_combine(call, gda_range_of(call, common->comm.rank, chunk).bytes, targets);
    else
        gda_two_shot_contribute(call, common->comm.rank, chunk, targets);
    if (inter_team)
        status = gda_two_shot_return(call, state, chunk);
    if (status == GDA_OK)
        status = gda_team_barrier(state, gda_two_shot_exit_order(call));
    if (status != GDA_OK || common->func == GDA_FUNC_REDUCE_SCATTER ||
        (call->reduce_root >= 0 && call->reduce_root != common->comm.rank))
        return status;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_byte_range range = gda_range_of(call, rank, chunk);
        char *output = common->recv + range.at;
        gda_list_copy(entry, output, gda_two_shot_result_of(call, rank, output), range.bytes);
    })
    return GDA_OK;
}

GDA_DEVICE struct gda_chunk gda_first_chunk(const struct gda_large_call *call)
{
    struct gda_chunk chunk = {gda_block_index() * call->chunk, call->chunk};
    return chunk;
}

/* Outlined code reads kernel arguments slowly, so this copies them to shared memory. */
GDA_DEVICE const struct gda_large_call *gda_call_in_smem(const struct gda_large_call *call)
{
    if (!GDA_SLOW_ARGUMENTS)
        return call;
    struct gda_large_call *copy = &gda_smem()->large.call;
    GDA_EACH_ENTRY (word, (int)(sizeof *call / sizeof(gda_any_word)))
        ((gda_any_word *)copy)[word] = ((const gda_any_word *)call)[word];
    gda_sync(gda_block());
    return copy;
}

struct gda_outcome {
    gda_status status;
    uint64_t barriers;
};

/* Outlined, so that its state takes no registers from the zero-copy code. */
GDA_OUTLINED struct gda_outcome gda_two_shot_staged(const struct gda_large_call *given,
                                                    uint64_t sequence, uint64_t barriers)
{
    gda_assume_flat();
    const struct gda_large_call *call = gda_call_in_smem(given);
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_call_state state = {&call->common, gda_block(), gda_block_index(),
                                   sequence,      barriers,    0};
    struct gda_chunk chunk = gda_first_chunk(call);
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (member, call->staging.teams > 1 ? comm->members : 0)
        gda_smem()->large.net_bases[member] =
            (char *)gda_peer_pointer(gda_channel_to(comm, gda_member_of(comm, member).rank, 0),
                                     gda_at(call->staging.net_window, 0), 0);
    while (status == GDA_OK) {
        status = gda_two_shot_step(call, &state, chunk);
        chunk.at += gda_block_count() * chunk.span;
        if (status != GDA_OK || chunk.at >= call->slice)
            break;
        gda_two_shot_stage(call, chunk);
        status = gda_team_barrier(&state, GDA_RELEASE);
    }
    struct gda_outcome outcome = {status, state.barriers};
    return outcome;
}

GDA_DEVICE gda_status gda_two_shot_run(const struct gda_large_call *call,
                                       struct gda_call_state *state)
{
    gda_two_shot_stage(call, gda_first_chunk(call));
    gda_header_release(call);
    *state = gda_call_begin(&call->common);
    GDA_EACH_ENTRY (member, call->common.comm.members) {
        struct gda_header header;
        header.send = gda_pointer_at(call->send, member);
        header.recv = gda_pointer_at(call->recv, member);
        header.scalar = gda_own_scalar(&call->common);
        gda_header_list(state, member, header);
    }
    gda_status status = gda_header_exchange(call, state);
    if (status != GDA_OK)
        return status;
    if (GDA_UNLIKELY(gda_must_stage(call, GDA_NEEDS_BOTH_BUFFERS))) {
        struct gda_outcome outcome = gda_two_shot_staged(call, state->sequence, state->barriers);
        state->barriers = outcome.barriers;
        return outcome.status;
    }
    /* For a barrier, the header exchange was all. */
    if (!call->total)
        return GDA_OK;
    gda_two_shot_zero_copy(call);
    return gda_team_barrier(state, gda_two_shot_exit_order(call));
}

GDA_COLLECTIVE(gda_two_shot, struct gda_large_call, gda_two_shot_run)

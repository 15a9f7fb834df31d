/*
 * All-reduce, and the collectives that are parts of it. Each rank owns one slice: it folds that
 * slice of every input, and the result goes to every output. A reduce has one output, and a
 * broadcast one input. A reduce-scatter is the first half, and an all-gather the second.
 *
 * In every other team one deputy stands in for an owner. It folds its team's inputs and sends the
 * partial, then receives the result, which its team reads from it.
 */
#ifndef DEVKERNELS_ALGORITHMS_TWO_SHOT_H
#define DEVKERNELS_ALGORITHMS_TWO_SHOT_H

#include "devkernels/primitives/net_slots.h"

/* The same stretch of every slice. */
struct gda_stretch {
    uint64_t at, span;
};

/* That stretch of one slice, in a whole buffer. */
struct gda_cut {
    uint64_t at, bytes;
};

GDA_DEVICE struct gda_cut gda_cut_of(const struct gda_large_call *call, int owner,
                                     struct gda_stretch stretch)
{
    uint64_t at = (uint64_t)owner * call->slice + stretch.at;
    struct gda_cut piece = {
        at, gda_clip(call->total, at, gda_clip(call->slice, stretch.at, stretch.span))};
    return piece;
}

GDA_DEVICE bool gda_flow_folds(const struct gda_large_call *call)
{
    return call->common.site != GDA_IN_ALL_GATHER && call->only_from < 0;
}

/* A reduce-scatter writes only its own output, so it has nothing to release. */
GDA_DEVICE enum gda_barrier_order gda_flow_exit_order(const struct gda_large_call *call)
{
    return call->common.site != GDA_IN_REDUCE_SCATTER ? GDA_RELEASE : GDA_READS_DONE;
}

/* Whether a team has inputs for other teams' slices, and whether it wants their results. */
GDA_DEVICE bool gda_team_gives(const struct gda_large_call *call, int team)
{
    int root = call->only_from;
    return root < 0 ? call->common.site != GDA_IN_ALL_GATHER
                    : call->staging.routes[root].team == team;
}

GDA_DEVICE bool gda_team_takes(const struct gda_large_call *call, int team)
{
    int root = call->only_to;
    return root < 0 ? call->common.site != GDA_IN_REDUCE_SCATTER
                    : call->staging.routes[root].team == team;
}

GDA_DEVICE const char *gda_flow_input(const struct gda_large_call *call, int member, int owner,
                                      struct gda_stretch stretch)
{
    uint64_t at = gda_cut_of(call, owner, stretch).at,
             exposed = gda_port_desk()->large.send[member];

    if (call->common.site == GDA_IN_ALL_GATHER)
        return call->common.send + stretch.at;
    if (member == call->common.comm.member)
        return call->common.send + at;
    return exposed ? (const char *)(exposed + at) : gda_near_input(call, member, owner);
}

/* The one input of a broadcast or an all-gather, where it is in this team. */
GDA_DEVICE const char *gda_flow_origin(const struct gda_large_call *call, int owner,
                                       struct gda_stretch stretch)
{
    int root = call->only_from;
    return gda_flow_input(call, root < 0 ? 0 : call->staging.routes[root].member, owner, stretch);
}

/* Copies to the first `targets` on the desk. */
GDA_DEVICE void gda_flow_spread(const char *from, int targets, uint64_t bytes)
{
    struct gda_ends *ends = &gda_port_desk()->large.ends;

    GDA_EACH_ENTRY (target, targets)
        gda_list_copy(target, ends->to[target], from, bytes);
    gda_port_copy_all(targets, gda_this_block());
}

/* Folds the team's inputs for one slice into the first `targets` on the desk. */
GDA_DEVICE void gda_flow_fold(const struct gda_large_call *call, int owner,
                              struct gda_stretch stretch, int targets, struct gda_share share)
{
    const struct gda_common *common = &call->common;
    bool divides = common->op == GDA_AVG && call->staging.teams == 1;
    struct gda_reduction reduction = {gda_cut_of(call, owner, stretch).bytes,
                                      0,
                                      common->comm.members,
                                      targets,
                                      divides ? common->comm.size : 0,
                                      common->op,
                                      share};

    GDA_EACH_ENTRY (member, common->comm.members)
        gda_port_desk()->large.ends.from[member] = gda_flow_input(call, member, owner, stretch);
    gda_port_reduce((gda_type)common->type, reduction);
}

GDA_DEVICE void gda_flow_direct(const struct gda_large_call *call)
{
    const struct gda_common *common = &call->common;
    union gda_desk *desk = gda_port_desk();
    struct gda_stretch all = {0, call->slice};
    struct gda_cut piece = gda_cut_of(call, common->comm.rank, all);
    int members = common->comm.members;

    if (gda_flow_folds(call)) {
        bool scatters = common->site == GDA_IN_REDUCE_SCATTER;
        int targets = scatters || call->only_to >= 0 ? 1 : members;
        GDA_EACH_ENTRY (target, targets) {
            uint64_t recv = desk->large.recv[call->only_to < 0 ? target : call->only_to];
            desk->large.ends.to[target] = scatters ? common->recv : (char *)(recv + piece.at);
        }
        gda_flow_fold(call, common->comm.rank, all, targets, gda_whole_grid());
        return;
    }

    /* An owner reads its slice from a broadcast's root once, and passes its own copy on. */
    const char *from = gda_flow_origin(call, common->comm.rank, all);
    int done = -1;
    if (call->only_from >= 0) {
        if (gda_block().rank == 0)
            gda_list_copy(0, common->recv + piece.at, from, piece.bytes);
        gda_port_copy_all(1, gda_whole_grid());
        done = desk->large.send[call->only_from] == desk->large.recv[call->only_from]
                   ? call->only_from
                   : -1;
        from = common->recv + piece.at;
    }
    GDA_EACH_ENTRY (member, members)
        gda_list_copy(member, (char *)(desk->large.recv[member] + piece.at), from,
                      member == done ? 0 : piece.bytes);
    gda_port_copy_all(members, gda_whole_grid());
}

/* Stages what other members will read of an input that they have not mapped. */
GDA_DEVICE void gda_flow_stage(const struct gda_large_call *call, struct gda_stretch stretch)
{
    int self = call->common.comm.member;

    if (call->send.views || call->send.offset)
        return;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_cut piece = gda_cut_of(call, rank, stretch);
        gda_list_copy(entry, gda_near_input(call, self, rank), call->common.send + piece.at,
                      call->staging.routes[rank].holder == self ? 0 : piece.bytes);
    })
}

/* What this team gives to one slice, into the first `targets` on the desk. */
GDA_DEVICE void gda_flow_give(const struct gda_large_call *call, int owner,
                              struct gda_stretch stretch, int targets)
{
    if (gda_flow_folds(call))
        gda_flow_fold(call, owner, stretch, targets, gda_this_block());
    else
        gda_flow_spread(gda_flow_origin(call, owner, stretch), targets,
                        gda_cut_of(call, owner, stretch).bytes);
}

GDA_DEVICE void gda_flow_target(int target, char *to)
{
    if (gda_block().rank == (unsigned)target % gda_block().size)
        gda_port_desk()->large.ends.to[target] = to;
}

/*
 * Whether an owner writes its result over the staged inputs that it has just read. Between a CPU's
 * caches those lines then move twice, where a result of its own would make it four times.
 */
GDA_DEVICE bool gda_flow_hands_back(const struct gda_large_call *call)
{
    return GDA_PRIVATE_CACHES && call->common.site == GDA_IN_ALL_REDUCE && call->staging.teams == 1;
}

/* Lists where this rank's result goes, and returns how many places that is. */
GDA_DEVICE int gda_flow_results(const struct gda_large_call *call, struct gda_stretch stretch)
{
    const struct gda_common *common = &call->common;

    if (common->site == GDA_IN_REDUCE_SCATTER) {
        gda_flow_target(0, common->recv + stretch.at);
        return 1;
    }
    if (gda_flow_hands_back(call)) {
        int self = common->comm.member, members = common->comm.members;
        gda_flow_target(0, common->recv + gda_cut_of(call, self, stretch).at);
        for (int target = 1; target < members; target++)
            gda_flow_target(target, gda_near_input(call, (self + target) % members, self));
        return members;
    }
    gda_flow_target(0, gda_near_result(call, common->comm.member));
    if (call->staging.teams == 1)
        return 1;
    gda_flow_target(1, gda_letter_body(call, gda_flow_letter(&call->staging, 0)));
    return 2;
}

/* Sends this team's partials to their owners, and waits for those of this rank's own slice. */
GDA_DEVICE gda_status gda_flow_partials(const struct gda_large_call *call,
                                        const struct gda_round *round, struct gda_stretch stretch)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t ours = gda_flow_letter(staging, 1 + staging->team);
    uint64_t own_bytes = gda_cut_of(call, call->common.comm.rank, stretch).bytes;
    bool gives = gda_team_gives(call, staging->team);
    gda_status status = GDA_OK;

    /* This rank's own slice comes last, while the others' partials travel. */
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i <= staging->ward_count; i++) {
        struct gda_partner ward = staging->wards[i];
        bool own = i == staging->ward_count;
        uint64_t letter =
            own ? ours : gda_flow_letter(staging, 1 + staging->teams + staging->slots + ward.slot);
        if (gives) {
            gda_flow_target(0, gda_letter_body(call, letter));
            gda_flow_give(call, ward.rank, stretch, 1);
        }
        if (own)
            break;
        if (round->group.rank == 0)
            gda_letter_sign(call, round, letter);
        status = gda_letter_send(call, ward.rank, ours, letter,
                                 gives ? gda_cut_of(call, ward.rank, stretch).bytes : 0);
    }
    GDA_NO_UNROLL
    for (int team = 0; status == GDA_OK && team < staging->teams; team++)
        if (team != staging->team)
            status = gda_letter_wait(call, round, staging->deputies[team].rank,
                                     gda_flow_letter(staging, 1 + team),
                                     gda_team_gives(call, team) ? own_bytes : 0);
    return status;
}

/* Makes this rank's result from the teams' partials. */
GDA_DEVICE void gda_flow_combine(const struct gda_large_call *call, uint64_t bytes, int targets)
{
    const struct gda_common *common = &call->common;
    const struct gda_staging *staging = &call->staging;
    int first = call->only_from < 0 ? 0 : staging->routes[call->only_from].team;
    const char *partials = gda_letter_body(call, gda_flow_letter(staging, 1 + first));
    struct gda_reduction reduction = {bytes,
                                      GDA_LETTER_HEAD + staging->chunk,
                                      staging->teams,
                                      targets,
                                      common->op == GDA_AVG ? common->comm.size : 0,
                                      common->op == GDA_PREMUL_SUM ? (uint8_t)GDA_SUM : common->op,
                                      gda_this_block()};

    if (call->only_from >= 0) {
        gda_flow_spread(partials, targets, bytes);
        return;
    }
    if (gda_block().rank == 0)
        gda_port_desk()->large.ends.from[0] = partials;
    gda_port_reduce((gda_type)common->type, reduction);
}

/* Sends this rank's result to its deputies, and waits for those of its wards. */
GDA_DEVICE gda_status gda_flow_return(const struct gda_large_call *call,
                                      const struct gda_round *round, struct gda_stretch stretch)
{
    const struct gda_staging *staging = &call->staging;
    uint64_t result = gda_flow_letter(staging, 0);
    uint64_t bytes = gda_cut_of(call, call->common.comm.rank, stretch).bytes;
    bool takes = gda_team_takes(call, staging->team);
    gda_status status = GDA_OK;

    if (round->group.rank == 0)
        gda_letter_sign(call, round, result);
    /* Each team starts with the next, so that they do not all send to the same one at once. */
    GDA_NO_UNROLL
    for (int i = 1; status == GDA_OK && i < staging->teams; i++) {
        int team = (staging->team + i) % staging->teams;
        struct gda_partner deputy = staging->deputies[team];
        status = gda_letter_send(call, deputy.rank,
                                 gda_flow_letter(staging, 1 + staging->teams + deputy.slot), result,
                                 gda_team_takes(call, team) ? bytes : 0);
    }
    GDA_NO_UNROLL
    for (int i = 0; status == GDA_OK && i < staging->ward_count; i++) {
        struct gda_partner ward = staging->wards[i];
        status = gda_letter_wait(call, round, ward.rank,
                                 gda_flow_letter(staging, 1 + staging->teams + ward.slot),
                                 takes ? gda_cut_of(call, ward.rank, stretch).bytes : 0);
    }
    return status;
}

GDA_DEVICE const char *gda_flow_result_of(const struct gda_large_call *call, int owner,
                                          const char *output)
{
    const struct gda_staging *staging = &call->staging;
    struct gda_route route = staging->routes[owner];
    int self = call->common.comm.member;

    if (gda_flow_hands_back(call))
        return owner == self ? output : gda_near_input(call, self, owner);
    if (route.member >= 0)
        return gda_near_result(call, route.member);
    return gda_port_desk()->large.far[route.holder] + GDA_LETTER_HEAD +
           gda_flow_letter(staging, 1 + staging->teams + route.slot);
}

/*
 * Follows a barrier behind the staging of the inputs. The barrier in here frees those, and the
 * next step's, or the next call's header, frees the results. Results that are handed back lie where
 * only their holder reads them, before it stages again.
 */
GDA_DEVICE gda_status gda_flow_step(const struct gda_large_call *call, struct gda_round *round,
                                    struct gda_stretch stretch)
{
    const struct gda_common *common = &call->common;
    bool far = call->staging.teams > 1;
    gda_status status = far ? gda_flow_partials(call, round, stretch) : GDA_OK;

    if (far && status == GDA_OK && common->site == GDA_IN_BARRIER && round->block == 0)
        status = gda_await_puts(call);
    if (status != GDA_OK)
        return status;
    int targets = gda_flow_results(call, stretch);
    if (far && common->site != GDA_IN_ALL_GATHER)
        gda_flow_combine(call, gda_cut_of(call, common->comm.rank, stretch).bytes, targets);
    else
        gda_flow_give(call, common->comm.rank, stretch, targets);
    if (far)
        status = gda_flow_return(call, round, stretch);
    if (status == GDA_OK)
        status = gda_round_meet(round, gda_flow_exit_order(call));
    if (status != GDA_OK || common->site == GDA_IN_REDUCE_SCATTER ||
        (call->only_to >= 0 && call->only_to != common->comm.rank))
        return status;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_cut piece = gda_cut_of(call, rank, stretch);
        char *output = common->recv + piece.at;
        gda_list_copy(entry, output, gda_flow_result_of(call, rank, output), piece.bytes);
    })
    return GDA_OK;
}

GDA_DEVICE struct gda_stretch gda_first_stretch(const struct gda_large_call *call)
{
    struct gda_stretch stretch = {gda_block_index() * call->chunk, call->chunk};
    return stretch;
}

/* Outside the kernel's own body, a GPU reads its arguments as slowly as any other memory. */
GDA_DEVICE const struct gda_large_call *gda_call_at_hand(const struct gda_large_call *call)
{
    if (!GDA_SLOW_ARGUMENTS)
        return call;
    struct gda_large_call *copy = &gda_port_desk()->large.call;
    GDA_EACH_ENTRY (word, (int)(sizeof *call / sizeof(gda_any_word)))
        ((gda_any_word *)copy)[word] = ((const gda_any_word *)call)[word];
    gda_sync(gda_block());
    return copy;
}

struct gda_outcome {
    gda_status status;
    uint64_t barriers;
};

/* Kept apart, so that its state takes no registers from the direct way. */
GDA_OUTLINED struct gda_outcome gda_flow_staged(const struct gda_large_call *given, uint64_t before,
                                                uint64_t barriers)
{
    gda_assume_flat();
    const struct gda_large_call *call = gda_call_at_hand(given);
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_round round = {&call->common, gda_block(), gda_block_index(), before, barriers, 0};
    struct gda_stretch stretch = gda_first_stretch(call);
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (member, call->staging.teams > 1 ? comm->members : 0)
        gda_port_desk()->large.far[member] =
            (char *)gda_peer_pointer(gda_channel_to(comm, gda_member_of(comm, member).rank, 0),
                                     gda_at(call->staging.far, 0), 0);
    while (status == GDA_OK) {
        status = gda_flow_step(call, &round, stretch);
        stretch.at += gda_block_count() * stretch.span;
        if (status != GDA_OK || stretch.at >= call->slice)
            break;
        gda_flow_stage(call, stretch);
        status = gda_round_meet(&round, GDA_RELEASE);
    }
    struct gda_outcome outcome = {status, round.barriers};
    return outcome;
}

GDA_DEVICE gda_status gda_flow_round(const struct gda_large_call *call, struct gda_round *round)
{
    union gda_desk *desk = gda_port_desk();

    gda_flow_stage(call, gda_first_stretch(call));
    gda_large_release(call);
    *round = gda_round_begin(&call->common);
    GDA_EACH_ENTRY (member, call->common.comm.members)
        gda_large_address(round, member, gda_exposed(call->send, member),
                          gda_exposed(call->recv, member), gda_own_scalar(&call->common));
    gda_status status = gda_large_open(call, round);
    if (status != GDA_OK)
        return status;
    if (GDA_UNLIKELY(gda_must_stage(call, desk->large.send, desk->large.recv))) {
        struct gda_outcome outcome = gda_flow_staged(call, round->before, round->barriers);
        round->barriers = outcome.barriers;
        return outcome.status;
    }
    /* The header was all of a barrier. */
    if (!call->total)
        return GDA_OK;
    gda_flow_direct(call);
    return gda_round_meet(round, gda_flow_exit_order(call));
}

GDA_COLLECTIVE(gda_flow, struct gda_large_call, gda_flow_round)

#endif

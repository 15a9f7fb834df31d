/*
 * Hierarchical all-reduce between teams, and the collectives that are parts of it. A chunk is
 * reduced in each team onto its rails, goes up and down the levels of launch/schedule.h, and is
 * copied from the rails to the outputs.
 *
 * In step t, stage s works on chunk t - s. So each hop has a whole step in which to travel, while
 * the block works on other chunks.
 */
#pragma once

#include "devkernels/primitives/net_fifo.h"

/* Where a piece of a rail's buffer lies in a whole buffer. */
GDA_DEVICE struct gda_byte_range gda_piece_of(const struct gda_inter_call *call,
                                              struct gda_rail_chunk chunk, uint32_t piece, int rail)
{
    const struct gda_schedule *schedule = &call->schedule;
    uint64_t in_rail = (uint64_t)piece * schedule->piece;
    struct gda_byte_range range = {chunk.at + (uint64_t)rail * schedule->span + in_rail, 0};

    if (!gda_has_slices(schedule)) {
        range.bytes =
            gda_clip(schedule->bytes, range.at, gda_clip(schedule->span, in_rail, schedule->piece));
    } else {
        int rank = call->slice_owners[((uint64_t)chunk.pass * schedule->pieces + piece) *
                                          (uint32_t)schedule->rails +
                                      (uint32_t)rail];
        range.at = rank < 0 ? 0 : (uint64_t)rank * schedule->bytes + chunk.at;
        range.bytes = rank < 0 ? 0 : gda_clip(schedule->bytes, chunk.at, schedule->piece);
    }
    range.at = range.bytes ? range.at : 0;
    return range;
}

/* Where a rail has the bytes that are `in_buffer` of its buffer, and `in_output` of an output. */
GDA_DEVICE char *gda_rail_data(const struct gda_inter_call *call, struct gda_rail_chunk chunk,
                               struct gda_places places, int rail, uint64_t in_buffer,
                               uint64_t in_output)
{
    uint64_t output = gda_smem()->large.headers[rail].recv;

    return output && gda_is_in_outputs(&call->schedule, chunk)
               ? (char *)(output + in_output)
               : gda_smem()->large.net_bases[rail] + places.slot + in_buffer;
}

/* What a member has staged for a rail, before the team barrier of this count. */
GDA_DEVICE char *gda_staged_for(const struct gda_inter_call *call, uint64_t *control,
                                uint64_t barriers, int rail)
{
    return gda_block_staging(&call->large, gda_own_block(), control) +
           (barriers % 2 * (uint32_t)call->schedule.rails + (uint32_t)rail) * call->large.chunk;
}

/* A batch is reduced in one go, and sources are read fastest if they are aligned alike. */
GDA_DEVICE bool gda_stages_for_itself(const struct gda_inter_call *call, uint64_t at)
{
    return call->schedule.batch > 1 ||
           (GDA_SLOW_UNALIGNED && (uintptr_t)(call->large.common.send + at) % 16 != 0);
}

/* Stages one batch of an input that the team has not mapped. */
GDA_OUTLINED void gda_hierarchical_stage(const struct gda_inter_call *call,
                                         struct gda_rail_chunk chunk, uint32_t first,
                                         uint64_t barriers)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_common *common = &call->large.common;
    int rails = schedule->rails;

    if (gda_has_pointers(gda_smem()->large.send))
        return;
    GDA_COPY_EACH(item, (int)gda_clip(schedule->pieces, first, schedule->batch) * rails, {
        int rail = item % rails;
        uint32_t piece = (uint32_t)(item / rails);
        struct gda_byte_range range = gda_piece_of(call, chunk, first + piece, rail);
        bool needed = rail != schedule->rail || gda_stages_for_itself(call, range.at);
        gda_list_copy(0, entry,
                      gda_staged_for(call, common->comm.control, barriers, rail) +
                          piece * schedule->piece,
                      common->send + range.at, needed ? range.bytes : 0);
    })
}

/* Reduces the members' inputs of one batch for this rank's rail. */
GDA_OUTLINED void gda_hierarchical_collect(const struct gda_inter_call *call,
                                           struct gda_rail_chunk chunk, uint32_t first,
                                           uint64_t barriers, char *to)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_common *common = &call->large.common;
    const struct gda_large_smem *large = &gda_smem()->large;
    struct gda_operands *operands = gda_operands_of(0);
    struct gda_byte_range range = gda_piece_of(call, chunk, first, schedule->rail);
    uint64_t bytes = schedule->batch > 1
                         ? gda_clip(schedule->pieces, first, schedule->batch) * schedule->piece
                         : range.bytes;
    struct gda_reduction reduction = {bytes,
                                      0,
                                      common->comm.members,
                                      1,
                                      0,
                                      schedule->wide ? GDA_SUM | GDA_WIDE_TARGETS : common->op,
                                      (gda_type)common->type};

    if (!bytes)
        return;
    GDA_EACH_ENTRY (member, common->comm.members) {
        uint64_t mapped_at = large->headers[member].send;
        if (member == schedule->rail && (mapped_at || !gda_stages_for_itself(call, range.at)))
            mapped_at = (uintptr_t)common->send;
        operands->from[member] =
            mapped_at ? (const char *)(mapped_at + range.at)
                      : gda_staged_for(call, large->controls[member], barriers, schedule->rail);
        operands->scale[member] = large->headers[member].scalar;
        operands->to[member] = to;
    }
    gda_block_reduce(reduction);
}

GDA_OUTLINED void gda_hierarchical_copy_in(const struct gda_inter_call *call,
                                           struct gda_rail_chunk chunk, char *to)
{
    const struct gda_schedule *schedule = &call->schedule;

    GDA_COPY_EACH(piece, schedule->pieces, {
        struct gda_byte_range range = gda_piece_of(call, chunk, (uint32_t)piece, 0);
        gda_list_copy(0, entry, to + (uint64_t)piece * schedule->piece,
                      call->large.common.send + range.at, range.bytes);
    })
}

/* The header exchange stands for the first batch's barrier. */
GDA_DEVICE gda_status gda_team_reduce(const struct gda_inter_call *call,
                                      struct gda_call_state *state, struct gda_rail_chunk chunk,
                                      struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    bool staged = !gda_members_mapped(&call->large.common).all_inputs;
    char *partial = call->window.base + places.slot + gda_partial_at(schedule, 0, 0);

    if (schedule->copies_input) {
        gda_hierarchical_copy_in(call, chunk, partial);
        return GDA_OK;
    }
    GDA_NO_UNROLL
    for (uint32_t first = 0; first < schedule->pieces; first += schedule->batch) {
        if (staged && (chunk.index || first)) {
            gda_hierarchical_stage(call, chunk, first, state->barriers + 1);
            gda_status status = gda_inter_team_barrier(state, GDA_RELEASE);
            if (status != GDA_OK)
                return status;
        }
        if (schedule->rail < schedule->rails && chunk.bytes)
            gda_hierarchical_collect(call, chunk, first, state->barriers,
                                     partial + (first * schedule->piece << schedule->wide));
    }
    /* Other teams must not get what was read from a member that has given up. */
    return call->large.common.comm.members > 1
               ? gda_group_status(state->group, gda_block_fault(&call->large.common.comm))
               : GDA_OK;
}

/* Copies a broadcast's or an all-gather's input to the rails that carry it. */
GDA_OUTLINED void gda_hierarchical_push(const struct gda_inter_call *call,
                                        struct gda_rail_chunk chunk, struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    bool gathers = gda_has_slices(schedule);
    const struct gda_common *common = &call->large.common;

    if (gathers ? chunk.pass != schedule->own_pass : schedule->rail != schedule->root_member)
        return;
    GDA_COPY_EACH(item, gathers ? 1 : schedule->rails, {
        uint64_t at = chunk.at + (uint64_t)item * schedule->span;
        uint64_t bytes = gda_clip(schedule->bytes, at, gathers ? schedule->piece : schedule->span);
        char *to =
            gda_rail_data(call, chunk, places, gathers ? schedule->rail % schedule->rails : item,
                          schedule->own_piece_at,
                          (gathers ? (uint64_t)common->comm.rank * schedule->bytes : 0) + at);
        gda_list_copy(0, entry, to, common->send + (bytes ? at : 0), bytes);
    })
}

/* Only a rail knows from its credits that its buffer is free. */
GDA_DEVICE gda_status gda_team_spread(const struct gda_inter_call *call,
                                      struct gda_call_state *state, struct gda_rail_chunk chunk,
                                      struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    bool to_others = gda_has_slices(schedule) ? call->large.common.comm.members > schedule->rails
                                              : schedule->root_member >= 0;
    gda_status status =
        to_others && schedule->has_credits ? gda_inter_team_barrier(state, GDA_RELEASE) : GDA_OK;

    if (status != GDA_OK)
        return status;
    gda_hierarchical_push(call, chunk, places);
    return to_others ? gda_inter_team_barrier(state, GDA_RELEASE) : GDA_OK;
}

/* Reduces the group's partials of the part that this rank owns, in the order of their positions. */
GDA_OUTLINED void gda_level_reduce(const struct gda_inter_call *call, int level,
                                   struct gda_rail_chunk chunk, struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_level *group = &schedule->levels[level];
    const struct gda_common *common = &call->large.common;
    struct gda_operands *operands = gda_operands_of(0);
    struct gda_byte_range own = gda_held_at(schedule, level + 1, chunk);
    char *slot = call->window.base + places.slot;
    bool listed = group->size <= GDA_MAX_TEAM;
    bool last = level == schedule->top;
    int self = group->position;

    if (schedule->reduces_to_output)
        own.bytes = gda_clip(schedule->bytes, chunk.at, own.bytes);
    uint32_t op = schedule->wide ? GDA_SUM | (last ? GDA_WIDE_SOURCES : GDA_WIDE_OPERANDS)
                  : common->op == GDA_PREMUL_SUM ? (uint32_t)GDA_SUM
                                                 : common->op;
    struct gda_reduction reduction = {own.bytes,
                                      listed ? 0 : group->part << schedule->wide,
                                      group->size,
                                      1,
                                      last ? schedule->divisor : 0,
                                      op,
                                      (gda_type)common->type};

    if (!group->size || !own.bytes)
        return;
    const char *partial = slot + gda_partial_at(schedule, level, own.at);
    GDA_COPY_EACH(item, !listed,
                  gda_list_copy(0, item, slot + gda_inbox_at(schedule, level, self, self), partial,
                                own.bytes << schedule->wide))
    GDA_EACH_ENTRY (position, listed ? group->size : 1) {
        operands->from[position] = listed && position == self
                                       ? partial
                                       : slot + gda_inbox_at(schedule, level, position, self);
        operands->to[position] = schedule->reduces_to_output
                                     ? common->recv + chunk.at
                                     : slot + gda_partial_at(schedule, level + 1, own.at);
    }
    gda_block_reduce(reduction);
}

/* Moves the part of a broadcast that this rank owns from its inbox to its rail buffer. */
GDA_OUTLINED void gda_level_copy(const struct gda_inter_call *call, int level,
                                 struct gda_rail_chunk chunk, struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_level *group = &schedule->levels[level];
    struct gda_byte_range own = gda_held_at(schedule, level + 1, chunk);
    char *slot = call->window.base + places.slot;

    GDA_COPY_EACH(item,
                  group->size && own.bytes && group->root >= 0 && group->root != group->position,
                  gda_list_copy(0, item, slot + own.at,
                                slot + gda_inbox_at(schedule, level, group->root, group->position),
                                own.bytes))
}

/* Copies what this rank is to get of a chunk from its team's rails. */
GDA_OUTLINED void gda_hierarchical_gather(const struct gda_inter_call *call,
                                          struct gda_rail_chunk chunk, struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_common *common = &call->large.common;
    bool scatters = schedule->func == GDA_FUNC_REDUCE_SCATTER;
    bool is_root = schedule->rail == schedule->root_member;
    int rails = schedule->rails;

    if (scatters                               ? chunk.pass != schedule->own_pass
        : schedule->func == GDA_FUNC_BROADCAST ? is_root && common->send == common->recv
                                               : schedule->func == GDA_FUNC_REDUCE && !is_root)
        return;
    GDA_COPY_EACH(item, scatters ? 1 : (int)schedule->pieces * rails, {
        /* Each member starts with its own rail. */
        int rail = (schedule->rail + item) % rails;
        uint32_t piece = (uint32_t)(item / rails);
        struct gda_byte_range range = gda_piece_of(call, chunk, piece, rail);
        uint32_t at = scatters ? schedule->own_piece_at : piece * schedule->piece;
        if (scatters) {
            range.bytes = gda_clip(schedule->bytes, chunk.at, schedule->piece);
            range.at = range.bytes ? chunk.at : 0;
        }
        if (schedule->func == GDA_FUNC_ALL_GATHER && !schedule->agrees_first &&
            at != schedule->own_piece_at)
            at += schedule->levels[0].inbox_at;
        gda_list_copy(0, entry, common->recv + range.at,
                      gda_rail_data(call, chunk, places, rail, at, range.at), range.bytes);
    })
}

/* The first barrier also ends the team's reading of the chunk's inputs. */
GDA_DEVICE gda_status gda_team_deliver(const struct gda_inter_call *call,
                                       struct gda_call_state *state, struct gda_rail_chunk chunk,
                                       struct gda_places places, uint64_t turn)
{
    gda_status status = gda_inter_team_barrier(state, GDA_RELEASE);

    if (status != GDA_OK)
        return status;
    if (!call->schedule.reduces_to_output)
        gda_hierarchical_gather(call, chunk, places);
    if (!call->schedule.has_credits)
        return GDA_OK;
    status = gda_inter_team_barrier(state, GDA_READS_DONE);
    if (status == GDA_OK && turn)
        status = gda_neighbours_step(call, state, GDA_AWAIT_CREDITS);
    return status == GDA_OK ? gda_neighbours_step(call, state, GDA_SEND_CREDITS) : status;
}

/* `turn` counts the block's chunks with credits, or else its calls. */
GDA_DEVICE gda_status gda_hierarchical_step(const struct gda_inter_call *call,
                                            struct gda_call_state *state, int stage, uint32_t index,
                                            uint64_t turn)
{
    const struct gda_schedule *schedule = &call->schedule;
    struct gda_rail_chunk chunk = gda_rail_chunk_at(schedule, state->block, index);
    struct gda_places places = {state->block * call->block_bytes + schedule->slots_at +
                                    turn % schedule->slots * schedule->slot_bytes,
                                gda_signatures_at(call, state, 0)};
    gda_status status = GDA_OK;

    if (stage && !gda_is_unused(schedule, stage - 1))
        status = gda_hop_exchange(call, stage - 1, chunk, places, GDA_INCOMING);
    if (status != GDA_OK)
        return status;
    if (stage == gda_hops(schedule))
        return gda_team_deliver(call, state, chunk, places, turn);
    if (!stage)
        status = gda_reduces(schedule) ? gda_team_reduce(call, state, chunk, places)
                                       : gda_team_spread(call, state, chunk, places);
    else if (stage <= schedule->top + 1 && gda_reduces(schedule))
        gda_level_reduce(call, stage - 1, chunk, places);
    else if (stage <= schedule->top + 1 && schedule->func == GDA_FUNC_BROADCAST && chunk.signs)
        gda_level_copy(call, stage - 1, chunk, places);
    if (status != GDA_OK || gda_is_unused(schedule, stage))
        return status;
    return gda_hop_exchange(call, stage, chunk, places, GDA_OUTGOING);
}

/* Follows the user's puts to other teams with a signal on every channel, and waits for theirs. */
GDA_DEVICE gda_status gda_await_puts(const struct gda_common *call)
{
    const gda_dev_comm *comm = &call->comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t turn = 0; turn < 2 * comm->channels; turn++) {
        GDA_EACH_ENTRY (peer, status == GDA_OK ? comm->size : 0)
            if (gda_channel_to(comm, peer, 0).path & ~(unsigned)GDA_PATH_MAPPED)
                status = turn < comm->channels ? gda_fifo_signal(call, peer, turn, GDA_PUTS_DONE)
                                               : gda_fifo_wait(call, peer, turn, GDA_PUTS_DONE);
    }
    return gda_group_status(gda_block(), status);
}

/* A call that agrees first makes one round. A barrier's second tells each rank that the puts have
 * reached all the others too. */
GDA_DEVICE gda_status gda_barrier_of_teams(const struct gda_inter_call *call,
                                           struct gda_call_state *state)
{
    bool has_puts = call->schedule.func == GDA_FUNC_BARRIER;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (unsigned round = 0; status == GDA_OK && round <= has_puts; round++) {
        status = gda_teams_agree(call, state, round);
        if (status == GDA_OK && has_puts && !round && !state->block)
            status = gda_await_puts(&call->large.common);
        if (status == GDA_OK)
            status = gda_inter_team_barrier(state, GDA_RELEASE);
    }
    return status;
}

GDA_DEVICE gda_status gda_hierarchical_open(const struct gda_inter_call *call,
                                            struct gda_call_state *state)
{
    state->barriers++;
    if (gda_reduces(&call->schedule) && !call->schedule.copies_input)
        gda_hierarchical_stage(call, gda_rail_chunk_at(&call->schedule, state->block, 0), 0,
                               state->barriers);
    return gda_buffers_exchange(&call->large, state, gda_smem()->large.send, call->large.recv);
}

/* Sends a short call's messages from the start of the slot, and waits for the others'. */
GDA_DEVICE gda_status gda_short_trip_exchange(const struct gda_inter_call *call,
                                              struct gda_places places)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_level *group = &schedule->levels[0];
    uint64_t stride = schedule->func == GDA_FUNC_REDUCE_SCATTER ? schedule->bytes : 0;
    uint64_t inbox = places.slot + gda_inbox_at(schedule, 0, group->position, 0);
    int others = group->size - 1;
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (entry, status == GDA_OK ? others : 0) {
        int to = gda_position_in_turn(group, entry), peer = call->neighbours[to];
        struct gda_byte_range from = {gda_in_net_window(call, places.slot + (uint32_t)to * stride),
                                      schedule->bytes};
        status = gda_signature_send(call, peer, gda_signature_at(group, places, group->position));
        if (status == GDA_OK)
            status =
                gda_fifo_send(call, peer, 0, GDA_SENT_UP, gda_in_net_window(call, inbox), from);
    }
    status = gda_group_status(gda_block(), status);
    GDA_EACH_ENTRY (entry, status == GDA_OK ? others : 0) {
        int from = gda_position_in_turn(group, entry), peer = call->neighbours[from];
        GDA_WATCH_ENTRIES(status, &call->common, entry, others, later,
                          call->neighbours[gda_position_in_turn(group, later)],
                          !gda_has_word(call, gda_signature_at(group, places,
                                                               gda_position_in_turn(group, later))))
        if (status == GDA_OK)
            status = gda_signature_check(call, peer, gda_signature_at(group, places, from));
        if (status == GDA_OK)
            status = gda_fifo_receive(&call->common, peer, 0, GDA_SENT_UP, schedule->bytes, 0);
    }
    return gda_group_status(gda_block(), status);
}

/* A short call between teams of one. The steps above would make the same trip, but a GPU takes
 * longer over their instructions than the network does over the messages. */
GDA_DEVICE gda_status gda_short_trip(const struct gda_inter_call *call,
                                     struct gda_call_state *state)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_common *common = &call->common;
    const struct gda_level *group = &schedule->levels[0];
    struct gda_places places = {schedule->slots_at + state->sequence % 2 * schedule->slot_bytes,
                                gda_signatures_at(call, state, 0)};
    char *slot = call->window.base + places.slot;
    uint64_t bytes = schedule->bytes;
    bool scatters = schedule->func == GDA_FUNC_REDUCE_SCATTER;
    const char *own = common->send + (scatters ? (uint32_t)group->position * bytes : 0);

    gda_call_report_start(state);
    if (!state->fault)
        gda_arch_copy(state->group, slot, common->send,
                      scatters ? (uint32_t)group->size * bytes : bytes);
    gda_status status = gda_group_status(state->group, GDA_FAULT_STATUS(state->fault));
    if (status == GDA_OK)
        status = gda_short_trip_exchange(call, places);
    if (status != GDA_OK || !bytes)
        return status;
    GDA_EACH_ENTRY (from, group->size)
        gda_list_copy(0, from, common->recv + (gda_reduces(schedule) ? 0 : (uint32_t)from * bytes),
                      from == group->position ? own : slot + gda_inbox_at(schedule, 0, from, 0),
                      bytes);
    struct gda_reduction reduction = {
        bytes, 0, group->size, 1, schedule->divisor, common->op, (gda_type)common->type};
    if (gda_reduces(schedule))
        gda_block_reduce(reduction);
    else
        gda_block_copy(group->size, gda_whole_work());
    return GDA_OK;
}

GDA_DEVICE gda_status gda_hierarchical_run(const struct gda_inter_call *given,
                                           struct gda_call_state *state)
{
    const struct gda_inter_call *call = gda_inter_team_begin(given, state);
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_common *common = &call->large.common;

    if (schedule->is_short)
        return gda_short_trip(call, state);
    uint64_t *turns = common->comm.control + GDA_FIFO_TURNS_AT(common->buffers_at, state->block);
    uint64_t first_turn = schedule->has_credits ? gda_arch_load(turns) : state->sequence;
    uint32_t stages = (uint32_t)gda_hops(schedule) + 1;
    gda_status status = gda_hierarchical_open(call, state);

    if (status == GDA_OK && (schedule->agrees_first || schedule->func == GDA_FUNC_BARRIER))
        status = gda_barrier_of_teams(call, state);
    if (schedule->func == GDA_FUNC_BARRIER)
        return status;
    if (schedule->has_credits && state->group.rank == 0)
        gda_arch_store(turns, first_turn + schedule->chunks);
    if (status == GDA_OK && schedule->uses_outputs)
        status = gda_neighbours_step(call, state, GDA_SEND_OUTPUT);
    GDA_NO_UNROLL
    for (uint32_t step = 0; status == GDA_OK && step + 1 < schedule->chunks + stages; step++) {
        GDA_NO_UNROLL
        for (uint32_t stage = 0; status == GDA_OK && stage < stages; stage++)
            if (step - stage < schedule->chunks)
                status = gda_hierarchical_step(call, state, (int)stage, step - stage,
                                               first_turn + (step - stage));
    }
    if (status == GDA_OK && schedule->uses_outputs)
        status = gda_neighbours_step(call, state, GDA_RELEASE_OUTPUT);
    return status;
}

GDA_COLLECTIVE(gda_hierarchical, struct gda_inter_call, gda_hierarchical_run)

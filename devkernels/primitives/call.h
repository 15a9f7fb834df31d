/*
 * One block's part in one collective call: the call signature, packet buffers and the team barrier.
 * Block b of each rank talks only to block b of the others, and waits for all that it reads itself.
 *
 * A call opens with its signature from every member to every member. No rank can finish a call
 * before all have opened it, so none gets two calls ahead, and two sets of buffers are enough.
 */
#pragma once

#include <gdactl/device.h>

#include "devkernels/primitives/reduce_copy.h"
#include "devkernels/primitives/trace.h"

struct gda_call_state {
    const struct gda_common *call;
    gda_group group;
    unsigned block; /* whose work this is, which may be another's: see budget.h */
    /* How many calls and barriers the block has made. They are kept in the communicator's memory,
     * in the line before its packet buffers, so that a graph can be replayed. */
    uint64_t sequence, barriers;
    uint64_t fault; /* as it stood when the call began */
};

/* Only starts its loads, so that the caller's first ones take the same trip to the L2 cache. */
GDA_DEVICE struct gda_call_state gda_call_begin(const struct gda_common *call, unsigned block)
{
    struct gda_pair counters =
        gda_arch_load_pair(call->comm.control + GDA_COUNTERS_AT(call->buffers_at, block));
    struct gda_call_state state = {call,          gda_block(),
                                   block,         counters.low,
                                   counters.high, gda_arch_load(call->comm.wait.abort_flag)};
    return state;
}

/* A failed rank sends a flag that nobody accepts, so no call need begin with a sync. */
GDA_DEVICE uint32_t gda_packet_flag(const struct gda_call_state *state)
{
    return ((uint32_t)(state->sequence + 1) & 0x7fffffffU) | (state->fault ? 0 : 0x80000000U);
}

/* The buffer in one member's `control` words that `sender` writes in this call. */
GDA_DEVICE uint64_t *gda_packet_buffer(const struct gda_call_state *state, uint64_t *control,
                                       int sender)
{
    const struct gda_common *call = state->call;
    unsigned set = (unsigned)state->sequence & 1;

    return control +
           (call->buffers_at +
            GDA_PACKET_BUFFER(call->comm.members, state->block, set, sender) * call->buffer_words);
}

GDA_DEVICE bool gda_is_among(struct gda_member_range range, int member)
{
    return (uint32_t)member - range.first < range.count;
}

/* How much of a member's slice lies in a share. The last slices of two trips may be short. */
GDA_DEVICE uint32_t gda_slice_share(struct gda_trips trips, int member, uint32_t start,
                                    uint32_t share)
{
    int32_t slice = (int32_t)trips.total - member * (int32_t)trips.bytes;
    int32_t left = (slice < (int32_t)trips.bytes ? slice : (int32_t)trips.bytes) - (int32_t)start;

    return left < 0 ? 0 : left < (int32_t)share ? (uint32_t)left : share;
}

/* Headers are sent by the last lanes, while the first ones fetch or move data. */
#define GDA_EACH_HEADER(member, comm)                                                              \
    GDA_NO_UNROLL                                                                                  \
    for (int member = (int)(gda_block().size - 1 - gda_block().rank); (member) < (comm)->members;  \
         (member) += (int)gda_block().size)

GDA_DEVICE bool gda_call_reports(const struct gda_call_state *state)
{
    return state->block == 0 && state->group.rank == 0;
}

GDA_DEVICE uint64_t gda_call_progress(const struct gda_call_state *state, enum gda_busy busy)
{
    return (state->sequence + 1) << 8 | busy | state->call->func;
}

/* Only a call that will report its end may say that it is busy. One that follows a fault would
 * take the place of the call that failed. */
GDA_DEVICE void gda_call_report_start(const struct gda_call_state *state)
{
    const struct gda_common *call = state->call;

    if (!gda_call_reports(state) || state->fault)
        return;
    struct gda_pair record = {gda_call_progress(state, call->reports_end ? GDA_BUSY : GDA_IDLE),
                              call->label};
    gda_arch_store_pair(call->activity + GDA_ACTIVITY_CALL_AT(state->sequence + 1), record);
    if (GDA_UNLIKELY(call->trace != NULL))
        gda_trace_arrival(call, state->sequence + 1);
}

GDA_DEVICE void gda_call_report_end(const struct gda_call_state *state)
{
    const struct gda_common *call = state->call;

    if (call->trace)
        gda_trace_end(call, state->sequence + 1);
    if (call->reports_end)
        gda_arch_store(call->activity + GDA_ACTIVITY_CALL_AT(state->sequence + 1),
                       gda_call_progress(state, GDA_IDLE));
}

GDA_OUTLINED uint64_t gda_scalar_at(const void *scalar, gda_type type)
{
    return gda_element_load(type, (const char *)scalar, 0);
}

GDA_DEVICE uint64_t gda_own_scalar(const struct gda_common *call)
{
    return GDA_UNLIKELY(call->scalar_at) ? gda_scalar_at(call->scalar_at, (gda_type)call->type)
                                         : call->scalar;
}

GDA_DEVICE gda_status gda_raise_mismatch(const struct gda_common *call, int rank,
                                         enum gda_mismatch mismatch)
{
    return gda_raise(&call->comm,
                     GDA_FAULT(GDA_ERR_MISMATCH, call->func, mismatch, call->comm.rank, rank));
}

GDA_DEVICE enum gda_mismatch gda_signature_mismatch(uint64_t ours, uint64_t theirs)
{
    uint64_t differs = ours ^ theirs;

    return differs & 0xf          ? GDA_MISMATCH_COLLECTIVE
           : differs & 0xf0       ? GDA_MISMATCH_TYPE
           : differs & 0x700      ? GDA_MISMATCH_OP
           : differs & 0x7ffff800 ? GDA_MISMATCH_ROOT
                                  : GDA_MISMATCH_COUNT;
}

/* A CPU's lane waits for the members in turn, and a later one may have gone while `member` has yet
 * to begin the call. Returns one that went without beginning it, or else `member`. */
GDA_DEVICE int gda_member_in_vain(const struct gda_call_state *state, int member, uint64_t spins)
{
    const gda_dev_comm *comm = &state->call->comm;

    if (!comm->independent || GDA_SLOW_HOST_READS || !gda_looks_for_gone(spins + 1))
        return member;
    for (int later = member + 1; later < comm->members; later++)
        if (gda_rank_has_gone(comm->wait.host_abort_flag,
                              (uint32_t)gda_member_of(comm, later).rank) &&
            !gda_packet_has(gda_arch_load_pair(gda_packet_buffer(state, comm->control, later)),
                            gda_packet_flag(state)))
            return later;
    return member;
}

/* Waits for `count` packets from a member. If the first is its signature, that is checked as soon
 * as it comes: a member that disagrees may send nothing more, and the fault ends every other
 * wait. */
GDA_DEVICE gda_status gda_packets_receive(const struct gda_call_state *state, int member,
                                          unsigned slot, unsigned count, uint64_t *words)
{
    const struct gda_common *call = state->call;
    const uint64_t *buffer = gda_packet_buffer(state, call->comm.control, member) + 2 * slot;
    uint64_t *waiting = call->activity + GDA_ACTIVITY_WAITS + member;
    bool reports = slot == 0 && state->block == 0;
    uint32_t flag = gda_packet_flag(state);
    struct gda_spin spin = {0, 0};

    for (;;) {
        unsigned late = 0;
        GDA_UNROLL
        for (unsigned i = 0; i < GDA_HEADER_PACKETS; i++) {
            if (i < count) {
                struct gda_pair packet = gda_arch_load_pair(buffer + 2 * i);
                late |= (unsigned)!gda_packet_has(packet, flag) << i;
                words[i] = gda_packet_data(packet);
            }
        }
        if (GDA_UNLIKELY(slot == 0 && !(late & 1) && words[0] != call->signature))
            return gda_raise_mismatch(call, gda_member_of(&call->comm, member).rank,
                                      gda_signature_mismatch(call->signature, words[0]));
        if (!late)
            break;
        gda_status status = gda_spin_on_member(&spin, &call->comm, (enum gda_func)call->func,
                                               gda_member_in_vain(state, member, spin.spins));
        if (GDA_UNLIKELY(status != GDA_OK))
            return status;
        if (GDA_UNLIKELY(spin.spins == GDA_SPINS_PER_CHECK) && reports)
            gda_arch_store(waiting, 1);
    }
    if (GDA_UNLIKELY(spin.spins >= GDA_SPINS_PER_CHECK) && reports)
        gda_arch_store(waiting, 0);
    return GDA_OK;
}

/* One lane checks the abort flag. Follows a sync, and gda_group_status must follow. */
GDA_DEVICE gda_status gda_block_fault(const gda_dev_comm *comm)
{
    return gda_block().rank == gda_block().size - 1 ? gda_fault_since_reading(comm) : GDA_OK;
}

/* A barrier with the blocks of this number on all members. */
GDA_DEVICE gda_status gda_team_barrier(struct gda_call_state *state, enum gda_barrier_order order)
{
    const gda_dev_comm *comm = &state->call->comm;
    unsigned slot = GDA_BARRIERS + state->block;

    gda_sync(state->group);
    gda_barrier_arrive(state->group, comm, slot, ++state->barriers, order);
    gda_status fault = gda_block_fault(comm);
    gda_status status = gda_barrier_wait(state->group, comm, (enum gda_func)state->call->func, slot,
                                         state->barriers);
    return gda_group_status(state->group, fault != GDA_OK ? fault : status);
}

GDA_DEVICE bool gda_call_clears_packets(const struct gda_call_state *state)
{
    return (state->sequence + 1) % GDA_CLEAR_PERIOD == 0;
}

GDA_DEVICE void gda_call_close(const struct gda_call_state *state)
{
    const struct gda_common *call = state->call;
    struct gda_pair counters = {state->sequence + 1, state->barriers};

    if (state->group.rank == 0)
        gda_arch_store_pair(call->comm.control + GDA_COUNTERS_AT(call->buffers_at, state->block),
                            counters);
    if (GDA_UNLIKELY(call->reports_end | (call->trace != NULL)) && gda_call_reports(state) &&
        !call->budget.blocks)
        gda_call_report_end(state);
}

/* Under the SM budget, the first block reports the end only after the work that it has adopted. */
GDA_OUTLINED void gda_call_report_adopted(const struct gda_common *call)
{
    struct gda_call_state state = gda_call_begin(call, gda_block_index());

    state.sequence--;
    if (gda_call_reports(&state) && !state.fault)
        gda_call_report_end(&state);
}

/* Follows a gda_group_status that found no error. */
GDA_DEVICE gda_status gda_call_end(struct gda_call_state *state)
{
    const struct gda_common *call = state->call;
    gda_status status = GDA_OK;

    if (GDA_UNLIKELY(gda_call_clears_packets(state))) {
        unsigned buffers = 2 * (unsigned)call->comm.members;
        uint64_t *first =
            call->comm.control + (call->buffers_at + state->block * buffers * call->buffer_words);
        GDA_NO_UNROLL
        for (unsigned i = state->group.rank; i < buffers * call->buffer_words;
             i += state->group.size)
            gda_arch_store(first + i, 0);
        status = gda_team_barrier(state, GDA_RELEASE);
    }
    gda_call_close(state);
    return status;
}

/* Defines `bool name(args, block)`, a block's collective, from a function that begins a call and
 * runs it. */
#define GDA_COLLECTIVE(name, Args, run)                                                            \
    GDA_DEVICE bool name(const Args *args, unsigned block)                                         \
    {                                                                                              \
        struct gda_call_state state = {&args->common, gda_block(), block, 0, 0, 0};                \
        if (GDA_LIKELY(run(args, &state) == GDA_OK && gda_call_end(&state) == GDA_OK))             \
            return true;                                                                           \
        gda_broadcast_fault(state.group, &args->common.comm);                                      \
        return false;                                                                              \
    }

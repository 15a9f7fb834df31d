/*
 * One block's part in one collective call. Block b of each rank talks only to block b of the
 * others, and waits for everything that it reads itself.
 *
 * A round opens with a signature from every member to every member. No rank can finish a round
 * before all have opened it, so none gets two rounds ahead, and two sets of mailboxes are enough.
 */
#ifndef DEVKERNELS_PRIMITIVES_CALL_H
#define DEVKERNELS_PRIMITIVES_CALL_H

#include <gdactl/device.h>

#include "devkernels/launch/collectives.h"
#include "devkernels/primitives/reduce_copy.h"

struct gda_round {
    const struct gda_common *call;
    gda_group group;
    unsigned block;
    /* The block's earlier rounds and barriers. They are kept in the communicator's memory, in the
     * line before its mailboxes, so that a graph can be replayed. */
    uint64_t before, barriers;
    uint64_t fault; /* as it stood when the round began */
};

#define GDA_COUNTERS_AT(boxes, block) ((boxes) - GDA_LINE * ((block) + 1))

/* Only starts its loads, so that the caller's first ones take the same trip to the L2 cache. */
GDA_DEVICE struct gda_round gda_round_begin(const struct gda_common *call)
{
    unsigned block = gda_block_index();
    struct gda_pair counters =
        gda_port_load_pair(call->comm.control + GDA_COUNTERS_AT(call->boxes, block));
    struct gda_round round = {call,         gda_block(),   block,
                              counters.low, counters.high, gda_port_load(call->comm.watch.fault)};
    return round;
}

/* A failed rank sends packets that nobody takes, which spares every call a vote as it begins. */
GDA_DEVICE uint32_t gda_round_flag(const struct gda_round *round)
{
    return ((uint32_t)(round->before + 1) & 0x7fffffffU) | (round->fault ? 0 : 0x80000000U);
}

/* The mailbox in one member's `control` words that `sender` writes in this round. */
GDA_DEVICE uint64_t *gda_round_box(const struct gda_round *round, uint64_t *control, int sender)
{
    const struct gda_common *call = round->call;
    unsigned set = (unsigned)round->before & 1;

    return control + (call->boxes +
                      GDA_MAILBOX(call->comm.members, round->block, set, sender) * call->box_words);
}

GDA_DEVICE void gda_round_report(const struct gda_round *round, bool busy)
{
    const struct gda_common *call = round->call;

    if (round->block == 0 && round->group.rank == 0)
        gda_port_store(call->activity + GDA_ACTIVITY_CALL,
                       (round->before + 1) << 8 | (busy ? GDA_BUSY : 0) | call->site);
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

GDA_DEVICE gda_status gda_dispute(const struct gda_common *call, int rank, enum gda_dispute dispute)
{
    return gda_raise(&call->comm,
                     GDA_FAULT(GDA_ERR_MISMATCH, call->site, dispute, call->comm.rank, rank));
}

GDA_DEVICE enum gda_dispute gda_difference(uint64_t ours, uint64_t theirs)
{
    uint64_t differs = ours ^ theirs;

    return differs & 0xf          ? GDA_ON_COLLECTIVE
           : differs & 0xf0       ? GDA_ON_TYPE
           : differs & 0x700      ? GDA_ON_OP
           : differs & 0x7ffff800 ? GDA_ON_ROOT
                                  : GDA_ON_COUNT;
}

/*
 * Waits for `count` packets from a member. If the first is its signature, that is checked as soon
 * as it comes: a member that disagrees may send nothing more, and the fault ends every other wait.
 */
GDA_DEVICE gda_status gda_round_take(const struct gda_round *round, int member, unsigned slot,
                                     unsigned count, uint64_t *words)
{
    const struct gda_common *call = round->call;
    const uint64_t *box = gda_round_box(round, call->comm.control, member) + 2 * slot;
    uint64_t *held_up = call->activity + GDA_ACTIVITY_WAITS + member;
    bool reports = slot == 0 && round->block == 0;
    uint32_t flag = gda_round_flag(round);
    struct gda_spin spin = {0, 0};

    for (;;) {
        unsigned late = 0;
        GDA_UNROLL
        for (unsigned i = 0; i < GDA_HEADER_PACKETS; i++) {
            if (i < count) {
                struct gda_pair packet = gda_port_load_pair(box + 2 * i);
                late |= (unsigned)!gda_packet_has(packet, flag) << i;
                words[i] = gda_packet_data(packet);
            }
        }
        if (GDA_UNLIKELY(slot == 0 && !(late & 1) && words[0] != call->signature))
            return gda_dispute(call, gda_member_of(&call->comm, member).rank,
                               gda_difference(call->signature, words[0]));
        if (!late)
            break;
        gda_status status =
            gda_spin_on_member(&spin, &call->comm, (enum gda_site)call->site, member);
        if (GDA_UNLIKELY(status != GDA_OK))
            return status;
        if (GDA_UNLIKELY(spin.spins == GDA_SPINS_PER_CHECK) && reports)
            gda_port_store(held_up, 1);
    }
    if (GDA_UNLIKELY(spin.spins >= GDA_SPINS_PER_CHECK) && reports)
        gda_port_store(held_up, 0);
    return GDA_OK;
}

/* One lane asks for the block. Follows a sync, and gda_agree must follow. */
GDA_DEVICE gda_status gda_block_fault(const gda_dev_comm *comm)
{
    return gda_block().rank == gda_block().size - 1 ? gda_fault_since_reading(comm) : GDA_OK;
}

/* A barrier with the blocks of this number on all members. */
GDA_DEVICE gda_status gda_round_meet(struct gda_round *round, enum gda_barrier_order order)
{
    const gda_dev_comm *comm = &round->call->comm;
    unsigned slot = GDA_BARRIERS + round->block;

    gda_sync(round->group);
    gda_arrive(round->group, comm, slot, ++round->barriers, order);
    gda_status fault = gda_block_fault(comm);
    gda_status status =
        gda_await(round->group, comm, (enum gda_site)round->call->site, slot, round->barriers);
    return gda_agree(round->group, fault != GDA_OK ? fault : status);
}

GDA_DEVICE bool gda_round_wipes(const struct gda_round *round)
{
    return (round->before + 1) % GDA_WIPE_PERIOD == 0;
}

GDA_DEVICE void gda_round_close(const struct gda_round *round)
{
    const struct gda_common *call = round->call;
    struct gda_pair counters = {round->before + 1, round->barriers};

    if (round->group.rank == 0)
        gda_port_store_pair(call->comm.control + GDA_COUNTERS_AT(call->boxes, round->block),
                            counters);
    if (GDA_UNLIKELY(call->lengthy))
        gda_round_report(round, false);
}

/* Follows a gda_agree that found no error. */
GDA_DEVICE gda_status gda_round_end(struct gda_round *round)
{
    const struct gda_common *call = round->call;
    gda_status status = GDA_OK;

    if (GDA_UNLIKELY(gda_round_wipes(round))) {
        unsigned boxes = 2 * (unsigned)call->comm.members;
        uint64_t *first =
            call->comm.control + (call->boxes + round->block * boxes * call->box_words);
        GDA_NO_UNROLL
        for (unsigned i = round->group.rank; i < boxes * call->box_words; i += round->group.size)
            gda_port_store(first + i, 0);
        status = gda_round_meet(round, GDA_RELEASE);
    }
    gda_round_close(round);
    return status;
}

/* Defines `bool name(args)`, a whole collective, from a function that begins a round and makes it.
 */
#define GDA_COLLECTIVE(name, Args, one_round)                                                      \
    GDA_DEVICE bool name(const Args *args)                                                         \
    {                                                                                              \
        struct gda_round round = {&args->common, gda_block(), 0, 0, 0, 0};                         \
        if (GDA_LIKELY(one_round(args, &round) == GDA_OK && gda_round_end(&round) == GDA_OK))      \
            return true;                                                                           \
        gda_spread_fault(round.group, &args->common.comm);                                         \
        return false;                                                                              \
    }

#endif

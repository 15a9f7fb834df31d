/*
 * One block's part in one collective call. Block b of each rank talks only to block b of the
 * others, and waits for everything that it reads itself.
 *
 * A round opens with a header from every member to every member. No rank can finish a round
 * before all have opened it, so none gets two rounds ahead, and two sets of mailboxes are enough.
 */
#ifndef DEVKERNELS_ROUND_H
#define DEVKERNELS_ROUND_H

#include <gdactl/device.h>

#include "devkernels/collectives/numeric.h"

#define GDA_UNITS GDA_PACKET_UNITS(GDA_GPU)

struct gda_round {
    const struct gda_collective *call;
    gda_group group;
    unsigned block;
    uint64_t epoch; /* kept in the communicator's memory, so that a graph can be replayed */
    uint32_t flag;
    uint64_t fault; /* as it stood when the round began */
};

enum gda_phase {
    GDA_READY = 1, /* my input may be read */
    GDA_DONE = 2,  /* I have read yours */
    GDA_WIPED = 3,
};

/* Headers are the last lanes' work, so that they overlap with the first lanes' data or barrier. */
GDA_DEVICE gda_group gda_mirrored(gda_group group)
{
    group.rank = group.size - 1 - group.rank;
    return group;
}

GDA_DEVICE unsigned gda_round_slot(const struct gda_round *round)
{
    return GDA_BARRIERS + round->block;
}

GDA_DEVICE struct gda_round gda_round_begin(const struct gda_collective *call)
{
    struct gda_round round = {call, gda_block(), gda_block_index(), 0, 0, 0};

    round.epoch = gda_port_load(call->comm.control + GDA_EPOCH_AT(gda_round_slot(&round))) + 1;
    round.fault = gda_port_load(call->comm.watch.fault);
    /* A failed rank sends packets that nobody takes, which spares every call a vote here. */
    round.flag = (uint32_t)round.epoch & 0x7fffffffU;
    round.flag |= round.fault ? 0 : 0x80000000U;
    return round;
}

/* The mailboxes in one member's `control` words that `sender` writes in this round. */
GDA_DEVICE uint64_t *gda_round_header(const struct gda_round *round, uint64_t *control, int sender)
{
    const struct gda_collective *call = round->call;
    unsigned box = GDA_MAILBOX(call->comm.members, round->block, round->flag & 1, sender);
    return control + (call->scratch + box * GDA_HEADER_WORDS);
}

GDA_DEVICE uint64_t *gda_round_packets(const struct gda_round *round, uint64_t *control, int sender)
{
    const struct gda_collective *call = round->call;
    unsigned box = GDA_MAILBOX(call->comm.members, round->block, round->flag & 1, sender);
    return control + (call->scratch + GDA_PACKETS_AT(call->comm.members) + box * 2 * GDA_UNITS);
}

GDA_DEVICE uint64_t gda_signature(const struct gda_collective *call)
{
    return call->site | call->type << 8 | call->op << 16;
}

/* `address` is this rank's input, as the member can read it. */
GDA_DEVICE void gda_header_send(const struct gda_round *round, gda_type type, uint64_t *control,
                                uint64_t address)
{
    const struct gda_collective *call = round->call;
    uint64_t *header = gda_round_header(round, control, call->comm.member), scalar = call->scalar;

    if (call->scalar_at)
        scalar = gda_word_read((const char *)call->scalar_at, GDA_SIZE_OF(type));
    gda_packet_store(header, gda_signature(call), round->flag);
    gda_packet_store(header + 2, call->count, round->flag);
    gda_packet_store(header + 4, address, round->flag);
    gda_packet_store(header + 6, scalar, round->flag);
}

GDA_DEVICE gda_status gda_dispute(const struct gda_collective *call, int member, uint64_t signature)
{
    uint64_t differs = signature ^ gda_signature(call);
    enum gda_dispute dispute = differs & 0xff     ? GDA_ON_COLLECTIVE
                               : differs & 0xff00 ? GDA_ON_TYPE
                               : differs          ? GDA_ON_OP
                                                  : GDA_ON_COUNT;

    return gda_raise(&call->comm, GDA_FAULT(GDA_ERR_MISMATCH, call->site, dispute, call->comm.rank,
                                            gda_member_of(&call->comm, member).rank));
}

/* Each lane takes and checks its share of the headers, so gda_agree must precede their use. */
GDA_DEVICE gda_status gda_headers_take(const struct gda_round *round, gda_type type,
                                       struct gda_sources *sources)
{
    const struct gda_collective *call = round->call;

    if (GDA_UNLIKELY(round->fault))
        return GDA_FAULT_STATUS(round->fault);
    GDA_EACH_MEMBER (member, gda_mirrored(round->group), &call->comm) {
        const uint64_t *header = gda_round_header(round, call->comm.control, member);
        struct gda_pair field[GDA_HEADER_WORDS / 2];
        for (struct gda_spin spin = {0, 0};;) {
            bool whole = true;
            GDA_UNROLL
            for (unsigned i = 0; i < GDA_HEADER_WORDS / 2; i++) {
                field[i] = gda_port_load_pair(header + 2 * i);
                whole &= gda_packet_has(field[i], round->flag);
            }
            if (whole)
                break;
            gda_status status =
                gda_spin_on_member(&spin, &call->comm, (enum gda_site)call->site, member);
            if (status != GDA_OK)
                return status;
        }
        if (GDA_UNLIKELY(gda_packet_data(field[0]) != gda_signature(call) ||
                         gda_packet_data(field[1]) != call->count))
            return gda_dispute(call, member, gda_packet_data(field[0]));
        sources->from[member] = (const char *)gda_packet_data(field[2]);
        sources->scale[member] = gda_widen(type, gda_packet_data(field[3]));
    }
    return GDA_OK;
}

GDA_DEVICE void gda_round_arrive(const struct gda_round *round, enum gda_phase phase)
{
    gda_arrive(round->group, &round->call->comm, gda_round_slot(round), 4 * round->epoch + phase);
}

GDA_DEVICE gda_status gda_round_await(const struct gda_round *round, enum gda_phase phase)
{
    return gda_await(round->group, &round->call->comm, (enum gda_site)round->call->site,
                     gda_round_slot(round), 4 * round->epoch + phase);
}

/* Returns once no member reads this rank's input any more, so that the caller may overwrite it. */
GDA_DEVICE gda_status gda_round_leave(const struct gda_round *round)
{
    const gda_dev_comm *comm = &round->call->comm;
    uint64_t fault = 0;

    gda_sync(round->group);
    gda_round_arrive(round, GDA_DONE);
    /* Pairs with the fence in gda_spread_fault. A member that gave up waiting for this slow reader
     * may have overwritten its input already, and then what was read is no result. */
    if (gda_mirrored(round->group).rank == 0) {
        gda_port_fence_acquire();
        fault = gda_port_load(comm->watch.fault);
    }
    gda_status status = gda_round_await(round, GDA_DONE);
    return gda_agree(round->group, fault ? GDA_FAULT_STATUS(fault) : status);
}

/* Follows a gda_agree that found no error. */
GDA_DEVICE gda_status gda_round_end(const struct gda_round *round)
{
    const struct gda_collective *call = round->call;

    if (round->group.rank == 0)
        gda_port_store(call->comm.control + GDA_EPOCH_AT(gda_round_slot(round)), round->epoch);
    if (GDA_LIKELY(round->epoch % GDA_WIPE_PERIOD || round->block >= call->packet_blocks))
        return GDA_OK;

    /* The period is even, so this round's set is the first of the two. */
    uint64_t *packets = gda_round_packets(round, call->comm.control, 0);
    unsigned words = 2 * call->comm.members * 2 * GDA_UNITS;
    GDA_NO_UNROLL
    for (unsigned i = round->group.rank; i < words; i += round->group.size)
        gda_port_store(packets + i, 0);
    gda_sync(round->group);
    gda_round_arrive(round, GDA_WIPED);
    return gda_agree(round->group, gda_round_await(round, GDA_WIPED));
}

#endif

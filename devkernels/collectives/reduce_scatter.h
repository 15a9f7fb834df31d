/* Reduce-scatter within a team. Slices go by rank, mailboxes and the order of folding by member. */
#ifndef DEVKERNELS_REDUCE_SCATTER_H
#define DEVKERNELS_REDUCE_SCATTER_H

#include "devkernels/collectives/round.h"
#include "devkernels/rounds.h"

#if GDA_GPU
#include "devkernels/gpu/reduce.h"
#else
#include "devkernels/cpu/reduce.h"
#endif

/* Members whose packets are polled together, so that their latencies overlap. */
#define GDA_POLL_BATCH 8

/* One thing that a lane sends to a member. A lane fetches its first before it begins the round,
 * so that those loads and the epoch's take one trip to the L2 cache together. */
struct gda_outgoing {
    uint64_t *control; /* NULL when there is nothing to send */
    uint64_t word;
};

/* Where the member finds its slice of this rank's input. */
GDA_DEVICE struct gda_outgoing gda_fetch_address(const struct gda_collective *call, unsigned member,
                                                 uint64_t slice)
{
    struct gda_outgoing outgoing = {NULL, 0};

    if (member < (unsigned)call->comm.members) {
        struct gda_member peer = gda_member_of(&call->comm, (int)member);
        outgoing.control = peer.control;
        outgoing.word = call->views[member] + call->send_offset + peer.rank * slice;
    }
    return outgoing;
}

/* Every rank reads its slice from each member, and writes only its own output. */
GDA_DEVICE gda_status gda_scatter_read(const struct gda_collective *call, gda_type type,
                                       struct gda_sources *sources, struct gda_round *round)
{
    uint64_t slice = call->count * GDA_SIZE_OF(type);
    gda_group last = gda_mirrored(gda_block());
    struct gda_outgoing address = gda_fetch_address(call, last.rank, slice);

    *round = gda_round_begin(call);
    GDA_NO_UNROLL
    for (unsigned member = last.rank; address.control;) {
        gda_header_send(round, type, address.control, address.word);
        address = gda_fetch_address(call, member += last.size, slice);
    }
    gda_round_arrive(round, GDA_READY);
    gda_status status = gda_headers_take(round, type, sources);
    if (status == GDA_OK)
        status = gda_round_await(round, GDA_READY);
    status = gda_agree(round->group, status);
    if (status != GDA_OK)
        return status;

    struct gda_reduction reduction = {call->recv,         sources,
                                      call->comm.members, call->op == GDA_AVG ? call->comm.size : 0,
                                      call->op,           slice};
    gda_port_reduce(type, &reduction);
    return gda_round_leave(round);
}

/* Waits for packet `unit` of every member, and folds them into one word. */
GDA_DEVICE gda_status gda_reduce_unit(const struct gda_round *round, gda_type type, unsigned op,
                                      const struct gda_sources *sources, unsigned unit,
                                      uint64_t *word)
{
    const struct gda_collective *call = round->call;
    const uint64_t *mine = gda_round_packets(round, call->comm.control, 0) + 2 * unit;
    struct gda_spin spin = {0, 0};
    struct gda_partial partial;

    gda_partial_start(type, op, &partial);
    GDA_NO_UNROLL
    for (int first = 0; first < call->comm.members; first += GDA_POLL_BATCH) {
        struct gda_pair packets[GDA_POLL_BATCH];
        int count = call->comm.members - first;
        for (;;) {
            unsigned late = 0;
            GDA_UNROLL
            for (int i = 0; i < GDA_POLL_BATCH; i++)
                packets[i] =
                    gda_port_load_pair(mine + (first + (i < count ? i : 0)) * 2 * GDA_UNITS);
            GDA_UNROLL
            for (int i = 0; i < GDA_POLL_BATCH; i++)
                late |= (unsigned)!gda_packet_has(packets[i], round->flag) << i;
            if (!late)
                break;
            gda_status status = gda_spin_on_member(&spin, &call->comm, (enum gda_site)call->site,
                                                   first + 31 - __builtin_clz(late & -late));
            if (status != GDA_OK)
                return status;
        }
        GDA_UNROLL
        for (int i = 0; i < GDA_POLL_BATCH; i++)
            if (i < count)
                gda_partial_fold(type, op, &partial, gda_packet_data(packets[i]),
                                 op == GDA_PREMUL_SUM ? sources->scale[first + i] : 0);
    }
    *word = gda_partial_finish(type, &partial, op == GDA_AVG ? call->comm.size : 0);
    return GDA_OK;
}

/* The packets that one block sends to each member, and receives from each. */
struct gda_run {
    uint32_t slice, start, units;
    unsigned shift; /* a member gets a power of two of lanes, which spares each a division */
};

GDA_DEVICE struct gda_run gda_run_of(const struct gda_collective *call, gda_type type)
{
    struct gda_run run = {(uint32_t)call->count * GDA_SIZE_OF(type),
                          gda_block_index() * GDA_UNITS * 8, 0, 0};

    run.units = run.start < run.slice ? (run.slice - run.start + 7) / 8 : 0;
    run.units = run.units < GDA_UNITS ? run.units : GDA_UNITS;
    run.shift = run.units > 1 ? 32 - __builtin_clz(run.units - 1) : 0;
    return run;
}

GDA_DEVICE struct gda_outgoing gda_fetch_unit(const struct gda_collective *call, struct gda_run run,
                                              uint32_t index)
{
    uint32_t member = index >> run.shift, unit = index - (member << run.shift);
    uint32_t at = run.start + 8 * unit;
    struct gda_outgoing outgoing = {NULL, 0};

    if (member >= (uint32_t)call->comm.members || unit >= run.units)
        return outgoing;
    struct gda_member peer = gda_member_of(&call->comm, (int)member);
    outgoing.control = peer.control;
    /* Where the team is everyone, the input need not wait for the table. */
    if (GDA_LIKELY(call->comm.members == call->comm.size))
        outgoing.word =
            gda_word_read(call->send + (uint64_t)member * run.slice + at, run.slice - at);
    else
        outgoing.word =
            gda_word_read(call->send + (uint64_t)peer.rank * run.slice + at, run.slice - at);
    return outgoing;
}

/* Small slices are pushed as packets instead: one trip, with no fence and no barrier. */
GDA_DEVICE gda_status gda_scatter_packets(const struct gda_collective *call, gda_type type,
                                          struct gda_sources *sources, struct gda_round *round)
{
    gda_group group = gda_block();
    struct gda_run run = gda_run_of(call, type);
    struct gda_outgoing next = gda_fetch_unit(call, run, group.rank);

    *round = gda_round_begin(call);
    GDA_NO_UNROLL
    for (uint32_t index = group.rank;;) {
        uint32_t unit = index & ((1U << run.shift) - 1);
        if (next.control)
            gda_packet_store(gda_round_packets(round, next.control, call->comm.member) + 2 * unit,
                             next.word, round->flag);
        index += group.size;
        if (index >> run.shift >= (uint32_t)call->comm.members)
            break;
        next = gda_fetch_unit(call, run, index);
    }
    GDA_EACH_MEMBER (member, gda_mirrored(group), &call->comm)
        gda_header_send(round, type, gda_member_of(&call->comm, member).control, 0);
    /* In place, another lane is about to overwrite what this one has read. On a GPU it cannot: it
     * waits for the packet that was made from that very load. */
    if (!GDA_GPU)
        gda_sync(group);

    /* A lane that finds a mismatch raises it, which ends the other lanes' waits. */
    gda_status status = gda_headers_take(round, type, sources);
    if (call->op == GDA_PREMUL_SUM)
        status = gda_agree(group, status);
    for (uint32_t unit = group.rank; status == GDA_OK && unit < run.units; unit += group.size) {
        uint32_t at = run.start + 8 * unit;
        uint64_t word = 0;
        /* One warp's instructions are most of the latency, so the usual case gets its own. */
        status = GDA_LIKELY(call->op == GDA_SUM)
                     ? gda_reduce_unit(round, type, GDA_SUM, sources, unit, &word)
                     : gda_reduce_unit(round, type, call->op, sources, unit, &word);
        if (status == GDA_OK)
            gda_word_write(call->recv + at, run.slice - at, word);
    }
    return gda_agree(group, status);
}

GDA_DEVICE void gda_reduce_scatter_rounds(const struct gda_collective *call, gda_type type,
                                          bool packets)
{
    struct gda_sources *sources = gda_port_sources();
    uint64_t total = call->rounds.skip + call->rounds.count;

    GDA_NO_UNROLL
    for (uint64_t i = 0; i < total; i++) {
        if (i == call->rounds.skip)
            gda_rounds_stamp(&call->rounds, GDA_STAMP_START);
        struct gda_round round;
        gda_status status = packets ? gda_scatter_packets(call, type, sources, &round)
                                    : gda_scatter_read(call, type, sources, &round);
        if (GDA_UNLIKELY(status != GDA_OK || gda_round_end(&round) != GDA_OK)) {
            gda_spread_fault(round.group, &call->comm);
            return;
        }
        gda_sync(round.group); /* the next round reads the epoch */
    }
    gda_rounds_stamp(&call->rounds, GDA_STAMP_END);
}

#endif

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

GDA_DEVICE int32_t gda_divisor(const struct gda_collective *call)
{
    return call->op == GDA_AVG ? call->comm.size : 0;
}

/* Every rank reads its slice from each member, and writes only its own output. */
GDA_DEVICE gda_status gda_scatter_read(const struct gda_round *round, gda_type type,
                                       struct gda_sources *sources)
{
    const struct gda_collective *call = round->call;
    uint64_t slice = call->count * GDA_SIZE_OF(type);

    GDA_EACH_MEMBER (member, round->group, &call->comm) {
        struct gda_member peer = gda_member_of(&call->comm, member);
        gda_header_send(round, peer.control,
                        call->views[member] + call->send_offset + peer.rank * slice);
    }
    gda_round_arrive(round, GDA_READY);
    gda_status status = gda_headers_take(round, type, sources);
    if (status == GDA_OK)
        status = gda_round_await(round, GDA_READY);
    status = gda_agree(round->group, status);
    if (status != GDA_OK)
        return status;

    struct gda_reduction reduction = {call->recv,        sources,  call->comm.members,
                                      gda_divisor(call), call->op, slice};
    gda_port_reduce(type, &reduction);
    return gda_round_leave(round);
}

GDA_DEVICE void gda_fold_packets(gda_type type, unsigned op, struct gda_partial *partial,
                                 const struct gda_pair *packets, const uint64_t *scale, int count)
{
    GDA_UNROLL
    for (int i = 0; i < GDA_POLL_BATCH; i++)
        if (i < count)
            gda_partial_fold(type, op, partial, gda_packet_data(packets[i]),
                             op == GDA_PREMUL_SUM ? scale[i] : 0);
}

/* Waits for packet `unit` of every member, and folds them into one word. */
GDA_DEVICE gda_status gda_reduce_unit(const struct gda_round *round, gda_type type,
                                      const struct gda_sources *sources, unsigned unit,
                                      uint64_t *word)
{
    const struct gda_collective *call = round->call;
    const uint64_t *mine = gda_round_packets(round, call->comm.control, 0) + 2 * unit;
    struct gda_spin spin = {0, 0};
    struct gda_partial partial;

    gda_partial_start(type, call->op, &partial);
    for (int first = 0; first < call->comm.members;) {
        struct gda_pair packets[GDA_POLL_BATCH] = {{0, 0}};
        int count = call->comm.members - first, missing = -1;
        GDA_UNROLL
        for (int i = 0; i < GDA_POLL_BATCH; i++)
            if (i < count)
                packets[i] = gda_port_load_pair(mine + (first + i) * 2 * call->packet_units);
        GDA_UNROLL
        for (int i = 0; i < GDA_POLL_BATCH; i++)
            if (i < count && !gda_packet_has(packets[i], round->flag))
                missing = first + i;
        if (missing >= 0) {
            gda_status status =
                gda_spin_on_member(&spin, &call->comm, (enum gda_site)call->site, missing);
            if (status != GDA_OK)
                return status;
            continue;
        }
#define GDA_FOLD(op) gda_fold_packets(type, op, &partial, packets, sources->scale + first, count)
        GDA_WITH_CONSTANT_OP(call->op, GDA_FOLD);
#undef GDA_FOLD
        first += GDA_POLL_BATCH;
    }
    *word = gda_partial_finish(type, &partial, gda_divisor(call));
    return GDA_OK;
}

/* Small slices are pushed as packets instead: one trip, with no fence and no barrier. */
GDA_DEVICE gda_status gda_scatter_packets(const struct gda_round *round, gda_type type,
                                          struct gda_sources *sources)
{
    const struct gda_collective *call = round->call;
    gda_group group = round->group;
    uint32_t slice = (uint32_t)call->count * GDA_SIZE_OF(type);
    uint32_t start = round->block * call->packet_units * 8;
    uint32_t bytes = start < slice ? slice - start : 0, units = (bytes + 7) / 8;

    units = units < call->packet_units ? units : call->packet_units;
    GDA_EACH_MEMBER (member, group, &call->comm)
        gda_header_send(round, gda_member_of(&call->comm, member).control, 0);
    GDA_NO_UNROLL
    for (uint32_t i = group.rank; i < units * call->comm.members; i += group.size) {
        struct gda_member peer = gda_member_of(&call->comm, (int)(i / units));
        uint32_t unit = i % units;
        const char *from = call->send + (uint64_t)peer.rank * slice + start + 8 * unit;
        gda_packet_store(gda_round_packets(round, peer.control, call->comm.member) + 2 * unit,
                         gda_word_read(from, bytes - 8 * unit), round->flag);
    }
    gda_sync(group); /* in place, another lane is about to overwrite what this one has read */

    /* A lane that finds a mismatch raises it, which ends the other lanes' waits. */
    gda_status status = gda_headers_take(round, type, sources);
    if (call->op == GDA_PREMUL_SUM)
        status = gda_agree(group, status);
    for (uint32_t unit = group.rank; status == GDA_OK && unit < units; unit += group.size) {
        uint64_t word = 0;
        status = gda_reduce_unit(round, type, sources, unit, &word);
        if (status == GDA_OK)
            gda_word_write(call->recv + start + 8 * unit, bytes - 8 * unit, word);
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
        struct gda_round round = gda_round_begin(call);
        if (GDA_UNLIKELY(gda_port_any(round.group, round.fault != 0))) {
            if (round.fault)
                gda_raise(&call->comm, round.fault);
            return;
        }
        gda_status status = packets ? gda_scatter_packets(&round, type, sources)
                                    : gda_scatter_read(&round, type, sources);
        if (status != GDA_OK || gda_round_end(&round) != GDA_OK)
            return;
        gda_sync(round.group); /* the next round reads the epoch */
    }
    gda_rounds_stamp(&call->rounds, GDA_STAMP_END);
}

#endif

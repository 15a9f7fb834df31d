/* All-to-all, with equal or varying parts. A receiver reads from its team, and gets letters from
 * everyone else. */
#ifndef DEVKERNELS_ALGORITHMS_ALL_TO_ALL_H
#define DEVKERNELS_ALGORITHMS_ALL_TO_ALL_H

#include "devkernels/primitives/net_slots.h"

GDA_DEVICE bool gda_varies(const struct gda_large_call *call)
{
    return call->common.site == GDA_IN_ALL_TO_ALL_V;
}

GDA_DEVICE struct gda_arrival *gda_arrivals(const struct gda_large_call *call)
{
    return (struct gda_arrival *)gda_near_input(call, call->common.comm.member,
                                                call->common.comm.size);
}

/* What goes to a rank, and what comes from it. */
GDA_DEVICE struct gda_arrival gda_part_to(const struct gda_large_call *call, int rank)
{
    struct gda_arrival part = {call->slice, (uint64_t)rank * call->slice, 0};

    if (gda_varies(call)) {
        part.bytes = call->varying.send_counts[rank] * GDA_SIZE_OF(call->common.type);
        part.offset = part.bytes ? call->varying.send_offsets[rank] : 0;
        part.offset *= GDA_SIZE_OF(call->common.type);
    }
    return part;
}

GDA_DEVICE struct gda_arrival gda_part_from(const struct gda_large_call *call, int rank)
{
    return gda_varies(call) ? gda_arrivals(call)[rank] : gda_part_to(call, rank);
}

GDA_DEVICE bool gda_part_fits(uint64_t count, uint64_t offset, uint64_t capacity)
{
    return !count || (offset <= capacity && count <= capacity - offset);
}

/* Checks this rank's parts, and finds the longest. */
GDA_DEVICE gda_status gda_parts_measure(const struct gda_large_call *call, uint64_t *most)
{
    const struct gda_varying *parts = &call->varying;
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_EACH_ENTRY (rank, comm->size)
        if (!gda_part_fits(parts->send_counts[rank], parts->send_offsets[rank],
                           parts->send_capacity))
            status = gda_raise(comm, GDA_FAULT(GDA_ERR_INVALID, call->common.site, GDA_ON_SEND_ROOM,
                                               comm->rank, rank));
    *most = 0;
    for (int rank = 0; rank < comm->size; rank++)
        *most = parts->send_counts[rank] > *most ? parts->send_counts[rank] : *most;
    *most *= GDA_SIZE_OF(call->common.type);
    return gda_agree(gda_block(), status);
}

/* Once every sender's count is in: gives each part its place, and finds the longest of any rank. */
GDA_DEVICE gda_status gda_parts_place(const struct gda_large_call *call, uint64_t *most)
{
    const struct gda_varying *parts = &call->varying;
    const gda_dev_comm *comm = &call->common.comm;
    struct gda_arrival *arrivals = gda_arrivals(call);
    unsigned shift = (unsigned)__builtin_popcount(GDA_SIZE_OF(call->common.type) - 1);
    gda_status status = GDA_OK;

    gda_sync(gda_block());
    GDA_EACH_ENTRY (rank, comm->size) {
        uint64_t count = arrivals[rank].bytes >> shift;
        uint64_t offset = parts->packs ? 0 : parts->recv_offsets[rank];
        for (int before = 0; parts->packs && before < rank; before++)
            offset += arrivals[before].bytes >> shift;
        if (!parts->learns && count != parts->recv_counts[rank])
            status = gda_dispute(&call->common, rank, GDA_ON_COUNT);
        else if (!gda_part_fits(count, offset, parts->recv_capacity))
            status = gda_raise(comm, GDA_FAULT(GDA_ERR_INVALID, call->common.site, GDA_ON_RECV_ROOM,
                                               comm->rank, rank));
        arrivals[rank].offset = offset << shift;
    }
    for (int rank = 0; rank < comm->size; rank++)
        *most = arrivals[rank].most > *most ? arrivals[rank].most : *most;
    status = gda_agree(gda_block(), status);

    GDA_EACH_ENTRY (rank, status == GDA_OK && gda_block_index() == 0 ? comm->size : 0) {
        if (parts->learns && parts->recv_counts)
            parts->recv_counts[rank] = arrivals[rank].bytes >> shift;
        if (parts->packs && parts->recv_offsets)
            parts->recv_offsets[rank] = arrivals[rank].offset >> shift;
    }
    return status;
}

/* Stages one chunk for each rank that cannot read it where it is. */
GDA_DEVICE void gda_exchange_stage(const struct gda_large_call *call, uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    bool exposed = call->send.views || call->send.offset;

    if (exposed && call->staging.teams == 1)
        return;
    GDA_COPY_FOR_EACH_RANK(call, gda_this_block(), {
        struct gda_arrival part = gda_part_to(call, rank);
        bool near = call->staging.routes[rank].member >= 0;
        uint64_t letter = gda_exchange_letter(&call->staging, comm->size + rank);
        gda_list_copy(
            entry, near ? gda_near_input(call, comm->member, rank) : gda_letter_body(call, letter),
            call->common.send + part.offset + at,
            near && (exposed || rank == comm->rank) ? 0 : gda_clip(part.bytes, at, call->chunk));
    })
}

GDA_DEVICE const char *gda_exchange_source(const struct gda_large_call *call, int rank, uint64_t at)
{
    const gda_dev_comm *comm = &call->common.comm;
    int member = call->staging.teams > 1 ? call->staging.routes[rank].member : rank;

    if (rank == comm->rank)
        return call->common.send + gda_part_to(call, rank).offset + at;
    if (member < 0)
        return gda_letter_body(call, gda_exchange_letter(&call->staging, rank));
    uint64_t exposed = gda_port_desk()->large.send[member];
    return exposed ? (const char *)(exposed + at) : gda_near_input(call, member, comm->rank);
}

enum gda_chore {
    GDA_SEND_CHUNK,
    GDA_AWAIT_CHUNK,
    GDA_SEND_RECEIPT,
    GDA_AWAIT_RECEIPT,
};

GDA_DEVICE gda_status gda_exchange_with(const struct gda_large_call *call,
                                        const struct gda_round *round, int rank,
                                        enum gda_chore chore, uint64_t at, uint64_t most)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint64_t in = gda_exchange_letter(&call->staging, rank);
    uint64_t out = gda_exchange_letter(&call->staging, comm->size + rank);
    uint64_t theirs = gda_exchange_letter(&call->staging, comm->rank);
    uint64_t bytes = gda_part_to(call, rank).bytes;

    if (chore == GDA_SEND_CHUNK) {
        if (round->group.rank == 0) {
            gda_letter_sign(call, round, out);
            gda_letter_head(call, out)->bytes = bytes;
            gda_letter_head(call, out)->most = most;
        }
        return gda_letter_send(call, rank, theirs, out, gda_clip(bytes, at, call->chunk));
    }
    if (chore == GDA_SEND_RECEIPT)
        return gda_stripe_signal(&call->common, rank, gda_stripe_channel(comm, 0));
    if (chore == GDA_AWAIT_RECEIPT)
        return gda_stripe_wait(&call->common, rank, gda_stripe_channel(comm, 0));

    gda_status status = gda_letter_open(call, round, rank, in);
    if (status != GDA_OK)
        return status;
    if (gda_varies(call) && round->group.rank == 0) {
        gda_arrivals(call)[rank].bytes = gda_letter_head(call, in)->bytes;
        gda_arrivals(call)[rank].most = gda_letter_head(call, in)->most;
    }
    gda_sync(round->group);
    return gda_letter_finish(call, rank,
                             gda_clip(gda_part_from(call, rank).bytes, at, call->chunk));
}

/* Does a chore and the one after it with every rank of the other teams. */
GDA_DEVICE gda_status gda_exchange_far(const struct gda_large_call *call,
                                       const struct gda_round *round, enum gda_chore chore,
                                       uint64_t at, uint64_t most)
{
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int i = 0; call->staging.teams > 1 && status == GDA_OK && i < 2 * comm->size; i++) {
        int rank = (comm->rank + i) % comm->size;
        if (call->staging.routes[rank].member < 0)
            status = gda_exchange_with(call, round, rank,
                                       (enum gda_chore)(chore + (i >= comm->size)), at, most);
    }
    return status;
}

/* Tells each member where its part is, how long that is, and how long the longest. */
GDA_DEVICE gda_status gda_exchange_open(const struct gda_large_call *call,
                                        const struct gda_round *round, uint64_t most)
{
    const gda_dev_comm *comm = &call->common.comm;
    union gda_desk *desk = gda_port_desk();

    gda_large_release(call);
    GDA_EACH_ENTRY (member, comm->members) {
        struct gda_arrival part = gda_part_to(call, gda_member_of(comm, member).rank);
        uint64_t exposed = gda_exposed(call->send, member);
        gda_large_address(round, member, exposed ? exposed + part.offset : 0, part.bytes, most);
    }
    gda_status status = gda_large_open(call, round);
    GDA_EACH_ENTRY (member, gda_varies(call) ? comm->members : 0) {
        struct gda_arrival *arrival = gda_arrivals(call) + gda_member_of(comm, member).rank;
        arrival->bytes = desk->large.recv[member];
        arrival->most = desk->large.ends.scale[member];
    }
    return status;
}

GDA_DEVICE gda_status gda_exchange_round(const struct gda_large_call *call, struct gda_round *round)
{
    *round = gda_round_begin(&call->common);
    const uint64_t *exposed = gda_port_desk()->large.send;
    uint64_t at = round->block * call->chunk, most = call->slice;
    gda_status status = gda_varies(call) ? gda_parts_measure(call, &most) : GDA_OK;

    for (bool first = true; status == GDA_OK && (first || at < most); first = false) {
        gda_exchange_stage(call, at);
        status = first ? gda_exchange_open(call, round, most) : gda_round_meet(round, GDA_RELEASE);
        if (status == GDA_OK)
            status = gda_exchange_far(call, round, GDA_SEND_CHUNK, at, most);
        if (status == GDA_OK && first && gda_varies(call))
            status = gda_parts_place(call, &most);
        if (status != GDA_OK)
            break;

        /* With nothing staged, the grid does it all in one step. */
        bool staged = gda_must_stage(call, exposed, exposed);
        uint64_t span = staged ? call->chunk : most;
        at = staged ? at : 0;
        GDA_COPY_FOR_EACH_RANK(call, staged ? gda_this_block() : gda_whole_grid(), {
            struct gda_arrival part = gda_part_from(call, rank);
            uint64_t bytes = gda_clip(part.bytes, at, span);
            gda_list_copy(entry, bytes ? call->common.recv + part.offset + at : NULL,
                          bytes ? gda_exchange_source(call, rank, at) : NULL, bytes);
        })
        status = gda_exchange_far(call, round, GDA_SEND_RECEIPT, at, most);
        if (status == GDA_OK)
            status = gda_round_meet(round, GDA_READS_DONE);
        at += gda_block_count() * span;
    }
    return status;
}

GDA_COLLECTIVE(gda_all_pairs, struct gda_large_call, gda_exchange_round)

#endif

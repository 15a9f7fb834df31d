/*
 * What the large collectives share. They open with a header that says where each member's buffers
 * are. If a single team has them all in windows, the grid works on them directly. Otherwise each
 * block takes its chunks of every slice through its own staging, a step at a time.
 */
#ifndef DEVKERNELS_PRIMITIVES_HEADER_H
#define DEVKERNELS_PRIMITIVES_HEADER_H

#include "devkernels/primitives/call.h"

/* Shares the entries of a table on the desk out among a block's lanes. */
#define GDA_EACH_ENTRY(i, count)                                                                   \
    GDA_NO_UNROLL                                                                                  \
    for (int i = (int)gda_block().rank; (i) < (count); (i) += (int)gda_block().size)

GDA_DEVICE uint64_t gda_least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* How much of `length` bytes lies in the `span` from `at` on. */
GDA_DEVICE uint64_t gda_clip(uint64_t length, uint64_t at, uint64_t span)
{
    return at < length ? gda_least(length - at, span) : 0;
}

GDA_DEVICE struct gda_share gda_whole_grid(void)
{
    struct gda_share share = {gda_block_index(), gda_block_count()};
    return share;
}

GDA_DEVICE struct gda_share gda_this_block(void)
{
    struct gda_share share = {0, 1};
    return share;
}

GDA_DEVICE void gda_list_copy(int entry, char *to, const char *from, uint64_t bytes)
{
    struct gda_ends *ends = &gda_port_desk()->large.ends;

    ends->to[entry] = to;
    ends->from[entry] = from;
    ends->bytes[entry] = to == from ? 0 : bytes;
}

/* Makes one copy for each rank. `list` is a statement that lists the copy for `rank` as `entry`. */
#define GDA_COPY_FOR_EACH_RANK(call, share, list)                                                  \
    GDA_NO_UNROLL                                                                                  \
    for (int batch = 0; batch < (call)->common.comm.size; batch += GDA_MAX_TEAM) {                 \
        int entries = (int)gda_least((uint64_t)((call)->common.comm.size - batch), GDA_MAX_TEAM);  \
        GDA_EACH_ENTRY (entry, entries) {                                                          \
            int rank = batch + entry;                                                              \
            list;                                                                                  \
        }                                                                                          \
        gda_port_copy_all(entries, share);                                                         \
    }

GDA_DEVICE uint64_t gda_exposed(struct gda_exposure exposure, int member)
{
    return (exposure.views ? exposure.views[member] : 0) + exposure.offset;
}

/* Where this block's staging starts in a member's control words. */
GDA_DEVICE char *gda_near_result(const struct gda_large_call *call, int member)
{
    return (char *)gda_member_of(&call->common.comm, member).control + call->staging.near_at +
           gda_block_index() * call->staging.near_bytes;
}

GDA_DEVICE char *gda_near_input(const struct gda_large_call *call, int member, int rank)
{
    return gda_near_result(call, member) + (uint64_t)(rank + 1) * call->staging.chunk;
}

/* Headers are sent by the last lanes, while the first ones fetch what goes in them. */
#define GDA_EACH_HEADER(member, comm)                                                              \
    GDA_NO_UNROLL                                                                                  \
    for (int member = (int)(gda_block().size - 1 - gda_block().rank); (member) < (comm)->members;  \
         (member) += (int)gda_block().size)

/*
 * The release of a GPU's headers, which pairs with the acquire in gda_large_open. It takes 2 us, so
 * it comes as soon as the block has staged what it must, and not at all where the end of the last
 * kernel has done its work.
 */
GDA_DEVICE void gda_large_release(const struct gda_large_call *call)
{
    if (!(GDA_KERNELS_END_SHOWN && call->common.at_rest) &&
        gda_block().size - gda_block().rank <= (unsigned)call->common.comm.members)
        gda_prepare_publish();
}

/* Lists a member's header, and comes between gda_large_release and gda_large_open. */
GDA_DEVICE void gda_large_address(const struct gda_round *round, int member, uint64_t send,
                                  uint64_t recv, uint64_t scale)
{
    const gda_dev_comm *comm = &round->call->comm;
    union gda_desk *desk = gda_port_desk();

    desk->large.ends.to[member] =
        (char *)gda_round_box(round, gda_member_of(comm, member).control, comm->member);
    desk->large.ends.bytes[member] = gda_round_flag(round);
    desk->large.send[member] = send;
    desk->large.recv[member] = recv;
    desk->large.ends.scale[member] = scale;
}

/* Sends the headers, and leaves the members' own in the desk's send, recv and scale. Is a barrier
 * besides. */
GDA_DEVICE gda_status gda_large_open(const struct gda_large_call *call,
                                     const struct gda_round *round)
{
    const gda_dev_comm *comm = &call->common.comm;
    union gda_desk *desk = gda_port_desk();

    gda_sync(round->group);
    GDA_EACH_HEADER (member, comm) {
        uint64_t *box = (uint64_t *)desk->large.ends.to[member], signature = call->common.signature;
        uint32_t flag = (uint32_t)desk->large.ends.bytes[member];
        gda_publish(box, (uint64_t)flag << 32 | (uint32_t)signature);
        gda_port_store(box + 1, (uint64_t)flag << 32 | signature >> 32);
        gda_packet_store(box + 2, call->count, flag);
        gda_packet_store(box + 4, desk->large.send[member], flag);
        gda_packet_store(box + 6, desk->large.recv[member], flag);
        gda_packet_store(box + 8, desk->large.ends.scale[member], flag);
    }
    gda_round_report(round, call->common.lengthy);

    gda_status status = GDA_FAULT_STATUS(round->fault);
    GDA_EACH_HEADER (member, comm) {
        if (status != GDA_OK)
            break;
        uint64_t words[GDA_HEADER_PACKETS];
        status = gda_round_take(round, member, 0, GDA_HEADER_PACKETS, words);
        if (GDA_UNLIKELY(status == GDA_OK && words[1] != call->count))
            status = gda_dispute(&call->common, gda_member_of(comm, member).rank, GDA_ON_COUNT);
        /* Pairs with the release of the header, or the end of the kernels before it. */
        gda_observe(gda_round_box(round, comm->control, member));
        desk->large.send[member] = words[2];
        desk->large.recv[member] = words[3];
        desk->large.ends.scale[member] = words[4];
    }
    return gda_agree(round->group, status);
}

/* Whether any member's entry is 0, or there are other teams. */
GDA_DEVICE bool gda_must_stage(const struct gda_large_call *call, const uint64_t *send,
                               const uint64_t *recv)
{
    bool staged = call->staging.teams > 1;

    GDA_EACH_ENTRY (member, call->common.comm.members)
        staged |= !send[member] | !recv[member];
    return gda_port_any(gda_block(), staged);
}

#endif

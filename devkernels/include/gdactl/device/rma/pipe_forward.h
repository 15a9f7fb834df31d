/*
 * A pipe to a rank on another rail, where only the NICs of one rail reach each other. It takes the
 * receiver's rail if the sender's team has that, and else the sender's, which the receiver's larger
 * team must have. Its rings and counts are in the net windows of that rail's two ranks, so one end
 * uses those of a teammate, the forwarder. Its engine passes the triggers to the forwarder's, which
 * posts them as its own. So no kernel of the forwarder takes part.
 *
 * A rank's ring for a peer carries what passes between their two teams with one end on this rail
 * and the other in that peer's place. Each way only one pair of ranks can be so. The places that a
 * team lacks, up to the size of the largest, are numbered behind the ranks and have rings too.
 *
 * A signal would seem to be the forwarder's, so packets carry the counts of pieces and of credits.
 * Private.
 */
#pragma once

#include <gdactl/device/rma/packet.h>

/* In the net window a sender has a second ring, to put from. */
enum gda_pipe_ring {
    GDA_INCOMING_RING,
    GDA_OUTGOING_RING,
};

/* Where a ring's header is in that window. */
GDA_DEVICE uint64_t gda_pipe_net_offset(const gda_dev_pipes *pipes, unsigned block, int peer,
                                        enum gda_pipe_ring ring)
{
    uint64_t index = 2 * ((uint64_t)peer * pipes->blocks + block) + ring;
    return pipes->inter_at + index * (GDA_PIPE_HEAD + pipes->inter_bytes);
}

GDA_DEVICE unsigned gda_pipe_signal(unsigned block, bool credit)
{
    return GDA_ALL_SIGNALS - 2 * GDA_MAX_PIPES + 2 * block + credit;
}

GDA_DEVICE bool gda_is_forwarded(const gda_dev_comm *comm, int peer)
{
    uint64_t entry = gda_load_entry(comm->peers, peer).high;
    return !gda_mapped_only() && (uint16_t)(entry >> 32) == GDA_PATH_NONE && entry >> 48;
}

/* The rail's ranks in this team and in the peer's, and whose ring the pipe has at each. */
struct gda_pipe_route {
    int local, remote, local_ring, remote_ring;
};

GDA_DEVICE struct gda_pipe_route gda_pipe_route_of(const gda_dev_pipes *pipes, int peer,
                                                   bool receive)
{
    const gda_dev_comm *comm = &pipes->comm;
    uint64_t entry = gda_load_entry(comm->peers, peer).high;
    int place = (int)(entry >> 48) - 1, rail_peer = (int)entry;
    int teammate =
        place < comm->members ? gda_member_of(comm, place).rank : pipes->lacked_places + place;
    struct gda_pipe_route own_rail = {comm->rank, rail_peer, peer, teammate};
    struct gda_pipe_route peers_rail = {teammate, peer, rail_peer, comm->rank};

    return (receive ? rail_peer < comm->size : place >= comm->members) ? own_rail : peers_rail;
}

/* Where the packets for a ring arrive, in front of all rings. */
GDA_DEVICE uint64_t gda_forwarded_count_at(const gda_dev_pipes *pipes, unsigned block, int ring,
                                           bool credit)
{
    return pipes->inter_at - ((uint64_t)ring * pipes->blocks + block + 1) * GDA_PIPE_COUNTS +
           16U * credit;
}

/* The peer has no channels, so their words are free: for what has been taken, as usual, and below
 * those for what has been sent. */
GDA_DEVICE uint64_t *gda_forwarded_words(const gda_dev_comm *comm, int peer)
{
    return comm->control +
           GDA_CONSUMED_AT(comm->members, comm->channels, (uint32_t)peer * comm->channels);
}

/* One lane's work. Takes the peer's next piece or credit, or returns GDA_PENDING. */
GDA_DEVICE gda_status gda_forwarded_test(const gda_dev_pipes *pipes, unsigned block, int peer,
                                         bool credit)
{
    const gda_dev_comm *comm = &pipes->comm;
    uint64_t *taken = gda_forwarded_words(comm, peer) + gda_pipe_signal(block, credit);
    struct gda_pipe_route route = gda_pipe_route_of(pipes, peer, !credit);
    int forwarder = route.local == comm->rank ? route.remote : route.local;
    const uint64_t *count =
        (const uint64_t *)(pipes->net_window.extents[route.local].base +
                           gda_forwarded_count_at(pipes, block, route.local_ring, credit));
    bool in_vain =
        comm->independent && gda_rank_has_gone(comm->wait.host_abort_flag, (uint32_t)forwarder);

    if ((uint32_t)gda_arch_load(count) != (uint32_t)gda_arch_load(taken)) {
        /* Pairs with the release in gda_deliver_packet. */
        gda_observe(count);
        gda_arch_store(taken, gda_arch_load(taken) + 1);
        return GDA_OK;
    }
    if (in_vain)
        return gda_raise(comm, GDA_FAULT(GDA_ERR_ABORTED, credit ? GDA_FUNC_SEND : GDA_FUNC_RECV,
                                         GDA_MISMATCH_NONE, comm->rank, forwarder));
    gda_arch_progress(comm->wait.hook, GDA_SEND_AND_RECEIVE);
    return gda_pending(comm->wait);
}

/* One lane's work. Puts `bytes` from `at` in the ring, and counts a piece or a credit. A credit's
 * empty put releases what the group has read. */
GDA_DEVICE gda_status gda_forwarded_post(const gda_dev_pipes *pipes, unsigned block, int peer,
                                         bool credit, uint64_t at, uint64_t bytes)
{
    const gda_dev_comm *comm = &pipes->comm;
    unsigned window = pipes->net_window.number;
    uint64_t *sent = gda_forwarded_words(comm, peer) + 2 * block + credit;
    gda_channel channel = gda_channel_to(comm, peer, 0);
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_PUT, NULL);
    struct gda_pipe_route route = gda_pipe_route_of(pipes, peer, credit);
    gda_status status = GDA_OK;

    channel.first_endpoint = (uint32_t)route.remote * comm->channels;
    trigger.to = GDA_ADDRESS(
        window, gda_pipe_net_offset(pipes, block, route.remote_ring, GDA_INCOMING_RING) + at);
    trigger.from = GDA_ADDRESS(
        window, gda_pipe_net_offset(pipes, block, route.local_ring, GDA_OUTGOING_RING) + at);
    trigger.bytes = bytes;
    trigger.operand = gda_arch_load(sent) + 1;
    gda_arch_store(sent, trigger.operand);
    GDA_NO_UNROLL
    for (int step = 0; step < 3 && status == GDA_OK; step++) {
        trigger.opcode = !step ? GDA_DO_PUT : step == 1 ? GDA_DO_FENCE : GDA_DO_PACKET;
        trigger.flags = step < 2 ? (unsigned)GDA_DEFER : 0;
        if (step == 2) {
            trigger.to = GDA_ADDRESS(
                window, gda_forwarded_count_at(pipes, block, route.remote_ring, credit));
            trigger.bytes = 1; /* the packet's flag */
        }
        status = gda_net_post(channel, trigger, GDA_FALLBACK, NULL);
    }
    return status;
}

/*
 * A pipe to a rank on another rail, where only the NICs of one rail reach each other. The member of
 * this team that is on the peer's rail forwards it. The sender fills a ring in that member's net
 * window, and its engine passes the triggers to that member's, which posts them as its own. So no
 * kernel of the forwarder takes part.
 *
 * A signal would seem to be the forwarder's, so packets carry the counts of pieces and of credits.
 * The receiver is on the forwarder's rail, and returns the credits there. Private.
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

/* The member that forwards to a peer, or -1. */
GDA_DEVICE int gda_forwarder_of(const gda_dev_comm *comm, int peer)
{
    uint64_t entry = gda_load_entry(comm->peers, peer).high;
    return !gda_mapped_only() && (uint16_t)(entry >> 32) == GDA_PATH_NONE ? (int)(entry >> 48) - 1
                                                                          : -1;
}

/* The ranks that forward to a peer, and from it. */
GDA_DEVICE int gda_own_forwarder(const gda_dev_comm *comm, int peer)
{
    return gda_member_of(comm, gda_forwarder_of(comm, peer)).rank;
}

GDA_DEVICE int gda_peers_forwarder(const gda_dev_comm *comm, int peer)
{
    return (int)gda_load_entry(comm->peers, peer).high;
}

/* A sender takes the ring and the credits that its forwarder has for the receiver's forwarder. They
 * are free, since those two are on different rails as well. */
GDA_DEVICE uint64_t gda_forwarded_offset(const gda_dev_pipes *pipes, unsigned block, int peer)
{
    return gda_pipe_net_offset(pipes, block, gda_peers_forwarder(&pipes->comm, peer),
                               GDA_OUTGOING_RING);
}

GDA_DEVICE char *gda_forwarders_window(const gda_dev_pipes *pipes, int peer)
{
    return pipes->net_window.extents[gda_own_forwarder(&pipes->comm, peer)].base;
}

/* Where the packets from a rank arrive, behind the rings. */
GDA_DEVICE uint64_t gda_forwarded_count_at(const gda_dev_pipes *pipes, unsigned block, int from,
                                           bool credit)
{
    return gda_pipe_net_offset(pipes, 0, pipes->comm.size, GDA_INCOMING_RING) +
           ((uint64_t)from * pipes->blocks + block) * GDA_PIPE_COUNTS + 16U * credit;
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
    int theirs = gda_peers_forwarder(comm, peer);
    int forwarder = credit ? gda_own_forwarder(comm, peer) : theirs;
    const uint64_t *count =
        (const uint64_t *)((credit ? gda_forwarders_window(pipes, peer) : pipes->net_window.base) +
                           gda_forwarded_count_at(pipes, block, credit ? theirs : peer, credit));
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
    gda_status status = GDA_OK;

    channel.first_endpoint =
        (uint32_t)(credit ? gda_peers_forwarder(comm, peer) : peer) * comm->channels;
    trigger.to =
        GDA_ADDRESS(window, gda_pipe_net_offset(pipes, block, comm->rank, GDA_INCOMING_RING) + at);
    trigger.from = GDA_ADDRESS(window, gda_forwarded_offset(pipes, block, peer) + at);
    trigger.bytes = bytes;
    trigger.operand = gda_arch_load(sent) + 1;
    gda_arch_store(sent, trigger.operand);
    GDA_NO_UNROLL
    for (int step = 0; step < 3 && status == GDA_OK; step++) {
        trigger.opcode = !step ? GDA_DO_PUT : step == 1 ? GDA_DO_FENCE : GDA_DO_PACKET;
        trigger.flags = step < 2 ? (unsigned)GDA_DEFER : 0;
        if (step == 2) {
            trigger.to = GDA_ADDRESS(
                window, gda_forwarded_count_at(pipes, block,
                                               credit ? gda_own_forwarder(comm, peer) : comm->rank,
                                               credit));
            trigger.bytes = 1; /* the packet's flag */
        }
        status = gda_net_post(channel, trigger, GDA_FALLBACK, NULL);
    }
    return status;
}

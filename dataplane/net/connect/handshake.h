/* The handshake in which two ranks make their endpoints to each other. Each end runs it on a thread
 * of its own, so it may block, and neither rank's program need be in a call. */
#pragma once

#include "dataplane/net/connect/listener.h"
#include "dataplane/net/net.h"

struct gda_handshake {
    struct gda_net *net;
    struct gda_net_peer *peer;
    int fd;       /* a transport that keeps it leaves -1 */
    int arrived;  /* a further socket that the peer has opened, or -1; under the connector's lock */
    bool dials;   /* this end began it */
    bool broken;  /* the ends are no longer in step */
    bool repairs; /* the two have been connected before */
    bool relayed; /* through the exchange */
    bool detoured;             /* its last call did not reach the first address that it tried */
    struct in6_addr preferred; /* is tried first, if it is one of the peer's addresses */
    uint64_t deadline;
};

/* A communicator's side of the handshakes. */
struct gda_connector {
    struct gda_acceptor acceptor; /* first, for a cast */
    struct gda_net *net;
    /* The second is by rank. With a tree, a rank's is filled in before their first handshake. */
    struct gda_contact own, *contacts;
    unsigned key; /* under which the ranks have published them */

    pthread_mutex_t lock; /* guards the rest, and each peer's `state` and what follows it */
    pthread_cond_t changed;
    unsigned threads; /* that answer a call, or make one to repair */
    bool closing;     /* atomic */

    pthread_mutex_t preparing; /* one peer at a time is prepared for kernels */
};

/* connector.c, under the connector's lock */
struct gda_handshake gda_handshake_with(struct gda_net *net, struct gda_net_peer *peer);
/* Makes a handshake with a peer that is IDLE, or waits for the one that is under way. */
gda_status gda_connector_call(struct gda_handshake *handshake);

/* Without the lock. Starts a relayed handshake with a peer that is IDLE, and takes `*fd` for it. */
void gda_connector_relay(struct gda_net *net, struct gda_net_peer *peer, int index_there, int *fd);

/* contacts.c, without the lock */
/* Collective. Makes this rank's contact known: to all ranks, or with a tree to those that ask. */
gda_status gda_contacts_share(struct gda_net *net, gda_status mine);
/* Asks for those that are unknown, of these ranks. Some may not have been published yet. */
gda_status gda_contacts_fetch(struct gda_net *net, const int *ranks, size_t count);
/* Asks until the peer's is known. */
gda_status gda_contact_await(struct gda_handshake *handshake);
/* Begins a first handshake, since the rank that was called may not know its caller's. */
gda_status gda_contacts_swap(struct gda_handshake *handshake);

/* handshake.c */
/* Opens a connection on which the peer has answered, unless that answer was GDA_CROSSED, which
 * gives GDA_PENDING. `socket` chooses among the peer's interfaces. */
gda_status gda_handshake_dial(struct gda_handshake *handshake, unsigned socket, int *fd);
bool gda_hello_send(const struct gda_net *net, const struct gda_net_peer *peer, int fd,
                    struct gda_hello hello);
/* Both ends call these in the same order. `mine` is this end's status so far, and each fails at
 * both ends or at neither, unless it leaves the handshake broken. */
gda_status gda_handshake_swap(struct gda_handshake *handshake, gda_status mine, const void *ours,
                              void *theirs, size_t bytes);
gda_status gda_handshake_agree(struct gda_handshake *handshake, gda_status mine);
/* Opens one more connection between the two. The caller closes `*fd` in any case. */
gda_status gda_handshake_socket(struct gda_handshake *handshake, unsigned socket, int *fd);
/* Fails once the time is up, the peer has gone, or the communicator has failed or is closing. */
gda_status gda_handshake_may_wait(const struct gda_handshake *handshake);

static inline bool gda_has_handshake(const struct gda_net *net, const struct gda_net_peer *peer)
{
    return peer != net->own_peer && net->boot->listed[peer->rank] && peer->on_network;
}

static inline bool gda_on_this_host(const struct gda_net *net, const struct gda_net_peer *peer)
{
    return net->boot->host_of[peer->rank] == net->boot->host_of[net->boot->rank];
}

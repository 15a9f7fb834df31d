/* The part of a communicator that holds its peers, and the transports that reach them. */
#pragma once

#include "dataplane/memory/control.h"
#include "dataplane/net/copy_stream.h"
#include "dataplane/net/transport.h"

#define GDA_TRANSPORTS 4

struct gda_open_transport {
    const struct gda_transport *transport;
    void *state;
};

struct gda_net {
    struct gda_bootstrap *boot;
    const struct gda_device *device;
    struct gda_control *control;
    struct gda_windows *windows;
    const struct gda_transport_choice *choices; /* GDA_TRANSPORTS, in order of preference */

    pthread_mutex_t lock; /* the engine's: guards its rings' positions, endpoints and transports */
    uint64_t wanted;      /* atomic: the threads that wait for it */

    /* In the order of boot->peers. A large job has many that are never used, so an entry is zeros
     * until it is first asked for, which makes it known. */
    struct gda_net_peer *peers, *own_peer;
    struct gda_endpoint *endpoints;   /* the peers', by number */
    bool *is_known;                   /* atomic, and in that order too */
    struct gda_net_peer *newest_peer; /* atomic */
    pthread_mutex_t adding;           /* for writing those; no other lock is taken under it */

    struct gda_connector *connector;
    bool all_ready;       /* atomic */
    uint64_t repairs_due; /* when gda_net_start_repairs has something to look at, or 0 */
    bool in_use;          /* set-up is over, so a failure to connect fails the communicator */
    /* Is told of each peer just before it is ready, since its path may have changed. */
    gda_status (*update_tables)(void *owner, const struct gda_net_peer *peer);
    void *tables_owner;

    struct gda_direct direct; /* the queues that kernels post to, if a transport made any */
    struct gda_open_transport opened[GDA_TRANSPORTS]; /* those that have a state */
    unsigned transports;

    struct gda_copy_stream copy_stream;
    struct gda_bounce bounce;
    uint64_t messages; /* atomic: the active messages that are queued */
};

#define GDA_EACH_TRANSPORT(each, net)                                                              \
    for (const struct gda_open_transport *each = (net)->opened;                                    \
         (each) < (net)->opened + (net)->transports; (each)++)

/* The known ones. Pairs with the release in gda_net_add_peer. */
#define GDA_EACH_PEER(each, net)                                                                   \
    for (struct gda_net_peer *each = __atomic_load_n(&(net)->newest_peer, __ATOMIC_ACQUIRE); each; \
         (each) = (each)->next)

/* net.c, with or without the engine's lock */
void gda_net_add_peer(struct gda_net *net, int index);
/* The peer if it is known. Otherwise it stays unknown, and `spare` says what it would be. */
const struct gda_net_peer *gda_net_peek_peer(const struct gda_net *net, int index,
                                             struct gda_net_peer *spare);

/* net.c, without the engine's lock */
/* Lists the peers, once the teams are known. Only the team has a path so far. */
gda_status gda_net_list_peers(struct gda_net *net);
/* Collective. Opens the transports, registers the windows with them, and starts to listen. */
gda_status gda_net_open(struct gda_net *net);
/* As gda_private_isolate_copies. */
gda_status gda_net_isolate_copies(struct gda_net *net);
/* Undoes as much of that as was done, and drops the queued tasks. */
void gda_net_close(struct gda_net *net);
/* Afterwards there are no peers. */
void gda_net_free(struct gda_net *net);
/* Gives the peer to the transport that is being opened, and gives it its endpoints. */
void gda_net_claim(struct gda_net *net, struct gda_net_peer *peer, gda_path path);
gda_status gda_net_add_window(struct gda_net *net, gda_window *window);
void gda_net_remove_window(struct gda_net *net, gda_window *window);

/* Mutexes are not fair, and the engine's thread takes this one again at once, so it gives way. */
void gda_net_lock(struct gda_net *net);
void gda_net_unlock(struct gda_net *net);

static inline bool gda_net_try_lock(struct gda_net *net)
{
    return !gda_arch_load(&net->wanted) && pthread_mutex_trylock(&net->lock) == 0;
}

/* connect/connector.c, without the engine's lock */
/* Collective. Starts to listen, and tells the other ranks where. */
gda_status gda_connector_open(struct gda_net *net, gda_status mine);
/* Both wait for the handshakes that peers have begun. */
void gda_connector_wait(struct gda_net *net);
void gda_connector_close(struct gda_net *net);

/*
 * Connects these ranks, or all peers, unless that has been done. A kernel or host call may use a
 * rank outside the team only afterwards. The other ranks need not call, any threads may do so at
 * once, and the caller may be capturing a graph. A rank that is no peer is refused. Any other
 * failure fails the communicator.
 */
gda_status gda_net_connect(struct gda_net *net, const int *ranks, size_t count);
gda_status gda_net_connect_all(struct gda_net *net);
/* The same for a call that no other rank waits for. An independent rank that has gone is refused.
 */
gda_status gda_net_connect_one_sided(struct gda_net *net, int rank);

enum gda_peer_set {
    /* Enough to show that the network works, and to carry a fault to every rank: one peer in the
     * next team, or all where the program has listed them or the team forwards. */
    GDA_FIRST_PEERS,
    GDA_LOCAL_PEERS, /* this and the next also connect the team, for proxy fallbacks */
    GDA_ALL_PEERS,
};

gda_status gda_net_connect_set(struct gda_net *net, enum gda_peer_set set);
/* Collective, after that has given all ranks `failure`. It connects every peer without TCP, if they
 * all have RDMA, and otherwise returns the failure. */
gda_status gda_net_connect_by_exchange(struct gda_net *net, gda_status failure);

/* Pairs with the release in gda_net_add_peer. */
static inline bool gda_peer_is_known(const struct gda_net *net, int index)
{
    return __atomic_load_n(&net->is_known[index], __ATOMIC_ACQUIRE);
}

/* Makes it known. NULL for a rank that is not in boot->peers. */
static inline struct gda_net_peer *gda_peer_of(const struct gda_net *net, int rank)
{
    int index = gda_peer_index(net->boot, rank);

    if (index >= 0 && !gda_peer_is_known(net, index))
        gda_net_add_peer((struct gda_net *)net, index);
    return index < 0 ? NULL : &net->peers[index];
}

static inline uint32_t gda_endpoint_number(const struct gda_net *net,
                                           const struct gda_net_peer *peer, unsigned channel)
{
    return (uint32_t)(peer - net->peers) * net->boot->channels + channel;
}

/* The rest run under the engine's lock. */
/* Gives a peer to the transport that has connected it, which may not be the one that claimed it. */
void gda_net_adopt(struct gda_net *net, struct gda_net_peer *peer, const void *state,
                   gda_path path);
unsigned gda_net_descriptors(const struct gda_net *net, struct pollfd watched[GDA_WATCHED]);
void gda_endpoint_pop(struct gda_net *net, struct gda_endpoint *endpoint);

/* connect/failover.c */
/* Traffic to the peer has stopped until a repair. `cause` is reported, unless it is NULL. */
void gda_net_cut(struct gda_net *net, struct gda_net_peer *peer, const char *cause);

enum gda_repair {
    GDA_RESTORED,  /* all traffic is on its own NICs */
    GDA_DETOURED,  /* some is on others */
    GDA_CUT_AGAIN, /* more has stopped meanwhile */
};

void gda_net_repaired(struct gda_net *net, struct gda_net_peer *peer, enum gda_repair outcome);
void gda_net_start_repairs(struct gda_net *net);

/* deliver.c: applies what arrives for a local rank, which is usually this one. */
void gda_deliver_signal(struct gda_host_control *host_control, uint32_t endpoint, unsigned signal,
                        uint64_t by);
/* Returns false where it must be tried again. */
bool gda_deliver_accumulate(struct gda_net *net, struct gda_host_control *host_control, char *word,
                            bool on_gpu, uint64_t value);
void gda_deliver_fence(struct gda_net *net);
/* Two words, each stored whole. */
void gda_deliver_packet(char *to, const uint64_t words[2]);

/* Fails the communicator, with gda_last_error() as the cause. `peer` may be NULL. */
void gda_net_fail(struct gda_net *net, struct gda_net_peer *peer, gda_status status);

/* What a transport implements, and the peers, endpoints and queues of tasks that it serves. Its
 * calls run under the engine's lock unless they say otherwise, and only the lock's holder touches
 * the queues. */
#pragma once

#include <poll.h>

#include <gdactl/device/rma/rdma_order.h>

#include "dataplane/memory/windows.h"

/* A checked trigger. A trigger that does two things becomes two tasks. */
struct gda_task {
    enum gda_opcode opcode;
    unsigned signal;
    gda_window *to, *from;
    uint64_t to_offset, from_offset, bytes;
    uint64_t operand; /* of a flush: its sequence number; of a message: its struct gda_message */
    bool after_signals;
    bool has_word; /* the put is of 8 bytes, and `word` is what its source holds */
    uint64_t word;
    uint64_t *report; /* where a flush's sequence number goes, or NULL */
    uint64_t serial;  /* its position on its endpoint; wraps */
};

/* See connect/connector.c. */
enum gda_peer_state {
    GDA_PEER_IDLE,
    GDA_PEER_DIALING,
    GDA_PEER_HANDSHAKING,
    GDA_PEER_CONNECTED,
    GDA_PEER_FAILED,
};

/* A rank that this one is connected to, or may be. Until it is, its path and transport are the ones
 * that will be tried first. */
struct gda_net_peer {
    int rank;
    int local_index; /* among the local ranks, or -1 */
    gda_path path;

    bool on_network; /* it takes a handshake to connect */
    bool ready;      /* atomic: kernels and host calls may use its path */
    int index_there; /* this rank's index among its peers */
    enum gda_peer_state state;
    struct gda_handshake *handshake; /* that it began, while that lasts */
    gda_status failure;
    char *cause;

    /* See connect/failover.c. The first two are under the connector's lock, the rest the engine's.
     */
    bool established;    /* it has been connected, so further handshakes repair */
    bool refuses;        /* calls to repair, so it has ended */
    uint64_t cut_since;  /* 0 while all its traffic flows */
    uint64_t repair_due; /* or 0 */

    /* A transport may set these. Otherwise signals arrive in the host control block, and GPU data
     * goes through bounce buffers. */
    uint64_t *signals;      /* GDA_NET_SIGNALS for each channel, as kernels see them */
    uint64_t *host_signals; /* and as the host does */
    bool signals_on_gpu, reaches_gpu;

    /* A peer on the mapped or direct path has one endpoint, for proxy fallbacks, or none. */
    const struct gda_transport *transport;
    void *const *shared; /* the transport's state for all its peers */
    struct gda_endpoint *endpoints;
    unsigned channels;

    struct gda_net_peer *next; /* of the known ones */
};

/* Pairs with the release in prepare_peer. */
static inline bool gda_peer_ready(const struct gda_net_peer *peer)
{
    return __atomic_load_n(&peer->ready, __ATOMIC_ACQUIRE);
}

/* For a peer that may be connecting. */
static inline gda_path gda_peer_path(const struct gda_net_peer *peer)
{
    return __atomic_load_n(&peer->path, __ATOMIC_RELAXED);
}

/* One channel to one peer. */
struct gda_endpoint {
    struct gda_net_peer *peer;
    unsigned channel;
    void *state;           /* the transport's */
    gda_counters counters; /* the engine counts operations and bytes, the transport the rest */

    struct gda_task *tasks;
    unsigned capacity;
    uint64_t queued, taken, finished, quieted, awaited; /* serials */
    bool due;
    struct gda_endpoint *next_due;
};

/* The next task, or NULL. A transport may shorten it as it proceeds. */
static inline struct gda_task *gda_endpoint_peek(const struct gda_endpoint *endpoint)
{
    return endpoint->taken == endpoint->queued
               ? NULL
               : &endpoint->tasks[endpoint->taken & (endpoint->capacity - 1)];
}

/* A transport reports each flush and quiet with this, in order, from a copy of its task. */
static inline void gda_endpoint_finish(struct gda_endpoint *endpoint, const struct gda_task *flush)
{
    endpoint->finished = flush->serial;
    if (flush->opcode == GDA_DO_QUIET)
        endpoint->quieted = flush->serial;
    /* Pairs with the acquire in gda_ring_finished. */
    if (flush->report)
        gda_arch_store_release(flush->report, flush->operand);
}

/* Counters have one writer, and readers that take no lock. */
static inline void gda_count(uint64_t *counter, uint64_t more)
{
    __atomic_store_n(counter, *counter + more, __ATOMIC_RELAXED);
}

struct gda_net;

/* The most descriptors that a communicator's transports have the engine watch. */
#define GDA_WATCHED 8U

/* Calls that return a bool say whether they got anything done. All after `close` may be NULL. */
struct gda_transport {
    bool opens_alone;
    /*
     * Collective unless it opens alone, and without the lock. Calls gda_net_claim for each known
     * peer that has no transport yet and that this one expects to serve, as must that peer, and
     * says with gda_skip_path why not the others. Sets `*state` early if there is anything to
     * close, even when it fails.
     */
    gda_status (*open)(struct gda_net *net, void **state);
    /* Pops as many tasks as there is room for. It is called again until the endpoint is empty. */
    bool (*post)(void *state, struct gda_endpoint *endpoint);
    void (*close)(void *state);

    /* The same choice for a peer that becomes known later: its path, or GDA_PATH_NONE. It runs on
     * any thread, and writes nothing but the peer, which may be a temporary one. */
    gda_path (*expect)(const void *state, struct gda_net_peer *peer);

    /* Runs at both ends, without the lock. Ends with gda_net_adopt, or leaves nothing behind, so
     * that the next transport can try. A transport without it serves its peers from the start. */
    gda_status (*connect)(void *state, struct gda_handshake *handshake);
    /* With failover, runs in place of `connect` in later handshakes. Moves traffic off the NICs
     * that carry none, and back to those that do again. Ends with gda_net_repaired, or may be run
     * again. */
    gda_status (*repair)(void *state, struct gda_handshake *handshake);
    /* Makes the GPU calls that kernels need to use a connected peer, also without the lock. */
    gda_status (*prepare)(void *state, struct gda_net_peer *peer);
    /* Starts what was posted. With `receive`, also takes completions and arrivals. */
    bool (*progress)(void *state, bool receive);
    /* After a fault, is called instead of post and progress until the peers have been told. */
    bool (*send_fault)(void *state, uint64_t fault, const char *reason);
    /* Lists those that are readable when progress has something to receive. One transport may. */
    unsigned (*descriptors)(void *state, struct pollfd watched[GDA_WATCHED]);
    /* Collective, and without the lock. May turn an agent of GDA_ATOMICS_ENGINE into a NIC. */
    gda_status (*add_window)(void *state, gda_window *window);
    /* Undoes as much of that as was done, also without the lock. */
    void (*remove_window)(void *state, gda_window *window);
    /* For windows whose parts each rank sets alone: see engine/exports.h. The first two run without
     * the lock. `keys` are GDA_MAX_NICS, and `peer` is an index. */
    gda_status (*add_empty_windows)(void *state, gda_window *const *windows, unsigned count);
    gda_status (*set_own_part)(void *state, gda_window *window, char *base, size_t bytes,
                               struct gda_key *keys);
    void (*set_peer_part)(gda_window *window, int peer, const struct gda_key *keys);
    /* As gda_engine_unacknowledged, and without the lock. One transport may have it. */
    uint64_t (*unacknowledged)(const void *state, int *rank);
    /* Adds what kernels have posted themselves on the direct path. Runs without the lock. */
    void (*count)(void *state, uint32_t endpoint, gda_counters *counters);
};

/* A transport is tried if any of `paths` is allowed. */
struct gda_transport_choice {
    const struct gda_transport *transport;
    unsigned paths;
};

extern const struct gda_transport gda_copy_transport, gda_rdma_transport, gda_tcp_transport;

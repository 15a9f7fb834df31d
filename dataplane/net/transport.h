/* What a transport implements. Its calls run under the engine's lock unless they say otherwise. */
#ifndef DATAPLANE_NET_TRANSPORT_H
#define DATAPLANE_NET_TRANSPORT_H

#include "dataplane/net/endpoint.h"

struct gda_net;

/* Calls that return a bool say whether they got anything done. The last six may be NULL. */
struct gda_transport {
    /*
     * Collective, and without the lock. Calls gda_net_claim for each peer that has no transport yet
     * and that this one can serve, as must that peer, and says with gda_skip_path why not the
     * others. Sets `*state` early if there is anything to close, even when it fails.
     */
    gda_status (*open)(struct gda_net *net, void **state);
    /* Pops as many tasks as there is room for. It is called again until the endpoint is empty. */
    bool (*post)(void *state, struct gda_endpoint *endpoint);
    void (*close)(void *state);

    /* Starts what was posted. With `receive`, also takes completions and arrivals. */
    bool (*progress)(void *state, bool receive);
    /* After a fault, is called instead of post and progress until the peers have been told. */
    bool (*send_fault)(void *state, uint64_t fault, const char *reason);
    /* Is readable when progress has something to receive. */
    int (*descriptor)(void *state);
    /* Collective, and without the lock. May turn an agent of GDA_ATOMICS_ENGINE into a NIC. */
    gda_status (*add_window)(void *state, gda_window *window);
    /* Undoes as much of that as was done, also without the lock. */
    void (*remove_window)(void *state, gda_window *window);
    /* Adds what kernels have posted themselves on the direct path. Runs without the lock. */
    void (*count)(void *state, uint32_t endpoint, gda_counters *counters);
};

/* A transport is tried if any of `paths` is allowed. */
struct gda_transport_choice {
    const struct gda_transport *transport;
    unsigned paths;
};

extern const struct gda_transport gda_copy_transport, gda_rdma_transport, gda_tcp_transport;

#endif

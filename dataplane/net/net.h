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

    struct gda_net_peer *peers, *own_peer; /* in rank order */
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

/* net.c, without the engine's lock */
/* Lists the peers, once the teams are known. Only the team has a path so far. */
gda_status gda_net_list_peers(struct gda_net *net);
/* Collective. Opens the transports, and registers the windows with them. */
gda_status gda_net_open(struct gda_net *net);
/* Undoes as much of that as was done, and drops the queued tasks. */
void gda_net_close(struct gda_net *net);
/* Gives the peer its endpoints: one if it is mapped or `path` is direct, else one a channel. */
gda_status gda_net_claim(struct gda_net *net, struct gda_net_peer *peer, gda_path path);
gda_status gda_net_add_window(struct gda_net *net, gda_window *window);
void gda_net_remove_window(struct gda_net *net, gda_window *window);

/* NULL for a rank that is not connected. */
static inline struct gda_net_peer *gda_peer_of(const struct gda_net *net, int rank)
{
    int index = gda_peer_index(net->boot, rank);
    return index < 0 ? NULL : &net->peers[index];
}

static inline uint32_t gda_endpoint_number(const struct gda_net *net,
                                           const struct gda_net_peer *peer, unsigned channel)
{
    return (uint32_t)(peer - net->peers) * net->boot->channels + channel;
}

/* The rest run under the engine's lock. */
void gda_endpoint_pop(struct gda_net *net, struct gda_endpoint *endpoint);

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

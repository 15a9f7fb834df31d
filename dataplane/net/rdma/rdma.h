/*
 * The verbs and direct paths, which share their NICs, keys and connections.
 *
 * The engine has a queue pair for each of a peer's endpoints, and one more, the stream, that
 * carries frames. It also has a loopback one on each NIC. On the direct path each channel also has
 * a raw queue, to which kernels post.
 */
#pragma once

#include <gdactl/device/rma/mlx5_sq.h>

#include "dataplane/net/net.h"
#include "dataplane/net/rdma/nic.h"

/* pinned.c: what both a NIC and kernels must reach: host memory for queues, and doorbell pages. */
struct rdma_pinned {
    const struct gda_backend *backend;
    struct rdma_chunk *chunks;
};

/* The memory is zeroed, and shared so that a fork cannot move it. Returns NULL on failure. */
void *rdma_pinned_alloc(struct rdma_pinned *pinned, size_t bytes, size_t alignment);
bool rdma_pinned_holds(const struct rdma_pinned *pinned, const void *address);
/* Lets kernels reach all that has been allocated. Allocating makes no GPU call; this does. */
gda_status rdma_pinned_pin(struct rdma_pinned *pinned);
/* Only once the address has been pinned. */
void *rdma_pinned_device_ptr(const struct rdma_pinned *pinned, const void *address);
void rdma_pinned_free(struct rdma_pinned *pinned);

/* Returns the doorbell as kernels see it, and its page; or NULL where the driver refuses. */
void *rdma_doorbell_map(const struct rdma_pinned *pinned, void *address, void **page);
void rdma_doorbell_unmap(const struct rdma_pinned *pinned, void *page);

/* Registered memory, with a relaxed-ordering key and a strict key for every NIC. */
struct rdma_region {
    struct ibv_mr *relaxed[GDA_MAX_NICS], *strict[GDA_MAX_NICS];
    struct gda_key local[GDA_MAX_NICS], remote[GDA_MAX_NICS];
    int denied; /* access flags that the keys are not to have */
};

/* A window's keys have GDA_MAX_NICS local ones, then as many for each peer. */
#define RDMA_KEY_AT(peer_number, nic) ((1 + (size_t)(peer_number)) * GDA_MAX_NICS + (nic))

struct gda_registration {
    struct rdma_region region;
    struct gda_block table; /* the keys again, for kernels */
    struct gda_key keys[];
};

/* What a rank tells a peer about its NICs, when they connect. */
struct rdma_info {
    uint32_t nics, first_packet;
    bool on_gpu;    /* its signals are in GPU memory */
    bool unordered; /* its GPU may show a NIC's writes out of order until that NIC has read it */
    struct rdma_port ports[GDA_MAX_NICS];
    struct gda_key signals[GDA_MAX_NICS];
    struct gda_key staging[GDA_MAX_NICS]; /* of that window, with a tree and once it exists */
};

struct rdma_peer {
    struct rdma *rdma;
    struct gda_net_peer *base;
    struct rdma_info *info; /* NULL until a handshake */
    unsigned number, queue_count;
    uint8_t mtu;                  /* the most that the route to it carries */
    bool connected;               /* so an error of its queue pairs fails the communicator */
    bool lost;                    /* such an error has been reported */
    struct rdma_qp *qps, *stream; /* the stream comes last; NULL while there are none */
    struct gda_block slots;
    struct ibv_mr *slot_keys[GDA_MAX_NICS];
    struct rdma_queue *queues; /* raw ones, by channel; this rank's are each NIC's loopback */
    unsigned gpu_queues_end;   /* after its places among the GPU's queues, or 0 */
    bool needs_host_queues;    /* since either end's on the GPU have failed */
};

#define RDMA_BATCH 32U

/* Requests of one queue pair that go to the NIC together. */
struct rdma_batch {
    struct rdma_qp *qp;
    unsigned count;
    struct ibv_send_wr requests[RDMA_BATCH];
    struct ibv_sge pieces[RDMA_BATCH];
    uint64_t words[RDMA_BATCH][2];
};

/* The memory of the raw queues that are on the GPU. Without any, `count` is 0. */
struct rdma_gpu_queues {
    struct gda_block block;
    struct mlx5dv_devx_umem *umems[GDA_MAX_NICS];
    struct rdma_region region; /* for the probes */
    unsigned count, taken;
    bool failed; /* atomic: later peers get host queues */
};

struct rdma {
    struct gda_progress_hook hook; /* rings doorbells for a CPU's loopback check */
    struct gda_net *net;
    struct gda_bootstrap *boot;
    const struct gda_device *device;
    uint64_t timeout;
    struct rdma_info info;
    char why[GDA_ERROR_TEXT / 2]; /* it has no NICs, or no direct path */
    unsigned most_nics;           /* that any rank has */
    struct rdma_nic nics[GDA_MAX_NICS];
    bool data_direct;         /* they reach all GPU memory through that second PCI function */
    struct gda_block signals; /* GDA_NET_SIGNALS for each endpoint */
    void *signals_device_ptr;
    struct rdma_region signal_region;
    struct gda_block scratch, exported;   /* the second holds the registrations of exports.c */
    const gda_window *staging;            /* if its keys come with the handshakes */
    enum gda_atomic_domain atomic_domain; /* of the windows that every NIC has taken */

    struct rdma_summary *summaries; /* by rank; if there is one, it stands for all */
    int summary_count;

    struct rdma_peer *self; /* among `peers` */
    pthread_mutex_t making; /* guards room for queues and completions; comes before the engine's */
    int64_t retry_budget;   /* atomic: the time that is left for slow address lookups */
    uint8_t mtu;            /* atomic: the most that a new peer tries */

    uint64_t passes, events_due;
    struct rdma_qp *active;
    struct rdma_batch batch;
    struct rdma_qp *failed; /* the one whose error is likeliest to be the root cause */

    struct rdma_queue *queues; /* by endpoint, or NULL without the direct path */
    struct gda_block queue_table, window_table;
    struct rdma_pinned pinned;
    struct rdma_gpu_queues gpu_queues;
    size_t endpoints;
    unsigned depth;                              /* of each raw queue */
    struct rdma_queue *prepared, *next_to_check; /* the queues that kernels can post to */
    struct rdma_queue *next_to_query;
    bool engine_rings;

    struct rdma_peer peers[]; /* in the order of net->peers; zeros until a handshake */
};

static inline struct rdma_peer *rdma_peer_of(struct rdma *rdma, const struct gda_net_peer *base)
{
    return &rdma->peers[base - rdma->net->peers];
}

/* Channel 0 is on the first NIC at both ends. */
static inline unsigned rdma_nic_of(const struct rdma_info *info, unsigned channel)
{
    return channel % info->nics;
}

/* What limits both paths is said of verbs, unless only direct is allowed. */
#define RDMA_NOTE(rdma, ...)                                                                       \
    gda_note_path((rdma)->boot,                                                                    \
                  (rdma)->boot->options.paths &GDA_PATH_VERBS ? GDA_PATH_VERBS : GDA_PATH_DIRECT,  \
                  __VA_ARGS__)

/* open.c */
/* Fills in the peer's entry, before its first handshake. */
struct rdma_peer *rdma_peer_open(struct rdma *rdma, struct gda_net_peer *base);

/* nic.c */
/* Opens the NICs that the options name. */
gda_status rdma_nics_open(struct rdma *rdma, const struct rdma_gid_filter *filter);
bool rdma_port_is_active(const struct rdma_nic *nic);
bool rdma_nics_have_data_direct(struct rdma *rdma);
/* Registers the memory for signals with them, in place of any that there was. */
gda_status rdma_signals_open(struct rdma *rdma, gda_memory memory);
void rdma_nics_close(struct rdma *rdma);

/* exports.c */
gda_status rdma_add_empty_windows(void *state, gda_window *const *windows, unsigned count);
gda_status rdma_set_own_part(void *state, gda_window *window, char *base, size_t bytes,
                             struct gda_key *keys);
void rdma_set_peer_part(gda_window *window, int peer, const struct gda_key *keys);

/* keys.c */
/* `device_ptr` is the address by which kernels and NICs will know the memory. */
gda_status rdma_register(struct rdma *rdma, char *base, const void *device_ptr, size_t bytes,
                         bool on_gpu, struct rdma_region *region);
void rdma_deregister(struct rdma_region *region);
/* The transport's own host memory, for one NIC. `access` is what it allows besides local writes. */
gda_status rdma_register_block(const struct rdma_nic *nic, const struct gda_block *block,
                               int access, struct ibv_mr **key);
/* Where this rank's signals on a channel arrive at the peer, by the NICs of channel `route`. */
struct gda_key rdma_signals_at(const struct rdma_peer *peer, unsigned channel, unsigned route);
gda_status rdma_prepare(void *state, struct gda_net_peer *base);
gda_status rdma_add_window(void *state, gda_window *window);
void rdma_remove_window(void *state, gda_window *window);

/*
 * The verbs and direct paths, which share their NICs, keys and connections.
 *
 * A lane is a queue pair that the engine posts to. A peer has one for each of the engine's tracks,
 * and one more whose messages carry a wire; this rank also has one from each NIC to itself. On the
 * direct path each channel also has a raw queue.
 */
#ifndef DATAPLANE_RDMA_H
#define DATAPLANE_RDMA_H

#include <infiniband/mlx5dv.h>

#include <gdactl/device/send_queue.h>

#include "dataplane/net/framing.h"

#define RDMA_MAX_NICS 8U
#define RDMA_NAME 72

/* library.c */
#define RDMA_EACH_VERB(X)                                                                          \
    X(ibv_get_device_list)                                                                         \
    X(ibv_free_device_list)                                                                        \
    X(ibv_get_device_name)                                                                         \
    X(ibv_open_device)                                                                             \
    X(ibv_close_device)                                                                            \
    X(ibv_query_device)                                                                            \
    X(ibv_query_port)                                                                              \
    X(_ibv_query_gid_ex)                                                                           \
    X(ibv_alloc_pd)                                                                                \
    X(ibv_dealloc_pd)                                                                              \
    X(ibv_reg_mr_iova2)                                                                            \
    X(ibv_reg_dmabuf_mr)                                                                           \
    X(ibv_dereg_mr)                                                                                \
    X(ibv_create_cq)                                                                               \
    X(ibv_destroy_cq)                                                                              \
    X(ibv_create_qp)                                                                               \
    X(ibv_modify_qp)                                                                               \
    X(ibv_destroy_qp)                                                                              \
    X(ibv_wc_status_str)
#define RDMA_EACH_MLX5_VERB(X)                                                                     \
    X(mlx5dv_is_supported)                                                                         \
    X(mlx5dv_create_cq)                                                                            \
    X(mlx5dv_create_qp)                                                                            \
    X(mlx5dv_init_obj)

#define RDMA_DECLARE(name) __typeof__(name) *(name);
extern struct rdma_verbs {
    RDMA_EACH_VERB(RDMA_DECLARE)
    RDMA_EACH_MLX5_VERB(RDMA_DECLARE)
} verbs;

/* Each fills in its half of `verbs`. */
gda_status rdma_load_verbs(void);
gda_status rdma_load_mlx5(void);

/* Two ports talk in the first of these that both have. */
enum rdma_family {
    RDMA_IPV4,
    RDMA_IPV6,
    RDMA_LINK_LOCAL,
    RDMA_FIRST_ROCE, /* which no router passes */
    RDMA_FAMILIES,
};

struct rdma_port {
    union ibv_gid gids[RDMA_FAMILIES];
    int16_t gid_indices[RDMA_FAMILIES]; /* -1 where it has none */
    uint32_t largest;                   /* bytes in one request */
    uint16_t lid;
    uint8_t mtu, reads; /* reads and atomics that may be in flight */
    bool ethernet, global, atomics;
};

/* What a rank tells the others. Without NICs, or without `direct`, it says why. */
struct rdma_info {
    uint32_t nics, first_packet;
    bool on_gpu;    /* its inboxes are */
    bool unordered; /* its GPU may show a NIC's writes out of order until that NIC has read it */
    bool direct;
    struct rdma_port ports[RDMA_MAX_NICS];
    struct gda_key signals[RDMA_MAX_NICS];
    char why[GDA_ERROR_TEXT / 2];
};

struct rdma_nic {
    char name[RDMA_NAME];
    uint8_t port;
    int most_completions;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_cq *completions; /* of all its lanes */
    struct ibv_mr *scratch, *slots;
};

struct rdma_region {
    uint64_t address;
    struct ibv_mr *relaxed[RDMA_MAX_NICS], *strict[RDMA_MAX_NICS];
};

/* A window's keys have RDMA_MAX_NICS local ones, then as many for each link. */
#define RDMA_KEY_AT(peer_number, nic) ((1 + (size_t)(peer_number)) * RDMA_MAX_NICS + (nic))

struct gda_registration {
    struct rdma_region region;
    struct gda_block table; /* the keys again, for kernels */
    struct gda_key keys[];
};

/* A lane can take this many messages before the engine looks, and send as many. */
#define RDMA_SLOTS 8U
#define RDMA_FLUSHES 32U
#define RDMA_INLINE 64U

struct rdma_qp {
    struct gda_stream_ops ops; /* these two on a peer's stream alone */
    struct gda_framer *framer;
    struct rdma_peer *peer;
    struct gda_endpoint *endpoint; /* or NULL */
    struct ibv_qp *handle;
    unsigned nic, their_nic, most_inline, largest;
    uint64_t posted, done; /* count requests; the one just added is `posted` */
    enum ibv_wc_status error;
    bool active;
    struct rdma_qp *next_active;

    char *slots; /* for receiving, then for sending */
    size_t slot_bytes, read;
    uint64_t arrived, taken, sent, sent_as[RDMA_SLOTS];
    uint32_t lengths[RDMA_SLOTS];

    /* The order of its writes; see lane.c. */
    bool dirty, fence_next, framed, got;
    struct gda_key host_write;
    uint64_t cover, guard, added, marked, passed, flush_read;

    unsigned first_flush, flush_count;
    struct {
        uint64_t after;
        struct gda_task task;
    } flushes[RDMA_FLUSHES];
    uint64_t *totals; /* of its signals, where a NIC cannot add */
};

struct rdma_queue {
    struct ibv_td *threads;
    struct ibv_pd *domain;
    struct ibv_cq *completions;
    struct ibv_qp *qp;
    uint64_t *requests, *entries, *doorbell; /* as in struct gda_sq, with the host's addresses */
    uint32_t *record, depth;
    struct gda_sq_mirror *shadow;
    void *page; /* the doorbell's, while kernels have it mapped */
    uint64_t rung, checked, errors;
};

struct rdma_peer {
    struct rdma *rdma;
    struct gda_net_peer *base;
    const struct rdma_info *info;
    struct rdma_qp *qps, *stream; /* the stream comes last; NULL where RDMA does not lead */
};

#define RDMA_BATCH 32U

/* Requests of one lane that go to the NIC together. */
struct rdma_batch {
    struct rdma_qp *qp;
    unsigned count;
    struct ibv_send_wr requests[RDMA_BATCH];
    struct ibv_sge pieces[RDMA_BATCH];
    uint64_t words[RDMA_BATCH][2];
};

struct rdma {
    struct gda_engine *engine;
    gda_comm *comm;
    struct rdma_info info, *peer_info; /* the second by rank */
    struct rdma_nic nics[RDMA_MAX_NICS];
    struct gda_block signals; /* GDA_FAR_SIGNALS for each track */
    void *signals_device_ptr;
    struct rdma_region signal_region;
    struct gda_block scratch, slots;
    enum gda_agent atomic_domain; /* of the windows that every NIC has taken */

    struct rdma_peer *peers; /* by link */
    struct rdma_qp *qps, *active;
    size_t qp_count;
    unsigned depth;
    struct rdma_batch batch;
    struct rdma_qp *failed; /* the lane with the most telling error */

    struct rdma_queue *queues; /* by track; the own link's are each NIC's to itself */
    struct gda_block queue_table, window_table;
    struct rdma_chunk *chunks;
    struct rdma_page *pages;
    size_t next_to_check;
    bool engine_rings;
};

/* Channel 0 is on the first NIC at both ends. */
static inline unsigned rdma_nic_of(const struct rdma_info *info, unsigned channel)
{
    return channel % info->nics;
}

static inline size_t rdma_peer_number(const struct rdma_peer *peer)
{
    return (size_t)(peer - peer->rdma->peers);
}

static inline size_t rdma_endpoints(const struct rdma *rdma)
{
    return (size_t)rdma->comm->handle.connected * rdma->comm->handle.channels;
}

static inline struct rdma_peer *rdma_self(const struct rdma *rdma)
{
    return rdma->peers + (rdma->comm->own_peer - rdma->comm->peers);
}

/* gid.c */
struct rdma_gid_filter {
    int index, bits; /* -1 where they are not given */
    union ibv_gid prefix;
};

gda_status rdma_gid_parse(const char *text, struct rdma_gid_filter *filter);
gda_status rdma_gid_choose(const struct rdma_nic *nic, int entries,
                           const struct rdma_gid_filter *filter, struct rdma_port *port);
/* RDMA_FAMILIES where they have no way to talk. */
enum rdma_family rdma_common_family(const struct rdma_port *ours, const struct rdma_port *theirs);

/* nic.c: opens those that the options name, counts them in the card, and makes the inboxes. */
gda_status rdma_nics_open(struct rdma *rdma, const struct rdma_gid_filter *filter);
void rdma_nics_close(struct rdma *rdma);
/* Fails with the words for a verb that has returned `error`, or NULL and errno. */
gda_status rdma_verb_failed(const struct rdma_nic *nic, int error, const char *what);

/* keys.c: `seen` is the address by which kernels and NICs will know the memory. */
gda_status rdma_register(struct rdma *rdma, char *base, const void *device_ptr, size_t bytes,
                         bool on_gpu, struct rdma_region *region);
void rdma_deregister(struct rdma_region *region);
struct gda_key rdma_remote_key(const struct rdma_region *region, unsigned nic);
/* Host memory that only its own NICs use, and that NIC's key to it. */
gda_status rdma_register_local(struct rdma_nic *nic, const struct gda_block *block,
                               struct ibv_mr **key);
/* Where this rank's signals on a channel arrive at the peer. */
struct gda_key rdma_signals_at(const struct rdma_peer *peer, unsigned channel);
gda_status rdma_add_window(void *state, gda_window *window);
void rdma_remove_window(void *state, gda_window *window);

/* pair.c */
gda_status rdma_qp_connect(const struct rdma_peer *peer, unsigned channel, struct ibv_qp *handle,
                           uint32_t their_number);
unsigned rdma_largest(const struct rdma_peer *peer, unsigned channel);
/* Puts a failed completion into words, and returns its status. */
gda_status rdma_explain(const struct rdma_peer *peer, unsigned channel, enum ibv_wc_status error);

/* connect.c: collective. Leaves lanes, and with `*direct` queues, to the peers that answer. */
gda_status rdma_connect(struct rdma *rdma, bool *direct);
void rdma_disconnect(struct rdma *rdma);

/* lane.c */
bool rdma_post(void *state, struct gda_endpoint *endpoint);
/* Adds a request to the lane's batch, for the caller to finish. There must be room in the lane. */
struct ibv_send_wr *rdma_add(struct rdma_qp *qp, enum ibv_wr_opcode opcode, uint64_t local,
                             uint32_t bytes, uint32_t local_key);
void rdma_post_batch(struct rdma *rdma);

/* stream.c: a lane's messages. */
/* The next slot to send from, or NULL while there is none. */
char *rdma_send_slot(const struct rdma_qp *qp);
void rdma_send(struct rdma_qp *qp, size_t bytes);
/* Posts the receive for the slot of arrival `number`. */
void rdma_post_recv(struct rdma_qp *qp, uint64_t number);
gda_status rdma_stream_open(struct rdma_qp *stream);
/* Has rdma_serve look at the lane. */
void rdma_activate(struct rdma_qp *qp);
bool rdma_serve_active(struct rdma *rdma, bool receive);

/* completions.c */
#define RDMA_RECEIVED (UINT64_C(1) << 63)
static inline uint64_t rdma_request_id(const struct rdma_qp *qp, uint64_t serial)
{
    return (uint64_t)(qp - qp->peer->rdma->qps) << 32 | (uint32_t)serial;
}

void rdma_qp_fail(struct rdma_qp *qp, enum ibv_wc_status error);
void rdma_report_flushes(struct rdma_qp *qp);
bool rdma_poll(struct rdma *rdma);
bool rdma_progress(void *state, bool receive);
bool rdma_send_fault(void *state, uint64_t fault, const char *reason);

/* pinned.c: host memory and registers for kernels. */
void *rdma_pinned_alloc(struct rdma *rdma, size_t bytes, size_t alignment);
void *rdma_pinned_device_ptr(const struct rdma *rdma, const void *address);
void rdma_pinned_free(struct rdma *rdma);
/* Returns the register as kernels see it, and its page; or NULL where the driver refuses. */
void *rdma_doorbell_map(struct rdma *rdma, void *address, void **page);
void rdma_doorbell_unmap(struct rdma *rdma, void *page);

/* queue.c: a peer's raw queues, by channel. */
gda_status rdma_queues_make(struct rdma_peer *peer);
gda_status rdma_queues_connect(struct rdma_peer *peer, const uint32_t *their_numbers);
void rdma_queues_destroy(struct rdma_peer *peer);
struct rdma_queue *rdma_queues_of(const struct rdma_peer *peer);

static inline struct gda_sq *rdma_shared_queues(const struct rdma *rdma)
{
    return (struct gda_sq *)rdma->queue_table.base;
}

/* direct.c */
/* Makes each NIC's queue to itself, and tries it. */
gda_status rdma_direct_open(struct rdma *rdma);
void rdma_direct_close(struct rdma *rdma);
bool rdma_direct_ring(struct rdma *rdma);
/* Looks through a few queues for a failed completion, and gives that queue's track. */
enum ibv_wc_status rdma_direct_poll_errors(struct rdma *rdma, size_t *endpoint);
gda_status rdma_direct_quiet(void *state);
void rdma_direct_count(void *state, uint32_t endpoint, gda_counters *counters);

#endif

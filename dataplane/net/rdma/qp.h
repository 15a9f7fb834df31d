/* The queue pairs: those that the engine posts to through libibverbs, and the raw ones. */
#pragma once

#include "dataplane/net/framing.h"
#include "dataplane/net/rdma/rdma.h"

/* A queue pair can receive this many messages before the engine polls, and send as many. */
#define RDMA_SLOTS 8U
#define RDMA_FLUSHES 32U
#define RDMA_INLINE 64U

#define RDMA_JOURNAL 256U

/* With failover: the tasks that a queue pair has been given, until they are complete. */
struct rdma_journal {
    uint64_t first, next, end; /* those from `next` on are to be repeated */
    struct gda_task left;      /* of `next`, once that has begun */
    bool begun;
    bool head_kept; /* the entry at `end` has the endpoint's next task, as it was before it began */
    struct rdma_entry {
        struct gda_task task; /* with no opcode once it is known to have arrived */
        uint64_t after;       /* its last request */
        uint64_t total;       /* of its signal */
    } entries[RDMA_JOURNAL];
};

struct rdma_qp {
    struct gda_stream_ops ops; /* these two on a peer's stream alone */
    struct gda_framer *framer;
    struct rdma_peer *peer;
    struct gda_endpoint *endpoint; /* or NULL */
    struct ibv_qp *handle;
    struct rdma_cq *cq;
    struct rdma_journal *journal; /* or NULL */
    unsigned route; /* the channel whose NICs it has: its own, except after a failover */
    unsigned channel, nic, their_nic, depth, most_inline, largest;
    uint64_t posted, done; /* count requests; the one just added is `posted` */
    enum ibv_wc_status error;
    bool active;
    struct rdma_qp *next_active;

    char *slots; /* for receiving, then for sending */
    size_t slot_bytes, read;
    uint64_t arrived, taken, sent, sent_as[RDMA_SLOTS];
    uint32_t lengths[RDMA_SLOTS], sent_lengths[RDMA_SLOTS];

    /* The state of its ordering rules; see post.c. */
    bool dirty, fence_next, fence_held, framed, has_gets;
    struct gda_key host_write;
    uint64_t cover, fence_end, accumulate_end, marked, passed, flush_read;

    unsigned first_flush, flush_count;
    struct {
        uint64_t after;
        struct gda_task task;
    } flushes[RDMA_FLUSHES];
    bool adds;        /* both NICs have atomics */
    uint64_t *totals; /* of its signals, if they have not, or with failover */
};

/* What the other end needs to connect to a queue pair. */
struct rdma_qp_address {
    uint32_t number;
    uint32_t vendor, options; /* of Enhanced Connection Establishment, such as selective repeat */
};

/* qp.c */
struct rdma_qp_address rdma_qp_address(struct ibv_qp *handle);
gda_status rdma_qp_connect(const struct rdma_peer *peer, unsigned channel, struct ibv_qp *handle,
                           struct rdma_qp_address address);
unsigned rdma_largest(const struct rdma_peer *peer, unsigned channel);
void rdma_log_route(const struct rdma_peer *peer, unsigned channel);
/* Sets gda_last_error for a failed completion, and returns its status. */
gda_status rdma_explain(const struct rdma_peer *peer, unsigned channel, enum ibv_wc_status error);

/* create.c, without the lock: `count` queue pairs, and the stream. */
gda_status rdma_qps_make(struct rdma_peer *peer, unsigned count);
/* Undoes as much of that as was done. */
void rdma_qps_destroy(struct rdma_peer *peer);
/* Both take the lock. The second gives a queue pair that has no handle one on that route. */
void rdma_qp_drop_handle(struct rdma_qp *qp);
gda_status rdma_qp_make_handle(struct rdma_qp *qp, unsigned route);

/* failover.c, without the lock */
gda_status rdma_repair(void *state, struct gda_handshake *handshake);

/* connect.c, without the lock */
gda_status rdma_connect(void *state, struct gda_handshake *handshake);
/* Makes each NIC's loopback queue pair, and tries it on the signals' memory. */
gda_status rdma_connect_self(struct rdma *rdma);
/* Gives the peer's endpoints their queue pairs. */
void rdma_adopt(struct rdma_peer *peer);
void rdma_disconnect(struct rdma_peer *peer);

/* post.c */
bool rdma_post(void *state, struct gda_endpoint *endpoint);
/* Posts again what the journal says, and returns whether that is done. */
bool rdma_repeat(struct rdma_qp *qp);
/* Drops the journal's entries that are complete. */
void rdma_journal_trim(const struct rdma_qp *qp);
/* Adds a request to the batch, for the caller to finish. The queue pair must have room. */
struct ibv_send_wr *rdma_add(struct rdma_qp *qp, enum ibv_wr_opcode opcode, uint64_t local,
                             uint32_t bytes, uint32_t local_key);
/* A read or an atomic whose result nobody needs. */
struct ibv_send_wr *rdma_add_to_scratch(struct rdma_qp *qp, enum ibv_wr_opcode opcode,
                                        uint32_t bytes);
void rdma_add_atomic(struct rdma_qp *qp, uint64_t address, uint32_t key, uint64_t value);
void rdma_post_batch(struct rdma *rdma);

static inline void rdma_set_remote(struct ibv_send_wr *request, uint64_t address, uint32_t key)
{
    request->wr.rdma.remote_addr = address;
    request->wr.rdma.rkey = key;
}

/* send_recv.c */
/* The next slot to send from, or NULL while there is none. */
char *rdma_send_slot(const struct rdma_qp *qp);
void rdma_send(struct rdma_qp *qp, size_t bytes);
/* Posts the receive for the slot of arrival `number`. */
void rdma_post_recv(struct rdma_qp *qp, uint64_t number);
gda_status rdma_stream_open(struct rdma_qp *stream);
/* Has rdma_serve_active look at the queue pair. */
void rdma_activate(struct rdma_qp *qp);
bool rdma_serve_active(struct rdma *rdma, bool receive);

/* completions.c */
/* A request's id: RDMA_RECEIVED | peer | queue pair | serial */
#define RDMA_RECEIVED (UINT64_C(1) << 63)
#define RDMA_QP_BITS 11
_Static_assert(GDA_MAX_CHANNELS < 1 << RDMA_QP_BITS && GDA_MAX_RANKS <= 1 << (31 - RDMA_QP_BITS),
               "an id has room for them");

static inline uint64_t rdma_request_id(const struct rdma_qp *qp, uint64_t serial)
{
    uint64_t place = (uint64_t)qp->peer->number << RDMA_QP_BITS | (uint64_t)(qp - qp->peer->qps);
    return place << 32 | (uint32_t)serial;
}

void rdma_qp_fail(struct rdma_qp *qp, enum ibv_wc_status error);
void rdma_report_flushes(struct rdma_qp *qp);
bool rdma_poll(struct rdma *rdma);
bool rdma_progress(void *state, bool receive);
bool rdma_send_fault(void *state, uint64_t fault, const char *reason);

/* Raw queues get shallower once all that there could be would hold more requests than this, which
 * takes 32 MiB. */
#define RDMA_MOST_REQUESTS (1U << 18)

/* One of the direct path's raw mlx5 queues, which the host makes and kernels post to. */
struct rdma_queue {
    struct ibv_pd *domain;
    struct ibv_cq *completions;
    struct ibv_qp *qp;
    struct {
        struct mlx5dv_devx_uar *uar;
        struct mlx5dv_devx_obj *cq, *qp;
    } devx;                                  /* in place of those three, for a queue on the GPU */
    uint64_t *requests, *entries, *doorbell; /* as in struct gda_sq, with the host's addresses */
    uint32_t *record, depth, number;
    bool stopped; /* as its NIC has answered */
    bool probed;  /* so that RDMA_PROBE_WQES and one completion are behind it */
    struct gda_sq_shadow *shadow;
    void *page; /* the doorbell's, while kernels have it mapped */
    uint64_t rung, checked, errors;
    bool lacks_page;         /* for a doorbell of its own, so it shares one */
    struct rdma_queue *next; /* among the prepared ones */
};

/* raw_queue.c: one queue in host memory. Kernels' copy of it lacks the doorbell and the keys. */
gda_status rdma_queue_make(struct rdma_pinned *pinned, const struct rdma_nic *nic, unsigned depth,
                           struct rdma_queue *queue);
struct gda_sq rdma_queue_for_kernels(const struct rdma_pinned *pinned,
                                     const struct rdma_queue *queue);
void rdma_queue_destroy(const struct rdma_pinned *pinned, struct rdma_queue *queue);
/* A peer's raw queues, by channel. */
gda_status rdma_queues_make(struct rdma_peer *peer);
struct rdma_qp_address rdma_queue_address(const struct rdma_queue *queue);
gda_status rdma_queues_connect(struct rdma_peer *peer, const struct rdma_qp_address *addresses);
/* Shows them to kernels. */
gda_status rdma_queues_prepare(void *state, struct gda_net_peer *base);
void rdma_queues_destroy(struct rdma_peer *peer);

static inline struct gda_sq *rdma_shared_queues(const struct rdma *rdma)
{
    return (struct gda_sq *)rdma->queue_table.base;
}

/* gpu_queue.c. Only the first two make GPU calls. */
gda_status rdma_gpu_queues_open(struct rdma *rdma);
void rdma_gpu_queues_close(struct rdma *rdma);
/* False if the peer's queues must be in host memory. */
bool rdma_gpu_queues_reserve(struct rdma_peer *peer);
gda_status rdma_gpu_queue_make(struct rdma_peer *peer, unsigned channel);
void rdma_gpu_queue_destroy(const struct rdma_queue *queue);

/* gpu_probe.c: posts the queue's first WQEs, and waits for them. */
#define RDMA_PROBE_WQES 3U
gda_status rdma_gpu_queue_probe(struct rdma_peer *peer, unsigned channel,
                                const struct gda_wqe *wqes, uint64_t deadline);

/* devx.c */
/* Registered memory, and a queue's offsets in it. */
struct rdma_devx_layout {
    uint32_t umem, requests, entries, qp_record, cq_record;
};

/* For a queue that has its depth and doorbell. */
gda_status rdma_devx_make(const struct rdma_nic *nic, const struct rdma_devx_layout *layout,
                          struct rdma_queue *queue);
/* Like ibv_modify_qp, but it sets gda_last_error too. */
int rdma_devx_modify(const struct rdma_nic *nic, bool ethernet, const struct rdma_queue *queue,
                     const struct ibv_qp_attr *attributes);
bool rdma_devx_has_stopped(const struct rdma_queue *queue);

/* direct.c */
/* Makes each NIC's queue to itself, and tries it. */
gda_status rdma_direct_open(struct rdma *rdma);
void rdma_direct_close(struct rdma *rdma);
bool rdma_direct_ring(struct rdma *rdma);
enum ibv_wc_status rdma_direct_error_in(uint64_t syndrome_word);
enum ibv_wc_status rdma_queue_error(struct rdma_queue *queue);
/* Polls a few queues for a failed completion, and gives that queue's endpoint. */
enum ibv_wc_status rdma_direct_poll_errors(struct rdma *rdma, size_t *endpoint);
/* Asks the NICs about a few queues on the GPU, whose completions only kernels can read. */
void rdma_direct_query(struct rdma *rdma);
void rdma_direct_count(void *state, uint32_t endpoint, gda_counters *counters);

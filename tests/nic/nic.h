/*
 * The model's insides. Posted verbs are encoded into the same rings that raw users fill, so one
 * route serves both: doorbell.c, decode.c, requester.c, wire.c, responder.c, dma.c.
 */
#pragma once

#include <infiniband/mlx5dv.h>

#include "tests/nic/model.h"

enum {
    MAX_NICS = 8,
    MAX_WORKERS = 16,
    MAX_READS = 16, /* and atomics, outstanding */
    MAX_BLOCKS = 32768,
    MAX_SEGMENTS = 30,
    GID_TABLE = 64,
    PAGE = 4096,
    REGISTER_HALF = 256,
    PIECE = 1 << 20, /* the most that moves at once */
    MOST_FETCHED = MAX_BLOCKS * MLX5_SEND_WQE_BB,
    MAX_STORES = 128, /* in one batch to or from a GPU */
    /* A queue pair's number is its process's slot, then its index there. */
    INDEX_BITS = 14,
    MAX_QPS = 1 << INDEX_BITS,
    SLOTS = 1 << (24 - INDEX_BITS),
    /* A key is its region's serial number, then these bits. */
    KEY_RELAXED = 1,
    KEY_REMOTE = 2,
    KEY_SHIFT = 8,
    OPCODE_DUMP = 0x23,
    FLOATING_LID = 0xbf00, /* plus the NIC's index */
    ATOMICS_FAIL = 2,
    GONE = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
    /* Outcomes besides the syndromes, which ask for another try. */
    NOT_READY = 0x100,
    NO_RECEIVE,
};

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_add_fetch(&(place), value, __ATOMIC_ACQ_REL)
#define PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

/* In the order of the words in settings.c. */
enum {
    LINK_ROCE,
    LINK_IB
};
enum {
    GIDS_IPV4,
    GIDS_IPV6,
    GIDS_LINK_LOCAL,
    GIDS_HOLES,
    GIDS_POD
};
enum {
    RELAXED_YES,
    RELAXED_IGNORED,
    RELAXED_REFUSED
};
enum {
    GPU_BOTH,
    GPU_DMABUF,
    GPU_PEERMEM,
    GPU_NONE,
    GPU_UNREACHABLE
};
enum {
    MLX5_YES,
    MLX5_NO,
    MLX5_DEAF
};
enum {
    DEVX_YES,
    DEVX_NO,
    DEVX_REFUSES,
    DEVX_DEAF,
    DEVX_ASTRAY
};

enum {
    DATA_DIRECT_NO,
    DATA_DIRECT_YES,
    DATA_DIRECT_ELSEWHERE,
    DATA_DIRECT_UNREACHABLE
};

struct settings {
    unsigned nics, seed, delay_us, fail_call, sink, timeout_ms, tolerate, old_kernel;
    unsigned link, gids, mtu, down, max_message, atomics, relaxed, gpu, mlx5, fail_link;
    unsigned adaptive, route_mtu, slow_lookups, doorbell_pages, partitions, subnet, ece, devx,
        no_route, data_direct;
};

struct device {
    struct ibv_device verbs;
    struct settings set;
    unsigned index;
    uint64_t sent;
    unsigned lookups, doorbells; /* so far */
};

struct events {
    int fd;
    pthread_mutex_t lock;
    struct event *first;
};

struct context {
    struct verbs_context verbs;
    struct device *device;
    struct context *next;
    struct events events;
    struct register_page *pages;
    struct mlx5dv_devx_obj *devx_objects;
    struct ibv_pd *named_domain; /* the last whose number was asked for */
    unsigned users;
    unsigned plain_qps; /* that were made without a thread domain */
};

struct channel {
    struct ibv_comp_channel verbs;
    struct events events;
};

struct thread_domain {
    struct ibv_td verbs;
    unsigned users;
};

struct domain {
    struct ibv_pd verbs;
    struct domain *base; /* itself, unless it is a parent domain */
    struct ibv_parent_domain_init_attr parent;
    unsigned users;
};

struct address_handle {
    struct ibv_ah verbs;
    struct mlx5_wqe_av av;
};

/* Queue memory, from a parent domain's allocator if `type` is set. */
struct buffer {
    char *base;
    uint64_t type;
};

/* Where registered bytes are. */
struct place {
    char *at;
    struct gpu *gpu; /* NULL in host memory */
};

struct cq {
    union {
        struct ibv_cq cq;
        struct ibv_cq_ex ex;
    } verbs;
    struct domain *domain;
    struct buffer ring, record;
    struct place devx_ring; /* if set, entries go here */
    uint32_t entries, stride, produced, consumed;
    struct worker *worker;
    unsigned users, unacknowledged;
    unsigned armed; /* 1 for any entry, 2 for a solicited one */
    bool raw, ignores_overrun, overrun, writing;
    pthread_mutex_t polling;
};

/* What a connection's packets say of it. */
struct route {
    uint32_t from, to, psn;
    uint32_t link, gid_type, mtu, reads, subnet, ece;
    uint16_t lid;
    union ibv_gid gid;
};

/* One piece of a request, as its target sees it. */
struct packet {
    struct route route;
    uint64_t address, operand, compare;
    uint64_t fetched_at;
    uint32_t key, length, offset, bytes, immediate;
    uint8_t opcode;
    uint8_t refusal; /* on its probe, if the target refused that */
    bool probe;      /* only asks whether it would be accepted */
    bool last, solicited;
};

/* A fetched work request. */
struct request {
    struct request *next;
    struct packet packet;
    uint64_t index, due;
    uint32_t low, high; /* what has yet to move */
    unsigned blocks, tries;
    int syndrome;
    bool signalled, fenced, relaxed, tail_first, delivered;
    const char *inlined;
    const struct mlx5_wqe_data_seg *data;
    unsigned segments;
    uint64_t copy[]; /* of its blocks */
};

struct posted {
    uint64_t id;
    uint32_t number; /* among sends; of a receive, how many segments it has */
};

/* The NIC's side of a queue pair. */
struct progress {
    uint64_t reported, fetched, rung, asked; /* blocks, each at most the next */
    struct request *first, *last;
    unsigned in_flight, last_half;
    uint64_t admitted, random, half_rung_since, refused_since;
    uint64_t clock, stepped_at; /* what delays are measured by, and when it was last advanced */
    uint32_t receives_used;
    bool noted;
};

struct qp {
    struct ibv_qp verbs;
    struct device *device;
    struct domain *domain;
    struct qp *next; /* of its worker */
    struct ibv_qp_attr attr;
    enum ibv_qp_state state;
    struct route route;
    uint32_t serial, ece; /* the second as it was set */
    unsigned unacknowledged;
    bool raw, signals_all, scatters;

    struct buffer ring, record;
    /* If set, those two are copies of these, which each doorbell brings up to date. */
    struct place devx_ring, devx_record;
    const void *umem; /* which holds both */
    char *send_ring;
    uint64_t *doorbell;
    uint32_t blocks, receive_stride;

    /* The library's side, under `posting`. */
    pthread_mutex_t posting;
    struct posted *sends, *receives;
    uint32_t sends_posted, sends_polled, receives_posted, receives_polled;
    uint64_t filled;

    struct progress nic;
};

struct worker {
    _Alignas(64) pthread_mutex_t lock; /* held while it serves its queues */
    pthread_t thread;
    struct qp *qps;
    char *staging;
    uint64_t doorbells, requests, overtakes;
    struct {
        struct gpu *gpu;
        unsigned count;
        void *words[MAX_STORES];
        uint64_t values[MAX_STORES];
    } stores; /* see gpu_store_later */
};

struct nic {
    struct settings set;
    struct device devices[MAX_NICS];
    struct worker workers[MAX_WORKERS];
    /* Held, after a worker's lock, to use keys, registered memory, or a queue pair as a target. */
    pthread_mutex_t memory;
    struct context *contexts;
    struct qp *qps[MAX_QPS];
    struct nic_model_counts counts;
    uint64_t fail_at;
    unsigned worker_count, slot, waiters;
    bool fork_guarded;
};

extern struct nic nic;

static inline struct context *context_of(struct ibv_context *verbs)
{
    return (struct context *)((char *)verbs - offsetof(struct context, verbs.context));
}

/* How many of the blocks from `first` to `end` come before the ring wraps. */
static inline uint64_t blocks_in_a_row(const struct qp *qp, uint64_t first, uint64_t end)
{
    uint64_t left = qp->blocks - (first & (qp->blocks - 1));
    return end - first < left ? end - first : left;
}

static inline char *block_at(const struct qp *qp, uint64_t index)
{
    return qp->send_ring + (index & (qp->blocks - 1)) * MLX5_SEND_WQE_BB;
}

/* What a lookup of the GID finds. */
static inline void mac_of(const union ibv_gid *gid, uint8_t mac[6])
{
    memcpy(mac, (uint8_t[]){2, 0x11, 0x22, 0x33, gid->raw[12], gid->raw[15]}, 6);
}

static inline unsigned blocks_of(unsigned segments)
{
    return (segments + 3) / 4;
}

static inline bool is_atomic(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_ATOMIC_FA || opcode == MLX5_OPCODE_ATOMIC_CS;
}

static inline bool is_send(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM;
}

/* Whether the target answers with data. */
static inline bool fetches(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_RDMA_READ || is_atomic(opcode);
}

static inline uint32_t power_of_two(uint32_t at_least)
{
    return at_least <= 1 ? 1 : 1U << (32 - __builtin_clz(at_least - 1));
}

/* settings.c */
void settings_read(struct settings *set, unsigned nic_index);

/* state.c. The lock stops every thread of the model, and guards whatever names no other lock. */
void nic_lock(void);
void nic_unlock(void);
bool nic_call_fails(void); /* counts a set-up call, and sets errno if it is to fail */
/* These report a violation and return `result`, which the first also puts in errno. */
PRINTF(2) int nic_misuse(int result, const char *format, ...);
PRINTF(3) int qp_violation(const struct qp *qp, int result, const char *format, ...);
void *nic_refuse(int error);
void *nic_zeroed(size_t bytes);
void object_made(unsigned *owner_users);
int object_release(const char *what, const unsigned *users, unsigned *owner_users);
uint64_t now_ns(void);
uint64_t timeout_ns(void);

/* device.c */
bool gid_at(const struct device *device, unsigned index, struct ibv_gid_entry *entry);
void link_fail(struct device *device);
bool doorbell_reserve(struct device *device);
uint64_t *register_take(struct context *context);

/* events.c */
bool events_open(struct events *events);
void events_close(struct events *events);
void events_push(struct events *events, enum ibv_event_type type, void *object);
void events_forget(struct events *events, const void *object);

/* domain.c */
struct ibv_td *td_alloc(struct ibv_context *context, struct ibv_td_init_attr *attr);
int td_dealloc(struct ibv_td *td);
struct ibv_pd *parent_alloc(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr);
bool buffer_alloc(struct domain *domain, uint64_t type, size_t bytes, struct buffer *buffer);
void buffer_free(struct domain *domain, const struct buffer *buffer);

/* region.c. The first gives NULL for any file but a nic_model_dmabuf. */
char *dmabuf_take_umem(struct ibv_context *context, int fd, uint64_t offset, size_t bytes);
struct ibv_mr *dmabuf_register(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                               int fd, int access, bool data_direct);
/* Under the memory lock. */
bool key_resolve(const struct qp *qp, uint32_t key, uint64_t address, uint64_t bytes,
                 unsigned access, struct place *place);
/* Moves part of a local list, or with no `staged`, only checks it. */
bool list_move(const struct qp *qp, const struct mlx5_wqe_data_seg *list, unsigned count,
               uint32_t offset, uint32_t bytes, char *staged, bool into_list);

/* gpu.c */
struct range {
    const char *start, *end; /* at most MOST_FETCHED apart */
    const char *copy;
};

struct span {
    const char *start;
    size_t bytes;
};

struct gpu *gpu_holding(const void *address);
bool gpu_read(struct gpu *gpu, void *to, const void *from, size_t bytes);
bool gpu_write(struct gpu *gpu, void *to, const void *from, size_t bytes);
/* Of the second range only the spans are needed. The copies last until the worker's next fetch. */
bool gpu_fetch(struct gpu *gpu, const struct worker *worker, struct range ranges[2],
               const struct span *spans, size_t count);
/* A sink's stores go together, at the end of its pass. */
void gpu_store_later(struct gpu *gpu, struct worker *worker, void *word, uint64_t value);
void gpu_store_now(struct worker *worker);

/* dma.c: every access to the user's memory, and what ThreadSanitizer learns of it. */
bool dma_read(void *to, struct place from, size_t bytes);
bool dma_write(struct place to, const void *from, size_t bytes, bool strict);
void dma_acquire(const void *address);
void dma_note_read(const void *address, size_t bytes);
void dma_thread_begin(void);
void dma_thread_end(void);
void dma_queue_enter(const struct qp *qp); /* NULL for a queue of another process */
void dma_queue_leave(void);
/* To and from another process. */
void dma_packet_out(void);
void dma_packet_in(void);
void dma_setup_enter(void);
void dma_setup_leave(void);
void caller_acquire(const void *address);
void caller_release(const void *address);

/* cq.c */
struct ibv_cq_ex *nic_cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                unsigned stride);
void cq_push(struct cq *cq, const struct qp *qp, struct mlx5_cqe64 *entry, int syndrome);
int cq_poll(struct ibv_cq *verbs, int count, struct ibv_wc *wc);
int cq_arm(struct ibv_cq *verbs, int solicited_only);

/* qp.c */
struct ibv_qp *nic_qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                             bool scatters);
void qp_reset(struct qp *qp);

/* devx.c, in libmlx5 */
uint32_t devx_number_of_domain(struct ibv_pd *pd);

/* post.c */
int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* doorbell.c */
bool doorbell_rang(const struct qp *qp);
bool doorbell_listen(struct qp *qp);
/* In its place, for all of the worker's queues in GPU memory. */
bool doorbells_listen_on_gpus(struct worker *worker);
void doorbell_watch(struct qp *qp, uint64_t now);

/* decode.c. A malformed request comes back with its syndrome set. */
struct request *request_fetch(const struct qp *qp);
bool request_unchanged(const struct qp *qp, const struct request *request);

/* requester.c. Says whether anything moved. */
bool requester_step(struct worker *worker, struct qp *qp);
/* With SINK, completes what it can of the next `count` blocks, which lie at `blocks`. */
uint64_t requester_sink(struct worker *worker, struct qp *qp, const char *blocks, uint64_t count);

/* responder.c. `data` is the piece, on its way in or out. Returns 0, a syndrome, or "try again". */
int respond(const struct packet *packet, char *data);
void receives_flush(struct qp *qp);

/* wire.c */
bool wire_open(void);
void wire_close(void);
void wire_forget(void);
int wire_send(const struct packet *packet, char *data);

/* worker.c */
bool workers_hold(void);
void workers_drop(void);
void thread_start(pthread_t *thread, void *(*body)(void *), void *argument);

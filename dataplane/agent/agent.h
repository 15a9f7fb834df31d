/*
 * A transfer agent. One lock guards all of it, and is given up while bytes move. The agent's thread
 * can make all progress, and alone frees peers. On one host, a thread that posts a request or waits
 * for it also takes its steps.
 *
 * A request is announced to the peer, checked against both ends' registrations, cut into batches
 * that each take one route, and ended with a message that the peer confirms. One that only kernels
 * copy and that has no notification is "quiet": it takes no message unless it fails.
 */
#pragma once

#include <sys/uio.h>

#include <gdactl/agent.h>
#include <gdactl/device/rma/rdma_order.h>

#include "dataplane/base/thread.h"
#include "dataplane/memory/ipc.h"
#include "dataplane/memory/ranges.h"
#include "dataplane/net/connect/listener.h"
#include "devkernels/launch/copy_list.h"

#define AGENT_BATCH_BYTES (1U << 20)
#define AGENT_BATCH_SPANS 256U
/* The batches that may be under way at once on a socket, a queue pair, the CPUs or the GPU. */
#define AGENT_DEPTH 4U
/* The requests that may have been announced to one peer and not confirmed. */
#define AGENT_OPEN_REQUESTS 64U
/* Waking a thread takes as long as a GPU's copy, so around those, threads poll for this long. */
#define AGENT_POLL_TIME (200 * GDA_MICROSECOND)
/* How often the agent's thread looks at a quiet request's kernel, which others are polling. */
#define AGENT_QUIET_POLL GDA_MILLISECOND

#define AGENT_EACH(type, each, head, link)                                                         \
    for (type *each = TAILQ_FIRST(head); each; (each) = TAILQ_NEXT(each, link))

/* What peers are told of a registration. */
struct agent_record {
    uint64_t address, bytes;
    int32_t gpu;
    uint32_t access, has_keys, keys[GDA_MAX_NICS], padding;
    char bus_id[sizeof((gda_gpu_info *)0)->bus_id];
};

/* A registration, of this agent or of a peer. */
struct agent_region {
    struct agent_record record;
    uint64_t serial; /* from when it became known here, and later from when it was withdrawn */
    TAILQ_ENTRY(agent_region) link; /* among a peer's withdrawn ones */
    struct rdma_region *with_nics;  /* of this agent's */

    /* Where this agent's kernels have the record's address, or NULL. Host memory of this agent's is
     * pinned for that, and a peer's GPU memory mapped, when a list first needs it. */
    char *view;
    enum {
        AGENT_UNWANTED,
        AGENT_WANTED,
        AGENT_TRIED
    } for_kernels;
    struct gda_region *pinned;
    char *mapping;
    struct gda_ipc_handle handle;
    uint32_t pieces;
};
TAILQ_HEAD(agent_regions, agent_region);

enum agent_route {
    AGENT_BY_SOCKET,
    AGENT_BY_NIC,
    AGENT_BY_CPU,
    AGENT_BY_GPU,
    AGENT_BY_PEER,   /* whose kernel copies, since the host memory is its own */
    AGENT_BY_DIRECT, /* all of a request, which a kernel has submitted to the NICs */
    AGENT_ROUTES,
};

/* The memory of this process that a batch uses. */
struct agent_extent {
    uint64_t bytes;
    uintptr_t low, high; /* around its registrations */
    bool on_gpu, on_host;
};

/* A part of a request that is under way. Its memory here stays registered while it exists. */
struct agent_batch {
    struct agent_peer *peer;
    gda_agent_request *request; /* NULL where it serves the peer's */
    uint64_t serial, id;        /* the second is its serial at the end that made it */
    struct agent_extent extent;
    enum agent_route route;
    unsigned channel; /* its socket or NIC, or its slot among the CPUs' or the GPU's */
    TAILQ_ENTRY(agent_batch) link;

    uint64_t deadline; /* of a kernel's submission */

    /* By socket. */
    bool refused, sent;
    char *staged;
    unsigned count;
    struct iovec local[];
};

/* One copy of the batch that is being started. */
struct agent_copy {
    uint64_t local, remote, bytes;
    struct agent_region *here, *there;
};

/* `id` and `value` are the header's, and a body follows the semicolon. */
enum agent_kind {
    AGENT_BEGIN = 1, /* id, value: whether it notifies; the notification */
    AGENT_END,       /* id, status; the cause of a failure */
    AGENT_CONFIRM,   /* id, status */
    AGENT_LIST,      /* asks for new registrations; id: one whose handle is wanted too, or 0 */
    AGENT_REGION,    /* ; an agent_record */
    AGENT_HANDLE,    /* id: its address, status; a gda_ipc_handle, or why there is none */
    AGENT_PIECE,     /* id: its address; a gda_piece. It carries a descriptor */
    AGENT_LISTED,
    AGENT_WITHDRAW, /* id: its address */
    AGENT_WITHDRAWN,
    AGENT_PUT,    /* id: the batch's, value: its request's; spans, and after the body their bytes */
    AGENT_GET,    /* the same; spans */
    AGENT_COPY,   /* id: the batch's, value: whether the receiver is to write; agent_pairs */
    AGENT_REPLY,  /* id, status; the cause of a failure. To a get that succeeds, the bytes follow */
    AGENT_QUEUES, /* status; the addresses of raw queues, or why there are none */
    AGENT_PING,
    AGENT_PONG,
    AGENT_BYE,
};

struct agent_header {
    uint16_t kind, status;
    uint32_t length; /* of the body */
    uint64_t id, value;
};

struct agent_message {
    TAILQ_ENTRY(agent_message) link;
    struct agent_batch *batch; /* of a put, get or reply */
    bool has_payload;
    int fd; /* to pass and close, or -1 */
    size_t sent;
    struct agent_header header;
    char body[];
};

/* A socket to a peer. All but puts, gets and pings take the first. */
struct agent_stream {
    struct agent_peer *peer;
    int fd;
    bool blocked;
    unsigned silence; /* in ticks */
    TAILQ_HEAD(, agent_message) out;
    uint64_t queued, sent;

    struct agent_header header; /* of what is arriving */
    char *body;
    int passed;
    struct agent_batch *filling;
    size_t got;
};

struct agent_event {
    gda_agent_event public;
    TAILQ_ENTRY(agent_event) link;
    uint64_t id, serial; /* of the peer's request, and from when that began */
    char name[GDA_AGENT_NAME], cause[GDA_ERROR_TEXT];
    char data[];
};
TAILQ_HEAD(agent_events, agent_event);

enum agent_peer_state {
    AGENT_JOINING, /* its handshake's thread owns it */
    AGENT_CONNECTED,
    AGENT_CLOSING, /* it stays until copies at both ends have stopped */
};

struct agent_peer {
    gda_agent *agent;
    gda_peer_id id;
    enum agent_peer_state state;
    TAILQ_ENTRY(agent_peer) link;
    gda_agent_peer info;
    unsigned paths; /* that both allow */
    gda_status failure;
    bool chosen; /* the failure is that one end has disconnected */
    char cause[GDA_ERROR_TEXT];

    struct agent_stream streams[GDA_ADDRESSES];
    unsigned stream_count;
    struct agent_mapped *mapped; /* or NULL */
    bool reaches_host;           /* this process may read and write the peer's memory */
    bool will_not_copy;          /* it has refused an AGENT_COPY */
    struct agent_queues *queues; /* or NULL */
    struct agent_direct *direct; /* or NULL */

    TAILQ_HEAD(, gda_agent_request) requests; /* those that serve the peer come first */
    unsigned own_requests, serving;           /* the second counts its batches */
    TAILQ_HEAD(, agent_batch) batches;        /* oldest first */
    unsigned load[AGENT_ROUTES][GDA_ADDRESSES + GDA_MAX_NICS], turn;
    struct agent_events arriving; /* its requests that have begun */
    unsigned arriving_count;

    /* Its registrations. Those that it has withdrawn wait for the batches that began before. */
    struct gda_ranges by_address;
    struct agent_regions withdrawn;
    uint64_t lists_asked, lists_answered;

    uint64_t told;        /* the serial up to which it knows this agent's registrations */
    unsigned withdrawals; /* that it has not answered */
};

enum agent_stage {
    AGENT_QUEUED,
    AGENT_CHECKING,
    AGENT_MOVING,
    AGENT_ENDING,
};

struct agent_pair {
    uint64_t local, remote, bytes;
};

struct gda_agent_request {
    gda_agent *agent;
    gda_peer_id peer_id;
    bool writes, watched;
    TAILQ_ENTRY(gda_agent_request) in_agent, in_peer, in_armed;
    gda_status result; /* atomic */
    char cause[GDA_ERROR_TEXT];
    char *notification; /* or NULL */
    size_t notification_bytes;
    uint64_t checked; /* the serial at which its list was last found valid, or 0 */
    bool by_kernel;   /* all of it, as of then */
    uint64_t serves;  /* the id of the peer's AGENT_COPY for which the agent made it, or 0 */

    /* While it runs. */
    struct agent_peer *peer;
    enum agent_stage stage;
    gda_status failure;
    bool listed, quiet;     /* it has asked for registrations; it is counted in the peer's gate */
    uint64_t id, announced; /* the second is its place among the first socket's messages, or 0 */
    size_t next;
    uint64_t taken; /* of the next pair's bytes */
    unsigned batches;

    const struct gda_backend *pinner; /* of the trigger, or NULL */
    struct gda_block trigger;
    uint64_t triggered;
    struct agent_direct *direct; /* or NULL */
    bool has_list;               /* if its kernels can take that path */
    uint64_t wqes_as_of;         /* the check for which the trigger's list was made */
    bool submitted;              /* this post, by its kernel */

    gda_agent_span local, remote; /* around all its pairs, or empty if that is not known */
    size_t count;
    struct agent_pair pairs[];
};

/* What an agent needs once it has registered a GPU's memory. */
struct agent_gpu {
    bool bound;   /* the agent's thread has entered it */
    void *stream; /* for copies to and from sockets */
    void *spare;  /* a list of pinned buffers for those, through their first words */
    struct gda_block host_lists, lists; /* a gda_copy_list for each slot, and its copy on the GPU */
    struct gda_copy_list *host_lists_device_ptr;
    bool crowded; /* a batch has found no slot since the agent's thread last looked */
    struct agent_slot {
        void *stream, *event;
        struct agent_batch *batch;
        uint64_t launched; /* a time */
        bool recorded;     /* the event, since then */

        /* The part of a request that its list holds, which can be launched again as it is. */
        struct agent_part {
            uint64_t checked, first, first_taken, next, taken;
        } part;
        struct agent_extent extent;
        unsigned count;
    } slots[AGENT_DEPTH];
};

struct gda_agent {
    struct gda_acceptor acceptor; /* first, for a cast */
    char name[GDA_AGENT_NAME];
    uint8_t key[GDA_AGENT_KEY]; /* a caller presents the first half, and is answered the second */
    uint64_t instance;          /* tells it from an earlier agent on its port */
    struct gda_contact contact;
    struct gda_bootstrap boot; /* of one rank: the options, as the NICs' code takes them */
    struct rdma *nics;         /* or NULL */

    pthread_mutex_t registering, withdrawing; /* both come before the lock */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct gda_device device;
    struct agent_gpu *gpu; /* or NULL */
    uint64_t serial;       /* orders peers, requests, batches and registrations */
    TAILQ_HEAD(, agent_peer) peers;
    TAILQ_HEAD(, gda_agent_request) requests, armed;
    struct gda_ranges by_address;
    uint64_t last_withdrawal; /* its serial, by this agent or any peer */
    bool withdraws;           /* a thread waits for batches to end */
    struct agent_events events;
    size_t event_bytes;
    int has_events; /* an eventfd */

    unsigned helpers; /* threads that answer a call or pin memory */
    bool closing;     /* atomic */
    pthread_t thread;
    bool running, sleeping, woken;
    uint64_t due,
        polls_until; /* the thread's next pass, and the time before which it stays awake */
    int poller, alarm;
    struct agent_copy copies[AGENT_BATCH_SPANS]; /* the GPU has its own lists */
};

static inline struct gda_copy_list *agent_list_in(struct gda_block lists,
                                                  const struct agent_batch *batch)
{
    return (struct gda_copy_list *)lists.base + batch->channel;
}

/* All of these need the lock, unless they say otherwise. */

/* progress.c */
gda_status agent_start(gda_agent *agent);
void agent_wake(gda_agent *agent);
/* Runs a function on a thread of its own. That ends with agent_helper_end, without the lock. */
gda_status agent_helper_start(gda_agent *agent, void *(*help)(void *), void *argument);
void agent_helper_end(gda_agent *agent);

/* peers.c */
/* NULL without memory. */
struct agent_peer *agent_peer_make(gda_agent *agent);
/* NULL unless it is connected, and gda_last_error then says so. */
struct agent_peer *agent_peer_find(const gda_agent *agent, gda_peer_id id);
/* Has the thread end the connection, with gda_last_error as the cause. The first one counts. */
void agent_peer_fail(struct agent_peer *peer, gda_status status);
/* For the thread, once it has failed. Returns false while copies have yet to stop. */
bool agent_peer_close(struct agent_peer *peer);
void agent_peer_free(struct agent_peer *peer);
/* Records gda_last_error as why a path is not taken, unless there is a reason already. */
void agent_pass_over(struct agent_peer *peer, gda_path path);

/* handshake.c, without the lock */
gda_status agent_listen(gda_agent *agent);

struct agent_handshake {
    const gda_agent *agent;
    struct agent_peer *peer;
    int fd;
    bool dials, broken;
    uint64_t deadline;
};

/* As gda_records_swap. */
gda_status agent_swap(struct agent_handshake *handshake, gda_status mine, const void *ours,
                      void *theirs, size_t bytes);
gda_status agent_agree(struct agent_handshake *handshake, gda_status mine);

/* stream.c */
/* Queues a message. Without memory it fails the peer, and returns NULL. */
struct agent_message *agent_send(struct agent_stream *stream, struct agent_header header,
                                 const void *body);
/* The same with gda_last_error as the body. */
void agent_send_failure(struct agent_peer *peer, struct agent_header header);
/* Writes the messages before the first payload. */
void agent_stream_write_short(struct agent_stream *stream);
/* These two are the thread's, and give up the lock. */
void agent_stream_write(struct agent_stream *stream);
void agent_stream_read(struct agent_stream *stream);
void agent_stream_close(struct agent_stream *stream);

/* messages.c */
/* Acts on the stream's header and body. A payload is asked for by setting `filling`. */
gda_status agent_take_message(struct agent_stream *stream);
void agent_take_payload(struct agent_stream *stream, struct agent_batch *batch);

/* regions.c */
/* The registration that holds the bytes, or NULL. */
struct agent_region *agent_region_at(const struct gda_ranges *ranges, uint64_t address,
                                     uint64_t bytes);
void agent_list_regions(struct agent_peer *peer, uint64_t with_handle);
/* Frees the regions that the peer has withdrawn and no batch uses, and tells it. */
void agent_answer_withdrawals(struct agent_peer *peer);
void agent_region_free(gda_agent *agent, struct agent_region *region);

/* requests.c */
/* The first failure counts, with gda_last_error as its cause. */
void agent_request_fail(gda_agent_request *request, gda_status status);
void agent_request_end(gda_agent_request *request);
/* Makes a request of an AGENT_COPY's pairs. */
gda_status agent_request_serve(struct agent_peer *peer, const struct agent_header *header,
                               const struct agent_pair *pairs);
void agent_poll_triggers(gda_agent *agent);

/* routes.c */
/* Finds the registrations of a pair. The second counts those, up to `most`, that share them. */
gda_status agent_resolve(const gda_agent_request *request, const struct agent_pair *pair,
                         struct agent_copy *copy);
size_t agent_run_length(const gda_agent_request *request, const struct agent_pair *first,
                        size_t most, const struct agent_copy *copy);
enum agent_route agent_route_of(const struct agent_peer *peer, const struct agent_copy *copy);
/* Sends an AGENT_LIST, and returns GDA_PENDING. */
gda_status agent_ask(struct agent_peer *peer, uint64_t with_handle);
/* Has every list checked again before its next post. Returns the serial of now. */
uint64_t agent_forget_checks(gda_agent *agent);
/* Checks all of the list. Returns GDA_PENDING if it has had to ask for something first. */
gda_status agent_check(gda_agent_request *request);

/* steps.c; both may give up the lock */
/* For the thread. Takes the peer's requests as far as they can go. */
void agent_advance(struct agent_peer *peer);
/* For the thread that has posted a request, or waits for it. Returns whether it has copied. */
bool agent_help(gda_agent_request *request, unsigned routes);

/* batches.c */
/* Starts the request's next batch, if that takes one of `routes` and there is room. Returns the
 * route as a bit, or 0. It gives up the lock for AGENT_BY_CPU. */
unsigned agent_batch_start(gda_agent_request *request, unsigned routes);
/* For a request, and for the peer's. Without memory they fail the peer, and return NULL. */
struct agent_batch *agent_batch_make(gda_agent_request *request, enum agent_route route,
                                     unsigned channel);
struct agent_batch *agent_batch_serve(struct agent_peer *peer, unsigned spans);
/* Says that it uses this registration. */
void agent_batch_cover(struct agent_batch *batch, const struct agent_region *here);
/* Frees it. A failure is its request's, with gda_last_error as the cause. */
void agent_batch_end(struct agent_batch *batch, gda_status status);

/* events.c */
/* NULL without memory. `data` may be NULL. */
struct agent_event *agent_event_make(const struct agent_peer *peer, const void *data, size_t bytes);
/* Takes the event, which may be NULL. Returns false if the program has left too many unread. */
bool agent_event_post(gda_agent *agent, struct agent_event *event, gda_event_kind kind,
                      gda_status status, const char *cause);
void agent_event_remove(gda_agent *agent, struct agent_event *event);

/* mapped.c */
/* Without the lock. Moves the handshake to a Unix socket and sets `mapped`, if both ends can. */
gda_status agent_mapped_connect(struct agent_handshake *handshake);
/* Copies the agent's `copies` between host memories. It gives up the lock. */
gda_status agent_mapped_copy(struct agent_batch *batch, unsigned count);
/* Gives a batch's kernel its words in the peer's gate. The second is for one that has failed. */
void agent_mapped_guard(const struct agent_batch *batch, struct gda_copy_list_call *call);
void agent_mapped_unmark(const struct agent_batch *batch);
/* Tells the peer's gate that a quiet request has begun or ended, and reads the own gate's count. */
void agent_mapped_count(gda_agent_request *request, bool quiet);
unsigned agent_mapped_quiet(const struct agent_mapped *mapped);
/* Fails once the peer has revoked its memory, since copies may then have been left out. */
gda_status agent_mapped_status(const struct agent_peer *peer);
/* Sends what lets the peer map a registration on a GPU; and takes that, a message at a time. */
void agent_mapped_export(struct agent_peer *peer, const struct agent_region *region);
gda_status agent_mapped_import(struct agent_stream *stream, struct agent_region *region);
/* Keeps the peer from starting copies, and returns whether all that it has started have ended. */
bool agent_mapped_revoke(struct agent_mapped *mapped);
void agent_mapped_close(struct agent_peer *peer);

/* gpu.c */
/* Under `registering` alone. Enters a GPU, which the agent then serves. `*outer` is for leaving. */
gda_status agent_gpu_enter(gda_agent *agent, int gpu, int *outer);
/* Starts to pin host memory, for the agent's GPU or else for the one that holds `there`. */
gda_status agent_gpu_pin(struct agent_peer *peer, struct agent_region *here,
                         const struct agent_region *there);
void agent_gpu_close(const struct gda_backend *backend, struct agent_gpu *gpu);
/* For the thread, before it calls the GPU. */
gda_status agent_gpu_bind(gda_agent *agent);
/* For the thread, without the lock. The first gives a batch a pinned buffer, and the second copies
 * between that and its spans. */
gda_status agent_gpu_stage(gda_agent *agent, struct agent_batch *batch);
gda_status agent_gpu_copy(gda_agent *agent, const struct agent_batch *batch, bool outwards);
void agent_gpu_unstage(gda_agent *agent, struct agent_batch *batch);

/* slots.c */
/* Starts the kernel for a batch's slot. `uploads` says that the slot's list is new. */
gda_status agent_gpu_launch(struct agent_batch *batch, bool uploads);
/* Ends the batches whose kernels have. Returns when the agent's thread must look again. */
uint64_t agent_gpu_poll(gda_agent *agent);
/* Without the lock. A number that changes whenever a kernel has ended. */
uint64_t agent_gpu_progress(const struct agent_gpu *gpu);

/* direct.c */
/* Connects the raw queues, and may give up the lock. Returns the bytes that the request's trigger
 * needs for a list, or 0 if it cannot take the path. */
size_t agent_direct_connect(gda_agent_request *request);
/* Follows that, under `registering` alone and inside the GPU. A failure passes the path over. */
void agent_direct_arm(gda_agent_request *request);
/* Lets a kernel submit the next post, if it can. The second is for when one has. */
void agent_direct_ready(gda_agent_request *request);
void agent_direct_begin(gda_agent_request *request);
void agent_direct_take(const struct agent_stream *stream);
/* These two are as for agent_queues. */
bool agent_direct_poll(struct agent_peer *peer);
void agent_direct_close(struct agent_peer *peer);
/* With or without the lock. NULL is fine. */
void agent_direct_drop(struct agent_direct *direct);

/* verbs.c; the first five without the lock */
struct ibv_qp;
struct rdma_qp_address;
struct gda_wqe;
gda_status agent_nics_open(gda_agent *agent);
void agent_nics_close(gda_agent *agent);
gda_status agent_nics_register(gda_agent *agent, struct agent_region *region);
void agent_nics_deregister(struct rdma_region *keys);
/* Sets the peer's `queues`, if both ends can. */
gda_status agent_queues_connect(struct agent_handshake *handshake);
/* Connects a queue pair to one of the peer's, by a channel's NICs. */
gda_status agent_queues_route(const struct agent_peer *peer, unsigned channel,
                              struct ibv_qp *handle, struct rdma_qp_address address);
struct agent_keys {
    uint32_t local, remote;
};
struct agent_keys agent_queues_keys(const struct agent_peer *peer, unsigned channel,
                                    const struct agent_copy *copy);
/* What each list ends with. */
struct gda_wqe agent_queues_last_read(const struct agent_peer *peer, unsigned channel);
/* The spans that a batch may have. */
#define AGENT_NIC_SPANS 63U
gda_status agent_queues_post(struct agent_batch *batch, unsigned count);
/* Ends the batches that are complete, and returns whether any is left. */
bool agent_queues_poll(struct agent_peer *peer);
/* Afterwards no NIC touches memory for this peer. */
void agent_queues_close(struct agent_peer *peer);

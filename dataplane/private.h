/* What the dataplane exports for the other libraries and the command of the same release only. Any
 * change here or in gda_launch raises GDACTL_PRIVATE in exports.map, so that a mix fails to
 * load. */
#pragma once

#include <gdactl/dataplane.h>

struct gda_launch; /* a kernel with its grid and arguments */

/* The arguments of any collective. What it does not use is zero. */
struct gda_collective {
    enum gda_func func;
    const void *send;
    void *recv;
    size_t count;
    gda_type type;
    gda_op op;
    int root;
    const gda_parts *parts;
};

/* As the public calls. Python packs the struct in less time than it passes their arguments. */
GDA_API gda_status gda_private_run(const struct gda_collective *collective, gda_comm *comm,
                                   void *stream);

/* These check a call and plan it as the public ones do, but leave the launch to the caller. */
GDA_API gda_status gda_private_plan(const struct gda_collective *collective, gda_comm *comm,
                                    struct gda_launch *launch);
GDA_API gda_status gda_private_plan_send_recv(const gda_transfer *transfers, size_t count,
                                              gda_comm *comm, void *stream,
                                              struct gda_launch *launch);

/* A buffered gda_send_recv that takes overlapping buffers, whose result is then undefined. */
GDA_API gda_status gda_private_send_recv_overlapping(const gda_transfer *transfers, size_t count,
                                                     gda_comm *comm, void *stream);

struct gda_comm_shape {
    int lowest_on_host; /* of the ranks with which this one could share memory */
    int teams;
    const int *team_of;     /* by rank */
    unsigned paths;         /* that were allowed */
    unsigned blocks, lanes; /* the largest grid that is resident together */
    bool lacks_peer_access; /* between some GPUs of this host */
    unsigned radix;         /* the most teams that are reduced in one step, or 0 for all */
};
GDA_API struct gda_comm_shape gda_private_shape(const gda_comm *comm);
/* For Python: whether the mapped path is allowed, and falls back for that reason. */
GDA_API bool gda_private_lacks_peer_access(const gda_comm *comm);
/* The blocks that the library would move this many bytes with. */
GDA_API unsigned gda_private_blocks(const gda_comm *comm, uint64_t bytes);

/* The ns that a call should take, from the bytes of its count. A transfer is GDA_FUNC_SEND. */
GDA_API uint64_t gda_private_estimate(const gda_comm *comm, enum gda_func func, uint64_t bytes);

/* A call of a job that does not exist. The options that are zero have their defaults. */
struct gda_described_call {
    enum gda_func func;
    uint64_t bytes; /* of its count */
    unsigned hosts, per_host;
    const gda_comm_options *options;
};

/* What a rank sends to other teams. */
struct gda_traffic {
    uint64_t messages, bytes, shortest, longest;
    uint64_t signals; /* that follow no data: signatures and credits */
};

struct gda_plan_summary {
    const char *algorithm;
    unsigned teams, blocks;
    uint64_t staging_bytes, nanoseconds;
    /* With several teams: */
    unsigned levels, groups[4]; /* the second holds each level's largest */
    uint64_t chunks;            /* for each block */
    unsigned peers;             /* the most that a rank connects to outside its team */
    struct gda_traffic traffic; /* of the rank that sends the most bytes */
};
GDA_API gda_status gda_private_describe(const struct gda_described_call *call,
                                        struct gda_plan_summary *summary);

/* Makes the communicator's device the thread's own. The rest act on the thread's device. */
GDA_API gda_status gda_private_set_device(const gda_comm *comm);
/* Between any two kinds of memory. Waits for the copy, and for no kernel. */
GDA_API gda_status gda_private_copy(const gda_comm *comm, void *to, const void *from, size_t bytes);
/* Runs a kernel that does nothing. A stream that is first used while another rank's kernel spins
 * can hang behind that kernel. */
GDA_API gda_status gda_private_stream_warm(gda_comm *comm, void *stream);

/* Moves the engine's copies into a CUDA context of their own, if it makes any. In the program's
 * they wait for a thread that is in cudaFree, loads a kernel, or copies pageable memory on the
 * default stream. It comes before the first window, and all GPU windows must be from gda_mem_alloc.
 */
GDA_API gda_status gda_private_isolate_copies(gda_comm *comm);

/* What the kernel of a failed call does. */
enum gda_failure_mode {
    GDA_END_KERNEL,
    GDA_HOLD_STREAM, /* it stays until the mode changes, which must precede gda_comm_destroy */
};
/* Any thread may call it at any time. */
GDA_API void gda_private_on_failure(gda_comm *comm, enum gda_failure_mode mode);
GDA_API enum gda_failure_mode gda_private_failure_mode(const gda_comm *comm);
/* Waits for the communicator's kernels, on whichever streams they are. */
GDA_API gda_status gda_private_drain(const gda_comm *comm);
/* A call may end while the engine still holds its last data, which an exit would drop.
 * This waits until that has arrived, or up to the deadline. It makes no GPU call. */
GDA_API void gda_private_deliver(gda_comm *comm, uint64_t deadline);
/* The ns for which an independent rank waits for that. */
#define GDA_LEAVE_TIME UINT64_C(2000000000)

/* The process's default stream, on CUDA and HIP. NULL is the thread's if ranks share a process. */
#define GDA_LEGACY_STREAM ((void *)1)

/* The calling thread's GPU, which is 0 until it chooses one. There must be a GPU. */
GDA_API int gda_private_current_gpu(void);
/* These two do nothing on host memory. The first makes `waiter` follow what `awaited` holds now. */
GDA_API gda_status gda_private_stream_wait(const gda_comm *comm, void *waiter, void *awaited);
GDA_API gda_status gda_private_event_record(const gda_comm *comm, void *event, void *stream);

/* Collective, and once. Gives memory for the arguments of collectives, which the communicator
 * frees.
 */
GDA_API gda_status gda_private_scratch(gda_comm *comm, size_t bytes, char **base);

struct gda_pack_call;
/* Checks the buffers, and copies them to or from one, in order with the collectives. */
GDA_API gda_status gda_private_pack(const struct gda_pack_call *call, gda_comm *comm, void *stream);

/* Says how long this process has run without a pause. Once this has been called, the communicator's
 * timeout ends a wait only after a further call, so it must be made several times a second. */
GDA_API void gda_private_awake(gda_comm *comm, uint64_t nanoseconds);

/* A record for some ranks. `all` is by rank, and gets those that are addressed to this one. */
struct gda_neighbor_gather {
    const int *ranks;
    int count;
    const void *mine;
    void *all;
    size_t bytes;
};

/* What an exchange adds so that set-up grows linearly with the ranks. Its open_tree is collective,
 * and gives this to all ranks or to none. The first two are collective too. */
struct gda_tree_exchange {
    /* Sums the first word, and takes the least of each other one. Any rank may add a gather, which
     * drops the records of another size than its own. */
    gda_status (*all_reduce)(void *context, uint64_t *words, size_t count,
                             const struct gda_neighbor_gather *gather, uint64_t timeout);
    /* Gives, for each rank, the lowest rank that has the same key. */
    gda_status (*classify)(void *context, uint64_t key, int *lowest, uint64_t timeout);
    /* Publishes a record. Ranks that do so in the same order get the same key. */
    gda_status (*put)(void *context, const void *record, size_t bytes, unsigned *key);
    /* Fetches those of `ranks` in that order, and zeros for any that has not arrived. Any thread
     * may call it at any time, and the other ranks need not. */
    gda_status (*get)(void *context, unsigned key, const int *ranks, int count, void *records,
                      size_t bytes, uint64_t timeout);
};

/* For the exchange's callbacks: whether they are called from gda_comm_destroy. */
GDA_API bool gda_private_is_leaving(const gda_comm *comm);

/* Memory of this process. */
struct gda_block {
    char *base;
    size_t bytes;
    int fd; /* what it is mapped from, or -1 */
};

/* Calls of the communicator's back end. Only a GPU has graphs. */
struct gda_runtime {
    const char *file;                                           /* that it was loaded from */
    gda_status (*alloc)(size_t bytes, struct gda_block *block); /* zeroed, outside any window */
    void (*free)(const struct gda_block *block);
    gda_status (*stream_open)(void **stream);
    gda_status (*stream_copy)(void *to, const void *from, size_t bytes, void *stream);
    void (*stream_close)(void *stream);
    gda_status (*graph_begin)(void *stream);
    gda_status (*graph_end)(void *stream, void **graph);
    gda_status (*graph_launch)(void *graph, void *stream);
    void (*graph_free)(void *graph);
};
GDA_API struct gda_runtime gda_private_runtime(const gda_comm *comm);

/* Watching a communicator. Any thread may read, and reading makes no GPU call. */

/* A collective. A communicator numbers them from 1. */
struct gda_call_record {
    uint64_t number, label;
};

struct gda_call_names {
    const char *collective, *algorithm;
    const char *type, *op; /* NULL where the collective has none */
    uint64_t bytes;        /* of its `count` elements */
};
GDA_API struct gda_call_names gda_private_call_names(uint64_t label);

struct gda_progress {
    uint64_t mapped_bytes; /* that its collectives have sent within the team, replays left out */
    uint64_t waited;       /* ns in which a wait for a peer was late */
    uint64_t late_waits[GDA_LATE_WAITS]; /* each changes for as long as its wait goes on */
    struct gda_call_record calls[8];     /* the last, newest first, and then zeros */
    uint64_t finished;                   /* as in gda_activity */
    bool may_mask; /* it is in a dispatch or combine that may go on without a late rank */
};
GDA_API void gda_private_progress(const gda_comm *comm, struct gda_progress *progress);

/* The sum of gda_comm_counters' bytes, and the set of paths to other ranks. Both pass over the far
 * ranks with which this one has had nothing to do, and so are quick in a large job. */
GDA_API uint64_t gda_private_sent_bytes(const gda_comm *comm);
GDA_API unsigned gda_private_paths(const gda_comm *comm);

/* For how long a peer's host has not acknowledged resent data, and which peer; or 0. It makes a
 * system call for each socket. */
GDA_API uint64_t gda_private_unacknowledged(const gda_comm *comm, int *peer);

struct gda_traced_call {
    struct gda_call_record call;
    uint64_t arrival, end; /* on the host's monotonic clock; the end is 0 if there was none */
};

/* Comes before the communicator's first collective. */
GDA_API gda_status gda_private_trace_start(gda_comm *comm);
/* Comes after its last, and makes that one's end readable. It waits a little for the GPU. */
GDA_API void gda_private_trace_stop(gda_comm *comm);
/* Takes the next calls, for one thread at a time. Their numbers skip those that were overwritten
 * before they were read. The last may have no end yet, and is then given again. */
GDA_API size_t gda_private_trace_read(gda_comm *comm, struct gda_traced_call *calls, size_t most);

/* Is given a line for each choice that any of the process's communicators makes. */
typedef void gda_logger(int rank, int size, const char *line);
GDA_API void gda_private_set_logger(gda_logger *chosen);

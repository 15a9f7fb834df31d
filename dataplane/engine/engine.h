/*
 * The progress engine: takes triggers from the rings, queues them by track, and hands them to the
 * transports. Everything here runs under its lock unless it says otherwise.
 */
#ifndef DATAPLANE_ENGINE_H
#define DATAPLANE_ENGINE_H

#include <gdactl/device/ring.h>

#include "dataplane/comm.h"
#include "dataplane/net/copy_stream.h"

/* A checked trigger. Those that do two things have been taken apart. */
struct gda_task {
    enum gda_opcode opcode;
    unsigned signal;
    gda_window *to, *from;
    uint64_t to_offset, from_offset, bytes;
    uint64_t operand; /* of a flush: its ticket; of a message: its struct gda_letter */
    bool after_signals;
    bool has_word; /* the put is of 8 bytes, and `word` is what its source holds */
    uint64_t word;
    uint64_t *report; /* where a flush's ticket goes, or NULL */
    uint64_t serial;  /* its place on its track; wraps */
};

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

struct gda_engine;

/* Calls that return a bool say whether they got anything done. The last six may be NULL. */
struct gda_transport {
    /*
     * Collective, and without the lock. Calls gda_link_claim for each link that has no transport
     * yet and that this one can serve, as must the link's other end, and says with gda_pass_over
     * why not the others. Sets `*state` early if there is anything to close, even when it fails.
     */
    gda_status (*open)(struct gda_engine *engine, void **state);
    /* Pops as many tasks as there is room for. It is called again until the track is empty. */
    bool (*post)(void *state, struct gda_endpoint *endpoint);
    /* Starts what was posted. With `receive`, also takes completions and arrivals. */
    bool (*progress)(void *state, bool receive);
    void (*close)(void *state);

    /* After a fault, called instead of post and progress until it returns true: tells the peers. */
    bool (*send_fault)(void *state, uint64_t fault, const char *reason);
    /* Is readable when progress has something to receive. */
    int (*descriptor)(void *state);
    /* Collective, and without the lock. May turn an agent of GDA_AGENT_ENGINE into a NIC. */
    gda_status (*add_window)(void *state, gda_window *window);
    /* Undoes as much of that as was done, also without the lock. */
    void (*remove_window)(void *state, gda_window *window);
    /* These two are for what kernels post to direct links themselves, and run without the lock. */
    gda_status (*quiet)(void *state);
    void (*count)(void *state, uint32_t endpoint, gda_counters *counters);
};

extern const struct gda_transport gda_copy_transport, gda_rdma_transport, gda_tcp_transport;

/* Who pushes. On host memory the host's calls are kernels like any other. */
enum gda_producer {
    GDA_KERNELS_RING,
    GDA_HOST_RING,
    GDA_RINGS,
};

#define GDA_TRANSPORTS 4

struct gda_engine {
    struct gda_hook hook;
    gda_comm *comm;
    pthread_mutex_t lock;
    bool open, stopped; /* `open` may be read without the lock */
    struct gda_copy_stream copy_stream;
    struct gda_bounce *bounce;

    struct {
        const struct gda_transport *transport;
        void *state;
    } opened[GDA_TRANSPORTS];
    unsigned transports;

    struct gda_block ring_memory;
    struct gda_ring rings[GDA_RINGS]; /* as the host sees them */
    struct gda_ring kernels_ring;     /* as kernels see theirs */
    uint64_t positions[GDA_RINGS];
    struct gda_endpoint *first_due, **last_due;

    pthread_t thread;
    bool running;
    uint64_t ending, callers, wanted, messages; /* atomic */
};

/* open.c, without the lock. `head` is two zeroed cache lines of the communicator's memory. */
gda_status gda_engine_make(gda_comm *comm, uint64_t *head);
/* Collective. Opens the transports and starts the thread, unless that has been done. */
gda_status gda_engine_open(struct gda_engine *engine);
gda_status gda_engine_add_window(struct gda_engine *engine, gda_window *window);
void gda_engine_remove_window(struct gda_engine *engine, gda_window *window);
void gda_engine_free(struct gda_engine *engine);
/* Gives the link its tracks: one if it is mapped or `path` is direct, else one for each channel. */
gda_status gda_net_claim(struct gda_engine *engine, struct gda_net_peer *peer, gda_path path);

/* drive.c, without the lock. */
void gda_engine_lock(struct gda_engine *engine);
void gda_engine_unlock(struct gda_engine *engine);
bool gda_engine_drive(struct gda_hook *hook, bool receive);
gda_status gda_engine_start(struct gda_engine *engine);
/* Waits until all that was pushed so far has landed. */
gda_status gda_engine_quiet(struct gda_engine *engine);
/* Afterwards it touches no window and no peer. A fault gets a moment to be told first. */
void gda_engine_stop(struct gda_engine *engine);

/* tracks.c */
/* Moves triggers from the rings to their tracks. */
bool gda_engine_take(struct gda_engine *engine);
/* Gives the tracks that are due to their transports. */
bool gda_engine_post(struct gda_engine *engine);
/* Queues a settle that nobody but the engine waits for. Returns false if there is no room. */
bool gda_endpoint_quiet(struct gda_engine *engine, struct gda_endpoint *endpoint);
/* Drops all that is queued or still in a ring. */
void gda_engine_discard(struct gda_engine *engine);
void gda_endpoint_pop(struct gda_engine *engine, struct gda_endpoint *endpoint);
/* A transport reports each flush and settle with this, in order, from a copy of its task. */
void gda_endpoint_finish(struct gda_endpoint *endpoint, const struct gda_task *flush);

/* The next task, or NULL. A transport may shorten it as it gets on. */
static inline struct gda_task *gda_endpoint_peek(const struct gda_endpoint *endpoint)
{
    return endpoint->taken == endpoint->queued
               ? NULL
               : &endpoint->tasks[endpoint->taken & (endpoint->capacity - 1)];
}

/* Counters have one writer, and readers that take no lock. */
static inline void gda_count(uint64_t *counter, uint64_t more)
{
    __atomic_store_n(counter, *counter + more, __ATOMIC_RELAXED);
}

/* land.c: what arrives for a rank whose lobby this one has mapped, usually itself. */
void gda_deliver_signal(struct gda_host_control *host_control, uint32_t endpoint, unsigned signal,
                        uint64_t by);
/* Returns false where it must be tried again. */
bool gda_deliver_accumulate(struct gda_engine *engine, struct gda_host_control *host_control,
                            char *word, bool on_gpu, uint64_t value);
void gda_deliver_fence(struct gda_engine *engine);
/* Two words, each stored whole. */
void gda_deliver_packet(char *to, const uint64_t words[2]);

/* Fails the communicator, with gda_last_error() as the cause. `link` may be NULL. */
void gda_engine_fail(struct gda_engine *engine, struct gda_net_peer *peer, gda_status status);

#endif

/* The part of a communicator that is its proxy: takes triggers from the rings, queues them by
 * endpoint, and hands them to the transports. */
#pragma once

#include "dataplane/net/net.h"

/* Who pushes. On host memory the host's calls are kernels like any other. */
enum gda_producer {
    GDA_KERNELS_RING,
    GDA_HOST_RING,
    GDA_RINGS,
};

/* A teammate, as one whose engine this one hands triggers to. */
struct gda_forwarder {
    bool used;        /* since the last quiet */
    bool quiet_due;   /* it has yet to be handed that quiet */
    uint64_t awaited; /* of `forwarded` in its host control */
};

struct gda_engine {
    struct gda_progress_hook hook;
    struct gda_net *net;
    bool open, stopped; /* `open` may be read without the lock */

    struct gda_block ring_memory, head_memory;
    struct gda_ring rings[GDA_RINGS]; /* as the host sees them */
    struct gda_ring kernels_ring;     /* as kernels see theirs */
    uint64_t positions[GDA_RINGS];
    struct gda_endpoint *first_due, **last_due;

    struct gda_exports *exports; /* or NULL */

    struct gda_forwarder forwarders[GDA_MAX_TEAM];
    uint64_t quiet_asked, quiet_begun; /* for teammates: where in the message queue it ends */

    uint64_t callers;  /* atomic: a host thread has run it since its thread last looked */
    uint64_t leave_by; /* if set, gda_engine_quiet gives up then, and fails nothing */

    struct gda_idle_engine idle_calls;
    bool idle;              /* atomic: only its descriptors can bring it work */
    pthread_mutex_t moving; /* from one thread to another */

    struct gda_engine_thread *thread; /* or NULL; the rest is that thread's */
    LIST_ENTRY(gda_engine) entry;
    uint64_t spin_until, next_visit, next_receive;
    bool watched, woken; /* by its descriptors */
    bool silent;         /* those have just been watched, and would have shown any arrival */
};

/* open.c, without the lock */
/* Makes the rings. Sets `*made` even when it fails, if there is anything to free. */
gda_status gda_engine_make(struct gda_net *net, struct gda_engine **made);
/* Collective. Opens the transports and starts, unless that has been done, and connects `peers`. */
gda_status gda_engine_open(struct gda_engine *engine, enum gda_peer_set peers);
gda_counters gda_engine_counters(const struct gda_engine *engine, const struct gda_net_peer *peer,
                                 unsigned channel);
/* The longest that a peer's host has left resent data unacknowledged, and which peer; or 0. It
 * shows where a link is cut. Any thread may call, and it does not block. */
uint64_t gda_engine_unacknowledged(const struct gda_engine *engine, int *rank);
void gda_engine_free(struct gda_engine *engine);

/* thread.c, without the lock */
/* Makes the calls that end its idleness. */
struct gda_idle_engine gda_engine_idle_calls(void);
/* Has the process's thread serve it. `unused` says that nothing has asked for it yet. */
gda_status gda_engine_attach(struct gda_engine *engine, bool unused);
/* Once it is open. */
void gda_engine_begin(struct gda_engine *engine);
/* False if no thread served it. */
bool gda_engine_detach(struct gda_engine *engine);

/* progress.c, without the lock */
bool gda_engine_try_progress(struct gda_engine *engine, bool receive);
bool gda_engine_drive(struct gda_progress_hook *hook, bool receive);
/* Waits until all that was pushed so far has completed at its target. The engine must be open. */
gda_status gda_engine_quiet(struct gda_engine *engine);
/* The same up to a deadline, but it leaves the work to the engine's thread. So it makes no GPU
 * call, and waits for no lock. */
void gda_engine_deliver(struct gda_engine *engine, uint64_t deadline);
/* For an independent rank that has made its quiet. Goes on forwarding for the team's other
 * processes until they leave too. */
void gda_engine_await_team(struct gda_engine *engine);
/* Afterwards it touches no window and no peer. A fault gets a moment to be sent first. Any thread
 * may call the first, and the second also gives up the engine's thread. */
void gda_engine_halt(struct gda_engine *engine);
void gda_engine_stop(struct gda_engine *engine);
void gda_engine_remove_window(struct gda_engine *engine, gda_window *window);

/* dispatch.c, under the lock */
/* Moves triggers from the rings to their endpoints. */
bool gda_engine_take(struct gda_engine *engine);
/* Takes what other engines have sent. */
bool gda_engine_listen(struct gda_engine *engine);
/* A teammate that has not delivered all that it was handed before the `first` call, or -1. */
int gda_engine_late_forwarder(struct gda_engine *engine, bool first);
/* Queues a message to the engine of a rank that is connected. Returns false if there is no room. */
bool gda_engine_tell(struct gda_engine *engine, int rank, const void *data, size_t bytes);
/* Gives the endpoints that are due to their transports. */
bool gda_engine_post(struct gda_engine *engine);
/* Queues a quiet that only the engine waits for. Returns false if there is no room. */
bool gda_endpoint_quiet(struct gda_engine *engine, struct gda_endpoint *endpoint);
/* Drops what the host has left in its ring, and forgets which endpoints are due. */
void gda_engine_discard(struct gda_engine *engine);

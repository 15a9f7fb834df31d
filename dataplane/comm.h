/* The inside of communicators and windows, for this library, its benchmarks and its tests. */
#ifndef DATAPLANE_COMM_H
#define DATAPLANE_COMM_H

#include <pthread.h>

#include "dataplane/backends/backend.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/options.h"
#include "dataplane/base/socket.h"
#include "dataplane/base/system.h"
#include "dataplane/collectives/hooks.h"
#include "dataplane/memory/control.h"
#include "dataplane/net/copy_stream.h"

#define GDA_PATHS 5
#define gda_card gda_peer_info /* TRANSITIONAL */

/* What a rank tells the others about itself. */
struct gda_peer_info {
    uint32_t layout, gpu, channels, fixed_blocks, capacity, paths, team_size;
    int32_t rank, device;
    uint64_t process[2], peer_set, secret, timeout;
    unsigned char uuid[16];
    char bus_id[32], host[64], ipc_address[GDA_UNIX_ADDRESS];
};

/* A rank's part of some shared memory, as this rank reaches it. */
struct gda_part {
    char *base, *device_ptr; /* by the host, and by kernels */
    uint64_t bytes;
    struct gda_region *region; /* held, when it belongs to this process */
    char *mapping;             /* when it belongs to another */
    struct gda_ipc_handle ipc;
};

struct gda_shared {
    const struct gda_backend *backend;
    const struct gda_backend *pinner; /* the GPU's, where its kernels are to use host memory */
    struct gda_part *parts;           /* by place in comm->near */
};

/* A connected rank. */
struct gda_net_peer {
    int rank;
    int local_index; /* its place in comm->near, or -1 */
    gda_path path;

    /* A transport may set these. Otherwise signals arrive in the lobby, and GPU data is staged. */
    uint64_t *signals;      /* GDA_FAR_SIGNALS for each channel, as kernels see them */
    uint64_t *host_signals; /* and as the host does */
    bool signals_on_gpu, reaches_gpu;

    /* The engine's. A mapped or direct link has one track, for detours, or none. */
    const struct gda_transport *transport;
    void **shared, *state; /* the transport's own: for all its links, and for this one */
    struct gda_endpoint *endpoints;
    unsigned channels;
};

struct gda_window {
    gda_comm *comm;
    gda_window *next;
    uint64_t serial;
    struct gda_shared memory;
    char *base;
    bool on_gpu;
    struct gda_extent *extents; /* by rank, and after them the views */
    struct gda_block table;     /* the same for kernels */
    const uint64_t *views;      /* there, by member: where it has mapped this rank's part */
    gda_dev_window handle;
    struct gda_registration *registration; /* with the NICs, or NULL */
};

struct gda_comm {
    gda_dev_comm handle;
    gda_comm_options options; /* with defaults filled in, its own strings, and no peers */
    gda_exchange exchange;
    bool exchange_broken;
    uint64_t splits;
    const struct gda_backend *backend;
    int device;
    struct gda_peer_info *peer_info; /* by rank */
    int ipc_socket;
    uint64_t fd_rounds;

    int *host_of;        /* by rank: the lowest of its peers with which it could share memory */
    int *team_of, teams; /* by rank; teams are numbered in the order of their lowest ranks */
    int largest_team;
    /* The ranks whose memory is mapped here: the team, and those that the copy path reaches. */
    int local_ranks[GDA_MAX_TEAM], local_count, local_self;
    const int *team;                       /* each member's rank; a stretch of `near` */
    struct gda_net_peer *peers, *own_peer; /* in rank order */
    bool stage_on_host; /* on a GPU, some rank has a path that cannot reach its memory itself */
    char passed_over[GDA_PATHS][GDA_ERROR_TEXT / 2];
    struct gda_engine *engine;

    /* For the host's one-sided calls. The handle has host addresses for all that a CPU reads. */
    gda_dev_comm host_handle;
    struct gda_links host_links;
    uint64_t *consumed; /* on a GPU: GDA_SIGNALS for each track */
    struct gda_copy_stream host_ops;
    pthread_mutex_t host_ops_lock;
    bool shares_runtime; /* another rank has the same process and GPU */
    gda_handler *handler;
    void *handler_context;
    bool handling;

    struct gda_limits limits;
    struct gda_collectives *collectives;
    struct gda_queue *queue;
    struct gda_shared control, host_controls;
    struct gda_block tables;

    gda_window *windows, **numbered;
    uint64_t windows_made;

    pthread_mutex_t lock; /* guards the two below, and the writing of the lobby's note */
    gda_status failure;
    char cause[GDA_ERROR_TEXT];
};

/* Each collective step of setting up or tearing down, so that ranks out of step are told so. */
enum gda_step {
    GDA_STEP_CREATE,
    GDA_STEP_CONNECT,
    GDA_STEP_SPLIT,
    GDA_STEP_WINDOW,
    GDA_STEP_FREE,
    GDA_STEP_DESTROY,
    GDA_STEP_SHARE,
};

/* agree.c: all return the failure of the lowest rank that brought one, on every rank. */
gda_status gda_agree_on(gda_comm *comm, enum gda_step step, gda_status mine);
/* Also leaves `*holds` true only if it was on every rank. */
gda_status gda_agree_if(gda_comm *comm, enum gda_step step, gda_status mine, bool *holds);
/* Allocates `*all`, with a record for each rank, unless it fails. */
gda_status gda_bootstrap_gather(gda_comm *comm, enum gda_step step, gda_status mine,
                                const void *record, size_t bytes, void *all);
/* The same with a record for each rank, which that rank alone gets. */
gda_status gda_bootstrap_all_to_all(gda_comm *comm, enum gda_step step, gda_status mine,
                                    const void *records, size_t bytes, void *theirs);

/* teams.c: NULL for a rank that is not connected. */
struct gda_net_peer *gda_peer_of(const gda_comm *comm, int rank);

/* Says why a path was not taken, unless that has been said. */
void gda_skip_path(gda_comm *comm, gda_path path, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static inline uint32_t gda_endpoint_number(const gda_comm *comm, const struct gda_net_peer *peer,
                                           unsigned channel)
{
    return (uint32_t)(peer - comm->peers) * comm->handle.channels + channel;
}

static inline struct gda_host_control *gda_host_control_of(const gda_comm *comm, int local)
{
    return (struct gda_host_control *)comm->host_controls.parts[local].base;
}

/* The fault, or 0. Pairs with the release in gda_comm_raise. */
static inline uint64_t gda_comm_fault(const gda_comm *comm)
{
    return __atomic_load_n(&gda_host_control_of(comm, comm->local_self)->abort_flag,
                           __ATOMIC_ACQUIRE);
}

/* fault.c: fails this rank and those near it, unless they have failed. `note` may be NULL. */
void gda_comm_raise(gda_comm *comm, uint64_t fault, const char *reason);
const char *gda_fault_reason(const gda_comm *comm, uint64_t fault);

/* NULL for a number that is not in use. Pairs with the release in window.c. */
static inline gda_window *gda_window_numbered(const gda_comm *comm, unsigned number)
{
    return number < GDA_MAX_WINDOWS ? __atomic_load_n(&comm->numbered[number], __ATOMIC_ACQUIRE)
                                    : NULL;
}

static inline bool gda_window_has(const gda_window *window, int rank, uint64_t offset,
                                  uint64_t bytes)
{
    return offset <= window->extents[rank].bytes && bytes <= window->extents[rank].bytes - offset;
}

static inline gda_dev_window gda_window_for_host(const gda_window *window)
{
    gda_dev_window handle = window->handle;

    handle.extents = window->extents;
    return handle;
}

/* window.c: the window that holds all of these bytes, or NULL. */
gda_window *gda_window_holding(const gda_comm *comm, const void *start, size_t bytes);
void gda_window_release(gda_window *window);

/* Allocates a block on the communicator's device, and fills it unless `data` is NULL. */
gda_status gda_upload(gda_comm *comm, const void *data, size_t bytes, struct gda_block *block);

/* Waits until no rank's collectives or transfers run, so that memory can go. Gives up on a failed
 * communicator. */
gda_status gda_quiesce(gda_comm *comm, enum gda_step step, uint64_t what);

#endif

/* The inside of communicators and windows, for this library, its benchmarks and its tests. */
#ifndef DATAPLANE_COMM_H
#define DATAPLANE_COMM_H

#include <pthread.h>

#include "dataplane/backends/backend.h"
#include "dataplane/collectives/hooks.h"
#include "dataplane/os/os.h"

#define GDA_MESSAGE 512

/* What a rank tells the others about itself. */
struct gda_card {
    uint32_t layout, gpu, channels, pin, capacity;
    int32_t rank, device;
    uint64_t process[2], peer_set, secret, timeout;
    unsigned char uuid[16];
    char bus_id[32], host[64], mailbox[GDA_UNIX_ADDRESS];
};

/* A member's part of some shared memory, as this rank reaches it. */
struct gda_part {
    char *base;
    uint64_t bytes;
    struct gda_region *region; /* held, when it belongs to this process */
    char *mapping;             /* when it belongs to another */
    struct gda_ticket ticket;
};

struct gda_shared {
    const struct gda_backend *backend;
    struct gda_part *parts; /* by member */
};

struct gda_window {
    gda_comm *comm;
    gda_window *next;
    uint64_t serial;
    struct gda_shared memory;
    struct gda_block table; /* the extents by rank, then the views by member */
    const uint64_t *views;
    gda_dev_window handle;
};

struct gda_comm {
    gda_dev_comm handle;
    gda_exchange exchange;
    bool exchange_broken;
    const struct gda_backend *backend;
    int device;
    char *nics;
    struct gda_card *cards; /* by rank */
    int team[GDA_MAX_TEAM]; /* each member's rank */
    int mailbox;
    uint64_t deliveries;

    struct gda_limits limits;
    struct gda_collectives *collectives;
    struct gda_queue *queue;
    struct gda_shared control, alarms;
    struct gda_block tables;

    gda_window *windows;
    uint64_t windows_made;

    pthread_mutex_t lock; /* guards the two below, and the reason for an abort */
    gda_status failure;
    char cause[GDA_MESSAGE];
};

/* Each collective step of setting up or tearing down, so that ranks out of step are told so. */
enum gda_step {
    GDA_STEP_CREATE,
    GDA_STEP_WINDOW,
    GDA_STEP_FREE,
    GDA_STEP_DESTROY,
    GDA_STEP_SHARE,
};

/* agree.c: both return the failure of the lowest rank that brought one, on every rank. */
gda_status gda_agree_on(gda_comm *comm, enum gda_step step, gda_status mine);
/* Allocates `*all`, with a record for each rank, unless it fails. */
gda_status gda_gather(gda_comm *comm, enum gda_step step, gda_status mine, const void *record,
                      size_t bytes, void *all);

/* window.c: the window that holds all of these bytes, or NULL. */
gda_window *gda_window_holding(const gda_comm *comm, const void *start, size_t bytes);
void gda_window_release(gda_window *window);

/* Allocates a block on the communicator's device, and fills it. */
gda_status gda_upload(gda_comm *comm, const void *data, size_t bytes, struct gda_block *block);

/* Waits until no rank's collectives run, so that memory can go. Gives up on a failed communicator.
 */
gda_status gda_quiesce(gda_comm *comm, enum gda_step step, uint64_t what);

#endif

/* The part of a communicator that holds its registered buffers. Callers change what is wanted of a
 * buffer, and a thread, the exporter, has the team map or unmap it to match. */
#pragma once

#include "dataplane/memory/control.h"
#include "dataplane/memory/importer.h"
#include "dataplane/memory/ranges.h"
#include "devkernels/launch/collectives.h"

/* How the team reaches one of this rank's buffers. All is zero for one that must be staged. */
struct gda_mapping {
    struct gda_peer_pointers pointers;
    const uint64_t *host_views; /* the same views for the CPU, unless the pointers have a serial */
    bool on_gpu;
};

/* The allocations under a buffer, in order. They tell when its addresses hold other memory. */
struct gda_backing {
    struct gda_allocation *allocations;
    size_t count;
};

enum gda_buffer_state {
    GDA_BUFFER_QUEUED, /* the exporter has yet to map it or, if it has no users, to unmap it */
    GDA_BUFFER_MAPPED,
    GDA_BUFFER_ABSENT, /* some of its addresses held no memory; the next use tries again */
    GDA_BUFFER_STAGED, /* for good */
    GDA_BUFFER_ENDED,
};

struct gda_buffer {
    struct gda_buffers *buffers; /* NULL once only graphs hold it */
    char *base;
    size_t bytes;
    uint64_t serial;
    uint64_t *views; /* on the device, after a word for the serial; NULL if there was no room */

    /* Under the lock. */
    unsigned users; /* the program's handle, or each call in a graph */
    enum gda_buffer_state state;
    bool in_graphs, queued, launched, awaited;
    gda_status failure;
    char why[GDA_ERROR_TEXT];
    struct gda_backing backing;
    TAILQ_ENTRY(gda_buffer) in_queue;
    LIST_ENTRY(gda_buffer) entry;

    /* The exporter's, except that anyone may read the views while the buffer is mapped. */
    bool published; /* its serial may be in the table */
    int asked;      /* the members below this may have mapped it */
    uint64_t host_views[GDA_MAX_TEAM];
};

struct gda_buffers {
    const struct gda_bootstrap *boot;
    const struct gda_device *device;
    struct gda_control *control;
    struct gda_importer importer;
    bool other_processes; /* in the team */
    struct gda_block table;
    unsigned slots; /* in the table, each for one buffer's serial and views */

    /* The call that is being checked and launched. */
    struct gda_buffers_call {
        bool open, asked, found;
        void *stream, *graph;
    } call;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct gda_ranges registered, captured;
    LIST_HEAD(, gda_buffer) all;
    TAILQ_HEAD(, gda_buffer) queue;
    bool *taken; /* by slot */
    uint64_t made;
    uint64_t launches; /* odd from when a call is given a buffer until it has been launched */
    bool launch_awaited;
    bool open, exporting, busy, stopping; /* the last three are said of the exporter */
    pthread_t exporter;
};

/* buffers.c */
/* Once the teams are known, and before the last collective step of making the communicator. */
gda_status gda_buffers_open(struct gda_buffers *buffers);
/* Ends every registration, and unmaps the peers' buffers. This rank's kernels must have ended.
 * Calling it again, or without opening, is fine. */
void gda_buffers_close(struct gda_buffers *buffers);
gda_status gda_buffers_register(struct gda_buffers *buffers, char *base, size_t bytes,
                                gda_buffer **buffer);
gda_status gda_buffers_deregister(gda_buffer *buffer);

/* These two surround a call's checks and launches. Outside them nothing is found. */
void gda_buffers_begin_call(struct gda_buffers *buffers, void *stream);
void gda_buffers_end_call(struct gda_buffers *buffers);
/* With the device entered. Returns false, and leaves `mapping` alone, if the bytes must be staged.
 * Under a graph capture it may register them. */
bool gda_buffers_find(struct gda_buffers *buffers, const char *start, size_t bytes,
                      struct gda_mapping *mapping);
/* Likewise. Whether the call runs once only, so that it can use what may be deregistered. If so,
 * gda_buffers_await_launches waits for it from now on. */
bool gda_buffers_hold_call(struct gda_buffers *buffers);
/* Waits until a call that is using registered buffers has been launched. */
void gda_buffers_await_launches(struct gda_buffers *buffers);
/* As gda_buffers_find. The runtime knows nothing of what a graph under capture will allocate. */
bool gda_buffers_graph_allocates(struct gda_buffers *buffers, const char *start, size_t bytes);

/* With the lock held. Records gda_last_error() as the reason why calls on the buffer are staged. */
void gda_buffer_stage(gda_buffer *buffer, gda_status failure, enum gda_buffer_state state);
void gda_buffer_free(gda_buffer *buffer);

/* exporter.c, of which the last two need the lock */
/* The caller frees `allocations`. Host memory that stays in this process needs none. */
gda_status gda_backing_read(const struct gda_buffers *buffers, const char *base, size_t bytes,
                            struct gda_backing *backing);
/* The same for any memory, into an empty `backing`. */
gda_status gda_backing_identify(const struct gda_device *device, const char *base, size_t bytes,
                                struct gda_backing *backing);
/* Whether these bytes are still in the same allocations. */
bool gda_backing_holds(const struct gda_buffers *buffers, const struct gda_backing *backing,
                       const char *start, size_t bytes);
gda_status gda_exporter_start(struct gda_buffers *buffers);
void gda_exporter_queue(gda_buffer *buffer);

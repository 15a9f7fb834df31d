/*
 * Communicators, windows and collectives. docs/api.md has the promises that they keep.
 *
 * A call marked "collective" is made by every rank, in the same order, and fails on all of them
 * if it fails on one. Outputs come last and are written only on success. Calls on one communicator
 * must not overlap, except for gda_comm_abort, gda_comm_fail, gda_comm_status, the getters and
 * those of <gdactl/host.h>.
 */
#ifndef GDACTL_DATAPLANE_H
#define GDACTL_DATAPLANE_H

#include <gdactl/device/handles.h>
#include <gdactl/types.h>

typedef struct gda_comm gda_comm;
typedef struct gda_window gda_window;

GDA_API const char *gda_version(void);
GDA_API const char *gda_status_name(gda_status status);

/* Why this thread's last failed call failed. */
GDA_API const char *gda_last_error(void);

/* Sets that text and returns `status`. An exchange callback says with it why it failed. */
GDA_API gda_status gda_fail(gda_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Devices */

typedef struct gda_gpu_info {
    size_t struct_size; /* set by the caller */
    char name[128];
    char bus_id[32];
    unsigned char uuid[16];
    uint64_t memory_bytes;
    int processors;
    bool concurrent_processes; /* kernels of several processes run at once, as under MPS */
} gda_gpu_info;

/* Returns 0 where there is no usable GPU, and gda_last_error() then says why. */
GDA_API int gda_gpu_count(void);
GDA_API gda_status gda_gpu_query(int gpu, gda_gpu_info *info);

/* Communicators */

typedef enum gda_memory {
    GDA_MEMORY_AUTO, /* the GPU's where there is one */
    GDA_MEMORY_HOST,
    GDA_MEMORY_GPU,
} gda_memory;

/* Who rings the NIC on the direct path. */
typedef enum gda_doorbell {
    GDA_DOORBELL_DEFAULT,
    GDA_DOORBELL_KERNEL, /* the default; the engine stands in where the GPU's driver refuses */
    GDA_DOORBELL_ENGINE,
} gda_doorbell;

/* Returns NULL for anything but a single path. */
GDA_API const char *gda_path_name(unsigned path);

/* How ranks find each other. It is used to set up and tear down, never to move data. */
typedef struct gda_exchange {
    size_t struct_size;
    void *context;
    /* Fills `all` with every rank's `bytes` in rank order, or fails within `timeout` ns. */
    gda_status (*all_gather)(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout);
    /* Optional. Called when a communicator that was made with this table is destroyed. */
    void (*release)(void *context);
    /* Optional. Is given the communicator once it is made, and NULL before it is freed. */
    void (*watch)(void *context, gda_comm *comm);
    /*
     * For gda_comm_split. Fills in the table for a part of the ranks, in which this one is `rank`
     * of `size`. `tag` is the same within that part, and differs from that of any other.
     */
    gda_status (*split)(void *context, int rank, int size, uint64_t tag, struct gda_exchange *part);
    /*
     * Optional, and keeps set-up data from growing with the square of the ranks. Both arrays have
     * `bytes` for each rank: this one's for it, and its for this one.
     */
    gda_status (*all_to_all)(void *context, const void *mine, void *theirs, size_t bytes,
                             uint64_t timeout);
} gda_exchange;

/* Zero is the default of every field. Ranks must agree on memory, paths, channels, blocks and
 * team_size. */
typedef struct gda_comm_options {
    size_t struct_size;
    int rank, size;
    const gda_exchange *exchange; /* copied; may be NULL for one rank */
    gda_memory memory;
    int gpu;
    unsigned paths;    /* the gda_path values that may be used; default: all but copy */
    unsigned channels; /* to each peer; default: 1 */
    unsigned blocks;   /* pins the blocks of a collective, as far as they fit; default: by size */
    uint64_t timeout;  /* of waits and collectives, in ns; default: 10 minutes */
    const char *nics;  /* comma-separated names */
    /* The ranks to connect, which must all give the same set, themselves included; default: all. */
    const int *peers;
    int peer_count;
    unsigned team_size; /* the most ranks that map each other's memory; default: GDA_MAX_TEAM */

    const char *interface;          /* for tcp: comma-separated names, which may hold a '*' */
    unsigned first_port, last_port; /* on which tcp may listen while it connects */

    const char *gid; /* for RDMA: an index in the table, or an address or prefix/length in it */
    unsigned traffic_class, service_level;
    gda_doorbell doorbell;
} gda_comm_options;

/* Collective. */
GDA_API gda_status gda_comm_create(const gda_comm_options *options, gda_comm **comm);

#define GDA_NO_COLOR (-1)

/*
 * Collective. Ranks of one color make a communicator with this one's options, numbered by key and
 * then by rank. It is independent of this one. With GDA_NO_COLOR, `*part` is set to NULL.
 */
GDA_API gda_status gda_comm_split(gda_comm *comm, int color, int key, gda_comm **part);

/* Collective, unless the communicator has failed. Frees it and its windows whatever it returns. */
GDA_API gda_status gda_comm_destroy(gda_comm *comm);

/* Fails the communicator on this rank and its peers, and ends their waits. `why` may be NULL. */
GDA_API void gda_comm_abort(gda_comm *comm, const char *why);

/* The same for a failure that is not this rank's doing: `cause` becomes the whole message. */
GDA_API void gda_comm_fail(gda_comm *comm, gda_status status, const char *cause);

/* The communicator's first error, which stays. Does not wait. */
GDA_API gda_status gda_comm_status(gda_comm *comm);

/* Waits for the stream, then returns gda_comm_status. Streams mean nothing on host memory. */
GDA_API gda_status gda_comm_sync(gda_comm *comm, void *stream);

/* Collective. Gathers a few bytes of host memory from every rank, through the exchange. */
GDA_API gda_status gda_comm_share(gda_comm *comm, const void *mine, size_t bytes, void *all);

GDA_API int gda_comm_rank(const gda_comm *comm);
GDA_API int gda_comm_size(const gda_comm *comm);
GDA_API int gda_comm_gpu(const gda_comm *comm); /* -1 on host memory */
GDA_API const char *gda_comm_nics(const gda_comm *comm);
GDA_API gda_path gda_comm_path(const gda_comm *comm, int peer);

/* Why a path was not taken to some peer. Empty if there was no need of it, or it was. */
GDA_API const char *gda_comm_passed_over(const gda_comm *comm, gda_path path);

/* What this rank has sent on a channel. The mapped path's loads and stores are not counted. */
typedef struct gda_counters {
    size_t struct_size; /* set by the caller */
    uint64_t operations, bytes, doorbells, strict_writes, errors;
} gda_counters;

GDA_API gda_status gda_comm_counters(const gda_comm *comm, int peer, unsigned channel,
                                     gda_counters *counters);

/* Windows */

enum {
    GDA_WINDOW_ACCUMULATE = 1,
    GDA_WINDOW_HOST = 2, /* in pinned host memory, though the communicator is on a GPU */
};

typedef struct gda_window_options {
    size_t struct_size;
    void *base;     /* the caller's memory, which must outlive the window; default: allocate */
    size_t bytes;   /* may differ by rank, and be 0 */
    unsigned flags; /* the same on all ranks */
} gda_window_options;

/* Collective. Memory that the library allocates is zeroed, and aligned to 256 bytes. */
GDA_API gda_status gda_window_create(gda_comm *comm, const gda_window_options *options,
                                     gda_window **window);
GDA_API gda_status gda_window_alloc(gda_comm *comm, size_t bytes, gda_window **window);
GDA_API gda_status gda_window_register(gda_comm *comm, void *base, size_t bytes,
                                       gda_window **window);

/* Like gda_comm_destroy, for one window. The caller's own kernels must have finished with it. */
GDA_API gda_status gda_window_free(gda_window *window);

GDA_API void *gda_window_base(const gda_window *window);
GDA_API size_t gda_window_bytes(const gda_window *window);

/* Handles for <gdactl/device.h>. They stay valid until their object is freed. */
#define gda_comm_handle(comm, handle) gda_comm_handle_as(comm, GDA_LAYOUT, handle)
#define gda_window_handle(window, handle) gda_window_handle_as(window, GDA_LAYOUT, handle)
GDA_API gda_status gda_comm_handle_as(const gda_comm *comm, unsigned layout, gda_dev_comm *handle);
GDA_API gda_status gda_window_handle_as(const gda_window *window, unsigned layout,
                                        gda_dev_window *handle);

#include <gdactl/collectives.h>
#include <gdactl/host.h>

#endif

/*
 * Communicators, windows and collectives. docs/api.md has the ordering promises.
 *
 * Every rank must make a call marked "collective", in the same order. If it fails on one rank, it
 * fails on all. Outputs come last and are written only on success. Calls on one communicator must
 * not overlap, except for gda_comm_abort, gda_comm_fail, gda_comm_status, the getters and the calls
 * of <gdactl/host.h>.
 */
#ifndef GDACTL_DATAPLANE_H
#define GDACTL_DATAPLANE_H

#include <gdactl/device/handles.h>
#include <gdactl/types.h>

typedef struct gda_comm gda_comm;
typedef struct gda_window gda_window;
struct gda_tree_exchange;

/* Gives the version of the library. Returns a constant string, "MAJOR.MINOR.PATCH". */
GDA_API const char *gda_version(void);
/* Puts a status into words. Returns a constant string, such as "timed out". */
GDA_API const char *gda_status_name(gda_status status);

/* Explains this thread's last failed call. Returns text that the next failure overwrites. */
GDA_API const char *gda_last_error(void);
/* Sets the text of gda_last_error, so that a gda_exchange callback can say why it failed.
 * `format` is as for printf. Returns `status`. */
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

/* Counts the GPUs that this process can use. Returns 0 if none, and gda_last_error says why. */
GDA_API int gda_gpu_count(void);
/* Describes a GPU. `gpu` counts from 0, as in the GPU's runtime, and is below gda_gpu_count. */
GDA_API gda_status gda_gpu_query(int gpu, gda_gpu_info *info);

/* Communicators */

typedef enum gda_memory {
    GDA_MEMORY_AUTO, /* GPU memory if there is a GPU, else host memory */
    GDA_MEMORY_HOST,
    GDA_MEMORY_GPU,
} gda_memory;

/* Who rings the NIC's doorbell on the direct path. The engine is the CPU's proxy thread. */
typedef enum gda_doorbell {
    GDA_DOORBELL_DEFAULT,
    GDA_DOORBELL_KERNEL, /* the default; falls back to the engine if the driver refuses */
    GDA_DOORBELL_ENGINE,
} gda_doorbell;

/* Which buffers of calls that are captured into a graph are registered for that graph. */
typedef enum gda_graph_register {
    GDA_GRAPH_REGISTER_DEFAULT,
    GDA_GRAPH_REGISTER_AUTO, /* the default: those that no replay could find stale */
    GDA_GRAPH_REGISTER_OFF,
    GDA_GRAPH_REGISTER_ON, /* all virtual memory too, which must not be remapped under a graph */
} gda_graph_register;

/* For something that can be turned on and off. */
typedef enum gda_switch {
    GDA_SWITCH_DEFAULT,
    GDA_SWITCH_ON,
    GDA_SWITCH_OFF,
} gda_switch;

/* Which GPUs of a host map each other's memory, of those that pass a test of loads and stores. */
typedef enum gda_peer_access {
    GDA_PEER_ACCESS_DEFAULT,
    GDA_PEER_ACCESS_AUTO, /* the default: not those that only PCIe between NUMA nodes joins */
    GDA_PEER_ACCESS_OFF,
    GDA_PEER_ACCESS_ANY,
} gda_peer_access;

/* Names a path. Returns a constant such as "tcp", or NULL unless `path` is exactly one path. */
GDA_API const char *gda_path_name(unsigned path);

/* The bootstrap: how ranks share small records during set-up and teardown. It carries no data. */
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
    /* For gda_comm_split. Fills in the table for a subset of the ranks, in which this one is `rank`
     * of `size`. `tag` is the same within that subset, and differs from that of any other. */
    gda_status (*split)(void *context, int rank, int size, uint64_t tag, struct gda_exchange *part);
    /* Is never called. */
    gda_status (*all_to_all)(void *context, const void *mine, void *theirs, size_t bytes,
                             uint64_t timeout);
    /* Optional; is called in place of `split`, and is also told the subset's ranks, in their new
     * order. */
    gda_status (*include)(void *context, const int *ranks, int size, uint64_t tag,
                          struct gda_exchange *part);
    /* For the exchange of gda_job_join. Any other leaves it NULL. */
    gda_status (*open_tree)(void *context, uint64_t timeout, const struct gda_tree_exchange **tree);
} gda_exchange;

/* How teams' results are reduced. The two give the same bits for up to `reduce_radix` teams. */
typedef enum gda_reduce_order {
    GDA_REDUCE_ORDER_DEFAULT,
    GDA_REDUCE_ORDER_SEQUENTIAL, /* the default: all in one step, for which each meets all others */
    GDA_REDUCE_ORDER_TREE,       /* by levels, in groups of at most `reduce_radix` */
} gda_reduce_order;

/* Zero is the default of every field. Ranks must agree on memory, paths, channels, blocks,
 * team_size, reduce_order and reduce_radix. */
typedef struct gda_comm_options {
    size_t struct_size;
    int rank, size;
    const gda_exchange *exchange; /* copied; may be NULL for one rank */
    gda_memory memory;
    int gpu;
    unsigned paths;    /* the gda_path values that may be used; default: all but copy */
    unsigned channels; /* to each peer; default: one for each NIC, or for each `interface` */
    unsigned blocks;   /* thread blocks of a collective, as far as they fit; default: up to 16 */
    uint64_t timeout;  /* of waits and collectives, in ns; default: 10 minutes */
    const char *nics;  /* comma-separated names */
    /* This rank and those that it may talk to, each of which must list it too; default: all. */
    const int *peers;
    int peer_count;
    unsigned team_size; /* the most ranks that map each other's memory; default: GDA_MAX_TEAM */

    const char *interface; /* for tcp and handshakes: names, with commas, that may hold '*' */
    unsigned first_port, last_port; /* on which the process may listen for its peers */

    const char *gid; /* for RDMA: an index in the table, or an address or prefix/length in it */
    unsigned traffic_class, service_level;
    gda_doorbell doorbell;
    unsigned padding; /* ignored */

    /* A rank that has gone, or has aborted, fails only the calls that wait for it, on the ranks
     * that make them. gda_comm_destroy waits for no other rank. The same on all ranks. */
    bool independent;
    gda_graph_register graph_register;

    /* For which a NIC retries a silent peer, in ns; default: at most 30 s, or 2 s with failover. */
    uint64_t retry_time;

    /* For RDMA. */
    unsigned mtu;           /* the largest packet's bytes, from 256 to 4096; default: the ports' */
    unsigned pkey;          /* an InfiniBand partition's key; default: the first full membership */
    gda_switch nic_atomics; /* off: signals are writes, and the engine accumulates */
    gda_switch gpudirect;   /* off: GPU data is staged in host memory */

    /* On: traffic moves to another NIC when a link is lost. The same on all ranks. Default: off. */
    gda_switch failover;
    gda_peer_access peer_access;
    gda_memory queues; /* where the direct path keeps its queues; default: GDA_MEMORY_HOST */

    gda_reduce_order reduce_order;
    unsigned reduce_radix; /* from 2 to 64, which is the default */

    /* Off: nothing orders a graph's calls against those outside it, so it needs no event nodes. */
    gda_switch graph_mixing;
    /* Off: a rank connects only to those with its place in other teams, and its team forwards its
     * sends to the rest. The same on all ranks. */
    gda_switch cross_nic;
} gda_comm_options;

/* Creates a communicator. Collective. Two ranks on different hosts connect when one of them first
 * needs the other. It reads no file or environment variable. gda_job_join does the same, with
 * options from the launcher and the environment. */
GDA_API gda_status gda_comm_create(const gda_comm_options *options, gda_comm **comm);

#define GDA_NO_COLOR (-1)

/* Splits a communicator, like MPI_Comm_split. Collective. The ranks of one `color` get a new,
 * independent communicator with the options of `comm`, and are numbered by `key` and then by old
 * rank. With GDA_NO_COLOR, `*part` is set to NULL. */
GDA_API gda_status gda_comm_split(gda_comm *comm, int color, int key, gda_comm **part);

/* Frees a communicator and its windows, even if the call fails. Collective, unless the
 * communicator has failed or is independent. */
GDA_API gda_status gda_comm_destroy(gda_comm *comm);

/* Fails a communicator on this rank and its peers, and ends all their waits. The error says that
 * this rank aborted it, followed by `why`, which may be NULL. gda_comm_destroy still frees it. */
GDA_API void gda_comm_abort(gda_comm *comm, const char *why);

/* Fails a communicator as gda_comm_abort does, but for a cause outside this rank. `status` becomes
 * its error, and `cause` the whole message. */
GDA_API void gda_comm_fail(gda_comm *comm, gda_status status, const char *cause);

/* Tells a communicator that one of its ranks has gone. Whoever supplies the exchange calls it, from
 * any thread. If the communicator is independent, the calls that wait for `rank` then fail with
 * `cause` as their message. Otherwise it fails at once. */
GDA_API void gda_comm_lose(gda_comm *comm, int rank, const char *cause);

/* Checks whether a communicator has failed, without waiting. Returns GDA_OK, or its first error,
 * which is permanent. gda_last_error then has the cause. */
GDA_API gda_status gda_comm_status(gda_comm *comm);

/* Waits for the work queued on a GPU stream. On host memory, `stream` is ignored. Returns the
 * GPU's error if there is one, and otherwise what gda_comm_status does. */
GDA_API gda_status gda_comm_sync(gda_comm *comm, void *stream);

/* Gathers a few bytes of host memory from every rank, through the bootstrap. Collective. `all`
 * receives the `bytes` at each rank's `mine`, in rank order. */
GDA_API gda_status gda_comm_share(gda_comm *comm, const void *mine, size_t bytes, void *all);

/* Gives the caller's position in a communicator. Returns its rank, the number of ranks, and the
 * number of its GPU, respectively. The GPU is -1 on host memory. */
GDA_API int gda_comm_rank(const gda_comm *comm);
GDA_API int gda_comm_size(const gda_comm *comm);
GDA_API int gda_comm_gpu(const gda_comm *comm);
/* Lists the NICs that this rank was given. Returns comma-separated names, or an empty string. */
GDA_API const char *gda_comm_nics(const gda_comm *comm);
/* Tells which path carries data to `peer`. Until the two have connected, that is the one that will
 * be tried first. Returns GDA_PATH_NONE for a rank that is not a peer. */
GDA_API gda_path gda_comm_path(const gda_comm *comm, int peer);
/* Explains a fallback: why `path` was not used for some peer. Of a path that is used, it
 * tells what falls short, such as a NIC that is left out. Returns the reasons so far, joined by
 * semicolons, or an empty string. The text lasts as long as the communicator. */
GDA_API const char *gda_comm_passed_over(const gda_comm *comm, gda_path path);

/* The mapped path's loads and stores are not counted. */
typedef struct gda_counters {
    size_t struct_size; /* set by the caller */
    uint64_t operations, bytes, doorbells, strict_writes, errors;
} gda_counters;

/* Reads the counters of what this rank has sent to `peer` on one channel. */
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

/* Creates a window: memory that peers can read and write. Collective. gda_window_alloc allocates
 * the memory, zeroed and aligned to 256 bytes. gda_window_register takes the caller's, which must
 * outlive the window. gda_window_create does either, and takes flags. `bytes` may differ by rank,
 * and be 0. */
GDA_API gda_status gda_window_create(gda_comm *comm, const gda_window_options *options,
                                     gda_window **window);
GDA_API gda_status gda_window_alloc(gda_comm *comm, size_t bytes, gda_window **window);
GDA_API gda_status gda_window_register(gda_comm *comm, void *base, size_t bytes,
                                       gda_window **window);

/* Frees a window, even if the call fails. Collective, unless the communicator has failed. The
 * caller's own kernels must have finished with the window. */
GDA_API gda_status gda_window_free(gda_window *window);

/* Locates this rank's memory in a window. Returns its address and its size, respectively. */
GDA_API void *gda_window_base(const gda_window *window);
GDA_API size_t gda_window_bytes(const gda_window *window);

/* Gets the handle through which a kernel uses a communicator or a window. Pass it to the kernel by
 * value. It is valid until its object is freed. Call the macros, which fail with GDA_ERR_LAYOUT if
 * the program must be rebuilt for this library. gda_comm_handle first connects every peer, which
 * needs no call of theirs. */
#define gda_comm_handle(comm, handle) gda_comm_handle_as(comm, GDA_LAYOUT, handle)
#define gda_window_handle(window, handle) gda_window_handle_as(window, GDA_LAYOUT, handle)
GDA_API gda_status gda_comm_handle_as(const gda_comm *comm, unsigned layout, gda_dev_comm *handle);
GDA_API gda_status gda_window_handle_as(const gda_window *window, unsigned layout,
                                        gda_dev_window *handle);

#include <gdactl/collectives.h>
#include <gdactl/host.h>
#include <gdactl/memory.h>

#endif

/* What the dataplane exports for the benchmark and the NCCL library of the same release only. Any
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

/* These check a call and plan it as the public ones do, but leave the launch to the caller. */
GDA_API gda_status gda_private_plan(const struct gda_collective *collective, gda_comm *comm,
                                    struct gda_launch *launch);
GDA_API gda_status gda_private_plan_send_recv(const gda_transfer *transfers, size_t count,
                                              gda_comm *comm, void *stream,
                                              struct gda_launch *launch);

/* gda_send_recv that takes overlapping buffers, whose result is then undefined. */
GDA_API gda_status gda_private_send_recv_overlapping(const gda_transfer *transfers, size_t count,
                                                     gda_comm *comm, void *stream);

struct gda_comm_shape {
    int lowest_on_host; /* of the ranks with which this one could share memory */
    int teams;
    const int *team_of;     /* by rank */
    unsigned paths;         /* that were allowed */
    unsigned blocks, lanes; /* the largest grid that is resident together */
};
GDA_API struct gda_comm_shape gda_private_shape(const gda_comm *comm);
/* The blocks that the library would move this many bytes with. */
GDA_API unsigned gda_private_blocks(const gda_comm *comm, uint64_t bytes);

/* Makes the communicator's device the thread's own. The rest act on the thread's device. */
GDA_API gda_status gda_private_set_device(const gda_comm *comm);
/* Between any two kinds of memory. Waits for the copy, and for no kernel. */
GDA_API gda_status gda_private_copy(const gda_comm *comm, void *to, const void *from, size_t bytes);
/* Runs a kernel that does nothing. A stream that is first used while another rank's kernel spins
 * can hang behind that kernel. */
GDA_API gda_status gda_private_stream_warm(gda_comm *comm, void *stream);

/* What the kernel of a failed call does. */
enum gda_failure_mode {
    GDA_END_KERNEL,
    GDA_HOLD_STREAM, /* it stays until the mode changes, which must precede gda_comm_destroy */
};
/* Any thread may make these two calls at any time. */
GDA_API void gda_private_on_failure(gda_comm *comm, enum gda_failure_mode mode);
/* Whether one of this rank's kernels has failed. A communicator can fail while a rank is idle. */
GDA_API bool gda_private_kernel_failed(const gda_comm *comm);
/* Waits for the communicator's kernels, on whichever streams they are. */
GDA_API gda_status gda_private_drain(const gda_comm *comm);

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

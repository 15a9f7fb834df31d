/* The part of a communicator for one-sided calls: handles, windows, host calls and messages. */
#pragma once

#include "dataplane/engine/engine.h"
#include "devkernels/launch/host_op.h"

struct gda_rma {
    gda_comm *comm; /* only to hand back, in windows and to the handler */
    struct gda_bootstrap *boot;
    const struct gda_device *device;
    struct gda_ipc *ipc;
    struct gda_control *control;
    struct gda_windows *windows;
    struct gda_net *net;
    struct gda_engine *engine;

    gda_dev_comm handle;
    struct gda_block tables; /* what the handle points to */
    bool stage_on_host;      /* on a GPU, some rank has a path that cannot reach its memory */
    bool on_sockets;         /* and some rank's is tcp */

    /* The same for the host's calls, with host addresses for all that a CPU reads. */
    gda_dev_comm host_handle;
    struct gda_net_queues host_queues;
    uint64_t *consumed; /* on a GPU: GDA_SIGNALS for each endpoint */

    gda_handler *handler;
    void *handler_context;
    bool handling;

    pthread_mutex_t host_ops_lock;
    struct gda_copy_stream host_ops;
    LIST_ENTRY(gda_rma) entry; /* in host_ops.c's list of the process's */
};

/* A communicator starts with this part, so that the public calls here need know no other. */
static inline struct gda_rma *gda_rma_of(gda_comm *comm)
{
    return (struct gda_rma *)comm;
}

/* handle.c */
/* Collective. Opens the engine if any peer needs it, and makes the handles. */
gda_status gda_rma_open(struct gda_rma *rma);
/* Undoes as much as was done, and releases the windows. The engine must have stopped. */
void gda_rma_close(struct gda_rma *rma);

/* window.c: frees this rank's part at once. */
void gda_rma_window_release(struct gda_rma *rma, gda_window *window);

/* quiet.c: waits until all that this rank has started has completed. */
gda_status gda_rma_quiet(struct gda_rma *rma);
/* Collective. Waits until no rank's collectives or transfers run, so that memory can go.
 * `window` is the serial of what is to be freed, or 0. Gives up on a failed communicator. */
gda_status gda_rma_quiesce(struct gda_rma *rma, enum gda_step step, uint64_t window);

/* host_calls.c */
/* Checks and connects the channel, and gives it as this thread's device calls take it. */
gda_status gda_host_open(gda_host_channel channel, gda_channel *opened);
/* Sets gda_last_error for a status that a device call has returned. */
gda_status gda_host_explain(gda_host_channel channel, gda_status status);

/* host_ops.c: the host's calls that only the GPU can make, which queue on a stream. */
void gda_host_ops_open(struct gda_rma *rma);
void gda_host_ops_close(struct gda_rma *rma);
/* The op has the host's handles, and `to` and `from` are their windows, or NULL. */
gda_status gda_host_op_post(struct gda_rma *rma, struct gda_host_op op, const gda_window *to,
                            const gda_window *from, gda_request *request);
/* The same on the caller's stream, and on host memory too. */
gda_status gda_stream_op_post(struct gda_rma *rma, struct gda_stream_op *args, const gda_window *to,
                              const gda_window *from, void *stream);
/* May return GDA_PENDING. */
gda_status gda_host_op_test(struct gda_rma *rma, uint64_t sequence);
/* Blocks new host ops and drains their stream, in every communicator that shares its runtime.
 * cudaFree waits for the process's kernels, and holds up copies that those may be waiting for.
 * Never wait for another rank before resuming: its kernels may be waiting for a host op. */
void gda_host_ops_pause(struct gda_rma *rma);
void gda_host_ops_resume(struct gda_rma *rma);

/* messages.c: runs the handler for the messages that have come, unless a thread is doing so. */
void gda_handle_messages(struct gda_rma *rma);

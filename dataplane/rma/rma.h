/* The part of a communicator for one-sided calls: handles, windows, host calls and messages. */
#ifndef DATAPLANE_RMA_RMA_H
#define DATAPLANE_RMA_RMA_H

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

    /* The same for the host's calls, with host addresses for all that a CPU reads. */
    gda_dev_comm host_handle;
    struct gda_net_queues host_queues;
    uint64_t *consumed; /* on a GPU: GDA_SIGNALS for each endpoint */

    gda_handler *handler;
    void *handler_context;
    bool handling;

    pthread_mutex_t host_ops_lock;
    struct gda_copy_stream host_ops;
    struct gda_rma *next; /* in host_ops.c's list of the process's */
};

/* handle.c */
/* Collective. Opens the engine if any peer needs it, and makes the handles. */
gda_status gda_rma_open(struct gda_rma *rma, gda_status mine);
/* Undoes as much as was done, and releases the windows. The engine must have stopped. */
void gda_rma_close(struct gda_rma *rma);

/* window.c */
/* Collective. `mine` is what is known against the arguments so far. */
gda_status gda_rma_window_create(struct gda_rma *rma, gda_status mine,
                                 const gda_window_options *options, gda_window **window);
/* Collective. */
gda_status gda_rma_window_free(struct gda_rma *rma, gda_window *window);
/* Frees this rank's part at once. */
void gda_rma_window_release(struct gda_rma *rma, gda_window *window);

/* quiet.c: collective. Waits until no rank's collectives or transfers run, so that memory can go.
 * `window` is the serial of what is to be freed, or 0. Gives up on a failed communicator. */
gda_status gda_rma_quiesce(struct gda_rma *rma, enum gda_step step, uint64_t window);

/* host_calls.c. `rma` is the channel's, and NULL if the channel has no communicator. */
/* Checks the channel, and gives it as this thread's device calls take it. */
gda_status gda_host_open(const struct gda_rma *rma, gda_host_channel channel, gda_channel *opened);
/* Sets gda_last_error for a status that a device call has returned. */
gda_status gda_host_explain(struct gda_rma *rma, gda_host_channel channel, gda_status status);
/* Fills in the op's channel and places, and runs or queues it. */
gda_status gda_rma_issue(struct gda_rma *rma, gda_host_channel channel, struct gda_host_op *op,
                         gda_host_place to, gda_host_place from, const gda_call *call);
gda_status gda_rma_put_list(struct gda_rma *rma, gda_host_channel channel, gda_host_list list,
                            gda_increment increment, const gda_call *call);
gda_status gda_rma_flush(struct gda_rma *rma, gda_host_channel channel);
/* With no `timeout`, these two poll once. */
gda_status gda_rma_await_signal(struct gda_rma *rma, gda_host_channel channel,
                                gda_condition condition, const uint64_t *timeout);
gda_status gda_rma_await_request(struct gda_rma *rma, gda_host_channel channel,
                                 const gda_request *request, const uint64_t *timeout);

/* host_ops.c: the host's calls that only the GPU can make, which queue on a stream. */
void gda_host_ops_open(struct gda_rma *rma);
void gda_host_ops_close(struct gda_rma *rma);
/* The op has the host's handles, and `to` and `from` are their windows, or NULL. */
gda_status gda_host_op_post(struct gda_rma *rma, struct gda_host_op op, const gda_window *to,
                            const gda_window *from, gda_request *request);
/* May return GDA_PENDING. */
gda_status gda_host_op_test(struct gda_rma *rma, uint64_t sequence);
/*
 * Blocks new host ops and drains their stream, for this rank and those that share its runtime.
 * cudaFree waits for the process's kernels, and holds up copies that those may be waiting for.
 * Never wait for another rank before resuming: its kernels may be waiting for a host op.
 */
void gda_host_ops_pause(struct gda_rma *rma);
void gda_host_ops_resume(struct gda_rma *rma);

/* messages.c */
gda_status gda_rma_set_handler(struct gda_rma *rma, gda_handler *handler, void *context);
gda_status gda_rma_send_message(struct gda_rma *rma, gda_host_channel channel, const void *data,
                                size_t bytes);
/* Runs the handler for the messages that have come, unless a thread is doing so. */
void gda_handle_messages(struct gda_rma *rma);

#endif

/*
 * Collectives, sends and receives, as described in docs/collectives.md. <gdactl/dataplane.h>
 * includes this file.
 *
 * Arguments, counts and in-place forms are NCCL's. Buffers are in the communicator's kind of memory
 * (GPU or host), and are fastest in a window. On a GPU a call is queued on `stream`, and may be
 * captured in a graph; on host memory it has finished on return. A bad argument fails only that
 * rank's call. Ranks that disagree on a call fail the communicator.
 */
#ifndef GDACTL_COLLECTIVES_H
#define GDACTL_COLLECTIVES_H

#include <gdactl/device/transfer.h>

/* Reduces `count` elements over all ranks, and gives every rank the result. Each rank's input is
 * `send`, and its output `recv`. In place, `recv` is `send`. */
GDA_API gda_status gda_all_reduce(const void *send, void *recv, size_t count, gda_type type,
                                  gda_op op, gda_comm *comm, void *stream);

/* Reduces `count` elements over all ranks, into `recv` on `root`. Other ranks do not use `recv`. */
GDA_API gda_status gda_reduce(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                              int root, gda_comm *comm, void *stream);

/* Copies `count` elements from `send` on `root` to `recv` on all ranks. Only `root` uses `send`. */
GDA_API gda_status gda_broadcast(const void *send, void *recv, size_t count, gda_type type,
                                 int root, gda_comm *comm, void *stream);

/* Reduces over all ranks, and gives each rank one slice of the result. `send` has a slice of
 * `count` elements for each rank, in rank order. In place, `recv` is this rank's slice of `send`.
 */
GDA_API gda_status gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type,
                                      gda_op op, gda_comm *comm, void *stream);

/* Gathers `count` elements from every rank, on every rank. Slice r of `recv` is rank r's `send`.
 * In place, `send` is this rank's slice of `recv`. */
GDA_API gda_status gda_all_gather(const void *send, void *recv, size_t count, gda_type type,
                                  gda_comm *comm, void *stream);

/* Sends `count` elements from each rank to each rank. Slice r of `send` goes to rank r, and slice
 * r of `recv` comes from it. In place, `recv` is `send`. */
GDA_API gda_status gda_all_to_all(const void *send, void *recv, size_t count, gda_type type,
                                  gda_comm *comm, void *stream);

enum {
    GDA_LEARN_COUNTS = 1, /* recv_counts is written, and not checked against the senders' */
    GDA_PACK_OFFSETS = 2, /* recv_offsets is written: the parts follow each other in rank order */
};

/* All in elements. The arrays have an entry for each rank, lie in the communicator's memory, and
 * are read each time that the call runs. An array that the call would only write may be NULL. */
typedef struct gda_parts {
    size_t struct_size;
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts, *recv_offsets;
    size_t send_capacity, recv_capacity;
    unsigned flags;
} gda_parts;

/* Sends a part of any length from each rank to each rank, like MPI_Alltoallv. A part that does not
 * fit its buffer fails the communicator, and nothing is written to that rank's `recv`. The buffers
 * must not overlap. */
GDA_API gda_status gda_all_to_all_v(const void *send, void *recv, const gda_parts *parts,
                                    gda_type type, gda_comm *comm, void *stream);

/* Waits for all ranks, in stream order. Work that follows the barrier on any rank sees every store,
 * and every kernel's puts and signals, that came before it on any rank. */
GDA_API gda_status gda_comm_barrier(gda_comm *comm, void *stream);

typedef enum gda_scalar {
    GDA_SCALAR_DEVICE,    /* in the communicator's memory, and read whenever a collective runs */
    GDA_SCALAR_IMMEDIATE, /* in host memory, and read now */
} gda_scalar;

/* Creates or frees a reduction that scales its inputs and then sums them. Each rank's input is
 * multiplied by that rank's `scalar`, of the given `type`. `*op` is valid only with `comm`. */
GDA_API gda_status gda_op_create_premul_sum(gda_comm *comm, const void *scalar, gda_type type,
                                            gda_scalar where, gda_op *op);
GDA_API gda_status gda_op_destroy(gda_comm *comm, gda_op op);

/* Sends or receives `count` elements, point to point. A rank's sends match the peer's receives in
 * order, and must have the same count and type. A send ends only when it has been received, so two
 * ranks that both send first must use gda_send_recv. */
GDA_API gda_status gda_send(const void *send, size_t count, gda_type type, int peer, gda_comm *comm,
                            void *stream);
GDA_API gda_status gda_recv(void *recv, size_t count, gda_type type, int peer, gda_comm *comm,
                            void *stream);

/* Runs several sends and receives together, like an NCCL group. Their order cannot deadlock.
 * `count` is at most GDA_MAX_TRANSFERS. A rank may be its own peer. Only the buffers of sends may
 * overlap. `options` may be NULL. */
GDA_API gda_status gda_send_recv(const gda_transfer *transfers, size_t count,
                                 const gda_transfer_options *options, gda_comm *comm, void *stream);

/* Gets the handle through which a kernel sends and receives. gda_pipe_transfer and gda_pipe_group
 * take it. Call the macro, as for gda_comm_handle. */
#define gda_comm_pipes(comm, pipes) gda_comm_pipes_as(comm, GDA_LAYOUT, pipes)
GDA_API gda_status gda_comm_pipes_as(const gda_comm *comm, unsigned layout, gda_dev_pipes *pipes);

typedef struct gda_activity {
    size_t struct_size; /* set by the caller */
    const char *call;   /* what the rank is in, such as "all_reduce", or NULL; never freed */
    uint64_t started, finished; /* collectives, replays included, but not sends and receives */
    uint64_t bytes; /* the sum of count times size over the calls made, which leaves out replays */
} gda_activity;

/* Tells which collective this rank is in, and how many it has run. Any thread may call it at any
 * time, and it makes no GPU call. On a GPU, a short collective counts as finished from its start,
 * unless it has to wait for a peer. */
GDA_API gda_status gda_comm_activity(const gda_comm *comm, gda_activity *activity);

#endif

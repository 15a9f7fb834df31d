/*
 * The collectives, sends and receives of <gdactl/dataplane.h>, which includes this file.
 * docs/collectives.md describes them.
 *
 * Arguments, counts and in-place forms are NCCL's. A buffer may be any of the communicator's kind
 * of memory, and is fastest in a window. On a GPU a call is queued on `stream`, and may be captured
 * in a graph; on host memory it has finished on return. A bad argument is refused on its own rank,
 * and leaves the communicator as it was. Ranks that disagree on a call fail the communicator.
 */
#ifndef GDACTL_COLLECTIVES_H
#define GDACTL_COLLECTIVES_H

#include <gdactl/device/transfer.h>

/* In place, `recv` is `send`. */
GDA_API gda_status gda_all_reduce(const void *send, void *recv, size_t count, gda_type type,
                                  gda_op op, gda_comm *comm, void *stream);

/* Only the root uses `recv`. */
GDA_API gda_status gda_reduce(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                              int root, gda_comm *comm, void *stream);

/* Only the root uses `send`. */
GDA_API gda_status gda_broadcast(const void *send, void *recv, size_t count, gda_type type,
                                 int root, gda_comm *comm, void *stream);

/* Rank r receives the reduction of elements r * count to (r + 1) * count of every rank's `send`.
 * In place, `recv` is that slice of `send`. */
GDA_API gda_status gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type,
                                      gda_op op, gda_comm *comm, void *stream);

/* Slice r of `recv` becomes rank r's `count` elements. In place, `send` is this rank's slice. */
GDA_API gda_status gda_all_gather(const void *send, void *recv, size_t count, gda_type type,
                                  gda_comm *comm, void *stream);

/* Slice r of `send`, of `count` elements, goes to rank r. In place, `recv` is `send`. */
GDA_API gda_status gda_all_to_all(const void *send, void *recv, size_t count, gda_type type,
                                  gda_comm *comm, void *stream);

enum {
    GDA_LEARN_COUNTS = 1, /* recv_counts is written, and not checked against the senders' */
    GDA_PACK_OFFSETS = 2, /* recv_offsets is written: the parts follow each other in rank order */
};

/* All in elements. The arrays have an entry for each rank, lie in the communicator's memory, and
 * are read whenever the call runs. One that is only written may be NULL. */
typedef struct gda_parts {
    size_t struct_size;
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts, *recv_offsets;
    size_t send_capacity, recv_capacity;
    unsigned flags;
} gda_parts;

/* A part that does not fit its buffer fails the communicator, and nothing is written to that
 * rank's `recv`. The buffers must not overlap. */
GDA_API gda_status gda_all_to_all_v(const void *send, void *recv, const gda_parts *parts,
                                    gda_type type, gda_comm *comm, void *stream);

/* What follows it on any rank sees what every rank stored before it, and its kernels' puts and
 * signals. */
GDA_API gda_status gda_comm_barrier(gda_comm *comm, void *stream);

typedef enum gda_scalar {
    GDA_SCALAR_DEVICE,    /* in the communicator's memory, and read whenever a collective runs */
    GDA_SCALAR_IMMEDIATE, /* in host memory, and read now */
} gda_scalar;

/* A sum in which this rank's input is first multiplied by this rank's scalar, of the same type. */
GDA_API gda_status gda_op_create_premul_sum(gda_comm *comm, const void *scalar, gda_type type,
                                            gda_scalar where, gda_op *op);
GDA_API gda_status gda_op_destroy(gda_comm *comm, gda_op op);

/* Sends to a peer meet its receives in order. A send ends only when it has been received. */
GDA_API gda_status gda_send(const void *send, size_t count, gda_type type, int peer, gda_comm *comm,
                            void *stream);
GDA_API gda_status gda_recv(void *recv, size_t count, gda_type type, int peer, gda_comm *comm,
                            void *stream);

/* Up to GDA_MAX_TRANSFERS sends and receives, which cannot deadlock on their order. A rank may be
 * its own peer. Only sends may overlap. `options` may be NULL. */
GDA_API gda_status gda_send_recv(const gda_transfer *transfers, size_t count,
                                 const gda_transfer_options *options, gda_comm *comm, void *stream);

/* The handle for <gdactl/pipes.h>, which sends and receives inside a kernel. */
#define gda_comm_pipes(comm, pipes) gda_comm_pipes_as(comm, GDA_LAYOUT, pipes)
GDA_API gda_status gda_comm_pipes_as(const gda_comm *comm, unsigned layout, gda_dev_pipes *pipes);

typedef struct gda_activity {
    size_t struct_size; /* set by the caller */
    const char *call;   /* what the rank is in, such as "all_reduce", or NULL; never freed */
    uint64_t started, finished; /* collectives, replays included, but not sends and receives */
    uint64_t bytes; /* the sum of count times size over the calls made, which leaves out replays */
} gda_activity;

/* May be called from any thread at any time, and makes no GPU call. On a GPU, a short collective
 * counts as finished from its start, unless it has to wait for a peer. */
GDA_API gda_status gda_comm_activity(const gda_comm *comm, gda_activity *activity);

#endif

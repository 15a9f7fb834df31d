/* The collectives of <gdactl/dataplane.h>, which includes this file. */
#ifndef GDACTL_COLLECTIVES_H
#define GDACTL_COLLECTIVES_H

/*
 * Rank r receives the reduction of elements r * count to (r + 1) * count of every rank's `send`,
 * which must lie in a window. In place, `recv` is that slice of `send`. On a GPU the call is
 * queued on `stream`, and may be captured in a graph; on host memory it has finished on return.
 * A bad argument is refused on its own rank, and leaves the communicator as it was.
 */
GDA_API gda_status gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type,
                                      gda_op op, gda_comm *comm, void *stream);

typedef enum gda_scalar {
    GDA_SCALAR_DEVICE,    /* in the communicator's memory, and read whenever a collective runs */
    GDA_SCALAR_IMMEDIATE, /* in host memory, and read now */
} gda_scalar;

/* A sum in which this rank's input is first multiplied by this rank's scalar, of the same type. */
GDA_API gda_status gda_op_create_premul_sum(gda_comm *comm, const void *scalar, gda_type type,
                                            gda_scalar where, gda_op *op);
GDA_API gda_status gda_op_destroy(gda_comm *comm, gda_op op);

#endif

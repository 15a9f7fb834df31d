/* What a communicator keeps for its collectives. */
#ifndef DATAPLANE_COLLECTIVES_STATE_H
#define DATAPLANE_COLLECTIVES_STATE_H

#include "dataplane/comm.h"
#include "dataplane/private.h"
#include "devkernels/collectives/call.h"

struct gda_premul {
    bool used;
    gda_type type;
    uint64_t scalar;
    const void *scalar_at;
};

struct gda_collectives {
    /* What all calls have in common stays filled in, since a small one has no time to. */
    struct gda_small_call small;
    struct gda_large_call large;
    gda_dev_pipes pipes;
    size_t list_at; /* the control word where a long list of transfers starts; strands follow it */

    struct gda_block tables;
    uint64_t *activity, *activity_device_ptr; /* a page, for the host and for kernels */
    uint64_t bytes;                           /* for gda_activity */
    struct gda_premul *premuls;
    size_t premul_count;

    /* On a GPU: the ranks that may be running kernels on it, and the process's next such state. */
    unsigned sharers;
    unsigned char uuid[16];
    struct gda_collectives *next;
};

/* Calls do not overlap, so only readers race with this. */
static inline void gda_count_bytes(struct gda_collectives *state, uint64_t bytes)
{
    __atomic_store_n(&state->bytes, state->bytes + bytes, __ATOMIC_RELAXED);
}

/* Launches behind the communicator's earlier kernels, whichever stream they are on. */
gda_status gda_launch_in_order(gda_comm *comm, unsigned kernel, unsigned blocks, unsigned lanes,
                               const void *args, void *stream);

/* arguments.c */
gda_status gda_check_type(gda_type type);
/* Checks that kernels can use the buffer. `*window`, if asked for, holds all of it, or is NULL. */
gda_status gda_check_buffer(gda_comm *comm, const char *name, const void *start, size_t bytes,
                            gda_type type, const gda_window **window);
/* Sets the call's operation and scalar, for its type. */
gda_status gda_set_op(gda_comm *comm, gda_op op, struct gda_common *call);

#endif

/* One collective call on seeded inputs: how to prepare it, make it and check it. */
#pragma once

#include "dataplane/private.h"

/* With GDA_FUNC_SEND, each rank sends to the next and receives from the one before. */
struct workload {
    enum gda_func func;
    gda_type type;
    int op; /* a gda_op, or REFERENCE_MULSUM */
    int root;
    uint64_t count, seed; /* an all-to-all-v's count is that of its average part */
    char *send, *recv;
    uint64_t *parts; /* room for an all-to-all-v's counts and offsets: 2 words for each rank */
};

bool workload_reduces(enum gda_func func);
bool workload_has_root(enum gda_func func);
/* Whether `count` is that of one rank's slice of the larger buffer. */
bool workload_is_sliced(enum gda_func func);

/* The elements of each buffer. */
uint64_t workload_sent(const struct workload *work, int ranks);
uint64_t workload_received(const struct workload *work, int ranks);

/* Points both buffers into `whole`, if the call has an in-place form. */
void workload_in_place(struct workload *work, const gda_comm *comm, char *whole);

gda_status workload_write_parts(gda_comm *comm, const struct workload *work);
/* Poisons the output, then writes the inputs and the parts. */
gda_status workload_fill(gda_comm *comm, const struct workload *work);

/* The caller destroys an operation that this has created. */
gda_status workload_op(gda_comm *comm, const struct workload *work, gda_op *op);
/* Through the public call. */
gda_status workload_launch(gda_comm *comm, const struct workload *work, gda_op op, void *stream);
/* What that call would launch. */
gda_status workload_plan(gda_comm *comm, const struct workload *work, gda_op op, void *stream,
                         struct gda_launch *launch);

/* Adds the wrong elements to `*wrong`. */
gda_status workload_check(gda_comm *comm, const struct workload *work, uint64_t *wrong);

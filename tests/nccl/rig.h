/* A rank of an NCCL communicator, with a stream and two buffers of 32-bit integers. */
#pragma once

#include <nccl.h>

#include "tests/support/ranks.h"

#define ROOM 400000 /* elements of each buffer */
#define UNTOUCHED (-7)

#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, result, text)                                                                \
    CHECK((call) == (result) && strstr(ncclGetLastError(NULL), text) != NULL)

struct rig {
    int rank, size;
    ncclComm_t comm;
    const struct gda_backend *backend;
    cudaStream_t stream;
    int32_t *send, *recv;
};

/* In memory that all ranks share. */
extern ncclUniqueId *rig_id;

/* Chooses memory and ranks from the arguments, and keeps the traffic on loopback. */
void rig_choose(int *argc, char ***argv);

/* Runs the body on that many ranks, each with a rig. One that ends its communicator clears it. */
void rig_run(int size, void (*body)(struct rig *rig));

/* Runs the body once, for it to make its own communicators. */
void rig_run_alone(void (*body)(struct rank *self));

void rig_open(struct rig *rig, ncclComm_t comm);
void rig_close(struct rig *rig);
cudaStream_t rig_stream(const struct rig *rig);

/* Gives `send` its values, and sets all of `recv` to UNTOUCHED. */
void rig_reset(const struct rig *rig);

/* Whether, once the stream is done, `at` holds the sum of some ranks' values from `first` on. The
 * ranks are bits; with none, it must be UNTOUCHED. */
bool rig_holds(const struct rig *rig, const int32_t *at, size_t count, unsigned ranks,
               size_t first);

#define ALL(rig) ((1U << (rig)->size) - 1)

/* Polls until the communicator is no longer in `state`, and returns what it is in then. */
ncclResult_t rig_outlast(ncclComm_t comm, ncclResult_t state);

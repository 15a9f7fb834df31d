/* The part of a communicator that holds what local ranks share besides windows: the kernels'
 * control words, and a host control block for each rank. The communicator's one error is kept
 * here. */
#pragma once

#include <pthread.h>
#include <stdalign.h>

#include "dataplane/memory/ipc.h"

#define GDA_MESSAGE_SLOTS 128U

/* An active message of gda_host_message. */
struct gda_message {
    int32_t source;
    uint16_t channel, bytes;
    unsigned char data[GDA_MAX_MESSAGE];
};

/* Host memory that a rank shares with the other local ranks, and its engine with its kernels. */
struct gda_host_control {
    alignas(128) uint64_t abort_flag; /* the fault, or 0 */
    uint64_t unused[GDA_WAITED_AT - 1], waited;
    uint64_t more_unused[GDA_HOLD_WORD - GDA_WAITED_AT - 1], hold;
    alignas(128) uint64_t late_waits[GDA_LATE_WAITS];
    alignas(128) uint64_t reason_for; /* the fault that `reason` explains */
    char reason[GDA_ERROR_TEXT];
    alignas(128) uint64_t adding; /* a lock for engines that accumulate into this rank's GPU */
    uint64_t host_op_failure;     /* the status of a host op whose kernel failed */
    alignas(128) uint64_t sent;
    alignas(128) uint64_t taken;
    struct {
        alignas(64) uint64_t number; /* one more than its position, once it is whole */
        struct gda_message message;
    } messages[GDA_MESSAGE_SLOTS];
    alignas(128) uint64_t signals[]; /* GDA_NET_SIGNALS for each endpoint, if any is not mapped */
};
_Static_assert(offsetof(struct gda_host_control, late_waits) == 8 * (size_t)GDA_LATE_WAITS_AT,
               "kernels find the late waits from the abort flag");

_Static_assert(offsetof(struct gda_host_control, hold) == 8 * (size_t)GDA_HOLD_WORD,
               "kernels find it from the abort flag");

struct gda_control {
    struct gda_ipc *ipc;
    struct gda_shared words, host;
    struct gda_host_control *own;

    pthread_mutex_t lock; /* guards the two below, and the writing of own->reason */
    gda_status failure;
    char cause[GDA_ERROR_TEXT];
};

/* control.c */
/* Collective, once the teams are known. */
gda_status gda_control_open(struct gda_control *control, gda_status mine, size_t words);
/* Undoes as much as was done. It can then be opened again. */
void gda_control_close(struct gda_control *control);

static inline struct gda_host_control *gda_host_control_of(const struct gda_control *control,
                                                           int local)
{
    return (struct gda_host_control *)control->host.parts[local].base;
}

/* message_queue.c: many ranks may push at once, and one thread pop. False means "not now". */
bool gda_message_push(struct gda_host_control *host_control, const struct gda_message *message);
bool gda_message_pop(struct gda_host_control *host_control, struct gda_message *message);

/* The fault, or 0. Pairs with the release in gda_fault_raise. */
static inline uint64_t gda_fault(const struct gda_control *control)
{
    return __atomic_load_n(&control->own->abort_flag, __ATOMIC_ACQUIRE);
}

/* fault.c */
/* Fails all local ranks, unless they have failed. `reason` may be NULL. */
void gda_fault_raise(struct gda_control *control, uint64_t fault, const char *reason);
/* The same for a fault of this rank's own. */
void gda_fault_raise_own(struct gda_control *control, gda_status status, enum gda_func func,
                         const char *reason);
const char *gda_fault_reason(const struct gda_control *control, uint64_t fault);
/* Returns the communicator's error, if it has one, and sets gda_last_error to its cause. */
gda_status gda_fault_status(struct gda_control *control);
/* NULL for a number that is no gda_func. */
const char *gda_func_name(unsigned func);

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

/* The `channel` of a message that one engine sends another over the network, and of a trigger that
 * it hands to a teammate's. */
enum {
    GDA_TO_ENGINE = UINT16_MAX,
    GDA_TO_FORWARD = UINT16_MAX - 1,
};

struct gda_message_queue {
    alignas(128) uint64_t sent;
    alignas(128) uint64_t taken;
    struct {
        alignas(64) uint64_t number; /* one more than its position, once it is whole */
        struct gda_message message;
    } slots[GDA_MESSAGE_SLOTS];
};

/* Host memory that a rank shares with the other local ranks, and its engine with its kernels. */
struct gda_host_control {
    alignas(128) uint64_t abort_flag; /* the fault, or 0 */
    uint64_t unused[GDA_WAITED_AT - 1], waited;
    uint64_t gave_up, gone_at, awake;
    uint64_t more_unused[GDA_HOLD_WORD - GDA_AWAKE_WORD - 1], hold;
    alignas(128) uint64_t late_waits[GDA_LATE_WAITS];
    alignas(128) uint64_t reason_for; /* the fault that `reason` explains */
    char reason[GDA_ERROR_TEXT];
    alignas(128) uint64_t adding; /* a lock for engines that accumulate into this rank's GPU */
    uint64_t host_op_failure;     /* the status of a host op whose kernel failed */
    uint64_t leaving;             /* the rank has handed over all that its team is to forward */
    uint64_t forwarded;           /* the triggers up to here in `for_engine` have been delivered */
    struct gda_message_queue for_program, for_engine;
    alignas(128) uint64_t signals[]; /* GDA_NET_SIGNALS for each endpoint, if any is not mapped */
};
_Static_assert(offsetof(struct gda_host_control, late_waits) == 8 * (size_t)GDA_LATE_WAITS_AT,
               "kernels find the late waits from the abort flag");

_Static_assert(offsetof(struct gda_host_control, hold) == 8 * (size_t)GDA_HOLD_WORD,
               "kernels find it from the abort flag");

/* The ranks that have gone from an independent communicator. Guarded by the control's lock. */
struct gda_gone {
    char **causes;               /* by rank; NULL unless the communicator is independent */
    size_t bits_at;              /* a bit for each rank, in words from the host's abort flag */
    uint64_t latest, idle_since; /* `latest` is 0 once the waits know of every cause */
    bool any;
};

/* The engine of a communicator that has not been used sleeps until something arrives, or until the
 * parts below it call these. See engine/thread.c. */
struct gda_idle_engine {
    bool unused; /* atomic: `use` has not been called */
    /* Before this rank first gives it work. Without any lock; it may fail the communicator. */
    void (*use)(struct gda_idle_engine *idle);
    /* After a fault, a new connection or traffic that a caller took, from any thread. */
    void (*wake)(struct gda_idle_engine *idle);
};

struct gda_control {
    struct gda_ipc *ipc;
    struct gda_shared words, host;
    struct gda_host_control *own;
    bool can_suspend, suspended;
    char *saved; /* this rank's words, while they are discarded */

    pthread_mutex_t lock; /* guards the two below, and the writing of own->reason */
    gda_status failure;
    char cause[GDA_ERROR_TEXT];
    struct gda_gone gone;

    struct gda_idle_engine *idle_engine; /* or NULL */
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

static inline void gda_use_engine(const struct gda_control *control)
{
    if (control->idle_engine && __atomic_load_n(&control->idle_engine->unused, __ATOMIC_RELAXED))
        control->idle_engine->use(control->idle_engine);
}

static inline void gda_wake_engine(const struct gda_control *control)
{
    if (control->idle_engine)
        control->idle_engine->wake(control->idle_engine);
}

/* suspend.c. The first two are collective, and no rank's kernels may be running. */
gda_status gda_control_suspend(struct gda_control *control);
gda_status gda_control_resume(struct gda_control *control);
uint64_t gda_control_suspendable(const struct gda_control *control);
gda_status gda_control_check_resumed(const struct gda_control *control);

/* message_queue.c: many ranks may push at once, and one thread pop. False means "not now". */
bool gda_message_push(struct gda_host_control *host_control, const struct gda_message *message);
/* The next message, which stays until it is dropped; or NULL. */
const struct gda_message *gda_message_peek(const struct gda_message_queue *queue);
void gda_message_drop(struct gda_message_queue *queue);

/* The fault, or 0. Pairs with the release in gda_fault_raise. */
static inline uint64_t gda_fault(const struct gda_control *control)
{
    return __atomic_load_n(&control->own->abort_flag, __ATOMIC_ACQUIRE);
}

/* fault.c */
/* Whether a fault is for the other ranks too. */
static inline bool gda_fault_spreads(const struct gda_control *control, uint64_t fault)
{
    return !control->gone.causes || GDA_FAULT_STATUS(fault) != GDA_ERR_ABORTED;
}

/* The fault if it stops the engine, or else 0. An independent rank that aborts between its calls
 * still owes its peers the data of those that it has finished. */
static inline uint64_t gda_fault_for_engine(const struct gda_control *control)
{
    uint64_t fault = gda_fault(control);

    return fault && (gda_fault_spreads(control, fault) ||
                     __atomic_load_n(&control->own->gave_up, __ATOMIC_RELAXED))
               ? fault
               : 0;
}

/* Fails this rank, and all local ranks if the fault spreads. `reason` may be NULL. */
void gda_fault_raise(struct gda_control *control, uint64_t fault, const char *reason);
/* The same for a fault of this rank's own. */
void gda_fault_raise_own(struct gda_control *control, gda_status status, enum gda_func func,
                         const char *reason);
const char *gda_fault_reason(const struct gda_control *control, uint64_t fault);
/* Returns the communicator's error, if it has one, and sets gda_last_error to its cause. */
gda_status gda_fault_status(struct gda_control *control);
/* NULL for a number that is no gda_func. */
const char *gda_func_name(unsigned func);

/* gone.c */
/* Who found that a rank has gone. The exchange knows more about why. */
enum gda_witness {
    GDA_BY_TRANSPORT,
    GDA_BY_EXCHANGE,
};
/* Only for an independent communicator. Fails the waits for that rank once its data has arrived. */
void gda_fault_lose(struct gda_control *control, int rank, const char *cause, enum gda_witness by);
/* For the engine, after each pass that received. */
void gda_fault_settle(struct gda_control *control, bool busy);
/* Whether waits for that rank fail. */
bool gda_has_gone(const struct gda_control *control, int rank);
/* With the lock held. Returns GDA_ERR_ABORTED, and sets gda_last_error to why that rank has gone.
 */
gda_status gda_gone_explain(const struct gda_control *control, int rank);

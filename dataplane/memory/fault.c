/* A communicator's one error: raises it, and turns the fault word into a message. */
#include <stdio.h>

#include "dataplane/memory/control.h"

const char *gda_func_name(unsigned func)
{
    static const char *const names[GDA_FUNCS] = {
        [GDA_FUNC_NONE] = "a call",
        [GDA_FUNC_QUEUE_WAIT] = "a full queue",
        [GDA_FUNC_FALLBACK] = "a proxy fallback through the engine",
        [GDA_FUNC_TRANSPORT] = "a transport",
        [GDA_FUNC_BARRIER] = "barrier",
        [GDA_FUNC_REDUCE_SCATTER] = "reduce_scatter",
        [GDA_FUNC_ALL_REDUCE] = "all_reduce",
        [GDA_FUNC_ALL_GATHER] = "all_gather",
        [GDA_FUNC_BROADCAST] = "broadcast",
        [GDA_FUNC_REDUCE] = "reduce",
        [GDA_FUNC_ALL_TO_ALL] = "all_to_all",
        [GDA_FUNC_ALL_TO_ALL_V] = "all_to_all_v",
        [GDA_FUNC_SEND] = "send",
        [GDA_FUNC_RECV] = "recv",
        [GDA_FUNC_STREAM] = "a one-sided call on a stream",
        [GDA_FUNC_DISPATCH] = "dispatch",
        [GDA_FUNC_COMBINE] = "combine",
        [GDA_FUNC_ALL_REDUCE_NORM] = "all_reduce_norm",
    };
    return func < GDA_FUNCS ? names[func] : NULL;
}

static const char *const mismatch_names[GDA_MISMATCHES] = {
    [GDA_MISMATCH_NONE] = "call",
    [GDA_MISMATCH_COLLECTIVE] = "collective",
    [GDA_MISMATCH_COUNT] = "count",
    [GDA_MISMATCH_TYPE] = "type",
    [GDA_MISMATCH_OP] = "operation",
    [GDA_MISMATCH_ROOT] = "root",
    [GDA_MISMATCH_OPTIONS] = "options",
    [GDA_MISMATCH_SEND_CAPACITY] = "send buffer for its part to",
    [GDA_MISMATCH_RECV_CAPACITY] = "receive buffer for the part from",
};

/* The reason is in the host control block of the rank that raised the fault, or received it. */
const char *gda_fault_reason(const struct gda_control *control, uint64_t fault)
{
    for (int local = 0; local < control->ipc->boot->local_count; local++)
        /* Pairs with the release in gda_fault_raise. */
        if (__atomic_load_n(&gda_host_control_of(control, local)->reason_for, __ATOMIC_ACQUIRE) ==
            fault)
            return gda_host_control_of(control, local)->reason;
    return "";
}

/* Sets gda_last_error. */
static gda_status describe(const struct gda_control *control, uint64_t fault)
{
    const struct gda_bootstrap *boot = control->ipc->boot;
    gda_status status = GDA_FAULT_STATUS(fault) ? GDA_FAULT_STATUS(fault) : GDA_ERR_ABORTED;
    const char *call = gda_func_name(GDA_FAULT_FUNC(fault));
    int reporter = GDA_FAULT_REPORTER(fault), peer = GDA_FAULT_PEER(fault);
    unsigned mismatch = GDA_FAULT_MISMATCH(fault);
    const char *reason = gda_fault_reason(control, fault);

    if (reporter >= boot->size || peer >= boot->size || !call || mismatch >= GDA_MISMATCHES)
        return gda_fail(status, "the communicator's memory was overwritten");
    if (GDA_FAULT_FUNC(fault) == GDA_FUNC_TRANSPORT && *reason)
        return gda_fail(status, "%.*s", GDA_ERROR_TEXT - 1, reason);
    if (GDA_FAULT_FUNC(fault) == GDA_FUNC_TRANSPORT)
        return gda_fail(status, "rank %d has lost its connection to rank %d", reporter, peer);
    if (status == GDA_ERR_INVALID && mismatch)
        return gda_fail(status, "%s: rank %d has no room in its %s rank %d", call, reporter,
                        mismatch_names[mismatch], peer);
    if (status == GDA_ERR_INVALID && GDA_FAULT_FUNC(fault) == GDA_FUNC_DISPATCH)
        return gda_fail(status, "%s: rank %d was given an id that is neither an expert's nor -1",
                        call, reporter);
    if (status == GDA_ERR_INVALID && GDA_FAULT_FUNC(fault) == GDA_FUNC_COMBINE)
        return gda_fail(status, "%s: rank %d was given a handle for other tokens or more rows",
                        call, reporter);
    if (status == GDA_ERR_TIMEOUT && mismatch)
        return gda_fail(
            status, "%s: rank %d gave up waiting for rank %d (on %s) after the call's own timeout",
            call, reporter, peer, gda_host_name(boot, peer));
    if (status == GDA_ERR_TIMEOUT && !gda_timeout_of(boot, reporter))
        return gda_fail(status, "%s: rank %d gave up waiting for rank %d (on %s)", call, reporter,
                        peer, gda_host_name(boot, peer));
    if (status == GDA_ERR_TIMEOUT)
        return gda_fail(status, "%s: rank %d gave up waiting for rank %d (on %s) after %g s", call,
                        reporter, peer, gda_host_name(boot, peer),
                        (double)gda_timeout_of(boot, reporter) / (double)GDA_SECOND);
    if (status == GDA_ERR_MISMATCH)
        return gda_fail(status, "%s: ranks %d and %d disagree on the %s", call,
                        reporter < peer ? reporter : peer, reporter < peer ? peer : reporter,
                        mismatch_names[mismatch]);
    if (control->gone.causes && GDA_FAULT_FUNC(fault) != GDA_FUNC_NONE) {
        gda_gone_explain(control, peer);
        return gda_fail(status, "%s: %s", call, gda_last_error());
    }
    return gda_fail(status, "rank %d aborted the communicator%s%.*s", peer, *reason ? ": " : "",
                    GDA_ERROR_TEXT - 64, reason);
}

/* Two faults can race for the word. The first one that is read here stays. */
static __attribute__((noinline)) gda_status first_failure(struct gda_control *control,
                                                          uint64_t fault)
{
    pthread_mutex_lock(&control->lock);
    if (control->failure == GDA_OK) {
        control->failure = describe(control, fault);
        snprintf(control->cause, sizeof control->cause, "%s", gda_last_error());
    }
    gda_status status = gda_fail(control->failure, "%s", control->cause);
    pthread_mutex_unlock(&control->lock);
    return status;
}

gda_status gda_fault_status(struct gda_control *control)
{
    uint64_t fault = gda_fault(control);
    return fault ? first_failure(control, fault) : GDA_OK;
}

/* Makes no GPU call, since any could wait for the very kernels that it is to end. */
void gda_fault_raise(struct gda_control *control, uint64_t fault, const char *reason)
{
    struct gda_host_control *own = control->own;

    pthread_mutex_lock(&control->lock);
    if (reason && !__atomic_load_n(&own->reason_for, __ATOMIC_RELAXED)) {
        snprintf(own->reason, sizeof own->reason, "%s", reason);
        /* Pairs with the acquire in gda_fault_reason. */
        __atomic_store_n(&own->reason_for, fault, __ATOMIC_RELEASE);
    }
    /* Still under the lock, or another thread's fault could win, and have no reason. */
    for (int local = 0; local < control->ipc->boot->local_count; local++) {
        struct gda_host_control *each = gda_host_control_of(control, local);
        /* Pairs with the acquire in gda_fault. */
        if (each == own || gda_fault_spreads(control, fault))
            __atomic_compare_exchange_n(&each->abort_flag, &(uint64_t){0}, fault, false,
                                        __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    }
    /* A thread that sees the fault may free the communicator once it has had the lock. */
    gda_wake_engine(control);
    pthread_mutex_unlock(&control->lock);
}

void gda_fault_raise_own(struct gda_control *control, gda_status status, enum gda_func func,
                         const char *reason)
{
    int rank = control->ipc->boot->rank;
    gda_fault_raise(control, GDA_FAULT(status, func, 0, rank, rank), reason);
}

/* A communicator's one error: raised by a kernel or an abort, and put into words here. */
#include <stdio.h>
#include <string.h>

#include "dataplane/comm.h"

/* A note lies in the lobby of the rank that raised its fault, or that heard of it from afar. */
const char *gda_fault_reason(const gda_comm *comm, uint64_t fault)
{
    for (int local = 0; local < comm->local_count; local++)
        /* Pairs with the release in gda_comm_raise. */
        if (__atomic_load_n(&gda_host_control_of(comm, local)->reason_for, __ATOMIC_ACQUIRE) ==
            fault)
            return gda_host_control_of(comm, local)->reason;
    return "";
}

static void describe(gda_comm *comm, uint64_t fault)
{
    const char *call = gda_site_name(GDA_FAULT_SITE(fault));
    int reporter = GDA_FAULT_REPORTER(fault), peer = GDA_FAULT_CULPRIT(fault);
    const char *mismatch = gda_dispute_name(GDA_FAULT_DISPUTE(fault));
    const char *reason = gda_fault_reason(comm, fault);

    if (reporter >= comm->handle.size || peer >= comm->handle.size || !call || !mismatch)
        snprintf(comm->cause, sizeof comm->cause, "the communicator's memory was overwritten");
    else if (GDA_FAULT_SITE(fault) == GDA_IN_TRANSPORT && *reason)
        snprintf(comm->cause, sizeof comm->cause, "%.*s", GDA_ERROR_TEXT - 1, reason);
    else if (GDA_FAULT_SITE(fault) == GDA_IN_TRANSPORT)
        snprintf(comm->cause, sizeof comm->cause, "rank %d has lost its connection to rank %d",
                 reporter, peer);
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_INVALID && GDA_FAULT_DISPUTE(fault))
        snprintf(comm->cause, sizeof comm->cause, "%s: rank %d has no room in its %s rank %d", call,
                 reporter, mismatch, peer);
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_TIMEOUT && GDA_FAULT_DISPUTE(fault))
        snprintf(comm->cause, sizeof comm->cause,
                 "%s: rank %d gave up waiting for rank %d (on %s) after the call's own timeout",
                 call, reporter, peer, comm->peer_info[peer].host);
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_TIMEOUT)
        snprintf(comm->cause, sizeof comm->cause,
                 "%s: rank %d gave up waiting for rank %d (on %s) after %g s", call, reporter, peer,
                 comm->peer_info[peer].host,
                 (double)comm->peer_info[reporter].timeout / (double)GDA_SECOND);
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_MISMATCH)
        snprintf(comm->cause, sizeof comm->cause, "%s: ranks %d and %d disagree on the %s", call,
                 reporter < peer ? reporter : peer, reporter < peer ? peer : reporter, mismatch);
    else
        snprintf(comm->cause, sizeof comm->cause, "rank %d aborted the communicator%s%.*s", peer,
                 *reason ? ": " : "", GDA_ERROR_TEXT - 64, reason);
}

gda_status gda_comm_status(gda_comm *comm)
{
    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "comm is NULL");
    uint64_t fault = gda_comm_fault(comm);
    if (!fault)
        return GDA_OK;

    /* Two faults can race for the word. The first one that is read here stays. */
    pthread_mutex_lock(&comm->lock);
    if (comm->failure == GDA_OK) {
        comm->failure = GDA_FAULT_STATUS(fault) ? GDA_FAULT_STATUS(fault) : GDA_ERR_ABORTED;
        describe(comm, fault);
    }
    gda_status status = gda_fail(comm->failure, "%s", comm->cause);
    pthread_mutex_unlock(&comm->lock);
    return status;
}

/* Makes no GPU call, since any could wait for the very kernels that it is to end. */
void gda_comm_raise(gda_comm *comm, uint64_t fault, const char *reason)
{
    struct gda_host_control *own = gda_host_control_of(comm, comm->local_self);

    pthread_mutex_lock(&comm->lock);
    if (reason && !__atomic_load_n(&own->reason_for, __ATOMIC_RELAXED)) {
        snprintf(own->reason, sizeof own->reason, "%s", reason);
        /* Pairs with the acquire in gda_fault_note. */
        __atomic_store_n(&own->reason_for, fault, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&comm->lock);
    for (int local = 0; local < comm->local_count; local++)
        /* Pairs with the acquire in gda_comm_fault. */
        __atomic_compare_exchange_n(&gda_host_control_of(comm, local)->abort_flag, &(uint64_t){0},
                                    fault, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
}

void gda_comm_abort(gda_comm *comm, const char *why)
{
    if (comm)
        gda_comm_raise(
            comm,
            GDA_FAULT(GDA_ERR_ABORTED, GDA_IN_NO_CALL, 0, comm->handle.rank, comm->handle.rank),
            why);
}

void gda_comm_fail(gda_comm *comm, gda_status status, const char *cause)
{
    bool error = status > GDA_PENDING && status <= GDA_ERR_LAYOUT;

    if (comm)
        gda_comm_raise(comm,
                       GDA_FAULT(error ? status : GDA_ERR_ABORTED,
                                 cause ? GDA_IN_TRANSPORT : GDA_IN_NO_CALL, 0, comm->handle.rank,
                                 comm->handle.rank),
                       cause);
}

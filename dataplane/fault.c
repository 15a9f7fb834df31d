/* A communicator's one error: raised by a kernel or an abort, and put into words here. */
#include <stdio.h>
#include <string.h>

#include "dataplane/comm.h"

static uint64_t *alarm_of(const gda_comm *comm, int member)
{
    return (uint64_t *)comm->alarms.parts[member].base;
}

static void describe(gda_comm *comm, uint64_t fault)
{
    const char *call = gda_site_name(GDA_FAULT_SITE(fault));
    int reporter = GDA_FAULT_REPORTER(fault), culprit = GDA_FAULT_CULPRIT(fault);
    const char *dispute = gda_dispute_name(GDA_FAULT_DISPUTE(fault));

    if (reporter >= comm->handle.size || culprit >= comm->handle.size || !call || !dispute)
        snprintf(comm->cause, sizeof comm->cause, "the communicator's memory was overwritten");
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_TIMEOUT)
        snprintf(comm->cause, sizeof comm->cause,
                 "%s: rank %d gave up waiting for rank %d (on %s) after %g s", call, reporter,
                 culprit, comm->cards[culprit].host,
                 (double)comm->cards[reporter].timeout / (double)GDA_SECOND);
    else if (GDA_FAULT_STATUS(fault) == GDA_ERR_MISMATCH)
        snprintf(comm->cause, sizeof comm->cause, "%s: ranks %d and %d disagree on the %s", call,
                 reporter < culprit ? reporter : culprit, reporter < culprit ? culprit : reporter,
                 dispute);
    else
        snprintf(comm->cause, sizeof comm->cause, "rank %d aborted the communicator", culprit);
}

/* An abort's reason lies beside its rank's alarm, where the team can read it. */
static char *reason_of(const gda_comm *comm, int member)
{
    return (char *)(alarm_of(comm, member) + GDA_LINE);
}

static void add_reason(gda_comm *comm, int rank)
{
    size_t used = strlen(comm->cause);

    for (int member = 0; member < comm->handle.members; member++)
        /* Pairs with the release in gda_comm_abort. */
        if (comm->team[member] == rank &&
            __atomic_load_n(alarm_of(comm, member) + 1, __ATOMIC_ACQUIRE))
            snprintf(comm->cause + used, sizeof comm->cause - used, ": %.*s", GDA_MESSAGE - 64,
                     reason_of(comm, member));
}

gda_status gda_comm_status(gda_comm *comm)
{
    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "comm is NULL");
    /* Pairs with the release in gda_comm_abort. */
    uint64_t fault = __atomic_load_n(alarm_of(comm, comm->handle.member), __ATOMIC_ACQUIRE);
    if (!fault)
        return GDA_OK;

    /* Two faults can race for the word. The first one that is read here stays. */
    pthread_mutex_lock(&comm->lock);
    if (comm->failure == GDA_OK) {
        comm->failure = GDA_FAULT_STATUS(fault) ? GDA_FAULT_STATUS(fault) : GDA_ERR_ABORTED;
        describe(comm, fault);
        if (comm->failure == GDA_ERR_ABORTED)
            add_reason(comm, GDA_FAULT_CULPRIT(fault));
    }
    gda_status status = gda_fail(comm->failure, "%s", comm->cause);
    pthread_mutex_unlock(&comm->lock);
    return status;
}

/* Makes no GPU call, since any could wait for the very kernels that it is to end. */
void gda_comm_abort(gda_comm *comm, const char *why)
{
    if (!comm)
        return;
    int self = comm->handle.member, rank = comm->handle.rank;
    uint64_t *has_reason = alarm_of(comm, self) + 1;

    pthread_mutex_lock(&comm->lock);
    if (why && !__atomic_load_n(has_reason, __ATOMIC_RELAXED)) {
        snprintf(reason_of(comm, self), GDA_MESSAGE, "%s", why);
        /* Pairs with the acquire in add_reason. */
        __atomic_store_n(has_reason, 1, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&comm->lock);
    for (int member = 0; member < comm->handle.members; member++)
        /* Pairs with the acquire in gda_comm_status. */
        __atomic_compare_exchange_n(alarm_of(comm, member), &(uint64_t){0},
                                    GDA_FAULT(GDA_ERR_ABORTED, 0, 0, rank, rank), false,
                                    __ATOMIC_RELEASE, __ATOMIC_RELAXED);
}

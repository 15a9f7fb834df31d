/* Finalizes, revokes, destroys and aborts communicators. None of these waits for another rank. */
#include "contrib/nccl/task.h"

#define FAILURE_POLL (10 * GDA_MILLISECOND)
#define ABORT_WAIT (500 * GDA_MILLISECOND)

static ncclResult_t run_drain(struct task *task)
{
    gda_comm *inner = task->comm->inner;
    return inner ? result_of(task->call, gda_private_drain(inner)) : ncclSuccess;
}

/* A kernel that has failed may hold its stream, and then never drains. */
static ncclResult_t finish_finalize(struct task *task)
{
    ncclResult_t result = ncclInProgress, state = ncclSuccess;

    while (result == ncclInProgress && state == ncclSuccess) {
        result = task_await(task, FAILURE_POLL);
        ncclCommGetAsyncError(task->comm, &state);
    }
    comm_mark(task->comm, COMM_FINALIZED);
    return state == ncclSuccess ? result : state;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    static const struct task_kind kind = {.run = run_drain, .finish = finish_finalize};

    if (!comm)
        return ncclSuccess;
    GDA_TRY(group_record(comm_check_for(__func__, comm, COMM_SUSPENDED)));
    return submit(&(struct task){__func__, &kind, .comm = comm});
}

/* At once, in a group too: freeing GPU memory may wait for every communicator's kernels. */
void comm_revoke(struct ncclComm *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->marks |= COMM_REVOKED;
    /* First, so that the abort is not reported as a failure that holds a stream. */
    if (comm->inner)
        gda_private_on_failure(comm->inner, GDA_END_KERNEL);
    gda_comm_abort(comm->inner, NULL);
    pthread_mutex_unlock(&comm->lock);
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    static const struct task_kind kind = {.run = run_drain};

    if (!comm)
        return ncclSuccess;
    if (flags != NCCL_REVOKE_DEFAULT)
        return group_record(FAIL(ncclInvalidArgument, __func__, "flags is %d, and not 0", flags));
    GDA_TRY(group_record(comm_check_for(__func__, comm, COMM_SUSPENDED)));
    comm_revoke(comm);
    return submit(&(struct task){__func__, &kind, .comm = comm});
}

static ncclResult_t run_leave(struct task *task)
{
    struct ncclComm *comm = task->comm;
    gda_activity activity = {.struct_size = sizeof activity};

    if (comm->inner) {
        /* A set-up that has only just ended has turned the hold on. */
        gda_private_on_failure(comm->inner, GDA_END_KERNEL);
        gda_private_drain(comm->inner);
    }
    pthread_mutex_lock(&comm->lock);
    while (comm->borrowers)
        pthread_cond_wait(&comm->changed, &comm->lock);
    gda_comm *inner = comm->inner;
    bool revoked = comm->marks & COMM_REVOKED;
    comm->inner = NULL;
    memory_free_handles(comm);
    pthread_mutex_unlock(&comm->lock);

    if (inner && gda_comm_activity(inner, &activity) == GDA_OK)
        report_info("rank %d of %d leaves after %llu collectives and %llu bytes", comm->rank,
                    comm->size, (unsigned long long)activity.started,
                    (unsigned long long)activity.bytes);
    if (inner && !revoked)
        comm_warn_of_fallbacks(comm, inner);
    gda_status status = gda_comm_destroy(inner);
    return revoked ? ncclSuccess : result_of(task->call, status);
}

static ncclResult_t finish_destroy(struct task *task)
{
    ncclResult_t result = task_await(task, UINT64_MAX);

    comm_release(task->comm);
    return result;
}

/* Its kernels may be queued behind another communicator's, which this thread has yet to abort. The
 * worker then frees it later. */
static ncclResult_t finish_abort(struct task *task)
{
    task_await(task, ABORT_WAIT);
    comm_release(task->comm);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    static const struct task_kind kind = {
        .run = run_leave, .finish = finish_destroy, .always_runs = true};

    if (!comm)
        return ncclSuccess;
    /* The drain of a finalize that failed is still waiting for this. */
    pthread_mutex_lock(&comm->lock);
    if (comm->inner)
        gda_private_on_failure(comm->inner, GDA_END_KERNEL);
    pthread_mutex_unlock(&comm->lock);
    return submit(&(struct task){__func__, &kind, .comm = comm});
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    static const struct task_kind kind = {
        .run = run_leave, .finish = finish_abort, .always_runs = true};

    if (!comm)
        return ncclSuccess;
    comm_revoke(comm);
    __atomic_store_n(&comm->cancel, 1, __ATOMIC_RELAXED);
    return submit(&(struct task){__func__, &kind, .comm = comm});
}

/* ncclMemAlloc, the registration of buffers and windows, and suspending a communicator's memory. */
#include <stdlib.h>

#include "contrib/nccl/task.h"
#include "dataplane/base/thread.h"

#define DEREGISTER_WAIT (2 * GDA_SECOND)

enum handle_kind {
    BUFFER_HANDLE,
    WINDOW_HANDLE,
};

/* With no one-sided calls, a window need be no more than a registered buffer. */
struct ncclWindow_vidmem {
    enum handle_kind kind;
    void *base;
    struct ncclComm *comm;
    gda_buffer *buffer; /* NULL if it is empty, or registering is turned off */
    struct ncclWindow_vidmem *next;
};

ncclResult_t ncclMemAlloc(void **pointer, size_t bytes)
{
    int device;

    if (!pointer)
        return FAIL(ncclInvalidArgument, __func__, "pointer is NULL");
    *pointer = NULL;
    GDA_TRY(gpu_choose(__func__, &device));
    return bytes ? result_of(__func__, gda_mem_alloc(device, bytes, pointer)) : ncclSuccess;
}

ncclResult_t ncclMemFree(void *pointer)
{
    return pointer ? result_of(__func__, gda_mem_free(pointer)) : ncclSuccess;
}

static ncclResult_t add_handle(const char *call, struct ncclComm *comm,
                               struct ncclWindow_vidmem wanted, size_t bytes, ncclWindow_t *handle)
{
    GDA_TRY(comm_check_for(call, comm, COMM_SUSPENDED));
    if (!handle || (!wanted.base && bytes))
        return FAIL(ncclInvalidArgument, call, "base or handle is NULL");
    if (comm->device < 0)
        GDA_TRY(gpu_refuse_pointer(call, wanted.base));
    ncclWindow_t made = malloc(sizeof *made);
    if (!made)
        return FAIL(ncclSystemError, call, "out of host memory");

    gda_comm *inner = comm_borrow(comm);
    ncclResult_t result = ncclSuccess;
    if (bytes && (comm->settings.registers || wanted.kind == WINDOW_HANDLE))
        result = result_of(call, gda_buffer_register(inner, wanted.base, bytes, &wanted.buffer));
    if (wanted.buffer && gda_buffer_status(wanted.buffer) > GDA_PENDING)
        report_info("%s: collectives will copy this buffer: %s", call, gda_last_error());
    pthread_mutex_lock(&comm->lock);
    wanted.comm = comm;
    wanted.next = comm->registered;
    *made = wanted;
    if (result == ncclSuccess)
        *handle = comm->registered = made;
    else
        free(made);
    pthread_mutex_unlock(&comm->lock);
    comm_give_back(comm);
    return result;
}

/* With the lock held. The slot holds NULL if there is no such handle. */
static ncclWindow_t *find_handle(struct ncclComm *comm, ncclWindow_t handle, enum handle_kind kind)
{
    ncclWindow_t *slot = &comm->registered;

    while (*slot && (*slot != handle || handle->kind != kind))
        slot = &(*slot)->next;
    return slot;
}

static ncclResult_t not_registered(const char *call, const void *handle)
{
    return FAIL(ncclInvalidArgument, call, "%p is not registered with this communicator", handle);
}

static void *deregister(void *argument)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    ncclWindow_t handle = argument;
    struct ncclComm *comm = handle->comm;

    /* A peer that is paused must not fail this rank. */
    if (gda_buffer_deregister(handle->buffer) != GDA_OK && !atomic_flag_test_and_set(&warned))
        report_warning(gda_last_error());
    free(handle);
    pthread_mutex_lock(&comm->lock);
    comm->deregistering--;
    pthread_mutex_unlock(&comm->lock);
    comm_give_back(comm);
    return NULL;
}

/* That waits for this rank's kernels, and PyTorch deregisters before the abort that would end them.
 * So it has a thread, which is left to go on if they hang. */
static void deregister_in_time(struct ncclComm *comm, ncclWindow_t handle)
{
    uint64_t deadline = gda_deadline(DEREGISTER_WAIT);

    comm_borrow(comm);
    if (gda_thread_start(deregister, handle, NULL) != GDA_OK)
        deregister(handle);
    pthread_mutex_lock(&comm->lock);
    while (comm->deregistering && !comm->deregistration_is_late)
        comm->deregistration_is_late = !gda_cond_wait(&comm->changed, &comm->lock, deadline);
    bool late = comm->deregistration_is_late = comm->deregistering;
    pthread_mutex_unlock(&comm->lock);
    if (late)
        report_once(
            "a buffer was deregistered while a call was waiting; peers map it until that ends");
}

static ncclResult_t remove_handle(const char *call, struct ncclComm *comm, ncclWindow_t handle,
                                  enum handle_kind kind)
{
    if (!comm)
        return FAIL(ncclInvalidArgument, call, "comm is NULL");
    if (!handle)
        return ncclSuccess;
    comm_borrow(comm);
    pthread_mutex_lock(&comm->lock);
    ncclWindow_t *slot = find_handle(comm, handle, kind), found = *slot;
    if (found) {
        *slot = found->next;
        comm->deregistration_is_late &= comm->deregistering > 0;
        comm->deregistering++;
    }
    pthread_mutex_unlock(&comm->lock);
    if (found)
        deregister_in_time(comm, found);
    comm_give_back(comm);
    return found ? ncclSuccess : not_registered(call, handle);
}

void memory_free_handles(struct ncclComm *comm)
{
    for (ncclWindow_t next; comm->registered; comm->registered = next) {
        next = comm->registered->next;
        free(comm->registered);
    }
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *base, size_t bytes, void **handle)
{
    ncclWindow_t made = NULL;

    GDA_TRY(add_handle(__func__, comm, (struct ncclWindow_vidmem){BUFFER_HANDLE, .base = base},
                       bytes, handle ? &made : NULL));
    if (handle)
        *handle = made;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    return remove_handle(__func__, comm, handle, BUFFER_HANDLE);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *base, size_t bytes, ncclWindow_t *window,
                                    int flags)
{
    (void)flags; /* they promise symmetry, of which gdactl needs none */
    return group_record(add_handle(
        __func__, comm, (struct ncclWindow_vidmem){WINDOW_HANDLE, .base = base}, bytes, window));
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    return remove_handle(__func__, comm, window, WINDOW_HANDLE);
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **base)
{
    if (!comm || !base)
        return FAIL(ncclInvalidArgument, __func__, "comm or base is NULL");
    pthread_mutex_lock(&comm->lock);
    ncclWindow_t found = *find_handle(comm, window, WINDOW_HANDLE);
    *base = found ? found->base : NULL;
    pthread_mutex_unlock(&comm->lock);
    return found ? ncclSuccess : not_registered(__func__, window);
}

static ncclResult_t run_suspend(struct task *task)
{
    GDA_TRY(result_of(task->call, gda_comm_suspend(task->comm->inner)));
    comm_mark(task->comm, COMM_SUSPENDED);
    return ncclSuccess;
}

static ncclResult_t run_resume(struct task *task)
{
    GDA_TRY(result_of(task->call, gda_comm_resume(task->comm->inner)));
    pthread_mutex_lock(&task->comm->lock);
    task->comm->marks &= ~(unsigned)COMM_SUSPENDED;
    pthread_mutex_unlock(&task->comm->lock);
    return ncclSuccess;
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    static const struct task_kind kind = {.run = run_suspend};

    GDA_TRY(group_record(comm_check(__func__, comm)));
    return flags & NCCL_SUSPEND_MEM ? submit(&(struct task){__func__, &kind, .comm = comm})
                                    : ncclSuccess;
}

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    static const struct task_kind kind = {.run = run_resume};

    GDA_TRY(group_record(comm_check_for(__func__, comm, COMM_SUSPENDED)));
    if (!comm_has(comm, COMM_SUSPENDED))
        return group_record(FAIL(ncclInvalidUsage, __func__, "the communicator is not suspended"));
    return submit(&(struct task){__func__, &kind, .comm = comm});
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    gda_memory_use use = {.struct_size = sizeof use};

    GDA_TRY(comm_check_for(__func__, comm, COMM_ANY_MARKS));
    if (!value || (unsigned)stat > ncclStatGpuMemTotal)
        return FAIL(ncclInvalidArgument, __func__,
                    "value is NULL, or stat is no ncclCommMemStat_t");
    GDA_TRY(result_of(__func__, gda_comm_memory(gda_nccl_comm(comm), &use)));
    const uint64_t values[] = {
        [ncclStatGpuMemSuspend] = use.suspendable,
        [ncclStatGpuMemSuspended] = use.suspended,
        [ncclStatGpuMemPersist] = use.total - use.suspendable,
        [ncclStatGpuMemTotal] = use.total,
    };
    *value = values[stat];
    return ncclSuccess;
}

/* ncclMemAlloc, and the registration of buffers and windows. */
#include <stdlib.h>

#include "contrib/nccl/task.h"
#include "dataplane/base/clock.h"

/* How long ncclCommWindowDeregister waits for the peers before it leaves that to the next call. */
#define DEREGISTER_TIMEOUT GDA_SECOND

enum handle_kind {
    BUFFER_HANDLE,
    WINDOW_HANDLE,
};

struct ncclWindow_vidmem {
    gda_window *window; /* NULL for a buffer of ncclCommRegister */
    struct ncclWindow_vidmem *next;
};

ncclResult_t ncclMemAlloc(void **pointer, size_t bytes)
{
    if (!pointer)
        return FAIL(ncclInvalidArgument, __func__, "pointer is NULL");
    *pointer = NULL;
    if (!bytes)
        return ncclSuccess;
    if (cuda_in_use())
        return cuda_alloc(__func__, bytes, pointer);
    if (posix_memalign(pointer, NCCL_WIN_REQUIRED_ALIGNMENT, bytes) != 0)
        return FAIL(ncclSystemError, __func__, "cannot allocate %zu bytes of host memory", bytes);
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *pointer)
{
    if (pointer && cuda_in_use())
        return cuda_free(__func__, pointer);
    free(pointer);
    return ncclSuccess;
}

static ncclResult_t add_handle(const char *call, struct ncclComm *comm, gda_window *window,
                               ncclWindow_t *handle)
{
    ncclWindow_t made = malloc(sizeof *made);

    if (!made)
        return FAIL(ncclSystemError, call, "out of host memory");
    pthread_mutex_lock(&comm->lock);
    *made = (struct ncclWindow_vidmem){window, comm->registered};
    *handle = comm->registered = made;
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}

/* Takes a handle off the communicator's list, if it is there and of that kind. */
static ncclResult_t remove_handle(const char *call, struct ncclComm *comm, ncclWindow_t handle,
                                  enum handle_kind kind)
{
    ncclWindow_t *slot = &comm->registered;

    pthread_mutex_lock(&comm->lock);
    while (*slot && *slot != handle)
        slot = &(*slot)->next;
    bool found = *slot && (handle->window ? WINDOW_HANDLE : BUFFER_HANDLE) == kind;
    if (found)
        *slot = handle->next;
    pthread_mutex_unlock(&comm->lock);
    return found ? ncclSuccess
                 : FAIL(ncclInvalidArgument, call, "%p is not registered with this communicator",
                        (void *)handle);
}

void memory_free_handles(struct ncclComm *comm)
{
    for (ncclWindow_t next; comm->registered; comm->registered = next) {
        next = comm->registered->next;
        free(comm->registered);
    }
}

static ncclResult_t run_register(struct task *task)
{
    gda_window *window = NULL;

    GDA_TRY(result_of(task->call, gda_window_register(task->comm->inner, task->window.base,
                                                      task->window.bytes, &window)));
    return add_handle(task->call, task->comm, window, task->window.out);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *base, size_t bytes, ncclWindow_t *window,
                                    int flags)
{
    static const struct task_kind kind = {.run = run_register};

    (void)flags; /* they promise symmetry, of which gdactl needs none */
    GDA_TRY(group_record(comm_check(__func__, comm)));
    if (!window)
        return group_record(FAIL(ncclInvalidArgument, __func__, "window is NULL"));
    *window = NULL;
    return submit(&(struct task){__func__, &kind, comm, .window = {base, bytes, window}});
}

/* The window goes whatever the peers do. Any failure becomes the communicator's. */
static ncclResult_t run_deregister(struct task *task)
{
    if (task->comm->inner)
        gda_window_free(task->freed);
    return ncclSuccess;
}

/* NCCL's call is local: one thread makes it for rank after rank, and PyTorch before it aborts. */
static ncclResult_t finish_deregister(struct task *task)
{
    task_await(task, task->queued ? 0 : DEREGISTER_TIMEOUT);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    static const struct task_kind kind = {
        .run = run_deregister, .finish = finish_deregister, .always_runs = true};

    if (!comm)
        return FAIL(ncclInvalidArgument, __func__, "comm is NULL");
    if (!window)
        return ncclSuccess;
    GDA_TRY(remove_handle(__func__, comm, window, WINDOW_HANDLE));
    struct task task = {__func__, &kind, comm, .freed = window->window};
    free(window);
    return submit(&task);
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *base, size_t bytes, void **handle)
{
    ncclWindow_t made = NULL;

    GDA_TRY(comm_check(__func__, comm));
    if (!handle || (!base && bytes))
        return FAIL(ncclInvalidArgument, __func__, "base or handle is NULL");
    GDA_TRY(add_handle(__func__, comm, NULL, &made));
    *handle = made;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    if (!comm)
        return FAIL(ncclInvalidArgument, __func__, "comm is NULL");
    if (handle)
        GDA_TRY(remove_handle(__func__, comm, handle, BUFFER_HANDLE));
    free(handle);
    return ncclSuccess;
}

/* A communicator's queue of tasks, and the worker thread that drains it. */
#include "contrib/nccl/task.h"

#include <stdlib.h>

#include "dataplane/base/thread.h"

struct ncclComm *comm_new(int rank, int size, int device, uint64_t hash,
                          const struct comm_settings *settings)
{
    struct ncclComm *comm = malloc(sizeof *comm);

    if (!comm)
        return NULL;
    *comm = (struct ncclComm){
        .rank = rank,
        .size = size,
        .device = device,
        .refs = 1,
        .hash = hash,
        .settings = *settings,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .state = ncclInProgress,
    };
    gda_cond_init(&comm->changed);
    return comm;
}

void comm_release(struct ncclComm *comm)
{
    if (--comm->refs)
        return;
    pthread_cond_destroy(&comm->changed);
    pthread_mutex_destroy(&comm->lock);
    free(comm);
}

ncclResult_t comm_check_for(const char *call, struct ncclComm *comm, unsigned allowed)
{
    if (!comm)
        return FAIL(ncclInvalidArgument, call, "comm is NULL");
    pthread_mutex_lock(&comm->lock);
    unsigned refused = comm->marks & ~allowed;
    const char *problem = comm->state == ncclInProgress ? "is still being set up"
                          : comm->state != ncclSuccess  ? "could not be set up"
                          : refused & COMM_FINALIZED    ? "has been finalized"
                          : refused & COMM_REVOKED      ? "has been revoked"
                          : refused & COMM_SUSPENDED    ? "is suspended"
                                                        : NULL;
    pthread_mutex_unlock(&comm->lock);
    return problem ? FAIL(ncclInvalidUsage, call, "the communicator %s", problem) : ncclSuccess;
}

void comm_mark(struct ncclComm *comm, enum comm_mark mark)
{
    pthread_mutex_lock(&comm->lock);
    comm->marks |= mark;
    pthread_mutex_unlock(&comm->lock);
}

bool comm_has(struct ncclComm *comm, enum comm_mark mark)
{
    pthread_mutex_lock(&comm->lock);
    bool has = comm->marks & mark;
    pthread_mutex_unlock(&comm->lock);
    return has;
}

gda_comm *comm_borrow(struct ncclComm *comm)
{
    pthread_mutex_lock(&comm->lock);
    gda_comm *inner = comm->inner;
    comm->borrowers++;
    comm->refs++;
    pthread_mutex_unlock(&comm->lock);
    return inner;
}

void comm_give_back(struct ncclComm *comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->borrowers--;
    pthread_cond_broadcast(&comm->changed);
    pthread_mutex_unlock(&comm->lock);
    comm_release(comm);
}

struct task *task_copy(const struct task *task)
{
    struct task *copy = malloc(sizeof *copy);

    if (copy) {
        *copy = *task;
        copy->refs = 1;
        copy->comm->refs++;
    }
    return copy;
}

void task_release(struct task *task)
{
    while (task && --task->refs == 0) {
        struct task *next = task->next_joined;
        comm_release(task->comm);
        free(task);
        task = next;
    }
}

ncclResult_t task_record_launch(const struct task *task)
{
    if (!task->launch_event)
        return ncclSuccess;
    return result_of(task->call, gda_private_event_record(gda_nccl_comm(task->comm),
                                                          task->launch_event, task->stream));
}

enum stream_phase {
    BEFORE_KERNELS,
    AFTER_KERNELS,
};

/* Joined tasks run on the first's stream. It waits for the other streams, and they for it. */
static ncclResult_t order_streams(const struct task *first, enum stream_phase phase)
{
    bool after = phase == AFTER_KERNELS;
    cudaStream_t main = first->stream, previous = main;

    for (const struct task *task = first; task; task = task->next_joined) {
        cudaStream_t other = task->stream;
        if (!after)
            GDA_TRY(task_record_launch(task));
        if (other != main && other != previous)
            GDA_TRY(result_of(task->call,
                              gda_private_stream_wait(first->comm->inner, after ? other : main,
                                                      after ? main : other)));
        previous = other;
    }
    return ncclSuccess;
}

static ncclResult_t launch(struct task *task)
{
    GDA_TRY(order_streams(task, BEFORE_KERNELS));
    GDA_TRY(task->kind->run(task));
    return order_streams(task, AFTER_KERNELS);
}

static ncclResult_t run(struct task *task)
{
    gda_comm *inner = task->comm->inner;

    /* Another thread may have aborted it while the task waited, or sat in its group. */
    if (!inner && !task->kind->finish)
        return FAIL(ncclInvalidUsage, task->call, "the communicator has been freed");
    if (!task->kind->launches)
        return task->kind->run(task);
    ncclResult_t result = launch(task);
    if (result != ncclSuccess && task->grouped)
        gda_comm_abort(inner, ncclGetLastError(NULL));
    return result;
}

/* With the lock held: takes the next task, or leaves the communicator idle. */
static struct task *advance(struct ncclComm *comm)
{
    struct task *next = comm->queue;

    comm->busy = next != NULL;
    comm->queue = next ? next->next_in_queue : NULL;
    pthread_cond_broadcast(&comm->changed);
    return next;
}

static void *run_queue(void *first)
{
    for (struct task *task = first, *next; task; task = next) {
        struct ncclComm *comm = task->comm;
        ncclResult_t result = run(task);

        pthread_mutex_lock(&comm->lock);
        task->result = result;
        task->done = true;
        next = advance(comm);
        pthread_mutex_unlock(&comm->lock);
        task_release(task);
    }
    return NULL;
}

/* If no thread can be started, the caller runs the queue itself. */
static void start_worker(struct task *first)
{
    if (gda_thread_start(run_queue, first, NULL) != GDA_OK)
        run_queue(first);
}

ncclResult_t task_perform(struct task *task)
{
    struct ncclComm *comm = task->comm;

    comm->refs++;
    pthread_mutex_lock(&comm->lock);
    while (comm->busy)
        pthread_cond_wait(&comm->changed, &comm->lock);
    comm->busy = true;
    pthread_mutex_unlock(&comm->lock);

    ncclResult_t result = run(task);

    pthread_mutex_lock(&comm->lock);
    struct task *next = advance(comm);
    pthread_mutex_unlock(&comm->lock);
    if (next)
        start_worker(next);
    comm_release(comm);
    return result;
}

void task_post(struct task *task)
{
    struct ncclComm *comm = task->comm;

    task->refs++;
    pthread_mutex_lock(&comm->lock);
    bool queued = comm->busy;
    if (queued) {
        *(comm->queue ? &comm->last_queued->next_in_queue : &comm->queue) = task;
        comm->last_queued = task;
    }
    comm->busy = true;
    pthread_mutex_unlock(&comm->lock);
    if (!queued)
        start_worker(task);
}

ncclResult_t task_await(struct task *task, uint64_t timeout)
{
    struct ncclComm *comm = task->comm;
    uint64_t deadline = gda_deadline(timeout);

    pthread_mutex_lock(&comm->lock);
    while (!task->done && gda_cond_wait(&comm->changed, &comm->lock, deadline))
        continue;
    ncclResult_t result = task->done ? task->result : ncclInProgress;
    pthread_mutex_unlock(&comm->lock);
    return result;
}

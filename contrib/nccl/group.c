/* Collects a thread's calls between ncclGroupStart and ncclGroupEnd, and starts them together. */
#include "contrib/nccl/task.h"

static _Thread_local struct call_group {
    int depth;
    ncclResult_t error;
    struct task *first, *last;
} open_group;

static bool is_error(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

/* The first error counts most, and then that something is still in progress. */
static ncclResult_t combine(ncclResult_t earlier, ncclResult_t later)
{
    return is_error(earlier) || later == ncclSuccess ? earlier : later;
}

ncclResult_t group_record(ncclResult_t result)
{
    if (open_group.depth && is_error(result))
        open_group.error = combine(open_group.error, result);
    return result;
}

ncclResult_t submit(struct task *task)
{
    if (!open_group.depth && !task->kind->finish)
        return task_perform(task);

    struct task *copy = task_copy(task);
    if (!copy) {
        if (task->kind->cancel)
            task->kind->cancel(task);
        return group_record(FAIL(ncclSystemError, task->call, "out of host memory"));
    }
    ncclGroupStart();
    *(open_group.last ? &open_group.last->next_in_group : &open_group.first) = copy;
    open_group.last = copy;
    return ncclGroupEnd();
}

/* Takes a communicator's sends and receives out of the list, up to a task that may free their
 * buffers or the communicator. They go back as one task, after its collectives. Returns the slot
 * at which to look for more. */
static struct task **join_transfers(struct task **first)
{
    struct task *joined = *first, *last = joined, **slot = first, **insert_at = first;

    *first = joined->next_in_group;
    while (*slot && ((*slot)->comm != joined->comm || (*slot)->kind->launches)) {
        struct task *task = *slot;
        if (task->comm == joined->comm && task->kind == &transfers) {
            *slot = task->next_in_group;
            last = last->next_transfer = task;
        } else {
            slot = &task->next_in_group;
            insert_at = task->comm == joined->comm ? slot : insert_at;
        }
    }
    joined->next_in_group = *insert_at;
    *insert_at = joined;
    return insert_at == first ? &joined->next_in_group : first;
}

/* One thread may drive several ranks, which then must all be able to wait at once. */
static bool needs_threads(const struct task *first)
{
    bool several = false, waits = false;

    for (const struct task *task = first; task; task = task->next_in_group) {
        several |= task->comm != first->comm;
        waits |= task->comm->device < 0 || !task->kind->launches;
    }
    return several && waits;
}

static ncclResult_t run_group(struct task *first)
{
    ncclResult_t result = ncclSuccess;

    for (struct task **slot = &first; *slot;)
        slot = (*slot)->kind == &transfers ? join_transfers(slot) : &(*slot)->next_in_group;

    bool threads = needs_threads(first);
    for (struct task *task = first; task; task = task->next_in_group) {
        task->grouped = first->next_in_group != NULL;
        if (threads || task->kind->finish)
            task_post(task);
        else
            result = combine(result, task_perform(task));
    }
    for (struct task *task = first, *next; task; task = next) {
        next = task->next_in_group;
        if (task->kind->finish)
            result = combine(result, task->kind->finish(task));
        else if (threads)
            result = combine(result, task_await(task, UINT64_MAX));
        task_release(task);
    }
    return result;
}

ncclResult_t ncclGroupStart(void)
{
    open_group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    if (!open_group.depth)
        return FAIL(ncclInvalidUsage, __func__, "no group is open");
    if (--open_group.depth)
        return ncclSuccess;

    struct call_group group = open_group;
    open_group = (struct call_group){0};
    for (struct task **slot = &group.first; group.error != ncclSuccess && *slot;) {
        struct task *task = *slot;
        if (task->kind->always_runs) {
            slot = &task->next_in_group;
            continue;
        }
        *slot = task->next_in_group;
        if (task->kind->cancel)
            task->kind->cancel(task);
        task_release(task);
    }
    return combine(group.error, run_group(group.first));
}

/* Not supported, but it stands in for ncclGroupEnd, and so must close the group. */
GDA_API ncclResult_t ncclGroupSimulateEnd(void *estimate);
ncclResult_t ncclGroupSimulateEnd(void *estimate)
{
    (void)estimate;
    if (open_group.depth) {
        group_record(ncclInvalidUsage);
        ncclGroupEnd();
    }
    return FAIL(ncclInvalidUsage, __func__, "gdactl does not support this call");
}

/* Collects a thread's calls between ncclGroupStart and ncclGroupEnd, and starts them together. */
#include <sys/param.h>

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
            last = last->next_joined = task;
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

static struct task *next_of_rank(const struct task *task)
{
    struct task *next = task->next_in_group;

    while (next && next->comm != task->comm)
        next = next->next_in_group;
    return next;
}

/* Whether the thread drives several ranks of one communicator, and nothing else. */
static bool is_one_communicator(const struct task *first)
{
    bool several = false;

    for (const struct task *task = first; task; task = task->next_in_group) {
        if (task->comm->hash != first->comm->hash || !task->kind->launches)
            return false;
        several |= task->comm != first->comm;
    }
    return several;
}

/* Lets the ranks take turns. A GPU's launch queue could otherwise fill up with kernels that wait
 * for a rank whose own are not launched yet. */
static ncclResult_t run_in_turns(struct task *first)
{
    ncclResult_t result = ncclSuccess;
    struct task *due = NULL, **end = &due;

    for (struct task *task = first; task; task = task->next_in_group) {
        const struct task *other = due;
        while (other && other->comm != task->comm)
            other = other->next_in_queue;
        if (!other) {
            *end = task;
            end = &task->next_in_queue;
        }
    }
    for (; due; due = due->next_in_queue) {
        result = combine(result, task_perform(due));
        *end = next_of_rank(due);
        end = *end ? &(*end)->next_in_queue : end;
    }
    return result;
}

static struct task *join_tasks(struct task *first)
{
    for (struct task **slot = &first; *slot;)
        slot = (*slot)->kind == &transfers ? join_transfers(slot) : &(*slot)->next_in_group;
    for (struct task *task = first; task; task = task->next_in_group)
        if (task->kind == &collectives)
            fuse_collectives(task);
    return first;
}

static ncclResult_t run_group(struct task *first)
{
    ncclResult_t result = ncclSuccess;
    bool threads = needs_threads(first), in_turns = !threads && is_one_communicator(first);

    for (struct task *task = first; task; task = task->next_in_group)
        task->grouped = first->next_in_group != NULL;
    if (in_turns)
        result = run_in_turns(first);
    for (struct task *task = first; task && !in_turns; task = task->next_in_group) {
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
    return combine(group.error, run_group(join_tasks(group.first)));
}

/* In ns, with those that are joined to it. Sends and receives overlap. */
static uint64_t estimate(const struct task *first)
{
    const struct gda_collective *data = &first->data;
    uint64_t bytes[2] = {0}, peers = first->kind == &with_root ? (uint64_t)first->comm->size : 1;

    for (const struct task *task = first; task; task = task->next_joined)
        bytes[task->data.func == GDA_FUNC_RECV] += task->data.count * GDA_SIZE_OF(task->data.type);
    gda_comm *inner = comm_borrow(first->comm);
    enum gda_func func = first->kind == &collectives ? data->func : GDA_FUNC_SEND;
    uint64_t time = inner ? gda_private_estimate(inner, func, peers * MAX(bytes[0], bytes[1])) : 0;
    comm_give_back(first->comm);
    return time;
}

/* Adds up the calls, leaving out those of further ranks of the first communicator. */
static float microseconds_of(const struct task *first)
{
    uint64_t total = 0;

    for (const struct task *task = first; task; task = task->next_in_group)
        if ((task->kind == &collectives || task->kind == &transfers || task->kind == &with_root) &&
            (task->comm->hash != first->comm->hash || task->comm == first->comm))
            total += estimate(task);
    return (float)total / (float)GDA_MICROSECOND;
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    if (open_group.depth != 1)
        return open_group.depth ? ncclGroupEnd()
                                : FAIL(ncclInvalidUsage, __func__, "no group is open");
    ncclResult_t result = open_group.error;
    if (!info || info->magic != NCCL_SIM_INFO_MAGIC)
        result =
            FAIL(ncclInvalidArgument, __func__, "info did not come from NCCL_SIM_INFO_INITIALIZER");
    open_group.first = join_tasks(open_group.first);
    if (result == ncclSuccess)
        info->estimatedTime = microseconds_of(open_group.first);
    /* An error drops the group's calls. */
    open_group.error = ncclInvalidUsage;
    ncclGroupEnd();
    return result;
}

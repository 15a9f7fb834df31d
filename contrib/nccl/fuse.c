/* Runs collectives. A group's small ones of one kind are packed into one buffer, and run as one. */
#include <sys/param.h>

#include "contrib/nccl/task.h"
#include "devkernels/launch/pack.h"

#define PACKING_BYTES (UINT64_C(1) << 20)
#define MOST_BYTES (UINT64_C(32) << 10) /* of `count` elements, in a collective that is fused */
#define FEWEST_FUSED 3                  /* packing and unpacking are two launches more */

gda_status fuse_prepare(gda_comm *inner, char **packing)
{
    return gda_private_scratch(inner, PACKING_BYTES, packing);
}

static size_t bytes_of(const struct task *task)
{
    return task->data.count * GDA_SIZE_OF(task->data.type);
}

static size_t padded_bytes(const struct task *task)
{
    return (bytes_of(task) + 15) / 16 * 16;
}

/* How many times `count` elements a buffer holds on this rank: 0 if it is not used. */
static size_t send_slices(const struct task *task)
{
    switch (task->data.func) {
    case GDA_FUNC_REDUCE_SCATTER:
    case GDA_FUNC_ALL_TO_ALL: return (size_t)task->comm->size;
    case GDA_FUNC_BROADCAST: return task->comm->rank == task->data.root;
    default: return 1;
    }
}

static size_t recv_slices(const struct task *task)
{
    bool gathers = task->data.func == GDA_FUNC_ALL_GATHER || task->data.func == GDA_FUNC_ALL_TO_ALL;
    return gathers ? (size_t)task->comm->size : 1;
}

/* NCCL leaves such a group undefined. A broadcast in place changes nothing on its root, which is
 * the only rank that reads. */
static bool reads_result_of(const struct task *task, const struct task *earlier)
{
    if (earlier->data.func == GDA_FUNC_BROADCAST && earlier->data.send == earlier->data.recv)
        return false;
    uintptr_t send = (uintptr_t)task->data.send, recv = (uintptr_t)earlier->data.recv;
    size_t read = send_slices(task) * bytes_of(task),
           written = recv_slices(earlier) * bytes_of(earlier);

    return read && send < recv + written && recv < send + read;
}

/* Every rank must come to the same answer. A pre-multiplied sum's number may differ by rank, and
 * only a reduce's root could tell whether it reads an earlier result. */
static bool can_join(const struct task *first, const struct task *task)
{
    const struct gda_collective *a = &first->data, *b = &task->data;

    return task->kind == &collectives && a->func == b->func && a->func != GDA_FUNC_REDUCE &&
           a->type == b->type && a->op == b->op && (unsigned)a->op <= GDA_AVG &&
           a->root == b->root && bytes_of(task) <= MOST_BYTES;
}

void fuse_collectives(struct task *first)
{
    struct task *joined[GDA_PACK_BUFFERS] = {first};
    size_t count = 1, bytes = padded_bytes(first);
    size_t room = PACKING_BYTES / MAX(MAX(send_slices(first), recv_slices(first)), 1);

    if (!can_join(first, first))
        return;
    for (struct task *task = first->next_in_group; task && count < GDA_PACK_BUFFERS;
         task = task->next_in_group) {
        if (task->comm != first->comm)
            continue;
        bool fits = can_join(first, task) && (bytes += padded_bytes(task)) <= room;
        for (size_t i = 0; i < count && fits; i++)
            fits = !reads_result_of(task, joined[i]);
        if (!fits)
            break;
        joined[count++] = task;
    }
    struct task **slot = &first->next_in_group;
    for (size_t i = 1; i < count && count >= FEWEST_FUSED; i++) {
        while (*slot != joined[i])
            slot = &(*slot)->next_in_group;
        *slot = joined[i]->next_in_group;
        joined[i - 1]->next_joined = joined[i];
    }
}

static gda_status run_one(const struct task *task, const struct gda_collective *call)
{
    gda_comm *comm = task->comm->inner;
    const void *send = call->send;
    void *recv = call->recv, *stream = task->stream;

    switch (call->func) {
    case GDA_FUNC_ALL_REDUCE:
        return gda_all_reduce(send, recv, call->count, call->type, call->op, comm, stream);
    case GDA_FUNC_REDUCE:
        return gda_reduce(send, recv, call->count, call->type, call->op, call->root, comm, stream);
    case GDA_FUNC_REDUCE_SCATTER:
        return gda_reduce_scatter(send, recv, call->count, call->type, call->op, comm, stream);
    case GDA_FUNC_BROADCAST:
        return gda_broadcast(send, recv, call->count, call->type, call->root, comm, stream);
    case GDA_FUNC_ALL_GATHER:
        return gda_all_gather(send, recv, call->count, call->type, comm, stream);
    default: return gda_all_to_all(send, recv, call->count, call->type, comm, stream);
    }
}

/* The one collective runs in place, on slices that each hold a slice of every call. */
static gda_status run_fused(const struct task *first)
{
    const struct ncclComm *comm = first->comm;
    struct gda_pack_call in = {.slices = (uint32_t)send_slices(first)};
    struct gda_pack_call out = {.slices = (uint32_t)recv_slices(first), .unpacks = true};
    struct gda_collective fused = first->data;

    for (const struct task *task = first; task; task = task->next_joined) {
        uint32_t bytes = (uint32_t)bytes_of(task);
        in.buffers[in.count++] = (struct gda_packed){(char *)task->data.send, in.stride, bytes};
        out.buffers[out.count++] = (struct gda_packed){task->data.recv, in.stride, bytes};
        out.stride = in.stride += (uint32_t)padded_bytes(task);
    }
    size_t own = (size_t)comm->rank * in.stride;
    fused.send = in.packed = comm->packing + (fused.func == GDA_FUNC_ALL_GATHER ? own : 0);
    fused.recv = out.packed = comm->packing + (fused.func == GDA_FUNC_REDUCE_SCATTER ? own : 0);
    fused.count = in.stride / GDA_SIZE_OF(fused.type);
    if (in.slices)
        GDA_TRY(gda_private_pack(&in, comm->inner, first->stream));
    GDA_TRY(run_one(first, &fused));
    return gda_private_pack(&out, comm->inner, first->stream);
}

static ncclResult_t run_collectives(struct task *task)
{
    if (!task->next_joined)
        return result_of(task->call, run_one(task, &task->data));
    /* As for any group whose call is refused: the peers' may have started. */
    task->grouped = true;
    return result_of(task->call, run_fused(task));
}

const struct task_kind collectives = {.run = run_collectives, .launches = true};

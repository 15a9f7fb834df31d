/* Collectives, sends, receives and pre-multiplied sums. */
#include <stdlib.h>

#include "contrib/nccl/task.h"
#include "dataplane/private.h"

_Static_assert((gda_type)ncclFloat8e5m2 == GDA_FLOAT8_E5M2 && (gda_op)ncclAvg == GDA_AVG &&
                   (gda_scalar)ncclScalarHostImmediate == GDA_SCALAR_IMMEDIATE,
               "gdactl has NCCL's numbers");

static const unsigned char type_bytes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

/* What can be refused before a group starts. The dataplane checks the rest. */
static ncclResult_t check(const char *call, struct ncclComm *comm, const struct data_call *data)
{
    GDA_TRY(comm_check(call, comm));
    if ((unsigned)data->type >= ncclNumTypes)
        return FAIL(ncclInvalidArgument, call, "%d is not an ncclDataType_t", (int)data->type);
    if (data->peer < 0 || data->peer >= comm->size)
        return FAIL(ncclInvalidArgument, call, "there is no rank %d in a communicator of %d",
                    data->peer, comm->size);
    if (data->count > SIZE_MAX / 16 / (size_t)comm->size)
        return FAIL(ncclInvalidArgument, call, "%zu elements do not fit in memory", data->count);
    return ncclSuccess;
}

static ncclResult_t issue(const char *call, const struct task_kind *kind, struct ncclComm *comm,
                          struct data_call data)
{
    GDA_TRY(group_record(check(call, comm, &data)));
    /* gdactl takes NULL for the thread's own stream where ranks share a process. */
    data.stream = data.stream ? data.stream : LEGACY_STREAM;
    return submit(&(struct task){.call = call, .kind = kind, .comm = comm, .data = data});
}

/* For the NCCL calls below, whose parameters have these names. */
#define ISSUE(kind, ...)                                                                           \
    issue(                                                                                         \
        __func__, &(kind), comm,                                                                   \
        (struct data_call){__VA_ARGS__, .count = count, .type = (gda_type)type, .stream = stream})

/* Defines the kind of task that calls a function of gdactl's form, given its middle arguments. */
#define COLLECTIVE(name, function, ...)                                                            \
    static ncclResult_t run_##name(struct task *task)                                              \
    {                                                                                              \
        const struct data_call *data = &task->data;                                                \
        return result_of(task->call, function(data->send, data->recv, data->count, __VA_ARGS__,    \
                                              task->comm->inner, data->stream));                   \
    }                                                                                              \
    static const struct task_kind name = {.run = run_##name, .launches = true};

enum root_direction {
    TO_ROOT,
    FROM_ROOT,
};

/* Moves slice r of the root's buffer from or to rank r. */
static gda_status with_root(const void *send, void *recv, size_t count, gda_type type, int root,
                            enum root_direction direction, gda_comm *comm, void *stream)
{
    bool gathers = direction == TO_ROOT;
    size_t bytes = count * type_bytes[type], used = 0;
    int slices = gda_comm_rank(comm) == root ? gda_comm_size(comm) : 0;
    char *own = gathers ? (char *)send : recv, *whole = gathers ? recv : (char *)send;
    bool in_place = slices && (uintptr_t)own - (uintptr_t)whole == (size_t)root * bytes;

    if (slices && !whole && bytes)
        return gda_fail(GDA_ERR_INVALID, "the root's %s is NULL", gathers ? "recv" : "send");
    gda_transfer *list = calloc((size_t)slices + 1, sizeof *list);
    if (!list)
        return gda_fail(GDA_ERR_NO_MEMORY, "out of host memory");
    if (!in_place)
        list[used++] = (gda_transfer){own, count, type, root, !gathers};
    for (int rank = 0; rank < slices; rank++)
        if (rank != root || !in_place)
            list[used++] = (gda_transfer){bytes ? whole + (size_t)rank * bytes : NULL, count, type,
                                          rank, gathers};
    gda_status status = gda_send_recv(list, used, NULL, comm, stream);
    free(list);
    return status;
}

COLLECTIVE(all_reduce, gda_all_reduce, data->type, data->op)
COLLECTIVE(reduce, gda_reduce, data->type, data->op, data->peer)
COLLECTIVE(reduce_scatter, gda_reduce_scatter, data->type, data->op)
COLLECTIVE(broadcast, gda_broadcast, data->type, data->peer)
COLLECTIVE(all_gather, gda_all_gather, data->type)
COLLECTIVE(all_to_all, gda_all_to_all, data->type)
COLLECTIVE(gather, with_root, data->type, data->peer, TO_ROOT)
COLLECTIVE(scatter, with_root, data->type, data->peer, FROM_ROOT)

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(all_reduce, send, recv, .op = (gda_op)op);
}

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(reduce, send, recv, .op = (gda_op)op, .peer = root);
}

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(reduce_scatter, send, recv, .op = (gda_op)op);
}

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(broadcast, send, recv, .peer = root);
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return ISSUE(broadcast, data, data, .peer = root);
}

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(all_gather, send, recv);
}

ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(all_to_all, send, recv);
}

ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(gather, send, recv, .peer = root);
}

ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(scatter, send, recv, .peer = root);
}

enum stream_phase {
    BEFORE_KERNEL,
    AFTER_KERNEL,
};

/* One kernel runs them all, on the first's stream. It waits for the other streams, and they for it.
 */
static ncclResult_t order_streams(const struct task *first, enum stream_phase phase)
{
    bool after = phase == AFTER_KERNEL;
    cudaStream_t main = first->data.stream, previous = main;

    for (const struct task *task = first; task && first->comm->device >= 0;
         task = task->next_transfer) {
        cudaStream_t other = task->data.stream;
        if (other != main && other != previous)
            GDA_TRY(cuda_stream_wait(task->call, first->comm->device, after ? other : main,
                                     after ? main : other));
        previous = other;
    }
    return ncclSuccess;
}

static ncclResult_t run_transfers(struct task *first)
{
    size_t count = 1;

    for (const struct task *task = first->next_transfer; task; task = task->next_transfer)
        count++;
    GDA_TRY(order_streams(first, BEFORE_KERNEL));
    gda_transfer *list = malloc(count * sizeof *list), *next = list;
    if (!list)
        return FAIL(ncclSystemError, first->call, "out of host memory");
    for (const struct task *task = first; task; task = task->next_transfer) {
        const struct data_call *data = &task->data;
        *next++ = (gda_transfer){data->recv, data->count, data->type, data->peer, data->receives};
    }
    /* NCCL leaves an overlap undefined but takes it, and nccl-tests times one. */
    gda_status status =
        gda_private_send_recv_overlapping(list, count, first->comm->inner, first->data.stream);
    free(list);
    GDA_TRY(result_of(count > 1 ? "ncclGroupEnd" : first->call, status));
    return order_streams(first, AFTER_KERNEL);
}

const struct task_kind transfers = {.run = run_transfers, .launches = true};

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(transfers, .recv = (void *)send, .peer = peer);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return ISSUE(transfers, .recv = recv, .peer = peer, .receives = true);
}

static ncclResult_t run_create_op(struct task *task)
{
    return result_of(task->call, gda_op_create_premul_sum(task->comm->inner, task->premul.scalar,
                                                          task->premul.type, task->premul.where,
                                                          &task->premul.op));
}

static ncclResult_t run_destroy_op(struct task *task)
{
    return result_of(task->call, gda_op_destroy(task->comm->inner, task->premul.op));
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t where, ncclComm_t comm)
{
    static const struct task_kind kind = {.run = run_create_op};
    struct task task = {__func__, &kind, comm,
                        .premul = {scalar, (gda_type)type, (gda_scalar)where, GDA_SUM}};

    GDA_TRY(comm_check(__func__, comm));
    if (!op)
        return FAIL(ncclInvalidArgument, __func__, "op is NULL");
    GDA_TRY(task_perform(&task));
    *op = (ncclRedOp_t)task.premul.op;
    return ncclSuccess;
}

/* In a group it takes its turn, after the collectives that use the operation. */
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    static const struct task_kind kind = {.run = run_destroy_op, .launches = true};

    if (!comm)
        return group_record(FAIL(ncclInvalidArgument, __func__, "comm is NULL"));
    return submit(&(struct task){__func__, &kind, comm, .premul.op = (gda_op)op});
}

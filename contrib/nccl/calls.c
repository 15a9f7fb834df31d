/* The calls that move data: checks their arguments, and makes tasks of them. */
#include "contrib/nccl/settings.h"
#include "contrib/nccl/task.h"

_Static_assert((gda_type)ncclFloat8e5m2 == GDA_FLOAT8_E5M2 && (gda_op)ncclAvg == GDA_AVG &&
                   (gda_scalar)ncclScalarHostImmediate == GDA_SCALAR_IMMEDIATE,
               "gdactl has NCCL's numbers");

/* Comes before any GPU call, which could wait behind the kernel that holds the stream. */
static ncclResult_t check_health(const char *call, struct ncclComm *comm)
{
    gda_comm *inner = comm_borrow(comm);
    ncclResult_t result = inner ? result_of(call, gda_comm_status(inner)) : ncclSuccess;

    comm_give_back(comm);
    return result;
}

/* What can be refused before a group starts. The dataplane checks the rest. */
static ncclResult_t check(const char *call, struct ncclComm *comm,
                          const struct gda_collective *data)
{
    GDA_TRY(comm_check(call, comm));
    GDA_TRY(check_health(call, comm));
    if ((unsigned)data->type >= ncclNumTypes)
        return FAIL(ncclInvalidArgument, call, "%d is not an ncclDataType_t", (int)data->type);
    if (data->root < 0 || data->root >= comm->size)
        return FAIL(ncclInvalidArgument, call, "there is no rank %d in a communicator of %d",
                    data->root, comm->size);
    if (data->count > SIZE_MAX / 16 / (size_t)comm->size)
        return FAIL(ncclInvalidArgument, call, "%zu elements do not fit in memory", data->count);
    if (comm->device >= 0 || !data->count)
        return ncclSuccess;
    GDA_TRY(gpu_refuse_pointer(call, data->send));
    return gpu_refuse_pointer(call, data->recv);
}

static ncclResult_t issue(struct task *task, const ncclCollConfig_t *config)
{
    struct gda_collective *data = &task->data;

    GDA_TRY(group_record(check(task->call, task->comm, data)));
    GDA_TRY(group_record(settings_of_collective(task->call, config, &task->launch_event)));
    task->stream = task->stream ? task->stream : GDA_LEGACY_STREAM;
    /* An empty collective meets no peer, but an empty send still meets its receive. */
    if (!data->count && task->kind != &transfers)
        return group_record(task_record_launch(task));
    /* Ranks need agree only on the bytes of a copy. */
    if (data->func != GDA_FUNC_ALL_REDUCE && data->func != GDA_FUNC_REDUCE &&
        data->func != GDA_FUNC_REDUCE_SCATTER) {
        data->count *= GDA_SIZE_OF(data->type);
        data->type = GDA_UINT8;
    }
    data->type = gpu_type_of(task->comm->device, data->type);
    return submit(task);
}

/* For the NCCL calls below, whose parameters have these names. */
#define ISSUE(kind, config, ...)                                                                   \
    issue(&(struct task){__func__, &(kind), comm, stream,                                          \
                         .data = {__VA_ARGS__, .count = count, .type = (gda_type)type}},           \
          config)

/* Defines a collective and its Config form. MIDDLE is its parameters from `type` to `comm`. */
#define COLLECTIVE(name, kind, MIDDLE, ...)                                                        \
    ncclResult_t name(const void *send, void *recv, size_t count, MIDDLE, cudaStream_t stream)     \
    {                                                                                              \
        return ISSUE(kind, NULL, __VA_ARGS__, .send = send, .recv = recv);                         \
    }                                                                                              \
    ncclResult_t name##Config(const void *send, void *recv, size_t count, MIDDLE,                  \
                              cudaStream_t stream, const ncclCollConfig_t *config)                 \
    {                                                                                              \
        return ISSUE(kind, config, __VA_ARGS__, .send = send, .recv = recv);                       \
    }
#define PLAIN ncclDataType_t type, ncclComm_t comm
#define WITH_OP ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm
#define WITH_ROOT ncclDataType_t type, int root, ncclComm_t comm
#define WITH_BOTH ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm

COLLECTIVE(ncclAllReduce, collectives, WITH_OP, GDA_FUNC_ALL_REDUCE, .op = (gda_op)op)
COLLECTIVE(ncclReduce, collectives, WITH_BOTH, GDA_FUNC_REDUCE, .op = (gda_op)op, .root = root)
COLLECTIVE(ncclReduceScatter, collectives, WITH_OP, GDA_FUNC_REDUCE_SCATTER, .op = (gda_op)op)
COLLECTIVE(ncclBroadcast, collectives, WITH_ROOT, GDA_FUNC_BROADCAST, .root = root)
COLLECTIVE(ncclAllGather, collectives, PLAIN, GDA_FUNC_ALL_GATHER)
COLLECTIVE(ncclAlltoAll, collectives, PLAIN, GDA_FUNC_ALL_TO_ALL)
COLLECTIVE(ncclGather, with_root, WITH_ROOT, GDA_FUNC_SEND, .root = root)
COLLECTIVE(ncclScatter, with_root, WITH_ROOT, GDA_FUNC_RECV, .root = root)

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return ISSUE(collectives, NULL, GDA_FUNC_BROADCAST, data, data, .root = root);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return ISSUE(transfers, NULL, GDA_FUNC_SEND, .send = send, .root = peer);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return ISSUE(transfers, NULL, GDA_FUNC_RECV, .recv = recv, .root = peer);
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
    if ((unsigned)type >= ncclNumTypes)
        return FAIL(ncclInvalidArgument, __func__, "%d is not an ncclDataType_t", (int)type);
    if (comm->device < 0)
        GDA_TRY(gpu_refuse_pointer(__func__, scalar));
    task.premul.type = gpu_type_of(comm->device, task.premul.type);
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

/* Queries on a communicator, which any thread may make at any time. */
#include "contrib/nccl/task.h"

static ncclResult_t check(const char *call, const struct ncclComm *comm, const void *answer)
{
    return comm && answer ? ncclSuccess : FAIL(ncclInvalidArgument, call, "an argument is NULL");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    GDA_TRY(check(__func__, comm, state));
    pthread_mutex_lock(&comm->lock);
    *state = comm->inner ? result_of(__func__, gda_comm_status(comm->inner)) : comm->state;
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size)
{
    GDA_TRY(check(__func__, comm, size));
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    GDA_TRY(check(__func__, comm, rank));
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    GDA_TRY(check(__func__, comm, device));
    *device = comm->device;
    return ncclSuccess;
}

gda_comm *gda_nccl_comm(ncclComm_t comm)
{
    if (!comm)
        return NULL;
    pthread_mutex_lock(&comm->lock);
    gda_comm *inner = comm->inner;
    pthread_mutex_unlock(&comm->lock);
    return inner;
}

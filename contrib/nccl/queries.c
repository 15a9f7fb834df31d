/* Queries on a communicator, which any thread may make at any time. */
#include <string.h>
#include <sys/param.h>

#include "contrib/nccl/task.h"

static ncclResult_t check(const char *call, const struct ncclComm *comm, const void *answer)
{
    return comm && answer ? ncclSuccess : FAIL(ncclInvalidArgument, call, "an argument is NULL");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    GDA_TRY(check(__func__, comm, state));
    pthread_mutex_lock(&comm->lock);
    /* To revoke is to deal with any failure, and is none itself. */
    bool may_fail = comm->inner && !(comm->marks & COMM_REVOKED);
    *state = may_fail ? result_of(__func__, gda_comm_status(comm->inner)) : comm->state;
    if (may_fail && *state == ncclSuccess)
        comm_warn_of_fallbacks(comm, comm->inner);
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

/* The caller's struct is longer or shorter if its header is of another version. */
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties)
{
    GDA_TRY(check(__func__, comm, properties));
    GDA_TRY(comm_check_for(__func__, comm, COMM_ANY_MARKS));
    if (properties->magic != NCCL_API_MAGIC)
        return FAIL(ncclInvalidUsage, __func__,
                    "properties did not come from NCCL_COMM_PROPERTIES_INITIALIZER");
    ncclCommProperties_t found = {
        .size = properties->size,
        .magic = properties->magic,
        .version = properties->version,
        .rank = comm->rank,
        .nRanks = comm->size,
        .cudaDev = comm->device,
        .nvmlDev = -1,
        .nLsaTeams = gda_private_shape(gda_nccl_comm(comm)).teams,
        .commHash = comm->hash,
    };
    memset(properties, 0, found.size);
    memcpy(properties, &found, MIN(found.size, sizeof found));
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

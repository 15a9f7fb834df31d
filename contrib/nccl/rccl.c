/* The calls that AMD's library has beyond NVIDIA's. */
#include <rccl/rccl.h>

#include "contrib/nccl/task.h"

ncclResult_t ncclAllToAll(const void *send, void *recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    return ncclAlltoAll(send, recv, count, type, comm, stream);
}

ncclResult_t ncclAllToAllv(const void *send, const size_t *send_counts, const size_t *send_offsets,
                           void *recv, const size_t *recv_counts, const size_t *recv_offsets,
                           ncclDataType_t type, ncclComm_t comm, cudaStream_t stream)
{
    size_t bytes = GDA_SIZE_OF((gda_type)type);

    GDA_TRY(group_record(comm_check(__func__, comm)));
    if (!send_counts || !send_offsets || !recv_counts || !recv_offsets)
        return group_record(FAIL(ncclInvalidArgument, __func__, "an array is NULL"));
    /* The group keeps the first error. */
    ncclGroupStart();
    for (int peer = 0; peer < comm->size; peer++) {
        if (send_counts[peer])
            ncclSend((const char *)send + send_offsets[peer] * bytes, send_counts[peer], type, peer,
                     comm, stream);
        if (recv_counts[peer])
            ncclRecv((char *)recv + recv_offsets[peer] * bytes, recv_counts[peer], type, peer, comm,
                     stream);
    }
    return ncclGroupEnd();
}

REFUSE(ncclAllReduceWithBias)

/* RCCL's C interface, as far as gdactl provides it: NCCL's on HIP's streams, and two more calls. */
#pragma once

#include "../nccl.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

ncclResult_t ncclAllToAll(const void *send, void *recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);
/* The arrays are in host memory, have an entry for each rank, and count elements. */
ncclResult_t ncclAllToAllv(const void *send, const size_t *send_counts, const size_t *send_offsets,
                           void *recv, const size_t *recv_counts, const size_t *recv_offsets,
                           ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

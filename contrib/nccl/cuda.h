/* What NCCL's calls need from CUDA itself. The driver is loaded when first needed, if it exists. */
#ifndef NCCL_CUDA_H
#define NCCL_CUDA_H

#include "contrib/nccl/report.h"

#define LEGACY_STREAM ((cudaStream_t)1)
#define THREAD_STREAM ((cudaStream_t)2)

/* False where CUDA finds no GPU, or GDA_MEMORY is "host". */
bool cuda_in_use(void);

/* The calling thread's device, which is 0 until it chooses one. */
int cuda_device(void);

/* On the calling thread's device. */
ncclResult_t cuda_alloc(const char *call, size_t bytes, void **pointer);
ncclResult_t cuda_free(const char *call, void *pointer);

/* Makes `waiter` wait for what `awaited` holds now. */
ncclResult_t cuda_stream_wait(const char *call, int device, cudaStream_t waiter,
                              cudaStream_t awaited);

#endif

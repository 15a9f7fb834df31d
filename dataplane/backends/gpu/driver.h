/* CUDA's driver calls, reached through the runtime so that nothing links to the driver. */
#pragma once

#include <cuda.h>

#include "dataplane/backends/gpu/runtime.h"

#define EACH_DRIVER_CALL(X)                                                                        \
    X(cuGetErrorString)                                                                            \
    X(cuStreamBatchMemOp)                                                                          \
    X(cuMemcpy2DAsync)                                                                             \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuCtxSetLimit)                                                                               \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuPointerGetAttribute)                                                                       \
    X(cuPointerGetAttributes)                                                                      \
    X(cuPointerSetAttribute)                                                                       \
    X(cuMemGetAddressRange)                                                                        \
    X(cuMemGetHandleForAddressRange)                                                               \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemCreate)                                                                                 \
    X(cuMemRetainAllocationHandle)                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)                                                                            \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)

struct gpu_driver {
#define DECLARE(name) __typeof__(name) *(name);
    EACH_DRIVER_CALL(DECLARE)
    DECLARE(cuCtxGetDevResource) /* NULL before CUDA 12.4 */
};

const struct gpu_driver *gpu_driver(void);
gda_status gpu_driver_status(CUresult result, const char *call);

#define DRIVER(name, ...) gpu_driver_status(gpu_driver()->name(__VA_ARGS__), #name)

/* vmm.c */
/* What the sizes of the device's virtual memory are multiples of, or 0 if it has none to share. */
size_t gpu_granularity(void);
/* Maps new memory, which is not zeroed, at addresses that are reserved. */
gda_status gpu_back(char *start, size_t bytes);

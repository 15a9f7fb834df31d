/* The part of HIP's runtime that the back end calls, made of CUDA's, with AMD's own header. It lets
 * that back end drive a real GPU. It shows nothing of ROCm's answers, or of AMD's kernels. */
#include <string.h>

#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>

/* Both have a dim3 and the vector types. */
#define __VECTOR_TYPES_H__ /* NOLINT(bugprone-reserved-identifier,cert-dcl*) */
#include <cuda.h>
#include <cuda_runtime_api.h>

#define SAME(name) _Static_assert((long)hip##name == (long)cuda##name, #name " differs")
SAME(ErrorInsufficientDriver);
SAME(ErrorMemoryAllocation);
SAME(ErrorNoDevice);
SAME(ErrorNotReady);
SAME(ErrorPeerAccessAlreadyEnabled);
SAME(EventDisableTiming);
SAME(HostRegisterIoMemory);
SAME(HostRegisterMapped);
SAME(HostRegisterPortable);
SAME(MemcpyDefault);
SAME(StreamCaptureModeRelaxed);
SAME(StreamCaptureModeThreadLocal);
SAME(StreamCaptureStatusActive);
SAME(StreamNonBlocking);

#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#define cudaGraphRemoveDependencies cudaGraphRemoveDependencies_v2
#endif

/* Handles are pointers in both, and `V` lets one pass for the other. */
#define V (void *)
#define FORWARD(name, parameters, ...)                                                             \
    hipError_t hip##name parameters                                                                \
    {                                                                                              \
        return (hipError_t)cuda##name(__VA_ARGS__);                                                \
    }

FORWARD(GetLastError, (void), )
FORWARD(GetDeviceCount, (int *count), count)
FORWARD(GetDevice, (int *device), device)
FORWARD(SetDevice, (int device), device)
FORWARD(DeviceSynchronize, (void), )
FORWARD(DeviceGetPCIBusId, (char *text, int size, int device), text, size, device)
FORWARD(DeviceGetByPCIBusId, (int *device, const char *text), device, text)
FORWARD(DeviceEnablePeerAccess, (int peer, unsigned flags), peer, flags)
FORWARD(Malloc, (void **base, size_t bytes), base, bytes)
FORWARD(Free, (void *base), base)
FORWARD(HostRegister, (void *base, size_t bytes, unsigned flags), base, bytes, flags)
FORWARD(HostGetDevicePointer, (void **found, void *base, unsigned flags), found, base, flags)
FORWARD(HostUnregister, (void *base), base)
FORWARD(IpcGetMemHandle, (hipIpcMemHandle_t * handle, void *base), V handle, base)
FORWARD(IpcCloseMemHandle, (void *base), base)
FORWARD(MemPoolSetAccess, (hipMemPool_t pool, const hipMemAccessDesc *list, size_t count), V pool,
        V list, count)
FORWARD(MemcpyAsync, (void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t on),
        to, from, bytes, (enum cudaMemcpyKind)kind, V on)
FORWARD(MemsetAsync, (void *to, int value, size_t bytes, hipStream_t on), to, value, bytes, V on)
FORWARD(StreamCreateWithFlags, (hipStream_t * stream, unsigned flags), V stream, flags)
FORWARD(StreamDestroy, (hipStream_t stream), V stream)
FORWARD(StreamSynchronize, (hipStream_t stream), V stream)
FORWARD(StreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags), V stream, V event,
        flags)
FORWARD(EventCreateWithFlags, (hipEvent_t * event, unsigned flags), V event, flags)
FORWARD(EventDestroy, (hipEvent_t event), V event)
FORWARD(EventRecord, (hipEvent_t event, hipStream_t stream), V event, V stream)
FORWARD(EventQuery, (hipEvent_t event), V event)
FORWARD(EventSynchronize, (hipEvent_t event), V event)
FORWARD(LaunchKernel,
        (const void *kernel, dim3 grid, dim3 block, void **args, size_t shared, hipStream_t on),
        kernel, grid, block, args, shared, V on)
FORWARD(OccupancyMaxActiveBlocksPerMultiprocessor,
        (int *blocks, const void *kernel, int lanes, size_t shared), blocks, kernel, lanes, shared)
FORWARD(ThreadExchangeStreamCaptureMode, (hipStreamCaptureMode * mode), V mode)
FORWARD(StreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), V stream,
        (enum cudaStreamCaptureMode)mode)
FORWARD(StreamUpdateCaptureDependencies,
        (hipStream_t stream, hipGraphNode_t *nodes, size_t count, unsigned flags), V stream,
        V nodes, NULL, count, flags)
FORWARD(GraphAddEventWaitNode,
        (hipGraphNode_t * node, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
         hipEvent_t event),
        V node, V graph, V after, count, V event)
FORWARD(GraphAddEventRecordNode,
        (hipGraphNode_t * node, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
         hipEvent_t event),
        V node, V graph, V after, count, V event)
FORWARD(GraphAddDependencies,
        (hipGraph_t graph, const hipGraphNode_t *from, const hipGraphNode_t *to, size_t count),
        V graph, V from, V to, NULL, count)
FORWARD(GraphRemoveDependencies,
        (hipGraph_t graph, const hipGraphNode_t *from, const hipGraphNode_t *to, size_t count),
        V graph, V from, V to, NULL, count)
FORWARD(GraphLaunch, (hipGraphExec_t graph, hipStream_t stream), V graph, V stream)
FORWARD(GraphDestroy, (hipGraph_t graph), V graph)
FORWARD(GraphExecDestroy, (hipGraphExec_t graph), V graph)

const char *hipGetErrorString(hipError_t error)
{
    return cudaGetErrorString((cudaError_t)error);
}

/* Before ROCm 6, the back end does not ask how memory was allocated. */
hipError_t hipRuntimeGetVersion(int *version)
{
    *version = 50700000;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device)
{
    struct cudaDeviceProp found = {0};
    cudaError_t error = cudaGetDeviceProperties(&found, device);

    *properties = (hipDeviceProp_t){.totalGlobalMem = found.totalGlobalMem,
                                    .multiProcessorCount = found.multiProcessorCount};
    strcpy(properties->name, "HIP over CUDA");
    return (hipError_t)error;
}

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t *type, uint32_t *hops)
{
    (void)device, (void)peer;
    *type = *hops = 0;
    return hipErrorNotSupported;
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device)
{
    struct cudaDeviceProp found = {0};
    cudaError_t error = cudaGetDeviceProperties(&found, device);

    memcpy(uuid, &found.uuid, sizeof *uuid);
    return (hipError_t)error;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t which, int device)
{
    if (which != hipDeviceAttributeMultiprocessorCount)
        return hipErrorInvalidValue;
    return (hipError_t)cudaDeviceGetAttribute(value, cudaDevAttrMultiProcessorCount, device);
}

hipError_t hipDeviceGetP2PAttribute(int *value, hipDeviceP2PAttr which, int from, int to)
{
    if (which != hipDevP2PAttrNativeAtomicSupported)
        return hipErrorInvalidValue;
    return (hipError_t)cudaDeviceGetP2PAttribute(value, cudaDevP2PAttrNativeAtomicSupported, from,
                                                 to);
}

/* CUDA would wait for running kernels to grow the stacks at a launch. */
hipError_t hipFuncGetAttributes(struct hipFuncAttributes *attributes, const void *kernel)
{
    struct cudaFuncAttributes found = {0};
    size_t limit = 0;
    cudaError_t error = cudaFuncGetAttributes(&found, kernel);

    *attributes = (struct hipFuncAttributes){.localSizeBytes = found.localSizeBytes};
    if (!error)
        error = cudaDeviceGetLimit(&limit, cudaLimitStackSize);
    if (!error && limit < found.localSizeBytes)
        error = cudaDeviceSetLimit(cudaLimitStackSize, found.localSizeBytes);
    return (hipError_t)error;
}

hipError_t hipExtMallocWithFlags(void **base, size_t bytes, unsigned flags)
{
    return flags == hipDeviceMallocFinegrained ? hipMalloc(base, bytes) : hipErrorInvalidValue;
}

hipError_t hipIpcOpenMemHandle(void **base, hipIpcMemHandle_t handle, unsigned flags)
{
    cudaIpcMemHandle_t same;

    (void)flags;
    memcpy(&same, &handle, sizeof same);
    return (hipError_t)cudaIpcOpenMemHandle(base, same, cudaIpcMemLazyEnablePeerAccess);
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer)
{
    struct cudaPointerAttributes found = {0};
    cudaError_t error = cudaPointerGetAttributes(&found, pointer);
    hipMemoryType type =
        found.type == cudaMemoryTypeDevice ? hipMemoryTypeDevice : hipMemoryTypeHost;

    *attributes = (hipPointerAttribute_t){type, found.device, .devicePointer = found.devicePointer};
    return found.type == cudaMemoryTypeUnregistered ? hipErrorInvalidValue : (hipError_t)error;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *bytes, hipDeviceptr_t pointer)
{
    __typeof__(cuMemGetAddressRange) *call = NULL;

    cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", V & call, 12000, 0, NULL);
    return call ? (hipError_t)call(V base, bytes, (CUdeviceptr)pointer) : hipErrorNotSupported;
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *state,
                                      unsigned long long *id, hipGraph_t *graph,
                                      const hipGraphNode_t **leaves, size_t *count)
{
    const cudaGraphEdgeData *edges;
    return (hipError_t)cudaStreamGetCaptureInfo(V stream, V state, id, V graph, V leaves, &edges,
                                                count);
}

static _Thread_local hipStream_t last_captured;

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph)
{
    last_captured = stream;
    return (hipError_t)cudaStreamEndCapture(V stream, V graph);
}

/* CUDA could wait for running kernels to upload the graph at its first launch. */
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *made, hipGraph_t graph,
                                        unsigned long long flags)
{
    cudaError_t error = cudaGraphInstantiateWithFlags(V made, V graph, flags);
    return (hipError_t)(error ? error : cudaGraphUpload(V * made, V last_captured));
}

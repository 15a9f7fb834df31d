/* The calls that only CUDA has, or names differently. The driver is reached through the runtime. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include <cuda.h>

#include "dataplane/backends/gpu/runtime.h"
#include "devkernels/launch/kernels.h"

#define EACH_DRIVER_CALL(X)                                                                        \
    X(cuGetErrorString)                                                                            \
    X(cuStreamBatchMemOp)                                                                          \
    X(cuCtxGetCurrent)                                                                             \
    X(cuPointerGetAttribute)                                                                       \
    X(cuMemGetAddressRange)                                                                        \
    X(cuMemGetHandleForAddressRange)                                                               \
    X(cuMemRetainAllocationHandle)                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)                                                                            \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)

static struct driver {
#define DECLARE(name) __typeof__(name) *(name);
    EACH_DRIVER_CALL(DECLARE)
} calls;

/* A driver that this runtime accepts has them all. */
static void find_calls(void)
{
#define FIND(name) cudaGetDriverEntryPointByVersion(#name, (void **)&calls.name, 12000, 0, NULL);
    EACH_DRIVER_CALL(FIND)
}

static struct driver *driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_calls);
    return &calls;
}

static gda_status driver_status(CUresult result, const char *call)
{
    const char *why = "unknown error";

    if (result == CUDA_SUCCESS)
        return GDA_OK;
    driver()->cuGetErrorString(result, &why);
    return gda_fail(GDA_ERR_SYSTEM, "%s: %s", call, why);
}

#define DRIVER(name, ...) driver_status(driver()->name(__VA_ARGS__), #name)

bool gpu_thread_has_device(void)
{
    CUcontext context = NULL;
    return driver()->cuCtxGetCurrent(&context) == CUDA_SUCCESS && context;
}

gda_status gpu_query_more(int device, const gpu_properties *properties, gda_gpu_info *info)
{
    int mps = 0;

    memcpy(info->uuid, &properties->uuid, sizeof info->uuid);
    GPU_TRY(DeviceGetAttribute, &mps, cudaDevAttrMpsEnabled, device);
    info->concurrent_processes = mps;
    return GDA_OK;
}

gda_status gpu_alloc_coherent(void **base, size_t bytes)
{
    return GPU_CALL(Malloc, base, bytes);
}

int gpu_device_of(const void *pointer)
{
    struct cudaPointerAttributes found;

    if (GPU_CALL(PointerGetAttributes, &found, pointer) != GDA_OK ||
        found.type == cudaMemoryTypeUnregistered)
        return GPU_NONE;
    return found.type == cudaMemoryTypeDevice ? found.device : GPU_PINNED;
}

gda_status gpu_allocation_of(const void *pointer, char **base, size_t *bytes)
{
    CUdeviceptr start = 0;

    GDA_TRY(DRIVER(cuMemGetAddressRange, &start, bytes, (CUdeviceptr)pointer));
    *base = (char *)start;
    return GDA_OK;
}

gda_status gpu_export_dmabuf(const char *base, size_t bytes, int *fd, uint64_t *offset)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);

    *offset = (uintptr_t)base % page;
    return DRIVER(cuMemGetHandleForAddressRange, fd, (CUdeviceptr)(base - *offset),
                  (*offset + bytes + page - 1) / page * page, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                  0);
}

/* -1 where it cannot be told. */
static int attribute(enum cudaDeviceAttr which)
{
    int device = 0, value = -1;

    if (GPU_CALL(GetDevice, &device) == GDA_OK)
        (void)GPU_CALL(DeviceGetAttribute, &value, which, device);
    return value;
}

/* Before Hopper the ordering does not hold for a kernel that is already running. A GPU with a link
 * of its own to the CPU may read a completion there while the data is still in a PCIe switch. */
bool gpu_orders_nic_writes(void)
{
    return attribute(cudaDevAttrComputeCapabilityMajor) >= 9 &&
           attribute(cudaDevAttrGPUDirectRDMAWritesOrdering) >=
               cudaGPUDirectRDMAWritesOrderingOwner &&
           attribute(cudaDevAttrHostNativeAtomicSupported) == 0;
}

uint64_t gpu_stream_id(gpu_stream stream)
{
    unsigned long long id;
    return GPU_CALL(StreamGetId, stream, &id) == GDA_OK ? id + 1 : 0;
}

bool gpu_has_sync_domains(void)
{
    return attribute(cudaDevAttrMemSyncDomainCount) > 1;
}

gda_status gpu_launch(const struct gpu_launch *launch)
{
    void *parameters[] = {(void *)launch->args};
    cudaLaunchAttribute domain = {.id = cudaLaunchAttributeMemSyncDomain,
                                  .val.memSyncDomain = cudaLaunchMemSyncDomainRemote};
    cudaLaunchConfig_t config = {.gridDim = {launch->blocks, 1, 1},
                                 .blockDim = {launch->lanes, 1, 1},
                                 .dynamicSmemBytes = gda_kernel_smem(launch->kernel),
                                 .stream = launch->stream,
                                 .attrs = &domain,
                                 .numAttrs = launch->remote_domain};

    return GPU_CALL(LaunchKernelExC, &config, gda_kernel_at(launch->kernel), parameters);
}

bool gpu_is_vmm(const void *pointer)
{
    CUmemGenericAllocationHandle handle;
    unsigned plain = 0;

    /* Asked first, since compute-sanitizer reports a call that fails as the program's error. */
    driver()->cuPointerGetAttribute(&plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                    (CUdeviceptr)pointer);
    if (plain || driver()->cuMemRetainAllocationHandle(&handle, (void *)pointer) != CUDA_SUCCESS)
        return false;
    driver()->cuMemRelease(handle);
    return true;
}

gda_status gpu_export_piece(const struct gda_block *block, const struct gda_ipc_handle *ipc,
                            struct gda_piece *piece, int *fd)
{
    char *start = block->base - ipc->skip + piece->offset;
    CUmemGenericAllocationHandle handle;
    size_t bytes = 0;

    GDA_TRY(gpu_allocation_of(start, &start, &bytes));
    piece->bytes = bytes;
    GDA_TRY(DRIVER(cuMemRetainAllocationHandle, &handle, start));
    gda_status status = DRIVER(cuMemExportToShareableHandle, fd, handle,
                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    driver()->cuMemRelease(handle);
    if (status != GDA_OK)
        return gda_fail(GDA_ERR_UNSUPPORTED,
                        "%s; create the memory with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
                        gda_last_error());
    return GDA_OK;
}

gda_status gpu_reserve(size_t bytes, char **start)
{
    CUdeviceptr reserved = 0;

    GDA_TRY(DRIVER(cuMemAddressReserve, &reserved, bytes, 0, 0, 0));
    *start = (char *)reserved;
    return GDA_OK;
}

gda_status gpu_grant(char *start, size_t bytes)
{
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

    GPU_TRY(GetDevice, &access.location.id);
    return DRIVER(cuMemSetAccess, (CUdeviceptr)start, bytes, &access, 1);
}

gda_status gpu_map_piece(char *start, struct gda_piece piece, int fd)
{
    CUmemGenericAllocationHandle handle;

    GDA_TRY(DRIVER(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    gda_status status =
        DRIVER(cuMemMap, (CUdeviceptr)(start + piece.offset), piece.bytes, 0, handle, 0);
    driver()->cuMemRelease(handle);
    return status == GDA_OK ? gpu_grant(start + piece.offset, piece.bytes) : status;
}

/* Pieces are mapped in order, so after a failure the ones that exist come first. */
void gpu_unreserve(char *start, size_t bytes)
{
    size_t size = 0;

    for (size_t at = 0; at < bytes; at += size) {
        CUdeviceptr piece = (CUdeviceptr)(start + at);
        if (driver()->cuMemGetAddressRange(NULL, &size, piece) != CUDA_SUCCESS ||
            driver()->cuMemUnmap(piece, size) != CUDA_SUCCESS)
            break;
    }
    driver()->cuMemAddressFree((CUdeviceptr)start, bytes);
}

gda_status gpu_stream_store(const struct gda_store *stores, unsigned count, void *stream)
{
    CUstreamBatchMemOpParams all[64];

    memset(all, 0, count * sizeof *all);
    for (unsigned i = 0; i < count; i++) {
        all[i].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
        all[i].writeValue.address = (CUdeviceptr)stores[i].word;
        all[i].writeValue.value64 = stores[i].value;
    }
    return DRIVER(cuStreamBatchMemOp, stream, count, all, 0);
}

/* CUDA 13 gave the plain names to the calls that know of edge data. */
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#define cudaGraphRemoveDependencies cudaGraphRemoveDependencies_v2
#endif

gda_status gpu_capture_of(gpu_stream stream, struct gpu_capture *capture)
{
    enum cudaStreamCaptureStatus state;
    const cudaGraphEdgeData *edges;

    *capture = (struct gpu_capture){0};
    GPU_TRY(StreamGetCaptureInfo, stream, &state, &capture->id, &capture->graph, &capture->leaves,
            &edges, &capture->count);
    capture->active = state == cudaStreamCaptureStatusActive;
    return GDA_OK;
}

gda_status gpu_capture_follow(gpu_stream stream, gpu_node node)
{
    return GPU_CALL(StreamUpdateCaptureDependencies, stream, &node, NULL, 1,
                    cudaStreamAddCaptureDependencies);
}

gda_status gpu_graph_reparent(gpu_graph graph, gpu_node node, gpu_node before, gpu_node after)
{
    GPU_TRY(GraphRemoveDependencies, graph, &before, &node, NULL, 1);
    return GPU_CALL(GraphAddDependencies, graph, &after, &node, NULL, 1);
}

/* The model of CUDA's driver calls. An allocation handle is a descriptor. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "dataplane/backends/gpu/driver.h"
#include "tests/dataplane/runtime/model.h"
#include "tests/nic/model.h"

#define WHOLE(number) ((number) % MODEL_GRANULARITY == 0)

static int copy_of(CUmemGenericAllocationHandle handle)
{
    int fd = fcntl((int)handle, F_DUPFD_CLOEXEC, 0);

    REQUIRE(fd >= 0);
    return fd;
}

CUresult cuGetErrorString(CUresult result, const char **text)
{
    *text = cudaGetErrorString((cudaError_t)result);
    return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *all,
                            unsigned flags)
{
    (void)flags;
    for (unsigned i = 0; i < count; i++)
        cudaMemcpyAsync((void *)all[i].writeValue.address, &all[i].writeValue.value64, 8,
                        cudaMemcpyDefault, stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = (CUcontext)&model_device;
    return CUDA_SUCCESS;
}

/* The model has no cuCtxCreate, so nothing reaches these four. */
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream)
{
    (void)copy, (void)stream;
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    (void)context;
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    (void)context;
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
    (void)limit, (void)value;
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
{
    (void)which, (void)device;
    *value = 1;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer)
{
    struct model_mapping found = model_find((void *)pointer);

    switch (which) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: *(unsigned long long *)value = found.id; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = found.device; break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *(void **)value = model_has("pool") && found.kind == MODEL_MALLOC ? found.base : NULL;
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(unsigned *)value = found.kind == MODEL_MALLOC;
        break;
    default:
        REQUIRE(which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        *(unsigned *)value = found.kind && found.kind != MODEL_PINNED ? CU_MEMORYTYPE_DEVICE : 0;
    }
    return found.kind ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values,
                                CUdeviceptr pointer)
{
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(values[i], which[i], pointer);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr pointer)
{
    struct model_mapping found = model_find((void *)pointer);

    if (base)
        *base = (CUdeviceptr)found.base;
    *bytes = found.bytes;
    return found.kind ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr pointer, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    struct nic_model_dmabuf record = {NIC_MODEL_DMABUF, (char *)pointer,
                                      flags == CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE};
    int fd = *(int *)handle = model_create(bytes, 0);

    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && (pointer | bytes) % 4096 == 0);
    REQUIRE(write(fd, &record, sizeof record) == sizeof record);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr pointer)
{
    REQUIRE(value && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    REQUIRE(!model_captures()); /* the real one fails, and the capture with it */
    return model_find((void *)pointer).kind == MODEL_MALLOC ? CUDA_SUCCESS
                                                            : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource *resource, CUdevResourceType type)
{
    REQUIRE(context && type == CU_DEV_RESOURCE_TYPE_SM);
    resource->sm.smCount = model_has("green") ? 16 : 132;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags which)
{
    (void)properties, (void)which;
    *bytes = MODEL_GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    REQUIRE(WHOLE(bytes) && !flags && properties->allocFlags.gpuDirectRDMACapable);
    if (bytes >> 36)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = (unsigned)model_create(bytes, properties->location.id);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *pointer)
{
    struct model_mapping found = model_find(pointer);

    if (found.kind != MODEL_PIECE)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = (unsigned)copy_of((unsigned)found.fd);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    REQUIRE(close((int)handle) == 0);
    return CUDA_SUCCESS;
}

/* A fabric handle is the path of a descriptor, which stays open. */
CUresult cuMemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    REQUIRE(!flags);
    if (type != (model_has("fabric") ? CU_MEM_HANDLE_TYPE_FABRIC
                                     : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
        return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        snprintf(shared, sizeof(CUmemFabricHandle), "/proc/%d/fd/%d", getpid(), copy_of(handle));
    else
        *(int *)shared = copy_of(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type)
{
    REQUIRE((type == CU_MEM_HANDLE_TYPE_FABRIC) == model_has("fabric"));
    int fd = model_has("fabric") ? open(shared, O_RDWR | O_CLOEXEC) : copy_of((uintptr_t)shared);
    *handle = (unsigned)fd;
    return fd >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags)
{
    REQUIRE(WHOLE(bytes) && !alignment && !wanted && !flags);
    void *made = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *start = (CUdeviceptr)made;
    return made == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes)
{
    REQUIRE(WHOLE(bytes));
    for (size_t at = 0; at < bytes; at += MODEL_GRANULARITY)
        REQUIRE(!model_find((void *)(start + at)).kind);
    munmap((void *)start, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    REQUIRE(WHOLE(bytes) && !offset && !flags && !model_find((void *)start).kind);
    model_map((struct model_mapping){MODEL_PIECE, (char *)start, bytes, .fd = copy_of(handle)},
              PROT_NONE);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes)
{
    REQUIRE(model_find((void *)start).bytes == bytes);
    model_unmap((void *)start, MODEL_PIECE);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    struct model_mapping found = model_find((void *)start);

    REQUIRE(WHOLE(bytes) && count == 1 && found.base == (char *)start);
    if (!model_reaches(access->location.id, found.device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    REQUIRE(mprotect((void *)start, bytes, PROT_READ | PROT_WRITE) == 0);
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **call, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result)
{
    (void)version, (void)flags, (void)result;
#define GIVE(known)                                                                                \
    if (strcmp(name, #known) == 0)                                                                 \
        *(void (**)(void))call = (void (*)(void))(known);
    EACH_DRIVER_CALL(GIVE)
    GIVE(cuCtxGetDevResource)
    return cudaSuccess;
}

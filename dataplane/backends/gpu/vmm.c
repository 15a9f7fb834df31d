/* CUDA's virtual memory calls: makes, exports, maps and unmaps pieces of memory. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "dataplane/backends/gpu/driver.h"

static bool supports(int device, CUdevice_attribute feature)
{
    int value = 0;
    return gpu_driver()->cuDeviceGetAttribute(&value, feature, device) == CUDA_SUCCESS && value;
}

static CUmemAllocationProp shareable(int device)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        .allocFlags.gpuDirectRDMACapable =
            supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
}

size_t gpu_granularity(void)
{
    int device = gpu_current();
    size_t bytes = 0;

    if (!supports(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) ||
        !supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        return 0;
    CUmemAllocationProp properties = shareable(device);
    gpu_driver()->cuMemGetAllocationGranularity(&bytes, &properties,
                                                CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return bytes;
}

bool gpu_is_vmm(const void *pointer)
{
    CUmemGenericAllocationHandle handle;
    unsigned plain = 0;

    /* Asked first, since compute-sanitizer reports a call that fails as the program's error. */
    gpu_driver()->cuPointerGetAttribute(&plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                        (CUdeviceptr)pointer);
    if (plain || gpu_pool_of(pointer) ||
        gpu_driver()->cuMemRetainAllocationHandle(&handle, (void *)pointer) != CUDA_SUCCESS)
        return false;
    gpu_driver()->cuMemRelease(handle);
    return true;
}

gda_status gpu_reserve(size_t bytes, char **start)
{
    CUdeviceptr reserved = 0;

    GDA_TRY(DRIVER(cuMemAddressReserve, &reserved, bytes, 0, 0, 0));
    *start = (char *)reserved;
    return GDA_OK;
}

gda_status gpu_grant(char *start, size_t bytes, int device)
{
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

    return DRIVER(cuMemSetAccess, (CUdeviceptr)start, bytes, &access, 1);
}

/* The mapping then holds the only reference. */
static gda_status map_handle(char *start, size_t bytes, CUmemGenericAllocationHandle handle)
{
    gda_status status = DRIVER(cuMemMap, (CUdeviceptr)start, bytes, 0, handle, 0);

    gpu_driver()->cuMemRelease(handle);
    return status == GDA_OK ? gpu_grant(start, bytes, gpu_current()) : status;
}

gda_status gpu_back(char *start, size_t bytes)
{
    CUmemAllocationProp properties = shareable(gpu_current());
    CUmemGenericAllocationHandle handle;

    GDA_TRY(DRIVER(cuMemCreate, &handle, bytes, &properties, 0));
    return map_handle(start, bytes, handle);
}

/* Where IMEX runs, PyTorch makes memory that has only a fabric handle. That travels in a file. */
static gda_status export_fabric_handle(CUmemGenericAllocationHandle handle, int *fd)
{
    CUmemFabricHandle fabric = {0};

    if (gpu_driver()->cuMemExportToShareableHandle(&fabric, handle, CU_MEM_HANDLE_TYPE_FABRIC, 0))
        return gda_fail(GDA_ERR_UNSUPPORTED,
                        "%s; create the memory with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
                        gda_last_error());
    int file = memfd_create("gdactl-fabric-handle", MFD_CLOEXEC);
    if (file >= 0 && write(file, &fabric, sizeof fabric) == sizeof fabric) {
        *fd = file;
        return GDA_OK;
    }
    gda_status status =
        gda_fail(GDA_ERR_SYSTEM, "cannot make a file for a fabric handle: %s", strerror(errno));
    if (file >= 0)
        close(file);
    return status;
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
    if (status != GDA_OK)
        status = export_fabric_handle(handle, fd);
    gpu_driver()->cuMemRelease(handle);
    return status;
}

gda_status gpu_map_piece(char *start, struct gda_piece piece, int fd)
{
    CUmemGenericAllocationHandle handle;
    CUmemFabricHandle fabric;
    struct stat file;
    bool is_fabric = fstat(fd, &file) == 0 && file.st_size == sizeof fabric &&
                     pread(fd, &fabric, sizeof fabric, 0) == sizeof fabric;

    GDA_TRY(
        DRIVER(cuMemImportFromShareableHandle, &handle, is_fabric ? &fabric : (void *)(intptr_t)fd,
               is_fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    return map_handle(start + piece.offset, piece.bytes, handle);
}

/* Pieces are mapped in order, so after a failure the ones that exist come first. */
void gpu_discard(char *start, size_t bytes)
{
    size_t size = 0;

    for (size_t at = 0; at < bytes; at += size) {
        CUdeviceptr piece = (CUdeviceptr)(start + at);
        if (gpu_driver()->cuMemGetAddressRange(NULL, &size, piece) != CUDA_SUCCESS ||
            gpu_driver()->cuMemUnmap(piece, size) != CUDA_SUCCESS)
            break;
    }
}

void gpu_unreserve(char *start, size_t bytes)
{
    gpu_discard(start, bytes);
    gpu_driver()->cuMemAddressFree((CUdeviceptr)start, bytes);
}

/* Allocates GPU memory, and shares it with other GPUs and processes. */
#include <pthread.h>
#include <string.h>

#include "dataplane/backends/gpu/runtime.h"

/* One for the whole process: streams that outnumber the hardware's queues wait for each other. */
static gda_status side_stream(gpu_stream *stream)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static gpu_stream streams[GPU_MAX_DEVICES];
    gda_status status = GDA_OK;
    int device;

    GPU_TRY(GetDevice, &device);
    if (device >= GPU_MAX_DEVICES)
        return GDA_FAIL(GDA_ERR_UNSUPPORTED, "only the first %d GPUs can be used", GPU_MAX_DEVICES);
    pthread_mutex_lock(&lock);
    if (!streams[device])
        status = GPU_CALL(StreamCreateWithFlags, &streams[device], GPU(StreamNonBlocking));
    *stream = streams[device];
    pthread_mutex_unlock(&lock);
    return status;
}

gda_status gpu_copy(void *to, const void *from, size_t bytes)
{
    gpu_stream stream;

    GDA_TRY(side_stream(&stream));
    GPU_TRY(MemcpyAsync, to, from, bytes, GPU(MemcpyDefault), stream);
    return GPU_CALL(StreamSynchronize, stream);
}

gda_status gpu_zero(void *base, size_t bytes)
{
    gpu_stream stream;

    GDA_TRY(side_stream(&stream));
    GPU_TRY(MemsetAsync, base, 0, bytes, stream);
    return GPU_CALL(StreamSynchronize, stream);
}

gda_status gpu_alloc(size_t bytes, struct gda_block *block)
{
    void *base;

    gda_status status = gpu_alloc_coherent(&base, bytes);
    if (status != GDA_OK)
        return gda_fail(status, "cannot allocate %zu bytes on the GPU: %s", bytes,
                        gda_last_error());
    status = gpu_zero(base, bytes);
    if (status == GDA_OK)
        *block = (struct gda_block){base, bytes, -1};
    else
        (void)GPU(Free)(base);
    return status;
}

void gpu_free(const struct gda_block *block)
{
    (void)GPU(Free)(block->base);
}

/* Freeing waits for kernels as well, and unlike a device's synchronisation it does not break the
 * graph captures of other threads. */
void gpu_wait_idle(void)
{
    void *block;

    if (GPU_CALL(Malloc, &block, 2 * GDA_LARGE_BLOCK) == GDA_OK)
        (void)GPU(Free)(block);
    else
        (void)GPU(DeviceSynchronize)();
}

/* Finds the allocations that hold the bytes. Only pieces may follow one another. */
static gda_status find_allocations(const char *base, size_t bytes, struct gda_ipc_handle *ipc)
{
    bool vmm = gpu_is_vmm(base);
    char *start = NULL, *next = NULL;
    size_t size = 0;

    GDA_TRY(gpu_allocation_of(base, &start, &size));
    *ipc = (struct gda_ipc_handle){.span = size, .skip = (uint64_t)(base - start), .pieces = vmm};
    while (ipc->span - ipc->skip < bytes) {
        if (!vmm || !gpu_is_vmm(start + ipc->span))
            return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p run past their allocation, by %zu",
                            bytes, (const void *)base, (size_t)(bytes - (ipc->span - ipc->skip)));
        GDA_TRY(gpu_allocation_of(start + ipc->span, &next, &size));
        ipc->span += size;
        ipc->pieces++;
    }
    return GDA_OK;
}

gda_status gpu_check(const void *base, size_t bytes, enum gda_use use)
{
    struct gda_ipc_handle ipc;
    int device, owner = gpu_device_of(base);

    GPU_TRY(GetDevice, &device);
    if (owner == device && use != GDA_AS_BUFFER)
        GDA_TRY(gpu_adopt_window(base, use == GDA_AS_WINDOW));
    if (owner == device || (owner == GPU_PINNED && use == GDA_AS_BUFFER))
        return use != GDA_AS_BUFFER ? find_allocations(base, bytes, &ipc) : GDA_OK;
    if (use == GDA_AS_BUFFER &&
        (owner == GPU_NONE ? gpu_shares_page_tables() : gpu_reaches_peer(base)))
        return GDA_OK;
    if (owner >= 0)
        return gda_fail(GDA_ERR_INVALID, "%p is on GPU %d, and the communicator on GPU %d", base,
                        owner, device);
    return gda_fail(GDA_ERR_INVALID, "%p is not GPU memory, and the communicator is on GPU %d",
                    base, device);
}

static gda_status pin_as(void *page, size_t bytes, unsigned flags, void **device_ptr)
{
    GPU_TRY(HostRegister, page, bytes, GPU(HostRegisterMapped) | GPU(HostRegisterPortable) | flags);
    gda_status status = GPU_CALL(HostGetDevicePointer, device_ptr, page, 0);
    if (status != GDA_OK)
        gpu_unpin(page);
    return status;
}

gda_status gpu_pin(void *page, size_t bytes, void **device_ptr)
{
    return pin_as(page, bytes, 0, device_ptr);
}

/* A NIC that is emulated keeps its registers in ordinary memory. */
gda_status gpu_pin_registers(void *page, size_t bytes, void **device_ptr)
{
    gda_status status = pin_as(page, bytes, GPU(HostRegisterIoMemory), device_ptr);
    return status == GDA_OK ? GDA_OK : gpu_pin(page, bytes, device_ptr);
}

void gpu_unpin(void *page)
{
    (void)GPU(HostUnregister)(page);
}

gda_status gpu_enable_peer_access(int device, const struct gda_block *block)
{
    struct gda_ipc_handle ipc;
    int ours;

    GPU_TRY(GetDevice, &ours);
    if (device == ours)
        return GDA_OK;
    if (gpu_is_vmm(block->base)) {
        GDA_TRY(find_allocations(block->base, block->bytes, &ipc));
        return gpu_grant(block->base - ipc.skip, ipc.span, ours);
    }
    /* A pool has its own list of the devices that may use it. */
    void *pool = gpu_pool_of(block->base);
    if (pool) {
        struct GPU(MemAccessDesc)
            access = {{GPU(MemLocationTypeDevice), ours}, GPU(MemAccessFlagsProtReadWrite)};
        return GPU_CALL(MemPoolSetAccess, pool, &access, 1);
    }
    gpu_error error = GPU(DeviceEnablePeerAccess)(device, 0);
    if (error != GPU(ErrorPeerAccessAlreadyEnabled))
        return gpu_status(error, GPU_NAME "DeviceEnablePeerAccess");
    (void)GPU(GetLastError)();
    return GDA_OK;
}

bool gpu_has_atomics(const char *bus_id)
{
    int ours = gpu_current(), theirs, native = 0;

    if (GPU_CALL(DeviceGetByPCIBusId, &theirs, bus_id) != GDA_OK)
        return gpu_hidden_has_atomics(bus_id);
    return theirs == ours ||
           (GPU_CALL(DeviceGetP2PAttribute, &native, GPU(DevP2PAttrNativeAtomicSupported), ours,
                     theirs) == GDA_OK &&
            native);
}

gda_status gpu_export_block(const struct gda_block *block, struct gda_ipc_handle *ipc)
{
    gpu_ipc_handle handle;
    _Static_assert(sizeof handle == sizeof ipc->opaque,
                   "gda_ipc_handle holds the runtime's handle");

    if (gpu_pool_of(block->base))
        return gda_fail(GDA_ERR_UNSUPPORTED, "other processes cannot map memory from " GPU_NAME
                                             "MallocAsync; get it from gda_mem_alloc");
    GDA_TRY(find_allocations(block->base, block->bytes, ipc));
    if (ipc->pieces)
        return GDA_OK;
    GPU_TRY(IpcGetMemHandle, &handle, block->base - ipc->skip);
    memcpy(ipc->opaque, &handle, sizeof handle);
    return GDA_OK;
}

gda_status gpu_map(const struct gda_ipc_handle *ipc, char **start)
{
    gpu_ipc_handle handle;

    if (ipc->pieces)
        return gpu_reserve(ipc->span, start);
    memcpy(&handle, ipc->opaque, sizeof handle);
    return GPU_CALL(IpcOpenMemHandle, (void **)start, handle, GPU(IpcMemLazyEnablePeerAccess));
}

void gpu_unmap(const struct gda_ipc_handle *ipc, char *start)
{
    if (ipc->pieces)
        gpu_unreserve(start, ipc->span);
    else
        (void)GPU(IpcCloseMemHandle)(start);
}

/* The calls that only CUDA has, or names differently. The driver is reached through the runtime. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/backends/gpu/driver.h"
#include "devkernels/launch/experts.h"

static struct gpu_driver calls;

/* A driver that this runtime accepts has them all. */
static void find_calls(void)
{
#define FIND(name) cudaGetDriverEntryPointByVersion(#name, (void **)&calls.name, 12000, 0, NULL);
    EACH_DRIVER_CALL(FIND)
    int version = 0;
    if (cudaDriverGetVersion(&version) == cudaSuccess && version >= 12040)
        cudaGetDriverEntryPointByVersion("cuCtxGetDevResource", (void **)&calls.cuCtxGetDevResource,
                                         12040, 0, NULL);
}

const struct gpu_driver *gpu_driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_calls);
    return &calls;
}

gda_status gpu_driver_status(CUresult result, const char *call)
{
    const char *why = "unknown error";

    if (result == CUDA_SUCCESS)
        return GDA_OK;
    gpu_driver()->cuGetErrorString(result, &why);
    return gda_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? GDA_ERR_NO_MEMORY : GDA_ERR_SYSTEM,
                    "%s: %s", call, why);
}

bool gpu_thread_has_device(void)
{
    CUcontext context = NULL;
    return gpu_driver()->cuCtxGetCurrent(&context) == CUDA_SUCCESS && context;
}

static gda_status create_context(int device, CUcontext *context)
{
    /* This call's arguments change between releases, so it is asked for as in CUDA 3.2. */
    CUresult (*create)(CUcontext *, unsigned, CUdevice) = NULL;

    cudaGetDriverEntryPointByVersion("cuCtxCreate", (void **)&create, 3020, 0, NULL);
    if (!create)
        return gda_fail(GDA_ERR_UNSUPPORTED, "the driver has no cuCtxCreate");
    GDA_TRY(gpu_driver_status(create(context, 0, device), "cuCtxCreate"));
    /* It runs no kernels, and their stacks are half of its memory. */
    gpu_driver()->cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 0);
    gpu_driver()->cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 0);
    gpu_context_pop();
    return GDA_OK;
}

gda_status gpu_context_find(void **context)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext contexts[GPU_MAX_DEVICES];
    int device = gpu_current();

    if (device >= GPU_MAX_DEVICES || !gpu_granularity())
        return gda_fail(GDA_ERR_UNSUPPORTED, "GPU %d has no memory that contexts share", device);
    pthread_mutex_lock(&lock);
    gda_status status = contexts[device] ? GDA_OK : create_context(device, &contexts[device]);
    *context = contexts[device];
    pthread_mutex_unlock(&lock);
    return status;
}

void gpu_context_push(void *context)
{
    gpu_driver()->cuCtxPushCurrent(context);
}

void gpu_context_pop(void)
{
    gpu_driver()->cuCtxPopCurrent(&(CUcontext){NULL});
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

/* Or cudaMemcpy and cudaMemset could return before a NIC or the engine can see their bytes. Only
 * memory from cudaMalloc has this switch. */
gda_status gpu_adopt_window(const void *pointer, bool for_nics)
{
    if (!for_nics || gpu_is_remappable(pointer))
        return GDA_OK;
    return DRIVER(cuPointerSetAttribute, &(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                  (CUdeviceptr)pointer);
}

/* The device's count allows for a limit under MPS, but not for a green context. */
gda_status gpu_processors(int device, int *processors)
{
    const struct gpu_driver *driver = gpu_driver();
    CUcontext context = NULL;
    CUdevResource share = {0};

    GPU_TRY(DeviceGetAttribute, processors, cudaDevAttrMultiProcessorCount, device);
    if (driver->cuCtxGetDevResource && driver->cuCtxGetCurrent(&context) == CUDA_SUCCESS &&
        driver->cuCtxGetDevResource(context, &share, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS &&
        share.sm.smCount && share.sm.smCount < (unsigned)*processors)
        *processors = (int)share.sm.smCount;
    return GDA_OK;
}

/* Pools and virtual memory have lists of their own, which this answer may not follow. */
bool gpu_reaches_peer(const void *pointer)
{
    struct cudaPointerAttributes found;

    return !gpu_is_remappable(pointer) &&
           GPU_CALL(PointerGetAttributes, &found, pointer) == GDA_OK && found.devicePointer;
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

gda_status gpu_export_dmabuf(const char *base, size_t bytes, bool by_pcie, int *fd,
                             uint64_t *offset)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);

    *offset = (uintptr_t)base % page;
    return DRIVER(cuMemGetHandleForAddressRange, fd, (CUdeviceptr)(base - *offset),
                  (*offset + bytes + page - 1) / page * page, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                  by_pcie ? CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE : 0);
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

/* NVLink has native atomics, and PCIe between GPUs has none. */
static bool is_far(const char *bus_id)
{
    int theirs, node = -1, own_node = attribute(cudaDevAttrHostNumaId);

    if (GPU_CALL(DeviceGetByPCIBusId, &theirs, bus_id) != GDA_OK)
        return gpu_hidden_is_on_other_node(bus_id) && !gpu_hidden_has_atomics(bus_id);
    (void)GPU_CALL(DeviceGetAttribute, &node, cudaDevAttrHostNumaId, theirs);
    return node >= 0 && own_node >= 0 && node != own_node && !gpu_has_atomics(bus_id);
}

const char *gpu_objects_to_link(const char *bus_id, bool however_slow)
{
    return !however_slow && is_far(bus_id)
               ? "only PCIe between NUMA nodes joins the GPUs; peer-access 'any' would use it"
               : NULL;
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

bool gpu_can_launch_early(void)
{
    struct cudaFuncAttributes attributes;
    return GPU_CALL(FuncGetAttributes, &attributes, gda_kernel_at(0)) == GDA_OK &&
           attributes.ptxVersion >= 90;
}

gda_status gpu_launch(const struct gpu_launch *launch)
{
    void *parameters[] = {(void *)launch->args};
    cudaLaunchAttribute attributes[] = {
        {cudaLaunchAttributeMemSyncDomain, .val.memSyncDomain = cudaLaunchMemSyncDomainRemote},
        {cudaLaunchAttributeProgrammaticStreamSerialization,
         .val.programmaticStreamSerializationAllowed = 1},
    };
    cudaLaunchConfig_t config = {.gridDim = {launch->blocks, 1, 1},
                                 .blockDim = {launch->lanes, 1, 1},
                                 .stream = launch->stream,
                                 .attrs = attributes + !launch->remote_domain,
                                 .numAttrs = (unsigned)launch->remote_domain + launch->early};

    return GPU_CALL(LaunchKernelExC, &config, gda_any_kernel_at(launch->kernel), parameters);
}

void *gpu_pool_of(const void *pointer)
{
    CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    CUmemoryPool pool = NULL;

    gpu_driver()->cuPointerGetAttributes(1, &which, (void *[]){&pool}, (CUdeviceptr)pointer);
    return pool;
}

/* A piece of virtual memory is known by the physical block behind it as well. */
gda_status gpu_identify(const void *pointer, struct gda_allocation *allocation)
{
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned long long buffer = 0, physical = 0;
    unsigned type = 0;
    int device = -1;

    GDA_TRY(DRIVER(cuPointerGetAttributes, 3, which, (void *[]){&buffer, &type, &device},
                   (CUdeviceptr)pointer));
    if (type != CU_MEMORYTYPE_DEVICE || device != gpu_current())
        return gda_fail(GDA_ERR_INVALID, "this GPU has no memory at %p", pointer);
    gpu_driver()->cuPointerGetAttribute(&physical, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
                                        (CUdeviceptr)pointer);
    allocation->id = buffer ^ physical * UINT64_C(0x9e3779b97f4a7c15);
    if (!allocation->id)
        return gda_fail(GDA_ERR_UNSUPPORTED, "the driver gives this memory no id");
    return gpu_allocation_of(pointer, &allocation->base, &allocation->bytes);
}

bool gpu_is_remappable(const void *pointer)
{
    unsigned plain = 0;

    gpu_driver()->cuPointerGetAttribute(&plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                        (CUdeviceptr)pointer);
    return !plain;
}

gda_status gpu_graph_on_free(void *graph, void (*freed)(void *), void *argument)
{
    cudaUserObject_t object;

    gda_status status =
        GPU_CALL(UserObjectCreate, &object, argument, freed, 1, cudaUserObjectNoDestructorSync);
    if (status != GDA_OK) {
        freed(argument);
        return status;
    }
    status = GPU_CALL(GraphRetainUserObject, graph, object, 1, cudaGraphUserObjectMove);
    if (status != GDA_OK)
        (void)cudaUserObjectRelease(object, 1);
    return status;
}

static bool node_allocates(gpu_node node, const char *start, size_t bytes)
{
    enum cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
    struct cudaMemAllocNodeParams made = {0};

    if (GPU_CALL(GraphNodeGetType, node, &type) != GDA_OK || type != cudaGraphNodeTypeMemAlloc ||
        GPU_CALL(GraphMemAllocNodeGetParams, node, &made) != GDA_OK)
        return false;
    size_t offset = (uintptr_t)start - (uintptr_t)made.dptr;
    return made.poolProps.location.id == gpu_current() && offset <= made.bytesize &&
           bytes <= made.bytesize - offset;
}

bool gpu_graph_allocates(void *graph, const char *start, size_t bytes)
{
    size_t count = 0;

    if (GPU_CALL(GraphGetNodes, graph, NULL, &count) != GDA_OK || !count)
        return false;
    gpu_node *nodes = calloc(count, sizeof(gpu_node));
    bool listed = nodes && GPU_CALL(GraphGetNodes, graph, nodes, &count) == GDA_OK, found = false;
    while (listed && !found && count)
        found = node_allocates(nodes[--count], start, bytes);
    free(nodes);
    return found;
}

/* As on Grace. With HMM a GPU reaches such memory too, but by page faults. */
bool gpu_shares_page_tables(void)
{
    return attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables) == 1;
}

gda_status gpu_stream_copy_rows(void *to, const void *from, size_t width, size_t rows, void *stream)
{
    CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                          .srcDevice = (CUdeviceptr)from,
                          .srcPitch = width,
                          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                          .dstDevice = (CUdeviceptr)to,
                          .dstPitch = width,
                          .WidthInBytes = width,
                          .Height = rows};

    return DRIVER(cuMemcpy2DAsync, &copy, stream);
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

/* The calls that HIP names differently. Memory from its virtual memory calls cannot be a window. */
#include <dlfcn.h>
#include <string.h>

#include <hip/hip_version.h>

#include "dataplane/backends/gpu/runtime.h"
#include "devkernels/launch/experts.h"

#define MALLOC_UNCACHED 3U /* older headers lack it */
#define LINK_XGMI 4U       /* in HSA's header */

bool gpu_thread_has_device(void)
{
    return true;
}

gda_status gpu_query_more(int device, const gpu_properties *properties, gda_gpu_info *info)
{
    hipUUID uuid;

    (void)properties;
    GPU_TRY(DeviceGetUuid, &uuid, device);
    memcpy(info->uuid, uuid.bytes, sizeof info->uuid);
    info->concurrent_processes = true;
    return GDA_OK;
}

/* Earlier runtimes may lack uncached memory, and do not tell how memory was allocated. */
static bool is_rocm_6(void)
{
    int version = 0;
    return GPU_CALL(RuntimeGetVersion, &version) == GDA_OK && version >= 60000000;
}

/* Ordinary memory is coherent between GPUs only when a kernel ends, and a poll of fine-grained
 * memory has to empty the caches. */
gda_status gpu_alloc_coherent(void **base, size_t bytes)
{
    return GPU_CALL(ExtMallocWithFlags, base, bytes,
                    is_rocm_6() ? MALLOC_UNCACHED : hipDeviceMallocFinegrained);
}

gda_status gpu_adopt_window(const void *pointer, bool for_nics)
{
    hipPointerAttribute_t found;

    (void)for_nics;
    GPU_TRY(PointerGetAttributes, &found, pointer);
    if (found.allocationFlags != hipDeviceMallocDefault || !is_rocm_6())
        return GDA_OK;
    return gda_fail(GDA_ERR_INVALID,
                    "%p is coarse-grained, so a running kernel may not see what peers write there; "
                    "get it from gda_mem_alloc",
                    pointer);
}

gda_status gpu_processors(int device, int *processors)
{
    return GPU_CALL(DeviceGetAttribute, processors, hipDeviceAttributeMultiprocessorCount, device);
}

bool gpu_reaches_peer(const void *pointer)
{
    (void)pointer;
    return false;
}

bool gpu_hidden_has_atomics(const char *bus_id)
{
    (void)bus_id;
    return false;
}

/* Before MI200, and on Radeons, writes that come by PCIe may wait in the host data path (HDP) until
 * a register is written. No kernel here does that. */
const char *gpu_objects_to_link(const char *bus_id, bool however_slow)
{
    hipDeviceProp_t own = {0};
    uint32_t type = 0, hops = 0;
    int ours = gpu_current(), theirs = -1;

    (void)however_slow;
    if (GPU_CALL(DeviceGetByPCIBusId, &theirs, bus_id) == GDA_OK &&
        (theirs == ours ||
         (GPU_CALL(ExtGetLinkTypeAndHopCount, ours, theirs, &type, &hops) == GDA_OK &&
          type == LINK_XGMI)))
        return NULL;
    (void)GPU_CALL(GetDeviceProperties, &own, ours);
    if (!strncmp(own.gcnArchName, "gfx90a", 6) || !strncmp(own.gcnArchName, "gfx94", 5) ||
        !strncmp(own.gcnArchName, "gfx95", 5))
        return NULL;
    return "xGMI is not known to join the GPUs, and over PCIe this kind needs an HDP flush";
}

int gpu_device_of(const void *pointer)
{
    hipPointerAttribute_t found;

    if (GPU_CALL(PointerGetAttributes, &found, pointer) != GDA_OK || !found.devicePointer)
        return GPU_NONE;
#if HIP_VERSION_MAJOR >= 6
    return found.type == hipMemoryTypeDevice ? found.device : GPU_PINNED;
#else
    return found.memoryType == hipMemoryTypeDevice ? found.device : GPU_PINNED;
#endif
}

gda_status gpu_allocation_of(const void *pointer, char **base, size_t *bytes)
{
    return GPU_CALL(MemGetAddressRange, (hipDeviceptr_t *)base, bytes, (hipDeviceptr_t)pointer);
}

/* Only the runtime beneath HIP has this, and only from ROCm 5.6. */
gda_status gpu_export_dmabuf(const char *base, size_t bytes, bool by_pcie, int *fd,
                             uint64_t *offset)
{
    void *runtime = dlopen("libhsa-runtime64.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*export)(const void *, size_t, int *, uint64_t *) = NULL;

    if (runtime)
        *(void **)&export = dlsym(runtime, "hsa_amd_portable_export_dmabuf");
    bool done = !by_pcie && export && export(base, bytes, fd, offset) == 0;
    if (runtime)
        dlclose(runtime);
    return done ? GDA_OK : gda_fail(GDA_ERR_UNSUPPORTED, "ROCm cannot export a dma-buf");
}

bool gpu_orders_nic_writes(void)
{
    return false;
}

uint64_t gpu_stream_id(gpu_stream stream)
{
    (void)stream;
    return 0;
}

bool gpu_has_sync_domains(void)
{
    return false;
}

bool gpu_can_launch_early(void)
{
    return false;
}

gda_status gpu_launch(const struct gpu_launch *launch)
{
    void *parameters[] = {(void *)launch->args};

    return GPU_CALL(LaunchKernel, gda_any_kernel_at(launch->kernel), (dim3){launch->blocks, 1, 1},
                    (dim3){launch->lanes, 1, 1}, parameters, 0, launch->stream);
}

bool gpu_is_vmm(const void *pointer)
{
    (void)pointer;
    return false;
}

gda_status gpu_identify(const void *pointer, struct gda_allocation *allocation)
{
    (void)pointer, (void)allocation;
    return gda_fail(GDA_ERR_UNSUPPORTED, "the HIP back end shares only windows");
}

bool gpu_is_remappable(const void *pointer)
{
    (void)pointer;
    return true;
}

void *gpu_pool_of(const void *pointer)
{
    (void)pointer;
    return NULL;
}

bool gpu_shares_page_tables(void)
{
    return false;
}

static gda_status no_pieces(void)
{
    return gda_fail(GDA_ERR_UNSUPPORTED, "the HIP back end shares memory only by IPC handle");
}

gda_status gpu_reserve(size_t bytes, char **start)
{
    (void)bytes, (void)start;
    return no_pieces();
}

gda_status gpu_grant(char *start, size_t bytes, int device)
{
    (void)start, (void)bytes, (void)device;
    return no_pieces();
}

void gpu_unreserve(char *start, size_t bytes)
{
    (void)start, (void)bytes;
}

gda_status gpu_capture_of(gpu_stream stream, struct gpu_capture *capture)
{
    hipStreamCaptureStatus state = hipStreamCaptureStatusNone;

    *capture = (struct gpu_capture){0};
    if (stream)
        GPU_TRY(StreamGetCaptureInfo_v2, stream, &state, &capture->id, &capture->graph,
                &capture->leaves, &capture->count);
    capture->active = state == hipStreamCaptureStatusActive;
    return GDA_OK;
}

gda_status gpu_capture_follow(gpu_stream stream, gpu_node node)
{
    return GPU_CALL(StreamUpdateCaptureDependencies, stream, &node, 1,
                    hipStreamAddCaptureDependencies);
}

gda_status gpu_graph_reparent(gpu_graph graph, gpu_node node, gpu_node before, gpu_node after)
{
    GPU_TRY(GraphRemoveDependencies, graph, &before, &node, 1);
    return GPU_CALL(GraphAddDependencies, graph, &after, &node, 1);
}

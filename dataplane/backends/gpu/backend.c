/* The GPU back end's table, with its devices, streams and graphs. */
#include <ctype.h>
#include <limits.h>
#include <stdio.h>

#include "dataplane/backends/gpu/runtime.h"
#include "devkernels/launch/experts.h"

gda_status gpu_status(gpu_error error, const char *call)
{
    if (error == GPU(Success))
        return GDA_OK;
    (void)GPU(GetLastError)(); /* reported here, so not again by the next launch */
    return gda_fail(error == GPU(ErrorMemoryAllocation) ? GDA_ERR_NO_MEMORY : GDA_ERR_SYSTEM,
                    "%s: %s", call, GPU(GetErrorString)(error));
}

static gda_status count(int *devices)
{
    gpu_error error = GPU(GetDeviceCount)(devices);

    if (error == GPU(ErrorInsufficientDriver))
        return gda_fail(GDA_ERR_UNSUPPORTED, "no driver, or one that is too old");
#ifndef GDA_HIP
    /* The runtime accepts any driver of its major version, and every launch would then fail. */
    int version = 0;
    if (error == cudaSuccess && cudaDriverGetVersion(&version) == cudaSuccess && version < 12030)
        return gda_fail(GDA_ERR_UNSUPPORTED,
                        "the driver is for CUDA %d.%d, and gdactl needs 12.3 (driver 545)",
                        version / 1000, version % 1000 / 10);
#endif
    if (error != GPU(ErrorNoDevice))
        return gpu_status(error, GPU_NAME "GetDeviceCount");
    *devices = 0;
    return GDA_OK;
}

static gda_status query(int device, gda_gpu_info *info)
{
    gpu_properties properties;

    GPU_TRY(GetDeviceProperties, &properties, device);
    GPU_TRY(DeviceGetPCIBusId, info->bus_id, sizeof info->bus_id, device);
    for (char *c = info->bus_id; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    snprintf(info->name, sizeof info->name, "%.127s", properties.name);
    info->memory_bytes = properties.totalGlobalMem;
    info->processors = properties.multiProcessorCount;
    return gpu_query_more(device, &properties, info);
}

int gpu_current(void)
{
    int device = 0;
    return gpu_thread_has_device() && GPU_CALL(GetDevice, &device) == GDA_OK ? device : 0;
}

/* A thread that had no device keeps this one: going back to device 0 would open a context there. */
static gda_status enter(int device, int *outer)
{
    int current = -1;

    *outer = -1;
    if (gpu_thread_has_device())
        GPU_TRY(GetDevice, &current);
    if (current != device) {
        GPU_TRY(SetDevice, device);
        *outer = current;
    }
    return GDA_OK;
}

static void leave(int outer)
{
    if (outer >= 0)
        (void)GPU(SetDevice)(outer);
}

/* Loading a kernel later would wait for the running ones, which may be waiting for it. So would
 * growing the stacks for it. */
static gda_status prepare(unsigned *capacity)
{
    int device, processors, fewest = INT_MAX;
    size_t stack = 0;

    GPU_TRY(GetDevice, &device);
    GDA_TRY(gpu_processors(device, &processors));
    for (unsigned kernel = 0; kernel < GDA_ALL_KERNELS; kernel++) {
        struct GPU(FuncAttributes) attributes;
        int blocks;
        GPU_TRY(FuncGetAttributes, &attributes, gda_any_kernel_at(kernel));
        GPU_TRY(OccupancyMaxActiveBlocksPerMultiprocessor, &blocks, gda_any_kernel_at(kernel),
                GDA_GPU_LANES, 0);
        fewest = blocks < fewest ? blocks : fewest;
        stack = attributes.localSizeBytes > stack ? attributes.localSizeBytes : stack;
    }
#ifndef GDA_HIP
    size_t limit;
    GPU_TRY(DeviceGetLimit, &limit, cudaLimitStackSize);
    if (limit < stack)
        GPU_TRY(DeviceSetLimit, cudaLimitStackSize, stack);
#endif
    *capacity = (unsigned)(processors * fewest);
    return GDA_OK;
}

static gda_status bind_thread(int device)
{
    enum GPU(StreamCaptureMode) mode = GPU(StreamCaptureModeRelaxed);

    GPU_TRY(SetDevice, device);
    return GPU_CALL(ThreadExchangeStreamCaptureMode, &mode);
}

static gda_status stream_open(void **stream)
{
    return GPU_CALL(StreamCreateWithFlags, (gpu_stream *)stream, GPU(StreamNonBlocking));
}

static void stream_close(void *stream)
{
    (void)GPU(StreamDestroy)(stream);
}

static gda_status stream_copy(void *to, const void *from, size_t bytes, void *stream)
{
    return GPU_CALL(MemcpyAsync, to, from, bytes, GPU(MemcpyDefault), stream);
}

static gda_status stream_launch(unsigned kernel, const void *args, void *stream)
{
    void *parameters[] = {(void *)args};
    dim3 one = {1, 1, 1};

    return GPU_CALL(LaunchKernel, gda_any_kernel_at(kernel), one, one, parameters, 0, stream);
}

static gda_status event_open(void **event)
{
    return GPU_CALL(EventCreateWithFlags, (gpu_event *)event, GPU(EventDisableTiming));
}

static void event_close(void *event)
{
    (void)GPU(EventDestroy)(event);
}

static gda_status event_record(void *event, void *stream)
{
    return GPU_CALL(EventRecord, event, gpu_stream_of(stream));
}

static gda_status event_wait(void *event, void *stream)
{
    return GPU_CALL(StreamWaitEvent, gpu_stream_of(stream), event, 0);
}

static gda_status event_test(void *event)
{
    gpu_error error = GPU(EventQuery)(event);
    return error == GPU(ErrorNotReady) ? GDA_PENDING : gpu_status(error, GPU_NAME "EventQuery");
}

static gda_status graph_begin(void *stream)
{
    return GPU_CALL(StreamBeginCapture, stream, GPU(StreamCaptureModeThreadLocal));
}

static gda_status graph_end(void *stream, void **graph)
{
    gpu_graph captured;

    GPU_TRY(StreamEndCapture, stream, &captured);
    gda_status status = GPU_CALL(GraphInstantiateWithFlags, (gpu_graph_exec *)graph, captured, 0);
    (void)GPU(GraphDestroy)(captured);
#ifndef GDA_HIP
    /* Left to the first launch, the upload could wait for a kernel that waits for that launch. */
    if (status == GDA_OK)
        status = GPU_CALL(GraphUpload, *graph, stream);
#endif
    return status;
}

static gda_status graph_launch(void *graph, void *stream)
{
    return GPU_CALL(GraphLaunch, graph, stream);
}

static void graph_free(void *graph)
{
    (void)GPU(GraphExecDestroy)(graph);
}

const struct gda_backend gda_backend_table = {
    .version = GDA_VERSION,
    .count = count,
    .query = query,
    .enter = enter,
    .leave = leave,
    .prepare = prepare,
    .alloc = gpu_alloc,
    .free = gpu_free,
    .wait_idle = gpu_wait_idle,
    .identify = gpu_identify,
    .is_remappable = gpu_is_remappable,
    .check = gpu_check,
    .pin = gpu_pin,
    .pin_registers = gpu_pin_registers,
    .unpin = gpu_unpin,
    .copy = gpu_copy,
    .enable_peer_access = gpu_enable_peer_access,
    .has_atomics = gpu_has_atomics,
    .objects_to_link = gpu_objects_to_link,
    .export_block = gpu_export_block,
    .map = gpu_map,
    .unmap = gpu_unmap,
    .queue_open = gpu_queue_open,
    .queue_launch = gpu_queue_launch,
    .queue_stream = gpu_queue_stream,
    .queue_capture = gpu_queue_capture,
    .queue_drain = gpu_queue_drain,
    .queue_sync = gpu_queue_sync,
    .queue_close = gpu_queue_close,
    .bind_thread = bind_thread,
    .stream_open = stream_open,
    .stream_close = stream_close,
    .stream_copy = stream_copy,
    .export_dmabuf = gpu_export_dmabuf,
    .orders_nic_writes = gpu_orders_nic_writes,
    .stream_launch = stream_launch,
#ifdef GDA_HIP
    .alloc_own = gpu_alloc,
    .free_own = gpu_free,
#else
    .alloc_own = gpu_alloc_own,
    .free_own = gpu_free_own,
    .open_to_peers = gpu_open_to_peers,
    .lacks_fnuz = true,
    .can_discard = gpu_can_discard,
    .discard = gpu_discard,
    .restore = gpu_restore,
    .graph_on_free = gpu_graph_on_free,
    .graph_allocates = gpu_graph_allocates,
    .export_piece = gpu_export_piece,
    .map_piece = gpu_map_piece,
    .stream_store = gpu_stream_store,
    .stream_copy_rows = gpu_stream_copy_rows,
    .context_find = gpu_context_find,
    .context_push = gpu_context_push,
    .context_pop = gpu_context_pop,
#endif
    .event_open = event_open,
    .event_close = event_close,
    .event_record = event_record,
    .event_wait = event_wait,
    .current = gpu_current,
    .event_test = event_test,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
};

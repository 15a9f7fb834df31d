/*
 * Reaches GPU memory through the copy engines, which run beside a kernel that fills the GPU.
 * Nothing here is ever freed, as freeing would wait for that kernel.
 */
#include <dlfcn.h>

#include "tests/nic/nic.h"

/* From cuda.h, which a build without the toolkit lacks. */
enum {
    POINTER_MEMORY_TYPE = 2,
    POINTER_DEVICE_ORDINAL = 9,
    MEMORY_TYPE_DEVICE = 2,
    STREAM_NON_BLOCKING = 1,
    CAPTURE_MODE_RELAXED = 2,
};

#define EACH_CALL(X)                                                                               \
    X(cuPointerGetAttribute, void *, int, const void *)                                            \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuCtxPushCurrent_v2, void *)                                                                 \
    X(cuCtxPopCurrent_v2, void **)                                                                 \
    X(cuThreadExchangeStreamCaptureMode, int *)                                                    \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemcpyHtoDAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)

#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);
static struct {
    EACH_CALL(DECLARE)
} driver;

/* Once a region names it, its stream and buffer are used under the memory lock. */
static struct gpu {
    void *context, *stream, *bounce;
} gpus[64];

static pthread_mutex_t preparing = PTHREAD_MUTEX_INITIALIZER;

/* A process that has not loaded the driver has no GPU memory. */
static bool driver_found(void)
{
    static void *library;

    if (library)
        return true;
    library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        return false;
#define FIND(name, ...) *(void **)&driver.name = dlsym(library, #name);
    EACH_CALL(FIND)
    return true;
}

/* Makes one copy and waits for it, without breaking another thread's graph capture. */
static bool copy(struct gpu *gpu, void *device, size_t bytes, bool to_device)
{
    int mode = CAPTURE_MODE_RELAXED;
    int error = driver.cuCtxPushCurrent_v2(gpu->context);
    void *popped;

    if (!error) {
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        if (!gpu->stream)
            error = driver.cuStreamCreate(&gpu->stream, STREAM_NON_BLOCKING);
        if (!error && !gpu->bounce)
            error = driver.cuMemHostAlloc(&gpu->bounce, PIECE, 0);
        if (!error)
            error = to_device
                        ? driver.cuMemcpyHtoDAsync_v2(device, gpu->bounce, bytes, gpu->stream)
                        : driver.cuMemcpyDtoHAsync_v2(gpu->bounce, device, bytes, gpu->stream);
        if (!error)
            error = driver.cuStreamSynchronize(gpu->stream);
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        driver.cuCtxPopCurrent_v2(&popped);
    }
    if (error)
        fprintf(stderr, "nic-model: note: CUDA error %d on %zu bytes at %p\n", error, bytes,
                device);
    return !error;
}

static struct gpu *prepare(void *address)
{
    unsigned type = 0, ordinal = 0;
    int device = 0;

    if (driver.cuPointerGetAttribute(&type, POINTER_MEMORY_TYPE, address) ||
        type != MEMORY_TYPE_DEVICE ||
        driver.cuPointerGetAttribute(&ordinal, POINTER_DEVICE_ORDINAL, address) ||
        ordinal >= sizeof gpus / sizeof *gpus)
        return NULL;

    struct gpu *gpu = &gpus[ordinal];
    if (gpu->bounce)
        return gpu;
    /* The stream's first use comes now, before any kernel waits for it. */
    bool ready = !driver.cuDeviceGet(&device, (int)ordinal) &&
                 !driver.cuDevicePrimaryCtxRetain(&gpu->context, device) &&
                 copy(gpu, address, 1, false);
    return ready ? gpu : NULL;
}

struct gpu *gpu_holding(const void *address)
{
    pthread_mutex_lock(&preparing);
    struct gpu *gpu = driver_found() ? prepare((void *)address) : NULL;
    pthread_mutex_unlock(&preparing);
    return gpu;
}

bool gpu_read(struct gpu *gpu, void *to, const void *from, size_t bytes)
{
    return copy(gpu, (void *)from, bytes, false) && memcpy(to, gpu->bounce, bytes);
}

bool gpu_write(struct gpu *gpu, void *to, const void *from, size_t bytes)
{
    memcpy(gpu->bounce, from, bytes);
    return copy(gpu, to, bytes, true);
}

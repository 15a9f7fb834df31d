/*
 * Reaches GPU memory through the copy engines, which run beside a kernel that fills the GPU.
 * Nothing here is ever freed, as freeing would wait for that kernel.
 */
#include <dlfcn.h>
#include <stdlib.h>

#include "tests/nic/nic.h"

/* From cuda.h, which a build without the toolkit lacks. */
enum {
    POINTER_MEMORY_TYPE = 2,
    POINTER_DEVICE_ORDINAL = 9,
    MEMORY_TYPE_DEVICE = 2,
    STREAM_NON_BLOCKING = 1,
    CAPTURE_MODE_RELAXED = 2,
    ACCESS_ORDER_STREAM = 1,
};

/* Two ranges, and then the stores. */
#define BOUNCE_BYTES (2 * (size_t)MOST_FETCHED + MAX_STORES * sizeof(uint64_t))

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
    /* From CUDA 13 on. */
    int (*copy_batch)(void **, void **, size_t *, size_t, const int *, size_t *, size_t, void *);
} driver;

struct copier {
    void *stream;
    char *bounce;
};

static struct gpu {
    void *context;
    struct copier shared; /* once a region names the GPU, under the memory lock */
    struct copier workers[MAX_WORKERS];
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
    *(void **)&driver.copy_batch = dlsym(library, "cuMemcpyBatchAsync_v2");
    return true;
}

/* Until `leave`, calls go to this GPU and do not break another thread's graph capture. */
static int enter(const struct gpu *gpu, int *mode)
{
    *mode = CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(mode);
    return driver.cuCtxPushCurrent_v2(gpu->context);
}

/* Waits for the copier, and says whether all went well. */
static bool leave(const struct copier *copier, int mode, int error, const void *address)
{
    error = error ? error : driver.cuStreamSynchronize(copier->stream);
    driver.cuCtxPopCurrent_v2(&(void *){NULL});
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (error)
        fprintf(stderr, "nic-model: note: CUDA error %d at %p\n", error, address);
    return !error;
}

static bool copy(const struct gpu *gpu, struct copier *copier, void *device, size_t bytes,
                 bool to_device)
{
    int mode, error = enter(gpu, &mode);

    if (!error && !copier->stream)
        error = driver.cuStreamCreate(&copier->stream, STREAM_NON_BLOCKING);
    if (!error && !copier->bounce)
        error = driver.cuMemHostAlloc((void **)&copier->bounce, BOUNCE_BYTES, 0);
    if (!error)
        error = to_device
                    ? driver.cuMemcpyHtoDAsync_v2(device, copier->bounce, bytes, copier->stream)
                    : driver.cuMemcpyDtoHAsync_v2(copier->bounce, device, bytes, copier->stream);
    return leave(copier, mode, error, device);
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
    /* A stream's first use comes now, before any kernel waits for it. */
    bool ready = gpu->shared.bounce || (!driver.cuDeviceGet(&device, (int)ordinal) &&
                                        !driver.cuDevicePrimaryCtxRetain(&gpu->context, device) &&
                                        copy(gpu, &gpu->shared, address, 1, false));
    /* Streams that outnumber the hardware's queues may wait for a kernel, so only sinks add any. */
    if (!nic.set.sink && !gpu->workers->stream)
        gpu->workers->stream = gpu->shared.stream;
    for (unsigned i = 0; ready && (i < nic.set.sink || i == 0); i++)
        ready = gpu->workers[i].bounce || copy(gpu, &gpu->workers[i], address, 1, false);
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
    return copy(gpu, &gpu->shared, (void *)from, bytes, false) &&
           memcpy(to, gpu->shared.bounce, bytes);
}

bool gpu_write(struct gpu *gpu, void *to, const void *from, size_t bytes)
{
    memcpy(gpu->shared.bounce, from, bytes);
    return copy(gpu, &gpu->shared, to, bytes, true);
}

bool gpu_fetch(struct gpu *gpu, const struct worker *worker, struct range ranges[2])
{
    const struct copier *copier = &gpu->workers[worker - nic.workers];
    char *to = copier->bounce;
    int mode, error = enter(gpu, &mode);

    for (struct range *range = ranges; range < ranges + 2; range++) {
        size_t bytes = (size_t)(range->end - range->start);
        if (!error && bytes)
            error = driver.cuMemcpyDtoHAsync_v2(to, range->start, bytes, copier->stream);
        range->copy = to;
        to += (bytes + 63) / 64 * 64;
    }
    return leave(copier, mode, error, ranges->start);
}

void gpu_store_later(struct gpu *gpu, struct worker *worker, void *word, uint64_t value)
{
    if (worker->stores.gpu != gpu || worker->stores.count == MAX_STORES)
        gpu_store_now(worker);
    worker->stores.gpu = gpu;
    worker->stores.words[worker->stores.count] = word;
    worker->stores.values[worker->stores.count++] = value;
}

void gpu_store_now(struct worker *worker)
{
    static const int attributes[6] = {ACCESS_ORDER_STREAM};
    unsigned count = worker->stores.count;
    void **to = worker->stores.words, *from[MAX_STORES];
    size_t sizes[MAX_STORES];
    int mode;

    if (!count)
        return;
    const struct copier *copier = &worker->stores.gpu->workers[worker - nic.workers];
    int error = enter(worker->stores.gpu, &mode);
    for (size_t i = 0; i < count; i++) {
        sizes[i] = sizeof(uint64_t);
        from[i] = memcpy(copier->bounce + 2 * (size_t)MOST_FETCHED + i * sizes[i],
                         worker->stores.values + i, sizes[i]);
        if (!error && !driver.copy_batch)
            error = driver.cuMemcpyHtoDAsync_v2(to[i], from[i], sizes[i], copier->stream);
    }
    if (!error && driver.copy_batch)
        error =
            driver.copy_batch(to, from, sizes, count, attributes, &(size_t){0}, 1, copier->stream);
    leave(copier, mode, error, to[0]);
    worker->stores.count = 0;
}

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

/* Fetching this much more costs as much as another copy in a batch. */
#define SMALL_GAP 8192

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

struct batch {
    void *to[MAX_STORES + 1], *from[MAX_STORES + 1];
    size_t bytes[MAX_STORES + 1], count;
};

static void batch_add(struct batch *batch, const void *to, const void *from, size_t bytes)
{
    batch->to[batch->count] = (void *)to;
    batch->from[batch->count] = (void *)from;
    batch->bytes[batch->count] = bytes;
    batch->count += bytes != 0;
}

/* One call takes a third of the time of many, which also wait for the other workers'. */
static bool batch_run(const struct gpu *gpu, const struct copier *copier, struct batch *batch,
                      bool to_device)
{
    static const int attributes[6] = {ACCESS_ORDER_STREAM};
    int mode, error = enter(gpu, &mode);

    if (!error && driver.copy_batch)
        error = driver.copy_batch(batch->to, batch->from, batch->bytes, batch->count, attributes,
                                  &(size_t){0}, 1, copier->stream);
    for (size_t i = 0; !error && !driver.copy_batch && i < batch->count; i++)
        error = (to_device ? driver.cuMemcpyHtoDAsync_v2 : driver.cuMemcpyDtoHAsync_v2)(
            batch->to[i], batch->from[i], batch->bytes[i], copier->stream);
    return leave(copier, mode, error, to_device ? *batch->to : *batch->from);
}

bool gpu_fetch(struct gpu *gpu, const struct worker *worker, struct range ranges[2],
               const struct span *spans, size_t count)
{
    const struct copier *copier = &gpu->workers[worker - nic.workers];
    size_t needed = 0, whole = (size_t)(ranges[1].end - ranges[1].start);
    struct batch batch = {.count = 0};

    ranges[0].copy = copier->bounce;
    ranges[1].copy = copier->bounce + MOST_FETCHED;
    batch_add(&batch, ranges[0].copy, ranges[0].start, (size_t)(ranges[0].end - ranges[0].start));
    for (size_t i = 0; i < count; i++)
        needed += spans[i].bytes + SMALL_GAP;
    if (needed >= whole)
        batch_add(&batch, ranges[1].copy, ranges[1].start, whole);
    for (const struct span *span = spans; needed < whole && span < spans + count; span++)
        batch_add(&batch, ranges[1].copy + (span->start - ranges[1].start), span->start,
                  span->bytes);
    return batch_run(gpu, copier, &batch, false);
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
    if (!worker->stores.count)
        return;

    const struct copier *copier = &worker->stores.gpu->workers[worker - nic.workers];
    uint64_t *values = (uint64_t *)(copier->bounce + 2 * (size_t)MOST_FETCHED);
    struct batch batch = {.count = 0};
    for (size_t i = 0; i < worker->stores.count; i++) {
        values[i] = worker->stores.values[i];
        batch_add(&batch, worker->stores.words[i], values + i, sizeof *values);
    }
    batch_run(worker->stores.gpu, copier, &batch, true);
    worker->stores.count = 0;
}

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
};

/* Copying a gap of this size takes as long as starting another copy. */
#define SMALL_GAP 65536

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

struct copier {
    void *stream;
    char *bounce;
};

static struct gpu {
    void *context;
    struct copier shared;             /* once a region names the GPU, under the memory lock */
    struct copier sinks[MAX_WORKERS]; /* each is its worker's */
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
        error = driver.cuMemHostAlloc((void **)&copier->bounce, PIECE, 0);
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
    for (unsigned i = 0; ready && i < nic.set.sink; i++)
        ready = gpu->sinks[i].bounce || copy(gpu, &gpu->sinks[i], address, 1, false);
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

static int by_source(const void *a, const void *b)
{
    const char *first = ((const struct span *)a)->from, *second = ((const struct span *)b)->from;
    return (first > second) - (first < second);
}

/* Copies as many spans as fit in the buffer, and returns how many. */
static size_t gather_some(const struct gpu *gpu, const struct copier *copier,
                          const struct span *spans, size_t count)
{
    size_t places[MAX_SPANS], used = 0, taken = 0;
    int mode, error = enter(gpu, &mode);

    while (taken < count && used + spans[taken].bytes <= PIECE) {
        const char *start = spans[taken].from, *end = start;
        for (const struct span *next = spans + taken;
             taken < count && next->from <= end + SMALL_GAP &&
             used + (size_t)(next->from - start) + next->bytes <= PIECE;
             next++) {
            places[taken++] = used + (size_t)(next->from - start);
            end = next->from + next->bytes;
        }
        if (!error)
            error = driver.cuMemcpyDtoHAsync_v2(copier->bounce + used, start, (size_t)(end - start),
                                                copier->stream);
        used += (size_t)(end - start);
    }
    if (leave(copier, mode, error, spans->from))
        for (size_t i = 0; i < taken; i++)
            memcpy(spans[i].to, copier->bounce + places[i], spans[i].bytes);
    return taken;
}

void gpu_gather(struct gpu *gpu, const struct worker *worker, struct span *spans, size_t count)
{
    const struct copier *copier = nic.set.sink ? &gpu->sinks[worker - nic.workers] : &gpu->shared;

    qsort(spans, count, sizeof *spans, by_source);
    if (!nic.set.sink)
        pthread_mutex_lock(&nic.memory);
    for (size_t done = 0; done < count;)
        done += gather_some(gpu, copier, spans + done, count - done);
    if (!nic.set.sink)
        pthread_mutex_unlock(&nic.memory);
}

void gpu_store_later(struct gpu *gpu, struct worker *worker, void *word, uint64_t value)
{
    if (worker->stores.gpu != gpu || worker->stores.count == MAX_SPANS)
        gpu_store_now(worker);
    worker->stores.gpu = gpu;
    worker->stores.words[worker->stores.count] = word;
    worker->stores.values[worker->stores.count++] = value;
}

void gpu_store_now(struct worker *worker)
{
    unsigned count = worker->stores.count;
    int mode;

    if (!count)
        return;
    const struct copier *copier = &worker->stores.gpu->sinks[worker - nic.workers];
    int error = enter(worker->stores.gpu, &mode);
    memcpy(copier->bounce, worker->stores.values, count * sizeof(uint64_t));
    for (size_t i = 0; !error && i < count; i++)
        error = driver.cuMemcpyHtoDAsync_v2(worker->stores.words[i],
                                            copier->bounce + i * sizeof(uint64_t), sizeof(uint64_t),
                                            copier->stream);
    leave(copier, mode, error, worker->stores.words[0]);
    worker->stores.count = 0;
}

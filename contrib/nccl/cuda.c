/* Loads the CUDA driver with dlopen, and calls it in the primary context of a device. */
#include "contrib/nccl/task.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define EVENT_DISABLE_TIMING 2

/* Declared here, so that the library is the same whether or not the toolkit is installed. */
#define EACH_DRIVER_CALL(X)                                                                        \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorString, int, const char **)                                                        \
    X(cuCtxGetDevice, int *)                                                                       \
    X(cuCtxPushCurrent_v2, void *)                                                                 \
    X(cuCtxPopCurrent_v2, void **)                                                                 \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuMemAlloc_v2, void **, size_t)                                                              \
    X(cuMemFree_v2, void *)                                                                        \
    X(cuEventCreate, void **, unsigned)                                                            \
    X(cuEventDestroy_v2, void *)                                                                   \
    X(cuEventRecord, void *, cudaStream_t)                                                         \
    X(cuStreamWaitEvent, cudaStream_t, void *, unsigned)

static struct {
#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);
    EACH_DRIVER_CALL(DECLARE)
    bool usable;
} driver;

static void load(void)
{
    const char *memory = getenv("GDA_MEMORY");

    if (memory && strcmp(memory, "host") == 0)
        return;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    bool whole = library != NULL;
#define FIND(name, ...) whole = whole && (*(void **)&driver.name = dlsym(library, #name));
    EACH_DRIVER_CALL(FIND)
    driver.usable = whole && driver.cuInit(0) == 0;
}

bool cuda_in_use(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    return driver.usable;
}

int cuda_device(void)
{
    int device = 0;
    return driver.cuCtxGetDevice(&device) == 0 ? device : 0;
}

static ncclResult_t check(const char *call, const char *name, int error)
{
    const char *why = NULL;

    if (!error)
        return ncclSuccess;
    driver.cuGetErrorString(error, &why);
    return FAIL(ncclUnhandledCudaError, call, "%s: %s", name, why ? why : "unknown error");
}

#define DRIVER(name, ...) check(call, #name, driver.name(__VA_ARGS__))

/* The context is never released: memory that was allocated in it would go with it. */
static ncclResult_t enter(const char *call, int device)
{
    void *context = NULL;

    GDA_TRY(DRIVER(cuDevicePrimaryCtxRetain, &context, device));
    return DRIVER(cuCtxPushCurrent_v2, context);
}

static ncclResult_t leave(ncclResult_t result)
{
    driver.cuCtxPopCurrent_v2(&(void *){NULL});
    return result;
}

ncclResult_t cuda_alloc(const char *call, size_t bytes, void **pointer)
{
    GDA_TRY(enter(call, cuda_device()));
    return leave(DRIVER(cuMemAlloc_v2, pointer, bytes));
}

ncclResult_t cuda_free(const char *call, void *pointer)
{
    GDA_TRY(enter(call, cuda_device()));
    return leave(DRIVER(cuMemFree_v2, pointer));
}

ncclResult_t cuda_stream_wait(const char *call, int device, cudaStream_t waiter,
                              cudaStream_t awaited)
{
    void *event = NULL;

    GDA_TRY(enter(call, device));
    ncclResult_t result = DRIVER(cuEventCreate, &event, EVENT_DISABLE_TIMING);
    if (result != ncclSuccess)
        return leave(result);
    result = DRIVER(cuEventRecord, event, awaited);
    if (result == ncclSuccess)
        result = DRIVER(cuStreamWaitEvent, waiter, event, 0);
    driver.cuEventDestroy_v2(event);
    return leave(result);
}

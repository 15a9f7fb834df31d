/* A stand-in for the GPU driver. */
#include "tests/nic/selftest/driver.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

static char *device, *view;
static _Thread_local int contexts;
static struct copy {
    void *to;
    const void *from;
    size_t bytes;
} pending;

static void *map(size_t bytes, int protection)
{
    return mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

char *driver_memory(char **contents)
{
    *contents = view = map(DRIVER_BYTES, PROT_READ | PROT_WRITE);
    return device = map(DRIVER_BYTES, PROT_NONE);
}

int cuPointerGetAttribute(unsigned *value, int attribute, uintptr_t address)
{
    *value = attribute == 2 ? 2 : 0;
    return address - (uintptr_t)device >= DRIVER_BYTES;
}

int cuDeviceGet(int *handle, int ordinal)
{
    return *handle = ordinal;
}

int cuDevicePrimaryCtxRetain(void **context, int handle)
{
    *context = &device;
    return handle;
}

int cuCtxPushCurrent_v2(void *context)
{
    contexts++;
    return context != &device;
}

int cuCtxPopCurrent_v2(void **context)
{
    *context = &device;
    return --contexts;
}

int cuThreadExchangeStreamCaptureMode(const int *mode)
{
    return !mode;
}

int cuStreamCreate(void **stream, unsigned flags)
{
    *stream = &pending;
    return contexts != 1 || flags != 1;
}

int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    *memory = map(bytes, PROT_READ | PROT_WRITE);
    return contexts != 1 || flags;
}

int cuMemcpyHtoDAsync_v2(const char *to, const void *from, size_t bytes, struct copy *stream)
{
    *stream = (struct copy){view + (to - device), from, bytes};
    return contexts != 1;
}

int cuMemcpyDtoHAsync_v2(void *to, const char *from, size_t bytes, struct copy *stream)
{
    *stream = (struct copy){to, view + (from - device), bytes};
    return contexts != 1;
}

int cuStreamSynchronize(const struct copy *stream)
{
    memcpy(stream->to, stream->from, stream->bytes);
    return 0;
}

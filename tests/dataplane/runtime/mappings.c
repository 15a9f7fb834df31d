/* The model's memory: what is mapped where, and the runtime's calls that allocate and share it. */
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/dataplane/runtime/model.h"

#define MAPPINGS 1024

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct model_mapping mappings[MAPPINGS];
static uint64_t last_id;

/* The GPU's number is what the file has beyond whole pages. */
int model_create(size_t bytes, int device)
{
    int fd = memfd_create("model", MFD_CLOEXEC);

    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)((bytes + 4095) / 4096 * 4096) + device) == 0);
    return fd;
}

int model_owner(int fd)
{
    struct stat file;

    REQUIRE(fstat(fd, &file) == 0);
    return (int)(file.st_size % 4096);
}

char *model_map(struct model_mapping mapping, int protection)
{
    struct model_mapping *slot = mappings;

    if (mapping.kind != MODEL_PINNED) {
        mapping.device = model_owner(mapping.fd);
        int flags = model_loses_writes(model_device, mapping.device) ? MAP_PRIVATE : MAP_SHARED;
        mapping.base = mmap(mapping.base, mapping.bytes, protection,
                            flags | (mapping.base ? MAP_FIXED : 0), mapping.fd, 0);
        REQUIRE(mapping.base != MAP_FAILED);
    }
    pthread_mutex_lock(&lock);
    while (slot->kind)
        REQUIRE(++slot < mappings + MAPPINGS);
    mapping.id = ++last_id;
    *slot = mapping;
    pthread_mutex_unlock(&lock);
    return mapping.base;
}

static struct model_mapping *slot_of(const void *pointer)
{
    for (struct model_mapping *slot = mappings; slot < mappings + MAPPINGS; slot++)
        if (slot->kind && (uintptr_t)pointer - (uintptr_t)slot->base < slot->bytes)
            return slot;
    return NULL;
}

struct model_mapping model_find(const void *pointer)
{
    pthread_mutex_lock(&lock);
    const struct model_mapping *slot = slot_of(pointer);
    struct model_mapping found = slot ? *slot : (struct model_mapping){0};
    pthread_mutex_unlock(&lock);
    return found;
}

void model_unmap(const void *base, enum model_kind kind)
{
    pthread_mutex_lock(&lock);
    struct model_mapping *slot = slot_of(base);
    REQUIRE(slot && slot->base == base && slot->kind == kind);
    if (kind == MODEL_PIECE)
        REQUIRE(mmap(slot->base, slot->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
                     -1, 0) == base);
    else if (kind != MODEL_PINNED)
        munmap(slot->base, slot->bytes);
    if (kind != MODEL_PINNED)
        close(slot->fd);
    slot->kind = MODEL_NONE;
    pthread_mutex_unlock(&lock);
}

gpu_error GPU(Malloc)(void **base, size_t bytes)
{
    if (bytes >> 36)
        return GPU(ErrorMemoryAllocation);
    *base = model_map((struct model_mapping){MODEL_MALLOC, .bytes = bytes,
                                             .fd = model_create(bytes, model_device)},
                      PROT_READ | PROT_WRITE);
    return GPU(Success);
}

gpu_error GPU(Free)(void *base)
{
    model_unmap(base, MODEL_MALLOC);
    return GPU(Success);
}

gpu_error GPU(HostRegister)(void *base, size_t bytes, unsigned flags)
{
    (void)flags;
    model_map((struct model_mapping){MODEL_PINNED, base, .bytes = bytes}, 0);
    return GPU(Success);
}

gpu_error GPU(HostGetDevicePointer)(void **device_ptr, void *base, unsigned flags)
{
    REQUIRE(!flags && model_find(base).kind == MODEL_PINNED);
    *device_ptr = base;
    return GPU(Success);
}

gpu_error GPU(HostUnregister)(void *base)
{
    model_unmap(base, MODEL_PINNED);
    return GPU(Success);
}

struct ipc_handle {
    size_t bytes;
    char path[56];
};

gpu_error GPU(IpcGetMemHandle)(gpu_ipc_handle *handle, void *base)
{
    struct model_mapping found = model_find(base);
    struct ipc_handle made = {.bytes = found.bytes};

    if (found.kind != MODEL_MALLOC || found.base != base)
        return GPU(ErrorInvalidValue);
    snprintf(made.path, sizeof made.path, "/proc/%d/fd/%d", getpid(), found.fd);
    memcpy(handle, &made, sizeof made);
    return GPU(Success);
}

gpu_error GPU(IpcOpenMemHandle)(void **base, gpu_ipc_handle handle, unsigned flags)
{
    struct ipc_handle given;

    (void)flags;
    memcpy(&given, &handle, sizeof given);
    int fd = open(given.path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return GPU(ErrorInvalidValue);
    if (!model_reaches(model_device, model_owner(fd))) {
        close(fd);
        return GPU(ErrorPeerAccessUnsupported);
    }
    *base = model_map((struct model_mapping){MODEL_IPC, .bytes = given.bytes, .fd = fd},
                      PROT_READ | PROT_WRITE);
    return GPU(Success);
}

gpu_error GPU(IpcCloseMemHandle)(void *base)
{
    model_unmap(base, MODEL_IPC);
    return GPU(Success);
}

#ifdef GDA_HIP
gpu_error hipExtMallocWithFlags(void **base, size_t bytes, unsigned flags)
{
    REQUIRE(flags == 3); /* uncached, since this is ROCm 6 */
    gpu_error error = hipMalloc(base, bytes);
    pthread_mutex_lock(&lock);
    if (error == hipSuccess)
        slot_of(*base)->flags = flags;
    pthread_mutex_unlock(&lock);
    return error;
}

gpu_error hipRuntimeGetVersion(int *version)
{
    *version = 60443483;
    return hipSuccess;
}

gpu_error hipMemGetAddressRange(hipDeviceptr_t *base, size_t *bytes, hipDeviceptr_t pointer)
{
    struct model_mapping found = model_find(pointer);

    *base = found.base;
    *bytes = found.bytes;
    return found.kind ? hipSuccess : hipErrorInvalidValue;
}

gpu_error hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer)
{
    struct model_mapping found = model_find(pointer);
    hipMemoryType type = found.kind == MODEL_PINNED ? hipMemoryTypeHost : hipMemoryTypeDevice;

    *attributes = (hipPointerAttribute_t){type, found.device, .devicePointer = (void *)pointer,
                                          .allocationFlags = found.flags};
    return found.kind ? hipSuccess : hipErrorInvalidValue;
}
#else
gpu_error cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    struct model_mapping found = model_find(pointer);
    bool reached = found.device == model_device || model_is_enabled(model_device, found.device);

    attributes->device = found.device;
    attributes->devicePointer = reached ? (void *)pointer : NULL;
    attributes->type = !found.kind                  ? cudaMemoryTypeUnregistered
                       : found.kind == MODEL_PINNED ? cudaMemoryTypeHost
                                                    : cudaMemoryTypeDevice;
    return cudaSuccess;
}
#endif

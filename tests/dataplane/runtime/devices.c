/* The model's GPUs, and what they say of themselves. */
#include <ctype.h>
#include <string.h>

#include "tests/dataplane/runtime/model.h"

#ifdef GDA_HIP
#define PROCESSORS hipDeviceAttributeMultiprocessorCount
typedef hipDeviceAttribute_t attribute;
typedef hipDeviceP2PAttr pair_attribute;
#else
#define PROCESSORS cudaDevAttrMultiProcessorCount
typedef enum cudaDeviceAttr attribute;
typedef enum cudaDeviceP2PAttr pair_attribute;
#endif

_Thread_local int model_device;
static _Atomic unsigned enabled[8]; /* by device, a bit for each peer */

static const char *gpus(void)
{
    const char *given = getenv("MODEL_GPUS");
    return given ? given : "0";
}

bool model_has(const char *trait)
{
    const char *given = getenv("MODEL_TRAIT");
    return given && strstr(given, trait);
}

bool model_is_enabled(int device, int owner)
{
    return enabled[device] >> owner & 1;
}

int model_count(void)
{
    return (int)strlen(gpus());
}

bool model_loses_writes(int device, int owner)
{
    return device != owner && (isupper(gpus()[device]) || isupper(gpus()[owner]));
}

bool model_reaches(int device, int owner)
{
    return gpus()[device] == gpus()[owner] || model_loses_writes(device, owner) ||
           (islower(gpus()[device]) && islower(gpus()[owner]));
}

gpu_error GPU(GetDeviceCount)(int *count)
{
    *count = model_count();
    return GPU(Success);
}

gpu_error GPU(GetDevice)(int *device)
{
    *device = model_device;
    return GPU(Success);
}

gpu_error GPU(SetDevice)(int device)
{
    REQUIRE(device >= 0 && device < model_count());
    model_device = device;
    return GPU(Success);
}

gpu_error GPU(GetDeviceProperties)(gpu_properties *properties, int device)
{
    *properties = (gpu_properties){.name = "Model", .multiProcessorCount = 132};
#ifndef GDA_HIP
    properties->uuid.bytes[0] = (char)(device + 1);
#else
    strcpy(properties->gcnArchName, model_has("gfx1100") ? "gfx1100" : "gfx942:sramecc+:xnack-");
#endif
    (void)device;
    return GPU(Success);
}

gpu_error GPU(DeviceGetPCIBusId)(char *text, int size, int device)
{
    snprintf(text, (size_t)size, "ffff:%02x:00.0", model_has("mig") ? 0 : device);
    return GPU(Success);
}

gpu_error GPU(DeviceGetByPCIBusId)(int *device, const char *text)
{
    *device = (int)strtol(text + 5, NULL, 16);
    return *device != model_device && model_has("hidden") ? GPU(ErrorInvalidDevice) : GPU(Success);
}

gpu_error GPU(DeviceGetAttribute)(int *value, attribute which, int device)
{
    (void)device;
    *value = which == PROCESSORS ? 132 : 0;
#ifndef GDA_HIP
    *value += which == cudaDevAttrMpsEnabled;
    *value += which == cudaDevAttrPageableMemoryAccessUsesHostPageTables && model_has("grace");
    *value += which == cudaDevAttrHostNativeAtomicSupported && model_has("grace");
    if (which == cudaDevAttrComputeCapabilityMajor)
        *value = model_has("ampere") ? 8 : 9;
    if (which == cudaDevAttrGPUDirectRDMAWritesOrdering)
        *value = cudaGPUDirectRDMAWritesOrderingOwner;
    if (which == cudaDevAttrHostNumaId)
        *value = islower(gpus()[device]) ? gpus()[device] - 'a' : device;
#endif
    return GPU(Success);
}

gpu_error GPU(DeviceGetP2PAttribute)(int *value, pair_attribute which, int from, int to)
{
    (void)which;
    *value = model_reaches(from, to) && !islower(gpus()[from]);
    return GPU(Success);
}

gpu_error GPU(DeviceCanAccessPeer)(int *can, int device, int peer)
{
    *can = device != peer && model_reaches(device, peer);
    return GPU(Success);
}

gpu_error GPU(DeviceEnablePeerAccess)(int peer, unsigned flags)
{
    REQUIRE(!flags && peer != model_device);
    if (!model_reaches(model_device, peer))
        return GPU(ErrorPeerAccessUnsupported);
    enabled[model_device] |= model_has("pool") ? 0 : 1U << peer;
    return GPU(Success);
}

gpu_error GPU(MemPoolSetAccess)(GPU(MemPool_t) pool, const struct GPU(MemAccessDesc) * list,
                                size_t count)
{
    REQUIRE(count == 1 && list->flags == GPU(MemAccessFlagsProtReadWrite));
    enabled[list->location.id] |= 1U << model_find(pool).device;
    return GPU(Success);
}

const char *GPU(GetErrorString)(gpu_error error)
{
    return error == GPU(ErrorPeerAccessUnsupported) ? "no peer access" : "refused by the model";
}

gpu_error GPU(GetLastError)(void)
{
    return GPU(Success);
}

gpu_error GPU(FuncGetAttributes)(struct GPU(FuncAttributes) * attributes, const void *kernel)
{
    REQUIRE(kernel);
    memset(attributes, 0, sizeof *attributes);
    return GPU(Success);
}

gpu_error GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(int *blocks, const void *kernel, int lanes,
                                                         size_t shared)
{
    (void)kernel, (void)lanes, (void)shared;
    *blocks = 1;
    return GPU(Success);
}

#ifdef GDA_HIP
gpu_error hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device)
{
    *uuid = (hipUUID){{(char)(device + 1)}};
    return hipSuccess;
}

/* HSA's numbers for PCIe and xGMI. */
gpu_error hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t *type, uint32_t *hops)
{
    REQUIRE(device != peer);
    *type = islower(gpus()[device]) ? 2 : 4;
    *hops = 1;
    return hipSuccess;
}
#else
gpu_error cudaDriverGetVersion(int *version)
{
    *version = model_has("old-driver") ? 12020 : CUDART_VERSION;
    return cudaSuccess;
}

gpu_error cudaDeviceGetLimit(size_t *value, enum cudaLimit limit)
{
    (void)limit;
    *value = 1024;
    return cudaSuccess;
}
#endif

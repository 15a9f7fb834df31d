/* A stand-in for NVML. NVML_GPUS has a word for each GPU, with a letter for each of its links:
 * a digit leads to that GPU, s to a switch, h to a hidden switch, c to a CPU, and - is down.
 * At ! the GPU is lost. Without the variable, the driver is not loaded. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum {
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    DOMAIN = 0xabc, /* which no real GPU is in */
};

struct pci {
    char short_id[16];
    unsigned domain, bus, device, ids, subsystem_ids;
    char id[32];
};

static struct gpu {
    const char *links;
    unsigned index, link_count;
} gpus[10];
static unsigned gpu_count;

/* NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): NVML's own names */
int nvmlInit_v2(void)
{
    const char *text = getenv("NVML_GPUS");

    for (; text && *text && gpu_count < 10; text += strspn(text, " "), gpu_count++) {
        gpus[gpu_count] = (struct gpu){text, gpu_count, (unsigned)strcspn(text, " ")};
        text += gpus[gpu_count].link_count;
    }
    return text ? 0 : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void)
{
    gpu_count = 0;
    return 0;
}

const char *nvmlErrorString(int error)
{
    return error == GPU_IS_LOST ? "GPU is lost" : "Driver Not Loaded";
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = gpu_count;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu)
{
    *gpu = &gpus[index];
    return 0;
}

int nvmlDeviceGetPciInfo_v3(const struct gpu *gpu, struct pci *pci)
{
    *pci = (struct pci){.domain = DOMAIN, .bus = gpu->index, .ids = 0x233010de};
    return 0;
}

int nvmlDeviceGetName(const struct gpu *gpu, char *name, unsigned size)
{
    (void)gpu;
    snprintf(name, size, "Stand-in");
    return 0;
}

int nvmlDeviceGetUUID(const struct gpu *gpu, char *uuid, unsigned size)
{
    snprintf(uuid, size, "GPU-%08x-1111-2222-3333-444444444444", gpu->index);
    return 0;
}

int nvmlDeviceGetNvLinkState(const struct gpu *gpu, unsigned link, int *active)
{
    if (link >= gpu->link_count)
        return link < 18 ? NOT_SUPPORTED : INVALID_ARGUMENT;
    *active = gpu->links[link] != '-';
    return gpu->links[link] == '!' ? GPU_IS_LOST : 0;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const struct gpu *gpu, unsigned link, struct pci *pci)
{
    *pci = (struct pci){.domain = DOMAIN, .bus = (unsigned)(gpu->links[link] - '0')};
    return gpu->links[link] == 'h' ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const struct gpu *gpu, unsigned link, int *type)
{
    char end = gpu->links[link];

    *type = end == 'c' ? 1 : end == 's' ? 2 : end == 'h' ? 0xff : 0;
    return 0;
}
/* NOLINTEND(readability-identifier-naming, misc-use-internal-linkage) */

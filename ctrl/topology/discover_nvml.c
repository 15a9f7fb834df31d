/* What NVIDIA's management library knows and sysfs does not: NVLinks, and the GPUs of a sandbox
 * that shows no PCI devices. The library comes with the driver, so it is loaded at run time. */
#include <dlfcn.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/gpu_links.h"

/* As nvml.h has them. Every call returns 0 or an error's number. */
enum {
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_END_GPU = 0,
    NVML_END_CPU = 1,
    NVML_TEXT_SIZE = 96,
    NVML_LINKS = 64, /* more than any GPU has */
};

struct nvml_pci {
    char short_id[16];
    unsigned domain, bus, device, ids, subsystem_ids;
    char id[32];
};

struct nvml {
    void *library;
    int (*init)(void);
    int (*shutdown)(void);
    const char *(*error_text)(int error);
    int (*count)(unsigned *count);
    int (*device)(unsigned index, void **device);
    int (*pci)(void *device, struct nvml_pci *pci);
    int (*name)(void *device, char *name, unsigned size);
    int (*uuid)(void *device, char *uuid, unsigned size);
    int (*link_state)(void *device, unsigned link, int *active);
    int (*link_end_pci)(void *device, unsigned link, struct nvml_pci *pci);
    int (*link_end_type)(void *device, unsigned link, int *type);

    int gpu_count;
    struct {
        struct topo_node *node;
        void *device;
    } gpus[TOPO_MAX_GPUS];
};

static bool load_nvml(struct nvml *nvml)
{
    const struct {
        const char *name;
        void *pointer;
    } calls[] = {
        {"nvmlInit_v2", (void *)&nvml->init},
        {"nvmlShutdown", (void *)&nvml->shutdown},
        {"nvmlErrorString", (void *)&nvml->error_text},
        {"nvmlDeviceGetCount_v2", (void *)&nvml->count},
        {"nvmlDeviceGetHandleByIndex_v2", (void *)&nvml->device},
        {"nvmlDeviceGetPciInfo_v3", (void *)&nvml->pci},
        {"nvmlDeviceGetName", (void *)&nvml->name},
        {"nvmlDeviceGetUUID", (void *)&nvml->uuid},
        {"nvmlDeviceGetNvLinkState", (void *)&nvml->link_state},
        {"nvmlDeviceGetNvLinkRemotePciInfo_v2", (void *)&nvml->link_end_pci},
        {"nvmlDeviceGetNvLinkRemoteDeviceType", (void *)&nvml->link_end_type},
    };
    void *symbol = nvml->library = dlopen("libnvidia-ml.so.1", RTLD_NOW);

    for (size_t i = 0; symbol && i < sizeof(calls) / sizeof(*calls); i++) {
        symbol = dlsym(nvml->library, calls[i].name);
        memcpy(calls[i].pointer, (const void *)&symbol, sizeof(symbol));
    }
    return symbol;
}

static void note_failure(struct discovery *discovery, const char *why)
{
    discovery->host->nvml_error = load_strdup(&discovery->topo->load, why);
}

static bool succeeded(struct discovery *discovery, int error)
{
    if (error)
        note_failure(discovery, discovery->nvml->error_text(error));
    return !error;
}

static topo_bus bus_of(const struct nvml_pci *pci)
{
    return TOPO_BUS_KNOWN | (topo_bus)pci->domain << 24 | (pci->bus & 0xff) << 16 |
           (pci->device & 0xff) << 8;
}

static const char *ask_text(struct discovery *discovery, void *device,
                            int (*ask)(void *device, char *text, unsigned size))
{
    char text[NVML_TEXT_SIZE + 1] = "";

    if (ask(device, text, NVML_TEXT_SIZE) != 0 || !*text)
        return NULL;
    text_repair(text);
    return load_strdup(&discovery->topo->load, text);
}

static void add_gpu(struct discovery *discovery, unsigned index)
{
    struct nvml *nvml = discovery->nvml;
    struct nvml_pci pci = {0};
    void *device = NULL;

    if (!succeeded(discovery, nvml->device(index, &device)) ||
        !succeeded(discovery, nvml->pci(device, &pci)))
        return;
    struct topo_node *gpu = topo_find_bus(discovery->host, bus_of(&pci));
    if (!gpu) {
        gpu = topo_add_node(discovery->topo, discovery->host, NULL, TOPO_GPU, NOWHERE);
        if (!gpu)
            return;
        gpu->bus = bus_of(&pci);
        gpu->vendor = TOPO_NVIDIA;
        gpu->device = (uint16_t)(pci.ids >> 16);
    }
    if (gpu->kind != TOPO_GPU)
        return;
    gpu->model = gpu->model ? gpu->model : ask_text(discovery, device, nvml->name);
    gpu->uuid = gpu->uuid ? gpu->uuid : ask_text(discovery, device, nvml->uuid);
    nvml->gpus[nvml->gpu_count].node = gpu;
    nvml->gpus[nvml->gpu_count++].device = device;
}

void discover_nvml_gpus(struct discovery *discovery)
{
    struct nvml *nvml = load_alloc(&discovery->topo->load, sizeof(*nvml));
    unsigned count = 0;

    if (!nvml)
        return;
    discovery->nvml = nvml;
    if (!load_nvml(nvml))
        note_failure(discovery, dlerror());
    else if (succeeded(discovery, nvml->init()))
        succeeded(discovery, nvml->count(&count));
    for (unsigned i = 0; i < count && i < TOPO_MAX_GPUS; i++)
        add_gpu(discovery, i);
}

/* A virtual machine may hide what is at the far end, which NCCL too then takes for a switch. */
static void add_link(struct discovery *discovery, const struct topo_node *gpu, void *device,
                     unsigned link)
{
    const struct nvml *nvml = discovery->nvml;
    struct nvml_pci pci = {0};
    int type = 0;
    const struct topo_node *end = nvml->link_end_pci(device, link, &pci) == 0
                                      ? topo_find_bus(discovery->host, bus_of(&pci))
                                      : NULL;

    if ((end && end->kind == TOPO_GPU) || (nvml->link_end_type(device, link, &type) == 0 &&
                                           (type == NVML_END_GPU || type == NVML_END_CPU)))
        topo_add_links(discovery->topo, discovery->host, gpu, end, 1);
    else
        gpu->links->switches++;
}

static void add_links(struct discovery *discovery, struct topo_node *gpu, void *device)
{
    topo_know_links(discovery->topo, gpu, TOPO_NVLINK);
    for (unsigned link = 0; gpu->links && link < NVML_LINKS; link++) {
        int active = 0, error = discovery->nvml->link_state(device, link, &active);

        if (error == NVML_INVALID_ARGUMENT || error == NVML_NOT_SUPPORTED)
            continue;
        if (!succeeded(discovery, error))
            gpu->links = NULL;
        else if (active)
            add_link(discovery, gpu, device, link);
        else
            gpu->links->down++;
    }
}

void discover_nvlinks(struct discovery *discovery)
{
    const struct nvml *nvml = discovery->nvml;

    for (int i = 0; i < nvml->gpu_count && !discovery->topo->load.failed; i++)
        add_links(discovery, nvml->gpus[i].node, nvml->gpus[i].device);
    if (nvml->shutdown)
        nvml->shutdown();
}

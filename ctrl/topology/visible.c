/* Follows CUDA_VISIBLE_DEVICES and its ROCm counterparts, for display alone: a rank finds its GPU
 * by the bus id that the runtime reports. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"

/* GPUs in the order in which a runtime numbers them. */
struct gpu_list {
    const struct topo_node *gpus[TOPO_MAX_GPUS];
    int count;
    bool order_unknown; /* so that an index names no particular GPU */
    bool unsure;
};

/* The index in the list of the GPU that an index or the start of a UUID names, or -1. */
static int resolve(struct gpu_list *list, const char *item)
{
    const char *start = topo_bare_uuid(item);
    uint64_t index = 0;
    int found = -1, matches = 0;
    bool unnamed = false;

    if (text_whole_number(item, 10, TOPO_MAX_GPUS, &index)) {
        list->unsure = list->unsure || list->order_unknown;
        return (int)index < list->count ? (int)index : -1;
    }
    for (int i = 0; start != item && i < list->count; i++) {
        const char *uuid = list->gpus[i]->uuid;
        unnamed = unnamed || !uuid;
        if (uuid && strncasecmp(topo_bare_uuid(uuid), start, strlen(start)) == 0) {
            found = i;
            matches++;
        }
    }
    list->unsure = list->unsure || (unnamed && !matches) || text_starts(item, "MIG-");
    return matches == 1 ? found : -1;
}

/* Keeps the GPUs that the variable lists. Like the runtimes, it stops at the first bad item. */
static bool narrow(struct gpu_list *list, const char *variable)
{
    const char *text = getenv(variable);
    const struct topo_node *kept[TOPO_MAX_GPUS];
    bool taken[TOPO_MAX_GPUS] = {0};
    int count = 0;

    if (!text || list->count == 0)
        return false;
    for (text += strspn(text, " "); *text; text += strspn(text, ", ")) {
        char item[64] = "";
        size_t length = strcspn(text, ", ");
        memcpy(item, text, length < sizeof(item) ? length : sizeof(item) - 1);
        text += length;
        int found = resolve(list, item);
        if (found < 0 || taken[found])
            break;
        taken[found] = true;
        kept[count++] = list->gpus[found];
    }
    memcpy(list->gpus, kept, (size_t)count * sizeof(void *));
    list->count = count;
    return true;
}

/* A container's driver files list only the GPUs that it was given, and those are all that count. */
static struct gpu_list all_gpus(const struct topo_host *host, unsigned vendor)
{
    struct gpu_list list = {0};
    bool any_uuid = false;

    for (int i = 0; vendor == TOPO_NVIDIA && i < host->gpu_count; i++)
        any_uuid = any_uuid || (host->gpus[i]->vendor == vendor && host->gpus[i]->uuid);
    for (int i = 0; i < host->gpu_count; i++)
        if (host->gpus[i]->vendor == vendor && (!any_uuid || host->gpus[i]->uuid))
            list.gpus[list.count++] = host->gpus[i];
    return list;
}

bool topo_ordinals(const struct topo_host *host, int ordinals[static TOPO_MAX_GPUS])
{
    struct gpu_list cuda = all_gpus(host, TOPO_NVIDIA), hip = all_gpus(host, TOPO_AMD);
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = order && strcmp(order, "PCI_BUS_ID") == 0;

    /* CUDA puts the fastest GPU first, which among equals is the order of the bus. */
    for (int i = 1; !by_bus && i < cuda.count; i++)
        cuda.order_unknown = cuda.order_unknown || cuda.gpus[i]->device != cuda.gpus[0]->device;
    bool by_cuda = narrow(&cuda, "CUDA_VISIBLE_DEVICES");
    bool by_rocr = narrow(&hip, "ROCR_VISIBLE_DEVICES");
    bool by_hip = narrow(&hip, "HIP_VISIBLE_DEVICES") || narrow(&hip, "CUDA_VISIBLE_DEVICES") ||
                  narrow(&hip, "GPU_DEVICE_ORDINAL");
    if (!by_cuda && !by_rocr && !by_hip)
        return false;
    for (int i = 0; i < host->gpu_count; i++) {
        const struct gpu_list *list = host->gpus[i]->vendor == TOPO_AMD ? &hip : &cuda;
        ordinals[i] = list->unsure ? TOPO_UNSURE : TOPO_HIDDEN;
        for (int j = 0; !list->unsure && j < list->count; j++)
            if (list->gpus[j] == host->gpus[i])
                ordinals[i] = j;
    }
    return true;
}

/* Follows CUDA_VISIBLE_DEVICES and its ROCm counterparts, for display alone: a rank finds its GPU
 * by the bus id that the runtime reports. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"

/* GPUs in the order in which a runtime numbers them. */
struct view {
    const struct topo_node *gpus[TOPO_MAX_GPUS];
    int count;
    bool unsure;
};

static const char *bare_uuid(const char *uuid)
{
    return strncasecmp(uuid, "GPU-", 4) == 0 ? uuid + 4 : uuid;
}

/* The place in the view of the GPU that an index or the start of a UUID names, or -1. */
static int resolve(struct view *view, const char *item, bool ordered)
{
    const char *start = bare_uuid(item);
    uint64_t index = 0;
    int found = -1, matches = 0;
    bool unnamed = false;

    if (text_whole_number(item, 10, TOPO_MAX_GPUS, &index)) {
        view->unsure = view->unsure || !ordered;
        return (int)index < view->count ? (int)index : -1;
    }
    for (int i = 0; start != item && i < view->count; i++) {
        const char *uuid = view->gpus[i]->uuid;
        unnamed = unnamed || !uuid;
        if (uuid && strncasecmp(bare_uuid(uuid), start, strlen(start)) == 0) {
            found = i;
            matches++;
        }
    }
    view->unsure = view->unsure || (unnamed && !matches) || text_starts(item, "MIG-");
    return matches == 1 ? found : -1;
}

/* Keeps the GPUs that the variable lists. Like the runtimes, it stops at the first bad item. */
static bool narrow(struct view *view, const char *variable, bool ordered)
{
    const char *text = getenv(variable);
    const struct topo_node *kept[TOPO_MAX_GPUS];
    bool taken[TOPO_MAX_GPUS] = {0};
    int count = 0;

    if (!text || view->count == 0)
        return false;
    for (text += strspn(text, " "); *text; text += strspn(text, ", ")) {
        char item[64] = "";
        size_t length = strcspn(text, ", ");
        memcpy(item, text, length < sizeof(item) ? length : sizeof(item) - 1);
        text += length;
        int place = resolve(view, item, ordered);
        if (place < 0 || taken[place])
            break;
        taken[place] = true;
        kept[count++] = view->gpus[place];
    }
    memcpy(view->gpus, kept, (size_t)count * sizeof(void *));
    view->count = count;
    return true;
}

/* A container's driver files list only the GPUs that it was given, and those are all that count. */
static struct view whole_view(const struct topo_host *host, unsigned vendor)
{
    struct view view = {0};
    bool any_uuid = false;

    for (int i = 0; vendor == TOPO_NVIDIA && i < host->gpu_count; i++)
        any_uuid = any_uuid || (host->gpus[i]->vendor == vendor && host->gpus[i]->uuid);
    for (int i = 0; i < host->gpu_count; i++)
        if (host->gpus[i]->vendor == vendor && (!any_uuid || host->gpus[i]->uuid))
            view.gpus[view.count++] = host->gpus[i];
    return view;
}

bool topo_ordinals(const struct topo_host *host, int ordinals[static TOPO_MAX_GPUS])
{
    struct view cuda = whole_view(host, TOPO_NVIDIA), hip = whole_view(host, TOPO_AMD);
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool alike = true;

    /* CUDA puts the fastest GPU first, which among equals is the order of the bus. */
    for (int i = 1; i < cuda.count; i++)
        alike = alike && cuda.gpus[i]->device == cuda.gpus[0]->device;
    bool by_cuda =
        narrow(&cuda, "CUDA_VISIBLE_DEVICES", alike || (order && strcmp(order, "PCI_BUS_ID") == 0));
    bool by_rocr = narrow(&hip, "ROCR_VISIBLE_DEVICES", true);
    bool by_hip = narrow(&hip, "HIP_VISIBLE_DEVICES", true) ||
                  narrow(&hip, "CUDA_VISIBLE_DEVICES", true) ||
                  narrow(&hip, "GPU_DEVICE_ORDINAL", true);
    if (!by_cuda && !by_rocr && !by_hip)
        return false;
    for (int i = 0; i < host->gpu_count; i++) {
        const struct view *view = host->gpus[i]->vendor == TOPO_AMD ? &hip : &cuda;
        ordinals[i] = view->unsure ? TOPO_UNSURE : TOPO_HIDDEN;
        for (int j = 0; !view->unsure && j < view->count; j++)
            if (view->gpus[j] == host->gpus[i])
                ordinals[i] = j;
    }
    return true;
}

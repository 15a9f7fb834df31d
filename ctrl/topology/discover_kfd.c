/* What the compute driver of AMD's GPUs says of them in sysfs: their order and their xGMI links. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/sysfs.h"

#define KFD_NODES "/sys/class/kfd/kfd/topology/nodes"

enum {
    KFD_XGMI = 11 /* a link's type */
};

static uint64_t property(const char *text, const char *name)
{
    const char *value = sysfs_field(text, name);
    uint64_t number = 0;

    return value && text_number(&value, 10, UINT32_MAX, &number) ? number : 0;
}

/* NULL for a CPU's node, and for that of a GPU that a container may not use. */
static struct topo_node *gpu_of(const struct discovery *discovery, const char *node)
{
    struct sysfs_text file;
    const char *text = sysfs_read(discovery->root, &file, KFD_NODES "/%s/properties", node);
    uint64_t location = property(text, "location_id") & 0xffff;
    struct topo_node *gpu =
        topo_find_bus(discovery->host, TOPO_BUS_KNOWN | property(text, "domain") << 24 |
                                           location >> 8 << 16 | (location >> 3 & 0x1f) << 8);

    return property(text, "simd_count") && gpu && gpu->kind == TOPO_GPU ? gpu : NULL;
}

/* ROCm numbers GPUs in the order of the kernel's compute nodes, which is not that of the bus. */
void discover_amd_order(struct discovery *discovery)
{
    struct sysfs_list nodes = sysfs_list(discovery->root, KFD_NODES);
    int next = 0;

    for (const char *name = sysfs_next(&nodes); name; name = sysfs_next(&nodes)) {
        struct topo_node *gpu = gpu_of(discovery, name);
        if (gpu && gpu->index < 0)
            gpu->index = next++;
    }
}

/* The least bandwidth is that of one link, and the most is that of all that join the two GPUs. */
static void add_link(struct discovery *discovery, const struct topo_node *gpu, const char *text)
{
    uint64_t one = property(text, "min_bandwidth"), all = property(text, "max_bandwidth");
    const char *to = sysfs_field(text, "node_to");
    struct sysfs_text file;

    if (!to || property(text, "type") != KFD_XGMI || !topo_xgmi_is_direct(property(text, "weight")))
        return;
    const char *node = strndupa(to, strspn(to, "0123456789"));
    const struct topo_node *peer = gpu_of(discovery, node);
    bool hidden = !*sysfs_read(discovery->root, &file, KFD_NODES "/%s/properties", node);
    bool counted = one && all >= one && all / one <= TOPO_MAX_LINKS;
    /* Each partition of a GPU has a node of its own. */
    if (hidden || (peer && peer != gpu && !topo_direct_links(gpu, peer)))
        topo_add_links(discovery->topo, discovery->host, gpu, peer,
                       counted ? (int)(all / one) : TOPO_UNCOUNTED);
}

static void add_links(struct discovery *discovery, struct topo_node *gpu, const char *node)
{
    struct sysfs_list links = sysfs_list(discovery->root, KFD_NODES "/%s/io_links", node);
    struct sysfs_text file;

    if (links.count)
        topo_know_links(discovery->topo, gpu, TOPO_XGMI);
    for (const char *name = sysfs_next(&links); name; name = sysfs_next(&links))
        add_link(
            discovery, gpu,
            sysfs_read(discovery->root, &file, KFD_NODES "/%s/io_links/%s/properties", node, name));
}

void discover_xgmi(struct discovery *discovery)
{
    struct sysfs_list nodes = sysfs_list(discovery->root, KFD_NODES);

    for (const char *name = sysfs_next(&nodes); name; name = sysfs_next(&nodes)) {
        struct topo_node *gpu = gpu_of(discovery, name);
        if (gpu && !gpu->links)
            add_links(discovery, gpu, name);
    }
}

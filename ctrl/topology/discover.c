/* Discovers this host: runs the steps, and adds what the GPU drivers say if they are loaded. */
#include "ctrl/topology/discover.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/sysfs.h"

#define KFD_NODES "/sys/class/kfd/kfd/topology/nodes"

const char *topo_root(const char *sysroot)
{
    const char *root = sysroot ? sysroot : getenv("HWLOC_FSROOT");

    return root && strcmp(root, "/") != 0 ? root : "";
}

static const char *copy_line(struct discovery *discovery, const char *text)
{
    size_t length = text ? strcspn(text, "\n") : 0;

    return length && length <= LIMIT_NAME_BYTES ? load_copy(&discovery->topo->load, text, length)
                                                : NULL;
}

static void describe_gpu(struct discovery *discovery, struct topo_node *gpu)
{
    const char *root = discovery->root;
    struct sysfs_text file;
    char id[TOPO_ID_SIZE];

    topo_bus_text(gpu->bus, id);
    if (gpu->vendor == TOPO_AMD) {
        gpu->model =
            copy_line(discovery, sysfs_read(root, &file, SYSFS_PCI "/%s/product_name", id));
        gpu->uuid = copy_line(discovery, sysfs_read(root, &file, SYSFS_PCI "/%s/unique_id", id));
        return;
    }
    sysfs_read(root, &file, "/proc/driver/nvidia/gpus/%s/information", id);
    gpu->model = copy_line(discovery, sysfs_field(file.text, "Model"));
    gpu->uuid = copy_line(discovery, sysfs_field(file.text, "GPU UUID"));
}

static uint64_t property(const char *text, const char *name)
{
    const char *value = sysfs_field(text, name);
    uint64_t number = 0;

    return value && text_number(&value, 10, UINT32_MAX, &number) ? number : 0;
}

/* ROCm numbers GPUs in the order of the kernel's compute nodes, which is not that of the bus. */
static void number_amd_gpus(struct discovery *discovery)
{
    struct sysfs_list nodes = sysfs_list(discovery->root, KFD_NODES);
    struct sysfs_text file;
    int next = 0;

    for (const char *name = sysfs_next(&nodes); name; name = sysfs_next(&nodes)) {
        const char *text = sysfs_read(discovery->root, &file, KFD_NODES "/%s/properties", name);
        uint64_t location = property(text, "location_id") & 0xffff;
        struct topo_node *gpu =
            topo_find_bus(discovery->host, TOPO_BUS_KNOWN | property(text, "domain") << 24 |
                                               location >> 8 << 16 | (location >> 3 & 0x1f) << 8);
        if (property(text, "simd_count") && gpu && gpu->kind == TOPO_GPU && gpu->index < 0)
            gpu->index = next++;
    }
}

bool topo_discover(struct topo *topo, const char *root, const struct topo_filter *filter,
                   enum topo_method method)
{
    struct discovery discovery = {topo, topo_add_host(topo), root};
    struct sysfs_text name;

    topo->format = "discovery";
    if (*root && !sysfs_exists(root, "/sys/."))
        return load_fail(&topo->load, NOWHERE,
                         "%s has no sys folder; a sysroot is the folder above sys and proc", root);
    if (!*sysfs_read(root, &name, "/proc/sys/kernel/hostname") && !*root)
        gethostname(name.text, LIMIT_NAME_BYTES);
    if (!discovery.host ||
        !topo_name_host(topo, NOWHERE, *name.text ? name.text : TOPO_ANY_HOST, TOPO_ONE_NAME))
        return false;
    discover_tree(&discovery, method);
    discover_ports(&discovery, filter);
    for (int i = 0; i < discovery.host->node_count; i++)
        if (discovery.host->nodes[i]->kind == TOPO_GPU)
            describe_gpu(&discovery, discovery.host->nodes[i]);
    number_amd_gpus(&discovery);
    return topo_finish(topo, discovery.host);
}

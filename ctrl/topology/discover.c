/* Discovers this host: runs the steps, and adds what the GPU drivers say if they are loaded. */
#include "ctrl/topology/discover.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/topology/sysfs.h"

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

bool topo_discover(struct topo *topo, const char *root, const struct topo_filter *filter,
                   enum topo_method method)
{
    struct discovery discovery = {.topo = topo, .host = topo_add_host(topo), .root = root};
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
    discover_amd_order(&discovery);
    if (method == TOPO_WITH_LIBRARIES && !*root)
        discover_nvml_gpus(&discovery);
    bool finished = topo_finish(topo, discovery.host);
    if (finished)
        discover_data_direct(&discovery);
    if (finished && method == TOPO_WITH_LIBRARIES)
        discover_xgmi(&discovery);
    if (discovery.nvml)
        discover_nvlinks(&discovery);
    return !topo->load.failed;
}

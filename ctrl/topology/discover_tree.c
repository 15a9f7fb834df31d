/* NUMA nodes and the PCIe tree. hwloc gives both. Its usual builds drop PCI domains above 16 bits,
 * and it cannot see bridges in a tree that was saved without config files, so a device's path in
 * sysfs is used where that says more. */
#include <string.h>

#include <hwloc.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/sysfs.h"

#define NUMA_NODES "/sys/devices/system/node"

/* The way up from a device to its host bridge: the device first, then each bridge. */
struct pci_chain {
    topo_bus buses[TOPO_MAX_DEPTH];
    int count;
};

/* NULL where hwloc has nothing to go on. It would complain of that on stderr. */
static hwloc_topology_t load_hwloc(const char *root)
{
    /* These talk to GPU drivers and X servers, or move the calling thread from core to core. */
    static const char *const unwanted[] = {"x86",  "pci",  "gl",   "opencl",
                                           "cuda", "nvml", "rsmi", "levelzero"};
    hwloc_topology_t machine = NULL;

    if (!sysfs_exists(root, "/sys/devices/system/cpu/cpu0/topology") ||
        hwloc_topology_init(&machine) != 0)
        return NULL;
    for (size_t i = 0; i < sizeof(unwanted) / sizeof(*unwanted); i++)
        hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                      unwanted[i]);
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc_topology_set_cache_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_type_filter(machine, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(machine, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (hwloc_topology_load(machine) == 0)
        return machine;
    hwloc_topology_destroy(machine);
    return NULL;
}

static topo_bus bus_of(const struct hwloc_pcidev_attr_s *pci)
{
    return TOPO_BUS_KNOWN | (topo_bus)pci->domain << 24 | (topo_bus)pci->bus << 16 |
           (topo_bus)pci->dev << 8 | pci->func;
}

static struct pci_chain chain_from_hwloc(hwloc_obj_t object)
{
    struct pci_chain chain = {0};

    for (; object && chain.count < TOPO_MAX_DEPTH; object = object->parent) {
        if (object->type == HWLOC_OBJ_PCI_DEVICE)
            chain.buses[chain.count++] = bus_of(&object->attr->pcidev);
        else if (object->type == HWLOC_OBJ_BRIDGE &&
                 object->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI)
            chain.buses[chain.count++] = bus_of(&object->attr->bridge.upstream.pci);
    }
    return chain;
}

/* The path ends as in pci0000:00/0000:00:01.0/0000:01:00.0. */
static struct pci_chain chain_from_path(const char *root, const char *id)
{
    struct pci_chain chain = {.buses = {topo_bus_parse(id)}, .count = 1};
    char path[PATH_MAX];

    sysfs_resolve(root, path, SYSFS_PCI "/%s/..", id);
    for (char *last; chain.count < TOPO_MAX_DEPTH && (last = strrchr(path, '/')); chain.count++) {
        chain.buses[chain.count] = topo_bus_parse(last + 1);
        if (!chain.buses[chain.count])
            break;
        *last = '\0';
    }
    return chain;
}

/* Firmware that gives no locality reports node -1, which is never taken for node 0 unless that is
 * the only one. */
static struct topo_node *locality(struct discovery *discovery, hwloc_topology_t machine,
                                  hwloc_obj_t object, const char *id)
{
    int numa = sysfs_number(discovery->root, SYSFS_PCI "/%s/numa_node", id);
    hwloc_obj_t ancestor = object ? hwloc_get_non_io_ancestor_obj(machine, object) : NULL;
    struct sysfs_text file;

    if (numa < 0 && ancestor && hwloc_bitmap_weight(ancestor->nodeset) == 1)
        numa = hwloc_bitmap_first(ancestor->nodeset);
    hwloc_bitmap_t own =
        topo_cpus_from_list(sysfs_read(discovery->root, &file, SYSFS_PCI "/%s/local_cpulist", id));
    const char *list =
        topo_cpus_to_list(&discovery->topo->load, own || !ancestor ? own : ancestor->cpuset);
    hwloc_bitmap_free(own);
    return topo_numa_node(discovery->topo, discovery->host, numa, list, NOWHERE);
}

/* A host bridge is known by the domain and bus of the devices right below it. */
static struct topo_node *host_bridge(struct discovery *discovery, struct topo_node *numa,
                                     topo_bus top)
{
    for (int i = 0; i < discovery->host->node_count; i++) {
        struct topo_node *node = discovery->host->nodes[i], *parent = node->parent;
        if (parent && parent->kind == TOPO_HOST_BRIDGE && parent->parent == numa &&
            node->bus >> 16 == top >> 16)
            return parent;
    }
    return topo_add_node(discovery->topo, discovery->host, numa, TOPO_HOST_BRIDGE, NOWHERE);
}

/* The node for chain->buses[level], made together with all that is missing above it. */
static struct topo_node *add_chain(struct discovery *discovery, struct topo_node *numa,
                                   const struct pci_chain *chain, int level)
{
    topo_bus bus = chain->buses[level];
    struct topo_node *node = topo_find_bus(discovery->host, bus);

    if (node)
        return node;
    struct topo_node *parent = level + 1 < chain->count
                                   ? add_chain(discovery, numa, chain, level + 1)
                                   : host_bridge(discovery, numa, bus);
    node = topo_add_node(discovery->topo, discovery->host, parent, TOPO_PCI_BRIDGE, NOWHERE);
    if (!node)
        return NULL;
    node->bus = bus;
    node->link = discover_link(discovery->root, bus, "current");
    return node;
}

struct topo_link discover_link(const char *root, topo_bus bus, const char *which)
{
    char id[TOPO_ID_SIZE] = "";

    topo_bus_text(bus, id);
    int width = sysfs_number(root, SYSFS_PCI "/%s/%s_link_width", id, which);
    return (struct topo_link){
        .speed = sysfs_thousandths(root, SYSFS_PCI "/%s/%s_link_speed", id, which),
        .width = width > 0 && width <= 32 ? width : 0, /* 63 and 255 mean unknown */
    };
}

static void add_device(struct discovery *discovery, hwloc_topology_t machine, const char *id)
{
    const char *root = discovery->root;
    topo_bus bus = topo_bus_parse(id);
    int pci_class = sysfs_number(root, SYSFS_PCI "/%s/class", id) >> 8;
    struct topo_node probe = {0};

    /* The class alone rules out most devices, at one read each. */
    topo_identify(&probe, (unsigned)pci_class, 0, 0);
    if (!bus || probe.kind == TOPO_OTHER)
        return;
    unsigned vendor = sysfs_number(root, SYSFS_PCI "/%s/vendor", id) & 0xffff;
    unsigned device = sysfs_number(root, SYSFS_PCI "/%s/device", id) & 0xffff;
    topo_identify(&probe, (unsigned)pci_class, vendor, device);
    if (probe.kind == TOPO_OTHER)
        return;

    hwloc_obj_t object = machine ? hwloc_get_pcidev_by_busidstring(machine, id) : NULL;
    struct pci_chain known = chain_from_hwloc(object), seen = chain_from_path(root, id);
    struct topo_node *numa = locality(discovery, machine, object, id);
    struct topo_node *node =
        add_chain(discovery, numa, seen.count > known.count ? &seen : &known, 0);
    if (node)
        topo_identify(node, (unsigned)pci_class, vendor, device);
}

/* Nodes with no device count too, as a hint file may move a GPU to one. */
static void add_numa_nodes(struct discovery *discovery)
{
    struct sysfs_list nodes = sysfs_list(discovery->root, NUMA_NODES);
    struct sysfs_text file;

    for (const char *name = sysfs_next(&nodes); name; name = sysfs_next(&nodes)) {
        const char *digits = text_starts(name, "node") ? name + strlen("node") : "";
        uint64_t id = 0;
        if (!text_number(&digits, 10, INT_MAX, &id))
            continue;
        hwloc_bitmap_t cpus =
            topo_cpus_from_mask(sysfs_read(discovery->root, &file, NUMA_NODES "/%s/cpumap", name));
        const char *list = topo_cpus_to_list(&discovery->topo->load, cpus);
        if (list)
            topo_numa_node(discovery->topo, discovery->host, (int)id, list, NOWHERE);
        hwloc_bitmap_free(cpus);
    }
}

void discover_tree(struct discovery *discovery, enum topo_method method)
{
    hwloc_topology_t machine = method == TOPO_WITH_LIBRARIES ? load_hwloc(discovery->root) : NULL;
    struct sysfs_list devices = sysfs_list(discovery->root, SYSFS_PCI);
    int count = machine ? hwloc_get_nbobjs_by_type(machine, HWLOC_OBJ_NUMANODE) : 0;

    for (int i = 0; i < count; i++) {
        hwloc_obj_t numa = hwloc_get_obj_by_type(machine, HWLOC_OBJ_NUMANODE, (unsigned)i);
        topo_numa_node(discovery->topo, discovery->host, (int)numa->os_index,
                       topo_cpus_to_list(&discovery->topo->load, numa->cpuset), NOWHERE);
    }
    if (!machine)
        add_numa_nodes(discovery);
    for (const char *id = sysfs_next(&devices); id; id = sysfs_next(&devices))
        add_device(discovery, machine, id);
    if (machine)
        hwloc_topology_destroy(machine);
}

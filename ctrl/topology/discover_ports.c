/* NICs' ports. sysfs lists them, in a saved tree too. On the running machine libibverbs adds what
 * sysfs cannot say: the MTU, Data Direct, and whether this process may open the device. */
#include <dlfcn.h>
#include <string.h>

#include <infiniband/verbs.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/sysfs.h"

#define ROCE_HEADERS 96 /* what the kernel sets aside from an interface's MTU */

/* The NIC that is the last PCI device on the way to an RDMA device or an interface. */
static struct topo_node *owner(const struct discovery *discovery, const char *folder,
                               const char *name)
{
    char path[PATH_MAX];

    if (!*sysfs_resolve(discovery->root, path, "%s/%s/device", folder, name))
        sysfs_resolve(discovery->root, path, "%s/%s", folder, name);
    for (char *last = strrchr(path, '/'); last; last = strrchr(path, '/')) {
        topo_bus bus = topo_bus_parse(last + 1);
        struct topo_node *node = topo_find_bus(discovery->host, bus);
        if (bus)
            return node && node->kind == TOPO_NIC ? node : NULL;
        *last = '\0';
    }
    return NULL;
}

/* The largest RDMA packet that the port's Ethernet interface carries, or 0 if that is unknown. */
static int roce_mtu(const char *root, const char *device, int number)
{
    struct sysfs_text interface;
    int mtu = -1, packet = 4096;

    if (*sysfs_read(root, &interface, SYSFS_RDMA "/%s/ports/%d/gid_attrs/ndevs/0", device, number))
        mtu = sysfs_number(root, SYSFS_NET "/%s/mtu", interface.text);
    struct sysfs_list own = sysfs_list(root, SYSFS_RDMA "/%s/device/net", device);
    for (const char *name = sysfs_next(&own); name; name = sysfs_next(&own))
        if (mtu < 0 && own.next == number)
            mtu = sysfs_number(root, SYSFS_RDMA "/%s/device/net/%s/mtu", device, name);
    while (packet >= 256 && packet + ROCE_HEADERS > mtu)
        packet /= 2;
    return packet >= 256 ? packet : 0;
}

static void add_rdma_port(struct discovery *discovery, struct topo_node *nic, const char *device,
                          int number)
{
    const char *root = discovery->root;
    struct topo_port *port = topo_port(discovery->topo, nic, device, number);
    struct sysfs_text file;

    if (!port)
        return;
    port->state =
        topo_state_of(sysfs_number(root, SYSFS_RDMA "/%s/ports/%d/state", device, number));
    port->rate = sysfs_thousandths(root, SYSFS_RDMA "/%s/ports/%d/rate", device, number);
    sysfs_read(root, &file, SYSFS_RDMA "/%s/ports/%d/link_layer", device, number);
    for (enum topo_layer layer = TOPO_INFINIBAND; layer <= TOPO_ETHERNET; layer++)
        if (strcmp(file.text, topo_layer_names[layer]) == 0)
            port->layer = layer;
    if (port->layer == TOPO_INFINIBAND && port->state == TOPO_ACTIVE)
        topo_set_subnet(discovery->topo, port,
                        sysfs_read(root, &file, SYSFS_RDMA "/%s/ports/%d/gids/0", device, number));
    port->mtu = port->layer == TOPO_ETHERNET ? roce_mtu(root, device, number) : 0;
    size_t length = strlen(sysfs_read(root, &file, SYSFS_RDMA "/%s/node_guid", device));
    if (length > 0 && length <= LIMIT_NAME_BYTES)
        port->guid = load_copy(&discovery->topo->load, file.text, length);
}

bool discover_is_routable(const char *gid)
{
    bool link_local = (text_starts(gid, "fe") && gid[2] && strchr("89ab", gid[2])) ||
                      text_starts(gid, "0000:0000:0000:0000:0000:ffff:a9fe");

    return gid[strspn(gid, "0:")] && !link_local;
}

/* A RoCE virtual function with no address, whose physical function is here too. */
static bool is_unused_function(const struct discovery *discovery, const char *device)
{
    const char *root = discovery->root;
    struct sysfs_text file;
    bool addressed = false;

    if (!sysfs_exists(root, SYSFS_RDMA "/%s/device/physfn/infiniband", device) ||
        strcmp(sysfs_read(root, &file, SYSFS_RDMA "/%s/ports/1/link_layer", device),
               topo_layer_names[TOPO_ETHERNET]) != 0)
        return false;
    struct sysfs_list gids = sysfs_list(root, SYSFS_RDMA "/%s/ports/1/gids", device);
    for (const char *index = sysfs_next(&gids); index; index = sysfs_next(&gids))
        addressed = addressed || discover_is_routable(sysfs_read(
                                     root, &file, SYSFS_RDMA "/%s/ports/1/gids/%s", device, index));
    return !addressed;
}

static void add_rdma_device(struct discovery *discovery, const char *device)
{
    struct topo_node *nic = owner(discovery, SYSFS_RDMA, device);

    /* From ConnectX-8 on, an administrator adds a device that carries only management packets, and
     * gives it a name such as smi0 or smi-mlx5_0. */
    if (text_starts(device, "smi"))
        return;
    if (nic && is_unused_function(discovery, device)) {
        nic->kind = TOPO_OTHER;
        return;
    }
    struct sysfs_list ports = sysfs_list(discovery->root, SYSFS_RDMA "/%s/ports", device);

    nic = nic ? nic : topo_add_node(discovery->topo, discovery->host, NULL, TOPO_NIC, NOWHERE);
    if (nic)
        nic->rdma = true;
    if (nic && ports.count == 0)
        topo_port(discovery->topo, nic, device, 1);
    for (const char *name = sysfs_next(&ports); name; name = sysfs_next(&ports)) {
        uint64_t number = 0;
        if (nic && text_number(&name, 10, 255, &number) && number > 0)
            add_rdma_port(discovery, nic, device, (int)number);
    }
}

static void add_interface(struct discovery *discovery, const struct topo_filter *filter,
                          const char *name)
{
    struct topo_node *nic = owner(discovery, SYSFS_NET, name);
    struct topo_port named = {.name = name, .number = 1};
    struct sysfs_text file;

    /* Some sites give an RDMA device and its interface one name, which then means the device. */
    if (sysfs_exists(discovery->root, SYSFS_RDMA "/%s", name))
        return;
    if (!nic || nic->rdma) {
        bool wanted = filter && filter->wanted &&
                      topo_filter_takes(filter, &(struct topo_node){0}, &named) &&
                      sysfs_exists(discovery->root, SYSFS_NET "/%s/.", name);
        nic = wanted ? topo_add_node(discovery->topo, discovery->host, NULL, TOPO_NIC, NOWHERE)
                     : NULL;
    }
    struct topo_port *port = nic ? topo_port(discovery->topo, nic, name, 1) : NULL;
    if (!port)
        return;
    sysfs_read(discovery->root, &file, SYSFS_NET "/%s/operstate", name);
    port->state = strcmp(file.text, "up") == 0 ? TOPO_ACTIVE
                  : strstr(file.text, "down")  ? TOPO_DOWN
                                               : TOPO_STATE_UNKNOWN;
    int speed = sysfs_number(discovery->root, SYSFS_NET "/%s/speed", name);
    port->rate = speed > 0 && speed <= 1000000000 ? speed : 0;
    bool ethernet = sysfs_number(discovery->root, SYSFS_NET "/%s/type", name) == 1;
    port->layer = ethernet ? TOPO_ETHERNET : TOPO_LAYER_UNKNOWN;
}

#define EACH_VERB(X)                                                                               \
    X(ibv_get_device_list);                                                                        \
    X(ibv_free_device_list);                                                                       \
    X(ibv_get_device_name);                                                                        \
    X(ibv_open_device);                                                                            \
    X(ibv_close_device);                                                                           \
    X(ibv_query_device);                                                                           \
    X(ibv_query_port)

#undef ibv_query_port /* a macro over the function, which adds fields that are not read here */

struct verbs_calls {
#define DECLARE(name) __typeof__(name) *(name)
    EACH_VERB(DECLARE);
};

/* At run time, since most containers lack it. Never closed: providers keep state. */
static bool load_verbs(struct verbs_calls *verbs)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    bool found = library != NULL;

#define LOAD(name) found = found && (*(void **)&verbs->name = dlsym(library, #name)) != NULL
    EACH_VERB(LOAD);
    return found;
}

/* The root port above the device's Data Direct function, or 0. That takes rdma-core 54. */
static topo_bus data_direct_port(struct ibv_context *context)
{
    void *library = dlopen("libmlx5.so.1", RTLD_NOW | RTLD_LOCAL);
    bool (*is_supported)(struct ibv_device *) = NULL;
    int (*get_path)(struct ibv_context *, char *, size_t) = NULL;
    char path[PATH_MAX], *rest = path;
    topo_bus bus = 0;

    if (library) {
        *(void **)&is_supported = dlsym(library, "mlx5dv_is_supported");
        *(void **)&get_path = dlsym(library, "mlx5dv_get_data_direct_sysfs_path");
    }
    if (!get_path || !is_supported || !is_supported(context->device) ||
        get_path(context, path, sizeof path) != 0)
        return 0;
    while (!bus && rest)
        bus = topo_bus_parse(strsep(&rest, "/"));
    return bus;
}

/* Whether the port's device is among libibverbs' and opens. */
static bool query_port(const struct verbs_calls *verbs, struct ibv_device **devices,
                       struct topo_port *port)
{
    struct ibv_port_attr attributes = {0};
    struct ibv_device_attr device = {0};

    while (*devices && strcmp(verbs->ibv_get_device_name(*devices), port->name) != 0)
        devices++;
    struct ibv_context *context = *devices ? verbs->ibv_open_device(*devices) : NULL;
    if (!context)
        return false;
    if (verbs->ibv_query_port(context, (uint8_t)port->number, (void *)&attributes) == 0) {
        port->state = topo_state_of((int)attributes.state);
        port->mtu = attributes.active_mtu ? 128 << attributes.active_mtu : 0;
    }
    if (verbs->ibv_query_device(context, &device) == 0)
        port->no_atomics = device.atomic_cap == IBV_ATOMIC_NONE;
    port->data_direct = data_direct_port(context);
    verbs->ibv_close_device(context);
    return true;
}

/* A container sees all of its host's devices in sysfs, and can open only those that it was given.
 * Where none opens, the states stay as sysfs has them: the cabling is still worth showing. */
static void query_verbs(struct discovery *discovery)
{
    struct verbs_calls verbs;
    struct ibv_device **devices = load_verbs(&verbs) ? verbs.ibv_get_device_list(NULL) : NULL;
    struct topo_port **closed = NULL;
    size_t count = 0;

    discovery->host->no_verbs = true;
    for (int i = 0; devices && i < discovery->host->node_count; i++) {
        const struct topo_node *nic = discovery->host->nodes[i];
        for (int j = 0; nic->rdma && j < nic->port_count && !discovery->topo->load.failed; j++) {
            if (query_port(&verbs, devices, &nic->ports[j])) {
                discovery->host->no_verbs = false;
                continue;
            }
            closed = load_grow(&discovery->topo->load, closed, count, sizeof(void *));
            if (closed)
                closed[count++] = &nic->ports[j];
        }
    }
    for (size_t i = 0; closed && !discovery->host->no_verbs && i < count; i++)
        closed[i]->state = TOPO_INACCESSIBLE;
    if (devices)
        verbs.ibv_free_device_list(devices);
}

void discover_ports(struct discovery *discovery, const struct topo_filter *filter)
{
    struct sysfs_list list = sysfs_list(discovery->root, SYSFS_RDMA);
    bool ask = list.count > 0 && !*discovery->root;

    for (const char *name = sysfs_next(&list); name; name = sysfs_next(&list))
        add_rdma_device(discovery, name);
    if (ask)
        query_verbs(discovery);
    topo_mark_unbound(discovery->topo, discovery->host);
    list = sysfs_list(discovery->root, SYSFS_NET);
    for (const char *name = sysfs_next(&list); name; name = sysfs_next(&list))
        add_interface(discovery, filter, name);
}

void discover_data_direct(const struct discovery *discovery)
{
    const struct topo_host *host = discovery->host;
    char id[TOPO_ID_SIZE], port[TOPO_ID_SIZE], path[PATH_MAX];

    for (int i = 0; i < host->nic_count * host->gpu_count; i++) {
        const struct topo_node *nic = host->nics[i / host->gpu_count];
        struct topo_node *gpu = host->gpus[i % host->gpu_count];
        if (!nic->port_count || !nic->ports->data_direct || topo_path(host, gpu, nic) <= TOPO_PXB)
            continue;
        topo_bus_text(gpu->bus, id);
        topo_bus_text(nic->ports->data_direct, port);
        if (strstr(sysfs_resolve(discovery->root, path, SYSFS_PCI "/%s", id), port))
            topo_set_path(discovery->topo, host, gpu, nic, TOPO_PXB);
    }
}

/* Puts a host together, and brings it to one form whatever its source. */
#include "ctrl/topology/model.h"

#include <stdlib.h>
#include <string.h>

void topo_free(struct topo *topo)
{
    load_free(&topo->load);
}

struct topo_host *topo_add_host(struct topo *topo)
{
    struct topo_host **hosts =
        load_grow(&topo->load, topo->hosts, topo->host_count, sizeof(void *));
    struct topo_host *host = hosts ? load_alloc(&topo->load, sizeof(*host)) : NULL;

    if (!host)
        return NULL;
    host->first_name = topo->names.count;
    hosts[topo->host_count++] = host;
    topo->hosts = hosts;
    return host;
}

bool topo_name_host(struct topo *topo, struct position at, const char *name,
                    enum topo_name_form form)
{
    struct load *load = &topo->load;
    struct topo_host *host = topo->hosts[topo->host_count - 1];
    size_t next = topo->names.count;
    bool is_list = form == TOPO_HOST_LIST;

    if (!is_list && strlen(name) > LIMIT_NAME_BYTES)
        return load_fail(load, at, "this passes the limit of %d bytes in a name", LIMIT_NAME_BYTES);
    host->name = load_strdup(load, name);
    host->name_is_list = is_list;
    if (!host->name || !(is_list ? hostlist_expand(load, at, name, &topo->names)
                                 : hostlist_add(load, at, host->name, &topo->names)))
        return false;
    for (; next < topo->names.count; next++, host->name_count++) {
        const char *each = topo->names.names[next];
        void **slot = load_slot(load, &topo->by_name, each);
        if (!slot)
            return false;
        if (*slot && strcmp(each, TOPO_ANY_HOST) == 0)
            return load_fail(load, at, "only one host may go without a name; name this one");
        if (*slot)
            return load_fail(load, at, "the host '%s' is named twice; describe it once", each);
        *slot = host;
    }
    return true;
}

static bool within(struct topo *topo, struct position at, size_t count, int limit, const char *what)
{
    return count <= (size_t)limit ||
           load_fail(&topo->load, at, "this passes the limit of %d %s", limit, what);
}

static bool count_item(struct topo *topo, struct position at)
{
    return within(topo, at, ++topo->parts, TOPO_MAX_PARTS, "devices, switches and ports in a file");
}

struct topo_node *topo_add_node(struct topo *topo, struct topo_host *host, struct topo_node *parent,
                                enum topo_kind kind, struct position at)
{
    size_t depth = 1, count = (size_t)host->node_count;

    for (const struct topo_node *above = parent; above; above = above->parent)
        depth++;
    if (topo->load.failed || !within(topo, at, depth, TOPO_MAX_DEPTH, "levels in a PCIe tree") ||
        !within(topo, at, count + 1, TOPO_MAX_NODES, "devices and switches in a host") ||
        !count_item(topo, at))
        return NULL;
    struct topo_node **nodes = load_grow(&topo->load, host->nodes, count, sizeof(void *));
    struct topo_node *node = nodes ? load_alloc(&topo->load, sizeof(*node)) : NULL;
    if (!node)
        return NULL;
    *node = (struct topo_node){
        .kind = kind, .order = (int)count, .parent = parent, .at = at, .numa = -1, .index = -1};
    nodes[host->node_count++] = node;
    host->nodes = nodes;
    return node;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

struct topo_node *topo_find_bus(const struct topo_host *host, topo_bus bus)
{
    for (int i = 0; bus && i < host->node_count; i++)
        if (host->nodes[i]->bus == bus)
            return host->nodes[i];
    return NULL;
}

struct topo_node *topo_numa_node(struct topo *topo, struct topo_host *host, int id,
                                 const char *cpus, struct position at)
{
    for (int i = 0; i < host->node_count; i++) {
        struct topo_node *node = host->nodes[i];
        if (node->kind == TOPO_NUMA && node->numa == id && (id >= 0 || same_text(node->cpus, cpus)))
            return node;
    }
    struct topo_node *node = topo_add_node(topo, host, NULL, TOPO_NUMA, at);
    if (node) {
        node->numa = id;
        node->cpus = cpus;
    }
    return node;
}

struct topo_port *topo_port(struct topo *topo, struct topo_node *nic, const char *name, int number)
{
    size_t count = (size_t)nic->port_count;

    name = name && *name ? name : NULL;
    for (size_t i = 0; i < count; i++)
        if (nic->ports[i].number == number && same_text(nic->ports[i].name, name))
            return &nic->ports[i];
    if (!within(topo, nic->at, count + 1, TOPO_MAX_PORTS, "ports in a NIC") ||
        !within(topo, nic->at, name ? strlen(name) : 0, LIMIT_NAME_BYTES, "bytes in a name") ||
        !count_item(topo, nic->at))
        return NULL;
    struct topo_port *ports = load_grow(&topo->load, nic->ports, count, sizeof(*ports));
    if (!ports)
        return NULL;
    nic->ports = ports;
    ports[count] = (struct topo_port){.name = load_strdup(&topo->load, name), .number = number};
    return &ports[nic->port_count++];
}

void topo_set_subnet(struct topo *topo, struct topo_port *port, const char *gid)
{
    static const char usual[] = "fe80:0000:0000:0000", none[] = "0000:0000:0000:0000";
    size_t length = strlen(usual);

    if (strspn(gid, "0123456789abcdef:") > length && strncmp(gid, usual, length) != 0 &&
        strncmp(gid, none, length) != 0)
        port->rail[TOPO_RAIL_SUBNET] = load_copy(&topo->load, gid, length);
}

void topo_mark_unbound(struct topo *topo, const struct topo_host *host)
{
    for (int i = 0; i < host->node_count; i++) {
        struct topo_node *node = host->nodes[i];
        bool unbound = node->kind == TOPO_NIC && node->rdma && node->port_count == 0;
        struct topo_port *port = unbound ? topo_port(topo, node, NULL, 1) : NULL;
        if (port)
            port->state = TOPO_UNBOUND;
    }
}

void topo_identify(struct topo_node *node, unsigned pci_class, unsigned vendor, unsigned device)
{
    vendor = vendor == 0xffff ? 0 : vendor;
    /* Rage XL, Radeon 7000 and ES1000, which servers carried for their consoles. */
    bool console = vendor == TOPO_AMD && pci_class == 0x0300 && device >= 0x4000 && device < 0x6000;
    bool gpu_vendor = !vendor || vendor == TOPO_NVIDIA || vendor == TOPO_AMD;
    bool infiniband = pci_class == 0x0207 || pci_class == 0x0c06;
    bool efa = vendor == TOPO_AMAZON && device >> 4 == 0xefa;

    node->vendor = (uint16_t)vendor;
    node->device = (uint16_t)(vendor ? device : 0);
    node->rdma = infiniband || efa;
    if ((pci_class >> 8 == 0x03 || pci_class == 0x1200) && gpu_vendor && !console)
        node->kind = TOPO_GPU;
    else
        node->kind = pci_class >> 8 == 0x02 || infiniband ? TOPO_NIC : TOPO_OTHER;
}

/* Whether the bridge has more below it than one end of a link can: several bridges, or a GPU
 * beside another device. Hypervisors make such trees. */
static bool fans_out(const struct topo_host *host, const struct topo_node *bridge)
{
    int below[TOPO_OTHER + 1] = {0};

    for (int i = bridge->order + 1; i < host->node_count; i++)
        below[host->nodes[i]->kind] += host->nodes[i]->parent == bridge;
    return below[TOPO_PCI_BRIDGE] > 1 || (below[TOPO_GPU] && below[TOPO_GPU] + below[TOPO_NIC] > 1);
}

/* Bridges alternate on the way down: a root port, a switch's upstream port, its downstream port,
 * and so on. The upstream port stands for the switch. Parents come before their children. */
static void merge_ports(struct topo_host *host)
{
    for (int i = 0; i < host->node_count; i++) {
        struct topo_node *node = host->nodes[i], *parent = node->parent;
        bool in_slot = parent && parent->kind == TOPO_PCI_BRIDGE;

        if (node->kind == TOPO_PCI_BRIDGE && (in_slot || fans_out(host, node)))
            node->kind = TOPO_SWITCH;
        if (in_slot) {
            node->slot = parent->bus;
            node->parent = parent->parent;
        }
    }
}

static void prune(struct topo_host *host)
{
    bool needed[TOPO_MAX_NODES] = {0};
    int kept = 0;

    for (int i = host->node_count - 1; i >= 0; i--) {
        const struct topo_node *node = host->nodes[i];
        needed[i] = needed[i] || node->kind <= TOPO_NIC || node->numa >= 0;
        if (needed[i] && node->parent)
            needed[node->parent->order] = true;
    }
    for (int i = 0; i < host->node_count; i++)
        if (needed[i])
            host->nodes[kept++] = host->nodes[i];
    host->node_count = kept;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* mlx5_2 comes before mlx5_10, and the nameless last. */
static int compare_names(const char *a, const char *b)
{
    return a && b ? strverscmp(a, b) : COMPARE(!a, !b);
}

static int compare_ports(const void *left, const void *right)
{
    const struct topo_port *a = left, *b = right;
    int order = compare_names(a->name, b->name);

    return order ? order : COMPARE(a->number, b->number);
}

static int compare_nodes(const void *left, const void *right)
{
    const struct topo_node *a = *(struct topo_node *const *)left;
    const struct topo_node *b = *(struct topo_node *const *)right;
    int order = COMPARE(a->kind, b->kind);

    /* The casts and the subtraction put the unknown last. */
    order = order ? order : COMPARE((unsigned)a->index, (unsigned)b->index);
    order = order ? order : COMPARE(a->bus - 1, b->bus - 1);
    order = order ? order : compare_names(topo_nic_name(a), topo_nic_name(b));
    order = order ? order : compare_names(a->uuid, b->uuid);
    order = order ? order : COMPARE((unsigned)a->numa, (unsigned)b->numa);
    return order ? order : COMPARE(a->order, b->order);
}

static bool listed_twice(struct load *load, const struct topo_node *a, const struct topo_node *b,
                         const char *what)
{
    bool ordered = a->at.line <= b->at.line;

    return load_fail(load, ordered ? b->at : a->at,
                     "%s is listed twice, first on line %u; list each device once", what,
                     (ordered ? a : b)->at.line);
}

static bool check_duplicates(struct load *load, const struct topo_host *host)
{
    struct arena scratch = {0};
    struct lookup names = {0};
    char id[TOPO_ID_SIZE];

    for (int i = 0; i < host->gpu_count + host->nic_count && !load->failed; i++) {
        struct topo_node *node = host->nodes[i];
        for (int j = 0; j < i; j++) {
            const struct topo_node *other = host->nodes[j];
            if (node->bus && node->bus == other->bus)
                listed_twice(load, other, node, topo_bus_text(node->bus, id));
            else if (node->index >= 0 && node->index == other->index)
                listed_twice(load, other, node, topo_label(node, id));
            else if ((node->only_uuid || other->only_uuid) && topo_same_device(node, other))
                listed_twice(load, other, node, node->uuid);
        }
        if (node->kind == TOPO_NIC && !node->bus && !topo_nic_name(node))
            load_fail(load, node->at, "this NIC needs a name or a bus id");
        for (int j = 0; j < node->port_count && node->ports[j].name; j++) {
            const struct topo_node *first = lookup_add(&names, &scratch, node->ports[j].name, node);
            if (first && first != node)
                listed_twice(load, first, node, node->ports[j].name);
        }
    }
    arena_free(&scratch);
    return !load->failed;
}

/* GPUs with no index take the free ones in bus order, as nvidia-smi numbers them. */
static void number_gpus(struct topo_host *host)
{
    int given = 0, next = 0;

    while (given < host->gpu_count && host->gpus[given]->index >= 0)
        given++;
    for (int i = given, taken = 0; i < host->gpu_count; i++) {
        for (; taken < given && host->gpus[taken]->index == next; taken++)
            next++;
        host->gpus[i]->index = next++;
    }
    qsort(host->gpus, (size_t)host->gpu_count, sizeof(void *), compare_nodes);
}

bool topo_finish(struct topo *topo, struct topo_host *host)
{
    if (topo->load.failed || host->node_count == 0)
        return !topo->load.failed;
    merge_ports(host);
    prune(host);
    for (int i = 0; i < host->node_count; i++) {
        struct topo_node *node = host->nodes[i];
        host->gpu_count += node->kind == TOPO_GPU;
        host->nic_count += node->kind == TOPO_NIC;
        if (!within(topo, node->at, (size_t)host->gpu_count, TOPO_MAX_GPUS, "GPUs in a host") ||
            !within(topo, node->at, (size_t)host->nic_count, TOPO_MAX_NICS, "NICs in a host"))
            return false;
        if (node->port_count > 1)
            qsort(node->ports, (size_t)node->port_count, sizeof(*node->ports), compare_ports);
    }
    qsort(host->nodes, (size_t)host->node_count, sizeof(void *), compare_nodes);
    host->gpus = host->nodes;
    host->nics = host->nodes + host->gpu_count;
    if (!check_duplicates(&topo->load, host))
        return false;
    number_gpus(host);
    for (int i = 0; i < host->node_count; i++)
        host->nodes[i]->order = i;
    return true;
}

bool topo_set_path(struct topo *topo, const struct topo_host *host, struct topo_node *gpu,
                   const struct topo_node *nic, enum topo_path path)
{
    if (!gpu->paths)
        gpu->paths = load_alloc(&topo->load, (size_t)host->nic_count);
    if (gpu->paths)
        gpu->paths[topo_nic_index(host, nic)] = (unsigned char)path;
    return gpu->paths;
}

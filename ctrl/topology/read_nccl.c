/* NCCL's and RCCL's XML: dumps, and hint files that list only <pci> elements. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/xml.h"

/* The classes that NCCL gives the far end of a link. Any other is an NVSwitch. */
enum {
    CLASS_DISPLAY = 0x03,
    CLASS_ACCELERATOR = 0x12,
    CLASS_POWER_CPU = 0x068001,
};

static void open_cpu(struct xml_element *element)
{
    struct topo *topo = element->topo;
    /* A dump from several hosts that share NVLink tells them apart by this alone. */
    const char *hash = xml_attribute(element, "host_hash");
    const char *name = hash ? hash : TOPO_ANY_HOST;

    element->host = lookup_get(&topo->by_name, name);
    if (!element->host) {
        element->host = topo_add_host(topo);
        if (!element->host || !topo_name_host(topo, element->at, name, TOPO_ONE_NAME))
            return;
    }
    element->node =
        topo_numa_node(topo, element->host, xml_number(element, "numaid", 10, -1),
                       xml_cpus(element, xml_attribute(element, "affinity")), element->at);
}

static void open_pci(struct xml_element *element)
{
    struct topo_node *parent = element->node;
    const char *speed = xml_attribute(element, "link_speed");

    if (parent->kind != TOPO_NUMA && parent->kind != TOPO_SWITCH) {
        if (parent->port_count || parent->index >= 0) {
            XML_FAIL(element, "<pci> cannot be inside a GPU or a NIC");
            return;
        }
        parent->kind = TOPO_SWITCH;
    }
    struct topo_node *node =
        topo_add_node(element->topo, element->host, parent, TOPO_OTHER, element->at);
    if (!node)
        return;
    int pci_class = xml_number(element, "class", 16, -1);
    const char *digits = xml_attribute(element, "class");
    topo_identify(node, pci_class < 0 ? 0 : (unsigned)pci_class >> (strlen(digits) > 6 ? 8 : 0),
                  xml_number(element, "vendor", 16, 0) & 0xffff,
                  xml_number(element, "device", 16, 0) & 0xffff);
    if (pci_class < 0) /* Marks it, until something inside it says what it is. */
        node->kind = TOPO_PCI_BRIDGE;
    node->bus = xml_bus(element, "busid");
    int width = xml_number(element, "link_width", 10, 0);
    node->link.width = width <= 32 ? width : 0; /* 63 and 255 mean unknown */
    if (speed)
        text_thousandths(&speed, &node->link.speed);
    element->node = node;
}

/* Whether a <gpu> or <nic> may make this <pci> a device of that kind. */
static bool claim(struct xml_element *element, enum topo_kind kind)
{
    struct topo_node *node = element->node;
    bool taken = kind == TOPO_GPU ? node->port_count > 0 : node->index >= 0;

    if (node->kind == TOPO_NUMA || node->kind == TOPO_SWITCH || taken)
        return XML_FAIL(element, "<%s> must be inside a <pci> of its own", element->name);
    node->kind = kind;
    return true;
}

static void open_net(struct xml_element *element)
{
    const char *name = xml_attribute(element, "name"), *guid = xml_attribute(element, "guid");
    const char *rail = xml_attribute(element, "rail");
    int number = xml_number(element, "port", 10, 1);
    struct topo_node *nic = element->node;

    /* The socket transport reports port 0, with the device's number for a GUID. */
    bool real_guid = guid && strlen(guid) > strlen("0xffff") && guid[strspn(guid, "0x")];
    nic->rdma = nic->rdma || real_guid || xml_number(element, "gdr", 10, 0) > 0 ||
                (number > 0 && xml_attribute(element, "port"));
    /* NCCL fuses devices into one called "mlx5_0+mlx5_1", with the sum of their speeds. */
    char *fused = name && strlen(name) <= LIMIT_NAME_BYTES ? strdupa(name) : NULL;
    int devices = 1;
    for (size_t i = 0; fused && name[i]; i++)
        devices += name[i] == '+';
    for (int i = 0; i < devices; i++) {
        struct topo_port *port = topo_port(element->topo, nic, fused ? strsep(&fused, "+") : name,
                                           number > 0 && number < 256 ? number : 1);
        if (!port)
            return;
        port->rate = xml_number(element, "speed", 10, 0) / devices;
        if (real_guid && strlen(guid) <= LIMIT_NAME_BYTES)
            port->guid = load_strdup(&element->topo->load, guid);
        if (rail && strlen(rail) <= LIMIT_NAME_BYTES && *rail != '-') /* -1 is none */
            port->rail[TOPO_RAIL_NAME] = load_strdup(&element->topo->load, rail);
    }
}

static void note_link(struct xml_element *element, struct nccl_link link)
{
    struct xml_links *links = element->links;

    link.host = element->host;
    link.gpu = element->node;
    links->list = load_grow(&element->topo->load, links->list, links->count, sizeof(link));
    if (links->list)
        links->list[links->count++] = link;
}

/* NCCL writes a <gpu> once it has asked the driver, so one with nothing inside has no links. */
static void open_gpu(struct xml_element *element)
{
    struct topo_node *gpu = element->node;
    int index = xml_number(element, "dev", 10, -1);
    bool amd = gpu->vendor == TOPO_AMD || xml_attribute(element, "gcn");

    if (claim(element, TOPO_GPU) && gpu->index < 0)
        gpu->index = index;
    note_link(element, (struct nccl_link){.type = amd ? TOPO_XGMI : TOPO_NVLINK});
}

static void open_link(struct xml_element *element, enum topo_link_type type)
{
    const char *target = xml_attribute(element, "target");
    int pci_class = xml_number(element, "tclass", 16, 0);
    bool to_gpu = pci_class >> 16 == CLASS_DISPLAY || pci_class >> 16 == CLASS_ACCELERATOR;

    note_link(element,
              (struct nccl_link){
                  .type = type,
                  .to_switch = type == TOPO_NVLINK && !to_gpu && pci_class != CLASS_POWER_CPU,
                  .target = target ? topo_bus_parse(target) : 0,
                  .count = xml_number(element, "count", 10, 1),
              });
}

void nccl_open(struct xml_element *element)
{
    const char *name = element->name;
    struct topo_node *node = element->node;

    if (strcmp(name, "cpu") == 0) {
        open_cpu(element);
    } else if (!node) {
        if (strcmp(name, "pci") == 0 || strcmp(name, "nic") == 0 || strcmp(name, "gpu") == 0)
            XML_FAIL(element, "<%s> must be inside a <cpu>", name);
    } else if (strcmp(name, "pci") == 0) {
        open_pci(element);
    } else if (strcmp(name, "gpu") == 0) {
        open_gpu(element);
    } else if (strcmp(name, "nvlink") == 0) {
        open_link(element, TOPO_NVLINK);
    } else if (strcmp(name, "xgmi") == 0) {
        open_link(element, TOPO_XGMI);
    } else if (strcmp(name, "net") == 0) {
        /* With no <pci>, one <nic> gathers all the interfaces, though they are not one NIC. */
        if (node->kind == TOPO_NUMA)
            element->node =
                topo_add_node(element->topo, element->host, node, TOPO_NIC, element->at);
        if (element->node && claim(element, TOPO_NIC))
            open_net(element);
    } else if (strcmp(name, "nic") == 0 && node->kind != TOPO_NUMA) {
        claim(element, TOPO_NIC);
    }
}

void nccl_close(struct topo *topo, struct topo_host *host)
{
    bool numbered[TOPO_MAX_GPUS] = {0}, trusted = true;

    for (int i = 0; i < host->node_count; i++) {
        struct topo_node *node = host->nodes[i];
        if (node->kind == TOPO_PCI_BRIDGE) {
            /* NCCL completes a hint file from the machine that it runs on, and so do we. */
            const struct topo_node *real =
                topo->machine ? topo_find_bus(topo->machine, node->bus) : NULL;
            node->kind = real && real->kind <= TOPO_NIC ? real->kind : TOPO_OTHER;
            host->unidentified += node->kind == TOPO_OTHER;
        }
        if (node->index >= TOPO_MAX_GPUS || (node->index >= 0 && numbered[node->index]))
            trusted = false;
        else if (node->index >= 0)
            numbered[node->index] = true;
    }
    /* Ranks that each see one GPU all call it 0. */
    for (int i = 0; !trusted && i < host->node_count; i++)
        host->nodes[i]->index = -1;
    /* A lone hash names nothing that a person would know. */
    if (topo->host_count == 1 && strcmp(host->name, TOPO_ANY_HOST) != 0) {
        topo->names = (struct hostlist){0};
        topo->by_name = (struct lookup){0};
        host->name_count = 0;
        topo_name_host(topo, FILE_START, TOPO_ANY_HOST, TOPO_ONE_NAME);
    }
}

void nccl_add_links(struct topo *topo, struct xml_links *links)
{
    for (size_t i = 0; i < links->count; i++) {
        const struct nccl_link *link = &links->list[i];
        if (link->gpu->kind != TOPO_GPU || !topo_know_links(topo, link->gpu, link->type))
            continue;
        const struct topo_node *peer = topo_find_bus(link->host, link->target);
        if (link->to_switch && !(peer && peer->kind == TOPO_GPU))
            topo_count_links(&link->gpu->links->switches, link->count);
        else
            topo_add_links(topo, link->host, link->gpu, peer, link->count);
    }
}

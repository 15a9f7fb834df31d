/* hwloc's XML, versions 1 to 3. The library reads only versions up to its own, and without its
 * libxml2 plugin it refuses comments. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/xml.h"

enum {
    NEWEST_VERSION = 3
};

static void open_root(struct xml_element *element)
{
    const char *version = xml_attribute(element, "version"), *text = version;
    uint64_t major = 1;

    if (version && (!text_number(&text, 10, NEWEST_VERSION, &major)))
        XML_FAIL(element,
                 "version %.80s is newer than this gdactl reads, which is %d; export it with "
                 "lstopo --export-xml-flags v2, or upgrade gdactl",
                 version, NEWEST_VERSION);
    element->version = (int)major;
}

/* The NUMA node near the closest object that is not I/O. That object may span several nodes, which
 * share its CPUs (high-bandwidth memory) or divide them (the firmware gave no locality). */
static struct topo_node *locality(struct xml_element *element)
{
    const char *cpus = xml_cpus(element, element->cpuset);
    hwloc_bitmap_t nodes = topo_cpus_from_mask(element->nodeset ? element->nodeset : "");

    if (!nodes) {
        XML_FAIL(element, "the nodeset above this is not a mask");
        return NULL;
    }
    int id = hwloc_bitmap_weight(nodes) == 1 ? hwloc_bitmap_first(nodes) : -1;
    for (int i = 0; id < 0 && cpus && i < element->host->node_count; i++) {
        const struct topo_node *node = element->host->nodes[i];
        if (node->numa >= 0 && hwloc_bitmap_isset(nodes, (unsigned)node->numa) && node->cpus &&
            strcmp(cpus, node->cpus) == 0)
            id = node->numa;
    }
    hwloc_bitmap_free(nodes);
    /* A topology restricted to some CPUs may leave out the node itself, which is then made. */
    return topo_numa_node(element->topo, element->host, id, cpus, element->at);
}

/* pci_type begins "0302 [10de:2330]". */
static void identify(struct xml_element *element)
{
    const char *type = xml_attribute(element, "pci_type"), *text = type;
    uint64_t pci_class = 0, vendor = 0, device = 0;

    if (!type)
        element->host->unidentified++;
    else if (!text_number(&text, 16, 0xffff, &pci_class) || *text++ != ' ' || *text++ != '[' ||
             !text_number(&text, 16, 0xffff, &vendor) || *text++ != ':' ||
             !text_number(&text, 16, 0xffff, &device))
        XML_FAIL(element, "pci_type must begin as in '0302 [10de:2330]', not '%.80s'", type);
    topo_identify(element->node, (unsigned)pci_class, (unsigned)vendor, (unsigned)device);
}

static void open_pci(struct xml_element *element, const char *type)
{
    bool bridge = strcmp(type, "Bridge") == 0;
    const char *sides = xml_attribute(element, "bridge_type");
    const char *speed = xml_attribute(element, "pci_link_speed");
    bool host_bridge = bridge && sides && *sides == '0';
    struct topo_node *parent = element->node ? element->node : locality(element);

    if (parent && (parent->kind <= TOPO_NIC || parent->kind == TOPO_OTHER))
        XML_FAIL(element, "only a Bridge can hold PCI objects");
    else if (parent && host_bridge && parent->kind != TOPO_NUMA)
        XML_FAIL(element, "a host bridge cannot be inside a Bridge");
    element->node = topo_add_node(element->topo, element->host, parent,
                                  host_bridge ? TOPO_HOST_BRIDGE : TOPO_PCI_BRIDGE, element->at);
    if (!element->node || host_bridge)
        return;
    element->node->bus = xml_bus(element, "pci_busid");
    if (speed)
        text_thousandths(&speed, &element->node->link.bandwidth);
    if (!bridge)
        identify(element);
}

static void open_os_device(struct xml_element *element)
{
    const char *name = xml_attribute(element, "name");
    int type = xml_number(element, "osdev_type", 10, 0);
    bool rdma = element->version < 3 ? type == 3 : type & 32;
    bool network = element->version < 3 ? type == 2 : type & 16;
    struct topo_node *node = element->node;

    if (!name)
        return;
    if (!node && rdma) /* a software device, or a file saved without its PCI objects */
        node =
            topo_add_node(element->topo, element->host, locality(element), TOPO_NIC, element->at);
    if (!node || (node->kind > TOPO_NIC && node->kind != TOPO_OTHER))
        return;
    element->node = node;
    if (rdma && node->kind != TOPO_GPU) {
        node->kind = TOPO_NIC;
        /* Its network interfaces, marked as Ethernet below, give way to the RDMA device. */
        if (node->port_count && node->ports[0].layer == TOPO_ETHERNET)
            node->port_count = 0;
        node->rdma = true;
        const struct topo_port *port = topo_port(element->topo, node, name, 1);
        element->device = port ? port->name : NULL;
    } else if (network && node->kind == TOPO_NIC && !node->rdma) {
        struct topo_port *port = topo_port(element->topo, node, name, 1);
        if (port)
            port->layer = TOPO_ETHERNET;
    }
}

static void open_object(struct xml_element *element)
{
    const char *type = xml_attribute(element, "type");

    if (!type) {
        XML_FAIL(element, "this <object> has no type");
        return;
    }
    if (element->topo->host_count == 0 && !topo_add_host(element->topo))
        return;
    element->host = element->topo->hosts[0];
    if (strcmp(type, "Bridge") == 0 || strcmp(type, "PCIDev") == 0) {
        open_pci(element, type);
    } else if (strcmp(type, "OSDev") == 0) {
        open_os_device(element);
    } else if (xml_attribute(element, "cpuset")) {
        element->cpuset = load_strdup(&element->topo->load, xml_attribute(element, "cpuset"));
        element->nodeset = load_strdup(&element->topo->load, xml_attribute(element, "nodeset"));
        int id = strcmp(type, "NUMANode") == 0 ? xml_number(element, "os_index", 10, -1) : -1;
        if (id >= 0)
            topo_numa_node(element->topo, element->host, id, xml_cpus(element, element->cpuset),
                           element->at);
    }
}

/* An RDMA device's facts, such as NodeGUID and Port2State. */
static void describe_port(struct xml_element *element, const char *name, const char *value)
{
    bool guid = strcmp(name, "NodeGUID") == 0;
    const char *text = text_starts(name, "Port") ? name + strlen("Port") : "";
    uint64_t number = 1, state = 0;

    if (!guid && (!text_number(&text, 10, 255, &number) || !number ||
                  (strcmp(text, "State") != 0 && strcmp(text, "GID0") != 0)))
        return;
    struct topo_port *port = topo_port(element->topo, element->node, element->device, (int)number);
    if (port && guid)
        port->guid = load_strdup(&element->topo->load, value);
    else if (port && strcmp(text, "GID0") == 0)
        topo_set_subnet(element->topo, port, value);
    else if (port && text_number(&value, 10, 255, &state))
        port->state = topo_state_of((int)state);
}

static void open_info(struct xml_element *element)
{
    const char *name = xml_attribute(element, "name"), *value = xml_attribute(element, "value");
    struct topo_node *node = element->node;
    struct topo *topo = element->topo;

    if (!name || !value || strlen(value) > LIMIT_NAME_BYTES)
        return;
    if (!node && strcmp(name, "HostName") == 0 && topo->host_count && !topo->names.count)
        topo_name_host(topo, element->at, value, TOPO_ONE_NAME);
    else if (node && element->device)
        describe_port(element, name, value);
    else if (!node || node->kind != TOPO_GPU)
        return;
    else if (strcmp(name, "NVIDIAUUID") == 0 || strcmp(name, "AMDUUID") == 0)
        node->uuid = load_strdup(&element->topo->load, value);
    else if (!node->model && (strcmp(name, "PCIDevice") == 0 || strcmp(name, "GPUModel") == 0))
        node->model = load_strdup(&element->topo->load, value);
}

void hwloc_xml_open(struct xml_element *element)
{
    if (element->is_root)
        open_root(element);
    else if (strcmp(element->name, "object") == 0)
        open_object(element);
    else if (strcmp(element->name, "info") == 0)
        open_info(element);
    hwloc_xml_note_links(element);
}

void hwloc_xml_close(struct topo *topo, struct topo_host *host)
{
    bool named = false;

    if (!host->name)
        topo_name_host(topo, FILE_START, TOPO_ANY_HOST, TOPO_ONE_NAME);
    /* Where the file lists RDMA devices at all, a NIC without one had no driver. */
    for (int i = 0; i < host->node_count; i++)
        named = named || (host->nodes[i]->rdma && host->nodes[i]->port_count);
    if (named)
        topo_mark_unbound(topo, host);
}

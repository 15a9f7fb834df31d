/* Queries on a finished host: bus ids, paths between devices, links and names. */
#include "ctrl/topology/model.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "ctrl/files/text.h"

const char *const topo_path_names[] = {"unknown", "PIX", "PXB", "PHB", "NODE", "SYS", NULL};
const char *const topo_state_names[] = {"unknown", "active",  "down",         "init",
                                        "armed",   "unbound", "inaccessible", NULL};
const char *const topo_layer_names[] = {"unknown", "InfiniBand", "Ethernet", NULL};
const char *const topo_rail_keys[] = {"rail", "subnet", NULL};

topo_bus topo_bus_parse(const char *text)
{
    uint64_t domain = 0, bus = 0, device = 0, function = 0;

    if (strchr(text, ':') != strrchr(text, ':') &&
        (!text_number(&text, 16, UINT32_MAX, &domain) || *text++ != ':'))
        return 0;
    /* Devices end at 1f and functions at 7, but hint files and GPU partitions invent more. */
    if (!text_number(&text, 16, 0xff, &bus) || *text++ != ':' ||
        !text_number(&text, 16, 0xff, &device) || *text++ != '.' ||
        !text_whole_number(text, 16, 0xf, &function))
        return 0;
    return TOPO_BUS_KNOWN | domain << 24 | bus << 16 | device << 8 | function;
}

const char *topo_bus_text(topo_bus bus, char buffer[static TOPO_ID_SIZE])
{
    snprintf(buffer, TOPO_ID_SIZE, "%04x:%02x:%02x.%x", (unsigned)(bus >> 24),
             (unsigned)(bus >> 16) & 0xff, (unsigned)(bus >> 8) & 0xff, (unsigned)bus & 0xf);
    return bus ? buffer : NULL;
}

struct topo_host *topo_find_host(const struct topo *topo, const char *name)
{
    struct topo_host *host = lookup_get(&topo->by_name, name);
    char first[LIMIT_NAME_BYTES + 2];

    snprintf(first, sizeof(first), "%.*s", (int)strcspn(name, "."), name);
    host = host ? host : lookup_get(&topo->by_name, first);
    /* The file may give the domain where the host does not. */
    text_append(first, sizeof(first), ".");
    for (size_t i = 0; !host && !strchr(name, '.') && i < topo->names.count; i++)
        if (text_starts(topo->names.names[i], first))
            host = lookup_get(&topo->by_name, topo->names.names[i]);
    return host ? host : lookup_get(&topo->by_name, TOPO_ANY_HOST);
}

static bool share_a_name(const struct topo_node *a, const struct topo_node *b)
{
    for (int i = 0; i < a->port_count; i++)
        for (int j = 0; a->ports[i].name && j < b->port_count; j++)
            if (b->ports[j].name && strcmp(a->ports[i].name, b->ports[j].name) == 0)
                return true;
    return false;
}

static bool is_merged(const struct topo_node *nic)
{
    const char *last = nic->port_count ? nic->ports[nic->port_count - 1].name : NULL;

    return last && strcmp(last, nic->ports[0].name) != 0;
}

const char *topo_bare_uuid(const char *uuid)
{
    return strncasecmp(uuid, "GPU-", 4) == 0 ? uuid + 4 : uuid;
}

bool topo_same_device(const struct topo_node *a, const struct topo_node *b)
{
    if (a->kind != b->kind)
        return false;
    if (a->only_uuid || b->only_uuid)
        return a->uuid && b->uuid &&
               strcasecmp(topo_bare_uuid(a->uuid), topo_bare_uuid(b->uuid)) == 0;
    if (!a->bus || !b->bus)
        return a->kind == TOPO_GPU ? a->index == b->index : share_a_name(a, b);
    return a->bus == b->bus ||
           (a->bus >> 8 == b->bus >> 8 && (is_merged(a) || is_merged(b)) && share_a_name(a, b));
}

struct topo_node *topo_counterpart(const struct topo_host *host, const struct topo_node *other)
{
    struct topo_node *found = NULL;

    for (int i = 0; i < host->gpu_count + host->nic_count; i++) {
        struct topo_node *node = host->nodes[i];
        if (topo_same_device(node, other) && (!found || (node->bus && node->bus == other->bus)))
            found = node;
    }
    return found;
}

const struct topo_node *topo_common(const struct topo_node *a, const struct topo_node *b)
{
    for (a = a->parent; a; a = a->parent)
        for (const struct topo_node *above = b->parent; above; above = above->parent)
            if (above == a)
                return a;
    return NULL;
}

static bool under_host_bridge(const struct topo_node *node)
{
    while (node && node->kind != TOPO_HOST_BRIDGE)
        node = node->parent;
    return node;
}

int topo_nic_index(const struct topo_host *host, const struct topo_node *nic)
{
    return nic->order - host->gpu_count;
}

enum topo_path topo_path(const struct topo_host *host, const struct topo_node *gpu,
                         const struct topo_node *nic)
{
    if (gpu->paths && gpu->paths[topo_nic_index(host, nic)])
        return gpu->paths[topo_nic_index(host, nic)];
    if (!gpu->parent || !nic->parent)
        return TOPO_PATH_UNKNOWN;
    const struct topo_node *common = topo_common(gpu, nic);
    if (!common)
        return TOPO_SYS;
    if (common->kind == TOPO_SWITCH)
        return gpu->parent == nic->parent ? TOPO_PIX : TOPO_PXB;
    /* Where a source lists no host bridges, a NUMA node counts as one. */
    bool two_bridges =
        common->kind == TOPO_NUMA && (under_host_bridge(gpu) || under_host_bridge(nic));
    return two_bridges ? TOPO_NODE : TOPO_PHB;
}

int topo_numa(const struct topo_node *node)
{
    while (node->numa < 0 && node->parent)
        node = node->parent;
    return node->numa;
}

const char *topo_cpus(const struct topo_node *node)
{
    while (!node->cpus && node->parent)
        node = node->parent;
    return node->cpus;
}

int topo_link_bandwidth(struct topo_link link)
{
    int64_t bits = (int64_t)link.speed * link.width;

    if (bits == 0)
        return link.bandwidth;
    bits = link.speed < 8000 ? bits * 8 / 10 : bits * 128 / 130; /* the line code */
    return bits / 8 < 1000000000 ? (int)(bits / 8) : 1000000000;
}

const char *topo_link_text(struct topo_link link, char buffer[static 48])
{
    static const int speeds[] = {2500, 5000, 8000, 16000, 32000, 64000, 128000};
    int bandwidth = topo_link_bandwidth(link);
    char number[16], form[24] = "";

    for (size_t i = 0; i < sizeof(speeds) / sizeof(*speeds); i++)
        if (link.speed == speeds[i])
            text_append(form, sizeof(form), "Gen%zu", i + 1);
    if (link.width)
        text_append(form, sizeof(form), "%sx%d", *form ? " " : "", link.width);
    *buffer = '\0';
    if (bandwidth)
        text_append(buffer, 48, "%s GB/s",
                    text_from_thousandths((bandwidth + 50) / 100 * 100, number));
    if (*form)
        text_append(buffer, 48, bandwidth ? " (%s)" : "%s", form);
    return buffer;
}

bool topo_may_be_idle(const struct topo_node *node)
{
    return node->kind == TOPO_GPU && node->link.speed == 2500;
}

enum topo_state topo_state_of(int number)
{
    static const enum topo_state states[] = {TOPO_STATE_UNKNOWN, TOPO_DOWN,  TOPO_INIT, TOPO_ARMED,
                                             TOPO_ACTIVE,        TOPO_ACTIVE /* deferred */};

    return number > 0 && number <= 5 ? states[number] : TOPO_STATE_UNKNOWN;
}

bool topo_port_is_up(const struct topo_port *port)
{
    return port->state == TOPO_ACTIVE || port->state == TOPO_STATE_UNKNOWN;
}

const char *topo_nic_name(const struct topo_node *nic)
{
    return nic->port_count ? nic->ports[0].name : NULL;
}

const char *topo_nic_id(const struct topo_node *nic, char buffer[static TOPO_ID_SIZE])
{
    return nic->bus ? topo_bus_text(nic->bus, buffer) : topo_nic_name(nic);
}

const char *topo_label(const struct topo_node *node, char buffer[static TOPO_ID_SIZE])
{
    if (node->kind == TOPO_GPU) {
        snprintf(buffer, TOPO_ID_SIZE, "GPU%d", node->index);
        return buffer;
    }
    if (topo_nic_name(node))
        return topo_nic_name(node);
    return node->bus ? topo_bus_text(node->bus, buffer) : "unnamed";
}

/* Names devices, and matches NIC names, bus ids and filters against the NICs of a host. */
#include "ctrl/topology/model.h"

#include <fnmatch.h>
#include <string.h>

#include "ctrl/files/text.h"

const char *topo_device_text(const struct topo_node *node, char buffer[static TOPO_DEVICE_TEXT])
{
    static const char *const kinds[] = {
        [TOPO_GPU] = "", [TOPO_NIC] = "NIC ", [TOPO_SWITCH] = "switch "};
    char label[TOPO_ID_SIZE], bus[TOPO_ID_SIZE];

    *buffer = '\0';
    text_append(buffer, TOPO_DEVICE_TEXT, "%s%s", kinds[node->kind],
                node->only_uuid ? node->uuid : topo_label(node, label));
    if (node->bus && (node->kind == TOPO_GPU || topo_nic_name(node)))
        text_append(buffer, TOPO_DEVICE_TEXT, " (%s)", topo_bus_text(node->bus, bus));
    return buffer;
}

void topo_list_gpus(const struct topo_host *host, const bool *chosen, char *buffer, size_t size)
{
    const char *separator = "";

    for (int first = 0; first < host->gpu_count; first++) {
        int last = first;
        if (!chosen[first])
            continue;
        while (last + 1 < host->gpu_count && chosen[last + 1] &&
               host->gpus[last + 1]->index - 1 == host->gpus[last]->index)
            last++;
        text_append(buffer, size, "%sGPU%d", separator, host->gpus[first]->index);
        separator = ", ";
        if (last - first >= 2) {
            text_append(buffer, size, "-GPU%d", host->gpus[last]->index);
            first = last;
        }
    }
}

static bool matches(const char *text, enum topo_match match, const char *name)
{
    return strcmp(text, name) == 0 ||
           (match == TOPO_GLOB && fnmatch(text, name, FNM_NOESCAPE) == 0);
}

bool topo_names_port(const char *text, enum topo_match match, const struct topo_node *nic,
                     const struct topo_port *port)
{
    const char *colon = strrchr(text, ':'), *digits = colon ? colon + 1 : "";
    uint64_t number = 0;

    if (colon && nic->bus && topo_bus_parse(text) == nic->bus)
        return true;
    if (!port || !port->name)
        return false;
    if (matches(text, match, port->name))
        return true;
    return text_whole_number(digits, 10, 255, &number) && (int)number == port->number &&
           colon - text <= LIMIT_NAME_BYTES &&
           matches(strndupa(text, (size_t)(colon - text)), match, port->name);
}

bool topo_names_nic(const char *text, enum topo_match match, const struct topo_node *nic)
{
    for (int i = 0; i < nic->port_count; i++)
        if (topo_names_port(text, match, nic, &nic->ports[i]))
            return true;
    return nic->port_count == 0 && topo_names_port(text, match, nic, NULL);
}

const char *topo_list_devices(const struct topo_node *nic, const char *separator, char *buffer,
                              size_t size)
{
    char id[TOPO_ID_SIZE];

    text_append(buffer, size, "%s", topo_label(nic, id));
    for (int i = 1; i < nic->port_count && nic->ports[i].name; i++)
        if (strcmp(nic->ports[i].name, nic->ports[i - 1].name) != 0)
            text_append(buffer, size, "%s%s", separator, nic->ports[i].name);
    return buffer;
}

void topo_list_nics(const struct topo_host *host, char *buffer, size_t size)
{
    for (int i = 0; i < host->nic_count; i++) {
        text_append(buffer, size, "%s", i ? ", " : "");
        topo_list_devices(host->nics[i], ", ", buffer, size);
    }
    if (host->nic_count == 0)
        text_append(buffer, size, "none");
}

struct topo_node *topo_need_nic(struct load *load, struct position at, const struct topo_host *host,
                                const char *text)
{
    char list[1024] = "";

    for (int i = 0; i < host->nic_count; i++)
        if (topo_names_nic(text, TOPO_EXACT, host->nics[i]))
            return host->nics[i];
    topo_list_nics(host, list, sizeof(list));
    load_fail(load, at, "unknown NIC '%.80s'; this host has %s", text, list);
    return NULL;
}

const char *topo_filter_parse(struct topo_filter *filter, const char *text)
{
    char *item = filter->items;
    bool leaving_out = false;

    filter->wanted = filter->count = 0;
    if (!text || !*text)
        return NULL;
    if (strlen(text) >= TOPO_MAX_FILTER)
        return "is too long";
    while (*text) {
        size_t marks = strspn(text, ", ^=");
        leaving_out = leaving_out || memchr(text, '^', marks);
        text += marks;
        size_t length = strcspn(text, ", ");
        if (length == 0)
            break;
        memcpy(item, text, length);
        item[length] = '\0';
        item += length + 1;
        text += length;
        filter->count++;
        filter->wanted += !leaving_out;
    }
    return filter->count ? NULL : "names nothing; write it as mlx5_0,mlx5_2:1 or mlx5_* or ^mlx5_1";
}

const char *topo_filter_item(const struct topo_filter *filter, int index)
{
    const char *item = filter->items;

    for (; index > 0; index--)
        item += strlen(item) + 1;
    return item;
}

bool topo_filter_takes(const struct topo_filter *filter, const struct topo_node *nic,
                       const struct topo_port *port)
{
    const char *item = filter->items;
    bool taken = filter->wanted == 0;

    for (int i = 0; i < filter->count; i++, item += strlen(item) + 1)
        if (topo_names_port(item, TOPO_GLOB, nic, port))
            taken = i < filter->wanted;
    return taken;
}

/* Writes a topology as gdactl's YAML, through libyaml's emitter. */
#include <string.h>

#include <yaml.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/read.h"

struct writer {
    yaml_emitter_t yaml;
    yaml_event_t event;
    bool failed;
    const struct topo_host *host;
    struct topo_map map;
};

/* `made` is the result of initializing writer->event. */
static void emit(struct writer *writer, int made)
{
    if (made && writer->failed)
        yaml_event_delete(&writer->event);
    else
        writer->failed = !made || !yaml_emitter_emit(&writer->yaml, &writer->event);
}

static void scalar(struct writer *writer, const char *text, yaml_scalar_style_t style)
{
    emit(writer, yaml_scalar_event_initialize(&writer->event, NULL, NULL, (const yaml_char_t *)text,
                                              -1, 1, 1, style));
}

static void word(struct writer *writer, const char *text)
{
    scalar(writer, text, YAML_PLAIN_SCALAR_STYLE);
}

/* Always quoted, so that no reader takes a name such as "null" or "10:20" for anything else. */
static void quoted(struct writer *writer, const char *text)
{
    scalar(writer, text, YAML_DOUBLE_QUOTED_SCALAR_STYLE);
}

static void open_map(struct writer *writer, yaml_mapping_style_t style)
{
    emit(writer, yaml_mapping_start_event_initialize(&writer->event, NULL, NULL, 1, style));
}

static void close_map(struct writer *writer)
{
    emit(writer, yaml_mapping_end_event_initialize(&writer->event));
}

static void open_list(struct writer *writer, yaml_sequence_style_t style)
{
    emit(writer, yaml_sequence_start_event_initialize(&writer->event, NULL, NULL, 1, style));
}

static void close_list(struct writer *writer)
{
    emit(writer, yaml_sequence_end_event_initialize(&writer->event));
}

/* These leave out what is unknown: NULL, a negative number and zero. */

static void put_text(struct writer *writer, const char *key, const char *text)
{
    if (!text)
        return;
    word(writer, key);
    quoted(writer, text);
}

static void put_word(struct writer *writer, const char *key, const char *text)
{
    if (!text)
        return;
    word(writer, key);
    word(writer, text);
}

static void put_int(struct writer *writer, const char *key, int number)
{
    char text[16];

    snprintf(text, sizeof(text), "%d", number);
    put_word(writer, key, number < 0 ? NULL : text);
}

static void put_thousandths(struct writer *writer, const char *key, int number)
{
    char text[16];

    put_word(writer, key, number ? text_from_thousandths(number, text) : NULL);
}

static void put_pci(struct writer *writer, const struct topo_node *node)
{
    char id[TOPO_ID_SIZE];

    put_text(writer, "bus_id", topo_bus_text(node->bus, id));
    snprintf(id, sizeof(id), "%04x:%04x", node->vendor, node->device);
    put_text(writer, "pci_id", node->vendor && node->kind <= TOPO_NIC ? id : NULL);
    put_thousandths(writer, "link_speed", node->link.speed);
    put_int(writer, "link_width", node->link.width ? node->link.width : -1);
    put_thousandths(writer, "link_bandwidth", node->link.bandwidth);
}

/* A GPU as one word. */
static const char *gpu_word(const struct topo_node *gpu, char buffer[static TOPO_ID_SIZE])
{
    return gpu->only_uuid ? gpu->uuid : topo_label(gpu, buffer);
}

static void put_link_count(struct writer *writer, const char *key, int count)
{
    if (count == TOPO_UNCOUNTED)
        put_word(writer, key, "unknown");
    else if (count)
        put_int(writer, key, count);
}

static void put_links(struct writer *writer, const struct topo_node *gpu)
{
    char id[TOPO_ID_SIZE];

    word(writer, topo_link_type_keys[gpu->links->type]);
    open_map(writer, YAML_FLOW_MAPPING_STYLE);
    for (int i = 0; i < writer->host->gpu_count; i++) {
        const struct topo_node *peer = writer->host->gpus[i];
        put_link_count(writer, gpu_word(peer, id), topo_direct_links(gpu, peer));
    }
    put_link_count(writer, "switches", gpu->links->switches);
    put_link_count(writer, "others", gpu->links->others);
    put_link_count(writer, "down", gpu->links->down);
    close_map(writer);
}

static void put_gpu(struct writer *writer, const struct topo_node *gpu)
{
    char id[TOPO_ID_SIZE];

    put_int(writer, "index", gpu->index);
    put_pci(writer, gpu);
    put_text(writer, "model", gpu->model);
    put_text(writer, "uuid", gpu->uuid);
    put_int(writer, "numa", gpu->numa);
    put_text(writer, "cpus", gpu->cpus);
    if (gpu->links)
        put_links(writer, gpu);
    if (!gpu->paths)
        return;
    word(writer, "paths");
    open_map(writer, YAML_FLOW_MAPPING_STYLE);
    for (int i = 0; i < writer->host->nic_count; i++) {
        quoted(writer, topo_nic_id(writer->host->nics[i], id));
        word(writer, topo_path_names[gpu->paths[i]]);
    }
    close_map(writer);
}

static void put_port(struct writer *writer, const struct topo_port *port)
{
    put_text(writer, "name", port->name);
    put_int(writer, "port", port->number == 1 && port->name ? -1 : port->number);
    put_text(writer, "state", port->state ? topo_state_names[port->state] : NULL);
    put_thousandths(writer, "rate", port->rate);
    put_text(writer, "link_layer", port->layer ? topo_layer_names[port->layer] : NULL);
    put_text(writer, "guid", port->guid);
    for (enum topo_rail_kind kind = 0; kind < TOPO_RAIL_KINDS; kind++)
        put_text(writer, topo_rail_keys[kind], port->rail[kind]);
}

static void put_nic(struct writer *writer, const struct topo_node *nic)
{
    if (nic->port_count == 1)
        put_port(writer, nic->ports);
    put_pci(writer, nic);
    put_word(writer, "rdma", nic->rdma ? NULL : "false");
    if (nic->port_count < 2)
        return;
    word(writer, "ports");
    open_list(writer, YAML_FLOW_SEQUENCE_STYLE);
    for (int i = 0; i < nic->port_count; i++) {
        open_map(writer, YAML_FLOW_MAPPING_STYLE);
        put_port(writer, &nic->ports[i]);
        close_map(writer);
    }
    close_list(writer);
}

static void put_children(struct writer *writer, const struct topo_node *parent);

static void write_node(struct writer *writer, const struct topo_node *node)
{
    if (node->only_uuid) {
        quoted(writer, node->uuid);
        return;
    }
    open_map(writer, node->kind <= TOPO_NIC ? YAML_FLOW_MAPPING_STYLE : YAML_BLOCK_MAPPING_STYLE);
    if (node->kind == TOPO_GPU) {
        put_gpu(writer, node);
    } else if (node->kind == TOPO_NIC) {
        put_nic(writer, node);
    } else {
        put_int(writer, "id", node->numa);
        put_text(writer, "cpus", node->cpus);
        put_pci(writer, node);
        put_children(writer, node);
    }
    close_map(writer);
}

static void put_children(struct writer *writer, const struct topo_node *parent)
{
    const struct topo_node *last = NULL;

    for (int i = 0; i < writer->host->node_count; i++) {
        const struct topo_node *node = writer->host->nodes[i];
        if (node->parent != parent)
            continue;
        if (last && last->kind != node->kind)
            close_list(writer);
        if (!last || last->kind != node->kind) {
            word(writer, topo_yaml_lists[node->kind]);
            open_list(writer, YAML_BLOCK_SEQUENCE_STYLE);
        }
        write_node(writer, node);
        last = node;
    }
    if (last)
        close_list(writer);
}

/* A chosen NIC, or its port where the filter takes just one of several. */
static void put_choice(struct writer *writer, const struct topo_node *gpu,
                       const struct topo_node *nic)
{
    char id[TOPO_ID_SIZE], name[LIMIT_NAME_BYTES + 8] = "";
    int taken = 0;

    for (int i = 0; i < nic->port_count; i++) {
        const struct topo_port *port = &nic->ports[i];
        taken += topo_filter_takes(writer->map.filter, nic, port);
        if (port->name && topo_uses_port(&writer->map, gpu, nic, port))
            snprintf(name, sizeof(name), "%s:%d", port->name, port->number);
    }
    quoted(writer, *name && taken == 1 && nic->port_count > 1 ? name : topo_nic_id(nic, id));
}

static void put_pins(struct writer *writer, const struct topo_filter *filter)
{
    bool filtered = filter && filter->count, open = false;
    char id[TOPO_ID_SIZE];

    if (filtered)
        topo_map(&writer->map, writer->host, filter);
    for (int i = 0; i < writer->host->gpu_count; i++) {
        const struct topo_node *gpu = writer->host->gpus[i];
        const struct topo_choice *choice = &writer->map.choices[i];
        int count = filtered ? choice->count : gpu->pin_count;

        if (count == 0)
            continue;
        if (!open) {
            word(writer, "pins");
            open_map(writer, YAML_BLOCK_MAPPING_STYLE);
            open = true;
        }
        quoted(writer, gpu->bus ? topo_bus_text(gpu->bus, id) : gpu_word(gpu, id));
        open_list(writer, YAML_FLOW_SEQUENCE_STYLE);
        for (int j = 0; j < count; j++) {
            if (filtered)
                put_choice(writer, gpu, choice->nics[j]);
            else
                quoted(writer, gpu->pins[j].text);
        }
        close_list(writer);
    }
    if (open)
        close_map(writer);
}

/* A name from another source may hold what would be read as a range. */
static void put_name(struct writer *writer, const struct topo_host *host)
{
    char escaped[2 * LIMIT_NAME_BYTES + 1], *end = escaped;

    for (const char *at = host->name; !host->name_is_list && *at; at++) {
        if (strchr("[],\\", *at))
            *end++ = '\\';
        *end++ = *at;
    }
    *end = '\0';
    put_text(writer, "name", host->name_is_list ? host->name : escaped);
}

bool topo_write_yaml(FILE *out, const struct topo *topo, const struct topo_filter *filter)
{
    struct writer *writer = &(struct writer){0};

    if (!yaml_emitter_initialize(&writer->yaml))
        return false;
    yaml_emitter_set_output_file(&writer->yaml, out);
    yaml_emitter_set_width(&writer->yaml, -1);
    emit(writer, yaml_stream_start_event_initialize(&writer->event, YAML_UTF8_ENCODING));
    emit(writer, yaml_document_start_event_initialize(&writer->event, NULL, NULL, NULL, 1));
    open_map(writer, YAML_BLOCK_MAPPING_STYLE);
    put_int(writer, "version", TOPO_YAML_VERSION);
    word(writer, "hosts");
    open_list(writer, YAML_BLOCK_SEQUENCE_STYLE);
    for (size_t i = 0; i < topo->host_count; i++) {
        writer->host = topo->hosts[i];
        open_map(writer, YAML_BLOCK_MAPPING_STYLE);
        put_name(writer, writer->host);
        put_children(writer, NULL);
        put_pins(writer, filter);
        close_map(writer);
    }
    close_list(writer);
    close_map(writer);
    emit(writer, yaml_document_end_event_initialize(&writer->event, 1));
    emit(writer, yaml_stream_end_event_initialize(&writer->event));
    yaml_emitter_delete(&writer->yaml);
    return !writer->failed;
}

/* gdactl's own YAML. schemas/topology.schema.json describes the same format. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/files/yaml.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/read.h"

const char *const topo_yaml_lists[] = {"gpus", "nics", "switches", "bridges", "numa"};

static const char *const file_keys[] = {"version", "templates", "hosts", NULL};
static const char *const host_keys[] = {"name", "pins", "numa", NULL};
static const char *const numa_keys[] = {"id", "cpus", "bridges", NULL};
static const char *const branch_keys[] = {"switches", "gpus", "nics", NULL};
static const char *const pci_keys[] = {"bus_id", "link_speed", "link_width", "link_bandwidth",
                                       NULL};
static const char *const gpu_keys[] = {"index", "pci_id", "model",  "uuid", "numa",
                                       "cpus",  "paths",  "nvlink", "xgmi", NULL};
static const char *const nic_keys[] = {"pci_id", "rdma", "ports", NULL};
static const char *const port_keys[] = {"name", "port", "state",  "rate", "link_layer",
                                        "guid", "rail", "subnet", NULL};

struct yaml_reader {
    struct topo *topo;
    struct load *load;
    struct topo_host *host;
    bool lists[TOPO_OTHER]; /* whether the host lists a node of each kind */
    /* A GPU's paths and links name other devices, so they wait until the host is finished. */
    struct {
        struct topo_node *node;
        const struct value *map;
    } gpus[TOPO_MAX_GPUS];
    int gpu_count;
    bool has_paths;
};

static struct topo_node *add(struct yaml_reader *reader, const struct value *item,
                             struct topo_node *parent, enum topo_kind kind)
{
    return topo_add_node(reader->topo, reader->host, parent, kind, item->at);
}

static const char *read_cpus(struct load *load, const struct value *map)
{
    const struct value *value = value_get(map, "cpus");
    const char *text = value_text(load, value, "cpus");
    hwloc_bitmap_t cpus = text ? topo_cpus_from_list(text) : NULL;

    if (text && !cpus)
        load_fail(load, value->at, "cpus must be a list such as 0-31,64-95, below %d, not '%.80s'",
                  TOPO_MAX_CPUS, text);
    hwloc_bitmap_free(cpus);
    return text;
}

static void read_pci(struct load *load, const struct value *map, struct topo_node *node)
{
    const struct value *bus = value_get(map, "bus_id"), *ids = value_get(map, "pci_id");
    const char *text = value_text(load, bus, "bus_id");
    uint64_t vendor = 0, device = 0;

    node->bus = text ? topo_bus_parse(text) : 0;
    if (text && !node->bus)
        load_fail(load, bus->at, "bus_id must be as in 0000:1b:00.0, not '%.80s'", text);
    text = value_text(load, ids, "pci_id");
    if (text && (!text_number(&text, 16, 0xffff, &vendor) || *text++ != ':' ||
                 !text_whole_number(text, 16, 0xffff, &device)))
        load_fail(load, ids->at, "pci_id must be as in 10de:2330, not '%.80s'", ids->text);
    node->vendor = (uint16_t)vendor;
    node->device = (uint16_t)(vendor ? device : 0);
    node->link.speed = value_thousandths(load, value_get(map, "link_speed"), "link_speed", "GT/s");
    node->link.width = value_int(load, value_get(map, "link_width"), "link_width", 0, 32, 0);
    node->link.bandwidth =
        value_thousandths(load, value_get(map, "link_bandwidth"), "link_bandwidth", "GB/s");
}

/* AMD's have 16 digits, and NVIDIA's 32. */
static bool is_uuid(const char *text)
{
    const char *digits = topo_bare_uuid(text);
    size_t length = strspn(digits, "-0123456789abcdefABCDEF");

    return digits != text && !digits[length] && length >= 16 && length <= 36;
}

/* A GPU written as one word: a bus id, a UUID, 3 or GPU3. */
static bool read_gpu_word(struct load *load, const struct value *word, struct topo_node *gpu)
{
    const char *text = value_text(load, word, "a GPU");
    uint64_t index = 0;

    if (!text)
        return false;
    gpu->bus = topo_bus_parse(text);
    gpu->only_uuid = is_uuid(text);
    gpu->uuid = gpu->only_uuid ? text : NULL;
    if (gpu->bus || gpu->uuid)
        return true;
    text += text_starts(text, "GPU") || text_starts(text, "gpu") ? strlen("GPU") : 0;
    if (!text_whole_number(text, 10, INT_MAX, &index))
        return load_fail(
            load, word->at,
            "'%.80s' is no GPU; give its bus id, such as 0000:1b:00.0, its whole UUID, "
            "from GPU- on, or its index",
            word->text);
    gpu->index = (int)index;
    return true;
}

static void read_gpu(struct yaml_reader *reader, const struct value *item, struct topo_node *gpu)
{
    struct load *load = reader->load;
    const struct value *pin = value_get(item, "nics");

    if (pin)
        load_fail(load, pin[-1].at,
                  "a GPU has no 'nics'; put them under the host's 'pins', as in "
                  "pins: {0: [mlx5_0, mlx5_1]}");
    value_check_keys(load, item, "a GPU", VALUE_KEYS(pci_keys, gpu_keys));
    read_pci(load, item, gpu);
    gpu->index = value_int(load, value_get(item, "index"), "index", 0, INT_MAX, -1);
    gpu->model = value_name(load, value_get(item, "model"), "model");
    gpu->uuid = value_name(load, value_get(item, "uuid"), "uuid");
    gpu->numa = value_int(load, value_get(item, "numa"), "numa", -1, INT_MAX, -1);
    gpu->cpus = read_cpus(load, item);
    if (!gpu->bus && gpu->index < 0)
        load_fail(load, item->at, "this GPU needs a bus_id or an index");
    reader->has_paths = reader->has_paths || value_get(item, "paths");
    if (reader->gpu_count < TOPO_MAX_GPUS) {
        reader->gpus[reader->gpu_count].node = gpu;
        reader->gpus[reader->gpu_count++].map = item;
    }
}

/* `map` is the port's own, or that of a NIC with one port. */
static void read_port(struct yaml_reader *reader, const struct value *map, struct topo_node *nic)
{
    struct load *load = reader->load;
    const char *name = value_name(load, value_get(map, "name"), "name");
    int number = value_int(load, value_get(map, "port"), "port", 1, 255, 1);
    int before = nic->port_count;
    struct topo_port *port = topo_port(reader->topo, nic, name, number);

    if (!port)
        return;
    if (nic->port_count == before)
        load_fail(load, map->at, "this port is listed twice; give each its own name or 'port'");
    port->state = value_choice(load, value_get(map, "state"), "state", topo_state_names);
    port->rate = value_thousandths(load, value_get(map, "rate"), "rate", "Gb/s");
    port->layer = value_choice(load, value_get(map, "link_layer"), "link_layer", topo_layer_names);
    port->guid = value_name(load, value_get(map, "guid"), "guid");
    for (enum topo_rail_kind kind = 0; kind < TOPO_RAIL_KINDS; kind++)
        port->rail[kind] =
            value_name(load, value_get(map, topo_rail_keys[kind]), topo_rail_keys[kind]);
}

/* A NIC written as one word: a bus id, a name or name:port. */
static void read_nic_word(struct yaml_reader *reader, const struct value *word,
                          struct topo_node *nic)
{
    const char *text = value_name(reader->load, word, "a NIC");
    const char *colon = text ? strrchr(text, ':') : NULL, *digits = colon ? colon + 1 : "";
    uint64_t number = 0;

    nic->rdma = true;
    nic->bus = text ? topo_bus_parse(text) : 0;
    if (!text || nic->bus)
        return;
    bool has_port = text_whole_number(digits, 10, 255, &number) && number > 0;
    const char *name = has_port ? load_copy(reader->load, text, (size_t)(colon - text)) : text;
    topo_port(reader->topo, nic, name, has_port ? (int)number : 1);
}

/* In [mlx5_0:1, mlx5_0:2], the second word adds a port to the NIC that the first made. */
static struct topo_node *device_of_port(struct yaml_reader *reader, const struct value *item,
                                        const struct topo_node *parent)
{
    const struct topo_host *host = reader->host;
    struct topo_node *last = host->node_count ? host->nodes[host->node_count - 1] : NULL;
    const char *name = last && !last->bus && last->parent == parent ? topo_nic_name(last) : NULL;

    return name && item->kind == VALUE_SCALAR && text_starts(item->text, name) &&
                   strrchr(item->text, ':') == item->text + strlen(name) &&
                   !topo_bus_parse(item->text) && !topo_names_nic(item->text, TOPO_EXACT, last)
               ? last
               : NULL;
}

static void read_nic(struct yaml_reader *reader, const struct value *item, struct topo_node *nic)
{
    struct load *load = reader->load;
    const struct value *own = NULL;
    size_t count = 0;

    value_check_keys(load, item, "a NIC", VALUE_KEYS(pci_keys, nic_keys, port_keys));
    read_pci(load, item, nic);
    nic->rdma = value_bool(load, value_get(item, "rdma"), "rdma", true);
    for (const char *const *key = port_keys; *key && !own; key++)
        own = value_get(item, *key);
    if (own && value_get(item, "ports"))
        load_fail(load, own[-1].at, "this NIC lists its ports, so '%s' belongs in each of them",
                  own[-1].text);
    if (own)
        read_port(reader, item, nic);
    const struct value *ports = value_items(load, value_get(item, "ports"), "ports", &count);
    for (size_t i = 0; i < count && !load->failed; i++)
        if (value_check_keys(load, &ports[i], "a port", VALUE_KEYS(port_keys)))
            read_port(reader, &ports[i], nic);
}

static void read_numa(struct yaml_reader *reader, const struct value *item, struct topo_node *node)
{
    struct load *load = reader->load;

    value_check_keys(load, item, "a NUMA node", VALUE_KEYS(numa_keys, branch_keys));
    node->numa = value_int(load, value_get(item, "id"), "id", -1, INT_MAX, -1);
    node->cpus = read_cpus(load, item);
    if (node->numa >= 0 &&
        topo_numa_node(reader->topo, reader->host, node->numa, NULL, item->at) != node)
        load_fail(load, item->at, "NUMA node %d is listed twice; list it once", node->numa);
}

static void read_node(struct yaml_reader *reader, const struct value *item, struct topo_node *node)
{
    struct load *load = reader->load;

    if (node->kind == TOPO_GPU && item->kind == VALUE_SCALAR)
        read_gpu_word(load, item, node);
    else if (node->kind == TOPO_GPU)
        read_gpu(reader, item, node);
    else if (node->kind == TOPO_NIC && item->kind == VALUE_SCALAR)
        read_nic_word(reader, item, node);
    else if (node->kind == TOPO_NIC)
        read_nic(reader, item, node);
    else if (node->kind == TOPO_NUMA)
        read_numa(reader, item, node);
    else if (node->kind == TOPO_HOST_BRIDGE)
        value_check_keys(load, item, "a host bridge", VALUE_KEYS(branch_keys));
    else if (value_check_keys(load, item, "a switch", VALUE_KEYS(pci_keys, branch_keys)))
        read_pci(load, item, node);
}

/* The map's keys have been checked, so it holds only the lists that belong below its node. */
static void read_children(struct yaml_reader *reader, const struct value *map,
                          struct topo_node *parent)
{
    static const enum topo_kind order[] = {TOPO_NUMA, TOPO_HOST_BRIDGE, TOPO_SWITCH,
                                           TOPO_GPU,  TOPO_NIC,         TOPO_OTHER};

    for (const enum topo_kind *kind = order; *kind != TOPO_OTHER; kind++) {
        const char *key = topo_yaml_lists[*kind];
        size_t count = 0;
        const struct value *items = value_items(reader->load, value_get(map, key), key, &count);

        for (size_t i = 0; i < count && !reader->load->failed; i++) {
            struct topo_node *node =
                *kind == TOPO_NIC ? device_of_port(reader, &items[i], parent) : NULL;
            node = node ? node : add(reader, &items[i], parent, *kind);
            reader->lists[*kind] = true;
            if (node)
                read_node(reader, &items[i], node);
            if (*kind > TOPO_NIC)
                read_children(reader, &items[i], node);
        }
    }
}

/* The number of keys and values in a map whose keys are the user's own. */
static uint32_t open_map(struct load *load, const struct value *map, const char *form)
{
    if (map && map->kind != VALUE_MAP && map->kind != VALUE_NULL)
        load_fail(load, map->at, "this must be a map, as in %s", form);
    return map && map->kind == VALUE_MAP ? map->count : 0;
}

/* Splits "mlx5_0,mlx5_1", as written after NCCL_IB_HCA and --nics. Other text is one name. */
static const struct value *split_names(struct load *load, const struct value *list, size_t *count)
{
    static const char plain[] = ", _.:-0123456789abcdefghijklmnopqrstuvwxyz"
                                "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *text = list->text;

    if (!strpbrk(text, ", ") || text[strspn(text, plain)])
        return list;
    struct value *names = load_alloc(load, TOPO_MAX_NICS_PER_GPU * sizeof(*names));
    *count = 0;
    for (text += strspn(text, ", "); names && *text; text += strspn(text, ", "), ++*count) {
        size_t length = strcspn(text, ", ");
        const char *name = *count < TOPO_MAX_NICS_PER_GPU ? load_copy(load, text, length) : NULL;
        if (name)
            names[*count] = (struct value){.at = list->at, .kind = VALUE_SCALAR, .text = name};
        text += length;
    }
    return names;
}

static const struct value *pinned_nics(struct load *load, const struct value *pin, size_t *count)
{
    const struct value *items = value_items(load, pin + 1, "a GPU's NICs", count);

    if (pin[1].kind == VALUE_SCALAR)
        items = split_names(load, pin + 1, count);
    if (*count < 1 || *count > TOPO_MAX_NICS_PER_GPU) {
        load_fail(load, pin->at, "a GPU takes from 1 to %d NICs, not %zu", TOPO_MAX_NICS_PER_GPU,
                  *count);
        *count = 0;
    }
    return items;
}

/* Finds or makes the NIC that a pin names, in a host that is not finished yet. */
static void imply_nic(struct yaml_reader *reader, const struct value *word)
{
    struct topo_node named = {.at = word->at};

    read_nic_word(reader, word, &named);
    const char *name = topo_nic_name(&named);
    if (name && (name[strlen(name) - 1] == '*' || *name == '^'))
        load_fail(reader->load, word->at,
                  "a pin names each NIC in full, not as '%.80s'; patterns go in --nics", name);
    struct topo_node *nic = NULL;
    for (int i = 0; !nic && i < reader->host->node_count; i++) {
        struct topo_node *node = reader->host->nodes[i];
        if (node->kind == TOPO_NIC &&
            (name ? topo_names_nic(name, TOPO_EXACT, node) : node->bus == named.bus))
            nic = node;
    }
    nic = nic ? nic : add(reader, word, NULL, TOPO_NIC);
    if (!nic)
        return;
    nic->rdma = true;
    nic->bus = named.bus;
    if (named.ports)
        topo_port(reader->topo, nic, name, named.ports[0].number);
}

/* In the short form a host lists no GPUs, or no NICs, and has those that its pins name. */
static void imply_devices(struct yaml_reader *reader, const struct value *pins, uint32_t count)
{
    for (uint32_t i = 0; i < count && !reader->load->failed; i += 2) {
        size_t nics = 0;
        const struct value *words = pinned_nics(reader->load, &pins->items[i], &nics);
        struct topo_node *gpu =
            reader->lists[TOPO_GPU] ? NULL : add(reader, &pins->items[i], NULL, TOPO_GPU);

        if (gpu)
            read_gpu_word(reader->load, &pins->items[i], gpu);
        for (size_t j = 0; j < nics && !reader->lists[TOPO_NIC]; j++)
            imply_nic(reader, &words[j]);
    }
}

/* The GPU of the finished host that the word names. Otherwise fails the load. */
static struct topo_node *need_gpu(struct yaml_reader *reader, const struct value *word)
{
    struct topo_node named = {.kind = TOPO_GPU, .index = -1};
    struct topo_node *gpu =
        read_gpu_word(reader->load, word, &named) ? topo_counterpart(reader->host, &named) : NULL;

    if (!gpu && !reader->load->failed)
        load_fail(reader->load, word->at,
                  "unknown GPU '%.80s'; this host lists no such bus id, UUID or index", word->text);
    return gpu;
}

static void read_pin(struct yaml_reader *reader, const struct value *pin)
{
    struct load *load = reader->load;
    size_t count = 0;
    const struct value *words = pinned_nics(load, pin, &count);
    struct topo_node *gpu = need_gpu(reader, pin);

    if (gpu && gpu->pins)
        load_fail(load, pin->at, "GPU '%.80s' is pinned twice; keep one pin", pin->text);
    if (!gpu || load->failed)
        return;
    gpu->at = pin->at;
    gpu->pins = load_alloc(load, count * sizeof(*gpu->pins));
    for (size_t i = 0; gpu->pins && i < count; i++) {
        const char *text = value_name(load, &words[i], "a NIC");
        struct topo_node *nic = text ? topo_need_nic(load, words[i].at, reader->host, text) : NULL;
        if (!nic)
            return;
        for (size_t j = 0; j < i; j++)
            if (strcmp(gpu->pins[j].text, text) == 0)
                load_fail(load, words[i].at, "'%s' is listed twice for this GPU; list it once",
                          text);
        gpu->pins[gpu->pin_count++] = (struct topo_pin){nic, text, words[i].at};
    }
}

/* As topo_need_nic, but tries an index of bus ids and names first, as a file has many paths. */
static const struct topo_node *path_target(struct yaml_reader *reader, const struct lookup *index,
                                           const struct value *key)
{
    const char *text = key->text, *colon = strrchr(text, ':');
    const struct topo_node *nic = lookup_get(index, text);
    char other[LIMIT_NAME_BYTES + 1];

    if (!nic && colon) {
        if (!topo_bus_text(topo_bus_parse(text), other))
            snprintf(other, sizeof(other), "%.*s", (int)(colon - text), text);
        nic = lookup_get(index, other);
    }
    return nic && topo_names_nic(text, TOPO_EXACT, nic)
               ? nic
               : topo_need_nic(reader->load, key->at, reader->host, text);
}

static void read_paths(struct yaml_reader *reader)
{
    struct load *load = reader->load;
    struct arena scratch = {0};
    struct lookup index = {0};

    /* If memory runs out, a name is left to the search. */
    for (int i = 0; reader->has_paths && i < reader->host->nic_count; i++) {
        struct topo_node *nic = reader->host->nics[i];
        char *id = arena_alloc(&scratch, TOPO_ID_SIZE);
        lookup_add(&index, &scratch, id ? topo_bus_text(nic->bus, id) : NULL, nic);
        for (int j = 0; j < nic->port_count; j++)
            lookup_add(&index, &scratch, nic->ports[j].name, nic);
    }
    for (int i = 0; i < reader->gpu_count; i++) {
        const struct value *map = value_get(reader->gpus[i].map, "paths");
        uint32_t count = open_map(load, map, "paths: {mlx5_0: PIX}");
        for (uint32_t j = 0; j < count && !load->failed; j += 2) {
            const struct topo_node *nic = path_target(reader, &index, &map->items[j]);
            if (nic)
                topo_set_path(reader->topo, reader->host, reader->gpus[i].node, nic,
                              value_choice(load, &map->items[j + 1], "a path", topo_path_names));
        }
    }
    arena_free(&scratch);
}

static int read_link_count(struct load *load, const struct value *value)
{
    if (value->kind == VALUE_SCALAR && strcmp(value->text, "unknown") == 0)
        return TOPO_UNCOUNTED;
    return value_int(load, value, "a number of links", 0, TOPO_MAX_LINKS, 0);
}

/* `key` is followed by its value. */
static void read_link_end(struct yaml_reader *reader, const struct topo_node *gpu,
                          const struct value *key)
{
    struct load *load = reader->load;

    if (strcmp(key->text, "switches") == 0) {
        gpu->links->switches = read_link_count(load, key + 1);
    } else if (strcmp(key->text, "others") == 0) {
        gpu->links->others = read_link_count(load, key + 1);
    } else if (strcmp(key->text, "down") == 0) {
        gpu->links->down = value_int(load, key + 1, "down", 0, TOPO_MAX_LINKS, 0);
    } else if (!strpbrk(key->text, "0123456789")) {
        load_fail(load, key->at,
                  "links are counted by GPU, or as switches, others or down, "
                  "not as '%.80s'",
                  key->text);
    } else {
        const struct topo_node *peer = need_gpu(reader, key);
        if (peer == gpu)
            load_fail(load, key->at, "a GPU has no link to itself");
        else if (peer && topo_direct_links(gpu, peer))
            load_fail(load, key->at, "GPU '%.80s' is listed twice; list it once", key->text);
        topo_add_links(reader->topo, reader->host, gpu, peer, read_link_count(load, key + 1));
    }
}

static void read_links(struct yaml_reader *reader, struct topo_node *gpu, const struct value *item)
{
    for (enum topo_link_type type = TOPO_NVLINK; type <= TOPO_XGMI; type++) {
        const struct value *map = value_get(item, topo_link_type_keys[type]);
        uint32_t count = open_map(reader->load, map, "{switches: 18} or {GPU1: 4, GPU2: 4}");

        if (map && gpu->links)
            load_fail(reader->load, map[-1].at, "a GPU has nvlink or xgmi, and not both");
        if (!map || !topo_know_links(reader->topo, gpu, type))
            continue;
        for (uint32_t i = 0; i < count && !reader->load->failed; i += 2)
            read_link_end(reader, gpu, &map->items[i]);
    }
}

/* Several names are joined into one list, which is how the host is shown and written. */
static void read_names(struct yaml_reader *reader, const struct value *map)
{
    size_t count = 0, size = 0;
    const struct value *value = value_get(map, "name");
    const struct value *names = value_items(reader->load, value, "name", &count);

    if (!value)
        topo_name_host(reader->topo, map->at, TOPO_ANY_HOST, TOPO_ONE_NAME);
    else if (count == 0)
        load_fail(reader->load, value->at, "name is empty; give one, or leave the key out");
    for (size_t i = 0; i < count; i++) {
        const char *text = value_text(reader->load, &names[i], "name");
        if (!text || !topo_name_host(reader->topo, names[i].at, text, TOPO_HOST_LIST))
            return;
        size += strlen(text) + 1;
    }
    char *joined = count > 1 ? load_alloc(reader->load, size) : NULL, *end = joined;
    for (size_t i = 0; joined && i < count; i++)
        end = stpcpy(stpcpy(end, i ? "," : ""), names[i].text);
    if (joined)
        reader->host->name = joined;
}

static void read_host(struct topo *topo, const struct value *map)
{
    const struct value *pins = value_get(map, "pins");
    uint32_t pin_count = open_map(&topo->load, pins, "pins: {0: mlx5_0, 1: [mlx5_1, mlx5_2]}");
    struct yaml_reader reader = {.topo = topo, .load = &topo->load, .host = topo_add_host(topo)};

    if (!reader.host)
        return;
    read_names(&reader, map);
    read_children(&reader, map, NULL);
    imply_devices(&reader, pins, pin_count);
    if (!topo_finish(topo, reader.host))
        return;
    for (uint32_t i = 0; i < pin_count && !topo->load.failed; i += 2)
        read_pin(&reader, &pins->items[i]);
    read_paths(&reader);
    for (int i = 0; i < reader.gpu_count; i++)
        read_links(&reader, reader.gpus[i].node, reader.gpus[i].map);
}

bool topo_read_yaml(struct topo *topo)
{
    struct load *load = &topo->load;
    const struct value *root = value_parse(load), *hosts = value_get(root, "hosts");
    size_t count = 0;

    topo->format = "gdactl YAML";
    if (root && root->kind != VALUE_MAP)
        load_fail(load, root->at,
                  "this is no topology; gdactl reads its own YAML, NCCL's and "
                  "hwloc's XML, and the output of nvidia-smi topo -m and rocm-smi --showtopo");
    if (!root || load->failed || !value_check_version(load, root, TOPO_YAML_VERSION) ||
        !value_check_keys(load, root, "a topology", VALUE_KEYS(file_keys, host_keys, branch_keys)))
        return false;
    uint32_t host_pairs = root->count / 2;
    for (const char *const *key = file_keys; *key; key++)
        host_pairs -= value_get(root, *key) != NULL;
    if (hosts && host_pairs)
        return load_fail(load, hosts[-1].at,
                         "a file with 'hosts' describes them only there; move the other keys in");
    if (host_pairs)
        read_host(topo, root);
    hosts = value_items(load, hosts, "hosts", &count);
    for (size_t i = 0; i < count && !load->failed; i++) {
        if (value_get(&hosts[i], "other_nics"))
            load_fail(
                load, hosts[i].at,
                "this is the JSON report, which does not read back; save it with --format yaml");
        if (value_check_keys(load, &hosts[i], "a host", VALUE_KEYS(host_keys, branch_keys)))
            read_host(topo, &hosts[i]);
    }
    if (topo->host_count == 0)
        load_fail(load, root->at, "the file describes no host; add 'pins', 'numa' or 'hosts'");
    return !load->failed;
}

/* One host of `topology show --format json`. What is unknown is null. */
#include "cli/topology/view.h"
#include "ctrl/topology/discover.h"

static json_t *number(int value)
{
    return value < 0 ? json_null() : json_integer(value);
}

static json_t *thousandths(int value)
{
    return value == 0     ? json_null()
           : value % 1000 ? json_real(value / 1000.0)
                          : json_integer(value / 1000);
}

static const char *known(const char *const *names, int value)
{
    return value ? names[value] : NULL;
}

/* Releases the array and returns NULL where the item is NULL, or cannot be added. */
static json_t *append(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *link_json(struct topo_link link)
{
    return json_pack("{so so so}", "speed", thousandths(link.speed), "width",
                     number(link.width ? link.width : -1), "bandwidth",
                     thousandths(topo_link_bandwidth(link)));
}

static json_t *pci_id(const struct topo_node *node)
{
    return node->vendor ? json_sprintf("%04x:%04x", node->vendor, node->device) : json_null();
}

static json_t *gpu_links_json(const struct topo_host *host, const struct topo_node *gpu,
                              enum topo_link_type type)
{
    if (!gpu->links || gpu->links->type != type)
        return json_null();
    json_t *peers = json_array();
    for (int i = 0; i < host->gpu_count; i++) {
        int count = topo_links_between(gpu, host->gpus[i]);
        if (count)
            peers = append(
                peers, json_pack("{si so}", "index", host->gpus[i]->index, "count", number(count)));
    }
    return json_pack("{so so so si}", "peers", peers, "switches", number(gpu->links->switches),
                     "others", number(gpu->links->others), "down", gpu->links->down);
}

static json_t *gpu_json(const struct view *view, const struct topo_node *gpu)
{
    const struct topo_host *host = view->map->host;
    const struct topo_choice *choice = &view->map->choices[gpu->order];
    json_t *nearest = json_array(), *assigned = json_array(), *paths = json_object();
    char id[TOPO_ID_SIZE], reason[VIEW_TEXT];

    for (int i = 0; i < host->nic_count; i++) {
        const struct topo_node *nic = host->nics[i];
        const char *path = known(topo_path_names, topo_path(host, gpu, nic));
        if (path && topo_is_nearest(view->map, gpu, nic))
            nearest = append(nearest, json_string(topo_nic_id(nic, id)));
        if (topo_is_listed(view->map, i))
            json_object_set_new(paths, topo_nic_id(nic, id),
                                path ? json_string(path) : json_null());
    }
    for (int i = 0; i < choice->count; i++)
        assigned = append(assigned, json_string(topo_nic_id(choice->nics[i], id)));
    json_t *object =
        json_pack("{si ss? so ss? ss? so ss? so s{ss? so} so sb so}", "index", gpu->index, "bus_id",
                  topo_bus_text(gpu->bus, id), "pci_id", pci_id(gpu), "model", gpu->model, "uuid",
                  gpu->uuid, "numa", number(topo_numa(gpu)), "cpus", topo_cpus(gpu), "link",
                  link_json(gpu->link), "nearest", "path", known(topo_path_names, choice->nearest),
                  "nics", nearest, "assigned", assigned, "pinned", choice->pinned, "paths", paths);
    for (enum topo_link_type type = TOPO_NVLINK; type <= TOPO_XGMI; type++)
        json_object_set_new(object, topo_link_type_keys[type], gpu_links_json(host, gpu, type));
    if (view->ordinals) {
        int ordinal = view->ordinals[gpu->order];
        json_object_set_new(object, "visible",
                            ordinal == TOPO_UNSURE ? json_null() : json_boolean(ordinal >= 0));
        json_object_set_new(object, "ordinal", number(ordinal));
    }
    if (view->explain) {
        topo_explain(view->map, gpu, reason, sizeof(reason));
        json_object_set_new(object, "reason", json_string(reason));
    }
    return object;
}

static json_t *nic_json(const struct view *view, const struct topo_node *nic)
{
    json_t *ports = json_array();
    char id[TOPO_ID_SIZE], bus[TOPO_ID_SIZE];
    bool usable = topo_nic_status(view->map, nic) == TOPO_USABLE ||
                  view->map->users[topo_nic_index(view->map->host, nic)];

    for (int i = 0; i < nic->port_count; i++) {
        const struct topo_port *port = &nic->ports[i];
        ports = append(
            ports, json_pack("{ss? si ss? so ss? ss? sb ss? ss?}", "name", port->name, "port",
                             port->number, "state", known(topo_state_names, port->state), "rate",
                             thousandths(port->rate), "link_layer",
                             known(topo_layer_names, port->layer), "guid", port->guid, "usable",
                             usable && topo_uses_port(view->map, NULL, nic, port), "rail",
                             port->rail[TOPO_RAIL_NAME], "subnet", port->rail[TOPO_RAIL_SUBNET]));
    }
    return json_pack("{ss ss? ss? so so so sb sb so}", "id", topo_nic_id(nic, id), "name",
                     topo_nic_name(nic), "bus_id", topo_bus_text(nic->bus, bus), "pci_id",
                     pci_id(nic), "numa", number(topo_numa(nic)), "link", link_json(nic->link),
                     "rdma", nic->rdma, "usable", usable, "ports", ports);
}

json_t *view_json(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    json_t *gpus = json_array(), *nics = json_array(), *others = json_array(), *numa = json_array();

    for (int i = 0; i < host->gpu_count; i++)
        gpus = append(gpus, gpu_json(view, host->gpus[i]));
    for (int i = 0; i < host->nic_count; i++) {
        json_t **list = topo_is_listed(view->map, i) ? &nics : &others;
        *list = append(*list, nic_json(view, host->nics[i]));
    }
    for (int i = 0; i < host->node_count; i++)
        if (host->nodes[i]->kind == TOPO_NUMA)
            numa = append(numa, json_pack("{so ss?}", "id", number(host->nodes[i]->numa), "cpus",
                                          host->nodes[i]->cpus));
    return json_pack("{ss so so so so}", "name", host->name, "numa", numa, "gpus", gpus, "nics",
                     nics, "other_nics", others);
}

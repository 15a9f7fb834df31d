/* What a file says of a host, laid over what discovery found. */
#include "ctrl/topology/discover.h"

#include <string.h>

const struct topo_host *topo_entry_for(const struct topo *file, const char *name)
{
    return file->names.count == 1 ? file->hosts[0] : topo_find_host(file, name);
}

const struct topo_host *topo_need_host(struct topo *file, const char *name)
{
    const struct topo_host *host = topo_entry_for(file, name);

    if (!host)
        load_fail(
            &file->load, NOWHERE,
            "it describes no host called '%s'; add one, or a host with no name for all the rest",
            name);
    return host;
}

static bool copy_pins(struct load *load, const struct topo_host *host, struct topo_node *gpu,
                      const struct topo_node *described)
{
    if (!described->pin_count)
        return true;
    if (gpu->pins)
        return load_fail(load, described->at, "GPU%d is pinned twice; keep one pin", gpu->index);
    gpu->pins = load_alloc(load, (size_t)described->pin_count * sizeof(*gpu->pins));
    for (int i = 0; gpu->pins && i < described->pin_count; i++) {
        struct topo_pin pin = described->pins[i];
        pin.nic = topo_need_nic(load, pin.at, host, pin.text);
        if (!pin.nic)
            return false;
        gpu->pins[gpu->pin_count++] = pin;
    }
    return gpu->pins;
}

/* A hint file may give a GPU's NUMA node and leave out that node's CPUs. */
static const char *cpus_of(const struct topo_host *host, int numa)
{
    for (int i = 0; numa >= 0 && i < host->node_count; i++)
        if (host->nodes[i]->kind == TOPO_NUMA && host->nodes[i]->numa == numa)
            return host->nodes[i]->cpus;
    return NULL;
}

/* A port that the file lists with no name stands for all of its NIC's. */
static void copy_rails(const struct topo_node *nic, const struct topo_node *described)
{
    for (int i = 0; described && i < described->port_count; i++) {
        const struct topo_port *from = &described->ports[i];
        for (int j = 0; from->rail[TOPO_RAIL_NAME] && j < nic->port_count; j++) {
            struct topo_port *port = &nic->ports[j];
            bool same_device = described->port_count == 1 || !from->name ||
                               (port->name && strcmp(port->name, from->name) == 0);
            if (same_device &&
                (port->number == from->number || (!from->name && described->port_count == 1)))
                port->rail[TOPO_RAIL_NAME] = from->rail[TOPO_RAIL_NAME];
        }
    }
}

bool topo_overlay(struct topo *live, struct topo *file, const struct topo_host *described)
{
    struct topo_host *host = live->hosts[0];
    const struct topo_node *nics[TOPO_MAX_NICS] = {0};

    host->file = file;
    host->described = described;
    for (int i = 0; i < host->nic_count; i++) {
        nics[i] = topo_counterpart(described, host->nics[i]);
        copy_rails(host->nics[i], nics[i]);
    }
    for (int i = 0; i < described->gpu_count; i++) {
        const struct topo_node *from = described->gpus[i];
        struct topo_node *gpu = topo_counterpart(host, from);

        if (!gpu)
            continue;
        if (!copy_pins(&file->load, host, gpu, from))
            return false;
        gpu->numa = topo_numa(from);
        gpu->cpus = topo_cpus(from) ? topo_cpus(from) : cpus_of(host, gpu->numa);
        for (int j = 0; j < host->nic_count; j++)
            if (nics[j] &&
                !topo_set_path(live, host, gpu, host->nics[j], topo_path(described, from, nics[j])))
                return load_fail(&file->load, NOWHERE, "out of memory");
    }
    return true;
}

const struct topo_node *topo_lost_pin(const struct topo_host *host,
                                      const struct topo_host *described)
{
    for (int i = 0; described && i < described->gpu_count; i++)
        if (described->gpus[i]->pin_count && !topo_counterpart(host, described->gpus[i]))
            return described->gpus[i];
    return NULL;
}

bool topo_need_pinned_gpus(const struct topo *live, struct topo *file)
{
    const struct topo_host *host = live->hosts[0];
    const struct topo_node *gpu = topo_lost_pin(host, host->described);
    char id[TOPO_ID_SIZE];

    if (!gpu)
        return true;
    const char *name = gpu->bus ? topo_bus_text(gpu->bus, id) : topo_label(gpu, id);
    return load_fail(&file->load, gpu->at,
                     "unknown GPU '%s'; 'gdactl topology show' lists this host's %d",
                     gpu->only_uuid ? gpu->uuid : name, host->gpu_count);
}

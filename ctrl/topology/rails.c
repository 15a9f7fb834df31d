/* Finds the rail that most hosts have each GPU on, and the GPUs that are on another. */
#include "ctrl/topology/rails.h"

#include <stdio.h>
#include <string.h>

/* The ports that a GPU uses, one for each rail. */
struct used_rails {
    enum topo_rail_kind kind;
    int count;
    const struct topo_port *ports[TOPO_MAX_RAILS];
};

const char *topo_port_rail(const struct topo_port *port)
{
    return port->rail[port->rail[TOPO_RAIL_NAME] ? TOPO_RAIL_NAME : TOPO_RAIL_SUBNET];
}

bool topo_has_rails(const struct topo_host *host)
{
    for (int i = 0; i < host->nic_count; i++)
        for (int j = 0; j < host->nics[i]->port_count; j++)
            if (topo_port_rail(&host->nics[i]->ports[j]))
                return true;
    return false;
}

static bool is_on(const struct used_rails *used, const char *rail)
{
    for (int i = 0; i < used->count; i++)
        if (strcmp(used->ports[i]->rail[used->kind], rail) == 0)
            return true;
    return false;
}

static struct used_rails rails_of(const struct topo_map *map, const struct topo_node *gpu,
                                  enum topo_rail_kind kind)
{
    const struct topo_choice *choice = &map->choices[gpu->order];
    struct used_rails used = {.kind = kind};

    for (int i = 0; i < choice->count; i++) {
        for (int j = 0; j < choice->nics[i]->port_count && used.count < TOPO_MAX_RAILS; j++) {
            const struct topo_port *port = &choice->nics[i]->ports[j];
            if (port->rail[kind] && topo_uses_port(map, gpu, choice->nics[i], port) &&
                !is_on(&used, port->rail[kind]))
                used.ports[used.count++] = port;
        }
    }
    return used;
}

/* census->count if the rail is not in it. */
static int find_use(const struct topo_rail_census *census, const char *rail)
{
    int i = 0;

    while (i < census->count && strcmp(census->uses[i].rail, rail) != 0)
        i++;
    return i;
}

static void count_gpu(struct topo_rail_census *census, struct used_rails used, int hosts)
{
    census->hosts += used.count ? hosts : 0;
    for (int i = 0; i < used.count; i++) {
        const char *rail = used.ports[i]->rail[used.kind];
        int at = find_use(census, rail);
        if (at == TOPO_MAX_RAILS)
            continue;
        census->count += at == census->count;
        census->uses[at].rail = rail;
        census->uses[at].hosts += hosts;
    }
}

void topo_count_rails(struct topo_rails *rails, const struct topo *topo,
                      const struct topo_filter *filter)
{
    struct topo_map map;

    for (size_t i = 0; i < topo->host_count; i++) {
        const struct topo_host *host = topo->hosts[i];
        if (!topo_has_rails(host))
            continue;
        topo_map(&map, host, filter);
        for (enum topo_rail_kind kind = 0; kind < TOPO_RAIL_KINDS; kind++)
            for (int j = 0; j < host->gpu_count; j++)
                if (!host->gpus[j]->only_uuid)
                    count_gpu(&rails->gpus[kind][j], rails_of(&map, host->gpus[j], kind),
                              (int)host->name_count);
    }
}

/* The most common rail that the GPU is not on, if that is at least as common as `rail`. */
static const struct topo_rail_use *rival_of(const struct topo_rail_census *census,
                                            const struct used_rails *used, const char *rail)
{
    const struct topo_rail_use *rival = NULL;
    int at = find_use(census, rail), hosts = at < census->count ? census->uses[at].hosts : 0;

    for (int i = 0; hosts < census->hosts && i < census->count; i++) {
        const struct topo_rail_use *use = &census->uses[i];
        if (use->hosts >= (rival ? rival->hosts + 1 : hosts) && !is_on(used, use->rail))
            rival = use;
    }
    return rival;
}

bool topo_crosses_rails(const struct topo_rails *rails, const struct topo_map *map,
                        const struct topo_node *gpu, char *text, size_t size)
{
    /* The file that was counted may list only some of the host's GPUs. */
    const struct topo_host *described = map->host->described;
    const struct topo_node *counted = described ? topo_counterpart(described, gpu) : gpu;

    if (!counted || counted->only_uuid)
        return false;
    for (enum topo_rail_kind kind = 0; kind < TOPO_RAIL_KINDS; kind++) {
        const struct topo_rail_census *census = &rails->gpus[kind][counted->order];
        struct used_rails used = rails_of(map, gpu, kind);

        for (int i = 0; i < used.count; i++) {
            const struct topo_port *port = used.ports[i];
            const struct topo_rail_use *rival = rival_of(census, &used, port->rail[kind]);
            if (!rival)
                continue;
            snprintf(text, size, "GPU%d uses %s on %s %s, where %d of %d host%s it on %s",
                     gpu->index, port->name ? port->name : "a port", topo_rail_keys[kind],
                     port->rail[kind], rival->hosts, census->hosts,
                     census->hosts == 1 ? " has" : "s have", rival->rail);
            return true;
        }
    }
    return false;
}

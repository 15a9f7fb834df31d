/* Discovers and maps this host, and picks out one rank's NICs and CPUs. */
#include "ctrl/topology/place.h"

#include <stdlib.h>
#include <string.h>

#include <hwloc/glibc-sched.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/read.h"
#include "ctrl/topology/sysfs.h"

struct place_state {
    struct topo live, file;
    struct topo_filter filter;
    struct topo_map map;
};

/* A rank with no GPU takes the NICs that the filter names, or else one of the fastest. Where there
 * are more than it takes, the ranks of a host take turns. */
static struct topo_choice choose_for_host(const struct topo_map *map, int local_rank)
{
    const struct topo_node *fastest[TOPO_MAX_NICS];
    struct topo_choice choice = {0};
    int count = 0, best = 0, share = map->filter->wanted ? TOPO_MAX_NICS_PER_GPU : 1;

    for (int i = 0; i < map->host->nic_count; i++) {
        int bandwidth = map->filter->wanted ? 0 : topo_bandwidth(map, NULL, map->host->nics[i]);
        int merit = topo_merit(map->host->nics[i], bandwidth);
        if (map->nic_status[i] != TOPO_USABLE || merit < best)
            continue;
        count = merit > best ? 0 : count;
        best = merit;
        choice.bandwidth = bandwidth;
        fastest[count++] = map->host->nics[i];
    }
    size_t first = count > share ? (size_t)local_rank * share : 0;
    for (; choice.count < share && choice.count < count; choice.count++)
        choice.nics[choice.count] = fastest[(first + choice.count) % count];
    return choice;
}

/* Takes a port of each NIC in turn, so that the limit costs second ports and not whole NICs. */
static void name_ports(const struct topo_map *map, const struct topo_node *gpu,
                       const struct topo_choice *choice, char *names, size_t size)
{
    int next[TOPO_MAX_NICS_PER_GPU] = {0}, named = 0;
    bool asked = map->filter->wanted || choice->pinned;

    for (int turn = 0; turn < TOPO_MAX_NICS_PER_GPU * choice->count; turn++) {
        const struct topo_node *nic = choice->nics[turn % choice->count];
        int *at = &next[turn % choice->count];

        while (*at < nic->port_count && !topo_uses_port(map, gpu, nic, &nic->ports[*at]))
            ++*at;
        bool wanted = asked || (nic->rdma && !map->host->no_verbs);
        if (*at == nic->port_count || !nic->ports[*at].name || !wanted ||
            named == TOPO_MAX_NICS_PER_GPU)
            continue;
        text_append(names, size, "%s%s", named++ ? "," : "", nic->ports[*at].name);
        if (nic->rdma)
            text_append(names, size, ":%d", nic->ports[*at].number);
        ++*at;
    }
}

void topo_place_on(const struct topo_map *map, const struct topo_node *gpu, int local_rank,
                   struct topo_placement *placement)
{
    struct topo_choice choice = gpu ? map->choices[gpu->order] : choose_for_host(map, local_rank);

    *placement->nics = '\0';
    name_ports(map, gpu, &choice, placement->nics, sizeof(placement->nics));
    hwloc_bitmap_t cpus = gpu && topo_cpus(gpu) ? topo_cpus_from_list(topo_cpus(gpu)) : NULL;
    if (cpus)
        hwloc_cpuset_to_glibc_sched_affinity(NULL, cpus, placement->cpus.set,
                                             sizeof(placement->cpus));
    hwloc_bitmap_free(cpus);
}

static const struct topo_node *find_gpu(const struct topo_host *host, topo_bus bus)
{
    const struct topo_node *node = topo_find_bus(host, bus);

    return node && node->kind == TOPO_GPU ? node : NULL;
}

/* This host, as discovered and as the file corrects it. NULL with one of the loads failed. */
static const struct topo_host *describe_host(struct place_state *state, const char *path,
                                             topo_bus bus)
{
    if (!topo_discover(&state->live, topo_root(NULL), &state->filter, TOPO_SYSFS_ONLY))
        return NULL;
    const struct topo_host *host = state->live.hosts[0];
    if (!path)
        return host;
    state->file.machine = host;
    const struct topo_host *described =
        topo_read_file(&state->file, path) ? topo_need_host(&state->file, host->name) : NULL;
    /* A sandbox may show no PCI devices at all, and then the file is all that there is. */
    if (!described || (host->gpu_count == 0 && find_gpu(described, bus)))
        return described;
    if (host->gpu_count == 0)
        return host;
    bool laid_over = topo_overlay(&state->live, &state->file, described) &&
                     topo_need_pinned_gpus(&state->live, &state->file);
    return laid_over ? host : NULL;
}

static void explain(const struct topo_map *map, const struct topo_request *request,
                    const struct topo_node *gpu, struct topo_placement *out)
{
    if (gpu) {
        topo_explain(map, gpu, out->why, sizeof(out->why));
        return;
    }
    text_append(out->why, sizeof(out->why), "%s%s",
                request->gpu ? "The topology does not have this GPU. " : "",
                map->filter->wanted ? "The nics setting names them."
                : *out->nics        ? "The ranks of a host take turns at its fastest usable NICs."
                                    : "No RDMA NIC is usable.");
}

/* On failure, one of the state's loads says why. */
static bool place(struct place_state *state, const struct topo_request *request,
                  struct topo_placement *out)
{
    struct load *load = &state->live.load;
    topo_bus bus = request->gpu ? topo_bus_parse(request->gpu) : 0;
    const char *wrong = topo_filter_parse(&state->filter, request->nics);

    if (wrong)
        return load_fail(load, NOWHERE, "the filter '%.80s' %s", request->nics, wrong);
    if (request->gpu && !bus)
        return load_fail(load, NOWHERE, "'%.80s' is not a bus id", request->gpu);
    const struct topo_host *host = describe_host(state, request->file, bus);
    if (!host)
        return false;
    topo_map(&state->map, host, &state->filter);
    if (!topo_map_check(&state->map, load->error, sizeof(load->error)))
        return false;
    topo_place_on(&state->map, find_gpu(host, bus), request->local_rank, out);
    explain(&state->map, request, find_gpu(host, bus), out);
    return !state->filter.wanted || *out->nics ||
           load_fail(load, NOWHERE, "no NIC that the filter '%.80s' takes is up", request->nics);
}

bool topo_place(const struct topo_request *request, struct topo_placement *placement)
{
    memset(placement, 0, sizeof(*placement));
    if (!request->gpu && !request->nics && !request->file &&
        !sysfs_exists(topo_root(NULL), SYSFS_RDMA)) {
        text_append(placement->why, sizeof(placement->why), "The host has no RDMA NIC.");
        return true;
    }
    struct place_state *state = calloc(1, sizeof(*state));
    if (!state) {
        text_append(placement->error, sizeof(placement->error), "out of memory");
        return false;
    }
    bool placed = place(state, request, placement);
    text_append(placement->error, sizeof(placement->error), "%s%s", state->live.load.error,
                state->file.load.error);
    topo_free(&state->live);
    topo_free(&state->file);
    free(state);
    return placed;
}

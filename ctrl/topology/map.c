/* Greedy assignment of NICs to GPUs: pins first, then by path, by bandwidth and by least use.
 * Then GPUs that share a NIC move to equally near ones, where they lose nothing by it. */
#include "ctrl/topology/map.h"

#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"

bool topo_nearer(enum topo_path a, enum topo_path b)
{
    return a != TOPO_PATH_UNKNOWN && (b == TOPO_PATH_UNKNOWN || a < b);
}

bool topo_is_listed(const struct topo_map *map, int index)
{
    return map->nic_status[index] != TOPO_IGNORED || map->users[index];
}

enum topo_nic_status topo_nic_status(const struct topo_map *map, const struct topo_node *nic)
{
    return map->nic_status[topo_nic_index(map->host, nic)];
}

bool topo_is_nearest(const struct topo_map *map, const struct topo_node *gpu,
                     const struct topo_node *nic)
{
    return topo_nic_status(map, nic) >= TOPO_NOT_UP &&
           topo_path(map->host, gpu, nic) == map->choices[gpu->order].nearest;
}

bool topo_is_assigned(const struct topo_map *map, const struct topo_node *gpu,
                      const struct topo_node *nic)
{
    const struct topo_choice *choice = &map->choices[gpu->order];

    for (int i = 0; i < choice->count; i++)
        if (choice->nics[i] == nic)
            return true;
    return false;
}

bool topo_is_candidate(const struct topo_map *map, const struct topo_node *gpu,
                       const struct topo_node *nic)
{
    int index = topo_nic_index(map->host, nic);

    return map->choices[gpu->order].candidates[index / 64] >> index % 64 & 1;
}

static bool is_usable(const struct topo_map *map, const struct topo_node *nic,
                      const struct topo_port *port)
{
    return topo_filter_takes(map->filter, nic, port) && (!port || topo_port_is_up(port));
}

bool topo_uses_port(const struct topo_map *map, const struct topo_node *gpu,
                    const struct topo_node *nic, const struct topo_port *port)
{
    bool named = !gpu || !map->choices[gpu->order].pinned;

    for (int i = 0; !named && i < gpu->pin_count; i++)
        named =
            gpu->pins[i].nic == nic && topo_names_port(gpu->pins[i].text, TOPO_EXACT, nic, port);
    return named && is_usable(map, nic, port);
}

/* The GPU's side is left out. It is the same for all the NICs being compared, and an idle GPU slows
 * its link, which would hide their differences on one host and not on an identical one. */
int topo_bandwidth(const struct topo_map *map, const struct topo_node *gpu,
                   const struct topo_node *nic)
{
    const struct topo_node *common = gpu ? topo_common(gpu, nic) : NULL;
    int64_t rate = 0;

    for (int i = 0; i < nic->port_count; i++)
        rate += is_usable(map, nic, &nic->ports[i]) ? nic->ports[i].rate : 0;
    for (const struct topo_node *node = nic; node && node != common; node = node->parent) {
        int64_t link = 8 * (int64_t)topo_link_bandwidth(node->link);
        if (link && (!rate || link < rate))
            rate = link;
    }
    return rate < 1000000000 ? (int)rate : 1000000000;
}

static enum topo_nic_status status_of(const struct topo_map *map, const struct topo_node *nic,
                                      bool counts)
{
    enum topo_nic_status best = TOPO_FILTERED;

    for (int i = 0; i < nic->port_count || i == 0; i++) {
        const struct topo_port *port = nic->port_count ? &nic->ports[i] : NULL;
        if (is_usable(map, nic, port))
            best = TOPO_USABLE;
        else if (best == TOPO_FILTERED && topo_filter_takes(map->filter, nic, port))
            best = TOPO_NOT_UP;
    }
    bool named = map->filter->wanted && best != TOPO_FILTERED;
    return counts || named ? best : TOPO_IGNORED;
}

static void assign(struct topo_map *map, const struct topo_node *gpu, const struct topo_node *nic)
{
    struct topo_choice *choice = &map->choices[gpu->order];

    choice->nics[choice->count++] = nic;
    map->users[topo_nic_index(map->host, nic)]++;
}

/* A pin holds unless all that it names is down or filtered out. */
static void follow_pins(struct topo_map *map, const struct topo_node *gpu)
{
    struct topo_choice *choice = &map->choices[gpu->order];

    choice->pinned = true;
    for (int i = 0; i < gpu->pin_count; i++) {
        const struct topo_node *nic = gpu->pins[i].nic;
        bool usable = nic->port_count == 0 && topo_uses_port(map, gpu, nic, NULL);
        for (int j = 0; j < nic->port_count; j++)
            usable = usable || topo_uses_port(map, gpu, nic, &nic->ports[j]);
        if (usable && !topo_is_assigned(map, gpu, nic))
            assign(map, gpu, nic);
    }
    choice->pinned = choice->count > 0;
}

int topo_merit(const struct topo_node *nic, int bandwidth)
{
    return 2 * bandwidth + (nic->port_count && nic->ports[0].layer == TOPO_INFINIBAND);
}

static void find_candidates(struct topo_map *map, const struct topo_node *gpu)
{
    struct topo_choice *choice = &map->choices[gpu->order];
    int best = 0;

    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        enum topo_path path = topo_path(map->host, gpu, nic);

        if (map->nic_status[i] >= TOPO_NOT_UP && topo_nearer(path, choice->nearest))
            choice->nearest = path;
        if (choice->pinned || map->nic_status[i] != TOPO_USABLE || topo_nearer(choice->path, path))
            continue;
        int bandwidth = topo_bandwidth(map, gpu, nic), merit = topo_merit(nic, bandwidth);
        if (topo_nearer(path, choice->path) || merit > best) {
            best = merit;
            memset(choice->candidates, 0, sizeof(choice->candidates));
            choice->candidate_count = 0;
            choice->path = path;
            choice->bandwidth = bandwidth;
        }
        if (merit == best) {
            choice->candidates[i / 64] |= (uint64_t)1 << i % 64;
            choice->candidate_count++;
        }
    }
}

/* A GPU that is pinned to one of the candidates has had its share of them. */
static bool competes(const struct topo_map *map, const struct topo_node *gpu,
                     const struct topo_choice *other)
{
    for (int i = 0; other->pinned && i < other->count; i++)
        if (topo_is_candidate(map, gpu, other->nics[i]))
            return true;
    return memcmp(map->choices[gpu->order].candidates, other->candidates,
                  sizeof(other->candidates)) == 0;
}

/* Takes the GPU's share of its candidates, the least used first. */
static void take_share(struct topo_map *map, const struct topo_node *gpu)
{
    struct topo_choice *choice = &map->choices[gpu->order];

    for (int i = 0; i < map->host->gpu_count; i++)
        choice->sharers += competes(map, gpu, &map->choices[i]);
    while (choice->count < TOPO_MAX_NICS_PER_GPU &&
           choice->count * choice->sharers < choice->candidate_count) {
        int best = -1;
        for (int i = 0; i < map->host->nic_count; i++) {
            const struct topo_node *nic = map->host->nics[i];
            if (topo_is_candidate(map, gpu, nic) && !topo_is_assigned(map, gpu, nic) &&
                (best < 0 || map->users[i] < map->users[best]))
                best = i;
        }
        if (best < 0)
            return;
        assign(map, gpu, map->host->nics[best]);
    }
}

/* NICs of two link layers are on two networks. */
static bool same_layer(const struct topo_node *a, const struct topo_node *b)
{
    return !a->port_count || !b->port_count || !a->ports[0].layer || !b->ports[0].layer ||
           a->ports[0].layer == b->ports[0].layer;
}

/* The NIC where the GPU's share of the bandwidth would be larger than it is of `own`, or NULL. An
 * idle NIC need only match it. Candidates that are in use have been shared out already. */
static const struct topo_node *roomier_nic(const struct topo_map *map, const struct topo_node *gpu,
                                           const struct topo_node *own)
{
    const struct topo_node *best = NULL;
    int64_t bandwidth = topo_bandwidth(map, gpu, own);
    int64_t users = map->users[topo_nic_index(map->host, own)];

    if (users < 2)
        return NULL;
    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        if (map->nic_status[i] != TOPO_USABLE || topo_is_assigned(map, gpu, nic) ||
            (map->users[i] && topo_is_candidate(map, gpu, nic)) || !same_layer(own, nic) ||
            topo_path(map->host, gpu, nic) != map->choices[gpu->order].path)
            continue;
        int64_t offered = topo_bandwidth(map, gpu, nic);
        int64_t gain = offered * users - bandwidth * (map->users[i] + 1);
        if (gain > 0 || (gain == 0 && !best && !map->users[i])) {
            best = nic;
            bandwidth = offered;
            users = map->users[i] + 1;
        }
    }
    return best;
}

static void move_off_shared_nics(struct topo_map *map, const struct topo_node *gpu)
{
    struct topo_choice *choice = &map->choices[gpu->order];

    for (int i = 0; i < choice->count; i++) {
        const struct topo_node *nic = roomier_nic(map, gpu, choice->nics[i]);
        if (!nic)
            continue;
        map->users[topo_nic_index(map->host, choice->nics[i])]--;
        map->users[topo_nic_index(map->host, nic)]++;
        choice->nics[i] = nic;
        choice->moved = true;
    }
}

/* GPUs with fewer candidates choose first. Then the bus id decides: sources differ on indices. */
static int compare_choice_order(const void *left, const void *right, void *context)
{
    const struct topo_map *map = context;
    const struct topo_node *a = *(const struct topo_node *const *)left;
    const struct topo_node *b = *(const struct topo_node *const *)right;
    int order = map->choices[a->order].candidate_count - map->choices[b->order].candidate_count;

    order = order ? order : (a->bus > b->bus) - (a->bus < b->bus);
    return order ? order : a->order - b->order;
}

void topo_map(struct topo_map *map, const struct topo_host *host, const struct topo_filter *filter)
{
    static const struct topo_filter everything;
    const struct topo_node *queue[TOPO_MAX_GPUS];
    size_t waiting = 0;
    bool any_rdma = false;

    map->host = host;
    map->filter = filter ? filter : &everything;
    for (int i = 0; i < host->nic_count; i++)
        any_rdma = any_rdma || host->nics[i]->rdma;
    for (int i = 0; i < host->nic_count; i++) {
        const struct topo_node *nic = host->nics[i];
        map->nic_status[i] = status_of(map, nic, any_rdma ? nic->rdma : nic->bus != 0);
        map->users[i] = 0;
    }
    for (int i = 0; i < host->gpu_count; i++) {
        map->choices[i] = (struct topo_choice){0};
        follow_pins(map, host->gpus[i]);
        find_candidates(map, host->gpus[i]);
        if (map->choices[i].candidate_count)
            queue[waiting++] = host->gpus[i];
    }
    qsort_r(queue, waiting, sizeof(void *), compare_choice_order, map);
    for (size_t i = 0; i < waiting; i++)
        take_share(map, queue[i]);
    while (waiting-- > 0)
        move_off_shared_nics(map, queue[waiting]);
}

bool topo_map_check(const struct topo_map *map, char *error, size_t size)
{
    const struct topo_filter *filter = map->filter;
    bool removed = filter->wanted > 0;

    for (int i = 0; i < map->host->nic_count; i++) {
        if (map->nic_status[i] > TOPO_FILTERED)
            return true;
        removed = removed || map->nic_status[i] == TOPO_FILTERED;
    }
    if (!removed)
        return true;
    *error = '\0';
    text_append(error, size, "the filter '");
    for (int i = 0; i < filter->count; i++)
        text_append(error, size, "%s%s%s", i ? "," : "", i == filter->wanted ? "^" : "",
                    topo_filter_item(filter, i));
    text_append(error, size, "' matches no NIC; %.80s has ",
                strcmp(map->host->name, TOPO_ANY_HOST) == 0 ? "the host" : map->host->name);
    topo_list_nics(map->host, error, size);
    return false;
}

/* Counts the NVLink and xGMI links of GPUs, and finds a GPU that has too few. */
#include "ctrl/topology/gpu_links.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

const char *const topo_link_type_names[] = {"NVLink", "xGMI"};
const char *const topo_link_type_keys[] = {"nvlink", "xgmi"};

enum {
    XGMI_HOP_WEIGHT = 15
};

struct topo_gpu_links *topo_know_links(struct topo *topo, struct topo_node *gpu,
                                       enum topo_link_type type)
{
    if (!gpu->links)
        gpu->links = load_alloc(&topo->load, sizeof(*gpu->links));
    if (gpu->links)
        gpu->links->type = type;
    return gpu->links;
}

void topo_count_links(int *count, int more)
{
    if (*count == TOPO_UNCOUNTED || more == TOPO_UNCOUNTED)
        *count = TOPO_UNCOUNTED;
    else
        *count = MIN(*count + more, TOPO_MAX_LINKS);
}

void topo_add_links(struct topo *topo, const struct topo_host *host, const struct topo_node *gpu,
                    const struct topo_node *peer, int count)
{
    struct topo_gpu_links *links = gpu->links;

    if (!links || count == 0)
        return;
    if (!peer || peer == gpu || peer->kind != TOPO_GPU) {
        topo_count_links(&links->others, count);
        return;
    }
    int sum = topo_direct_links(gpu, peer);
    topo_count_links(&sum, count);
    if (!links->peers)
        links->peers = load_alloc(&topo->load, (size_t)host->gpu_count);
    if (links->peers)
        links->peers[peer->order] = (signed char)sum;
}

/* Partitions of neighbouring GPUs add the weight of the way through each GPU, which is 13. */
bool topo_xgmi_is_direct(uint64_t weight)
{
    return weight <= XGMI_HOP_WEIGHT || weight % XGMI_HOP_WEIGHT != 0;
}

int topo_direct_links(const struct topo_node *gpu, const struct topo_node *peer)
{
    return gpu->links && gpu->links->peers ? (int)gpu->links->peers[peer->order] : 0;
}

int topo_links_between(const struct topo_node *gpu, const struct topo_node *peer)
{
    int count = topo_direct_links(gpu, peer);

    if (gpu != peer && gpu->links && peer->links)
        topo_count_links(&count, MAX(0, MIN(gpu->links->switches, peer->links->switches)));
    return count;
}

int topo_link_total(const struct topo_host *host, const struct topo_node *gpu)
{
    int total = gpu->links ? MAX(0, gpu->links->switches) + MAX(0, gpu->links->others) : 0;

    for (int i = 0; i < host->gpu_count; i++)
        total += abs(topo_direct_links(gpu, host->gpus[i]));
    return total;
}

bool topo_has_links(const struct topo_host *host)
{
    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *gpu = host->gpus[i];
        if (gpu->links && (gpu->links->down || topo_link_total(host, gpu)))
            return true;
    }
    return false;
}

/* The GPU of the same model that has the most links. */
static const struct topo_node *best_linked(const struct topo_host *host,
                                           const struct topo_node *gpu)
{
    const struct topo_node *best = gpu;
    int most = topo_link_total(host, gpu);

    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *other = host->gpus[i];
        int total = other->device == gpu->device ? topo_link_total(host, other) : 0;
        best = total > most ? other : best;
        most = MAX(most, total);
    }
    return best;
}

bool topo_lacks_links(const struct topo_host *host, const struct topo_node *gpu, char *text,
                      size_t size)
{
    const struct topo_node *best = gpu->links ? best_linked(host, gpu) : gpu;

    if (best == gpu)
        return false;
    const char *type = topo_link_type_names[best->links->type];
    int total = topo_link_total(host, gpu), most = topo_link_total(host, best);
    if (best->links->switches == TOPO_UNCOUNTED)
        snprintf(text, size, "GPU%d has fewer %s links to the other GPUs than GPU%d has",
                 gpu->index, type, best->index);
    else
        snprintf(text, size, "GPU%d has %d %s link%s up, where GPU%d has %d", gpu->index, total,
                 type, total == 1 ? "" : "s", best->index, most);
    return true;
}

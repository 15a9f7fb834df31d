/* Puts a GPU's choice of NICs into words. */
#include "ctrl/topology/map.h"

#include "ctrl/files/text.h"

struct explanation {
    const struct topo_map *map;
    const struct topo_node *gpu;
    const struct topo_choice *choice;
    char *text;
    size_t size;
};

#define SAY(out, ...) text_append((out)->text, (out)->size, __VA_ARGS__)

static const char *const meanings[] = {
    [TOPO_PATH_UNKNOWN] = "as nothing says where the devices are",
    [TOPO_PIX] = "through one PCIe switch",
    [TOPO_PXB] = "through several PCIe switches",
    [TOPO_PHB] = "through a host bridge",
    [TOPO_NODE] = "between host bridges of one NUMA node",
    [TOPO_SYS] = "between NUMA nodes",
};

static void explain_pins(struct explanation *out)
{
    const struct topo_node *gpu = out->gpu;

    SAY(out, "Pinned to ");
    for (int i = 0; i < gpu->pin_count; i++) {
        bool held = out->choice->pinned && topo_is_assigned(out->map, gpu, gpu->pins[i].nic);
        SAY(out, "%s%s%s", i ? ", " : "", gpu->pins[i].text,
            held ? "" : " (not up, or filtered out)");
    }
    SAY(out, out->choice->pinned ? "." : ", so the pin is set aside. ");
}

static void list_taken(struct explanation *out)
{
    const struct topo_choice *choice = out->choice;
    char id[TOPO_ID_SIZE];

    for (int i = 0; i < choice->count; i++)
        SAY(out, " %s%s", topo_label(choice->nics[i], id), i + 1 < choice->count ? "," : ".");
}

static void explain_share(struct explanation *out)
{
    const struct topo_choice *choice = out->choice;
    const struct topo_host *host = out->map->host;
    char number[16], id[TOPO_ID_SIZE];
    const char *separator = " ";

    SAY(out, "The best usable path is %s, %s", topo_path_names[choice->path],
        meanings[choice->path]);
    if (choice->bandwidth)
        SAY(out, ", at %s Gb/s", text_from_thousandths(choice->bandwidth / 100 * 100, number));
    SAY(out, ", to");
    for (int i = 0; i < host->nic_count; i++) {
        if (topo_is_candidate(out->map, out->gpu, host->nics[i])) {
            SAY(out, "%s%s", separator, topo_label(host->nics[i], id));
            separator = ", ";
        }
    }
    SAY(out, ".");
    if (choice->moved) {
        SAY(out, " A share of that gives it no more than an equally near NIC does, so it takes");
        list_taken(out);
        return;
    }
    int users = out->map->users[topo_nic_index(host, choice->nics[0])];
    if (users > 1 && choice->candidate_count == 1)
        SAY(out, " %d GPUs share it.", users);
    if (choice->sharers > 1 && choice->candidate_count > 1) {
        SAY(out, " %d GPUs tie for these %d, so it takes %d, the least used:", choice->sharers,
            choice->candidate_count, choice->count);
        list_taken(out);
    }
    if (choice->count * choice->sharers < choice->candidate_count)
        SAY(out, " A GPU takes at most %d.", TOPO_MAX_NICS_PER_GPU);
}

/* Names the NICs that are at least as near as the chosen ones, and what is wrong with each. */
static void explain_rejected(struct explanation *out)
{
    const struct topo_map *map = out->map;
    const char *separator = " Passed over: ";
    char number[16], id[TOPO_ID_SIZE];

    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        enum topo_path path = topo_path(map->host, out->gpu, nic);
        bool nearer = topo_nearer(path, out->choice->path);

        if (topo_nearer(out->choice->path, path) || topo_is_candidate(map, out->gpu, nic) ||
            topo_is_assigned(map, out->gpu, nic) || (map->nic_status[i] == TOPO_IGNORED && !nearer))
            continue;
        SAY(out, "%s%s (%s) ", separator, topo_label(nic, id), topo_path_names[path]);
        separator = "; ";
        int bandwidth = topo_bandwidth(map, out->gpu, nic) / 100 * 100;
        if (map->nic_status[i] == TOPO_IGNORED)
            SAY(out, "is not an RDMA NIC");
        else if (map->nic_status[i] == TOPO_FILTERED)
            SAY(out, "is filtered out");
        else if (map->nic_status[i] == TOPO_USABLE &&
                 topo_bandwidth(map, out->gpu, nic) == out->choice->bandwidth)
            SAY(out, "is not InfiniBand");
        else if (map->nic_status[i] == TOPO_USABLE && bandwidth)
            SAY(out, "gives only %s Gb/s", text_from_thousandths(bandwidth, number));
        else if (map->nic_status[i] == TOPO_USABLE)
            SAY(out, "has no known bandwidth");
        for (int j = 0; map->nic_status[i] == TOPO_NOT_UP && j < nic->port_count; j++) {
            if (topo_filter_takes(map->filter, nic, &nic->ports[j])) {
                SAY(out, "is %s", topo_state_names[nic->ports[j].state]);
                break;
            }
        }
    }
    if (*separator == ';')
        SAY(out, ".");
}

void topo_explain(const struct topo_map *map, const struct topo_node *gpu, char *text, size_t size)
{
    struct explanation out = {map, gpu, &map->choices[gpu->order], text, size};

    *text = '\0';
    if (gpu->pin_count)
        explain_pins(&out);
    if (out.choice->pinned)
        return;
    if (out.choice->count)
        explain_share(&out);
    else
        SAY(&out, map->host->nic_count ? "No NIC is usable." : "The host has no NIC.");
    explain_rejected(&out);
}

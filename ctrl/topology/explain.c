/* Puts a GPU's choice of NICs into words. */
#include "ctrl/topology/map.h"

#include "ctrl/files/text.h"

struct words {
    const struct topo_map *map;
    const struct topo_node *gpu;
    const struct topo_choice *choice;
    char *text;
    size_t size;
};

#define SAY(words, ...) text_append((words)->text, (words)->size, __VA_ARGS__)

static const char *const meanings[] = {
    [TOPO_PATH_UNKNOWN] = "as nothing says where the devices are",
    [TOPO_PIX] = "through one PCIe switch",
    [TOPO_PXB] = "through several PCIe switches",
    [TOPO_PHB] = "through a host bridge",
    [TOPO_NODE] = "between host bridges of one NUMA node",
    [TOPO_SYS] = "between NUMA nodes",
};

static void explain_pins(struct words *words)
{
    const struct topo_node *gpu = words->gpu;

    SAY(words, "Pinned to ");
    for (int i = 0; i < gpu->pin_count; i++) {
        bool held = words->choice->pinned && topo_is_assigned(words->map, gpu, gpu->pins[i].nic);
        SAY(words, "%s%s%s", i ? ", " : "", gpu->pins[i].text,
            held ? "" : " (not up, or filtered out)");
    }
    SAY(words, words->choice->pinned ? "." : ", so the pin is set aside. ");
}

static void explain_share(struct words *words)
{
    const struct topo_choice *choice = words->choice;
    const struct topo_host *host = words->map->host;
    char number[16], id[TOPO_ID_SIZE];
    const char *joint = " ";

    SAY(words, "The best usable path is %s, %s", topo_path_names[choice->path],
        meanings[choice->path]);
    if (choice->bandwidth)
        SAY(words, ", at %s Gb/s", text_from_thousandths(choice->bandwidth / 100 * 100, number));
    SAY(words, ", to");
    for (int i = 0; i < host->nic_count; i++) {
        if (topo_is_candidate(words->map, words->gpu, host->nics[i])) {
            SAY(words, "%s%s", joint, topo_label(host->nics[i], id));
            joint = ", ";
        }
    }
    SAY(words, ".");
    if (choice->sharers > 1 && choice->candidate_count == 1)
        SAY(words, " %d GPUs share it.", choice->sharers);
    else if (choice->sharers > 1)
        SAY(words, " %d GPUs tie for these %d, so it takes %d, the least used:", choice->sharers,
            choice->candidate_count, choice->count);
    for (int i = 0; choice->sharers > 1 && choice->candidate_count > 1 && i < choice->count; i++)
        SAY(words, " %s%s", topo_label(choice->nics[i], id), i + 1 < choice->count ? "," : ".");
    if (choice->count * choice->sharers < choice->candidate_count)
        SAY(words, " A GPU takes at most %d.", TOPO_MAX_NICS_PER_GPU);
}

/* Names the NICs that are at least as near as the chosen ones, and what is wrong with each. */
static void explain_rivals(struct words *words)
{
    const struct topo_map *map = words->map;
    const char *joint = " Passed over: ";
    char number[16], id[TOPO_ID_SIZE];

    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        enum topo_path path = topo_path(map->host, words->gpu, nic);
        bool nearer = topo_nearer(path, words->choice->path);

        if (topo_nearer(words->choice->path, path) || topo_is_candidate(map, words->gpu, nic) ||
            (map->standing[i] == TOPO_IGNORED && !nearer))
            continue;
        SAY(words, "%s%s (%s) ", joint, topo_label(nic, id), topo_path_names[path]);
        joint = "; ";
        int bandwidth = topo_bandwidth(map, words->gpu, nic) / 100 * 100;
        if (map->standing[i] == TOPO_IGNORED)
            SAY(words, "is not an RDMA NIC");
        else if (map->standing[i] == TOPO_FILTERED)
            SAY(words, "is filtered out");
        else if (map->standing[i] == TOPO_USABLE && bandwidth)
            SAY(words, "gives only %s Gb/s", text_from_thousandths(bandwidth, number));
        else if (map->standing[i] == TOPO_USABLE)
            SAY(words, "has no known bandwidth");
        for (int j = 0; map->standing[i] == TOPO_NOT_UP && j < nic->port_count; j++) {
            if (topo_filter_takes(map->filter, nic, &nic->ports[j])) {
                SAY(words, "is %s", topo_state_names[nic->ports[j].state]);
                break;
            }
        }
    }
    if (*joint == ';')
        SAY(words, ".");
}

void topo_explain(const struct topo_map *map, const struct topo_node *gpu, char *text, size_t size)
{
    struct words words = {map, gpu, &map->choices[gpu->place], text, size};

    *text = '\0';
    if (gpu->pin_count)
        explain_pins(&words);
    if (words.choice->pinned)
        return;
    if (words.choice->count)
        explain_share(&words);
    else
        SAY(&words, map->host->nic_count ? "No NIC is usable." : "The host has no NIC.");
    explain_rivals(&words);
}

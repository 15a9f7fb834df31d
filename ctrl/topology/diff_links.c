/* Compares the NVLink and xGMI links of two descriptions of a host. */
#include "ctrl/files/text.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/map.h"

struct link_comparison {
    const struct topo_host *before, *after;
    /* By index in before->gpus: its counterpart, where both sides know the links. */
    const struct topo_node *now[TOPO_MAX_GPUS];
    int changed_pairs[TOPO_MAX_GPUS];
    bool pairs_only; /* a side does not tell links to switches from links to GPUs */
    topo_diff_report *report;
    void *context;
};

struct link_counts {
    int was, is;
};

static bool has_changed(struct link_counts counts)
{
    bool counted = counts.was != TOPO_UNCOUNTED && counts.is != TOPO_UNCOUNTED;

    return counted ? counts.was != counts.is : !counts.was || !counts.is;
}

static bool same_counts(struct link_counts a, struct link_counts b)
{
    return a.was == b.was && a.is == b.is;
}

static struct link_counts pair_counts(const struct link_comparison *c, int from, int to)
{
    int (*count)(const struct topo_node *, const struct topo_node *) =
        c->pairs_only ? topo_links_between : topo_direct_links;

    if (!c->now[from] || !c->now[to])
        return (struct link_counts){0};
    return (struct link_counts){count(c->before->gpus[from], c->before->gpus[to]),
                                count(c->now[from], c->now[to])};
}

static void report_links(const struct link_comparison *c, int gpu, const char *to,
                         struct link_counts counts)
{
    const struct topo_node *node = c->before->gpus[gpu];
    enum topo_link_type type = (counts.was ? node : c->now[gpu])->links->type;
    enum topo_change change = counts.is < counts.was ? TOPO_SLOWER : TOPO_FASTER;
    char device[TOPO_DEVICE_TEXT], detail[2400] = "";

    if (!has_changed(counts))
        return;
    text_append(detail, sizeof(detail), "its %s links to %s ", topo_link_type_names[type], to);
    if (counts.was && counts.is) {
        text_append(detail, sizeof(detail), "went from %d to %d", counts.was, counts.is);
    } else {
        text_append(detail, sizeof(detail), counts.was ? "are gone" : "are new");
        change = counts.was ? TOPO_MISSING : TOPO_ADDED;
    }
    c->report(c->context, change, topo_device_text(node, device), detail);
}

/* A change that both ends show is told once, of the end with more changes: the likelier cause. */
static bool is_told_by(const struct link_comparison *c, int gpu, int peer)
{
    int more = c->changed_pairs[gpu] - c->changed_pairs[peer];

    return more > 0 || (more == 0 && gpu < peer) ||
           !same_counts(pair_counts(c, gpu, peer), pair_counts(c, peer, gpu));
}

/* One report for all the peers whose links changed alike. */
static void compare_peers(const struct link_comparison *c, int gpu)
{
    bool told[TOPO_MAX_GPUS] = {0};

    for (int first = 0; first < c->before->gpu_count; first++) {
        struct link_counts counts = pair_counts(c, gpu, first);
        bool alike[TOPO_MAX_GPUS] = {0};
        char peers[2048] = "";

        if (told[first] || !has_changed(counts) || !is_told_by(c, gpu, first))
            continue;
        for (int i = first; i < c->before->gpu_count; i++) {
            alike[i] = same_counts(counts, pair_counts(c, gpu, i)) && is_told_by(c, gpu, i);
            told[i] = told[i] || alike[i];
        }
        topo_list_gpus(c->before, alike, peers, sizeof(peers));
        report_links(c, gpu, peers, counts);
    }
}

static void compare_ends(const struct link_comparison *c, int gpu)
{
    const struct topo_node *was = c->before->gpus[gpu], *is = c->now[gpu];
    struct link_counts others = {was->links->others, is->links->others};
    int lost = topo_link_total(c->before, was) - topo_link_total(c->after, is);

    if (c->pairs_only)
        return;
    report_links(c, gpu, "NVSwitches",
                 (struct link_counts){was->links->switches, is->links->switches});
    /* A link is no loss where the other side merely lists the GPU at its end. */
    if (others.was != TOPO_UNCOUNTED && others.is != TOPO_UNCOUNTED &&
        lost * (others.was - others.is) > 0)
        report_links(c, gpu, "other devices", others);
}

void topo_diff_links(const struct topo_host *before, const struct topo_host *after,
                     topo_diff_report *report, void *context)
{
    struct link_comparison c = {
        .before = before, .after = after, .report = report, .context = context};

    for (int i = 0; i < before->gpu_count; i++) {
        const struct topo_node *was = before->gpus[i];
        const struct topo_node *is = was->links ? topo_counterpart(after, was) : NULL;
        if (!is || !is->links)
            continue;
        c.now[i] = is;
        c.pairs_only = c.pairs_only || was->links->switches == TOPO_UNCOUNTED ||
                       is->links->switches == TOPO_UNCOUNTED;
    }
    for (int i = 0; i < before->gpu_count; i++)
        for (int j = 0; c.now[i] && j < before->gpu_count; j++)
            c.changed_pairs[i] += has_changed(pair_counts(&c, i, j));
    for (int i = 0; i < before->gpu_count; i++) {
        if (!c.now[i])
            continue;
        compare_ends(&c, i);
        compare_peers(&c, i);
    }
}

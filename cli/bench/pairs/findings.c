/* Counts the links' verdicts, and lays them on a rank or a host where that explains them. */
#include "cli/bench/pairs/findings.h"

#include <string.h>

#include "ctrl/files/text.h"

struct link_tally {
    size_t measured, slow, dead;
};

/* The last index is whether the links leave their host. */
struct link_tallies {
    struct link_tally total[2];
    struct link_tally (*ranks)[2][2]; /* by rank and direction */
};

static void count_link(struct pairs_findings *found, struct link_tallies *tallies,
                       struct pairs_ends ends)
{
    const struct pairs_link *link = pairs_link(found->pairs, ends);
    struct pairs_verdict verdict = pairs_verdict(found->pairs, ends);
    bool leaves = pairs_leaves_host(found->pairs, ends), measured = link->tests && !verdict.dead;
    struct link_tally *counts[] = {&tallies->total[leaves],
                                   &tallies->ranks[ends.from][PAIRS_SENDING][leaves],
                                   &tallies->ranks[ends.to][PAIRS_RECEIVING][leaves]};

    for (int i = 0; i < 3 && pairs_both_live(found->pairs, ends); i++) {
        counts[i]->measured += measured;
        counts[i]->slow += verdict.slow;
        counts[i]->dead += verdict.dead;
    }
    found->measured += measured;
    found->slow += verdict.slow;
    found->below_minimum += verdict.below_minimum;
    found->compared += measured && link->baseline > 0;
    found->regressed += verdict.regressed;
    found->undecided += verdict.undecided;
    found->dead_pairs += verdict.dead && ends.from < ends.to;
    found->recovered_pairs += link->error && !link->failures && ends.from < ends.to;
    if (verdict.dead && leaves)
        found->ranks[ends.from].cut_off = link->error;
}

/* A rank is slow if several of its links in one direction are, and they are three quarters of those
 * inside its host or of those out of it, unless every such link of the job is slow. It is cut off
 * if it has several links to other hosts and all are dead, unless the other ranks' are too. */
static void blame_rank(struct pairs_blame *blame, const struct link_tallies *tallies, int rank)
{
    const struct link_tally *out = &tallies->ranks[rank][PAIRS_SENDING][1];

    for (int direction = PAIRS_SENDING; direction <= PAIRS_RECEIVING; direction++) {
        for (int leaves = 0; leaves < 2; leaves++) {
            const struct link_tally *own = &tallies->ranks[rank][direction][leaves];
            const struct link_tally *total = &tallies->total[leaves];
            blame->slow[direction][leaves] = own->slow > 1 && 4 * own->slow >= 3 * own->measured &&
                                             total->slow < total->measured;
        }
    }
    if (out->dead < 2 || out->measured ||
        (!tallies->total[1].measured && tallies->total[1].dead > 2 * out->dead))
        blame->cut_off = NULL;
}

static bool is_on_dead_host(const struct pairs *pairs, int rank)
{
    const struct pairs_identity *own = &pairs->each[rank].is;

    for (int other = 0; *own->error && other < pairs->ranks; other++)
        if (!*pairs->each[other].is.error && strcmp(pairs->each[other].is.host, own->host) == 0)
            return false;
    return *own->error;
}

static float latency_of(const struct pairs_link *link)
{
    return link->latency;
}

static float part_of_baseline(const struct pairs_link *link)
{
    return link->baseline > 0 ? link->bandwidth / link->baseline : 0;
}

static struct pairs_spread spread_of(const struct pairs *pairs, size_t count)
{
    const float *sorted = pairs->sorted;

    return count ? (struct pairs_spread){sorted[0], sorted[count / 2], sorted[count - 1]}
                 : (struct pairs_spread){0};
}

static void summarize(const struct pairs *pairs, unsigned kind, struct pairs_summary *summary)
{
    summary->links = pairs_sort(pairs, kind, pairs_bandwidth);
    summary->bandwidth = spread_of(pairs, summary->links);
    summary->latency = spread_of(pairs, pairs_sort(pairs, kind, latency_of));
    summary->of_baseline = spread_of(pairs, pairs_sort(pairs, kind, part_of_baseline)).median;
}

static void add_failure(struct pairs_findings *found, const char *what, size_t count)
{
    if (count)
        text_append(found->failure, sizeof found->failure, "%s%s: %zu", *found->failure ? "; " : "",
                    what, count);
}

gda_status pairs_find(struct pairs_findings *found, struct arena *arena)
{
    const struct pairs *pairs = found->pairs;
    struct link_tallies tallies = {
        .ranks = arena_alloc(arena, (size_t)pairs->ranks * sizeof *tallies.ranks)};

    found->ranks = arena_alloc(arena, (size_t)pairs->ranks * sizeof *found->ranks);
    if (!tallies.ranks || !found->ranks)
        return gda_out_of_memory();
    for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);)
        count_link(found, &tallies, ends);
    for (int rank = 0; rank < pairs->ranks; rank++) {
        blame_rank(&found->ranks[rank], &tallies, rank);
        found->ranks[rank].host_dead = is_on_dead_host(pairs, rank);
        found->dead_ranks += *pairs->each[rank].is.error != '\0';
    }
    for (unsigned kind = 0; kind < PAIRS_KINDS; kind++)
        summarize(pairs, kind, &found->kinds[kind]);

    add_failure(found, "dead ranks", found->dead_ranks);
    add_failure(found, "pairs with a dead link", found->dead_pairs);
    add_failure(found, "links below --min-bandwidth", found->below_minimum);
    if (found->config->strict) {
        add_failure(found, "slow links", found->slow - found->below_minimum);
        add_failure(found, "links slower than in --baseline", found->regressed);
    }
    return GDA_OK;
}

bool pairs_rank_is_slow(const struct pairs_findings *found, int rank,
                        enum pairs_direction direction)
{
    return found->ranks[rank].slow[direction][0] || found->ranks[rank].slow[direction][1];
}

bool pairs_slowness_explained(const struct pairs_findings *found, struct pairs_ends ends)
{
    bool leaves = pairs_leaves_host(found->pairs, ends);

    return found->ranks[ends.from].slow[PAIRS_SENDING][leaves] ||
           found->ranks[ends.to].slow[PAIRS_RECEIVING][leaves];
}

bool pairs_death_explained(const struct pairs_findings *found, struct pairs_ends ends)
{
    return pairs_leaves_host(found->pairs, ends) &&
           (found->ranks[ends.from].cut_off || found->ranks[ends.to].cut_off);
}

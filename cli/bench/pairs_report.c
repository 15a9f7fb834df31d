/* Finds the slow links and ranks among the pairs' results, and prints them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/pairs.h"
#include "cli/common/print.h"

#define WIDEST_MATRIX 64
#define MOST_LISTED 32

enum {
    SENDING,
    RECEIVING,
};

struct edge {
    int ends[2];   /* by the enum */
    unsigned kind; /* the path, and in the lowest bit whether the link leaves its host */
    double bandwidth, typical;
    bool slow, explained;
};

struct findings {
    const struct pairs *pairs;
    struct edge *edges;
    size_t count, slow;
    bool (*slow_ranks)[2];
};

int pairs_failures(const struct pairs *pairs)
{
    int count = 0;

    for (size_t i = 0; i < (size_t)pairs->ranks * (size_t)pairs->width; i++)
        count += pairs->links[i].path && pairs->links[i].bandwidth < pairs->config->minimum;
    return count;
}

static void list_edges(struct findings *found)
{
    const struct pairs *pairs = found->pairs;

    for (int from = 0; from < pairs->ranks; from++) {
        for (int position = 0; position < pairs->width; position++) {
            const struct pairs_link *link = &pairs->links[(size_t)from * pairs->width + position];
            int to = pairs->members[pairs->each[from].rail * pairs->width + position];
            if (!link->path)
                continue;
            bool leaves = strcmp(pairs->devices[from].host, pairs->devices[to].host) != 0;
            found->edges[found->count++] = (struct edge){
                .ends = {from, to}, .kind = 2 * link->path + leaves, .bandwidth = link->bandwidth};
        }
    }
}

static int by_kind_and_speed(const void *first, const void *second)
{
    const struct edge *a = first, *b = second;

    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    return (a->bandwidth > b->bandwidth) - (a->bandwidth < b->bandwidth);
}

static int by_ends(const void *first, const void *second)
{
    const struct edge *a = first, *b = second;
    int end = a->ends[SENDING] == b->ends[SENDING];

    return a->ends[end] - b->ends[end];
}

/* What is typical is the upper quartile, since one bad host of three spoils most of the links. */
static void mark_slow_edges(struct findings *found)
{
    qsort(found->edges, found->count, sizeof *found->edges, by_kind_and_speed);
    for (size_t first = 0, end = 0; first < found->count; first = end) {
        while (end < found->count && found->edges[end].kind == found->edges[first].kind)
            end++;
        for (struct edge *edge = found->edges + first; edge < found->edges + end; edge++) {
            edge->typical = found->edges[first + (end - first) * 3 / 4].bandwidth;
            edge->slow = edge->bandwidth < edge->typical / 2 ||
                         edge->bandwidth < found->pairs->config->minimum;
            found->slow += edge->slow;
        }
    }
    qsort(found->edges, found->count, sizeof *found->edges, by_ends);
}

/* A rank is slow if several of its links in one direction are, and they are three quarters of those
 * inside its host or of those out of it, unless every such link of the job is slow. */
static bool mark_slow_ranks(struct findings *found)
{
    struct tally {
        size_t all, slow;
    } totals[2] = {0}, (*tallies)[2][2] = calloc((size_t)found->pairs->ranks, sizeof *tallies);

    if (!tallies)
        return false;
    for (const struct edge *edge = found->edges; edge < found->edges + found->count; edge++) {
        struct tally *counts[] = {&totals[edge->kind % 2],
                                  &tallies[edge->ends[SENDING]][SENDING][edge->kind % 2],
                                  &tallies[edge->ends[RECEIVING]][RECEIVING][edge->kind % 2]};
        for (int i = 0; i < 3; i++) {
            counts[i]->all++;
            counts[i]->slow += edge->slow;
        }
    }
    for (struct edge *edge = found->edges; edge < found->edges + found->count; edge++) {
        const struct tally *total = &totals[edge->kind % 2];
        for (int direction = SENDING; edge->slow && direction <= RECEIVING; direction++) {
            const struct tally *own = &tallies[edge->ends[direction]][direction][edge->kind % 2];
            if (own->slow > 1 && 4 * own->slow >= 3 * own->all && total->slow < total->all)
                edge->explained = found->slow_ranks[edge->ends[direction]][direction] = true;
        }
    }
    free(tallies);
    return true;
}

static void print_matrix(const struct findings *found, int rail)
{
    const struct pairs *pairs = found->pairs;
    const int *members = pairs->members + (size_t)rail * pairs->width;

    if (pairs->config->rails)
        printf("\nRail %d", rail);
    printf("\n%7s", "from\\to");
    for (int position = 0; position < pairs->width && members[position] >= 0; position++)
        printf(" %8d ", members[position]);
    for (int row = 0; row < pairs->width && members[row] >= 0; row++) {
        printf("\n%7d", members[row]);
        for (int position = 0; position < pairs->width && members[position] >= 0; position++) {
            struct edge key = {.ends = {members[row], members[position]}};
            const struct edge *edge =
                bsearch(&key, found->edges, found->count, sizeof key, by_ends);
            if (edge)
                printf(" %8.*f%c", edge->bandwidth < 1 ? 3 : 2, edge->bandwidth,
                       edge->slow ? '*' : ' ');
            else
                printf(" %8s ", "-");
        }
        fputs("  ", stdout);
        cli_print_text(stdout, pairs->devices[members[row]].host);
    }
    putchar('\n');
}

static void print_slow(const struct findings *found)
{
    const struct pairs *pairs = found->pairs;
    size_t listed = 0;

    for (int rank = 0; rank < pairs->ranks; rank++) {
        const bool *slow = found->slow_ranks[rank];
        const struct bench_device *own = &pairs->devices[rank];
        if (slow[SENDING] || slow[RECEIVING])
            cli_print_line(stdout, "Slow rank: %d (on %s%s%s), in %s", rank, own->host,
                           *own->nics ? ", with " : "", own->nics,
                           !slow[RECEIVING] ? "sending"
                           : slow[SENDING]  ? "sending and receiving"
                                            : "receiving");
    }
    for (const struct edge *edge = found->edges; edge < found->edges + found->count; edge++)
        if (edge->slow && !edge->explained && ++listed <= MOST_LISTED)
            cli_print_line(
                stdout,
                "Slow link: rank %d (on %s) to rank %d (on %s), %.3g GB/s by %s; typical "
                "is %.3g",
                edge->ends[SENDING], pairs->devices[edge->ends[SENDING]].host,
                edge->ends[RECEIVING], pairs->devices[edge->ends[RECEIVING]].host, edge->bandwidth,
                gda_path_name(edge->kind / 2), edge->typical);
    if (listed > MOST_LISTED)
        printf("%zu more slow links are in --format json.\n", listed - MOST_LISTED);
}

static void print_table(const struct findings *found)
{
    const struct pairs *pairs = found->pairs;

    printf("# GB/s from each row's rank to each column's, in puts of %" PRIu64 " bytes\n",
           pairs->config->last);
    if (pairs->width > WIDEST_MATRIX)
        puts("# The matrix is too wide to print; --format json has it.");
    for (int rail = 0; rail < pairs->rails && pairs->width <= WIDEST_MATRIX; rail++)
        print_matrix(found, rail);
    printf("\n%zu of %zu links are slow.\n", found->slow, found->count);
    print_slow(found);
}

static json_t *document(const struct findings *found)
{
    const struct pairs *pairs = found->pairs;
    json_t *ranks = json_array(), *links = json_array();

    for (int rank = 0; rank < pairs->ranks; rank++) {
        const struct bench_device *own = &pairs->devices[rank];
        json_array_append_new(
            ranks,
            json_pack("{si so so so so sb sb}", "rank", rank, "host", cli_json_text(own->host),
                      "gpu", own->gpu < 0 ? json_null() : json_integer(own->gpu), "nics",
                      cli_json_list(own->nics), "rail",
                      pairs->config->rails ? json_integer(pairs->each[rank].rail) : json_null(),
                      "sends_slowly", found->slow_ranks[rank][SENDING], "receives_slowly",
                      found->slow_ranks[rank][RECEIVING]));
    }
    for (const struct edge *edge = found->edges; edge < found->edges + found->count; edge++)
        json_array_append_new(links, json_pack("{si si ss sf sb}", "from", edge->ends[SENDING],
                                               "to", edge->ends[RECEIVING], "path",
                                               gda_path_name(edge->kind / 2), "bandwidth",
                                               edge->bandwidth, "slow", edge->slow));
    return json_pack("{si ss sI sf sb so so}", "version", 1, "operation", "pairs", "size",
                     (json_int_t)pairs->config->last, "min_bandwidth", pairs->config->minimum,
                     "passed", !pairs_failures(pairs), "ranks", ranks, "links", links);
}

gda_status pairs_report(const struct pairs *pairs)
{
    struct findings found = {
        .pairs = pairs,
        .edges = calloc((size_t)pairs->ranks * (size_t)pairs->width, sizeof *found.edges),
        .slow_ranks = calloc((size_t)pairs->ranks, sizeof *found.slow_ranks),
    };
    bool whole = found.edges && found.slow_ranks;

    if (whole) {
        list_edges(&found);
        mark_slow_edges(&found);
        whole = mark_slow_ranks(&found);
    }
    if (whole && pairs->config->json)
        whole = cli_print_json(document(&found), CLI_OK) == CLI_OK;
    else if (whole)
        print_table(&found);
    free(found.edges);
    free(found.slow_ranks);
    if (!whole)
        return gda_out_of_memory();
    return fflush(stdout) == 0 ? GDA_OK : gda_fail_errno("cannot write the results to stdout");
}

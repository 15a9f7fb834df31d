/* The findings as text: two matrices, a summary, and a line for each thing that is wrong. */
#include <inttypes.h>

#include "cli/bench/pairs/findings.h"
#include "cli/common/print.h"
#include "cli/common/table.h"

#define WIDEST_MATRIX 64
#define MOST_LISTED 32

static void print_bandwidth(const struct pairs_link *link, struct pairs_verdict verdict)
{
    printf(" %8.*f%c", link->bandwidth < 1 ? 3 : 2, link->bandwidth, verdict.slow ? '*' : ' ');
}

static void print_latency(const struct pairs_link *link, struct pairs_verdict verdict)
{
    (void)verdict;
    printf(" %8.*f ", link->latency < 100 ? 2 : 0, link->latency);
}

typedef void print_figure(const struct pairs_link *link, struct pairs_verdict verdict);

static void print_cell(const struct pairs *pairs, struct pairs_ends ends, print_figure *print)
{
    const struct pairs_link *link = pairs_link(pairs, ends);
    struct pairs_verdict verdict = pairs_verdict(pairs, ends);

    if (link->tests && !verdict.dead)
        print(link, verdict);
    else
        printf(" %8s ", verdict.dead ? "dead" : "-");
}

static void print_matrix(const struct pairs *pairs, int rail, print_figure *print)
{
    const int *members = pairs->members + (size_t)rail * pairs->width;

    if (pairs->by_rails)
        printf("\nRail %d", rail);
    printf("\n%7s", "from\\to");
    for (int position = 0; position < pairs->width && members[position] >= 0; position++)
        printf(" %8d ", members[position]);
    for (int row = 0; row < pairs->width && members[row] >= 0; row++) {
        const struct pairs_identity *own = &pairs->each[members[row]].is;
        printf("\n%7d", members[row]);
        for (int position = 0; position < pairs->width && members[position] >= 0; position++)
            print_cell(pairs, (struct pairs_ends){members[row], members[position]}, print);
        fputs("  ", stdout);
        cli_print_text(stdout, own->host);
        fputs(*own->error ? " (dead)" : "", stdout);
    }
    putchar('\n');
}

static void fill_summary(struct table *table, void *context)
{
    const struct pairs_findings *found = context;

    table_heading(table, "PATH\tWHERE\tLINKS\tGB/S: LEAST\tMEDIAN\tMOST\tUS: LEAST\tMEDIAN\tMOST\t"
                         "OF BASELINE");
    for (unsigned kind = 0; kind < PAIRS_KINDS; kind++) {
        const struct pairs_summary *summary = &found->kinds[kind];
        if (!summary->links)
            continue;
        table_cell(table, "%s", gda_path_name(kind / 2));
        table_cell(table, "%s", kind % 2 ? "between hosts" : "within a host");
        table_cell(table, "%zu", summary->links);
        for (int i = 0; i < 2; i++) {
            const struct pairs_spread *spread = i ? &summary->latency : &summary->bandwidth;
            table_cell(table, "%.4g", spread->least);
            table_cell(table, "%.4g", spread->median);
            table_cell(table, "%.4g", spread->most);
        }
        if (summary->of_baseline > 0)
            table_cell(table, "%.0f%%", 100 * summary->of_baseline);
        else
            table_cell(table, "-");
        table_end_row(table);
    }
}

static void print_rank(const struct pairs_findings *found, int rank)
{
    const struct pairs_identity *own = &found->pairs->each[rank].is;
    const struct pairs_blame *blame = &found->ranks[rank];
    const char *with = *own->nics ? ", with " : "";
    bool sends = pairs_rank_is_slow(found, rank, PAIRS_SENDING);
    bool receives = pairs_rank_is_slow(found, rank, PAIRS_RECEIVING);

    if (blame->host_dead && !found->pairs->each[rank].local)
        cli_print_line(stdout, "Dead host: %s: %s", own->host, own->error);
    if (!blame->host_dead && *own->error)
        cli_print_line(stdout, "Dead rank: %d (on %s): %s", rank, own->host, own->error);
    if (blame->cut_off)
        cli_print_line(stdout, "Cut-off rank: %d (on %s%s%s) reaches no other host: %s", rank,
                       own->host, with, own->nics, blame->cut_off);
    if (sends || receives)
        cli_print_line(stdout, "Slow rank: %d (on %s%s%s), in %s", rank, own->host, with, own->nics,
                       !receives ? "sending"
                       : sends   ? "sending and receiving"
                                 : "receiving");
}

enum link_finding {
    LINK_DEAD,
    LINK_SLOW,
    LINK_REGRESSED,
};

static bool is_listed(const struct pairs_findings *found, struct pairs_ends ends,
                      enum link_finding finding)
{
    struct pairs_verdict verdict = pairs_verdict(found->pairs, ends);

    switch (finding) {
    case LINK_DEAD:
        return verdict.dead && ends.from < ends.to && !pairs_death_explained(found, ends);
    case LINK_SLOW: return verdict.slow && !pairs_slowness_explained(found, ends);
    default: return verdict.regressed;
    }
}

static void print_link(const struct pairs *pairs, struct pairs_ends ends, enum link_finding finding)
{
    const struct pairs_link *link = pairs_link(pairs, ends);
    const char *from = pairs->each[ends.from].is.host, *to = pairs->each[ends.to].is.host;
    bool regressed = finding == LINK_REGRESSED;

    if (finding == LINK_DEAD)
        cli_print_line(stdout, "Dead link: between rank %d (on %s) and rank %d (on %s): %s",
                       ends.from, from, ends.to, to, link->error);
    else
        cli_print_line(stdout, "%s: rank %d (on %s) to rank %d (on %s), %.3g GB/s by %s; %s %.3g",
                       regressed ? "Slower than before" : "Slow link", ends.from, from, ends.to, to,
                       link->bandwidth, gda_path_name(link->path),
                       regressed ? "the baseline is" : "typical is",
                       regressed ? link->baseline : pairs->levels[pairs_kind(pairs, ends)].typical);
}

static void print_findings(const struct pairs_findings *found)
{
    const struct pairs *pairs = found->pairs;

    printf("\n%zu of %zu links are slow.\n", found->slow, found->measured);
    if (found->config->baseline)
        printf("%zu of %zu links are slower than in the baseline.\n", found->regressed,
               found->compared);
    if (found->undecided)
        printf("Could not tell for %zu more, as typical links were no faster when tested again.\n",
               found->undecided);
    if (found->recovered_pairs)
        printf("Pairs that failed once and then worked: %zu.\n", found->recovered_pairs);
    for (int rank = 0; rank < pairs->ranks; rank++)
        print_rank(found, rank);
    for (enum link_finding finding = LINK_DEAD; finding <= LINK_REGRESSED; finding++) {
        size_t listed = 0;
        for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);)
            if (is_listed(found, ends, finding) && ++listed <= MOST_LISTED)
                print_link(pairs, ends, finding);
        if (listed > MOST_LISTED)
            printf("%zu more such links are in --format json.\n", listed - MOST_LISTED);
    }
}

void pairs_print_table(const struct pairs_findings *found)
{
    const struct pairs *pairs = found->pairs;

    printf("# GB/s from each row's rank to each column's, in puts of %" PRIu64 " bytes\n",
           found->config->bench.last);
    if (pairs->width > WIDEST_MATRIX) {
        puts("# The matrix is too wide to print; --format json has it, and --plot draws it.");
    } else {
        for (int rail = 0; rail < pairs->rails; rail++)
            print_matrix(pairs, rail, print_bandwidth);
        puts("\n# Latency in microseconds: half the round trip of 8 bytes with a signal");
        for (int rail = 0; rail < pairs->rails; rail++)
            print_matrix(pairs, rail, print_latency);
    }
    if (found->measured) {
        putchar('\n');
        table_print(TABLE_FILLED_COLUMNS, fill_summary, (void *)found);
    }
    print_findings(found);
}

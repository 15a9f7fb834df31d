/* What a finished survey has found, and the three forms that it is written in. */
#pragma once

#include <jansson.h>

#include "cli/bench/pairs/pairs.h"

enum pairs_direction {
    PAIRS_SENDING,
    PAIRS_RECEIVING,
};

struct pairs_blame {
    bool slow[2][2];     /* by direction, and by whether the links leave the host */
    bool host_dead;      /* every rank of its host is dead */
    const char *cut_off; /* if all its links to other hosts are dead, the error of one */
};

struct pairs_spread {
    float least, median, most;
};

/* Of one kind of link. */
struct pairs_summary {
    size_t links;
    struct pairs_spread bandwidth, latency;
    float of_baseline; /* the median part of the saved bandwidth, or 0 */
};

/* Starts as zero, but for the first two. */
struct pairs_findings {
    const struct pairs_config *config;
    const struct pairs *pairs;
    struct pairs_blame *ranks;
    struct pairs_summary kinds[PAIRS_KINDS];
    size_t measured, slow, below_minimum, compared, regressed, undecided; /* links */
    size_t dead_pairs, recovered_pairs, dead_ranks;
    char failure[200]; /* why the command is to exit 1, or empty */
};

gda_status pairs_find(struct pairs_findings *found, struct arena *arena);
bool pairs_rank_is_slow(const struct pairs_findings *found, int rank,
                        enum pairs_direction direction);
/* Whether a finding on one of its ranks covers the link's. */
bool pairs_slowness_explained(const struct pairs_findings *found, struct pairs_ends ends);
bool pairs_death_explained(const struct pairs_findings *found, struct pairs_ends ends);

void pairs_print_table(const struct pairs_findings *found);
json_t *pairs_json(const struct pairs_findings *found);
void pairs_draw_heat_map(FILE *file, const struct pairs_findings *found);

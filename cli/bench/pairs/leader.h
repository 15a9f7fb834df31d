/* The part of rank 0, or of the lowest rank that is left: it alone holds the results. */
#pragma once

#include "cli/bench/files.h"
#include "cli/bench/pairs/pairs.h"

/* Starts as zero. */
struct pairs_leader {
    const struct pairs_config *config;
    struct pairs pairs;
    struct pairs_order (*orders)[PAIRS_BATCH]; /* by rank, as are the samples */
    struct pairs_sample (*samples)[PAIRS_BATCH];
    struct bench_file json, plot;
    uint64_t said_at; /* when the progress was last printed */
    bool progress_shown;
};

/* `present` are the ranks that were started. */
gda_status leader_open(struct pairs_leader *leader, const struct pairs_config *config,
                       const struct pairs_identity *present, int count);
/* As pairs_plan. It also shows the progress. */
int leader_plan(struct pairs_leader *leader);
/* Takes in the samples for the planned orders. */
void leader_record(struct pairs_leader *leader);
/* Prints and writes the results. Fails for the findings that are to make the command exit 1. */
gda_status leader_report(struct pairs_leader *leader);
void leader_close(struct pairs_leader *leader);

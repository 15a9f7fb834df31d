/* Works out from the ranks' waits what holds a job up. */
#pragma once

#include "cli/job/query.h"

enum finding_kind {
    FINDING_HOLDS_UP, /* others wait for a rank that waits for nobody */
    FINDING_LINK,     /* data between two ranks does not arrive */
    FINDING_CYCLE,    /* ranks wait for each other, and the network is not to blame */
    FINDING_STRAGGLER,
    FINDING_FALLBACK,
};

struct job_finding {
    enum finding_kind kind;
    int rank, peer; /* the peer is -1 where one rank is the cause */
    char text[400];
};

enum {
    MOST_FINDINGS = 16
};

struct diagnosis {
    struct job_finding each[MOST_FINDINGS];
    int count, left_out;
};

/* The job must have its ranks. */
void diagnose(const struct found_job *job, struct diagnosis *findings);

/* Lists the peers for which a rank has waited for longer than a report may be old, and returns how
 * many. They are ranks of the job. */
int stuck_waits(const struct found_job *job, int rank,
                struct wait_report waits[static REPORTED_WAITS]);
bool is_silent(const struct found_job *job, const struct rank_summary *rank);

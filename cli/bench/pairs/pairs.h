/* `gdactl bench pairs`: the bandwidth and latency from every rank to every other, or along rails.
 */
#pragma once

#include "cli/bench/bench.h"
#include "cli/bench/pairs/control.h"
#include "cli/bench/pairs/survey.h"

struct pairs_config {
    struct bench_config bench; /* first, as the ranks are started with that */
    double minimum;            /* GB/s, or 0 */
    bool rails, strict;
    const char *baseline;
};

/* rank.c: takes the place of bench_rank. */
gda_status pairs_run_rank(const struct bench_config *config, const gda_job_options *given,
                          bool *joined);

/* measure.c: a rank's side of its tests. Each has a communicator of its own, of the two ranks, so
 * that a dead link fails nothing else. */
struct pairs_tester {
    struct bench_run run;
    gda_comm_options options;
    char nics[1100];
    uint64_t timeout; /* the job's */
    int rank;

    /* Of the test at hand */
    struct pairs_order order;
    struct pairs_sample *sample;
    gda_exchange exchange; /* has no context once it is closed */
};

/* Finds the rank's GPU and NICs. A failure goes to `own->error`. */
void tester_open(struct pairs_tester *tester, const gda_job_options *job, int local_rank,
                 struct pairs_identity *own);
void tester_close(struct pairs_tester *tester);
/* A test's three steps, whose failures go to the sample. The first takes over the exchange. */
void tester_connect(struct pairs_tester *tester, struct pairs_order order, gda_exchange exchange,
                    struct pairs_sample *sample);
void tester_measure(struct pairs_tester *tester);
void tester_disconnect(struct pairs_tester *tester);

/* dead_hosts.c: a job starts without the hosts that do not answer, and its ranks are told. */
int pairs_launch(struct plan *plan);
/* The ranks of those hosts, in order and with the numbers that they were to have. The caller frees
 * the list. */
gda_status pairs_absent_ranks(struct pairs_identity **absent, int *count);
bool pairs_lacks_hosts(void);

/* baseline.c: gives the links their bandwidths in a saved run. With no `pairs`, only checks it. */
gda_status pairs_read_baseline(const struct pairs_config *config, struct pairs *pairs);

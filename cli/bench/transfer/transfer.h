/* `gdactl bench transfer`: rank 0's transfer agent writes and reads scattered pages of rank 1's. */
#pragma once

#include <gdactl/agent.h>

#include "cli/bench/bench.h"

#define TRANSFER_MOST_DEPTH 64

struct transfer_config {
    struct bench_config bench; /* first, for a cast; its sizes are a page's */
    uint64_t pages;            /* in a request; 0 chooses by size */
    uint64_t depth;            /* requests in flight */
    uint64_t on_host;          /* the rank whose pool is in host memory in any case, or 2 */
    bool notifies;
};

gda_status transfer_run_rank(const struct bench_config *config, const gda_job_options *job,
                             bool *joined);

struct transfer_row {
    uint64_t size, pages, wrong;
    double seconds[2], copy_seconds; /* for a request's bytes; by GDA_AGENT_READ and _WRITE */
};

struct transfer_report {
    const struct transfer_config *config;
    gda_agent_peer peer;
    bool on_gpu;
    double first_byte; /* seconds from the start of connecting */
    struct json_t *rows;
};

/* report.c, for rank 0. A table is printed as it grows, and JSON at the end. */
void transfer_report_open(struct transfer_report *report);
void transfer_report_row(const struct transfer_report *report, const struct transfer_row *row);
gda_status transfer_report_close(const struct transfer_report *report, bool complete);

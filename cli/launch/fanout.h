/* Fan-out: runs one gdactl command on each of a job's hosts, and collects what each prints. */
#pragma once

#include "cli/common/command.h"
#include "cli/launch/plan.h"
#include "ctrl/topology/map.h"

/* clang-format off */
#define JOB_OPTION {.name = "job", .value = "JOB.yaml", .file = true, \
    .help = "Ask each host of this job, and point out those that differ"}
/* clang-format on */

struct host_output {
    char *text;
    size_t size;
    const char *failure; /* why the host gave no answer, or NULL */
    bool arrived;        /* an agent ran there */
    struct topo topo;
};

/* Starts as zero. */
struct fanout {
    struct job_file job;
    struct plan plan;
    struct host_output *outputs; /* by host */
};

/* Whether --job, --hosts or --hostfile was given. */
bool fanout_wanted(const struct cli_args *args);

/* Runs gdactl with these words, which end with NULL, and with the caller's --nics and --sysroot.
 * It succeeds if any host answers. Prints any error, and returns an enum cli_status. */
int fanout_run(struct fanout *fanout, const struct cli_args *args, const char *const *words);
void fanout_free(struct fanout *fanout);

/* Moves the hosts that do not answer from the plan's hosts to its dead ones, and numbers the ranks
 * that are left anew. It succeeds if any host answers, and otherwise is like fanout_run. */
int fanout_drop_dead_hosts(struct plan *plan);

/* `topology show --job` and `doctor --job`: the same command on each of a job's hosts. */
#ifndef CLI_LAUNCH_FANOUT_H
#define CLI_LAUNCH_FANOUT_H

#include "cli/command.h"
#include "cli/launch/plan.h"
#include "ctrl/topology/map.h"

/* clang-format off */
#define JOB_OPTION {.name = "job", .value = "JOB.yaml", .file = true, \
    .help = "Ask each host of this job, and point out those that differ"}
/* clang-format on */

struct answer {
    char *text;
    size_t size;
    struct topo topo;
};

/* Starts as zero. */
struct survey {
    struct job_file job;
    struct plan plan;
    struct answer *answers; /* by host */
};

/* Those that return an int print any error, and return an enum cli_status. */

/* Runs gdactl with these words, which end with NULL, and with the caller's --nics and --sysroot. */
int survey_run(struct survey *survey, const struct cli_args *args, const char *const *words);
void survey_free(struct survey *survey);

#endif

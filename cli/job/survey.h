/* `topology show --job` and `doctor --job`: the same command on each of a job's hosts. */
#ifndef CLI_JOB_SURVEY_H
#define CLI_JOB_SURVEY_H

#include <jansson.h>

#include "cli/command.h"
#include "cli/job/plan.h"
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

/* Fills `all` with the hosts, which it borrows from the survey. */
int survey_topologies(struct survey *survey, const struct cli_args *args, struct topo *all);

/* How each host differs from the commonest kind, as objects of host, model, device and detail. */
json_t *survey_differences(const struct topo *all);

/* To stdout, or as warnings. */
void survey_print_differences(const json_t *differences, bool as_warnings);

int survey_doctor(const struct cli_args *args);

#endif

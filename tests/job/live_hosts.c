/* Runs a job file on only the hosts that answer, and prints the others.
 * Usage: job-live-hosts GDACTL JOB.yaml */
#include "cli/launch/fanout.h"

int main(int argc, char **argv)
{
    static const struct cli_option none[] = {{0}};
    const struct cli_command command = {.name = "test", .options = none};
    struct job_file job = {0};
    struct plan plan = {0};

    if (argc != 3)
        return CLI_USAGE;
    GDA_TRY(plan_make(&(struct cli_args){.command = &command},
                      &(struct job_request){.path = argv[2]}, &job, &plan));
    plan.program = argv[1];
    GDA_TRY(fanout_drop_dead_hosts(&plan));
    for (const struct dead_host *host = plan.dead; host < plan.dead + plan.dead_count; host++)
        printf("dead %s %d %s\n", host->name, host->ranks, host->failure);
    int status = launcher_run(&plan, NULL);
    load_free(&job.load);
    return status;
}

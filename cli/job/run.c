/* gdactl run */
#include "cli/common/json.h"
#include "cli/common/print.h"
#include "cli/job/dry_run.h"
#include "cli/launch/launcher.h"

static int run(const struct cli_args *args)
{
    struct job_file job = {0};
    struct plan plan = {0};

    if (cli_value(args, "format") && !cli_value(args, "dry-run"))
        return cli_error(CLI_USAGE, "--format goes with --dry-run");
    int status = plan_read(args->operands[0], &job, &plan);
    status = status ? status : plan_place(&plan);
    if (status == CLI_OK)
        status = cli_value(args, "dry-run") ? plan_print(&plan, args) : launcher_run(&plan, NULL);
    load_free(&job.load);
    return status;
}

static const struct cli_option options[] = {
    {.name = "dry-run", .help = "Print the plan and the commands, and start nothing"},
    CLI_FORMAT_OPTION,
    {0},
};

const struct cli_command cli_run = {
    .name = "run",
    .summary = "Start a job's ranks, on this host or on a cluster",
    .details = "Each line of output has its rank before it. The exit status is 1 if a rank fails,\n"
               "and the last line then gives the cause.",
    .options = options,
    .operands = {.usage = "JOB.yaml", .min = 1, .max = 1, .file = true},
    .run = run,
};

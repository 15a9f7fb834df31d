/* gdactl status, and gdactl stop */
#include <unistd.h>

#include "cli/common/command.h"
#include "cli/common/json.h"
#include "cli/common/print.h"
#include "cli/job/query.h"

static int print(const struct cli_args *args, const struct found_jobs *jobs)
{
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(view_jobs_json(jobs), CLI_OK);
    if (cli_value_is(args, "format", "prometheus"))
        view_jobs_prometheus(jobs);
    else if (args->operand_count)
        view_job(jobs->each);
    else
        view_job_list(jobs);
    return CLI_OK;
}

/* False once the output is no longer read. */
static bool pause_watching(void)
{
    if (fflush(stdout) != 0)
        return false;
    gda_sleep(GDA_SECOND);
    return true;
}

static void begin_screen(const struct cli_args *args, bool first)
{
    if (cli_value(args, "watch") && isatty(STDOUT_FILENO))
        fputs("\033[H\033[2J", stdout);
    else if (!first)
        putchar('\n');
}

static int show_one(const struct cli_args *args, struct found_jobs *jobs)
{
    int status = query_find(args->operands[0], jobs);

    for (bool first = true; status == CLI_OK; first = false) {
        uint64_t asked = gda_now();
        if (query_ask(jobs->each, QUERY_RANKS) != GDA_OK) {
            /* A job that has ended refuses at once, and one that is stopped says nothing. */
            bool ended = !first && gda_now() - asked < 5 * GDA_SECOND;
            return ended ? cli_error(CLI_OK, "job %s has ended", jobs->each->summary.number)
                         : cli_error(CLI_FAILED, "%s", gda_last_error());
        }
        begin_screen(args, first);
        status = print(args, jobs);
        if (!cli_value(args, "watch") || !pause_watching())
            break;
    }
    return status;
}

static int show_all(const struct cli_args *args, struct found_jobs *jobs)
{
    for (bool first = true;; first = false) {
        query_free(jobs);
        int status = query_find(NULL, jobs);
        if (status != CLI_OK)
            return status;
        /* One that has just ended is left without ranks, and so left out. */
        for (size_t i = 0; i < jobs->count && cli_value_is(args, "format", "prometheus"); i++)
            query_ask(&jobs->each[i], QUERY_RANKS);
        begin_screen(args, first);
        status = print(args, jobs);
        if (status != CLI_OK || !cli_value(args, "watch") || !pause_watching())
            return status;
    }
}

static int run_status(const struct cli_args *args)
{
    struct found_jobs jobs = {0};
    int status = (args->operand_count ? show_one : show_all)(args, &jobs);

    query_free(&jobs);
    return status;
}

static int run_stop(const struct cli_args *args)
{
    struct found_jobs jobs = {0};
    int status = query_find(args->operands[0], &jobs);

    if (status == CLI_OK && query_stop(jobs.each) != GDA_OK)
        status = cli_error(CLI_FAILED, "%s", gda_last_error());
    query_free(&jobs);
    return status;
}

#define JOB_IS                                                                                     \
    "JOB is the id or the name of one of your jobs whose launcher, or rank 0, is on this host.\n"  \
    "It may also be any job's HOST:PORT, with its key in GDA_KEY_FILE."

static const char *const formats[] = {"table", "json", "prometheus", NULL};

static const struct cli_option options[] = {
    {.name = "watch", .letter = 'w', .help = "Print it again every second"},
    {.name = "format",
     .value = "FORMAT",
     .choices = formats,
     .help = "What to print (default: table)"},
    {0},
};

const struct cli_command cli_job_status = {
    .name = "status",
    .summary = "List your jobs, or show what each rank of one is doing",
    .details = JOB_IS,
    .options = options,
    .operands = {.usage = "[JOB]", .max = 1},
    .run = run_status,
};

const struct cli_command cli_stop = {
    .name = "stop",
    .summary = "End a job, and wait until it has gone",
    .details = JOB_IS,
    .operands = {.usage = "JOB", .min = 1, .max = 1},
    .run = run_stop,
};

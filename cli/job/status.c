/* gdactl status, and gdactl stop */
#include <string.h>
#include <unistd.h>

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

/* One job, or else all of them: once, or every second for as long as the output is read. */
static int show(const struct cli_args *args, struct found_jobs *jobs)
{
    const char *which = args->operand_count ? args->operands[0] : NULL;
    bool watch = cli_value(args, "watch"), metrics = cli_value_is(args, "format", "prometheus");
    enum query_scope scope = cli_value(args, "all") ? QUERY_ENDED_TOO : QUERY_RUNNING;

    for (bool first = true;; first = false) {
        if (first || !which)
            GDA_TRY(query_find(which, scope, jobs));
        uint64_t asked = gda_now();
        if (which && query_ask(jobs->each, QUERY_RANKS) != GDA_OK) {
            /* A job that has ended refuses at once, and one that is stopped says nothing. */
            bool ended = !first && gda_now() - asked < 5 * GDA_SECOND;
            return ended ? cli_error(CLI_OK, "job %s has ended", jobs->each->summary.number)
                         : cli_error(CLI_FAILED, "%s", gda_last_error());
        }
        /* One that has just ended is left without ranks, and so left out. */
        for (size_t i = 0; !which && metrics && i < jobs->count; i++)
            query_ask(&jobs->each[i], QUERY_RANKS);

        if (watch && isatty(STDOUT_FILENO))
            fputs("\033[H\033[2J", stdout);
        else if (!first)
            putchar('\n');
        GDA_TRY(print(args, jobs));
        if (!watch || (which && jobs->each->ended_at) || fflush(stdout) != 0)
            return CLI_OK;
        gda_sleep(GDA_SECOND);
    }
}

static int run_status(const struct cli_args *args)
{
    struct found_jobs jobs = {0};
    int status = show(args, &jobs);

    query_free(&jobs);
    return status;
}

static int run_stop(const struct cli_args *args)
{
    struct found_jobs jobs = {0};
    int status = query_find(args->operands[0], QUERY_RUNNING, &jobs);

    if (status == CLI_OK && query_stop(jobs.each) != GDA_OK)
        status = cli_error(CLI_FAILED, "%s", gda_last_error());
    query_free(&jobs);
    return status;
}

static void list_jobs(FILE *out)
{
    struct found_jobs jobs = {0};

    query_find(NULL, QUERY_RUNNING, &jobs);
    for (size_t i = 0; i < jobs.count; i++) {
        const struct job_summary *job = &jobs.each[i].summary;
        if (*job->name && !strchr(job->name, '\n') && strcmp(job->name, "/") != 0)
            fprintf(out, "%s\n", job->name);
        fprintf(out, "%s\n", job->number);
    }
    query_free(&jobs);
}

#define JOB_IS                                                                                     \
    "JOB is the id or the name of one of your jobs that has a rank or its launcher on this "       \
    "host.\n"                                                                                      \
    "It may also be any job's HOST:PORT, with its key in GDA_KEY_FILE."

static const char *const formats[] = {"table", "json", "prometheus", NULL};

static const struct cli_option options[] = {
    {.name = "all", .letter = 'a', .help = "Include your last jobs that have ended"},
    {.name = "watch", .letter = 'w', .help = "Print it again every second"},
    {"format", 0, "FORMAT", "What to print (default: table)", .choices = formats},
    {0},
};

const struct cli_command cli_job_status = {
    .name = "status",
    .summary = "List your jobs, or show what each rank of one is doing",
    .details = JOB_IS,
    .options = options,
    .operands = {.usage = "[JOB]", .max = 1, .list = list_jobs},
    .run = run_status,
};

const struct cli_command cli_stop = {
    .name = "stop",
    .summary = "End a job, and wait until it has gone",
    .details = JOB_IS,
    .operands = {.usage = "JOB", .min = 1, .max = 1, .list = list_jobs},
    .run = run_stop,
};

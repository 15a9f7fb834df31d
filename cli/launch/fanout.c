#include "cli/launch/fanout.h"

#include <stdlib.h>

#include "cli/launch/launcher.h"
#include "cli/print.h"

/* One rank on each of the hosts that the job would use. */
static void replan(struct survey *survey, const struct cli_args *args, const char *const *words)
{
    static const char *const passed[] = {"nics", "sysroot"};
    struct plan *plan = &survey->plan;
    struct load *load = &survey->job.load;

    plan->command = (struct words){0};
    words_add(load, &plan->command, plan->program);
    for (; *words; words++)
        words_add(load, &plan->command, *words);
    for (size_t i = 0; i < sizeof passed / sizeof *passed; i++)
        if (cli_value(args, passed[i]))
            words_format(load, &plan->command, "--%s=%s", passed[i], cli_value(args, passed[i]));
    for (int host = 0; host < plan->host_count; host++) {
        plan->hosts[host].first = host;
        plan->hosts[host].count = 1;
    }
    survey->job.ranks = plan->host_count;
    survey->job.shrink = false;
}

int survey_run(struct survey *survey, const struct cli_args *args, const char *const *words)
{
    struct load *load = &survey->job.load;
    int status = plan_read(cli_value(args, "job"), &survey->job, &survey->plan), opened = 0;

    status = status ? status : plan_place(&survey->plan);
    if (status != CLI_OK)
        return status;
    replan(survey, args, words);

    int hosts = survey->plan.host_count;
    FILE **captures = load_alloc(load, (size_t)hosts * sizeof(FILE *));
    survey->answers = load_alloc(load, (size_t)hosts * sizeof *survey->answers);
    for (; !load->failed && opened < hosts; opened++) {
        captures[opened] =
            open_memstream(&survey->answers[opened].text, &survey->answers[opened].size);
        if (!captures[opened])
            break;
    }
    status = opened == hosts ? launcher_run(&survey->plan, captures)
                             : cli_error(CLI_FAILED, "out of memory");
    for (int host = 0; host < opened; host++)
        if ((fclose(captures[host]) != 0 || !survey->answers[host].size) && status == CLI_OK)
            status = cli_error(CLI_FAILED, "the job's host number %d gave no answer", host + 1);
    return status;
}

void survey_free(struct survey *survey)
{
    for (int host = 0; survey->answers && host < survey->plan.host_count; host++) {
        free(survey->answers[host].text);
        topo_free(&survey->answers[host].topo);
    }
    load_free(&survey->job.load);
}

/* Runs a fan-out as a job with one rank on each host. */
#include "cli/launch/fanout.h"

#include <stdlib.h>

#include "cli/common/print.h"

/* One rank on each of the hosts that the job would use. */
static void replan(struct fanout *fanout, const struct cli_args *args, const char *const *words)
{
    static const char *const passed[] = {"nics", "sysroot"};
    struct plan *plan = &fanout->plan;
    struct load *load = &fanout->job.load;

    plan->command = (struct words){0};
    words_add(load, &plan->command, plan->program);
    words_add_all(load, &plan->command, words);
    for (size_t i = 0; i < sizeof passed / sizeof *passed; i++)
        if (cli_value(args, passed[i]))
            words_format(load, &plan->command, "--%s=%s", passed[i], cli_value(args, passed[i]));
    for (int host = 0; host < plan->host_count; host++) {
        plan->hosts[host].first = host;
        plan->hosts[host].count = 1;
    }
    fanout->job.ranks = plan->host_count;
    fanout->job.shrink = false;
}

int fanout_run(struct fanout *fanout, const struct cli_args *args, const char *const *words)
{
    struct load *load = &fanout->job.load;
    int opened = 0;

    GDA_TRY(plan_read(cli_value(args, "job"), &fanout->job, &fanout->plan));
    replan(fanout, args, words);

    int hosts = fanout->plan.host_count;
    FILE **captures = load_alloc(load, (size_t)hosts * sizeof(FILE *));
    fanout->outputs = load_alloc(load, (size_t)hosts * sizeof *fanout->outputs);
    for (; !load->failed && opened < hosts; opened++) {
        captures[opened] =
            open_memstream(&fanout->outputs[opened].text, &fanout->outputs[opened].size);
        if (!captures[opened])
            break;
    }
    int status = opened == hosts ? launcher_run(&fanout->plan, captures)
                                 : cli_error(CLI_FAILED, "out of memory");
    for (int host = 0; host < opened; host++)
        if ((fclose(captures[host]) != 0 || !fanout->outputs[host].size) && status == CLI_OK)
            status = cli_error(CLI_FAILED, "the job's host number %d gave no answer", host + 1);
    return status;
}

void fanout_free(struct fanout *fanout)
{
    for (int host = 0; fanout->outputs && host < fanout->plan.host_count; host++) {
        free(fanout->outputs[host].text);
        topo_free(&fanout->outputs[host].topo);
    }
    load_free(&fanout->job.load);
}

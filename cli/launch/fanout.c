/* Runs a fan-out as a job with one rank on each host, in which no host waits for another. */
#include "cli/launch/fanout.h"

#include <stdlib.h>
#include <sys/param.h>

#include "cli/common/print.h"
#include "cli/common/source.h"

/* A short liveness is no reason to hurry a login. */
#define LEAST_PATIENCE (10 * GDA_SECOND)

/* Runs a plan that has one rank on each host, and fills in the outputs at which `outputs` points.
 */
static int capture(struct plan *plan, struct host_output *const *outputs)
{
    struct capture *captures =
        load_alloc(&plan->job->load, (size_t)plan->host_count * sizeof *captures);
    int opened = 0;

    for (; captures && opened < plan->host_count; opened++) {
        free(outputs[opened]->text);
        outputs[opened]->text = NULL;
        captures[opened].out = open_memstream(&outputs[opened]->text, &outputs[opened]->size);
        if (!captures[opened].out)
            break;
    }
    int status = opened == plan->host_count ? launcher_run(plan, captures)
                                            : cli_error(CLI_FAILED, "out of memory");
    for (int host = 0; host < opened; host++) {
        bool answered = fclose(captures[host].out) == 0 && outputs[host]->size;
        outputs[host]->failure =
            answered && captures[host].finished ? NULL : captures[host].failure;
        outputs[host]->arrived = captures[host].arrived;
        if (!answered && !captures[host].failure)
            outputs[host]->failure = "gave no answer";
    }
    return status;
}

/* Asks the hosts of the plan that have not been reached yet. */
static int ask(const struct plan *whole, struct host_output *outputs)
{
    struct job_file *job = whole->job;
    struct plan plan = *whole;
    size_t most = (size_t)whole->host_count;
    struct host_output **asked = load_alloc(&job->load, most * sizeof(struct host_output *));

    plan.hosts = load_alloc(&job->load, most * sizeof *plan.hosts);
    plan.host_count = 0;
    if (job->load.failed)
        return source_failed(&job->load);
    for (int host = 0; host < whole->host_count; host++) {
        if (outputs[host].arrived)
            continue;
        plan.hosts[plan.host_count] = (struct plan_host){whole->hosts[host].name, plan.host_count,
                                                         1, whole->hosts[host].is_here};
        asked[plan.host_count++] = &outputs[host];
    }

    int ranks = job->ranks;
    const char *log_dir = job->log_dir;
    job->ranks = plan.host_count;
    job->log_dir = NULL;
    int status = plan.host_count ? capture(&plan, asked) : CLI_OK;
    job->ranks = ranks;
    job->log_dir = log_dir;
    return status;
}

static const char *name_of(const struct plan_host *host)
{
    return host->name ? host->name : "a node";
}

static int ask_all(const struct plan *whole, struct words command, struct host_output *outputs)
{
    struct plan plan = *whole;
    bool queued = plan.launcher == LAUNCHER_SLURM && !plan.allocated;

    plan.command = command;
    plan.patience = MAX(plan.liveness, LEAST_PATIENCE);
    GDA_TRY(ask(&plan, outputs));
    /* One dead host fails an srun or mpirun for all of its hosts. */
    plan.start_apart = plan_launch_command_count(&plan) < plan.host_count && !queued;
    if (plan.start_apart)
        GDA_TRY(ask(&plan, outputs));

    for (int host = 0; host < plan.host_count; host++)
        if (!outputs[host].failure)
            return CLI_OK;
    for (int host = 0; host < plan.host_count; host++)
        cli_error(CLI_FAILED, "%s: %s", name_of(&plan.hosts[host]), outputs[host].failure);
    return cli_error(CLI_FAILED, "no host answered");
}

bool fanout_wanted(const struct cli_args *args)
{
    return cli_value_if_any(args, "job") || plan_has_hosts(args);
}

int fanout_run(struct fanout *fanout, const struct cli_args *args, const char *const *words)
{
    static const char *const passed[] = {"nics", "sysroot"};
    struct job_request request = {.path = cli_value_if_any(args, "job")};
    struct load *load = &fanout->job.load;
    struct words command = {0};

    GDA_TRY(plan_make(args, &request, &fanout->job, &fanout->plan));
    words_add(load, &command, fanout->plan.program);
    words_add_all(load, &command, words);
    for (size_t i = 0; i < sizeof passed / sizeof *passed; i++)
        if (cli_value_if_any(args, passed[i]))
            words_format(load, &command, "--%s=%s", passed[i], cli_value(args, passed[i]));
    fanout->outputs = load_alloc(load, (size_t)fanout->plan.host_count * sizeof *fanout->outputs);
    return load->failed ? source_failed(load) : ask_all(&fanout->plan, command, fanout->outputs);
}

void fanout_free(struct fanout *fanout)
{
    for (int host = 0; fanout->outputs && host < fanout->plan.host_count; host++) {
        free(fanout->outputs[host].text);
        topo_free(&fanout->outputs[host].topo);
    }
    load_free(&fanout->job.load);
}

static void keep_those_that_answered(struct plan *plan, const struct host_output *outputs)
{
    int asked = plan->host_count;

    plan->host_count = plan->job->ranks = 0;
    for (int i = 0; i < asked; i++) {
        struct plan_host host = plan->hosts[i];
        if (outputs[i].failure) {
            plan->dead[plan->dead_count++] =
                (struct dead_host){name_of(&host), outputs[i].failure, host.count};
            continue;
        }
        host.first = plan->job->ranks;
        plan->job->ranks += host.count;
        plan->hosts[plan->host_count++] = host;
    }
}

int fanout_drop_dead_hosts(struct plan *plan)
{
    struct load *load = &plan->job->load;
    size_t count = (size_t)plan->host_count;
    struct words command = {0};

    /* Slurm allocates only live nodes, and asking them first would mean queueing twice. */
    if (plan->launcher == LAUNCHER_LOCAL || (plan->launcher == LAUNCHER_SLURM && !plan->allocated))
        return CLI_OK;
    struct host_output *outputs = load_alloc(load, count * sizeof *outputs);
    plan->dead = load_alloc(load, count * sizeof *plan->dead);
    words_add_all(load, &command, (const char *[]){plan->program, "--version", NULL});
    if (load->failed)
        return source_failed(load);
    int status = ask_all(plan, command, outputs);
    for (size_t host = 0; host < count; host++)
        free(outputs[host].text);
    if (status != CLI_OK)
        return status;
    keep_those_that_answered(plan, outputs);
    return plan_choose_address(plan) ? CLI_OK : source_failed(load);
}

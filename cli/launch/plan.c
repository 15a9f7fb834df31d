/* Checks a job file, spreads its ranks over the hosts, and chooses the launcher and the address. */
#include "cli/launch/plan.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/common/source.h"
#include "ctrl/client/settings.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/read.h"

static const char *own_path(struct load *load)
{
    char path[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path);

    return length > 0 ? load_copy(load, path, (size_t)length) : "gdactl";
}

static const char *bench_value(struct load *load, const struct value *value, const char *name,
                               const char *const *choices)
{
    return choices ? choices[value_choice(load, value, name, choices)]
                   : value_text(load, value, name);
}

/* The command that `gdactl bench OPERATION` runs. */
static const struct cli_command *bench_command(const char *operation)
{
    int used;

    return cli_find_command(2, (char *[]){"bench", (char *)operation}, &used);
}

static const char *read_operation(struct load *load, const struct value *section)
{
    const struct value *operation = value_get(section, "operation");
    struct words names = {0};

    words_add_all(load, &names, bench_command("")->operands.choices);
    words_add(load, &names, "pairs");
    if (!operation)
        load_fail(load, section->at, "bench needs an operation, as in 'operation: all_reduce'");
    return load->failed ? "" : bench_value(load, operation, "operation", names.items);
}

/* The section's keys are bench's own flags, and bench's own code checks their values. */
static void read_bench(struct plan *plan, const struct value *section)
{
    struct load *load = &plan->job->load;
    const char *operation = read_operation(load, section);
    struct cli_args args = {bench_command(operation), .operands = (char **)&operation};
    const struct cli_option *options = args.command->options;
    struct words keys = {0};

    words_add(load, &keys, "operation");
    for (const struct cli_option *option = options; option->name; option++)
        if (!setting_find(option->name) && strcmp(option->name, "ranks") != 0)
            words_add(load, &keys, option->name);
    if (load->failed || !value_check_keys(load, section, "bench", VALUE_KEYS(keys.items)))
        return;
    words_add_all(load, &plan->command, (const char *[]){plan->program, "bench", operation, NULL});

    for (const struct cli_option *option = options; option->name && !load->failed; option++) {
        const struct value *value = value_get(section, option->name);
        if (!value || (!option->value && !value_bool(load, value, option->name, false)))
            continue;
        const char *text =
            option->value ? bench_value(load, value, option->name, option->choices) : "";
        if (!text)
            return;
        words_format(load, &plan->command, "--%s%s%s", option->name, option->value ? "=" : "",
                     text);
        args.values[option - options] = text;
        const char *wrong = args.command->check(&args);
        if (wrong)
            load_fail(load, value->at, "%s", wrong);
    }
}

bool plan_check(struct job_file *job, struct plan *plan)
{
    struct topo topo = {0};

    *plan = (struct plan){.job = job, .program = own_path(&job->load)};
    if (!job_file_read(job))
        return false;
    if (job->command.count)
        plan->command = job->command;
    else
        read_bench(plan, value_get(job->root, "bench"));
    if (job->launcher == LAUNCHER_LOCAL && job->hosts.count > 1)
        load_fail(&job->load, job_file_position(job, "launcher"),
                  "the local launcher cannot reach %zu hosts; use ssh, slurm or mpi",
                  job->hosts.count);
    if (job->topology && !job->load.failed && !topo_read_file(&topo, job->topology))
        load_fail(&job->load, job_file_position(job, "topology"), "%s", topo.load.error);
    topo_free(&topo);
    return !job->load.failed;
}

const char *plan_variable(const struct plan *plan, const char *name)
{
    for (size_t i = plan->env.count; i-- > 0;) {
        const char *entry = plan->env.items[i];
        if (text_starts(entry, name) && entry[strlen(name)] == '=')
            return entry[strlen(name) + 1] ? entry + strlen(name) + 1 : NULL;
    }
    return NULL;
}

/* A variable that is set here overrides the file's key, and goes to every host. */
static void gather_variables(struct plan *plan)
{
    struct job_file *job = plan->job;
    gda_job_options options = {0};

    plan->env = job->env;
    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *text = getenv(setting->variable);
        if (text && *text)
            words_format(&job->load, &plan->env, "%s=%s", setting->variable, text);
        text = plan_variable(plan, setting->variable);
        if (text)
            setting_parse(setting, setting->variable, text, &options);
    }
    settings_from_defaults(&options);
    plan->liveness = options.liveness;
    plan->timeout = options.timeout;
}

const char *plan_bare_name(const char *host)
{
    return strrchr(host, '@') ? strrchr(host, '@') + 1 : host;
}

static bool is_here(const char *host, const char *own)
{
    struct address address = {0};
    size_t short_length = strcspn(own, ".");

    host = plan_bare_name(host);
    snprintf(address.host, sizeof address.host, "%s", host);
    return address_is_loopback(&address) || strcmp(host, own) == 0 ||
           (strlen(host) == short_length && strncmp(host, own, short_length) == 0);
}

static struct hostlist find_hosts(struct plan *plan, const char *own)
{
    struct job_file *job = plan->job;
    struct hostlist hosts = job->hosts;
    const char *allocation = getenv("SLURM_JOB_NODELIST");

    plan->allocated = allocation && *allocation;
    if (!hosts.count && plan->allocated && job->launcher != LAUNCHER_LOCAL)
        hostlist_expand(&job->load, NOWHERE, allocation, &hosts);
    else if (!hosts.count && job->launcher != LAUNCHER_SLURM)
        hostlist_add(&job->load, NOWHERE, own, &hosts);
    return hosts;
}

static void spread(struct plan *plan, const struct hostlist *hosts, const char *own)
{
    struct job_file *job = plan->job;
    int most = job->ranks_per_host, available = hosts->count ? (int)hosts->count : 1;
    int count = most ? howmany(job->ranks, most) : MIN(available, job->ranks);

    if (hosts->count && count > available) {
        load_fail(&job->load, job_file_position(job, "ranks_per_host"),
                  "%d ranks at %d a host need %d hosts, and there %s %d", job->ranks, most, count,
                  available == 1 ? "is" : "are", available);
        return;
    }
    plan->hosts = load_alloc(&job->load, (size_t)count * sizeof *plan->hosts);
    for (int i = 0, first = 0; plan->hosts && i < count; i++) {
        int share = most ? most : job->ranks / count + (i < job->ranks % count);
        const char *name = hosts->count ? hosts->names[i] : NULL;
        share = MIN(share, job->ranks - first);
        plan->hosts[plan->host_count++] =
            (struct plan_host){name, first, share, name && is_here(name, own)};
        first += share;
    }
}

/* Loopback while every rank is here, and otherwise the address that faces the first other host. */
static void choose_address(struct plan *plan, const struct plan_host *other)
{
    struct job_file *job = plan->job;

    plan->address = (struct address){.host = "127.0.0.1"};
    if (!job->address && !other)
        return;
    /* A name of this host that is_here did not know may lead to loopback. */
    for (; !job->address && other < plan->hosts + plan->host_count && other->name; other++) {
        if (other->is_here)
            continue;
        if (!address_towards(plan_bare_name(other->name), &plan->address))
            break;
        if (!address_is_loopback(&plan->address))
            return;
    }
    if (!job->address && other == plan->hosts + plan->host_count)
        return;
    if (address_of_this_host(job->address, &plan->address) != GDA_OK)
        load_fail(&job->load, job_file_position(job, "address"), "%s", gda_last_error());
}

/* Chooses the launcher, the hosts and the address. */
static bool place(struct plan *plan)
{
    struct job_file *job = plan->job;
    const struct plan_host *other = NULL;
    char *own = load_alloc(&job->load, HOST_NAME_MAX + 1);

    if (!own)
        return false;
    gethostname(own, HOST_NAME_MAX);
    gather_variables(plan);
    struct hostlist hosts = find_hosts(plan, own);
    if (!job->load.failed)
        spread(plan, &hosts, own);
    for (int i = plan->host_count; i-- > 0;)
        other = plan->hosts[i].is_here ? other : &plan->hosts[i];

    plan->launcher = job->launcher;
    if (plan->launcher == LAUNCHER_AUTO)
        plan->launcher = !other ? LAUNCHER_LOCAL : plan->allocated ? LAUNCHER_SLURM : LAUNCHER_SSH;
    if (plan->launcher == LAUNCHER_LOCAL && other)
        load_fail(&job->load, job_file_position(job, "launcher"),
                  "the local launcher cannot reach %s from %s; use ssh, slurm or mpi", other->name,
                  own);
    if (job->launcher == LAUNCHER_LOCAL && job->launcher_args.count)
        load_fail(&job->load, job_file_position(job, "launcher_args"),
                  "the local launcher takes no arguments");
    choose_address(plan, other);
    return !job->load.failed;
}

int plan_read(const char *path, struct job_file *job, struct plan *plan)
{
    gda_job_options options = {0};

    /* First, or the file would be blamed for a bad variable. */
    if (settings_from_environment(&options) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    bool placed = load_file(&job->load, path) && plan_check(job, plan) && place(plan);
    return placed ? CLI_OK : source_failed(&job->load);
}

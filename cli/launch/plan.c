/* Checks a job, spreads its ranks over the hosts, and chooses the launcher and the address. */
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

/* Each may cost a name server's timeout. */
#define MOST_UNROUTED_HOSTS 4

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
        if (!setting_find(option->name) && !flags_place_ranks(option->name))
            words_add(load, &keys, option->name);
    if (load->failed || !value_check_keys(load, section, "bench", VALUE_KEYS(keys.items)))
        return;
    plan->own_command = args.command;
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

static bool read_file(struct plan *plan)
{
    struct job_file *job = plan->job;
    struct topo topo = {0};

    if (!job_file_read(job))
        return false;
    if (job->command.count)
        plan->command = job->command;
    else
        read_bench(plan, value_get(job->root, "bench"));
    if (job->topology && !job->load.failed && !topo_read_file(&topo, job->topology))
        load_fail(&job->load, job_file_position(job, "topology"), "%s", topo.load.error);
    topo_free(&topo);
    return !job->load.failed;
}

/* The most ranks that a host takes, where hosts are filled in turn. */
static int room_on(const struct job_file *job, const struct job_host *host)
{
    if (host->slots == SLOTS_UNSTATED)
        return job->ranks_per_host ? job->ranks_per_host : 1;
    return job->ranks_per_host ? MIN(host->slots, job->ranks_per_host) : host->slots;
}

static size_t room_on_all(const struct job_file *job)
{
    size_t room = 0;

    for (size_t i = 0; i < job->hosts.count; i++)
        room += (size_t)room_on(job, job->hosts.each[i]);
    return room;
}

static bool check_hosts(struct job_file *job)
{
    struct position at = job_file_position(job, "ranks");
    size_t count = job->hosts.count, room = room_on_all(job);

    if (job->hosts.have_slots && (!room || room < (size_t)job->ranks))
        load_fail(&job->load, at, "the hosts have slots for %zu rank%s, not for %d", room,
                  room == 1 ? "" : "s", MAX(job->ranks, 1));
    if (count && job->ranks_per_host && room < (size_t)job->ranks)
        load_fail(&job->load, at,
                  "%d ranks do not fit on %zu host%s with %d each; add hosts, or raise "
                  "ranks_per_host",
                  job->ranks, count, count == 1 ? "" : "s", job->ranks_per_host);
    if (!job->ranks && room > GDA_MAX_RANKS)
        load_fail(&job->load, at, "the hosts have %zu slots, and a job has at most %d ranks", room,
                  GDA_MAX_RANKS);
    if (job->launcher == LAUNCHER_LOCAL && count > 1)
        load_fail(&job->load, job_file_position(job, "launcher"),
                  "the local launcher cannot reach %zu hosts; use ssh, slurm or mpi", count);
    return !job->load.failed;
}

bool plan_check(struct job_file *job, struct plan *plan)
{
    *plan = (struct plan){.job = job, .program = own_path(&job->load)};
    return read_file(plan) && check_hosts(job);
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

/* A setting's flag overrides its variable here, and that the file's key. It goes to every host. */
static void gather_variables(struct plan *plan, const struct cli_args *args)
{
    struct job_file *job = plan->job;
    gda_job_options options = {0};

    plan->env = job->env;
    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *flag = cli_value_if_any(args, setting->name);
        const char *text = flag ? flag : getenv(setting->variable);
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

/* Leaves none where Slurm is yet to choose them. */
static void find_hosts(struct plan *plan, const char *own)
{
    struct job_file *job = plan->job;

    slurm_read_allocation(plan);
    if (!job->hosts.count && plan->allocation.count)
        slurm_take_hosts(plan);
    else if (!job->hosts.count && job->launcher != LAUNCHER_SLURM)
        hosts_add(&job->load, own, SLOTS_UNSTATED, &job->hosts);
}

static void spread(struct plan *plan, const char *own)
{
    static const struct job_host unchosen = {NULL, SLOTS_UNSTATED};
    struct job_file *job = plan->job;
    int most = job->ranks_per_host, listed = (int)job->hosts.count;
    int count = listed ? listed : most ? howmany(job->ranks, most) : 1;
    bool in_turn = most || job->hosts.have_slots;

    if (listed && in_turn && room_on_all(job) < (size_t)job->ranks) {
        load_fail(&job->load, job_file_position(job, "ranks_per_host"),
                  "%d ranks at %d a host need %d hosts, and there %s %d", job->ranks, most,
                  howmany(job->ranks, MAX(most, 1)), listed == 1 ? "is" : "are", listed);
        return;
    }
    plan->hosts = load_alloc(&job->load, (size_t)count * sizeof *plan->hosts);
    for (int i = 0, first = 0; plan->hosts && i < count; i++) {
        const struct job_host *host = listed ? job->hosts.each[i] : &unchosen;
        int share = in_turn ? room_on(job, host) : job->ranks / count + (i < job->ranks % count);
        share = MIN(share, job->ranks - first);
        if (share)
            plan->hosts[plan->host_count++] = (struct plan_host){
                host->name, first, share, host->name && is_here(host->name, own)};
        first += share;
    }
}

/* Loopback while every rank is here, and otherwise the address that faces the first other host to
 * which there is a route. */
bool plan_choose_address(struct plan *plan)
{
    struct job_file *job = plan->job;
    int unrouted = 0;

    plan->address = (struct address){.host = "127.0.0.1"};
    for (int i = 0; !job->address && i < plan->host_count && unrouted < MOST_UNROUTED_HOSTS; i++) {
        const struct plan_host *host = &plan->hosts[i];
        if (host->is_here)
            continue;
        if (!host->name || !address_towards(plan_bare_name(host->name), &plan->address))
            unrouted++;
        /* A name of this host that is_here did not know may lead to loopback. */
        else if (!address_is_loopback(&plan->address))
            return true;
    }
    if ((job->address || unrouted) && address_of_this_host(job->address, &plan->address) != GDA_OK)
        load_fail(&job->load, job_file_position(job, "address"), "%s", gda_last_error());
    return !job->load.failed;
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
    find_hosts(plan, own);
    if (!job->ranks)
        job->ranks = (int)MIN(MAX(room_on_all(job), 1), GDA_MAX_RANKS);
    if (!job->load.failed)
        spread(plan, own);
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
    return !job->load.failed && plan_choose_address(plan);
}

static void choose_command(struct plan *plan, const struct cli_args *args,
                           const struct job_request *request)
{
    struct load *load = &plan->job->load;

    if (request->command) {
        plan->command = (struct words){0};
        plan->own_command = NULL;
        words_add_all(load, &plan->command, request->command);
    } else if (!request->path) {
        plan->own_command = args->command;
        words_add(load, &plan->command, plan->program);
        flags_pass_on(args, load, &plan->command);
    }
}

static gda_status check_settings(const struct cli_args *args)
{
    gda_job_options options = {0};
    char flag[64];

    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *text = cli_value_if_any(args, setting->name);
        snprintf(flag, sizeof flag, "--%s", setting->name);
        if (text && *text)
            GDA_TRY(setting_parse(setting, flag, text, &options));
    }
    return settings_from_environment(&options);
}

int plan_make(const struct cli_args *args, const struct job_request *request, struct job_file *job,
              struct plan *plan)
{
    /* First, or the file would be blamed for a bad flag or variable. */
    if (check_settings(args) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    *plan = (struct plan){.job = job, .program = own_path(&job->load)};
    if (request->path && !(load_file(&job->load, request->path) && read_file(plan)))
        return source_failed(&job->load);
    flags_apply(args, request, job);
    choose_command(plan, args, request);
    gather_variables(plan, args);
    return check_hosts(job) && place(plan) ? CLI_OK : source_failed(&job->load);
}

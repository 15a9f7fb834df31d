/* Reads the flags that stand for a job file's keys. */
#include <string.h>

#include "cli/launch/plan.h"
#include "ctrl/client/settings.h"

static const struct cli_option hosts_options[] = {HOSTS_OPTIONS, {0}};

bool plan_has_hosts(const struct cli_args *args)
{
    return cli_value_if_any(args, "hosts") || cli_value_if_any(args, "hostfile");
}

bool flags_place_ranks(const char *name)
{
    for (const struct cli_option *option = hosts_options; option->name; option++)
        if (strcmp(option->name, name) == 0)
            return true;
    return strcmp(name, "ranks") == 0;
}

static void apply_hosts(const struct cli_args *args, struct job_file *job)
{
    const char *list = cli_value_if_any(args, "hosts"), *path = cli_value_if_any(args, "hostfile");
    const char *most = cli_value_if_any(args, "ranks-per-host");
    uint64_t count = (uint64_t)job->ranks_per_host;

    if (list || path)
        job->hosts = (struct job_hosts){0};
    if (list && path)
        load_fail(&job->load, NOWHERE, "give --hosts or --hostfile, not both");
    else if (list && strchr(list, '/'))
        load_fail(&job->load, NOWHERE, "--hosts takes names; for a file, give --hostfile %.200s",
                  list);
    else if (list)
        hosts_add_list(&job->load, NOWHERE, list, REPEATS_ADD_SLOTS, &job->hosts);
    else if (path)
        hosts_add_file(&job->load, NOWHERE, path, &job->hosts);
    if (most && parse_count("--ranks-per-host", most, 1, GDA_MAX_RANKS, &count) != GDA_OK)
        load_fail(&job->load, NOWHERE, "%s", gda_last_error());
    job->ranks_per_host = (int)count;
}

static void apply_launcher(const struct cli_args *args, struct job_file *job)
{
    const char *kind = cli_value_if_any(args, "launcher");
    const char *address = cli_value_if_any(args, "address");
    char *rest = load_strdup(&job->load, cli_value_if_any(args, "launcher-args"));

    for (int i = 0; kind && launcher_names[i]; i++)
        if (strcmp(kind, launcher_names[i]) == 0)
            job->launcher = (enum launcher_kind)i;
    if (rest)
        job->launcher_args = (struct words){0};
    for (const char *word; (word = strsep(&rest, " \t\n"));)
        if (*word)
            words_add(&job->load, &job->launcher_args, word);
    if (address)
        job_set_address(job, NOWHERE, address);
}

void flags_apply(const struct cli_args *args, const struct job_request *request,
                 struct job_file *job)
{
    const char *log_dir = cli_value_if_any(args, "log-dir");
    const char *restarts = cli_value_if_any(args, "restarts");
    uint64_t count = (uint64_t)job->restarts;
    bool given = request->ranks || request->name || log_dir || restarts;

    for (const struct cli_option *option = hosts_options; option->name; option++)
        given = given || cli_value_if_any(args, option->name);
    if (given)
        job->load.path = NULL;
    apply_hosts(args, job);
    apply_launcher(args, job);
    if (request->name && (!*request->name || strlen(request->name) > LIMIT_NAME_BYTES))
        load_fail(&job->load, NOWHERE, "a job's name takes 1 to %d bytes", LIMIT_NAME_BYTES);
    if (log_dir && !*log_dir)
        load_fail(&job->load, NOWHERE, "--log-dir needs a folder's name");
    if (restarts && parse_count("--restarts", restarts, 0, LIMIT_RESTARTS, &count) != GDA_OK)
        load_fail(&job->load, NOWHERE, "%s", gda_last_error());
    job->restarts = (int)count;
    job->shrink |= count > 0;
    job->ranks = request->ranks ? request->ranks : job->ranks;
    job->name = request->name ? request->name : job->name ? job->name : args->command->name;
    job->log_dir = log_dir ? log_dir : job->log_dir;
}

void flags_pass_on(const struct cli_args *args, struct load *load, struct words *words)
{
    for (int at = 1; at < args->argc;) {
        const char *attached;
        const struct cli_option *option = cli_find_option(args->command, args->argv[at], &attached);
        bool kept = !option || !flags_place_ranks(option->name);

        for (int end = at + 1 + (option && option->value && !attached); at < end; at++)
            if (kept)
                words_add(load, words, args->argv[at]);
    }
}

/* gdactl run, and what its --dry-run shows: where each rank would go, what it would get, and the
 * commands. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "cli/common/source.h"
#include "cli/common/table.h"
#include "cli/launch/plan.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/place.h"

struct preview {
    struct plan *plan;
    struct topo file, live;
    struct topo_filter filter;
    struct topo_map map;
    const struct topo_node *gpus[TOPO_MAX_GPUS]; /* that the ranks of the mapped host will see */
    int gpu_count;
    bool known; /* the host at hand is described */
    bool any_unknown;
    char address[ADDRESS_TEXT];

    /* What the rank at hand would get */
    const struct topo_node *gpu;
    char bus_id[TOPO_ID_SIZE];
    struct topo_placement placement;
};

static int load_topology(struct preview *preview)
{
    const char *path = plan_variable(preview->plan, "GDA_TOPOLOGY");
    int status = path ? source_file(path, &preview->file) : CLI_OK;

    topo_filter_parse(&preview->filter, plan_variable(preview->plan, "GDA_NICS"));
    if (!path && !topo_discover(&preview->live, topo_root(NULL), &preview->filter, TOPO_SYSFS_ONLY))
        status = cli_error(CLI_FAILED, "%s", preview->live.load.error);
    return status;
}

static void find_gpus(struct preview *preview, const struct topo_host *host, bool is_here)
{
    const char *memory = plan_variable(preview->plan, "GDA_MEMORY");
    int ordinals[TOPO_MAX_GPUS];
    bool renumbered = is_here && topo_ordinals(host, ordinals);

    memset(preview->gpus, 0, sizeof preview->gpus);
    preview->gpu_count = 0;
    for (int i = 0; i < host->gpu_count && !(memory && strcmp(memory, "host") == 0); i++) {
        int ordinal = renumbered ? ordinals[i] : i;
        if (ordinal >= 0 && ordinal < TOPO_MAX_GPUS)
            preview->gpus[ordinal] = host->gpus[i];
    }
    while (preview->gpu_count < TOPO_MAX_GPUS && preview->gpus[preview->gpu_count])
        preview->gpu_count++;
}

static int map_host(struct preview *preview, const struct plan_host *planned)
{
    const struct topo_host *host = NULL;

    if (preview->file.host_count && planned->name) {
        host = topo_need_host(&preview->file, plan_bare_name(planned->name));
        if (!host)
            return source_failed(&preview->file.load);
    } else if (preview->live.host_count && planned->is_here) {
        host = preview->live.hosts[0];
    }
    preview->known = host;
    if (host)
        find_gpus(preview, host, planned->is_here);
    return host && host != preview->map.host ? source_map(&preview->map, host, &preview->filter)
                                             : CLI_OK;
}

static void find_devices(struct preview *preview, int local_rank)
{
    preview->gpu = preview->known && preview->gpu_count
                       ? preview->gpus[local_rank % preview->gpu_count]
                       : NULL;
    *preview->bus_id = *preview->placement.nics = '\0';
    if (preview->gpu && preview->gpu->bus)
        topo_bus_text(preview->gpu->bus, preview->bus_id);
    if (preview->known)
        topo_place_on(&preview->map, preview->gpu, local_rank, &preview->placement);
}

static void put_row(struct table *table, struct preview *preview, const struct plan_host *host,
                    int local_rank)
{
    const char *unknown = preview->known ? "" : "?";

    find_devices(preview, local_rank);
    table_cell(table, "%d", host->first + local_rank);
    table_cell(table, "%s", host->name ? host->name : "?");
    table_cell(table, "%d", local_rank);
    if (preview->gpu)
        table_cell(table, "%d%s%s", preview->gpu->index, *preview->bus_id ? " " : "",
                   preview->bus_id);
    else
        table_cell(table, "%s", unknown);
    table_cell(table, "%s%s", preview->placement.nics, unknown);
    table_cell(table, "%s",
               preview->gpu && topo_cpus(preview->gpu) ? topo_cpus(preview->gpu) : unknown);
    table_end_row(table);
}

static void fill_ranks(struct table *table, void *context)
{
    struct preview *preview = context;
    const struct plan *plan = preview->plan;

    table_heading(table, "RANK\tHOST\tLOCAL\tGPU\tNICS\tCPUS");
    for (const struct plan_host *host = plan->hosts; host < plan->hosts + plan->host_count;
         host++) {
        map_host(preview, host);
        preview->any_unknown |= !preview->known;
        for (int local_rank = 0; local_rank < host->count; local_rank++)
            put_row(table, preview, host, local_rank);
    }
}

static void print_table(struct preview *preview)
{
    struct plan *plan = preview->plan;
    struct load *load = &plan->job->load;

    cli_print_line(stdout, "Job %s: %d rank%s on %d host%s, by the %s launcher", plan->job->name,
                   plan->job->ranks, plan->job->ranks == 1 ? "" : "s", plan->host_count,
                   plan->host_count == 1 ? "" : "s", launcher_names[plan->launcher]);
    putchar('\n');
    table_print(TABLE_ALL_COLUMNS, fill_ranks, preview);
    if (preview->any_unknown)
        puts("\n? is found out on the host itself; a topology file would show it here.");
    puts("\nEach rank runs:");
    cli_print_line(stdout, "  %s", shell_line(load, &plan->command));
    if (plan->env.count)
        puts("with:");
    for (size_t i = 0; i < plan->env.count; i++)
        cli_print_line(stdout, "  %s", shell_line(load, &(struct words){&plan->env.items[i], 1}));
    printf("\nAn agent on each host starts them, and is started by%s:\n",
           plan->address.port ? "" : " (the port is chosen then)");
    for (int index = 0; index < plan_launch_command_count(plan); index++) {
        struct words words = plan_launch_command(plan, index, preview->address);
        cli_print_line(stdout, "  %s", shell_line(load, &words));
    }
}

static json_t *words_json(const struct words *words)
{
    json_t *list = json_array();

    for (size_t i = 0; i < words->count; i++)
        json_array_append_new(list, cli_json_text(words->items[i]));
    return list;
}

/* Item by item, as a large job's whole document would take gigabytes. */
static void put_json(const char *before, json_t *value)
{
    fputs(before, stdout);
    json_dumpf(value, stdout, JSON_ENSURE_ASCII | JSON_ENCODE_ANY);
    json_decref(value);
}

static json_t *rank_json(struct preview *preview, const struct plan_host *host, int local_rank)
{
    find_devices(preview, local_rank);
    return json_pack("{si so si so ss? so ss?}", "rank", host->first + local_rank, "host",
                     cli_json_text(host->name), "local_rank", local_rank, "gpu",
                     preview->gpu ? json_integer(preview->gpu->index) : json_null(), "bus_id",
                     *preview->bus_id ? preview->bus_id : NULL, "nics",
                     preview->known ? cli_json_list(preview->placement.nics) : json_null(), "cpus",
                     preview->gpu ? topo_cpus(preview->gpu) : NULL);
}

static void print_json(struct preview *preview)
{
    struct plan *plan = preview->plan;

    put_json("{\n  \"version\": 1,\n  \"name\": ", cli_json_text(plan->job->name));
    put_json(",\n  \"launcher\": ", json_string(launcher_names[plan->launcher]));
    put_json(",\n  \"command\": ", words_json(&plan->command));
    put_json(",\n  \"env\": ", words_json(&plan->env));
    fputs(",\n  \"launch\": [", stdout);
    for (int index = 0; index < plan_launch_command_count(plan); index++) {
        struct words words = plan_launch_command(plan, index, preview->address);
        put_json(index ? ",\n    " : "\n    ", words_json(&words));
    }
    fputs("\n  ],\n  \"ranks\": [", stdout);
    for (const struct plan_host *host = plan->hosts; host < plan->hosts + plan->host_count;
         host++) {
        map_host(preview, host);
        for (int local_rank = 0; local_rank < host->count; local_rank++)
            put_json(host->first + local_rank ? ",\n    " : "\n    ",
                     rank_json(preview, host, local_rank));
    }
    puts("\n  ]\n}");
}

static int dry_run(struct plan *plan, const struct cli_args *args)
{
    struct preview preview = {.plan = plan};

    address_text(&plan->address, preview.address);
    if (!plan->address.port)
        memcpy(strrchr(preview.address, ':'), ":PORT", sizeof ":PORT");

    /* Before anything is printed, so that an error leaves no half of a document. */
    int status = load_topology(&preview);
    for (int host = 0; host < plan->host_count && status == CLI_OK; host++)
        status = map_host(&preview, &plan->hosts[host]);
    if (status == CLI_OK)
        (cli_value_is(args, "format", "json") ? print_json : print_table)(&preview);
    topo_free(&preview.file);
    topo_free(&preview.live);
    return status == CLI_OK && plan->job->load.failed ? source_failed(&plan->job->load) : status;
}

/* The status is CLI_USAGE where the words make no job. */
static int read_request(const struct cli_args *args, struct job_request *request)
{
    const char *const *words = (const char *const *)args->command_words;
    const char *ranks = cli_value(args, "ranks");
    bool sized = ranks || plan_has_hosts(args) || cli_value(args, "ranks-per-host");
    uint64_t count = 0;

    if (ranks && parse_count("--ranks", ranks, 1, GDA_MAX_RANKS, &count) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    *request = (struct job_request){args->operand_count ? args->operands[0] : NULL,
                                    cli_value(args, "name"), .ranks = (int)count};
    if (words && words[0] && !words[1] && !request->path && !sized)
        request->path = words[0]; /* as for a file whose name begins with a dash */
    else if (words && words[0])
        request->command = words;
    if (request->command && !*request->command[0])
        return cli_error(CLI_USAGE, "the command after -- is empty");
    if (!request->path && !request->command)
        return cli_error(CLI_USAGE,
                         "run needs JOB.yaml, or a command after --; see 'gdactl run --help'");
    if (!request->path && !sized)
        return cli_error(CLI_USAGE, "give a number of ranks with -n, or hosts with --hosts");
    if (!request->path && !request->name)
        request->name = basename(request->command[0]);
    return CLI_OK;
}

/* "gdactl run -n 4 ./train" and "gdactl run -- ./train" take the program for a job file. */
static void explain_operand(const struct cli_args *args, const struct job_file *job,
                            const char *path)
{
    bool unread = path && job->load.failed && (!job->root || job->root->kind != VALUE_MAP);
    bool meant_as_command = cli_value(args, "ranks") || plan_has_hosts(args) || args->command_words;

    if (unread && meant_as_command && !strstr(path, ".y"))
        cli_error(CLI_USAGE, "to run a program, write: gdactl run -n RANKS -- %s", path);
}

static int launch(struct plan *plan)
{
    if (plan->own_command && plan->own_command->launch)
        return plan->own_command->launch(plan);
    return launcher_run(plan, NULL);
}

static int run(const struct cli_args *args)
{
    struct job_request request = {0};
    struct job_file job = {0};
    struct plan plan = {0};

    if (cli_value(args, "format") && !cli_value(args, "dry-run"))
        return cli_error(CLI_USAGE, "--format goes with --dry-run");
    GDA_TRY(read_request(args, &request));
    int status = plan_make(args, &request, &job, &plan);
    if (status == CLI_OK)
        status = cli_value(args, "dry-run") ? dry_run(&plan, args) : launch(&plan);
    else
        explain_operand(args, &job, request.path);
    load_free(&job.load);
    return status;
}

/* The settings' flags follow these. */
static struct cli_option options[CLI_MAX_OPTIONS] = {
    {"ranks", 'n', "N", .help = "The number of ranks (default: one for each slot)"},
    HOSTS_OPTIONS,
    {"name", 0, "NAME", .help = "The job's name (default: the file's or the program's)"},
    {"log-dir", 0, "DIR", "Also write each rank's output to DIR/rank-N.log", .file = true},
    {"restarts", 0, "N", .help = "Replace ranks that die, up to this many times (default: 0)"},
    {.name = "dry-run", .help = "Print the plan and the commands, and start nothing"},
    CLI_FORMAT_OPTION,
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        cli_add_setting_flag(options, setting);
}

const struct cli_command cli_run = {
    .name = "run",
    .summary = "Start a job's ranks, on this host or on a cluster",
    .details = "Options override the file's keys. Each line of output has its rank before it.\n"
               "The exit status is 1 if a rank fails, and the last line then gives the cause.",
    .options = options,
    .operands = {.usage = "[JOB.yaml] [-- COMMAND...]", .max = 1, .file = true, .command = true},
    .run = run,
};

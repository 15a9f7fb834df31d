/* gdactl topology show: gets the hosts, maps each, and prints it in the format asked for. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/read.h"

struct show {
    const struct cli_args *args;
    struct topo file, live;
    const char *path; /* of that file, or NULL */
    struct job_topology job;
    json_t *differences; /* among the hosts of a job */
    struct topo shown;   /* borrows from one of those */
    struct topo_filter filter;
    struct topo_map map;
    struct topo_rails rails;
    int ordinals[TOPO_MAX_GPUS];
    bool has_ordinals;
};

/* Narrows what is shown to one host of the file. */
static int pick_host(struct topo *file, const char *name)
{
    struct topo_host *host = topo_find_host(file, name);

    if (!host)
        return cli_error(CLI_USAGE, "%s describes no host called '%s'", file->load.path, name);
    host->name = file->names.names[host->first_name] = name;
    host->name_is_list = false;
    host->name_count = 1;
    file->hosts[0] = host;
    file->host_count = 1;
    return CLI_OK;
}

static int gather_job(struct show *show)
{
    const struct cli_args *args = show->args;

    if (show->path || cli_value(args, "host") || cli_value(args, "live"))
        return cli_error(CLI_USAGE, "--job and --hosts go without a file, --host and --live");
    GDA_TRY(hosts_collect(&show->job, args));
    if (show->job.fanout.job.topology)
        GDA_TRY(source_file(show->job.fanout.job.topology, &show->file));
    show->shown = show->job.all;
    topo_count_rails(&show->rails, &show->shown, &show->filter);
    show->differences = hosts_differences(&show->shown, &show->file);
    return show->differences ? CLI_OK : cli_error(CLI_FAILED, "out of memory");
}

static int gather(struct show *show)
{
    const char *path = show->path, *name = cli_value(show->args, "host");
    bool live = !path || cli_value(show->args, "live") || cli_value(show->args, "sysroot");

    if (name && !path)
        return cli_error(CLI_USAGE, "--host picks a host from a file; name the file too");
    if (name && (!*name || strlen(name) > LIMIT_NAME_BYTES || !text_is_utf8(name, strlen(name))))
        return cli_error(CLI_USAGE, "'%.80s' cannot be a host's name", name);
    if (!live) {
        GDA_TRY(source_file(path, &show->file));
        topo_count_rails(&show->rails, &show->file, &show->filter);
        show->shown = show->file;
        return name ? pick_host(&show->shown, name) : CLI_OK;
    }
    GDA_TRY(source_live(show->args, &show->filter, &show->live));
    GDA_TRY(source_overlay(path, name, &show->file, &show->live));
    topo_count_rails(&show->rails, &show->file, &show->filter);
    show->shown = show->live;
    show->has_ordinals = topo_ordinals(show->live.hosts[0], show->ordinals);
    return CLI_OK;
}

static bool matches_somewhere(const struct topo *topo, const char *item)
{
    for (size_t i = 0; i < topo->host_count; i++)
        for (int j = 0; j < topo->hosts[i]->nic_count; j++)
            if (topo_names_nic(item, TOPO_GLOB, topo->hosts[i]->nics[j]))
                return true;
    return false;
}

/* Before anything is printed, so that an error leaves no half of a document. */
static int check(struct show *show)
{
    for (size_t i = 0; i < show->shown.host_count; i++) {
        const struct topo_host *host = show->shown.hosts[i];

        GDA_TRY(source_map(&show->map, host, &show->filter));
        source_warn(host);
        source_warn_wiring(&show->map, &show->rails);
        for (int j = 0; j < host->gpu_count; j++)
            if (host->gpus[j]->pin_count && !show->map.choices[j].pinned)
                cli_warn("the NICs that GPU%d is pinned to are not up, or are filtered out",
                         host->gpus[j]->index);
    }
    for (int i = 0; i < show->filter.count; i++)
        if (!matches_somewhere(&show->shown, topo_filter_item(&show->filter, i)))
            cli_warn("'%s' in the filter matches no NIC", topo_filter_item(&show->filter, i));
    return CLI_OK;
}

static int write_indented(const char *text, size_t size, void *context)
{
    (void)context;
    fwrite_unlocked(text, 1, size, stdout);
    if (size == 1 && *text == '\n')
        fputs_unlocked("    ", stdout);
    return 0;
}

/* Host by host, as a whole cluster's document would take gigabytes. */
static int print_json_hosts(const struct show *show, const struct view *view)
{
    const struct topo_host *host = view->map->host;
    json_t *object = view_json(view);

    if (!object)
        return cli_error(CLI_FAILED, "out of memory");
    for (size_t i = 0; i < host->name_count; i++) {
        json_object_set_new(object, "name",
                            json_string(show->shown.names.names[host->first_name + i]));
        fputs(view->number + i ? ",\n    " : "\n    ", stdout);
        json_dump_callback(object, write_indented, NULL, CLI_JSON_FLAGS);
    }
    json_decref(object);
    return CLI_OK;
}

/* What was found among a job's hosts, on stderr where the format has no place for it. */
static void print_findings(const struct show *show)
{
    const struct cli_args *args = show->args;
    bool no_place = cli_value_is(args, "format", "dot") || cli_value_is(args, "format", "yaml");

    if (cli_value_is(args, "format", "json")) {
        fputs(",\n  \"differences\": ", stdout);
        json_dump_callback(show->differences, write_indented, NULL, CLI_JSON_FLAGS);
        fputs(",\n  \"dead_hosts\": ", stdout);
        json_dump_callback(show->job.dead, write_indented, NULL, CLI_JSON_FLAGS);
    } else {
        hosts_print_differences(no_place ? stderr : stdout, show->differences);
        hosts_print_dead(no_place ? stderr : stdout, show->job.dead);
    }
}

static int print(struct show *show)
{
    const struct cli_args *args = show->args;
    bool json = cli_value_is(args, "format", "json"), dot = cli_value_is(args, "format", "dot");
    struct view view = {&show->map, show->has_ordinals ? show->ordinals : NULL,
                        cli_value(args, "explain") != NULL, 0};
    int status = CLI_OK;

    if (view.explain && (dot || cli_value_is(args, "format", "yaml")))
        return cli_error(CLI_USAGE, "--explain goes with the table, tree and json formats");
    if (show->differences && cli_value_is(args, "format", "yaml"))
        print_findings(show);
    if (cli_value_is(args, "format", "yaml"))
        return topo_write_yaml(stdout, &show->shown, &show->filter) ? CLI_OK : CLI_FAILED;
    fputs(json ? "{\n  \"version\": 1,\n  \"hosts\": [" : dot ? DOT_BEGIN : "", stdout);
    for (; view.number < show->shown.host_count && status == CLI_OK && !ferror(stdout);
         view.number++) {
        topo_map(&show->map, show->shown.hosts[view.number], &show->filter);
        if (json)
            status = print_json_hosts(show, &view);
        else if (dot)
            view_dot(&view);
        else if (cli_value_is(args, "format", "tree"))
            view_tree(&view);
        else
            view_table(&view);
    }
    fputs(json ? "\n  ]" : dot ? DOT_END : "", stdout);
    if (show->differences)
        print_findings(show);
    fputs(json ? "\n}\n" : "", stdout);
    return status;
}

/* No rank could join a job on a host that lacks a pinned GPU. */
static int final_status(const struct show *show)
{
    const struct topo *job = &show->job.all;

    for (size_t i = 0; i < job->host_count; i++)
        if (topo_lost_pin(job->hosts[i], topo_entry_for(&show->file, job->hosts[i]->name)))
            return CLI_FAILED;
    if (show->file.load.failed)
        return CLI_USAGE;
    return json_array_size(show->job.dead) ? CLI_FAILED : CLI_OK;
}

static int run(const struct cli_args *args)
{
    struct show show = {.args = args, .path = cli_value(args, "file")};

    if (show.path && args->operand_count)
        return cli_error(CLI_USAGE, "give one file, either as FILE or with --file");
    show.path = args->operand_count ? args->operands[0] : show.path;
    int status = source_filter(args, &show.filter);

    status = status ? status : (fanout_wanted(args) ? gather_job : gather)(&show);
    status = status ? status : check(&show);
    status = status ? status : print(&show);
    status = status ? status : final_status(&show);
    topo_free(&show.file);
    topo_free(&show.live);
    json_decref(show.differences);
    hosts_free(&show.job);
    return status;
}

static const char *const formats[] = {"table", "tree", "json", "yaml", "dot", NULL};

static const struct cli_option options[] = {
    {"file", 'f', "FILE", "The same as giving FILE", .file = true},
    {.name = "host", .value = "NAME", .help = "Take only this host from the file"},
    {.name = "live", .help = "Lay the file over this machine, as a job does"},
    JOB_OPTION,
    HOSTS_OPTIONS,
    SYSROOT_OPTION,
    NICS_OPTION,
    {"format", 0, "FORMAT", "What to print (default: table)", .choices = formats},
    {.name = "explain", .help = "Give the reason for each choice"},
    {0},
};

const struct cli_command cli_topology_show = {
    .name = "topology show",
    .summary = "Show the GPUs, their links, and which NICs each GPU uses",
    .details =
        "Without FILE, this machine is discovered, and GDA_TOPOLOGY's file is laid over it.\n"
        "FILE is gdactl's YAML, NCCL's, RCCL's or hwloc's XML, or the output of\n"
        "'nvidia-smi topo -m' or 'rocm-smi --showtopo'; - is standard input.\n"
        "With --job or --hosts, it exits 1 if a host does not answer, and shows the rest.",
    .options = options,
    .operands = {.usage = "[FILE]", .max = 1, .file = true},
    .run = run,
};

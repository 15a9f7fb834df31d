/* gdactl topology diff: pairs the hosts of two topologies, and prints how each pair differs. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"

struct diff {
    struct topo before, after, env_file;
    struct job_topology job;
    struct topo_filter filter;
    struct topo_map maps[2];
    const char *host; /* being compared */
    json_t *changes;  /* NULL unless JSON was asked for */
    size_t faults, others;
    bool links_unknown; /* on a second host, whose first has some */
};

static void report(void *context, enum topo_change change, const char *device, const char *detail)
{
    struct diff *diff = context;
    bool fault = change <= TOPO_SLOWER, named = strcmp(diff->host, TOPO_ANY_HOST) != 0;

    ++*(fault ? &diff->faults : &diff->others);
    if (diff->changes)
        json_array_append_new(diff->changes, json_pack("{ss ss sb ss ss}", "host", diff->host,
                                                       "change", topo_change_names[change], "fault",
                                                       fault, "device", device, "detail", detail));
    else
        cli_print_line(stdout, "%-8s %s%s%s: %s", topo_change_names[change],
                       named ? diff->host : "", named ? ": " : "", device, detail);
}

static bool knows_links(const struct topo_host *host)
{
    for (int i = 0; i < host->gpu_count; i++)
        if (!host->gpus[i]->links)
            return false;
    return true;
}

/* Either host may be NULL. A filter must match on the first; on the second its NICs may be gone. */
static int compare(struct diff *diff, const char *name, const struct topo_host *before,
                   const struct topo_host *after)
{
    diff->host = name;
    if (!before || !after) {
        report(diff, before ? TOPO_MISSING : TOPO_ADDED, "host", before ? "is gone" : "is new");
        return CLI_OK;
    }
    if (diff->maps[0].host != before)
        GDA_TRY(source_map(&diff->maps[0], before, &diff->filter));
    if (diff->maps[1].host != after)
        topo_map(&diff->maps[1], after, &diff->filter);
    diff->links_unknown = diff->links_unknown || (!knows_links(after) && topo_has_links(before));
    topo_diff(&diff->maps[0], &diff->maps[1], report, diff);
    return CLI_OK;
}

static const struct topo_host *named(const struct topo *topo, const char *name)
{
    const struct topo_host *host = lookup_get(&topo->by_name, name);

    return host ? host : lookup_get(&topo->by_name, TOPO_ANY_HOST);
}

/* Hosts are paired by name. A first file with one host is the model for all of the second's. */
static int compare_files(struct diff *diff)
{
    const struct topo *before = &diff->before, *after = &diff->after;

    for (size_t i = 0; i < after->names.count; i++) {
        const char *name = after->names.names[i];
        const struct topo_host *model =
            before->names.count == 1 ? before->hosts[0] : named(before, name);
        if (model || strcmp(name, TOPO_ANY_HOST) != 0)
            GDA_TRY(compare(diff, name, model, named(after, name)));
    }
    for (size_t i = 0; before->names.count > 1 && i < before->names.count; i++) {
        const char *name = before->names.names[i];
        if (!lookup_get(&after->by_name, name) && strcmp(name, TOPO_ANY_HOST) != 0)
            GDA_TRY(compare(diff, name, named(before, name), named(after, name)));
    }
    return CLI_OK;
}

static int compare_live(struct diff *diff, const struct cli_args *args)
{
    GDA_TRY(source_live(args, &diff->filter, &diff->after));
    GDA_TRY(source_overlay(NULL, NULL, &diff->env_file, &diff->after));
    const struct topo_host *live = diff->after.hosts[0];
    const struct topo_host *described = topo_need_host(&diff->before, live->name);
    return described ? compare(diff, live->name, described, live)
                     : source_failed(&diff->before.load);
}

/* With A, or else the job's topology file, or else the kind that most of the hosts are of. */
static int compare_job(struct diff *diff, const struct cli_args *args)
{
    const struct topo *all = &diff->job.all;
    const char *path = args->operand_count ? args->operands[0] : NULL;

    if (args->operand_count == 2)
        return cli_error(CLI_USAGE, "the job's hosts stand in for B; give one or the other");
    if (path)
        GDA_TRY(source_file(path, &diff->before));
    GDA_TRY(hosts_collect(&diff->job, args));
    if (!path && diff->job.fanout.job.topology)
        GDA_TRY(source_file(diff->job.fanout.job.topology, &diff->before));

    const struct topo_host *usual = diff->before.host_count ? NULL : hosts_most_common(all);
    for (size_t i = 0; i < all->host_count; i++) {
        const struct topo_host *host = all->hosts[i];
        GDA_TRY(compare(diff, host->name, usual ? usual : topo_entry_for(&diff->before, host->name),
                        host));
    }
    for (size_t i = 0; i < json_array_size(diff->job.dead); i++) {
        const char *reason = "";
        char detail[2400] = "";
        json_unpack(json_array_get(diff->job.dead, i), "{ss ss}", "host", &diff->host, "reason",
                    &reason);
        text_append(detail, sizeof(detail), "did not answer: %s", reason);
        report(diff, TOPO_MISSING, "host", detail);
    }
    return CLI_OK;
}

static int compare_all(struct diff *diff, const struct cli_args *args)
{
    bool two = args->operand_count == 2;

    GDA_TRY(source_filter(args, &diff->filter));
    if (fanout_wanted(args))
        return compare_job(diff, args);
    if (args->operand_count == 0)
        return cli_error(CLI_USAGE, "topology diff needs A [B], or --job");
    if (two && cli_value(args, "sysroot"))
        return cli_error(CLI_USAGE, "--sysroot stands in for B; give one or the other");
    GDA_TRY(source_file(args->operands[0], &diff->before));
    if (two)
        GDA_TRY(source_file(args->operands[1], &diff->after));
    return two ? compare_files(diff) : compare_live(diff, args);
}

static int run(const struct cli_args *args)
{
    struct diff diff = {.changes = cli_value_is(args, "format", "json") ? json_array() : NULL};
    int status = compare_all(&diff, args), result = diff.faults ? CLI_FAILED : CLI_OK;

    if (diff.links_unknown)
        cli_warn("the second side does not show the links of every GPU, so some were not compared");
    if (status == CLI_OK && diff.changes)
        status =
            cli_print_json(json_pack("{si sO}", "version", 1, "changes", diff.changes), status);
    else if (status == CLI_OK && diff.faults + diff.others == 0)
        puts("No differences.");
    if (diff.env_file.load.failed)
        result = CLI_USAGE;
    json_decref(diff.changes);
    topo_free(&diff.before);
    topo_free(&diff.after);
    topo_free(&diff.env_file);
    hosts_free(&diff.job);
    return status ? status : result;
}

static const struct cli_option options[] = {JOB_OPTION,  HOSTS_OPTIONS,     SYSROOT_OPTION,
                                            NICS_OPTION, CLI_FORMAT_OPTION, {0}};

const struct cli_command cli_topology_diff = {
    .name = "topology diff",
    .summary = "Compare a topology file with another, this machine or a job's hosts",
    .details =
        "Exits 1 where B, or this machine, lacks a device or link of A's, maps a GPU to other\n"
        "NICs, or has a slower link. New devices and faster links are only listed.\n"
        "With --job or --hosts, each host is B. A is then optional: it defaults to the job's\n"
        "topology file, or else to the kind of host that is most common.",
    .options = options,
    .operands = {.usage = "A [B]", .max = 2, .file = true},
    .run = run,
};

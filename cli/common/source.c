/* Gets a topology from a file or from this machine, and reports what goes wrong. */
#include "cli/common/source.h"

#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/read.h"

int source_filter(const struct cli_args *args, struct topo_filter *filter)
{
    const char *text = cli_value(args, "nics") ? cli_value(args, "nics") : getenv("GDA_NICS");
    const char *wrong = topo_filter_parse(filter, text);

    return wrong ? cli_error(CLI_USAGE, "the filter '%.80s' %s", text, wrong) : CLI_OK;
}

int source_failed(const struct load *load)
{
    if (!load->path)
        return cli_error(CLI_USAGE, "%s", load->error);
    cli_print_line(stderr, "%s", load->error); /* bare, so that editors can jump to it */
    return CLI_USAGE;
}

int source_file(const char *path, struct topo *topo)
{
    return topo_read_file(topo, path) ? CLI_OK : source_failed(&topo->load);
}

int source_live(const struct cli_args *args, const struct topo_filter *filter, struct topo *topo)
{
    const char *root = topo_root(cli_value(args, "sysroot"));

    if (strcmp(root, topo_root(NULL)) != 0 && setenv("HWLOC_FSROOT", *root ? root : "/", 1) != 0)
        return cli_error(CLI_FAILED, "out of memory");
    /* hwloc would print a page about faulty firmware, which it then copes with. */
    setenv("HWLOC_HIDE_ERRORS", "2", 0);
    if (topo_discover(topo, root, filter, TOPO_WITH_LIBRARIES))
        return CLI_OK;
    return cli_error(*root ? CLI_USAGE : CLI_FAILED, "%s", topo->load.error);
}

int source_overlay(const char *path, const char *name, struct topo *file, struct topo *live)
{
    const struct topo_host *host = live->hosts[0];
    const char *variable = getenv("GDA_TOPOLOGY");
    bool matched = false, asked = path;

    if (!path && !(variable && *variable))
        return CLI_OK;
    path = path ? path : variable;
    file->machine = host;
    const struct topo_host *described =
        topo_read_file(file, path) ? topo_need_host(file, name ? name : host->name) : NULL;
    if (!described || !topo_overlay(live, file, described))
        return source_failed(&file->load);
    if (!topo_need_pinned_gpus(live, file)) {
        source_failed(&file->load);
        if (asked)
            return CLI_USAGE;
    }
    for (int i = 0; i < described->gpu_count; i++)
        matched = matched || topo_counterpart(host, described->gpus[i]);
    if (!matched)
        cli_warn("%s describes none of this machine's GPUs, so it changes nothing", path);
    source_warn(described);
    return CLI_OK;
}

void source_warn(const struct topo_host *host)
{
    if (host->unidentified)
        cli_warn("%d PCI devices have no class in the file, so they cannot be told to be GPUs or "
                 "NICs, except with --live on their machine",
                 host->unidentified);
    if (host->no_legend)
        cli_warn("the matrix lacks its NIC legend, so the NICs' real names are unknown");
    if (host->warning)
        cli_warn("%s", host->warning);
    if (host->nvml_error && host->gpu_count && host->gpus[0]->vendor == TOPO_NVIDIA)
        cli_warn("NVLinks are unknown where NVML failed: %s", host->nvml_error);
    if (host->no_verbs)
        cli_warn("libibverbs cannot open any RDMA device; see 'gdactl doctor'");
}

void source_warn_wiring(const struct topo_map *map, const struct topo_rails *rails)
{
    const struct topo_host *host = map->host;
    const char *name = strcmp(host->name, TOPO_ANY_HOST) == 0 ? "" : host->name;
    char text[1024];

    for (int i = 0; i < host->gpu_count; i++) {
        if (topo_lacks_links(host, host->gpus[i], text, sizeof(text)))
            cli_warn("%s%s%s", name, *name ? ": " : "", text);
        if (topo_crosses_rails(rails, map, host->gpus[i], text, sizeof(text)))
            cli_warn("%s%scrossed rails: %s", name, *name ? ": " : "", text);
    }
}

int source_map(struct topo_map *map, const struct topo_host *host, const struct topo_filter *filter)
{
    char error[2048];

    topo_map(map, host, filter);
    return topo_map_check(map, error, sizeof(error)) ? CLI_OK : cli_error(CLI_USAGE, "%s", error);
}

#include "cli/topology/source.h"

#include <stdlib.h>

#include "cli/print.h"
#include "ctrl/topology/discover.h"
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

    if (topo_discover(topo, root, filter, TOPO_WITH_HWLOC))
        return CLI_OK;
    return cli_error(*root ? CLI_USAGE : CLI_FAILED, "%s", topo->load.error);
}

int source_map(struct topo_map *map, const struct topo_host *host, const struct topo_filter *filter)
{
    char error[2048];

    topo_map(map, host, filter);
    return topo_map_check(map, error, sizeof(error)) ? CLI_OK : cli_error(CLI_USAGE, "%s", error);
}

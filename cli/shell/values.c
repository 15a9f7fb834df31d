/* Finds the values of options that depend on this machine, or that are lists. */
#include <gdactl/dataplane.h>
#include <net/if.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "cli/shell/completion.h"
#include "ctrl/files/hostlist.h"
#include "ctrl/topology/discover.h"

static void list_paths(FILE *out)
{
    fputs("auto\n", out);
    for (unsigned path = 1; gda_path_name(path); path *= 2)
        fprintf(out, "%s\n", gda_path_name(path));
}

/* Those of Slurm's allocation, or else those of /etc/hosts. */
static void list_hosts(FILE *out)
{
    const char *allocation = getenv("SLURM_JOB_NODELIST");
    struct hostlist nodes = {0};
    struct load load = {0};

    if (allocation)
        hostlist_expand(&load, NOWHERE, allocation, &nodes);
    for (size_t i = 0; i < nodes.count; i++)
        fprintf(out, "%s\n", nodes.names[i]);
    for (const struct hostent *host; !nodes.count && (host = gethostent());) {
        fprintf(out, "%s\n", host->h_name);
        for (char **alias = host->h_aliases; *alias; alias++)
            fprintf(out, "%s\n", *alias);
    }
    endhostent();
    load_free(&load);
}

static void list_interfaces(FILE *out)
{
    struct if_nameindex *all = if_nameindex();

    for (const struct if_nameindex *each = all; each && each->if_name; each++)
        fprintf(out, "%s\n", each->if_name);
    if (all)
        if_freenameindex(all);
}

static void list_nics(FILE *out)
{
    struct topo topo = {0};
    bool found = topo_discover(&topo, topo_root(NULL), NULL, TOPO_SYSFS_ONLY);

    for (int i = 0; found && i < topo.hosts[0]->nic_count; i++) {
        const struct topo_node *nic = topo.hosts[0]->nics[i];
        for (int port = 0; port < nic->port_count; port++)
            if (nic->ports[port].name)
                fprintf(out, "%s\n", nic->ports[port].name);
    }
    topo_free(&topo);
}

cli_lister *cli_lister_for(const struct cli_option *option)
{
    static const struct {
        const char *name;
        cli_lister *list;
    } known[] = {
        {"path", list_paths},           {"hosts", list_hosts},        {"nics", list_nics},
        {"interface", list_interfaces}, {"address", list_interfaces},
    };

    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strcmp(option->name, known[i].name) == 0)
            return known[i].list;
    return NULL;
}

/* gdactl topology show --job: collects each host's topology, and finds the hosts that differ. */
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/topology/view.h"
#include "ctrl/topology/read.h"

/* Each host is compared with one of each kind, and no cluster worth comparing has more. */
#define MAX_KINDS 32

int hosts_collect(struct fanout *fanout, const struct cli_args *args, struct topo *all)
{
    struct load *load = &fanout->job.load;
    struct lookup seen = {0};

    GDA_TRY(fanout_run(fanout, args, (const char *[]){"topology", "show", "--format=yaml", NULL}));
    all->hosts = load_alloc(load, (size_t)fanout->plan.host_count * sizeof(struct topo_host *));
    for (int i = 0; i < fanout->plan.host_count && !load->failed; i++) {
        struct host_output *output = &fanout->outputs[i];
        const char *listed = fanout->plan.hosts[i].name;
        if (!load_bytes(&output->topo.load, listed ? listed : "a node", output->text,
                        output->size) ||
            !topo_read_yaml(&output->topo))
            return cli_error(CLI_FAILED, "%s", output->topo.load.error);

        /* As it calls itself, which is how a rank looks itself up, unless another does so too. */
        struct topo_host *host = output->topo.hosts[0];
        const char *name = output->topo.names.names[0];
        host->name = lookup_add(&seen, &load->arena, name, host) != host && listed ? listed : name;
        host->name_is_list = false;
        host->first_name = all->host_count;
        all->hosts[all->host_count++] = host;
        hostlist_add(load, NOWHERE, host->name, &all->names);
    }
    return load->failed ? source_failed(load) : CLI_OK;
}

struct host_comparison {
    struct topo_map model, host;
    json_t *found;
};

static void note(void *context, enum topo_change change, const char *device, const char *detail)
{
    struct host_comparison *comparison = context;

    json_array_append_new(comparison->found,
                          json_pack("{ss ss ss so so}", "host", comparison->host.host->name,
                                    "model", comparison->model.host->name, "change",
                                    topo_change_names[change], "device", cli_json_text(device),
                                    "detail", cli_json_text(detail)));
}

static bool differs(struct host_comparison *comparison, const struct topo_host *model,
                    const struct topo_host *host)
{
    size_t before = json_array_size(comparison->found);

    topo_map(&comparison->model, model, NULL);
    topo_map(&comparison->host, host, NULL);
    topo_diff(&comparison->model, &comparison->host, note, comparison);
    return json_array_size(comparison->found) > before;
}

/* Of kinds that are as common, the one with more devices, since devices fail and do not appear. */
static const struct topo_host *most_common(struct host_comparison *comparison,
                                           const struct topo *all)
{
    const struct topo_host *kinds[MAX_KINDS] = {0};
    size_t scores[MAX_KINDS] = {0}, best = 0;

    for (size_t i = 0; i < all->host_count; i++) {
        const struct topo_host *host = all->hosts[i];
        size_t kind = 0;
        while (kind < MAX_KINDS && kinds[kind] && differs(comparison, kinds[kind], host))
            kind++;
        json_array_clear(comparison->found);
        if (kind == MAX_KINDS)
            continue;
        if (!kinds[kind]) {
            kinds[kind] = host;
            scores[kind] = (size_t)host->gpu_count + (size_t)host->nic_count;
        }
        scores[kind] += TOPO_MAX_NODES;
        best = scores[kind] > scores[best] ? kind : best;
    }
    return kinds[best];
}

json_t *hosts_differences(const struct topo *all)
{
    struct host_comparison comparison = {.found = json_array()};
    const struct topo_host *model = most_common(&comparison, all);

    for (size_t i = 0; i < all->host_count; i++)
        differs(&comparison, model, all->hosts[i]);
    return comparison.found;
}

void hosts_print_differences(FILE *out, const json_t *differences)
{
    if (out == stdout)
        puts(json_array_size(differences) ? "" : "\nNo host differs from the others.");
    for (size_t i = 0; i < json_array_size(differences); i++) {
        const char *host = "", *model = "", *device = "", *detail = "";
        json_unpack(json_array_get(differences, i), "{ss ss ss ss}", "host", &host, "model", &model,
                    "device", &device, "detail", &detail);
        cli_print_line(out, "%s%s differs from %s: %s: %s",
                       out == stderr ? "gdactl: warning: " : "", host, model, device, detail);
    }
}

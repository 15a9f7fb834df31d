/* Collects the topology of each of a job's hosts, and finds the hosts that differ. */
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/topology/view.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/read.h"

/* Each host is compared with one of each kind, and no cluster worth comparing has more. */
#define MAX_KINDS 32

/* Returns why the host's answer is of no use, or NULL. */
static const char *read_answer(struct host_output *output)
{
    if (output->failure)
        return output->failure;
    bool read = load_bytes(&output->topo.load, "its answer", output->text, output->size) &&
                topo_read_yaml(&output->topo);
    return read ? NULL : output->topo.load.error;
}

int hosts_collect(struct job_topology *hosts, const struct cli_args *args)
{
    struct fanout *fanout = &hosts->fanout;
    struct load *load = &fanout->job.load;
    struct topo *all = &hosts->all;
    struct lookup seen = {0};

    GDA_TRY(fanout_run(fanout, args, (const char *[]){"topology", "show", "--format=yaml", NULL}));
    hosts->dead = json_array();
    all->hosts = load_alloc(load, (size_t)fanout->plan.host_count * sizeof(struct topo_host *));
    for (int i = 0; i < fanout->plan.host_count && !load->failed; i++) {
        struct host_output *output = &fanout->outputs[i];
        const char *listed = fanout->plan.hosts[i].name, *failure = read_answer(output);
        if (failure) {
            json_array_append_new(hosts->dead, json_pack("{so so}", "host",
                                                         cli_json_text(listed ? listed : "a node"),
                                                         "reason", cli_json_text(failure)));
            continue;
        }

        /* As it calls itself, which is how a rank looks itself up, unless another does so too. */
        struct topo_host *host = output->topo.hosts[0];
        const char *name = output->topo.names.names[0];
        host->name = lookup_add(&seen, &load->arena, name, host) != host && listed ? listed : name;
        host->name_is_list = false;
        host->first_name = all->host_count;
        all->hosts[all->host_count++] = host;
        hostlist_add(load, NOWHERE, host->name, &all->names);
    }
    if (load->failed)
        return source_failed(load);
    if (all->host_count == 0)
        hosts_print_dead(stderr, hosts->dead);
    return all->host_count ? CLI_OK : cli_error(CLI_FAILED, "no host gave a topology");
}

void hosts_free(struct job_topology *hosts)
{
    json_decref(hosts->dead);
    fanout_free(&hosts->fanout);
}

struct host_comparison {
    struct topo_map model, host;
    const char *model_name;
    json_t *found;
};

static void note(void *context, enum topo_change change, const char *device, const char *detail)
{
    struct host_comparison *comparison = context;

    json_array_append_new(comparison->found,
                          json_pack("{ss so ss so so}", "host", comparison->host.host->name,
                                    "model", cli_json_text(comparison->model_name), "change",
                                    topo_change_names[change], "device", cli_json_text(device),
                                    "detail", cli_json_text(detail)));
}

static bool differs(struct host_comparison *comparison, const struct topo_host *model,
                    const struct topo_host *host)
{
    size_t before = json_array_size(comparison->found);

    comparison->model_name = model->name;
    topo_map(&comparison->model, model, NULL);
    topo_map(&comparison->host, host, NULL);
    topo_diff(&comparison->model, &comparison->host, note, comparison);
    return json_array_size(comparison->found) > before;
}

/* Of kinds that are as common, the one with more devices, since devices fail and do not appear. */
const struct topo_host *hosts_most_common(const struct topo *all)
{
    struct host_comparison comparison = {.found = json_array()};
    const struct topo_host *kinds[MAX_KINDS] = {0};
    size_t scores[MAX_KINDS] = {0}, best = 0;

    for (size_t i = 0; i < all->host_count; i++) {
        const struct topo_host *host = all->hosts[i];
        size_t kind = 0;
        while (kind < MAX_KINDS && kinds[kind] && differs(&comparison, kinds[kind], host))
            kind++;
        json_array_clear(comparison.found);
        if (kind == MAX_KINDS)
            continue;
        if (!kinds[kind]) {
            kinds[kind] = host;
            scores[kind] = (size_t)host->gpu_count + (size_t)host->nic_count;
        }
        scores[kind] += TOPO_MAX_NODES;
        best = scores[kind] > scores[best] ? kind : best;
    }
    json_decref(comparison.found);
    return kinds[best];
}

/* Hosts that all lack a GPU do not differ from each other. */
static void note_missing_gpus(struct host_comparison *comparison, const struct topo *file)
{
    const struct topo_host *host = comparison->host.host;
    const struct topo_host *described = topo_entry_for(file, host->name);
    char device[TOPO_DEVICE_TEXT];

    comparison->model_name = file->load.path;
    for (int i = 0; described && i < described->gpu_count; i++) {
        const struct topo_node *gpu = described->gpus[i];
        if (!topo_counterpart(host, gpu) && !topo_counterpart(comparison->model.host, gpu))
            note(comparison, TOPO_MISSING, topo_device_text(gpu, device), "is gone");
    }
}

json_t *hosts_differences(const struct topo *all, const struct topo *file)
{
    struct host_comparison comparison = {.found = json_array()};
    const struct topo_host *model = hosts_most_common(all);

    for (size_t i = 0; i < all->host_count; i++) {
        differs(&comparison, model, all->hosts[i]);
        note_missing_gpus(&comparison, file);
    }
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

void hosts_print_dead(FILE *out, const json_t *dead)
{
    for (size_t i = 0; i < json_array_size(dead); i++) {
        const char *host = "", *reason = "";
        json_unpack(json_array_get(dead, i), "{ss ss}", "host", &host, "reason", &reason);
        cli_print_line(out, "%s%s did not answer: %s", out == stderr ? "gdactl: " : "", host,
                       reason);
    }
}

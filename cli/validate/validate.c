/* gdactl validate: reads job and topology files, and reports the first error of each. */
#include <limits.h>

#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/launch/plan.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/read.h"

/* Adds the result to `results`, or prints it where that is NULL. */
static bool report(const char *path, const struct load *load, const char *format,
                   const char *summary, json_t *results)
{
    if (load->failed)
        source_failed(load);
    if (results)
        json_array_append_new(results,
                              json_pack("{so sb ss? so}", "file", cli_json_text(path), "valid",
                                        !load->failed, "format", load->failed ? NULL : format,
                                        "error", cli_json_text(load->failed ? load->error : NULL)));
    else if (!load->failed)
        cli_print_line(stdout, "%s: valid %s", load->path, summary);
    return !load->failed;
}

static void warn_of_wiring(const struct topo *topo)
{
    struct topo_rails rails = {0};
    struct topo_map map;

    topo_count_rails(&rails, topo, NULL);
    for (size_t i = 0; i < topo->host_count; i++) {
        if (!topo_has_rails(topo->hosts[i]) && !topo_has_links(topo->hosts[i]))
            continue;
        topo_map(&map, topo->hosts[i], NULL);
        source_warn_wiring(&map, &rails);
    }
}

static bool validate(const char *path, json_t *results)
{
    struct topo topo = {0};
    struct job_file job = {0};
    struct plan plan;
    char summary[128] = "";
    bool valid;

    if (load_file(&topo.load, path) && job_file_recognize(&topo.load, &job)) {
        plan_check(&job, &plan);
        snprintf(summary, sizeof summary, "job, %d rank%s", job.ranks, job.ranks == 1 ? "" : "s");
        valid = report(path, &job.load, "job", summary, results);
    } else {
        load_free(&job.load);
        if (!topo.load.failed && topo_read(&topo))
            snprintf(summary, sizeof summary, "topology (%s), %zu host%s", topo.format,
                     topo.names.count, topo.names.count == 1 ? "" : "s");
        valid = report(path, &topo.load, topo.format, summary, results);
        if (valid && !results)
            warn_of_wiring(&topo);
    }
    load_free(&job.load);
    topo_free(&topo);
    return valid;
}

static int run(const struct cli_args *args)
{
    json_t *results = cli_value_is(args, "format", "json") ? json_array() : NULL;
    int status = CLI_OK;

    for (int i = 0; i < args->operand_count; i++)
        if (!validate(args->operands[i], results))
            status = CLI_USAGE;
    return results ? cli_print_json(json_pack("{si so}", "version", 1, "files", results), status)
                   : status;
}

static const struct cli_option options[] = {CLI_FORMAT_OPTION, {0}};

const struct cli_command cli_validate = {
    .name = "validate",
    .summary = "Check job and topology files without using them",
    .details = "Exits 2 if any file is bad, and gives the first error of each.",
    .options = options,
    .operands = {.usage = "FILE...", .min = 1, .max = INT_MAX, .file = true},
    .run = run,
};

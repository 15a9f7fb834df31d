/* The results as JSON. A collective's keys are those of nccl-tests, less its dump of the
 * environment; schemas/result.schema.json describes both kinds. */
#include "cli/bench/report.h"
#include "cli/common/print.h"

static json_t *time_of(time_t when)
{
    char text[32];
    struct tm parts;

    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&when, &parts));
    return json_string(text);
}

static json_t *wrong_of(const struct bench_run *run, uint64_t wrong)
{
    return run->config->checks ? json_integer((json_int_t)wrong) : json_null();
}

static json_t *placement_of(const struct bench_run *run, const struct bench_row *row, int placement)
{
    json_t *figures =
        json_pack("{sf sf sf so}", "time", row->timings[placement].micros, "alg_bw",
                  bench_bandwidth(row, placement), "bus_bw", bench_bus_bandwidth(row, placement),
                  "nwrong", wrong_of(run, row->timings[placement].wrong));

    if (run->config->cpu_time)
        json_object_set_new(figures, "cpu_time", json_real(row->cpu_micros[placement]));
    return figures;
}

static json_t *spread_of(const struct bench_run *run, const struct bench_spread *spread)
{
    return json_pack("{sI sf sf sf sf sf sf sf sf}", "skipped_iterations",
                     (json_int_t)run->config->skipped, "min_us", spread->least, "max_us",
                     spread->most, "avg_us", spread->mean, "p50_us", spread->p50, "p95_us",
                     spread->p95, "p99_us", spread->p99, "stdev_us", spread->deviation, "cv_pct",
                     100 * spread->deviation / spread->mean);
}

static json_t *row_of(const struct bench_run *run, const struct bench_row *row)
{
    json_t *result;
    char root[16];

    snprintf(root, sizeof root, "%6d", row->root);
    if (run->config->op.kind == BENCH_COLLECTIVE)
        result =
            json_pack("{sI sI ss ss ss so so ss}", "size", (json_int_t)row->size, "count",
                      (json_int_t)row->count, "type", bench_type_names[row->type], "redop",
                      bench_row_redop(row), "root", root, "out_of_place", placement_of(run, row, 0),
                      "in_place", placement_of(run, row, 1), "experiment_name", "");
    else
        result = json_pack("{sI sf sf sf so}", "size", (json_int_t)row->size, "time",
                           row->timings[0].micros, "bandwidth", bench_bandwidth(row, 0), "rate",
                           bench_rate(row), "nwrong", wrong_of(run, row->timings[0].wrong));
    json_object_update_new(result, json_pack("{sI si sf}", "actual_iterations",
                                             (json_int_t)row->iters, "blocks", (int)row->blocks,
                                             "copy_share", bench_copy_share(run, row)));
    if (run->config->each_iteration)
        json_object_update_new(
            result, json_pack("{so so}", "out_of_place_per_iter", spread_of(run, &row->spreads[0]),
                              "in_place_per_iter", spread_of(run, &row->spreads[1])));
    return result;
}

static json_t *device_of(const struct bench_run *run, int rank)
{
    const struct bench_device *device = &run->devices[rank];
    bool gpu = device->gpu >= 0;

    return json_pack("{si si so si ss? so si so so}", "rank", rank, "pid", device->pid, "hostname",
                     cli_json_text(device->host), "device", device->gpu, "bus_id",
                     gpu ? device->info.bus_id : NULL, "device_info",
                     cli_json_text(gpu ? device->info.name : "cpu"), "ranks_on_gpu",
                     bench_gpu_sharers(run, rank), "paths",
                     cli_json_list(cli_paths_text(device->paths).chars), "nics",
                     cli_json_list(device->nics));
}

static json_t *config_of(const struct bench_run *run)
{
    const struct bench_config *config = run->config;
    json_t *devices = json_array();

    for (int rank = 0; run->window && rank < run->ranks; rank++)
        json_array_append_new(devices, device_of(run, rank));
    return json_pack(
        "{si sI sI sI sI sI sI sI ss ss ss si so sI sI sI}", "ranks", run->ranks, "minimum_bytes",
        (json_int_t)config->first, "maximum_bytes", (json_int_t)config->last,
        config->factor > 1 ? "step_factor" : "step_bytes",
        (json_int_t)(config->factor > 1 ? config->factor : config->step), "warmup_iters",
        (json_int_t)config->warmup, "iterations", (json_int_t)config->iters, "validation",
        (json_int_t)config->checks, "graph", (json_int_t)config->replays, "timing",
        config->device_timing ? "device" : "host", "buffers", bench_buffer_names[config->buffers],
        "memory", gda_comm_gpu(run->comm) < 0 ? "host" : "gpu", "channels",
        (int)run->handle.channels, "devices", devices, "aggregated_iterations",
        (json_int_t)config->aggregated, "blocking", (json_int_t)config->blocking, "unalign",
        (json_int_t)config->unalign);
}

json_t *bench_json_document(const struct bench_run *run, const char *error)
{
    const struct bench_config *config = run->config;
    bool collective = config->op.kind == BENCH_COLLECTIVE;
    json_t *args = json_array(), *errors = json_array(), *results = json_array();

    for (int i = 0; i < config->args->argc; i++)
        json_array_append_new(args, cli_json_text(config->args->argv[i]));
    for (size_t i = 0; i < run->report->count; i++)
        json_array_append_new(results, row_of(run, &run->report->rows[i]));
    if (error)
        json_array_append_new(errors, cli_json_text(error));

    json_t *document = json_pack(
        "{si ss ss so so so s{sI sf} so s{so sb} so so}", "version", collective ? 3 : 1,
        "gdactl_version", gda_version(), "operation", config->op.name, "start_time",
        time_of(run->report->started), "args", args, "config", config_of(run), "copy_rate", "size",
        (json_int_t)run->copy_bytes, "bandwidth", run->copy_rate / 1e9, "results", results,
        "out_of_bounds", "count", wrong_of(run, run->wrong), "okay", !run->wrong && !error,
        "errors", errors, "end_time", time_of(time(NULL)));
    if (bench_has_tokens(config))
        json_object_set_new(json_object_get(document, "config"), "hidden",
                            json_integer((json_int_t)config->hidden));
    if (bench_has_tokens(config) && config->op.func != GDA_FUNC_ALL_REDUCE_NORM)
        json_object_update_new(json_object_get(document, "config"),
                               json_pack("{sI sI ss}", "experts", (json_int_t)config->experts,
                                         "top_k", (json_int_t)config->top_k, "layout",
                                         bench_layout_names[config->layout]));
    if (collective)
        json_object_set_new(
            document, "average_bus_bandwidth",
            json_pack("{sf sb}", "bandwidth", bench_average_bus_bandwidth(run), "okay", !error));
    return document;
}

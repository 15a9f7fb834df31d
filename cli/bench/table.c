/* The results as text. A collective's rows and closing lines are those of nccl-tests. */
#include <inttypes.h>

#include "cli/bench/report.h"
#include "cli/common/print.h"

/* The length of the names of the NICs that carry data: RDMA ones, and one for each channel. */
static int nics_in_use(const struct bench_run *run, const struct bench_device *device)
{
    unsigned left = device->paths & (GDA_PATH_DIRECT | GDA_PATH_VERBS) ? run->handle.channels : 0;
    int length = 0;

    while (left && device->nics[length] && (device->nics[length] != ',' || --left))
        length++;
    return length;
}

static void print_device(const struct bench_run *run, int rank)
{
    const struct bench_device *device = &run->devices[rank];
    int length = nics_in_use(run, device);
    const char *nics = length ? ", NICs " : "";

    if (device->gpu < 0)
        cli_print_line(stdout, "#  Rank %2d Pid %7d on %s device cpu, host memory%s%.*s", rank,
                       device->pid, device->host, nics, length, device->nics);
    else
        cli_print_line(stdout, "#  Rank %2d Pid %7d on %s device %d [%s] %s%s%.*s", rank,
                       device->pid, device->host, device->gpu, device->info.bus_id,
                       device->info.name, nics, length, device->nics);
}

/* For each allowed path, the reason of the first rank that fell back to a later one, or that
 * uses it with a fallback within. */
static void print_passed_over(const struct bench_run *run)
{
    for (unsigned i = 0, path = 1; i < BENCH_BETTER_PATHS; i++, path *= 2) {
        for (int rank = 0; rank < run->ranks && run->shape.paths & path; rank++) {
            const struct bench_device *device = &run->devices[rank];
            if (device->paths >= path && *device->passed_over[i]) {
                cli_print_line(stdout, "#  Rank %2d %s %s: %s", rank,
                               device->paths >= 2 * path ? "passed over" : "has a fallback on",
                               gda_path_name(path), device->passed_over[i]);
                break;
            }
        }
    }
}

static void print_paths(const struct bench_run *run)
{
    unsigned taken = 0, channels = run->handle.channels;

    for (int rank = 0; rank < run->ranks; rank++)
        taken |= run->devices[rank].paths;
    fputs("# Path:", stdout);
    for (unsigned path = 1; gda_path_name(path); path *= 2)
        if (taken & path)
            printf(" %s,", gda_path_name(path));
    printf(" %u channel%s to each peer\n", channels, channels > 1 ? "s" : "");
    print_passed_over(run);
}

static void print_setting(const struct bench_run *run)
{
    const struct bench_device *first = &run->devices[0];
    int sharers = bench_gpu_sharers(run, 0);

    print_paths(run);
    if (sharers > 1)
        printf("# GPU sharing: %d ranks share one GPU as %s; this measures its memory, not NVLink "
               "or a network\n",
               sharers,
               first->pid == run->devices[1].pid  ? "threads"
               : first->info.concurrent_processes ? "concurrent processes (MPS)"
                                                  : "processes that take turns (no MPS)");
    else if (first->gpu >= 0)
        printf("# GPU sharing: none\n");
    printf("# Copy rate: %.1f GB/s read plus written (%s of %" PRIu64 " B, in this run)\n",
           run->copy_rate / 1e9, first->gpu < 0 ? "memcpy" : "device copy", run->copy_bytes);
}

static void print_loop(const struct bench_config *config)
{
    static const char *const waits[] = {
        [BENCH_WAIT_AND_BARRIER] = "each call, and then for a barrier",
        [BENCH_WAIT_EACH_CALL] = "each call",
        [BENCH_WAIT_EACH_ITERATION] = "each iteration, and then for a barrier that is not timed"};

    if (config->aggregated > 1)
        printf("# An iteration is %" PRIu64 " calls, back to back and not fused\n",
               config->aggregated);
    if (config->blocking)
        printf("# The host waits for %s\n", waits[config->blocking]);
    if (config->null_stream)
        puts("# The calls are on the NULL stream");
    if (config->unalign)
        printf("# The buffers start at element %" PRIu64 "\n", config->unalign);
}

static void print_collective_heading(const struct bench_config *config)
{
    static const char *const buffers[] = {"ordinary memory", "registered memory", "in a window"};
    bool spread = config->each_iteration;

    printf("# Buffers: %s\n", buffers[config->buffers]);
    if (config->op.func == GDA_FUNC_ALL_REDUCE_NORM)
        printf("# A token has %" PRIu64 " elements\n", config->hidden);
    else if (bench_has_tokens(config))
        printf("# A token has %" PRIu64 " elements, and %" PRIu64 " of %" PRIu64
               " experts; layout: %s\n"
               "# The in-place columns send and receive in separate launches\n",
               config->hidden, config->top_k, config->experts, bench_layout_names[config->layout]);
    print_loop(config);
    printf("#\n#%74s%*s\n", "out-of-place", spread ? 67 : 31, "in-place");
    fputs("#       size         count      type   redop    root", stdout);
    for (int placement = 0; placement < 2; placement++)
        printf("  %7s   algbw   busbw  #wrong%s", config->cpu_time ? "cputime" : "time",
               spread ? "    i_min    i_max    i_p99    i_cv%" : "");
    printf("%s\n#        (B)    (elements)%26s", config->timestamps ? "            timestamp" : "",
           "");
    for (int placement = 0; placement < 2; placement++)
        printf("     (us)  (GB/s)  (GB/s)%s%s", placement && !spread ? "" : "        ",
               spread ? "     (us)     (us)     (us)      (%)" : "");
    putchar('\n');
}

void bench_table_header(const struct bench_run *run)
{
    const struct bench_config *config = run->config;

    printf("# gdactl %s bench %s\n", gda_version(), config->op.name);
    printf("# ranks %d minBytes %" PRIu64 " maxBytes %" PRIu64 " step: %" PRIu64
           "(%s) warmup iters: %" PRIu64,
           run->ranks, config->first, config->last,
           config->factor > 1 ? config->factor : config->step,
           config->factor > 1 ? "factor" : "bytes", config->warmup);
    if (config->iters)
        printf(" iters: %" PRIu64, config->iters);
    printf(" validation: %" PRIu64 " graph: %" PRIu64 " timing: %s\n#\n# Using devices\n",
           config->checks, config->replays, config->device_timing ? "device" : "host");
    for (int rank = 0; rank < run->ranks; rank++)
        print_device(run, rank);
    print_setting(run);
    if (config->op.kind != BENCH_COLLECTIVE) {
        printf("#\n# Time is %s.\n",
               config->op.kind == BENCH_STREAM ? "for one operation of a stream" : "one way");
        printf("#%11s  %12s  %9s  %9s  %6s\n", "size", "time", "bandwidth", "rate", "#wrong");
        printf("#%11s  %12s  %9s  %9s\n", "(B)", "(us)", "(GB/s)", "(M/s)");
        return;
    }
    print_collective_heading(config);
}

/* Gives up decimals where they would widen the column. */
static void print_number(int width, int decimals, double value)
{
    while (decimals && snprintf(NULL, 0, "%.*f", decimals, value) > width)
        decimals--;
    printf("  %*.*f", width, decimals, value);
}

static void print_wrong(const struct bench_run *run, uint64_t wrong)
{
    if (run->config->checks)
        printf("  %6" PRIu64, wrong);
    else
        printf("  %6s", "N/A");
}

static void print_spread(const struct bench_spread *spread)
{
    print_number(7, 2, spread->least);
    print_number(7, 2, spread->most);
    print_number(7, 2, spread->p99);
    print_number(7, 2, 100 * spread->deviation / spread->mean);
}

static void print_time_of_day(void)
{
    time_t now = time(NULL);
    struct tm parts;
    char text[32];

    strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S", localtime_r(&now, &parts));
    printf("  %s", text);
}

void bench_table_row(const struct bench_run *run, const struct bench_row *row)
{
    printf("%12" PRIu64, row->size);
    if (run->config->op.kind != BENCH_COLLECTIVE) {
        print_number(12, 4, row->timings[0].micros);
        print_number(9, 2, bench_bandwidth(row, 0));
        print_number(9, 3, bench_rate(row));
        print_wrong(run, row->timings[0].wrong);
    } else {
        printf("  %12" PRIu64 "  %8s  %6s  %6d", row->count, bench_type_names[row->type],
               bench_row_redop(row), row->root);
        for (int placement = 0; placement < 2; placement++) {
            print_number(7, 2,
                         run->config->cpu_time ? row->cpu_micros[placement]
                                               : row->timings[placement].micros);
            print_number(6, 2, bench_bandwidth(row, placement));
            print_number(6, 2, bench_bus_bandwidth(row, placement));
            print_wrong(run, row->timings[placement].wrong);
            if (run->config->each_iteration)
                print_spread(&row->spreads[placement]);
        }
    }
    if (run->config->timestamps)
        print_time_of_day();
    putchar('\n');
}

static void print_copy_share(const struct bench_run *run)
{
    const struct bench_row *last = &run->report->rows[run->report->count - 1];
    double share = bench_copy_share(run, last);

    printf("# Share of copy rate   : %.1f%% (the last row%s, with %u block%s a rank)\n",
           100 * share, run->config->op.kind == BENCH_COLLECTIVE ? " out of place" : "",
           last->blocks, last->blocks > 1 ? "s" : "");
    printf(
        "#   That row read and wrote memory at %.1f GB/s or more, and a plain copy at %.1f GB/s.\n",
        share * run->copy_rate / 1e9, run->copy_rate / 1e9);
    if (share > 1)
        puts("#   A copy is not an upper limit. An operation can be faster if it reads more than "
             "it\n"
             "#   writes, since writes cost more, or if more of its data stays in the cache.");
}

void bench_table_footer(const struct bench_run *run)
{
    const struct bench_report *report = run->report;
    bool collective = run->config->op.kind == BENCH_COLLECTIVE;

    if (run->config->checks)
        printf("# Out of bounds values : %" PRIu64 " %s\n", run->wrong,
               run->wrong ? "FAILED" : "OK");
    else
        printf("# Out of bounds values : N/A (not checked)\n");
    if (collective)
        printf("# Avg bus bandwidth    : %g\n", bench_average_bus_bandwidth(run));
    print_copy_share(run);
    if (report->json.file)
        cli_print_line(stdout, "# JSON written to      : %s", report->json.path);
    if (report->plot.file)
        cli_print_line(stdout, "# Plot written to      : %s", report->plot.path);
    printf("#\n# %s test concluded: %s%s\n", collective ? "Collective" : "One-sided",
           run->config->op.name, collective ? "_perf" : "");
}

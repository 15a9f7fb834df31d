/* Times and checks one-sided operations between pairs of ranks. The even rank of a pair leads. */
#include "cli/bench/bench.h"
#include "cli/bench/pattern.h"

#define CHECKED_ITERATIONS 3

static uint64_t area_bytes(const struct bench_run *run)
{
    return bench_pages(run->config->last + 8);
}

/* The source, the target, and packets at twice the size. */
uint64_t bench_one_sided_bytes(const struct bench_run *run)
{
    return (run->config->op.kernel == BENCH_KERNEL_PACKET ? 4 : 2) * area_bytes(run);
}

char *bench_target(const struct bench_run *run)
{
    return run->data + area_bytes(run);
}

/* An odd rank out has no partner. */
static bool is_active(const struct bench_run *run)
{
    return (run->rank ^ 1) < run->ranks;
}

bool bench_leads(const struct bench_run *run)
{
    return is_active(run) && run->rank % 2 == 0;
}

static unsigned blocks_for(const struct bench_run *run, uint64_t bytes)
{
    unsigned blocks = gda_private_blocks(run->comm, bytes);
    unsigned signals = GDA_SIGNALS * run->handle.channels;

    /* Blocks count their iterations separately, so one block's flags could be taken for
     * another's. */
    if (run->config->op.kernel == BENCH_KERNEL_PACKET)
        return 1;
    return run->config->op.kernel == BENCH_KERNEL_PUT_SIGNAL && blocks > signals ? signals : blocks;
}

static unsigned lanes_for(const struct bench_run *run, uint64_t bytes)
{
    uint64_t words = (bytes + 7) / 8, lanes = words <= 1 ? 1 : (words + 63) / 64 * 64;
    return lanes < run->shape.lanes ? (unsigned)lanes : run->shape.lanes;
}

gda_status bench_run_one_sided(struct bench_run *run, struct bench_one_sided_args args,
                               unsigned blocks, unsigned lanes, uint64_t *nanoseconds,
                               uint64_t *failure)
{
    args.comm = run->handle;
    args.source = BENCH_RESULTS_BYTES;
    args.target = args.source + area_bytes(run);
    args.packets = args.target + area_bytes(run);
    args.done = run->results->done;
    args.iterations.stamps = run->results->stamps;
    args.status = &run->results->status;
    GDA_TRY(gda_window_handle(run->window, &args.window));

    uint64_t start = gda_now();
    GDA_TRY(bench_run_kernel(run, run->config->op.kernel, blocks, lanes, &args));
    *nanoseconds = gda_now() - start;
    if (run->config->device_timing)
        GDA_TRY(bench_kernel_time(run, blocks, nanoseconds));
    return gda_private_copy(run->comm, failure, args.status, sizeof *failure);
}

static gda_status run_iterations(struct bench_run *run, const struct bench_row *row, uint64_t skip,
                                 uint64_t count, uint64_t *nanoseconds)
{
    const struct bench_config *config = run->config;
    struct bench_one_sided_args args = {.peer = run->rank ^ 1,
                                        .leads = bench_leads(run),
                                        .bytes = row->size,
                                        .iterations = {skip, count, NULL}};
    uint64_t status = GDA_OK;

    GDA_TRY(bench_barrier(run));
    if (config->op.kind == BENCH_STREAM ? args.leads : is_active(run))
        GDA_TRY(bench_run_one_sided(run, args, row->blocks, lanes_for(run, row->size), nanoseconds,
                                    &status));
    if (status != GDA_OK)
        return gda_fail((gda_status)status, "%s between ranks %d and %d: %s", config->op.name,
                        run->rank, args.peer, gda_status_name((gda_status)status));
    return gda_comm_share(run->comm, NULL, 0, NULL);
}

static gda_status check(struct bench_run *run, const struct bench_row *row, uint64_t *wrong)
{
    enum bench_kernel kernel = run->config->op.kernel;
    bool adds = kernel == BENCH_KERNEL_ACCUMULATE;
    bool receives = is_active(run) && (run->config->op.kind == BENCH_PING_PONG ||
                                       bench_leads(run) == (kernel == BENCH_KERNEL_GET));
    char *target = bench_target(run);
    uint64_t seed = ++run->seed, unused;
    struct pattern pattern;

    pattern_of_inputs(&pattern, row->type, GDA_SUM, seed, run->rank, row->count);
    GDA_TRY(pattern_fill(run->comm, &pattern, run->data));
    pattern_of_inputs(&pattern, row->type, GDA_SUM, seed, run->rank ^ 1, row->count);
    GDA_TRY(pattern_poison(run->comm, &pattern, target));
    for (size_t i = 0; adds && i < pattern_length(&pattern); i++) {
        uint64_t operand = reference_input(row->type, GDA_SUM, seed, run->rank ^ 1, i);
        pattern_set(&pattern, i, ~operand + CHECKED_ITERATIONS * operand);
    }
    GDA_TRY(run_iterations(run, row, 0, CHECKED_ITERATIONS, &unused));
    return receives ? pattern_check(run->comm, &pattern, target, wrong) : GDA_OK;
}

/* Enough that a launch is lost in the total, and few enough that a sweep takes seconds. */
static uint64_t iters_for(const struct bench_run *run, uint64_t bytes)
{
    enum bench_kernel kernel = run->config->op.kernel;
    bool copies = kernel == BENCH_KERNEL_PUT || kernel == BENCH_KERNEL_GET;
    bool words = kernel == BENCH_KERNEL_ACCUMULATE || kernel == BENCH_KERNEL_PACKET;
    uint64_t most = run->config->op.kind == BENCH_STREAM ? 500000 : 20000;
    uint64_t budget = UINT64_C(1) << (copies ? 30 : 26);

    if (run->config->iters)
        return run->config->iters;
    /* Outside a team every call, and every word of these two, is a trigger of its own. */
    if (run->shape.teams > 1) {
        most /= gda_comm_gpu(run->comm) < 0 ? 4 : 20;
        budget >>= words ? 8 : 1;
    }
    uint64_t iters = budget / (bytes + 1);
    return iters < 20 ? 20 : iters < most ? iters : most;
}

static gda_status measure(struct bench_run *run, struct bench_row *row)
{
    const struct bench_config *config = run->config;
    double ways = config->op.kind == BENCH_PING_PONG ? 2 : 1;
    uint64_t nanoseconds = 0;

    if (!config->device_timing)
        GDA_TRY(run_iterations(run, row, 0, config->warmup, &nanoseconds));
    GDA_TRY(run_iterations(run, row, config->device_timing ? config->warmup : 0, row->iters,
                           &nanoseconds));
    row->timings[0].micros =
        bench_leads(run) ? (double)nanoseconds / 1e3 / (double)row->iters / ways : -1;
    for (uint64_t i = 0; i < config->checks; i++)
        GDA_TRY(check(run, row, &row->timings[0].wrong));
    return bench_combine(run, &row->timings[0]);
}

gda_status bench_one_sided(struct bench_run *run)
{
    bool adds = run->config->op.kernel == BENCH_KERNEL_ACCUMULATE;
    struct bench_sweep sizes = {.size = run->config->first};
    uint64_t pairs = (uint64_t)run->ranks / 2;
    struct pattern pattern;

    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, run->rank, run->config->last);
    GDA_TRY(pattern_fill(run->comm, &pattern, run->data));
    do {
        uint64_t bytes = adds ? sizes.size / 8 * 8 : sizes.size;
        struct bench_row row = {
            .size = bytes,
            .count = adds ? bytes / 8 : bytes,
            .iters = iters_for(run, bytes),
            .type = adds ? GDA_INT64 : GDA_UINT8,
            .blocks = blocks_for(run, bytes),
            .moved = (double)(2 * bytes * pairs),
        };
        GDA_TRY(measure(run, &row));
        GDA_TRY(bench_report_row(run, &row));
    } while (bench_sweep_on(run->config, &sizes));
    return GDA_OK;
}

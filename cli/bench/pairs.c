/* Measures the pairs, in rounds in which each rank has one partner. */
#include "cli/bench/pairs.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/pattern.h"
#include "cli/common/print.h"
#include "ctrl/files/text.h"

/* A link's figure is its best trial, so that one disturbed trial does not mark it slow. */
#define TRIALS 3

int pairs_partner(int width, int round, int position)
{
    int circle = width - 1 + width % 2;

    if (position == circle)
        return round;
    return position == round ? circle : (2 * round + circle - position) % circle;
}

/* A rail is the ranks that have the same local rank on their hosts. */
static gda_status form_rails(struct pairs *pairs)
{
    int *sizes = calloc((size_t)pairs->ranks, sizeof *sizes);

    pairs->each = calloc((size_t)pairs->ranks, sizeof *pairs->each);
    if (!sizes || !pairs->each) {
        free(sizes);
        return gda_out_of_memory();
    }
    for (int i = 0; i < pairs->ranks; i++) {
        struct pairs_rank *rank = &pairs->each[i];
        for (int other = 0; pairs->config->rails && other < i; other++)
            rank->rail += strcmp(pairs->devices[other].host, pairs->devices[i].host) == 0;
        rank->position = sizes[rank->rail]++;
        pairs->rails += !rank->position;
    }
    pairs->width = sizes[0];
    free(sizes);
    if (pairs->width < 2 || pairs->rails < 1)
        return GDA_FAIL(GDA_ERR_INVALID, "rails run between hosts, and every rank is on %s",
                        pairs->devices[0].host);

    size_t positions = (size_t)pairs->rails * (size_t)pairs->width;
    pairs->members = malloc(positions * sizeof *pairs->members);
    pairs->links = calloc((size_t)pairs->ranks * (size_t)pairs->width, sizeof *pairs->links);
    if (!pairs->members || !pairs->links)
        return gda_out_of_memory();
    memset(pairs->members, -1, positions * sizeof *pairs->members);
    for (int rank = 0; rank < pairs->ranks; rank++)
        pairs->members[pairs->each[rank].rail * pairs->width + pairs->each[rank].position] = rank;
    return GDA_OK;
}

static gda_status send_to(struct bench_run *run, int peer, struct pairs_link *link)
{
    uint64_t size = run->config->last, iters = run->config->iters, status = GDA_OK, nanoseconds;
    struct bench_one_sided_args args = {
        .peer = peer, .leads = true, .bytes = size, .iterations.count = iters};
    /* Enough blocks to use every channel, and with them every NIC. */
    unsigned blocks = gda_private_blocks(run->comm, size);
    if (blocks < run->handle.channels && gda_comm_gpu(run->comm) >= 0)
        blocks =
            run->handle.channels < run->shape.blocks ? run->handle.channels : run->shape.blocks;

    link->path = gda_comm_path(run->comm, peer);
    for (int trial = 0; trial < TRIALS && status == GDA_OK; trial++) {
        GDA_TRY(bench_run_one_sided(run, args, blocks, run->shape.lanes, &nanoseconds, &status));
        float bandwidth = (float)((double)size * (double)iters / (double)nanoseconds);
        link->bandwidth = bandwidth > link->bandwidth ? bandwidth : link->bandwidth;
    }
    if (status != GDA_OK)
        return gda_fail((gda_status)status, "put from rank %d to rank %d: %s", run->rank, peer,
                        gda_status_name((gda_status)status));
    return GDA_OK;
}

/* `link` is NULL for a receiver, and `peer` is -1 for a rank with no partner in this round. */
static gda_status measure_one_way(struct bench_run *run, int peer, struct pairs_link *link)
{
    bool receives = peer >= 0 && !link;
    struct pattern pattern;
    uint64_t wrong = 0;

    if (receives) {
        pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, peer, run->config->last);
        GDA_TRY(pattern_poison(run->comm, &pattern, bench_target(run)));
    }
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    if (link)
        GDA_TRY(send_to(run, peer, link));
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    if (receives)
        GDA_TRY(pattern_check(run->comm, &pattern, bench_target(run), &wrong));
    if (wrong)
        return gda_fail(GDA_ERR_MISMATCH, "%" PRIu64 " bytes from rank %d reached rank %d wrong",
                        wrong, peer, run->rank);
    return GDA_OK;
}

static gda_status run_rounds(struct bench_run *run, struct pairs *pairs, struct pairs_link *row)
{
    const struct pairs_rank *own = &pairs->each[run->rank];
    int width = pairs->width;

    for (int round = 0; round < width - 1 + width % 2; round++) {
        int position = pairs_partner(width, round, own->position);
        int peer = position < width ? pairs->members[own->rail * width + position] : -1;
        for (int direction = 0; direction < 2; direction++)
            GDA_TRY(measure_one_way(
                run, peer, peer >= 0 && (peer > run->rank) != direction ? &row[position] : NULL));
    }
    return gda_comm_share(run->comm, row, (size_t)width * sizeof *row, pairs->links);
}

static gda_status measure(struct bench_run *run, struct pairs *pairs)
{
    struct pattern pattern;

    GDA_TRY(form_rails(pairs));
    GDA_TRY(bench_open_window(run, bench_one_sided_bytes(run)));
    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, run->rank, run->config->last);
    GDA_TRY(pattern_fill(run->comm, &pattern, run->data));

    struct pairs_link *row = calloc((size_t)pairs->width, sizeof *row);
    gda_status status = row ? run_rounds(run, pairs, row) : gda_out_of_memory();
    free(row);
    return status;
}

/* Only rank 0 fails for a slow link, so that it is said once, and after the matrix. */
static gda_status sweep(struct bench_run *run)
{
    struct pairs pairs = {run->config, run->ranks, .devices = run->devices};
    gda_status status = measure(run, &pairs);

    if (status == GDA_OK && run->rank == 0) {
        status = pairs_report(&pairs);
        run->slow_links = pairs_failures(&pairs);
    }
    free(pairs.each);
    free(pairs.members);
    free(pairs.links);
    return status;
}

static gda_status configure(const struct cli_args *args, struct bench_config *config)
{
    const char *size = cli_value(args, "size"), *minimum = cli_value(args, "min-bandwidth");
    uint64_t ranks = 0;
    int thousandths = 0;

    *config = (struct bench_config){
        .args = args,
        .op = {.name = "pairs", .kind = BENCH_STREAM, .kernel = BENCH_KERNEL_PUT},
        .last = 4 << 20,
        .iters = 8,
        .json = cli_value_is(args, "format", "json"),
        .job.struct_size = sizeof config->job,
        .sweep = sweep,
        .rails = cli_value(args, "rails"),
    };
    if (size)
        GDA_TRY(parse_size("--size", size, &config->last));
    if (!config->last || config->last > 1 << 30)
        return gda_fail(GDA_ERR_INVALID, "--size: '%s' is not from 1 to 1G", size);
    if (cli_value(args, "iters"))
        GDA_TRY(parse_count("--iters", cli_value(args, "iters"), 1, INT_MAX, &config->iters));
    if (cli_value(args, "ranks"))
        GDA_TRY(parse_count("--ranks", cli_value(args, "ranks"), 2, GDA_MAX_TEAM, &ranks));
    config->ranks = (int)ranks;
    const char *rest = minimum;
    if (minimum && (!text_thousandths(&rest, &thousandths) || *rest || !thousandths))
        return gda_fail(GDA_ERR_INVALID,
                        "--min-bandwidth: '%s' is not a number of GB/s from 0.001, such as 22.5",
                        minimum);
    config->minimum = thousandths / 1000.0;
    return bench_take_settings(args, &config->job);
}

static int run(const struct cli_args *args)
{
    struct bench_config config;

    if (configure(args, &config) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    return bench_start(&config);
}

static const char *check(const struct cli_args *args)
{
    struct bench_config config;

    return configure(args, &config) == GDA_OK ? NULL : gda_last_error();
}

static struct cli_option options[CLI_MAX_OPTIONS] = {
    {"rails", .help = "pair only the ranks that have the same local rank on their hosts"},
    {"min-bandwidth", 0, "GB/S", .help = "exit 1 if any link is slower"},
    {"size", 's', "SIZE", .help = "of each put (default 4M)"},
    {"iters", 'n', "N", .help = "puts in each of a link's three trials (default 8)"},
    {"ranks", 'g', "N", .help = "ranks to start (default: one for each GPU, at least 2)"},
    CLI_FORMAT_OPTION,
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    static const char *const names[] = {"memory", "path", "channels", "nics", "timeout"};

    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        bench_add_setting_flag(options, setting_find(names[i]));
}

const struct cli_command cli_bench_pairs = {
    .name = "bench pairs",
    .summary = "Measure every pair of ranks, and name the slow rank or link",
    .details = "A link is slow below --min-bandwidth, or at under half of what others of its kind\n"
               "reach. Other settings come from their GDA_* variables.",
    .options = options,
    .run = run,
    .check = check,
};

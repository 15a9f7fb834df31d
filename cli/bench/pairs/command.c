/* The flags of `gdactl bench pairs`. */
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/bench/pairs/pairs.h"
#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "cli/launch/plan.h"
#include "ctrl/files/text.h"

static gda_status configure(const struct cli_args *args, struct pairs_config *pairs)
{
    struct bench_config *config = &pairs->bench;
    const char *size = cli_value(args, "size"), *minimum = cli_value(args, "min-bandwidth");
    uint64_t ranks = 0;
    int thousandths = 0;

    *pairs = (struct pairs_config){.rails = cli_value(args, "rails"),
                                   .strict = cli_value(args, "strict"),
                                   .baseline = cli_value(args, "baseline")};
    *config = (struct bench_config){
        .args = args,
        .op = {.name = "pairs", .kind = BENCH_STREAM, .kernel = BENCH_KERNEL_PUT},
        .last = 4 << 20,
        .iters = 8,
        .json = cli_value_is(args, "format", "json"),
        .job.struct_size = sizeof config->job,
        .output = cli_value(args, "output_file"),
        .plot = cli_value(args, "plot"),
        .run_rank = pairs_run_rank,
        .fewest_ranks = pairs_lacks_hosts() ? 1 : 2,
    };
    if (size)
        GDA_TRY(parse_size("--size", size, &config->last));
    if (!config->last || config->last > 1 << 30)
        return gda_fail(GDA_ERR_INVALID, "--size: '%s' is not from 1 to 1G", size);
    GDA_TRY(bench_take_count(args, "iters", 1, INT_MAX, &config->iters));
    GDA_TRY(bench_take_count(args, "ranks", 1, GDA_MAX_RANKS, &ranks));
    config->ranks = (int)ranks;
    const char *rest = minimum;
    if (minimum && (!text_thousandths(&rest, &thousandths) || *rest || !thousandths))
        return gda_fail(GDA_ERR_INVALID,
                        "--min-bandwidth: '%s' is not a number of GB/s from 0.001, such as 22.5",
                        minimum);
    pairs->minimum = thousandths / 1000.0;
    return bench_take_settings(args, &config->job);
}

/* Rank 0 reads it again, which a pipe would not allow. */
static gda_status check_baseline(const struct pairs_config *config)
{
    struct stat file;

    if (!config->baseline || strcmp(config->baseline, "-") == 0 ||
        (stat(config->baseline, &file) == 0 && S_ISFIFO(file.st_mode)))
        return GDA_OK;
    return pairs_read_baseline(config, NULL);
}

static int run(const struct cli_args *args)
{
    struct pairs_config config;

    if (configure(args, &config) != GDA_OK ||
        (bench_starts_ranks_here(&config.bench) && check_baseline(&config) != GDA_OK))
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    return bench_start(&config.bench);
}

static const char *check(const struct cli_args *args)
{
    struct pairs_config config;

    return configure(args, &config) == GDA_OK ? NULL : gda_last_error();
}

static struct cli_option options[CLI_MAX_OPTIONS] = {
    {"rails", .help = "pair only the ranks that have the same local rank on their hosts"},
    {"min-bandwidth", 0, "GB/S", .help = "exit 1 if any link is slower"},
    {"baseline", 0, "FILE", "compare each link with a saved run", .file = true},
    {"strict", .help = "exit 1 on any finding"},
    {"size", 's', "SIZE", .help = "of each put (default 4M)"},
    {"iters", 'n', "N", .help = "puts in each of a link's trials (default 8)"},
    {"ranks", 'g', "N", .help = "ranks to start (default: one for each GPU, at least 2)"},
    {"output_file", 'J', "FILE", "also write JSON; a file that exists is kept", .file = true},
    {"plot", 0, "FILE", "also draw a heat map as SVG; a file that exists is kept", .file = true},
    CLI_FORMAT_OPTION,
    HOSTS_OPTIONS,
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    static const char *const names[] = {"memory", "path", "channels", "nics", "timeout"};

    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cli_add_setting_flag(options, setting_find(names[i]));
}

const struct cli_command cli_bench_pairs = {
    .name = "bench pairs",
    .summary = "Measure every pair of ranks, and name what is dead or slow",
    .details =
        "A link is slow if it stays below --min-bandwidth, or below 80% of what others of its\n"
        "kind reach. A dead host, rank or link makes the exit status 1. Other settings come\n"
        "from their GDA_* variables.",
    .options = options,
    .run = run,
    .check = check,
    .launch = pairs_launch,
};

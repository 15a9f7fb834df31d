/* The flags of `gdactl bench transfer`. */
#include <limits.h>

#include "cli/bench/transfer/transfer.h"
#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "cli/launch/plan.h"

#define LARGEST_PAGE (UINT64_C(1) << 30)

static gda_status take_page_size(const struct cli_args *args, const char *name, uint64_t *size)
{
    const char *text = cli_value(args, name);

    if (text)
        GDA_TRY(parse_size(bench_flag_name(args, name), text, size));
    if (text && (!*size || *size > LARGEST_PAGE))
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is not from 1 to 1G",
                        bench_flag_name(args, name), text);
    return GDA_OK;
}

static gda_status configure(const struct cli_args *args, struct transfer_config *transfer)
{
    struct bench_config *config = &transfer->bench;

    *transfer = (struct transfer_config){
        {.args = args,
         .op = {.name = "transfer", .kind = BENCH_STREAM},
         .factor = 4,
         .iters = 10,
         .cycles = 1,
         .json = cli_value_is(args, "format", "json"),
         .job.struct_size = sizeof config->job,
         .run_rank = transfer_run_rank,
         .fewest_ranks = 2},
        .depth = 1,
        .on_host = 2,
        .notifies = cli_value(args, "notify"),
    };
    GDA_TRY(take_page_size(args, "minbytes", &config->first));
    GDA_TRY(take_page_size(args, "maxbytes", &config->last));
    if (!config->last)
        config->last = config->first > 1 << 20 ? config->first : 1 << 20;
    if (!config->first)
        config->first = config->last < 4096 ? config->last : 4096;
    if (config->first > config->last)
        return gda_fail(GDA_ERR_INVALID, "the first size (-b %s) is above the last (-e %s)",
                        cli_value(args, "minbytes"), cli_value(args, "maxbytes"));
    GDA_TRY(bench_take_count(args, "stepfactor", 2, INT_MAX, &config->factor));
    GDA_TRY(bench_take_count(args, "iters", 1, INT_MAX, &config->iters));
    GDA_TRY(bench_take_count(args, "pages", 1, 1 << 20, &transfer->pages));
    GDA_TRY(bench_take_count(args, "depth", 1, TRANSFER_MOST_DEPTH, &transfer->depth));
    GDA_TRY(bench_take_count(args, "on-host", 0, 1, &transfer->on_host));
    GDA_TRY(bench_take_count(args, "ranks", 2, 2, &(uint64_t){0}));
    config->ranks = 2;
    return bench_take_settings(args, &config->job);
}

static int run(const struct cli_args *args)
{
    struct transfer_config config;

    if (configure(args, &config) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    return bench_start(&config.bench);
}

static const char *check(const struct cli_args *args)
{
    struct transfer_config config;

    return configure(args, &config) == GDA_OK ? NULL : gda_last_error();
}

static struct cli_option options[CLI_MAX_OPTIONS] = {
    {"minbytes", 'b', "SIZE", .help = "the first size of a page (default 4K)"},
    {"maxbytes", 'e', "SIZE", .help = "the last size (default 1M)"},
    {"stepfactor", 'f', "N", .help = "multiply the size by this (default 4)"},
    {"pages", 0, "N", .help = "in a request (default 4096, or as many as make 64M)"},
    {"depth", 0, "N", .help = "requests in flight (default 1)"},
    {"notify", .help = "send a notification with each"},
    {"on-host", 0, "RANK", .help = "keep this rank's pool in host memory, beside the other's GPU"},
    {"iters", 'n', "N", .help = "timed posts of each of them (default 10)"},
    {"ranks", 'g', "N", .help = "only 2"},
    CLI_FORMAT_OPTION,
    HOSTS_OPTIONS,
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    static const char *const names[] = {"memory", "path", "nics", "interface", "timeout"};

    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cli_add_setting_flag(options, setting_find(names[i]));
}

const struct cli_command cli_bench_transfer = {
    .name = "bench transfer",
    .summary = "Time and check scattered pages between two transfer agents",
    .details = "Rank 0 writes and reads pages that lie at random in both ranks' pools. The exit\n"
               "status is 1 if any page is wrong. Other settings come from their GDA_* variables.",
    .options = options,
    .run = run,
    .check = check,
};

/* Turns flags and variables into a bench_config. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "cli/launch/plan.h"

/* Well past any memory, and small enough that no multiple of it in a window's layout wraps. */
#define MAX_SIZE (UINT64_C(1) << 48)
#define MIB (UINT64_C(1) << 20)

const char *const bench_op_names[] = {
    "all_reduce", "reduce_scatter",  "all_gather", "broadcast", "reduce",
    "alltoall",   "alltoallv",       "sendrecv",   "barrier",   "put",
    "get",        "accumulate",      "put_signal", "packet",    "dispatch",
    "combine",    "all_reduce_norm", NULL};
static const struct bench_op ops[] = {
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_ALL_REDUCE},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_REDUCE_SCATTER},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_ALL_GATHER},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_BROADCAST},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_REDUCE},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_ALL_TO_ALL},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_ALL_TO_ALL_V},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_SEND},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_BARRIER},
    {.kind = BENCH_STREAM, .kernel = BENCH_KERNEL_PUT},
    {.kind = BENCH_STREAM, .kernel = BENCH_KERNEL_GET},
    {.kind = BENCH_STREAM, .kernel = BENCH_KERNEL_ACCUMULATE},
    {.kind = BENCH_PING_PONG, .kernel = BENCH_KERNEL_PUT_SIGNAL},
    {.kind = BENCH_PING_PONG, .kernel = BENCH_KERNEL_PACKET},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_DISPATCH},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_COMBINE},
    {.kind = BENCH_COLLECTIVE, .func = GDA_FUNC_ALL_REDUCE_NORM},
};

/* In the order of gda_type and gda_op. */
const char *const bench_type_names[] = {"int8",   "uint8",  "int32", "uint32", "int64",
                                        "uint64", "half",   "float", "double", "bfloat16",
                                        "f8e4m3", "f8e5m2", "all",   NULL};
const char *const bench_redop_names[] = {"sum", "prod", "max", "min", "avg", "mulsum", "all", NULL};
const char *const bench_buffer_names[] = {"ordinary", "registered", "window", NULL};
static const char *const clocks[] = {"host", "device", NULL};

/* The settings' flags follow these. */
struct cli_option bench_options[CLI_MAX_OPTIONS] = {
    {"minbytes", 'b', "SIZE", .help = "the first size, such as 8 or 64K"},
    {"maxbytes", 'e', "SIZE", .help = "the last size"},
    {"stepfactor", 'f', "N", .help = "multiply the size by this (default 4)"},
    {"stepbytes", 'i', "SIZE", .help = "or add this (the default, 1M, when -b and -e are given)"},
    {"iters", 'n', "N", .help = "timed operations (default 20; one-sided: by size)"},
    {"warmup_iters", 'w', "N", .help = "operations before those (default 1)"},
    {"check", 'c', "N", .help = "checked runs after them (default 1)"},
    {"datatype", 'd', "TYPE", "default float", .choices = bench_type_names},
    {"op", 'o', "OP", "default sum", .choices = bench_redop_names},
    {"root", 'r', "RANK", .help = "of a broadcast or a reduce, or all (default 0)"},
    {"buffers", 0, "KIND", "a collective's buffers (default window)",
     .choices = bench_buffer_names},
    {"cudagraph", 'G', "N", .help = "capture the operations in a graph, and replay it N times"},
    {"average", 'a', "N",
     .help = "the time of rank 0 (0), the mean (1, default), min (2) or max (3)"},
    {"output_file", 'J', "FILE", "also write JSON; a file that exists is kept", .file = true},
    {"plot", 0, "FILE", "also draw an SVG image; a file that exists is kept", .file = true},
    {"ranks", 'g', "N", .help = "ranks to start (default: one for each GPU, at least 2)"},
    {"timing", 0, "CLOCK", "device loops inside one kernel (default host)", .choices = clocks},
    {"format", 0, "FORMAT", "default table", .choices = cli_table_or_json},
    {"tokens", 0, "N[:LAST]", .help = "of each rank, in place of -b and -e (default 128)"},
    {"hidden", 0, "N", .help = "values in a token (default 7168; all_reduce_norm: 8192)"},
    {"experts", 0, "N", .help = "of dispatch and combine, on all ranks (default 256)"},
    {"top-k", 0, "N", .help = "experts for each token (default 8)"},
    {"layout", 0, "BY", "of the rows that a rank receives (default expert)",
     .choices = bench_layout_names},
    HOSTS_OPTIONS,
    {"ngpus", 0, "N", .help = "nccl-tests' name for -g"},
    {"nthreads", 't', "N", .help = "start this many times the ranks of -g (default 1)"},
    {"agg_iters", 'm', "N", .help = "calls in each iteration (default 1)"},
    {"run_cycles", 'N', "N", .help = "repeat the sweep; 0 is for ever (default 1)"},
    {"blocking", 'z', "N",
     .help = "wait after each call (2) with a barrier (1), or each iteration (3)"},
    {"stream_null", 'y', "N", .help = "1 makes the calls on the NULL stream"},
    {"unalign", 'u', "N", .help = "start the buffers this many elements in"},
    {"local_register", 'R', "N", .help = "--buffers: 0 is ordinary, 1 registered, and 2 window"},
    {"report_cputime", 'C', "N",
     .help = "1 shows the host's time for a call, without the last wait"},
    {"report_timestamps", 'S', "N", .help = "1 adds the time of day to each row"},
    {"per_iter_timing", 'I', "N", .help = "1 adds the spread of the iterations' times; needs -z"},
    {"per_iter_skip", 'K', "N", .help = "leave the first iterations out of that spread"},
    {"parallel_init", 'p', "N", .help = "0 or 1; the ranks always set up at the same time"},
    {"device_cta_count", 0, "N", .help = "nccl-tests' name for -V"},
    {"cta_policy", 'x', "N", .help = "only 0"},
    {"device_implementation", 'D', "N", .help = "only 0"},
    {"memory_report", 'M', "N", .help = "only 0; nccl-tests calls it --memory"},
    {"host_rma_implementation", 'H', "N", .help = "only 0"},
    {"tuning", 'U', "N", .help = "only 0"},
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        cli_add_setting_flag(bench_options, setting);
}

static int index_of(const char *const *names, const char *name)
{
    int index = 0;
    while (strcmp(names[index], name) != 0)
        index++;
    return index;
}

/* The last name is "all". */
static unsigned chosen(const char *const *names, const char *name, int fallback)
{
    int index = name ? index_of(names, name) : fallback;
    return names[index + 1] ? 1U << index : (1U << index) - 1;
}

const char *bench_flag_name(const struct cli_args *args, const char *name)
{
    static char text[48];
    const struct cli_option *option = args->command->options;

    while (strcmp(option->name, name) != 0)
        option++;
    snprintf(text, sizeof text, option->letter ? "--%s (-%c)" : "--%s", name, option->letter);
    return text;
}

gda_status bench_take_count(const struct cli_args *args, const char *name, uint64_t min,
                            uint64_t max, uint64_t *count)
{
    const char *text = cli_value(args, name);
    return text ? parse_count(bench_flag_name(args, name), text, min, max, count) : GDA_OK;
}

static gda_status take_size(const struct cli_args *args, const char *name, uint64_t *size)
{
    const char *text = cli_value(args, name);

    if (text)
        GDA_TRY(parse_size(bench_flag_name(args, name), text, size));
    if (text && *size > MAX_SIZE)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is too large; the most is 256T",
                        bench_flag_name(args, name), text);
    return GDA_OK;
}

static gda_status take_sizes(const struct cli_args *args, struct bench_config *config)
{
    bool both = cli_value(args, "minbytes") && cli_value(args, "maxbytes");

    config->step = MIB;
    config->factor = both || cli_value(args, "stepbytes") ? 1 : 4;
    GDA_TRY(take_size(args, "minbytes", &config->first));
    GDA_TRY(take_size(args, "maxbytes", &config->last));
    GDA_TRY(take_size(args, "stepbytes", &config->step));
    GDA_TRY(bench_take_count(args, "stepfactor", 1, INT_MAX, &config->factor));
    if (both && config->first > config->last)
        return gda_fail(GDA_ERR_INVALID, "the first size (-b %s) is above the last (-e %s)",
                        cli_value(args, "minbytes"), cli_value(args, "maxbytes"));
    if (!config->step && config->factor == 1)
        return gda_fail(GDA_ERR_INVALID, "a step (-i) of 0 would never reach the last size");
    return GDA_OK;
}

gda_status bench_take_settings(const struct cli_args *args, gda_job_options *job)
{
    for (const struct cli_option *option = args->command->options; option->name; option++) {
        const struct setting *setting = setting_find(option->name);
        const char *text = cli_value(args, option->name);
        if (setting && text)
            GDA_TRY(setting_parse(setting, bench_flag_name(args, option->name), text, job));
    }
    return settings_from_environment(job);
}

gda_status bench_configure(const struct cli_args *args, struct bench_config *config)
{
    int op = index_of(bench_op_names, args->operands[0]);

    *config = (struct bench_config){
        .args = args,
        .op = {bench_op_names[op], ops[op].kind, ops[op].kernel, ops[op].func},
        .iters = ops[op].kind == BENCH_COLLECTIVE ? 20 : 0,
        .warmup = 1,
        .checks = 1,
        .average = BENCH_MEAN,
        .types = chosen(bench_type_names, cli_value(args, "datatype"), GDA_FLOAT32),
        .ops = chosen(bench_redop_names, cli_value(args, "op"), GDA_SUM),
        .device_timing = cli_value_is(args, "timing", "device"),
        .json = cli_value_is(args, "format", "json"),
        .output = cli_value(args, "output_file"),
        .plot = cli_value(args, "plot"),
        .job.struct_size = sizeof config->job,
        .fewest_ranks = ops[op].kind == BENCH_COLLECTIVE ? 1 : 2,
        .sweeps = true,
        .run_rank = bench_rank,
    };
    GDA_TRY(take_sizes(args, config));
    GDA_TRY(bench_take_count(args, "iters", 1, INT_MAX, &config->iters));
    GDA_TRY(bench_take_count(args, "warmup_iters", 0, INT_MAX, &config->warmup));
    GDA_TRY(bench_take_count(args, "check", 0, INT_MAX, &config->checks));
    GDA_TRY(bench_take_count(args, "cudagraph", 0, INT_MAX, &config->replays));
    GDA_TRY(bench_take_count(args, "average", 0, BENCH_SLOWEST, &config->average));
    GDA_TRY(bench_take_nccl_flags(args, config));
    GDA_TRY(bench_take_layer(args, config));
    /* A barrier has one size, and no output. */
    if (config->op.func == GDA_FUNC_BARRIER) {
        config->checks = 0;
        config->types = 1U << GDA_INT8;
    }
    return bench_take_settings(args, &config->job);
}

static bool next_size(const struct bench_config *config, uint64_t *size)
{
    uint64_t next = *size + config->step;

    if (config->factor > 1 && __builtin_mul_overflow(*size, config->factor, &next))
        return false;
    next += !next;
    if (next > config->last)
        return false;
    *size = next;
    return true;
}

bool bench_sweep_on(const struct bench_config *config, struct bench_sweep *sweep)
{
    if (next_size(config, &sweep->size))
        return true;
    sweep->size = config->first;
    return ++sweep->cycles_done != config->cycles;
}

void bench_choose_sizes(struct bench_config *config)
{
    bool gpu = config->job.memory == GDA_MEMORY_GPU,
         collective = config->op.kind == BENCH_COLLECTIVE;
    uint64_t first = collective ? 1024 : 8, last = (gpu ? 256 : 16) * MIB;

    if (!collective)
        last = config->op.kernel == BENCH_KERNEL_ACCUMULATE ? 8
               : config->op.kernel == BENCH_KERNEL_PACKET   ? 8192
                                                            : 8 * MIB;
    if (!cli_value(config->args, "maxbytes") && !config->has_sizes)
        config->last = last > config->first ? last : config->first;
    if (!cli_value(config->args, "minbytes") && !config->has_sizes)
        config->first = first < config->last ? first : config->last;

    if (config->op.func == GDA_FUNC_BARRIER)
        config->first = config->last = 0;

    uint64_t size = config->first;
    if (config->factor == 1)
        size += (config->last - size) / config->step * config->step;
    while (next_size(config, &size))
        continue;
    config->last = size;
}

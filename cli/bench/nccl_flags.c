/* The flags of nccl-tests that say how a collective is run, and why some values cannot be had. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"

/* Of each of these, only nccl-tests' default, 0, has a meaning here. */
static const struct {
    const char *name, *why;
} unsupported[] = {
    {"cta_policy", "gdactl has none of NCCL's policies. -V sets the number of blocks, and --path "
                   "copy uses the copy engines"},
    {"device_implementation", "the numbers name example kernels in nccl-tests' own source. "
                              "--timing device repeats gdactl's collective inside a kernel"},
    {"memory_report", "it needs a GPU's free memory at each step, which gdactl does not ask its "
                      "runtime for"},
    {"host_rma_implementation", "it builds a collective from NCCL's one-sided calls. 'gdactl bench "
                                "put_signal' times gdactl's"},
    {"tuning",
     "it reports NCCL's choices. --trace FILE has the algorithm of each of gdactl's calls"},
};

static gda_status refuse_unsupported(const struct cli_args *args)
{
    for (size_t i = 0; i < sizeof unsupported / sizeof *unsupported; i++) {
        uint64_t value = 0;
        GDA_TRY(bench_take_count(args, unsupported[i].name, 0, INT_MAX, &value));
        if (value)
            return gda_fail(GDA_ERR_INVALID, "%s can only be 0: %s",
                            bench_flag_name(args, unsupported[i].name), unsupported[i].why);
    }
    return GDA_OK;
}

static gda_status take_switch(const struct cli_args *args, const char *name, bool *on)
{
    uint64_t value = 0;

    GDA_TRY(bench_take_count(args, name, 0, 1, &value));
    *on = value;
    return GDA_OK;
}

/* nccl-tests gives a process -t threads of -g GPUs each, and each GPU is a rank. */
static gda_status take_ranks(const struct cli_args *args, struct bench_config *config)
{
    uint64_t threads = 1, gpus = 0;

    GDA_TRY(bench_take_count(args, "nthreads", 1, GDA_MAX_TEAM, &threads));
    GDA_TRY(bench_take_count(args, "ranks", 1, GDA_MAX_RANKS, &gpus));
    GDA_TRY(bench_take_count(args, "ngpus", 1, GDA_MAX_TEAM, &gpus));
    if (cli_value(args, "ranks") && cli_value(args, "ngpus"))
        return gda_fail(GDA_ERR_INVALID, "--ngpus is another name for --ranks (-g); give one");
    config->ranks = (int)(gpus ? threads * gpus : threads > 1 ? threads : 0);
    config->ranks_per_process = threads > 1 || (gpus > 1 && cli_value(args, "ngpus"));
    return GDA_OK;
}

static gda_status take_root(const struct cli_args *args, struct bench_config *config)
{
    config->all_roots = cli_value_is(args, "root", "all") || cli_value_is(args, "root", "-1");
    return config->all_roots ? GDA_OK
                             : bench_take_count(args, "root", 0, GDA_MAX_RANKS - 1, &config->root);
}

static gda_status take_buffers(const struct cli_args *args, struct bench_config *config)
{
    uint64_t kind = cli_value_is(args, "buffers", "ordinary")     ? BENCH_ORDINARY
                    : cli_value_is(args, "buffers", "registered") ? BENCH_REGISTERED
                                                                  : BENCH_WINDOW;
    uint64_t named = kind;

    GDA_TRY(bench_take_count(args, "local_register", BENCH_ORDINARY, BENCH_WINDOW, &kind));
    if (kind == BENCH_REGISTERED && config->device_timing)
        return gda_fail(GDA_ERR_INVALID, "registered buffers are for the host's calls, and "
                                         "--timing device has one kernel in their place");
    if (cli_value(args, "buffers") && kind != named)
        return gda_fail(GDA_ERR_INVALID, "--local_register (-R) %d contradicts --buffers %s",
                        (int)kind, cli_value(args, "buffers"));
    config->buffers = (enum bench_buffers)kind;
    return GDA_OK;
}

/* The first flag that shapes the host's loop over the calls, or NULL. */
static const char *loop_flag(const struct bench_config *config)
{
    return config->blocking         ? "blocking"
           : config->null_stream    ? "stream_null"
           : config->each_iteration ? "per_iter_timing"
           : config->cpu_time       ? "report_cputime"
                                    : NULL;
}

static gda_status check_combination(const struct cli_args *args, const struct bench_config *config)
{
    const char *loop = loop_flag(config);
    const char *collective = loop                     ? loop
                             : config->aggregated > 1 ? "agg_iters"
                             : config->unalign        ? "unalign"
                                                      : NULL;

    if (collective && config->op.kind != BENCH_COLLECTIVE)
        return gda_fail(GDA_ERR_INVALID, "%s is for collectives, and %s is one-sided",
                        bench_flag_name(args, collective), config->op.name);
    if (loop && config->device_timing)
        return gda_fail(GDA_ERR_INVALID,
                        "%s is about the host's calls, and --timing device has "
                        "one kernel in their place",
                        bench_flag_name(args, loop));
    if (config->replays && (config->blocking || config->null_stream || config->each_iteration))
        return gda_fail(GDA_ERR_INVALID,
                        "%s does not go with -G: a graph can hold no wait of the "
                        "host, and none is captured from the NULL stream",
                        bench_flag_name(args, loop));
    if (config->each_iteration && !config->blocking)
        return gda_fail(GDA_ERR_INVALID,
                        "--per_iter_timing (-I) needs -z 1, 2 or 3: gdactl times with the host's "
                        "clock and no GPU events, so the host must wait for each iteration");
    if (config->skipped && (!config->each_iteration || config->skipped >= config->iters))
        return gda_fail(GDA_ERR_INVALID, "--per_iter_skip (-K) needs -I 1, and must be below -n");
    if (!config->cycles && (config->json || config->output || config->plot))
        return gda_fail(GDA_ERR_INVALID, "--run_cycles (-N) 0 never ends, and JSON and plots are "
                                         "written at the end");
    return GDA_OK;
}

gda_status bench_take_nccl_flags(const struct cli_args *args, struct bench_config *config)
{
    bool parallel; /* gdactl's ranks always set up at the same time */

    config->aggregated = config->cycles = 1;
    GDA_TRY(take_ranks(args, config));
    GDA_TRY(take_root(args, config));
    GDA_TRY(take_buffers(args, config));
    GDA_TRY(bench_take_count(args, "agg_iters", 1, UINT16_MAX, &config->aggregated));
    GDA_TRY(bench_take_count(args, "run_cycles", 0, INT_MAX, &config->cycles));
    GDA_TRY(bench_take_count(args, "blocking", 0, BENCH_WAIT_EACH_ITERATION, &config->blocking));
    GDA_TRY(bench_take_count(args, "unalign", 0, 1 << 20, &config->unalign));
    GDA_TRY(bench_take_count(args, "per_iter_skip", 0, INT_MAX, &config->skipped));
    GDA_TRY(take_switch(args, "parallel_init", &parallel));
    GDA_TRY(take_switch(args, "stream_null", &config->null_stream));
    GDA_TRY(take_switch(args, "report_cputime", &config->cpu_time));
    GDA_TRY(take_switch(args, "report_timestamps", &config->timestamps));
    GDA_TRY(take_switch(args, "per_iter_timing", &config->each_iteration));
    GDA_TRY(refuse_unsupported(args));
    return check_combination(args, config);
}

static const char **value_of(struct cli_args *args, const char *name)
{
    size_t index = 0;

    while (strcmp(args->command->options[index].name, name) != 0)
        index++;
    return &args->values[index];
}

struct cli_args bench_translate_settings(const struct cli_args *given)
{
    struct cli_args args = *given;

    /* To nccl-tests, 0 is no limit. */
    if (cli_value_is(given, "timeout", "0"))
        *value_of(&args, "timeout") = "8760h";
    if (!cli_value(given, "blocks"))
        *value_of(&args, "blocks") = cli_value(given, "device_cta_count");
    return args;
}

void bench_warn_of_nccl_variables(void)
{
    static const char *const names[] = {"NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK",
                                        "NCCL_TESTS_DEVICE", "NCCL_TESTS_MIN_BW"};

    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (getenv(names[i]))
            cli_warn("%s is ignored: gdactl bench reads none of nccl-tests' variables", names[i]);
}

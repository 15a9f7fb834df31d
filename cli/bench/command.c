/* `gdactl bench`: decides who the ranks are, and starts them. */
#include <stdlib.h>
#include <string.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "cli/launch/plan.h"
#include "cli/launch/spawn.h"
#include "ctrl/client/identity.h"
#include "dataplane/base/socket.h"

#define QUEUES "CUDA_DEVICE_MAX_CONNECTIONS"
/* MPS divides this many hardware queues among a GPU's processes, and has no more to give. */
#define MPS_QUEUES 96
#define ONE_RANK_EACH                                                                              \
    "Under a launcher each process is one rank: start one for each GPU, with -g 1 -t 1"

/* Processes on one GPU take turns of milliseconds, unless MPS lets them run together. */
static gda_status must_be_threads(int ranks, int gpus, bool *threads)
{
    for (int gpu = 0; gpu < gpus && gpu + gpus < ranks; gpu++) {
        gda_gpu_info info = {.struct_size = sizeof info};
        GDA_TRY(gda_gpu_query(gpu, &info));
        *threads |= !info.concurrent_processes;
    }
    return GDA_OK;
}

/* Whether bench_as_processes started this one, with the flags that said how many to start. */
static bool is_own_rank(void)
{
    const char *address = getenv("GDA_ADDRESS");

    return address && *address == '@' && !getenv("GDA_JOB");
}

/* Under a launcher, this process is one of the ranks, and starts none. `-g 1` says so, as it does
 * to nccl-tests, and the job's size is taken too. */
static gda_status count_ranks(struct bench_config *config, struct identity *identity)
{
    GDA_TRY(identity_find(&config->job, identity));
    bool own = config->ranks == identity->size && (!config->ranks_per_process || is_own_rank());
    if (identity->launched && config->ranks > 1 && !own)
        return gda_fail(GDA_ERR_INVALID,
                        "--ranks is %d, but this is a rank of a job of %d. " ONE_RANK_EACH,
                        config->ranks, identity->size);
    if (identity->launched)
        config->ranks = identity->size;
    else if (config->ranks > GDA_MAX_TEAM)
        return gda_fail(GDA_ERR_INVALID, "--ranks is %d, and the most on one host is %d",
                        config->ranks, GDA_MAX_TEAM);
    if (config->ranks && config->ranks < config->fewest_ranks)
        return gda_fail(GDA_ERR_INVALID, "%s needs at least 2 ranks%s", config->op.name,
                        identity->launched ? "" : "; raise --ranks");
    if (config->ranks && config->root >= (uint64_t)config->ranks)
        return gda_fail(GDA_ERR_INVALID, "--root (-r) is %d, but there are only %d ranks",
                        (int)config->root, config->ranks);
    return GDA_OK;
}

static bool asks_for_hosts(const struct cli_args *args)
{
    for (const struct cli_option *option = args->command->options; option->name; option++)
        if (flags_place_ranks(option->name) && strcmp(option->name, "ranks") != 0 &&
            cli_value(args, option->name))
            return true;
    return false;
}

static int start_on_hosts(const struct bench_config *config)
{
    const struct cli_command *command = config->args->command;
    struct job_request request = {.name = "bench", .ranks = config->ranks > 1 ? config->ranks : 0};
    struct identity identity;
    struct job_file job = {0};
    struct plan plan;

    if (identity_find(&config->job, &identity) == GDA_OK && identity.launched)
        return cli_error(CLI_USAGE, "this is a rank of a job already, so it takes no hosts");
    if (config->ranks_per_process)
        return cli_error(CLI_USAGE, "with hosts, give --ranks-per-host in place of -t or --ngpus");
    int status = plan_make(config->args, &request, &job, &plan);
    if (status == CLI_OK && job.ranks < config->fewest_ranks)
        status = cli_error(CLI_USAGE, "%s needs at least 2 ranks; add hosts, or slots as in n1:8",
                           config->op.name);
    if (status == CLI_OK)
        status = command->launch ? command->launch(&plan) : launcher_run(&plan, NULL);
    load_free(&job.load);
    return status;
}

bool bench_starts_ranks_here(const struct bench_config *config)
{
    struct identity identity;

    return !asks_for_hosts(config->args) && identity_find(&config->job, &identity) == GDA_OK &&
           !identity.launched;
}

int bench_start(struct bench_config *config)
{
    struct identity identity;
    char address[GDA_UNIX_ADDRESS];
    bool threads = false, joined;

    if (asks_for_hosts(config->args))
        return start_on_hosts(config);
    if (count_ranks(config, &identity) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    /* Ranks that are threads each need a hardware queue, and CUDA reads this as it starts. */
    bool chooses_queues = !identity.launched && !getenv(QUEUES);
    if (chooses_queues)
        setenv_number(QUEUES, 32);
    int gpus = config->job.memory == GDA_MEMORY_HOST ? 0 : gda_gpu_count();
    /* To pairs, a host of a job that has lost its GPUs is one more finding. */
    if (config->job.memory == GDA_MEMORY_GPU && !gpus && (config->sweeps || !identity.launched))
        return cli_error(CLI_FAILED, "%s; try --memory host", gda_last_error());
    if (config->job.memory == GDA_MEMORY_AUTO)
        config->job.memory = gpus ? GDA_MEMORY_GPU : GDA_MEMORY_HOST;
    if (config->sweeps)
        bench_choose_sizes(config);

    if (config->replays &&
        (!gpus || config->device_timing || config->op.kind != BENCH_COLLECTIVE)) {
        config->graphs_ignored = true;
        config->replays = 0;
    }
    if (identity.launched) {
        if (config->run_rank(config, &config->job, &joined) != GDA_OK)
            return cli_error(CLI_FAILED, "%s", gda_last_error());
        return CLI_OK;
    }
    if (!config->ranks)
        config->ranks = gpus > 2 ? gpus : 2;
    if (must_be_threads(config->ranks, gpus, &threads) != GDA_OK ||
        gda_unix_fresh_address(address) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    if (chooses_queues && !threads && gpus) {
        int share = MPS_QUEUES / ((config->ranks + gpus - 1) / gpus);
        setenv_number(QUEUES, share < 1 ? 1 : share < 8 ? share : 8);
    }
    return threads ? bench_as_threads(config, address) : bench_as_processes(config, address);
}

static int run(const struct cli_args *given)
{
    struct cli_args args = bench_translate_settings(given);
    struct bench_config config;

    if (bench_configure(&args, &config) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    return bench_start(&config);
}

static const char *check(const struct cli_args *given)
{
    struct cli_args args = bench_translate_settings(given);
    struct bench_config config;

    return bench_configure(&args, &config) == GDA_OK ? NULL : gda_last_error();
}

const struct cli_command cli_bench = {
    .name = "bench",
    .summary = "Time and check an operation between ranks",
    .details =
        "Sizes are one rank's larger buffer. One-sided operations run between ranks 0 and 1,\n"
        "2 and 3, and so on. The exit status is 1 if any result is wrong.",
    .options = bench_options,
    .operands = {.usage = "OP", .min = 1, .max = 1, .choices = bench_op_names},
    .run = run,
    .check = check,
};

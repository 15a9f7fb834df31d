/* `gdactl bench`: decides who the ranks are, and starts them. */
#include <stdlib.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "cli/launch/spawn.h"
#include "ctrl/client/identity.h"
#include "dataplane/base/socket.h"

#define QUEUES "CUDA_DEVICE_MAX_CONNECTIONS"
/* MPS divides this many hardware queues among a GPU's processes, and has no more to give. */
#define MPS_QUEUES 96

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

/* Under a launcher, this process is one of the ranks, and starts none. */
static gda_status count_ranks(struct bench_config *config, struct identity *identity)
{
    GDA_TRY(identity_find(&config->job, identity));
    if (identity->launched && config->ranks && config->ranks != identity->size)
        return gda_fail(GDA_ERR_INVALID, "--ranks is %d, but this is a rank of a job of %d",
                        config->ranks, identity->size);
    if (identity->launched)
        config->ranks = identity->size;
    if (config->op.kind != BENCH_COLLECTIVE && config->ranks == 1)
        return gda_fail(GDA_ERR_INVALID, "%s needs at least 2 ranks", config->op.name);
    return GDA_OK;
}

int bench_start(struct bench_config *config)
{
    struct identity identity;
    char address[GDA_UNIX_ADDRESS];
    bool threads = false, joined;

    if (count_ranks(config, &identity) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    /* Ranks that are threads each need a hardware queue, and CUDA reads this as it starts. */
    bool chooses_queues = !identity.launched && !getenv(QUEUES);
    if (chooses_queues)
        setenv_number(QUEUES, 32);
    int gpus = config->job.memory == GDA_MEMORY_HOST ? 0 : gda_gpu_count();
    if (config->job.memory == GDA_MEMORY_GPU && !gpus)
        return cli_error(CLI_FAILED, "%s; try --memory host", gda_last_error());
    config->job.memory = gpus ? GDA_MEMORY_GPU : GDA_MEMORY_HOST;
    if (!config->sweep)
        bench_choose_sizes(config);

    if (config->replays &&
        (!gpus || config->device_timing || config->op.kind != BENCH_COLLECTIVE)) {
        config->graphs_ignored = true;
        config->replays = 0;
    }
    if (identity.launched) {
        if (bench_rank(config, &config->job, &joined) != GDA_OK)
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

static int run(const struct cli_args *args)
{
    struct bench_config config;

    if (bench_configure(args, &config) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    return bench_start(&config);
}

static const char *check(const struct cli_args *args)
{
    struct bench_config config;

    return bench_configure(args, &config) == GDA_OK ? NULL : gda_last_error();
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

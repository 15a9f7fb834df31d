/* One rank's run, from joining to leaving. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "dataplane/base/system.h"

static gda_status gather_devices(struct bench_run *run)
{
    struct bench_device own = {
        .pid = getpid(), .gpu = gda_comm_gpu(run->comm), .info.struct_size = sizeof own.info};

    own.lowest_on_host = run->shape.lowest_on_host;
    gethostname(own.host, sizeof own.host - 1);
    snprintf(own.nics, sizeof own.nics, "%s", gda_comm_nics(run->comm));
    for (int peer = 0; peer < run->ranks; peer++)
        if (peer != run->rank || run->ranks == 1)
            own.paths |= gda_comm_path(run->comm, peer);
    for (unsigned i = 0; i < BENCH_BETTER_PATHS; i++)
        snprintf(own.passed_over[i], sizeof own.passed_over[i], "%s",
                 gda_comm_passed_over(run->comm, (gda_path)(1U << i)));
    if (own.gpu >= 0)
        GDA_TRY(gda_gpu_query(own.gpu, &own.info));
    run->devices = calloc((size_t)run->ranks, sizeof own);
    run->timings = calloc((size_t)run->ranks, sizeof *run->timings);
    run->spans = calloc((size_t)run->ranks, sizeof *run->spans);
    if (!run->devices || !run->timings || !run->spans)
        return gda_out_of_memory();
    return gda_comm_share(run->comm, &own, sizeof own, run->devices);
}

static void warn_of_tcp(const struct bench_run *run)
{
    for (int rank = 0; rank < run->ranks; rank++) {
        const struct bench_device *device = &run->devices[rank];
        const char *why = device->passed_over[__builtin_ctz(GDA_PATH_VERBS)];
        /* Only an RDMA NIC is named with its port. */
        if (device->paths & GDA_PATH_TCP && strchr(device->nics, ':')) {
            cli_warn("rank %d has RDMA NICs (%s), but took tcp%s%s", rank, device->nics,
                     *why ? "; verbs: " : "", why);
            return;
        }
    }
}

/* Each rank's allocation could succeed alone, while together they trigger the OOM killer. */
static gda_status check_memory(struct bench_run *run, uint64_t bytes)
{
    uint64_t available = gda_available_memory(), needed = bytes * (uint64_t)run->ranks;

    if (run->rank == 0 && gda_comm_gpu(run->comm) < 0 && needed > available)
        return gda_fail(GDA_ERR_NO_MEMORY,
                        "%d ranks need %" PRIu64 " MiB of host memory, and %" PRIu64
                        " MiB are available; lower -e or --ranks",
                        run->ranks, needed >> 20, available >> 20);
    return gda_comm_share(run->comm, NULL, 0, NULL);
}

gda_status bench_open_window(struct bench_run *run, uint64_t bytes)
{
    bool adds = run->config->op.kernel == BENCH_KERNEL_ACCUMULATE;
    gda_window_options options = {sizeof options, .bytes = BENCH_RESULTS_BYTES + bytes,
                                  .flags = adds ? GDA_WINDOW_ACCUMULATE : 0};

    GDA_TRY(gda_window_create(run->comm, &options, &run->window));
    run->results = gda_window_base(run->window);
    run->data = (char *)run->results + BENCH_RESULTS_BYTES;
    return GDA_OK;
}

static gda_status sweep(struct bench_run *run)
{
    const struct bench_config *config = run->config;
    bool collective = config->op.kind == BENCH_COLLECTIVE;
    bool tokens = bench_has_tokens(config);
    uint64_t bytes = (tokens       ? bench_layer_bytes
                      : collective ? bench_collective_bytes
                                   : bench_one_sided_bytes)(run);

    GDA_TRY(bench_report_open(run));
    GDA_TRY(bench_open_device(run));
    GDA_TRY(gather_devices(run));
    if (run->rank == 0 && config->graphs_ignored)
        cli_warn("-G is ignored: graphs are for collectives on a GPU, under --timing host");
    if (run->rank == 0) {
        warn_of_tcp(run);
        bench_warn_of_nccl_variables();
    }
    GDA_TRY(check_memory(run, BENCH_RESULTS_BYTES + bytes));
    GDA_TRY(bench_measure_copy(run));
    GDA_TRY(bench_open_window(
        run, tokens || (collective && config->buffers != BENCH_WINDOW) ? 0 : bytes));
    bench_report_header(run);
    return (tokens ? bench_layers : collective ? bench_collective : bench_one_sided)(run);
}

static void note_cause(gda_comm *comm, char why[GDA_ERROR_TEXT])
{
    snprintf(why, GDA_ERROR_TEXT, "%s", gda_last_error());
    /* "Rank 2 has left" says less than what rank 2 said as it left. */
    if (gda_comm_status(comm) != GDA_OK)
        snprintf(why, GDA_ERROR_TEXT, "%s", gda_last_error());
}

gda_status bench_rank(const struct bench_config *config, const gda_job_options *job, bool *joined)
{
    struct bench_run run = {.config = config};
    char why[GDA_ERROR_TEXT];

    GDA_TRY(gda_job_join(job, &run.comm));
    *joined = true;
    run.rank = gda_comm_rank(run.comm);
    run.ranks = gda_comm_size(run.comm);

    gda_status status = sweep(&run);
    if (status != GDA_OK)
        note_cause(run.comm, why);
    gda_status written = bench_report_close(&run, status == GDA_OK ? NULL : why);
    /* The others wait for rank 0's report, so that they can all say why it failed. */
    if (status == GDA_OK) {
        status = written == GDA_OK ? gda_comm_share(run.comm, NULL, 0, NULL) : written;
        note_cause(run.comm, why);
    }
    if (status != GDA_OK)
        gda_comm_abort(run.comm, why);

    if (run.stream)
        run.runtime.stream_close(run.stream);
    gda_status left = gda_job_leave(run.comm);
    free(run.devices);
    free(run.timings);
    free(run.spans);
    if (status != GDA_OK)
        return gda_fail(status, "%s", why);
    if (run.wrong)
        return gda_fail(GDA_ERR_MISMATCH, "wrong elements: %" PRIu64, run.wrong);
    return left;
}

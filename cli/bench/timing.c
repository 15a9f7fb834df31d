/* Synchronizes the ranks, combines their times, and measures the copy rate. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/bench.h"
#include "cli/bench/pattern.h"

#define COPY_TRIALS 5

gda_status bench_barrier(struct bench_run *run)
{
    /* First on the hosts, so that no kernel spins while a peer is in a call that it blocks. */
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    /* The second barrier is left by ranks that have all been running for a while. */
    for (int i = 0; i < 2; i++)
        GDA_TRY(bench_run_kernel(run, BENCH_KERNEL_BARRIER, 1, run->shape.lanes, &run->handle));
    return GDA_OK;
}

gda_status bench_kernel_time(struct bench_run *run, unsigned blocks, uint64_t *nanoseconds)
{
    uint64_t stamps[GDA_BARRIERS][2], start = UINT64_MAX, end = 0;

    GDA_TRY(gda_private_copy(run->comm, stamps, run->results->stamps, sizeof stamps));
    for (unsigned block = 0; block < blocks; block++) {
        start = stamps[block][0] < start ? stamps[block][0] : start;
        end = stamps[block][1] > end ? stamps[block][1] : end;
    }
    *nanoseconds = end - start;
    return GDA_OK;
}

gda_status bench_combine(struct bench_run *run, struct bench_timing *timing)
{
    struct bench_timing *all = run->timings;
    int timed = 1;

    GDA_TRY(gda_comm_share(run->comm, timing, sizeof *timing, all));
    *timing = all[0];
    for (int rank = 1; rank < run->ranks; rank++) {
        double micros = all[rank].micros;
        timing->wrong += all[rank].wrong;
        if (micros < 0)
            continue;
        if (run->config->average == BENCH_MEAN)
            timing->micros += (micros - timing->micros) / ++timed;
        else if (run->config->average != BENCH_RANK_ZERO &&
                 (micros < timing->micros) == (run->config->average == BENCH_FASTEST))
            timing->micros = micros;
    }
    run->wrong += timing->wrong;
    return GDA_OK;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Percentiles are by nearest rank. */
static struct bench_spread spread_of(double *micros, size_t count)
{
    double mean = 0, variance = 0;

    qsort(micros, count, sizeof *micros, by_value);
    for (size_t i = 0; i < count; i++)
        mean += micros[i] / (double)count;
    for (size_t i = 0; i < count; i++)
        variance += (micros[i] - mean) * (micros[i] - mean) / (double)count;
    return (struct bench_spread){micros[0],
                                 micros[count - 1],
                                 mean,
                                 micros[count / 2],
                                 micros[(95 * count - 1) / 100],
                                 micros[(99 * count - 1) / 100],
                                 sqrt(variance)};
}

gda_status bench_find_spread(struct bench_run *run, const double *micros,
                             struct bench_spread *spread)
{
    size_t count = run->config->iters - run->config->skipped;
    double *all = calloc((size_t)run->ranks * count, sizeof *all);

    if (!all)
        return gda_out_of_memory();
    gda_status status =
        gda_comm_share(run->comm, micros + run->config->skipped, count * sizeof *all, all);
    for (size_t i = count; i < (size_t)run->ranks * count; i++)
        all[i % count] = fmax(all[i % count], all[i]);
    *spread = spread_of(all, count);
    free(all);
    return status;
}

/* A GPU is measured once, by its first rank. On the host, every rank that will work copies. */
static bool copies(const struct bench_run *run)
{
    const struct bench_device *own = &run->devices[run->rank];

    if (own->gpu < 0)
        return run->config->op.kind == BENCH_COLLECTIVE || bench_leads(run);
    for (const struct bench_device *other = run->devices; other < own; other++)
        if (memcmp(other->info.uuid, own->info.uuid, sizeof own->info.uuid) == 0)
            return false;
    return true;
}

/* From the first one's start to the last one's end. Only one host's clocks can be compared. */
static double copiers_per_nanosecond(const struct bench_run *run, int host)
{
    uint64_t start = UINT64_MAX, end = 0, copiers = 0;

    for (int rank = host; rank < run->ranks; rank++) {
        const uint64_t *span = run->spans[rank];
        if (!span[1] || run->devices[rank].lowest_on_host != host)
            continue;
        start = span[0] < start ? span[0] : start;
        end = span[1] > end ? span[1] : end;
        copiers++;
    }
    return copiers ? (double)copiers / (double)(end - start) : 0;
}

/* The rate of all that copy. */
static gda_status copy_once(struct bench_run *run, char *base, uint64_t apart, double *rate)
{
    /* Enough that the ranks' staggered start is lost in the total. */
    uint64_t bytes = run->copy_bytes, total = bytes < 256 << 10 ? 16 << 20 : 128 << 20;
    uint64_t repeats = gda_comm_gpu(run->comm) < 0 ? total / (bytes > 1024 ? bytes : 1024) + 1 : 9;
    uint64_t span[2] = {0, 0}, (*all)[2] = run->spans;

    GDA_TRY(bench_barrier(run));
    if (base) {
        span[0] = gda_now();
        for (uint64_t i = 0; i < repeats; i++)
            GDA_TRY(run->runtime.stream_copy(base + apart, base, bytes, run->stream));
        GDA_TRY(gda_comm_sync(run->comm, run->stream));
        span[1] = gda_now();
    }
    GDA_TRY(gda_comm_share(run->comm, span, sizeof span, all));
    *rate = 0;
    for (int host = 0; host < run->ranks; host++)
        if (run->devices[host].lowest_on_host == host)
            *rate += 2e9 * (double)(repeats * bytes) * copiers_per_nanosecond(run, host);
    return GDA_OK;
}

/* A GPU's limit is its memory's. A CPU's depends on which cache the largest size fits in. */
gda_status bench_measure_copy(struct bench_run *run)
{
    uint64_t most = UINT64_C(1) << 30, wanted = run->config->last;
    struct gda_block block = {0};
    double rates[COPY_TRIALS];
    gda_status status = GDA_OK;

    if (run->devices[0].gpu >= 0)
        wanted = run->devices[0].info.memory_bytes / 16;
    else
        most /= 4;
    run->copy_bytes = wanted < 8 ? 8 : wanted < most ? wanted : most;
    uint64_t apart = bench_pages(run->copy_bytes);
    if (copies(run)) {
        struct pattern pattern;
        pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, run->rank, run->copy_bytes);
        GDA_TRY(run->runtime.alloc(2 * apart, &block));
        status = pattern_fill(run->comm, &pattern, block.base);
    }
    for (int trial = 0; status == GDA_OK && trial < COPY_TRIALS; trial++)
        status = copy_once(run, block.base, apart, &rates[trial]);
    if (block.base)
        run->runtime.free(&block);
    GDA_TRY(status);
    qsort(rates, COPY_TRIALS, sizeof *rates, by_value);
    run->copy_rate = rates[COPY_TRIALS / 2];
    return GDA_OK;
}

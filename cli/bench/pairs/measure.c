/* Tests one pair: connects it, times it in both directions, and checks what arrived. */
#include <ctype.h>
#include <string.h>
#include <sys/param.h>

#include "cli/bench/pairs/pairs.h"
#include "cli/bench/pattern.h"
#include "ctrl/files/text.h"

#define LATENCY_TRIALS 3
#define ROUND_TRIPS 8
/* A link's trials grow from this size, so that a very slow link is not taken for a dead one. */
#define FIRST_BYTES (UINT64_C(64) << 10)
#define GROWTH 4

/* How long a link may leave a call unanswered. The longest outlasts tcp's wait for the first of a
 * host's addresses. */
static uint64_t time_limit(const struct pairs_tester *tester)
{
    static const uint64_t limits[] = {[PAIRS_USUAL] = 2 * GDA_SECOND,
                                      [PAIRS_HASTY] = GDA_SECOND / 4,
                                      [PAIRS_PATIENT] = 5 * GDA_SECOND};
    const struct bench_config *config = tester->run.config;

    /* Longer trials get 2 ns more for each byte. */
    return MIN(tester->timeout, limits[tester->order.patience] + 2 * config->last * config->iters);
}

static gda_status find_devices(struct pairs_tester *tester, const gda_job_options *job)
{
    GDA_TRY(gda_job_join(job, &tester->run.comm));
    int gpu = gda_comm_gpu(tester->run.comm);

    snprintf(tester->nics, sizeof tester->nics, "%s", gda_comm_nics(tester->run.comm));
    tester->options = (gda_comm_options){sizeof tester->options, .size = 2};
    settings_to_comm_options(job, &tester->options);
    tester->options.nics = tester->nics;
    tester->options.gpu = MAX(gpu, 0);
    return bench_open_device(&tester->run);
}

void tester_open(struct pairs_tester *tester, const gda_job_options *job, int local_rank,
                 struct pairs_identity *own)
{
    /* A job of this rank alone is placed as the rank would be in any job. */
    gda_job_options alone = *job;

    alone.rank = 0;
    alone.size = 1;
    alone.local_rank = local_rank;
    tester->rank = own->rank;
    tester->timeout = job->timeout;
    if (find_devices(tester, &alone) != GDA_OK)
        text_append(own->error, sizeof own->error, "%s", gda_last_error());
    own->gpu = tester->run.comm ? gda_comm_gpu(tester->run.comm) : -1;
    text_append(own->nics, sizeof own->nics, "%s", tester->nics);
    gda_job_leave(tester->run.comm);
    tester->run.comm = NULL;
}

void tester_close(struct pairs_tester *tester)
{
    if (tester->run.stream)
        tester->run.runtime.stream_close(tester->run.stream);
}

/* The short time limit is for the link, and not for a peer that is slow to set up. */
static gda_status gather_in_pair(void *context, const void *mine, void *all, size_t bytes,
                                 uint64_t timeout)
{
    const struct pairs_tester *tester = context;

    (void)timeout;
    if (!tester->exchange.context)
        return gda_fail(GDA_ERR_ABORTED, "the test has ended");
    return tester->exchange.all_gather(tester->exchange.context, mine, all, bytes, tester->timeout);
}

static void close_exchange(struct pairs_tester *tester)
{
    if (tester->exchange.context)
        tester->exchange.release(tester->exchange.context);
    tester->exchange.context = NULL;
}

/* The library's messages number the two ranks 0 and 1. */
static void copy_with_job_ranks(const struct pairs_tester *tester, const char *text)
{
    int ranks[] = {MIN(tester->rank, tester->order.peer), MAX(tester->rank, tester->order.peer)};
    char *error = tester->sample->error;

    /* Some name the failing rank twice. */
    if (text_starts(text, "rank 0: rank 0 ") || text_starts(text, "rank 1: rank 1 "))
        text += strlen("rank 0: ");
    for (const char *word; (word = strstr(text, "rank "));) {
        const char *number = word + strlen("rank ");
        bool ours = (*number == '0' || *number == '1') && !isdigit((unsigned char)number[1]);

        text_append(error, PAIRS_WHY, "%.*s", (int)(number - text), text);
        if (ours)
            text_append(error, PAIRS_WHY, "%d", ranks[*number - '0']);
        text = number + ours;
    }
    text_append(error, PAIRS_WHY, "%s", text);
}

/* Ends the peer's waits too, wherever it is. */
static void note_status(struct pairs_tester *tester, gda_status status)
{
    if (status == GDA_OK)
        return;
    tester->sample->status = status;
    copy_with_job_ranks(tester, gda_last_error());
    gda_comm_abort(tester->run.comm, NULL);
    close_exchange(tester);
}

static gda_status connect_pair(struct pairs_tester *tester)
{
    struct bench_run *run = &tester->run;
    gda_exchange exchange = {sizeof exchange, tester, .all_gather = gather_in_pair};
    gda_comm_options options = tester->options;
    struct pattern pattern;

    options.rank = run->rank = tester->rank > tester->order.peer;
    options.exchange = &exchange;
    options.timeout = time_limit(tester);
    run->ranks = 2;
    GDA_TRY(gda_comm_create(&options, &run->comm));
    GDA_TRY(bench_open_window(run, bench_one_sided_bytes(run)));
    GDA_TRY(bench_open_device(run));
    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, tester->rank, run->config->last);
    return pattern_fill(run->comm, &pattern, run->data);
}

void tester_connect(struct pairs_tester *tester, struct pairs_order order, gda_exchange exchange,
                    struct pairs_sample *sample)
{
    tester->order = order;
    tester->exchange = exchange;
    tester->sample = sample;
    note_status(tester, connect_pair(tester));
}

static gda_status time_kernel(struct bench_run *run, struct bench_one_sided_args args,
                              unsigned blocks, unsigned lanes, uint64_t *nanoseconds)
{
    uint64_t status = GDA_OK;

    args.peer = !run->rank;
    GDA_TRY(bench_run_one_sided(run, args, blocks, lanes, nanoseconds, &status));
    if (status != GDA_OK)
        return gda_fail((gda_status)status, "put from rank %d to rank %d: %s", run->rank, args.peer,
                        gda_status_name((gda_status)status));
    return GDA_OK;
}

/* Half a round trip of 8 bytes with a signal. It comes first, while the two ranks' counts of their
 * iterations agree. */
static gda_status measure_latency(const struct pairs_tester *tester)
{
    struct bench_config config = *tester->run.config;
    struct bench_run run = tester->run;
    struct bench_one_sided_args args = {
        .leads = run.rank == 0, .bytes = 8, .iterations = {.skip = 1, .count = ROUND_TRIPS}};
    uint64_t best = UINT64_MAX, nanoseconds;

    config.op.kernel = BENCH_KERNEL_PUT_SIGNAL;
    config.device_timing = true;
    run.config = &config;
    for (int trial = 0; trial < LATENCY_TRIALS; trial++) {
        GDA_TRY(time_kernel(&run, args, 1, 1, &nanoseconds));
        best = MIN(best, nanoseconds);
    }
    tester->sample->latency = (float)best / 1e3F / (2 * ROUND_TRIPS);
    return GDA_OK;
}

/* Enough to use every channel, and with them every NIC. */
static unsigned blocks_for_puts(const struct bench_run *run, uint64_t bytes)
{
    unsigned blocks = gda_private_blocks(run->comm, bytes);

    if (blocks < run->handle.channels && gda_comm_gpu(run->comm) >= 0)
        return MIN(run->handle.channels, run->shape.blocks);
    return blocks;
}

/* `*size` gets the size of the puts, which is the one asked for unless the link is very slow. Such
 * a link also gets fewer trials. */
static gda_status measure_bandwidth(struct pairs_tester *tester, uint64_t *size)
{
    struct bench_run *run = &tester->run;
    uint64_t whole = run->config->last * run->config->iters, bytes = MIN(FIRST_BYTES, whole);
    uint64_t long_enough = time_limit(tester) / GROWTH / 4, spent = 0, nanoseconds;

    for (int trials = 0; trials < tester->order.trials;) {
        *size = MIN(bytes, run->config->last);
        struct bench_one_sided_args args = {
            .leads = true, .bytes = *size, .iterations.count = bytes / *size};
        GDA_TRY(
            time_kernel(run, args, blocks_for_puts(run, *size), run->shape.lanes, &nanoseconds));
        if (bytes < whole && nanoseconds < long_enough) {
            bytes = MIN(GROWTH * bytes, whole);
            continue;
        }
        float bandwidth = (float)(*size * args.iterations.count) / (float)nanoseconds;
        tester->sample->bandwidth = MAX(bandwidth, tester->sample->bandwidth);
        spent += nanoseconds;
        if (++trials >= 2 && spent > 2 * long_enough)
            break;
    }
    return GDA_OK;
}

static gda_status measure_pair(struct pairs_tester *tester)
{
    struct bench_run *run = &tester->run;
    uint64_t size = 0, sizes[2];
    struct pattern pattern;

    if (tester->order.times_latency)
        GDA_TRY(measure_latency(tester));
    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, tester->order.peer, run->config->last);
    GDA_TRY(pattern_poison(run->comm, &pattern, bench_target(run)));
    for (int sender = 0; sender < 2; sender++) {
        GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
        if (sender == run->rank)
            GDA_TRY(measure_bandwidth(tester, &size));
    }
    tester->sample->path = gda_comm_path(run->comm, !run->rank);
    GDA_TRY(gda_comm_share(run->comm, &size, sizeof size, sizes));
    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, 0, tester->order.peer, sizes[!run->rank]);
    return pattern_check(run->comm, &pattern, bench_target(run), &tester->sample->wrong);
}

void tester_measure(struct pairs_tester *tester)
{
    if (tester->exchange.context)
        note_status(tester, measure_pair(tester));
}

void tester_disconnect(struct pairs_tester *tester)
{
    gda_comm_destroy(tester->run.comm);
    tester->run.comm = NULL;
    close_exchange(tester);
}

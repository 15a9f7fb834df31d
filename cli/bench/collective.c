/* Times and checks the collectives, the way nccl-tests does. */
#include <stdlib.h>

#include "cli/bench/bench.h"
#include "cli/bench/layer.h"
#include "cli/bench/pattern.h"
#include "cli/bench/workload.h"

struct trial {
    struct bench_run *run;
    struct bench_row *row;
    struct workload work; /* with the buffers at their start, and apart */
    gda_op op;
    bool in_place;
    void *stream;              /* of the calls */
    struct bench_calls *calls; /* if not NULL, these take the place of `work` */
};

/* How the host makes a series of calls, and what it has taken. */
struct host_loop {
    uint64_t iterations, calls; /* in each iteration */
    uint64_t replays;
    double *each; /* if not NULL, gets each iteration's microseconds for a call */
    uint64_t nanoseconds, enqueuing; /* in all, and until the last call had been made */
    uint64_t untimed;
};

static uint64_t room_for(const struct bench_run *run, enum gda_func slicer)
{
    const struct bench_config *config = run->config;
    return bench_pages(config->last / (uint64_t)(config->op.func == slicer ? run->ranks : 1) +
                       config->unalign * sizeof(uint64_t));
}

static uint64_t room_for_parts(const struct bench_run *run)
{
    return bench_pages(2 * (uint64_t)run->ranks * sizeof(uint64_t));
}

uint64_t bench_collective_bytes(const struct bench_run *run)
{
    return room_for_parts(run) + room_for(run, GDA_FUNC_ALL_GATHER) +
           room_for(run, GDA_FUNC_REDUCE_SCATTER);
}

/* Each iteration moves on through the buffers, for as far as the largest size leaves room. */
static struct workload work_of(const struct trial *trial, uint64_t iteration)
{
    struct workload work = trial->work;

    if (trial->calls)
        return work;
    uint64_t size = trial->row->size, part = work.count * reference_size(work.type);
    /* Only a size that is itself a multiple of 16 would keep the buffers aligned. */
    uint64_t step = (size + 15) / 16 * 16, slots = size ? trial->run->config->last / step : 0;
    uint64_t slot = slots > 1 ? iteration % slots : 0;
    uint64_t unalign = trial->run->config->unalign * reference_size(work.type);

    work.send += unalign + slot * (work.func == GDA_FUNC_ALL_GATHER ? part : step);
    work.recv += unalign + slot * (work.func == GDA_FUNC_REDUCE_SCATTER ? part : step);
    if (trial->in_place)
        workload_in_place(&work, trial->run->comm,
                          work.func == GDA_FUNC_ALL_GATHER ? work.recv : work.send);
    return work;
}

static gda_status make_call(const struct trial *trial, uint64_t number)
{
    struct bench_run *run = trial->run;
    struct workload work = work_of(trial, number);
    uint64_t blocking = run->config->blocking;

    GDA_TRY(trial->calls ? trial->calls->launch(trial->calls, trial->stream)
                         : workload_launch(run->comm, &work, trial->op, trial->stream));
    if (blocking == BENCH_WAIT_AND_BARRIER || blocking == BENCH_WAIT_EACH_CALL)
        GDA_TRY(gda_comm_sync(run->comm, trial->stream));
    return blocking == BENCH_WAIT_AND_BARRIER ? gda_comm_share(run->comm, NULL, 0, NULL) : GDA_OK;
}

static gda_status enqueue(const struct trial *trial, struct host_loop *loop)
{
    struct bench_run *run = trial->run;
    bool waits = run->config->blocking == BENCH_WAIT_EACH_ITERATION;

    for (uint64_t i = 0; i < loop->iterations; i++) {
        uint64_t start = loop->each ? gda_now() : 0;
        for (uint64_t call = 0; call < loop->calls; call++)
            GDA_TRY(make_call(trial, i * loop->calls + call));
        if (waits)
            GDA_TRY(gda_comm_sync(run->comm, trial->stream));
        if (loop->each)
            loop->each[i] = (double)(gda_now() - start) / 1e3 / (double)loop->calls;
        if (!waits)
            continue;
        start = gda_now();
        GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
        loop->untimed += gda_now() - start;
    }
    return GDA_OK;
}

static gda_status capture(const struct trial *trial, struct host_loop *loop, void **graph)
{
    GDA_TRY(gda_comm_share(trial->run->comm, NULL, 0, NULL));
    GDA_TRY(trial->run->runtime.graph_begin(trial->stream));
    gda_status status = enqueue(trial, loop);
    gda_status ended = trial->run->runtime.graph_end(trial->stream, graph);
    return status == GDA_OK ? ended : status;
}

/* Runs the iterations from the host, as launches or `replays` times as a graph. */
static gda_status time_on_host(const struct trial *trial, struct host_loop *loop)
{
    struct bench_run *run = trial->run;
    void *graph = NULL;
    gda_status status = loop->replays ? capture(trial, loop, &graph) : GDA_OK;

    if (status == GDA_OK)
        status = bench_barrier(run);
    uint64_t start = gda_now();
    if (status == GDA_OK && !loop->replays)
        status = enqueue(trial, loop);
    for (uint64_t i = 0; status == GDA_OK && i < loop->replays; i++)
        status = run->runtime.graph_launch(graph, trial->stream);
    loop->enqueuing = gda_now() - start - loop->untimed;
    if (status == GDA_OK)
        status = gda_comm_sync(run->comm, trial->stream);
    loop->nanoseconds = gda_now() - start - loop->untimed;
    if (status == GDA_OK && graph)
        status = gda_comm_share(run->comm, NULL, 0, NULL);
    if (graph)
        run->runtime.graph_free(graph);
    return status;
}

/* The kernel that repeats what the library would launch once. */
static enum bench_kernel repeating_kernel(struct gda_launch *launch)
{
    struct gda_common *common = &launch->args.large.common;
    enum bench_kernel kernel;

    switch (launch->kernel) {
    case GDA_KERNEL_SEND_RECV_PACKETS:
    case GDA_KERNEL_SEND_RECV: return BENCH_KERNEL_SEND_RECV;
    case GDA_KERNEL_PACKETS: return BENCH_KERNEL_PACKETS;
    case GDA_KERNEL_HIERARCHICAL: return BENCH_KERNEL_HIERARCHICAL;
    case GDA_KERNEL_PAIRWISE: return BENCH_KERNEL_PAIRWISE;
    case GDA_KERNEL_SHORT:
        kernel = BENCH_KERNEL_SHORT;
        common = &launch->args.short_call.common;
        break;
    case GDA_KERNEL_TWO_SHOT: kernel = BENCH_KERNEL_TWO_SHOT; break;
    case GDA_KERNEL_ALL_TO_ALL: kernel = BENCH_KERNEL_ALL_TO_ALL; break;
    default: return BENCH_KERNEL_ONE_SHOT;
    }
    /* No kernel ends between two iterations, so each needs its own release. */
    common->skips_release = false;
    return kernel;
}

static gda_status time_on_device(const struct trial *trial, uint64_t skip, uint64_t iterations,
                                 uint64_t *nanoseconds)
{
    struct bench_run *run = trial->run;
    struct workload work = work_of(trial, 0);
    struct bench_collective_args args = {.iterations = {skip, iterations, run->results->stamps}};

    GDA_TRY(workload_plan(run->comm, &work, trial->op, run->stream, &args.launch));
    trial->row->blocks = args.launch.blocks;
    GDA_TRY(bench_barrier(run));
    GDA_TRY(bench_run_kernel(run, repeating_kernel(&args.launch), args.launch.blocks,
                             args.launch.lanes, &args));
    return bench_kernel_time(run, trial->row->blocks, nanoseconds);
}

/* One call on fresh inputs, launched the way the timed ones were. */
static gda_status check(struct trial trial, uint64_t *wrong)
{
    struct bench_run *run = trial.run;
    uint64_t unused;

    trial.work.seed = ++run->seed;
    struct workload work = work_of(&trial, 0);
    GDA_TRY(trial.calls ? trial.calls->fill(trial.calls, run->seed)
                        : workload_fill(run->comm, &work));
    /* Out of place, a second iteration inside the kernel must give the same result. */
    GDA_TRY(
        run->config->device_timing
            ? time_on_device(&trial, !trial.in_place, 1, &unused)
            : time_on_host(&trial, &(struct host_loop){1, 1, .replays = run->config->replays > 0}));
    return trial.calls ? layer_check(run->comm, trial.calls->memory, wrong)
                       : workload_check(run->comm, &work, wrong);
}

static gda_status time_row_on_host(const struct trial *trial, uint64_t *nanoseconds)
{
    const struct bench_config *config = trial->run->config;
    struct host_loop loop = {config->iters, config->aggregated, .replays = config->replays};
    struct bench_row *row = trial->row;

    GDA_TRY(time_on_host(trial, &(struct host_loop){config->warmup, .calls = 1}));
    loop.each = config->each_iteration ? calloc(config->iters, sizeof *loop.each) : NULL;
    if (config->each_iteration && !loop.each)
        return gda_out_of_memory();
    gda_status status = time_on_host(trial, &loop);
    if (status == GDA_OK && loop.each)
        status = bench_find_spread(trial->run, loop.each, &row->spreads[trial->in_place]);
    free(loop.each);
    row->cpu_micros[trial->in_place] = (double)loop.enqueuing / 1e3 / (double)row->iters;
    *nanoseconds = loop.nanoseconds;
    return status;
}

static gda_status measure(const struct trial *trial, struct bench_timing *timing)
{
    const struct bench_config *config = trial->run->config;
    uint64_t nanoseconds = 0;

    GDA_TRY(config->device_timing
                ? time_on_device(trial, config->warmup, trial->row->iters, &nanoseconds)
                : time_row_on_host(trial, &nanoseconds));
    timing->micros = (double)nanoseconds / 1e3 / (double)trial->row->iters;
    for (uint64_t i = 0; i < config->checks; i++)
        GDA_TRY(check(*trial, &timing->wrong));
    return bench_combine(trial->run, timing);
}

gda_status bench_measure_calls(struct bench_run *run, struct bench_calls *calls,
                               struct bench_row *row)
{
    struct trial trial = {run, row, .stream = run->config->null_stream ? NULL : run->stream,
                          .calls = calls};

    GDA_TRY(measure(&trial, &row->timings[0]));
    calls->second = trial.in_place = true;
    return measure(&trial, &row->timings[1]);
}

/* Sets the workload's count for a size, and describes its row. */
static struct bench_row row_for(const struct bench_run *run, struct workload *work, uint64_t size)
{
    const struct bench_config *config = run->config;
    enum gda_func func = work->func;
    uint64_t ranks = (uint64_t)run->ranks, element = reference_size(work->type);
    bool sliced = workload_is_sliced(func);

    work->count = (sliced ? size / ranks / 16 * 16 : size) / element;
    size = element *
           (func == GDA_FUNC_ALL_GATHER ? ranks * work->count : workload_sent(work, run->ranks));
    /* Most read and write a whole buffer on every rank. These have just one in all on one side. */
    bool one =
        workload_has_root(func) || func == GDA_FUNC_ALL_GATHER || func == GDA_FUNC_REDUCE_SCATTER;
    double others = (double)(ranks - 1) / (double)ranks;
    return (struct bench_row){
        .size = size,
        .count = work->count,
        .iters = config->iters * config->aggregated * (config->replays ? config->replays : 1),
        .type = work->type,
        .op = workload_reduces(func) || func == GDA_FUNC_SEND ? work->op : -1,
        .root = workload_has_root(func) ? work->root : -1,
        .bus = func == GDA_FUNC_ALL_REDUCE ? 2 * others
               : sliced                    ? others
                                           : 1,
        .moved = (double)(size * (one ? ranks + 1 : 2 * ranks)),
    };
}

/* Faults in the buffers' pages, and learns the grid. */
static gda_status touch_buffers(struct trial *trial)
{
    uint64_t unused;

    GDA_TRY(workload_write_parts(trial->run->comm, &trial->work));
    return time_on_device(trial, 0, 1, &unused);
}

static gda_status sweep(struct bench_run *run, struct workload work)
{
    const struct bench_config *config = run->config;
    struct bench_sweep sizes = {.size = config->first};
    struct bench_row row = row_for(run, &work, config->last);
    struct trial trial = {
        .run = run, .row = &row, .work = work, .stream = config->null_stream ? NULL : run->stream};
    struct pattern pattern;

    /* Real numbers everywhere, since zeros can run faster. */
    pattern_of_inputs(
        &pattern, work.type, work.op, 0, run->rank,
        (room_for(run, GDA_FUNC_ALL_GATHER) + room_for(run, GDA_FUNC_REDUCE_SCATTER)) /
            reference_size(work.type));
    GDA_TRY(pattern_fill(run->comm, &pattern, work.send));
    GDA_TRY(workload_op(run->comm, &work, &trial.op));
    GDA_TRY(touch_buffers(&trial));
    do {
        row = row_for(run, &trial.work, sizes.size);
        trial.in_place = false;
        GDA_TRY(touch_buffers(&trial));
        GDA_TRY(measure(&trial, &row.timings[0]));
        trial.in_place = true;
        GDA_TRY(measure(&trial, &row.timings[1]));
        GDA_TRY(bench_report_row(run, &row));
    } while (bench_sweep_on(config, &sizes));
    return GDA_OK;
}

static gda_status sweep_roots(struct bench_run *run, struct workload work)
{
    bool rooted = workload_has_root(work.func);

    work.root = rooted ? (int)run->config->root : 0;
    do
        GDA_TRY(sweep(run, work));
    while (rooted && run->config->all_roots && ++work.root < run->ranks);
    return GDA_OK;
}

static gda_status sweep_all(struct bench_run *run, char *memory)
{
    const struct bench_config *config = run->config;
    enum gda_func func = config->op.func;
    unsigned ops = workload_reduces(func) ? config->ops : 1U << GDA_SUM;
    struct workload work = {
        .func = func,
        .parts = (uint64_t *)memory,
        .send = memory + room_for_parts(run),
        .recv = memory + room_for_parts(run) + room_for(run, GDA_FUNC_ALL_GATHER),
    };

    for (int type = 0; type < REFERENCE_TYPES; type++) {
        work.type = (gda_type)type;
        for (work.op = 0; work.op < REFERENCE_OPS; work.op++)
            if (config->types >> type & ops >> work.op & 1)
                GDA_TRY(sweep_roots(run, work));
    }
    return GDA_OK;
}

/* A buffer that the team cannot map is an error, since its times would be those of staging. */
static gda_status sweep_registered(struct bench_run *run, char *base)
{
    gda_buffer *buffer;
    gda_status status;

    GDA_TRY(gda_buffer_register(run->comm, base, bench_collective_bytes(run), &buffer));
    while ((status = gda_buffer_status(buffer)) == GDA_PENDING)
        gda_sleep(GDA_MILLISECOND);
    GDA_TRY(status);
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    GDA_TRY(sweep_all(run, base));
    return gda_buffer_deregister(buffer);
}

gda_status bench_collective(struct bench_run *run)
{
    bool registered = run->config->buffers == BENCH_REGISTERED;
    bool shareable = registered && gda_comm_gpu(run->comm) < 0; /* other host memory is staged */
    struct gda_block ordinary;
    void *base = NULL;

    if (run->config->null_stream)
        GDA_TRY(gda_private_stream_warm(run->comm, NULL));
    if (run->config->buffers == BENCH_WINDOW)
        return sweep_all(run, run->data);
    GDA_TRY(shareable ? gda_mem_alloc(-1, bench_collective_bytes(run), &base)
                      : run->runtime.alloc(bench_collective_bytes(run), &ordinary));
    if (!shareable)
        base = ordinary.base;
    gda_status status = registered ? sweep_registered(run, base) : sweep_all(run, base);
    /* Freeing GPU memory waits for the process's kernels, which must not wait for this rank. */
    if (status == GDA_OK)
        status = gda_comm_share(run->comm, NULL, 0, NULL);
    else
        gda_comm_abort(run->comm, gda_last_error());
    if (shareable)
        gda_mem_free(base);
    else
        run->runtime.free(&ordinary);
    return status;
}

/* Times and checks reduce-scatter, the way nccl-tests does. */
#include "cli/bench/bench.h"
#include "cli/bench/pattern.h"

struct trial {
    struct bench_run *run;
    const struct bench_row *row;
    gda_op op;
    bool in_place;
};

uint64_t bench_collective_bytes(const struct bench_run *run)
{
    return bench_pages(run->config->last) + bench_pages(run->config->last / (uint64_t)run->ranks);
}

struct buffers {
    char *send, *recv;
};

/* Each iteration moves on through the buffers, for as far as the largest size leaves room. */
static struct buffers buffers_of(const struct trial *trial, uint64_t iteration)
{
    const struct bench_run *run = trial->run;
    uint64_t size = trial->row->size, slice = size / (uint64_t)run->ranks;
    uint64_t place = size ? iteration % (run->config->last / size) : 0;
    char *send = run->data + place * size, *outputs = run->data + bench_pages(run->config->last);

    return (struct buffers){send, trial->in_place ? send + (uint64_t)run->rank * slice
                                                  : outputs + place * slice};
}

static gda_status enqueue(const struct trial *trial, uint64_t iterations)
{
    for (uint64_t i = 0; i < iterations; i++) {
        struct buffers buffers = buffers_of(trial, i);
        GDA_TRY(gda_reduce_scatter(buffers.send, buffers.recv, trial->row->count, trial->row->type,
                                   trial->op, trial->run->comm, trial->run->stream));
    }
    return GDA_OK;
}

static gda_status capture(const struct trial *trial, uint64_t iterations, void **graph)
{
    const struct gda_backend *backend = trial->run->comm->backend;

    GDA_TRY(gda_comm_share(trial->run->comm, NULL, 0, NULL));
    GDA_TRY(backend->graph_begin(trial->run->stream));
    gda_status status = enqueue(trial, iterations);
    gda_status ended = backend->graph_end(trial->run->stream, graph);
    return status == GDA_OK ? ended : status;
}

/* Runs the iterations from the host, as launches or `replays` times as a graph. */
static gda_status time_on_host(const struct trial *trial, uint64_t iterations, uint64_t replays,
                               uint64_t *nanoseconds)
{
    struct bench_run *run = trial->run;
    void *graph = NULL;
    gda_status status = replays ? capture(trial, iterations, &graph) : GDA_OK;

    if (status == GDA_OK)
        status = bench_line_up(run);
    uint64_t start = gda_now();
    if (status == GDA_OK && !replays)
        status = enqueue(trial, iterations);
    for (uint64_t i = 0; status == GDA_OK && i < replays; i++)
        status = run->comm->backend->graph_launch(graph, run->stream);
    if (status == GDA_OK)
        status = gda_comm_sync(run->comm, run->stream);
    *nanoseconds = gda_now() - start;
    if (status == GDA_OK && graph)
        status = gda_comm_share(run->comm, NULL, 0, NULL);
    if (graph)
        run->comm->backend->graph_free(graph);
    return status;
}

static gda_status time_on_device(const struct trial *trial, uint64_t skip, uint64_t iterations,
                                 uint64_t *nanoseconds)
{
    struct bench_run *run = trial->run;
    struct buffers buffers = buffers_of(trial, 0);

    GDA_TRY(bench_line_up(run));
    GDA_TRY(gda_private_reduce_scatter(buffers.send, buffers.recv, trial->row->count,
                                       trial->row->type, trial->op, run->comm, run->stream,
                                       (struct gda_rounds){skip, iterations, run->board->stamps}));
    GDA_TRY(gda_comm_sync(run->comm, run->stream));
    return bench_kernel_time(run, trial->row->blocks, nanoseconds);
}

/* One call on fresh inputs, launched the way the timed ones were. */
static gda_status check(const struct trial *trial, uint64_t *wrong)
{
    struct bench_run *run = trial->run;
    const struct bench_row *row = trial->row;
    struct buffers buffers = buffers_of(trial, 0);
    struct pattern pattern;
    uint64_t seed = ++run->seed, unused;

    pattern_of_inputs(&pattern, row->type, row->op, seed, run->rank,
                      row->count * (uint64_t)run->ranks);
    GDA_TRY(pattern_fill(run->comm, &pattern, buffers.send));
    pattern_of_slice(&pattern, run->comm, row->type, row->op, seed, row->count);
    if (!trial->in_place)
        GDA_TRY(pattern_poison(run->comm, &pattern, buffers.recv));
    /* Out of place, a second round inside the kernel must give the same again. */
    GDA_TRY(run->config->device_timing ? time_on_device(trial, !trial->in_place, 1, &unused)
                                       : time_on_host(trial, 1, run->config->replays > 0, &unused));
    return pattern_check(run->comm, &pattern, buffers.recv, wrong);
}

static gda_status measure(const struct trial *trial, struct bench_timing *timing)
{
    const struct bench_config *config = trial->run->config;
    uint64_t nanoseconds = 0;

    if (config->device_timing) {
        GDA_TRY(time_on_device(trial, config->warmup, config->iters, &nanoseconds));
    } else {
        GDA_TRY(time_on_host(trial, config->warmup, 0, &nanoseconds));
        GDA_TRY(time_on_host(trial, config->iters, config->replays, &nanoseconds));
    }
    timing->micros = (double)nanoseconds / 1e3 / (double)trial->row->iters;
    for (uint64_t i = 0; i < config->checks; i++)
        GDA_TRY(check(trial, &timing->wrong));
    return bench_combine(trial->run, timing);
}

/* Real numbers everywhere, since zeros can run faster, and one pass so that all pages are mapped.
 */
static gda_status prepare(struct trial trial, struct bench_row row)
{
    struct bench_run *run = trial.run;
    uint64_t elements = run->config->last / reference_size(row.type), unused;
    struct pattern pattern;

    pattern_of_inputs(&pattern, row.type, row.op, 0, run->rank, elements);
    GDA_TRY(pattern_fill(run->comm, &pattern, run->data));
    row.count = elements / (uint64_t)run->ranks;
    trial.row = &row;
    return time_on_host(&trial, 1, 0, &unused);
}

static gda_status sweep(struct bench_run *run, gda_type type, int op, gda_op handle)
{
    const struct bench_config *config = run->config;
    uint64_t size = config->first, ranks = (uint64_t)run->ranks;

    GDA_TRY(prepare((struct trial){.run = run, .op = handle},
                    (struct bench_row){.type = type, .op = op}));
    do {
        uint64_t slice = size / ranks / 16 * 16;
        struct bench_row row = {
            .size = slice * ranks,
            .count = slice / reference_size(type),
            .iters = config->iters * (config->replays ? config->replays : 1),
            .type = type,
            .op = op,
            .blocks = gda_policy_plan(&run->comm->limits, slice).blocks,
            .moved = (double)((ranks + 1) * ranks * slice),
        };
        for (int in_place = 0; in_place < 2; in_place++)
            GDA_TRY(measure(&(struct trial){run, &row, handle, in_place}, &row.timings[in_place]));
        bench_report_row(run, &row);
    } while (bench_next_size(config, &size));
    return GDA_OK;
}

gda_status bench_collective(struct bench_run *run)
{
    for (int type = 0; type < REFERENCE_TYPES; type++) {
        for (int op = 0; op < REFERENCE_OPS; op++) {
            uint64_t scalar = pattern_scalar((gda_type)type, run->rank);
            gda_op handle = (gda_op)op;
            if (!(run->config->types >> type & run->config->ops >> op & 1))
                continue;
            if (op == REFERENCE_MULSUM)
                GDA_TRY(gda_op_create_premul_sum(run->comm, &scalar, (gda_type)type,
                                                 GDA_SCALAR_IMMEDIATE, &handle));
            GDA_TRY(sweep(run, (gda_type)type, op, handle));
        }
    }
    return GDA_OK;
}

/* The operations on tokens: dispatch, combine and all_reduce_norm. A size is a rank's tokens in
 * bf16. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "cli/bench/bench.h"
#include "cli/bench/layer.h"

#define MAX_TOKENS (UINT64_C(1) << 20)

const char *const bench_layout_names[] = {"expert", "packed", "rank", NULL};

bool bench_has_tokens(const struct bench_config *config)
{
    return config->op.func >= GDA_FUNC_DISPATCH && config->op.func <= GDA_FUNC_ALL_REDUCE_NORM;
}

/* Takes N or FIRST:LAST. */
static gda_status take_tokens(const char *text, struct bench_config *config)
{
    const char *colon = strchr(text, ':');
    char first[32];

    if (cli_value(config->args, "minbytes") || cli_value(config->args, "maxbytes"))
        return gda_fail(GDA_ERR_INVALID, "--tokens takes the place of -b and -e");
    snprintf(first, sizeof first, "%.*s", colon ? (int)(colon - text) : (int)sizeof first - 1,
             text);
    GDA_TRY(parse_count("--tokens", first, 1, MAX_TOKENS, &config->first));
    GDA_TRY(parse_count("--tokens", colon ? colon + 1 : text, config->first, MAX_TOKENS,
                        &config->last));
    config->first *= 2 * config->hidden;
    config->last *= 2 * config->hidden;
    return GDA_OK;
}

gda_status bench_take_layer(const struct cli_args *args, struct bench_config *config)
{
    static const char *const flags[] = {"tokens", "hidden", "experts", "top-k", "layout"};
    bool norm = config->op.func == GDA_FUNC_ALL_REDUCE_NORM;

    for (size_t i = !bench_has_tokens(config) ? 0 : norm ? 2 : 5; i < 5; i++)
        if (cli_value(args, flags[i]))
            return gda_fail(GDA_ERR_INVALID, "--%s is not for %s", flags[i], config->op.name);
    if (!bench_has_tokens(config))
        return GDA_OK;
    config->hidden = norm ? 8192 : 7168;
    config->experts = 256;
    config->top_k = 8;
    GDA_TRY(bench_take_count(args, "hidden", 128, 262144, &config->hidden));
    GDA_TRY(bench_take_count(args, "experts", 1, GDA_MAX_EXPERTS, &config->experts));
    GDA_TRY(bench_take_count(args, "top-k", 1, GDA_MAX_TOP_K, &config->top_k));
    if (config->hidden % 128)
        return gda_fail(GDA_ERR_INVALID, "--hidden must be a multiple of 128");
    for (unsigned i = 0; bench_layout_names[i]; i++)
        config->layout = cli_value_is(args, "layout", bench_layout_names[i]) ? i : config->layout;

    unsigned bf16 = 1U << GDA_BFLOAT16, fp8 = 1U << GDA_FLOAT8_E4M3;
    bool dispatches = config->op.func == GDA_FUNC_DISPATCH;
    if (!cli_value(args, "datatype"))
        config->types = dispatches ? fp8 : bf16;
    config->types &= bf16 | (norm ? fp8 | 1U << GDA_FLOAT16 : dispatches ? fp8 : 0);
    if (!config->types)
        return gda_fail(GDA_ERR_INVALID, "%s does not take %s", config->op.name,
                        cli_value(args, "datatype"));
    if (config->device_timing || config->unalign)
        return gda_fail(GDA_ERR_INVALID, "%s takes neither --timing device nor -u",
                        config->op.name);
    if (config->op.func != GDA_FUNC_COMBINE && config->buffers == BENCH_WINDOW)
        config->buffers = BENCH_ORDINARY;
    if (cli_value(args, "minbytes") || cli_value(args, "maxbytes")) {
        if (config->last / 2 / config->hidden > MAX_TOKENS)
            return gda_fail(GDA_ERR_INVALID, "the last size is over %" PRIu64 " tokens",
                            MAX_TOKENS);
        if (!cli_value(args, "tokens"))
            return GDA_OK;
    }
    config->has_sizes = true;
    return take_tokens(cli_value(args, "tokens") ? cli_value(args, "tokens") : "128", config);
}

static unsigned tokens_in(const struct bench_config *config, uint64_t size)
{
    return (unsigned)MIN(MAX(size / 2 / config->hidden, 1), MAX_TOKENS);
}

/* An estimate: the rows that a rank receives, on the device and in the check, and those of results.
 */
uint64_t bench_layer_bytes(const struct bench_run *run)
{
    const struct bench_config *config = run->config;
    uint64_t copies = config->op.func == GDA_FUNC_ALL_REDUCE_NORM ? 2 : config->top_k;
    uint64_t buffer = config->buffers != BENCH_WINDOW        ? 0
                      : config->layout == GDA_ROWS_BY_EXPERT ? config->experts
                      : config->layout == GDA_ROWS_PACKED    ? (uint64_t)run->ranks * config->top_k
                                                             : (uint64_t)run->ranks;

    return (6 * copies + buffer) * tokens_in(config, config->last) * 2 * config->hidden;
}

struct layer_trial {
    struct bench_calls calls; /* first, for the casts below */
    struct bench_run *run;
    struct expert_layer experts;
    struct norm_layer norm;
};

static gda_status launch_norm(struct bench_calls *calls, void *stream)
{
    struct norm_layer *layer = &((struct layer_trial *)calls)->norm;

    layer->in_place = calls->second;
    gda_norm_args args = norm_layer_args(layer);
    return gda_all_reduce_norm(&args, layer->norm, stream);
}

static gda_status fill_norm(struct bench_calls *calls, uint64_t seed)
{
    struct norm_layer *layer = &((struct layer_trial *)calls)->norm;

    layer->in_place = calls->second;
    layer->seed = 4 * seed;
    return norm_layer_fill(layer);
}

static gda_status launch_experts(struct bench_calls *calls, void *stream)
{
    const struct expert_layer *layer = &((struct layer_trial *)calls)->experts;
    gda_dispatch_args dispatch = expert_layer_dispatch(layer);
    gda_combine_args combine = expert_layer_combine(layer);

    dispatch.flags = combine.flags = calls->second ? GDA_SEND_PHASE : 0;
    GDA_TRY(layer->combines ? gda_combine(&combine, layer->experts, stream)
                            : gda_dispatch(&dispatch, layer->experts, stream));
    return calls->second ? gda_experts_receive(layer->experts, stream) : GDA_OK;
}

/* A combine needs a dispatch's handle. The routing stays, since it sizes the buffers. */
static gda_status fill_experts(struct bench_calls *calls, uint64_t seed)
{
    struct layer_trial *trial = (struct layer_trial *)calls;
    struct expert_layer *layer = &trial->experts;
    gda_dispatch_args dispatch = expert_layer_dispatch(layer);

    layer->seed = 2 * seed;
    /* Peers may still be reading the experts' buffer. */
    GDA_TRY(gda_comm_share(layer->comm, NULL, 0, NULL));
    GDA_TRY(expert_layer_fill(layer));
    if (!layer->combines)
        return GDA_OK;
    GDA_TRY(gda_comm_share(layer->comm, NULL, 0, NULL));
    GDA_TRY(gda_dispatch(&dispatch, layer->experts, trial->run->stream));
    return gda_comm_sync(layer->comm, trial->run->stream);
}

/* The bytes that a rank must read and write, and how many of them cross to or from the experts. */
static void count_bytes(const struct layer_trial *trial, struct bench_row *row)
{
    double size = (double)row->size, ranks = trial->run->ranks;
    double narrowed = row->type == GDA_FLOAT8_E4M3 ? (1 + 4.0 / 128) / 2 : 1;

    if (trial->norm.norm) {
        row->bus = 2 * (ranks - 1) / ranks;
        row->moved = ranks * size * (3 + narrowed);
    } else {
        row->bus = narrowed * (double)trial->experts.received / trial->experts.tokens;
        row->moved = ranks * size * (1 + row->bus);
    }
}

static gda_status measure_row(struct layer_trial *trial, gda_type type, uint64_t size)
{
    struct bench_run *run = trial->run;
    const struct bench_config *config = run->config;
    unsigned tokens = tokens_in(config, size);
    struct bench_row row = {
        .size = tokens * config->hidden * 2,
        .count = tokens * config->hidden,
        .iters = config->iters * config->aggregated * MAX(config->replays, 1),
        .type = type,
        .op = config->op.func == GDA_FUNC_DISPATCH ? -1 : GDA_SUM,
        .root = -1,
        .blocks = gda_private_blocks(run->comm, UINT64_MAX),
    };

    trial->experts.tokens = trial->norm.tokens = tokens;
    trial->experts.fp8 = trial->norm.group_scales = type == GDA_FLOAT8_E4M3;
    trial->experts.capacity = 0;
    trial->norm.type = type == GDA_FLOAT16 ? type : GDA_BFLOAT16;
    trial->calls.second = false;
    trial->calls.memory->registered = config->buffers == BENCH_REGISTERED;
    gda_status status = trial->norm.norm ? norm_layer_allocate(&trial->norm)
                                         : expert_layer_allocate(&trial->experts);
    if (status == GDA_OK)
        status = trial->calls.fill(&trial->calls, ++run->seed);
    if (status == GDA_OK)
        status = bench_measure_calls(run, &trial->calls, &row);
    count_bytes(trial, &row);
    /* Freeing GPU memory waits for the process's kernels, which must not wait for this rank. */
    if (status != GDA_OK)
        gda_comm_abort(run->comm, gda_last_error());
    layer_free(run->comm, trial->calls.memory);
    GDA_TRY(status);
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    return bench_report_row(run, &row);
}

gda_status bench_layers(struct bench_run *run)
{
    const struct bench_config *config = run->config;
    gda_experts_options options = {
        .struct_size = sizeof options,
        .experts = (unsigned)config->experts,
        .top_k = (unsigned)config->top_k,
        .hidden = (unsigned)config->hidden,
        .max_tokens = tokens_in(config, config->last),
        .layout = (gda_row_layout)config->layout,
        .forwards = config->layout != GDA_ROWS_BY_EXPERT,
        .zero_copy = config->buffers == BENCH_WINDOW,
    };
    struct layer_trial trial = {
        .calls = {launch_experts, fill_experts, &trial.experts.memory, false},
        .run = run,
        .experts = {run->comm, .options = options, .combines = config->op.func == GDA_FUNC_COMBINE},
        .norm = {run->comm, .hidden = options.hidden},
    };

    if (config->null_stream)
        GDA_TRY(gda_private_stream_warm(run->comm, NULL));
    if (config->op.func == GDA_FUNC_ALL_REDUCE_NORM) {
        trial.calls = (struct bench_calls){launch_norm, fill_norm, &trial.norm.memory, false};
        GDA_TRY(gda_norm_create(run->comm, options.hidden, options.max_tokens, &trial.norm.norm));
    } else {
        GDA_TRY(gda_experts_create(run->comm, &options, &trial.experts.experts));
    }
    for (int type = 0; type < REFERENCE_TYPES; type++) {
        struct bench_sweep sizes = {.size = config->first};
        if (config->types >> type & 1)
            do
                GDA_TRY(measure_row(&trial, (gda_type)type, sizes.size));
            while (bench_sweep_on(config, &sizes));
    }
    return GDA_OK;
}

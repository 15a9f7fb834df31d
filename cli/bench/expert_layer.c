/* Routes seeded tokens one by one, to find what dispatch and combine must give. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/bench/layer.h"
#include "cli/bench/reference.h"
#include "dataplane/base/error.h"

#define BIAS (GDA_MAX_EXPERTS + 1)

struct token {
    int rank;
    unsigned number;
    int64_t ids[GDA_MAX_TOP_K];
};

/* One pass over all ranks' tokens. */
struct token_walk {
    struct expert_layer *layer;
    const struct layer_group *pool; /* NULL while rows are only counted */
    size_t counts[GDA_MAX_EXPERTS], firsts[GDA_MAX_EXPERTS];
};

static bool by_rank(const struct expert_layer *layer)
{
    return layer->options.layout == GDA_ROWS_BY_RANK;
}

static unsigned local_experts(const struct expert_layer *layer)
{
    return howmany(layer->options.experts, (unsigned)gda_comm_size(layer->comm));
}

static unsigned tokens_of(const struct expert_layer *layer, int rank)
{
    uint64_t draw = reference_random(layer->routing_seed, (uint64_t)rank, UINT64_MAX);

    if (layer->routing != LAYER_RAGGED || draw % 4 == 0)
        return layer->tokens;
    return draw % 4 == 1 ? 0 : (unsigned)(draw / 4 % (layer->tokens + 1));
}

static bool is_masked(const struct expert_layer *layer, int64_t rank)
{
    return rank < 64 && layer->masked >> rank & 1;
}

static uint64_t draw_for(uint64_t seed, const struct token *token, uint64_t what)
{
    return reference_random(seed, (uint64_t)token->rank << 32 | token->number, what);
}

static bool has_id(const struct token *token, unsigned count, int64_t first, unsigned width)
{
    for (unsigned k = 0; k < count; k++)
        if (token->ids[k] >= first && token->ids[k] < first + width)
            return true;
    return false;
}

static void route(const struct expert_layer *layer, struct token *token)
{
    int64_t experts = layer->options.experts;

    for (unsigned k = 0; k < layer->options.top_k; k++) {
        uint64_t draw = draw_for(layer->routing_seed, token, k);
        int64_t id = (int64_t)(draw / 8 % (uint64_t)experts);
        if (layer->routing == LAYER_ONE_EXPERT)
            id = k ? -1 : experts - 1;
        else if (layer->routing == LAYER_RAGGED)
            id = draw % 8 < 2 ? -1 : id;
        else
            while (k < experts && has_id(token, k, id, 1))
                id = (id + 1) % experts;
        token->ids[k] = id;
    }
}

static float weight_of(const struct expert_layer *layer, const struct token *token, unsigned k)
{
    return (float)(draw_for(layer->seed + 1, token, k) % 1000003) / 1000003;
}

/* `whose` is 0 for a token's own row, BIAS, or one more than the first expert of a result. */
static const struct layer_group *group_of(const struct token_walk *walk, const struct token *token,
                                          int64_t whose, unsigned group)
{
    return &walk->pool[draw_for(walk->layer->seed, token, (uint64_t)whose << 32 | group) %
                       LAYER_POOL];
}

static void write_row(const struct token_walk *walk, const struct token *token, int64_t whose,
                      bool fp8, char *rows, size_t row)
{
    size_t groups = walk->layer->options.hidden / 128, bytes = fp8 ? 128 : 256;

    for (unsigned i = 0; i < groups; i++) {
        const struct layer_group *group = group_of(walk, token, whose, i);
        memcpy(rows + (row * groups + i) * bytes, fp8 ? (const void *)group->fp8 : group->codes,
               bytes);
    }
}

static void expect_scales(const struct token_walk *walk, const struct token *token, size_t row)
{
    const struct expert_layer *layer = walk->layer;
    size_t groups = layer->options.hidden / 128, capacity = layer->capacity;
    size_t part = row / capacity * capacity * groups, index = row % capacity;
    char *scales = layer->memory.host[LAYER_RECV_SCALES];

    for (unsigned i = 0; i < groups; i++) {
        float scale = group_of(walk, token, 0, i)->scale;
        if (layer->scale_flags & GDA_SCALES_UE8M0)
            scales[part + i / 4 * capacity * 4 + index * 4 + i % 4] = (char)(ilogbf(scale) + 127);
        else if (layer->scale_flags & GDA_SCALES_TRANSPOSED)
            ((float *)scales)[part + i * capacity + index] = scale;
        else
            ((float *)scales)[row * groups + i] = scale;
    }
}

/* What the row of the experts from `first` on returns as the gradient of a weight. */
static float gradient_of(const struct expert_layer *layer, const struct token *token, int64_t first,
                         unsigned k)
{
    return weight_of(layer, token,
                     (unsigned)(first + 1) * GDA_MAX_TOP_K + (by_rank(layer) ? k : 0));
}

/* The row that a token gives to the experts from `first` on. */
static void expect_row(const struct token_walk *walk, const struct token *token, int64_t first,
                       size_t row)
{
    const struct expert_layer *layer = walk->layer;
    char *const *host = layer->memory.host;
    unsigned top_k = layer->options.top_k, width = by_rank(layer) ? local_experts(layer) : 1;
    float *weights = (float *)host[LAYER_RECV_WEIGHTS], sum = 0;
    float *gradients = (float *)host[LAYER_RESULT_WEIGHTS];

    write_row(walk, token, 0, layer->fp8, host[LAYER_RECV], row);
    if (layer->fp8)
        expect_scales(walk, token, row);
    if (layer->combines)
        write_row(walk, token, first + 1, false, host[LAYER_RESULTS], row);
    if (host[LAYER_SOURCES])
        ((int32_t *)host[LAYER_SOURCES])[row] =
            (int32_t)((unsigned)token->rank * layer->options.max_tokens + token->number);
    for (unsigned k = 0; weights && k < top_k; k++) {
        bool here = token->ids[k] >= first && token->ids[k] < first + width;
        size_t at = by_rank(layer) ? row * top_k + k : row;
        sum += here ? weight_of(layer, token, k) : 0;
        weights[at] = !by_rank(layer) ? sum : here ? weight_of(layer, token, k) : 0;
        if (by_rank(layer))
            ((int64_t *)host[LAYER_RECV_IDS])[at] = here ? token->ids[k] - first : -1;
        if (gradients)
            gradients[at] = gradient_of(layer, token, first, k);
    }
}

static void walk_tokens(struct token_walk *walk)
{
    const struct expert_layer *layer = walk->layer;
    unsigned local = local_experts(layer);
    int64_t own = (int64_t)gda_comm_rank(layer->comm) * local;
    struct token token;

    memset(walk->counts, 0, sizeof walk->counts);
    for (token.rank = 0; token.rank < gda_comm_size(layer->comm); token.rank++) {
        unsigned tokens = is_masked(layer, token.rank) ? 0 : tokens_of(layer, token.rank);
        int32_t rows = 0;
        for (token.number = 0; token.number < tokens; token.number++) {
            route(layer, &token);
            for (unsigned k = 0; k < layer->options.top_k; k++) {
                int64_t first = by_rank(layer) ? own : token.ids[k];
                if (token.ids[k] < own || token.ids[k] >= own + local ||
                    has_id(&token, k, first, by_rank(layer) ? local : 1))
                    continue;
                size_t row = walk->firsts[first - own] + walk->counts[first - own]++;
                rows++;
                if (walk->pool)
                    expect_row(walk, &token, first, row);
            }
        }
        if (walk->pool && by_rank(layer))
            ((int32_t *)layer->memory.host[LAYER_COUNTS])[token.rank] = rows;
    }
}

/* Counts each part's rows, and finds where it starts. Returns the capacity that they need. */
static size_t place_parts(struct token_walk *walk)
{
    struct expert_layer *layer = walk->layer;
    size_t next = 0, needed = 1, alignment = MAX(layer->options.alignment, 1);
    bool packed = layer->options.layout != GDA_ROWS_BY_EXPERT;

    walk_tokens(walk);
    layer->received = 0;
    for (unsigned part = 0; part < local_experts(layer); part++) {
        walk->firsts[part] = packed ? next : part * layer->capacity;
        if (walk->counts[part])
            needed = MAX(needed, (packed ? next : 0) + walk->counts[part]);
        next += roundup(walk->counts[part], alignment);
        layer->received += walk->counts[part];
    }
    return needed;
}

gda_status expert_layer_allocate(struct expert_layer *layer)
{
    size_t *bytes = layer->memory.bytes, hidden = layer->options.hidden, tokens = layer->tokens;
    size_t top_k = layer->options.top_k, for_row = by_rank(layer) ? top_k : 1;

    if (!layer->capacity)
        layer->capacity = place_parts(&(struct token_walk){.layer = layer});
    size_t rows = layer->rows =
        layer->capacity * (layer->options.layout == GDA_ROWS_BY_EXPERT ? local_experts(layer) : 1);
    bytes[LAYER_SEND] = tokens * hidden * (layer->sends_fp8 ? 1 : 2);
    bytes[LAYER_SEND_SCALES] = layer->sends_fp8 ? tokens * hidden / 32 : 0;
    bytes[LAYER_IDS] = tokens * top_k * 8;
    bytes[LAYER_WEIGHTS] = tokens * top_k * 4;
    bytes[LAYER_RECV] = rows * hidden * (layer->fp8 ? 1 : 2);
    bytes[LAYER_RECV_SCALES] = layer->fp8 ? rows * hidden / 32 : 0;
    bytes[LAYER_COUNTS] =
        4 * (size_t)(by_rank(layer) ? (unsigned)gda_comm_size(layer->comm) : local_experts(layer));
    bytes[LAYER_SOURCES] = layer->every_output ? rows * 4 : 0;
    bytes[LAYER_RECV_IDS] = by_rank(layer) ? rows * top_k * 8 : 0;
    bytes[LAYER_RECV_WEIGHTS] = by_rank(layer) || layer->every_output ? rows * for_row * 4 : 0;
    bytes[LAYER_HANDLE] = gda_experts_handle_bytes(layer->experts);
    if (layer->combines) {
        bytes[LAYER_RESULTS] = rows * hidden * 2;
        bytes[LAYER_RESIDUAL] = layer->every_output ? tokens * hidden * 2 : 0;
        bytes[LAYER_COMBINED] = tokens * hidden * 2;
        bytes[LAYER_RESULT_WEIGHTS] = layer->every_output ? rows * for_row * 4 : 0;
        bytes[LAYER_COMBINED_WEIGHTS] = layer->every_output ? tokens * top_k * 4 : 0;
    }
    return layer_allocate(layer->comm, &layer->memory);
}

/* Rounds a finite number to bf16. reference_from_double would take too long. */
static uint16_t to_bfloat16(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    uint32_t kept = bits >> 16, dropped = bits & 0xffff;
    return (uint16_t)(kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2)));
}

static void expect_sum(const struct token_walk *walk, const struct token *token)
{
    const struct expert_layer *layer = walk->layer;
    unsigned top_k = layer->options.top_k, local = local_experts(layer);
    unsigned width = by_rank(layer) ? local : 1;
    bool weighted = layer->options.layout == GDA_ROWS_BY_EXPERT;
    uint16_t *row = (uint16_t *)layer->memory.host[LAYER_COMBINED] +
                    (size_t)token->number * layer->options.hidden;

    for (size_t group = 0; group < layer->options.hidden / 128; group++) {
        float sums[128] = {0};
        for (unsigned i = 0; layer->every_output && i < 128; i++)
            sums[i] += 2 * group_of(walk, token, BIAS, (unsigned)group)->values[i];
        for (unsigned k = 0; k < top_k; k++) {
            int64_t id = token->ids[k], first = id / width * width;
            bool live = id >= 0 && !is_masked(layer, id / local);
            if (!live || (!weighted && has_id(token, k, first, width)))
                continue;
            const float *values = group_of(walk, token, first + 1, (unsigned)group)->values;
            float weight = weighted ? weight_of(layer, token, k) : 1;
            for (unsigned i = 0; i < 128; i++)
                sums[i] += weight * values[i];
        }
        for (unsigned i = 0; i < 128; i++)
            row[group * 128 + i] = to_bfloat16(sums[i]);
    }
}

static void expect_gradients(const struct expert_layer *layer, const struct token *token)
{
    unsigned top_k = layer->options.top_k, local = local_experts(layer);
    float *sums =
        (float *)layer->memory.host[LAYER_COMBINED_WEIGHTS] + (size_t)token->number * top_k;

    memset(sums, 0, top_k * sizeof *sums);
    for (unsigned k = 0; k < top_k; k++) {
        int64_t id = token->ids[k], first = id / local * local;
        if (id < 0 || is_masked(layer, id / local))
            continue;
        if (!by_rank(layer))
            sums[k] = gradient_of(layer, token, id, k);
        else if (!has_id(token, k, first, local))
            for (unsigned each = 0; each < top_k; each++)
                sums[each] += gradient_of(layer, token, first, each);
    }
}

static void write_own_tokens(const struct token_walk *walk)
{
    const struct expert_layer *layer = walk->layer;
    char *const *host = layer->memory.host;
    size_t top_k = layer->options.top_k, groups = layer->options.hidden / 128;
    struct token token = {.rank = gda_comm_rank(layer->comm)};

    for (; token.number < tokens_of(layer, token.rank); token.number++) {
        route(layer, &token);
        write_row(walk, &token, 0, layer->sends_fp8, host[LAYER_SEND], token.number);
        for (unsigned i = 0; layer->sends_fp8 && i < groups; i++)
            ((float *)host[LAYER_SEND_SCALES])[token.number * groups + i] =
                group_of(walk, &token, 0, i)->scale;
        memcpy(host[LAYER_IDS] + token.number * top_k * 8, token.ids, top_k * 8);
        for (unsigned k = 0; k < top_k; k++)
            ((float *)host[LAYER_WEIGHTS])[token.number * top_k + k] = weight_of(layer, &token, k);
        if (host[LAYER_RESIDUAL])
            write_row(walk, &token, BIAS, false, host[LAYER_RESIDUAL], token.number);
        if (layer->combines)
            expect_sum(walk, &token);
        if (host[LAYER_COMBINED_WEIGHTS])
            expect_gradients(layer, &token);
    }
}

gda_status expert_layer_fill(struct expert_layer *layer)
{
    struct layer_memory *memory = &layer->memory;
    struct layer_group pool[LAYER_POOL];
    struct token_walk walk = {.layer = layer};
    char *buffer = gda_experts_buffer(layer->experts, NULL);

    if (place_parts(&walk) > layer->capacity)
        return gda_fail(GDA_ERR_INVALID, "the routing needs more than %zu rows", layer->capacity);
    for (unsigned i = 0; i < LAYER_POOL; i++) {
        layer_random_group(GDA_BFLOAT16, layer->seed, i, &pool[i]);
        layer_quantise(&pool[i], layer->scale_flags & (GDA_SCALES_ROUNDED | GDA_SCALES_UE8M0));
    }
    GDA_TRY(layer_paint(layer->comm, memory));
    if (by_rank(layer))
        memset(memory->host[LAYER_RECV_IDS], 0xff, memory->bytes[LAYER_RECV_IDS]);
    walk.pool = pool;
    walk_tokens(&walk);
    for (unsigned part = 0; !by_rank(layer) && part < local_experts(layer); part++)
        ((int32_t *)memory->host[LAYER_COUNTS])[part] = (int32_t)walk.counts[part];
    write_own_tokens(&walk);
    if (buffer && layer->combines)
        GDA_TRY(gda_private_copy(layer->comm, buffer, memory->host[LAYER_RESULTS],
                                 memory->bytes[LAYER_RESULTS]));
    return layer_upload_inputs(layer->comm, memory);
}

gda_dispatch_args expert_layer_dispatch(const struct expert_layer *layer)
{
    char *const *device = layer->memory.device;

    return (gda_dispatch_args){
        .struct_size = sizeof(gda_dispatch_args),
        .tokens = tokens_of(layer, gda_comm_rank(layer->comm)),
        .send = device[LAYER_SEND],
        .send_scales = (float *)device[LAYER_SEND_SCALES],
        .ids = (int64_t *)device[LAYER_IDS],
        .weights = device[LAYER_RECV_WEIGHTS] ? (float *)device[LAYER_WEIGHTS] : NULL,
        .recv = device[LAYER_RECV],
        .capacity = layer->capacity,
        .recv_scales = device[LAYER_RECV_SCALES],
        .handle = device[LAYER_HANDLE],
        .counts = (int32_t *)device[LAYER_COUNTS],
        .sources = (int32_t *)device[LAYER_SOURCES],
        .recv_ids = (int64_t *)device[LAYER_RECV_IDS],
        .recv_weights = (float *)device[LAYER_RECV_WEIGHTS],
        .flags = layer->scale_flags,
    };
}

gda_combine_args expert_layer_combine(const struct expert_layer *layer)
{
    char *const *device = layer->memory.device;
    char *buffer = gda_experts_buffer(layer->experts, NULL);

    return (gda_combine_args){
        .struct_size = sizeof(gda_combine_args),
        .tokens = tokens_of(layer, gda_comm_rank(layer->comm)),
        .handle = device[LAYER_HANDLE],
        .send = buffer ? buffer : device[LAYER_RESULTS],
        .rows = layer->rows,
        .weights =
            layer->options.layout == GDA_ROWS_BY_EXPERT ? (float *)device[LAYER_WEIGHTS] : NULL,
        .bias = {device[LAYER_RESIDUAL], device[LAYER_RESIDUAL]},
        .recv = device[LAYER_COMBINED],
        .send_weights = (float *)device[LAYER_RESULT_WEIGHTS],
        .recv_weights = (float *)device[LAYER_COMBINED_WEIGHTS],
    };
}

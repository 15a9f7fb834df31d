/* Works out the fused norm's results, in the order of additions that docs/experts.md gives. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/layer.h"
#include "cli/bench/reference.h"
#include "dataplane/base/error.h"

#define EPSILON 1e-5F
#define ONE_SCALE 0.03F

/* The same group of a row on every rank. */
struct norm_group {
    struct layer_group own, residual, gamma, total;
    float squares;
};

gda_status norm_layer_allocate(struct norm_layer *layer)
{
    size_t *bytes = layer->memory.bytes, values = (size_t)layer->tokens * layer->hidden;

    bytes[LAYER_SEND] = bytes[LAYER_RECV_RESIDUAL] = 2 * values;
    bytes[LAYER_SEND_SCALES] = layer->one_scale ? sizeof(float) : 0;
    bytes[LAYER_RESIDUAL] = layer->no_residual ? 0 : 2 * values;
    bytes[LAYER_GAMMA] = 2 * (size_t)layer->hidden;
    bytes[LAYER_RECV] = layer->one_scale || layer->group_scales ? values : 2 * values;
    bytes[LAYER_RECV_SCALES] = layer->group_scales ? values / 32 : 0;
    return layer_allocate(layer->comm, &layer->memory);
}

static void set_value(gda_type type, struct layer_group *group, unsigned i, float value)
{
    group->codes[i] = (uint16_t)reference_from_double(type, value);
    group->values[i] = (float)reference_to_double(type, group->codes[i]);
}

static float sum_of_squares(const float *values, unsigned count)
{
    float sum = 0;

    if (count > 8)
        return sum_of_squares(values, count / 2) + sum_of_squares(values + count / 2, count / 2);
    for (unsigned i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sum;
}

/* `scratch` has room for 130 elements for each rank. */
static void make_position(const struct norm_layer *layer, uint64_t number, uint64_t *scratch,
                          struct norm_group *made)
{
    struct gda_comm_shape shape = gda_private_shape(layer->comm);
    struct reference_teams teams = {shape.team_of, gda_comm_size(layer->comm), (int)shape.radix};
    size_t ranks = (size_t)teams.ranks;

    layer_random_group(layer->type, layer->seed + 1, number, &made->residual);
    layer_random_group(layer->type, layer->seed + 2, number, &made->gamma);
    for (size_t rank = 0; rank < ranks; rank++) {
        layer_random_group(layer->type, layer->seed, (uint64_t)rank << 32 | number, &made->total);
        for (size_t i = 0; i < 128; i++)
            scratch[i * ranks + rank] = made->total.codes[i];
        if ((int)rank == gda_comm_rank(layer->comm))
            made->own = made->total;
    }
    for (unsigned i = 0; i < 128; i++) {
        uint64_t sum = reference_reduce_teams(layer->type, GDA_SUM, scratch + i * ranks,
                                              scratch + 128 * ranks, teams, scratch + 129 * ranks);
        float value = (float)reference_to_double(layer->type, sum);
        set_value(layer->type, &made->total, i,
                  layer->no_residual ? value : value + made->residual.values[i]);
    }
    made->squares = sum_of_squares(made->total.values, 128);
}

static void write_row(const struct norm_layer *layer, const struct norm_group *pool, size_t token)
{
    char *const *host = layer->memory.host;
    size_t groups = layer->hidden / 128;
    float sums[4] = {0};

    for (size_t group = 0; group < groups; group++)
        sums[group % 4] += pool[reference_random(layer->seed, token, group) % LAYER_POOL].squares;
    float total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    float factor = 1 / sqrtf(total / (float)layer->hidden + EPSILON);

    for (size_t group = 0, at = token * groups; group < groups; group++, at++) {
        const struct norm_group *inputs =
            &pool[reference_random(layer->seed, token, group) % LAYER_POOL];
        const struct layer_group *gamma = &pool[group % LAYER_POOL].gamma;
        struct layer_group result;
        memcpy(host[LAYER_SEND] + 256 * at, inputs->own.codes, 256);
        if (!layer->no_residual)
            memcpy(host[LAYER_RESIDUAL] + 256 * at, inputs->residual.codes, 256);
        memcpy(host[LAYER_GAMMA] + 256 * group, gamma->codes, 256);
        memcpy(host[LAYER_RECV_RESIDUAL] + 256 * at, inputs->total.codes, 256);
        for (unsigned i = 0; i < 128; i++)
            set_value(layer->type, &result, i,
                      inputs->total.values[i] * factor * (gamma->values[i] + layer->gamma_bias));
        if (layer->group_scales) {
            layer_quantise(&result, false);
            ((float *)host[LAYER_RECV_SCALES])[at] = result.scale;
        }
        for (unsigned i = 0; layer->one_scale && i < 128; i++)
            result.fp8[i] =
                (uint8_t)reference_from_double(GDA_FLOAT8_E4M3, result.values[i] * (1 / ONE_SCALE));
        if (layer->one_scale || layer->group_scales)
            memcpy(host[LAYER_RECV] + 128 * at, result.fp8, 128);
        else
            memcpy(host[LAYER_RECV] + 256 * at, result.codes, 256);
    }
}

gda_status norm_layer_fill(struct norm_layer *layer)
{
    const struct layer_memory *memory = &layer->memory;
    struct norm_group *pool = malloc(LAYER_POOL * sizeof *pool);
    uint64_t *scratch = calloc(130 * (size_t)gda_comm_size(layer->comm), sizeof *scratch);
    gda_status status =
        pool && scratch ? layer_paint(layer->comm, &layer->memory) : gda_out_of_memory();

    for (unsigned i = 0; status == GDA_OK && i < LAYER_POOL; i++)
        make_position(layer, i, scratch, &pool[i]);
    for (size_t token = 0; status == GDA_OK && token < layer->tokens; token++)
        write_row(layer, pool, token);
    free(pool);
    free(scratch);
    GDA_TRY(status);
    if (layer->one_scale)
        *(float *)memory->host[LAYER_SEND_SCALES] = ONE_SCALE;
    GDA_TRY(layer_upload_inputs(layer->comm, memory));

    gda_norm_args args = norm_layer_args(layer);
    size_t bytes = memory->bytes[LAYER_SEND];
    if (layer->in_place)
        GDA_TRY(gda_private_copy(layer->comm, (void *)args.send, memory->host[LAYER_SEND], bytes));
    if (layer->in_place && args.residual)
        GDA_TRY(gda_private_copy(layer->comm, (void *)args.residual, memory->host[LAYER_RESIDUAL],
                                 bytes));
    return GDA_OK;
}

/* In place, the inputs are in the outputs, as far as those have room for them. */
gda_norm_args norm_layer_args(const struct norm_layer *layer)
{
    char *const *device = layer->memory.device;
    bool fp8 = layer->one_scale || layer->group_scales;
    enum layer_array send = !layer->in_place     ? LAYER_SEND
                            : layer->no_residual ? LAYER_RECV_RESIDUAL
                            : fp8                ? LAYER_SEND
                                                 : LAYER_RECV;

    return (gda_norm_args){
        .struct_size = sizeof(gda_norm_args),
        .tokens = layer->tokens,
        .type = layer->type,
        .send = device[send],
        .residual =
            device[layer->in_place && !layer->no_residual ? LAYER_RECV_RESIDUAL : LAYER_RESIDUAL],
        .gamma = device[LAYER_GAMMA],
        .epsilon = EPSILON,
        .gamma_bias = layer->gamma_bias,
        .recv_residual = device[LAYER_RECV_RESIDUAL],
        .recv = device[LAYER_RECV],
        .scale = (float *)device[LAYER_SEND_SCALES],
        .recv_scales = (float *)device[LAYER_RECV_SCALES],
    };
}

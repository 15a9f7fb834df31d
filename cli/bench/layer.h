/* Inputs and expected outputs for dispatch, combine and the fused norm, made with no code of the
 * kernels'. The tests use them too. */
#pragma once

#include <gdactl/experts.h>
#include <gdactl/norm.h>

#include "dataplane/private.h"

enum layer_routing {
    LAYER_UNIFORM,    /* each token has top_k different experts */
    LAYER_RAGGED,     /* ranks have from none to all of the tokens, and ids repeat or are -1 */
    LAYER_ONE_EXPERT, /* every token has only the last */
};

enum layer_array {
    LAYER_SEND,
    LAYER_SEND_SCALES,
    LAYER_IDS,
    LAYER_WEIGHTS,
    LAYER_RESIDUAL,
    LAYER_GAMMA,
    LAYER_RESULTS,
    LAYER_RESULT_WEIGHTS,
    LAYER_RECV, /* the first output */
    LAYER_RECV_SCALES,
    LAYER_COUNTS,
    LAYER_SOURCES,
    LAYER_RECV_IDS,
    LAYER_RECV_WEIGHTS,
    LAYER_RECV_RESIDUAL,
    LAYER_COMBINED,
    LAYER_COMBINED_WEIGHTS,
    LAYER_HANDLE, /* is not checked */
    LAYER_ARRAYS,
};

/* An array that has no bytes is NULL. On the host, an output has what it should get. */
struct layer_memory {
    char *device[LAYER_ARRAYS], *host[LAYER_ARRAYS];
    size_t bytes[LAYER_ARRAYS];
    struct gda_block block;
    bool registered;
    gda_buffer *buffer;
    char *image;
};

struct expert_layer {
    gda_comm *comm;
    gda_experts *experts;
    gda_experts_options options;
    enum layer_routing routing;
    unsigned tokens;
    uint64_t routing_seed, seed; /* the second is for the values */
    uint64_t masked;             /* a bit for each rank */
    bool fp8, sends_fp8;
    unsigned scale_flags;
    bool combines;
    bool every_output; /* also those that inference does without */
    size_t capacity;   /* 0 is filled in with what the routing needs */
    /* Filled in: */
    size_t rows, received;
    struct layer_memory memory;
};

struct norm_layer {
    gda_comm *comm;
    gda_norm *norm;
    unsigned hidden, tokens;
    gda_type type;
    uint64_t seed;
    bool in_place, no_residual, one_scale, group_scales;
    float gamma_bias;
    struct layer_memory memory;
};

/* layer_memory.c */
/* Allocates arrays of the `bytes` that are set. If `registered`, waits until the team maps them. */
gda_status layer_allocate(gda_comm *comm, struct layer_memory *memory);
/* On a GPU this waits for the process's kernels. */
void layer_free(gda_comm *comm, struct layer_memory *memory);
/* Sets every byte on both sides to a value that is no result. */
gda_status layer_paint(gda_comm *comm, struct layer_memory *memory);
gda_status layer_upload_inputs(gda_comm *comm, const struct layer_memory *memory);
/* Counts the 16-bit words that differ in the outputs, or in the gaps after them. */
gda_status layer_check(gda_comm *comm, const struct layer_memory *memory, uint64_t *wrong);

/* Rows are made of groups of 128 values from a small pool, so that long ones are quick to check. */
#define LAYER_POOL 61
struct layer_group {
    uint16_t codes[128];
    float values[128];
    uint8_t fp8[128];
    float scale;
};
void layer_random_group(gda_type type, uint64_t seed, uint64_t number, struct layer_group *group);
/* Fills in the last two fields from the values. */
void layer_quantise(struct layer_group *group, bool rounds);

/* expert_layer.c */
gda_status expert_layer_allocate(struct expert_layer *layer);
/* Writes the inputs for the seeds, and works out the outputs of a dispatch and of its combine. */
gda_status expert_layer_fill(struct expert_layer *layer);
gda_dispatch_args expert_layer_dispatch(const struct expert_layer *layer);
gda_combine_args expert_layer_combine(const struct expert_layer *layer);

/* norm_layer.c */
gda_status norm_layer_allocate(struct norm_layer *layer);
gda_status norm_layer_fill(struct norm_layer *layer);
gda_norm_args norm_layer_args(const struct norm_layer *layer);

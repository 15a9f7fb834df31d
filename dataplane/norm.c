/* The calls of <gdactl/norm.h>: lays out the window, checks arguments and launches. */
#include <stdlib.h>
#include <sys/param.h>

#include <gdactl/norm.h>

#include "dataplane/base/options.h"
#include "dataplane/grid.h"

#define MAX_HIDDEN (GDA_NORM_GROUPS * GDA_SCALE_VALUES)
#define MAX_KERNEL_BYTES (UINT64_C(1) << 30) /* a kernel counts vectors in 32 bits */
/* The longest calls of up to 4 ranks that are polled, and that take one trip. More ranks poll half
 * as much, and always take two trips. Two ranks always take one. */
#define GPU_POLLED_BYTES (UINT64_C(512) << 10)
#define GPU_ONE_SHOT_BYTES (UINT64_C(32) << 10)
#define CPU_POLLED_BYTES UINT64_C(4096)
#define CPU_ONE_SHOT_BYTES UINT64_C(1024)

struct gda_norm {
    gda_comm *comm;
    gda_window *window; /* which owns this */
    uint64_t max_tokens, polled_bytes, one_shot_bytes;
    struct gda_norm_call call; /* what all calls have in common */
};

/* The vectors that each rank reduces at most. */
static uint64_t share_of(uint64_t bytes, uint64_t ranks)
{
    return howmany(bytes / (2 * GDA_SCALE_VALUES), ranks) * (GDA_SCALE_VALUES / 8);
}

/* Returns the window's bytes. Its plain data also holds the sum that several teams make. */
static uint64_t lay_out(gda_norm *norm)
{
    struct gda_norm_call *call = &norm->call;
    uint64_t ranks = (uint64_t)norm->comm->boot.largest_team;
    uint64_t bytes = norm->max_tokens * call->hidden * 2;
    uint64_t polled = MAX(2 * ranks * share_of(MIN(bytes, norm->polled_bytes), ranks),
                          ranks * MIN(bytes, norm->one_shot_bytes) / 16);

    call->flags_at = 2 * GDA_BARRIERS * sizeof(uint64_t);
    call->flags_bytes = GDA_BARRIERS * ranks * sizeof(uint64_t);
    call->sets_at = call->flags_at + 2 * call->flags_bytes;
    call->headers = (uint32_t)roundup(ranks, GDA_SCALE_VALUES / 8);
    call->set_bytes = 16 * (call->headers + polled);
    call->plain_at = call->sets_at + GDA_NORM_SETS * call->set_bytes;
    call->half_bytes = 2 * ranks * share_of(bytes, ranks) * 16;
    return call->plain_at + (norm->comm->boot.teams > 1 ? 1 : 2) * call->half_bytes;
}

static gda_status agree_on_shape(gda_comm *comm, gda_status mine, unsigned hidden,
                                 unsigned max_tokens)
{
    uint64_t own = (uint64_t)hidden << 32 | max_tokens, *all = NULL;

    if (!hidden || hidden % GDA_SCALE_VALUES || hidden > MAX_HIDDEN || !max_tokens)
        mine = gda_fail(GDA_ERR_INVALID,
                        "gda_norm_create: hidden (%u) must be a multiple of 128 up to %u, and "
                        "max_tokens (%u) at least 1",
                        hidden, MAX_HIDDEN, max_tokens);
    gda_status status =
        gda_bootstrap_gather(&comm->boot, GDA_STEP_WINDOW, mine, &own, sizeof own, &all);
    for (int rank = 1; status == GDA_OK && rank < comm->boot.size; rank++)
        if (all[rank] != all[0])
            status =
                gda_fail(GDA_ERR_MISMATCH,
                         "gda_norm_create: ranks 0 and %d disagree on hidden or max_tokens", rank);
    free(all);
    return status;
}

gda_status gda_norm_create(gda_comm *comm, unsigned hidden, unsigned max_tokens, gda_norm **norm)
{
    GDA_TRY(gda_comm_status(comm));
    gda_norm *made = calloc(1, sizeof *made);
    gda_status status = !norm   ? GDA_FAIL(GDA_ERR_INVALID, "gda_norm_create: norm is NULL")
                        : !made ? gda_out_of_memory()
                                : GDA_OK;

    if (status == GDA_OK)
        status = gda_grid_open(comm, comm->collectives.limits.blocks);
    status = agree_on_shape(comm, status, hidden, max_tokens);
    if (status == GDA_OK && made && hidden) {
        *made = (gda_norm){
            comm,
            NULL,
            MIN(max_tokens, MAX_KERNEL_BYTES / 2 / hidden),
            comm->device.gpu < 0 ? CPU_POLLED_BYTES : GPU_POLLED_BYTES,
            comm->device.gpu < 0 ? CPU_ONE_SHOT_BYTES : GPU_ONE_SHOT_BYTES,
            {.comm = comm->rma.handle, .hidden = hidden, .per_row = gda_divisor_of(hidden / 8)}};
        status = gda_window_alloc(comm, lay_out(made), &made->window);
    }
    if (status != GDA_OK || !made || !made->window || !norm) {
        free(made);
        return status;
    }
    made->call.window = made->window->handle;
    *norm = made->window->user = made;
    return GDA_OK;
}

gda_status gda_norm_destroy(gda_norm *norm)
{
    return norm ? gda_window_free(norm->window) : GDA_OK;
}

static gda_status check(const gda_norm_args *args, const gda_norm *norm)
{
    size_t values = args->tokens * norm->call.hidden;
    bool fp8 = args->scale || args->recv_scales;

    GDA_TRY(gda_control_check_resumed(&norm->comm->control));
    if (args->type != GDA_BFLOAT16 && args->type != GDA_FLOAT16)
        return gda_fail(GDA_ERR_INVALID, "the type must be GDA_BFLOAT16 or GDA_FLOAT16");
    if (args->tokens > SIZE_MAX / 2 / MAX_HIDDEN)
        return gda_fail(GDA_ERR_INVALID, "%zu tokens are too many", args->tokens);
    if (args->scale && args->recv_scales)
        return gda_fail(GDA_ERR_INVALID, "give scale or recv_scales, and not both");
    enum {
        SEND,
        RESIDUAL,
        GAMMA,
        RECV_RESIDUAL,
        RECV
    };
    const struct gda_array arrays[] = {
        {"send", args->send, 2 * values, 16, false},
        {"residual", args->residual, 2 * values, 16, true},
        {"gamma", args->gamma, 2 * (size_t)norm->call.hidden, 16, false},
        {"recv_residual", args->recv_residual, 2 * values, 16, false},
        {"recv", args->recv, fp8 ? values : 2 * values, 16, false},
        {"scale", args->scale, 4, 4, true},
        {"recv_scales", args->recv_scales, values / GDA_SCALE_VALUES * 4, 4, true},
    };
    GDA_TRY(gda_check_arrays(&norm->comm->collectives, arrays, sizeof arrays / sizeof *arrays));
    for (int output = RECV_RESIDUAL; output <= RECV; output++)
        for (int other = SEND; other < output; other++) {
            bool in_place = other <= RESIDUAL && arrays[other].start == arrays[output].start &&
                            arrays[other].bytes == arrays[output].bytes;
            if (!in_place && gda_arrays_overlap(&arrays[output], &arrays[other]))
                return gda_fail(GDA_ERR_INVALID, "%s overlaps %s", arrays[output].name,
                                arrays[other].name);
        }
    return GDA_OK;
}

/* The rows from `first` on, as far as one kernel takes them. */
static gda_status launch(const gda_norm_args *args, gda_norm *norm, size_t first, void *stream)
{
    struct gda_collectives *state = &norm->comm->collectives;
    struct gda_norm_call call = norm->call;
    size_t skipped = first * call.hidden;

    call.comm.wait.timeout = norm->comm->rma.handle.wait.timeout;
    call.ranks = (uint32_t)norm->comm->boot.size;
    call.tokens = (uint32_t)MIN(args->tokens - first, norm->max_tokens);
    call.signature = (uint64_t)args->tokens << 1 | (args->type == GDA_FLOAT16);
    call.epsilon = args->epsilon;
    call.gamma_bias = args->gamma_bias;
    call.send = (const char *)args->send + 2 * skipped;
    call.residual = args->residual ? (const char *)args->residual + 2 * skipped : NULL;
    call.gamma = args->gamma;
    call.scale = args->scale;
    call.recv = (char *)args->recv + (args->scale || args->recv_scales ? 1 : 2) * skipped;
    call.recv_residual = (char *)args->recv_residual + 2 * skipped;
    call.recv_scales = args->recv_scales ? args->recv_scales + skipped / GDA_SCALE_VALUES : NULL;

    uint64_t bytes = 2 * (uint64_t)call.tokens * call.hidden;
    if (norm->comm->boot.teams > 1 || !call.window.mapped) {
        char *sum = norm->window->base + call.plain_at;
        GDA_TRY(
            gda_collective_run(state,
                               &(struct gda_collective){GDA_FUNC_ALL_REDUCE, call.send, sum,
                                                        bytes / 2, args->type, GDA_SUM, 0, NULL},
                               stream));
        call.send = sum;
        call.ranks = 1;
    } else {
        gda_note_bytes(state, bytes);
    }
    call.per_rank = gda_divisor_of(call.ranks);
    call.one_shot =
        call.ranks == 2 || (call.ranks > 2 && call.ranks <= 4 && bytes <= norm->one_shot_bytes);
    bool polled = call.ranks > 1 && bytes <= norm->polled_bytes >> (call.ranks > 4);
    call.vectors = (uint32_t)(bytes / 16);
    call.share = call.one_shot ? call.vectors : (uint32_t)share_of(bytes, call.ranks);
    call.per_share = gda_divisor_of(call.share);
    call.polled_vectors = call.headers + (polled ? call.ranks * call.share : 0) +
                          (polled && !call.one_shot ? call.vectors : 0);
    call.rows_at_once = MAX_HIDDEN / call.hidden;
    call.grid = gda_grid_of(norm->comm, state->limits.blocks);
    if (call.ranks > 2 && !polled)
        call.input =
            gda_grid_pointers(norm->comm, &(struct gda_array){"send", call.send, bytes, 16, false});
    unsigned kernel =
        args->type == GDA_FLOAT16 ? GDA_KERNEL_NORM_FLOAT16 : GDA_KERNEL_NORM_BFLOAT16;
    /* Each block counts the calls, so the grid is always the same. */
    return gda_launch_in_order(state, kernel + polled, state->limits.blocks, state->limits.lanes,
                               &call, stream);
}

gda_status gda_all_reduce_norm(const gda_norm_args *given, gda_norm *norm, void *stream)
{
    gda_norm_args args;

    if (!norm)
        return gda_fail(GDA_ERR_INVALID, "all_reduce_norm: norm is NULL");
    gda_buffers_begin_call(&norm->comm->buffers, stream);
    gda_status status = gda_options_copy(&args, sizeof args, given, "gda_norm_args");
    if (status == GDA_OK)
        status = check(&args, norm);
    if (status != GDA_OK)
        status = gda_fail(status, "all_reduce_norm: %s", gda_last_error());
    for (size_t first = 0; status == GDA_OK && first < args.tokens; first += norm->max_tokens)
        status = launch(&args, norm, first, stream);
    gda_buffers_end_call(&norm->comm->buffers);
    return status;
}

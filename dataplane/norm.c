/* The calls of <gdactl/norm.h>: lays out the window, checks arguments and launches. */
#include <stdlib.h>
#include <sys/param.h>

#include <gdactl/norm.h>

#include "dataplane/base/options.h"
#include "dataplane/comm.h"
#include "devkernels/launch/experts.h"

#define MAX_HIDDEN (GDA_NORM_GROUPS * GDA_SCALE_VALUES)
#define MAX_KERNEL_BYTES (UINT64_C(1) << 30) /* a kernel counts vectors in 32 bits */
/* The longest calls that travel as packets, which are twice the bytes but need no fence. Two ranks
 * send each packet only once, and take twice this. */
#define GPU_PACKET_BYTES (UINT64_C(256) << 10)
#define CPU_PACKET_BYTES UINT64_C(2048)

struct gda_norm {
    gda_comm *comm;
    gda_window *window; /* which owns this */
    uint64_t max_tokens, packet_bytes;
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
    uint64_t packed = 2 * ranks * share_of(MIN(bytes, norm->packet_bytes), ranks);

    call->sets_at = GDA_NORM_BLOCKS * sizeof(uint64_t);
    call->flags_at = GDA_NORM_PACKETS_AT + 32 * packed;
    call->packets = (uint32_t)(call->flags_at / 16);
    call->set_bytes = call->flags_at + GDA_NORM_BLOCKS * ranks * sizeof(uint64_t);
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

    status = agree_on_shape(comm, status, hidden, max_tokens);
    if (status == GDA_OK && made && hidden) {
        *made = (gda_norm){comm,
                           NULL,
                           MIN(max_tokens, MAX_KERNEL_BYTES / 2 / hidden),
                           comm->device.gpu < 0 ? CPU_PACKET_BYTES
                                                : GPU_PACKET_BYTES << (comm->boot.size == 2),
                           {.comm = comm->rma.handle,
                            .hidden = hidden,
                            .rows_at_once = MAX_HIDDEN / hidden,
                            .per_row = gda_divisor_of(hidden / 8)}};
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
    if (values && (args->recv == args->recv_residual ||
                   (fp8 && (args->recv == args->send || args->recv == args->residual))))
        return gda_fail(GDA_ERR_INVALID, "recv overlaps a buffer that is still needed");
    const struct gda_array arrays[] = {
        {"send", args->send, 2 * values, 16, false},
        {"residual", args->residual, 2 * values, 16, true},
        {"gamma", args->gamma, 2 * (size_t)norm->call.hidden, 16, false},
        {"recv_residual", args->recv_residual, 2 * values, 16, false},
        {"recv", args->recv, fp8 ? values : 2 * values, 16, false},
        {"scale", args->scale, 4, 4, true},
        {"recv_scales", args->recv_scales, values / GDA_SCALE_VALUES * 4, 4, true},
    };
    return gda_check_arrays(&norm->comm->collectives, arrays, sizeof arrays / sizeof *arrays);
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
    call.signature = (uint32_t)args->tokens << 1 | (args->type == GDA_FLOAT16);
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
        GDA_TRY(gda_all_reduce(call.send, sum, bytes / 2, args->type, GDA_SUM, norm->comm, stream));
        call.send = sum;
        call.ranks = 1;
    }
    call.per_rank = gda_divisor_of(call.ranks);
    call.one_shot = call.ranks <= 2;
    call.share = (uint32_t)share_of(bytes, call.ranks);
    unsigned kernel =
        args->type == GDA_FLOAT16 ? GDA_KERNEL_NORM_FLOAT16 : GDA_KERNEL_NORM_BFLOAT16;
    bool packets = call.ranks > 1 && bytes <= norm->packet_bytes;
    /* Each block counts the calls, so the grid is always the same. */
    return gda_launch_in_order(state, kernel + packets, state->limits.blocks, state->limits.lanes,
                               &call, stream);
}

gda_status gda_all_reduce_norm(const gda_norm_args *given, gda_norm *norm, void *stream)
{
    gda_norm_args args;

    if (!norm)
        return gda_fail(GDA_ERR_INVALID, "all_reduce_norm: norm is NULL");
    gda_status status = gda_options_copy(&args, sizeof args, given, "gda_norm_args");
    if (status == GDA_OK)
        status = check(&args, norm);
    if (status != GDA_OK)
        return gda_fail(status, "all_reduce_norm: %s", gda_last_error());
    for (size_t first = 0; first < args.tokens; first += norm->max_tokens)
        GDA_TRY(launch(&args, norm, first, stream));
    return GDA_OK;
}

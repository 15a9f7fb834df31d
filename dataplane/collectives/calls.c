/* Checks a collective's arguments, and launches it. */
#include "dataplane/collectives/collectives.h"

/* Above this size, a kernel can afford to tell the host that it has ended. */
#define REPORT_END_BYTES (UINT64_C(4) << 20)

/* A buffer holds `count` elements, or that many for each rank. */
static const struct buffer_use {
    bool reduces, sliced_send, sliced_recv;
} kinds[GDA_FUNCS] = {
    [GDA_FUNC_REDUCE_SCATTER] = {.reduces = true, .sliced_send = true},
    [GDA_FUNC_ALL_REDUCE] = {.reduces = true},
    [GDA_FUNC_REDUCE] = {.reduces = true},
    [GDA_FUNC_ALL_GATHER] = {.sliced_recv = true},
    [GDA_FUNC_ALL_TO_ALL] = {.sliced_send = true, .sliced_recv = true},
};

struct buffer {
    char *start;
    size_t bytes; /* 0 where this rank has no use for it */
    struct gda_mapping mapping;
};

struct call {
    const struct gda_collective *collective;
    struct buffer_use kind;
    size_t bytes; /* of `count` elements */
    struct buffer send, recv;
    gda_parts *parts; /* room for a copy, which only an all-to-all-v fills in */
};

static gda_status measure(size_t count, gda_type type, int times, size_t *bytes)
{
    if (__builtin_mul_overflow(count, (size_t)GDA_SIZE_OF(type) * (size_t)times, bytes) ||
        *bytes > SIZE_MAX / 2)
        return gda_fail(GDA_ERR_INVALID, "%zu elements%s do not fit in memory", count,
                        times > 1 ? " for each rank" : "");
    return GDA_OK;
}

static gda_status check_parts(struct gda_collectives *state, struct call *call)
{
    gda_parts *parts = call->parts;
    size_t bytes = (size_t)state->boot->size * sizeof(uint64_t);

    if (!call->collective->parts)
        return gda_fail(GDA_ERR_INVALID, "parts is NULL");
    GDA_TRY(gda_options_copy(parts, sizeof *parts, call->collective->parts, "gda_parts"));
    if (parts->flags & ~(unsigned)(GDA_LEARN_COUNTS | GDA_PACK_OFFSETS))
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of flags for parts", parts->flags);

    const struct {
        const char *name;
        const uint64_t *start;
        bool written;
    } arrays[] = {
        {"send_counts", parts->send_counts, false},
        {"send_offsets", parts->send_offsets, false},
        {"recv_counts", parts->recv_counts, parts->flags & GDA_LEARN_COUNTS},
        {"recv_offsets", parts->recv_offsets, parts->flags & GDA_PACK_OFFSETS},
    };
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) {
        if (arrays[i].written && !arrays[i].start)
            continue;
        GDA_TRY(gda_check_buffer(state, arrays[i].name, arrays[i].start, bytes, GDA_UINT64, NULL));
        for (size_t j = 0; j < i; j++)
            if ((arrays[i].written || arrays[j].written) &&
                (uintptr_t)arrays[i].start - (uintptr_t)arrays[j].start + bytes - 1 < 2 * bytes - 1)
                return gda_fail(GDA_ERR_INVALID, "%s overlaps %s", arrays[i].name, arrays[j].name);
    }
    GDA_TRY(measure(parts->send_capacity, call->collective->type, 1, &call->send.bytes));
    return measure(parts->recv_capacity, call->collective->type, 1, &call->recv.bytes);
}

static gda_status check_sizes(struct gda_collectives *state, struct call *call)
{
    const struct gda_collective *collective = call->collective;
    int size = state->boot->size;
    bool is_root = collective->root == state->boot->rank;
    size_t whole;

    if (collective->func == GDA_FUNC_ALL_TO_ALL_V)
        return check_parts(state, call);
    if (collective->root < 0 || collective->root >= size)
        return gda_fail(GDA_ERR_INVALID, "the root is %d, and there are %d ranks", collective->root,
                        size);
    GDA_TRY(measure(collective->count, collective->type,
                    call->kind.sliced_send || call->kind.sliced_recv ? size : 1, &whole));
    call->bytes = collective->count * GDA_SIZE_OF(collective->type);
    if (collective->func != GDA_FUNC_BROADCAST || is_root)
        call->send.bytes = call->kind.sliced_send ? whole : call->bytes;
    if (collective->func != GDA_FUNC_REDUCE || is_root)
        call->recv.bytes = call->kind.sliced_recv ? whole : call->bytes;
    return GDA_OK;
}

static gda_status check_overlap(const struct gda_collectives *state, struct call *call)
{
    uintptr_t send = (uintptr_t)call->send.start, recv = (uintptr_t)call->recv.start;
    size_t own = call->bytes * (size_t)state->boot->rank;

    if (!call->send.bytes || !call->recv.bytes || recv >= send + call->send.bytes ||
        send >= recv + call->recv.bytes)
        return GDA_OK;
    if (call->collective->func == GDA_FUNC_ALL_TO_ALL_V)
        return gda_fail(GDA_ERR_INVALID, "recv overlaps send");
    if (send + (call->kind.sliced_send ? own : 0) != recv + (call->kind.sliced_recv ? own : 0))
        return gda_fail(GDA_ERR_INVALID,
                        "recv overlaps send, and is not where it would be in place");
    /* Peers would read slices that this rank is overwriting. */
    if (call->collective->func == GDA_FUNC_ALL_TO_ALL)
        call->send.mapping = (struct gda_mapping){0};
    return GDA_OK;
}

/* An empty call still synchronises with the other ranks, whose calls may not be empty. */
static gda_status check_buffer(struct gda_collectives *state, const char *name, gda_type type,
                               struct buffer *buffer)
{
    if (buffer->bytes)
        return gda_check_buffer(state, name, buffer->start, buffer->bytes, type, &buffer->mapping);
    buffer->start = (char *)state->rma->handle.control; /* something that offsets may be added to */
    return GDA_OK;
}

static gda_status check(struct gda_collectives *state, struct call *call)
{
    if (!state)
        return GDA_FAIL(GDA_ERR_INVALID, "comm is NULL");
    if (!state->boot->complete)
        return gda_fail(
            GDA_ERR_UNREACHABLE,
            "it needs all %d ranks to be peers of each other, and some are not connected",
            state->boot->size);
    if (!state->limits.all_to_all_chunk)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%d ranks are too many to stage for",
                        state->boot->size);
    GDA_TRY(gda_check_type(call->collective->type));
    GDA_TRY(check_sizes(state, call));
    GDA_TRY(check_buffer(state, "send", call->collective->type, &call->send));
    GDA_TRY(check_buffer(state, "recv", call->collective->type, &call->recv));
    GDA_TRY(check_overlap(state, call));
    return gda_net_connect_all(state->rma->net);
}

static gda_status fill_common(struct gda_collectives *state, const struct call *call,
                              struct gda_common *common)
{
    const struct gda_collective *collective = call->collective;

    common->func = (uint8_t)collective->func;
    common->type = (uint8_t)collective->type;
    GDA_TRY(gda_set_op(state, collective->op, common));
    common->signature = GDA_SIGNATURE(collective->func, collective->type, common->op,
                                      collective->root, (uint64_t)collective->count);
    common->send = call->send.start;
    common->recv = call->recv.start;
    common->reports_end = !state->limits.shape.gpu || state->limits.shape.teams > 1 ||
                          call->send.bytes + call->recv.bytes > REPORT_END_BYTES;
    common->comm.wait.timeout = state->rma->handle.wait.timeout;
    return GDA_OK;
}

static void fill_small(const struct call *call, struct gda_plan plan,
                       struct gda_one_shot_call *small)
{
    const gda_dev_comm *handle = &small->common.comm;
    enum gda_func func = call->collective->func;
    struct gda_member_range all = {0, (uint16_t)handle->members},
                            root = {(uint16_t)call->collective->root, 1};
    struct gda_member_range if_root = {0, root.first == handle->rank ? all.count : 0};

    small->bytes = (uint32_t)call->bytes;
    small->send_stride = call->kind.sliced_send ? small->bytes : 0;
    small->recv_stride = call->kind.sliced_recv ? small->bytes : 0;
    small->lead = 1 + (small->common.op == GDA_PREMUL_SUM);
    small->width = small->lead + plan.units;
    small->reciprocal = ((1U << GDA_RECIPROCAL_BITS) + small->width - 1) / small->width;
    small->destinations = func == GDA_FUNC_REDUCE      ? root
                          : func == GDA_FUNC_BROADCAST ? if_root
                                                       : all;
    small->sources = func == GDA_FUNC_BROADCAST ? root : func == GDA_FUNC_REDUCE ? if_root : all;
    small->reduces = call->kind.reduces && small->sources.count;
}

static unsigned small_kernel(const struct gda_one_shot_call *small, struct gda_plan plan)
{
    const struct gda_common *common = &small->common;
    bool short_sum =
        (common->func == GDA_FUNC_ALL_REDUCE || common->func == GDA_FUNC_REDUCE_SCATTER) &&
        common->op == GDA_SUM && ((uintptr_t)common->send | small->bytes) % 8 == 0 &&
        small->width * (unsigned)common->comm.members <= plan.lanes;

    return !short_sum                     ? GDA_KERNEL_ONE_SHOT
           : common->type == GDA_FLOAT32  ? GDA_KERNEL_SUM_FLOAT32
           : common->type == GDA_BFLOAT16 ? GDA_KERNEL_SUM_BFLOAT16
           : common->type == GDA_FLOAT16  ? GDA_KERNEL_SUM_FLOAT16
                                          : GDA_KERNEL_ONE_SHOT;
}

static struct gda_peer_pointers peer_pointers(const struct gda_collectives *state,
                                              struct buffer buffer, bool wanted)
{
    if (!wanted || !buffer.bytes || state->boot->members == 1)
        return (struct gda_peer_pointers){.offset = (uintptr_t)buffer.start};
    return buffer.mapping.pointers;
}

static bool is_released(struct buffer buffer, bool wanted)
{
    return !wanted || !buffer.bytes || (buffer.mapping.on_gpu && !buffer.mapping.pointers.serial);
}

static struct gda_plan fill_large(const struct gda_collectives *state, const struct call *call,
                                  struct gda_large_call *large)
{
    enum gda_func func = call->collective->func;
    uint64_t ranks = (uint64_t)state->boot->size;
    bool sliced = call->kind.sliced_send || call->kind.sliced_recv;
    bool exchanges = func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V;
    const gda_parts *parts = call->parts;

    large->broadcast_root = func == GDA_FUNC_BROADCAST ? call->collective->root : -1;
    large->reduce_root = func == GDA_FUNC_REDUCE ? call->collective->root : -1;
    large->count = call->collective->count;
    large->total = sliced ? ranks * call->bytes : call->bytes;
    /* Slices start on cache lines, so that no two ranks write the same one. */
    large->slice = sliced ? call->bytes : ((call->bytes + ranks - 1) / ranks + 127) / 128 * 128;
    large->send = peer_pointers(state, call->send, func != GDA_FUNC_ALL_GATHER);
    large->recv = peer_pointers(state, call->recv, func != GDA_FUNC_REDUCE_SCATTER);
    /* A barrier must also publish what was written to other memory. */
    large->common.skips_release =
        func != GDA_FUNC_BARRIER && state->limits.shape.teams == 1 &&
        is_released(call->send, func != GDA_FUNC_ALL_GATHER) &&
        is_released(call->recv, func != GDA_FUNC_REDUCE_SCATTER && !exchanges);
    if (func == GDA_FUNC_ALL_TO_ALL_V)
        large->varying = (struct gda_varying){parts->send_counts,
                                              parts->send_offsets,
                                              parts->recv_counts,
                                              parts->recv_offsets,
                                              parts->send_capacity,
                                              parts->recv_capacity,
                                              parts->flags & GDA_LEARN_COUNTS,
                                              parts->flags & GDA_PACK_OFFSETS};

    /* Only the kernel knows the sizes of varying parts. */
    struct gda_plan plan =
        gda_policy_large(&state->limits, func == GDA_FUNC_ALL_TO_ALL_V ? UINT64_MAX : large->slice,
                         exchanges ? state->limits.all_to_all_chunk : state->limits.chunk);
    large->chunk = plan.chunk;
    return plan;
}

/* Leaves the arguments in the communicator, in `small` if the plan has packets. */
static gda_status prepare(const struct gda_collective *collective, struct gda_collectives *state,
                          unsigned *kernel, struct gda_plan *chosen)
{
    enum gda_func func = collective->func;
    gda_parts parts;
    struct call call = {collective, kinds[func], .send.start = (char *)collective->send,
                        .recv.start = collective->recv, .parts = &parts};
    struct gda_plan plan = {0};

    gda_status status = check(state, &call);
    /* Packets do not order other memory, so they cannot serve for a barrier. */
    if (status == GDA_OK && func != GDA_FUNC_BARRIER && func != GDA_FUNC_ALL_TO_ALL_V)
        plan = gda_policy_small(&state->limits, call.bytes);
    if (status == GDA_OK)
        status =
            fill_common(state, &call, plan.units ? &state->small.common : &state->large.common);
    if (status != GDA_OK)
        return GDA_FAIL(status, "%s: %s", gda_func_name(func), gda_last_error());

    if (plan.units) {
        fill_small(&call, plan, &state->small);
        *kernel = small_kernel(&state->small, plan);
    } else {
        plan = fill_large(state, &call, &state->large);
        *kernel = func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V
                      ? GDA_KERNEL_ALL_TO_ALL
                      : GDA_KERNEL_TWO_SHOT;
    }
    gda_note_call(state, plan.units ? &state->small.common : &state->large.common, *kernel,
                  call.bytes);
    *chosen = plan;
    return GDA_OK;
}

gda_status gda_collective_run(struct gda_collectives *state,
                              const struct gda_collective *collective, void *stream)
{
    unsigned kernel = 0;
    struct gda_plan plan = {0};

    GDA_TRY(prepare(collective, state, &kernel, &plan));
    return gda_launch_in_order(state, kernel, plan.blocks, plan.lanes,
                               plan.units ? (const void *)&state->small : &state->large, stream);
}

gda_status gda_collective_plan(struct gda_collectives *state,
                               const struct gda_collective *collective, struct gda_launch *launch)
{
    struct gda_plan plan = {0};

    GDA_TRY(prepare(collective, state, &launch->kernel, &plan));
    launch->blocks = plan.blocks;
    launch->lanes = plan.lanes;
    if (plan.units)
        launch->args.small = state->small;
    else
        launch->args.large = state->large;
    return GDA_OK;
}

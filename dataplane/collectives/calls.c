/* Checks a collective's arguments, and launches it. */
#include <string.h>

#include "dataplane/collectives/call.h"

static const struct gda_buffer_use kinds[GDA_FUNCS] = {
    [GDA_FUNC_REDUCE_SCATTER] = {.reduces = true, .sliced_send = true},
    [GDA_FUNC_ALL_REDUCE] = {.reduces = true},
    [GDA_FUNC_REDUCE] = {.reduces = true},
    [GDA_FUNC_ALL_GATHER] = {.sliced_recv = true},
    [GDA_FUNC_ALL_TO_ALL] = {.sliced_send = true, .sliced_recv = true},
};

static gda_status measure(size_t count, gda_type type, int times, size_t *bytes)
{
    if (__builtin_mul_overflow(count, (size_t)GDA_SIZE_OF(type) * (size_t)times, bytes) ||
        *bytes > SIZE_MAX / 2)
        return gda_fail(GDA_ERR_INVALID, "%zu elements%s do not fit in memory", count,
                        times > 1 ? " for each rank" : "");
    return GDA_OK;
}

static gda_status check_parts(struct gda_collectives *state, struct gda_checked_call *call)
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

static gda_status check_sizes(struct gda_collectives *state, struct gda_checked_call *call)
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

static gda_status check_overlap(const struct gda_collectives *state, struct gda_checked_call *call)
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
                               struct gda_operand *buffer)
{
    if (buffer->bytes)
        return gda_check_buffer(state, name, buffer->start, buffer->bytes, type, &buffer->mapping);
    buffer->start = (char *)state->rma->handle.control; /* something that offsets may be added to */
    return GDA_OK;
}

static gda_status check(struct gda_collectives *state, struct gda_checked_call *call)
{
    if (!state)
        return GDA_FAIL(GDA_ERR_INVALID, "comm is NULL");
    if (!state->boot->complete)
        return gda_fail(
            GDA_ERR_UNREACHABLE,
            "it needs all %d ranks to be peers of each other, and some are not connected",
            state->boot->size);
    GDA_TRY(gda_control_check_resumed(state->control));
    GDA_TRY(gda_check_type(call->collective->type));
    GDA_TRY(check_sizes(state, call));
    GDA_TRY(check_buffer(state, "send", call->collective->type, &call->send));
    GDA_TRY(check_buffer(state, "recv", call->collective->type, &call->recv));
    GDA_TRY(check_overlap(state, call));
    return state->boot->teams > 1 ? gda_inter_team_connect(state, call->collective->func) : GDA_OK;
}

static gda_status prepare(const struct gda_collective *collective, struct gda_collectives *state,
                          struct gda_prepared *prepared)
{
    gda_parts parts;
    struct gda_checked_call call = {collective, kinds[collective->func],
                                    .send.start = (char *)collective->send,
                                    .recv.start = collective->recv, .parts = &parts};

    gda_status status = check(state, &call);
    if (status == GDA_OK)
        status = gda_call_prepare(state, &call, prepared);
    if (status != GDA_OK)
        return GDA_FAIL(status, "%s: %s", gda_func_name(collective->func), gda_last_error());
    return GDA_OK;
}

gda_status gda_collective_run(struct gda_collectives *state,
                              const struct gda_collective *collective, void *stream)
{
    struct gda_prepared ready;

    GDA_TRY(prepare(collective, state, &ready));
    return gda_launch_in_order(state, ready.plan.kernel, ready.plan.blocks, ready.plan.lanes,
                               ready.args, stream);
}

gda_status gda_collective_plan(struct gda_collectives *state,
                               const struct gda_collective *collective, struct gda_launch *launch)
{
    struct gda_prepared ready;

    GDA_TRY(prepare(collective, state, &ready));
    launch->kernel = ready.plan.kernel;
    launch->blocks = ready.plan.blocks;
    launch->lanes = ready.plan.lanes;
    memcpy(&launch->args, ready.args, ready.bytes);
    return GDA_OK;
}

/* Checks the types, buffers and operations of calls, and keeps users' own operations. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/collectives/collectives.h"
#include "dataplane/engine/exports.h"

gda_status gda_check_type(gda_type type)
{
    if ((unsigned)type >= GDA_TYPES)
        return GDA_FAIL(GDA_ERR_INVALID, "%d is not a gda_type", (int)type);
    return GDA_OK;
}

static struct gda_mapping window_mapping(const struct gda_collectives *state,
                                         const gda_window *window, const char *start)
{
    if (!window || !window->handle.mapped)
        return (struct gda_mapping){0};
    return (struct gda_mapping){{window->views, (uint64_t)(start - window->handle.base), 0},
                                (const uint64_t *)(window->extents + state->boot->size),
                                window->on_gpu};
}

gda_status gda_check_buffer(struct gda_collectives *state, const char *name, const void *start,
                            size_t bytes, gda_type type, struct gda_mapping *mapping)
{
    int outer;

    if (!start || (uintptr_t)start & (GDA_SIZE_OF(type) - 1) ||
        bytes > UINTPTR_MAX - (uintptr_t)start)
        return gda_fail(GDA_ERR_INVALID, "%s is %p, which cannot hold elements of %u bytes", name,
                        start, GDA_SIZE_OF(type));
    const gda_window *found = gda_ranges_find(&state->windows->by_address, start, bytes);
    if (mapping)
        *mapping = window_mapping(state, found, start);
    if (found)
        return GDA_OK;
    /* The caller's own memory may go on past what it has registered. */
    found = gda_ranges_find(&state->windows->by_address, start, 1);
    if (found && found->memory.parts[state->boot->local_self].region->owned)
        return gda_fail(GDA_ERR_INVALID, "the %zu bytes of %s run past the end of its window",
                        bytes, name);
    GDA_TRY(state->device->backend->enter(state->device->gpu, &outer));
    gda_status status = mapping && gda_buffers_find(state->buffers, start, bytes, mapping)
                            ? GDA_OK
                            : state->device->backend->check(start, bytes, GDA_AS_BUFFER);
    if (status != GDA_OK && gda_buffers_graph_allocates(state->buffers, start, bytes))
        status = GDA_OK;
    state->device->backend->leave(outer);
    return status == GDA_OK ? status : gda_fail(status, "%s: %s", name, gda_last_error());
}

/* Where the engine's copies stand in for a NIC, they could wait behind the kernel. */
uint64_t gda_net_address(const struct gda_collectives *state, const void *start, size_t bytes,
                         const int *writers, size_t count)
{
    const gda_window *window =
        bytes ? gda_ranges_find(&state->windows->by_address, start, bytes) : NULL;
    uint64_t address = 0;
    int outer;

    if (!window && gda_has_exports(state->rma->engine) &&
        state->device->backend->enter(state->device->gpu, &outer) == GDA_OK) {
        if (gda_buffers_hold_call(state->buffers))
            address = gda_export_address(state->rma->engine, start, bytes, writers, count);
        state->device->backend->leave(outer);
    }
    if (!window || (window->on_gpu && state->rma->stage_on_host))
        return address;
    return GDA_ADDRESS(window->handle.number,
                       (uint64_t)((const char *)start - window->handle.base));
}

static struct gda_premul *premul_of(struct gda_collectives *state, gda_op op)
{
    size_t index = (size_t)(unsigned)op - GDA_PREMUL_SUM;
    return state && index < state->premul_count && state->premuls[index].used
               ? &state->premuls[index]
               : NULL;
}

gda_status gda_premul_create(struct gda_collectives *state, const void *scalar, gda_type type,
                             gda_scalar where, gda_op *op)
{
    struct gda_premul premul = {.used = true, .type = type};
    size_t index = 0;

    if (!state || !scalar || !op || (unsigned)where > GDA_SCALAR_IMMEDIATE)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_op_create_premul_sum: an argument is NULL or unknown");
    GDA_TRY(gda_check_type(type));
    if (where == GDA_SCALAR_DEVICE) {
        GDA_TRY(gda_check_buffer(state, "scalar", scalar, GDA_SIZE_OF(type), type, NULL));
        premul.scalar_at = scalar;
    } else {
        memcpy(&premul.scalar, scalar, GDA_SIZE_OF(type));
    }

    while (index < state->premul_count && state->premuls[index].used)
        index++;
    if (index == state->premul_count) {
        struct gda_premul *more = realloc(state->premuls, (index + 1) * sizeof *more);
        if (!more)
            return gda_out_of_memory();
        state->premuls = more;
        state->premul_count++;
    }
    state->premuls[index] = premul;
    *op = (gda_op)(GDA_PREMUL_SUM + index);
    return GDA_OK;
}

gda_status gda_premul_destroy(struct gda_collectives *state, gda_op op)
{
    struct gda_premul *premul = premul_of(state, op);

    if (!premul)
        return gda_fail(GDA_ERR_INVALID, "operation %d was not created on this communicator", op);
    premul->used = false;
    return GDA_OK;
}

gda_status gda_set_op(struct gda_collectives *state, gda_op op, struct gda_common *call)
{
    const struct gda_premul *premul = premul_of(state, op);

    if ((unsigned)op < GDA_PREMUL_SUM) {
        call->op = (uint8_t)op;
        call->scalar_at = NULL;
        return GDA_OK;
    }
    if (!premul)
        return gda_fail(GDA_ERR_INVALID, "%d is not an operation of this communicator", op);
    if (premul->type != call->type)
        return gda_fail(GDA_ERR_INVALID, "the pre-multiplied sum was created for another type");
    call->op = GDA_PREMUL_SUM;
    call->scalar = premul->scalar;
    call->scalar_at = premul->scalar_at;
    return GDA_OK;
}

gda_status gda_check_arrays(struct gda_collectives *state, const struct gda_array *arrays,
                            size_t count)
{
    for (const struct gda_array *array = arrays; array < arrays + count; array++) {
        if (!array->bytes || (array->optional && !array->start))
            continue;
        if (!array->start || (uintptr_t)array->start % array->alignment)
            return gda_fail(GDA_ERR_INVALID, "%s is %p, and must be an address aligned to %u bytes",
                            array->name, array->start, array->alignment);
        GDA_TRY(gda_check_buffer(state, array->name, array->start, array->bytes, GDA_UINT8, NULL));
    }
    return GDA_OK;
}

/* Checks a collective's arguments, and launches it. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/collectives/state.h"

static gda_status check_type(gda_type type)
{
    if ((unsigned)type >= GDA_TYPES)
        return gda_fail(GDA_ERR_INVALID, "%d is not a gda_type", (int)type);
    return GDA_OK;
}

static gda_status check_pointer(gda_comm *comm, const char *name, const void *start, size_t bytes,
                                gda_type type)
{
    int outer;

    if (!start || (uintptr_t)start % GDA_SIZE_OF(type) || bytes > UINTPTR_MAX - (uintptr_t)start)
        return gda_fail(GDA_ERR_INVALID, "%s is %p, which cannot hold elements of %u bytes", name,
                        start, GDA_SIZE_OF(type));
    if (gda_window_holding(comm, start, bytes))
        return GDA_OK;
    if (gda_window_holding(comm, start, 1))
        return gda_fail(GDA_ERR_INVALID, "the %zu bytes of %s run past the end of its window",
                        bytes, name);
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    gda_status status = comm->backend->check(start, bytes, false);
    comm->backend->leave(outer);
    return status == GDA_OK ? status : gda_fail(status, "%s: %s", name, gda_last_error());
}

static struct gda_premul *premul_of(gda_comm *comm, gda_op op)
{
    size_t index = (size_t)(unsigned)op - GDA_PREMUL_SUM;
    return comm && index < comm->collectives->premul_count && comm->collectives->premuls[index].used
               ? &comm->collectives->premuls[index]
               : NULL;
}

gda_status gda_op_create_premul_sum(gda_comm *comm, const void *scalar, gda_type type,
                                    gda_scalar where, gda_op *op)
{
    struct gda_premul premul = {.used = true, .type = type};
    size_t index = 0;

    if (!comm || !scalar || !op || (unsigned)where > GDA_SCALAR_IMMEDIATE)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_op_create_premul_sum: an argument is NULL or unknown");
    GDA_TRY(check_type(type));
    if (where == GDA_SCALAR_DEVICE) {
        GDA_TRY(check_pointer(comm, "scalar", scalar, GDA_SIZE_OF(type), type));
        premul.scalar_at = scalar;
    } else {
        memcpy(&premul.scalar, scalar, GDA_SIZE_OF(type));
    }

    while (index < comm->collectives->premul_count && comm->collectives->premuls[index].used)
        index++;
    if (index == comm->collectives->premul_count) {
        struct gda_premul *more = realloc(comm->collectives->premuls, (index + 1) * sizeof *more);
        if (!more)
            return gda_out_of_memory();
        comm->collectives->premuls = more;
        comm->collectives->premul_count++;
    }
    comm->collectives->premuls[index] = premul;
    *op = (gda_op)(GDA_PREMUL_SUM + index);
    return GDA_OK;
}

gda_status gda_op_destroy(gda_comm *comm, gda_op op)
{
    struct gda_premul *premul = premul_of(comm, op);

    if (!premul)
        return gda_fail(GDA_ERR_INVALID, "operation %d was not created on this communicator", op);
    premul->used = false;
    return GDA_OK;
}

static gda_status set_op(gda_comm *comm, gda_op op, struct gda_collective *call)
{
    const struct gda_premul *premul = premul_of(comm, op);

    if ((unsigned)op < GDA_PREMUL_SUM) {
        call->op = op;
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

static gda_status set_buffers(gda_comm *comm, struct gda_collective *call)
{
    gda_type type = (gda_type)call->type;
    size_t slice, whole;

    if (__builtin_mul_overflow(call->count, GDA_SIZE_OF(type), &slice) ||
        __builtin_mul_overflow(slice, (size_t)comm->handle.size, &whole))
        return gda_fail(GDA_ERR_INVALID, "%zu elements for each of %d ranks do not fit in memory",
                        (size_t)call->count, comm->handle.size);
    /* An empty call still meets the others, which may not have been given an empty one. */
    if (!whole)
        return GDA_OK;
    GDA_TRY(check_pointer(comm, "send", call->send, whole, type));
    GDA_TRY(check_pointer(comm, "recv", call->recv, slice, type));

    const gda_window *window = gda_window_holding(comm, call->send, whole);
    if (!window)
        return gda_fail(GDA_ERR_INVALID, "send is in no window of this communicator; get it from "
                                         "gda_window_alloc, or pass it to gda_window_register");
    uintptr_t send = (uintptr_t)call->send, recv = (uintptr_t)call->recv;
    if (recv < send + whole && send < recv + slice &&
        recv != send + slice * (size_t)comm->handle.rank)
        return gda_fail(GDA_ERR_INVALID, "recv overlaps send, and is not this rank's slice of it");
    call->views = window->views;
    call->send_offset = send - (uintptr_t)window->handle.base;
    return GDA_OK;
}

gda_status gda_private_reduce_scatter(const void *send, void *recv, size_t count, gda_type type,
                                      gda_op op, gda_comm *comm, void *stream,
                                      struct gda_rounds rounds)
{
    struct gda_collective call = {
        .comm = comm->handle,
        .scratch = comm->collectives->scratch,
        .packet_blocks = comm->limits.packet_blocks,
        .site = GDA_IN_REDUCE_SCATTER,
        .type = type,
        .count = count,
        .send = send,
        .recv = recv,
        .rounds = rounds,
    };

    gda_status status = check_type(type);
    if (status == GDA_OK)
        status = set_op(comm, op, &call);
    if (status == GDA_OK)
        status = set_buffers(comm, &call);
    if (status != GDA_OK)
        return gda_fail(status, "reduce_scatter: %s", gda_last_error());

    struct gda_plan plan = gda_policy_plan(&comm->limits, count * GDA_SIZE_OF(type));
    unsigned kernel = plan.packets ? GDA_KERNEL_SCATTER_PACKETS : GDA_KERNEL_SCATTER_READ;
    return gda_private_launch(comm, kernel + type, plan.blocks, plan.lanes, &call, stream);
}

gda_status gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                              gda_comm *comm, void *stream)
{
    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "reduce_scatter: comm is NULL");
    if (comm->handle.members != comm->handle.size)
        return gda_fail(GDA_ERR_UNREACHABLE,
                        "reduce_scatter needs all %d ranks, and this one is connected to %d",
                        comm->handle.size, comm->handle.members);
    return gda_private_reduce_scatter(send, recv, count, type, op, comm, stream,
                                      (struct gda_rounds){.count = 1});
}

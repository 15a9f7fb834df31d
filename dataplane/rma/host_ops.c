/* The host's calls where only the GPU reaches the peer: copies and one-lane kernels on a stream. */
#include "dataplane/rma/rma.h"

/* The same channel with the addresses that kernels use. */
static gda_channel for_kernel(const gda_comm *comm, gda_channel channel)
{
    channel.links = comm->handle.links;
    channel.watch = comm->handle.watch;
    return channel;
}

static gda_status launch(gda_comm *comm, const struct gda_errand *op, enum gda_opcode opcode)
{
    struct gda_errand args = *op;

    args.opcode = opcode;
    comm->host_ops.issued++;
    return comm->backend->stream_launch(GDA_KERNEL_ERRAND, &args, comm->host_ops.stream);
}

static gda_status enqueue(gda_comm *comm, const struct gda_errand *op, bool finishes)
{
    enum gda_opcode opcode = op->opcode;
    bool gets = opcode == GDA_DO_GET, mapped = op->channel.path == GDA_PATH_MAPPED;
    gda_place theirs = gets ? op->from : op->to, ours = gets ? op->to : op->from;

    if (!comm->host_ops.event) {
        gda_copy_stream_close(&comm->host_ops);
        GDA_TRY(gda_copy_stream_open(&comm->host_ops, comm->backend));
    }
    /* A stream's copies and kernels each end before the next begins. */
    if (mapped && opcode >= GDA_DO_FENCE)
        return GDA_OK;
    if (mapped && GDA_HAS_SOURCE(opcode) && theirs.window.mapped) {
        const gda_window *window = gda_window_numbered(comm, theirs.window.number);
        struct gda_buffer_ref remote = {window->extents[op->channel.peer].base, theirs.offset};
        struct gda_buffer_ref local = {ours.window.base, ours.offset};
        gda_copy_stream_copy(&comm->host_ops, gets ? local : remote, gets ? remote : local,
                             op->bytes);
        gda_copy_stream_submit(&comm->host_ops);
        GDA_TRY(comm->host_ops.failure);
        return opcode == GDA_DO_PUT_SIGNAL ? launch(comm, op, GDA_DO_SIGNAL) : GDA_OK;
    }
    GDA_TRY(launch(comm, op, opcode));
    return finishes && !mapped && opcode != GDA_DO_FLUSH ? launch(comm, op, GDA_DO_FLUSH) : GDA_OK;
}

gda_status gda_host_op_post(gda_comm *comm, struct gda_errand op, const gda_window *to,
                            const gda_window *from, gda_request *request)
{
    int outer;

    op.channel = for_kernel(comm, op.channel);
    op.failure = &((struct gda_host_control *)comm->handle.watch.alarm)->host_op_failure;
    if (to)
        op.to.window = to->handle;
    if (from)
        op.from.window = from->handle;
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    pthread_mutex_lock(&comm->host_ops_lock);
    gda_status status = enqueue(comm, &op, request != NULL);
    if (request)
        *request = (gda_request){comm->host_ops.issued, status == GDA_OK};
    pthread_mutex_unlock(&comm->host_ops_lock);
    comm->backend->leave(outer);
    return status;
}

gda_status gda_host_op_test(gda_comm *comm, uint64_t sequence)
{
    int outer;
    gda_status status = GDA_PENDING;

    GDA_TRY(comm->backend->enter(comm->device, &outer));
    /* A thread that frees a window may hold the lock past this caller's deadline. */
    if (pthread_mutex_trylock(&comm->host_ops_lock) == 0) {
        status = gda_copy_stream_done(&comm->host_ops, sequence) ? GDA_OK : GDA_PENDING;
        if (comm->host_ops.failure != GDA_OK)
            status = comm->host_ops.failure;
        pthread_mutex_unlock(&comm->host_ops_lock);
    }
    comm->backend->leave(outer);
    /* It is not known whose call that was, so it cannot be left to that call alone. */
    uint64_t failure = gda_port_load(&gda_host_control_of(comm, comm->local_self)->host_op_failure);
    if (failure)
        gda_comm_fail(comm, (gda_status)failure, "a one-sided call of the host did not finish");
    return failure ? gda_comm_status(comm) : status;
}

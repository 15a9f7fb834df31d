/* The host's calls where only the GPU reaches the peer: copies and one-lane kernels on a stream. */
#include "dataplane/rma/rma.h"

/* The same channel with the addresses that kernels use. */
static gda_channel for_kernel(const gda_comm *comm, gda_channel channel)
{
    channel.links = comm->handle.links;
    channel.watch = comm->handle.watch;
    return channel;
}

static gda_status launch(gda_comm *comm, const struct gda_errand *errand, enum gda_opcode opcode)
{
    struct gda_errand args = *errand;

    args.opcode = opcode;
    comm->errands.issued++;
    return comm->backend->stream_launch(GDA_KERNEL_ERRAND, &args, comm->errands.stream);
}

static gda_status enqueue(gda_comm *comm, const struct gda_errand *errand, bool finishes)
{
    enum gda_opcode opcode = errand->opcode;
    bool gets = opcode == GDA_DO_GET, mapped = errand->channel.path == GDA_PATH_MAPPED;
    gda_place theirs = gets ? errand->from : errand->to, ours = gets ? errand->to : errand->from;

    if (!comm->errands.event) {
        gda_mover_close(&comm->errands);
        GDA_TRY(gda_mover_open(&comm->errands, comm->backend));
    }
    /* A stream's copies and kernels each end before the next begins. */
    if (mapped && opcode >= GDA_DO_FENCE)
        return GDA_OK;
    if (mapped && GDA_HAS_SOURCE(opcode) && theirs.window.mapped) {
        const gda_window *window = gda_window_numbered(comm, theirs.window.number);
        struct gda_spot remote = {window->extents[errand->channel.peer].base, theirs.offset};
        struct gda_spot local = {ours.window.base, ours.offset};
        gda_mover_copy(&comm->errands, gets ? local : remote, gets ? remote : local, errand->bytes);
        gda_mover_start(&comm->errands);
        GDA_TRY(comm->errands.failure);
        return opcode == GDA_DO_PUT_SIGNAL ? launch(comm, errand, GDA_DO_SIGNAL) : GDA_OK;
    }
    GDA_TRY(launch(comm, errand, opcode));
    return finishes && !mapped && opcode != GDA_DO_FLUSH ? launch(comm, errand, GDA_DO_FLUSH)
                                                         : GDA_OK;
}

gda_status gda_stream_errand(gda_comm *comm, struct gda_errand errand, const gda_window *to,
                             const gda_window *from, gda_request *request)
{
    int outer;

    errand.channel = for_kernel(comm, errand.channel);
    errand.failure = &((struct gda_lobby *)comm->handle.watch.alarm)->errand_failure;
    if (to)
        errand.to.window = to->handle;
    if (from)
        errand.from.window = from->handle;
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    pthread_mutex_lock(&comm->errands_lock);
    gda_status status = enqueue(comm, &errand, request != NULL);
    if (request)
        *request = (gda_request){comm->errands.issued, status == GDA_OK};
    pthread_mutex_unlock(&comm->errands_lock);
    comm->backend->leave(outer);
    return status;
}

gda_status gda_stream_test(gda_comm *comm, uint64_t ticket)
{
    int outer;
    gda_status status = GDA_PENDING;

    GDA_TRY(comm->backend->enter(comm->device, &outer));
    /* A thread that frees a window may hold the lock past this caller's deadline. */
    if (pthread_mutex_trylock(&comm->errands_lock) == 0) {
        status = gda_mover_done(&comm->errands, ticket) ? GDA_OK : GDA_PENDING;
        if (comm->errands.failure != GDA_OK)
            status = comm->errands.failure;
        pthread_mutex_unlock(&comm->errands_lock);
    }
    comm->backend->leave(outer);
    /* It is not known whose call that was, so it cannot be left to that call alone. */
    uint64_t failure = gda_port_load(&gda_lobby_of(comm, comm->near_self)->errand_failure);
    if (failure)
        gda_comm_fail(comm, (gda_status)failure, "a one-sided call of the host did not finish");
    return failure ? gda_comm_status(comm) : status;
}

/* The public calls of <gdactl/collectives.h>. Most pass on to the communicator's collectives. */
#include "dataplane/comm.h"

static struct gda_collectives *collectives_of(gda_comm *comm)
{
    return comm ? &comm->collectives : NULL;
}

static gda_status run(const struct gda_collective *collective, gda_comm *comm, void *stream)
{
    if (!comm)
        return gda_collective_run(NULL, collective, stream);
    gda_buffers_begin_call(&comm->buffers, stream);
    gda_status status = gda_collective_run(&comm->collectives, collective, stream);
    gda_buffers_end_call(&comm->buffers);
    return status;
}

#define RUN(func, count, op, root, parts)                                                          \
    run(&(struct gda_collective){func, send, recv, count, type, op, root, parts}, comm, stream)

gda_status gda_all_reduce(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                          gda_comm *comm, void *stream)
{
    return RUN(GDA_FUNC_ALL_REDUCE, count, op, 0, NULL);
}

gda_status gda_reduce(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                      int root, gda_comm *comm, void *stream)
{
    return RUN(GDA_FUNC_REDUCE, count, op, root, NULL);
}

gda_status gda_broadcast(const void *send, void *recv, size_t count, gda_type type, int root,
                         gda_comm *comm, void *stream)
{
    return RUN(GDA_FUNC_BROADCAST, count, GDA_SUM, root, NULL);
}

gda_status gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type, gda_op op,
                              gda_comm *comm, void *stream)
{
    return RUN(GDA_FUNC_REDUCE_SCATTER, count, op, 0, NULL);
}

gda_status gda_all_gather(const void *send, void *recv, size_t count, gda_type type, gda_comm *comm,
                          void *stream)
{
    return RUN(GDA_FUNC_ALL_GATHER, count, GDA_SUM, 0, NULL);
}

gda_status gda_all_to_all(const void *send, void *recv, size_t count, gda_type type, gda_comm *comm,
                          void *stream)
{
    return RUN(GDA_FUNC_ALL_TO_ALL, count, GDA_SUM, 0, NULL);
}

gda_status gda_all_to_all_v(const void *send, void *recv, const gda_parts *parts, gda_type type,
                            gda_comm *comm, void *stream)
{
    return RUN(GDA_FUNC_ALL_TO_ALL_V, 0, GDA_SUM, 0, parts);
}

gda_status gda_comm_barrier(gda_comm *comm, void *stream)
{
    return gda_collective_run(collectives_of(comm),
                              &(struct gda_collective){.func = GDA_FUNC_BARRIER}, stream);
}

static gda_status launch_transfers(const gda_transfer *transfers, size_t count,
                                   const gda_transfer_options *options, enum gda_overlap overlap,
                                   gda_comm *comm, void *stream)
{
    struct gda_collectives *state = collectives_of(comm);
    struct gda_launch launch;

    GDA_TRY(gda_transfers_plan(state, transfers, count, options, overlap, stream, &launch));
    return launch.blocks ? gda_launch_in_order(state, launch.kernel, launch.blocks, launch.lanes,
                                               &launch.args, stream)
                         : gda_comm_status(comm);
}

static gda_status send_recv(const gda_transfer *transfers, size_t count,
                            const gda_transfer_options *options, enum gda_overlap overlap,
                            gda_comm *comm, void *stream)
{
    if (comm)
        gda_buffers_begin_call(&comm->buffers, stream);
    gda_status status = launch_transfers(transfers, count, options, overlap, comm, stream);
    if (comm)
        gda_buffers_end_call(&comm->buffers);
    return status;
}

gda_status gda_send_recv(const gda_transfer *transfers, size_t count,
                         const gda_transfer_options *options, gda_comm *comm, void *stream)
{
    return send_recv(transfers, count, options, GDA_OVERLAP_REFUSED, comm, stream);
}

gda_status gda_send(const void *send, size_t count, gda_type type, int peer, gda_comm *comm,
                    void *stream)
{
    return gda_send_recv(&(gda_transfer){(void *)send, count, type, peer, false}, 1, NULL, comm,
                         stream);
}

gda_status gda_recv(void *recv, size_t count, gda_type type, int peer, gda_comm *comm, void *stream)
{
    return gda_send_recv(&(gda_transfer){recv, count, type, peer, true}, 1, NULL, comm, stream);
}

gda_status gda_op_create_premul_sum(gda_comm *comm, const void *scalar, gda_type type,
                                    gda_scalar where, gda_op *op)
{
    return gda_premul_create(collectives_of(comm), scalar, type, where, op);
}

gda_status gda_op_destroy(gda_comm *comm, gda_op op)
{
    return gda_premul_destroy(collectives_of(comm), op);
}

gda_status gda_comm_pipes_as(const gda_comm *comm, unsigned layout, gda_dev_pipes *pipes)
{
    if (!pipes)
        return GDA_FAIL(GDA_ERR_INVALID, "cannot get a handle into NULL");
    GDA_TRY(gda_comm_handle_as(comm, layout, &(gda_dev_comm){0}));
    return gda_collectives_pipes(&comm->collectives, pipes);
}

gda_status gda_comm_activity(const gda_comm *comm, gda_activity *activity)
{
    if (!comm || !activity || activity->struct_size < sizeof *activity)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_activity: an argument is NULL, or struct_size is not set");
    gda_activity_read(&comm->collectives, activity);
    return GDA_OK;
}

gda_status gda_private_run(const struct gda_collective *collective, gda_comm *comm, void *stream)
{
    return run(collective, comm, stream);
}

gda_status gda_private_plan(const struct gda_collective *collective, gda_comm *comm,
                            struct gda_launch *launch)
{
    return gda_collective_plan(collectives_of(comm), collective, launch);
}

gda_status gda_private_plan_send_recv(const gda_transfer *transfers, size_t count, gda_comm *comm,
                                      void *stream, struct gda_launch *launch)
{
    return gda_transfers_plan(collectives_of(comm), transfers, count, NULL, GDA_OVERLAP_REFUSED,
                              stream, launch);
}

gda_status gda_private_send_recv_overlapping(const gda_transfer *transfers, size_t count,
                                             gda_comm *comm, void *stream)
{
    gda_transfer_options options = {sizeof options, .buffered = true};

    return send_recv(transfers, count, &options, GDA_OVERLAP_ALLOWED, comm, stream);
}

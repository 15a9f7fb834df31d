/* Checks the host's sends and receives, and launches them. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/collectives/state.h"

static gda_status check(gda_comm *comm, gda_transfer transfer, const gda_transfer_options *options)
{
    if (transfer.peer < 0 || transfer.peer >= comm->handle.size)
        return gda_fail(GDA_ERR_INVALID, "the peer is %d, and there are %d ranks", transfer.peer,
                        comm->handle.size);
    if (gda_comm_path(comm, transfer.peer) == GDA_PATH_NONE)
        return gda_fail(GDA_ERR_UNREACHABLE, "rank %d is not connected", transfer.peer);
    GDA_TRY(gda_check_type(transfer.type));
    if (transfer.count && transfer.count <= SIZE_MAX / 8)
        GDA_TRY(gda_check_buffer(comm, "data", transfer.data,
                                 transfer.count * GDA_SIZE_OF(transfer.type), transfer.type, NULL));
    if (!gda_transfer_valid(transfer, options->signal_bytes))
        return gda_fail(GDA_ERR_INVALID, "%zu elements are too many for one transfer",
                        transfer.count);
    return GDA_OK;
}

static gda_status launch(gda_comm *comm, const struct gda_transfers_call *call, unsigned blocks,
                         void *stream)
{
    return gda_private_launch(comm, GDA_KERNEL_TRANSFERS, blocks,
                              comm->limits.shape.gpu ? GDA_COLLECTIVE_LANES : comm->limits.lanes,
                              call, stream);
}

/* Within a pipe, transfers keep the caller's order. */
static int by_pipe(const void *left, const void *right)
{
    const gda_transfer *a = *(const gda_transfer *const *)left,
                       *b = *(const gda_transfer *const *)right;
    int apart = 2 * (a->peer - b->peer) + a->receive - b->receive;

    return apart ? apart : (a > b) - (a < b);
}

/* The list goes through kernels' arguments, so that a graph holds its own copy. */
static gda_status write_list(gda_comm *comm, struct gda_transfers_call *call,
                             const gda_transfer *transfers, size_t count, void *stream)
{
    const gda_transfer **sorted = (const gda_transfer **)calloc(count, sizeof *sorted);
    gda_status status = GDA_OK;

    if (!sorted)
        return gda_out_of_memory();
    for (size_t i = 0; i < count; i++)
        sorted[i] = &transfers[i];
    qsort((void *)sorted, count, sizeof *sorted, by_pipe);
    call->list = (gda_transfer *)(comm->handle.control + comm->collectives->list_at);
    for (; status == GDA_OK && call->listed < count; call->listed += call->count) {
        for (call->count = 0;
             call->count < GDA_LAUNCH_TRANSFERS && call->listed + call->count < count;
             call->count++)
            call->transfers[call->count] = *sorted[call->listed + call->count];
        status = launch(comm, call, 1, stream);
    }
    call->count = 0;
    free((void *)sorted);
    return status;
}

gda_status gda_private_send_recv(const gda_transfer *transfers, size_t count,
                                 const gda_transfer_options *options, const struct gda_order *order,
                                 gda_comm *comm, void *stream)
{
    struct gda_transfers_call call;

    if (!comm || (count && !transfers))
        return gda_fail(GDA_ERR_INVALID, "cannot send or receive: comm or transfers is NULL");
    if (count > GDA_MAX_TRANSFERS)
        return gda_fail(GDA_ERR_INVALID, "a call takes %d sends and receives, not %zu",
                        GDA_MAX_TRANSFERS, count);
    call.options = (gda_transfer_options){0};
    if (options)
        GDA_TRY(
            gda_options_copy(&call.options, sizeof call.options, options, "gda_transfer_options"));
    GDA_TRY(gda_comm_pipes(comm, &call.pipes));
    if (call.options.blocks > call.pipes.blocks)
        return gda_fail(GDA_ERR_INVALID, "%u blocks were asked for, and %u can share a transfer",
                        call.options.blocks, call.pipes.blocks);
    for (size_t i = 0; i < count; i++) {
        gda_status status = check(comm, transfers[i], &call.options);
        if (status != GDA_OK)
            return gda_fail(status, "%s: %s", transfers[i].receive ? "recv" : "send",
                            gda_last_error());
    }
    if (!count)
        return gda_comm_status(comm);

    unsigned blocks = call.options.blocks;
    for (size_t i = 0; i < count; i++) {
        uint64_t bytes = transfers[i].count * GDA_SIZE_OF(transfers[i].type);
        if (!call.options.blocks && gda_pipe_blocks(&call.pipes, bytes) > blocks)
            blocks = gda_pipe_blocks(&call.pipes, bytes);
        gda_count_bytes(comm->collectives, bytes);
    }
    if (order->blocks)
        *order->blocks = blocks;
    call.activity = comm->collectives->activity_as_seen;
    call.rounds = order->rounds;
    call.list = NULL;
    call.listed = 0;
    call.count = (uint32_t)count;
    if (count > GDA_LAUNCH_TRANSFERS)
        GDA_TRY(write_list(comm, &call, transfers, count, stream));
    else
        memcpy(call.transfers, transfers, count * sizeof *transfers);
    return launch(comm, &call, blocks, stream);
}

gda_status gda_send_recv(const gda_transfer *transfers, size_t count,
                         const gda_transfer_options *options, gda_comm *comm, void *stream)
{
    return gda_private_send_recv(transfers, count, options, &(struct gda_order){0}, comm, stream);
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

gda_status gda_comm_pipes_as(const gda_comm *comm, unsigned layout, gda_dev_pipes *pipes)
{
    gda_dev_comm handle;

    if (!pipes)
        return GDA_FAIL(GDA_ERR_INVALID, "cannot get a handle into NULL");
    GDA_TRY(gda_comm_handle_as(comm, layout, &handle));
    if (!comm->collectives->pipes.blocks)
        return GDA_FAIL(GDA_ERR_UNSUPPORTED, "%d ranks are too many to stage sends for",
                        handle.size);
    *pipes = comm->collectives->pipes;
    pipes->comm = handle;
    return GDA_OK;
}

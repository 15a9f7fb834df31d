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

static gda_status launch(gda_comm *comm, struct gda_transfers_call *call, unsigned *grid,
                         void *stream)
{
    unsigned blocks = call->options.blocks;

    for (uint32_t i = 0; i < call->count; i++) {
        const gda_transfer *transfer = &call->transfers[i];
        uint64_t bytes = transfer->count * GDA_SIZE_OF(transfer->type);
        unsigned own = call->options.blocks ? 0 : gda_pipe_blocks(&call->pipes, bytes);
        blocks = own > blocks ? own : blocks;
        gda_count_bytes(comm->collectives, bytes);
    }
    if (grid)
        *grid = blocks;
    return gda_private_launch(comm, GDA_KERNEL_TRANSFERS, blocks,
                              comm->limits.shape.gpu ? GDA_COLLECTIVE_LANES : comm->limits.lanes,
                              call, stream);
}

/* A transfer's place in an order that both of its ends work out alike. */
struct turn {
    size_t nth;   /* between these two ranks, in this direction */
    int distance; /* from the sender on to the receiver */
    size_t index;
};

static int by_turn(const void *left, const void *right)
{
    const struct turn *a = left, *b = right;

    if (a->nth != b->nth)
        return a->nth < b->nth ? -1 : 1;
    return (a->distance > b->distance) - (a->distance < b->distance);
}

/*
 * A kernel takes only so many transfers. In one turn a rank has at most one send and one receive,
 * and no kernel ends inside a turn. So all ranks can always finish the earliest turn that is left.
 */
static gda_status launch_in_turns(gda_comm *comm, struct gda_transfers_call *call,
                                  const gda_transfer *transfers, size_t count, void *stream)
{
    int rank = comm->handle.rank, size = comm->handle.size;
    struct turn *turns = calloc(count, sizeof *turns);
    size_t *seen = calloc(2 * (size_t)size, sizeof *seen);
    gda_status status = turns && seen ? GDA_OK : gda_out_of_memory();

    for (size_t i = 0; status == GDA_OK && i < count; i++) {
        int peer = transfers[i].peer, ahead = transfers[i].receive ? rank - peer : peer - rank;
        turns[i] = (struct turn){seen[2 * peer + transfers[i].receive]++, (ahead + size) % size, i};
    }
    if (status == GDA_OK)
        qsort(turns, count, sizeof *turns, by_turn);
    for (size_t done = 0; status == GDA_OK && done < count; done += call->count) {
        size_t end = count - done > GDA_LAUNCH_TRANSFERS ? done + GDA_LAUNCH_TRANSFERS : count;
        end -= end < count && by_turn(&turns[end - 1], &turns[end]) == 0;
        for (call->count = 0; done + call->count < end; call->count++)
            call->transfers[call->count] = transfers[turns[done + call->count].index];
        status = launch(comm, call, NULL, stream);
    }
    free(seen);
    free(turns);
    return status;
}

gda_status gda_private_send_recv(const gda_transfer *transfers, size_t count,
                                 const gda_transfer_options *options, const struct gda_order *order,
                                 gda_comm *comm, void *stream)
{
    struct gda_transfers_call call;

    if (!comm || (count && !transfers))
        return gda_fail(GDA_ERR_INVALID, "cannot send or receive: comm or transfers is NULL");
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

    call.activity = comm->collectives->activity_as_seen;
    call.rounds = order->rounds;
    if (count > GDA_LAUNCH_TRANSFERS)
        return launch_in_turns(comm, &call, transfers, count, stream);
    call.count = (uint32_t)count;
    memcpy(call.transfers, transfers, count * sizeof *transfers);
    return launch(comm, &call, order->blocks, stream);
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

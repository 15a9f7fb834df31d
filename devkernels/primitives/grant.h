/*
 * Long transfers between teams, when both ends are calls from the host. A pipe's ring shrinks as
 * the job grows, so the sender's header offers more room: its data itself if that is in a window,
 * or a share of the staging that only such transfers use. The receiver may answer with a grant of
 * its own room, ahead of its first credit. All but the first two pieces then go from one to the
 * other.
 */
#pragma once

#include <gdactl/pipes.h>

#include "devkernels/launch/collectives.h"

#define GDA_RING_PIECES 2U

/* Takes the place of the header, whose count is never 0. */
struct gda_grant {
    uint64_t zero;
    struct gda_room room; /* of as many bytes as both ends have */
};

/* `start` is that of the whole transfer. */
GDA_DEVICE void gda_grant_open(const struct gda_send_recv_call *call, struct gda_work_queue *queue,
                               struct gda_room room, const void *start)
{
    struct gda_pipe *pipe = &queue->pipe;

    room.address += room.in_place ? (uintptr_t)pipe->data - (uintptr_t)start
                                  : (uint64_t)pipe->block * call->room_bytes;
    if (pipe->ends_early || pipe->bytes <= 2 * (uint64_t)call->pipes.inter_bytes)
        room.bytes = 0;
    pipe->header.offer = room.bytes;
    queue->own = room;
    queue->granted.bytes = 0;
    queue->in_rooms = false;
}

GDA_DEVICE gda_status gda_grant_post(const gda_dev_pipes *pipes, const struct gda_pipe *pipe,
                                     struct gda_trigger trigger)
{
    return gda_net_post(gda_pipe_channel(pipes, pipe, pipe->cursor.moved), trigger, GDA_OWN_PATH,
                        NULL);
}

GDA_DEVICE gda_status gda_grant_send(const gda_dev_pipes *pipes, struct gda_work_queue *queue)
{
    const struct gda_pipe *pipe = &queue->pipe;
    struct gda_grant grant = {0, queue->own};
    struct gda_trigger put = gda_trigger_of(GDA_DO_PUT, NULL);

    grant.room.bytes =
        (uint32_t)gda_min(grant.room.bytes, ((const struct gda_pipe_header *)pipe->ring)->offer);
    if (grant.room.bytes < pipes->inter_bytes)
        return GDA_OK;
    queue->granted = grant.room;
    __builtin_memcpy(pipe->ring, &grant, sizeof grant);
    put.flags = GDA_DEFER;
    put.to =
        GDA_ADDRESS(pipes->net_window.number,
                    gda_pipe_net_offset(pipes, pipe->block, pipes->comm.rank, GDA_OUTGOING_RING));
    put.from =
        GDA_ADDRESS(pipes->net_window.number, (uint64_t)(pipe->ring - pipes->net_window.base));
    put.bytes = sizeof grant;
    return gda_grant_post(pipes, pipe, put);
}

/* Follows a poll that got something, if this end has room. The pipe goes on counting pieces, as if
 * the first two had been as long as the rest. */
GDA_OUTLINED gda_status gda_grant_follow(const gda_dev_pipes *pipes, struct gda_work_queue *queue)
{
    struct gda_pipe *pipe = &queue->pipe;

    if (pipe->receive && !pipe->cursor.moved)
        return gda_grant_send(pipes, queue);
    if (!pipe->receive && pipe->cursor.taken == 1 && !queue->in_rooms) {
        struct gda_grant grant;
        __builtin_memcpy(&grant, pipe->ring, sizeof grant);
        if (!grant.zero)
            queue->granted = grant.room;
    }
    if (!queue->granted.bytes || queue->in_rooms || pipe->cursor.moved != GDA_RING_PIECES)
        return GDA_OK;
    uint64_t done = (uint64_t)GDA_RING_PIECES * pipe->piece;
    queue->in_rooms = true;
    queue->own.address += queue->own.in_place ? done : 0;
    queue->granted.address += queue->granted.in_place ? done : 0;
    pipe->data += done;
    pipe->slots = GDA_ROOM_SLOTS;
    pipe->piece = queue->granted.bytes / GDA_ROOM_SLOTS;
    pipe->bytes += (uint64_t)GDA_RING_PIECES * pipe->piece - done;
    return GDA_OK;
}

/* The next piece's address in a room, and its bytes. */
GDA_DEVICE struct gda_byte_range gda_room_piece(const struct gda_pipe *pipe, struct gda_room room)
{
    uint64_t index = pipe->cursor.moved - GDA_RING_PIECES;
    struct gda_byte_range piece = {
        room.address + (room.in_place ? index : index % GDA_ROOM_SLOTS) * pipe->piece,
        gda_clip(pipe->bytes, (uint64_t)pipe->cursor.moved * pipe->piece, pipe->piece)};
    return piece;
}

/* As gda_pipe_piece. */
GDA_DEVICE struct gda_pipe_copy gda_room_copy(const gda_dev_pipes *pipes,
                                              const struct gda_work_queue *queue)
{
    const struct gda_pipe *pipe = &queue->pipe;
    struct gda_byte_range piece = gda_room_piece(pipe, queue->own);
    char *own = pipe->data + (uint64_t)(pipe->cursor.moved - GDA_RING_PIECES) * pipe->piece;
    char *staged =
        queue->own.in_place ? own : pipes->net_window.base + GDA_ADDRESS_OFFSET(piece.at);
    struct gda_pipe_copy copy = {pipe->receive ? own : staged, pipe->receive ? staged : own,
                                 queue->own.in_place ? 0 : piece.bytes, 0};
    return copy;
}

/* As a sender's gda_pipe_notify. */
GDA_OUTLINED gda_status gda_room_send(const gda_dev_pipes *pipes, struct gda_work_queue *queue)
{
    struct gda_pipe *pipe = &queue->pipe;
    struct gda_trigger put = gda_trigger_of(GDA_DO_PUT_SIGNAL, NULL);
    struct gda_byte_range from = gda_room_piece(pipe, queue->own);

    put.signal = gda_pipe_signal(pipe->block, false);
    put.operand = 1;
    put.to = gda_room_piece(pipe, queue->granted).at;
    put.from = from.at;
    put.bytes = from.bytes;
    gda_status status = gda_grant_post(pipes, pipe, put);
    pipe->cursor.moved++;
    return status;
}

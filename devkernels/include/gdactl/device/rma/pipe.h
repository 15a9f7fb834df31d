/*
 * The credit FIFO behind sends and receives. A pipe is a ring at the receiver. The sender signals
 * each piece that it has put there, and the receiver returns a credit for each that it has taken
 * out. A transfer starts with the ring empty, so it may use pieces of any size. Private.
 *
 * A buffered send is one piece, and ends with its credit still owed. If it fits in an eighth of the
 * ring it takes the next such cell, and need not wait for the others to be empty. The smallest
 * go by pipe_packets.h.
 *
 * Where the receiver has mapped the sender's data, the transfer is zero-copy: the sender signals
 * once, and the receiver reads its pieces from there, with a credit for each as before.
 */
#pragma once

#include <gdactl/device/rma/pipe_forward.h>
#include <gdactl/device/rma/pipe_packets.h>

/* Finds the ring, and within the team the signals too, which spares each poll the search. */
GDA_DEVICE void gda_pipe_connect(const gda_dev_pipes *pipes, struct gda_pipe *pipe)
{
    const gda_dev_comm *comm = &pipes->comm;
    gda_channel channel = gda_channel_to(comm, pipe->peer, 0);

    if (channel.path != GDA_PATH_MAPPED) {
        char *window = pipes->net_window.base;
        int ring = pipe->peer;
        if (gda_is_forwarded(comm, pipe->peer)) {
            struct gda_pipe_route route = gda_pipe_route_of(pipes, pipe->peer, pipe->receive);
            window = pipes->net_window.extents[route.local].base;
            ring = route.local_ring;
        }
        pipe->ring =
            window + gda_pipe_net_offset(pipes, pipe->block, ring,
                                         pipe->receive ? GDA_INCOMING_RING : GDA_OUTGOING_RING);
        return;
    }
    struct gda_pair entry = gda_load_entry(comm->peers, pipe->peer);
    uint64_t sender = pipe->receive ? entry.high >> 48 : (uint64_t)comm->member;
    pipe->ring = (pipe->receive ? (char *)comm->control : (char *)entry.low) + pipes->intra_at +
                 (sender * pipes->blocks + pipe->block) * (GDA_PIPE_HEAD + pipes->intra_bytes) +
                 (sender + 1) * GDA_PIPE_PACKET_AREA;
    pipe->signals_in = channel.signals_in + gda_pipe_signal(pipe->block, !pipe->receive);
    pipe->consumed = channel.consumed + gda_pipe_signal(pipe->block, !pipe->receive);
    pipe->signals_out = channel.signals_out + gda_pipe_signal(pipe->block, pipe->receive);
}

GDA_DEVICE uint32_t gda_pipe_ring_bytes(const gda_dev_pipes *pipes, const struct gda_pipe *pipe)
{
    return pipe->signals_out ? pipes->intra_bytes : pipes->inter_bytes;
}

GDA_DEVICE uint32_t gda_pipe_cell_bytes(const gda_dev_pipes *pipes, const struct gda_pipe *pipe)
{
    return gda_pipe_ring_bytes(pipes, pipe) / GDA_PIPE_CELLS / GDA_PIPE_HEAD * GDA_PIPE_HEAD;
}

GDA_DEVICE uint32_t gda_pipe_cell_at(const gda_dev_pipes *pipes, const struct gda_pipe *pipe)
{
    return (uint32_t)pipe->header.number % GDA_PIPE_CELLS * gda_pipe_cell_bytes(pipes, pipe);
}

GDA_DEVICE void gda_pipe_size_pieces(const gda_dev_pipes *pipes, struct gda_pipe *pipe)
{
    uint32_t ring = gda_pipe_ring_bytes(pipes, pipe);
    /* Within the team a block stands still between two pieces, so they are longer. */
    uint32_t zero_copy = pipe->signals_out ? 2 * GDA_ZERO_COPY_PIECE : GDA_ZERO_COPY_PIECE;
    uint32_t piece = pipe->header.zero_copy ? zero_copy : ring / 2;

    if (pipe->ends_early) {
        pipe->piece = GDA_BUFFERED_BYTES;
        pipe->slots = 1;
        return;
    }
    if (pipe->header.signal_bytes && pipe->header.signal_bytes < piece)
        piece = (uint32_t)pipe->header.signal_bytes;
    pipe->piece = piece < 16 ? piece : piece / 16 * 16;
    pipe->slots = pipe->header.zero_copy ? 1 : ring / pipe->piece;
}

/* `zero_copy` is where a send's receiver finds its data, or 0. */
GDA_DEVICE struct gda_pipe gda_pipe_open(const gda_dev_pipes *pipes, unsigned block,
                                         gda_transfer transfer, gda_transfer_options options,
                                         uint64_t zero_copy)
{
    uint64_t bytes = transfer.count * GDA_SIZE_OF(transfer.type);
    uint64_t blocks = gda_pipe_blocks(pipes, options.blocks, bytes);
    uint64_t share = !bytes || blocks == 1 ? bytes : ((bytes - 1) / blocks / 256 + 1) * 256;
    uint64_t start = block * share < bytes ? block * share : bytes;
    uint64_t *state = pipes->comm.control + pipes->states_at +
                      GDA_PIPE_STATE_WORDS * ((uint64_t)transfer.peer * pipes->blocks + block) +
                      2 * transfer.receive;
    struct gda_pair so_far = gda_arch_load_pair(state);
    struct gda_pipe_header header = {transfer.count,
                                     (uint32_t)transfer.type,
                                     (uint32_t)blocks,
                                     options.signal_bytes,
                                     options.timeout,
                                     options.buffered,
                                     so_far.low + 1,
                                     0,
                                     0};
    struct gda_pipe pipe;

    pipe.header = header;
    pipe.data = (char *)((uintptr_t)transfer.data + start);
    pipe.bytes = share < bytes - start ? share : bytes - start;
    pipe.signals_in = pipe.consumed = pipe.signals_out = NULL;
    pipe.state = state;
    pipe.cursor.moved = pipe.cursor.taken = 0;
    pipe.owed = (uint32_t)so_far.high;
    pipe.packet_sends = (uint32_t)(so_far.high >> 32);
    pipe.peer = transfer.peer;
    pipe.block = (uint8_t)block;
    pipe.receive = transfer.receive;
    gda_pipe_connect(pipes, &pipe);
    pipe.by_packets = pipe.signals_out && gda_pipe_takes_packets(pipes, options, bytes);
    pipe.ends_early =
        pipe.by_packets || (options.buffered && bytes <= GDA_BUFFERED_BYTES &&
                            !options.signal_bytes && share <= gda_pipe_ring_bytes(pipes, &pipe));
    pipe.in_cell = pipe.by_packets ||
                   (pipe.ends_early && GDA_PIPE_HEAD + share <= gda_pipe_cell_bytes(pipes, &pipe));
    pipe.at = pipe.in_cell ? gda_pipe_cell_at(pipes, &pipe) : 0;
    if (zero_copy && !pipe.ends_early)
        pipe.header.zero_copy = zero_copy + start;
    gda_pipe_size_pieces(pipes, &pipe);
    return pipe;
}

/* An empty share still has its header to carry. */
GDA_DEVICE bool gda_pipe_covers(const struct gda_pipe *pipe, uint32_t pieces)
{
    return pieces && (uint64_t)pieces * pipe->piece >= pipe->bytes;
}

GDA_DEVICE bool gda_pipe_has_ended(const struct gda_pipe *pipe)
{
    return gda_pipe_covers(pipe, pipe->cursor.taken);
}

/* In `owed`: the one buffered send that is in the ring is not in a cell. */
#define GDA_RING_TAKEN (2 * GDA_PIPE_CELLS)

GDA_DEVICE bool gda_pipe_may_send(const struct gda_pipe *pipe)
{
    struct gda_cursor at = pipe->cursor;

    if (!at.moved)
        return pipe->owed < (pipe->in_cell ? GDA_PIPE_CELLS : 1);
    return !pipe->header.zero_copy && !gda_pipe_covers(pipe, at.moved) &&
           at.moved - at.taken < pipe->slots;
}

/* Leaves what the pipe's next opening reads. It comes between two syncs. */
GDA_DEVICE void gda_pipe_save(gda_group group, const struct gda_pipe *pipe)
{
    struct gda_pair so_far = {pipe->header.number - !gda_pipe_has_ended(pipe),
                              (uint64_t)pipe->packet_sends << 32 | pipe->owed};

    if (group.rank == 0)
        gda_arch_store_pair(pipe->state, so_far);
}

/* Credits come in order, so those before a transfer's first piece are for earlier ones. */
GDA_DEVICE void gda_pipe_take_credit(gda_group group, struct gda_pipe *pipe)
{
    if (pipe->cursor.moved)
        pipe->cursor.taken++;
    else
        pipe->owed = pipe->owed % GDA_RING_TAKEN - 1;
    gda_pipe_save(group, pipe);
    gda_sync(group);
}

/* Between teams, pieces take the channels in turn, and each credit returns on its piece's. */
GDA_DEVICE gda_channel gda_pipe_channel(const gda_dev_pipes *pipes, const struct gda_pipe *pipe,
                                        uint32_t piece)
{
    uint32_t index = (pipe->block + piece * pipe->header.blocks) % pipes->comm.channels;
    return gda_channel_private(gda_channel_to(&pipes->comm, pipe->peer, index));
}

/* The calls between teams take a copy of the pipe, so that a caller's can stay in registers. */
GDA_OUTLINED gda_status gda_pipe_net_test(gda_group group, const gda_dev_pipes *pipes,
                                          struct gda_pipe pipe)
{
    if (gda_is_forwarded(&pipes->comm, pipe.peer))
        return gda_group_status(
            group,
            group.rank ? GDA_OK : gda_forwarded_test(pipes, pipe.block, pipe.peer, !pipe.receive));
    return gda_test(group, gda_pipe_channel(pipes, &pipe, pipe.cursor.taken),
                    gda_next(gda_pipe_signal(pipe.block, !pipe.receive), 1));
}

/* Takes the peer's next signal or finds its packets, or returns GDA_PENDING. A pipe has one
 * consumer, so within the team this needs none of gda_poll's compare-and-swap. */
GDA_DEVICE gda_status gda_pipe_test(gda_group group, const gda_dev_pipes *pipes,
                                    const struct gda_pipe *pipe)
{
    bool arrived = false;

    if (!pipe->signals_out)
        return gda_pipe_net_test(group, pipes, *pipe);
    if (group.rank == 0) {
        uint64_t used = gda_arch_load(pipe->consumed);
        /* Pairs with the release in gda_pipe_notify. */
        arrived = gda_arch_load_acquire(pipe->signals_in) > used;
        /* If there are packets, a signal is a later transfer's, and has released them. */
        if ((pipe->by_packets || !arrived) && gda_pipe_find_packets(pipe))
            arrived = true;
        else if (arrived)
            gda_arch_store(pipe->consumed, used + 1);
    }
    return gda_arch_any(group, arrived) ? GDA_OK : GDA_PENDING;
}

GDA_DEVICE gda_status gda_pipe_fail(const gda_dev_pipes *pipes, int peer, bool receive,
                                    gda_status status, enum gda_mismatch mismatch)
{
    enum gda_func func = receive ? GDA_FUNC_RECV : GDA_FUNC_SEND;
    return gda_raise(&pipes->comm, GDA_FAULT(status, func, mismatch, pipes->comm.rank, peer));
}

/* Checks the sender's header, which stays until the last credit, and learns where the data is. */
GDA_DEVICE gda_status gda_pipe_accept(const gda_dev_pipes *pipes, struct gda_pipe *pipe)
{
    uint64_t packets = pipe->by_packets ? gda_pipe_find_packets(pipe) : 0;
    struct gda_pipe_header ours = pipe->header,
                           theirs = packets
                                        ? gda_pipe_header_of(packets)
                                        : *(const struct gda_pipe_header *)(pipe->ring + pipe->at);

    /* A sender that disagrees may have put its header in another place. */
    if (GDA_UNLIKELY(!packets && theirs.number != ours.number)) {
        const char *other = pipe->ring + (pipe->in_cell ? 0 : gda_pipe_cell_at(pipes, pipe));
        packets = gda_pipe_find_packets(pipe);
        theirs = packets ? gda_pipe_header_of(packets) : *(const struct gda_pipe_header *)other;
    }
    bool options = ours.blocks != theirs.blocks || ours.signal_bytes != theirs.signal_bytes ||
                   ours.timeout != theirs.timeout || ours.buffered != theirs.buffered;
    enum gda_mismatch mismatch = ours.type != theirs.type     ? GDA_MISMATCH_TYPE
                                 : ours.count != theirs.count ? GDA_MISMATCH_COUNT
                                 : options                    ? GDA_MISMATCH_OPTIONS
                                                              : GDA_MISMATCH_NONE;

    pipe->header.zero_copy = theirs.zero_copy;
    gda_pipe_size_pieces(pipes, pipe);
    return mismatch ? gda_pipe_fail(pipes, pipe->peer, pipe->receive, GDA_ERR_MISMATCH, mismatch)
                    : GDA_OK;
}

/* Returns GDA_PENDING if nothing has changed. Otherwise `*due` says whether a piece is to move. */
GDA_DEVICE gda_status gda_pipe_poll(gda_group group, const gda_dev_pipes *pipes,
                                    struct gda_pipe *pipe, bool *due)
{
    *due = pipe->receive ? pipe->header.zero_copy != 0 : gda_pipe_may_send(pipe);
    if (*due)
        return GDA_OK;

    gda_status status = gda_pipe_test(group, pipes, pipe);
    if (status == GDA_OK && !pipe->receive)
        gda_pipe_take_credit(group, pipe);
    else if (status == GDA_OK && !pipe->cursor.moved)
        status = gda_pipe_accept(pipes, pipe);
    *due = status == GDA_OK && (pipe->receive || gda_pipe_may_send(pipe));
    return status;
}

/* The copy that moves the next piece. `at` is its place in the ring. */
struct gda_pipe_copy {
    char *to;
    const char *from;
    uint64_t bytes, at;
};

GDA_DEVICE struct gda_pipe_copy gda_pipe_piece(const struct gda_pipe *pipe)
{
    const struct gda_pipe_header *header = &pipe->header;
    uint64_t done = (uint64_t)pipe->cursor.moved * pipe->piece, left = pipe->bytes - done;
    uint64_t at = pipe->at + GDA_PIPE_HEAD + pipe->cursor.moved % pipe->slots * pipe->piece;
    char *own = (char *)((uintptr_t)pipe->data + done);
    char *other = header->zero_copy ? (char *)(header->zero_copy + done) : pipe->ring + at;
    struct gda_pipe_copy piece = {pipe->receive ? own : other, pipe->receive ? other : own,
                                  left < pipe->piece ? left : pipe->piece, at};

    if ((header->zero_copy && !pipe->receive) || pipe->by_packets)
        piece.bytes = 0;
    return piece;
}

GDA_OUTLINED gda_status gda_pipe_net_notify(gda_group group, const gda_dev_pipes *pipes,
                                            struct gda_pipe pipe)
{
    gda_channel channel = gda_pipe_channel(pipes, &pipe, pipe.cursor.moved);
    gda_increment increment = gda_by(gda_pipe_signal(pipe.block, pipe.receive), 1);
    struct gda_pipe_copy piece = gda_pipe_piece(&pipe);
    uint64_t from = pipe.cursor.moved ? piece.at : pipe.at, bytes = piece.at + piece.bytes - from;

    if (gda_is_forwarded(&pipes->comm, pipe.peer))
        return group.rank ? GDA_OK
                          : gda_forwarded_post(pipes, pipe.block, pipe.peer, pipe.receive,
                                               pipe.receive ? 0 : from, pipe.receive ? 0 : bytes);
    if (pipe.receive)
        return gda_signal(group, channel, increment, NULL);
    uint64_t theirs = gda_pipe_net_offset(pipes, pipe.block, pipes->comm.rank, GDA_INCOMING_RING);
    return gda_put_signal(
        group, channel, gda_at(pipes->net_window, theirs + from),
        gda_at(pipes->net_window, (uint64_t)(pipe.ring - pipes->net_window.base) + from), bytes,
        increment, NULL);
}

/* Tells the peer of the piece that has been copied, and follows a sync behind that copy. */
GDA_DEVICE gda_status gda_pipe_notify(gda_group group, const gda_dev_pipes *pipes,
                                      struct gda_pipe *pipe)
{
    bool tells = group.rank == 0 && (pipe->receive || !pipe->by_packets);
    gda_status status = GDA_OK;

    if (!pipe->receive && !pipe->cursor.moved && tells)
        *(struct gda_pipe_header *)(pipe->ring + pipe->at) = pipe->header;
    if (!pipe->signals_out) {
        status = gda_pipe_net_notify(group, pipes, *pipe);
    } else if (tells) {
        /* Each pairs with the acquire in gda_pipe_test. The last credit of a send that is not
         * buffered says that the output is written too. */
        if (pipe->receive &&
            (pipe->header.buffered || !gda_pipe_covers(pipe, pipe->cursor.moved + 1)))
            gda_count_reads_done(pipe->signals_out);
        else
            gda_arch_add_release(pipe->signals_out, 1);
        if (pipe->receive && pipe->header.zero_copy)
            status = gda_fault_since_reading(&pipes->comm);
    }
    pipe->cursor.moved++;
    pipe->packet_sends += pipe->by_packets;
    pipe->cursor.taken += pipe->receive || pipe->ends_early;
    if (pipe->ends_early && !pipe->receive)
        pipe->owed += pipe->in_cell ? 1 : 1 + GDA_RING_TAKEN;
    if (gda_pipe_has_ended(pipe))
        gda_pipe_save(group, pipe);
    return gda_group_status(group, status);
}

/* Does one thing that needs no wait, or returns GDA_PENDING. */
GDA_DEVICE gda_status gda_pipe_step(gda_group group, const gda_dev_pipes *pipes,
                                    struct gda_pipe *pipe)
{
    bool due;
    gda_status status = gda_pipe_poll(group, pipes, pipe, &due);

    if (!due)
        return status;
    struct gda_pipe_copy piece = gda_pipe_piece(pipe);
    if (piece.bytes)
        gda_arch_copy(group, piece.to, piece.from, piece.bytes);
    gda_sync(group);
    if (pipe->by_packets)
        status = gda_pipe_move_packets(group, pipes, *pipe);
    return status == GDA_OK ? gda_pipe_notify(group, pipes, pipe) : status;
}

/* Makes a wait's timeout the communicator's error, unless it has one, and tells the team. */
GDA_DEVICE gda_status gda_pipes_fail(gda_group group, const gda_dev_pipes *pipes, int peer,
                                     bool receive, gda_status status, uint64_t timeout)
{
    status =
        gda_group_status(group, gda_pipe_fail(pipes, peer, receive, status,
                                              timeout ? GDA_MISMATCH_OPTIONS : GDA_MISMATCH_NONE));
    gda_broadcast_fault(group, &pipes->comm);
    return status;
}

/* Follows a pass over the transfers in which nothing changed. `peer` is that of one of them. */
GDA_DEVICE gda_status gda_pipes_spin(gda_group group, const gda_dev_pipes *pipes, int peer,
                                     struct gda_spin *spin, uint64_t timeout)
{
    struct gda_wait_control wait = gda_wait_for(pipes->comm.wait, peer);

    return gda_group_status(group, group.rank ? GDA_OK : gda_spin_again(spin, wait, timeout));
}

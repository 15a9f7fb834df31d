/*
 * The calls of <gdactl/pipes.h>. A pipe is a ring at the receiver. The sender signals each piece
 * that it has put there, and the receiver each that it has taken out. A transfer ends with the ring
 * empty, so the next may cut it into pieces of another size.
 */
#ifndef GDACTL_DEVICE_PIPE_H
#define GDACTL_DEVICE_PIPE_H

GDA_DEVICE gda_transfer gda_sending(const void *data, size_t count, gda_type type, int peer)
{
    gda_transfer transfer = {(void *)data, count, type, peer, false};
    return transfer;
}

GDA_DEVICE gda_transfer gda_receiving(void *data, size_t count, gda_type type, int peer)
{
    gda_transfer transfer = {data, count, type, peer, true};
    return transfer;
}

/* Stands before the ring, and travels with the first piece. */
struct gda_pipe_head {
    uint64_t count, type, blocks, signal_bytes, timeout;
};

/* One block's share of one transfer. */
struct gda_pipe {
    const gda_dev_pipes *pipes;
    gda_transfer transfer;
    struct gda_pipe_head head;
    unsigned block;
    int member;
    uint64_t start, bytes;
    uint32_t ring, piece, pieces, slots;
};

GDA_DEVICE struct gda_pipe gda_pipe_for(const gda_dev_pipes *pipes, unsigned block,
                                        gda_transfer transfer, gda_transfer_options options)
{
    uint64_t bytes = transfer.count * GDA_SIZE_OF(transfer.type);
    uint64_t blocks = options.blocks ? options.blocks : gda_pipe_blocks(pipes, bytes);
    uint64_t share = (bytes / blocks + 256) / 256 * 256, start = block * share;
    int member = pipes->routes[transfer.peer].member;
    uint32_t ring = member < 0 ? pipes->far_bytes : pipes->near_bytes, piece = ring / 2;

    if (options.signal_bytes && options.signal_bytes < piece)
        piece = (uint32_t)options.signal_bytes;
    piece = piece < 16 ? piece : piece / 16 * 16;
    start = start < bytes ? start : bytes;
    share = share < bytes - start ? share : bytes - start;
    /* An empty share still has its head to carry. */
    uint32_t pieces = block >= blocks ? 0 : share ? (uint32_t)((share - 1) / piece + 1) : 1;
    struct gda_pipe pipe = {
        pipes,
        transfer,
        {transfer.count, (uint64_t)transfer.type, blocks, options.signal_bytes, options.timeout},
        block,
        member,
        start,
        share,
        ring,
        piece,
        pieces,
        ring / piece};
    return pipe;
}

/* Where a ring's head is: in the receiver's control words, or in a far window, where a sender has
 * a second ring to put from. */
GDA_DEVICE char *gda_pipe_near(const struct gda_pipe *pipe, int receiver, int sender)
{
    const gda_dev_pipes *pipes = pipe->pipes;
    uint64_t index = (uint64_t)sender * pipes->blocks + pipe->block;

    return (char *)gda_member_of(&pipes->comm, receiver).control + pipes->near_at +
           index * (GDA_PIPE_HEAD + pipe->ring);
}

GDA_DEVICE uint64_t gda_pipe_far(const struct gda_pipe *pipe, int peer, bool outgoing)
{
    uint64_t index = 2 * ((uint64_t)peer * pipe->pipes->blocks + pipe->block) + outgoing;
    return pipe->pipes->far_at + index * (GDA_PIPE_HEAD + pipe->ring);
}

/* Pieces take the channels in turn, and each is answered on its own. */
GDA_DEVICE gda_channel gda_pipe_channel(const struct gda_pipe *pipe, uint32_t piece)
{
    const gda_dev_comm *comm = &pipe->pipes->comm;
    uint32_t index = (pipe->block + piece * (uint32_t)pipe->head.blocks) % comm->channels;

    return gda_channel_private(gda_channel_to(comm, pipe->transfer.peer, index));
}

GDA_DEVICE unsigned gda_pipe_signal(const struct gda_pipe *pipe, bool answer)
{
    return GDA_ALL_SIGNALS - 2 * GDA_MAX_PIPES + 2 * pipe->block + answer;
}

GDA_DEVICE gda_status gda_pipe_fail(const gda_dev_pipes *pipes, gda_transfer transfer,
                                    gda_status status, enum gda_dispute dispute)
{
    enum gda_site site = transfer.receive ? GDA_IN_RECV : GDA_IN_SEND;
    return gda_raise(&pipes->comm,
                     GDA_FAULT(status, site, dispute, pipes->comm.rank, transfer.peer));
}

GDA_DEVICE gda_status gda_pipe_check(gda_group group, const struct gda_pipe *pipe, const char *ring)
{
    enum gda_dispute dispute = GDA_ON_NOTHING;

    if (group.rank == 0) {
        struct gda_pipe_head ours = pipe->head, theirs = *(const struct gda_pipe_head *)ring;
        if (ours.blocks != theirs.blocks || ours.signal_bytes != theirs.signal_bytes ||
            ours.timeout != theirs.timeout)
            dispute = GDA_ON_OPTIONS;
        if (ours.count != theirs.count)
            dispute = GDA_ON_COUNT;
        if (ours.type != theirs.type)
            dispute = GDA_ON_TYPE;
    }
    return gda_agree(group,
                     dispute ? gda_pipe_fail(pipe->pipes, pipe->transfer, GDA_ERR_MISMATCH, dispute)
                             : GDA_OK);
}

/* Moves one piece between the caller's memory and the ring, and tells the peer. */
GDA_DEVICE gda_status gda_pipe_move(gda_group group, const struct gda_pipe *pipe, uint32_t piece)
{
    const gda_dev_pipes *pipes = pipe->pipes;
    bool receive = pipe->transfer.receive, far = pipe->member < 0;
    int self = pipes->comm.member;
    uint64_t done = (uint64_t)piece * pipe->piece, left = pipe->bytes - done;
    uint64_t bytes = left < pipe->piece ? left : pipe->piece;
    uint64_t at = GDA_PIPE_HEAD + (uint64_t)(piece % pipe->slots) * pipe->piece;
    uint64_t letter = gda_pipe_far(pipe, pipe->transfer.peer, !receive);
    char *ring = far       ? pipes->far.base + letter
                 : receive ? gda_pipe_near(pipe, self, pipe->member)
                           : gda_pipe_near(pipe, pipe->member, self);
    gda_status status = receive && !piece ? gda_pipe_check(group, pipe, ring) : GDA_OK;

    if (status != GDA_OK)
        return status;
    if (!receive && !piece && group.rank == 0)
        *(struct gda_pipe_head *)ring = pipe->head;
    if (bytes) {
        char *data = (char *)pipe->transfer.data + pipe->start + done;
        gda_port_copy(group, receive ? data : ring + at, receive ? ring + at : data, bytes);
    }

    gda_channel channel = gda_pipe_channel(pipe, piece);
    gda_increment increment = gda_by(gda_pipe_signal(pipe, receive), 1);
    if (receive || !far)
        return gda_signal(group, channel, increment, NULL);
    uint64_t from = piece ? at : 0;
    return gda_put_signal(group, channel,
                          gda_at(pipes->far, gda_pipe_far(pipe, pipes->comm.rank, false) + from),
                          gda_at(pipes->far, letter + from), at + bytes - from, increment, NULL);
}

/* Does one thing that needs no wait, or returns GDA_PENDING. */
GDA_DEVICE gda_status gda_pipe_step(gda_group group, const struct gda_pipe *pipe,
                                    struct gda_cursor *cursor)
{
    bool receive = pipe->transfer.receive;
    bool room =
        !receive && cursor->moved < pipe->pieces && cursor->moved - cursor->taken < pipe->slots;

    if (!room) {
        gda_status status = gda_test(group, gda_pipe_channel(pipe, cursor->taken),
                                     gda_next(gda_pipe_signal(pipe, !receive), 1));
        cursor->taken += status == GDA_OK;
        if (status != GDA_OK || !receive)
            return status;
    }
    return gda_pipe_move(group, pipe, cursor->moved++);
}

#define GDA_ENDED UINT32_MAX /* as a cursor's `taken` */

/* Checked transfers, with room for their cursors. */
struct gda_docket {
    const gda_transfer *transfers;
    struct gda_cursor *cursors;
    unsigned count;
    /* Transfers through one pipe stand together, and all lanes share the cursors. */
    bool is_long;
};

/* Whether the last transfer before this one through the same pipe has ended. */
GDA_DEVICE bool gda_pipe_is_free(struct gda_docket docket, unsigned index)
{
    GDA_NO_UNROLL
    for (unsigned i = index; i > 0 && (i == index || !docket.is_long); i--)
        if (docket.transfers[i - 1].peer == docket.transfers[index].peer &&
            docket.transfers[i - 1].receive == docket.transfers[index].receive)
            return docket.cursors[i - 1].taken == GDA_ENDED;
    return true;
}

GDA_DEVICE void gda_cursor_set(gda_group group, struct gda_docket docket, unsigned index,
                               struct gda_cursor cursor)
{
    if (docket.is_long)
        gda_sync(group);
    if (!docket.is_long || group.rank == 0)
        docket.cursors[index] = cursor;
    if (docket.is_long)
        gda_sync(group);
}

/* Serves the transfers in turn until all have ended. */
GDA_OUTLINED gda_status gda_pipes_run(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                      struct gda_docket docket, gda_transfer_options options)
{
    const gda_transfer *transfers = docket.transfers;
    gda_status status = gda_agree(group, GDA_FAULT_STATUS(gda_port_load(pipes->comm.watch.fault)));
    struct gda_cursor fresh = {0, 0};
    struct gda_spin spin = {0, 0};
    unsigned left = docket.count, last = 0;

    GDA_NO_UNROLL
    for (unsigned i = 0; i < docket.count; i++)
        gda_cursor_set(group, docket, i, fresh);
    while (left && status == GDA_OK) {
        bool moved = false;
        GDA_NO_UNROLL
        for (unsigned i = 0; i < docket.count && status == GDA_OK; i++) {
            struct gda_cursor cursor = docket.cursors[i];
            if (cursor.taken == GDA_ENDED || (!cursor.moved && !gda_pipe_is_free(docket, i)))
                continue;
            struct gda_pipe pipe = gda_pipe_for(pipes, block, transfers[i], options);
            status = pipe.pieces ? gda_pipe_step(group, &pipe, &cursor) : GDA_OK;
            last = i;
            if (status != GDA_OK) {
                status = status == GDA_PENDING ? GDA_OK : status;
                continue;
            }
            moved = true;
            if (cursor.taken == pipe.pieces) {
                cursor.taken = GDA_ENDED;
                left--;
            }
            gda_cursor_set(group, docket, i, cursor);
        }
        if (moved)
            spin.spins = 0;
        else if (status == GDA_OK)
            status = gda_agree(
                group,
                group.rank ? GDA_OK : gda_spin_again(&spin, pipes->comm.watch, options.timeout));
    }
    if (GDA_UNLIKELY(status != GDA_OK)) {
        status = gda_agree(group, gda_pipe_fail(pipes, transfers[last], status,
                                                options.timeout ? GDA_ON_OPTIONS : GDA_ON_NOTHING));
        gda_spread_fault(group, &pipes->comm);
    }
    return status;
}

GDA_DEVICE gda_status gda_pipes_admit(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                      const gda_transfer *transfers, unsigned count,
                                      const gda_transfer_options *given, struct gda_cursor *cursors)
{
    gda_transfer_options options = {sizeof options, 1, 0, GDA_DEFAULT_TIMEOUT};

    gda_sync(group);
    if (pipes->comm.layout != GDA_LAYOUT)
        return GDA_ERR_LAYOUT;
    if (given)
        options = *given;
    options.blocks += !options.blocks;
    if (count > GDA_GROUP_TRANSFERS || (count && !transfers) || options.blocks > pipes->blocks)
        return GDA_ERR_INVALID;
    GDA_NO_UNROLL
    for (unsigned i = 0; i < count; i++) {
        gda_status status = gda_channel_to(&pipes->comm, transfers[i].peer, 0).status;
        if (status != GDA_OK)
            return status;
        if (!gda_transfer_valid(transfers[i], options.signal_bytes))
            return GDA_ERR_INVALID;
    }
    if (!count || block >= options.blocks)
        return GDA_OK;
    struct gda_docket docket = {transfers, cursors, count, false};
    return gda_pipes_run(group, pipes, block, docket, options);
}

GDA_DEVICE gda_status gda_pipe_transfer(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                        gda_transfer transfer, const gda_transfer_options *options)
{
    struct gda_cursor cursor;
    return gda_pipes_admit(group, pipes, block, &transfer, 1, options, &cursor);
}

GDA_DEVICE gda_status gda_pipe_group(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                     const gda_transfer *transfers, unsigned count,
                                     const gda_transfer_options *options)
{
    struct gda_cursor cursors[GDA_GROUP_TRANSFERS];
    return gda_pipes_admit(group, pipes, block, transfers, count, options, cursors);
}

#endif

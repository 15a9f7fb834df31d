/* The calls of <gdactl/pipes.h>, in which one group serves its transfers in turn. */
#pragma once

#include <gdactl/device/rma/pipe.h>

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

#define GDA_ENDED UINT32_MAX /* as a cursor's `taken` */

/* Whether the last transfer before this one through the same pipe has ended. */
GDA_DEVICE bool gda_pipe_is_free(const gda_transfer *transfers, const struct gda_cursor *cursors,
                                 unsigned index)
{
    GDA_NO_UNROLL
    for (unsigned i = index; i > 0; i--)
        if (transfers[i - 1].peer == transfers[index].peer &&
            transfers[i - 1].receive == transfers[index].receive)
            return cursors[i - 1].taken == GDA_ENDED;
    return true;
}

/* Takes up a transfer again for one step. Between steps a lane keeps only the cursor. */
GDA_DEVICE gda_status gda_pipe_resume(gda_group group, const gda_dev_pipes *pipes,
                                      struct gda_pipe pipe, struct gda_cursor *cursor)
{
    gda_status status = pipe.receive && cursor->moved ? gda_pipe_accept(pipes, &pipe) : GDA_OK;

    pipe.cursor = *cursor;
    if (status == GDA_OK)
        status = gda_pipe_step(group, pipes, &pipe);
    *cursor = pipe.cursor;
    if (gda_pipe_has_ended(&pipe))
        cursor->taken = GDA_ENDED;
    return status;
}

/* Serves checked transfers in turn until all have ended. */
GDA_OUTLINED gda_status gda_pipes_run(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                      const gda_transfer *transfers, unsigned count,
                                      gda_transfer_options options, struct gda_cursor *cursors)
{
    gda_status status =
        gda_group_status(group, GDA_FAULT_STATUS(gda_arch_load(pipes->comm.wait.abort_flag)));
    struct gda_cursor fresh = {0, 0};
    struct gda_spin spin = {0, 0};
    unsigned left = count, last = 0;

    GDA_NO_UNROLL
    for (unsigned i = 0; i < count; i++)
        cursors[i] = fresh;
    while (left && status == GDA_OK) {
        bool changed = false;
        GDA_NO_UNROLL
        for (unsigned i = 0; i < count && status == GDA_OK; i++) {
            if (cursors[i].taken == GDA_ENDED ||
                (!cursors[i].moved && !gda_pipe_is_free(transfers, cursors, i)))
                continue;
            status = gda_pipe_resume(
                group, pipes, gda_pipe_open(pipes, block, transfers[i], options, 0), &cursors[i]);
            changed |= status == GDA_OK;
            status = status == GDA_PENDING ? GDA_OK : status;
            left -= cursors[i].taken == GDA_ENDED;
            last = i;
        }
        if (changed)
            spin.spins = 0;
        else if (status == GDA_OK)
            status = gda_pipes_spin(group, pipes, transfers[last].peer, &spin, options.timeout);
    }
    return GDA_LIKELY(status == GDA_OK)
               ? GDA_OK
               : gda_pipes_fail(group, pipes, transfers[last].peer, transfers[last].receive, status,
                                options.timeout);
}

GDA_DEVICE gda_status gda_pipes_check_and_run(gda_group group, const gda_dev_pipes *pipes,
                                              unsigned block, const gda_transfer *transfers,
                                              unsigned count, const gda_transfer_options *given,
                                              struct gda_cursor *cursors)
{
    gda_transfer_options options = {sizeof options, 1, 0, GDA_DEFAULT_TIMEOUT, false};

    gda_sync(group);
    if (pipes->comm.layout != GDA_LAYOUT)
        return GDA_ERR_LAYOUT;
    if (given)
        options = *given;
    options.blocks += !options.blocks;
    if (count > GDA_GROUP_TRANSFERS || (count && !transfers) || options.blocks > pipes->blocks ||
        !gda_group_is_valid(group))
        return GDA_ERR_INVALID;
    GDA_NO_UNROLL
    for (unsigned i = 0; i < count; i++) {
        gda_status status = gda_channel_to(&pipes->comm, transfers[i].peer, 0).status;
        if (status != GDA_OK &&
            (status != GDA_ERR_UNREACHABLE || !gda_is_forwarded(&pipes->comm, transfers[i].peer)))
            return status;
        if (!gda_transfer_valid(transfers[i], options.signal_bytes))
            return GDA_ERR_INVALID;
    }
    if (!count || block >= options.blocks)
        return GDA_OK;
    return gda_pipes_run(group, pipes, block, transfers, count, options, cursors);
}

GDA_DEVICE gda_status gda_pipe_transfer(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                        gda_transfer transfer, const gda_transfer_options *options)
{
    struct gda_cursor cursor;
    return gda_pipes_check_and_run(group, pipes, block, &transfer, 1, options, &cursor);
}

GDA_DEVICE gda_status gda_pipe_group(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                     const gda_transfer *transfers, unsigned count,
                                     const gda_transfer_options *options)
{
    struct gda_cursor cursors[GDA_GROUP_TRANSFERS];
    return gda_pipes_check_and_run(group, pipes, block, transfers, count, options, cursors);
}

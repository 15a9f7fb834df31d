/* The loops that `gdactl bench` times, written on the public device API. */
#ifndef DEVKERNELS_BENCH_ONE_SIDED_H
#define DEVKERNELS_BENCH_ONE_SIDED_H

#include <gdactl/device.h>

#include "devkernels/rounds.h"

/* What one block does in every round. */
struct bench_share {
    gda_channel channel;
    gda_place source, target, packets;
    uint64_t bytes;
    unsigned signal;
    bool leads;
};

/* Blocks split the bytes, each with a signal of its own. */
GDA_DEVICE struct bench_share bench_share_of(const struct gda_one_sided *args)
{
    unsigned block = gda_block_index(), blocks = gda_block_count();
    uint64_t each = args->bytes / blocks / 16 * 16, start = block * each;
    struct bench_share share = {
        gda_channel_to(&args->comm, args->peer, block % args->comm.channels),
        gda_at(args->window, args->source + start),
        gda_at(args->window, args->target + start),
        gda_at(args->window, args->packets + 2 * start),
        block + 1 < blocks ? each : args->bytes - start,
        block / args->comm.channels,
        args->leads != 0,
    };
    return share;
}

GDA_DEVICE gda_status bench_send(gda_group group, const struct bench_share *share, unsigned kernel,
                                 uint64_t round)
{
    if (kernel == GDA_KERNEL_PACKET)
        return gda_packet_put(group, share->channel, share->packets,
                              share->source.window.base + share->source.offset, share->bytes,
                              (uint32_t)round | 0x80000000U);
    return gda_put_signal(group, share->channel, share->target, share->source, share->bytes,
                          gda_by(share->signal, 1), NULL);
}

GDA_DEVICE gda_status bench_receive(gda_group group, const struct bench_share *share,
                                    unsigned kernel, uint64_t round)
{
    if (kernel == GDA_KERNEL_PACKET)
        return gda_packet_wait(group, share->channel,
                               share->target.window.base + share->target.offset, share->packets,
                               share->bytes, (uint32_t)round | 0x80000000U, GDA_DEFAULT_TIMEOUT);
    return gda_wait(group, share->channel, gda_until(share->signal, round), GDA_DEFAULT_TIMEOUT);
}

GDA_DEVICE gda_status bench_round(gda_group group, const struct bench_share *share, unsigned kernel,
                                  uint64_t round)
{
    gda_status status = GDA_OK;

    if (kernel == GDA_KERNEL_PUT)
        return gda_put(group, share->channel, share->target, share->source, share->bytes, NULL);
    if (kernel == GDA_KERNEL_GET)
        return gda_get(group, share->channel, share->target, share->source, share->bytes, NULL);
    if (kernel == GDA_KERNEL_ACCUMULATE) {
        const char *operands = share->source.window.base + share->source.offset;
        for (uint64_t at = 8 * group.rank; status == GDA_OK && at < share->bytes;
             at += 8 * group.size)
            status = gda_accumulate(gda_thread(), share->channel,
                                    gda_at(share->target.window, share->target.offset + at),
                                    *(const int64_t *)(operands + at), NULL);
        return gda_agree(group, status);
    }
    if (share->leads) {
        status = bench_send(group, share, kernel, round);
        return status == GDA_OK ? bench_receive(group, share, kernel, round) : status;
    }
    status = bench_receive(group, share, kernel, round);
    return status == GDA_OK ? bench_send(group, share, kernel, round) : status;
}

GDA_DEVICE void bench_loop(gda_group group, const struct gda_one_sided *args, unsigned kernel,
                           struct bench_share share)
{
    uint64_t *done = args->done + gda_block_index(), round = *done + 1,
             end = round + args->rounds.skip;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int stamp = GDA_STAMP_START; stamp <= GDA_STAMP_END; stamp++) {
        GDA_NO_UNROLL
        for (; round < end && status == GDA_OK; round++)
            status = bench_round(group, &share, kernel, round);
        if (status == GDA_OK)
            status = gda_flush(group, share.channel);
        gda_rounds_stamp(&args->rounds, (enum gda_stamp)stamp);
        end += args->rounds.count;
    }
    if (status != GDA_OK)
        gda_port_store(args->status, status);
    else if (group.rank == 0)
        *done = round - 1;
}

/* One word is moved as a user's kernel would move it: by one thread, with a constant length. */
GDA_DEVICE void bench_run(const struct gda_one_sided *args, unsigned kernel)
{
    struct bench_share share = bench_share_of(args);

    if (gda_block().size == 1 && share.bytes == 8) {
        share.bytes = 8;
        bench_loop(gda_thread(), args, kernel, share);
    } else {
        bench_loop(gda_block(), args, kernel, share);
    }
}

#define BENCH_KERNEL(name, kernel)                                                                 \
    GDA_KERNEL(name, struct gda_one_sided)                                                         \
    {                                                                                              \
        bench_run(args, kernel);                                                                   \
    }

BENCH_KERNEL(bench_put, GDA_KERNEL_PUT)
BENCH_KERNEL(bench_get, GDA_KERNEL_GET)
BENCH_KERNEL(bench_accumulate, GDA_KERNEL_ACCUMULATE)
BENCH_KERNEL(bench_put_signal, GDA_KERNEL_PUT_SIGNAL)
BENCH_KERNEL(bench_packet, GDA_KERNEL_PACKET)

GDA_KERNEL(bench_barrier, gda_dev_comm)
{
    gda_barrier(gda_block(), args, 0);
}

#endif

/* The loops that `gdactl bench` times, written on the public device API. */
#pragma once

#include <gdactl/device.h>

#include "devkernels/bench/timed.h"

/* What one block does in every iteration. */
struct bench_share {
    gda_channel channel;
    gda_place source, target, packets;
    uint64_t bytes;
    unsigned signal;
    bool leads;
};

/* Blocks split the bytes, each with a signal of its own. */
GDA_DEVICE struct bench_share bench_share_of(const struct bench_one_sided_args *args)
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
                                 uint64_t iteration)
{
    if (kernel == BENCH_KERNEL_PACKET)
        return gda_packet_put(group, share->channel, share->packets,
                              share->source.window.base + share->source.offset, share->bytes,
                              (uint32_t)iteration | 0x80000000U);
    return gda_put_signal(group, share->channel, share->target, share->source, share->bytes,
                          gda_by(share->signal, 1), NULL);
}

GDA_DEVICE gda_status bench_receive(gda_group group, const struct bench_share *share,
                                    unsigned kernel, uint64_t iteration)
{
    if (kernel == BENCH_KERNEL_PACKET)
        return gda_packet_wait(
            group, share->channel, share->target.window.base + share->target.offset, share->packets,
            share->bytes, (uint32_t)iteration | 0x80000000U, GDA_DEFAULT_TIMEOUT);
    return gda_wait(group, share->channel, gda_until(share->signal, iteration),
                    GDA_DEFAULT_TIMEOUT);
}

GDA_DEVICE gda_status bench_iterate(gda_group group, const struct bench_share *share,
                                    unsigned kernel, uint64_t iteration)
{
    gda_status status = GDA_OK;

    if (kernel == BENCH_KERNEL_PUT)
        return gda_put(group, share->channel, share->target, share->source, share->bytes, NULL);
    if (kernel == BENCH_KERNEL_GET)
        return gda_get(group, share->channel, share->target, share->source, share->bytes, NULL);
    if (kernel == BENCH_KERNEL_ACCUMULATE) {
        const char *operands = share->source.window.base + share->source.offset;
        for (uint64_t at = 8 * group.rank; status == GDA_OK && at < share->bytes;
             at += 8 * group.size)
            status = gda_accumulate(gda_thread(), share->channel,
                                    gda_at(share->target.window, share->target.offset + at),
                                    *(const int64_t *)(operands + at), NULL);
        return gda_group_status(group, status);
    }
    if (share->leads) {
        status = bench_send(group, share, kernel, iteration);
        return status == GDA_OK ? bench_receive(group, share, kernel, iteration) : status;
    }
    status = bench_receive(group, share, kernel, iteration);
    return status == GDA_OK ? bench_send(group, share, kernel, iteration) : status;
}

GDA_DEVICE void bench_loop(gda_group group, const struct bench_one_sided_args *args,
                           unsigned kernel, struct bench_share share)
{
    uint64_t *done = args->done + gda_block_index(), iteration = *done + 1,
             end = iteration + args->iterations.skip;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int stamp = BENCH_STAMP_START; stamp <= BENCH_STAMP_END; stamp++) {
        GDA_NO_UNROLL
        for (; iteration < end && status == GDA_OK; iteration++)
            status = bench_iterate(group, &share, kernel, iteration);
        if (status == GDA_OK)
            status = gda_flush(group, share.channel);
        bench_stamp(&args->iterations, (enum bench_stamp)stamp);
        end += args->iterations.count;
    }
    if (status != GDA_OK)
        gda_arch_store(args->status, status);
    else if (group.rank == 0)
        *done = iteration - 1;
}

/* One word is moved as a user's kernel would move it: by one thread, with a constant length. */
GDA_DEVICE void bench_run(const struct bench_one_sided_args *args, unsigned kernel)
{
    struct bench_share share = bench_share_of(args);

    if (gda_block().size == 1 && share.bytes == 8) {
        share.bytes = 8;
        bench_loop(gda_thread(), args, kernel, share);
    } else {
        bench_loop(gda_block(), args, kernel, share);
    }
}

#define BENCH_ONE_SIDED_KERNEL(name, kernel)                                                       \
    GDA_KERNEL(name, struct bench_one_sided_args)                                                  \
    {                                                                                              \
        bench_run(args, kernel);                                                                   \
    }

BENCH_ONE_SIDED_KERNEL(bench_put, BENCH_KERNEL_PUT)
BENCH_ONE_SIDED_KERNEL(bench_get, BENCH_KERNEL_GET)
BENCH_ONE_SIDED_KERNEL(bench_accumulate, BENCH_KERNEL_ACCUMULATE)
BENCH_ONE_SIDED_KERNEL(bench_put_signal, BENCH_KERNEL_PUT_SIGNAL)
BENCH_ONE_SIDED_KERNEL(bench_packet, BENCH_KERNEL_PACKET)

GDA_KERNEL(bench_barrier, gda_dev_comm)
{
    gda_barrier(gda_block(), args, 0);
}

/* A kernel that makes each device call to the other of two ranks, for every target. */
#include "calls.h"

#include <gdactl/device.h>

#define EXPECT(condition) expect(args, condition, __LINE__)

GDA_DEVICE void expect(const struct calls *args, bool holds, unsigned line)
{
    gda_arch_add(args->checks, 1);
    if (!holds)
        gda_arch_cas(args->failed_line, 0, line);
}

/* The block has two warps, and each mistake is made by the second, or by one of its lanes. */
GDA_DEVICE void refuse_bad_ranges(const struct calls *args)
{
    const unsigned ranges[][2][3] = {
        {{0, 1, 1}, {1, 1, 2}}, {{0, 2, 15}, {0, 2, 15}}, {{0, 1, 3}, {1, ~0U, 1}}, /* right */
        {{0, 1, 1}, {1, 1, 0}}, {{0, 1, 1}, {1, 1, 16}},  {{0, 1, 1}, {1, 1, 1}},
        {{0, 1, 1}, {1, 0, 2}}, {{0, 1, 1}, {0, 1, 2}},   {{0, 1, 1}, {2, ~0U, 2}},
        {{0, 2, 1}, {1, 1, 2}}, {{0, 2, 1}, {0, 2, 2}},   {{0, 1, 1}, {0, 2, 1}},
    };
    const unsigned right = 3, count = sizeof ranges / sizeof *ranges, lane = gda_block().rank;
    gda_channel self = gda_channel_to(&args->comm, args->comm.rank, 0);

    GDA_NO_UNROLL
    for (unsigned i = 0; i <= count; i++) {
        const unsigned *range = ranges[i % count][lane / GDA_WARP];
        unsigned stray = i == count && lane == GDA_WARP + 1;
        gda_group group = gda_warps(range[0], range[1], range[2] + stray);
        gda_status due = i < right ? GDA_OK : GDA_ERR_INVALID;
        EXPECT(gda_flush(group, self) == due);
        EXPECT(gda_test(group, self, gda_until(0, 0)) == due);
        if (due == GDA_OK)
            continue;
        EXPECT(gda_put(group, self, gda_at(args->window, SLOT(SLOT_PUT) + FEW),
                       gda_at(args->window, 0), FEW, NULL) == due);
        EXPECT(gda_barrier(group, &args->comm, 0) == due);
    }
}

GDA_DEVICE void make_calls(gda_group group, const struct calls *args)
{
    gda_channel peer = gda_channel_to(&args->comm, 1 - args->comm.rank, 0);
    gda_dev_window window = args->window;
    gda_place source = gda_at(window, 0), packet = gda_at(window, SLOT(SLOT_PACKET));
    gda_status data = args->of_data, signals = args->of_signals;
    gda_list list = {window, window, args->entry, 1};
    gda_request request = {0, false};
    gda_call call = {0, &request};

    EXPECT(gda_put(group, peer, gda_at(window, SLOT(SLOT_PUT)), source, FEW, NULL) == data);
    EXPECT(gda_fence(group, peer) == signals);
    EXPECT(gda_get(group, peer, gda_at(window, SLOT(SLOT_GET)), source, FEW, &call) == data);
    EXPECT(gda_request_wait(group, peer, &request, 0) == signals);
    EXPECT(gda_put_list(group, peer, list, gda_by(1, 1), NULL) == data);
    EXPECT(gda_accumulate(group, peer, gda_at(window, SLOT(SLOT_SUM)), 7, NULL) == data);
    EXPECT(gda_packet_put(group, peer, packet, window.base, FEW, 1) == data);
    if (data == signals) /* or it would wait for a packet that was refused */
        EXPECT(gda_packet_wait(group, peer, window.base + packet.offset + 4096, packet, FEW, 1,
                               0) == data);
    EXPECT(data == GDA_OK || !gda_peer_pointer(peer, source, FEW));
    GDA_NO_UNROLL
    for (unsigned i = 0; i < SWEEPS; i++) {
        gda_entry entry = sweep(i);
        EXPECT(gda_put_signal(group, peer, gda_at(window, entry.to), gda_at(window, entry.from),
                              entry.bytes, gda_by(1, 1), NULL) == data);
    }
    EXPECT(gda_flush(group, peer) == signals);
    EXPECT(gda_signal(group, peer, gda_by(0, 1), NULL) == signals);
    EXPECT(gda_wait(group, peer, gda_next(0, 1), 0) == signals);
    EXPECT(gda_test(group, peer, gda_next(1, data == GDA_OK ? 1 + SWEEPS : 1)) ==
           (data == signals ? data : GDA_PENDING));
    EXPECT(gda_barrier(group, &args->comm, 0) == signals);
    /* A rank always reaches itself. */
    EXPECT(gda_flush(group, gda_channel_to(&args->comm, args->comm.rank, 0)) == GDA_OK);
}

GDA_KERNEL(calls_kernel, struct calls)
{
    enum caller caller = args->caller;
    unsigned lane = gda_block().rank;

    refuse_bad_ranges(args);
    if (caller == BY_BLOCK ||
        (caller == BY_THREAD ? lane == 0 : (lane < GDA_WARP) == (caller == BY_WHOLE_WARP)))
        make_calls(caller == BY_BLOCK    ? gda_block()
                   : caller == BY_THREAD ? gda_thread()
                                         : gda_warp(),
                   args);
}

#if !GDA_GPU
gda_status calls_launch_cpu(const struct calls *args, void *stream)
{
    (void)stream;
    return gda_cpu_launch(calls_kernel, 1, GDA_WARP + 2, args);
}
#else
gda_status calls_launch_gpu(const struct calls *args, void *stream)
{
    calls_kernel<<<1, GDA_WARP + 2, 0, (cudaStream_t)stream>>>(*args);
    return cudaGetLastError() == cudaSuccess ? GDA_OK : GDA_ERR_SYSTEM;
}
#endif

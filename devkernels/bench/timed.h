/* Times a kernel's loop by its own clock, and repeats the library's collectives in such a loop. */
#pragma once

#include "devkernels/algorithms/all_to_all.h"
#include "devkernels/algorithms/hierarchical.h"
#include "devkernels/algorithms/one_shot.h"
#include "devkernels/algorithms/pairwise.h"
#include "devkernels/algorithms/send_recv.h"
#include "devkernels/algorithms/two_shot.h"
#include "devkernels/algorithms/two_shot_packets.h"
#include "devkernels/algorithms/two_shot_short.h"
#include "devkernels/bench/kernels.h"

enum bench_stamp {
    BENCH_STAMP_START,
    BENCH_STAMP_END,
};

GDA_DEVICE void bench_stamp(const struct bench_iterations *iterations, enum bench_stamp which)
{
    if (gda_block().rank == 0)
        iterations->stamps[2 * gda_block_index() + which] = gda_clock_ns();
}

/* The condition of a loop that has made `done` iterations. Keeps each apart from the next. */
GDA_DEVICE bool bench_goes_on(const struct bench_iterations *iterations, uint64_t done)
{
    gda_sync(gda_block());
    if (done == iterations->skip)
        bench_stamp(iterations, BENCH_STAMP_START);
    if (done < iterations->skip + iterations->count)
        return true;
    bench_stamp(iterations, BENCH_STAMP_END);
    return false;
}

#define BENCH_COLLECTIVE_KERNEL(name, succeeds)                                                    \
    GDA_KERNEL(name, struct bench_collective_args)                                                 \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        GDA_NO_UNROLL                                                                              \
        for (uint64_t done = 0; bench_goes_on(&args->iterations, done) && (succeeds);)             \
            done++;                                                                                \
    }

#define BENCH_RUN(algorithm, kind) algorithm(&args->launch.args.kind, gda_block_index())

BENCH_COLLECTIVE_KERNEL(bench_one_shot, BENCH_RUN(gda_one_shot, small))
BENCH_COLLECTIVE_KERNEL(bench_two_shot, BENCH_RUN(gda_two_shot, large))
BENCH_COLLECTIVE_KERNEL(bench_all_to_all, BENCH_RUN(gda_all_to_all_team, large))
BENCH_COLLECTIVE_KERNEL(bench_packets, BENCH_RUN(gda_two_shot_packets, packets))
BENCH_COLLECTIVE_KERNEL(bench_short, BENCH_RUN(gda_two_shot_short, short_call))
BENCH_COLLECTIVE_KERNEL(bench_hierarchical, BENCH_RUN(gda_hierarchical, inter))
BENCH_COLLECTIVE_KERNEL(bench_pairwise, BENCH_RUN(gda_pairwise, inter))
BENCH_COLLECTIVE_KERNEL(bench_send_recv,
                        gda_work_queues_run(&args->launch.args.transfers, 0) == GDA_OK)

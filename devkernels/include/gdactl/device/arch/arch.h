/*
 * Picks the arch, which is the compile target's own code. No algorithm asks for the target. It
 * supplies:
 *
 *   groups    gda_thread, gda_warp, gda_warps, gda_block, gda_block_index, gda_block_count,
 *             gda_group_is_valid, gda_sync, gda_arch_any, gda_assume_flat, GDA_WARP
 *   memory    gda_arch_{load,store,add}[_acquire,_release], _cas, _load_pair, _store_pair and
 *             _fence[_acquire], all at system scope; gda_arch_load_{const,if}; gda_arch_copy;
 *             gda_arch_reserve and gda_arch_{load,store}_device, among the lanes of one device;
 *             gda_arch_{load,add}_block, which acquire and release among those of one block
 *   ordering  the operations of order.h, GDA_KERNEL_END_RELEASES and gda_arch_await_stream
 *   waiting   gda_clock_ns, gda_arch_relax, gda_arch_pause, gda_arch_progress,
 *             GDA_SPINS_PER_CHECK, GDA_SKIPS_CHECK
 *   source    GDA_DEVICE, GDA_OUTLINED, GDA_KERNEL, GDA_VARIABLE, GDA_UNROLL, GDA_NO_UNROLL
 *   others    nic.h and floats.h, which only their users include
 */
#pragma once

#include <gdactl/device/handles.h>
#include <gdactl/device/paths.h>

#define GDA_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define GDA_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Two words that are each read or written whole, and together where the target can. */
struct gda_pair {
    uint64_t low, high;
};

/* The arguments of gda_warps. A group that it refuses has one lane, whose rank is not 0. */
struct gda_warp_range {
    unsigned first, count, barrier;
};
#define GDA_WARPS_BARRIERS 16U

/* Whether a range is right for its warp, and beside the one that another warp has named. */
GDA_ANYWHERE bool gda_warp_ranges_fit(struct gda_warp_range own, unsigned warp,
                                      struct gda_warp_range theirs, unsigned other)
{
    bool same = own.first == theirs.first && own.count == theirs.count;
    bool inside = other >= own.first && other - own.first < own.count;

    return own.barrier - 1 < GDA_WARPS_BARRIERS - 1 && (inside || other != warp) &&
           (inside ? same && own.barrier == theirs.barrier : own.barrier != theirs.barrier);
}

#if defined(__HIP__) || defined(__CUDACC__)
#define GDA_GPU 1
#include <gdactl/device/arch/gpu.h>
#else
#define GDA_GPU 0
#include <gdactl/device/arch/cpu.h>
#endif

#include <gdactl/device/arch/order.h>

/* gda_arch_load_const of an entry that exists. */
GDA_DEVICE struct gda_pair gda_load_entry(const void *table, int index)
{
    return gda_arch_load_const(table, index, true);
}

/* What algorithms tune by, in place of asking for the target. None of these decides an order. */
/* Host memory is across a bus, where polls of one word go one at a time and hold copies up. */
#define GDA_SLOW_HOST_READS GDA_GPU
/* One lane's instructions are much of a small call's latency, so an 8-byte call has its own code.
 */
#define GDA_SLOW_LANES GDA_GPU
/* Outside a kernel's own body, its arguments are read as slowly as any other memory. */
#define GDA_SLOW_ARGUMENTS GDA_GPU
/* Lanes are threads, which the operating system may stop in favour of others. */
#define GDA_PREEMPTED_LANES (!GDA_GPU)
/* A reduction whose sources differ in alignment takes one element a lane. */
#define GDA_SLOW_UNALIGNED GDA_GPU
/* The library launches blocks of a single warp, which then has every role. */
#define GDA_ONE_WARP_BLOCKS (!GDA_GPU)

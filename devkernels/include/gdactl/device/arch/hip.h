/* HIP's part of the GPU arch. */
#pragma once

#define GDA_WARP gda_arch_warp_size()
#define GDA_GRID_CONSTANT
#define GDA_KERNEL_END_RELEASES 0 /* it may stay in a cache that peers do not read through */
#define GDA_PRIVATE_CACHES 0
#define GDA_ASSUME_GLOBAL(pointer) (void)(pointer)

#include <gdactl/device/arch/atomics.h>

/* A function, since warpSize is no constant expression from ROCm 7 on, and code that takes it for
 * one should fail with every version. */
GDA_DEVICE unsigned gda_arch_warp_size(void)
{
    return (unsigned)warpSize;
}

GDA_DEVICE bool gda_arch_warp_any(unsigned lanes, bool vote)
{
    (void)lanes;
    /* Each lane's release pairs with the other lanes' acquire. */
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
    return __any(vote);
}

GDA_DEVICE uint32_t gda_arch_load_block(const uint32_t *word)
{
    return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP);
}

GDA_DEVICE void gda_arch_add_block(uint32_t *word, uint32_t value)
{
    __hip_atomic_fetch_add(word, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
}

/* The hardware has one barrier for a block, so several warps count in shared memory. */
struct gda_warps_barrier {
    uint32_t arrived;  /* each round adds 32, of which the first warp adds what others do not */
    uint32_t votes[4]; /* by round */
};

GDA_DEVICE struct gda_warps_barrier *gda_warps_barrier_at(unsigned barrier)
{
    __shared__ struct gda_warps_barrier barriers[GDA_WARPS_BARRIERS];
    return barriers + barrier;
}

GDA_DEVICE void gda_arch_warps_open(unsigned barrier, unsigned rank)
{
    if (rank == 0)
        *gda_warps_barrier_at(barrier) = gda_warps_barrier();
    __syncthreads();
}

GDA_DEVICE bool gda_arch_warps_any(unsigned barrier, unsigned rank, unsigned warps, bool vote)
{
    struct gda_warps_barrier *shared = gda_warps_barrier_at(barrier);
    uint32_t round = gda_arch_load_block(&shared->arrived) / 32;
    bool any = gda_arch_warp_any(GDA_WARP, vote);

    if (rank == 0) /* all have read it, and none votes in it before this warp's next arrival */
        shared->votes[(round + 2) % 4] = 0;
    if (rank % GDA_WARP == 0) {
        if (any)
            gda_arch_add_block(&shared->votes[round % 4], 1);
        /* Pairs with the loads below. */
        gda_arch_add_block(&shared->arrived, rank ? 1 : 33 - warps);
    }
    while (gda_arch_load_block(&shared->arrived) / 32 == round)
        __builtin_amdgcn_s_sleep(1);
    return gda_arch_load_block(&shared->votes[round % 4]);
}

GDA_DEVICE uint32_t gda_arch_shuffle(uint32_t value, unsigned lane)
{
    return __shfl(value, (int)(lane % GDA_WARP));
}

GDA_DEVICE unsigned gda_arch_count(bool vote)
{
    return __popcll(__ballot(vote));
}

/* The constant-rate counter ticks at 25 MHz up to MI200, and at 100 MHz since. */
GDA_DEVICE uint64_t gda_clock_ns(void)
{
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
    return __builtin_amdgcn_s_memrealtime() * 40;
#elif HIP_VERSION_MAJOR >= 6
    return (uint64_t)wall_clock64() * 10;
#else
    return __builtin_amdgcn_s_memrealtime() * 10;
#endif
}

GDA_DEVICE void gda_arch_relax(uint64_t spins)
{
    (void)spins;
    __builtin_amdgcn_s_sleep(1);
}

#define gda_arch_pause gda_arch_relax
#define gda_arch_await_stream() ((void)0)

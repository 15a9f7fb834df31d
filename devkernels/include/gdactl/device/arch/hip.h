/* HIP's part of the GPU arch. */
#pragma once

#define GDA_WARP ((unsigned)warpSize)
#define GDA_GRID_CONSTANT
#define GDA_KERNEL_END_RELEASES 0 /* it may stay in a cache that peers do not read through */
#define GDA_PRIVATE_CACHES 0
#define GDA_ASSUME_GLOBAL(pointer) (void)(pointer)

#include <gdactl/device/arch/atomics.h>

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

/* The constant-rate counter ticks at 25 MHz up to MI200, and at 100 MHz since. */
GDA_DEVICE uint32_t gda_arch_shuffle(uint32_t value, unsigned lane)
{
    return __shfl(value, (int)(lane % GDA_WARP));
}

GDA_DEVICE unsigned gda_arch_count(bool vote)
{
    return __popcll(__ballot(vote));
}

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

/* CUDA's part of the GPU arch: memory accesses and fences in PTX, and the clock. */
#pragma once

#define GDA_WARP 32U
#define GDA_GRID_CONSTANT __grid_constant__
/* What an ended kernel wrote to its GPU's memory is in the L2 cache, which peers read through. */
#define GDA_KERNEL_END_RELEASES 1
#define GDA_PRIVATE_CACHES 0

#define GDA_PTX_LOAD(name, instruction)                                                            \
    GDA_DEVICE uint64_t name(const uint64_t *word)                                                 \
    {                                                                                              \
        uint64_t value;                                                                            \
        asm volatile(instruction ".u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");           \
        return value;                                                                              \
    }
#define GDA_PTX_STORE(name, instruction)                                                           \
    GDA_DEVICE void name(uint64_t *word, uint64_t value)                                           \
    {                                                                                              \
        asm volatile(instruction ".u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");             \
    }

GDA_PTX_LOAD(gda_arch_load, "ld.relaxed.sys.global")
GDA_PTX_LOAD(gda_arch_load_acquire, "ld.acquire.sys.global")
GDA_PTX_STORE(gda_arch_store, "st.relaxed.sys.global")
GDA_PTX_STORE(gda_arch_store_release, "st.release.sys.global")
GDA_PTX_STORE(gda_arch_add, "red.relaxed.sys.global.add")
GDA_PTX_STORE(gda_arch_add_release, "red.release.sys.global.add")
/* A GPU respects a control dependency from a load to a store, so these need no fence. */
GDA_PTX_LOAD(gda_arch_load_device, "ld.relaxed.gpu.global")
GDA_PTX_STORE(gda_arch_store_device, "st.relaxed.gpu.global")

GDA_DEVICE uint32_t gda_arch_load_block(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
                 : "=r"(value)
                 : "r"((uint32_t)__cvta_generic_to_shared(word))
                 : "memory");
    return value;
}

GDA_DEVICE void gda_arch_add_block(uint32_t *word, uint32_t value)
{
    asm volatile("red.release.cta.shared.add.u32 [%0], %1;"
                 :
                 : "r"((uint32_t)__cvta_generic_to_shared(word)), "r"(value)
                 : "memory");
}

GDA_DEVICE uint64_t gda_arch_cas(uint64_t *word, uint64_t expected, uint64_t value)
{
    return atomicCAS_system((unsigned long long *)word, expected, value);
}

/* Lanes that happen to come together with the same arguments share one atomic. */
GDA_DEVICE uint64_t gda_arch_reserve(uint64_t *word, unsigned count)
{
    unsigned here = __activemask(), lane;

    if (!(here & (here - 1)))
        return atomicAdd((unsigned long long *)word, count);
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    unsigned same = __match_any_sync(here, (uintptr_t)word) & __match_any_sync(here, count);
    unsigned before = __popc(same & ((1U << lane) - 1));
    unsigned long long first = 0;
    if (!before)
        first = atomicAdd((unsigned long long *)word, (uint64_t)count * __popc(same));
    return __shfl_sync(same, first, __ffs((int)same) - 1) + (uint64_t)count * before;
}

GDA_DEVICE struct gda_pair gda_arch_load_pair(const uint64_t *words)
{
    struct gda_pair pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(words)
                 : "memory");
    return pair;
}

GDA_DEVICE void gda_arch_store_pair(uint64_t *words, struct gda_pair pair)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(pair.low),
                 "l"(pair.high)
                 : "memory");
}

/* No branch, not volatile and no clobber, so that the compiler may lift it out of a loop. */
GDA_DEVICE struct gda_pair gda_arch_load_const(const void *table, int index, bool exists)
{
    struct gda_pair pair = {0, 0};
    asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u64 {%0, %1}, [%2]; }"
        : "+l"(pair.low), "+l"(pair.high)
        : "l"((const struct gda_pair *)table + index), "r"((unsigned)exists));
    return pair;
}

/* No branch, so that it goes out together with the loads around it. */
GDA_DEVICE uint64_t gda_arch_load_if(const void *word, bool wanted)
{
    uint64_t value = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u64 %0, [%1]; }"
                 : "+l"(value)
                 : "l"(word), "r"((unsigned)wanted)
                 : "memory");
    return value;
}

GDA_DEVICE void gda_arch_fence(void)
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

GDA_DEVICE void gda_arch_fence_acquire(void)
{
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.sys;" ::: "memory");
#else
    gda_arch_fence();
#endif
}

/* For a kernel that was launched before the one ahead of it in its stream had ended and flushed its
 * writes, which hides a part of the launch. It waits for that. */
GDA_DEVICE void gda_arch_await_stream(void)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* A block's last warp may be short. */
GDA_DEVICE bool gda_arch_warp_any(unsigned lanes, bool vote)
{
    unsigned mask = 0xffffffffU >> (GDA_WARP - lanes);
    __syncwarp(mask);
    return __any_sync(mask, vote);
}

GDA_DEVICE void gda_arch_warps_open(unsigned, unsigned)
{
}

/* The hardware counts a short warp as a whole one. */
GDA_DEVICE bool gda_arch_warps_any(unsigned barrier, unsigned, unsigned warps, bool vote)
{
    unsigned any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p;"
                 " selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(barrier), "r"(warps * GDA_WARP), "r"((unsigned)vote)
                 : "memory");
    return any;
}

/* For a whole warp: another lane's value, and how many lanes vote. */
GDA_DEVICE uint32_t gda_arch_shuffle(uint32_t value, unsigned lane)
{
    return __shfl_sync(0xffffffffU, value, (int)lane);
}

GDA_DEVICE unsigned gda_arch_count(bool vote)
{
    return __popc(__ballot_sync(0xffffffffU, vote));
}

GDA_DEVICE uint64_t gda_clock_ns(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

GDA_DEVICE void gda_arch_relax(uint64_t spins)
{
    (void)spins; /* a poll's own trip to the L2 cache is pause enough */
}

/* Between polls of shared memory, which would take the working warps' turns. */
GDA_DEVICE void gda_arch_pause(uint64_t)
{
    __nanosleep(40);
}

/* Spares an access the test for shared and local memory. */
#ifdef __CUDA_ARCH__
#define GDA_ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))
#else
#define GDA_ASSUME_GLOBAL(pointer) (void)(pointer)
#endif

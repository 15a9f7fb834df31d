/*
 * What an arch adds for posting to a NIC: its registers, and coalesced groups. Private.
 *
 * A coalesced group is the lanes of a warp that happen to call together with the same key. Its
 * first lane acts and waits for all, so that no lane ever waits for another of its own warp.
 */
#pragma once

#include <gdactl/device/arch/arch.h>

#define GDA_MAX_COALESCED 64U

struct gda_coalesced {
    unsigned rank, size; /* a size of 0 means that it is another group's turn */
    uint64_t lanes, left;
};

/* Runs its statement once on every lane. */
#define GDA_COALESCE(coalesced, key)                                                               \
    for (struct gda_coalesced coalesced = gda_arch_coalesce(key, ~UINT64_C(0)); (coalesced).left;  \
         (coalesced) = gda_arch_coalesce(key, GDA_LANES_LEFT(coalesced)))                          \
        if ((coalesced).size)

#if defined(__HIP__)

#define GDA_LANES_LEFT(coalesced) ((coalesced).left & ~(coalesced).lanes)

/* Lanes run in lock step here, so groups take turns: two could otherwise wait for each other. */
GDA_DEVICE struct gda_coalesced gda_arch_coalesce(uint64_t key, uint64_t left)
{
    struct gda_coalesced coalesced = {0, 0, 0, left & __ballot(1)};

    if (coalesced.left) {
        bool ours = key == __shfl((unsigned long long)key, __builtin_ctzll(coalesced.left));
        coalesced.lanes = __ballot(ours);
        coalesced.rank = __popcll(coalesced.lanes & ((UINT64_C(1) << __lane_id()) - 1));
        coalesced.size = ours ? __popcll(coalesced.lanes) : 0;
    }
    return coalesced;
}

/* Synchronises the group, and gives every lane the first one's value. */
GDA_DEVICE uint64_t gda_arch_broadcast(struct gda_coalesced coalesced, uint64_t value)
{
    gda_arch_warp_any(coalesced.size, false);
    return __shfl((unsigned long long)value, __builtin_ctzll(coalesced.lanes));
}

#elif defined(__CUDACC__)

#define GDA_LANES_LEFT(coalesced) 0

GDA_DEVICE struct gda_coalesced gda_arch_coalesce(uint64_t key, uint64_t left)
{
    struct gda_coalesced coalesced = {0, 0, ~UINT64_C(0), left};
    unsigned before;

    if (left) {
        unsigned lanes = __match_any_sync(__activemask(), key);
        asm("mov.u32 %0, %%lanemask_lt;" : "=r"(before));
        coalesced.rank = __popc(lanes & before);
        coalesced.size = __popc(lanes);
        coalesced.lanes = lanes;
    }
    return coalesced;
}

GDA_DEVICE uint64_t gda_arch_broadcast(struct gda_coalesced coalesced, uint64_t value)
{
    if (coalesced.size == 1)
        return value;
    __syncwarp((unsigned)coalesced.lanes);
    return __shfl_sync((unsigned)coalesced.lanes, value, __ffs((int)coalesced.lanes) - 1);
}

#else

#define GDA_LANES_LEFT(coalesced) 0

GDA_DEVICE struct gda_coalesced gda_arch_coalesce(uint64_t key, uint64_t left)
{
    struct gda_coalesced coalesced = {0, 1, left, left};
    (void)key;
    return coalesced;
}

GDA_DEVICE uint64_t gda_arch_broadcast(struct gda_coalesced coalesced, uint64_t value)
{
    (void)coalesced;
    return value;
}

#endif

/* Whether the lane is known to be a group of its own, whose code can then leave the others out. */
GDA_DEVICE bool gda_arch_is_alone(void)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    unsigned lanes = __activemask();
    return !(lanes & (lanes - 1));
#elif defined(__HIP__)
    return __popcll(__ballot(1)) == 1;
#else
    return true;
#endif
}

#if defined(__CUDACC__) && !defined(__HIP__)

/* ptxas makes a warp share an atomic whose addend is the same on all lanes. A lone lane would only
 * pay for the votes and shuffles, so its addend is made to look like its own. */
GDA_DEVICE uint64_t gda_arch_own(unsigned addend)
{
    unsigned lane;
    asm("mov.u32 %0, %%lanemask_eq;" : "=r"(lane));
    return lane ? addend : 0;
}

GDA_DEVICE uint64_t gda_arch_fetch_add_device(uint64_t *word, unsigned addend)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(word), "l"(gda_arch_own(addend))
                 : "memory");
    return before;
}

GDA_DEVICE void gda_arch_count_device(uint64_t *word, unsigned addend)
{
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(gda_arch_own(addend))
                 : "memory");
}

#else
#define gda_arch_fetch_add_device gda_arch_reserve
#define gda_arch_count_device gda_arch_add
#endif

/* nvcc would make six instructions of the shifts. */
GDA_DEVICE uint32_t gda_big32(uint32_t value)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    return __byte_perm(value, 0, 0x0123);
#else
    return __builtin_bswap32(value);
#endif
}

/* A fence that also acquires empties the L1 cache, from which the next call reads its keys. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 &&                                              \
    __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define GDA_PTX_RELEASE "fence.release"
#else
#define GDA_PTX_RELEASE "fence.acq_rel"
#endif

/* Keeps stores to memory and to a write-combining register in order, as the NIC sees them. */
GDA_DEVICE void gda_arch_fence_nic(void)
{
#if !GDA_GPU && defined(__x86_64__)
    __asm__ volatile("sfence" ::: "memory");
#elif !GDA_GPU && defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#elif !GDA_GPU
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#elif defined(__HIP__)
    gda_arch_fence();
#else
    asm volatile(GDA_PTX_RELEASE ".sys;" ::: "memory");
#endif
}

/* The same where all that the NIC is to read is in this GPU's memory, since it reads through the L2
 * cache. NVIDIA's own libraries rely on that; PTX does not promise it. */
GDA_DEVICE void gda_arch_fence_nic_device(void)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile(GDA_PTX_RELEASE ".gpu;" ::: "memory");
#else
    gda_arch_fence_nic();
#endif
}

/* Only makes a CUDA thread issue its stores in order, and waits for none of them. */
GDA_DEVICE void gda_arch_fence_nic_block(void)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile(GDA_PTX_RELEASE ".cta;" ::: "memory");
#else
    gda_arch_fence_nic();
#endif
}

/* On a CPU these two have release order as well, which costs nothing and which TSan can follow. */
GDA_DEVICE void gda_arch_store_record(uint32_t *record, uint32_t value)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(record), "r"(value) : "memory");
#else
    __atomic_store_n(record, value, GDA_GPU ? __ATOMIC_RELAXED : __ATOMIC_RELEASE);
#endif
}

GDA_DEVICE void gda_arch_store_register(uint64_t *word, uint64_t value)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#else
    __atomic_store_n(word, value, GDA_GPU ? __ATOMIC_RELAXED : __ATOMIC_RELEASE);
#endif
}

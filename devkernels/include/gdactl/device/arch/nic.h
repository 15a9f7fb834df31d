/*
 * What a port adds for driving a NIC: its registers, and convoys. Private.
 *
 * A convoy is the lanes of a warp that happen to come together with the same key. Its first lane
 * acts and waits for all, so that no lane ever waits for another of its own warp.
 */
#ifndef GDACTL_DEVICE_ARCH_NIC_H
#define GDACTL_DEVICE_ARCH_NIC_H

#include <gdactl/device/arch/arch.h>

#define GDA_LARGEST_CONVOY 64U

struct gda_convoy {
    unsigned rank, size; /* a size of 0 means that it is another convoy's turn */
    uint64_t lanes, left;
};

/* Runs its statement once on every lane. */
#define GDA_IN_CONVOY(convoy, key)                                                                 \
    for (struct gda_convoy convoy = gda_port_convoy(key, ~UINT64_C(0)); (convoy).left;             \
         (convoy) = gda_port_convoy(key, (convoy).left & ~(convoy).lanes))                         \
        if ((convoy).size)

#if defined(__HIP__)

/* Lanes move in step here, so convoys take turns: two could otherwise wait for each other. */
GDA_DEVICE struct gda_convoy gda_port_convoy(uint64_t key, uint64_t left)
{
    struct gda_convoy convoy = {0, 0, 0, left & __ballot(1)};

    if (convoy.left) {
        bool ours = key == __shfl((unsigned long long)key, __builtin_ctzll(convoy.left));
        convoy.lanes = __ballot(ours);
        convoy.rank = __popcll(convoy.lanes & ((UINT64_C(1) << __lane_id()) - 1));
        convoy.size = ours ? __popcll(convoy.lanes) : 0;
    }
    return convoy;
}

/* Synchronises the convoy, and gives every lane the first one's value. */
GDA_DEVICE uint64_t gda_port_share(struct gda_convoy convoy, uint64_t value)
{
    gda_port_warp_any(convoy.size, false);
    return __shfl((unsigned long long)value, __builtin_ctzll(convoy.lanes));
}

#elif defined(__CUDACC__)

GDA_DEVICE struct gda_convoy gda_port_convoy(uint64_t key, uint64_t left)
{
    struct gda_convoy convoy = {0, 0, ~UINT64_C(0), left};
    unsigned before;

    if (left) {
        unsigned lanes = __match_any_sync(__activemask(), key);
        asm("mov.u32 %0, %%lanemask_lt;" : "=r"(before));
        convoy.rank = __popc(lanes & before);
        convoy.size = __popc(lanes);
        convoy.left = convoy.lanes = lanes;
    }
    return convoy;
}

GDA_DEVICE uint64_t gda_port_share(struct gda_convoy convoy, uint64_t value)
{
    __syncwarp((unsigned)convoy.lanes);
    return __shfl_sync((unsigned)convoy.lanes, value, __ffs((int)convoy.lanes) - 1);
}

#else

GDA_DEVICE struct gda_convoy gda_port_convoy(uint64_t key, uint64_t left)
{
    struct gda_convoy convoy = {0, 1, left, left};
    (void)key;
    return convoy;
}

GDA_DEVICE uint64_t gda_port_share(struct gda_convoy convoy, uint64_t value)
{
    (void)convoy;
    return value;
}

#endif

/* Keeps stores to memory and to a write-combining register in order, as the NIC sees them. */
GDA_DEVICE void gda_port_fence_nic(void)
{
#if !GDA_GPU && defined(__x86_64__)
    __asm__ volatile("sfence" ::: "memory");
#elif !GDA_GPU && defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#elif !GDA_GPU
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#else
    gda_port_fence();
#endif
}

/* On a CPU these two have release order as well, which costs nothing and which TSan can follow. */
GDA_DEVICE void gda_port_store_record(uint32_t *record, uint32_t value)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(record), "r"(value) : "memory");
#else
    __atomic_store_n(record, value, GDA_GPU ? __ATOMIC_RELAXED : __ATOMIC_RELEASE);
#endif
}

GDA_DEVICE void gda_port_store_register(uint64_t *word, uint64_t value)
{
#if defined(__CUDACC__) && !defined(__HIP__)
    asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
#else
    __atomic_store_n(word, value, GDA_GPU ? __ATOMIC_RELAXED : __ATOMIC_RELEASE);
#endif
}

#endif

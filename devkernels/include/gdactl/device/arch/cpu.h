/* The CPU arch. A lane is a thread, and a block is normally one lane. */
#pragma once

/* Inlining is forced only for speed. A debug or sanitizer build compiles far sooner without. */
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define GDA_DEVICE static inline __attribute__((always_inline, unused))
#else
#define GDA_DEVICE static inline __attribute__((unused))
#endif
#define GDA_OUTLINED static __attribute__((noinline, unused))
#define GDA_VARIABLE static __attribute__((unused))
#define GDA_UNROLL
#define GDA_NO_UNROLL
#define GDA_SPINS_PER_CHECK 64U
/* Small, so that a block of a few threads has several warps. A test build may ask for AMD's 64. */
#ifndef GDA_WARP
#define GDA_WARP 4U
#endif
#define GDA_KERNEL_END_RELEASES 0
#define GDA_PRIVATE_CACHES 1 /* a line is quickest to write for the core that read it last */
#define GDA_ASSUME_GLOBAL(pointer) (void)(pointer)

/* Defines a kernel whose body sees `const Args *args`. */
#define GDA_KERNEL(name, Args)                                                                     \
    GDA_DEVICE void name##_body(const Args *args);                                                 \
    static void name(const void *args)                                                             \
    {                                                                                              \
        name##_body((const Args *)args);                                                           \
    }                                                                                              \
    GDA_DEVICE void name##_body(const Args *args)

#include <gdactl/device/arch/atomics.h>

typedef struct gda_group {
    unsigned rank, size;
    struct gda_cpu_barrier *barrier;
} gda_group;

#define GDA_CPU_SHARED_BYTES 24576

struct gda_cpu_lane {
    unsigned block, blocks;
    gda_group in_warp, in_block;
    void *shared; /* GDA_CPU_SHARED_BYTES, common to the block */
};

/* Runs a GDA_KERNEL with every lane of every block as a thread, and returns when all have ended. */
GDA_API gda_status gda_cpu_launch(void (*kernel)(const void *), unsigned blocks, unsigned lanes,
                                  const void *args);

/* Outside a launch, the caller is the only lane of the only block. A launch restores the answer
 * before it returns, so no function sees it change. */
GDA_API const struct gda_cpu_lane *gda_cpu_self(void) __attribute__((const));
GDA_API gda_group gda_cpu_split(struct gda_warp_range range, unsigned warp_lanes);
GDA_API bool gda_cpu_vote(struct gda_cpu_barrier *barrier, bool vote);
GDA_API void gda_cpu_yield(uint64_t spins);
GDA_API uint64_t gda_cpu_clock(void);

GDA_DEVICE gda_group gda_thread(void)
{
    gda_group group = {0, 1, NULL};
    return group;
}

GDA_DEVICE gda_group gda_warp(void)
{
    return gda_cpu_self()->in_warp;
}

GDA_DEVICE gda_group gda_block(void)
{
    return gda_cpu_self()->in_block;
}

GDA_DEVICE gda_group gda_warps(unsigned first, unsigned count, unsigned barrier)
{
    struct gda_warp_range range = {first, count, barrier};
    return gda_cpu_split(range, GDA_WARP);
}

GDA_DEVICE bool gda_group_is_valid(gda_group group)
{
    return group.rank < group.size;
}

GDA_DEVICE unsigned gda_block_index(void)
{
    return gda_cpu_self()->block;
}

GDA_DEVICE unsigned gda_block_count(void)
{
    return gda_cpu_self()->blocks;
}

GDA_DEVICE bool gda_arch_any(gda_group group, bool vote)
{
    /* Keeps the compiler from merging one call's copy with the next one's. */
    __asm__ volatile("" ::: "memory");
    return group.size == 1 ? vote : gda_cpu_vote(group.barrier, vote);
}

GDA_DEVICE void gda_sync(gda_group group)
{
    gda_arch_any(group, false);
}

GDA_DEVICE uint32_t gda_arch_load_block(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

GDA_DEVICE void gda_arch_add_block(uint32_t *word, uint32_t value)
{
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}

GDA_DEVICE uint64_t gda_clock_ns(void)
{
    return gda_cpu_clock();
}

GDA_DEVICE bool gda_arch_progress(struct gda_progress_hook *hook, bool receive)
{
    return hook && hook->run(hook, receive);
}

/* Ranks may outnumber cores, so only the first few spins keep the core. */
GDA_DEVICE void gda_arch_relax(uint64_t spins)
{
    if (spins >= GDA_SPINS_PER_CHECK)
        gda_cpu_yield(spins);
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#define gda_arch_pause gda_arch_relax
#define gda_arch_await_stream() ((void)0)

/* Once a wait gives its core away between polls, a check costs it nothing. */
#define GDA_SKIPS_CHECK(spins) ((spins) < GDA_SPINS_PER_CHECK)

GDA_DEVICE void gda_assume_flat(void)
{
}

GDA_DEVICE void gda_arch_copy(gda_group group, char *to, const char *from, uint64_t bytes)
{
    /* GCC would warn of the null address that a refused call has, and never uses. */
    __asm__("" : "+r"(to), "+r"(from));
    if (group.size > 1) {
        uint64_t share = bytes / group.size;
        to += group.rank * share;
        from += group.rank * share;
        bytes = group.rank + 1 < group.size ? share : bytes - group.rank * share;
    }
    if (bytes == 8)
        __builtin_memmove(to, from, 8);
    else if (bytes)
        __builtin_memmove(to, from, bytes);
}

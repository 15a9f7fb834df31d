/* The GPU arch: what CUDA and HIP share. */
#pragma once

#define GDA_DEVICE static __device__ __forceinline__ __attribute__((unused))
#define GDA_OUTLINED static __device__ __attribute__((noinline, unused))
#define GDA_VARIABLE static __device__ __attribute__((unused))
#define GDA_UNROLL _Pragma("unroll")
#define GDA_NO_UNROLL _Pragma("unroll 1")
/* A check may read host memory, which costs as much as ten polls. */
#define GDA_SPINS_PER_CHECK 512U
#define GDA_SKIPS_CHECK(spins) ((spins) % GDA_SPINS_PER_CHECK)

#ifdef __HIP__
#include <hip/hip_runtime.h>

#include <gdactl/device/arch/hip.h>
#else
#include <gdactl/device/arch/cuda.h>
#endif

/* Defines a kernel of at most 512 lanes a block, whose body sees `const Args *args`. */
#define GDA_KERNEL(name, Args)                                                                     \
    GDA_DEVICE void name##_body(const Args *args);                                                 \
    static __global__ void __launch_bounds__(512, 1) name(const GDA_GRID_CONSTANT Args args)       \
    {                                                                                              \
        name##_body(&args);                                                                        \
    }                                                                                              \
    GDA_DEVICE void name##_body(const Args *args)

enum gda_scope {
    GDA_SCOPE_NONE, /* of a group that gda_warps has refused */
    GDA_SCOPE_THREAD,
    GDA_SCOPE_WARP,
    GDA_SCOPE_BLOCK,
    GDA_SCOPE_WARPS, /* plus the number of the group's barrier */
};

typedef struct gda_group {
    unsigned rank, size;
    unsigned scope;
} gda_group;

GDA_DEVICE gda_group gda_thread(void)
{
    gda_group group = {0, 1, GDA_SCOPE_THREAD};
    return group;
}

GDA_DEVICE gda_group gda_block(void)
{
    gda_group group = {(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x,
                       blockDim.x * blockDim.y * blockDim.z, GDA_SCOPE_BLOCK};
    return group;
}

GDA_DEVICE gda_group gda_warp(void)
{
    gda_group block = gda_block();
    unsigned left = block.size - block.rank / GDA_WARP * GDA_WARP;
    gda_group group = {block.rank % GDA_WARP, left < GDA_WARP ? left : GDA_WARP, GDA_SCOPE_WARP};
    return group;
}

GDA_DEVICE gda_group gda_warps(unsigned first, unsigned count, unsigned barrier)
{
    __shared__ struct gda_warp_range ranges[32];
    gda_group block = gda_block(), none = {1, 1, GDA_SCOPE_NONE};
    unsigned warp = block.rank / GDA_WARP, warps = (block.size + GDA_WARP - 1) / GDA_WARP;
    struct gda_warp_range own = {first, count, barrier};
    bool valid = true;

    if (block.rank % GDA_WARP == 0)
        ranges[warp] = own;
    __syncthreads(); /* the groups before it may also still be in the same barriers */
    for (unsigned other = 0; other < warps; other++)
        valid &= gda_warp_ranges_fit(own, warp, ranges[other], other);
    if (__syncthreads_or(!valid))
        return none;

    unsigned left = block.size - first * GDA_WARP;
    gda_group group = {block.rank - first * GDA_WARP,
                       count < warps - first ? count * GDA_WARP : left, GDA_SCOPE_WARPS + barrier};
    gda_arch_warps_open(barrier, group.rank);
    return group;
}

GDA_DEVICE bool gda_group_is_valid(gda_group group)
{
    return group.scope != GDA_SCOPE_NONE;
}

GDA_DEVICE unsigned gda_block_index(void)
{
    return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

GDA_DEVICE unsigned gda_block_count(void)
{
    return gridDim.x * gridDim.y * gridDim.z;
}

/* For a kernel that is launched in one dimension, which spares it 3-D index arithmetic. */
GDA_DEVICE void gda_assume_flat(void)
{
    unsigned place = threadIdx.y | threadIdx.z | blockIdx.y | blockIdx.z;
    bool flat = blockDim.y == 1 && blockDim.z == 1 && gridDim.y == 1 && gridDim.z == 1;
    __builtin_assume(flat);
    __builtin_assume(place == 0);
}

GDA_DEVICE bool gda_arch_any(gda_group group, bool vote)
{
    /* Keeps the compiler from merging one call's copy with the next one's. */
    asm volatile("" ::: "memory");
    if (group.scope == GDA_SCOPE_BLOCK)
        return __syncthreads_or(vote);
    if (group.scope == GDA_SCOPE_WARP)
        return gda_arch_warp_any(group.size, vote);
    if (group.scope <= GDA_SCOPE_THREAD)
        return vote;
    return gda_arch_warps_any(group.scope - GDA_SCOPE_WARPS, group.rank,
                              (group.size + GDA_WARP - 1) / GDA_WARP, vote);
}

GDA_DEVICE void gda_sync(gda_group group)
{
    if (group.scope == GDA_SCOPE_BLOCK)
        __syncthreads();
    else
        gda_arch_any(group, false);
}

/* The engine's own thread serves a GPU. */
GDA_DEVICE bool gda_arch_progress(struct gda_progress_hook *, bool)
{
    return false;
}

GDA_DEVICE uint4 gda_shift_word(uint4 word, uint4, unsigned)
{
    return word;
}

GDA_DEVICE uint32_t gda_shift_word(uint32_t low, uint32_t high, unsigned skew)
{
    return __funnelshift_r(low, high, 8 * skew);
}

/* Copies a lane's words from `at` on, for as long as `least` of a batch are left, and returns where
 * it stopped. A batch's loads are all in flight before its first store, or latency would set the
 * rate. With a `skew`, each word is made from the two aligned words of the source that it
 * straddles. */
template <int batch, int least, typename Word, typename Size>
GDA_DEVICE Size gda_copy_batches(Size at, unsigned lanes, Word *to, const Word *from, Size count,
                                 unsigned skew)
{
    GDA_NO_UNROLL
    for (; at + (least - 1) * lanes < count; at += batch * lanes) {
        Word low[batch], high[batch];
        GDA_UNROLL
        for (unsigned i = 0; i < batch; i++) {
            bool live = i < least || at + i * lanes < count;
            low[i] = live ? (from + at)[i * lanes] : Word();
            high[i] = live && skew ? (from + at)[i * lanes + 1] : Word();
        }
        GDA_UNROLL
        for (unsigned i = 0; i < batch; i++)
            if (i < least || at + i * lanes < count)
                (to + at)[i * lanes] = gda_shift_word(low[i], high[i], skew);
    }
    return at;
}

/* Whole batches need no tests, and what is left goes in batches of `tail`. */
template <int batch, int tail, typename Word, typename Size>
GDA_DEVICE void gda_copy_words(Size at, unsigned lanes, Word *to, const char *source, Size count,
                               unsigned skew)
{
    const Word *from = (const Word *)(source - skew);

    if (tail < batch)
        at = gda_copy_batches<batch, batch>(at, lanes, to, from, count, skew);
    gda_copy_batches<tail, 1>(at, lanes, to, from, count, skew);
}

/* One lane's share of a copy at any alignment: words for its body, and single bytes at both ends.
 */
template <int batch, int tail, typename Size>
GDA_DEVICE void gda_copy_share(unsigned lane, unsigned lanes, char *to, const char *from,
                               Size bytes)
{
    uintptr_t differs = (uintptr_t)to ^ (uintptr_t)from;
    bool wide = differs % 16 == 0 && (bytes >= 256 || (bytes | (uintptr_t)to) % 16 == 0);
    /* Shifted words reach up to 3 bytes past each end, which a margin of single bytes covers. */
    unsigned margin = differs % 4 ? 4 : 0, mask = wide ? 15 : 3,
             head = margin + (-(uintptr_t)to & mask);
    Size body = bytes < head + margin ? 0 : (bytes - head - margin) & ~(Size)mask;
    unsigned rest = (unsigned)(bytes - body);

    GDA_ASSUME_GLOBAL(to);
    GDA_ASSUME_GLOBAL(from);
    /* A lane's first byte is loaded together with its words. */
    Size at = lane < head ? lane : lane + body;
    char byte = lane < rest ? from[at] : 0;
    if (wide)
        gda_copy_words<batch, tail>((Size)lane, lanes, (uint4 *)(to + head), from + head, body / 16,
                                    0);
    else
        gda_copy_words<batch, tail>((Size)lane, lanes, (uint32_t *)(to + head), from + head,
                                    body / 4, (uintptr_t)(from + head) % 4);
    if (lane < rest)
        to[at] = byte;
    GDA_NO_UNROLL
    for (lane += lanes; lane < rest; lane += lanes) {
        at = lane < head ? lane : lane + body;
        to[at] = from[at];
    }
}

/* A caller's kernel pays for every load in flight with its registers, so this has few. A warp's
 * size differs by lane as far as the compiler knows, and each multiple of it would take two
 * registers, so only whole warps take batches. */
GDA_DEVICE void gda_arch_copy(gda_group group, char *to, const char *from, uint64_t bytes)
{
    unsigned lanes = group.scope == GDA_SCOPE_WARP ? GDA_WARP : group.size;
    uint64_t at = group.rank;

    GDA_ASSUME_GLOBAL(to);
    GDA_ASSUME_GLOBAL(from);
    if (bytes == 8 && ((uintptr_t)to | (uintptr_t)from) % 8 == 0) {
        if (group.rank == 0)
            *(uint64_t *)to = *(const uint64_t *)from;
    } else if (((uintptr_t)to | (uintptr_t)from | bytes) % 16 == 0) {
        if (lanes == group.size)
            at = gda_copy_batches<4, 4>(at, lanes, (uint4 *)to, (const uint4 *)from, bytes / 16, 0);
        gda_copy_batches<1, 1>(at, group.size, (uint4 *)to, (const uint4 *)from, bytes / 16, 0);
    } else if (gda_mapped_only()) {
        gda_copy_share<2, 1>(group.rank, group.size, to, from, bytes);
    } else {
        gda_copy_share<3, 1>(group.rank, group.size, to, from, bytes);
    }
}

/* The GPU arch: what CUDA and HIP share. */
#ifndef GDACTL_DEVICE_ARCH_GPU_H
#define GDACTL_DEVICE_ARCH_GPU_H

#define GDA_DEVICE static __device__ __forceinline__ __attribute__((unused))
#define GDA_OUTLINED static __device__ __attribute__((noinline, unused))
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
    GDA_SCOPE_THREAD,
    GDA_SCOPE_WARP,
    GDA_SCOPE_BLOCK,
};

typedef struct gda_group {
    unsigned rank, size;
    enum gda_scope scope;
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

GDA_DEVICE unsigned gda_block_index(void)
{
    return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

GDA_DEVICE unsigned gda_block_count(void)
{
    return gridDim.x * gridDim.y * gridDim.z;
}

/* For a kernel that is launched in one dimension, which spares it the sums over three. */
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
    return group.scope == GDA_SCOPE_WARP ? gda_arch_warp_any(group.size, vote) : vote;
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

/* Several loads are in flight before the first store, or latency would set the rate. */
template <typename Word, int batch>
GDA_DEVICE void gda_copy_words(gda_group group, char *to, const char *from, uint64_t bytes)
{
    uint64_t step = group.size * sizeof(Word), at = group.rank * sizeof(Word);

    GDA_NO_UNROLL
    for (; batch > 1 && at + (batch - 1) * step < bytes; at += batch * step) {
        Word words[batch];
        GDA_UNROLL
        for (int i = 0; i < batch; i++)
            words[i] = *(const Word *)(from + at + i * step);
        GDA_UNROLL
        for (int i = 0; i < batch; i++)
            *(Word *)(to + at + i * step) = words[i];
    }
    GDA_NO_UNROLL
    for (; at < bytes; at += step)
        *(Word *)(to + at) = *(const Word *)(from + at);
}

template <typename Word>
GDA_DEVICE void gda_copy_aligned(gda_group group, char *to, const char *from, uint64_t bytes)
{
    uint64_t head = -(uintptr_t)to % sizeof(Word);
    head = head < bytes ? head : bytes;
    uint64_t body = (bytes - head) / sizeof(Word) * sizeof(Word), end = head + body;

    gda_copy_words<Word, 4>(group, to + head, from + head, body);
    if (body != bytes) {
        gda_copy_words<char, 1>(group, to, from, head);
        gda_copy_words<char, 1>(group, to + end, from + end, bytes - end);
    }
}

GDA_DEVICE void gda_arch_copy(gda_group group, char *to, const char *from, uint64_t bytes)
{
    uintptr_t skew = (uintptr_t)to ^ (uintptr_t)from;

    GDA_ASSUME_GLOBAL(to);
    GDA_ASSUME_GLOBAL(from);
    if (bytes == 8 && ((uintptr_t)to | (uintptr_t)from) % 8 == 0) {
        if (group.rank == 0)
            *(uint64_t *)to = *(const uint64_t *)from;
    } else if (skew % 16 == 0 && (bytes >= 256 || (bytes | (uintptr_t)to) % 16 == 0)) {
        gda_copy_aligned<uint4>(group, to, from, bytes);
    } else if (skew % 4 == 0) {
        gda_copy_aligned<uint32_t>(group, to, from, bytes);
    } else {
        gda_copy_words<char, 4>(group, to, from, bytes);
    }
}

#endif

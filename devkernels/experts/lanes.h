/*
 * How lanes hold and share the values of rows, which differs by target. A vector is 8 values of 16
 * bits, and a group is the 16 vectors that share a scale. A GPU spreads a group over 16 lanes, and
 * a CPU's lane holds a whole one. Both combine its vectors in the same order.
 */
#pragma once

#include <gdactl/device.h>

#include "devkernels/launch/experts.h"
#include "devkernels/primitives/small_floats.h"

#define GDA_GROUP_VECTORS (GDA_SCALE_VALUES / 8)

struct __attribute__((aligned(16), may_alias)) gda_vector {
    uint32_t words[4];
};

/* One row that a dispatch receives. */
struct gda_received {
    const char *outbox;
    uint32_t token, row;
};

#define GDA_ROWS_AT_ONCE 256U

struct gda_experts_smem {
    union {
        struct {
            union {
                uint32_t starts[GDA_MAX_BUCKETS + 1];
                char *targets[GDA_COMBINE_ENTRIES];
            };
            uint32_t other[GDA_MAX_BUCKETS + 1], sums[GDA_MAX_BUCKETS / 16 + 1];
            union {
                struct gda_vector tile[GDA_GPU_LANES / 4];
                struct gda_received received[GDA_ROWS_AT_ONCE];
            };
            uint16_t parts[GDA_ROWS_AT_ONCE]; /* of those rows */
            bool written[GDA_ROWS_AT_ONCE];   /* by their senders */
        } routing;
        struct {
            const struct gda_vector *rows[GDA_COMBINE_ENTRIES];
            float weights[GDA_COMBINE_ENTRIES];
        } combine;
        struct {
            float squares[GDA_NORM_GROUPS], factors[GDA_NORM_GROUPS];
            char *windows[GDA_MAX_TEAM];
            const char *sources[GDA_MAX_TEAM], *results[GDA_MAX_TEAM];
        } norm;
    };
    struct gda_offer offers[GDA_MAX_TEAM]; /* by rank */
    uint32_t worker[2];
    uint64_t idle; /* the word of gda_comm_activity once the call has ended */
};

/* Shares the numbers from `begin` up to `end` out among a block's lanes. */
#define GDA_EACH(i, begin, end)                                                                    \
    GDA_NO_UNROLL                                                                                  \
    for (uint32_t i = (begin) + gda_block().rank; (i) < (end); (i) += gda_block().size)

#define GDA_EACH_OF(i, count)                                                                      \
    GDA_UNROLL                                                                                     \
    for (unsigned i = 0; (i) < (count); (i)++)

GDA_DEVICE float gda_fold_two(float a, float b, gda_op op)
{
    return op == GDA_SUM ? a + b : a > b ? a : b;
}

/* The side of a copy that other ranks are about to read, and so should stay in the cache. */
enum gda_kept {
    GDA_KEEP_SOURCE,
    GDA_KEEP_TARGET,
};

#if GDA_GPU

#define GDA_HELD 4U /* vectors that a lane loads before it uses any */
#define GDA_HELD_IF(hurried) ((hurried) ? 2U : GDA_HELD) /* fewer where latency counts */
#define GDA_ADJACENT 2U /* that a lane makes fp8 of, so that it stores 16 bytes */

GDA_DEVICE struct gda_experts_smem *gda_experts_smem(void)
{
    __shared__ struct gda_experts_smem smem;
    return &smem;
}

/* Which of a block's GDA_HELD vectors for each lane is this lane's number `i`. */
GDA_DEVICE uint32_t gda_place_held(unsigned i)
{
    return i * gda_block().size + gda_block().rank;
}

/* Replaces the value of each held vector by its group's sum or maximum. All lanes call it. */
GDA_DEVICE void gda_fold_groups(float *values, unsigned count, gda_op op)
{
    GDA_EACH_OF (step, 4)
        GDA_EACH_OF (i, count) {
            uint32_t other =
                gda_arch_shuffle(gda_bits_of(values[i]), gda_block().rank % GDA_WARP ^ 1U << step);
            values[i] = gda_fold_two(values[i], gda_float_of(other), op);
        }
}

/* The largest value among the lanes whose adjacent vectors make a group. All lanes call it. */
GDA_DEVICE uint32_t gda_largest_in_group(uint32_t value)
{
    GDA_UNROLL
    for (unsigned apart = 1; apart < GDA_GROUP_VECTORS / GDA_ADJACENT; apart *= 2)
        value = max(value, gda_arch_shuffle(value, gda_block().rank % GDA_WARP ^ apart));
    return value;
}

#define gda_square_root sqrtf

GDA_DEVICE void gda_count_in_block(uint32_t *word)
{
    atomicAdd(word, 1U);
}

/* Adds 1, and returns what the word held. It releases and acquires among this device's lanes. */
GDA_DEVICE uint64_t gda_count_in_device(uint64_t *word)
{
#ifdef __HIP__
    return __hip_atomic_fetch_add(word, 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
#else
    uint64_t before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(before)
                 : "l"(word)
                 : "memory");
    return before;
#endif
}

/* These two mark their lines as the first to leave the cache. */
GDA_DEVICE struct gda_vector gda_load_streamed(const struct gda_vector *from)
{
#ifdef __HIP__
    return *from;
#else
    struct gda_vector vector;
    uint32_t *words = vector.words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from)
                 : "memory");
    return vector;
#endif
}

GDA_DEVICE void gda_store_streamed(struct gda_vector *to, struct gda_vector vector)
{
#ifdef __HIP__
    *to = vector;
#else
    const uint32_t *words = vector.words;
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
#endif
}

GDA_DEVICE void gda_prefetch(const char *line)
{
#ifdef __HIP__
    (void)line;
#else
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
#endif
}

/* A lane has all of its share of 7,168 bytes in flight. */
GDA_DEVICE void gda_copy_row(char *to, const char *from, uint32_t bytes, enum gda_kept kept)
{
    GDA_ASSUME_GLOBAL(to);
    GDA_ASSUME_GLOBAL(from);
    GDA_NO_UNROLL
    for (uint32_t at = gda_block().rank % GDA_WARP; at < bytes / 16; at += 14 * GDA_WARP) {
        const struct gda_vector *source = (const struct gda_vector *)from + at;
        struct gda_vector *target = (struct gda_vector *)to + at, held[14] = {};
        GDA_EACH_OF (i, 14)
            if (at + i * GDA_WARP < bytes / 16)
                held[i] = kept == GDA_KEEP_SOURCE ? source[i * GDA_WARP]
                                                  : gda_load_streamed(source + i * GDA_WARP);
        GDA_EACH_OF (i, 14) {
            if (at + i * GDA_WARP < bytes / 16 && kept == GDA_KEEP_SOURCE)
                gda_store_streamed(target + i * GDA_WARP, held[i]);
            else if (at + i * GDA_WARP < bytes / 16)
                target[i * GDA_WARP] = held[i];
        }
    }
}

#else

#define GDA_HELD GDA_GROUP_VECTORS
#define GDA_HELD_IF(hurried) GDA_HELD
#define GDA_ADJACENT GDA_GROUP_VECTORS

GDA_DEVICE struct gda_experts_smem *gda_experts_smem(void)
{
    _Static_assert(sizeof(struct gda_experts_smem) <= GDA_CPU_SHARED_BYTES, "a block must hold it");
    return gda_cpu_self()->shared;
}

GDA_DEVICE uint32_t gda_place_held(unsigned i)
{
    return gda_block().rank * GDA_HELD + i;
}

GDA_DEVICE void gda_fold_groups(float *values, unsigned count, gda_op op)
{
    for (unsigned apart = 1; apart < count; apart *= 2)
        for (unsigned i = 0; i < GDA_HELD; i += 2 * apart)
            values[i] = gda_fold_two(values[i], values[i + apart], op);
    for (unsigned i = 1; i < GDA_HELD; i++)
        values[i] = values[0];
}

#define gda_largest_in_group(value) (value)
#define gda_square_root __builtin_sqrtf

GDA_DEVICE void gda_count_in_block(uint32_t *word)
{
    __atomic_fetch_add(word, 1, __ATOMIC_RELAXED);
}

GDA_DEVICE uint64_t gda_count_in_device(uint64_t *word)
{
    return __atomic_fetch_add(word, 1, __ATOMIC_ACQ_REL);
}

#define gda_load_streamed(from) (*(from))
#define gda_prefetch __builtin_prefetch

GDA_DEVICE void gda_copy_row(char *to, const char *from, uint32_t bytes, enum gda_kept kept)
{
    (void)kept;
    gda_arch_copy(gda_warp(), to, from, bytes);
}

#endif

/* Rounds two values to a narrower float, and puts the first in the lower bits. */
GDA_DEVICE uint32_t gda_encode_two(gda_type type, float low, float high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint32_t word;
    uint16_t half;

    if (type == GDA_FLOAT8_E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(half) : "f"(high), "f"(low));
        return half;
    }
    if (type == GDA_BFLOAT16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return gda_small_encode(type, gda_bits_of(low)) | gda_small_encode(type, gda_bits_of(high))
                                                          << (type == GDA_FLOAT8_E4M3 ? 8 : 16);
#endif
}

/* Adds the halves of two words. Rounding to fp32 first changes no sum of so few bits. */
GDA_DEVICE uint32_t gda_add_halves(gda_type type, uint32_t a, uint32_t b)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (type == GDA_BFLOAT16)
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    return gda_encode_two(type,
                          gda_float_of(gda_small_decode(type, a & 0xffff)) +
                              gda_float_of(gda_small_decode(type, b & 0xffff)),
                          gda_float_of(gda_small_decode(type, a >> 16)) +
                              gda_float_of(gda_small_decode(type, b >> 16)));
#endif
}

/* The larger of each half. */
GDA_DEVICE uint32_t gda_larger_halves(uint32_t a, uint32_t b)
{
#ifdef __CUDA_ARCH__
    return __vmaxu2(a, b);
#else
    return ((a > b ? a : b) & 0xffff0000) | ((a << 16 > b << 16 ? a : b) & 0xffff);
#endif
}

GDA_DEVICE uint32_t gda_divide(uint32_t number, struct gda_divisor divisor)
{
    return (uint32_t)((uint64_t)number * divisor.factor >> divisor.shift);
}

GDA_DEVICE uint32_t gda_least(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

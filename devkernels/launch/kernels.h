/* The numbers of the library's kernels, and the arguments of the start-up checks. */
#pragma once

#include <gdactl/device/transfer.h>

#define GDA_PREMUL_SUM (GDA_AVG + 1)
/* Beside GDA_SUM, for operands that are wide partial sums: see gda_wide_encode. */
#define GDA_WIDE_SOURCES 8U
#define GDA_WIDE_TARGETS 16U
#define GDA_WIDE_OPERANDS (GDA_WIDE_SOURCES | GDA_WIDE_TARGETS)
/* Whether the sum of a few of the type's values can overflow where their mean does not. */
#define GDA_HAS_SHORT_RANGE(type) ((type) == GDA_FLOAT16 || (type) >= GDA_FLOAT8_E4M3)
#define GDA_GPU_LANES 512U

/* NVIDIA has no such types, so its kernels are spared their code. */
#if defined(__CUDACC__) && !defined(__HIP__)
#define GDA_EACH_FNUZ_TYPE(X)
#else
#define GDA_EACH_FNUZ_TYPE(X) X(GDA_FLOAT8_E4M3_FNUZ) X(GDA_FLOAT8_E5M2_FNUZ)
#endif

#define GDA_EACH_TYPE(X)                                                                           \
    X(GDA_INT8)                                                                                    \
    X(GDA_UINT8)                                                                                   \
    X(GDA_INT32)                                                                                   \
    X(GDA_UINT32)                                                                                  \
    X(GDA_INT64)                                                                                   \
    X(GDA_UINT64)                                                                                  \
    X(GDA_FLOAT16)                                                                                 \
    X(GDA_FLOAT32)                                                                                 \
    X(GDA_FLOAT64)                                                                                 \
    X(GDA_BFLOAT16)                                                                                \
    X(GDA_FLOAT8_E4M3)                                                                             \
    X(GDA_FLOAT8_E5M2)                                                                             \
    GDA_EACH_FNUZ_TYPE(X)

enum {
    GDA_KERNEL_ONE_SHOT,
    GDA_KERNEL_SUM_FLOAT16,
    GDA_KERNEL_SUM_FLOAT32,
    GDA_KERNEL_SUM_BFLOAT16,
    GDA_KERNEL_TWO_SHOT,
    GDA_KERNEL_ALL_TO_ALL,
    GDA_KERNEL_PACKETS,
    GDA_KERNEL_SHORT,
    GDA_KERNEL_HIERARCHICAL,
    GDA_KERNEL_PAIRWISE,
    GDA_KERNEL_SEND_RECV,
    GDA_KERNEL_SEND_RECV_PACKETS,
    GDA_KERNEL_HOST_OP, /* those before it begin with gda_arch_await_stream */
    GDA_KERNEL_STREAM_OP,
    GDA_KERNEL_LOOPBACK,
    GDA_KERNEL_PEER_TRIAL,
    GDA_KERNEL_PACK,
    GDA_KERNEL_CLOCK,
    GDA_KERNEL_COPY_LIST,
    GDA_KERNEL_LOCATE_BUDGET,
    GDA_KERNELS,
};

struct gda_loopback {
    struct gda_sq *queue; /* its peer's signals are this rank's own, and zeroed */
    uint32_t local_key;   /* of those signals */
    struct gda_wait_control wait;
    uint64_t *result; /* gets one more than the gda_status */
};

/* Loads a word, stores it, and adds it to `sum` as a signal would be. */
struct gda_peer_trial {
    const uint64_t *from;
    uint64_t *to, *sum; /* the second may be NULL */
};

/* For the kernels of another translation unit: gets the address of gda_running_blocks. */
struct gda_locate_budget {
    uint64_t **running_blocks;
};

#if defined(__HIP__) || defined(__CUDACC__) || defined(GDA_GPU_BACKEND)
typedef const void *gda_kernel;
#else
typedef void (*gda_kernel)(const void *);
#endif

#ifdef __cplusplus
extern "C" {
#endif
gda_kernel gda_kernel_at(unsigned number);
#ifdef __cplusplus
}
#endif

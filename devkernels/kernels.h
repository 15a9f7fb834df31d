/* The kernels that every target builds, and their arguments: all that a launcher needs to know. */
#ifndef DEVKERNELS_KERNELS_H
#define DEVKERNELS_KERNELS_H

#include <gdactl/device/handles.h>

#define GDA_TYPES (GDA_FLOAT8_E5M2 + 1)
#define GDA_PREMUL_SUM (GDA_AVG + 1)
#define GDA_GPU_LANES 512U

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
    X(GDA_FLOAT8_E5M2)

#define GDA_SIZE_OF(type)                                                                          \
    ((type) == GDA_INT64 || (type) == GDA_UINT64 || (type) == GDA_FLOAT64   ? 8U                   \
     : (type) == GDA_INT32 || (type) == GDA_UINT32 || (type) == GDA_FLOAT32 ? 4U                   \
     : (type) == GDA_FLOAT16 || (type) == GDA_BFLOAT16                      ? 2U                   \
                                                                            : 1U)

/* A collective has one kernel for each type, so the type is added to its number. */
enum {
    GDA_KERNEL_SCATTER_PACKETS = 0,
    GDA_KERNEL_SCATTER_READ = GDA_KERNEL_SCATTER_PACKETS + GDA_TYPES,
    GDA_KERNEL_BARRIER = GDA_KERNEL_SCATTER_READ + GDA_TYPES,
    GDA_KERNEL_PUT,
    GDA_KERNEL_GET,
    GDA_KERNEL_ACCUMULATE,
    GDA_KERNEL_PUT_SIGNAL,
    GDA_KERNEL_PACKET,
    GDA_KERNEL_ERRAND,
    GDA_KERNELS,
};

/* A timed kernel does `skip` rounds, then `count` more between two readings of its clock. */
struct gda_rounds {
    uint64_t skip, count;
    uint64_t *stamps; /* start and end for each block, or NULL */
};

/*
 * The collectives' scratch, in words from `scratch` in each member's control words. A block
 * alternates between two sets of mailboxes, each set with one for every member.
 *
 *   headers[block][set][member] | packets[block][set][member][unit]
 */
#define GDA_HEADER_WORDS 8U
#define GDA_PACKET_UNITS(gpu) ((gpu) ? 128U : 8U)
#define GDA_MAILBOX(members, block, set, member) ((2U * (block) + (set)) * (members) + (member))
#define GDA_PACKETS_AT(members) (GDA_MAILBOX(members, GDA_BARRIERS, 0, 0) * GDA_HEADER_WORDS)

/* Flags repeat after twice this many calls, so packets are wiped whenever this many have run. */
#define GDA_WIPE_PERIOD (UINT64_C(1) << 30)

struct gda_collective {
    gda_dev_comm comm;
    uint32_t scratch;
    uint32_t packet_blocks;  /* only the first blocks have mailboxes for packets */
    uint32_t site, type, op; /* with count, the call's signature */
    uint64_t count;
    const char *send;
    char *recv;
    const uint64_t *views; /* by member: where it has mapped this rank's part of send's window */
    uint64_t send_offset;
    uint64_t scalar; /* of a pre-multiplied sum, unless scalar_at points to it */
    const void *scalar_at;
    struct gda_rounds rounds;
};

struct gda_one_sided {
    gda_dev_comm comm;
    gda_dev_window window;
    int32_t peer, leads;
    uint64_t source, target, packets; /* offsets, the same on both ranks */
    uint64_t bytes;
    uint64_t *done; /* for each block, the rounds that its earlier launches have made */
    struct gda_rounds rounds;
    uint64_t *status; /* where a block that fails leaves its gda_status */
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

#endif

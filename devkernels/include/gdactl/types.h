/* The statuses, element types, operations and limits that host code and kernels share. */
#ifndef GDACTL_TYPES_H
#define GDACTL_TYPES_H

/* NVRTC has no C library. */
#ifndef __CUDACC_RTC__
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#elif __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstdint>
#else
/* The same types as libcu++ gives, so that a program may define them too. */
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
#endif

#if defined(__CUDACC_RTC__) && !defined(UINT64_C)
#define UINT64_C(value) value##ULL
#endif
#if defined(__CUDACC_RTC__) && !defined(UINT64_MAX)
#define UINT32_MAX 0xffffffffU
#define UINT64_MAX 0xffffffffffffffffULL
#endif

#ifdef __cplusplus
#define GDA_API extern "C" __attribute__((visibility("default")))
#else
#define GDA_API extern __attribute__((visibility("default")))
#endif

#if defined(__HIP__) || defined(__CUDACC__)
#define GDA_ANYWHERE static __host__ __device__ inline __attribute__((unused))
#else
#define GDA_ANYWHERE static inline __attribute__((unused))
#endif

typedef enum gda_status {
    GDA_OK = 0,
    GDA_PENDING = 1,         /* a test found that its condition does not hold yet */
    GDA_ERR_INVALID = 2,     /* a bad argument; nothing was done */
    GDA_ERR_UNREACHABLE = 3, /* the peer is not connected, or no allowed path leads to it */
    GDA_ERR_UNSUPPORTED = 4, /* this machine or this build cannot do it */
    GDA_ERR_NO_MEMORY = 5,
    GDA_ERR_SYSTEM = 6,   /* the operating system or the GPU runtime refused */
    GDA_ERR_TIMEOUT = 7,  /* a wait timed out */
    GDA_ERR_ABORTED = 8,  /* a rank aborted the communicator, or died */
    GDA_ERR_MISMATCH = 9, /* the ranks did not make the same call */
    GDA_ERR_LAYOUT = 10,  /* the caller was built against another GDA_LAYOUT */
} gda_status;

/* Types and operations have NCCL's numbers. */
typedef enum gda_type {
    GDA_INT8,
    GDA_UINT8,
    GDA_INT32,
    GDA_UINT32,
    GDA_INT64,
    GDA_UINT64,
    GDA_FLOAT16,
    GDA_FLOAT32,
    GDA_FLOAT64,
    GDA_BFLOAT16,
    GDA_FLOAT8_E4M3,
    GDA_FLOAT8_E5M2,
    GDA_FLOAT8_E4M3_FNUZ, /* these two are MI300's, and NVIDIA GPUs do not reduce them */
    GDA_FLOAT8_E5M2_FNUZ,
} gda_type;

typedef enum gda_op {
    GDA_SUM = 0,
    GDA_PROD = 1,
    GDA_MAX = 2,
    GDA_MIN = 3,
    GDA_AVG = 4,
    GDA_OP_LIMIT = 0x7fffffff, /* makes room for what gda_op_create_premul_sum returns */
} gda_op;

typedef enum gda_path {
    GDA_PATH_NONE = 0,
    GDA_PATH_MAPPED = 1,
    GDA_PATH_DIRECT = 2,
    GDA_PATH_VERBS = 4,
    GDA_PATH_TCP = 8,
    GDA_PATH_COPY = 16,
} gda_path;

typedef struct gda_increment {
    unsigned signal;
    uint64_t by;
} gda_increment;

typedef struct gda_condition {
    unsigned signal;
    bool consume;
    uint64_t value;
} gda_condition;

/* One put or get of a list, as offsets in the list's two windows. */
typedef struct gda_entry {
    uint64_t to, from, bytes;
} gda_entry;

/* Identifies one call, so that it can be completed without flushing the calls after it. */
typedef struct gda_request {
    uint64_t ticket;
    bool open;
} gda_request;

enum {
    GDA_DEFER = 1, /* more follows: the call need not start before a later one, or a flush */
    GDA_RING = 2,  /* start now, with all that was deferred */
};

/* The options of one call. Passing NULL for them is fastest. */
typedef struct gda_call {
    unsigned flags;       /* 0, GDA_DEFER or GDA_RING */
    gda_request *request; /* NULL, or each thread's own, for gda_request_wait */
} gda_call;

#define GDA_MAX_CHANNELS 256 /* to one peer */
#define GDA_SIGNALS 16       /* on one channel */
#define GDA_BARRIERS 128     /* for users' kernels; also the most blocks that a collective runs */
#define GDA_MAX_TEAM 128     /* ranks that map each other's memory */

/* Timeouts are in nanoseconds, or one of these. */
#define GDA_DEFAULT_TIMEOUT UINT64_C(0)
#define GDA_FOREVER UINT64_MAX

/* Describes what gda_signal adds. Returns an increment of `by` to the channel's counter number
 * `signal`, which is below GDA_SIGNALS. */
GDA_ANYWHERE gda_increment gda_by(unsigned signal, uint64_t by);
/* Describes what gda_wait waits for. gda_until holds once the counter has reached `value`. gda_next
 * holds once it has grown by `count` beyond what was consumed before, and consumes that much, so it
 * also works in a replayed graph. Returns the condition. */
GDA_ANYWHERE gda_condition gda_until(unsigned signal, uint64_t value);
GDA_ANYWHERE gda_condition gda_next(unsigned signal, uint64_t count);

GDA_ANYWHERE gda_increment gda_by(unsigned signal, uint64_t by)
{
    gda_increment increment = {signal, by};
    return increment;
}

GDA_ANYWHERE gda_condition gda_until(unsigned signal, uint64_t value)
{
    gda_condition condition = {signal, false, value};
    return condition;
}

GDA_ANYWHERE gda_condition gda_next(unsigned signal, uint64_t count)
{
    gda_condition condition = {signal, true, count};
    return condition;
}

#endif

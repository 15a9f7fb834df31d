/* The kernels of `gdactl bench`, and their arguments. The libraries hold none of them. */
#pragma once

#include "devkernels/launch/collectives.h"

enum bench_kernel {
    BENCH_KERNEL_BARRIER,
    BENCH_KERNEL_PUT,
    BENCH_KERNEL_GET,
    BENCH_KERNEL_ACCUMULATE,
    BENCH_KERNEL_PUT_SIGNAL,
    BENCH_KERNEL_PACKET,
    /* These take a bench_collective_args, and repeat an algorithm's general code. */
    BENCH_KERNEL_ONE_SHOT,
    BENCH_KERNEL_TWO_SHOT,
    BENCH_KERNEL_ALL_TO_ALL,
    BENCH_KERNEL_PACKETS,
    BENCH_KERNEL_SHORT,
    BENCH_KERNEL_HIERARCHICAL,
    BENCH_KERNEL_PAIRWISE,
    BENCH_KERNEL_SEND_RECV,
    BENCH_KERNELS,
};

/* A kernel makes `skip` iterations, then `count` more between two readings of its clock. */
struct bench_iterations {
    uint64_t skip, count;
    uint64_t *stamps; /* start and end for each block */
};

struct bench_one_sided_args {
    gda_dev_comm comm;
    gda_dev_window window;
    int32_t peer, leads;
    uint64_t source, target, packets; /* offsets, the same on both ranks */
    uint64_t bytes;
    uint64_t *done; /* for each block, the iterations that its earlier launches have made */
    struct bench_iterations iterations;
    uint64_t *status; /* where a block that fails leaves its gda_status */
};

struct bench_collective_args {
    struct bench_iterations iterations;
    struct gda_launch launch;
};

/* Both calls act on the thread's device, and return why they failed, or NULL. */
struct bench_kernels {
    const char *(*load)(void);
    const char *(*launch)(enum bench_kernel kernel, unsigned blocks, unsigned lanes,
                          const void *args, void *stream);
};

/* The command holds the CPU's. libgdactl-cuda-bench and libgdactl-hip-bench export a GPU's. */
GDA_API const struct bench_kernels *gda_bench_kernels(void);

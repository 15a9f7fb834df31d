/* What these tests run inside a kernel, on whichever target. Rank 0 sends, and rank 1 checks. */
#pragma once

#include <gdactl/device/handles.h>

enum test_kernel {
    KERNEL_NOTHING,
    KERNEL_SIGNALS,       /* one lane: data, then its signal */
    KERNEL_FENCES,        /* one lane: data, a fence, a put, then a flag */
    KERNEL_ADDS,          /* one lane: an accumulate, then a signal or a put with one */
    KERNEL_BARRIERS,      /* one lane: a signal, then a barrier */
    KERNEL_FLOOD,         /* every lane puts words of its own through channel 0, in every way */
    KERNEL_RATE,          /* every lane puts 8 bytes, with the blocks spread over the channels */
    KERNEL_DEFERRED_RATE, /* the same with GDA_DEFER */
};

/* Offsets in the window. A failed check leaves its line at the first. */
#define KERNEL_RESULT 8
#define KERNEL_DATA 64
#define KERNEL_ENTRIES 3000U /* more than a queue holds */
#define KERNEL_FLOOD_BYTES(lanes, rounds)                                                          \
    (KERNEL_DATA + 8 * ((size_t)(lanes) * (rounds) + 4 * (size_t)KERNEL_ENTRIES))

struct kernel_args {
    enum test_kernel kernel;
    unsigned blocks, lanes, rounds;
    gda_dev_comm comm;
    gda_dev_window window;
};

#ifdef __cplusplus
extern "C" {
#endif
gda_status kernel_launch_cpu(const struct kernel_args *args, void *stream);
gda_status kernel_launch_gpu(const struct kernel_args *args, void *stream);
#ifdef __cplusplus
}
#endif

/* What these tests run inside a kernel, on whichever target. Rank 0 sends, and rank 1 checks. */
#ifndef TESTS_RDMA_KERNELS_H
#define TESTS_RDMA_KERNELS_H

#include <gdactl/device/handles.h>

enum plot {
    PLOT_NOTHING,
    PLOT_SIGNALS,  /* one lane: data, then its signal */
    PLOT_FENCES,   /* one lane: data, a fence, a put, then a flag */
    PLOT_ADDS,     /* one lane: an accumulate, then a signal */
    PLOT_BARRIERS, /* one lane: a signal, then a barrier */
    PLOT_FLOOD,    /* every lane puts words of its own through channel 0, in every way */
    PLOT_RATE,     /* every lane puts 8 bytes, with the blocks spread over the channels */
};

/* Offsets in the window. A failed check leaves its line at the first. */
#define PLOT_VERDICT 8
#define PLOT_DATA 64
#define PLOT_ENTRIES 3000U /* more than a queue holds */
#define PLOT_FLOOD_BYTES(lanes, rounds)                                                            \
    (PLOT_DATA + 8 * ((size_t)(lanes) * (rounds) + 4 * (size_t)PLOT_ENTRIES))

struct plot_args {
    enum plot plot;
    unsigned blocks, lanes, rounds;
    gda_dev_comm comm;
    gda_dev_window window;
};

#ifdef __cplusplus
extern "C" {
#endif
gda_status plot_launch_cpu(const struct plot_args *args, void *stream);
gda_status plot_launch_gpu(const struct plot_args *args, void *stream);
#ifdef __cplusplus
}
#endif

#endif

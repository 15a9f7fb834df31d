/* The host memory through which kernels post a transfer agent's request. Private. */
#pragma once

#include <gdactl/device/handles.h>

enum {
    GDA_TRIGGER_POSTED = 0, /* kernels count here */
    GDA_TRIGGER_SENT,       /* the last post whose WQEs the kernel submits itself */
    GDA_TRIGGER_ENDED = 16, /* the agent writes these, in another line */
    GDA_TRIGGER_STATUS,     /* the first failure */
    GDA_TRIGGER_READY,      /* the post for which the list is valid */
    GDA_TRIGGER_ENDS = 32,  /* kernels' again: each channel's WQEs so far, or 0 until it has all */
    GDA_TRIGGER_WORDS = 64,
};

/* For the direct path, after the words. `count` WQEs follow it, which take the channels in turn,
 * and then a last one for each channel. */
struct gda_trigger_list {
    struct gda_wait_control wait;
    struct gda_sq *queues;
    uint32_t channels, count;
};

/* What the device API's tests run inside a kernel, on whichever target. */
#pragma once

#include <gdactl/device/handles.h>

enum scenario {
    SCENARIO_NOTHING,
    SCENARIO_RING,
    SCENARIO_FENCES,
    SCENARIO_FLOOD,
    SCENARIO_ACCUMULATE,
    SCENARIO_PACKETS,
    SCENARIO_BARRIER,
    SCENARIO_SIGNALS,
    SCENARIO_WAITS,
    SCENARIO_ANY,
    SCENARIO_ROWS,
    SCENARIO_CONSUMERS,
    SCENARIO_BAD_ARGUMENTS,
    SCENARIO_UNCONNECTED,
    SCENARIO_ENDLESS_WAITS,
    SCENARIO_LONELY_BARRIER,
    SCENARIO_HOG,
    SCENARIO_BRIEF_WAIT,
};

enum grouping {
    BY_THREAD,
    BY_WARP,
    BY_BLOCK,
    BY_WARP_PAIR,
};

#define SCENARIO_MOST_GROUPS 80
/* Each group works in an area of its own. */
#define SCENARIO_AREA 16384
#define SCENARIO_BYTES (SCENARIO_MOST_GROUPS * SCENARIO_AREA)

struct scenario_result {
    uint64_t checks, failed_line;
};

struct scenario_args {
    gda_dev_comm comm;
    gda_dev_window window, plain, foreign; /* `plain` does not accumulate */
    enum scenario scenario;
    enum grouping grouping;
    unsigned launch; /* how many of this scenario have gone before */
    unsigned blocks; /* of a hog that is to fill a GPU */
    struct scenario_result *result;
};

#ifdef __cplusplus
extern "C" {
#endif
gda_status scenario_launch_cpu(const struct scenario_args *args, void *stream);
gda_status scenario_launch_gpu(const struct scenario_args *args, void *stream);
#ifdef __cplusplus
}
#endif

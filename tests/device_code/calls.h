/* What the tests of GDA_DEVICE_PATHS pass to their kernel, and where it writes. */
#pragma once

#include <gdactl/device/handles.h>

enum caller {
    BY_THREAD,
    BY_WHOLE_WARP,
    BY_SHORT_WARP,
    BY_BLOCK,
    CALLERS
};

/* A window's first slot is the source, and each call that writes has one of the others. */
enum {
    SLOT_PUT = 1,
    SLOT_GET,
    SLOT_LIST,
    SLOT_SUM,
    SLOT_PACKET,
    SLOT_SWEEP,
    SWEEPS = 8 * 3
};
#define SLOT(number) ((uint64_t)(number) * 8192)
#define WINDOW_BYTES SLOT(SLOT_SWEEP + SWEEPS)
#define FEW 24

/* Eight lengths around the copy's batches, each from a source at three alignments. */
GDA_ANYWHERE gda_entry sweep(unsigned i)
{
    const uint64_t lengths[] = {0, 8, 16, 37, 2048, 2064, 6000, 6003}, starts[] = {0, 4, 1};
    gda_entry entry = {SLOT(SLOT_SWEEP + i), starts[i / 8], lengths[i % 8]};
    return entry;
}

struct calls {
    gda_dev_comm comm;
    gda_dev_window window;
    enum caller caller;
    gda_status of_data, of_signals; /* what the calls with and without a window must return */
    const gda_entry *entry;
    uint64_t *checks, *failed_line;
};

#ifdef __cplusplus
extern "C" {
#endif
gda_status calls_launch_cpu(const struct calls *args, void *stream);
gda_status calls_launch_gpu(const struct calls *args, void *stream);
#ifdef __cplusplus
}
#endif

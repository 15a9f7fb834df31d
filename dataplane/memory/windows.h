/* The part of a communicator that lists its windows. rma/window.c creates and frees them. */
#pragma once

#include "dataplane/memory/ipc.h"

struct gda_window {
    gda_comm *comm;
    gda_window *next;
    uint64_t serial;
    struct gda_shared memory;
    char *base;
    bool on_gpu;
    struct gda_extent *extents; /* by rank, and after them the views */
    struct gda_block table;     /* the same for kernels */
    const uint64_t *views;      /* there, by member: where it has mapped this rank's part */
    gda_dev_window handle;
    struct gda_registration *registration; /* with the NICs, or NULL */
};

struct gda_windows {
    gda_window *newest, **numbered;
    uint64_t made;
};

/* NULL for a number that is not in use. Pairs with the release in rma/window.c. */
static inline gda_window *gda_window_numbered(const struct gda_windows *windows, unsigned number)
{
    return number < GDA_MAX_WINDOWS ? __atomic_load_n(&windows->numbered[number], __ATOMIC_ACQUIRE)
                                    : NULL;
}

/* The window that holds all of these bytes, or NULL. */
static inline gda_window *gda_window_holding(const struct gda_windows *windows, const void *start,
                                             size_t bytes)
{
    for (gda_window *window = windows->newest; window; window = window->next) {
        uintptr_t offset = (uintptr_t)start - (uintptr_t)window->handle.base;
        if (offset <= window->handle.bytes && bytes <= window->handle.bytes - offset)
            return window;
    }
    return NULL;
}

static inline bool gda_window_has(const gda_window *window, int rank, uint64_t offset,
                                  uint64_t bytes)
{
    return offset <= window->extents[rank].bytes && bytes <= window->extents[rank].bytes - offset;
}

/* The part of a communicator that lists its windows. rma/window.c creates and frees them. */
#pragma once

#include "dataplane/memory/ipc.h"
#include "dataplane/memory/ranges.h"

struct gda_window {
    gda_comm *comm;
    gda_window *next;
    uint64_t serial;
    struct gda_shared memory;
    char *base;
    bool on_gpu;
    bool staging; /* the collectives', which write nothing over what a peer may yet read */
    struct gda_extent *extents; /* by rank, and after them the views */
    struct gda_block table;     /* the same for kernels */
    const uint64_t *views;      /* there, by member: where it has mapped this rank's part */
    gda_dev_window handle;
    struct gda_registration *registration; /* with the NICs, or NULL */
    /* Of a window that the library made for one of its objects: */
    void *user;       /* that object, which is freed with the window */
    unsigned signals; /* a bit for each of channel 0 that it has taken */
};

struct gda_windows {
    gda_window *newest, **numbered;
    struct gda_ranges by_address; /* as kernels see them */
    uint64_t made;
    bool for_staging; /* the one that is being made is the collectives', and is never freed */
};

/* NULL for a number that is not in use. Pairs with the release in rma/window.c. */
static inline gda_window *gda_window_numbered(const struct gda_windows *windows, unsigned number)
{
    return number < GDA_MAX_WINDOWS ? __atomic_load_n(&windows->numbered[number], __ATOMIC_ACQUIRE)
                                    : NULL;
}

static inline bool gda_window_has(const gda_window *window, int rank, uint64_t offset,
                                  uint64_t bytes)
{
    return offset <= window->extents[rank].bytes && bytes <= window->extents[rank].bytes - offset;
}

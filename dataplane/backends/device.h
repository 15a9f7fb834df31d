/* The part of a communicator that is its GPU, or the CPU for host memory. */
#pragma once

#include "dataplane/backends/backend.h"

struct gda_device {
    const struct gda_backend *backend;
    int gpu;                 /* -1 on host memory */
    gda_gpu_info info;       /* zero on host memory */
    unsigned capacity;       /* the blocks that it holds at once */
    struct gda_queue *queue; /* NULL on host memory */
    bool shares_runtime;     /* another rank has the same process and GPU */
};

/* If the memory is a GPU's, enters that and loads its kernels. `*outer` is for leaving it. */
gda_status gda_device_open(struct gda_device *device, gda_memory memory, int gpu, int *outer);

/* Allocates a block on the device, and fills it unless `data` is NULL. */
gda_status gda_upload(const struct gda_device *device, const void *data, size_t bytes,
                      struct gda_block *block);
/* Shows kernels a table that the caller keeps. A GPU's get a copy, and the CPU's need no block. */
gda_status gda_mirror(const struct gda_device *device, const void *table, size_t bytes,
                      struct gda_block *block, const char **device_ptr);
/* Leaves the block empty. Freeing an empty block is fine. */
void gda_device_free(const struct gda_device *device, struct gda_block *block);

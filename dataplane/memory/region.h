/* Memory of this process, which is freed when the last rank in the process drops it. */
#ifndef DATAPLANE_MEMORY_REGION_H
#define DATAPLANE_MEMORY_REGION_H

#include "dataplane/backends/backend.h"

struct gda_region {
    const struct gda_backend *backend, *pinner; /* the second only if it was pinned here */
    int device;
    struct gda_block block;
    char *device_ptr;
    struct gda_region *pinned_by; /* referenced: an earlier one that has pinned the same memory */
    bool owned;
    uint64_t id;
    unsigned references;
    struct gda_region *next;
};

/* Allocates if `base` is NULL. `pinner`, unless it is NULL, gives its kernels access to it. */
gda_status gda_region_make(const struct gda_backend *backend, const struct gda_backend *pinner,
                           int device, void *base, size_t bytes, struct gda_region **region);
/* NULL if its owner has given it up in the meantime. */
struct gda_region *gda_region_ref(uint64_t id);
void gda_region_unref(struct gda_region *region);

#endif

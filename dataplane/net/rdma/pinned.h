/* What both a NIC and kernels must reach: host memory for queues, and the doorbells' pages. */
#ifndef DATAPLANE_NET_RDMA_PINNED_H
#define DATAPLANE_NET_RDMA_PINNED_H

#include "dataplane/backends/backend.h"

struct rdma_pinned {
    const struct gda_backend *backend;
    struct rdma_chunk *chunks;
    struct rdma_page *pages;
};

/* The memory is zeroed, and shared so that a fork cannot move it. Returns NULL on failure. */
void *rdma_pinned_alloc(struct rdma_pinned *pinned, size_t bytes, size_t alignment);
/* NULL for an address that was not allocated here. */
void *rdma_pinned_device_ptr(const struct rdma_pinned *pinned, const void *address);
void rdma_pinned_free(struct rdma_pinned *pinned);

/* Returns the doorbell as kernels see it, and its page; or NULL where the driver refuses. */
void *rdma_doorbell_map(struct rdma_pinned *pinned, void *address, void **page);
void rdma_doorbell_unmap(struct rdma_pinned *pinned, void *page);

#endif

/* The part of a communicator that has its local ranks map each other's memory. */
#pragma once

#include <sys/queue.h>

#include "dataplane/bootstrap/bootstrap.h"

struct gda_ipc {
    struct gda_bootstrap *boot;
    const struct gda_device *device;
};

/* Memory of this process, which is freed when the last rank in the process drops it. */
struct gda_region {
    const struct gda_backend *backend, *pinner; /* the second only if it was pinned here */
    int device;
    struct gda_block block;
    char *device_ptr;
    struct gda_region *pinned_by; /* referenced: an earlier one that has pinned the same memory */
    bool owned;
    uint64_t id;
    unsigned references;
    LIST_ENTRY(gda_region) entry;
};

/* A rank's part of some shared memory, as this rank reaches it. */
struct gda_part {
    char *base, *device_ptr; /* for the host, and for kernels */
    uint64_t bytes;
    struct gda_region *region; /* referenced, when it belongs to this process */
    char *mapping;             /* when it belongs to another */
    struct gda_ipc_handle handle;
    uint32_t pieces; /* of the handle's, that have been mapped */
};

struct gda_shared {
    const struct gda_backend *backend;
    const struct gda_backend *pinner; /* the GPU's, where its kernels are to use host memory */
    struct gda_part *parts;           /* by index among the local ranks */
    /* If set, a part that cannot be shared is no error. It is left with no device_ptr or with too
     * few pieces, and the first cause goes here. */
    char *first_failure;
    /* Between teams it has areas for every rank, and most are never used. So host memory that no
     * GPU pins is taken page by page. */
    bool sparse;
};

/* Collective. Shares the caller's `base`, or allocates when it is NULL. Whatever happens,
 * gda_shared_release undoes it. */
gda_status gda_ipc_share(struct gda_ipc *ipc, enum gda_step step, gda_status mine, void *base,
                         size_t bytes, struct gda_shared *shared);

/* Sets up this rank's part alone. */
gda_status gda_ipc_keep_local(struct gda_ipc *ipc, void *base, size_t bytes,
                              struct gda_shared *shared);

/* For a back end that can discard. Unmaps every part and frees this rank's, but keeps the
 * addresses. The second is collective, and fills them with new memory. */
void gda_shared_discard(const struct gda_ipc *ipc, const struct gda_shared *shared);
gda_status gda_shared_restore(struct gda_ipc *ipc, enum gda_step step, struct gda_shared *shared);

/* Unmaps other processes' parts, which should happen before their owners free them. */
void gda_shared_unmap(const struct gda_ipc *ipc, struct gda_shared *shared);
void gda_shared_release(const struct gda_ipc *ipc, struct gda_shared *shared);

/* peer_access.c: collective, for GPUs, once the teams have been formed by host. Where some GPUs
 * do not reach each other, it forms them again or sets boot->stages_on_host. */
gda_status gda_try_peer_access(struct gda_ipc *ipc, gda_status mine);

/* region.c */
/* For the back end and pinner of `shared`. Allocates if `base` is NULL. */
gda_status gda_region_make(const struct gda_shared *shared, int device, void *base, size_t bytes,
                           struct gda_region **region);
/* NULL if its owner has given it up in the meantime. */
struct gda_region *gda_region_ref(uint64_t id);
void gda_region_unref(struct gda_region *region);

/* fd_passing.c: a descriptor goes to another process's socket with this header. */
struct gda_fd_header {
    uint64_t secret;
    int64_t local; /* the sender's index among the local ranks */
    struct gda_piece piece;
};

gda_status gda_ipc_connect(const char *address, int *connection);
/* One message of exactly `bytes`, whose descriptor may be -1. */
bool gda_send_with_fd(int connection, const void *data, size_t bytes, int fd);
bool gda_receive_with_fd(int connection, void *data, size_t bytes, int *fd);
gda_status gda_fd_send(const char *address, const struct gda_fd_header *header, int fd);
/* Returns GDA_PENDING when none is waiting. */
gda_status gda_fd_receive(int listener, struct gda_fd_header *header, int *fd);

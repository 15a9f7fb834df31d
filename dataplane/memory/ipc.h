/* The part of a communicator that has its local ranks map each other's memory. */
#ifndef DATAPLANE_MEMORY_IPC_H
#define DATAPLANE_MEMORY_IPC_H

#include "dataplane/bootstrap/bootstrap.h"
#include "dataplane/memory/region.h"

struct gda_ipc {
    struct gda_bootstrap *boot;
    const struct gda_device *device;
    int socket; /* on which peers pass descriptors, or -1 */
    uint64_t fd_rounds;
};

/* A rank's part of some shared memory, as this rank reaches it. */
struct gda_part {
    char *base, *device_ptr; /* for the host, and for kernels */
    uint64_t bytes;
    struct gda_region *region; /* referenced, when it belongs to this process */
    char *mapping;             /* when it belongs to another */
    struct gda_ipc_handle handle;
};

struct gda_shared {
    const struct gda_backend *backend;
    const struct gda_backend *pinner; /* the GPU's, where its kernels are to use host memory */
    struct gda_part *parts;           /* by index among the local ranks */
};

/* Opens the IPC socket, and puts its address and secret in the peer info. */
gda_status gda_ipc_open(struct gda_ipc *ipc, struct gda_peer_info *info);
void gda_ipc_close(struct gda_ipc *ipc);

/*
 * Collective. Shares the caller's `base`, or allocates when it is NULL. Whatever happens,
 * gda_shared_release undoes it.
 */
gda_status gda_ipc_share(struct gda_ipc *ipc, enum gda_step step, gda_status mine, void *base,
                         size_t bytes, struct gda_shared *shared);

/* Sets up this rank's part alone. */
gda_status gda_ipc_keep_local(struct gda_ipc *ipc, void *base, size_t bytes,
                              struct gda_shared *shared);

/* Unmaps other processes' parts, which should happen before their owners free them. */
void gda_shared_unmap(const struct gda_ipc *ipc, struct gda_shared *shared);
void gda_shared_release(const struct gda_ipc *ipc, struct gda_shared *shared);

#endif

/* Set-up for the mapped and copy paths: the ranks of comm->near all map each other's memory. */
#ifndef DATAPLANE_MAPPED_H
#define DATAPLANE_MAPPED_H

#include "dataplane/comm.h"

/* Opens the socket on which peers hand over descriptors, and fills in the card's part of that. */
gda_status gda_ipc_open(gda_comm *comm, struct gda_peer_info *info);

bool gda_same_process(const struct gda_peer_info *a, const struct gda_peer_info *b);

/*
 * Collective. Shares the caller's `base`, or allocates when it is NULL. `mine` is how this rank
 * has fared so far. Whatever happens, gda_shared_unmap and gda_shared_release undo it.
 */
gda_status gda_ipc_share(gda_comm *comm, enum gda_step step, gda_status mine, void *base,
                         size_t bytes, struct gda_shared *shared);

/* Sets up this rank's part alone. */
gda_status gda_ipc_keep_local(gda_comm *comm, void *base, size_t bytes, struct gda_shared *shared);

/* Lets go of other processes' parts, which should happen before their owners free them. */
void gda_shared_unmap(const gda_comm *comm, struct gda_shared *shared);
void gda_shared_release(const gda_comm *comm, struct gda_shared *shared);

/* region.c: memory of this process, freed when the last rank in it lets go. */
struct gda_region {
    const struct gda_backend *backend, *pinner; /* the second only if it was pinned here */
    int device;
    struct gda_block block;
    char *device_ptr;
    struct gda_region *pinned_by; /* held: an earlier one that has pinned the same memory */
    bool owned;
    uint64_t id;
    unsigned references;
    struct gda_region *next;
};

gda_status gda_region_make(const struct gda_shared *shared, int device, void *base, size_t bytes,
                           struct gda_region **region);
/* NULL if its owner has given it up in the meantime. */
struct gda_region *gda_region_ref(uint64_t id);
void gda_region_unref(struct gda_region *region);

/* parcel.c: one descriptor on its way between processes. */
struct gda_fd_header {
    uint64_t secret, round;
    int64_t local;
    struct gda_piece piece;
};

gda_status gda_fd_send(const char *ipc_address, const struct gda_fd_header *header, int fd);
/* Returns GDA_PENDING when the mailbox is empty. */
gda_status gda_fd_receive(int listener, struct gda_fd_header *header, int *fd);

#endif

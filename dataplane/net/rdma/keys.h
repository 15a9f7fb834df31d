/* Memory regions, each with a relaxed-ordering key and a strict key for every NIC. */
#ifndef DATAPLANE_NET_RDMA_KEYS_H
#define DATAPLANE_NET_RDMA_KEYS_H

#include <gdactl/device/rma/mlx5_sq.h>

#include "dataplane/backends/backend.h"
#include "dataplane/net/rdma/nic.h"

struct rdma_peer;

struct rdma_region {
    uint64_t address;
    struct ibv_mr *relaxed[RDMA_MAX_NICS], *strict[RDMA_MAX_NICS];
};

/* A window's keys have RDMA_MAX_NICS local ones, then as many for each peer. */
#define RDMA_KEY_AT(peer_number, nic) ((1 + (size_t)(peer_number)) * RDMA_MAX_NICS + (nic))

struct gda_registration {
    struct rdma_region region;
    struct gda_block table; /* the keys again, for kernels */
    struct gda_key keys[];
};

/* `device_ptr` is the address by which kernels and NICs will know the memory. */
gda_status rdma_register(struct rdma *rdma, char *base, const void *device_ptr, size_t bytes,
                         bool on_gpu, struct rdma_region *region);
void rdma_deregister(struct rdma_region *region);
struct gda_key rdma_remote_key(const struct rdma_region *region, unsigned nic);
/* Host memory that only its own NICs use, and that NIC's key to it. */
gda_status rdma_register_local(struct rdma_nic *nic, const struct gda_block *block,
                               struct ibv_mr **key);
/* Where this rank's signals on a channel arrive at the peer. */
struct gda_key rdma_signals_at(const struct rdma_peer *peer, unsigned channel);
gda_status rdma_add_window(void *state, gda_window *window);
void rdma_remove_window(void *state, gda_window *window);

#endif

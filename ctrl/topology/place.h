/* A rank's placement: the NICs that it uses, and the CPUs nearest to its GPU. */
#pragma once

#include "ctrl/topology/cpus.h"
#include "ctrl/topology/map.h"

struct topo_request {
    const char *gpu;  /* its bus id; NULL for a rank in host memory */
    int local_rank;   /* spreads ranks that have no GPU over the NICs */
    const char *nics; /* a filter; may be NULL */
    const char *file; /* may be NULL */
};

struct topo_placement {
    /* Up to TOPO_MAX_NICS_PER_GPU of "name:port" for RDMA and "name" for other interfaces, with
     * commas between. Empty where there is no RDMA NIC and none was named. */
    char nics[1100];
    struct topo_cpus cpus; /* near the GPU; empty if unknown */
    char why[1024];        /* it has these NICs, in a few sentences */
    char error[2048];
};

/* Prints nothing, and may be called from several threads at once. */
bool topo_place(const struct topo_request *request, struct topo_placement *placement);

/* The same answer from a host that has been mapped already. `gpu` may be NULL. */
void topo_place_on(const struct topo_map *map, const struct topo_node *gpu, int local_rank,
                   struct topo_placement *placement);

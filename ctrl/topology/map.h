/* Chooses each GPU's NICs. The choice depends on the host's description and the filter alone: not
 * on the order of a file, on which GPUs a process can see, or on who asks. */
#pragma once

#include "ctrl/topology/model.h"

/* Why a NIC cannot be chosen, or that it can. Later values pass more of the tests. */
enum topo_nic_status {
    TOPO_IGNORED,  /* not RDMA where others are, or neither RDMA nor a PCI device; and not named */
    TOPO_FILTERED, /* left out by the filter */
    TOPO_NOT_UP,
    TOPO_USABLE,
};

struct topo_choice {
    enum topo_path nearest; /* to any NIC that the filter takes, up or not */
    enum topo_path path;    /* to the candidates */
    int bandwidth;          /* of the candidates, in Mb/s; 0 if unknown */
    uint64_t candidates[TOPO_MAX_NICS / 64];
    int candidate_count;
    int sharers; /* GPUs with the same candidates or pinned to one, this one included */
    bool pinned; /* a pin decided it, and there are no candidates */
    bool moved;  /* off a shared candidate, to an equally near NIC that gives it as much or more */
    int count;
    const struct topo_node *nics[TOPO_MAX_NICS_PER_GPU];
};

struct topo_map {
    const struct topo_host *host;
    const struct topo_filter *filter;
    enum topo_nic_status nic_status[TOPO_MAX_NICS]; /* by index in host->nics */
    int users[TOPO_MAX_NICS];
    struct topo_choice choices[TOPO_MAX_GPUS]; /* by index in host->gpus */
};

/* The map refers to the host and the filter, which may be NULL. */
void topo_map(struct topo_map *map, const struct topo_host *host, const struct topo_filter *filter);

/* False where the filter leaves the host no NIC, with that said in `error`. */
bool topo_map_check(const struct topo_map *map, char *error, size_t size);

/* Whether host->nics[index] is shown among the host's NICs: it is not ignored, or it is pinned. */
bool topo_is_listed(const struct topo_map *map, int index);

enum topo_nic_status topo_nic_status(const struct topo_map *map, const struct topo_node *nic);
bool topo_is_nearest(const struct topo_map *map, const struct topo_node *gpu,
                     const struct topo_node *nic);
bool topo_is_assigned(const struct topo_map *map, const struct topo_node *gpu,
                      const struct topo_node *nic);
bool topo_is_candidate(const struct topo_map *map, const struct topo_node *gpu,
                       const struct topo_node *nic);

/* Whether the port is up, and passes the filter and the GPU's pins. `gpu` may be NULL. */
bool topo_uses_port(const struct topo_map *map, const struct topo_node *gpu,
                    const struct topo_node *nic, const struct topo_port *port);

/* Mb/s through the NIC's usable ports and its side of the path; 0 if unknown. `gpu` is optional. */
int topo_bandwidth(const struct topo_map *map, const struct topo_node *gpu,
                   const struct topo_node *nic);

/* Orders equally near NICs. InfiniBand wins a tie, or ranks would be shared between two networks.
 */
int topo_merit(const struct topo_node *nic, int bandwidth);

/* Whether path a is nearer than path b. An unknown one is the farthest. */
bool topo_nearer(enum topo_path a, enum topo_path b);

/* Says in a few sentences why the GPU has its NICs. */
void topo_explain(const struct topo_map *map, const struct topo_node *gpu, char *text, size_t size);

/* diff.c: how one mapped host differs from another. The first three are faults. */
enum topo_change {
    TOPO_MISSING,
    TOPO_REMAPPED,
    TOPO_SLOWER,
    TOPO_ADDED,
    TOPO_FASTER,
};

extern const char *const topo_change_names[];

typedef void topo_diff_report(void *context, enum topo_change change, const char *device,
                              const char *detail);

/* Compares only what both sides know, so descriptions of different kinds can be compared. */
void topo_diff(const struct topo_map *before, const struct topo_map *after,
               topo_diff_report *report, void *context);

/* diff_links.c: the part of that which compares the GPUs' NVLink and xGMI links. */
void topo_diff_links(const struct topo_host *before, const struct topo_host *after,
                     topo_diff_report *report, void *context);

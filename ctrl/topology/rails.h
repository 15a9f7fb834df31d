/* Rails: on every host, the nth GPU should use ports of the same rail. */
#pragma once

#include "ctrl/topology/map.h"

enum {
    TOPO_MAX_RAILS = 16 /* that are counted for one GPU */
};

/* How many hosts have their nth GPU on each rail. Starts as zero. */
struct topo_rails {
    struct topo_rail_census {
        int hosts, count;
        struct topo_rail_use {
            const char *rail;
            int hosts;
        } uses[TOPO_MAX_RAILS];
    } gpus[TOPO_RAIL_KINDS][TOPO_MAX_GPUS];
};

/* The rail's name, or else its subnet, or NULL. */
const char *topo_port_rail(const struct topo_port *port);

/* Whether any port of the host is on a known rail. */
bool topo_has_rails(const struct topo_host *host);

/* Counts all the hosts. `rails` refers to them afterwards. The filter may be NULL. */
void topo_count_rails(struct topo_rails *rails, const struct topo *topo,
                      const struct topo_filter *filter);

/* Says how the GPU is on another rail than the counted hosts' GPUs. False if it is not. */
bool topo_crosses_rails(const struct topo_rails *rails, const struct topo_map *map,
                        const struct topo_node *gpu, char *text, size_t size);

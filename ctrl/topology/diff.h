/* How one host differs from another, or from what it was. */
#ifndef CTRL_TOPOLOGY_DIFF_H
#define CTRL_TOPOLOGY_DIFF_H

#include "ctrl/topology/map.h"

/* The first three are faults. */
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

#endif

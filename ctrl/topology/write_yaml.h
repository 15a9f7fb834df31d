/* Saving a topology. */
#ifndef CTRL_TOPOLOGY_WRITE_YAML_H
#define CTRL_TOPOLOGY_WRITE_YAML_H

#include <stdio.h>

#include "ctrl/topology/map.h"

/* Writes a file that topo_read_yaml reads back to the same hosts. A filter is no part of that
 * format, so where one is given, the choices that it leads to are written as pins. False when the
 * stream or memory fails. */
bool topo_write_yaml(FILE *out, const struct topo *topo, const struct topo_filter *filter);

#endif

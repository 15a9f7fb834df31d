/* Topology files of every kind. */
#ifndef CTRL_TOPOLOGY_READ_H
#define CTRL_TOPOLOGY_READ_H

#include "ctrl/topology/model.h"

enum {
    TOPO_YAML_VERSION = 1,
    /* XML and matrices describe one host, and the largest seen is under 1 MiB. */
    TOPO_MAX_DUMP_MIB = 16
};

/* Reads a file, whose kind is told from its content. On failure topo->load.error says why. */
bool topo_read_file(struct topo *topo, const char *path);

/* These read the text that topo->load already holds. */
bool topo_read(struct topo *topo);
bool topo_read_yaml(struct topo *topo);
bool topo_read_xml(struct topo *topo);
bool topo_read_smi(struct topo *topo);

bool topo_is_smi(const char *text);

#endif

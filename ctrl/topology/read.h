/* Reading topology files of every kind, and writing gdactl's own. */
#pragma once

#include <stdio.h>

#include "ctrl/topology/map.h"

enum {
    TOPO_YAML_VERSION = 1,
    /* XML and matrices describe one host, and the largest seen is under 1 MiB. */
    TOPO_MAX_DUMP_MIB = 16
};

/* The key under which the YAML lists each enum topo_kind. */
extern const char *const topo_yaml_lists[];

/* Reads a file, whose kind is told from its content. On failure topo->load.error says why. */
bool topo_read_file(struct topo *topo, const char *path);

/* These read the text that topo->load already holds. */
bool topo_read(struct topo *topo);
bool topo_read_yaml(struct topo *topo);
bool topo_read_xml(struct topo *topo);
bool topo_read_smi(struct topo *topo);
bool topo_read_rocm_smi(struct topo *topo);

bool topo_is_smi(const char *text);
bool topo_is_rocm_smi(const char *text);

/* The root element of NCCL's or hwloc's XML, wherever it is in the text, or NULL. */
const char *topo_find_xml(const char *text);

/* Writes a file that topo_read_yaml reads back to the same hosts. A filter is no part of that
 * format, so where one is given, the choices that it leads to are written as pins. False when the
 * stream or memory fails. */
bool topo_write_yaml(FILE *out, const struct topo *topo, const struct topo_filter *filter);

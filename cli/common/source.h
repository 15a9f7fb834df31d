/* Getting a topology for a command, with errors reported. Functions that return an int
 * return an enum cli_status. */
#pragma once

#include "cli/common/command.h"
#include "ctrl/topology/rails.h"

/* clang-format off */
#define NICS_OPTION {.name = "nics", .value = "LIST", \
    .help = "Use only these NICs: mlx5_0,mlx5_2:1 or mlx5_* or ^mlx5_1"}
#define SYSROOT_OPTION {.name = "sysroot", .value = "DIR", .file = true, \
    .help = "Take DIR/sys and DIR/proc for this machine's"}
/* clang-format on */

/* From --nics, else GDA_NICS. */
int source_filter(const struct cli_args *args, struct topo_filter *filter);

int source_file(const char *path, struct topo *topo);

/* This machine, or the one under --sysroot. */
int source_live(const struct cli_args *args, const struct topo_filter *filter, struct topo *topo);

/* Reads `path` into `file`, and lays its host called `name`, or else this machine's entry, over
 * `live`. A NULL path means GDA_TOPOLOGY, which every job here would follow, if that is set. That
 * file may pin a GPU that has gone, which is what the commands are run to find. The error is then
 * printed and left in the file's load, and the call succeeds. */
int source_overlay(const char *path, const char *name, struct topo *file, struct topo *live);

/* Says what the host's source left out. */
void source_warn(const struct topo_host *host);

/* Warns of GPUs that lack links, or are on other rails than those that were counted. */
void source_warn_wiring(const struct topo_map *map, const struct topo_rails *rails);

/* Prints a failed load's error. */
int source_failed(const struct load *load);

/* Maps the host, and refuses a filter that leaves it nothing. */
int source_map(struct topo_map *map, const struct topo_host *host,
               const struct topo_filter *filter);

/* Sets of CPU numbers, in the two forms that Linux and the files write them. */
#pragma once

#include <sched.h>

#include <hwloc.h>

#include "ctrl/files/load.h"

enum {
    TOPO_MAX_CPUS = 8192
};

/* For the CPU_*_S macros and sched_setaffinity, with sizeof(struct topo_cpus) as the size. */
struct topo_cpus {
    cpu_set_t set[TOPO_MAX_CPUS / CPU_SETSIZE];
};

/* These two return NULL for bad text. The caller frees the bitmap. */

/* "0-47,96-143" */
hwloc_bitmap_t topo_cpus_from_list(const char *text);

/* Hexadecimal words of 32 bits, highest first, as "0x000000ff,,0x0" or "000000ff,ffff0000". */
hwloc_bitmap_t topo_cpus_from_mask(const char *text);

/* The list form, in the load's arena. NULL for an empty set, or for none. */
const char *topo_cpus_to_list(struct load *load, hwloc_const_bitmap_t cpus);

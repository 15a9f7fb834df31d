/* Free memory, the boot id, random bytes and descriptors, from the kernel. */
#pragma once

#include <stdbool.h>

#include "dataplane/base/error.h"

/* The bytes of host memory that can be had without swapping, and within this process's cgroups, or
 * UINT64_MAX if that is unknown. */
uint64_t gda_available_memory(void);
/* Whether the kernel refuses memory beyond its commit limit. */
bool gda_commits_strictly(void);

/* Raises the soft limit on open files to the hard one, if this many more would take much of it.
 * Returns at most how many more can be opened. */
uint64_t gda_reserve_descriptors(size_t count);

/* The same in all processes of one running kernel, and 0 if /proc does not tell. */
uint64_t gda_boot_id(void);
/* A number for the calling thread's, or 0. */
uint64_t gda_network_namespace(void);

gda_status gda_random(void *bytes, size_t count);

/* Closes the descriptor unless it is negative, and leaves -1. */
void gda_close(int *fd);

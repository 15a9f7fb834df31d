/* Free memory, random bytes and descriptors, from the kernel. */
#pragma once

#include "dataplane/base/error.h"

/* The bytes of host memory that can be had without swapping, or UINT64_MAX if that is unknown. */
uint64_t gda_available_memory(void);

gda_status gda_random(void *bytes, size_t count);

/* Closes the descriptor unless it is negative, and leaves -1. */
void gda_close(int *fd);

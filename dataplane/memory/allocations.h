/* What the other files need to know of the host memory from gda_mem_alloc. No other host memory can
 * be registered between processes: nothing would tell when it has been freed. */
#pragma once

#include "dataplane/backends/backend.h"

/* As a GPU back end's `identify`. */
gda_status gda_host_identify(const void *pointer, struct gda_allocation *allocation);
/* The block that holds the byte. The caller closes its descriptor. */
gda_status gda_host_block_of(const void *pointer, struct gda_block *block);

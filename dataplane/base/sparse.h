/* Zeroed tables, as by rank, of which few entries are ever written. A large one takes memory only
 * where it is written, which calloc does not promise. */
#pragma once

#include <stddef.h>

/* NULL if there is no memory. */
void *gda_sparse_alloc(size_t count, size_t bytes);
/* Takes NULL. */
void gda_sparse_free(void *table);

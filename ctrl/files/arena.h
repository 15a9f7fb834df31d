/* Memory that is freed all at once, and a look-up by name that lives in it. */
#ifndef CTRL_FILES_ARENA_H
#define CTRL_FILES_ARENA_H

#include <stddef.h>

/* Starts as zero. */
struct arena {
    struct arena_block *block;
    size_t used, size;
};

/* Zeroed and aligned for pointers and 64-bit numbers. NULL when memory has run out. */
void *arena_alloc(struct arena *arena, size_t size);
void arena_free(struct arena *arena);

/* Starts as zero, and needs no freeing. */
struct lookup {
    struct lookup_entry *root;
};

void *lookup_get(const struct lookup *lookup, const char *name);

/* Where the name's value is kept, which holds NULL if the name is new. The name is not copied.
 * Returns NULL when memory has run out. */
void **lookup_slot(struct lookup *lookup, struct arena *arena, const char *name);

/* Gives a new name its value. Returns the name's value, which is an earlier one if the name is not
 * new, or NULL for no name or no memory. */
void *lookup_add(struct lookup *lookup, struct arena *arena, const char *name, void *value);

#endif

/* One load of a file: its memory, its text, and the first thing that went wrong.
 *
 * The error is sticky. Readers carry on with harmless defaults after it, so that they need not
 * check every value, and whoever began the load looks at `failed` once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* arena.c: memory that is freed all at once. Starts as zero. */
struct arena {
    struct arena_block *block;
    size_t used, size;
};

/* Zeroed and aligned for pointers and 64-bit numbers. NULL when memory has run out. */
void *arena_alloc(struct arena *arena, size_t size);
void arena_free(struct arena *arena);

/* A look-up by name that lives in an arena. Starts as zero. */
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

/* What any file may cost. Each leaves room for 10,000 hosts written out in full, and together they
 * keep a load under 1 GiB. docs/topology.md lists them. */
enum {
    LIMIT_FILE_MIB = 128,
    LIMIT_DEPTH = 64,
    LIMIT_VALUES = 8000000, /* keys, scalars, lists and maps, with aliases expanded */
    LIMIT_ITEMS = 200000,   /* in one list, or pairs in one map */
    LIMIT_ANCHORS = 100000,
    LIMIT_SCALAR_BYTES = 1 << 20,
    LIMIT_HOSTS = 100000, /* with ranges expanded */
    LIMIT_NAME_BYTES = 255,
};

/* Both count from 1, and columns count characters. Line 0 means no position. */
struct position {
    uint32_t line, column;
};

#define FILE_START ((struct position){1, 1})
#define NOWHERE ((struct position){0, 0})

/* Starts as zero. */
struct load {
    struct arena arena;
    const char *path; /* NULL when no file is behind the load */
    char *text;       /* UTF-8 with no BOM or NUL; every line ends in \n alone */
    size_t size;
    bool failed;
    char error[2048]; /* "file:line:column: what, and how to fix it"; may hold users' text */
};

/* Reads the file, or standard input for "-", in whichever encoding it was saved. */
bool load_file(struct load *load, const char *path);

/* The same for bytes already in memory. */
bool load_bytes(struct load *load, const char *path, const void *bytes, size_t size);

void load_free(struct load *load);

/* Records the error unless there is one already. Returns false. */
__attribute__((format(printf, 3, 4))) bool load_fail(struct load *load, struct position at,
                                                     const char *format, ...);

struct position load_position(const struct load *load, size_t offset);

/* These take from the arena, and fail the load when they return NULL. */
void *load_alloc(struct load *load, size_t size);
char *load_copy(struct load *load, const char *text, size_t length);
char *load_strdup(struct load *load, const char *text); /* NULL gives NULL, and no failure */
void **load_slot(struct load *load, struct lookup *lookup, const char *name);

/* Returns an array that holds the `count` items of `items` and has room for one more. The array
 * must have grown from NULL through this function alone. */
void *load_grow(struct load *load, void *items, size_t count, size_t item_size);

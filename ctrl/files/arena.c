/* A bump allocator, and a hash trie that is allocated from it. */
#include "ctrl/files/load.h"

#include <stdlib.h>
#include <string.h>

/* Lets AddressSanitizer see an overrun from one allocation into the next. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define RED_ZONE 8
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#define RED_ZONE 0
#endif

enum {
    BLOCK_BYTES = 64 << 10
};

struct arena_block {
    struct arena_block *previous;
    uint64_t data[];
};

void *arena_alloc(struct arena *arena, size_t size)
{
    size_t taken = (size + 7) / 8 * 8 + RED_ZONE;

    if (!arena->block || taken > arena->size - arena->used) {
        size_t room = taken > BLOCK_BYTES / 2 ? taken : BLOCK_BYTES;
        struct arena_block *block = calloc(1, sizeof(*block) + room);
        if (!block)
            return NULL;
        block->previous = arena->block;
        *arena = (struct arena){.block = block, .size = room};
        ASAN_POISON_MEMORY_REGION(block->data, room);
    }
    void *memory = (char *)arena->block->data + arena->used;
    arena->used += taken;
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    return memory;
}

void arena_free(struct arena *arena)
{
    while (arena->block) {
        struct arena_block *previous = arena->block->previous;
        free(arena->block);
        arena->block = previous;
    }
}

/* A trie on the name's hash, two bits a level: it never has to grow or rebalance. */
struct lookup_entry {
    struct lookup_entry *below[4];
    const char *name;
    void *value;
};

static struct lookup_entry **find(struct lookup_entry **slot, const char *name)
{
    uint64_t hash = 0;

    for (const char *at = name; *at; at++)
        hash = (hash ^ (hash >> 32) ^ (unsigned char)*at) * 0x9e3779b97f4a7c15U;
    for (; *slot && strcmp((*slot)->name, name) != 0; hash <<= 2)
        slot = &(*slot)->below[hash >> 62];
    return slot;
}

void *lookup_get(const struct lookup *lookup, const char *name)
{
    struct lookup_entry *root = lookup->root, *entry = *find(&root, name);

    return entry ? entry->value : NULL;
}

void **lookup_slot(struct lookup *lookup, struct arena *arena, const char *name)
{
    struct lookup_entry **slot = find(&lookup->root, name);

    if (!*slot)
        *slot = arena_alloc(arena, sizeof(**slot));
    if (!*slot)
        return NULL;
    (*slot)->name = name;
    return &(*slot)->value;
}

void *lookup_add(struct lookup *lookup, struct arena *arena, const char *name, void *value)
{
    void **slot = name ? lookup_slot(lookup, arena, name) : NULL;

    if (slot && !*slot)
        *slot = value;
    return slot ? *slot : NULL;
}

/* A bump allocator over pinned chunks, and a reference count for each mapped doorbell page. */
#include "dataplane/net/rdma/rdma.h"

#include <stdlib.h>
#include <unistd.h>

/* Pinning is slow, so it is done for several queues at once. */
#define CHUNK_BYTES (1U << 20)

struct rdma_chunk {
    struct rdma_chunk *next;
    struct gda_block block;
    void *device_ptr;
    size_t used;
};

/* Several doorbells lie in one page, and a driver maps a page only once. */
struct rdma_page {
    struct rdma_page *next;
    void *start, *device_ptr;
    unsigned users;
};

void *rdma_pinned_alloc(struct rdma_pinned *pinned, size_t bytes, size_t alignment)
{
    struct rdma_chunk *chunk = pinned->chunks;
    size_t at = chunk ? (chunk->used + alignment - 1) / alignment * alignment : 0;

    if (!chunk || at + bytes > chunk->block.bytes) {
        chunk = calloc(1, sizeof *chunk);
        if (!chunk || gda_pinned_alloc(pinned->backend, bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES,
                                       &chunk->block, &chunk->device_ptr) != GDA_OK) {
            free(chunk);
            return NULL;
        }
        chunk->next = pinned->chunks;
        pinned->chunks = chunk;
        at = 0;
    }
    chunk->used = at + bytes;
    return chunk->block.base + at;
}

void *rdma_pinned_device_ptr(const struct rdma_pinned *pinned, const void *address)
{
    for (const struct rdma_chunk *chunk = pinned->chunks; chunk; chunk = chunk->next) {
        uintptr_t offset = (uintptr_t)address - (uintptr_t)chunk->block.base;
        if (offset < chunk->block.bytes)
            return (char *)chunk->device_ptr + offset;
    }
    return NULL;
}

void rdma_pinned_free(struct rdma_pinned *pinned)
{
    for (struct rdma_chunk *chunk; (chunk = pinned->chunks); free(chunk)) {
        pinned->chunks = chunk->next;
        gda_pinned_free(pinned->backend, &chunk->block);
    }
}

static struct rdma_page **find_page(struct rdma_pinned *pinned, const void *start)
{
    struct rdma_page **entry = &pinned->pages;

    while (*entry && (*entry)->start != start)
        entry = &(*entry)->next;
    return entry;
}

void *rdma_doorbell_map(struct rdma_pinned *pinned, void *address, void **page)
{
    size_t bytes = (size_t)sysconf(_SC_PAGESIZE), offset = (uintptr_t)address % bytes;
    char *start = (char *)address - offset;
    struct rdma_page **entry = find_page(pinned, start), *found = *entry;

    if (!found) {
        found = calloc(1, sizeof *found);
        if (!found || pinned->backend->pin_registers(start, bytes, &found->device_ptr) != GDA_OK) {
            free(found);
            return NULL;
        }
        found->start = start;
        *entry = found;
    }
    found->users++;
    *page = start;
    return (char *)found->device_ptr + offset;
}

void rdma_doorbell_unmap(struct rdma_pinned *pinned, void *page)
{
    struct rdma_page **entry = find_page(pinned, page), *found = *entry;

    if (!found || --found->users)
        return;
    pinned->backend->unpin(page);
    *entry = found->next;
    free(found);
}

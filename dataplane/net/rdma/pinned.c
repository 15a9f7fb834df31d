/* A bump allocator over pinned chunks, and a reference count for each mapped doorbell page. */
#include "dataplane/net/rdma/rdma.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* Pinning is slow, so it is done for several queues at once. */
#define CHUNK_BYTES (1U << 20)

struct rdma_chunk {
    struct rdma_chunk *next;
    struct gda_block block;
    void *device_ptr; /* NULL until it is pinned */
    size_t used;
};

/* Several doorbells lie in one page, whatever their communicators, and a driver maps it only once.
 */
struct rdma_page {
    struct rdma_page *next;
    const struct gda_backend *backend;
    void *start, *device_ptr;
    unsigned users;
};

static pthread_mutex_t pages_lock = PTHREAD_MUTEX_INITIALIZER;
static struct rdma_page *pages;

void *rdma_pinned_alloc(struct rdma_pinned *pinned, size_t bytes, size_t alignment)
{
    struct rdma_chunk *chunk = pinned->chunks;
    size_t at = chunk ? (chunk->used + alignment - 1) / alignment * alignment : 0;

    if (!chunk || at + bytes > chunk->block.bytes) {
        chunk = calloc(1, sizeof *chunk);
        if (!chunk || gda_pinned_alloc(&gda_host_backend, bytes > CHUNK_BYTES ? bytes : CHUNK_BYTES,
                                       &chunk->block, &(void *){0}) != GDA_OK) {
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

static const struct rdma_chunk *chunk_of(const struct rdma_pinned *pinned, const void *address)
{
    const struct rdma_chunk *chunk = pinned->chunks;

    while (chunk && (uintptr_t)address - (uintptr_t)chunk->block.base >= chunk->block.bytes)
        chunk = chunk->next;
    return chunk;
}

bool rdma_pinned_holds(const struct rdma_pinned *pinned, const void *address)
{
    return chunk_of(pinned, address) != NULL;
}

gda_status rdma_pinned_pin(struct rdma_pinned *pinned)
{
    for (struct rdma_chunk *chunk = pinned->chunks; chunk; chunk = chunk->next)
        if (!chunk->device_ptr)
            GDA_TRY(
                pinned->backend->pin(chunk->block.base, chunk->block.bytes, &chunk->device_ptr));
    return GDA_OK;
}

void *rdma_pinned_device_ptr(const struct rdma_pinned *pinned, const void *address)
{
    const struct rdma_chunk *chunk = chunk_of(pinned, address);
    return chunk ? (char *)chunk->device_ptr + ((const char *)address - chunk->block.base) : NULL;
}

void rdma_pinned_free(struct rdma_pinned *pinned)
{
    for (struct rdma_chunk *chunk; (chunk = pinned->chunks); free(chunk)) {
        pinned->chunks = chunk->next;
        gda_pinned_free(chunk->device_ptr ? pinned->backend : &gda_host_backend, &chunk->block);
    }
}

static struct rdma_page **find_page(const struct gda_backend *backend, const void *start)
{
    struct rdma_page **entry = &pages;

    while (*entry && ((*entry)->start != start || (*entry)->backend != backend))
        entry = &(*entry)->next;
    return entry;
}

static struct rdma_page *map_page(const struct gda_backend *backend, void *start, size_t bytes)
{
    struct rdma_page *made = calloc(1, sizeof *made);

    if (!made || backend->pin_registers(start, bytes, &made->device_ptr) != GDA_OK) {
        free(made);
        return NULL;
    }
    made->backend = backend;
    made->start = start;
    return made;
}

void *rdma_doorbell_map(const struct rdma_pinned *pinned, void *address, void **page)
{
    size_t bytes = (size_t)sysconf(_SC_PAGESIZE), offset = (uintptr_t)address % bytes;
    char *start = (char *)address - offset, *doorbell = NULL;

    pthread_mutex_lock(&pages_lock);
    struct rdma_page **entry = find_page(pinned->backend, start);
    if (!*entry)
        *entry = map_page(pinned->backend, start, bytes);
    if (*entry) {
        (*entry)->users++;
        *page = start;
        doorbell = (char *)(*entry)->device_ptr + offset;
    }
    pthread_mutex_unlock(&pages_lock);
    return doorbell;
}

void rdma_doorbell_unmap(const struct rdma_pinned *pinned, void *page)
{
    if (!page)
        return;
    pthread_mutex_lock(&pages_lock);
    struct rdma_page **entry = find_page(pinned->backend, page), *found = *entry;
    if (found && --found->users == 0) {
        pinned->backend->unpin(page);
        *entry = found->next;
        free(found);
    }
    pthread_mutex_unlock(&pages_lock);
}

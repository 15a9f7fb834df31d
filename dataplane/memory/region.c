/* Counts references to regions. Ranks of one process use the same addresses, so one that fails must
 * not free memory that the others still use. */
#include <pthread.h>
#include <stdlib.h>

#include "dataplane/memory/ipc.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, gda_region) regions;
static uint64_t last_id;

static void destroy(struct gda_region *region)
{
    const struct gda_backend *backend = region->pinner ? region->pinner : region->backend;
    int outer;

    if ((region->owned || region->pinner) && backend->enter(region->device, &outer) == GDA_OK) {
        if (region->pinner)
            region->pinner->unpin(region->block.base);
        if (region->owned)
            region->backend->free_own(&region->block);
        backend->leave(outer);
    }
    if (region->pinned_by)
        gda_region_unref(region->pinned_by);
    free(region);
}

static void share_pin(struct gda_region *region)
{
    pthread_mutex_lock(&lock);
    for (struct gda_region *other = LIST_FIRST(&regions); other; other = LIST_NEXT(other, entry)) {
        if (other->pinner &&
            (uintptr_t)region->block.base - (uintptr_t)other->block.base < other->block.bytes) {
            other->references++;
            region->pinned_by = other;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
}

static gda_status fill(struct gda_region *region, const struct gda_shared *shared)
{
    const struct gda_backend *pinner = shared->pinner;
    bool sparse = shared->sparse && shared->backend == &gda_host_backend && !pinner;
    struct gda_block *block = &region->block;

    if (block->base) {
        GDA_TRY(region->backend->check(block->base, block->bytes, GDA_AS_WINDOW));
    } else {
        GDA_TRY((sparse ? gda_host_alloc_sparse : region->backend->alloc_own)(block->bytes, block));
        region->owned = true;
    }
    region->device_ptr = block->base;
    if (!pinner)
        return GDA_OK;
    /* The caller may have pinned its memory itself, or through another window. */
    if (!region->owned && pinner->check(block->base, 1, GDA_AS_BUFFER) == GDA_OK &&
        pinner->check(block->base + block->bytes - 1, 1, GDA_AS_BUFFER) == GDA_OK) {
        share_pin(region);
        return GDA_OK;
    }
    GDA_TRY(pinner->pin(block->base, block->bytes, (void **)&region->device_ptr));
    region->pinner = pinner;
    return GDA_OK;
}

gda_status gda_region_make(const struct gda_shared *shared, int device, void *base, size_t bytes,
                           struct gda_region **region)
{
    struct gda_region *made = malloc(sizeof *made);

    if (!made)
        return gda_out_of_memory();
    *made = (struct gda_region){shared->backend, NULL, device, {base, bytes, -1}, .references = 1};
    gda_status status = fill(made, shared);
    if (status != GDA_OK) {
        destroy(made);
        return status;
    }
    pthread_mutex_lock(&lock);
    made->id = ++last_id;
    LIST_INSERT_HEAD(&regions, made, entry);
    pthread_mutex_unlock(&lock);
    *region = made;
    return GDA_OK;
}

struct gda_region *gda_region_ref(uint64_t id)
{
    pthread_mutex_lock(&lock);
    struct gda_region *region = LIST_FIRST(&regions);
    while (region && region->id != id)
        region = LIST_NEXT(region, entry);
    if (region)
        region->references++;
    pthread_mutex_unlock(&lock);
    return region;
}

void gda_region_unref(struct gda_region *region)
{
    pthread_mutex_lock(&lock);
    bool last = --region->references == 0;
    if (last)
        LIST_REMOVE(region, entry);
    pthread_mutex_unlock(&lock);
    if (last)
        destroy(region);
}

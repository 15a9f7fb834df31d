/* Allocates the library's own memory with CUDA's virtual memory calls. Those deal in megabytes, so
 * small blocks share slabs. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "dataplane/backends/gpu/driver.h"

#define PAGE 4096U
#define SLAB_PAGES 512U

struct slab {
    int device;
    char *base;
    size_t bytes;
    unsigned blocks;
    bool taken[SLAB_PAGES];
    LIST_ENTRY(slab) entry;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, slab) slabs;

static gda_status map_new(size_t bytes, char **base)
{
    GDA_TRY(gpu_reserve(bytes, base));
    gda_status status = gpu_back(*base, bytes);
    if (status != GDA_OK)
        gpu_unreserve(*base, bytes);
    return status;
}

/* Takes the first run of free pages that is long enough, or returns NULL. */
static char *take_pages(struct slab *slab, size_t pages)
{
    for (size_t end = 0, run = 0; end < SLAB_PAGES;) {
        run = slab->taken[end++] ? 0 : run + 1;
        if (run == pages) {
            memset(slab->taken + end - pages, true, pages);
            slab->blocks++;
            return slab->base + (end - pages) * PAGE;
        }
    }
    return NULL;
}

static gda_status take_small(size_t pages, size_t granularity, char **base)
{
    int device = gpu_current();
    struct slab *slab;

    LIST_FOREACH (slab, &slabs, entry) {
        *base = slab->device == device ? take_pages(slab, pages) : NULL;
        if (*base)
            return GDA_OK;
    }
    slab = calloc(1, sizeof *slab);
    if (!slab)
        return gda_out_of_memory();
    slab->device = device;
    slab->bytes = roundup((size_t)SLAB_PAGES * PAGE, granularity);
    gda_status status = map_new(slab->bytes, &slab->base);
    if (status != GDA_OK) {
        free(slab);
        return status;
    }
    LIST_INSERT_HEAD(&slabs, slab, entry);
    *base = take_pages(slab, pages);
    return GDA_OK;
}

static void give_small(const struct gda_block *block)
{
    struct slab *slab = LIST_FIRST(&slabs);

    while ((uintptr_t)block->base - (uintptr_t)slab->base >= slab->bytes)
        slab = LIST_NEXT(slab, entry);
    memset(slab->taken + (block->base - slab->base) / PAGE, false, howmany(block->bytes, PAGE));
    if (--slab->blocks)
        return;
    LIST_REMOVE(slab, entry);
    gpu_unreserve(slab->base, slab->bytes);
    free(slab);
}

gda_status gpu_alloc_own(size_t bytes, struct gda_block *block)
{
    struct gda_block made = {NULL, MAX(bytes, 1), -1};
    size_t granularity = gpu_granularity();
    gda_status status;

    if (!granularity)
        return gpu_alloc(bytes, block);
    if (bytes < GDA_LARGE_BLOCK) {
        pthread_mutex_lock(&lock);
        status = take_small(howmany(made.bytes, PAGE), granularity, &made.base);
        pthread_mutex_unlock(&lock);
    } else {
        status = map_new(roundup(bytes, granularity), &made.base);
    }
    /* So large a size is refused as an invalid value. */
    if (status != GDA_OK)
        return gda_fail(bytes >> 40 ? GDA_ERR_NO_MEMORY : status,
                        "cannot allocate %zu bytes on the GPU: %s", bytes, gda_last_error());
    status = gpu_zero(made.base, made.bytes);
    if (status == GDA_OK)
        *block = made;
    else
        gpu_free_own(&made);
    return status;
}

void gpu_free_own(const struct gda_block *block)
{
    size_t granularity = gpu_granularity();

    if (!granularity) {
        gpu_free(block);
    } else if (block->bytes < GDA_LARGE_BLOCK) {
        pthread_mutex_lock(&lock);
        give_small(block);
        pthread_mutex_unlock(&lock);
    } else {
        gpu_unreserve(block->base, roundup(block->bytes, granularity));
    }
}

bool gpu_can_discard(void)
{
    return gpu_granularity() != 0;
}

gda_status gpu_restore(const struct gda_block *block)
{
    size_t granularity = gpu_granularity();
    return gpu_back(block->base, roundup(block->bytes, granularity));
}

gda_status gpu_open_to_peers(const struct gda_block *block)
{
    size_t granularity = gpu_granularity();
    int own = gpu_current(), devices;

    GPU_TRY(GetDeviceCount, &devices);
    for (int peer = 0; granularity && peer < devices; peer++) {
        int reaches = 0;
        if (peer != own)
            GPU_TRY(DeviceCanAccessPeer, &reaches, peer, own);
        if (reaches)
            GDA_TRY(gpu_grant(block->base, roundup(block->bytes, granularity), peer));
    }
    return GDA_OK;
}

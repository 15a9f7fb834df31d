/* Allocates shareable memory outside any communicator, and keeps the process's list of it. */
#include "dataplane/memory/allocations.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/memory/ranges.h"

struct allocation {
    const struct gda_backend *backend;
    int gpu;
    struct gda_block block;
    uint64_t id;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gda_ranges allocations;
static uint64_t last_id;

static gda_status fill(struct allocation *made, size_t bytes)
{
    const struct gda_backend *backend = made->backend;

    /* A program may ask the driver for the handle of its memory, so it shares no slab. */
    GDA_TRY(backend->alloc_own(made->gpu < 0 ? bytes : MAX(bytes, GDA_LARGE_BLOCK), &made->block));
    gda_status status = backend->open_to_peers ? backend->open_to_peers(&made->block) : GDA_OK;
    pthread_mutex_lock(&lock);
    made->id = ++last_id;
    if (status == GDA_OK)
        status = gda_ranges_add(&allocations, made->block.base, made->block.bytes, made);
    pthread_mutex_unlock(&lock);
    if (status != GDA_OK)
        backend->free_own(&made->block);
    return status;
}

gda_status gda_mem_alloc(int gpu, size_t bytes, void **base)
{
    int outer = -1;

    if (!base || !bytes || gpu < -1)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_mem_alloc: base is NULL, bytes is 0, or gpu is below -1");
    if (bytes > SIZE_MAX / 2)
        return gda_fail(GDA_ERR_NO_MEMORY, "cannot allocate %zu bytes", bytes);
    if (gpu >= 0 && gpu >= gda_gpu_count())
        return gda_fail(GDA_ERR_UNSUPPORTED, "there is no GPU %d: this process sees %d", gpu,
                        gda_gpu_count());
    struct allocation *made = malloc(sizeof *made);
    if (!made)
        return gda_out_of_memory();
    *made = (struct allocation){gpu < 0 ? &gda_host_backend : gda_gpu_backend(), .gpu = gpu};
    gda_status status = made->backend->enter(gpu, &outer);
    if (status == GDA_OK)
        status = fill(made, bytes);
    made->backend->leave(outer);
    if (status == GDA_OK)
        *base = made->block.base;
    else
        free(made);
    return status;
}

gda_status gda_mem_free(void *base)
{
    int outer = -1;

    if (!base)
        return GDA_OK;
    pthread_mutex_lock(&lock);
    struct allocation *found = gda_ranges_find(&allocations, base, 1);
    bool known = found && found->block.base == base;
    if (known)
        gda_ranges_remove(&allocations, found);
    pthread_mutex_unlock(&lock);
    if (!known)
        return gda_fail(GDA_ERR_INVALID, "gda_mem_free: %p is not from gda_mem_alloc", base);

    gda_status status = found->backend->enter(found->gpu, &outer);
    if (status == GDA_OK) {
        found->backend->wait_idle();
        found->backend->free_own(&found->block);
    }
    found->backend->leave(outer);
    free(found);
    return status;
}

static gda_status find_on_host(const void *pointer, const struct allocation **found)
{
    *found = gda_ranges_find(&allocations, pointer, 1);
    if (*found && (*found)->gpu < 0)
        return GDA_OK;
    return GDA_FAIL(GDA_ERR_UNSUPPORTED,
                    "other processes cannot map this host memory; get it from gda_mem_alloc");
}

gda_status gda_host_identify(const void *pointer, struct gda_allocation *allocation)
{
    const struct allocation *found;

    pthread_mutex_lock(&lock);
    gda_status status = find_on_host(pointer, &found);
    if (status == GDA_OK)
        *allocation = (struct gda_allocation){found->block.base, found->block.bytes, found->id};
    pthread_mutex_unlock(&lock);
    return status;
}

gda_status gda_host_block_of(const void *pointer, struct gda_block *block)
{
    const struct allocation *found;

    pthread_mutex_lock(&lock);
    gda_status status = find_on_host(pointer, &found);
    if (status == GDA_OK) {
        *block = found->block;
        block->fd = fcntl(found->block.fd, F_DUPFD_CLOEXEC, 0);
        if (block->fd < 0)
            status = gda_fail_errno("cannot share host memory");
    }
    pthread_mutex_unlock(&lock);
    return status;
}

/* Ranks of one process use the same addresses, so one that fails must not free under the rest. */
#include <stdlib.h>

#include "dataplane/transports/mapped.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gda_region *regions;
static uint64_t last_id;

gda_status gda_region_make(const struct gda_backend *backend, int device, void *base, size_t bytes,
                           struct gda_region **region)
{
    struct gda_region *made = malloc(sizeof *made);

    if (!made)
        return gda_out_of_memory();
    *made = (struct gda_region){backend, device, {base, bytes, -1}, .owned = !base, .holders = 1};
    gda_status status =
        base ? backend->check(base, bytes, true) : backend->alloc(bytes, &made->block);
    if (status != GDA_OK) {
        free(made);
        return status;
    }
    pthread_mutex_lock(&lock);
    made->id = ++last_id;
    made->next = regions;
    regions = made;
    pthread_mutex_unlock(&lock);
    *region = made;
    return GDA_OK;
}

struct gda_region *gda_region_hold(uint64_t id)
{
    pthread_mutex_lock(&lock);
    struct gda_region *region = regions;
    while (region && region->id != id)
        region = region->next;
    if (region)
        region->holders++;
    pthread_mutex_unlock(&lock);
    return region;
}

void gda_region_drop(struct gda_region *region)
{
    int outer;

    pthread_mutex_lock(&lock);
    bool last = --region->holders == 0;
    for (struct gda_region **link = &regions; last && *link; link = &(*link)->next) {
        if (*link == region) {
            *link = region->next;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    if (!last)
        return;
    if (region->owned && region->backend->enter(region->device, &outer) == GDA_OK) {
        region->backend->free(&region->block);
        region->backend->leave(outer);
    }
    free(region);
}

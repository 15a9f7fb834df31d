/* Opens a communicator's device, and keeps tables in its memory. */
#include "dataplane/backends/device.h"

#include "dataplane/base/system.h"

gda_status gda_device_open(struct gda_device *device, gda_memory memory, int gpu, int *outer)
{
    device->capacity = GDA_BARRIERS;
    if (memory == GDA_MEMORY_HOST || (memory == GDA_MEMORY_AUTO && !gda_gpu_count()))
        return GDA_OK;
    device->info.struct_size = sizeof device->info;
    GDA_TRY(gda_gpu_query(gpu, &device->info));
    device->backend = gda_gpu_backend();
    device->gpu = gpu;
    GDA_TRY(device->backend->enter(device->gpu, outer));
    return device->backend->prepare(&device->capacity);
}

gda_status gda_upload(const struct gda_device *device, const void *data, size_t bytes,
                      struct gda_block *block)
{
    GDA_TRY(device->gpu < 0 ? gda_pinned_alloc(device->backend, bytes, block, &(void *){0})
                            : device->backend->alloc_own(bytes, block));
    gda_close(&block->fd);
    return data ? device->backend->copy(block->base, data, bytes) : GDA_OK;
}

gda_status gda_mirror(const struct gda_device *device, const void *table, size_t bytes,
                      struct gda_block *block, const char **device_ptr)
{
    if (device->gpu >= 0)
        GDA_TRY(gda_upload(device, table, bytes, block));
    *device_ptr = device->gpu < 0 ? table : block->base;
    return GDA_OK;
}

void gda_device_free(const struct gda_device *device, struct gda_block *block)
{
    if (block->base)
        device->backend->free_own(block);
    block->base = NULL;
}

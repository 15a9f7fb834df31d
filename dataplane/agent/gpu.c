/* Opens an agent's GPU, and gives it host memory: registrations, and buffers for sockets' data. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/agent/agent.h"

static gda_status open_parts(const struct gda_backend *backend, struct agent_gpu *gpu)
{
    GDA_TRY(backend->stream_open(&gpu->stream));
    for (struct agent_slot *slot = gpu->slots; slot < gpu->slots + AGENT_DEPTH; slot++) {
        GDA_TRY(backend->stream_open(&slot->stream));
        GDA_TRY(backend->event_open(&slot->event));
    }
    GDA_TRY(backend->alloc_own(AGENT_DEPTH * sizeof(struct gda_copy_list), &gpu->lists));
    return gda_pinned_alloc(backend, AGENT_DEPTH * sizeof(struct gda_copy_list), &gpu->host_lists,
                            (void **)&gpu->host_lists_device_ptr);
}

gda_status agent_gpu_enter(gda_agent *agent, int gpu, int *outer)
{
    struct gda_device device = agent->device;

    if (agent->gpu)
        return gpu == device.gpu
                   ? device.backend->enter(gpu, outer)
                   : gda_fail(GDA_ERR_UNSUPPORTED,
                              "this agent serves GPU %d; make another for GPU %d", device.gpu, gpu);
    GDA_TRY(gda_device_open(&device, GDA_MEMORY_GPU, gpu, outer));
    struct agent_gpu *made = calloc(1, sizeof *made);
    if (!made)
        return gda_out_of_memory();
    gda_status status = open_parts(device.backend, made);
    if (status != GDA_OK) {
        agent_gpu_close(device.backend, made);
        return status;
    }
    pthread_mutex_lock(&agent->lock);
    agent->device = device;
    agent->gpu = made;
    pthread_mutex_unlock(&agent->lock);
    return GDA_OK;
}

static gda_status pin(gda_agent *agent, const struct agent_record *record, struct gda_region **made)
{
    gda_gpu_info info = {.struct_size = sizeof info};
    int gpu = agent->gpu ? agent->device.gpu : 0;

    for (; !agent->gpu; gpu++) {
        GDA_TRY(gda_gpu_query(gpu, &info));
        if (strncmp(info.bus_id, record->bus_id, sizeof info.bus_id) == 0)
            break;
    }
    GDA_TRY(agent_gpu_enter(agent, gpu, &(int){0}));
    GDA_TRY(agent->device.backend->bind_thread(gpu));
    return gda_region_make(&(struct gda_shared){&gda_host_backend, .pinner = agent->device.backend},
                           gpu, (void *)record->address, record->bytes, made);
}

/* Opening a GPU and pinning take seconds, in which the agent's thread must go on answering. */
static void *pin_wanted(void *argument)
{
    gda_agent *agent = argument;

    pthread_mutex_lock(&agent->registering); /* which keeps the region from being freed */
    pthread_mutex_lock(&agent->lock);
    for (size_t i = 0; i < agent->by_address.count; i++) {
        struct agent_region *region = agent->by_address.sorted[i].item;
        if (region->for_kernels != AGENT_WANTED)
            continue;
        struct agent_record record = region->record;
        pthread_mutex_unlock(&agent->lock);
        if (pin(agent, &record, &region->pinned) != GDA_OK)
            gda_note_path(&agent->boot, GDA_PATH_MAPPED, "'%s' cannot pin memory for GPU %.32s: %s",
                          agent->name, record.bus_id, gda_last_error());
        pthread_mutex_lock(&agent->lock);
        region->view = region->pinned ? region->pinned->device_ptr : NULL;
        region->for_kernels = AGENT_TRIED;
        break;
    }
    pthread_mutex_unlock(&agent->lock);
    pthread_mutex_unlock(&agent->registering);
    agent_helper_end(agent);
    return NULL;
}

gda_status agent_gpu_pin(struct agent_peer *peer, struct agent_region *here,
                         const struct agent_region *there)
{
    GDA_TRY(agent_helper_start(peer->agent, pin_wanted, peer->agent));
    memcpy(here->record.bus_id, there->record.bus_id, sizeof here->record.bus_id);
    here->for_kernels = AGENT_WANTED;
    return GDA_OK;
}

static char *take_spare(struct agent_gpu *gpu)
{
    void **buffer = gpu->spare;

    gpu->spare = *buffer;
    return (char *)buffer;
}

void agent_gpu_close(const struct gda_backend *backend, struct agent_gpu *gpu)
{
    if (gpu->stream)
        backend->stream_close(gpu->stream);
    for (struct agent_slot *slot = gpu->slots; slot < gpu->slots + AGENT_DEPTH; slot++) {
        if (slot->stream)
            backend->stream_close(slot->stream);
        if (slot->event)
            backend->event_close(slot->event);
    }
    while (gpu->spare)
        gda_pinned_free(backend, &(struct gda_block){take_spare(gpu), AGENT_BATCH_BYTES, -1});
    gda_pinned_free(backend, &gpu->host_lists);
    if (gpu->lists.base)
        backend->free_own(&gpu->lists);
    free(gpu);
}

gda_status agent_gpu_bind(gda_agent *agent)
{
    if (!agent->gpu->bound)
        GDA_TRY(agent->device.backend->bind_thread(agent->device.gpu));
    agent->gpu->bound = true;
    return GDA_OK;
}

/* A socket holds at most one in each direction, so a stopped peer takes none from the others. */
gda_status agent_gpu_stage(gda_agent *agent, struct agent_batch *batch)
{
    struct gda_block block = {0};

    GDA_TRY(agent_gpu_bind(agent));
    if (agent->gpu->spare)
        block.base = take_spare(agent->gpu);
    else
        GDA_TRY(gda_pinned_alloc(agent->device.backend, AGENT_BATCH_BYTES, &block, &(void *){0}));
    batch->staged = block.base;
    return GDA_OK;
}

void agent_gpu_unstage(gda_agent *agent, struct agent_batch *batch)
{
    if (!batch->staged)
        return;
    *(void **)batch->staged = agent->gpu->spare;
    agent->gpu->spare = batch->staged;
    batch->staged = NULL;
}

gda_status agent_gpu_copy(gda_agent *agent, const struct agent_batch *batch, bool outwards)
{
    const struct gda_backend *backend = agent->device.backend;
    gda_status status = GDA_OK;
    char *staged = batch->staged;

    for (const struct iovec *span = batch->local;
         status == GDA_OK && span < batch->local + batch->count; staged += span++->iov_len)
        status = backend->stream_copy(outwards ? staged : span->iov_base,
                                      outwards ? span->iov_base : staged, span->iov_len,
                                      agent->gpu->stream);
    gda_status synced = backend->queue_sync(NULL, agent->gpu->stream);
    return status == GDA_OK ? synced : status;
}

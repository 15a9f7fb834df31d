/* An agent's GPU: it pins host memory, stages sockets' data, and runs the kernels that copy. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"
#include "devkernels/launch/kernels.h"

#define WARPS (GDA_GPU_LANES / 32)
/* These fill the bus to host memory, and leave the other SMs to the program. */
#define BLOCKS_FOR_HOST 16U

/* A socket holds at most one in each direction, so a stopped peer takes none from the others. */
struct agent_chunk {
    struct gda_block block;
    bool taken;
    struct agent_chunk *next;
};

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
    struct agent_region *region = TAILQ_FIRST(&agent->regions);
    while (region && region->for_kernels != AGENT_WANTED)
        region = TAILQ_NEXT(region, link);
    if (region) {
        struct agent_record record = region->record;
        pthread_mutex_unlock(&agent->lock);
        if (pin(agent, &record, &region->pinned) != GDA_OK)
            gda_note_path(&agent->boot, GDA_PATH_MAPPED, "'%s' cannot pin memory for GPU %.32s: %s",
                          agent->name, record.bus_id, gda_last_error());
        pthread_mutex_lock(&agent->lock);
        region->view = region->pinned ? region->pinned->device_ptr : NULL;
        region->for_kernels = AGENT_TRIED;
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
    for (struct agent_chunk *chunk; (chunk = gpu->chunks); free(chunk)) {
        gpu->chunks = chunk->next;
        gda_pinned_free(backend, &chunk->block);
    }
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

gda_status agent_gpu_stage(gda_agent *agent, struct agent_batch *batch)
{
    struct agent_chunk **link = &agent->gpu->chunks;

    GDA_TRY(agent_gpu_bind(agent));
    while (*link && (*link)->taken)
        link = &(*link)->next;
    if (!*link)
        *link = calloc(1, sizeof **link);
    struct agent_chunk *chunk = *link;
    if (!chunk)
        return gda_out_of_memory();
    if (!chunk->block.base)
        GDA_TRY(gda_pinned_alloc(agent->device.backend, AGENT_BATCH_BYTES, &chunk->block,
                                 &(void *){0}));
    chunk->taken = true;
    batch->staged = chunk->block.base;
    return GDA_OK;
}

void agent_gpu_unstage(gda_agent *agent, struct agent_batch *batch)
{
    if (!batch->staged)
        return;
    for (struct agent_chunk *chunk = agent->gpu->chunks; chunk; chunk = chunk->next)
        chunk->taken &= chunk->block.base != batch->staged;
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

static gda_status launch(const struct gda_backend *backend, struct agent_batch *batch, bool uploads)
{
    struct agent_gpu *gpu = batch->peer->agent->gpu;
    struct agent_slot *slot = &gpu->slots[batch->channel];
    struct gda_copy_list_call call = {agent_list_in(gpu->lists, batch), slot->count, batch->serial,
                                      .done = &gpu->host_lists_device_ptr[batch->channel].done};
    unsigned blocks = (slot->count + WARPS - 1) / WARPS;

    agent_mapped_guard(batch, &call);
    if (uploads)
        GDA_TRY(backend->stream_copy(call.list->entries,
                                     agent_list_in(gpu->host_lists, batch)->entries,
                                     slot->count * sizeof(gda_entry), slot->stream));
    GDA_TRY(backend->queue_launch(NULL, GDA_KERNEL_COPY_LIST,
                                  batch->extent.on_host ? MIN(blocks, BLOCKS_FOR_HOST) : blocks,
                                  GDA_GPU_LANES, &call, slot->stream));
    slot->recorded = false;
    slot->batch = batch;
    slot->launched = gda_now();
    return GDA_OK;
}

gda_status agent_gpu_launch(struct agent_batch *batch, bool uploads)
{
    const struct gda_device *device = &batch->peer->agent->device;
    struct agent_slot *slot = &batch->peer->agent->gpu->slots[batch->channel];
    int outer = -1;

    gda_status status = device->backend->enter(device->gpu, &outer);
    if (status == GDA_OK)
        status = launch(device->backend, batch, uploads);
    if (status != GDA_OK) {
        device->backend->queue_sync(NULL, slot->stream);
        slot->part.checked = 0;
    }
    device->backend->leave(outer);
    return status;
}

/* Pairs with the release in gda_list_leave. */
static uint64_t done_in(const struct agent_gpu *gpu, size_t slot)
{
    return __atomic_load_n(&((struct gda_copy_list *)gpu->host_lists.base)[slot].done,
                           __ATOMIC_ACQUIRE);
}

uint64_t agent_gpu_progress(const struct agent_gpu *gpu)
{
    uint64_t sum = 0;

    for (size_t slot = 0; slot < AGENT_DEPTH; slot++)
        sum += done_in(gpu, slot);
    return sum;
}

/* A kernel that has failed writes nothing, so the agent's thread asks after one that is slow. */
static gda_status test_slot(gda_agent *agent, size_t index, uint64_t now)
{
    struct agent_slot *slot = &agent->gpu->slots[index];
    const struct gda_backend *backend = agent->device.backend;

    if (done_in(agent->gpu, index) == slot->batch->serial)
        return agent_mapped_status(slot->batch->peer);
    if (now < slot->launched + AGENT_QUIET_POLL || !pthread_equal(pthread_self(), agent->thread))
        return GDA_PENDING;
    gda_status status = agent_gpu_bind(agent);
    if (status == GDA_OK && !slot->recorded)
        status = backend->event_record(slot->event, slot->stream);
    slot->recorded = true;
    if (status == GDA_OK)
        status = backend->event_test(slot->event);
    if (status <= GDA_PENDING)
        return GDA_PENDING;
    agent_mapped_unmark(slot->batch);
    slot->part.checked = 0;
    return status;
}

uint64_t agent_gpu_poll(gda_agent *agent)
{
    uint64_t now = gda_now(), due = GDA_FOREVER;

    for (size_t i = 0; i < AGENT_DEPTH; i++) {
        struct agent_slot *slot = &agent->gpu->slots[i];
        if (!slot->batch)
            continue;
        const gda_agent_request *request = slot->batch->request;
        gda_status status = test_slot(agent, i, now);
        if (status != GDA_PENDING) {
            agent_batch_end(slot->batch, status);
            slot->batch = NULL;
        }
        if (!request->quiet || request->watched || request->pinner || agent->gpu->crowded)
            agent->polls_until = now + AGENT_POLL_TIME;
        due = MIN(due, now < slot->launched + AGENT_POLL_TIME ? now + AGENT_QUIET_POLL : 0);
    }
    return due;
}

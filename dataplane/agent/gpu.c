/* An agent's streams on its GPU: one that stages sockets' data, and those that run its kernels. */
#include <stdlib.h>

#include "dataplane/agent/agent.h"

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
        GDA_TRY(backend->queue_open(false, true, &slot->queue));
        GDA_TRY(backend->stream_open(&slot->stream));
        GDA_TRY(backend->event_open(&slot->event));
    }
    GDA_TRY(backend->alloc_own(AGENT_DEPTH * sizeof(struct gda_copy_list), &gpu->lists));
    return gda_pinned_alloc(backend, AGENT_DEPTH * sizeof(struct gda_copy_list), &gpu->host_lists,
                            &(void *){0});
}

gda_status agent_gpu_open(const struct gda_backend *backend, struct agent_gpu **made)
{
    struct agent_gpu *gpu = calloc(1, sizeof *gpu);

    if (!gpu)
        return gda_out_of_memory();
    gda_status status = open_parts(backend, gpu);
    if (status == GDA_OK)
        *made = gpu;
    else
        agent_gpu_close(backend, gpu);
    return status;
}

void agent_gpu_close(const struct gda_backend *backend, struct agent_gpu *gpu)
{
    if (gpu->stream)
        backend->stream_close(gpu->stream);
    for (struct agent_slot *slot = gpu->slots; slot < gpu->slots + AGENT_DEPTH; slot++) {
        if (slot->queue)
            backend->queue_close(slot->queue);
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

bool agent_gpu_poll(gda_agent *agent)
{
    bool running = false;

    for (struct agent_slot *slot = agent->gpu->slots; slot < agent->gpu->slots + AGENT_DEPTH;
         slot++) {
        gda_status status = slot->batch ? agent->device.backend->event_test(slot->event) : GDA_OK;
        running |= status == GDA_PENDING;
        if (!slot->batch || status == GDA_PENDING)
            continue;
        agent_batch_end(slot->batch,
                        status == GDA_OK ? agent_mapped_status(slot->batch->peer) : status);
        slot->batch = NULL;
    }
    return running;
}

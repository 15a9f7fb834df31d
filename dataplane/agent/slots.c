/* Runs the kernels that copy lists, one in each of the GPU's slots. */
#include <sys/param.h>

#include "dataplane/agent/agent.h"
#include "devkernels/launch/kernels.h"

#define WARPS (GDA_GPU_LANES / 32)
/* These fill the bus to host memory, and leave the other SMs to the program. */
#define BLOCKS_FOR_HOST 16U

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

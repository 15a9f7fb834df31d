/* Registrations. A peer learns of new ones when it asks, and is told when one is withdrawn. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/agent/agent.h"

struct agent_region *agent_region_at(const struct gda_ranges *ranges, uint64_t address,
                                     uint64_t bytes)
{
    return address + bytes < address ? NULL : gda_ranges_find(ranges, (void *)address, bytes);
}

void agent_region_free(gda_agent *agent, struct agent_region *region)
{
    if (region->mapping)
        agent->device.backend->unmap(&region->handle, region->mapping);
    if (region->pinned)
        gda_region_unref(region->pinned);
    agent_nics_deregister(region->with_nics);
    free(region);
}

/* Checks the memory, and has the agent serve its GPU. `*outer` is for leaving that. */
static gda_status enter_gpu(gda_agent *agent, struct agent_region *region, int *outer)
{
    struct agent_record *record = &region->record;
    struct gda_allocation allocation = {(char *)record->address, 0, 0};
    gda_gpu_info info = {.struct_size = sizeof info};

    if (!agent->gpu)
        GDA_TRY(gda_gpu_query(record->gpu, &info));
    const struct gda_backend *backend = gda_gpu_backend();
    GDA_TRY(agent->gpu ? agent_gpu_enter(agent, record->gpu, outer)
                       : backend->enter(record->gpu, outer));
    while ((uintptr_t)allocation.base + allocation.bytes < record->address + record->bytes)
        if (backend->identify(allocation.base + allocation.bytes, &allocation) != GDA_OK)
            return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p are not all memory of GPU %d",
                            (size_t)record->bytes, (void *)record->address, record->gpu);
    GDA_TRY(agent_gpu_enter(agent, record->gpu, &(int){0}));
    memcpy(record->bus_id, agent->device.info.bus_id, sizeof record->bus_id);
    region->view = (char *)record->address;
    return GDA_OK;
}

static gda_status add(gda_agent *agent, struct agent_region *region)
{
    const struct agent_record *record = &region->record;

    for (size_t i = 0; i < agent->by_address.count; i++) {
        const struct gda_range_entry *other = &agent->by_address.sorted[i];
        if (other->start < record->address + record->bytes && record->address < other->end)
            return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p overlap the registration at %p",
                            (size_t)record->bytes, (void *)record->address, (void *)other->start);
    }
    GDA_TRY(gda_ranges_add(&agent->by_address, (void *)record->address, record->bytes, region));
    region->serial = ++agent->serial;
    return GDA_OK;
}

gda_status gda_agent_register(gda_agent *agent, void *base, size_t bytes, int gpu, unsigned access)
{
    int outer = -1;

    if (!agent || !base || (uintptr_t)base + bytes <= (uintptr_t)base || gpu < -1 ||
        access > (GDA_PEERS_READ | GDA_PEERS_WRITE))
        return gda_fail(GDA_ERR_INVALID, "gda_agent_register: agent or base is NULL, bytes is 0 or "
                                         "too large, gpu is below -1, or access is unknown");
    struct agent_region *region = calloc(1, sizeof *region);
    if (!region)
        return gda_out_of_memory();
    region->record = (struct agent_record){(uintptr_t)base, bytes, gpu, .access = access};

    pthread_mutex_lock(&agent->registering);
    gda_status status = gpu < 0 ? GDA_OK : enter_gpu(agent, region, &outer);
    if (status == GDA_OK)
        status = agent_nics_register(agent, region);
    if (outer >= 0)
        gda_gpu_backend()->leave(outer);
    pthread_mutex_unlock(&agent->registering);

    pthread_mutex_lock(&agent->lock);
    if (status == GDA_OK)
        status = add(agent, region);
    pthread_mutex_unlock(&agent->lock);
    if (status != GDA_OK)
        agent_region_free(agent, region);
    return status;
}

void agent_list_regions(struct agent_peer *peer, uint64_t with_handle)
{
    gda_agent *agent = peer->agent;

    for (size_t i = 0; i < agent->by_address.count; i++) {
        const struct agent_region *region = agent->by_address.sorted[i].item;
        const struct agent_record *record = &region->record;
        /* One that is new to the peer has only the address of the one that it means. */
        if (region->serial > peer->told)
            agent_send(peer->streams, (struct agent_header){AGENT_REGION, .length = sizeof *record},
                       record);
        else if (record->address == with_handle && record->gpu >= 0 && peer->mapped)
            agent_mapped_export(peer, region);
    }
    peer->told = agent->serial;
    agent_send(peer->streams, (struct agent_header){.kind = AGENT_LISTED}, NULL);
}

void agent_answer_withdrawals(struct agent_peer *peer)
{
    const struct agent_batch *oldest = TAILQ_FIRST(&peer->batches);

    for (struct agent_region *next, *region = TAILQ_FIRST(&peer->withdrawn);
         region && (!oldest || oldest->serial > region->serial); region = next) {
        next = TAILQ_NEXT(region, link);
        TAILQ_REMOVE(&peer->withdrawn, region, link);
        agent_region_free(peer->agent, region);
        agent_send(peer->streams, (struct agent_header){.kind = AGENT_WITHDRAWN}, NULL);
    }
}

/* Over sockets this agent makes every access itself, so only its own batches count. */
static bool may_touch(const struct agent_peer *peer, const struct agent_region *region)
{
    const struct agent_record *record = &region->record;

    AGENT_EACH (const struct agent_batch, batch, &peer->batches, link)
        if (batch->serial < region->serial && batch->extent.low < record->address + record->bytes &&
            record->address < batch->extent.high)
            return true;
    return peer->withdrawals && (peer->mapped || peer->queues);
}

static void withdraw(gda_agent *agent, struct agent_region *region)
{
    uint64_t deadline = gda_deadline(agent->boot.timeout);

    gda_ranges_remove(&agent->by_address, region);
    AGENT_EACH (struct agent_peer, peer, &agent->peers, link) {
        if (peer->told < region->serial)
            continue;
        peer->withdrawals++;
        agent_send(peer->streams,
                   (struct agent_header){AGENT_WITHDRAW, .id = region->record.address}, NULL);
    }
    region->serial = agent_forget_checks(agent);
    agent->withdraws = true;
    agent_wake(agent);
    for (bool late = false, touched = true; touched;) {
        touched = false;
        AGENT_EACH (struct agent_peer, peer, &agent->peers, link) {
            if (peer->state == AGENT_JOINING || !may_touch(peer, region))
                continue;
            touched = true;
            if (late)
                agent_peer_fail(peer, gda_fail(GDA_ERR_TIMEOUT,
                                               "it did not let go of withdrawn memory in time"));
        }
        if (touched)
            late |= !gda_cond_wait(&agent->changed, &agent->lock, late ? GDA_FOREVER : deadline);
    }
    agent->withdraws = false;
}

gda_status gda_agent_deregister(gda_agent *agent, void *base)
{
    if (!agent)
        return gda_fail(GDA_ERR_INVALID, "gda_agent_deregister: agent is NULL");
    pthread_mutex_lock(&agent->withdrawing);
    pthread_mutex_lock(&agent->lock);
    struct agent_region *region = agent_region_at(&agent->by_address, (uintptr_t)base, 1);
    bool known = region && region->record.address == (uintptr_t)base;
    if (known)
        withdraw(agent, region);
    pthread_mutex_unlock(&agent->lock);
    pthread_mutex_unlock(&agent->withdrawing);
    if (!known)
        return gda_fail(GDA_ERR_INVALID, "no registration starts at %p", base);
    pthread_mutex_lock(&agent->registering); /* it may be being pinned */
    agent_region_free(agent, region);
    pthread_mutex_unlock(&agent->registering);
    return GDA_OK;
}

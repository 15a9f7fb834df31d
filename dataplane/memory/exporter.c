/* The thread that has the team map and unmap this rank's registered buffers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"
#include "dataplane/memory/allocations.h"
#include "dataplane/memory/buffers.h"

static gda_status identify(const struct gda_device *device, const char *pointer,
                           struct gda_allocation *allocation)
{
    return device->gpu < 0 ? gda_host_identify(pointer, allocation)
                           : device->backend->identify(pointer, allocation);
}

gda_status gda_backing_identify(const struct gda_device *device, const char *base, size_t bytes,
                                struct gda_backing *backing)
{
    for (const char *at = base; at < base + bytes;) {
        struct gda_allocation *more =
            realloc(backing->allocations, (backing->count + 1) * sizeof *more);
        if (!more)
            return gda_out_of_memory();
        backing->allocations = more;
        struct gda_allocation *next = more + backing->count;
        GDA_TRY(identify(device, at, next));
        backing->count++;
        at = next->base + next->bytes;
    }
    return GDA_OK;
}

gda_status gda_backing_read(const struct gda_buffers *buffers, const char *base, size_t bytes,
                            struct gda_backing *backing)
{
    *backing = (struct gda_backing){0};
    if (buffers->device->gpu < 0 && !buffers->other_processes)
        return GDA_OK;
    GDA_TRY(gda_backing_identify(buffers->device, base, bytes, backing));
    if (buffers->device->gpu < 0 && backing->count > 1)
        return gda_fail(GDA_ERR_UNSUPPORTED, "it spans several allocations of host memory");
    return GDA_OK;
}

bool gda_backing_holds(const struct gda_buffers *buffers, const struct gda_backing *backing,
                       const char *start, size_t bytes)
{
    for (size_t i = 0; i < backing->count && backing->allocations[i].base < start + bytes; i++) {
        const struct gda_allocation *known = &backing->allocations[i];
        struct gda_allocation now;
        if (known->base + known->bytes > start &&
            (identify(buffers->device, known->base, &now) != GDA_OK || now.id != known->id))
            return false;
    }
    return true;
}

static bool in_this_process(const struct gda_bootstrap *boot, int member)
{
    return gda_same_process(&boot->peer_info[boot->team[member]], &boot->peer_info[boot->rank]);
}

static gda_status share_in_process(const struct gda_device *device, int peer_gpu,
                                   const struct gda_block *block)
{
    int outer = -1;

    if (peer_gpu == device->gpu)
        return GDA_OK;
    GDA_TRY(device->backend->enter(peer_gpu, &outer));
    gda_status status = device->backend->enable_peer_access(device->gpu, block);
    device->backend->leave(outer);
    return status;
}

static gda_status share_with_process(gda_buffer *buffer, int member, const struct gda_block *block)
{
    const struct gda_backend *backend = buffer->buffers->device->backend;
    const struct gda_importer *importer = &buffer->buffers->importer;
    struct gda_import_request request = {.serial = buffer->serial, .action = GDA_IMPORT_MAP};
    uint64_t mapping = 0;

    GDA_TRY(backend->export_block(block, &request.handle));
    buffer->asked = member + 1;
    GDA_TRY(gda_importer_ask(importer, member, &request, -1, &mapping));
    buffer->host_views[member] =
        mapping + request.handle.skip + (uint64_t)(buffer->base - block->base);
    request.action = GDA_IMPORT_PIECE;
    for (uint32_t i = 0; i < request.handle.pieces; i++) {
        int fd = -1;
        request.piece.offset += request.piece.bytes;
        GDA_TRY(backend->export_piece(block, &request.handle, &request.piece, &fd));
        gda_status status = gda_importer_ask(importer, member, &request, fd, NULL);
        gda_close(&fd);
        GDA_TRY(status);
    }
    return GDA_OK;
}

static gda_status share(gda_buffer *buffer, int member, const struct gda_block *block)
{
    const struct gda_bootstrap *boot = buffer->buffers->boot;
    const struct gda_peer_info *peer = &boot->peer_info[boot->team[member]];

    buffer->host_views[member] = (uintptr_t)buffer->base;
    gda_status status = in_this_process(boot, member)
                            ? share_in_process(buffer->buffers->device, peer->device, block)
                            : share_with_process(buffer, member, block);
    return status == GDA_OK
               ? status
               : gda_fail(status, "rank %d cannot map it: %s", peer->rank, gda_last_error());
}

static gda_status map(gda_buffer *buffer)
{
    const struct gda_buffers *buffers = buffer->buffers;
    const struct gda_device *device = buffers->device;
    struct gda_block block = {buffer->base, buffer->bytes, -1};
    size_t members = (size_t)buffers->boot->members;
    gda_status status = GDA_OK;

    if (device->gpu < 0 && buffers->other_processes)
        status = gda_host_block_of(buffer->base, &block);
    for (size_t member = 0; status == GDA_OK && member < members; member++)
        status = share(buffer, (int)member, &block);
    gda_close(&block.fd);
    GDA_TRY(status);
    /* A copy has ended when it returns, so a kernel that acquires the serial sees the views. */
    GDA_TRY(device->backend->copy(buffer->views, buffer->host_views, 8 * members));
    buffer->published = true;
    return device->backend->copy(buffer->views - 1, &buffer->serial, sizeof buffer->serial);
}

/* Peers use a buffer only while the kernel of this rank that named it runs. */
static gda_status end_uses(const gda_buffer *buffer)
{
    const struct gda_device *device = buffer->buffers->device;

    if (device->queue)
        GDA_TRY(device->backend->queue_drain(device->queue));
    /* A kernel that failed has not waited for the peers', so they keep their mappings. */
    return gda_fault_status(buffer->buffers->control);
}

static gda_status unmap(gda_buffer *buffer)
{
    const struct gda_buffers *buffers = buffer->buffers;
    struct gda_import_request request = {.serial = buffer->serial, .action = GDA_IMPORT_UNMAP};
    gda_status status = GDA_OK;

    for (int member = 0; member < buffer->asked; member++) {
        if (in_this_process(buffers->boot, member))
            continue;
        gda_status answer = gda_importer_ask(&buffers->importer, member, &request, -1, NULL);
        if (answer != GDA_OK && answer != GDA_ERR_UNREACHABLE)
            status = gda_fail(answer, "rank %d still maps it: %s", buffers->boot->team[member],
                              gda_last_error());
    }
    if (status == GDA_OK)
        buffer->asked = 0;
    return status;
}

/* Undoes a mapping, or a part of one. Releases the lock meanwhile. */
static gda_status withdraw(gda_buffer *buffer)
{
    struct gda_buffers *buffers = buffer->buffers;
    uint64_t none = 0;

    /* This comes first, since a capture may be given the buffer at any time. */
    pthread_mutex_unlock(&buffers->lock);
    gda_status status = buffers->device->backend->copy(buffer->views - 1, &none, sizeof none);
    pthread_mutex_lock(&buffers->lock);
    /* A call that has been given the buffer is not in the device's queue yet. */
    uint64_t launches = buffers->launches;
    while (launches % 2 && buffers->launches == launches)
        pthread_cond_wait(&buffers->changed, &buffers->lock);
    bool launched = buffer->launched;
    pthread_mutex_unlock(&buffers->lock);
    if (status == GDA_OK && launched)
        status = end_uses(buffer);
    if (status == GDA_OK)
        status = unmap(buffer);
    buffer->published = status != GDA_OK;
    pthread_mutex_lock(&buffers->lock);
    return status;
}

/* The allocations are read before they are shared, so one that changes in between looks stale. */
static void publish(gda_buffer *buffer)
{
    struct gda_buffers *buffers = buffer->buffers;
    char why[GDA_ERROR_TEXT];

    free(buffer->backing.allocations);
    gda_status status = gda_backing_read(buffers, buffer->base, buffer->bytes, &buffer->backing);
    if (status != GDA_OK) {
        gda_buffer_stage(buffer, status, GDA_BUFFER_ABSENT);
        return;
    }
    pthread_mutex_unlock(&buffers->lock);
    status = map(buffer);
    snprintf(why, sizeof why, "%s", gda_last_error());
    if (status != GDA_OK)
        unmap(buffer);
    pthread_mutex_lock(&buffers->lock);
    if (buffer->queued)
        return;
    if (status == GDA_OK) {
        buffer->state = GDA_BUFFER_MAPPED;
    } else {
        bool same = gda_backing_holds(buffers, &buffer->backing, buffer->base, buffer->bytes);
        gda_buffer_stage(buffer, gda_fail(status, "%s", why),
                         same ? GDA_BUFFER_STAGED : GDA_BUFFER_ABSENT);
    }
}

static void update(gda_buffer *buffer)
{
    gda_status status = buffer->published || buffer->asked ? withdraw(buffer) : GDA_OK;

    if (buffer->queued)
        return;
    if (status != GDA_OK)
        gda_buffer_stage(buffer, status, GDA_BUFFER_STAGED);
    if (!buffer->users) {
        buffer->failure = status;
        buffer->state = GDA_BUFFER_ENDED;
        if (!buffer->awaited)
            gda_buffer_free(buffer);
    } else if (status == GDA_OK) {
        publish(buffer);
    }
}

static void *export_buffers(void *argument)
{
    struct gda_buffers *buffers = argument;

    buffers->device->backend->bind_thread(buffers->device->gpu);
    pthread_mutex_lock(&buffers->lock);
    while (!buffers->stopping) {
        gda_buffer *buffer = TAILQ_FIRST(&buffers->queue);
        if (!buffer) {
            pthread_cond_wait(&buffers->changed, &buffers->lock);
            continue;
        }
        TAILQ_REMOVE(&buffers->queue, buffer, in_queue);
        buffer->queued = false;
        buffers->busy = true;
        update(buffer);
        buffers->busy = false;
        pthread_cond_broadcast(&buffers->changed);
    }
    pthread_mutex_unlock(&buffers->lock);
    return NULL;
}

gda_status gda_exporter_start(struct gda_buffers *buffers)
{
    if (!buffers->exporting)
        GDA_TRY(gda_thread_start(export_buffers, buffers, &buffers->exporter));
    buffers->exporting = true;
    return GDA_OK;
}

void gda_exporter_queue(gda_buffer *buffer)
{
    if (!buffer->queued)
        TAILQ_INSERT_TAIL(&buffer->buffers->queue, buffer, in_queue);
    buffer->queued = true;
    buffer->state = GDA_BUFFER_QUEUED;
    pthread_cond_broadcast(&buffer->buffers->changed);
}

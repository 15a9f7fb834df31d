/* Registers and deregisters buffers, and finds the one that a call uses. */
#include "dataplane/memory/buffers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/thread.h"

#define TABLE_BYTES ((size_t)256 << 10)
/* A smaller buffer gains little from having no copy. */
#define CAPTURE_BYTES ((size_t)64 << 10)
/* A peer that is closing an IPC handle may be waiting for its kernels, and those for this rank. */
#define UNMAP_TIMEOUT (10 * GDA_SECOND)

/* Guards gda_buffer.buffers against graphs, which may outlive the communicator. Taken first. */
static pthread_mutex_t graphs_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t slot_words(const struct gda_buffers *buffers)
{
    return 1 + (size_t)buffers->boot->members;
}

gda_status gda_buffers_open(struct gda_buffers *buffers)
{
    const struct gda_bootstrap *boot = buffers->boot;

    pthread_mutex_init(&buffers->lock, NULL);
    gda_cond_init(&buffers->changed);
    TAILQ_INIT(&buffers->queue);
    buffers->open = true;
    if (boot->members == 1)
        return GDA_OK;
    for (int member = 0; member < boot->members; member++)
        buffers->other_processes |=
            !gda_same_process(&boot->peer_info[boot->team[member]], &boot->peer_info[boot->rank]);
    /* Made now, since a graph capture allows no allocation. */
    GDA_TRY(gda_upload(buffers->device, NULL, TABLE_BYTES, &buffers->table));
    buffers->slots = (unsigned)(TABLE_BYTES / 8 / slot_words(buffers));
    buffers->taken = calloc(buffers->slots, sizeof *buffers->taken);
    return buffers->taken ? GDA_OK : gda_out_of_memory();
}

void gda_buffer_stage(gda_buffer *buffer, gda_status failure, enum gda_buffer_state state)
{
    if (strcmp(buffer->why, gda_last_error()) != 0)
        gda_log(buffer->buffers->boot, "the %zu bytes registered at %p are staged: %s",
                buffer->bytes, (void *)buffer->base, gda_last_error());
    snprintf(buffer->why, sizeof buffer->why, "%s", gda_last_error());
    buffer->failure = failure;
    buffer->state = state;
}

static gda_status start_sharing(gda_buffer *buffer)
{
    struct gda_buffers *buffers = buffer->buffers;
    bool *free_slot = memchr(buffers->taken, false, buffers->slots);

    if (!free_slot)
        return gda_fail(GDA_ERR_NO_MEMORY, "a team of %d maps at most %u buffers of each member",
                        buffers->boot->members, buffers->slots);
    GDA_TRY(gda_exporter_start(buffers));
    *free_slot = true;
    buffer->views = (uint64_t *)buffers->table.base +
                    (size_t)(free_slot - buffers->taken) * slot_words(buffers) + 1;
    gda_exporter_queue(buffer);
    return GDA_OK;
}

/* With the lock held. `shareable` is the failure, if any, that gda_last_error() explains. */
static gda_status add(struct gda_buffers *buffers, struct gda_ranges *index, struct gda_block range,
                      gda_status shareable, gda_buffer **added)
{
    gda_buffer *buffer = malloc(sizeof *buffer);

    if (!buffer)
        return gda_out_of_memory();
    *buffer = (gda_buffer){buffers,         range.base, range.bytes,
                           ++buffers->made, .users = 1, .state = GDA_BUFFER_MAPPED};
    buffer->in_graphs = index == &buffers->captured && buffers->other_processes;
    if (buffers->boot->members > 1 && range.bytes) {
        if (buffers->boot->stages_on_host)
            shareable = gda_fail(GDA_ERR_UNSUPPORTED, "the team's GPUs have no peer access");
        if (shareable == GDA_OK)
            shareable = gda_ranges_add(index, range.base, range.bytes, buffer);
        if (shareable == GDA_OK)
            shareable = start_sharing(buffer);
        if (shareable != GDA_OK)
            gda_buffer_stage(buffer, shareable, GDA_BUFFER_STAGED);
    }
    LIST_INSERT_HEAD(&buffers->all, buffer, entry);
    *added = buffer;
    return GDA_OK;
}

void gda_buffer_free(gda_buffer *buffer)
{
    struct gda_buffers *buffers = buffer->buffers;

    if (buffers && buffer->views && !buffer->published)
        buffers->taken[(size_t)(buffer->views - (uint64_t *)buffers->table.base) /
                       slot_words(buffers)] = false;
    if (buffers)
        LIST_REMOVE(buffer, entry);
    free(buffer->backing.allocations);
    free(buffer);
}

/* With the lock held, once the buffer has no users. Unless it is awaited, it will be freed. */
static void retire(gda_buffer *buffer)
{
    gda_ranges_remove(&buffer->buffers->registered, buffer);
    gda_ranges_remove(&buffer->buffers->captured, buffer);
    if (buffer->views) {
        gda_exporter_queue(buffer);
    } else if (buffer->awaited) {
        buffer->state = GDA_BUFFER_ENDED;
        buffer->failure = GDA_OK;
    } else {
        gda_buffer_free(buffer);
    }
}

/* Sets `*shareable` to why the team cannot map memory that calls may use all the same. */
static gda_status check_range(const struct gda_buffers *buffers, const char *base, size_t bytes,
                              gda_status *shareable)
{
    const struct gda_backend *backend = buffers->device->backend;
    struct gda_backing backing;

    GDA_TRY(backend->check(base, bytes, GDA_AS_BUFFER));
    if (backend->check(base, 1, GDA_AS_REGISTERED) != GDA_OK) {
        *shareable = gda_fail(GDA_ERR_UNSUPPORTED, "it is not in the GPU's own memory");
        return GDA_OK;
    }
    GDA_TRY(backend->check(base, bytes, GDA_AS_REGISTERED));
    *shareable = gda_backing_read(buffers, base, bytes, &backing);
    free(backing.allocations);
    return GDA_OK;
}

gda_status gda_buffers_register(struct gda_buffers *buffers, char *base, size_t bytes,
                                gda_buffer **buffer)
{
    const struct gda_device *device = buffers->device;
    gda_status shareable = GDA_OK;
    int outer;

    if ((!base && bytes) || bytes > UINTPTR_MAX - (uintptr_t)base)
        return gda_fail(GDA_ERR_INVALID, "cannot register %zu bytes at %p", bytes, (void *)base);
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = bytes ? check_range(buffers, base, bytes, &shareable) : GDA_OK;
    device->backend->leave(outer);
    GDA_TRY(status);
    pthread_mutex_lock(&buffers->lock);
    status =
        add(buffers, &buffers->registered, (struct gda_block){base, bytes, -1}, shareable, buffer);
    pthread_mutex_unlock(&buffers->lock);
    return status;
}

gda_status gda_buffer_status(gda_buffer *buffer)
{
    gda_status status = GDA_PENDING;

    if (!buffer)
        return gda_fail(GDA_ERR_INVALID, "gda_buffer_status: buffer is NULL");
    pthread_mutex_lock(&buffer->buffers->lock);
    if (buffer->state == GDA_BUFFER_MAPPED)
        status = GDA_OK;
    else if (buffer->state == GDA_BUFFER_STAGED || buffer->state == GDA_BUFFER_ABSENT)
        status = gda_fail(buffer->failure, "calls on the %zu bytes at %p are staged: %s",
                          buffer->bytes, (void *)buffer->base, buffer->why);
    pthread_mutex_unlock(&buffer->buffers->lock);
    return status;
}

gda_status gda_buffers_deregister(gda_buffer *buffer)
{
    struct gda_buffers *buffers = buffer->buffers;
    uint64_t deadline = gda_deadline(UNMAP_TIMEOUT);
    gda_status status = GDA_OK;

    pthread_mutex_lock(&buffers->lock);
    buffer->users = 0;
    buffer->awaited = true;
    retire(buffer);
    while (buffer->state != GDA_BUFFER_ENDED &&
           gda_cond_wait(&buffers->changed, &buffers->lock, deadline))
        continue;
    buffer->awaited = false;
    if (buffer->state != GDA_BUFFER_ENDED) {
        status = gda_fail(GDA_ERR_TIMEOUT,
                          "peers still map the memory at %p, and will unmap it once their kernels "
                          "and this rank's have ended",
                          (void *)buffer->base);
    } else {
        if (buffer->failure != GDA_OK)
            status = gda_fail(buffer->failure, "peers may still map the memory at %p: %s",
                              (void *)buffer->base, buffer->why);
        gda_buffer_free(buffer);
    }
    pthread_mutex_unlock(&buffers->lock);
    return status;
}

/* The GPU's runtime calls this once a graph has gone, on a thread that may not call it back. */
static void drop_graph_user(void *argument)
{
    gda_buffer *buffer = argument;

    pthread_mutex_lock(&graphs_lock);
    struct gda_buffers *buffers = buffer->buffers;
    if (buffers) {
        pthread_mutex_lock(&buffers->lock);
        if (--buffer->users == 0)
            retire(buffer);
        pthread_mutex_unlock(&buffers->lock);
    } else if (--buffer->users == 0) {
        gda_buffer_free(buffer);
    }
    pthread_mutex_unlock(&graphs_lock);
}

void gda_buffers_begin_call(struct gda_buffers *buffers, void *stream)
{
    buffers->call = (struct gda_buffers_call){.open = true, .stream = stream};
}

void gda_buffers_end_call(struct gda_buffers *buffers)
{
    buffers->call.open = false;
    if (!buffers->call.found)
        return;
    pthread_mutex_lock(&buffers->lock);
    buffers->launches++;
    if (buffers->busy || buffers->launch_awaited)
        pthread_cond_broadcast(&buffers->changed);
    buffers->launch_awaited = false;
    pthread_mutex_unlock(&buffers->lock);
}

void gda_buffers_await_launches(struct gda_buffers *buffers)
{
    pthread_mutex_lock(&buffers->lock);
    for (uint64_t launches = buffers->launches; launches % 2 && launches == buffers->launches;) {
        buffers->launch_awaited = true;
        pthread_cond_wait(&buffers->changed, &buffers->lock);
    }
    pthread_mutex_unlock(&buffers->lock);
}

/* The graph into which the call is being captured, or NULL. */
static void *graph_of_call(struct gda_buffers *buffers)
{
    const struct gda_device *device = buffers->device;

    if (!buffers->call.asked && device->queue)
        buffers->call.graph = device->backend->queue_capture(device->queue, buffers->call.stream);
    buffers->call.asked = true;
    return buffers->call.graph;
}

bool gda_buffers_hold_call(struct gda_buffers *buffers)
{
    if (!buffers->call.open || graph_of_call(buffers))
        return false;
    pthread_mutex_lock(&buffers->lock);
    buffers->launches |= 1;
    buffers->call.found = true;
    pthread_mutex_unlock(&buffers->lock);
    return true;
}

bool gda_buffers_graph_allocates(struct gda_buffers *buffers, const char *start, size_t bytes)
{
    const struct gda_backend *backend = buffers->device->backend;
    void *graph = buffers->call.open && backend->graph_allocates ? graph_of_call(buffers) : NULL;

    return graph && backend->graph_allocates(graph, start, bytes);
}

/* With the lock held. */
static bool use(gda_buffer *buffer, const char *start, size_t bytes, struct gda_mapping *mapping)
{
    struct gda_buffers *buffers = buffer->buffers;
    bool holds = gda_backing_holds(buffers, &buffer->backing, start, bytes);
    bool in_graph = buffers->call.graph != NULL;

    if (buffer->state == GDA_BUFFER_ABSENT || (buffer->state == GDA_BUFFER_MAPPED && !holds)) {
        gda_exporter_queue(buffer);
        return false;
    }
    /* A graph checks the serial when it runs, so it can be given views that are yet to come. */
    if (buffer->state != GDA_BUFFER_MAPPED &&
        !(buffer->state == GDA_BUFFER_QUEUED && in_graph && holds))
        return false;
    buffers->launches |= 1;
    buffers->call.found = buffer->launched = true;
    *mapping = (struct gda_mapping){
        {buffer->views, (uint64_t)(start - buffer->base), in_graph ? buffer->serial : 0},
        in_graph ? NULL : buffer->host_views,
        buffers->device->gpu >= 0};
    return true;
}

/* No call runs when a graph is replayed, so none would notice that its memory has been replaced.
 * Only virtual memory can be, and peers at the same addresses on the same GPU then see the new
 * memory too. An IPC handle must be closed before its memory is freed, which nothing announces. */
static bool may_capture(const struct gda_buffers *buffers, const char *start)
{
    const struct gda_bootstrap *boot = buffers->boot;
    bool remappable = buffers->device->backend->is_remappable(start), one_gpu = true;

    if (remappable && boot->options.graph_register == GDA_GRAPH_REGISTER_ON)
        return true;
    for (int member = 0; member < boot->members; member++)
        one_gpu &= boot->peer_info[boot->team[member]].device == buffers->device->gpu;
    return !buffers->other_processes && (one_gpu || !remappable);
}

/* With the lock held. A captured buffer that lost its memory, or got no slot, is not tried again.
 */
static bool still_serves(const gda_buffer *buffer, const char *start, size_t bytes)
{
    return buffer->state != GDA_BUFFER_ABSENT && buffer->views &&
           gda_backing_holds(buffer->buffers, &buffer->backing, start, bytes);
}

/* With the lock held, for a buffer that serves no longer. */
static void forget_captured(struct gda_buffers *buffers, gda_buffer *buffer)
{
    gda_ranges_remove(&buffers->captured, buffer);
    if (!buffer->in_graphs) {
        buffer->users = 0;
        retire(buffer);
    }
}

/* With the lock held. Captures leave half of the table to the program's own registrations. */
static bool make_room_to_capture(struct gda_buffers *buffers)
{
    if (buffers->captured.count < buffers->slots / 2)
        return true;
    for (size_t i = buffers->captured.count; i--;) {
        gda_buffer *buffer = buffers->captured.sorted[i].item;
        if (!still_serves(buffer, buffer->base, buffer->bytes))
            forget_captured(buffers, buffer);
    }
    return buffers->captured.count < buffers->slots / 2;
}

/* With the lock held. Registers whole allocations, so that a graph's calls share them. Returns a
 * buffer, with a new user if it ends with its graphs, or NULL. */
static gda_buffer *register_for_graph(struct gda_buffers *buffers, const char *start, size_t bytes)
{
    gda_buffer *buffer = gda_ranges_find(&buffers->captured, start, bytes);
    struct gda_backing backing = {0};

    if (buffer && still_serves(buffer, start, bytes)) {
        buffer->users += buffer->in_graphs;
        return buffer;
    }
    if (buffer)
        forget_captured(buffers, buffer);
    buffer = NULL;
    if (make_room_to_capture(buffers) &&
        buffers->device->backend->check(start, bytes, GDA_AS_REGISTERED) == GDA_OK &&
        gda_backing_read(buffers, start, bytes, &backing) == GDA_OK && backing.count) {
        const struct gda_allocation *first = backing.allocations, *last = first + backing.count - 1;
        struct gda_block range = {first->base, (size_t)(last->base - first->base) + last->bytes,
                                  -1};
        add(buffers, &buffers->captured, range, GDA_OK, &buffer);
    }
    free(backing.allocations);
    return buffer;
}

static bool find_for_graph(struct gda_buffers *buffers, const char *start, size_t bytes,
                           struct gda_mapping *mapping)
{
    if (bytes < CAPTURE_BYTES || buffers->boot->options.graph_register == GDA_GRAPH_REGISTER_OFF ||
        buffers->boot->stages_on_host || !graph_of_call(buffers) || !may_capture(buffers, start))
        return false;
    pthread_mutex_lock(&buffers->lock);
    gda_buffer *buffer = register_for_graph(buffers, start, bytes);
    pthread_mutex_unlock(&buffers->lock);
    /* Tying a buffer to a graph slows each of its launches, so that is only for the mappings of
     * other processes, which keep the memory allocated. */
    if (!buffer || (buffer->in_graphs && buffers->device->backend->graph_on_free(
                                             buffers->call.graph, drop_graph_user, buffer)))
        return false;
    pthread_mutex_lock(&buffers->lock);
    bool found = use(buffer, start, bytes, mapping);
    pthread_mutex_unlock(&buffers->lock);
    return found;
}

bool gda_buffers_find(struct gda_buffers *buffers, const char *start, size_t bytes,
                      struct gda_mapping *mapping)
{
    if (!buffers->call.open || !buffers->slots)
        return false;
    pthread_mutex_lock(&buffers->lock);
    gda_buffer *buffer = gda_ranges_find(&buffers->registered, start, bytes);
    if (buffer)
        graph_of_call(buffers);
    bool found = buffer && use(buffer, start, bytes, mapping);
    pthread_mutex_unlock(&buffers->lock);
    return buffer ? found : find_for_graph(buffers, start, bytes, mapping);
}

/* Peers that go on without this rank should not keep its memory. */
static void end_sharing(struct gda_buffers *buffers)
{
    uint64_t deadline = gda_deadline(UNMAP_TIMEOUT);

    pthread_mutex_lock(&buffers->lock);
    for (gda_buffer *next, *buffer = LIST_FIRST(&buffers->all); buffer; buffer = next) {
        next = LIST_NEXT(buffer, entry);
        if (buffer->in_graphs || !buffer->users)
            continue;
        buffer->users = 0;
        retire(buffer);
    }
    while ((!TAILQ_EMPTY(&buffers->queue) || buffers->busy) &&
           gda_cond_wait(&buffers->changed, &buffers->lock, deadline))
        continue;
    buffers->stopping = true;
    pthread_cond_broadcast(&buffers->changed);
    pthread_mutex_unlock(&buffers->lock);
    gda_importer_stop(&buffers->importer);
    if (buffers->exporting)
        pthread_join(buffers->exporter, NULL);
}

void gda_buffers_close(struct gda_buffers *buffers)
{
    if (!buffers->open)
        return;
    end_sharing(buffers);
    gda_importer_close(&buffers->importer);
    pthread_mutex_lock(&graphs_lock);
    for (gda_buffer *next, *buffer = LIST_FIRST(&buffers->all); buffer; buffer = next) {
        next = LIST_NEXT(buffer, entry);
        buffer->buffers = NULL;
        if (!buffer->users || !buffer->in_graphs)
            gda_buffer_free(buffer);
    }
    pthread_mutex_unlock(&graphs_lock);
    free(buffers->captured.sorted);
    free(buffers->taken);
    gda_device_free(buffers->device, &buffers->table);
    pthread_cond_destroy(&buffers->changed);
    pthread_mutex_destroy(&buffers->lock);
    buffers->open = false;
}

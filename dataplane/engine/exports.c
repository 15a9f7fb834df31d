/* Gives registered buffers to the network, and tells peers of them. */
#include "dataplane/engine/exports.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/thread.h"

/* A window has keys of every peer, so a large job has fewer. */
#define KEY_BYTES ((size_t)1 << 20)
#define FEWEST 4U
#define MOST 64U

struct announcement {
    uint64_t serial, bytes; /* an answer has no bytes */
    uint32_t index;
    struct gda_key keys[GDA_MAX_NICS];
};

/* At most one transport has keys. */
static const struct gda_open_transport *with_keys(const struct gda_net *net)
{
    GDA_EACH_TRANSPORT (each, net)
        if (each->transport->set_own_part)
            return each;
    return NULL;
}

gda_status gda_exports_open(struct gda_engine *engine, const struct gda_buffers *buffers)
{
    struct gda_net *net = engine->net;
    const struct gda_open_transport *keyed = with_keys(net);
    size_t ranks = (size_t)net->boot->size;
    size_t count = MIN(MAX(KEY_BYTES / sizeof engine->exports->all->keys / ranks, FEWEST), MOST);

    /* That path reaches only what it has mapped. */
    if (net->boot->options.paths & GDA_PATH_COPY || !engine->open)
        return GDA_OK;
    struct gda_exports *exports = calloc(1, sizeof *exports + count * sizeof *exports->all);
    if (!exports)
        return gda_out_of_memory();
    exports->buffers = buffers;
    pthread_mutex_init(&exports->changing, NULL);
    engine->exports = exports;
    size_t bytes = ranks * (sizeof(struct gda_extent) + 2 * sizeof *exports->all->told);
    exports->tables = gda_sparse_alloc(count, bytes);
    if (!exports->tables)
        return gda_out_of_memory();

    gda_window *windows[MOST];
    while (exports->count < count) {
        struct gda_export *export = &exports->all[exports->count];
        gda_window *window = windows[exports->count++] = &export->window;
        window->on_gpu = net->device->gpu >= 0;
        window->handle.number = (uint16_t)(GDA_MAX_WINDOWS - exports->count);
        window->extents = (struct gda_extent *)(exports->tables + (exports->count - 1) * bytes);
        export->told = (uint64_t *)(window->extents + ranks);
        export->known = export->told + ranks;
        /* Pairs with the acquire in gda_window_numbered. */
        __atomic_store_n(&net->windows->numbered[window->handle.number], window, __ATOMIC_RELEASE);
    }
    return keyed ? keyed->transport->add_empty_windows(keyed->state, windows, exports->count)
                 : GDA_OK;
}

/* While no peer is offered it. An empty part cannot fail. */
static gda_status set_own_part(struct gda_net *net, struct gda_export *export, char *base,
                               size_t bytes)
{
    const struct gda_open_transport *keyed = with_keys(net);
    gda_window *window = &export->window;

    if (keyed && window->registration)
        GDA_TRY(keyed->transport->set_own_part(keyed->state, window, base, bytes, export->keys));
    gda_net_lock(net);
    window->base = base;
    window->extents[net->boot->rank].bytes = bytes;
    gda_net_unlock(net);
    return GDA_OK;
}

void gda_exports_close(struct gda_engine *engine)
{
    struct gda_exports *exports = engine->exports;

    for (unsigned i = 0; exports && i < exports->count; i++) {
        if (exports->all[i].buffer)
            set_own_part(engine->net, &exports->all[i], NULL, 0);
        free(exports->all[i].backing.allocations);
    }
    if (exports) {
        gda_sparse_free(exports->tables);
        pthread_mutex_destroy(&exports->changing);
    }
    free(exports);
    engine->exports = NULL;
}

bool gda_exports_end(struct gda_engine *engine)
{
    bool unused = true;

    pthread_mutex_lock(&engine->exports->changing);
    engine->exports->ended = true;
    pthread_mutex_unlock(&engine->exports->changing);
    gda_net_lock(engine->net);
    for (unsigned i = 0; i < engine->exports->count; i++)
        unused &= !engine->exports->all[i].window.base;
    gda_net_unlock(engine->net);
    return unused;
}

void gda_exports_free_numbers(struct gda_engine *engine)
{
    for (unsigned i = 0; i < engine->exports->count; i++) {
        gda_window *window = &engine->exports->all[i].window;
        gda_window **entry = &engine->net->windows->numbered[window->handle.number];
        if (*entry == window)
            __atomic_store_n(entry, NULL, __ATOMIC_RELAXED);
    }
}

static struct gda_export *free_export(struct gda_engine *engine)
{
    struct gda_export *export = engine->exports->all, *end = export + engine->exports->count;

    gda_net_lock(engine->net);
    while (export < end && export->window.base)
        export++;
    gda_net_unlock(engine->net);
    return export < end ? export : NULL;
}

/* A NIC keeps the pages that it was given, so a call must be able to tell if they were replaced. */
static gda_status add(struct gda_engine *engine, const gda_buffer *buffer)
{
    struct gda_net *net = engine->net;
    struct gda_export *export = free_export(engine);

    if (engine->exports->ended)
        return gda_fail(GDA_ERR_NO_MEMORY, "the communicator's windows have taken every number");
    if (!export)
        return gda_fail(GDA_ERR_NO_MEMORY, "the network has its %u buffers already",
                        engine->exports->count);
    GDA_TRY(net->device->backend->check(buffer->base, buffer->bytes, GDA_AS_WINDOW));
    free(export->backing.allocations);
    export->backing = (struct gda_backing){0};
    if (with_keys(net) || net->device->gpu >= 0)
        GDA_TRY(gda_backing_identify(net->device, buffer->base, buffer->bytes, &export->backing));
    GDA_TRY(set_own_part(net, export, buffer->base, buffer->bytes));
    gda_net_lock(net);
    export->buffer = buffer;
    export->offered = false;
    gda_net_unlock(net);
    __atomic_fetch_add(&engine->exports->used, 1, __ATOMIC_RELAXED);
    return GDA_OK;
}

struct addition {
    struct gda_engine *engine;
    const gda_buffer *buffer;
};

/* On a thread of its own: preparing GPU memory for a NIC would break an open graph capture. */
static void *add_or_log(void *argument)
{
    const struct addition *addition = argument;
    const gda_buffer *buffer = addition->buffer;
    const struct gda_net *net = addition->engine->net;

    if (net->device->backend->bind_thread(net->device->gpu) != GDA_OK ||
        add(addition->engine, buffer) != GDA_OK)
        gda_log(net->boot, "the %zu bytes registered at %p are staged between teams: %s",
                buffer->bytes, (void *)buffer->base, gda_last_error());
    return NULL;
}

void gda_export_add(struct gda_engine *engine, const gda_buffer *buffer)
{
    if (!engine->exports || !buffer->bytes)
        return;
    pthread_mutex_lock(&engine->exports->changing);
    gda_thread_run(add_or_log, &(struct addition){engine, buffer});
    pthread_mutex_unlock(&engine->exports->changing);
}

/* On a thread of its own, since the caller's may be capturing a graph. */
static void *await_calls(void *argument)
{
    const struct gda_device *device = argument;

    if (device->backend->bind_thread(device->gpu) == GDA_OK)
        device->backend->queue_drain(device->queue);
    return NULL;
}

void gda_export_remove(struct gda_engine *engine, const gda_buffer *buffer)
{
    struct gda_net *net = engine->net;
    struct gda_export *export = NULL;

    if (!gda_has_exports(engine))
        return;
    gda_net_lock(net);
    for (unsigned i = 0; i < engine->exports->count; i++)
        export = engine->exports->all[i].buffer == buffer ? &engine->exports->all[i] : export;
    if (export)
        export->buffer = NULL;
    gda_net_unlock(net);
    if (!export)
        return;
    __atomic_fetch_sub(&engine->exports->used, 1, __ATOMIC_RELAXED);
    if (export->offered) {
        gda_buffers_await_launches(buffer->buffers);
        if (net->device->queue)
            gda_thread_run(await_calls, (void *)net->device);
        /* A call that has failed may have left tasks that use the buffer. */
        if (gda_fault_for_engine(net->control))
            gda_engine_halt(engine);
    }
    set_own_part(net, export, NULL, 0);
}

/* Tells those that have not been told. */
static bool is_known(struct gda_engine *engine, struct gda_export *export, const int *ranks,
                     size_t count)
{
    struct announcement news = {export->buffer->serial, export->buffer->bytes,
                                .index = (uint32_t)(export - engine->exports->all)};
    bool known = true;

    memcpy(news.keys, export->keys, sizeof news.keys);
    for (const int *rank = ranks; rank < ranks + count; rank++) {
        if (export->told[*rank] != news.serial &&
            gda_engine_tell(engine, *rank, &news, sizeof news))
            export->told[*rank] = news.serial;
        known &= export->known[*rank] == news.serial;
    }
    return known;
}

uint64_t gda_export_address(struct gda_engine *engine, const char *start, size_t bytes,
                            const int *ranks, size_t count)
{
    struct gda_exports *exports = engine->exports;
    uint64_t address = 0;

    gda_net_lock(engine->net);
    for (unsigned i = 0; !address && i < exports->count; i++) {
        struct gda_export *export = &exports->all[i];
        uint64_t offset = (uintptr_t)start - (uintptr_t)export->window.base;
        if (export->buffer &&
            gda_window_has(&export->window, engine->net->boot->rank, offset, bytes) &&
            gda_backing_holds(exports->buffers, &export->backing, start, bytes) &&
            is_known(engine, export, ranks, count))
            address = GDA_ADDRESS(export->window.handle.number, offset);
        export->offered |= address != 0;
    }
    gda_net_unlock(engine->net);
    return address;
}

bool gda_export_take(struct gda_engine *engine, const struct gda_message *message)
{
    struct gda_net *net = engine->net;
    const struct gda_open_transport *keyed = with_keys(net);
    struct announcement news;

    memcpy(&news, message->data, sizeof news);
    if (!engine->exports || message->bytes != sizeof news || news.index >= engine->exports->count) {
        gda_net_fail(net, NULL,
                     GDA_FAIL(GDA_ERR_INVALID, "rank %d announced a buffer that is not valid here",
                              message->source));
        return true;
    }
    struct gda_export *export = &engine->exports->all[news.index];
    if (!news.bytes) {
        export->known[message->source] = news.serial;
        return true;
    }
    export->window.extents[message->source].bytes = news.bytes;
    if (keyed)
        keyed->transport->set_peer_part(&export->window, gda_peer_index(net->boot, message->source),
                                        news.keys);
    news.bytes = 0;
    return gda_engine_tell(engine, message->source, &news, sizeof news);
}

/* Makes the engine's rings, and opens and closes the engine with its transports. */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/engine/exports.h"

#define RING_ORDER 14U

/* Lays out: tail | head and the copy of the tail | slots | finished[endpoint] */
static struct gda_ring ring_at(uint64_t *words)
{
    uint64_t *slots = words + 3 * GDA_LINE;
    return (struct gda_ring){slots, words, slots + (2U << RING_ORDER), words + GDA_LINE,
                             RING_ORDER};
}

gda_status gda_engine_make(struct gda_net *net, struct gda_engine **made)
{
    struct gda_engine *engine = *made = calloc(1, sizeof *engine);
    size_t rings = net->device->gpu < 0 ? 1 : GDA_RINGS;
    size_t lines = (gda_endpoint_count(net->boot) + GDA_LINE - 1) / GDA_LINE;
    size_t words = 3 * GDA_LINE + (2U << RING_ORDER) + lines * GDA_LINE;
    void *device_ptr = NULL;

    if (!engine)
        return gda_out_of_memory();
    engine->hook.run = gda_engine_drive;
    engine->net = net;
    engine->idle_calls = gda_engine_idle_calls();
    net->control->idle_engine = &engine->idle_calls;
    pthread_mutex_init(&engine->moving, NULL);
    engine->last_due = &engine->first_due;
    GDA_TRY(gda_pinned_alloc(net->device->backend, 8 * rings * words, &engine->ring_memory,
                             &device_ptr));
    for (size_t i = 0; i < rings; i++) {
        struct gda_ring ring = ring_at((uint64_t *)engine->ring_memory.base + i * words);
        engine->rings[i] = ring;
        engine->positions[i] = *ring.tail = ring.head[0] = ring.head[GDA_LINE] =
            GDA_RING_START(ring);
        for (uint64_t *finished = ring.finished; finished < ring.tail + words; finished++)
            *finished = GDA_RING_START(ring);
    }
    engine->kernels_ring = ring_at(device_ptr);
    GDA_TRY(gda_upload(net->device, engine->rings[GDA_KERNELS_RING].head, 8 * 2 * GDA_LINE,
                       &engine->head_memory));
    engine->kernels_ring.head = (uint64_t *)engine->head_memory.base;
    return GDA_OK;
}

static void close_transports(struct gda_engine *engine)
{
    gda_engine_stop(engine);
    __atomic_store_n(&engine->open, false, __ATOMIC_RELAXED);
    if (engine->ring_memory.base)
        gda_engine_discard(engine);
    gda_net_close(engine->net);
    engine->stopped = false;
}

static gda_status connect_set(struct gda_net *net, enum gda_peer_set peers)
{
    return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_net_connect_set(net, peers));
}

static gda_status start(struct gda_engine *engine, enum gda_peer_set peers)
{
    struct gda_net *net = engine->net;

    GDA_TRY(gda_net_open(net));
    GDA_TRY(gda_agree_on(net->boot, GDA_STEP_CONNECT,
                         gda_engine_attach(engine, peers == GDA_FIRST_PEERS)));
    gda_status status = connect_set(net, peers);
    if (status == GDA_ERR_UNREACHABLE && peers == GDA_FIRST_PEERS)
        status = gda_net_connect_by_exchange(net, status);
    GDA_TRY(status);
    /* A caller may be done before the rank that it called, whose tables are about to be written. */
    gda_connector_wait(net);
    net->in_use = true;
    /* Pairs with the acquire in gda_engine_drive and gda_engine_counters. */
    __atomic_store_n(&engine->open, true, __ATOMIC_RELEASE);
    gda_engine_begin(engine);
    return GDA_OK;
}

gda_status gda_engine_open(struct gda_engine *engine, enum gda_peer_set peers)
{
    char why[GDA_ERROR_TEXT];

    gda_use_engine(engine->net->control);
    if (engine->open)
        return connect_set(engine->net, peers);
    gda_status status = start(engine, peers);
    if (status == GDA_OK)
        return status;
    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_engine_stop(engine);
    /* A rank that closed its connections first would look like one that has died. */
    gda_agree_on(engine->net->boot, GDA_STEP_CONNECT, GDA_OK);
    close_transports(engine);
    return gda_fail(status, "%s", why);
}

void gda_engine_free(struct gda_engine *engine)
{
    if (!engine)
        return;
    gda_engine_stop(engine);
    gda_exports_close(engine);
    close_transports(engine);
    gda_pinned_free(engine->net->device->backend, &engine->ring_memory);
    gda_device_free(engine->net->device, &engine->head_memory);
    engine->net->control->idle_engine = NULL;
    pthread_mutex_destroy(&engine->moving);
    free(engine);
}

gda_counters gda_engine_counters(const struct gda_engine *engine, const struct gda_net_peer *peer,
                                 unsigned channel)
{
    gda_counters found = {0};
    /* Pairs with the releases in start and gda_net_adopt. */
    unsigned channels = __atomic_load_n(&engine->open, __ATOMIC_ACQUIRE)
                            ? __atomic_load_n(&peer->channels, __ATOMIC_ACQUIRE)
                            : 0;

    if (channel < channels) {
        const gda_counters *live = &peer->endpoints[channel].counters;
        found.operations = gda_arch_load(&live->operations);
        found.bytes = gda_arch_load(&live->bytes);
        found.doorbells = gda_arch_load(&live->doorbells);
        found.strict_writes = gda_arch_load(&live->strict_writes);
        found.errors = gda_arch_load(&live->errors);
    }
    if (channels && peer->path == GDA_PATH_DIRECT)
        peer->transport->count(*peer->shared, gda_endpoint_number(engine->net, peer, channel),
                               &found);
    return found;
}

uint64_t gda_engine_unacknowledged(const struct gda_engine *engine, int *rank)
{
    /* Pairs with the release in start. */
    if (!__atomic_load_n(&engine->open, __ATOMIC_ACQUIRE))
        return 0;
    GDA_EACH_TRANSPORT (each, engine->net)
        if (each->transport->unacknowledged)
            return each->transport->unacknowledged(each->state, rank);
    return 0;
}

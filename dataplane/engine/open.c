/* The engine's rings, and the choice of a transport for each link. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/engine/engine.h"

#define RING_ORDER 14U
/* Just short of wrapping, so that every track tests that. */
#define FIRST_SERIAL (-UINT64_C(5))

/* Lays out: tail | head and the copy of the tail | slots | finished[track] */
static size_t ring_words(const gda_comm *comm)
{
    size_t endpoints = (size_t)comm->handle.connected * comm->handle.channels;
    return 3 * GDA_LINE + (2U << RING_ORDER) + (endpoints + GDA_LINE - 1) / GDA_LINE * GDA_LINE;
}

static struct gda_ring ring_at(uint64_t *words)
{
    uint64_t *slots = words + 3 * GDA_LINE;
    return (struct gda_ring){slots, words, slots + (2U << RING_ORDER), words + GDA_LINE,
                             RING_ORDER};
}

gda_status gda_engine_make(gda_comm *comm, uint64_t *head)
{
    struct gda_engine *engine = comm->engine = calloc(1, sizeof *engine);
    size_t rings = comm->device < 0 ? 1 : GDA_RINGS, words = ring_words(comm);
    void *device_ptr = NULL;

    if (!engine)
        return gda_out_of_memory();
    engine->hook.drive = gda_engine_drive;
    engine->comm = comm;
    engine->last_due = &engine->first_due;
    pthread_mutex_init(&engine->lock, NULL);
    GDA_TRY(gda_pinned_alloc(comm->backend, 8 * rings * words, &engine->ring_memory, &device_ptr));
    for (size_t i = 0; i < rings; i++) {
        struct gda_ring ring = ring_at((uint64_t *)engine->ring_memory.base + i * words);
        engine->rings[i] = ring;
        engine->positions[i] = *ring.tail = ring.head[0] = ring.head[GDA_LINE] =
            GDA_RING_START(ring);
        for (uint64_t *finished = ring.finished; finished < ring.tail + words; finished++)
            *finished = GDA_RING_START(ring);
    }
    engine->kernels_ring = ring_at(device_ptr);
    engine->kernels_ring.head = head;
    return comm->backend->copy(head, engine->rings[GDA_KERNELS_RING].head, 8 * 2 * GDA_LINE);
}

gda_status gda_net_claim(struct gda_engine *engine, struct gda_net_peer *peer, gda_path path)
{
    bool fallback_only = peer->path == GDA_PATH_MAPPED || path == GDA_PATH_DIRECT;
    unsigned channels = fallback_only ? 1 : engine->comm->handle.channels;

    peer->endpoints = calloc(channels, sizeof *peer->endpoints);
    if (!peer->endpoints)
        return gda_out_of_memory();
    for (unsigned channel = 0; channel < channels; channel++)
        peer->endpoints[channel] = (struct gda_endpoint){
            .peer = peer,
            .channel = channel,
            .queued = FIRST_SERIAL,
            .taken = FIRST_SERIAL,
            .finished = FIRST_SERIAL,
            .quieted = FIRST_SERIAL,
        };
    peer->channels = channels;
    peer->transport = engine->opened[engine->transports - 1].transport;
    peer->shared = &engine->opened[engine->transports - 1].state;
    if (peer->path != GDA_PATH_MAPPED)
        peer->path = path;
    return GDA_OK;
}

/* A peer outside the team cannot do without a path, so its rank learns why each one failed. */
static gda_status check_peers(const gda_comm *comm)
{
    for (const struct gda_net_peer *peer = comm->peers; peer < comm->peers + comm->handle.connected;
         peer++) {
        char why[GDA_ERROR_TEXT] = "";
        if (peer->path != GDA_PATH_NONE)
            continue;
        for (unsigned path = 1; gda_path_name(path); path *= 2)
            if (comm->options.paths & path)
                snprintf(why + strlen(why), sizeof why - strlen(why), "; %s: %s",
                         gda_path_name(path), gda_comm_passed_over(comm, (gda_path)path));
        return gda_fail(GDA_ERR_UNREACHABLE, "no allowed path leads to rank %d (on %s)%s",
                        peer->rank, comm->peer_info[peer->rank].host, why);
    }
    return GDA_OK;
}

static gda_status open_transports(struct gda_engine *engine)
{
    /* The copy transport comes twice: the second time it takes what the others have left. */
    static const struct {
        const struct gda_transport *transport;
        unsigned paths;
    } order[] = {
        {&gda_copy_transport, GDA_PATH_COPY},
        {&gda_rdma_transport, GDA_PATH_DIRECT | GDA_PATH_VERBS},
        {&gda_tcp_transport, GDA_PATH_TCP},
        {&gda_copy_transport, ~0U},
    };
    gda_comm *comm = engine->comm;

    GDA_TRY(gda_agree_on(
        comm, GDA_STEP_CONNECT,
        comm->device < 0 ? GDA_OK : gda_copy_stream_open(&engine->copy_stream, comm->backend)));
    for (size_t i = 0; i < sizeof order / sizeof *order; i++) {
        if (!(comm->options.paths & order[i].paths))
            continue;
        engine->opened[engine->transports++].transport = order[i].transport;
        GDA_TRY(order[i].transport->open(engine, &engine->opened[engine->transports - 1].state));
    }
    GDA_TRY(gda_agree_on(comm, GDA_STEP_CONNECT, check_peers(comm)));
    for (gda_window *window = comm->windows; window; window = window->next)
        if (gda_window_numbered(comm, window->handle.number) == window)
            GDA_TRY(gda_engine_add_window(engine, window));
    return gda_agree_on(comm, GDA_STEP_CONNECT, gda_engine_start(engine));
}

static void remove_window(struct gda_engine *engine, gda_window *window)
{
    for (unsigned i = 0; i < engine->transports; i++)
        if (engine->opened[i].transport->remove_window && engine->opened[i].state)
            engine->opened[i].transport->remove_window(engine->opened[i].state, window);
}

static void close_transports(struct gda_engine *engine)
{
    gda_comm *comm = engine->comm;

    gda_engine_stop(engine);
    __atomic_store_n(&engine->open, false, __ATOMIC_RELAXED);
    for (gda_window *window = comm->windows; window; window = window->next)
        remove_window(engine, window);
    if (engine->ring_memory.base)
        gda_engine_discard(engine);
    while (engine->transports) {
        void **state = &engine->opened[--engine->transports].state;
        if (*state)
            engine->opened[engine->transports].transport->close(*state);
        *state = NULL;
    }
    for (struct gda_net_peer *peer = comm->peers; peer < comm->peers + comm->handle.connected;
         peer++) {
        for (unsigned channel = 0; channel < peer->channels; channel++)
            free(peer->endpoints[channel].tasks);
        free(peer->endpoints);
        peer->endpoints = NULL;
        peer->channels = 0;
        peer->transport = NULL;
    }
    gda_bounce_close(engine->bounce);
    gda_copy_stream_close(&engine->copy_stream);
    engine->bounce = NULL;
    engine->ending = engine->stopped = false;
}

gda_status gda_engine_open(struct gda_engine *engine)
{
    char why[GDA_ERROR_TEXT];
    gda_status status = engine->open ? GDA_OK : open_transports(engine);

    if (status == GDA_OK)
        return status;
    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_engine_stop(engine);
    /* A rank that closed its connections first would look like one that has died. */
    gda_agree_on(engine->comm, GDA_STEP_CONNECT, GDA_OK);
    close_transports(engine);
    return gda_fail(status, "%s", why);
}

gda_status gda_engine_add_window(struct gda_engine *engine, gda_window *window)
{
    for (unsigned i = 0; i < engine->transports; i++)
        if (engine->opened[i].transport->add_window && engine->opened[i].state)
            GDA_TRY(engine->opened[i].transport->add_window(engine->opened[i].state, window));
    return GDA_OK;
}

void gda_engine_remove_window(struct gda_engine *engine, gda_window *window)
{
    gda_window **entry = &engine->comm->numbered[window->handle.number];

    /* Nothing was settled, so a transport may be in the middle of this window. */
    if (gda_comm_fault(engine->comm))
        gda_engine_stop(engine);
    gda_engine_lock(engine);
    if (*entry == window)
        __atomic_store_n(entry, NULL, __ATOMIC_RELAXED);
    gda_engine_unlock(engine);
    /* This may free GPU memory, and so wait for kernels that wait for the engine. */
    remove_window(engine, window);
}

void gda_engine_free(struct gda_engine *engine)
{
    if (!engine)
        return;
    close_transports(engine);
    gda_pinned_free(engine->comm->backend, &engine->ring_memory);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

gda_status gda_comm_counters(const gda_comm *comm, int rank, unsigned channel,
                             gda_counters *counters)
{
    const struct gda_net_peer *peer = comm ? gda_peer_of(comm, rank) : NULL;
    gda_counters found = {0};

    if (!peer || channel >= comm->handle.channels || !counters ||
        counters->struct_size < sizeof counters->struct_size)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_counters: there is no channel %u to rank %d, or no struct_size",
                        channel, rank);
    /* Pairs with the release in gda_engine_start. */
    if (__atomic_load_n(&comm->engine->open, __ATOMIC_ACQUIRE) && channel < peer->channels) {
        const gda_counters *live = &peer->endpoints[channel].counters;
        found.operations = gda_port_load(&live->operations);
        found.bytes = gda_port_load(&live->bytes);
        found.doorbells = gda_port_load(&live->doorbells);
        found.strict_writes = gda_port_load(&live->strict_writes);
        found.errors = gda_port_load(&live->errors);
    }
    if (peer->path == GDA_PATH_DIRECT)
        peer->transport->count(*peer->shared, gda_endpoint_number(comm, peer, channel), &found);
    found.struct_size = counters->struct_size;
    memset(counters, 0, found.struct_size);
    memcpy(counters, &found, found.struct_size < sizeof found ? found.struct_size : sizeof found);
    return GDA_OK;
}

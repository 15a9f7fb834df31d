/*
 * The copy path: the origin's engine has the GPU's copy engines move bytes between mapped windows,
 * and signals in the target's lobby behind them. Host memory it copies itself.
 */
#include <stdlib.h>
#include <string.h>

#include <gdactl/device/packet.h>

#include "dataplane/engine/engine.h"

/* Of a copy by the CPU, so that a long one does not hold up the other tracks. */
#define PIECE (1U << 20)

/* One channel to a near rank. */
struct route {
    uint64_t ticket; /* of the last thing that the GPU was given to do */
    bool copied;     /* it has been given a put since the last signal */
    /* Nobody else writes its signals, so they can be stored, which a GPU's stream can do too. */
    uint64_t totals[GDA_FAR_SIGNALS];
};

struct copier {
    struct gda_engine *engine;
    struct route routes[];
};

static gda_status copy_open(struct gda_engine *engine, void **state)
{
    gda_comm *comm = engine->comm;
    size_t tracks = (size_t)comm->near_count * comm->handle.channels;
    struct copier *copier = *state = calloc(1, sizeof *copier + tracks * sizeof(struct route));
    bool allowed = comm->options.paths & GDA_PATH_COPY;
    /* A network can also carry the windows that a member cannot map, so it chooses first. */
    bool last = engine->transports > 1 || !allowed;
    gda_status status = copier ? GDA_OK : gda_out_of_memory();

    if (copier)
        copier->engine = engine;
    for (int near = 0; status == GDA_OK && near < comm->near_count; near++) {
        struct gda_link *link = gda_link_to(comm, comm->near[near]);
        bool wanted = link->path == GDA_PATH_NONE || (last && (allowed || near == comm->near_self));
        if (!link->transport && wanted)
            status = gda_link_claim(engine, link, GDA_PATH_COPY);
    }
    if (allowed && comm->near_count < comm->handle.connected)
        gda_pass_over(comm, GDA_PATH_COPY, "not every peer's memory can be mapped");
    return gda_agree_on(comm, GDA_STEP_CONNECT, status);
}

/* These return false where the task must wait. */

static bool move(struct gda_engine *engine, struct route *route, struct gda_task *task, int peer)
{
    int self = engine->comm->near_self;
    bool gets = task->opcode == GDA_DO_GET;
    struct gda_spot to = {task->to->memory.parts[gets ? self : peer].base, task->to_offset};
    struct gda_spot from = {task->from->memory.parts[gets ? peer : self].base, task->from_offset};
    size_t bytes = task->bytes < PIECE ? task->bytes : PIECE;

    route->copied |= task->to->on_gpu || task->from->on_gpu;
    if (task->has_word && task->to->on_gpu && engine->comm->backend->stream_store &&
        (uintptr_t)(to.base + to.offset) % 8 == 0) {
        route->ticket = gda_mover_store(&engine->mover, to.base + to.offset, task->word);
        return true;
    }
    if (task->to->on_gpu || task->from->on_gpu) {
        route->ticket = gda_mover_copy(&engine->mover, to, from, task->bytes);
        return true;
    }
    if (!gda_mover_done(&engine->mover, route->ticket))
        return false;
    memmove(to.base + to.offset, from.base + from.offset, bytes);
    task->to_offset += bytes;
    task->from_offset += bytes;
    task->bytes -= bytes;
    return !task->bytes;
}

static bool send_signal(struct gda_engine *engine, struct route *route, const struct gda_task *task,
                        const struct gda_track *track)
{
    const gda_comm *comm = engine->comm;
    const struct gda_part *lobby = &comm->lobbies.parts[track->link->near];
    size_t index =
        (size_t)gda_track_number(comm, comm->own_link, track->channel) * GDA_FAR_SIGNALS +
        task->signal;
    /* Behind the GPU's copies it goes in their stream, which is quicker than waiting for them. */
    bool in_stream = route->copied && comm->backend->stream_store;

    if (!in_stream && !gda_mover_done(&engine->mover, route->ticket))
        return false;
    route->copied = false;
    uint64_t total = route->totals[task->signal] += task->operand;
    if (in_stream)
        route->ticket = gda_mover_store(&engine->mover,
                                        ((struct gda_lobby *)lobby->seen)->signals + index, total);
    else /* Pairs with the acquire in gda_poll and gda_far_meet. */
        gda_port_store_release(((struct gda_lobby *)lobby->base)->signals + index, total);
    return true;
}

static bool send_packet(struct gda_engine *engine, struct route *route, const struct gda_task *task,
                        char *to)
{
    const struct gda_backend *backend = engine->comm->backend;
    uint64_t words[2];

    gda_packet_store(words, task->operand, task->signal);
    if (task->to->on_gpu && backend->stream_store) {
        gda_mover_store(&engine->mover, to, words[0]);
        route->ticket = gda_mover_store(&engine->mover, to + 8, words[1]);
        return true;
    }
    if (!gda_mover_done(&engine->mover, route->ticket))
        return false;
    if (task->to->on_gpu)
        engine->mover.failure = backend->copy(to, words, sizeof words);
    else
        gda_land_packet(to, words);
    return engine->mover.failure == GDA_OK;
}

static bool carry_out(struct copier *copier, struct gda_track *track, struct gda_task *task)
{
    struct gda_engine *engine = copier->engine;
    int peer = track->link->near;
    struct route *route =
        &copier->routes[(size_t)peer * engine->comm->handle.channels + track->channel];
    struct gda_lobby *lobby = gda_lobby_of(engine->comm, peer);
    char *to = task->to && task->opcode != GDA_DO_GET
                   ? task->to->memory.parts[peer].base + task->to_offset
                   : NULL;

    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return task->to && move(engine, route, task, peer);
    case GDA_DO_SIGNAL: return send_signal(engine, route, task, track);
    case GDA_DO_PACKET: return to && send_packet(engine, route, task, to);
    case GDA_DO_FENCE: gda_land_fence(engine); return true;
    default: break;
    }
    if (!gda_mover_done(&engine->mover, route->ticket))
        return false;
    if (task->opcode == GDA_DO_ACCUMULATE)
        return to && gda_land_accumulate(engine, lobby, to, task->to->on_gpu, task->operand);
    if (task->opcode == GDA_DO_MESSAGE)
        return gda_letter_deliver(lobby, (const struct gda_letter *)task->operand);
    gda_track_finish(track, task);
    return true;
}

static bool copy_post(void *state, struct gda_track *track)
{
    struct copier *copier = state;
    struct gda_task *task = gda_track_peek(track);
    uint64_t taken = track->taken, left = task->bytes;

    while (task && carry_out(copier, track, task)) {
        gda_track_pop(copier->engine, track);
        task = gda_track_peek(track);
    }
    if (track->taken != taken)
        gda_count(&track->counters.doorbells, 1);
    return !task || track->taken != taken || task->bytes != left;
}

/* A task waits at the head of its track for all that it needs. */
static bool copy_progress(void *state, bool receive)
{
    (void)state, (void)receive;
    return false;
}

const struct gda_transport gda_copy_transport = {
    .open = copy_open,
    .post = copy_post,
    .progress = copy_progress,
    .close = free,
};

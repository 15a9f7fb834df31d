/*
 * The copy path: the origin's engine has the GPU's copy engines move bytes between mapped windows,
 * and signals in the target's lobby once they have finished. Host memory it copies itself.
 */
#include <stdlib.h>
#include <string.h>

#include <gdactl/device/packet.h>

#include "dataplane/engine/engine.h"

/* Of a copy by the CPU, so that a long one does not hold up the other tracks. */
#define PIECE (1U << 20)

struct copier {
    struct gda_engine *engine;
    uint64_t tickets[]; /* each track's last copy by the GPU */
};

static gda_status copy_open(struct gda_engine *engine, void **state)
{
    gda_comm *comm = engine->comm;
    size_t tracks = (size_t)comm->near_count * comm->handle.channels;
    struct copier *copier = *state = calloc(1, sizeof *copier + tracks * sizeof(uint64_t));
    bool allowed = comm->options.paths & GDA_PATH_COPY;
    /* A network can also carry the windows that a member cannot map, so it gets the first choice.
     */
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

/* Returns false where the task must wait. */
static bool move(struct copier *copier, struct gda_track *track, struct gda_task *task,
                 uint64_t *ticket)
{
    struct gda_engine *engine = copier->engine;
    int peer = track->link->near, self = engine->comm->near_self;
    bool gets = task->opcode == GDA_DO_GET;
    char *to = task->to->memory.parts[gets ? self : peer].base + task->to_offset;
    const char *from = task->from->memory.parts[gets ? peer : self].base + task->from_offset;
    size_t bytes = task->bytes < PIECE ? task->bytes : PIECE;

    if (task->to->on_gpu || task->from->on_gpu) {
        *ticket = gda_mover_copy(&engine->mover, to, from, task->bytes);
        return true;
    }
    if (!gda_mover_done(&engine->mover, *ticket))
        return false;
    memmove(to, from, bytes);
    task->to_offset += bytes;
    task->from_offset += bytes;
    task->bytes -= bytes;
    return !task->bytes;
}

static bool land_packet(struct gda_engine *engine, const struct gda_task *task, char *to)
{
    uint64_t words[2];

    gda_packet_store(words, task->operand, task->signal);
    if (!task->to->on_gpu) {
        gda_land_packet(to, words);
        return true;
    }
    gda_status status = engine->comm->backend->copy(to, words, sizeof words);
    if (status != GDA_OK)
        gda_engine_fail(engine, NULL, status);
    return status == GDA_OK;
}

static bool carry_out(struct copier *copier, struct gda_track *track, struct gda_task *task)
{
    struct gda_engine *engine = copier->engine;
    const gda_comm *comm = engine->comm;
    int peer = track->link->near;
    uint64_t *ticket = &copier->tickets[(size_t)peer * comm->handle.channels + track->channel];
    struct gda_lobby *lobby = gda_lobby_of(comm, peer);

    if (task->opcode == GDA_DO_PUT || task->opcode == GDA_DO_GET)
        return move(copier, track, task, ticket);
    if (task->opcode == GDA_DO_FENCE) {
        /* The GPU's copies are in order already. Pairs with the acquire of a reader at the target.
         */
        gda_port_fence();
        return true;
    }
    if (!gda_mover_done(&engine->mover, *ticket))
        return false;

    char *to = task->to ? task->to->memory.parts[peer].base + task->to_offset : NULL;
    switch (task->opcode) {
    case GDA_DO_SIGNAL:
        gda_land_signal(lobby, gda_track_number(comm, comm->own_link, track->channel), task->signal,
                        task->operand);
        return true;
    case GDA_DO_ACCUMULATE:
        return to && gda_land_accumulate(engine, lobby, to, task->to->on_gpu, task->operand);
    case GDA_DO_PACKET: return to && land_packet(engine, task, to);
    case GDA_DO_MESSAGE: return gda_letter_deliver(lobby, (const struct gda_letter *)task->operand);
    default: gda_track_finish(track, task); return true;
    }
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

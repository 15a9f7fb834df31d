/* From the rings to the tracks' queues, and from those to the transports. */
#include <inttypes.h>
#include <stdlib.h>

#include "dataplane/engine/engine.h"
#include "dataplane/engine/pop.h"

#define FIRST_CAPACITY 16U
#define LAST_CAPACITY 4096U
/* A put with a signal and a flush, and one to spare, so that triggers never keep a settle out. */
#define MOST_TASKS 4U
/* Deferred tasks are started anyway once there are this many. */
#define MOST_DEFERRED 256U
#define BATCH 512U

static bool make_room(struct gda_engine *engine, struct gda_track *track, unsigned tasks_more)
{
    if (track->queued - track->taken + tasks_more <= track->capacity)
        return true;
    if (track->capacity == LAST_CAPACITY)
        return false;

    unsigned capacity = track->capacity ? 2 * track->capacity : FIRST_CAPACITY;
    struct gda_task *tasks = malloc(capacity * sizeof *tasks);
    if (!tasks) {
        gda_engine_fail(engine, NULL, gda_out_of_memory());
        return false;
    }
    for (uint64_t i = track->taken; i != track->queued; i++)
        tasks[i & (capacity - 1)] = track->tasks[i & (track->capacity - 1)];
    free(track->tasks);
    track->tasks = tasks;
    track->capacity = capacity;
    return true;
}

static void make_due(struct gda_engine *engine, struct gda_track *track)
{
    if (track->due)
        return;
    track->due = true;
    track->next_due = NULL;
    *engine->last_due = track;
    engine->last_due = &track->next_due;
}

static void enqueue(struct gda_track *track, struct gda_task *task, enum gda_opcode opcode)
{
    task->opcode = opcode;
    task->serial = track->queued + 1;
    if (opcode == GDA_DO_FLUSH && track->finished == track->queued) {
        task->serial--; /* nothing has happened since the last one */
        gda_track_finish(track, task);
        return;
    }
    track->tasks[track->queued++ & (track->capacity - 1)] = *task;
    if (opcode < GDA_DO_FENCE)
        gda_count(&track->counters.operations, 1);
}

bool gda_track_settle(struct gda_engine *engine, struct gda_track *track)
{
    bool room = make_room(engine, track, 1);

    if (room)
        enqueue(track, &(struct gda_task){0}, GDA_DO_SETTLE);
    make_due(engine, track);
    return room;
}

void gda_track_pop(struct gda_engine *engine, struct gda_track *track)
{
    const struct gda_task *task = gda_track_peek(track);

    if (task->opcode == GDA_DO_MESSAGE) {
        free((void *)task->operand);
        __atomic_fetch_sub(&engine->letters, 1, __ATOMIC_RELAXED);
    }
    track->taken++;
}

void gda_track_finish(struct gda_track *track, const struct gda_task *flush)
{
    track->finished = flush->serial;
    if (flush->opcode == GDA_DO_SETTLE)
        track->settled = flush->serial;
    /* Pairs with the acquire in gda_ring_finished. */
    if (flush->report)
        gda_port_store_release(flush->report, flush->operand);
}

static bool find_place(const gda_comm *comm, int rank, uint64_t address, uint64_t bytes,
                       gda_window **window, uint64_t *offset)
{
    *window = gda_window_numbered(comm, GDA_ADDRESS_WINDOW(address));
    *offset = GDA_ADDRESS_OFFSET(address);
    return *window && gda_window_has(*window, rank, *offset, bytes);
}

/* The calls have checked all this, but a kernel with a stray pointer can write anything. */
static struct gda_track *decode(const gda_comm *comm, const struct gda_trigger *trigger,
                                struct gda_task *task)
{
    unsigned opcode = trigger->opcode, channels = comm->handle.channels;
    unsigned number = trigger->track / channels, channel = trigger->track % channels;

    if (!opcode || opcode >= GDA_OPCODES || trigger->signal >= GDA_FAR_SIGNALS ||
        number >= (unsigned)comm->handle.connected || channel >= comm->links[number].channels)
        return NULL;

    int own = comm->handle.rank, peer = comm->links[number].rank;
    bool gets = opcode == GDA_DO_GET, valid = true;
    *task = (struct gda_task){.signal = trigger->signal,
                              .operand = trigger->operand,
                              .after_signals = trigger->flags & GDA_AFTER_SIGNALS};
    if (GDA_HAS_SOURCE(opcode)) {
        task->bytes = trigger->bytes;
        task->has_word = trigger->has_word && task->bytes == 8;
        task->word = trigger->word;
        valid = find_place(comm, gets ? own : peer, trigger->to, task->bytes, &task->to,
                           &task->to_offset) &&
                find_place(comm, gets ? peer : own, trigger->from, task->bytes, &task->from,
                           &task->from_offset);
    } else if (opcode == GDA_DO_ACCUMULATE || opcode == GDA_DO_PACKET) {
        task->bytes = opcode == GDA_DO_PACKET ? 16 : 8;
        task->signal = (unsigned)trigger->bytes; /* a packet's flag */
        valid = find_place(comm, peer, trigger->to, task->bytes, &task->to, &task->to_offset);
    }
    return valid ? &comm->links[number].tracks[channel] : NULL;
}

static void enqueue_trigger(struct gda_track *track, struct gda_task *task, unsigned opcode,
                            uint64_t *report, uint64_t ticket)
{
    bool both = opcode == GDA_DO_PUT_SIGNAL || opcode == GDA_DO_PUT_SIGNAL_FLUSH;

    gda_count(&track->counters.bytes, task->bytes);
    if (opcode < GDA_DO_FLUSH && !(GDA_HAS_SOURCE(opcode) && !task->bytes))
        enqueue(track, task, both ? GDA_DO_PUT : (enum gda_opcode)opcode);
    if (both)
        enqueue(track, task, GDA_DO_SIGNAL);
    if (opcode >= GDA_DO_FLUSH || opcode == GDA_DO_PUT_SIGNAL_FLUSH) {
        task->report = report;
        task->operand = ticket;
        enqueue(track, task, opcode == GDA_DO_SETTLE ? GDA_DO_SETTLE : GDA_DO_FLUSH);
    }
}

static bool take_from(struct gda_engine *engine, enum gda_producer producer)
{
    struct gda_ring ring = engine->rings[producer];
    uint64_t *position = &engine->positions[producer], start = *position;
    struct gda_popped popped = {{0}};
    struct gda_task task;

    for (unsigned taken = 0; taken < BATCH; taken++) {
        unsigned slots = gda_ring_pop(ring, *position, &popped);
        if (!slots)
            break;
        struct gda_trigger trigger = gda_ring_decode(&popped);
        struct gda_track *track = decode(engine->comm, &trigger, &task);
        if (!track || (trigger.opcode == GDA_DO_MESSAGE && producer != GDA_HOST_RING &&
                       engine->comm->device >= 0)) {
            gda_engine_fail(
                engine, NULL,
                GDA_FAIL(GDA_ERR_INVALID,
                         "the engine was given a trigger that no call makes (opcode %u, "
                         "track %u); was its window freed?",
                         trigger.opcode, trigger.track));
            break;
        }
        /* A full track holds the ring up, and so in the end its producers. */
        if (!make_room(engine, track, MOST_TASKS))
            break;
        *position += slots;
        enqueue_trigger(track, &task, trigger.opcode, ring.finished + trigger.track, *position);
        if (trigger.flags != GDA_DEFER || track->queued - track->taken >= MOST_DEFERRED)
            make_due(engine, track);
    }
    if (*position != start)
        gda_ring_retire(ring, *position);
    return *position != start;
}

bool gda_engine_take(struct gda_engine *engine)
{
    bool busy = take_from(engine, GDA_KERNELS_RING);
    return (engine->rings[GDA_HOST_RING].slots && take_from(engine, GDA_HOST_RING)) || busy;
}

bool gda_engine_post(struct gda_engine *engine)
{
    struct gda_track *next = engine->first_due, *served = NULL;
    bool busy = false;

    engine->first_due = NULL;
    engine->last_due = &engine->first_due;
    for (struct gda_track *track = next; track; track = next) {
        const struct gda_link *link = track->link;
        next = track->next_due;
        bool got_on = gda_track_peek(track) && link->transport->post(*link->shared, track);
        track->due = false;
        busy |= got_on;
        /* Tracks may share a queue, so the first that was served goes last next time. */
        if (got_on && !served)
            served = track;
        else if (gda_track_peek(track))
            make_due(engine, track);
    }
    if (served && gda_track_peek(served))
        make_due(engine, served);
    return busy;
}

void gda_engine_discard(struct gda_engine *engine)
{
    const gda_comm *comm = engine->comm;
    enum gda_producer host = comm->device < 0 ? GDA_KERNELS_RING : GDA_HOST_RING;
    struct gda_popped popped = {{0}};

    for (unsigned slots;
         (slots = gda_ring_pop(engine->rings[host], engine->positions[host], &popped));) {
        struct gda_trigger trigger = gda_ring_decode(&popped);
        if (trigger.opcode == GDA_DO_MESSAGE)
            free((void *)trigger.operand);
        engine->positions[host] += slots;
    }
    for (struct gda_link *link = comm->links; link < comm->links + comm->handle.connected; link++)
        for (struct gda_track *track = link->tracks; track < link->tracks + link->channels; track++)
            while (gda_track_peek(track))
                gda_track_pop(engine, track);
    engine->first_due = NULL;
    engine->last_due = &engine->first_due;
}

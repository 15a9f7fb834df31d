/* Decodes triggers from the rings into the endpoints' queues, and posts those to the transports. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/engine/exports.h"
#include "dataplane/engine/pop.h"

#define FIRST_CAPACITY 16U
#define LAST_CAPACITY 4096U
/* A put with a signal and a flush, and one to spare, so that a quiet always finds room. */
#define MOST_TASKS 4U
/* Deferred tasks are started anyway once there are this many. */
#define MOST_DEFERRED 256U
#define BATCH 512U

static bool make_room(struct gda_engine *engine, struct gda_endpoint *endpoint, unsigned tasks_more)
{
    if (endpoint->queued - endpoint->taken + tasks_more <= endpoint->capacity)
        return true;
    if (endpoint->capacity == LAST_CAPACITY)
        return false;

    unsigned capacity = endpoint->capacity ? 2 * endpoint->capacity : FIRST_CAPACITY;
    struct gda_task *tasks = malloc(capacity * sizeof *tasks);
    if (!tasks) {
        gda_net_fail(engine->net, NULL, gda_out_of_memory());
        return false;
    }
    for (uint64_t i = endpoint->taken; i != endpoint->queued; i++)
        tasks[i & (capacity - 1)] = endpoint->tasks[i & (endpoint->capacity - 1)];
    free(endpoint->tasks);
    endpoint->tasks = tasks;
    endpoint->capacity = capacity;
    return true;
}

static void make_due(struct gda_engine *engine, struct gda_endpoint *endpoint)
{
    if (endpoint->due)
        return;
    endpoint->due = true;
    endpoint->next_due = NULL;
    *engine->last_due = endpoint;
    engine->last_due = &endpoint->next_due;
}

static void enqueue(struct gda_endpoint *endpoint, struct gda_task *task, enum gda_opcode opcode)
{
    task->opcode = opcode;
    task->serial = endpoint->queued + 1;
    if (opcode == GDA_DO_FLUSH && endpoint->finished == endpoint->queued) {
        task->serial--; /* nothing has happened since the last one */
        gda_endpoint_finish(endpoint, task);
        return;
    }
    endpoint->tasks[endpoint->queued++ & (endpoint->capacity - 1)] = *task;
    if (opcode < GDA_DO_FENCE)
        gda_count(&endpoint->counters.operations, 1);
}

bool gda_endpoint_quiet(struct gda_engine *engine, struct gda_endpoint *endpoint)
{
    bool room = make_room(engine, endpoint, 1);

    if (room)
        enqueue(endpoint, &(struct gda_task){0}, GDA_DO_QUIET);
    make_due(engine, endpoint);
    return room;
}

static bool find_place(const struct gda_net *net, int rank, uint64_t address, uint64_t bytes,
                       gda_window **window, uint64_t *offset)
{
    *window = gda_window_numbered(net->windows, GDA_ADDRESS_WINDOW(address));
    *offset = GDA_ADDRESS_OFFSET(address);
    return *window && gda_window_has(*window, rank, *offset, bytes);
}

/* The calls have checked all this, but a kernel with a stray pointer can write anything. */
static struct gda_endpoint *decode(const struct gda_net *net, const struct gda_trigger *trigger,
                                   struct gda_task *task)
{
    unsigned opcode = trigger->opcode, channels = net->boot->channels;
    unsigned number = trigger->endpoint / channels, channel = trigger->endpoint % channels;

    if (!opcode || opcode >= GDA_OPCODES || trigger->signal >= GDA_NET_SIGNALS ||
        number >= (unsigned)net->boot->connected || channel >= net->peers[number].channels)
        return NULL;

    int own = net->boot->rank, peer = net->peers[number].rank;
    bool gets = opcode == GDA_DO_GET, valid = true;
    *task = (struct gda_task){.signal = trigger->signal,
                              .operand = trigger->operand,
                              .after_signals = trigger->flags & GDA_AFTER_SIGNALS};
    if (GDA_HAS_SOURCE(opcode)) {
        task->bytes = trigger->bytes;
        task->has_word = trigger->has_word && task->bytes == 8;
        task->word = trigger->word;
        valid = find_place(net, gets ? own : peer, trigger->to, task->bytes, &task->to,
                           &task->to_offset) &&
                find_place(net, gets ? peer : own, trigger->from, task->bytes, &task->from,
                           &task->from_offset);
    } else if (opcode == GDA_DO_ACCUMULATE || opcode == GDA_DO_PACKET) {
        task->bytes = opcode == GDA_DO_PACKET ? 16 : 8;
        task->signal = (unsigned)trigger->bytes; /* a packet's flag */
        valid = find_place(net, peer, trigger->to, task->bytes, &task->to, &task->to_offset);
    }
    return valid ? &net->peers[number].endpoints[channel] : NULL;
}

static void enqueue_trigger(struct gda_endpoint *endpoint, struct gda_task *task, unsigned opcode,
                            uint64_t *report, uint64_t sequence)
{
    bool both = opcode == GDA_DO_PUT_SIGNAL || opcode == GDA_DO_PUT_SIGNAL_FLUSH;

    gda_count(&endpoint->counters.bytes, task->bytes);
    if (opcode < GDA_DO_FLUSH && !(GDA_HAS_SOURCE(opcode) && !task->bytes))
        enqueue(endpoint, task, both ? GDA_DO_PUT : (enum gda_opcode)opcode);
    if (both)
        enqueue(endpoint, task, GDA_DO_SIGNAL);
    if (opcode >= GDA_DO_FLUSH || opcode == GDA_DO_PUT_SIGNAL_FLUSH) {
        task->report = report;
        task->operand = sequence;
        enqueue(endpoint, task, opcode == GDA_DO_QUIET ? GDA_DO_QUIET : GDA_DO_FLUSH);
    }
}

/* Returns false where it must be tried again. */
static bool dispatch(struct gda_engine *engine, const struct gda_trigger *trigger, bool trusted,
                     uint64_t *finished, uint64_t sequence)
{
    struct gda_task task;
    struct gda_endpoint *endpoint = decode(engine->net, trigger, &task);

    if (!endpoint || (trigger->opcode == GDA_DO_MESSAGE && !trusted)) {
        gda_net_fail(engine->net, NULL,
                     GDA_FAIL(GDA_ERR_INVALID,
                              "the engine was given a trigger that no call makes (opcode %u, "
                              "endpoint %u); was its window freed?",
                              trigger->opcode, trigger->endpoint));
        return false;
    }
    if (!make_room(engine, endpoint, MOST_TASKS))
        return false;
    enqueue_trigger(endpoint, &task, trigger->opcode,
                    finished ? finished + trigger->endpoint : NULL, sequence);
    if (trigger->flags != GDA_DEFER || endpoint->queued - endpoint->taken >= MOST_DEFERRED)
        make_due(engine, endpoint);
    return true;
}

/* The member that is to post a trigger, or -1. See pipe_forward.h. */
static int forwarder_of(const struct gda_bootstrap *boot, const struct gda_trigger *trigger)
{
    unsigned rank = boot->forwards ? trigger->endpoint / boot->channels : UINT32_MAX;

    if (rank >= (unsigned)boot->size || boot->listed[rank] ||
        boot->member_of[rank] >= boot->members)
        return -1;
    return boot->member_of[rank];
}

static struct gda_host_control *control_of_member(const struct gda_net *net, int member)
{
    return gda_host_control_of(net->control, net->boot->local_self - net->boot->member + member);
}

/* Where the forwarder has gone, the kernel finds that out for itself. */
static bool hand_over(struct gda_engine *engine, int member, const struct gda_trigger *trigger)
{
    const struct gda_net *net = engine->net;
    struct gda_message message = {net->boot->rank, GDA_TO_FORWARD, sizeof *trigger, {0}};

    memcpy(message.data, trigger, sizeof *trigger);
    engine->forwarders[member].used |= trigger->opcode != GDA_DO_QUIET;
    return gda_message_push(control_of_member(net, member), &message) ||
           gda_has_gone(net->control, net->boot->team[member]);
}

int gda_engine_late_forwarder(struct gda_engine *engine, bool first)
{
    const struct gda_bootstrap *boot = engine->net->boot;
    int late = -1;

    for (int member = 0; boot->forwards && member < boot->members; member++) {
        struct gda_forwarder *forwarder = &engine->forwarders[member];
        const struct gda_host_control *theirs = control_of_member(engine->net, member);
        if (first && forwarder->used)
            *forwarder = (struct gda_forwarder){
                .quiet_due = true, .awaited = gda_arch_load(&theirs->for_engine.sent) + 1};
        if (forwarder->quiet_due)
            forwarder->quiet_due =
                !hand_over(engine, member, &(struct gda_trigger){.opcode = GDA_DO_QUIET});
        /* Pairs with the release in report_forwarded. */
        if (gda_arch_load_acquire(&theirs->forwarded) < forwarder->awaited &&
            !gda_has_gone(engine->net->control, boot->team[member]))
            late = boot->team[member];
    }
    return late;
}

bool gda_engine_listen(struct gda_engine *engine)
{
    struct gda_message_queue *queue = &engine->net->control->own->for_engine;
    unsigned taken = 0;

    for (const struct gda_message *message; taken < BATCH && (message = gda_message_peek(queue));
         taken++) {
        struct gda_trigger trigger;
        bool handed = message->channel == GDA_TO_FORWARD;
        memcpy(&trigger, message->data, sizeof trigger);
        if (handed && trigger.opcode == GDA_DO_QUIET)
            engine->quiet_asked = gda_arch_load(&queue->taken) + 1;
        else if (!(handed ? dispatch(engine, &trigger, false, NULL, 0)
                          : gda_export_take(engine, message)))
            break;
        gda_message_drop(queue);
    }
    return taken;
}

bool gda_engine_tell(struct gda_engine *engine, int rank, const void *data, size_t bytes)
{
    struct gda_net *net = engine->net;
    struct gda_net_peer *peer = gda_peer_of(net, rank);
    struct gda_message *message = peer->channels && make_room(engine, peer->endpoints, MOST_TASKS)
                                      ? malloc(sizeof *message)
                                      : NULL;

    if (!message)
        return false;
    *message = (struct gda_message){net->boot->rank, GDA_TO_ENGINE, (uint16_t)bytes, {0}};
    memcpy(message->data, data, bytes);
    gda_arch_add(&net->messages, 1);
    enqueue(peer->endpoints, &(struct gda_task){.operand = (uintptr_t)message}, GDA_DO_MESSAGE);
    make_due(engine, peer->endpoints);
    return true; /* NOLINT(clang-analyzer-unix.Malloc): the task has the message */
}

static bool take_from(struct gda_engine *engine, enum gda_producer producer)
{
    struct gda_ring ring = engine->rings[producer];
    uint64_t *position = &engine->positions[producer], start = *position;
    struct gda_popped popped = {{0}};
    bool trusted = producer == GDA_HOST_RING || engine->net->device->gpu < 0;

    for (unsigned taken = 0; taken < BATCH; taken++) {
        unsigned slots = gda_ring_pop(ring, *position, &popped);
        if (!slots)
            break;
        struct gda_trigger trigger = gda_ring_decode(&popped);
        int forwarder = forwarder_of(engine->net->boot, &trigger);
        /* A full endpoint stalls the ring, which is the producers' back-pressure. */
        if (!(forwarder < 0 ? dispatch(engine, &trigger, trusted, ring.finished, *position + slots)
                            : hand_over(engine, forwarder, &trigger)))
            break;
        *position += slots;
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
    struct gda_endpoint *next = engine->first_due, *served = NULL;
    bool busy = false;

    engine->first_due = NULL;
    engine->last_due = &engine->first_due;
    for (struct gda_endpoint *endpoint = next; endpoint; endpoint = next) {
        const struct gda_net_peer *peer = endpoint->peer;
        next = endpoint->next_due;
        while (gda_endpoint_peek(endpoint) && gda_has_gone(engine->net->control, peer->rank))
            gda_endpoint_pop(engine->net, endpoint);
        bool progressed =
            gda_endpoint_peek(endpoint) && peer->transport->post(*peer->shared, endpoint);
        endpoint->due = false;
        busy |= progressed;
        /* Endpoints may share a queue, so the first that was served goes last next time. */
        if (progressed && !served)
            served = endpoint;
        else if (gda_endpoint_peek(endpoint))
            make_due(engine, endpoint);
    }
    if (served && gda_endpoint_peek(served))
        make_due(engine, served);
    return busy;
}

void gda_engine_discard(struct gda_engine *engine)
{
    enum gda_producer host = engine->net->device->gpu < 0 ? GDA_KERNELS_RING : GDA_HOST_RING;
    struct gda_popped popped = {{0}};

    for (unsigned slots;
         (slots = gda_ring_pop(engine->rings[host], engine->positions[host], &popped));) {
        struct gda_trigger trigger = gda_ring_decode(&popped);
        if (trigger.opcode == GDA_DO_MESSAGE)
            free((void *)trigger.operand);
        engine->positions[host] += slots;
    }
    engine->first_due = NULL;
    engine->last_due = &engine->first_due;
}

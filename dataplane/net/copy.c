/* The copy path: the origin's engine moves bytes between mapped windows with the GPU's copy
 * engines, or with memmove for host memory. Signals follow in the target's host control block. */
#include <stdlib.h>
#include <string.h>

#include <gdactl/device/rma/packet.h>

#include "dataplane/net/net.h"

/* The most that the CPU copies at once, so that a long copy does not delay other endpoints. */
#define PIECE (1U << 20)

/* One channel to a local rank. */
struct route {
    uint64_t sequence; /* of its last operation on the copy stream */
    bool copied;       /* it has been given a put since the last signal */
    /* Nobody else writes its signals, so it stores totals, which a GPU's stream can do too. */
    uint64_t totals[GDA_NET_SIGNALS];
};

struct copier {
    struct gda_net *net;
    struct route routes[];
};

static gda_status copy_open(struct gda_net *net, void **state)
{
    size_t endpoints = (size_t)net->boot->local_count * net->boot->channels;
    struct copier *copier = *state = calloc(1, sizeof *copier + endpoints * sizeof(struct route));
    bool allowed = net->boot->options.paths & GDA_PATH_COPY;
    /* A network can also carry the windows that a member cannot map, so it has first choice. */
    bool last = net->transports > 0 || !allowed;
    gda_status status = copier ? GDA_OK : gda_out_of_memory();

    if (copier)
        copier->net = net;
    for (int local = 0; status == GDA_OK && local < net->boot->local_count; local++) {
        struct gda_net_peer *peer = gda_peer_of(net, net->boot->local_ranks[local]);
        bool wanted =
            peer->path == GDA_PATH_NONE || (last && (allowed || local == net->boot->local_self));
        if (!peer->transport && wanted)
            gda_net_claim(net, peer, GDA_PATH_COPY);
    }
    if (allowed && net->boot->local_count < net->boot->connected)
        gda_skip_path(net->boot, GDA_PATH_COPY, "not every peer's memory can be mapped");
    return status;
}

/* These return false where the task must wait. */

static bool move(struct gda_net *net, struct route *route, struct gda_task *task, int peer)
{
    int self = net->boot->local_self;
    bool gets = task->opcode == GDA_DO_GET;
    struct gda_buffer_ref to = {task->to->memory.parts[gets ? self : peer].base, task->to_offset};
    struct gda_buffer_ref from = {task->from->memory.parts[gets ? peer : self].base,
                                  task->from_offset};
    size_t bytes = task->bytes < PIECE ? task->bytes : PIECE;

    route->copied |= task->to->on_gpu || task->from->on_gpu;
    if (task->has_word && task->to->on_gpu && net->device->backend->stream_store &&
        (uintptr_t)gda_buffer_address(to) % 8 == 0) {
        route->sequence =
            gda_copy_stream_store(&net->copy_stream, gda_buffer_address(to), task->word);
        return true;
    }
    if (task->to->on_gpu || task->from->on_gpu) {
        route->sequence = gda_copy_stream_copy(&net->copy_stream, to, from, task->bytes);
        return true;
    }
    if (!gda_copy_stream_done(&net->copy_stream, route->sequence))
        return false;
    memmove(gda_buffer_address(to), gda_buffer_address(from), bytes);
    task->to_offset += bytes;
    task->from_offset += bytes;
    task->bytes -= bytes;
    return !task->bytes;
}

static bool send_signal(struct gda_net *net, struct route *route, const struct gda_task *task,
                        const struct gda_endpoint *endpoint)
{
    const struct gda_part *host_control = &net->control->host.parts[endpoint->peer->local_index];
    size_t index =
        (size_t)gda_endpoint_number(net, net->own_peer, endpoint->channel) * GDA_NET_SIGNALS +
        task->signal;
    /* After GPU copies the signal goes in their stream, which is quicker than waiting for them. */
    bool in_stream = route->copied && net->device->backend->stream_store;

    if (!in_stream && !gda_copy_stream_done(&net->copy_stream, route->sequence))
        return false;
    route->copied = false;
    uint64_t total = route->totals[task->signal] += task->operand;
    if (in_stream)
        route->sequence = gda_copy_stream_store(
            &net->copy_stream,
            ((struct gda_host_control *)host_control->device_ptr)->signals + index, total);
    else /* Pairs with the acquire in gda_poll and gda_net_barrier. */
        gda_arch_store_release(((struct gda_host_control *)host_control->base)->signals + index,
                               total);
    return true;
}

static bool send_packet(struct gda_net *net, struct route *route, const struct gda_task *task,
                        char *to)
{
    const struct gda_backend *backend = net->device->backend;
    uint64_t words[2];

    gda_packet_store(words, task->operand, task->signal);
    if (task->to->on_gpu && backend->stream_store) {
        gda_copy_stream_store(&net->copy_stream, to, words[0]);
        route->sequence = gda_copy_stream_store(&net->copy_stream, to + 8, words[1]);
        return true;
    }
    if (!gda_copy_stream_done(&net->copy_stream, route->sequence))
        return false;
    if (task->to->on_gpu)
        net->copy_stream.failure = backend->copy(to, words, sizeof words);
    else
        gda_deliver_packet(to, words);
    return net->copy_stream.failure == GDA_OK;
}

static bool execute(struct copier *copier, struct gda_endpoint *endpoint, struct gda_task *task)
{
    struct gda_net *net = copier->net;
    int peer = endpoint->peer->local_index;
    struct route *route = &copier->routes[(size_t)peer * net->boot->channels + endpoint->channel];
    struct gda_host_control *host_control = gda_host_control_of(net->control, peer);
    char *to = task->to && task->opcode != GDA_DO_GET
                   ? task->to->memory.parts[peer].base + task->to_offset
                   : NULL;

    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return task->to && move(net, route, task, peer);
    case GDA_DO_SIGNAL: return send_signal(net, route, task, endpoint);
    case GDA_DO_PACKET: return to && send_packet(net, route, task, to);
    case GDA_DO_FENCE: gda_deliver_fence(net); return true;
    default: break;
    }
    if (!gda_copy_stream_done(&net->copy_stream, route->sequence))
        return false;
    if (task->opcode == GDA_DO_ACCUMULATE)
        return to && gda_deliver_accumulate(net, host_control, to, task->to->on_gpu, task->operand);
    if (task->opcode == GDA_DO_MESSAGE)
        return gda_message_push(host_control, (const struct gda_message *)task->operand);
    gda_endpoint_finish(endpoint, task);
    return true;
}

static bool copy_post(void *state, struct gda_endpoint *endpoint)
{
    struct copier *copier = state;
    struct gda_task *task = gda_endpoint_peek(endpoint);
    uint64_t taken = endpoint->taken, left = task->bytes;

    for (; task && execute(copier, endpoint, task); task = gda_endpoint_peek(endpoint))
        gda_endpoint_pop(copier->net, endpoint);
    if (endpoint->taken != taken)
        gda_count(&endpoint->counters.doorbells, 1);
    return !task || endpoint->taken != taken || task->bytes != left;
}

/* It needs no progress call: a task waits at the head of its endpoint until it can finish. */
const struct gda_transport gda_copy_transport = {
    .opens_alone = true,
    .open = copy_open,
    .post = copy_post,
    .close = free,
};

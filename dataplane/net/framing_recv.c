/* Parses and executes frames. It checks every field, and never waits for the sending half. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/net/frames.h"

/* The most reads in one call, so that a busy stream leaves time for the others. */
#define READS 4
/* Read ahead behind a long payload: the next frame, and little that is copied twice. */
#define LOOKAHEAD 256U

/* What became of a frame. */
enum outcome {
    DONE,
    LATER,
    BAD,
};

static bool find_range(const struct gda_framer *framer, const struct gda_frame *frame,
                       uint64_t bytes, struct gda_range *range)
{
    const struct gda_net *net = framer->net;
    const gda_window *window = gda_window_numbered(net->windows, frame->window);

    if (!window || !bytes || bytes > GDA_CHUNK_BYTES ||
        !gda_window_has(window, net->boot->rank, frame->offset, bytes))
        return false;
    *range = gda_range_in(window, frame->offset, bytes);
    return frame->kind != GDA_FRAME_ACCUMULATE || window->handle.atomics != GDA_ATOMICS_NONE;
}

static enum outcome take_request(struct gda_framer *framer, const struct gda_frame *frame)
{
    struct gda_range reply = {0};

    if (framer->requests_received - framer->replies_sent == GDA_OUTSTANDING ||
        (frame->kind == GDA_FRAME_GET && !find_range(framer, frame, frame->value, &reply)))
        return BAD;
    framer->replies[framer->requests_received++ % GDA_OUTSTANDING] = reply;
    return DONE;
}

/* Replies come in the order of their requests, and so carry no address. */
static enum outcome take_reply(struct gda_framer *framer, const struct gda_frame *frame)
{
    const struct gda_outstanding *request =
        &framer->outstanding[framer->replies_received % GDA_OUTSTANDING];
    const struct gda_task *task = &request->task;
    bool data = frame->kind == GDA_FRAME_DATA;

    if (framer->replies_received == framer->requests_sent || data != (task->opcode == GDA_DO_GET) ||
        (data && frame->value != task->bytes))
        return BAD;
    if (data)
        framer->payload = gda_range_in(task->to, task->to_offset, task->bytes);
    else if (request->endpoint)
        gda_endpoint_finish(request->endpoint, task);
    else
        *task->report = task->operand;
    framer->replies_received++;
    return DONE;
}

static enum outcome take_packet(struct gda_framer *framer, const struct gda_frame *frame,
                                const char *body)
{
    struct gda_range to;
    uint64_t words[2];
    size_t room;

    if (frame->value != sizeof words || !find_range(framer, frame, sizeof words, &to) ||
        (uintptr_t)gda_buffer_address(to.start) % 16)
        return BAD;
    memcpy(words, body, sizeof words);
    if (!to.on_gpu) {
        if (!gda_copy_stream_done(&framer->net->copy_stream, framer->last_copy))
            return LATER;
        gda_deliver_packet(gda_buffer_address(to.start), words);
        return DONE;
    }
    char *staged = gda_bounce_room(&framer->net->bounce, &room);
    if (!staged)
        return LATER;
    memcpy(staged, words, sizeof words);
    framer->last_copy = gda_bounce_deliver(&framer->net->bounce, to.start, sizeof words);
    return DONE;
}

static bool deliver_messages(struct gda_framer *framer)
{
    const struct gda_net *net = framer->net;
    unsigned held = framer->held;

    while (framer->held &&
           gda_message_push(net->control->own, &framer->messages[framer->first_held])) {
        framer->first_held = (framer->first_held + 1) % GDA_CREDITS;
        framer->held--;
        framer->owed++;
    }
    return framer->held != held;
}

static enum outcome take_message(struct gda_framer *framer, const struct gda_frame *frame,
                                 const char *body)
{
    struct gda_message *message =
        &framer->messages[(framer->first_held + framer->held) % GDA_CREDITS];

    if (framer->held + framer->owed >= GDA_CREDITS || frame->value > sizeof message->data ||
        (frame->channel >= framer->net->boot->channels && frame->channel != GDA_TO_ENGINE))
        return BAD;
    *message =
        (struct gda_message){framer->peer->rank, frame->channel, (uint16_t)frame->value, {0}};
    memcpy(message->data, body, frame->value);
    framer->held++;
    deliver_messages(framer);
    return DONE;
}

static enum outcome take_fault(const struct gda_framer *framer, const struct gda_frame *frame,
                               const char *body)
{
    char reason[GDA_ERROR_TEXT] = "";

    if (GDA_FAULT_STATUS(frame->offset) <= GDA_PENDING)
        return BAD;
    memcpy(reason, body, frame->value);
    gda_fault_raise(framer->net->control, frame->offset, reason);
    return DONE;
}

static enum outcome take_frame(struct gda_framer *framer, const struct gda_frame *frame,
                               const char *body)
{
    const struct gda_net *net = framer->net;
    struct gda_host_control *host_control = net->control->own;
    struct gda_range word;

    switch (frame->kind) {
    case GDA_FRAME_PUT:
        return find_range(framer, frame, frame->value, &framer->payload) ? DONE : BAD;
    case GDA_FRAME_PACKET: return take_packet(framer, frame, body);
    case GDA_FRAME_GET:
    case GDA_FRAME_FLUSH: return take_request(framer, frame);
    case GDA_FRAME_DATA:
    case GDA_FRAME_ACK: return take_reply(framer, frame);
    case GDA_FRAME_SIGNAL:
        if (framer->peer->path == GDA_PATH_MAPPED || frame->channel >= net->boot->channels ||
            frame->signal >= GDA_NET_SIGNALS)
            return BAD;
        gda_deliver_signal(host_control, gda_endpoint_number(net, framer->peer, frame->channel),
                           frame->signal, frame->value);
        return DONE;
    case GDA_FRAME_ACCUMULATE:
        if (!find_range(framer, frame, 8, &word) || (uintptr_t)gda_buffer_address(word.start) % 8)
            return BAD;
        return gda_deliver_accumulate(framer->net, host_control, gda_buffer_address(word.start),
                                      word.on_gpu, frame->value)
                   ? DONE
                   : LATER;
    case GDA_FRAME_FENCE: gda_deliver_fence(framer->net); return DONE;
    case GDA_FRAME_CREDIT:
        if (frame->value > GDA_CREDITS - framer->credits)
            return BAD;
        framer->credits += (unsigned)frame->value;
        return DONE;
    case GDA_FRAME_MESSAGE: return take_message(framer, frame, body);
    case GDA_FRAME_FAULT: return take_fault(framer, frame, body);
    default: return BAD;
    }
}

/* Where the payload's next bytes go. Empty while the GPU's copies are behind. */
static struct iovec payload_room(struct gda_framer *framer)
{
    struct iovec room = {gda_buffer_address(framer->payload.start), framer->payload.bytes};
    size_t bounce = 0;

    if (framer->payload.on_gpu) {
        room.iov_base = gda_bounce_room(&framer->net->bounce, &bounce);
        room.iov_len = MIN(bounce, room.iov_len);
    } else if (!gda_copy_stream_done(&framer->net->copy_stream, framer->last_copy)) {
        room.iov_len = 0;
    }
    return room;
}

static void payload_filled(struct gda_framer *framer, size_t bytes)
{
    if (framer->payload.on_gpu && bytes)
        framer->last_copy = gda_bounce_deliver(&framer->net->bounce, framer->payload.start, bytes);
    framer->payload.start.offset += bytes;
    framer->payload.bytes -= bytes;
}

static void refuse(struct gda_framer *framer, const struct gda_frame *frame)
{
    framer->refused = true;
    gda_count(&framer->peer->endpoints->counters.errors, 1);
    gda_net_fail(framer->net, framer->peer,
                 GDA_FAIL(GDA_ERR_INVALID,
                          "rank %d sent a frame that is not valid here (kind %u, window %u, "
                          "offset %" PRIu64 ", value %" PRIu64 ")",
                          framer->peer->rank, frame->kind, frame->window, frame->offset,
                          frame->value));
}

/* Executes every complete frame. Returns LATER where it has to stop short of that. */
static enum outcome parse(struct gda_framer *framer)
{
    struct gda_frame frame;

    while (framer->start < framer->end) {
        if (framer->payload.bytes) {
            struct iovec room = payload_room(framer);
            size_t bytes = MIN(framer->end - framer->start, room.iov_len);
            if (!bytes)
                return LATER;
            memcpy(room.iov_base, framer->in + framer->start, bytes);
            framer->start += bytes;
            payload_filled(framer, bytes);
            continue;
        }
        if (framer->end - framer->start < sizeof frame)
            break;
        memcpy(&frame, framer->in + framer->start, sizeof frame);
        bool has_body = frame.kind == GDA_FRAME_PACKET || frame.kind >= GDA_FRAME_MESSAGE;
        bool copies = frame.kind == GDA_FRAME_PUT || frame.kind == GDA_FRAME_DATA ||
                      frame.kind == GDA_FRAME_PACKET || frame.kind == GDA_FRAME_FENCE;
        enum outcome outcome = has_body && frame.value >= GDA_ERROR_TEXT ? BAD : DONE;
        size_t length = sizeof frame + (has_body ? frame.value : 0);
        if (outcome == DONE && framer->end - framer->start < length)
            break;
        /* The GPU's copies keep their order, and everything else waits for them. */
        if (!copies && !gda_copy_stream_done(&framer->net->copy_stream, framer->last_copy))
            return LATER;
        if (outcome == DONE)
            outcome = take_frame(framer, &frame, framer->in + framer->start + sizeof frame);
        if (outcome == BAD)
            refuse(framer, &frame);
        if (outcome != DONE)
            return outcome;
        framer->start += length;
    }
    return DONE;
}

/* Returns the bytes that it got, and says whether more may be waiting. */
static size_t read_more(struct gda_framer *framer, bool *more)
{
    struct iovec parts[2];
    unsigned count = 0;

    memmove(framer->in, framer->in + framer->start, framer->end - framer->start);
    framer->end -= framer->start;
    framer->start = 0;
    size_t ahead = GDA_IN_BYTES - framer->end, straight = 0;
    if (framer->payload.bytes > 4 * LOOKAHEAD) {
        parts[count++] = payload_room(framer);
        straight = parts[0].iov_len;
        ahead = straight == framer->payload.bytes ? LOOKAHEAD : 0;
    }
    if (ahead)
        parts[count++] = (struct iovec){framer->in + framer->end, ahead};
    framer->stalled = !straight && !ahead;

    size_t got = framer->stalled ? 0 : framer->ops->read(framer->ops, parts, count);
    if (straight)
        payload_filled(framer, MIN(got, straight));
    framer->end += got > straight ? got - straight : 0;
    *more = got && got == straight + ahead;
    return got;
}

bool gda_framer_receive(struct gda_framer *framer)
{
    size_t unparsed = framer->end - framer->start;
    bool more = !framer->refused, busy = deliver_messages(framer);

    framer->stalled = more && parse(framer) == LATER;
    busy |= framer->end - framer->start != unparsed;
    for (int reads = 0; more && !framer->stalled && !framer->refused && reads < READS; reads++) {
        if (!read_more(framer, &more))
            break;
        busy = true;
        framer->stalled = parse(framer) == LATER;
    }
    return busy;
}

bool gda_framer_must_receive(const struct gda_framer *framer)
{
    return framer->stalled || framer->held;
}

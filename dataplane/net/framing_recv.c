/* A wire's receiving half. It trusts no field, and never waits for the sending half. */
#include <inttypes.h>
#include <string.h>

#include "dataplane/net/frames.h"

/* Reads in one pull, so that a busy wire leaves time for the others. */
#define READS 4
/* Read ahead behind a long payload: the next frame, and little that is copied twice. */
#define LOOKAHEAD 256U

/* What became of a frame. */
enum outcome {
    DONE,
    LATER,
    BAD,
};

static char *address_of(struct gda_stretch stretch)
{
    return stretch.start.base + stretch.start.offset;
}

static bool find_stretch(const struct gda_wire *wire, const struct gda_frame *frame, uint64_t bytes,
                         struct gda_stretch *stretch)
{
    const gda_comm *comm = wire->engine->comm;
    const gda_window *window = gda_window_numbered(comm, frame->window);

    if (!window || !bytes || bytes > GDA_CHUNK_BYTES ||
        !gda_window_has(window, comm->handle.rank, frame->offset, bytes))
        return false;
    *stretch = (struct gda_stretch){{window->base, frame->offset}, bytes, window->on_gpu};
    return frame->kind != GDA_FRAME_ACCUMULATE || window->handle.agent != GDA_AGENT_NONE;
}

static enum outcome take_question(struct gda_wire *wire, const struct gda_frame *frame)
{
    struct gda_stretch reply = {0};

    if (wire->heard - wire->replied == GDA_QUESTIONS ||
        (frame->kind == GDA_FRAME_GET && !find_stretch(wire, frame, frame->value, &reply)))
        return BAD;
    wire->replies[wire->heard++ % GDA_QUESTIONS] = reply;
    return DONE;
}

/* Answers come in the order of their questions, and say nothing of where they go. */
static enum outcome take_answer(struct gda_wire *wire, const struct gda_frame *frame)
{
    const struct gda_question *question = &wire->questions[wire->answered % GDA_QUESTIONS];
    const struct gda_task *task = &question->task;
    bool data = frame->kind == GDA_FRAME_DATA;

    if (wire->answered == wire->asked || data != (task->opcode == GDA_DO_GET) ||
        (data && frame->value != task->bytes))
        return BAD;
    if (data)
        wire->payload =
            (struct gda_stretch){{task->to->base, task->to_offset}, task->bytes, task->to->on_gpu};
    else if (question->track)
        gda_track_finish(question->track, task);
    else
        *task->report = task->operand;
    wire->answered++;
    return DONE;
}

static enum outcome take_packet(struct gda_wire *wire, const struct gda_frame *frame,
                                const char *body)
{
    struct gda_stretch to;
    uint64_t words[2];
    size_t room;

    if (frame->value != sizeof words || !find_stretch(wire, frame, sizeof words, &to) ||
        (uintptr_t)address_of(to) % 16)
        return BAD;
    memcpy(words, body, sizeof words);
    if (!to.on_gpu) {
        if (!gda_mover_done(&wire->engine->mover, wire->landing))
            return LATER;
        gda_land_packet(address_of(to), words);
        return DONE;
    }
    char *staged = gda_staging_room(wire->engine->staging, &room);
    if (!staged)
        return LATER;
    memcpy(staged, words, sizeof words);
    wire->landing = gda_staging_land(wire->engine->staging, to.start, sizeof words);
    return DONE;
}

static bool deliver_letters(struct gda_wire *wire)
{
    const gda_comm *comm = wire->engine->comm;
    unsigned held = wire->held;

    while (wire->held && gda_letter_deliver(gda_lobby_of(comm, comm->near_self),
                                            &wire->letters[wire->first_held])) {
        wire->first_held = (wire->first_held + 1) % GDA_CREDITS;
        wire->held--;
        wire->owed++;
    }
    return wire->held != held;
}

static enum outcome take_message(struct gda_wire *wire, const struct gda_frame *frame,
                                 const char *body)
{
    struct gda_letter *letter = &wire->letters[(wire->first_held + wire->held) % GDA_CREDITS];

    if (wire->held + wire->owed >= GDA_CREDITS || frame->value > sizeof letter->data ||
        frame->channel >= wire->engine->comm->handle.channels)
        return BAD;
    *letter = (struct gda_letter){wire->link->rank, frame->channel, (uint16_t)frame->value, {0}};
    memcpy(letter->data, body, frame->value);
    wire->held++;
    deliver_letters(wire);
    return DONE;
}

static enum outcome take_fault(const struct gda_wire *wire, const struct gda_frame *frame,
                               const char *body)
{
    char note[GDA_MESSAGE] = "";

    if (GDA_FAULT_STATUS(frame->offset) <= GDA_PENDING)
        return BAD;
    memcpy(note, body, frame->value);
    gda_comm_raise(wire->engine->comm, frame->offset, note);
    return DONE;
}

static enum outcome take_frame(struct gda_wire *wire, const struct gda_frame *frame,
                               const char *body)
{
    const gda_comm *comm = wire->engine->comm;
    struct gda_lobby *lobby = gda_lobby_of(comm, comm->near_self);
    struct gda_stretch word;

    switch (frame->kind) {
    case GDA_FRAME_PUT: return find_stretch(wire, frame, frame->value, &wire->payload) ? DONE : BAD;
    case GDA_FRAME_PACKET: return take_packet(wire, frame, body);
    case GDA_FRAME_GET:
    case GDA_FRAME_ASK: return take_question(wire, frame);
    case GDA_FRAME_DATA:
    case GDA_FRAME_ANSWER: return take_answer(wire, frame);
    case GDA_FRAME_SIGNAL:
        if (wire->link->path == GDA_PATH_MAPPED || frame->channel >= comm->handle.channels ||
            frame->signal >= GDA_FAR_SIGNALS)
            return BAD;
        gda_land_signal(lobby, gda_track_number(comm, wire->link, frame->channel), frame->signal,
                        frame->value);
        return DONE;
    case GDA_FRAME_ACCUMULATE:
        if (!find_stretch(wire, frame, 8, &word) || (uintptr_t)address_of(word) % 8)
            return BAD;
        return gda_land_accumulate(wire->engine, lobby, address_of(word), word.on_gpu, frame->value)
                   ? DONE
                   : LATER;
    case GDA_FRAME_FENCE: gda_land_fence(wire->engine); return DONE;
    case GDA_FRAME_CREDIT:
        if (frame->value > GDA_CREDITS - wire->credits)
            return BAD;
        wire->credits += (unsigned)frame->value;
        return DONE;
    case GDA_FRAME_MESSAGE: return take_message(wire, frame, body);
    case GDA_FRAME_FAULT: return take_fault(wire, frame, body);
    default: return BAD;
    }
}

/* Where the payload's next bytes go. Empty while the GPU's copies are behind. */
static struct iovec payload_room(struct gda_wire *wire)
{
    struct iovec room = {address_of(wire->payload), wire->payload.bytes};
    size_t staging = 0;

    if (wire->payload.on_gpu) {
        room.iov_base = gda_staging_room(wire->engine->staging, &staging);
        room.iov_len = staging < room.iov_len ? staging : room.iov_len;
    } else if (!gda_mover_done(&wire->engine->mover, wire->landing)) {
        room.iov_len = 0;
    }
    return room;
}

static void payload_filled(struct gda_wire *wire, size_t bytes)
{
    if (wire->payload.on_gpu && bytes)
        wire->landing = gda_staging_land(wire->engine->staging, wire->payload.start, bytes);
    wire->payload.start.offset += bytes;
    wire->payload.bytes -= bytes;
}

static enum outcome take_payload(struct gda_wire *wire)
{
    struct iovec room = payload_room(wire);
    size_t have = wire->end - wire->start, bytes = have < room.iov_len ? have : room.iov_len;

    if (!bytes)
        return LATER;
    memcpy(room.iov_base, wire->in + wire->start, bytes);
    wire->start += bytes;
    payload_filled(wire, bytes);
    return DONE;
}

static void refuse(struct gda_wire *wire, const struct gda_frame *frame)
{
    wire->refused = true;
    gda_count(&wire->link->tracks->counters.errors, 1);
    gda_engine_fail(wire->engine, wire->link,
                    GDA_FAIL(GDA_ERR_INVALID,
                             "rank %d sent a frame that is not valid here (kind %u, window %u, "
                             "offset %" PRIu64 ", value %" PRIu64 ")",
                             wire->link->rank, frame->kind, frame->window, frame->offset,
                             frame->value));
}

/* Takes all that is whole. Returns LATER where it has to stop short of that. */
static enum outcome parse(struct gda_wire *wire)
{
    struct gda_frame frame;

    while (wire->start < wire->end) {
        if (wire->payload.bytes) {
            if (take_payload(wire) == LATER)
                return LATER;
            continue;
        }
        if (wire->end - wire->start < sizeof frame)
            break;
        memcpy(&frame, wire->in + wire->start, sizeof frame);
        bool has_body = frame.kind == GDA_FRAME_PACKET || frame.kind >= GDA_FRAME_MESSAGE;
        bool copies = frame.kind == GDA_FRAME_PUT || frame.kind == GDA_FRAME_DATA ||
                      frame.kind == GDA_FRAME_PACKET || frame.kind == GDA_FRAME_FENCE;
        enum outcome outcome = has_body && frame.value >= GDA_MESSAGE ? BAD : DONE;
        size_t length = sizeof frame + (has_body ? frame.value : 0);
        if (outcome == DONE && wire->end - wire->start < length)
            break;
        /* The GPU's copies keep their order, and everything else waits for them. */
        if (!copies && !gda_mover_done(&wire->engine->mover, wire->landing))
            return LATER;
        if (outcome == DONE)
            outcome = take_frame(wire, &frame, wire->in + wire->start + sizeof frame);
        if (outcome == BAD)
            refuse(wire, &frame);
        if (outcome != DONE)
            return outcome;
        wire->start += length;
    }
    return DONE;
}

/* Returns the bytes that it got, and says whether more may be waiting. */
static size_t read_more(struct gda_wire *wire, bool *more)
{
    struct iovec parts[2];
    unsigned count = 0;

    memmove(wire->in, wire->in + wire->start, wire->end - wire->start);
    wire->end -= wire->start;
    wire->start = 0;
    size_t ahead = GDA_IN_BYTES - wire->end, straight = 0;
    if (wire->payload.bytes > 4 * LOOKAHEAD) {
        parts[count++] = payload_room(wire);
        straight = parts[0].iov_len;
        ahead = straight == wire->payload.bytes ? LOOKAHEAD : 0;
    }
    if (ahead)
        parts[count++] = (struct iovec){wire->in + wire->end, ahead};
    wire->stalled = !straight && !ahead;

    size_t got = wire->stalled ? 0 : wire->carrier->read(wire->carrier, parts, count);
    if (straight)
        payload_filled(wire, got < straight ? got : straight);
    wire->end += got > straight ? got - straight : 0;
    *more = got && got == straight + ahead;
    return got;
}

bool gda_wire_pull(struct gda_wire *wire)
{
    size_t unparsed = wire->end - wire->start;
    bool more = !wire->refused, busy = deliver_letters(wire);

    wire->stalled = more && parse(wire) == LATER;
    busy |= wire->end - wire->start != unparsed;
    for (int reads = 0; more && !wire->stalled && !wire->refused && reads < READS; reads++) {
        if (!read_more(wire, &more))
            break;
        busy = true;
        wire->stalled = parse(wire) == LATER;
    }
    return busy;
}

bool gda_wire_must_pull(const struct gda_wire *wire)
{
    return wire->stalled || wire->held;
}

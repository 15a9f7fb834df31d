/* A wire's sending half. One batch fills, from the GPU too, while the other is written. */
#include <stdlib.h>
#include <string.h>

#include <gdactl/device/packet.h>

#include "dataplane/net/frames.h"

/* Up to this, copying a payload behind its frame is cheaper than another part in the write. */
#define SMALL 1024U

gda_status gda_wire_open(struct gda_engine *engine, struct gda_link *link,
                         struct gda_carrier *carrier, struct gda_wire **wire)
{
    if (engine->comm->device >= 0 && !engine->staging)
        GDA_TRY(gda_staging_open(&engine->mover, &engine->staging));
    struct gda_wire *made = calloc(1, sizeof *made);
    if (!made)
        return gda_out_of_memory();
    made->engine = engine;
    made->link = link;
    made->carrier = carrier;
    made->credits = GDA_CREDITS;
    /* Just short of wrapping, so that every wire tests that. */
    made->asked = made->answered = made->heard = made->replied = -UINT64_C(3);
    *wire = made;
    return GDA_OK;
}

void gda_wire_close(struct gda_wire *wire)
{
    free(wire);
}

static void add_part(struct gda_batch *batch, char *start, size_t bytes)
{
    struct iovec *last = batch->count ? &batch->parts[batch->count - 1] : NULL;

    if (last && (char *)last->iov_base + last->iov_len == start)
        last->iov_len += bytes;
    else
        batch->parts[batch->count++] = (struct iovec){start, bytes};
    batch->total += bytes;
}

static void add_copy(struct gda_batch *batch, const void *from, size_t bytes)
{
    memcpy(batch->bytes + batch->used, from, bytes);
    add_part(batch, batch->bytes + batch->used, bytes);
    batch->used += bytes;
}

static bool has_room(struct gda_wire *wire, struct gda_batch *batch, struct gda_stretch payload)
{
    if (batch->used + sizeof(struct gda_frame) + SMALL > GDA_BATCH_BYTES ||
        batch->count + 2 > GDA_BATCH_PARTS || batch->total >= 2 * GDA_CHUNK_BYTES)
        return false;
    if (!payload.on_gpu)
        return true;
    if (!batch->chunk)
        batch->chunk = gda_staging_borrow(wire->engine->staging);
    return batch->chunk && batch->staged + payload.bytes <= GDA_CHUNK_BYTES;
}

static bool add_frame(struct gda_wire *wire, struct gda_frame frame, struct gda_stretch payload)
{
    struct gda_batch *batch = &wire->batches[wire->filling];

    if (!has_room(wire, batch, payload))
        return false;
    add_copy(batch, &frame, sizeof frame);
    if (payload.on_gpu) {
        struct gda_spot staged = {batch->chunk, batch->staged};
        batch->ready = gda_mover_copy(&wire->engine->mover, staged, payload.start, payload.bytes);
        batch->staged += (payload.bytes + 15) / 16 * 16;
        add_part(batch, staged.base + staged.offset, payload.bytes);
    } else if (payload.bytes > SMALL) {
        add_part(batch, payload.start.base + payload.start.offset, payload.bytes);
    } else if (payload.bytes) {
        add_copy(batch, payload.start.base + payload.start.offset, payload.bytes);
    }
    return true;
}

static const struct gda_stretch nothing;

/* Bytes that are few enough to be copied at once. */
static struct gda_stretch body(const void *start, size_t bytes)
{
    return (struct gda_stretch){{(char *)start, 0}, bytes, false};
}

/* Credits go back several at a time, and long before the other end can have run out. */
static bool owes_credit(const struct gda_wire *wire)
{
    return wire->owed >= GDA_CREDITS / 4;
}

static void add_replies(struct gda_wire *wire)
{
    if (owes_credit(wire) &&
        add_frame(wire, (struct gda_frame){GDA_FRAME_CREDIT, .value = wire->owed}, nothing))
        wire->owed = 0;
    for (; wire->replied != wire->heard; wire->replied++) {
        struct gda_stretch reply = wire->replies[wire->replied % GDA_QUESTIONS];
        struct gda_frame frame = {.kind = reply.bytes ? GDA_FRAME_DATA : GDA_FRAME_ANSWER,
                                  .value = reply.bytes};
        if (!add_frame(wire, frame, reply))
            return;
    }
}

static bool ask(struct gda_wire *wire, struct gda_frame frame, struct gda_question question)
{
    if (wire->asked - wire->answered == GDA_QUESTIONS || !add_frame(wire, frame, nothing))
        return false;
    wire->questions[wire->asked++ % GDA_QUESTIONS] = question;
    return true;
}

static bool add_piece(struct gda_wire *wire, struct gda_track *track, const struct gda_task *piece)
{
    if (piece->opcode == GDA_DO_GET)
        return ask(wire,
                   (struct gda_frame){GDA_FRAME_GET, piece->from->handle.number,
                                      .offset = piece->from_offset, .value = piece->bytes},
                   (struct gda_question){track, *piece});
    return add_frame(wire,
                     (struct gda_frame){GDA_FRAME_PUT, piece->to->handle.number,
                                        .offset = piece->to_offset, .value = piece->bytes},
                     piece->has_word ? body(&piece->word, 8)
                                     : (struct gda_stretch){{piece->from->base, piece->from_offset},
                                                            piece->bytes,
                                                            piece->from->on_gpu});
}

static bool add_transfer(struct gda_wire *wire, struct gda_track *track, struct gda_task *task)
{
    while (task->bytes) {
        struct gda_task piece = *task;
        piece.bytes = task->bytes < GDA_CHUNK_BYTES ? task->bytes : GDA_CHUNK_BYTES;
        if (!add_piece(wire, track, &piece))
            return false;
        task->to_offset += piece.bytes;
        task->from_offset += piece.bytes;
        task->bytes -= piece.bytes;
    }
    return true;
}

bool gda_wire_take(struct gda_wire *wire, struct gda_track *track, struct gda_task *task)
{
    struct gda_frame frame = {
        .channel = (uint16_t)track->channel,
        .offset = task->to_offset,
        .value = task->operand,
    };
    struct gda_letter *letter = (struct gda_letter *)task->operand;
    uint64_t words[2];

    add_replies(wire); /* or a stream of tasks would keep them out */
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return add_transfer(wire, track, task);
    case GDA_DO_SIGNAL:
        frame.kind = GDA_FRAME_SIGNAL;
        frame.signal = (uint16_t)task->signal;
        return add_frame(wire, frame, nothing);
    case GDA_DO_ACCUMULATE:
        frame.kind = GDA_FRAME_ACCUMULATE;
        frame.window = task->to->handle.number;
        return add_frame(wire, frame, nothing);
    case GDA_DO_PACKET:
        frame.kind = GDA_FRAME_PACKET;
        frame.window = task->to->handle.number;
        frame.value = sizeof words;
        gda_packet_store(words, task->operand, task->signal);
        return add_frame(wire, frame, body(words, sizeof words));
    case GDA_DO_MESSAGE:
        frame = (struct gda_frame){GDA_FRAME_MESSAGE, .channel = letter->channel,
                                   .value = letter->bytes};
        if (!wire->credits || !add_frame(wire, frame, body(letter->data, letter->bytes)))
            return false;
        wire->credits--;
        return true;
    case GDA_DO_FENCE: return add_frame(wire, (struct gda_frame){.kind = GDA_FRAME_FENCE}, nothing);
    default:
        return ask(wire, (struct gda_frame){.kind = GDA_FRAME_ASK},
                   (struct gda_question){track, *task});
    }
}

bool gda_wire_mark(struct gda_wire *wire, uint64_t *word, uint64_t value)
{
    return ask(wire, (struct gda_frame){.kind = GDA_FRAME_ASK},
               (struct gda_question){.task = {GDA_DO_FLUSH, .operand = value, .report = word}});
}

/* Returns whether the batch is empty afterwards. */
static bool write_batch(struct gda_wire *wire, struct gda_batch *batch, bool *busy)
{
    if (batch->next < batch->count && gda_mover_done(&wire->engine->mover, batch->ready)) {
        size_t wrote = wire->carrier->write(wire->carrier, batch->parts + batch->next,
                                            batch->count - batch->next);
        *busy |= wrote > 0;
        while (wrote) {
            struct iovec *part = &batch->parts[batch->next];
            size_t bytes = wrote < part->iov_len ? wrote : part->iov_len;
            *part = (struct iovec){(char *)part->iov_base + bytes, part->iov_len - bytes};
            batch->next += !part->iov_len;
            wrote -= bytes;
        }
    }
    if (batch->next < batch->count)
        return false;
    if (batch->chunk)
        gda_staging_return(wire->engine->staging, batch->chunk);
    memset(batch, 0, offsetof(struct gda_batch, parts));
    return true;
}

static bool write_batches(struct gda_wire *wire)
{
    bool busy = false;

    if (write_batch(wire, &wire->batches[!wire->filling], &busy) &&
        wire->batches[wire->filling].count) {
        wire->filling = !wire->filling;
        write_batch(wire, &wire->batches[!wire->filling], &busy);
    }
    return busy;
}

bool gda_wire_push(struct gda_wire *wire)
{
    add_replies(wire);
    return write_batches(wire);
}

bool gda_wire_must_push(const struct gda_wire *wire)
{
    return wire->batches[0].count || wire->batches[1].count || wire->replied != wire->heard ||
           owes_credit(wire);
}

bool gda_wire_tell(struct gda_wire *wire, uint64_t fault, const char *note)
{
    struct gda_stretch text = body(note, strnlen(note, GDA_MESSAGE - 1));

    wire->replied = wire->heard;
    wire->owed = 0;
    if (!wire->told)
        wire->told = add_frame(
            wire, (struct gda_frame){GDA_FRAME_FAULT, .offset = fault, .value = text.bytes}, text);
    write_batches(wire);
    return wire->told && !gda_wire_must_push(wire);
}

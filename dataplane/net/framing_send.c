/* Turns tasks into frames, double-buffered: one batch fills while the other is written. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include <gdactl/device/rma/packet.h>

#include "dataplane/net/frames.h"

/* Up to this, copying a payload behind its frame is cheaper than another part in the write. */
#define SMALL 1024U

gda_status gda_framer_open(struct gda_net *net, struct gda_net_peer *peer,
                           struct gda_stream_ops *ops, struct gda_framer **framer)
{
    struct gda_framer *made = *framer = calloc(1, sizeof *made);

    if (!made)
        return gda_out_of_memory();
    made->net = net;
    made->peer = peer;
    made->ops = ops;
    made->credits = GDA_CREDITS;
    /* Just short of wrapping, so that every framer tests that. */
    made->requests_sent = made->replies_received = made->requests_received = made->replies_sent =
        -UINT64_C(3);
    return GDA_OK;
}

static void add_part(struct gda_batch *batch, char *start, size_t bytes, bool in_place)
{
    struct iovec *last = batch->count ? &batch->parts[batch->count - 1] : NULL;

    if (last && (char *)last->iov_base + last->iov_len == start &&
        batch->in_place >> (batch->count - 1) == in_place) {
        last->iov_len += bytes;
    } else {
        batch->in_place |= (uint64_t)in_place << batch->count;
        batch->parts[batch->count++] = (struct iovec){start, bytes};
    }
    batch->total += bytes;
}

static void add_copy(struct gda_batch *batch, const void *from, size_t bytes)
{
    memcpy(batch->bytes + batch->used, from, bytes);
    add_part(batch, batch->bytes + batch->used, bytes, false);
    batch->used += bytes;
}

static bool has_room(struct gda_framer *framer, struct gda_batch *batch, struct gda_range payload)
{
    if (batch->used + sizeof(struct gda_frame) + SMALL > GDA_BATCH_BYTES ||
        batch->count + 2 > GDA_BATCH_PARTS || batch->total >= 2 * GDA_CHUNK_BYTES)
        return false;
    if (!payload.on_gpu)
        return true;
    if (!batch->chunk)
        batch->chunk = gda_bounce_get(&framer->net->bounce);
    return batch->chunk && batch->staged + payload.bytes <= GDA_CHUNK_BYTES;
}

static bool add_frame(struct gda_framer *framer, struct gda_frame frame, struct gda_range payload)
{
    struct gda_batch *batch = &framer->batches[framer->filling];

    if (!has_room(framer, batch, payload))
        return false;
    add_copy(batch, &frame, sizeof frame);
    if (payload.on_gpu) {
        struct gda_buffer_ref staged = {batch->chunk, batch->staged};
        batch->ready =
            gda_copy_stream_copy(&framer->net->copy_stream, staged, payload.start, payload.bytes);
        batch->staged += (payload.bytes + 15) / 16 * 16;
        add_part(batch, gda_buffer_address(staged), payload.bytes, false);
    } else if (payload.bytes > SMALL) {
        /* After a failure, a program could change its own window before the other end has it. */
        add_part(batch, gda_buffer_address(payload.start), payload.bytes, payload.staging);
    } else if (payload.bytes) {
        add_copy(batch, gda_buffer_address(payload.start), payload.bytes);
    }
    return true;
}

static const struct gda_range nothing;

/* Bytes that are few enough to be copied at once. */
static struct gda_range body(const void *start, size_t bytes)
{
    return (struct gda_range){{(char *)start, 0}, bytes, .on_gpu = false};
}

/* Credits go back several at a time, and long before the other end can have run out. */
static bool owes_credit(const struct gda_framer *framer)
{
    return framer->owed >= GDA_CREDITS / 4;
}

static void add_replies(struct gda_framer *framer)
{
    if (owes_credit(framer) &&
        add_frame(framer, (struct gda_frame){GDA_FRAME_CREDIT, .value = framer->owed}, nothing))
        framer->owed = 0;
    for (; framer->replies_sent != framer->requests_received; framer->replies_sent++) {
        struct gda_range reply = framer->replies[framer->replies_sent % GDA_OUTSTANDING];
        struct gda_frame frame = {.kind = reply.bytes ? GDA_FRAME_DATA : GDA_FRAME_ACK,
                                  .value = reply.bytes};
        if (!add_frame(framer, frame, reply))
            return;
    }
}

static bool add_request(struct gda_framer *framer, struct gda_frame frame,
                        struct gda_outstanding request)
{
    if (framer->requests_sent - framer->replies_received == GDA_OUTSTANDING ||
        !add_frame(framer, frame, nothing))
        return false;
    framer->outstanding[framer->requests_sent++ % GDA_OUTSTANDING] = request;
    return true;
}

static bool add_piece(struct gda_framer *framer, struct gda_endpoint *endpoint,
                      const struct gda_task *piece)
{
    if (piece->opcode == GDA_DO_GET)
        return add_request(framer,
                           (struct gda_frame){GDA_FRAME_GET, piece->from->handle.number,
                                              .offset = piece->from_offset, .value = piece->bytes},
                           (struct gda_outstanding){endpoint, *piece});
    return add_frame(framer,
                     (struct gda_frame){GDA_FRAME_PUT, piece->to->handle.number,
                                        .offset = piece->to_offset, .value = piece->bytes},
                     piece->has_word ? body(&piece->word, 8)
                                     : gda_range_in(piece->from, piece->from_offset, piece->bytes));
}

static bool add_transfer(struct gda_framer *framer, struct gda_endpoint *endpoint,
                         struct gda_task *task)
{
    while (task->bytes) {
        struct gda_task piece = *task;
        piece.bytes = MIN(task->bytes, GDA_CHUNK_BYTES);
        if (!add_piece(framer, endpoint, &piece))
            return false;
        task->to_offset += piece.bytes;
        task->from_offset += piece.bytes;
        task->bytes -= piece.bytes;
    }
    return true;
}

bool gda_framer_post(struct gda_framer *framer, struct gda_endpoint *endpoint,
                     struct gda_task *task)
{
    struct gda_frame frame = {
        .channel = (uint16_t)endpoint->channel,
        .offset = task->to_offset,
        .value = task->operand,
    };
    struct gda_message *message = (struct gda_message *)task->operand;
    uint64_t words[2];

    add_replies(framer); /* or a steady flow of tasks would starve them */
    switch (task->opcode) {
    case GDA_DO_PUT:
    case GDA_DO_GET: return add_transfer(framer, endpoint, task);
    case GDA_DO_SIGNAL:
        frame.kind = GDA_FRAME_SIGNAL;
        frame.signal = (uint16_t)task->signal;
        return add_frame(framer, frame, nothing);
    case GDA_DO_ACCUMULATE:
        frame.kind = GDA_FRAME_ACCUMULATE;
        frame.window = task->to->handle.number;
        return add_frame(framer, frame, nothing);
    case GDA_DO_PACKET:
        frame.kind = GDA_FRAME_PACKET;
        frame.window = task->to->handle.number;
        frame.value = sizeof words;
        gda_packet_store(words, task->operand, task->signal);
        return add_frame(framer, frame, body(words, sizeof words));
    case GDA_DO_MESSAGE:
        frame = (struct gda_frame){GDA_FRAME_MESSAGE, .channel = message->channel,
                                   .value = message->bytes};
        if (!framer->credits || !add_frame(framer, frame, body(message->data, message->bytes)))
            return false;
        framer->credits--;
        return true;
    case GDA_DO_FENCE:
        return add_frame(framer, (struct gda_frame){.kind = GDA_FRAME_FENCE}, nothing);
    default:
        return add_request(framer, (struct gda_frame){.kind = GDA_FRAME_FLUSH},
                           (struct gda_outstanding){endpoint, *task});
    }
}

bool gda_framer_mark(struct gda_framer *framer, uint64_t *word, uint64_t value)
{
    return add_request(
        framer, (struct gda_frame){.kind = GDA_FRAME_FLUSH},
        (struct gda_outstanding){.task = {GDA_DO_FLUSH, .operand = value, .report = word}});
}

/* Returns whether the batch is empty afterwards. */
static bool write_batch(struct gda_framer *framer, struct gda_batch *batch, bool *busy)
{
    if (batch->next < batch->count &&
        gda_copy_stream_done(&framer->net->copy_stream, batch->ready)) {
        struct gda_parts_out parts = {batch->parts + batch->next, batch->count - batch->next,
                                      batch->in_place >> batch->next};
        size_t wrote = framer->ops->write(framer->ops, parts);
        *busy |= wrote > 0;
        while (wrote) {
            struct iovec *part = &batch->parts[batch->next];
            size_t bytes = MIN(wrote, part->iov_len);
            *part = (struct iovec){(char *)part->iov_base + bytes, part->iov_len - bytes};
            batch->next += !part->iov_len;
            wrote -= bytes;
        }
    }
    if (batch->next < batch->count)
        return false;
    if (batch->chunk)
        gda_bounce_put(&framer->net->bounce, batch->chunk);
    memset(batch, 0, offsetof(struct gda_batch, parts));
    return true;
}

static bool write_batches(struct gda_framer *framer)
{
    bool busy = false;

    if (write_batch(framer, &framer->batches[!framer->filling], &busy) &&
        framer->batches[framer->filling].count) {
        framer->filling = !framer->filling;
        write_batch(framer, &framer->batches[!framer->filling], &busy);
    }
    return busy;
}

bool gda_framer_send(struct gda_framer *framer)
{
    add_replies(framer);
    return write_batches(framer);
}

bool gda_framer_must_send(const struct gda_framer *framer)
{
    return framer->batches[0].count || framer->batches[1].count ||
           framer->replies_sent != framer->requests_received || owes_credit(framer);
}

bool gda_framer_send_fault(struct gda_framer *framer, uint64_t fault, const char *reason)
{
    struct gda_range text = body(reason, strnlen(reason, GDA_ERROR_TEXT - 1));

    framer->replies_sent = framer->requests_received;
    framer->owed = 0;
    if (!framer->fault_sent)
        framer->fault_sent = add_frame(
            framer, (struct gda_frame){GDA_FRAME_FAULT, .offset = fault, .value = text.bytes},
            text);
    write_batches(framer);
    return framer->fault_sent && !gda_framer_must_send(framer);
}

/* Batches copies and stores on a GPU stream, and tracks their completion with one event. */
#include "dataplane/net/copy_stream.h"

#include <string.h>

#include "dataplane/base/error.h"

#define SHORT_UPLOAD (64U << 10)

static void enter(const struct gda_copy_stream *copies)
{
    if (copies->context)
        copies->backend->context_push(copies->context);
}

static void leave(const struct gda_copy_stream *copies)
{
    if (copies->context)
        copies->backend->context_pop();
}

gda_status gda_copy_stream_open(struct gda_copy_stream *copies, const struct gda_backend *backend,
                                void *context)
{
    *copies = (struct gda_copy_stream){.backend = backend, .context = context};
    enter(copies);
    gda_status status = backend->stream_open(&copies->stream);
    if (status == GDA_OK)
        status = backend->event_open(&copies->event);
    leave(copies);
    return status;
}

void gda_copy_stream_close(struct gda_copy_stream *copies)
{
    enter(copies);
    if (copies->stream) {
        copies->backend->queue_sync(NULL, copies->stream);
        copies->backend->stream_close(copies->stream);
    }
    if (copies->event)
        copies->backend->event_close(copies->event);
    leave(copies);
    *copies = (struct gda_copy_stream){0};
}

/* The driver gives a short copy from the host to the SMs, where a second context waits milliseconds
 * for its turn. Rows go to a copy engine. They split no packet, nor a word that was put whole. */
static gda_status upload_short(const struct gda_copy_stream *copies, char *to, const char *from,
                               size_t bytes)
{
    const struct gda_backend *backend = copies->backend;
    size_t tail = bytes % 16, head = bytes - tail;
    struct gda_store last = {to + head, 0};

    if (head)
        GDA_TRY(backend->stream_copy_rows(to, from, head / 2, 2, copies->stream));
    if (tail == sizeof last.value && (uintptr_t)last.word % sizeof last.value == 0) {
        memcpy(&last.value, from + head, tail);
        return backend->stream_store(&last, 1, copies->stream);
    }
    return tail ? backend->stream_copy_rows(to + head, from + head, 1, tail, copies->stream)
                : GDA_OK;
}

void gda_copy_stream_submit(struct gda_copy_stream *copies)
{
    if (!copies->bytes && !copies->store_count)
        return;
    enter(copies);
    if (copies->bytes && copies->failure == GDA_OK) {
        char *to = gda_buffer_address(copies->to), *from = gda_buffer_address(copies->from);
        copies->failure =
            copies->context && copies->from_bounce && copies->bytes < SHORT_UPLOAD
                ? upload_short(copies, to, from, copies->bytes)
                : copies->backend->stream_copy(to, from, copies->bytes, copies->stream);
    }
    if (copies->store_count && copies->failure == GDA_OK)
        copies->failure =
            copies->backend->stream_store(copies->stores, copies->store_count, copies->stream);
    leave(copies);
    copies->bytes = copies->store_count = 0;
    copies->from_bounce = false;
}

static gda_status add_in_stream(const struct gda_copy_stream *copies, void *word, uint64_t value)
{
    struct gda_store sum = {word, 0};

    GDA_TRY(copies->backend->stream_copy(&sum.value, word, sizeof value, copies->stream));
    GDA_TRY(copies->backend->queue_sync(NULL, copies->stream));
    sum.value += value;
    GDA_TRY(copies->backend->stream_store(&sum, 1, copies->stream));
    return copies->backend->queue_sync(NULL, copies->stream);
}

gda_status gda_copy_stream_add(struct gda_copy_stream *copies, void *word, uint64_t value)
{
    uint64_t sum = 0;

    if (copies->context) {
        enter(copies);
        gda_status status = add_in_stream(copies, word, value);
        leave(copies);
        return status;
    }
    GDA_TRY(copies->backend->copy(&sum, word, sizeof sum));
    sum += value;
    return copies->backend->copy(word, &sum, sizeof sum);
}

static bool follows(struct gda_buffer_ref next, struct gda_buffer_ref first, size_t bytes)
{
    return next.base == first.base && next.offset == first.offset + bytes;
}

uint64_t gda_copy_stream_copy(struct gda_copy_stream *copies, struct gda_buffer_ref to,
                              struct gda_buffer_ref from, size_t bytes)
{
    /* Within one allocation, the second copy could read what the first one writes. */
    if (!copies->bytes || copies->store_count || to.base == from.base ||
        !follows(to, copies->to, copies->bytes) || !follows(from, copies->from, copies->bytes)) {
        gda_copy_stream_submit(copies);
        copies->to = to;
        copies->from = from;
    }
    copies->bytes += bytes;
    return ++copies->issued;
}

uint64_t gda_copy_stream_store(struct gda_copy_stream *copies, void *word, uint64_t value)
{
    if (copies->store_count == GDA_BATCHED_STORES)
        gda_copy_stream_submit(copies);
    copies->stores[copies->store_count++] = (struct gda_store){word, value};
    return ++copies->issued;
}

/* One event is enough: it is recorded again whenever somebody waits for more than it covered. */
bool gda_copy_stream_done(struct gda_copy_stream *copies, uint64_t sequence)
{
    while (sequence > copies->done && copies->failure == GDA_OK) {
        if (copies->marked == copies->done) {
            gda_copy_stream_submit(copies);
            copies->marked = copies->issued;
            enter(copies);
            if (copies->failure == GDA_OK)
                copies->failure = copies->backend->event_record(copies->event, copies->stream);
            leave(copies);
            break;
        }
        enter(copies);
        gda_status status = copies->backend->event_test(copies->event);
        leave(copies);
        if (status == GDA_PENDING)
            break;
        copies->failure = status;
        if (status == GDA_OK)
            copies->done = copies->marked;
    }
    return sequence <= copies->done;
}

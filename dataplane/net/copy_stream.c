/* Batches copies and stores on a GPU stream, and tracks their completion with one event. */
#include "dataplane/net/copy_stream.h"

#include "dataplane/base/error.h"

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

void gda_copy_stream_submit(struct gda_copy_stream *copies)
{
    if (!copies->bytes && !copies->store_count)
        return;
    enter(copies);
    if (copies->bytes && copies->failure == GDA_OK)
        copies->failure = copies->backend->stream_copy(gda_buffer_address(copies->to),
                                                       gda_buffer_address(copies->from),
                                                       copies->bytes, copies->stream);
    if (copies->store_count && copies->failure == GDA_OK)
        copies->failure =
            copies->backend->stream_store(copies->stores, copies->store_count, copies->stream);
    leave(copies);
    copies->bytes = copies->store_count = 0;
}

gda_status gda_copy_stream_copy_now(struct gda_copy_stream *copies, void *to, const void *from,
                                    size_t bytes)
{
    if (!copies->context)
        return copies->backend->copy(to, from, bytes);
    enter(copies);
    gda_status status = copies->backend->stream_copy(to, from, bytes, copies->stream);
    if (status == GDA_OK)
        status = copies->backend->queue_sync(NULL, copies->stream);
    leave(copies);
    return status;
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

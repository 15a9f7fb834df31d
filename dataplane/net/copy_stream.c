/* Batches copies and stores on a GPU stream, and tracks their completion with one event. */
#include "dataplane/net/copy_stream.h"

#include "dataplane/base/error.h"

gda_status gda_copy_stream_open(struct gda_copy_stream *copy_stream,
                                const struct gda_backend *backend)
{
    *copy_stream = (struct gda_copy_stream){.backend = backend};
    GDA_TRY(backend->stream_open(&copy_stream->stream));
    return backend->event_open(&copy_stream->event);
}

void gda_copy_stream_close(struct gda_copy_stream *copy_stream)
{
    if (copy_stream->stream) {
        copy_stream->backend->queue_sync(NULL, copy_stream->stream);
        copy_stream->backend->stream_close(copy_stream->stream);
    }
    if (copy_stream->event)
        copy_stream->backend->event_close(copy_stream->event);
    *copy_stream = (struct gda_copy_stream){0};
}

void gda_copy_stream_submit(struct gda_copy_stream *copy_stream)
{
    if (copy_stream->bytes && copy_stream->failure == GDA_OK)
        copy_stream->failure =
            copy_stream->backend->stream_copy(copy_stream->to.base + copy_stream->to.offset,
                                              copy_stream->from.base + copy_stream->from.offset,
                                              copy_stream->bytes, copy_stream->stream);
    if (copy_stream->store_count && copy_stream->failure == GDA_OK)
        copy_stream->failure = copy_stream->backend->stream_store(
            copy_stream->stores, copy_stream->store_count, copy_stream->stream);
    copy_stream->bytes = copy_stream->store_count = 0;
}

static bool follows(struct gda_buffer_ref next, struct gda_buffer_ref first, size_t bytes)
{
    return next.base == first.base && next.offset == first.offset + bytes;
}

uint64_t gda_copy_stream_copy(struct gda_copy_stream *copy_stream, struct gda_buffer_ref to,
                              struct gda_buffer_ref from, size_t bytes)
{
    /* Within one allocation, the second copy could read what the first one writes. */
    if (!copy_stream->bytes || copy_stream->store_count || to.base == from.base ||
        !follows(to, copy_stream->to, copy_stream->bytes) ||
        !follows(from, copy_stream->from, copy_stream->bytes)) {
        gda_copy_stream_submit(copy_stream);
        copy_stream->to = to;
        copy_stream->from = from;
    }
    copy_stream->bytes += bytes;
    return ++copy_stream->issued;
}

uint64_t gda_copy_stream_store(struct gda_copy_stream *copy_stream, void *word, uint64_t value)
{
    if (copy_stream->store_count == GDA_BATCHED_STORES)
        gda_copy_stream_submit(copy_stream);
    copy_stream->stores[copy_stream->store_count++] = (struct gda_store){word, value};
    return ++copy_stream->issued;
}

/* One event is enough: it is recorded again whenever somebody waits for more than it covered. */
bool gda_copy_stream_done(struct gda_copy_stream *copy_stream, uint64_t sequence)
{
    while (sequence > copy_stream->done && copy_stream->failure == GDA_OK) {
        if (copy_stream->marked == copy_stream->done) {
            gda_copy_stream_submit(copy_stream);
            copy_stream->marked = copy_stream->issued;
            if (copy_stream->failure == GDA_OK)
                copy_stream->failure =
                    copy_stream->backend->event_record(copy_stream->event, copy_stream->stream);
            break;
        }
        gda_status status = copy_stream->backend->event_test(copy_stream->event);
        if (status == GDA_PENDING)
            break;
        copy_stream->failure = status;
        if (status == GDA_OK)
            copy_stream->done = copy_stream->marked;
    }
    return sequence <= copy_stream->done;
}

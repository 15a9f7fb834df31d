/* A stand-in for the GPU and the byte stream under a framer. */
#include "tests/engine/end.h"

#include <stdlib.h>
#include <string.h>

#define PIPE_BYTES (1U << 18)

struct copy {
    void *to;
    const void *from;
    size_t bytes;
    uint64_t value; /* of a store, which has no source */
};

/* Both the stream and its event. */
struct stream {
    struct copy *copies;
    size_t count, done, marked, tests;
};

static struct stream *latest;

static void *must(void *pointer)
{
    if (!pointer)
        abort();
    return pointer;
}

static gda_status stream_open(void **stream)
{
    *stream = latest = must(calloc(1, sizeof *latest));
    return GDA_OK;
}

static void stream_close(void *handle)
{
    free(((struct stream *)handle)->copies);
    free(handle);
}

static gda_status stream_copy(void *to, const void *from, size_t bytes, void *handle)
{
    struct stream *stream = handle;

    if (stream->count % 1024 == 0)
        stream->copies =
            must(realloc(stream->copies, (stream->count + 1024) * sizeof(struct copy)));
    stream->copies[stream->count++] = (struct copy){to, from, bytes, 0};
    return GDA_OK;
}

static gda_status stream_copy_rows(void *to, const void *from, size_t width, size_t rows,
                                   void *stream)
{
    return stream_copy(to, from, width * rows, stream);
}

static gda_status stream_store(const struct gda_store *stores, unsigned count, void *handle)
{
    struct stream *stream = handle;

    for (unsigned i = 0; i < count; i++) {
        stream_copy(stores[i].word, NULL, sizeof stores[i].value, stream);
        stream->copies[stream->count - 1].value = stores[i].value;
    }
    return GDA_OK;
}

static gda_status run_until(struct stream *stream, size_t end)
{
    for (; stream->done < end; stream->done++) {
        struct copy copy = stream->copies[stream->done];
        memcpy(copy.to, copy.from ? copy.from : &copy.value, copy.bytes);
    }
    return GDA_OK;
}

static gda_status stream_sync(struct gda_queue *queue, void *stream)
{
    (void)queue;
    return run_until(stream, ((struct stream *)stream)->count);
}

static gda_status event_open(void **event)
{
    *event = latest;
    return GDA_OK;
}

static void ignore(void *object)
{
    (void)object;
}

static void context_pop(void)
{
}

static gda_status event_record(void *event, void *stream)
{
    ((struct stream *)event)->marked = ((struct stream *)stream)->count;
    return GDA_OK;
}

static gda_status event_test(void *event)
{
    struct stream *stream = event;
    return ++stream->tests % 3 ? GDA_PENDING : run_until(stream, stream->marked);
}

static gda_status copy_now(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return GDA_OK;
}

static const struct gda_backend gpu = {
    .copy = copy_now,
    .queue_sync = stream_sync,
    .stream_open = stream_open,
    .stream_close = stream_close,
    .stream_copy = stream_copy,
    .stream_copy_rows = stream_copy_rows,
    .stream_store = stream_store,
    .context_push = ignore,
    .context_pop = context_pop,
    .event_open = event_open,
    .event_close = ignore,
    .event_record = event_record,
    .event_test = event_test,
};

/* These stand in for the rest of the library. */

gda_status gda_pinned_alloc(const struct gda_backend *backend, size_t bytes,
                            struct gda_block *block, void **device_ptr)
{
    static void *spare[2]; /* a fuzzer would spend its time on allocating them */
    static unsigned turn;
    void **memory = &spare[turn++ % 2];

    (void)backend;
    *device_ptr = *memory = *memory ? *memory : must(malloc(bytes));
    *block = (struct gda_block){*device_ptr, bytes, -1};
    return GDA_OK;
}

void gda_fault_raise(struct gda_control *control, uint64_t fault, const char *reason)
{
    control->own->abort_flag = fault;
    strncpy(control->cause, reason, sizeof control->cause - 1);
}

void gda_fault_lose(struct gda_control *control, int rank, const char *cause, enum gda_witness by)
{
    (void)control, (void)rank, (void)cause, (void)by;
    abort(); /* these ends are not independent */
}

uint64_t end_random(struct end *end, uint64_t below)
{
    end->random = end->random * UINT64_C(6364136223846793005) + 1442695040888963407;
    return (end->random >> 24) % below;
}

size_t end_copies(const struct end *end)
{
    return ((const struct stream *)end->net.copy_stream.stream)->count;
}

void end_feed(struct end *end, const void *bytes, size_t count)
{
    end->unread = must(realloc(end->unread, end->unread_bytes + count + 1));
    memcpy(end->unread + end->unread_bytes, bytes, count);
    end->unread_bytes += count;
}

static size_t some(struct end *end, size_t most)
{
    size_t bytes = end_random(end, 2) ? end_random(end, 60) : end_random(end, PIPE_BYTES);
    return bytes < most && !end->whole ? bytes : most;
}

static size_t end_write(struct gda_stream_ops *ops, struct gda_parts_out parts)
{
    struct end *end = (struct end *)ops;
    size_t room = some(end, end->other ? PIPE_BYTES - end->other->unread_bytes : SIZE_MAX),
           wrote = 0;

    for (unsigned i = 0; i < parts.count; i++) {
        size_t bytes = parts.list[i].iov_len < room - wrote ? parts.list[i].iov_len : room - wrote;
        if (end->other)
            end_feed(end->other, parts.list[i].iov_base, bytes);
        wrote += bytes;
    }
    return wrote;
}

static size_t end_read(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct end *end = (struct end *)ops;
    size_t ready = some(end, end->unread_bytes), got = 0;

    for (unsigned i = 0; i < count && ready; i++) {
        size_t bytes = parts[i].iov_len < ready - got ? parts[i].iov_len : ready - got;
        memcpy(parts[i].iov_base, end->unread + got, bytes);
        got += bytes;
    }
    if (got)
        memmove(end->unread, end->unread + got, end->unread_bytes - got);
    end->unread_bytes -= got;
    return got;
}

struct end *end_open(int rank, size_t window_bytes, uint64_t seed)
{
    static gda_window *numbered[2][GDA_MAX_WINDOWS];
    size_t host_control_bytes =
        sizeof(struct gda_host_control) + 8 * 2 * END_CHANNELS * GDA_NET_SIGNALS;
    struct end *end = must(calloc(1, sizeof *end));

    end->ops = (struct gda_stream_ops){end_write, end_read};
    end->random = seed;
    end->boot =
        (struct gda_bootstrap){.rank = rank, .size = 2, .channels = END_CHANNELS, .connected = 2};
    end->device.backend = &gpu;
    end->control.own = memset(must(aligned_alloc(128, host_control_bytes)), 0, host_control_bytes);
    end->window_table.numbered = numbered[rank];
    end->net = (struct gda_net){&end->boot, &end->device, &end->control, &end->window_table,
                                .peers = end->peers};
    end->peers[!rank] = (struct gda_net_peer){!rank, -1, GDA_PATH_TCP, .endpoints = &end->endpoint};
    end->endpoint = (struct gda_endpoint){&end->peers[!rank], .channel = 1};
    end->extents[0].bytes = end->extents[1].bytes = window_bytes;
    for (int i = 0; i < END_WINDOWS; i++) {
        end->windows[i] = (gda_window){
            .base = must(calloc(1, window_bytes)),
            .on_gpu = i == END_GPU,
            .extents = end->extents,
            .handle = {.number = (uint16_t)i, .atomics = GDA_ATOMICS_ENGINE},
        };
        numbered[rank][i] = &end->windows[i];
    }

    /* Rank 0 copies as in a context of its own. */
    if (gda_copy_stream_open(&end->net.copy_stream, &gpu, rank ? NULL : end) != GDA_OK ||
        gda_bounce_open(&end->net.bounce, &end->net.copy_stream) != GDA_OK ||
        gda_framer_open(&end->net, end->endpoint.peer, &end->ops, &end->framer) != GDA_OK)
        abort();
    return end;
}

void end_close(struct end *end)
{
    gda_copy_stream_close(&end->net.copy_stream);
    free(end->framer);
    for (int i = 0; i < END_WINDOWS; i++)
        free(end->windows[i].base);
    free(end->control.own);
    free(end->unread);
    free(end);
}

/* Asynchronous, ordered copies to, from and within GPU memory, and their bounce buffers. */
#pragma once

#include "dataplane/backends/backend.h"

#define GDA_BATCHED_STORES 64

/* An address, with the allocation that it lies in. */
struct gda_buffer_ref {
    char *base;
    uint64_t offset;
};

static inline char *gda_buffer_address(struct gda_buffer_ref ref)
{
    return ref.base + ref.offset;
}

struct gda_copy_stream {
    const struct gda_backend *backend; /* NULL until it is opened */
    void *context;                     /* the stream's, unless that is the program's */
    void *stream, *event;
    uint64_t issued, marked, done; /* sequence numbers */
    gda_status failure;            /* sticky; gda_last_error() had its cause */

    /* A call to the GPU costs microseconds, so adjacent copies and stores are batched. */
    struct gda_buffer_ref to, from;
    size_t bytes;
    bool from_bounce;
    struct gda_store stores[GDA_BATCHED_STORES];
    unsigned store_count;
};

gda_status gda_copy_stream_open(struct gda_copy_stream *copies, const struct gda_backend *backend,
                                void *context);
/* Waits for its copies. */
void gda_copy_stream_close(struct gda_copy_stream *copies);
/* Both return a sequence number. The second needs a back end with stream_store. */
uint64_t gda_copy_stream_copy(struct gda_copy_stream *copies, struct gda_buffer_ref to,
                              struct gda_buffer_ref from, size_t bytes);
uint64_t gda_copy_stream_store(struct gda_copy_stream *copies, void *word, uint64_t value);
/* Adds to a word in GPU memory by reading and writing it, outside the batch, and waits for that. */
gda_status gda_copy_stream_add(struct gda_copy_stream *copies, void *word, uint64_t value);
/* Starts the batch. */
void gda_copy_stream_submit(struct gda_copy_stream *copies);
/* True for sequence 0, and never for an operation that a failure has cut off. */
bool gda_copy_stream_done(struct gda_copy_stream *copies, uint64_t sequence);

/* bounce.c: pinned host memory for GPU data on its way to or from a network. */
#define GDA_CHUNK_BYTES (1U << 20)
#define GDA_SEND_CHUNKS 16
#define GDA_RECEIVE_CHUNKS 4

struct gda_bounce {
    struct gda_copy_stream *copy_stream;
    struct gda_block memory;      /* empty until it is opened */
    char *spare[GDA_SEND_CHUNKS]; /* a stack of the chunks that are free for sending */
    unsigned spares;
    unsigned receiving; /* the chunk that is being filled */
    size_t filled;
    uint64_t sequences[GDA_RECEIVE_CHUNKS]; /* each chunk's last copy */
};

gda_status gda_bounce_open(struct gda_bounce *bounce, struct gda_copy_stream *copy_stream);
/* For sending: a chunk, to be put back once its bytes have been sent. NULL when none is left. */
char *gda_bounce_get(struct gda_bounce *bounce);
void gda_bounce_put(struct gda_bounce *bounce, char *chunk);
/* For receiving: `*room` bytes, which are at least 16; or NULL while the GPU is behind. */
char *gda_bounce_room(struct gda_bounce *bounce, size_t *room);
/* Copies the first `bytes` of that room to the GPU, and returns the copy's sequence number. */
uint64_t gda_bounce_deliver(struct gda_bounce *bounce, struct gda_buffer_ref to, size_t bytes);

/* Bounce buffers: a pool of chunks for sending, and a ring of chunks for receiving. */
#include "dataplane/net/bounce.h"

#include <stdlib.h>

#include "dataplane/base/error.h"

#define SEND_CHUNKS 16
#define RECEIVE_CHUNKS 4

struct gda_bounce {
    struct gda_copy_stream *copy_stream;
    struct gda_block memory;
    char *spare[SEND_CHUNKS];
    unsigned spares;
    unsigned receiving; /* the chunk that is being filled */
    size_t filled;
    uint64_t sequences[RECEIVE_CHUNKS]; /* each chunk's last copy */
};

gda_status gda_bounce_open(struct gda_copy_stream *copy_stream, struct gda_bounce **bounce)
{
    struct gda_bounce *made = calloc(1, sizeof *made);
    void *device_ptr;

    if (!made)
        return gda_out_of_memory();
    gda_status status = gda_pinned_alloc(copy_stream->backend,
                                         (size_t)(RECEIVE_CHUNKS + SEND_CHUNKS) * GDA_CHUNK_BYTES,
                                         &made->memory, &device_ptr);
    if (status != GDA_OK) {
        free(made);
        return status;
    }
    made->copy_stream = copy_stream;
    for (size_t i = RECEIVE_CHUNKS; i < RECEIVE_CHUNKS + SEND_CHUNKS; i++)
        gda_bounce_put(made, made->memory.base + i * GDA_CHUNK_BYTES);
    *bounce = made;
    return GDA_OK;
}

void gda_bounce_close(struct gda_bounce *bounce)
{
    if (!bounce)
        return;
    bounce->copy_stream->backend->queue_sync(NULL, bounce->copy_stream->stream);
    gda_pinned_free(bounce->copy_stream->backend, &bounce->memory);
    free(bounce);
}

char *gda_bounce_get(struct gda_bounce *bounce)
{
    return bounce->spares ? bounce->spare[--bounce->spares] : NULL;
}

void gda_bounce_put(struct gda_bounce *bounce, char *chunk)
{
    bounce->spare[bounce->spares++] = chunk;
}

static struct gda_buffer_ref receive_room(const struct gda_bounce *bounce)
{
    return (struct gda_buffer_ref){
        bounce->memory.base + (size_t)bounce->receiving * GDA_CHUNK_BYTES, bounce->filled};
}

char *gda_bounce_room(struct gda_bounce *bounce, size_t *room)
{
    /* A small remainder of a chunk would cost a read and a copy of its own. */
    if (bounce->filled > GDA_CHUNK_BYTES - GDA_CHUNK_BYTES / 8) {
        unsigned next = (bounce->receiving + 1) % RECEIVE_CHUNKS;
        if (!gda_copy_stream_done(bounce->copy_stream, bounce->sequences[next]))
            return NULL;
        bounce->receiving = next;
        bounce->filled = 0;
    }
    *room = GDA_CHUNK_BYTES - bounce->filled;
    return receive_room(bounce).base + bounce->filled;
}

uint64_t gda_bounce_deliver(struct gda_bounce *bounce, struct gda_buffer_ref to, size_t bytes)
{
    uint64_t sequence = gda_copy_stream_copy(bounce->copy_stream, to, receive_room(bounce), bytes);

    bounce->filled += (bytes + 15) / 16 * 16;
    bounce->sequences[bounce->receiving] = sequence;
    return sequence;
}

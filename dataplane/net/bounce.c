/* Bounce buffers: a pool of chunks for sending, and a ring of chunks for receiving. */
#include "dataplane/net/copy_stream.h"

#include "dataplane/base/error.h"

#define CHUNKS ((size_t)GDA_RECEIVE_CHUNKS + GDA_SEND_CHUNKS)

gda_status gda_bounce_open(struct gda_bounce *bounce, struct gda_copy_stream *copy_stream)
{
    *bounce = (struct gda_bounce){.copy_stream = copy_stream};
    GDA_TRY(gda_pinned_alloc(copy_stream->backend, CHUNKS * GDA_CHUNK_BYTES, &bounce->memory,
                             &(void *){0}));
    for (size_t i = GDA_RECEIVE_CHUNKS; i < CHUNKS; i++)
        gda_bounce_put(bounce, bounce->memory.base + i * GDA_CHUNK_BYTES);
    return GDA_OK;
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
        unsigned next = (bounce->receiving + 1) % GDA_RECEIVE_CHUNKS;
        if (!gda_copy_stream_done(bounce->copy_stream, bounce->sequences[next]))
            return NULL;
        bounce->receiving = next;
        bounce->filled = 0;
    }
    *room = GDA_CHUNK_BYTES - bounce->filled;
    return gda_buffer_address(receive_room(bounce));
}

uint64_t gda_bounce_deliver(struct gda_bounce *bounce, struct gda_buffer_ref to, size_t bytes)
{
    uint64_t sequence = gda_copy_stream_copy(bounce->copy_stream, to, receive_room(bounce), bytes);

    bounce->copy_stream->from_bounce = true;
    bounce->filled += (bytes + 15) / 16 * 16;
    bounce->sequences[bounce->receiving] = sequence;
    return sequence;
}

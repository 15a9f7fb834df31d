/* Bounce buffers: pinned host memory for GPU data on its way to or from a network. */
#ifndef DATAPLANE_NET_BOUNCE_H
#define DATAPLANE_NET_BOUNCE_H

#include "dataplane/net/copy_stream.h"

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

#endif

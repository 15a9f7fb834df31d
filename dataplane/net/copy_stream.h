/* Copies to, from and within GPU memory that go on in the background, in order. */
#ifndef DATAPLANE_MOVER_H
#define DATAPLANE_MOVER_H

#include "dataplane/backends/backend.h"

#define GDA_MOVER_STORES 64

/* An address, with the allocation that it lies in. */
struct gda_spot {
    char *base;
    uint64_t offset;
};

struct gda_mover {
    const struct gda_backend *backend; /* NULL until it is opened */
    void *stream, *event;
    uint64_t issued, marked, done; /* tickets */
    gda_status failure;            /* stays; gda_last_error() had its cause */

    /* A call to the GPU costs microseconds, so one copy or some stores are held back to grow. */
    struct gda_spot to, from;
    size_t bytes;
    struct gda_store stores[GDA_MOVER_STORES];
    unsigned store_count;
};

gda_status gda_mover_open(struct gda_mover *mover, const struct gda_backend *backend);
/* Waits for its copies. */
void gda_mover_close(struct gda_mover *mover);
/* Both return a ticket. The second needs a back end with stream_store. */
uint64_t gda_mover_copy(struct gda_mover *mover, struct gda_spot to, struct gda_spot from,
                        size_t bytes);
uint64_t gda_mover_store(struct gda_mover *mover, void *word, uint64_t value);
/* Starts what is held back. */
void gda_mover_start(struct gda_mover *mover);
/* Holds for ticket 0, and for none that a failure has cut off. */
bool gda_mover_done(struct gda_mover *mover, uint64_t ticket);

/* Pinned host memory for GPU data on its way to or from a network. */
#define GDA_CHUNK_BYTES (1U << 20)
struct gda_staging;

gda_status gda_staging_open(struct gda_mover *mover, struct gda_staging **staging);
void gda_staging_close(struct gda_staging *staging);
/* Outward, a chunk is borrowed until its bytes have been sent. NULL when none is left. */
char *gda_staging_borrow(struct gda_staging *staging);
void gda_staging_return(struct gda_staging *staging, char *chunk);
/* Inward: room for at least 16 bytes and `*room` in all, or NULL while the GPU is behind. */
char *gda_staging_room(struct gda_staging *staging, size_t *room);
/* Copies the first `bytes` of that room to the GPU, and returns the ticket. */
uint64_t gda_staging_land(struct gda_staging *staging, struct gda_spot to, size_t bytes);

#endif

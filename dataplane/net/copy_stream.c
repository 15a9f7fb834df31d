#include "dataplane/net/copy_stream.h"

#include <stdlib.h>

#include "dataplane/base/error.h"

#define OUTWARD 16
#define INWARD 4

gda_status gda_mover_open(struct gda_mover *mover, const struct gda_backend *backend)
{
    *mover = (struct gda_mover){.backend = backend};
    GDA_TRY(backend->stream_open(&mover->stream));
    return backend->event_open(&mover->event);
}

void gda_mover_close(struct gda_mover *mover)
{
    if (mover->stream) {
        mover->backend->queue_sync(NULL, mover->stream);
        mover->backend->stream_close(mover->stream);
    }
    if (mover->event)
        mover->backend->event_close(mover->event);
    *mover = (struct gda_mover){0};
}

void gda_mover_start(struct gda_mover *mover)
{
    if (mover->bytes && mover->failure == GDA_OK)
        mover->failure = mover->backend->stream_copy(mover->to.base + mover->to.offset,
                                                     mover->from.base + mover->from.offset,
                                                     mover->bytes, mover->stream);
    if (mover->store_count && mover->failure == GDA_OK)
        mover->failure =
            mover->backend->stream_store(mover->stores, mover->store_count, mover->stream);
    mover->bytes = mover->store_count = 0;
}

static bool follows(struct gda_spot next, struct gda_spot first, size_t bytes)
{
    return next.base == first.base && next.offset == first.offset + bytes;
}

uint64_t gda_mover_copy(struct gda_mover *mover, struct gda_spot to, struct gda_spot from,
                        size_t bytes)
{
    /* Within one allocation, the second copy could read what the first one writes. */
    if (!mover->bytes || mover->store_count || to.base == from.base ||
        !follows(to, mover->to, mover->bytes) || !follows(from, mover->from, mover->bytes)) {
        gda_mover_start(mover);
        mover->to = to;
        mover->from = from;
    }
    mover->bytes += bytes;
    return ++mover->issued;
}

uint64_t gda_mover_store(struct gda_mover *mover, void *word, uint64_t value)
{
    if (mover->store_count == GDA_MOVER_STORES)
        gda_mover_start(mover);
    mover->stores[mover->store_count++] = (struct gda_store){word, value};
    return ++mover->issued;
}

/* One event is enough: it is recorded again whenever somebody waits for more than it covered. */
bool gda_mover_done(struct gda_mover *mover, uint64_t ticket)
{
    while (ticket > mover->done && mover->failure == GDA_OK) {
        if (mover->marked == mover->done) {
            gda_mover_start(mover);
            mover->marked = mover->issued;
            if (mover->failure == GDA_OK)
                mover->failure = mover->backend->event_record(mover->event, mover->stream);
            break;
        }
        gda_status status = mover->backend->event_test(mover->event);
        if (status == GDA_PENDING)
            break;
        mover->failure = status;
        if (status == GDA_OK)
            mover->done = mover->marked;
    }
    return ticket <= mover->done;
}

struct gda_staging {
    struct gda_mover *mover;
    struct gda_block memory;
    char *spare[OUTWARD];
    unsigned spares;
    unsigned inward; /* the chunk that is being filled */
    size_t filled;
    uint64_t tickets[INWARD]; /* each chunk's last copy */
};

gda_status gda_staging_open(struct gda_mover *mover, struct gda_staging **staging)
{
    struct gda_staging *made = calloc(1, sizeof *made);
    void *seen;

    if (!made)
        return gda_out_of_memory();
    gda_status status = gda_pinned_alloc(
        mover->backend, (size_t)(INWARD + OUTWARD) * GDA_CHUNK_BYTES, &made->memory, &seen);
    if (status != GDA_OK) {
        free(made);
        return status;
    }
    made->mover = mover;
    for (size_t i = INWARD; i < INWARD + OUTWARD; i++)
        gda_staging_return(made, made->memory.base + i * GDA_CHUNK_BYTES);
    *staging = made;
    return GDA_OK;
}

void gda_staging_close(struct gda_staging *staging)
{
    if (!staging)
        return;
    staging->mover->backend->queue_sync(NULL, staging->mover->stream);
    gda_pinned_free(staging->mover->backend, &staging->memory);
    free(staging);
}

char *gda_staging_borrow(struct gda_staging *staging)
{
    return staging->spares ? staging->spare[--staging->spares] : NULL;
}

void gda_staging_return(struct gda_staging *staging, char *chunk)
{
    staging->spare[staging->spares++] = chunk;
}

static struct gda_spot inward_room(const struct gda_staging *staging)
{
    return (struct gda_spot){staging->memory.base + (size_t)staging->inward * GDA_CHUNK_BYTES,
                             staging->filled};
}

char *gda_staging_room(struct gda_staging *staging, size_t *room)
{
    /* A sliver at the end of a chunk would cost a read and a copy of its own. */
    if (staging->filled > GDA_CHUNK_BYTES - GDA_CHUNK_BYTES / 8) {
        unsigned next = (staging->inward + 1) % INWARD;
        if (!gda_mover_done(staging->mover, staging->tickets[next]))
            return NULL;
        staging->inward = next;
        staging->filled = 0;
    }
    *room = GDA_CHUNK_BYTES - staging->filled;
    return inward_room(staging).base + staging->filled;
}

uint64_t gda_staging_land(struct gda_staging *staging, struct gda_spot to, size_t bytes)
{
    uint64_t ticket = gda_mover_copy(staging->mover, to, inward_room(staging), bytes);

    staging->filled += (bytes + 15) / 16 * 16;
    staging->tickets[staging->inward] = ticket;
    return ticket;
}

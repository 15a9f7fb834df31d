/*
 * Registered buffers that the network reaches. Each takes one of a few windows that the library
 * keeps at the highest numbers, in which every rank has a part of its own choosing. A peer learns
 * of that part from a message, and until it has answered, calls that it takes part in are staged.
 */
#pragma once

#include "dataplane/engine/engine.h"
#include "dataplane/memory/buffers.h"

struct gda_export {
    gda_window window;
    const gda_buffer *buffer; /* or NULL */
    bool offered;             /* to a call */
    struct gda_backing backing;
    struct gda_key keys[GDA_MAX_NICS];
    /* By peer: the serial of the last buffer that it was told of, and that it has answered for. */
    uint64_t *told, *known;
};

/* The engine's lock guards it. */
struct gda_exports {
    char *tables; /* sparse: each one's by rank */
    const struct gda_buffers *buffers;
    pthread_mutex_t changing; /* is held while a buffer is added, and taken first */
    bool ended;               /* no more are added; `changing` guards it */
    unsigned count, used;     /* the second is atomic */
    struct gda_export all[];
};

/* These run without the engine's lock. All ranks call the first or none, before a collective step.
 */
gda_status gda_exports_open(struct gda_engine *engine, const struct gda_buffers *buffers);
void gda_exports_close(struct gda_engine *engine);
/* Takes no more buffers, and tells whether it has none. If no rank has, all call the second. */
bool gda_exports_end(struct gda_engine *engine);
void gda_exports_free_numbers(struct gda_engine *engine);
/* Logs why not, if it cannot. */
void gda_export_add(struct gda_engine *engine, const gda_buffer *buffer);
/* Waits for the calls that have been launched. */
void gda_export_remove(struct gda_engine *engine, const gda_buffer *buffer);

static inline bool gda_has_exports(const struct gda_engine *engine)
{
    return engine->exports && __atomic_load_n(&engine->exports->used, __ATOMIC_RELAXED);
}

/* If it has any: the GDA_ADDRESS of bytes that these connected ranks can write to, or 0. */
uint64_t gda_export_address(struct gda_engine *engine, const char *start, size_t bytes,
                            const int *ranks, size_t count);

/* Under the lock. Returns false if it must be given the message again. */
bool gda_export_take(struct gda_engine *engine, const struct gda_message *message);

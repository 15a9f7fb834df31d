/*
 * Tasks as frames on an ordered stream of bytes, carried out by the engine at the other end. GPU
 * memory passes through pinned chunks. Any number of a link's tracks may share one wire.
 */
#ifndef DATAPLANE_WIRE_H
#define DATAPLANE_WIRE_H

#include <sys/uio.h>

#include "dataplane/engine/engine.h"

/* Both return the bytes that they moved, which is 0 for "not now". A carrier that breaks fails the
 * communicator itself, when it is read. */
struct gda_carrier {
    size_t (*write)(struct gda_carrier *carrier, const struct iovec *parts, unsigned count);
    size_t (*read)(struct gda_carrier *carrier, const struct iovec *parts, unsigned count);
};

struct gda_wire;

gda_status gda_wire_open(struct gda_engine *engine, struct gda_link *link,
                         struct gda_carrier *carrier, struct gda_wire **wire);
void gda_wire_close(struct gda_wire *wire);

/*
 * Frames as much of the task as there is room for, and returns whether that was all of it. A
 * flush goes to gda_track_finish once all has landed.
 */
bool gda_wire_take(struct gda_wire *wire, struct gda_track *track, struct gda_task *task);
/* Like a flush that is reported to nobody: stores `value` in `*word` once all has landed. */
bool gda_wire_mark(struct gda_wire *wire, uint64_t *word, uint64_t value);

/* These return whether they got anything done. */
bool gda_wire_push(struct gda_wire *wire);
bool gda_wire_pull(struct gda_wire *wire);

/* It has bytes to push, or is holding some that it must be pulled for again, readable or not. */
bool gda_wire_must_push(const struct gda_wire *wire);
bool gda_wire_must_pull(const struct gda_wire *wire);

/* Sends the fault behind the frames that have been begun. Returns true once it has gone. */
bool gda_wire_tell(struct gda_wire *wire, uint64_t fault, const char *note);

#endif

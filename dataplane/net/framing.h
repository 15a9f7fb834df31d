/* Framing: sends tasks as frames on an ordered byte stream, for the engine at the other end to
 * execute. GPU memory goes through bounce buffers. A peer's endpoints may share one framer. */
#pragma once

#include <sys/uio.h>

#include "dataplane/net/net.h"

/* What a write offers. */
struct gda_parts_out {
    const struct iovec *list;
    unsigned count;
    uint64_t in_place; /* a bit for each that a stream may read until the other end has it */
};

/* Both return the bytes that they moved, which is 0 for "not now". A broken stream fails the
 * communicator itself, when it is read. */
struct gda_stream_ops {
    size_t (*write)(struct gda_stream_ops *ops, struct gda_parts_out parts);
    size_t (*read)(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count);
};

struct gda_framer;

/* On a GPU the bounce buffers must be open. The caller frees `*framer`. */
gda_status gda_framer_open(struct gda_net *net, struct gda_net_peer *peer,
                           struct gda_stream_ops *ops, struct gda_framer **framer);

/* Frames as much of the task as there is room for, and returns whether that was all of it. A flush
 * goes to gda_endpoint_finish once all has been delivered. */
bool gda_framer_post(struct gda_framer *framer, struct gda_endpoint *endpoint,
                     struct gda_task *task);
/* A flush that no endpoint waits for: stores `value` in `*word` once all has been delivered. */
bool gda_framer_mark(struct gda_framer *framer, uint64_t *word, uint64_t value);

/* These return whether they got anything done. */
bool gda_framer_send(struct gda_framer *framer);
bool gda_framer_receive(struct gda_framer *framer);

/* It has bytes to send; or it holds some that need another receive, readable stream or not. */
bool gda_framer_must_send(const struct gda_framer *framer);
bool gda_framer_must_receive(const struct gda_framer *framer);

/* Sends the fault behind the frames that have been begun. Returns true once it has gone. */
bool gda_framer_send_fault(struct gda_framer *framer, uint64_t fault, const char *reason);

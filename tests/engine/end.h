/*
 * One end of a framed stream with no communicator, socket or GPU behind it. Its "GPU" makes each
 * copy as late as it may, and its stream moves a few bytes at a time.
 */
#pragma once

#include "dataplane/net/frames.h"

enum {
    END_HOST,
    END_GPU,
    END_WINDOWS,
};

#define END_CHANNELS 2

struct end {
    struct gda_stream_ops ops;
    struct gda_bootstrap boot;
    struct gda_device device;
    struct gda_control control;
    struct gda_windows window_table;
    struct gda_net net;
    struct gda_net_peer peers[2];
    struct gda_endpoint endpoint;
    gda_window windows[END_WINDOWS];
    struct gda_extent extents[2];
    struct gda_framer *framer;
    uint64_t random;
    bool whole; /* it reads all that there is */

    struct end *other; /* or NULL, to drop what is written */
    unsigned char *unread;
    size_t unread_bytes;
};

struct end *end_open(int rank, size_t window_bytes, uint64_t seed);
void end_close(struct end *end);
uint64_t end_random(struct end *end, uint64_t below);
size_t end_copies(const struct end *end);
/* Adds to what the end will read. */
void end_feed(struct end *end, const void *bytes, size_t count);

/* How the two ends of a handshake, ranks or agents, swap records on a socket. */
#pragma once

#include "dataplane/base/error.h"

struct gda_records {
    int fd;
    bool *broken; /* is set once the ends are no longer in step */
    /* A wait asks this now and then, and ends with its failure. */
    gda_status (*may_wait)(const void *handshake);
    const void *handshake;
    char who[24]; /* is at the other end, for messages */
};

/* Sends with POLLOUT, and receives with POLLIN. Returns 0 or an errno, which is ECANCELED where
 * `may_wait` fails. */
int gda_records_move(const struct gda_records *records, short way, const void *start, size_t bytes,
                     uint64_t deadline);
/* Both ends call this in the same order. `mine` is this end's status so far, and it fails at both
 * ends or at neither, unless it sets `broken`. */
gda_status gda_records_swap(const struct gda_records *records, gda_status mine, const void *ours,
                            void *theirs, size_t bytes);

/* Passes file descriptors between processes, over their IPC sockets. */
#ifndef DATAPLANE_MEMORY_FD_PASSING_H
#define DATAPLANE_MEMORY_FD_PASSING_H

#include "dataplane/backends/backend.h"

/* What goes with a descriptor. */
struct gda_fd_header {
    uint64_t secret, round;
    int64_t local; /* the sender's index among the local ranks */
    struct gda_piece piece;
};

gda_status gda_fd_send(const char *address, const struct gda_fd_header *header, int fd);
/* Returns GDA_PENDING when none is waiting. */
gda_status gda_fd_receive(int listener, struct gda_fd_header *header, int *fd);

#endif

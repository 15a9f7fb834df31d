/* Messages on a stream socket, each under a deadline. */
#ifndef CTRL_JOB_WIRE_H
#define CTRL_JOB_WIRE_H

#include <poll.h>

#include <gdactl/dataplane.h>

/* These set no message, and fail with GDA_ERR_TIMEOUT, or GDA_ERR_ABORTED if the peer is gone. */
gda_status wire_poll(struct pollfd *fds, size_t count, uint64_t deadline);
gda_status wire_send(int fd, const void *data, size_t bytes, uint64_t deadline);
gda_status wire_receive(int fd, void *data, size_t bytes, uint64_t deadline);

#endif

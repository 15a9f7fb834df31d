#include "ctrl/job/wire.h"

#include <errno.h>
#include <sys/socket.h>
#include <time.h>

#include "dataplane/os/os.h"

gda_status wire_poll(struct pollfd *fds, size_t count, uint64_t deadline)
{
    for (;;) {
        uint64_t now = gda_now(), left = deadline > now ? deadline - now : 0;
        struct timespec wait = {(time_t)(left / GDA_SECOND), (long)(left % GDA_SECOND)};
        int ready = ppoll(fds, count, &wait, NULL);

        if (ready >= 0)
            return ready ? GDA_OK : GDA_ERR_TIMEOUT;
        if (errno != EINTR)
            return GDA_ERR_ABORTED;
    }
}

static gda_status transfer(int fd, short direction, char *data, size_t bytes, uint64_t deadline)
{
    while (bytes) {
        ssize_t moved =
            direction == POLLOUT ? send(fd, data, bytes, MSG_NOSIGNAL) : recv(fd, data, bytes, 0);
        if (moved > 0) {
            data += moved;
            bytes -= (size_t)moved;
        } else if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
            GDA_TRY(wire_poll(&(struct pollfd){fd, direction, 0}, 1, deadline));
        } else {
            return GDA_ERR_ABORTED;
        }
    }
    return GDA_OK;
}

gda_status wire_send(int fd, const void *data, size_t bytes, uint64_t deadline)
{
    return transfer(fd, POLLOUT, (char *)data, bytes, deadline);
}

gda_status wire_receive(int fd, void *data, size_t bytes, uint64_t deadline)
{
    return transfer(fd, POLLIN, data, bytes, deadline);
}

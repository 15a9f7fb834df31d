/* Sends each record behind a status, so that either end's failure is both ends'. */
#include "dataplane/net/connect/records.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/socket.h"

/* A wait looks this often for a reason to end. */
#define SLICE (20 * GDA_MILLISECOND)

int gda_records_move(const struct gda_records *records, short way, const void *start, size_t bytes,
                     uint64_t deadline)
{
    for (char *at = (char *)start, *end = at + bytes; at < end;) {
        size_t left = (size_t)(end - at);
        ssize_t moved = way == POLLIN ? recv(records->fd, at, left, 0)
                                      : send(records->fd, at, left, MSG_NOSIGNAL);
        if (moved > 0)
            at += moved;
        else if (moved == 0 || (errno != EAGAIN && errno != EINTR))
            return moved == 0 || errno == EPIPE ? ECONNRESET : errno;
        else if (gda_fd_wait(records->fd, way, gda_deadline(SLICE)))
            continue;
        else if (records->may_wait(records->handshake) != GDA_OK)
            return ECANCELED;
        else if (gda_now() > deadline)
            return ETIMEDOUT;
    }
    return 0;
}

/* Is followed by a record, or by why there is none. */
struct header {
    uint32_t status, bytes;
};

static gda_status move(const struct gda_records *records, short way, const void *start,
                       size_t bytes)
{
    int error = *records->broken || records->fd < 0
                    ? ECONNRESET
                    : gda_records_move(records, way, start, bytes, UINT64_MAX);

    if (!error)
        return GDA_OK;
    *records->broken = true;
    if (error == ECANCELED)
        return records->may_wait(records->handshake);
    errno = error;
    gda_fail_errno("%s has ended or been cut off", records->who);
    return GDA_ERR_ABORTED;
}

static gda_status receive(const struct gda_records *records, void *theirs, size_t bytes)
{
    struct header header = {0};
    char why[GDA_ERROR_TEXT] = "";

    GDA_TRY(move(records, POLLIN, &header, sizeof header));
    if (header.status == GDA_OK && header.bytes == bytes)
        return move(records, POLLIN, theirs, bytes);
    if (header.status <= GDA_PENDING || header.status > GDA_ERR_LAYOUT ||
        header.bytes >= sizeof why) {
        *records->broken = true;
        return gda_fail(GDA_ERR_MISMATCH, "%s speaks another version of the handshake",
                        records->who);
    }
    GDA_TRY(move(records, POLLIN, why, header.bytes));
    return gda_fail((gda_status)header.status, "%s: %s", records->who, why);
}

/* Both ends send first, which cannot block for long: a record is smaller than a socket's buffer. */
gda_status gda_records_swap(const struct gda_records *records, gda_status mine, const void *ours,
                            void *theirs, size_t bytes)
{
    char why[GDA_ERROR_TEXT];

    snprintf(why, sizeof why, "%s", mine == GDA_OK ? "" : gda_last_error());
    struct header header = {mine, (uint32_t)(mine == GDA_OK ? bytes : strlen(why))};
    gda_status status = move(records, POLLOUT, &header, sizeof header);
    if (status == GDA_OK)
        status = move(records, POLLOUT, mine == GDA_OK ? ours : why, header.bytes);
    if (status == GDA_OK)
        status = receive(records, theirs, bytes);
    return mine == GDA_OK ? status : GDA_FAIL(mine, "%s", why);
}

/* Passes a descriptor with SCM_RIGHTS. Each waits in its own connection, so neither end blocks. */
#include <errno.h>
#include <stdalign.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/memory/ipc.h"

struct fd_message {
    struct msghdr message;
    struct iovec data;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void prepare(struct fd_message *buffer, const void *data, size_t bytes)
{
    *buffer = (struct fd_message){
        .message = {.msg_iov = &buffer->data,
                    .msg_iovlen = 1,
                    .msg_control = buffer->control,
                    .msg_controllen = sizeof buffer->control},
        .data = {(void *)data, bytes},
    };
}

bool gda_send_with_fd(int connection, const void *data, size_t bytes, int fd)
{
    struct fd_message buffer;

    prepare(&buffer, data, bytes);
    struct cmsghdr *rights = (struct cmsghdr *)buffer.control;
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    if (fd < 0)
        buffer.message.msg_controllen = 0;
    return sendmsg(connection, &buffer.message, MSG_NOSIGNAL) >= 0;
}

bool gda_receive_with_fd(int connection, void *data, size_t bytes, int *fd)
{
    struct fd_message buffer;

    prepare(&buffer, data, bytes);
    ssize_t got = recvmsg(connection, &buffer.message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *rights = got < 0 ? NULL : CMSG_FIRSTHDR(&buffer.message);
    *fd = -1;
    if (rights && rights->cmsg_type == SCM_RIGHTS)
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
    return got == (ssize_t)bytes;
}

gda_status gda_ipc_connect(const char *address, int *connection)
{
    *connection = gda_unix_connect(address, SOCK_SEQPACKET);
    if (*connection < 0 && (errno == ECONNREFUSED || errno == EACCES))
        return GDA_FAIL(GDA_ERR_UNREACHABLE, "it has ended");
    if (*connection >= 0)
        return GDA_OK;
    gda_fail_errno("cannot connect to it");
    return GDA_ERR_SYSTEM;
}

gda_status gda_fd_send(const char *address, const struct gda_fd_header *header, int fd)
{
    int connection;

    GDA_TRY(gda_ipc_connect(address, &connection));
    gda_status status = gda_send_with_fd(connection, header, sizeof *header, fd)
                            ? GDA_OK
                            : gda_fail_errno("cannot send it a descriptor");
    close(connection);
    return status;
}

gda_status gda_fd_receive(int listener, struct gda_fd_header *header, int *fd)
{
    for (;;) {
        int connection = gda_unix_accept(listener);

        if (connection < 0)
            return errno == EAGAIN ? GDA_PENDING : gda_fail_errno("cannot take a descriptor");
        bool whole = gda_receive_with_fd(connection, header, sizeof *header, fd);
        close(connection);
        if (whole && *fd >= 0)
            return GDA_OK;
        gda_close(fd);
    }
}

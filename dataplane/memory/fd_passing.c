/* Passes a descriptor with SCM_RIGHTS. Each waits in its own connection, so neither end blocks. */
#include <errno.h>
#include <stdalign.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/memory/ipc.h"

struct fd_message {
    struct msghdr message;
    struct iovec data;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void prepare(struct fd_message *buffer, const struct gda_fd_header *header)
{
    *buffer = (struct fd_message){
        .message = {.msg_iov = &buffer->data,
                    .msg_iovlen = 1,
                    .msg_control = buffer->control,
                    .msg_controllen = sizeof buffer->control},
        .data = {(void *)header, sizeof *header},
    };
}

gda_status gda_fd_send(const char *address, const struct gda_fd_header *header, int fd)
{
    struct fd_message buffer;
    int connection = gda_unix_connect(address, SOCK_SEQPACKET);

    if (connection < 0 && (errno == ECONNREFUSED || errno == EACCES))
        return gda_fail(GDA_ERR_UNREACHABLE, "it has ended");
    if (connection < 0)
        return gda_fail_errno("cannot connect to it");
    prepare(&buffer, header);
    struct cmsghdr *rights = (struct cmsghdr *)buffer.control;
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    gda_status status = sendmsg(connection, &buffer.message, MSG_NOSIGNAL) < 0
                            ? gda_fail_errno("cannot send it a descriptor")
                            : GDA_OK;
    close(connection);
    return status;
}

gda_status gda_fd_receive(int listener, struct gda_fd_header *header, int *fd)
{
    for (;;) {
        struct fd_message buffer;
        int connection = gda_unix_accept(listener);

        if (connection < 0)
            return errno == EAGAIN ? GDA_PENDING : gda_fail_errno("cannot take a descriptor");
        prepare(&buffer, header);
        ssize_t got = recvmsg(connection, &buffer.message, MSG_CMSG_CLOEXEC);
        close(connection);

        struct cmsghdr *rights = got < 0 ? NULL : CMSG_FIRSTHDR(&buffer.message);
        if (!rights || rights->cmsg_type != SCM_RIGHTS)
            continue;
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
        if (got == sizeof *header)
            return GDA_OK;
        close(*fd);
    }
}

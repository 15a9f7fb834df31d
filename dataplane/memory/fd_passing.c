/* A parcel waits in its own connection until it is taken, so neither end ever blocks. */
#include <errno.h>
#include <stdalign.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dataplane/memory/ipc.h"

struct envelope {
    struct msghdr message;
    struct iovec data;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void wrap(struct envelope *envelope, const struct gda_parcel *parcel)
{
    *envelope = (struct envelope){
        .message = {.msg_iov = &envelope->data,
                    .msg_iovlen = 1,
                    .msg_control = envelope->control,
                    .msg_controllen = sizeof envelope->control},
        .data = {(void *)parcel, sizeof *parcel},
    };
}

gda_status gda_parcel_send(const char *mailbox, const struct gda_parcel *parcel, int fd)
{
    struct envelope envelope;
    int line = gda_unix_connect(mailbox, SOCK_SEQPACKET);

    if (line < 0 && (errno == ECONNREFUSED || errno == EACCES))
        return gda_fail(GDA_ERR_UNREACHABLE, "it has ended");
    if (line < 0)
        return gda_fail_errno("cannot connect to it");
    wrap(&envelope, parcel);
    struct cmsghdr *rights = (struct cmsghdr *)envelope.control;
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    gda_status status = sendmsg(line, &envelope.message, MSG_NOSIGNAL) < 0
                            ? gda_fail_errno("cannot send it a descriptor")
                            : GDA_OK;
    close(line);
    return status;
}

gda_status gda_parcel_take(int mailbox, struct gda_parcel *parcel, int *fd)
{
    for (;;) {
        struct envelope envelope;
        int line = gda_unix_accept(mailbox);

        if (line < 0)
            return errno == EAGAIN ? GDA_PENDING : gda_fail_errno("cannot take a descriptor");
        wrap(&envelope, parcel);
        ssize_t got = recvmsg(line, &envelope.message, MSG_CMSG_CLOEXEC);
        close(line);

        struct cmsghdr *rights = got < 0 ? NULL : CMSG_FIRSTHDR(&envelope.message);
        if (!rights || rights->cmsg_type != SCM_RIGHTS)
            continue;
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
        if (got == sizeof *parcel)
            return GDA_OK;
        close(*fd);
    }
}

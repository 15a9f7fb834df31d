/* Long writes that give the socket the staging's pages, and not a copy. They pass through a
 * pipe, since MSG_ZEROCOPY copies on loopback and pins against the limit on locked memory. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/net/tcp/tcp.h"

/* Below this, the further system calls cost as much as the copy. */
#define LONG_PART 65536U
#define PIPE_BYTES 262144

void tcp_pipe_close(struct tcp_pipe *pipe)
{
    gda_close(&pipe->ends[0]);
    gda_close(&pipe->ends[1]);
    gda_close(&pipe->null);
}

static void give_up(struct tcp *tcp, const char *step)
{
    gda_fail_errno("cannot %s", step);
    gda_note_path(tcp->net->boot, GDA_PATH_TCP, "long writes are copied: %s", gda_last_error());
    tcp_pipe_close(&tcp->pipe);
    tcp->pipe.failed = true;
}

static bool has_pipe(struct tcp *tcp)
{
    struct tcp_pipe *pipe = &tcp->pipe;

    if (pipe->null >= 0 || pipe->failed)
        return !pipe->failed;
    pipe->null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    if (pipe->null < 0 || pipe2(pipe->ends, O_CLOEXEC | O_NONBLOCK) ||
        fcntl(pipe->ends[0], F_SETPIPE_SZ, PIPE_BYTES) < 0)
        give_up(tcp, "make a pipe");
    return !pipe->failed;
}

/* Unlike send, splice has no flag against SIGPIPE, and this may be a thread of the program's. */
static ssize_t splice_quietly(int from, int to, size_t bytes, bool more)
{
    sigset_t broken, before;

    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken, &before);
    ssize_t wrote = splice(from, NULL, to, NULL, bytes, more ? SPLICE_F_MORE : 0);
    int error = errno;
    if (wrote < (ssize_t)bytes)
        sigtimedwait(&broken, NULL, &(struct timespec){0});
    if (!sigismember(&before, SIGPIPE))
        pthread_sigmask(SIG_UNBLOCK, &broken, NULL);
    errno = error;
    return wrote;
}

/* Like send, but `*offered` may be less than the part. The pipe is left empty. */
static ssize_t send_pages(struct tcp_socket *sock, struct iovec part, bool more, size_t *offered)
{
    struct tcp_pipe *pipe = &sock->tcp->pipe;
    ssize_t piped = vmsplice(pipe->ends[1], &part, 1, SPLICE_F_NONBLOCK);

    if (piped <= 0) {
        give_up(sock->tcp, "splice pages to a pipe");
        return 0;
    }
    *offered = (size_t)piped;
    ssize_t wrote =
        splice_quietly(pipe->ends[0], sock->fd, *offered, more || *offered < part.iov_len);
    ssize_t left = wrote < 0 ? piped : piped - wrote;
    int error = errno;
    if (left && splice(pipe->ends[0], NULL, pipe->null, NULL, (size_t)left, 0) != left)
        give_up(sock->tcp, "empty a pipe");
    errno = error;
    if (wrote >= 0 || (error != EINVAL && error != EPERM && error != ENOSYS))
        return wrote;
    give_up(sock->tcp, "splice to a socket");
    *offered = 0;
    return 0;
}

static bool goes_in_place(struct tcp *tcp, struct gda_parts_out parts, unsigned part)
{
    return parts.in_place >> part & 1 && parts.list[part].iov_len >= LONG_PART && has_pipe(tcp);
}

ssize_t tcp_write_long(struct tcp_socket *sock, struct gda_parts_out parts)
{
    size_t total = 0, done = 0; /* the second is of the part in hand */

    for (unsigned first = 0, end; first < parts.count;) {
        const struct iovec *part = &parts.list[first];
        size_t offered = 0;
        ssize_t wrote;

        end = first + 1;
        if (goes_in_place(sock->tcp, parts, first)) {
            wrote = send_pages(sock,
                               (struct iovec){(char *)part->iov_base + done, part->iov_len - done},
                               end < parts.count, &offered);
        } else if (done) {
            break;
        } else {
            for (offered = part->iov_len;
                 end < parts.count && !goes_in_place(sock->tcp, parts, end);)
                offered += parts.list[end++].iov_len;
            wrote = sendmsg(
                sock->fd,
                &(struct msghdr){.msg_iov = (struct iovec *)part, .msg_iovlen = end - first},
                MSG_NOSIGNAL | (end < parts.count ? MSG_MORE : 0));
        }
        if (wrote < 0)
            return total ? (ssize_t)total : wrote;
        total += (size_t)wrote;
        done += (size_t)wrote;
        if ((size_t)wrote < offered)
            break;
        if (done >= part->iov_len) {
            first = end;
            done = 0;
        }
    }
    return (ssize_t)total;
}

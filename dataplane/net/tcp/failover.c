/*
 * Lets a stream go on over a new socket, with every byte delivered once. A sender keeps each byte
 * until the peer's kernel has acknowledged it. To repair, both ends stop, take what their old
 * sockets still hold, and tell each other how much they have.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/net/tcp/tcp.h"

/* As much as Linux lets a socket hold by default. */
#define KEPT (UINT64_C(4) << 20)

struct tcp_resend {
    uint64_t acknowledged, sent, written, received; /* count the stream's bytes */
    uint64_t unanswered_since;                      /* or 0 */
    bool detoured;
    char *rescued; /* from an old socket */
    size_t rescued_bytes, rescued_read;
    char kept[KEPT];
};

static void cut(struct tcp_socket *sock, int error)
{
    const struct gda_bootstrap *boot = sock->tcp->net->boot;

    errno = error;
    gda_fail_errno("a socket to rank %d (on %s)", sock->peer->rank,
                   gda_host_name(boot, sock->peer->rank));
    tcp_end(sock);
    /* One that was closed tells of no link: the peer has ended, or has given up on a repair. */
    gda_net_cut(sock->tcp->net, sock->peer, error == ECONNRESET ? NULL : gda_last_error());
}

static void count_acknowledged(const struct tcp_socket *sock)
{
    struct tcp_resend *resend = sock->resend;
    int queued = 0;

    if (ioctl(sock->fd, SIOCOUTQ, &queued) == 0)
        resend->acknowledged =
            resend->sent - MIN((uint64_t)queued, resend->sent - resend->acknowledged);
}

bool tcp_resend_unsent(const struct tcp_socket *sock)
{
    return !sock->broken && sock->resend->sent != sock->resend->written;
}

bool tcp_resend_unread(const struct tcp_socket *sock)
{
    return sock->resend->rescued_read != sock->resend->rescued_bytes;
}

bool tcp_resend_flush(struct tcp_socket *sock)
{
    struct tcp_resend *resend = sock->resend;
    size_t at = resend->sent % KEPT;

    if (!tcp_resend_unsent(sock))
        return false;
    ssize_t wrote = send(sock->fd, resend->kept + at,
                         MIN(resend->written - resend->sent, KEPT - at), MSG_NOSIGNAL);
    /* The next read reports it, after all that the peer has sent. */
    sock->broken = wrote < 0 && errno != EAGAIN && errno != EINTR;
    resend->sent += (uint64_t)MAX(wrote, 0);
    return wrote > 0;
}

static size_t keep(struct gda_stream_ops *ops, struct gda_parts_out parts)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    struct tcp_resend *resend = sock->resend;
    uint64_t start = resend->written;

    if (sock->broken)
        return 0;
    if (start - resend->acknowledged > KEPT / 2)
        count_acknowledged(sock);
    for (const struct iovec *part = parts.list; part < parts.list + parts.count; part++) {
        size_t bytes = MIN(part->iov_len, resend->acknowledged + KEPT - resend->written);
        size_t at = resend->written % KEPT, first = MIN(bytes, KEPT - at);
        memcpy(resend->kept + at, part->iov_base, first);
        memcpy(resend->kept, (char *)part->iov_base + first, bytes - first);
        resend->written += bytes;
    }
    return resend->written - start;
}

static size_t take(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    struct tcp_resend *resend = sock->resend;

    if (tcp_resend_unread(sock)) {
        size_t bytes = MIN(parts->iov_len, resend->rescued_bytes - resend->rescued_read);
        memcpy(parts->iov_base, resend->rescued + resend->rescued_read, bytes);
        resend->rescued_read += bytes;
        return bytes;
    }
    if (sock->ended)
        return 0;
    ssize_t got = readv(sock->fd, parts, (int)count);
    if (!got || (got < 0 && errno != EAGAIN && errno != EINTR))
        cut(sock, got ? errno : ECONNRESET);
    resend->received += (uint64_t)MAX(got, 0);
    return (size_t)MAX(got, 0);
}

gda_status tcp_resend_open(struct tcp_socket *sock)
{
    sock->resend = calloc(1, sizeof *sock->resend);
    sock->ops = (struct gda_stream_ops){keep, take};
    return sock->resend ? GDA_OK : gda_out_of_memory();
}

void tcp_resend_close(struct tcp_socket *sock)
{
    if (sock->resend)
        free(sock->resend->rescued);
    free(sock->resend);
}

/* A peer that only does not read still answers the kernel's probes. */
void tcp_find_silent(struct tcp *tcp)
{
    uint64_t now = gda_now(), limit = tcp->net->boot->options.retry_time;

    if (now < tcp->check_due)
        return;
    tcp->check_due = now + limit / 8;
    for (struct tcp_socket *sock = tcp->sockets; sock; sock = sock->next) {
        struct tcp_resend *resend = sock->resend;
        struct tcp_info info = {0};
        if (!sock->ended && resend->acknowledged != resend->sent) {
            count_acknowledged(sock);
            getsockopt(sock->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        }
        if (!info.tcpi_retransmits && !info.tcpi_probes)
            resend->unanswered_since = 0;
        else if (!resend->unanswered_since)
            resend->unanswered_since = now;
        else if (MIN(now - resend->unanswered_since, info.tcpi_last_ack_recv * GDA_MILLISECOND) >=
                 limit)
            cut(sock, ETIMEDOUT);
    }
}

/* Under the engine's lock. The peer no longer keeps what this host has acknowledged. */
static gda_status rescue(struct tcp_socket *sock)
{
    struct tcp_resend *resend = sock->resend;
    size_t left = resend->rescued_bytes - resend->rescued_read;
    int queued = 0;

    ioctl(sock->fd, SIOCINQ, &queued);
    char *rescued = malloc(left + (size_t)queued + 1);
    if (!rescued)
        return gda_out_of_memory();
    if (left)
        memcpy(rescued, resend->rescued + resend->rescued_read, left);
    ssize_t got = recv(sock->fd, rescued + left, (size_t)queued, 0);
    free(resend->rescued);
    resend->rescued = rescued;
    resend->rescued_read = 0;
    resend->rescued_bytes = left + (size_t)MAX(got, 0);
    resend->received += (uint64_t)MAX(got, 0);
    tcp_activate(sock);
    return GDA_OK;
}

/* Under the engine's lock. The descriptor keeps its number, which others read without that lock. */
static gda_status resume(struct tcp_socket *sock, int fd, uint64_t delivered)
{
    struct tcp_resend *resend = sock->resend;

    if (resend->written - delivered > KEPT)
        return gda_fail(GDA_ERR_SYSTEM, "data was lost that the peer's host had acknowledged");
    if (dup3(fd, sock->fd, O_CLOEXEC) < 0)
        return gda_fail_errno("cannot replace a socket");
    if (sock->tcp->poller >= 0)
        GDA_TRY(tcp_watch(sock->tcp->poller, sock));
    resend->acknowledged = resend->sent = delivered;
    resend->unanswered_since = 0;
    sock->broken = sock->ended = false;
    tcp_activate(sock);
    return GDA_OK;
}

static gda_status replace(struct tcp_socket *sock, struct gda_handshake *handshake, int fd)
{
    struct gda_net *net = handshake->net;
    uint64_t delivered = 0;

    gda_net_lock(net);
    tcp_end(sock);
    gda_net_cut(net, sock->peer, NULL);
    gda_net_unlock(net);
    GDA_TRY(gda_handshake_agree(handshake, GDA_OK));

    gda_net_lock(net);
    gda_status status = rescue(sock);
    gda_net_unlock(net);
    GDA_TRY(gda_handshake_swap(handshake, status, &sock->resend->received, &delivered,
                               sizeof delivered));

    gda_net_lock(net);
    status = resume(sock, fd, delivered);
    gda_net_unlock(net);
    return gda_handshake_agree(handshake, status);
}

/* What the ends tell each other of a socket. */
struct health {
    bool ended, detoured;
};

/* A socket that works is replaced only to end its detour. */
static gda_status repair_socket(struct tcp_socket *sock, struct gda_handshake *handshake,
                                unsigned number)
{
    struct health theirs = {0};
    bool their_detour = false;
    int fd = -1;

    gda_net_lock(handshake->net);
    struct health ours = {sock->ended, sock->resend->detoured};
    gda_net_unlock(handshake->net);
    GDA_TRY(gda_handshake_swap(handshake, gda_handshake_may_wait(handshake), &ours, &theirs,
                               sizeof ours));
    if (!ours.ended && !theirs.ended && !ours.detoured && !theirs.detoured)
        return GDA_OK;

    /* The two hosts may list their interfaces in different orders, and either may be calling. */
    handshake->preferred = sock->first_address;
    gda_status status = gda_handshake_socket(handshake, number, &fd);
    if (status == GDA_OK)
        status = gda_handshake_swap(handshake, GDA_OK, &handshake->detoured, &their_detour,
                                    sizeof their_detour);
    bool detoured = handshake->detoured || their_detour;
    if (status == GDA_OK && (ours.ended || theirs.ended || !detoured)) {
        status = replace(sock, handshake, fd);
        sock->resend->detoured = detoured || status != GDA_OK;
    }
    gda_close(&fd);
    return status;
}

gda_status tcp_repair(void *state, struct gda_handshake *handshake)
{
    struct gda_net_peer *peer = handshake->peer;
    unsigned count = tcp_sockets_for(handshake->net, peer);
    enum gda_repair outcome = GDA_RESTORED;

    (void)state;
    for (unsigned i = 0; i < count; i++)
        GDA_TRY(repair_socket(peer->endpoints[i].state, handshake, i));
    gda_net_lock(handshake->net);
    for (unsigned i = 0; i < count; i++) {
        const struct tcp_socket *sock = peer->endpoints[i].state;
        outcome = MAX(outcome, sock->ended              ? GDA_CUT_AGAIN
                               : sock->resend->detoured ? GDA_DETOURED
                                                        : GDA_RESTORED);
    }
    gda_net_repaired(handshake->net, peer, outcome);
    gda_net_unlock(handshake->net);
    return GDA_OK;
}

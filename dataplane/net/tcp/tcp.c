/* The tcp path: framers over non-blocking sockets, polled with epoll. */
#include "dataplane/net/tcp/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "dataplane/base/system.h"

/* To one peer. More channels than this share them, so that descriptors do not run out. */
#define MOST_SOCKETS 4U
#define EVENTS 32
#define BULK 16384

static size_t socket_write(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t wrote = count == 1 ? send(sock->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                               : sendmsg(sock->fd, &message, MSG_NOSIGNAL);

    /* The next read reports it, after any fault that the peer has sent, which says more. */
    sock->broken |= wrote < 0 && errno != EAGAIN && errno != EINTR;
    if (wrote > 0)
        sock->tcp->bulk = wrote > BULK;
    return wrote < 0 ? 0 : (size_t)wrote;
}

static size_t socket_read(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t got = count == 1 ? recv(sock->fd, parts->iov_base, parts->iov_len, 0)
                             : recvmsg(sock->fd, &message, 0);

    if (got > 0) {
        sock->tcp->bulk = got > BULK;
        return (size_t)got;
    }
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    const struct gda_net *net = sock->tcp->net;
    int rank = sock->peer->rank;
    errno = got ? errno : ECONNRESET;
    gda_fail_errno("tcp: rank %d (on %s) has ended or been cut off", rank,
                   net->boot->peer_info[rank].host);
    sock->broken = true;
    gda_count(&sock->peer->endpoints->counters.errors, 1);
    gda_net_fail(sock->tcp->net, sock->peer, GDA_ERR_ABORTED);
    return 0;
}

static void activate(struct tcp_socket *sock)
{
    if (sock->active)
        return;
    sock->active = true;
    sock->next = sock->tcp->active;
    sock->tcp->active = sock;
}

static bool tcp_post(void *state, struct gda_endpoint *endpoint)
{
    struct tcp *tcp = state;
    struct tcp_socket *sock = endpoint->state;
    struct gda_task *task = gda_endpoint_peek(endpoint);
    uint64_t taken = endpoint->taken, left = task->bytes;

    for (; task && gda_framer_post(sock->framer, endpoint, task);
         task = gda_endpoint_peek(endpoint))
        gda_endpoint_pop(tcp->net, endpoint);
    if (task && endpoint->taken == taken && task->bytes == left)
        return false;
    gda_count(&endpoint->counters.doorbells, 1);
    activate(sock);
    return true;
}

static bool receive_from(struct tcp_socket *sock)
{
    bool busy = gda_framer_receive(sock->framer);

    if (gda_framer_must_send(sock->framer) || gda_framer_must_receive(sock->framer))
        activate(sock);
    return busy;
}

static bool serve_active(struct tcp *tcp, bool receive)
{
    struct tcp_socket *next = tcp->active;
    bool busy = false;

    tcp->active = NULL;
    for (struct tcp_socket *sock = next; sock; sock = next) {
        next = sock->next;
        if (receive && gda_framer_must_receive(sock->framer))
            busy |= gda_framer_receive(sock->framer);
        busy |= gda_framer_send(sock->framer);
        sock->active = false;
        if (gda_framer_must_send(sock->framer) || gda_framer_must_receive(sock->framer))
            activate(sock);
    }
    return busy;
}

static bool tcp_progress(void *state, bool receive)
{
    struct tcp *tcp = state;
    struct epoll_event events[EVENTS];
    bool busy = serve_active(tcp, receive), received = false;

    if (!receive)
        return busy;
    /* With one socket, asking whether it is readable would cost as much as reading it. But a read
     * takes the socket's lock, which a stream of data needs for itself. */
    if (tcp->connected == 1 && !tcp->bulk)
        received = receive_from(tcp->last);
    else
        for (int i = epoll_wait(tcp->poller, events, EVENTS, 0); i-- > 0;)
            received |= receive_from(events[i].data.ptr);
    return (received && serve_active(tcp, GDA_SEND_ONLY)) || received || busy;
}

static bool tcp_send_fault(void *state, uint64_t fault, const char *reason)
{
    struct tcp *tcp = state;
    bool fault_sent = true;

    for (struct tcp_socket *sock = tcp->socks; sock < tcp->socks + tcp->count; sock++)
        if (sock->framer && !sock->broken)
            fault_sent &= gda_framer_send_fault(sock->framer, fault, reason);
    return fault_sent;
}

static int tcp_descriptor(void *state)
{
    return ((const struct tcp *)state)->poller;
}

static void tcp_close(void *state)
{
    struct tcp *tcp = state;

    for (struct tcp_socket *sock = tcp->socks; sock < tcp->socks + tcp->count; sock++) {
        free(sock->framer);
        gda_close(&sock->fd);
    }
    gda_close(&tcp->poller);
    free(tcp);
}

static gda_status open_socket(struct tcp *tcp, struct tcp_socket *sock)
{
    struct epoll_event event = {EPOLLIN, {.ptr = sock}};

    gda_socket_set(sock->fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* A host has no congestion, and an algorithm that paces costs a third of the rate. */
    if (sock->same_host)
        setsockopt(sock->fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    GDA_TRY(gda_framer_open(tcp->net, sock->peer, &sock->ops, &sock->framer));
    if (epoll_ctl(tcp->poller, EPOLL_CTL_ADD, sock->fd, &event) != 0)
        return gda_fail_errno("tcp: cannot watch a socket");
    tcp->connected++;
    tcp->last = sock;
    return GDA_OK;
}

static gda_status open_sockets(struct tcp *tcp)
{
    tcp->poller = epoll_create1(EPOLL_CLOEXEC);
    if (tcp->poller < 0)
        return gda_fail_errno("tcp: cannot watch sockets");
    for (struct tcp_socket *first = tcp->socks; first < tcp->socks + tcp->count;
         first += tcp->each) {
        if (first->fd < 0)
            continue;
        GDA_TRY(gda_net_claim(tcp->net, first->peer, GDA_PATH_TCP));
        for (unsigned channel = 0; channel < first->peer->channels; channel++) {
            first->peer->endpoints[channel].state = first + channel % tcp->each;
            if (channel < tcp->each)
                GDA_TRY(open_socket(tcp, first + channel));
        }
    }
    return GDA_OK;
}

static gda_status tcp_open(struct gda_net *net, void **state)
{
    unsigned each = net->boot->channels < MOST_SOCKETS ? net->boot->channels : MOST_SOCKETS;
    size_t count = (size_t)net->boot->connected * each;
    struct tcp *tcp = *state = calloc(1, sizeof *tcp + count * sizeof *tcp->socks);

    if (!tcp)
        return gda_agree_on(net->boot, GDA_STEP_CONNECT, gda_out_of_memory());
    *tcp = (struct tcp){net, -1, each, .count = count};
    for (size_t i = 0; i < count; i++) {
        struct gda_net_peer *peer = &net->peers[i / each];
        bool needed = peer->path != GDA_PATH_MAPPED || i % each == 0;
        struct tcp_socket *sock = &tcp->socks[i];
        *sock = (struct tcp_socket){{socket_write, socket_read}, tcp, peer, i % each, .fd = -1};
        sock->same_host = net->boot->host_of[peer->rank] == net->boot->host_of[net->boot->rank];
        sock->wanted = needed && !peer->transport && peer != net->own_peer;
    }
    GDA_TRY(gda_tcp_handshake(tcp));
    GDA_TRY(gda_agree_on(net->boot, GDA_STEP_CONNECT, open_sockets(tcp)));
    if (!tcp->connected) {
        tcp_close(tcp);
        *state = NULL;
    }
    return GDA_OK;
}

const struct gda_transport gda_tcp_transport = {
    .open = tcp_open,
    .post = tcp_post,
    .progress = tcp_progress,
    .close = tcp_close,
    .send_fault = tcp_send_fault,
    .descriptor = tcp_descriptor,
};

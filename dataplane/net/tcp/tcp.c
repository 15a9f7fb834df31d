/* The tcp path: framers over non-blocking sockets. */
#include "dataplane/net/tcp/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/param.h>

#include "dataplane/base/system.h"

/* To one peer, unless there are more interfaces. Further channels share them, so that descriptors
 * do not run out. */
#define USUAL_SOCKETS 4U
#define EVENTS 32
#define BULK 16384
#define LONG_WRITE 49152U

static bool is_long(struct gda_parts_out parts)
{
    size_t bytes = 0;

    while (parts.count)
        bytes += parts.list[--parts.count].iov_len;
    return bytes >= LONG_WRITE;
}

static ssize_t write_short(const struct tcp_socket *sock, struct gda_parts_out parts)
{
    struct msghdr message = {.msg_iov = (struct iovec *)parts.list, .msg_iovlen = parts.count};

    return parts.count == 1
               ? send(sock->fd, parts.list->iov_base, parts.list->iov_len, MSG_NOSIGNAL)
               : sendmsg(sock->fd, &message, MSG_NOSIGNAL);
}

/* A long write costs much even if the socket takes none of it. */
static bool is_still_full(const struct tcp_socket *sock)
{
    return sock->full && poll(&(struct pollfd){sock->fd, POLLOUT, 0}, 1, 0) == 0;
}

/* The framer offers the same parts again until some have been taken. */
static size_t socket_write(struct gda_stream_ops *ops, struct gda_parts_out parts)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    uint64_t state = tcp_write_state(sock);
    ssize_t wrote;

    if (state == TCP_WRITTEN) {
        wrote = sock->write.result;
        errno = sock->write.error;
        gda_arch_store(&sock->write.state, TCP_NO_WRITE);
    } else if (state == TCP_NO_WRITE && !is_long(parts)) {
        wrote = write_short(sock, parts);
    } else if (state != TCP_NO_WRITE || is_still_full(sock) || tcp_sender_take(sock, parts)) {
        return 0;
    } else {
        wrote = tcp_write_long(sock, parts);
    }
    /* The next read reports it, after any fault that the peer has sent, which says more. */
    sock->broken |= wrote < 0 && errno != EAGAIN && errno != EINTR;
    sock->full = wrote < 0;
    if (wrote > 0)
        sock->tcp->bulk = wrote > BULK;
    return wrote < 0 ? 0 : (size_t)wrote;
}

void tcp_end(struct tcp_socket *sock)
{
    sock->broken = sock->ended = true;
    epoll_ctl(sock->tcp->poller, EPOLL_CTL_DEL, sock->fd, NULL);
}

static size_t socket_read(struct gda_stream_ops *ops, const struct iovec *parts, unsigned count)
{
    struct tcp_socket *sock = (struct tcp_socket *)ops;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};

    /* It would sleep on the socket's lock, while others may be readable. */
    if (tcp_write_state(sock) == TCP_WRITING)
        return 0;
    ssize_t got = count == 1 ? recv(sock->fd, parts->iov_base, parts->iov_len, 0)
                             : recvmsg(sock->fd, &message, 0);

    if (got > 0) {
        sock->tcp->bulk = got > BULK;
        return (size_t)got;
    }
    if (sock->ended || (got < 0 && (errno == EAGAIN || errno == EINTR)))
        return 0;
    const struct gda_net *net = sock->tcp->net;
    int rank = sock->peer->rank;
    errno = got ? errno : ECONNRESET;
    gda_fail_errno("tcp: rank %d (on %s) has ended or been cut off", rank,
                   gda_host_name(net->boot, rank));
    tcp_end(sock);
    gda_count(&sock->peer->endpoints->counters.errors, 1);
    gda_net_fail(sock->tcp->net, sock->peer, GDA_ERR_ABORTED);
    return 0;
}

void tcp_activate(struct tcp_socket *sock)
{
    if (sock->active)
        return;
    sock->active = true;
    sock->next_active = sock->tcp->active;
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
    tcp_activate(sock);
    return true;
}

static bool has_work(const struct tcp_socket *sock)
{
    return gda_framer_must_send(sock->framer) || gda_framer_must_receive(sock->framer) ||
           (sock->resend && (tcp_resend_unsent(sock) || tcp_resend_unread(sock)));
}

static bool receive_from(struct tcp_socket *sock)
{
    bool busy = gda_framer_receive(sock->framer);

    if (has_work(sock))
        tcp_activate(sock);
    return busy;
}

static bool serve_active(struct tcp *tcp, bool receive)
{
    struct tcp_socket *next = tcp->active;
    bool busy = false;

    tcp->active = NULL;
    for (struct tcp_socket *sock = next; sock; sock = next) {
        next = sock->next_active;
        if (receive &&
            (gda_framer_must_receive(sock->framer) || (sock->resend && tcp_resend_unread(sock))))
            busy |= gda_framer_receive(sock->framer);
        busy |= gda_framer_send(sock->framer);
        busy |= tcp_write_state(sock) != TCP_NO_WRITE; /* whose end would wake nobody */
        busy |= sock->resend && tcp_resend_flush(sock);
        sock->active = false;
        if (has_work(sock))
            tcp_activate(sock);
    }
    return busy;
}

static unsigned tcp_descriptors(void *state, struct pollfd watched[GDA_WATCHED])
{
    const struct tcp *tcp = state;
    unsigned count = 0;

    if (tcp->poller >= 0)
        watched[count++] = (struct pollfd){tcp->poller, POLLIN, 0};
    else
        for (const struct tcp_socket *sock = tcp->sockets; sock; sock = sock->next)
            watched[count++] = (struct pollfd){sock->ended ? -1 : sock->fd, POLLIN, 0};
    return count;
}

static bool receive_from_readable(struct tcp *tcp)
{
    struct epoll_event events[EVENTS];
    struct pollfd watched[GDA_WATCHED], *next = watched;
    bool received = false;

    /* With one socket, asking whether it is readable would cost as much as reading it. But a read
     * takes the socket's lock, which a stream of data needs for itself. */
    if (tcp->count == 1 && !tcp->bulk)
        return receive_from(tcp->sockets);
    if (tcp->poller >= 0)
        for (int i = epoll_wait(tcp->poller, events, EVENTS, 0); i-- > 0;)
            received |= receive_from(events[i].data.ptr);
    else if (tcp->count && poll(watched, tcp_descriptors(tcp, watched), 0) > 0)
        for (struct tcp_socket *sock = tcp->sockets; sock; sock = sock->next, next++)
            received |= next->revents && receive_from(sock);
    return received;
}

static bool tcp_progress(void *state, bool receive)
{
    struct tcp *tcp = state;
    bool busy = serve_active(tcp, receive), received = receive && receive_from_readable(tcp);

    if (receive && gda_fails_over(tcp->net->boot))
        tcp_find_silent(tcp);
    return (received && serve_active(tcp, GDA_SEND_ONLY)) || received || busy;
}

static bool tcp_send_fault(void *state, uint64_t fault, const char *reason)
{
    const struct tcp *tcp = state;
    bool fault_sent = true;

    for (struct tcp_socket *sock = tcp->sockets; sock; sock = sock->next) {
        if (sock->resend)
            tcp_resend_flush(sock);
        if (!sock->broken)
            fault_sent &= gda_framer_send_fault(sock->framer, fault, reason) &&
                          !(sock->resend && tcp_resend_unsent(sock));
    }
    return fault_sent;
}

static uint64_t tcp_unacknowledged(const void *state, int *rank)
{
    const struct tcp *tcp = state;
    uint64_t longest = 0;

    for (const struct tcp_socket *sock = __atomic_load_n(&tcp->sockets, __ATOMIC_ACQUIRE); sock;
         sock = sock->next) {
        struct tcp_info info = {0};
        getsockopt(sock->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        uint64_t silence = info.tcpi_last_ack_recv * GDA_MILLISECOND;
        if (info.tcpi_unacked && info.tcpi_retransmits && silence > longest) {
            longest = silence;
            *rank = sock->peer->rank;
        }
    }
    return longest;
}

static void close_sockets(struct tcp_socket *next)
{
    for (struct tcp_socket *sock = next; sock; sock = next) {
        next = sock->next;
        free(sock->framer);
        tcp_resend_close(sock);
        gda_close(&sock->fd);
        free(sock);
    }
}

static void tcp_close(void *state)
{
    struct tcp *tcp = state;

    tcp_sender_stop(tcp->sender);
    close_sockets(tcp->sockets);
    tcp_pipe_close(&tcp->pipe);
    gda_close(&tcp->poller);
    free(tcp);
}

gda_status tcp_watch(int poller, struct tcp_socket *sock)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, sock->fd,
                     &(struct epoll_event){EPOLLIN, {.ptr = sock}}) == 0
               ? GDA_OK
               : gda_fail_errno("tcp: cannot watch a socket");
}

static gda_status watch(int poller, struct tcp_socket *sockets)
{
    for (struct tcp_socket *sock = sockets; sock; sock = sock->next)
        if (!sock->ended)
            GDA_TRY(tcp_watch(poller, sock));
    return GDA_OK;
}

static gda_status make_poller(struct tcp *tcp)
{
    tcp->poller = epoll_create1(EPOLL_CLOEXEC);
    if (tcp->poller < 0)
        return gda_fail_errno("tcp: cannot watch sockets");
    gda_status status = watch(tcp->poller, tcp->sockets);
    if (status != GDA_OK)
        gda_close(&tcp->poller);
    return status;
}

/* Under the engine's lock. */
static gda_status add_sockets(struct tcp *tcp, struct tcp_socket *sockets, unsigned count)
{
    struct gda_net_peer *peer = sockets->peer;
    struct tcp_socket *sock = sockets;

    if (tcp->poller < 0 && tcp->count + count > GDA_WATCHED)
        GDA_TRY(make_poller(tcp));
    if (tcp->poller >= 0)
        GDA_TRY(watch(tcp->poller, sockets));
    gda_net_adopt(tcp->net, peer, tcp, GDA_PATH_TCP);
    for (unsigned channel = 0; channel < peer->channels; channel++) {
        peer->endpoints[channel].state = sock;
        sock = sock->next ? sock->next : sockets;
    }
    while (sock->next)
        sock = sock->next;
    sock->next = tcp->sockets;
    /* Pairs with the acquire in tcp_unacknowledged. */
    __atomic_store_n(&tcp->sockets, sockets, __ATOMIC_RELEASE);
    tcp->count += count;
    return GDA_OK;
}

/* A multiple of the interfaces, so that each carries as many channels. */
unsigned tcp_sockets_for(const struct gda_net *net, const struct gda_net_peer *peer)
{
    const struct gda_connector *connector = net->connector;
    unsigned stripes = MAX(MAX(connector->own.stripes, connector->contacts[peer->rank].stripes), 1);

    if (peer->path == GDA_PATH_MAPPED)
        return 1;
    return MIN(net->boot->channels, MAX(USUAL_SOCKETS / stripes, 1) * stripes);
}

static gda_status make_sockets(struct tcp *tcp, struct gda_net_peer *peer, unsigned count,
                               struct tcp_socket **sockets)
{
    for (unsigned i = 0; i < count; i++) {
        struct tcp_socket *sock = malloc(sizeof *sock);
        if (!sock)
            return gda_out_of_memory();
        *sock =
            (struct tcp_socket){{socket_write, socket_read}, tcp, peer, .fd = -1, .next = *sockets};
        *sockets = sock;
        GDA_TRY(gda_framer_open(tcp->net, peer, &sock->ops, &sock->framer));
        if (gda_fails_over(tcp->net->boot))
            GDA_TRY(tcp_resend_open(sock));
    }
    return GDA_OK;
}

/* The handshake's own connection becomes the first socket. */
static gda_status connect_sockets(struct tcp *tcp, struct gda_handshake *handshake,
                                  struct tcp_socket *sockets)
{
    unsigned count = 1;

    for (struct tcp_socket *sock = sockets->next; sock; sock = sock->next)
        GDA_TRY(gda_handshake_socket(handshake, count++, &sock->fd));
    sockets->fd = handshake->fd;
    handshake->fd = -1;
    /* A host has no congestion, and an algorithm that paces costs a third of the rate. */
    for (struct tcp_socket *sock = sockets; sock; sock = sock->next) {
        if (gda_on_this_host(tcp->net, sock->peer))
            setsockopt(sock->fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
        sock->first_address = gda_tcp_peer_address(sock->fd);
    }
    gda_net_lock(tcp->net);
    gda_status status = add_sockets(tcp, sockets, count);
    /* Closing is not enough where a forked child has them too. */
    for (const struct tcp_socket *sock = sockets; status != GDA_OK && sock; sock = sock->next)
        epoll_ctl(tcp->poller, EPOLL_CTL_DEL, sock->fd, NULL);
    gda_net_unlock(tcp->net);
    return status;
}

static gda_status tcp_connect(void *state, struct gda_handshake *handshake)
{
    struct tcp *tcp = state;
    struct gda_net_peer *peer = handshake->peer;
    struct tcp_socket *sockets = NULL;

    if (handshake->relayed)
        return gda_fail(GDA_ERR_UNREACHABLE, "%s; nor is there a TCP route", gda_last_error());
    gda_status status = gda_handshake_agree(
        handshake, make_sockets(tcp, peer, tcp_sockets_for(tcp->net, peer), &sockets));

    if (status == GDA_OK && sockets)
        status = connect_sockets(tcp, handshake, sockets);
    if (status != GDA_OK)
        close_sockets(sockets);
    return status;
}

/* Each of a GPU's ranks on this host needs a core for its program, its engine and its sender. */
static bool has_spare_core(const struct gda_net *net)
{
    const struct gda_bootstrap *boot = net->boot;
    cpu_set_t allowed;
    int needed = 0;

    for (int i = 0; i < boot->near_count; i++)
        needed += 3 * (boot->host_of[boot->near[i]] == boot->host_of[boot->rank]);
    return net->device->gpu >= 0 && sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
           CPU_COUNT(&allowed) >= needed;
}

/* It stays open for the peers that RDMA has claimed, in case that fails to connect them. */
static gda_status tcp_open(struct gda_net *net, void **state)
{
    struct tcp *tcp = *state = malloc(sizeof *tcp);

    if (!tcp)
        return gda_out_of_memory();
    *tcp = (struct tcp){net, .poller = -1, .may_have_sender = has_spare_core(net),
                        .pipe = {{-1, -1}, .null = -1}};
    GDA_EACH_PEER (peer, net)
        if (!peer->transport && peer != net->own_peer)
            gda_net_claim(net, peer, GDA_PATH_TCP);
    return GDA_OK;
}

static gda_path tcp_expect(const void *state, struct gda_net_peer *peer)
{
    (void)state, (void)peer;
    return GDA_PATH_TCP;
}

const struct gda_transport gda_tcp_transport = {
    .opens_alone = true,
    .open = tcp_open,
    .expect = tcp_expect,
    .post = tcp_post,
    .close = tcp_close,
    .connect = tcp_connect,
    .repair = tcp_repair,
    .progress = tcp_progress,
    .send_fault = tcp_send_fault,
    .descriptors = tcp_descriptors,
    .remove_window = tcp_sender_drain,
    .unacknowledged = tcp_unacknowledged,
};

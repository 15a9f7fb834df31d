/* The tcp path's handshake. The higher rank connects, and sends the secret that the lower one
 * published through the exchange; the lower replies with the higher's. A rank listens only until
 * all have connected. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/system.h"
#include "dataplane/net/tcp/tcp.h"

/* Ranks agree on their status this often, so that one's failure ends the others' waiting. */
#define ROUND (GDA_SECOND / 5)
/* For an address that does not answer: when there is another to try, and when there is not. */
#define SHORT_TIMEOUT (4 * GDA_SECOND)
#define LONG_TIMEOUT (30 * GDA_SECOND)
#define RESETS 16
#define CONNECTS 32
/* Accepted connections that have not yet authenticated. One more evicts the oldest. */
#define ACCEPTS 128

struct tcp_hello {
    uint8_t secret[16];
    int32_t rank;
    uint32_t index;
};

struct pending {
    int fd;
    size_t got;
    struct tcp_hello hello;
    /* Of an outgoing connection only. */
    struct tcp_socket *sock;
    unsigned route, resets;
    bool hello_sent;
    uint64_t deadline;
};

struct tcp_handshake {
    struct gda_bootstrap *boot;
    struct tcp *tcp;
    int listener;
    struct gda_tcp_info *infos;
    size_t missing, accepts;
    struct tcp_socket *next_connect;
    struct pending pending[CONNECTS + ACCEPTS];
};

/* Tries the routes from outgoing->route on. `error` is how the one before failed. */
static gda_status connect_next(struct tcp_handshake *handshake, struct pending *outgoing, int error)
{
    const struct gda_bootstrap *boot = handshake->boot;
    int rank = outgoing->sock->peer->rank;
    const struct gda_tcp_info *info = &handshake->infos[rank];
    struct in6_addr routes[GDA_ADDRESSES + 1];
    unsigned count =
        gda_tcp_routes(&handshake->infos[boot->rank], info, outgoing->sock->same_host, routes);
    char text[INET6_ADDRSTRLEN];

    gda_close(&outgoing->fd);
    if (!count)
        return gda_fail(GDA_ERR_UNREACHABLE,
                        "tcp: rank %d (on %s) has no address that leads there from here; name an "
                        "interface",
                        rank, boot->peer_info[rank].host);
    for (; outgoing->route < count; outgoing->route++) {
        *outgoing = (struct pending){
            .fd = gda_tcp_connect_to(&routes[outgoing->route], info->port),
            .sock = outgoing->sock,
            .route = outgoing->route,
            .resets = outgoing->resets,
            .deadline = gda_deadline(outgoing->route + 1 < count ? SHORT_TIMEOUT : LONG_TIMEOUT),
        };
        if (outgoing->fd >= 0)
            return GDA_OK;
        error = errno;
    }
    bool four = IN6_IS_ADDR_V4MAPPED(routes);
    inet_ntop(four ? AF_INET : AF_INET6, routes->s6_addr + (four ? 12 : 0), text, sizeof text);
    errno = error;
    gda_status status = gda_fail_errno("tcp: cannot connect to rank %d (on %s) at %s port %u%s",
                                       rank, boot->peer_info[rank].host, text, info->port,
                                       count > 1 ? ", or at its other addresses" : "");
    return error == EMFILE ? status : GDA_ERR_UNREACHABLE;
}

static bool send_hello(const struct tcp_handshake *handshake, int fd, int rank, uint32_t index)
{
    struct tcp_hello hello = {.rank = handshake->boot->rank, .index = index};

    memcpy(hello.secret, handshake->infos[rank].secret, sizeof hello.secret);
    /* A new socket has room for this much. */
    return send(fd, &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
}

/* Returns 0 for a whole hello with this rank's secret, EAGAIN for part of one, or another errno. */
static int receive_hello(const struct tcp_handshake *handshake, struct pending *pending)
{
    const uint8_t *secret = handshake->infos[handshake->boot->rank].secret;
    ssize_t got = recv(pending->fd, (char *)&pending->hello + pending->got,
                       sizeof pending->hello - pending->got, 0);
    unsigned differs = 0;

    if (got <= 0)
        return got == 0 ? ECONNRESET : errno == EINTR ? EAGAIN : errno;
    pending->got += (size_t)got;
    if (pending->got < sizeof pending->hello)
        return EAGAIN;
    /* In constant time. */
    for (size_t i = 0; i < sizeof pending->hello.secret; i++)
        differs |= pending->hello.secret[i] ^ secret[i];
    return differs ? EACCES : 0;
}

static void keep(struct tcp_handshake *handshake, struct pending *pending, struct tcp_socket *sock)
{
    sock->fd = pending->fd;
    sock->wanted = false;
    pending->fd = -1;
    handshake->missing--;
}

static gda_status serve_outgoing(struct tcp_handshake *handshake, struct pending *outgoing,
                                 bool ready)
{
    int rank = outgoing->sock->peer->rank;
    int error = gda_now() > outgoing->deadline ? ETIMEDOUT : EAGAIN;

    if (ready && outgoing->hello_sent) {
        error = receive_hello(handshake, outgoing);
    } else if (ready) {
        outgoing->hello_sent = send_hello(handshake, outgoing->fd, rank, outgoing->sock->index);
        error = outgoing->hello_sent ? EAGAIN : errno;
        /* The peer may have taken this connection for good, so it must not be given up lightly. */
        outgoing->deadline = gda_deadline(LONG_TIMEOUT);
    }
    if (!error && outgoing->hello.rank == rank)
        keep(handshake, outgoing, outgoing->sock);
    if (outgoing->fd < 0 || error == EAGAIN)
        return GDA_OK;
    /* The peer may have evicted this connection, if its hello was slow. */
    outgoing->route += (error != ECONNRESET && error != EPIPE) || ++outgoing->resets % RESETS == 0;
    return connect_next(handshake, outgoing, error ? error : EACCES);
}

static void serve_accepted(struct tcp_handshake *handshake, struct pending *accepted)
{
    const struct gda_bootstrap *boot = handshake->boot;
    struct tcp *tcp = handshake->tcp;
    int error = receive_hello(handshake, accepted);
    int rank = accepted->hello.rank, peer = error ? -1 : gda_peer_index(boot, rank);

    if (peer >= 0 && rank > boot->rank && accepted->hello.index < tcp->each) {
        struct tcp_socket *sock = &tcp->socks[(size_t)peer * tcp->each + accepted->hello.index];
        if (sock->wanted && send_hello(handshake, accepted->fd, rank, 0))
            keep(handshake, accepted, sock);
    }
    if (error != EAGAIN)
        gda_close(&accepted->fd);
}

static gda_status accept_pending(struct tcp_handshake *handshake)
{
    for (int i = 0; i < ACCEPTS / 4; i++) {
        int fd = gda_tcp_accept(handshake->listener);
        if (fd < 0)
            return errno == EMFILE || errno == ENFILE
                       ? gda_fail_errno("tcp: cannot take a connection (see ulimit -n)")
                       : GDA_OK;
        struct pending *accepted = &handshake->pending[CONNECTS + handshake->accepts++ % ACCEPTS];
        for (int step = 0; step < ACCEPTS && accepted->fd >= 0; step++)
            accepted = &handshake->pending[CONNECTS + handshake->accepts++ % ACCEPTS];
        gda_close(&accepted->fd);
        *accepted = (struct pending){.fd = fd};
        serve_accepted(handshake, accepted);
    }
    return GDA_OK;
}

/* Connects to the lower ranks, a few at a time. */
static gda_status start_connects(struct tcp_handshake *handshake)
{
    struct pending *outgoing = handshake->pending, *end = outgoing + CONNECTS;

    for (; handshake->next_connect->peer->rank < handshake->boot->rank; handshake->next_connect++) {
        if (!handshake->next_connect->wanted)
            continue;
        while (outgoing < end && outgoing->fd >= 0)
            outgoing++;
        if (outgoing == end)
            break;
        *outgoing = (struct pending){.fd = -1, .sock = handshake->next_connect};
        GDA_TRY(connect_next(handshake, outgoing, 0));
    }
    return GDA_OK;
}

static gda_status run_round(struct tcp_handshake *handshake)
{
    struct pollfd watched[CONNECTS + ACCEPTS + 1];

    for (uint64_t end = gda_deadline(ROUND); handshake->missing && gda_now() < end;) {
        GDA_TRY(start_connects(handshake));
        for (int i = 0; i < CONNECTS + ACCEPTS; i++) {
            bool connecting = i < CONNECTS && !handshake->pending[i].hello_sent;
            watched[i] =
                (struct pollfd){handshake->pending[i].fd, connecting ? POLLOUT : POLLIN, 0};
        }
        watched[CONNECTS + ACCEPTS] = (struct pollfd){handshake->listener, POLLIN, 0};
        if (poll(watched, CONNECTS + ACCEPTS + 1, 20) < 0 && errno != EINTR)
            return gda_fail_errno("tcp: cannot wait for connections");
        for (int i = 0; i < CONNECTS; i++)
            if (watched[i].fd >= 0)
                GDA_TRY(serve_outgoing(handshake, &handshake->pending[i], watched[i].revents));
        for (int i = CONNECTS; i < CONNECTS + ACCEPTS; i++)
            if (watched[i].revents)
                serve_accepted(handshake, &handshake->pending[i]);
        if (watched[CONNECTS + ACCEPTS].revents)
            GDA_TRY(accept_pending(handshake));
    }
    return GDA_OK;
}

static gda_status open_listener(struct tcp_handshake *handshake, struct gda_tcp_info *info)
{
    const struct gda_bootstrap *boot = handshake->boot;
    const gda_comm_options *options = &boot->options;
    bool accepts_any = false, from_other_host = false;

    for (size_t i = 0; i < handshake->tcp->count; i++) {
        const struct tcp_socket *sock = &handshake->tcp->socks[i];
        bool accepts = sock->wanted && sock->peer->rank > boot->rank;
        handshake->missing += sock->wanted;
        accepts_any |= accepts;
        from_other_host |= accepts && !sock->same_host;
    }
    if (!handshake->missing)
        return GDA_OK;
    GDA_TRY(gda_random(info->secret, sizeof info->secret));
    GDA_TRY(gda_tcp_addresses(options->interface, info));
    if (!accepts_any)
        return GDA_OK;
    return gda_tcp_listen_in_range(!from_other_host && info->has_loopback ? &gda_loopback : NULL,
                                   options->first_port, options->last_port, &info->port,
                                   &handshake->listener);
}

static gda_status connect_all(struct tcp_handshake *handshake)
{
    struct gda_bootstrap *boot = handshake->boot;
    uint64_t deadline = gda_deadline(boot->timeout);

    for (bool all = false; !all;) {
        gda_status status = run_round(handshake);
        if (status == GDA_OK && handshake->missing && gda_now() > deadline) {
            const struct tcp_socket *sock = handshake->tcp->socks;
            while (!sock->wanted)
                sock++;
            status = gda_fail(GDA_ERR_TIMEOUT,
                              "tcp: no connection with rank %d (on %s) came about in time",
                              sock->peer->rank, boot->peer_info[sock->peer->rank].host);
        }
        all = !handshake->missing;
        GDA_TRY(gda_agree_if(boot, GDA_STEP_CONNECT, status, &all));
    }
    return GDA_OK;
}

gda_status gda_tcp_handshake(struct tcp *tcp)
{
    struct tcp_handshake handshake = {tcp->net->boot, tcp, .listener = -1,
                                      .next_connect = tcp->socks};
    struct gda_tcp_info info;

    memset(&info, 0, sizeof info);
    for (int i = 0; i < CONNECTS + ACCEPTS; i++)
        handshake.pending[i].fd = -1;
    gda_status status = open_listener(&handshake, &info);
    status = gda_bootstrap_gather(handshake.boot, GDA_STEP_CONNECT, status, &info, sizeof info,
                                  &handshake.infos);
    if (status == GDA_OK)
        status = connect_all(&handshake);
    for (int i = 0; i < CONNECTS + ACCEPTS; i++)
        gda_close(&handshake.pending[i].fd);
    gda_close(&handshake.listener);
    free(handshake.infos);
    return status;
}

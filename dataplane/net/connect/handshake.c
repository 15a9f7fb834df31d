/* The bytes of a handshake. The caller sends a secret that the other rank published through the
 * exchange, and gets a second one back. Then the two swap records, each behind a status. */
#include "dataplane/net/connect/handshake.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/system.h"
#include "dataplane/net/connect/records.h"

/* For an address that does not answer: when there is another to try, and when there is not. */
#define SHORT_TIMEOUT (4 * GDA_SECOND)
#define LONG_TIMEOUT (30 * GDA_SECOND)
/* A repair expects dead links, and is tried again. This lets one lost SYN be resent. */
#define REPAIR_TIMEOUT (1200 * GDA_MILLISECOND)
#define RESETS 16

gda_status gda_handshake_may_wait(const struct gda_handshake *handshake)
{
    const struct gda_net *net = handshake->net;

    GDA_TRY(gda_fault_status(net->control));
    if (gda_has_gone(net->control, handshake->peer->rank)) {
        pthread_mutex_lock(&net->control->lock);
        gda_status status = gda_gone_explain(net->control, handshake->peer->rank);
        pthread_mutex_unlock(&net->control->lock);
        return status;
    }
    if (__atomic_load_n(&net->connector->closing, __ATOMIC_RELAXED))
        return gda_fail(GDA_ERR_ABORTED, "the communicator is being destroyed");
    if (gda_now() > handshake->deadline)
        return gda_fail(GDA_ERR_TIMEOUT, "no answer came in time");
    return GDA_OK;
}

static gda_status may_wait(const void *handshake)
{
    return gda_handshake_may_wait(handshake);
}

static struct gda_hello sign(const struct gda_net *net, const struct gda_net_peer *peer,
                             const uint8_t *secret, struct gda_hello hello)
{
    memcpy(hello.secret, secret, sizeof hello.secret);
    hello.rank = net->boot->rank;
    hello.index = (int32_t)(peer - net->peers);
    return hello;
}

bool gda_hello_send(const struct gda_net *net, const struct gda_net_peer *peer, int fd,
                    struct gda_hello hello)
{
    hello = sign(net, peer, net->connector->own.reply, hello);
    gda_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* A new socket has room for this much. */
    return send(fd, &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
}

/* One try at one address. */
struct attempt {
    const struct in6_addr *ip;
    bool last; /* there is no other address to try */
    int fd;
    struct gda_hello answer;
};

/* Returns 0 or an errno. */
static int call(const struct gda_handshake *handshake, struct attempt *attempt)
{
    const struct gda_net *net = handshake->net;
    int rank = handshake->peer->rank;
    const struct gda_contact *theirs = &net->connector->contacts[rank];
    uint8_t purpose = handshake->fd >= 0   ? GDA_TO_ADD_SOCKET
                      : handshake->repairs ? GDA_TO_REPAIR
                                           : GDA_TO_CONNECT;
    struct gda_hello hello =
        sign(net, handshake->peer, theirs->secret, (struct gda_hello){.purpose = purpose});
    uint64_t timeout = handshake->repairs ? REPAIR_TIMEOUT
                       : attempt->last    ? LONG_TIMEOUT
                                          : SHORT_TIMEOUT;

    attempt->fd = gda_tcp_connect_to(attempt->ip, theirs->port);
    if (attempt->fd < 0)
        return errno;
    gda_socket_set(attempt->fd, IPPROTO_TCP, TCP_NODELAY, 1);
    struct gda_records records = {attempt->fd, .may_wait = may_wait, .handshake = handshake};
    int error = gda_records_move(&records, POLLOUT, &hello, sizeof hello, gda_deadline(timeout));
    /* The peer may have taken this connection for good, so it must not be given up lightly. */
    if (!error)
        error = gda_records_move(&records, POLLIN, &attempt->answer, sizeof hello,
                                 attempt->last ? UINT64_MAX : gda_deadline(LONG_TIMEOUT));
    if (!error &&
        (!gda_same_secret(theirs->reply, attempt->answer.secret) || attempt->answer.rank != rank))
        error = EACCES;
    if (error)
        gda_close(&attempt->fd);
    return error;
}

/* The peer may have evicted a connection whose hello was slow. */
static int call_until_heard(const struct gda_handshake *handshake, struct attempt *attempt)
{
    int error = ECONNRESET;

    for (int resets = 0; error == ECONNRESET && resets < RESETS; resets++)
        error = call(handshake, attempt);
    return error;
}

static const char *address_text(const struct in6_addr *ip, char text[INET6_ADDRSTRLEN])
{
    bool four = IN6_IS_ADDR_V4MAPPED(ip);
    return inet_ntop(four ? AF_INET : AF_INET6, ip->s6_addr + (four ? 12 : 0), text,
                     INET6_ADDRSTRLEN);
}

static gda_status explain(const struct gda_handshake *handshake, const struct in6_addr *ip,
                          int error)
{
    const struct gda_net *net = handshake->net;
    bool gone = error == ECONNREFUSED || error == ECONNRESET;
    char text[INET6_ADDRSTRLEN];

    if (error == ECANCELED)
        return gda_handshake_may_wait(handshake);
    address_text(ip, text);
    errno = error;
    gda_fail_errno("%s port %u", text, net->connector->contacts[handshake->peer->rank].port);
    if (error == EMFILE || error == ENFILE)
        return gda_fail(GDA_ERR_SYSTEM, "%s (see ulimit -n)", gda_last_error());
    if (gone && net->in_use)
        return gda_fail(GDA_ERR_ABORTED, "%s; it has ended or been cut off", gda_last_error());
    return GDA_ERR_UNREACHABLE;
}

static gda_status take_answer(struct gda_handshake *handshake, struct attempt *attempt, int *fd)
{
    if (attempt->answer.answer == GDA_ACCEPTED) {
        if (handshake->fd < 0 && !handshake->repairs)
            handshake->peer->index_there = attempt->answer.index;
        *fd = attempt->fd;
        return GDA_OK;
    }
    gda_close(&attempt->fd);
    if (attempt->answer.answer == GDA_NO_DESCRIPTORS)
        return gda_fail(GDA_ERR_SYSTEM, "rank %d has too many open files (see ulimit -n)",
                        handshake->peer->rank);
    return GDA_PENDING;
}

gda_status gda_handshake_dial(struct gda_handshake *handshake, unsigned socket, int *fd)
{
    struct gda_net *net = handshake->net;
    const struct gda_contact *theirs = &net->connector->contacts[handshake->peer->rank];
    struct in6_addr routes[GDA_ADDRESSES + 1];
    unsigned count = gda_tcp_routes(&net->connector->own, theirs,
                                    gda_on_this_host(net, handshake->peer), socket, routes);
    int first_error = 0;

    if (!count)
        return gda_fail(GDA_ERR_UNREACHABLE,
                        "rank %d has no address that leads there from here; name an interface",
                        handshake->peer->rank);
    for (unsigned i = 1; i < count; i++) {
        if (IN6_ARE_ADDR_EQUAL(&routes[i], &handshake->preferred)) {
            routes[i] = routes[0];
            routes[0] = handshake->preferred;
        }
    }
    for (unsigned i = 0; i < count; i++) {
        struct attempt attempt = {&routes[i], .last = i + 1 == count};
        int error = call_until_heard(handshake, &attempt);
        handshake->detoured = i > 0;
        if (!error && i && theirs->stripes > 1 && !handshake->repairs) {
            explain(handshake, routes, first_error);
            gda_note_path(net->boot, GDA_PATH_TCP, "an interface of rank %d is not used: %s",
                          handshake->peer->rank, gda_last_error());
        }
        if (!error && attempt.answer.answer == GDA_ACCEPTED && !handshake->repairs)
            gda_log(net->boot, "socket %u to rank %d goes to %s, choice %u of its %u addresses",
                    socket, handshake->peer->rank,
                    address_text(&routes[i], (char[INET6_ADDRSTRLEN]){0}), i + 1, count);
        if (!error)
            return take_answer(handshake, &attempt, fd);
        if (error == ECANCELED)
            return explain(handshake, routes, error);
        first_error = i ? first_error : error;
    }
    gda_status status = explain(handshake, routes, first_error);
    return count > 1
               ? gda_fail(status, "%s; nor does another of its addresses answer", gda_last_error())
               : status;
}

gda_status gda_handshake_swap(struct gda_handshake *handshake, gda_status mine, const void *ours,
                              void *theirs, size_t bytes)
{
    struct gda_records records = {handshake->fd, &handshake->broken, may_wait, handshake, ""};

    snprintf(records.who, sizeof records.who, "rank %d", handshake->peer->rank);
    return gda_records_swap(&records, mine, ours, theirs, bytes);
}

gda_status gda_handshake_agree(struct gda_handshake *handshake, gda_status mine)
{
    char nothing = 0;
    return gda_handshake_swap(handshake, mine, &nothing, &nothing, 0);
}

/* The listener leaves the socket in `arrived` before it answers, and so before the two agree. */
gda_status gda_handshake_socket(struct gda_handshake *handshake, unsigned socket, int *fd)
{
    struct gda_connector *connector = handshake->net->connector;
    gda_status status = handshake->dials ? gda_handshake_dial(handshake, socket, fd) : GDA_OK;

    if (status == GDA_PENDING)
        status = gda_fail(GDA_ERR_ABORTED, "rank %d has given up", handshake->peer->rank);
    GDA_TRY(gda_handshake_agree(handshake, status));
    if (!handshake->dials) {
        pthread_mutex_lock(&connector->lock);
        *fd = handshake->arrived;
        handshake->arrived = -1;
        pthread_mutex_unlock(&connector->lock);
    }
    return gda_handshake_agree(handshake, GDA_OK);
}

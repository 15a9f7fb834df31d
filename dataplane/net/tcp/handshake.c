/*
 * Makes the tcp path's connections. The higher rank calls, and opens with the secret that the lower
 * one gave out through the exchange; the lower answers with the caller's own. A rank listens only
 * until all have connected.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/net/tcp/tcp.h"

/* Ranks compare notes this often, so that one's failure ends the others' waiting. */
#define ROUND (GDA_SECOND / 5)
/* For an address that says nothing, when there is another to try and when there is not. */
#define SHORT_PATIENCE (4 * GDA_SECOND)
#define LONG_PATIENCE (30 * GDA_SECOND)
#define RESETS 16
#define CALLS 32
/* Callers that have not yet said who they are. One more pushes out the oldest. */
#define VISITORS 128

struct hello {
    uint8_t secret[16];
    int32_t rank;
    uint32_t index;
};

struct pending {
    int fd;
    size_t got;
    struct hello hello;
    /* Of a call only. */
    size_t socket;
    unsigned route, resets;
    bool greeted;
    uint64_t patience;
};

struct meeting {
    gda_comm *comm;
    unsigned each;
    int *sockets, listener;
    struct gda_door *doors;
    size_t next_call, missing, visits;
    struct pending pending[CALLS + VISITORS];
};

static void drop(struct pending *pending)
{
    if (pending->fd >= 0)
        close(pending->fd);
    pending->fd = -1;
}

static bool same_host(const gda_comm *comm, int rank)
{
    return comm->host_of[rank] == comm->host_of[comm->handle.rank];
}

/* Tries the routes from call->route on. `error` is what the one before came to. */
static gda_status knock(struct meeting *meeting, struct pending *call, int error)
{
    const gda_comm *comm = meeting->comm;
    int rank = comm->links[call->socket / meeting->each].rank;
    const struct gda_door *door = &meeting->doors[rank];
    struct in6_addr routes[GDA_ADDRESSES + 1];
    unsigned count =
        gda_door_routes(&meeting->doors[comm->handle.rank], door, same_host(comm, rank), routes);
    char text[INET6_ADDRSTRLEN];

    drop(call);
    if (!count)
        return gda_fail(GDA_ERR_UNREACHABLE,
                        "tcp: rank %d (on %s) has no address that leads there from here; name an "
                        "interface",
                        rank, comm->cards[rank].host);
    for (; call->route < count; call->route++) {
        *call = (struct pending){
            .fd = gda_door_knock(&routes[call->route], door->port),
            .socket = call->socket,
            .route = call->route,
            .resets = call->resets,
            .patience = gda_deadline(call->route + 1 < count ? SHORT_PATIENCE : LONG_PATIENCE),
        };
        if (call->fd >= 0)
            return GDA_OK;
        error = errno;
    }
    bool four = IN6_IS_ADDR_V4MAPPED(routes);
    inet_ntop(four ? AF_INET : AF_INET6, routes->s6_addr + (four ? 12 : 0), text, sizeof text);
    errno = error;
    gda_status status = gda_fail_errno("tcp: cannot connect to rank %d (on %s) at %s port %u%s",
                                       rank, comm->cards[rank].host, text, door->port,
                                       count > 1 ? ", or at its other addresses" : "");
    return error == EMFILE ? status : GDA_ERR_UNREACHABLE;
}

static bool greet(const struct meeting *meeting, int fd, int rank, uint32_t index)
{
    struct hello hello = {.rank = meeting->comm->handle.rank, .index = index};

    memcpy(hello.secret, meeting->doors[rank].secret, sizeof hello.secret);
    /* A new socket has room for this much. */
    return send(fd, &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
}

/* Returns 0 for a whole hello with this rank's secret, EAGAIN for part of one, or another errno. */
static int hear(const struct meeting *meeting, struct pending *pending)
{
    const uint8_t *secret = meeting->doors[meeting->comm->handle.rank].secret;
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

static void keep(struct meeting *meeting, struct pending *pending, size_t socket)
{
    meeting->sockets[socket] = pending->fd;
    pending->fd = -1;
    meeting->missing--;
}

static gda_status serve_call(struct meeting *meeting, struct pending *call, bool ready)
{
    int rank = meeting->comm->links[call->socket / meeting->each].rank;
    int error = gda_now() > call->patience ? ETIMEDOUT : EAGAIN;

    if (ready && call->greeted) {
        error = hear(meeting, call);
    } else if (ready) {
        call->greeted = greet(meeting, call->fd, rank, (uint32_t)(call->socket % meeting->each));
        error = call->greeted ? EAGAIN : errno;
        /* The peer may have taken this connection for good, so it must not be given up lightly. */
        call->patience = gda_deadline(LONG_PATIENCE);
    }
    if (!error && call->hello.rank == rank)
        keep(meeting, call, call->socket);
    if (call->fd < 0 || error == EAGAIN)
        return GDA_OK;
    /* A caller that was slow to speak may have been pushed out by others. */
    call->route += (error != ECONNRESET && error != EPIPE) || ++call->resets % RESETS == 0;
    return knock(meeting, call, error ? error : EACCES);
}

static void serve_visitor(struct meeting *meeting, struct pending *visitor)
{
    const gda_comm *comm = meeting->comm;
    int error = hear(meeting, visitor);
    const struct gda_link *link = error ? NULL : gda_link_to(comm, visitor->hello.rank);

    if (link && link->rank > comm->handle.rank && visitor->hello.index < meeting->each) {
        size_t socket = (size_t)(link - comm->links) * meeting->each + visitor->hello.index;
        if (meeting->sockets[socket] == -1 && greet(meeting, visitor->fd, link->rank, 0))
            keep(meeting, visitor, socket);
    }
    if (error != EAGAIN)
        drop(visitor);
}

static gda_status admit_visitors(struct meeting *meeting)
{
    for (int i = 0; i < VISITORS / 4; i++) {
        int fd = gda_tcp_accept(meeting->listener);
        if (fd < 0)
            return errno == EMFILE || errno == ENFILE
                       ? gda_fail_errno("tcp: cannot take a connection (see ulimit -n)")
                       : GDA_OK;
        struct pending *visitor = &meeting->pending[CALLS + meeting->visits++ % VISITORS];
        for (int step = 0; step < VISITORS && visitor->fd >= 0; step++)
            visitor = &meeting->pending[CALLS + meeting->visits++ % VISITORS];
        drop(visitor);
        *visitor = (struct pending){.fd = fd};
        serve_visitor(meeting, visitor);
    }
    return GDA_OK;
}

static gda_status start_calls(struct meeting *meeting)
{
    const gda_comm *comm = meeting->comm;
    size_t end = (size_t)(comm->own_link - comm->links) * meeting->each;

    for (struct pending *call = meeting->pending; call < meeting->pending + CALLS; call++) {
        while (meeting->next_call < end && meeting->sockets[meeting->next_call] != -1)
            meeting->next_call++;
        if (call->fd >= 0 || meeting->next_call == end)
            continue;
        *call = (struct pending){.fd = -1, .socket = meeting->next_call++};
        GDA_TRY(knock(meeting, call, 0));
    }
    return GDA_OK;
}

static gda_status work(struct meeting *meeting)
{
    struct pollfd watched[CALLS + VISITORS + 1];

    for (uint64_t end = gda_deadline(ROUND); meeting->missing && gda_now() < end;) {
        GDA_TRY(start_calls(meeting));
        for (int i = 0; i < CALLS + VISITORS; i++) {
            bool connecting = i < CALLS && !meeting->pending[i].greeted;
            watched[i] = (struct pollfd){meeting->pending[i].fd, connecting ? POLLOUT : POLLIN, 0};
        }
        watched[CALLS + VISITORS] = (struct pollfd){meeting->listener, POLLIN, 0};
        if (poll(watched, CALLS + VISITORS + 1, 20) < 0 && errno != EINTR)
            return gda_fail_errno("tcp: cannot wait for connections");
        for (int i = 0; i < CALLS; i++)
            if (watched[i].fd >= 0)
                GDA_TRY(serve_call(meeting, &meeting->pending[i], watched[i].revents));
        for (int i = CALLS; i < CALLS + VISITORS; i++)
            if (watched[i].revents)
                serve_visitor(meeting, &meeting->pending[i]);
        if (watched[CALLS + VISITORS].revents)
            GDA_TRY(admit_visitors(meeting));
    }
    return GDA_OK;
}

static gda_status open_door(struct meeting *meeting, struct gda_door *door)
{
    const gda_comm *comm = meeting->comm;
    const gda_comm_options *options = &comm->options;
    bool called = false, from_afar = false;

    for (size_t i = 0; i < (size_t)comm->handle.connected * meeting->each; i++) {
        int rank = comm->links[i / meeting->each].rank;
        bool wanted = meeting->sockets[i] == -1;
        meeting->missing += wanted;
        called |= wanted && rank > comm->handle.rank;
        from_afar |= wanted && rank > comm->handle.rank && !same_host(comm, rank);
    }
    if (!meeting->missing)
        return GDA_OK;
    GDA_TRY(gda_random(door->secret, sizeof door->secret));
    GDA_TRY(gda_door_addresses(options->interface, door));
    if (!called)
        return GDA_OK;
    return gda_door_open(!from_afar && door->has_loopback ? &gda_loopback : NULL,
                         options->first_port, options->last_port, &door->port, &meeting->listener);
}

static gda_status late(const struct meeting *meeting)
{
    size_t socket = 0;

    while (meeting->sockets[socket] != -1)
        socket++;
    int rank = meeting->comm->links[socket / meeting->each].rank;
    return gda_fail(GDA_ERR_TIMEOUT, "tcp: no connection with rank %d (on %s) came about in time",
                    rank, meeting->comm->cards[rank].host);
}

static gda_status meet(struct meeting *meeting)
{
    gda_comm *comm = meeting->comm;
    uint64_t deadline = gda_deadline(comm->handle.watch.timeout);

    for (bool all = false; !all;) {
        gda_status status = work(meeting);
        if (status == GDA_OK && meeting->missing && gda_now() > deadline)
            status = late(meeting);
        all = !meeting->missing;
        GDA_TRY(gda_agree_if(comm, GDA_STEP_CONNECT, status, &all));
    }
    return GDA_OK;
}

gda_status gda_tcp_handshake(gda_comm *comm, gda_status mine, unsigned each, int *sockets)
{
    struct meeting meeting = {comm, each, sockets, .listener = -1};
    struct gda_door door;

    memset(&door, 0, sizeof door);
    for (int i = 0; i < CALLS + VISITORS; i++)
        meeting.pending[i].fd = -1;
    if (mine == GDA_OK)
        mine = open_door(&meeting, &door);
    gda_status status =
        gda_gather(comm, GDA_STEP_CONNECT, mine, &door, sizeof door, &meeting.doors);
    if (status == GDA_OK && mine == GDA_OK)
        status = meet(&meeting);
    for (int i = 0; i < CALLS + VISITORS; i++)
        drop(&meeting.pending[i]);
    if (meeting.listener >= 0)
        close(meeting.listener);
    free(meeting.doors);
    return status;
}

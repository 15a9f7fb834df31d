/* The tcp path: wires over non-blocking sockets. */
#include "dataplane/net/tcp/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "dataplane/net/framing.h"

/* To one peer. More channels than this share them, so that descriptors do not run out. */
#define MOST_SOCKETS 4U
#define EVENTS 32
#define BULK 16384

struct line {
    struct gda_carrier carrier;
    struct tcp *tcp;
    struct gda_link *link;
    struct gda_wire *wire;
    int fd;
    bool broken, listed;
    struct line *next;
};

struct tcp {
    struct gda_engine *engine;
    int poller;
    unsigned each;
    size_t count, connected;
    struct line *listed; /* those that need attention whether or not they are readable */
    struct line *last;
    bool bulk;           /* the last read or write was a long one */
    struct line lines[]; /* by link, then socket */
};

static size_t line_write(struct gda_carrier *carrier, const struct iovec *parts, unsigned count)
{
    struct line *line = (struct line *)carrier;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t wrote = count == 1 ? send(line->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                               : sendmsg(line->fd, &message, MSG_NOSIGNAL);

    /* Reading reports it, after any last words of the peer's that say more. */
    line->broken |= wrote < 0 && errno != EAGAIN && errno != EINTR;
    if (wrote > 0)
        line->tcp->bulk = wrote > BULK;
    return wrote < 0 ? 0 : (size_t)wrote;
}

static size_t line_read(struct gda_carrier *carrier, const struct iovec *parts, unsigned count)
{
    struct line *line = (struct line *)carrier;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    ssize_t got = count == 1 ? recv(line->fd, parts->iov_base, parts->iov_len, 0)
                             : recvmsg(line->fd, &message, 0);

    if (got > 0) {
        line->tcp->bulk = got > BULK;
        return (size_t)got;
    }
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    const gda_comm *comm = line->tcp->engine->comm;
    int rank = line->link->rank;
    errno = got ? errno : ECONNRESET;
    gda_fail_errno("tcp: rank %d (on %s) has ended or been cut off", rank, comm->cards[rank].host);
    line->broken = true;
    gda_count(&line->link->tracks->counters.errors, 1);
    gda_engine_fail(line->tcp->engine, line->link, GDA_ERR_ABORTED);
    return 0;
}

static void list(struct line *line)
{
    if (line->listed)
        return;
    line->listed = true;
    line->next = line->tcp->listed;
    line->tcp->listed = line;
}

static bool tcp_post(void *state, struct gda_track *track)
{
    struct tcp *tcp = state;
    struct line *line = track->state;
    struct gda_task *task = gda_track_peek(track);
    uint64_t taken = track->taken, left = task->bytes;

    while (task && gda_wire_take(line->wire, track, task)) {
        gda_track_pop(tcp->engine, track);
        task = gda_track_peek(track);
    }
    if (task && track->taken == taken && task->bytes == left)
        return false;
    gda_count(&track->counters.doorbells, 1);
    list(line);
    return true;
}

static bool pull(struct line *line)
{
    bool busy = gda_wire_pull(line->wire);

    if (gda_wire_must_push(line->wire) || gda_wire_must_pull(line->wire))
        list(line);
    return busy;
}

static bool serve_listed(struct tcp *tcp, bool receive)
{
    struct line *next = tcp->listed;
    bool busy = false;

    tcp->listed = NULL;
    for (struct line *line = next; line; line = next) {
        next = line->next;
        if (receive && gda_wire_must_pull(line->wire))
            busy |= gda_wire_pull(line->wire);
        busy |= gda_wire_push(line->wire);
        line->listed = false;
        if (gda_wire_must_push(line->wire) || gda_wire_must_pull(line->wire))
            list(line);
    }
    return busy;
}

static bool tcp_progress(void *state, bool receive)
{
    struct tcp *tcp = state;
    struct epoll_event events[EVENTS];
    bool busy = serve_listed(tcp, receive), heard = false;

    if (!receive)
        return busy;
    /* With one socket, asking whether it is readable would cost as much as reading it. But a read
     * takes the socket's lock, which a stream of data needs for itself. */
    if (tcp->connected == 1 && !tcp->bulk)
        heard = pull(tcp->last);
    else
        for (int i = epoll_wait(tcp->poller, events, EVENTS, 0); i-- > 0;)
            heard |= pull(events[i].data.ptr);
    return (heard && serve_listed(tcp, false)) || heard || busy;
}

static bool tcp_tell(void *state, uint64_t fault, const char *note)
{
    struct tcp *tcp = state;
    bool told = true;

    for (struct line *line = tcp->lines; line < tcp->lines + tcp->count; line++)
        if (line->wire && !line->broken)
            told &= gda_wire_tell(line->wire, fault, note);
    return told;
}

static int tcp_descriptor(void *state)
{
    return ((const struct tcp *)state)->poller;
}

static void tcp_close(void *state)
{
    struct tcp *tcp = state;

    for (struct line *line = tcp->lines; line < tcp->lines + tcp->count; line++) {
        gda_wire_close(line->wire);
        if (line->fd >= 0)
            close(line->fd);
    }
    if (tcp->poller >= 0)
        close(tcp->poller);
    free(tcp);
}

static gda_status open_line(struct tcp *tcp, struct line *line)
{
    const gda_comm *comm = tcp->engine->comm;
    struct epoll_event event = {EPOLLIN, {.ptr = line}};

    setsockopt(line->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* A host has no congestion, and an algorithm that paces costs a third of the rate. */
    if (comm->host_of[line->link->rank] == comm->host_of[comm->handle.rank])
        setsockopt(line->fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    GDA_TRY(gda_wire_open(tcp->engine, line->link, &line->carrier, &line->wire));
    if (epoll_ctl(tcp->poller, EPOLL_CTL_ADD, line->fd, &event) != 0)
        return gda_fail_errno("tcp: cannot watch a socket");
    tcp->connected++;
    tcp->last = line;
    return GDA_OK;
}

static gda_status open_lines(struct tcp *tcp)
{
    tcp->poller = epoll_create1(EPOLL_CLOEXEC);
    if (tcp->poller < 0)
        return gda_fail_errno("tcp: cannot watch sockets");
    for (struct line *first = tcp->lines; first < tcp->lines + tcp->count; first += tcp->each) {
        if (first->fd < 0)
            continue;
        GDA_TRY(gda_link_claim(tcp->engine, first->link, GDA_PATH_TCP));
        for (unsigned channel = 0; channel < first->link->channels; channel++) {
            first->link->tracks[channel].state = first + channel % tcp->each;
            if (channel < tcp->each)
                GDA_TRY(open_line(tcp, first + channel));
        }
    }
    return GDA_OK;
}

static gda_status tcp_open(struct gda_engine *engine, void **state)
{
    gda_comm *comm = engine->comm;
    unsigned each = comm->handle.channels < MOST_SOCKETS ? comm->handle.channels : MOST_SOCKETS;
    size_t count = (size_t)comm->handle.connected * each;
    struct tcp *tcp = calloc(1, sizeof *tcp + count * sizeof *tcp->lines);
    int *sockets = malloc(count * sizeof *sockets);

    if (!tcp || !sockets) {
        free(tcp);
        free(sockets);
        return gda_tcp_handshake(comm, gda_out_of_memory(), each, NULL);
    }
    for (size_t i = 0; i < count; i++) {
        const struct gda_link *link = &comm->links[i / each];
        bool needed = link->path != GDA_PATH_MAPPED || i % each == 0;
        sockets[i] = !link->transport && link != comm->own_link && needed ? -1 : -2;
    }
    gda_status status = gda_tcp_handshake(comm, GDA_OK, each, sockets);
    *tcp = (struct tcp){engine, -1, each, .count = count};
    for (size_t i = 0; i < count; i++)
        tcp->lines[i] =
            (struct line){{line_write, line_read}, tcp, &comm->links[i / each], .fd = sockets[i]};
    free(sockets);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_CONNECT, open_lines(tcp));
    if (status == GDA_OK && !tcp->connected)
        tcp_close(tcp);
    else
        *state = tcp;
    return status;
}

const struct gda_transport gda_tcp_transport = {
    .open = tcp_open,
    .post = tcp_post,
    .progress = tcp_progress,
    .close = tcp_close,
    .tell = tcp_tell,
    .descriptor = tcp_descriptor,
};

/*
 * Carries packets to their queue pair's process. Each process holds one slot, by binding the
 * abstract socket of that number, and so needs no shared state and leaves nothing behind.
 */
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/nic/nic.h"

enum {
    STOP,
    LISTENER,
    CALLERS
};

static struct {
    pthread_t thread;
    struct pollfd watched[CALLERS + SLOTS];
    unsigned count;
    pthread_mutex_t calling;
    struct link {
        int fd; /* plus one */
        uint64_t silent_until;
    } links[SLOTS];
} wire;

static socklen_t name_slot(unsigned slot, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "gdactl-nic-model/%u/%u",
                    getuid(), slot);
}

/* Bounds every wait on the connection, and says whether its other end is this user's. */
static bool adopt(int fd)
{
    struct timeval limit = {nic.set.timeout_ms / 1000, nic.set.timeout_ms % 1000 * 1000};
    struct ucred peer;
    socklen_t size = sizeof peer;

    return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == getuid();
}

static bool transfer(int fd, const void *data, size_t bytes, bool sending)
{
    for (char *at = (char *)data; bytes;) {
        errno = 0;
        /* NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): calls take turns */
        ssize_t moved = sending ? send(fd, at, bytes, MSG_NOSIGNAL) : recv(fd, at, bytes, 0);
        if (moved <= 0 && errno != EINTR)
            return false;
        if (moved > 0) {
            at += moved;
            bytes -= moved;
        }
    }
    return true;
}

static size_t bytes_out(const struct packet *packet)
{
    return fetches(packet->opcode) ? 0 : packet->bytes;
}

static size_t bytes_back(const struct packet *packet, int outcome)
{
    return fetches(packet->opcode) && !outcome ? packet->bytes : 0;
}

static bool answer(int fd, char *data)
{
    struct packet packet = {0};

    if (!transfer(fd, &packet, sizeof packet, false) || packet.bytes > PIECE ||
        !transfer(fd, data, bytes_out(&packet), false))
        return false;
    dma_queue_enter(NULL);
    dma_packet_in();
    int outcome = respond(&packet, data);
    dma_queue_leave();
    return transfer(fd, &outcome, sizeof outcome, true) &&
           transfer(fd, data, bytes_back(&packet, outcome), true);
}

static void *serve(void *unused)
{
    dma_thread_begin();
    char *data = nic_zeroed(PIECE);

    while (!wire.watched[STOP].revents) {
        if (poll(wire.watched, wire.count, -1) < 0)
            continue;
        for (unsigned i = wire.count; i-- > CALLERS;)
            if (wire.watched[i].revents && !answer(wire.watched[i].fd, data)) {
                close(wire.watched[i].fd);
                wire.watched[i] = wire.watched[--wire.count];
            }
        int fd = wire.watched[LISTENER].revents
                     ? accept4(wire.watched[LISTENER].fd, NULL, NULL, SOCK_CLOEXEC)
                     : -1;
        if (fd >= 0 && wire.count < CALLERS + SLOTS && adopt(fd))
            wire.watched[wire.count++] = (struct pollfd){fd, POLLIN, 0};
        else if (fd >= 0)
            close(fd);
    }
    free(data);
    dma_thread_end();
    return unused;
}

void wire_forget(void)
{
    for (unsigned i = 0; i < wire.count; i++)
        if (wire.watched[i].fd >= 0)
            close(wire.watched[i].fd);
    for (unsigned i = 0; i < SLOTS; i++)
        if (wire.links[i].fd)
            close(wire.links[i].fd - 1);
    memset(&wire, 0, sizeof wire);
}

bool wire_open(void)
{
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), stop = eventfd(0, EFD_CLOEXEC);
    struct sockaddr_un name;

    wire.watched[STOP] = (struct pollfd){stop, POLLIN, 0};
    wire.watched[LISTENER] = (struct pollfd){listener, POLLIN, 0};
    wire.count = CALLERS;
    /* Starting from the process id keeps a dead process's slot empty for a good while. */
    for (unsigned i = 0; listener >= 0 && stop >= 0 && i < SLOTS - 1; i++) {
        nic.slot = 1 + (getpid() + i) % (SLOTS - 1);
        socklen_t size = name_slot(nic.slot, &name);
        if (bind(listener, (struct sockaddr *)&name, size) == 0 && listen(listener, SLOTS) == 0) {
            thread_start(&wire.thread, serve, NULL);
            return true;
        }
    }
    wire_forget();
    return false;
}

void wire_close(void)
{
    eventfd_write(wire.watched[STOP].fd, 1);
    pthread_join(wire.thread, NULL);
    wire_forget();
}

static void hang_up(struct link *link)
{
    if (errno == EAGAIN)
        link->silent_until = now_ns() + timeout_ns();
    if (link->fd)
        close(link->fd - 1);
    link->fd = 0;
}

/* A connection that was open may be to the slot's last holder. */
static bool begin_call(struct link *link, const struct packet *packet)
{
    struct sockaddr_un name;
    socklen_t size = name_slot(packet->route.to >> INDEX_BITS, &name);

    if (link->fd) {
        if (transfer(link->fd - 1, packet, sizeof *packet, true))
            return true;
        hang_up(link);
    }
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    link->fd = fd + 1;
    return fd >= 0 && connect(fd, (struct sockaddr *)&name, size) == 0 && adopt(fd) &&
           transfer(fd, packet, sizeof *packet, true);
}

int wire_send(const struct packet *packet, char *data)
{
    struct link *link = &wire.links[packet->route.to >> INDEX_BITS];
    int outcome = GONE;

    if (link == &wire.links[nic.slot])
        return respond(packet, data);
    dma_packet_out();
    pthread_mutex_lock(&wire.calling);
    if (now_ns() >= link->silent_until &&
        !(begin_call(link, packet) && transfer(link->fd - 1, data, bytes_out(packet), true) &&
          transfer(link->fd - 1, &outcome, sizeof outcome, false) &&
          transfer(link->fd - 1, data, bytes_back(packet, outcome), false))) {
        hang_up(link);
        outcome = GONE;
    }
    pthread_mutex_unlock(&wire.calling);
    if (fetches(packet->opcode))
        dma_packet_in();
    return outcome;
}

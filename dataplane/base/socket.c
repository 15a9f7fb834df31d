/* Listens, connects and accepts, over TCP and Unix sockets. */
#include "dataplane/base/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/system.h"

#define FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
/* Every rank may connect at once. The kernel lowers this to net.core.somaxconn. */
#define BACKLOG UINT16_MAX

static int close_with(int fd, int error)
{
    close(fd);
    errno = error;
    return -1;
}

void gda_socket_set(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof value);
}

bool gda_fd_wait(int fd, short events, uint64_t deadline)
{
    for (;;) {
        uint64_t now = gda_now();
        struct timespec left = gda_timespec(deadline > now ? deadline - now : 0);
        int ready = ppoll(&(struct pollfd){fd, events, 0}, 1, &left, NULL);

        if (ready >= 0 || errno != EINTR)
            return ready > 0;
    }
}

union gda_ip gda_ip_of(const struct sockaddr *address)
{
    union gda_ip ip = {.v6 = {0}};

    memcpy(&ip, address, address->sa_family == AF_INET ? sizeof ip.v4 : sizeof ip.v6);
    return ip;
}

static int tcp_socket(const struct sockaddr *ip, uint16_t port, union gda_ip *name)
{
    *name = gda_ip_of(ip);
    name->v4.sin_port = htons(port); /* both families keep it there */
    return socket(ip->sa_family, SOCK_STREAM | FLAGS, 0);
}

static int listen_at(const struct sockaddr *ip, uint16_t *port)
{
    union gda_ip name;
    int fd = tcp_socket(ip, *port, &name);

    if (fd < 0)
        return -1;
    gda_socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (ip->sa_family == AF_INET6)
        gda_socket_set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, &name.any, sizeof name) || listen(fd, BACKLOG) ||
        getsockname(fd, &name.any, &(socklen_t){sizeof name}))
        return close_with(fd, errno);
    *port = ntohs(name.v4.sin_port);
    return fd;
}

int gda_tcp_listen(const struct sockaddr *ip, uint16_t *port)
{
    static const union gda_ip any_v6 = {.v6.sin6_family = AF_INET6};
    static const union gda_ip any_v4 = {.v4.sin_family = AF_INET};
    int fd = listen_at(ip ? ip : &any_v6.any, port);

    /* A host may have no IPv6 at all. */
    return fd < 0 && !ip && errno != EADDRINUSE ? listen_at(&any_v4.any, port) : fd;
}

int gda_tcp_connect(const struct sockaddr *ip, uint16_t port)
{
    union gda_ip name;
    int fd = tcp_socket(ip, port, &name);

    if (fd >= 0 && connect(fd, &name.any, sizeof name) && errno != EINPROGRESS)
        return close_with(fd, errno);
    return fd;
}

int gda_tcp_accept(int listener)
{
    return accept4(listener, NULL, NULL, FLAGS);
}

gda_status gda_unix_fresh_address(char address[GDA_UNIX_ADDRESS])
{
    uint64_t name[2] = {0};
    gda_status status = gda_random(name, sizeof name);

    snprintf(address, GDA_UNIX_ADDRESS, "@gdactl-%016" PRIx64 "%016" PRIx64, name[0], name[1]);
    return status;
}

static int unix_socket(const char *address, int type, struct sockaddr_un *name, socklen_t *length)
{
    size_t size = strlen(address);

    if (size >= sizeof name->sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(name->sun_path, address, size + 1);
    if (address[0] == '@')
        name->sun_path[0] = '\0';
    *length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size);
    return socket(AF_UNIX, type | FLAGS, 0);
}

/* Abstract sockets have no permissions, so both ends ask the kernel who the other is. */
static bool is_our_user(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

int gda_unix_listen(const char *address, int type)
{
    struct sockaddr_un name;
    socklen_t length;
    int fd = unix_socket(address, type, &name, &length);

    if (fd >= 0 && (bind(fd, (struct sockaddr *)&name, length) ||
                    (address[0] != '@' && chmod(address, 0600)) || listen(fd, BACKLOG)))
        return close_with(fd, errno);
    return fd;
}

int gda_unix_connect(const char *address, int type)
{
    struct sockaddr_un name;
    socklen_t length;
    int fd = unix_socket(address, type, &name, &length);

    if (fd < 0)
        return -1;
    if (connect(fd, (struct sockaddr *)&name, length))
        return close_with(fd, errno);
    return is_our_user(fd) ? fd : close_with(fd, EACCES);
}

int gda_unix_accept(int listener)
{
    for (;;) {
        int fd = accept4(listener, NULL, NULL, FLAGS);
        if (fd < 0 || is_our_user(fd))
            return fd;
        close(fd);
    }
}

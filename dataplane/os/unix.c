#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "dataplane/os/os.h"

gda_status gda_unix_fresh_address(char address[GDA_UNIX_ADDRESS])
{
    uint64_t name[2] = {0};
    gda_status status = gda_random(name, sizeof name);

    snprintf(address, GDA_UNIX_ADDRESS, "@gdactl-%016" PRIx64 "%016" PRIx64, name[0], name[1]);
    return status;
}

static int give_up(int fd, int error)
{
    close(fd);
    errno = error;
    return -1;
}

static int open_for(const char *address, int type, struct sockaddr_un *name, socklen_t *length)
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
    return socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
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
    int fd = open_for(address, type, &name, &length);

    if (fd < 0)
        return -1;
    if (bind(fd, (struct sockaddr *)&name, length) || (address[0] != '@' && chmod(address, 0600)) ||
        listen(fd, SOMAXCONN))
        return give_up(fd, errno);
    return fd;
}

int gda_unix_connect(const char *address, int type)
{
    struct sockaddr_un name;
    socklen_t length;
    int fd = open_for(address, type, &name, &length);

    if (fd < 0)
        return -1;
    if (connect(fd, (struct sockaddr *)&name, length))
        return give_up(fd, errno);
    return is_our_user(fd) ? fd : give_up(fd, EACCES);
}

int gda_unix_accept(int listener)
{
    for (;;) {
        int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0 || is_our_user(fd))
            return fd;
        close(fd);
    }
}

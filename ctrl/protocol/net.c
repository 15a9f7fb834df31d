/* Parses and resolves the service's address, and keeps its sockets out of forked children. */
#include "ctrl/protocol/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "ctrl/files/text.h"
#include "dataplane/os/os.h"

/* Bounds what the kernel holds for each connection, however large an exchange is. */
#define UNSENT_BYTES (128 << 10)
/* One of a name's addresses may drop packets while another works. */
#define CONNECT_TIME (3 * GDA_SECOND)

gda_status address_parse(const char *name, const char *text, bool needs_port,
                         struct address *address)
{
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":");
    const char *rest = host + length + (bracketed && host[length]);
    bool has_port = *rest == ':';
    uint64_t port = 0;

    rest += has_port;
    if (has_port)
        text_number(&rest, 10, UINT16_MAX, &port);
    if (!length || length >= sizeof address->host || (bracketed && !host[length]) ||
        strcspn(host, " \t\n/@") < length || *rest || (!port && (has_port || needs_port)))
        return GDA_FAIL(GDA_ERR_INVALID, "%s: '%s' is not an address such as node01:29400", name,
                        text);
    *address = (struct address){.port = (uint16_t)port};
    memcpy(address->host, host, length);
    return GDA_OK;
}

const char *address_text(const struct address *address, char text[static ADDRESS_TEXT])
{
    snprintf(text, ADDRESS_TEXT, strchr(address->host, ':') ? "[%s]:%u" : "%s:%u", address->host,
             address->port);
    return text;
}

bool address_is_loopback(const struct address *address)
{
    struct in_addr ip;

    if (inet_pton(AF_INET, address->host, &ip) == 1)
        return ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET;
    return strcmp(address->host, "localhost") == 0 || strcmp(address->host, "::1") == 0;
}

static struct addrinfo *resolve(const char *host, unsigned port, int flags)
{
    struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM}, *found;
    char service[8];

    snprintf(service, sizeof service, "%u", port);
    host = strcmp(host, "localhost") == 0 ? "127.0.0.1" : host;
    return getaddrinfo(host, service, &hints, &found) == 0 ? found : NULL;
}

/* False for an address that means nothing without its interface. */
static bool format_ip(const struct sockaddr *ip, struct address *address)
{
    socklen_t size =
        ip->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);

    return (ip->sa_family == AF_INET || ip->sa_family == AF_INET6) &&
           getnameinfo(ip, size, address->host, sizeof address->host, NULL, 0, NI_NUMERICHOST) ==
               0 &&
           !strchr(address->host, '%');
}

bool address_towards(const char *peer, struct address *address)
{
    struct addrinfo *found = resolve(peer, 9, 0);
    bool routed = false;

    for (const struct addrinfo *each = found; each && !routed; each = each->ai_next) {
        struct sockaddr_storage own = {0};
        int fd = socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (fd < 0)
            continue;
        routed = connect(fd, each->ai_addr, each->ai_addrlen) == 0 &&
                 getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
                 format_ip((struct sockaddr *)&own, address);
        close(fd);
    }
    if (found)
        freeaddrinfo(found);
    return routed;
}

static bool is_listed(const char *name, const char *patterns)
{
    char pattern[64];

    for (size_t length; *patterns; patterns += length + (patterns[length] == ',')) {
        length = strcspn(patterns, ",");
        snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

static bool address_of_interface(const char *names, struct address *address)
{
    struct ifaddrs *all;
    bool found = false;

    if (getifaddrs(&all) != 0)
        return false;
    for (const struct ifaddrs *each = all; each && !found; each = each->ifa_next)
        found = each->ifa_addr &&
                (names ? (each->ifa_flags & IFF_UP) && is_listed(each->ifa_name, names)
                       : (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING) &&
                format_ip(each->ifa_addr, address);
    freeifaddrs(all);
    return found;
}

gda_status address_of_this_host(const char *hint, struct address *address)
{
    const char *interfaces = getenv("GDA_INTERFACE");
    char name[256] = "";

    *address = (struct address){0};
    if (hint)
        return address_of_interface(hint, address)
                   ? GDA_OK
                   : address_parse("the job's host", hint, false, address);
    if (interfaces && *interfaces)
        return address_of_interface(interfaces, address)
                   ? GDA_OK
                   : gda_fail(
                         GDA_ERR_INVALID,
                         "GDA_INTERFACE: no interface that matches %s is up and has an address",
                         interfaces);
    gethostname(name, sizeof name - 1);
    if (!(address_towards(name, address) && !address_is_loopback(address)) &&
        !address_of_interface(NULL, address))
        *address = (struct address){.host = "127.0.0.1"};
    return GDA_OK;
}

/* A child that held a rank's socket, as a data loader would, would hide that rank's death. */
static struct {
    pthread_mutex_t lock;
    bool *fds;
    size_t count;
} owned = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void lock_owned(void)
{
    pthread_mutex_lock(&owned.lock);
}

static void unlock_owned(void)
{
    pthread_mutex_unlock(&owned.lock);
}

static void close_owned(void)
{
    for (size_t fd = 0; fd < owned.count; fd++) {
        if (owned.fds[fd])
            close((int)fd);
        owned.fds[fd] = false;
    }
    unlock_owned();
}

static void watch_forks(void)
{
    pthread_atfork(lock_owned, unlock_owned, close_owned);
}

int net_own(int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (fd < 0)
        return fd;
    pthread_once(&once, watch_forks);
    lock_owned();
    size_t count = 2 * (size_t)fd + 64;
    /* NOLINTNEXTLINE(clang-analyzer-optin.taint.TaintedAlloc): the kernel chose the number */
    bool *larger = (size_t)fd < owned.count ? NULL : realloc(owned.fds, count);
    if (larger) {
        memset(larger + owned.count, 0, count - owned.count);
        owned.fds = larger;
        owned.count = count;
    }
    if ((size_t)fd < owned.count)
        owned.fds[fd] = true;
    unlock_owned();
    return fd;
}

void net_close(int fd)
{
    int error = errno;

    if (fd < 0)
        return;
    lock_owned();
    if ((size_t)fd < owned.count)
        owned.fds[fd] = false;
    close(fd);
    unlock_owned();
    errno = error;
}

static void set(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof value);
}

static int tune(int fd)
{
    if (fd >= 0) {
        set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
    }
    return net_own(fd);
}

static int open_for(const struct addrinfo *ip)
{
    return tune(socket(ip->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/* Takes a list from resolve, and frees it. */
static int listen_on(struct addrinfo *ip)
{
    int fd = ip ? open_for(ip) : -1;

    if (fd >= 0) {
        set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        if (bind(fd, ip->ai_addr, ip->ai_addrlen) != 0 || listen(fd, UINT16_MAX) != 0) {
            net_close(fd);
            fd = -1;
        }
    }
    if (ip)
        freeaddrinfo(ip);
    return fd;
}

gda_status net_listen(struct address *address, int *listener)
{
    struct addrinfo *numeric = resolve(address->host, address->port, AI_NUMERICHOST);
    bool named = !numeric;
    struct sockaddr_in6 bound = {0}; /* an IPv4 address has its port in the same place */
    char text[ADDRESS_TEXT];
    int fd = listen_on(named ? resolve("::", address->port, AI_NUMERICHOST) : numeric);

    if (fd < 0 && named && errno != EADDRINUSE)
        fd = listen_on(resolve("0.0.0.0", address->port, AI_NUMERICHOST));
    if (fd < 0 || getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) != 0) {
        net_close(fd);
        return gda_fail_errno("cannot listen at %s", address_text(address, text));
    }
    address->port = ntohs(bound.sin6_port);
    *listener = fd;
    return GDA_OK;
}

int net_accept(int listener)
{
    return tune(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* TCP self-connect: the kernel may give a socket the very port that it connects to, if that is
 * free. */
static bool is_self_connected(int fd)
{
    struct sockaddr_storage own = {0}, peer = {0};

    getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own});
    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    return memcmp(&own, &peer, sizeof own) == 0;
}

static int connect_to(const struct addrinfo *ip, uint64_t deadline)
{
    uint64_t soon = gda_deadline(CONNECT_TIME);
    int fd = open_for(ip), error = ETIMEDOUT;

    if (fd < 0)
        return fd;
    if (connect(fd, ip->ai_addr, ip->ai_addrlen) != 0 && errno != EINPROGRESS)
        error = errno;
    else if (net_wait(fd, POLLOUT, soon < deadline ? soon : deadline))
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!error && !is_self_connected(fd))
        return fd;
    net_close(fd);
    errno = error ? error : ECONNREFUSED;
    return -1;
}

int net_connect(const struct address *address, uint64_t deadline)
{
    struct addrinfo *found = resolve(address->host, address->port, 0);
    int fd = -1;

    errno = EHOSTUNREACH;
    for (const struct addrinfo *each = found; each && fd < 0; each = each->ai_next)
        fd = connect_to(each, deadline);
    if (found)
        freeaddrinfo(found);
    return fd;
}

bool net_wait(int fd, short events, uint64_t deadline)
{
    for (;;) {
        uint64_t now = gda_now(), left = deadline > now ? deadline - now : 0;
        struct timespec wait = {(time_t)(left / GDA_SECOND), (long)(left % GDA_SECOND)};
        int ready = ppoll(&(struct pollfd){fd, events, 0}, 1, &wait, NULL);

        if (ready >= 0 || errno != EINTR)
            return ready > 0;
    }
}

gda_status net_reserve(size_t descriptors)
{
    static const rlim_t usual = 1024, least = 64;
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || descriptors < usual / 4 ||
        limit.rlim_cur >= 2 * descriptors + usual)
        return GDA_OK;
    if (limit.rlim_max < descriptors + least)
        return gda_fail(GDA_ERR_SYSTEM,
                        "the job's service needs %zu sockets, and may open only %llu files; raise "
                        "the limit (ulimit -Hn)",
                        descriptors, (unsigned long long)limit.rlim_max);
    limit.rlim_cur = limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 ? GDA_OK
                                                 : gda_fail_errno("cannot open more files");
}

gda_status quiet_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return error ? gda_fail_errno("cannot start a thread") : GDA_OK;
}

/* Parses and resolves the service's address, and keeps its sockets out of forked children. */
#include "ctrl/protocol/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/files/text.h"
#include "dataplane/base/interfaces.h"
#include "dataplane/base/system.h"

/* Bounds what the kernel holds for each connection, however large an exchange is. */
#define UNSENT_BYTES (128 << 10)
/* One of a name's addresses may drop packets while another works. */
#define CONNECT_TIME (3 * GDA_SECOND)
/* A service is refused unless its sockets leave this many descriptors, or its ranks would wait. */
#define OTHER_FILES 16U

gda_status address_parse(const char *name, const char *text, enum address_port rule,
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
        strcspn(host, " \t\n/@") < length || *rest ||
        (!port && (has_port || rule == PORT_REQUIRED)))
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

/* Any port will do: only address_towards uses it, for a socket that sends nothing. */
static struct addrinfo *resolve(const char *host, int flags)
{
    struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM}, *found;

    host = strcmp(host, "localhost") == 0 ? "127.0.0.1" : host;
    return getaddrinfo(host, "9", &hints, &found) == 0 ? found : NULL;
}

/* False for an address that means nothing without its interface. */
static bool format_ip(const union gda_ip *ip, struct address *address)
{
    return (ip->any.sa_family == AF_INET || ip->any.sa_family == AF_INET6) &&
           getnameinfo(&ip->any, sizeof *ip, address->host, sizeof address->host, NULL, 0,
                       NI_NUMERICHOST) == 0 &&
           !strchr(address->host, '%');
}

bool address_towards(const char *peer, struct address *address)
{
    struct addrinfo *found = resolve(peer, 0);
    bool routed = false;

    for (const struct addrinfo *each = found; each && !routed; each = each->ai_next) {
        union gda_ip own = {0};
        int fd = socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (fd < 0)
            continue;
        routed = connect(fd, each->ai_addr, each->ai_addrlen) == 0 &&
                 getsockname(fd, &own.any, &(socklen_t){sizeof own}) == 0 &&
                 format_ip(&own, address);
        close(fd);
    }
    if (found)
        freeaddrinfo(found);
    return routed;
}

/* NCCL's order. The lowest is the likeliest to be reached from other hosts. */
static int preference(const struct gda_interface *interface)
{
    if (!(interface->flags & IFF_RUNNING))
        return 4;
    if (interface->flags & IFF_LOOPBACK)
        return 3;
    if (gda_name_matches("docker,virbr,br-,cni,veth", interface->name, GDA_MATCH_PREFIX))
        return 2;
    return !gda_name_matches("ib", interface->name, GDA_MATCH_PREFIX);
}

/* `patterns` may be NULL. A routed host may have its only address on the loopback interface. */
static bool address_of_interface(const char *patterns, struct address *address)
{
    struct gda_interface *all;
    struct address each_address = {0};
    int best = INT_MAX;

    if (gda_interfaces(patterns, &all) != GDA_OK)
        return false;
    for (const struct gda_interface *each = all; *each->name; each++) {
        if (!format_ip(&each->ip, &each_address) || (!patterns && !(each->flags & IFF_RUNNING)))
            continue;
        int place = 2 * preference(each) + address_is_loopback(&each_address);
        if (place < best) {
            best = place;
            *address = each_address;
        }
    }
    free(all);
    return best != INT_MAX;
}

gda_status address_of_this_host(const char *hint, struct address *address)
{
    const char *interfaces = getenv("GDA_INTERFACE");
    char name[256] = "";

    *address = (struct address){0};
    if (hint)
        return address_of_interface(hint, address)
                   ? GDA_OK
                   : address_parse("the job's host", hint, PORT_OPTIONAL, address);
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

void net_block_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_forks);
    lock_owned();
}

int net_own_and_unblock(int fd)
{
    size_t count = 2 * (size_t)fd + 64;
    /* NOLINTNEXTLINE(clang-analyzer-optin.taint.TaintedAlloc): the kernel chose the number */
    bool *larger = fd < 0 || (size_t)fd < owned.count ? NULL : realloc(owned.fds, count);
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

static int tune(int fd)
{
    if (fd >= 0) {
        gda_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        gda_socket_set(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
    }
    return fd;
}

gda_status net_listen(struct address *address, int *listener)
{
    struct addrinfo *numeric = resolve(address->host, AI_NUMERICHOST);
    char text[ADDRESS_TEXT];

    *listener = net_own(gda_tcp_listen(numeric ? numeric->ai_addr : NULL, &address->port));
    if (numeric)
        freeaddrinfo(numeric);
    return *listener < 0 ? gda_fail_errno("cannot listen at %s", address_text(address, text))
                         : GDA_OK;
}

int net_accept(int listener)
{
    return tune(net_own(gda_tcp_accept(listener)));
}

/* TCP self-connect: the kernel may give a socket the free port that it connects to. */
static bool is_self_connected(int fd)
{
    struct sockaddr_storage own = {0}, peer = {0};

    getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own});
    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    return memcmp(&own, &peer, sizeof own) == 0;
}

static int connect_to(const struct sockaddr *ip, uint16_t port, uint64_t deadline)
{
    uint64_t soon = gda_deadline(CONNECT_TIME);
    int fd = tune(net_own(gda_tcp_connect(ip, port)));

    if (fd < 0)
        return fd;
    errno = gda_fd_wait(fd, POLLOUT, soon < deadline ? soon : deadline) ? net_error(fd) : ETIMEDOUT;
    if (!errno)
        return fd;
    net_close(fd);
    return -1;
}

int net_connect(const struct address *address, uint64_t deadline)
{
    struct addrinfo *found = resolve(address->host, 0);
    int fd = -1;

    errno = EHOSTUNREACH;
    for (const struct addrinfo *each = found; each && fd < 0; each = each->ai_next)
        fd = connect_to(each->ai_addr, address->port, deadline);
    if (found)
        freeaddrinfo(found);
    return fd;
}

int net_start_connecting(const struct address *address)
{
    struct addrinfo *found = resolve(address->host, 0);

    errno = EHOSTUNREACH;
    if (!found)
        return -1;
    int fd = tune(net_own(gda_tcp_connect(found->ai_addr, address->port)));
    freeaddrinfo(found);
    return fd;
}

int net_error(int fd)
{
    int error = 0;

    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return !error && is_self_connected(fd) ? ECONNREFUSED : error;
}

bool net_is_unreachable(int error)
{
    return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
           error == EHOSTDOWN || error == ENETDOWN;
}

void net_keep_alive(int fd, uint64_t silence)
{
    uint64_t seconds = silence / 4 / GDA_SECOND;
    int period = seconds < 1 ? 1 : seconds > INT16_MAX ? INT16_MAX : (int)seconds;

    if (fd < 0)
        return;
    gda_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    gda_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, period);
    gda_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, period);
}

bool net_is_cut_off(int fd, uint64_t silence)
{
    struct tcp_info info;

    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_probes > 1 || info.tcpi_retransmits > 1) &&
           info.tcpi_last_ack_recv * GDA_MILLISECOND >= silence;
}

gda_status net_reserve(size_t descriptors)
{
    uint64_t left = gda_reserve_descriptors(descriptors + OTHER_FILES);

    if (left >= descriptors + OTHER_FILES)
        return GDA_OK;
    return gda_fail(GDA_ERR_SYSTEM,
                    "the job's service needs %zu sockets, and may open only %llu more files; raise "
                    "the limit (ulimit -Hn)",
                    descriptors + OTHER_FILES, (unsigned long long)left);
}

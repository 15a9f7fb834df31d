/* Which addresses a rank offers for tcp, and which of a peer's it tries. */
#include <errno.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/transports/tcp.h"

const struct in6_addr gda_loopback = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

static bool matches(const char *patterns, const char *name)
{
    char pattern[64];

    do {
        size_t length = strcspn(patterns, ",");
        snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
        patterns += length;
    } while (*patterns++);
    return false;
}

static struct in6_addr ip_of(const struct sockaddr *address, uint8_t padding)
{
    struct in6_addr ip = {.s6_addr = {[10] = 0xff, 0xff}};

    if (address->sa_family == AF_INET6)
        return ((const struct sockaddr_in6 *)address)->sin6_addr;
    memset(ip.s6_addr, padding, 10);
    memcpy(ip.s6_addr + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
    return ip;
}

static bool read_address(const struct ifaddrs *entry, struct gda_address *address)
{
    const struct sockaddr *found = entry->ifa_addr;

    if (!found || !entry->ifa_netmask || !(entry->ifa_flags & IFF_UP) ||
        (found->sa_family != AF_INET && found->sa_family != AF_INET6))
        return false;
    struct in6_addr ip = ip_of(found, 0), mask = ip_of(entry->ifa_netmask, 0xff);
    *address = (struct gda_address){
        .ip = ip,
        .doubtful = !(entry->ifa_flags & IFF_RUNNING) ||
                    matches("docker*,veth*,virbr*,br-*,cni*,flannel*,cali*", entry->ifa_name),
    };
    for (int i = 0; i < 16; i++)
        address->prefix += (uint8_t)__builtin_popcount(mask.s6_addr[i]);
    return !IN6_IS_ADDR_LINKLOCAL(&ip) &&
           !(IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == 169 && ip.s6_addr[13] == 254);
}

gda_status gda_door_addresses(const char *interfaces, struct gda_door *door)
{
    struct ifaddrs *all;
    struct gda_address address;

    if (getifaddrs(&all) != 0)
        return gda_fail_errno("cannot list the network interfaces");
    /* The doubtful ones come second, so that they are the ones left out. */
    for (int doubtful = 0; doubtful < 2; doubtful++) {
        for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
            if (!read_address(entry, &address) || address.doubtful != doubtful ||
                (interfaces && !matches(interfaces, entry->ifa_name)))
                continue;
            if (entry->ifa_flags & IFF_LOOPBACK)
                door->has_loopback = true;
            else if (door->count < GDA_ADDRESSES)
                door->addresses[door->count++] = address;
        }
    }
    freeifaddrs(all);
    if (door->count || door->has_loopback)
        return GDA_OK;
    return gda_fail(GDA_ERR_UNREACHABLE,
                    "no interface%s%s is up and has an address that is not link-local",
                    interfaces ? " that matches " : "", interfaces ? interfaces : "");
}

static bool in_subnet(const struct gda_address *net, const struct in6_addr *ip)
{
    for (unsigned bit = 0; bit < net->prefix && bit < 128; bit++)
        if ((net->ip.s6_addr[bit / 8] ^ ip->s6_addr[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

/* From 0, the likeliest, to 3; or 4 for an address that would lead back to this host. */
static unsigned doubt_of(const struct gda_door *ours, const struct gda_address *theirs,
                         bool same_host)
{
    bool neighbour = false;

    for (const struct gda_address *own = ours->addresses; own < ours->addresses + ours->count;
         own++) {
        if (!same_host && IN6_ARE_ADDR_EQUAL(&own->ip, &theirs->ip))
            return 4;
        neighbour |= in_subnet(own, &theirs->ip);
    }
    return 2 * theirs->doubtful + !neighbour;
}

unsigned gda_door_routes(const struct gda_door *ours, const struct gda_door *theirs, bool same_host,
                         struct in6_addr routes[GDA_ADDRESSES + 1])
{
    unsigned count = 0;

    if (same_host && theirs->has_loopback)
        routes[count++] = gda_loopback;
    for (unsigned doubt = 0; doubt < 4; doubt++)
        for (unsigned i = 0; i < theirs->count && i < GDA_ADDRESSES; i++)
            if (doubt_of(ours, &theirs->addresses[i], same_host) == doubt)
                routes[count++] = theirs->addresses[i].ip;
    return count;
}

union name {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
};

/* A host may have no IPv6 at all, so IPv4 gets sockets of its own family. */
static int open_for(const struct in6_addr *ip, uint16_t port, union name *name, socklen_t *length)
{
    *name =
        (union name){.six = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = *ip}};
    *length = sizeof name->six;
    if (IN6_IS_ADDR_V4MAPPED(ip)) {
        name->four = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&name->four.sin_addr, ip->s6_addr + 12, 4);
        *length = sizeof name->four;
    }
    return socket(name->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int give_up(int fd)
{
    int error = errno;

    close(fd);
    errno = error;
    return -1;
}

static int listen_at(const struct in6_addr *ip, uint16_t *port)
{
    union name name;
    socklen_t length;
    int fd = open_for(ip, *port, &name, &length);

    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (name.any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &name.any, length) || listen(fd, SOMAXCONN) || getsockname(fd, &name.any, &length))
        return give_up(fd);
    *port = ntohs(name.four.sin_port); /* both families keep it there */
    return fd;
}

gda_status gda_door_open(const struct in6_addr *only, unsigned first_port, unsigned last_port,
                         uint16_t *port, int *listener)
{
    static const struct in6_addr any_four = {.s6_addr = {[10] = 0xff, 0xff}};

    for (unsigned next = first_port; next <= last_port; next++) {
        *port = (uint16_t)next;
        *listener = listen_at(only ? only : &in6addr_any, port);
        if (*listener < 0 && !only && errno == EAFNOSUPPORT)
            *listener = listen_at(&any_four, port);
        if (*listener >= 0)
            return GDA_OK;
        if (errno != EADDRINUSE)
            break;
    }
    return first_port
               ? gda_fail_errno("cannot listen on a port from %u to %u", first_port, last_port)
               : gda_fail_errno("cannot listen on a TCP port");
}

int gda_door_knock(const struct in6_addr *ip, uint16_t port)
{
    union name name;
    socklen_t length;
    int fd = open_for(ip, port, &name, &length);

    return fd < 0 || connect(fd, &name.any, length) == 0 || errno == EINPROGRESS ? fd : give_up(fd);
}

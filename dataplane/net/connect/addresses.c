/* Which addresses a rank offers, and which of a peer's it tries. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/interfaces.h"
#include "dataplane/net/connect/listener.h"

const struct in6_addr gda_loopback = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

/* Of an IPv4 address, `padding` fills the bytes before ffff:a.b.c.d. */
static struct in6_addr as_ipv6(const union gda_ip *address, uint8_t padding)
{
    struct in6_addr ip = {.s6_addr = {[10] = 0xff, 0xff}};

    if (address->any.sa_family == AF_INET6)
        return address->v6.sin6_addr;
    memset(ip.s6_addr, padding, 10);
    memcpy(ip.s6_addr + 12, &address->v4.sin_addr, 4);
    return ip;
}

static union gda_ip socket_address(const struct in6_addr *ip)
{
    union gda_ip address = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = *ip}};

    if (IN6_IS_ADDR_V4MAPPED(ip))
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {ip->s6_addr32[3]}};
    return address;
}

/* False for an IPv4 link-local address. */
static bool read_address(const struct gda_interface *entry, struct gda_address *address)
{
    struct in6_addr ip = as_ipv6(&entry->ip, 0), mask = as_ipv6(&entry->netmask, 0xff);

    *address = (struct gda_address){
        .ip = ip,
        .unlikely = (entry->flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING ||
                    gda_name_matches("docker,veth,virbr,br-,cni,flannel,cali", entry->name,
                                     GDA_MATCH_PREFIX),
    };
    for (int i = 0; i < 16; i++)
        address->prefix += (uint8_t)__builtin_popcount(mask.s6_addr[i]);
    return !(IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == 169 && ip.s6_addr[13] == 254);
}

/* Not every address of the loopback interface is: a routed host may keep its own there. */
static bool is_loopback(const struct in6_addr *ip)
{
    return IN6_IS_ADDR_LOOPBACK(ip) ||
           (IN6_IS_ADDR_V4MAPPED(ip) && ip->s6_addr[12] == IN_LOOPBACKNET);
}

/* `names` has the interfaces so far, by their numbers. */
static void add_address(struct gda_contact *contact, struct gda_address address, const char **names,
                        const char *name)
{
    while (names[address.interface] && strcmp(names[address.interface], name) != 0)
        address.interface++;
    contact->stripes += !names[address.interface];
    names[address.interface] = name;
    contact->addresses[contact->count++] = address;
}

gda_status gda_tcp_addresses(const char *interfaces, struct gda_contact *contact)
{
    struct gda_interface *all;
    struct gda_address address;
    const char *names[GDA_ADDRESSES] = {0};

    GDA_TRY(gda_interfaces(interfaces, &all));
    /* The unlikely ones come second, so that they are the ones left out. */
    for (int unlikely = 0; unlikely < 2; unlikely++) {
        for (const struct gda_interface *entry = all; *entry->name; entry++) {
            if (!read_address(entry, &address) || address.unlikely != unlikely)
                continue;
            if (is_loopback(&address.ip))
                contact->has_loopback = true;
            else if (contact->count < GDA_ADDRESSES)
                add_address(contact, address, names, entry->name);
        }
    }
    contact->stripes = interfaces ? contact->stripes : 0;
    free(all);
    if (contact->count || contact->has_loopback)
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
static unsigned priority_of(const struct gda_contact *ours, const struct gda_address *theirs,
                            bool same_host)
{
    bool neighbour = false;

    for (const struct gda_address *own = ours->addresses; own < ours->addresses + ours->count;
         own++) {
        if (!same_host && IN6_ARE_ADDR_EQUAL(&own->ip, &theirs->ip))
            return 4;
        neighbour |= in_subnet(own, &theirs->ip);
    }
    return 2 * theirs->unlikely + !neighbour;
}

/* Ranks that cannot share memory may still share a network, as two users of one host do. */
static bool same_network(const struct gda_contact *ours, const struct gda_contact *theirs)
{
    bool same = ours->count == theirs->count && (!ours->count || !ours->addresses->unlikely);

    for (unsigned i = 0; same && i < ours->count; i++)
        same = IN6_ARE_ADDR_EQUAL(&ours->addresses[i].ip, &theirs->addresses[i].ip);
    return same;
}

unsigned gda_tcp_routes(const struct gda_contact *ours, const struct gda_contact *theirs,
                        bool same_host, unsigned socket, struct in6_addr routes[GDA_ADDRESSES + 1])
{
    same_host |= same_network(ours, theirs);
    bool loops = same_host && theirs->has_loopback;
    unsigned count = 0, seen = 0, interfaces = 0, best_of[GDA_ADDRESSES];

    if (loops)
        routes[count++] = gda_loopback;
    for (unsigned priority = 0; priority < 4; priority++) {
        for (unsigned i = 0; i < theirs->count && i < GDA_ADDRESSES; i++) {
            const struct gda_address *address = &theirs->addresses[i];
            unsigned bit = 1U << address->interface % GDA_ADDRESSES;
            if (priority_of(ours, address, same_host) != priority)
                continue;
            if (!(seen & bit))
                best_of[interfaces++] = count;
            seen |= bit;
            routes[count++] = address->ip;
        }
    }
    /* The sockets take the interfaces that the user chose in turn. */
    if (theirs->stripes && interfaces && !loops) {
        unsigned chosen = best_of[socket % interfaces];
        struct in6_addr first = routes[chosen];
        memmove(routes + 1, routes, chosen * sizeof *routes);
        routes[0] = first;
    }
    return count;
}

gda_status gda_tcp_listen_in_range(const struct in6_addr *only, unsigned first_port,
                                   unsigned last_port, uint16_t *port, int *listener)
{
    union gda_ip ip = socket_address(only ? only : &in6addr_any);

    for (unsigned next = first_port; next <= last_port; next++) {
        *port = (uint16_t)next;
        *listener = gda_tcp_listen(only ? &ip.any : NULL, port);
        if (*listener >= 0)
            return GDA_OK;
        if (errno != EADDRINUSE)
            break;
    }
    return first_port
               ? gda_fail_errno("cannot listen on a port from %u to %u", first_port, last_port)
               : gda_fail_errno("cannot listen on a TCP port");
}

struct in6_addr gda_tcp_peer_address(int fd)
{
    union gda_ip address = {.v6 = {.sin6_family = AF_INET6}};

    getpeername(fd, &address.any, &(socklen_t){sizeof address});
    return as_ipv6(&address, 0);
}

int gda_tcp_connect_to(const struct in6_addr *ip, uint16_t port)
{
    union gda_ip address = socket_address(ip);
    return gda_tcp_connect(&address.any, port);
}

/* The tcp path's sockets, and how they are set up. */
#pragma once

#include <netinet/in.h>

#include "dataplane/net/framing.h"

#define GDA_ADDRESSES 8

/* IPv4 addresses are held as IPv6 ones, ::ffff:a.b.c.d. */
struct gda_address {
    struct in6_addr ip;
    uint8_t prefix;
    bool unlikely; /* on an interface that usually leads to containers or guests, and no further */
};

/* Where a rank listens. */
struct gda_tcp_info {
    uint8_t secret[16];
    uint16_t port, count;
    struct gda_address addresses[GDA_ADDRESSES];
    bool has_loopback;
};

struct tcp_socket {
    struct gda_stream_ops ops;
    struct tcp *tcp;
    struct gda_net_peer *peer;
    unsigned index; /* among the peer's */
    struct gda_framer *framer;
    int fd; /* -1 until it is connected */
    bool same_host, wanted, broken, active;
    struct tcp_socket *next;
};

struct tcp {
    struct gda_net *net;
    int poller;
    unsigned each; /* sockets for a peer */
    size_t count, connected;
    struct tcp_socket *active; /* those that need attention whether or not they are readable */
    struct tcp_socket *last;
    bool bulk;                 /* the last read or write was a long one */
    struct tcp_socket socks[]; /* by peer, then socket */
};

/* addresses.c */
/* Lists the addresses of `interfaces`, or of any when it is NULL. Never a link-local one. */
gda_status gda_tcp_addresses(const char *interfaces, struct gda_tcp_info *info);
/* The addresses at which to try `theirs`, likeliest first. */
unsigned gda_tcp_routes(const struct gda_tcp_info *ours, const struct gda_tcp_info *theirs,
                        bool same_host, struct in6_addr routes[GDA_ADDRESSES + 1]);
/* Listens on a port of the range, or on any where it is 0 to 0. */
gda_status gda_tcp_listen_in_range(const struct in6_addr *only, unsigned first_port,
                                   unsigned last_port, uint16_t *port, int *listener);
/* Starts to connect, and returns the socket, or -1 and errno. */
int gda_tcp_connect_to(const struct in6_addr *ip, uint16_t port);
extern const struct in6_addr gda_loopback;

/* handshake.c: collective. Connects the wanted sockets, which the caller closes in any case. */
gda_status gda_tcp_handshake(struct tcp *tcp);

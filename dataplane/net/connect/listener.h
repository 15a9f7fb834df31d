/* How one process finds another over TCP: its addresses, its listener, and the first bytes that
 * they send. None of this knows of communicators. */
#pragma once

#include <sys/queue.h>

#include "dataplane/base/socket.h"

#define GDA_ADDRESSES 8
#define GDA_SECRET_BYTES 16

/* IPv4 addresses are held as IPv6 ones, ::ffff:a.b.c.d. */
struct gda_address {
    struct in6_addr ip;
    uint8_t prefix;
    bool unlikely; /* on an interface that usually leads to containers or guests, and no further */
    uint8_t interface; /* the same for all addresses of one interface, and below GDA_ADDRESSES */
};

/* Where a rank listens, what a caller must present there, and what it gets back. */
struct gda_contact {
    uint8_t secret[GDA_SECRET_BYTES], reply[GDA_SECRET_BYTES];
    uint16_t port, count;
    struct gda_address addresses[GDA_ADDRESSES];
    bool has_loopback;
    uint8_t stripes; /* the interfaces among the addresses if the user chose them, or else 0 */
};

enum gda_answer {
    GDA_ACCEPTED,
    GDA_CROSSED, /* the two are connecting already */
    GDA_NO_DESCRIPTORS,
};

enum gda_purpose {
    GDA_TO_CONNECT,
    GDA_TO_REPAIR,
    GDA_TO_ADD_SOCKET, /* to the handshake that is under way */
};

/* What the caller sends first, and then gets back. */
struct gda_hello {
    uint8_t secret[GDA_SECRET_BYTES]; /* the callee's secret, or its reply */
    int32_t rank, index;              /* the sender, and its number for the receiver */
    uint8_t purpose, answer;
    uint16_t padding;
};

/* One user of a listener. */
struct gda_acceptor {
    const uint8_t *secret;
    /* Runs on the listener's thread, must not block, and owns `fd`. `answer` is GDA_ACCEPTED unless
     * the connection must be refused. */
    void (*take)(struct gda_acceptor *acceptor, int fd, const struct gda_hello *hello,
                 enum gda_answer answer);
    struct gda_listener *listener;
    LIST_ENTRY(gda_acceptor) entry;
};

/* Acceptors that ask for the same share a listener. */
struct gda_listen_options {
    unsigned first_port, last_port; /* 0 to 0 for any */
    bool loopback_only;
    bool alone; /* it shares none, since its secret may be another's too */
};

/* listener.c */
gda_status gda_acceptor_open(struct gda_acceptor *acceptor, struct gda_listen_options options,
                             uint16_t *port);
/* Afterwards `take` is not running, and is not called again. Closing twice is fine. */
void gda_acceptor_close(struct gda_acceptor *acceptor);
/* In constant time. */
bool gda_same_secret(const uint8_t *ours, const uint8_t *theirs);

/* addresses.c */
/* Lists the addresses of `interfaces`, or of any when it is NULL. Never a link-local one. */
gda_status gda_tcp_addresses(const char *interfaces, struct gda_contact *contact);
/* The addresses at which a peer's socket number `socket` should try `theirs`, likeliest first. */
unsigned gda_tcp_routes(const struct gda_contact *ours, const struct gda_contact *theirs,
                        bool same_host, unsigned socket, struct in6_addr routes[GDA_ADDRESSES + 1]);
/* Listens on a port of the range, or on any where it is 0 to 0. */
gda_status gda_tcp_listen_in_range(const struct in6_addr *only, unsigned first_port,
                                   unsigned last_port, uint16_t *port, int *listener);
/* All zeros if it is not connected. */
struct in6_addr gda_tcp_peer_address(int fd);
/* Starts to connect, and returns the socket, or -1 and errno. */
int gda_tcp_connect_to(const struct in6_addr *ip, uint16_t port);
extern const struct in6_addr gda_loopback;

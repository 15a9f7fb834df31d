/* The control service's address, and its TCP sockets, which a forked child does not keep. */
#pragma once

#include "dataplane/base/clock.h"
#include "dataplane/base/socket.h"

struct address {
    char host[256];
    uint16_t port;
};

enum {
    ADDRESS_TEXT = 272
};

enum address_port {
    PORT_OPTIONAL,
    PORT_REQUIRED,
};

/* Reads "host:port" or "[IPv6]:port". `name` is for errors. */
gda_status address_parse(const char *name, const char *text, enum address_port rule,
                         struct address *address);
const char *address_text(const struct address *address, char text[static ADDRESS_TEXT]);

/* Judges by the text alone: a host's own name may resolve to loopback on that host only. */
bool address_is_loopback(const struct address *address);

/* An address of this host that others can connect to: `hint`, or its address if that names an
 * interface. With no hint, GDA_INTERFACE's, the host's name resolved, or any interface's. Of
 * several interfaces it prefers InfiniBand, and leaves containers' bridges and loopback to the
 * last. */
gda_status address_of_this_host(const char *hint, struct address *address);

/* The source address that this host would use to reach `peer`. Sends nothing. */
bool address_towards(const char *peer, struct address *address);

/* Listens on an IP address alone, and for a name on all of them. Fills in a port of 0. */
gda_status net_listen(struct address *address, int *listener);

/* These return -1 with errno set, which is EHOSTUNREACH for a name that does not resolve. */
int net_accept(int listener);
int net_connect(const struct address *address, uint64_t deadline);
/* The same for the host's first address, without waiting. net_error then says how it stands. */
int net_start_connecting(const struct address *address);
/* The errno that has ended a connection, or 0. */
int net_error(int fd);
/* Whether an errno says that no packet gets to the other host. */
bool net_is_unreachable(int error);

/* Together these tell a host that is cut off from a process that is only stopped, whose kernel
 * still acknowledges. `silence` is how long that may take. */
void net_keep_alive(int fd, uint64_t silence);
bool net_is_cut_off(int fd, uint64_t silence);

/* Makes a forked child close the descriptor that `open` returns, as those above do. No thread
 * can fork before it is marked, so `open` must not block. */
#define net_own(open) (net_block_forks(), net_own_and_unblock(open))
void net_block_forks(void);
int net_own_and_unblock(int fd);
void net_close(int fd);

/* Makes room for this many more descriptors, within the hard limit. */
gda_status net_reserve(size_t descriptors);

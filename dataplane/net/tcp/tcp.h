/* The tcp path's sockets. */
#pragma once

#include "dataplane/net/connect/handshake.h"
#include "dataplane/net/framing.h"

struct tcp_socket {
    struct gda_stream_ops ops;
    struct tcp *tcp;
    struct gda_net_peer *peer;
    struct gda_framer *framer;
    struct tcp_resend *resend;     /* NULL without failover */
    struct in6_addr first_address; /* the peer's, to which failover returns */
    int fd;
    bool broken, ended, active; /* with failover, the first two last only until a repair */
    struct tcp_socket *next, *next_active;
};

struct tcp {
    struct gda_net *net;
    struct tcp_socket *sockets;
    struct tcp_socket *active; /* those that need attention whether or not they are readable */
    unsigned count;
    uint64_t check_due; /* for silent links */
    int poller;         /* an epoll costs a descriptor, so it is -1 while poll will do */
    bool bulk;          /* the last read or write was a long one */
};

/* tcp.c, under the engine's lock */
/* Has progress look at the socket. */
void tcp_activate(struct tcp_socket *sock);
/* Neither reads nor writes it any more. */
void tcp_end(struct tcp_socket *sock);
gda_status tcp_watch(int poller, struct tcp_socket *sock);
/* To that peer. Channel c takes socket c mod their number. */
unsigned tcp_sockets_for(const struct gda_net *net, const struct gda_net_peer *peer);

/* failover.c, under the engine's lock but for the first and the last */
gda_status tcp_resend_open(struct tcp_socket *sock);
void tcp_resend_close(struct tcp_socket *sock);
/* Hands the kernel what has been written. Returns whether it took any. */
bool tcp_resend_flush(struct tcp_socket *sock);
/* Whether it holds bytes for the kernel; and for the framer, which no descriptor shows. */
bool tcp_resend_unsent(const struct tcp_socket *sock);
bool tcp_resend_unread(const struct tcp_socket *sock);
void tcp_find_silent(struct tcp *tcp);
gda_status tcp_repair(void *state, struct gda_handshake *handshake);

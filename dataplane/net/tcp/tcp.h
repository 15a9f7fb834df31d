/* The tcp path's sockets. */
#pragma once

#include <sys/queue.h>

#include "dataplane/net/connect/handshake.h"
#include "dataplane/net/framing.h"

enum tcp_write_state {
    TCP_NO_WRITE,
    TCP_QUEUED,
    TCP_WRITING,
    TCP_WRITTEN,
};

/* A write that the sender's thread has been given. */
struct tcp_write {
    uint64_t state; /* atomic */
    struct gda_parts_out parts;
    ssize_t result;
    int error;
    STAILQ_ENTRY(tcp_socket) entry;
};

struct tcp_socket {
    struct gda_stream_ops ops;
    struct tcp *tcp;
    struct gda_net_peer *peer;
    struct gda_framer *framer;
    struct tcp_resend *resend;     /* NULL without failover */
    struct in6_addr first_address; /* the peer's, to which failover returns */
    int fd;
    bool broken, ended, active; /* with failover, the first two last only until a repair */
    bool full;                  /* it took nothing of the last write */
    struct tcp_write write;
    struct tcp_socket *next, *next_active;
};

/* Made for the first long write of staging. Only the sender uses it, if there is one. */
struct tcp_pipe {
    int ends[2], null; /* /dev/null takes what a socket has no room for */
    bool failed;
};

struct tcp {
    struct gda_net *net;
    struct tcp_socket *sockets;
    struct tcp_socket *active; /* those that need attention whether or not they are readable */
    unsigned count;
    uint64_t check_due; /* for silent links */
    int poller;         /* an epoll costs a descriptor, so it is -1 while poll will do */
    bool bulk;          /* the last read or write was a long one */
    bool may_have_sender;
    struct tcp_sender *sender; /* from the first long write on */
    struct tcp_pipe pipe;
};

/* tcp.c, under the engine's lock */
/* Has progress look at the socket. */
void tcp_activate(struct tcp_socket *sock);
/* Neither reads nor writes it any more. */
void tcp_end(struct tcp_socket *sock);
gda_status tcp_watch(int poller, struct tcp_socket *sock);
/* To that peer. Channel c takes socket c mod their number. */
unsigned tcp_sockets_for(const struct gda_net *net, const struct gda_net_peer *peer);

/* sender.c */
/* Under the engine's lock. False if the caller must write for itself. */
bool tcp_sender_take(struct tcp_socket *sock, struct gda_parts_out parts);
/* The transport's remove_window. */
void tcp_sender_drain(void *state, gda_window *window);
void tcp_sender_stop(struct tcp_sender *sender);

/* Pairs with the release in run_sender. */
static inline uint64_t tcp_write_state(const struct tcp_socket *sock)
{
    return gda_arch_load_acquire(&sock->write.state);
}

/* zero_copy.c */
/* Like sendmsg. */
ssize_t tcp_write_long(struct tcp_socket *sock, struct gda_parts_out parts);
void tcp_pipe_close(struct tcp_pipe *pipe);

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

/* Framed messages over TLS 1.3 with a pre-shared key. Only connection_await blocks. */
#pragma once

#include <poll.h>

#include "ctrl/protocol/credentials.h"

#define MESSAGE_MAX_BYTES (UINT32_C(1) << 30)

/* How every message begins. Its body follows. */
struct frame_header {
    uint32_t type, size;
};

/* An outgoing message. One thread may queue it on many connections, so it counts references. */
struct frame {
    size_t references;
    struct frame_header header;
    char body[];
};

/* The body is the head and then the rest. A part that is NULL is the caller's to fill. Returns NULL
 * if memory has run out or the size is above the limit. */
struct frame *frame_create(uint32_t type, const void *head, size_t head_size, const void *rest,
                           size_t rest_size);
void frame_release(struct frame *frame);

/* A body is aligned for any type, is followed by a zero byte, and lasts until the next receive. */
struct message {
    uint32_t type;
    size_t size;
    char *body;
};

enum connection_state {
    CONNECTION_OPEN,
    CONNECTION_CLOSED,
    CONNECTION_REFUSED, /* the handshake failed: the other end has another key, or speaks no TLS */
    CONNECTION_NO_MEMORY, /* closed, because this end could not hold a message */
};

struct connection {
    int fd;
    enum connection_state state;
    bool blocked; /* connection_flush is due once there is room in the socket */

    /* The rest is for connection.c alone. */
    struct ssl_st *ssl;
    struct key key;
    bool handshake_done, had_input, emptied, unwritable;

    struct queued *first, *last;
    size_t sent;

    struct frame_header header;
    char *body;
    size_t received; /* the header's bytes included */

    /* Without TLS, which does the same: bytes that came with a header, and save a second call. */
    char ahead[256];
    unsigned ahead_start, ahead_end;
};

enum connection_side {
    SIDE_CLIENT,
    SIDE_SERVER,
};

/* Sets OpenSSL up, once. */
gda_status tls_init(void);

/* Frees OpenSSL's state for the calling thread. A detached thread calls it before it ends. */
void tls_thread_exit(void);

/* Owns the socket from here on, and closes it on failure. A Unix socket, which reaches only its
 * own user, needs no key, and then has no TLS. */
struct connection *connection_open(int fd, const struct key *key, enum connection_side side);
void connection_close(struct connection *connection);

/* Whether bytes have come since the last call. */
bool connection_had_input(struct connection *connection);

/* These queue a message and send what they can. A failure or a NULL frame closes the connection. */
void connection_send(struct connection *connection, uint32_t type, const void *head,
                     size_t head_size, const void *rest, size_t rest_size);
void connection_send_frame(struct connection *connection, struct frame *frame);
void connection_flush(struct connection *connection);

/* False when no whole message has come. Call it until then before polling the socket again. */
bool connection_receive(struct connection *connection, struct message *message);

/* After a message: the next call would only find the socket empty, so polling may come first. */
bool connection_is_drained(const struct connection *connection);

/* What to poll for. Takes NULL. */
struct pollfd connection_watch(const struct connection *connection);

/* False when the connection has closed or the deadline has passed. */
bool connection_await(struct connection *connection, uint64_t deadline, struct message *message);

/* Messages over TLS 1.3 with a pre-shared key. Only link_await blocks. */
#ifndef CTRL_PROTOCOL_CONNECTION_H
#define CTRL_PROTOCOL_CONNECTION_H

#include "ctrl/protocol/credentials.h"

#define LINK_MAX_BYTES (UINT32_C(1) << 30)

struct link;

/* A message that is ready to go, to any number of links of one thread. */
struct frame {
    size_t holders;
    uint32_t type, size;
    char body[];
};

/* The body is the caller's to fill. NULL if memory has run out or the size is above the limit. */
struct frame *frame_create(uint32_t type, size_t size);
void frame_drop(struct frame *frame);

/* A body is aligned for any type, is followed by a zero byte, and lasts until the next receive. */
struct message {
    uint32_t type;
    size_t size;
    char *body;
};

enum link_state {
    LINK_OPEN,
    LINK_CLOSED,
    LINK_REFUSED, /* the handshake failed: the other end has another key, or speaks no TLS */
};

/* Sets OpenSSL up, once. */
gda_status link_prepare(void);

/* Frees what OpenSSL holds for this thread, for one that nobody will join. */
void link_thread_ends(void);

/* Takes the socket, even when it returns NULL. */
struct link *link_open(int fd, const struct key *key, bool accepting);
void link_close(struct link *link);

int link_fd(const struct link *link);
enum link_state link_state(const struct link *link);

/* Whether link_flush is due once there is room in the socket. */
bool link_is_blocked(const struct link *link);

/* Whether bytes have come since the last call. */
bool link_heard(struct link *link);

/* These queue a message and send what they can. A failure, or a NULL frame, closes the link. */
void link_send(struct link *link, uint32_t type, const void *head, size_t head_size,
               const void *rest, size_t rest_size);
void link_share(struct link *link, struct frame *frame);
void link_flush(struct link *link);

/* False when no whole message has come. Call it until then before polling the socket again. */
bool link_receive(struct link *link, struct message *message);

/* False when the link has closed or the deadline has passed. */
bool link_await(struct link *link, uint64_t deadline, struct message *message);

#endif

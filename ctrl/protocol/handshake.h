/* The connecting end of the protocol, for ranks, agents and observers: handshake and heartbeat. */
#ifndef CTRL_PROTOCOL_HANDSHAKE_H
#define CTRL_PROTOCOL_HANDSHAKE_H

#include "ctrl/protocol/messages.h"

struct service_hello hello_from(enum role role, int index);

/* One attempt. GDA_PENDING where a later one may succeed, and GDA_ERR_UNREACHABLE for a key that
 * the other end does not have. Every failure sets the message. */
gda_status service_connect(const struct credentials *credentials, const struct service_hello *hello,
                           uint64_t deadline, struct connection **opened, struct welcome *welcome);

/* Exponential backoff between attempts. *delay starts as 0. False at the deadline. */
bool backoff_sleep(uint64_t *delay, uint64_t deadline);

/* Says when to send a heartbeat, and when the service has been silent for too long. */
struct heartbeat {
    uint64_t liveness, last_check, silence, next_due;
};
struct heartbeat heartbeat_start(uint64_t liveness);
bool heartbeat_is_due(struct heartbeat *heartbeat);
bool heartbeat_timed_out(struct heartbeat *heartbeat, struct connection *connection);

/* The longest that the caller may wait between calls of the two above. */
int heartbeat_poll_ms(const struct heartbeat *heartbeat);

#endif

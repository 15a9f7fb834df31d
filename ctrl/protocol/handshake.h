/* How ranks, agents and observers get through to a job's service. */
#ifndef CTRL_PROTOCOL_HANDSHAKE_H
#define CTRL_PROTOCOL_HANDSHAKE_H

#include "ctrl/protocol/messages.h"

struct hello hello_from(enum role role, int index);

/* One attempt. GDA_PENDING where a later one may succeed, and GDA_ERR_UNREACHABLE for a key that
 * the other end does not have. Every failure sets the message. */
gda_status dial(const struct ticket *ticket, const struct hello *hello, uint64_t deadline,
                struct link **opened, struct welcome *welcome);

/* Sleeps before another attempt, longer each time. *nap starts as 0. False at the deadline. */
bool dial_pause(uint64_t *nap, uint64_t deadline);

/* Keeps up an end of a link, and says when the service has been silent too long. */
struct pulse {
    uint64_t liveness, last_look, silence, next_beat;
};
struct pulse pulse_start(uint64_t liveness);
bool pulse_is_due(struct pulse *pulse);
bool pulse_has_stopped(struct pulse *pulse, struct link *link);

/* Waits at most this long between calls of the two above. */
int pulse_poll_ms(const struct pulse *pulse);

#endif

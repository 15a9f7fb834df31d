/* The host memory that a rank shares with those near it, and that its engine shares with its
 * kernels. */
#ifndef DATAPLANE_LOBBY_H
#define DATAPLANE_LOBBY_H

#include <stdalign.h>

#include "dataplane/base/error.h"

#define GDA_MESSAGE_SLOTS 128U

/* A host message on its way. */
struct gda_message {
    int32_t source;
    uint16_t channel, bytes;
    unsigned char data[GDA_MAX_MESSAGE];
};

struct gda_host_control {
    alignas(128) uint64_t abort_flag;
    alignas(128) uint64_t reason_for; /* the fault that the note explains */
    char reason[GDA_ERROR_TEXT];
    alignas(128) uint64_t adding; /* held by an engine that accumulates into this rank's GPU */
    uint64_t host_op_failure;     /* the status of a kernel that failed at a call of the host */
    alignas(128) uint64_t sent;
    alignas(128) uint64_t taken;
    struct {
        alignas(64) uint64_t number; /* one more than its place in the order, once it is whole */
        struct gda_message message;
    } messages[GDA_MESSAGE_SLOTS];
    alignas(128) uint64_t signals[]; /* GDA_FAR_SIGNALS for each track, where any is not mapped */
};

/* Any number of ranks may deliver at once, and one thread take. Both return false for "not now". */
bool gda_message_push(struct gda_host_control *host_control, const struct gda_message *message);
bool gda_message_pop(struct gda_host_control *host_control, struct gda_message *message);

#endif

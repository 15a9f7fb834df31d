/* What the host's one-sided calls and its messages share. */
#ifndef DATAPLANE_HOST_H
#define DATAPLANE_HOST_H

#include "dataplane/engine/engine.h"
#include "devkernels/errand.h"

/* Checks the channel, and gives it as this thread's device calls take it. */
gda_status gda_host_open(gda_host_channel channel, gda_channel *opened);

/* Whether only the GPU can make the channel's calls, so that they queue on a stream. */
static inline bool gda_needs_kernel(const gda_comm *comm, unsigned path)
{
    return comm->device >= 0 && (path == GDA_PATH_MAPPED || path == GDA_PATH_DIRECT);
}

/* stream.c. The errand has the host's handles, and `to` and `from` are their windows, or NULL. */
gda_status gda_host_op_post(gda_comm *comm, struct gda_errand op, const gda_window *to,
                            const gda_window *from, gda_request *request);
/* May return GDA_PENDING. */
gda_status gda_host_op_test(gda_comm *comm, uint64_t sequence);

/* messages.c: runs the handler for the messages that have come, unless a thread is doing so. */
void gda_handle_messages(gda_comm *comm);

/* calls.c: words for a status that a device call has returned. */
gda_status gda_host_explain(gda_host_channel channel, gda_status status);

#endif

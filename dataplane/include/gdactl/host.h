/*
 * The one-sided calls of <gdactl/device.h> for the host, on windows of either kind of memory, and
 * small messages. Any number of threads may make them at once. Part of <gdactl/dataplane.h>.
 */
#ifndef GDACTL_HOST_H
#define GDACTL_HOST_H

#include <gdactl/types.h>

typedef struct gda_comm gda_comm;
typedef struct gda_window gda_window;

typedef struct gda_host_channel {
    gda_comm *comm;
    int peer;
    unsigned index;
} gda_host_channel;

typedef struct gda_host_place {
    gda_window *window;
    uint64_t offset;
} gda_host_place;

/* The entries are in host memory, and have been read when the call returns. */
typedef struct gda_host_list {
    gda_window *to, *from;
    const gda_entry *entries;
    uint64_t count;
} gda_host_list;

GDA_API gda_status gda_host_put(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                uint64_t bytes, const gda_call *call);
GDA_API gda_status gda_host_get(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                uint64_t bytes, const gda_call *call);
GDA_API gda_status gda_host_signal(gda_host_channel channel, gda_increment increment,
                                   const gda_call *call);
GDA_API gda_status gda_host_put_signal(gda_host_channel channel, gda_host_place to,
                                       gda_host_place from, uint64_t bytes, gda_increment increment,
                                       const gda_call *call);
GDA_API gda_status gda_host_put_list(gda_host_channel channel, gda_host_list list,
                                     gda_increment increment, const gda_call *call);
GDA_API gda_status gda_host_accumulate(gda_host_channel channel, gda_host_place to, int64_t value,
                                       const gda_call *call);

/* On a GPU, the host and the kernels each keep their own count of what they have consumed. */
GDA_API gda_status gda_host_wait(gda_host_channel channel, gda_condition condition,
                                 uint64_t timeout);
GDA_API gda_status gda_host_test(gda_host_channel channel, gda_condition condition);

GDA_API gda_status gda_host_fence(gda_host_channel channel);
GDA_API gda_status gda_host_flush(gda_host_channel channel);
GDA_API gda_status gda_host_request_test(gda_host_channel channel, gda_request *request);
GDA_API gda_status gda_host_request_wait(gda_host_channel channel, gda_request *request,
                                         uint64_t timeout);

#define GDA_MAX_MESSAGE 240

/* `from` leads back to the sender. `data` lasts until the handler returns. */
typedef void gda_handler(void *context, gda_host_channel from, const void *data, size_t bytes);

/*
 * The handler runs for one message at a time, inside gda_comm_progress and the waits, tests and
 * flushes above. Until there is one, messages wait, and in the end so do their senders.
 */
GDA_API gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context);

/* The peer's handler sees the puts that the host has made on the channel before. */
GDA_API gda_status gda_host_message(gda_host_channel channel, const void *data, size_t bytes);

/* Gets on with transfers and handles the messages that have come. Returns gda_comm_status. */
GDA_API gda_status gda_comm_progress(gda_comm *comm);

#endif

/*
 * One-sided calls and active messages for host threads, on windows in GPU or host memory. Any
 * number of threads may make them at once. <gdactl/dataplane.h> includes this file.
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

/* Starts a copy to or from a peer's window, from the host. A put copies `bytes` from this rank to
 * the peer, and a get the other way. gda_host_flush completes them. `call` is as for gda_put. */
GDA_API gda_status gda_host_put(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                uint64_t bytes, const gda_call *call);
GDA_API gda_status gda_host_get(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                uint64_t bytes, const gda_call *call);
/* Signals the peer from the host, alone or after putting data. gda_host_put_signal first puts one
 * range, and gda_host_put_list every entry of `list`. A peer that sees the signal sees those puts,
 * and all that the host made on the channel before. See gda_signal. */
GDA_API gda_status gda_host_signal(gda_host_channel channel, gda_increment increment,
                                   const gda_call *call);
GDA_API gda_status gda_host_put_signal(gda_host_channel channel, gda_host_place to,
                                       gda_host_place from, uint64_t bytes, gda_increment increment,
                                       const gda_call *call);
GDA_API gda_status gda_host_put_list(gda_host_channel channel, gda_host_list list,
                                     gda_increment increment, const gda_call *call);
/* Atomically adds `value` to a peer's 64-bit word, from the host. See gda_accumulate. */
GDA_API gda_status gda_host_accumulate(gda_host_channel channel, gda_host_place to, int64_t value,
                                       const gda_call *call);

/* Waits or tests for a signal from the channel's peer, on the host. See gda_wait. On a GPU, the
 * host and the kernels keep separate counts of consumed signals. Returns GDA_OK if `condition`
 * holds, else GDA_ERR_TIMEOUT from the wait, GDA_PENDING from the test, or another error. */
GDA_API gda_status gda_host_wait(gda_host_channel channel, gda_condition condition,
                                 uint64_t timeout);
GDA_API gda_status gda_host_test(gda_host_channel channel, gda_condition condition);

/* Orders the host's puts on a channel: the peer gets the earlier ones before any later one. */
GDA_API gda_status gda_host_fence(gda_host_channel channel);
/* Waits until the host's puts on a channel have read their sources, and its gets have arrived. */
GDA_API gda_status gda_host_flush(gda_host_channel channel);
/* Tests or waits for the completion of one host call. See gda_request_wait. Returns GDA_OK if it is
 * complete, else GDA_PENDING from the test, GDA_ERR_TIMEOUT from the wait, or another error. */
GDA_API gda_status gda_host_request_test(gda_host_channel channel, gda_request *request);
GDA_API gda_status gda_host_request_wait(gda_host_channel channel, gda_request *request,
                                         uint64_t timeout);

/* Gives the host a pointer into the peer's window, as gda_peer_pointer gives a kernel. It is for
 * this rank's processor, so on a GPU for its kernels and copies, and lasts as long as the window.
 * Returns the address of `place`, or NULL, with the cause in gda_last_error. */
GDA_API void *gda_host_peer_pointer(gda_host_channel channel, gda_host_place place, uint64_t bytes);

/* Queues a put or a get on a stream, which may be capturing a graph. The stream's later work may
 * reuse a put's source, and sees a get's data. It is ordered as a kernel's call in that place would
 * be, and not with the host's calls. A later failure is the communicator's. On host memory the call
 * has ended when it returns. See gda_put and gda_get. */
GDA_API gda_status gda_stream_put(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                  uint64_t bytes, void *stream);
GDA_API gda_status gda_stream_get(gda_host_channel channel, gda_host_place to, gda_host_place from,
                                  uint64_t bytes, void *stream);
/* Queues a signal on a stream, alone or after a put. See gda_stream_put and gda_signal. */
GDA_API gda_status gda_stream_signal(gda_host_channel channel, gda_increment increment,
                                     void *stream);
GDA_API gda_status gda_stream_put_signal(gda_host_channel channel, gda_host_place to,
                                         gda_host_place from, uint64_t bytes,
                                         gda_increment increment, void *stream);
/* Holds a stream's later work back until a signal has come. It shares the kernels' count of
 * consumed signals. After the communicator's timeout it fails the communicator. See gda_wait and
 * gda_stream_put. */
GDA_API gda_status gda_stream_wait(gda_host_channel channel, gda_condition condition, void *stream);

#define GDA_MAX_MESSAGE 240

/* `from` is the channel back to the sender. `data` lasts until the handler returns. */
typedef void gda_handler(void *context, gda_host_channel from, const void *data, size_t bytes);

/* Sets the handler for the messages of gda_host_message. It runs for one message at a time, inside
 * gda_comm_progress and the host's waits, tests and flushes. Until a handler is set, messages are
 * queued, and their senders block once the queues are full. */
GDA_API gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context);

/* Sends an active message of up to GDA_MAX_MESSAGE bytes. The peer's handler, which
 * gda_comm_on_message sets, sees the puts that the host made on the channel before. */
GDA_API gda_status gda_host_message(gda_host_channel channel, const void *data, size_t bytes);

/* Advances transfers, and handles the messages that have arrived. Returns as gda_comm_status does.
 */
GDA_API gda_status gda_comm_progress(gda_comm *comm);

#endif

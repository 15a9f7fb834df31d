/*
 * Communication from inside a kernel, the same in C, CUDA and HIP.
 *
 * A call is made by a whole group (gda_thread(), gda_warp() or gda_block()) with the same
 * arguments. It synchronises the group, and gives every lane the same status. A bad argument is
 * an error and writes nothing. docs/api.md has the ordering promises.
 */
#ifndef GDACTL_DEVICE_H
#define GDACTL_DEVICE_H

#include <gdactl/device/handles.h>
#include <gdactl/device/port.h>

/* An ordered lane to one peer. A bad one gives its error to every call that is made on it. */
typedef struct gda_channel {
    gda_status status;
    int32_t peer;
    uint32_t path, index, first_track, signals;
    const uint64_t *owner;
    uint64_t *outbox, *inbox, *consumed;
    const struct gda_links *links;
    struct gda_watch watch;
} gda_channel;

/* An offset in a window: this rank's part of it or the peer's, as each call says. */
typedef struct gda_place {
    gda_dev_window window;
    uint64_t offset;
} gda_place;

/* Puts between two windows. Any run of entries will do, and a kernel may write its own. */
typedef struct gda_list {
    gda_dev_window to, from;
    const gda_entry *entries;
    uint64_t count;
} gda_list;

/* The room that gda_packet_put needs at its target for `bytes` of data. */
#define GDA_PACKET_BYTES(bytes) ((bytes) ? ((uint64_t)(bytes) + 7) / 8 * 16 : 16)

/* A rank may be its own peer. */
GDA_DEVICE gda_channel gda_channel_to(const gda_dev_comm *comm, int peer, unsigned index);
GDA_DEVICE gda_place gda_at(gda_dev_window window, uint64_t offset);

/* Adds `by` to one of the channel's GDA_SIGNALS counters. */
GDA_DEVICE gda_increment gda_by(unsigned signal, uint64_t by);
/* Holds once the counter has reached `value`. */
GDA_DEVICE gda_condition gda_until(unsigned signal, uint64_t value);
/* Holds once `count` more has arrived than was consumed before, and consumes it. */
GDA_DEVICE gda_condition gda_next(unsigned signal, uint64_t count);

/* Copies from this rank to the peer. */
GDA_DEVICE gda_status gda_put(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call);
/* Copies from the peer to this rank. */
GDA_DEVICE gda_status gda_get(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call);
/* Whoever sees the signal sees every put and accumulate made before it on the channel. */
GDA_DEVICE gda_status gda_signal(gda_group group, gda_channel channel, gda_increment increment,
                                 const gda_call *call);
GDA_DEVICE gda_status gda_put_signal(gda_group group, gda_channel channel, gda_place to,
                                     gda_place from, uint64_t bytes, gda_increment increment,
                                     const gda_call *call);
/* Every entry, then one signal. If any entry is bad, none is written. */
GDA_DEVICE gda_status gda_put_list(gda_group group, gda_channel channel, gda_list list,
                                   gda_increment increment, const gda_call *call);
/* Adds once to the peer's aligned 64-bit word, in a window made with GDA_WINDOW_ACCUMULATE. */
GDA_DEVICE gda_status gda_accumulate(gda_group group, gda_channel channel, gda_place to,
                                     int64_t value, const gda_call *call);

/* Waits for a signal from the channel's peer. GDA_ERR_TIMEOUT consumes and harms nothing. */
GDA_DEVICE gda_status gda_wait(gda_group group, gda_channel channel, gda_condition condition,
                               uint64_t timeout);
/* Returns GDA_PENDING where gda_wait would wait. */
GDA_DEVICE gda_status gda_test(gda_group group, gda_channel channel, gda_condition condition);

/* The channel's earlier puts land before its later ones. */
GDA_DEVICE gda_status gda_fence(gda_group group, gda_channel channel);
/* Afterwards, the sources of the channel's puts may be reused, and its gets have landed. */
GDA_DEVICE gda_status gda_flush(gda_group group, gda_channel channel);
/* The same for one call, made on this channel. The test may return GDA_PENDING. */
GDA_DEVICE gda_status gda_request_test(gda_group group, gda_channel channel, gda_request *request);
GDA_DEVICE gda_status gda_request_wait(gda_group group, gda_channel channel, gda_request *request,
                                       uint64_t timeout);

/*
 * Meets one group of every connected rank at barrier `index` (below GDA_BARRIERS), and sees all
 * that they wrote, put and signalled before it. Its expiry is the communicator's error.
 */
GDA_DEVICE gda_status gda_barrier(gda_group group, const gda_dev_comm *comm, unsigned index);

/* The address of `bytes` at the peer's place, or NULL when they are out of range or not mapped. */
GDA_DEVICE void *gda_peer_pointer(gda_channel channel, gda_place place, uint64_t bytes);

/*
 * Sends data from anywhere to the peer's 16-byte aligned place, with the flag inside it. This is
 * the quickest way to move a few bytes, and orders nothing else. The flag must not be 0, nor one
 * that the place may still hold, and the peer must have read the place's last packet.
 */
GDA_DEVICE gda_status gda_packet_put(gda_group group, gda_channel channel, gda_place to,
                                     const void *data, uint64_t bytes, uint32_t flag);
/* Unpacks such a packet from this rank's place. Each lane writes its share of `data`. */
GDA_DEVICE gda_status gda_packet_wait(gda_group group, gda_channel channel, void *data,
                                      gda_place from, uint64_t bytes, uint32_t flag,
                                      uint64_t timeout);

#include <gdactl/device/calls.h>

#endif

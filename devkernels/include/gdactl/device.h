/*
 * Communication from inside a kernel, the same in C, CUDA and HIP.
 *
 * All threads of `group` (gda_thread, gda_warp, gda_warps or gda_block) make a call together, with
 * the same arguments. It synchronises them, and gives each the same status. A bad argument is an
 * error and writes nothing. A `timeout` is in ns, or is GDA_DEFAULT_TIMEOUT or GDA_FOREVER.
 * docs/api.md has the ordering promises.
 *
 * Define GDA_DEVICE_PATHS first, as GDA_PATH_* joined by |, to compile only those paths and
 * GDA_PATH_MAPPED. A call that needs another returns GDA_ERR_UNREACHABLE, and does nothing.
 */
#ifndef GDACTL_DEVICE_H
#define GDACTL_DEVICE_H

#include <gdactl/device/arch/arch.h>
#include <gdactl/device/handles.h>

/* One queue of calls to one peer. If it is bad, every call on it returns the error. */
typedef struct gda_channel {
    gda_status status;
    int32_t peer;
    uint32_t path, index, first_endpoint, signal_count;
    const uint64_t *owner;
    uint64_t *signals_out, *signals_in, *consumed;
    const struct gda_net_queues *net;
    struct gda_wait_control wait;
} gda_channel;

/* An offset in a window: in this rank's memory or the peer's, as each call says. */
typedef struct gda_place {
    gda_dev_window window;
    uint64_t offset;
} gda_place;

/* Several puts or gets between two windows. A kernel may write the entries itself. */
typedef struct gda_list {
    gda_dev_window to, from;
    const gda_entry *entries;
    uint64_t count;
} gda_list;

/* `count` rows of `bytes` each. A stride is the bytes from one row's start to the next one's. */
typedef struct gda_rows {
    gda_place to, from;
    uint64_t to_stride, from_stride, bytes, count;
} gda_rows;

/* A signal from one peer, on the channel with that index. */
typedef struct gda_wait_entry {
    int peer;
    unsigned channel;
    gda_condition condition;
} gda_wait_entry;

/* The room that gda_packet_put needs at its target for `bytes` of data. */
#define GDA_PACKET_BYTES(bytes) ((bytes) ? ((uint64_t)(bytes) + 7) / 8 * 16 : 16)

/* Names the threads that make a call together: the caller alone, its warp or its block. Returns a
 * group of `size` threads, in which the caller is number `rank`.
 *     gda_group gda_thread(void);
 *     gda_group gda_warp(void);
 *     gda_group gda_block(void); */
/* Makes a group of `count` warps, from the block's warp number `first`. All of the block's threads
 * call it together, and each names the range that holds its own warp. `barrier` is from 1 to 15,
 * and differs between ranges: on NVIDIA GPUs it is the hardware barrier that the group takes.
 * Returns the group, which lasts until the block's next gda_warps. If any thread's arguments are
 * bad, all get a group whose calls return GDA_ERR_INVALID and do nothing.
 *     gda_group gda_warps(unsigned first, unsigned count, unsigned barrier); */
/* Locates the caller's block in the grid. Returns its index, and the number of blocks.
 *     unsigned gda_block_index(void);
 *     unsigned gda_block_count(void); */
/* Reads the clock of the GPU or CPU that runs the caller. Returns ns since an arbitrary start.
 *     uint64_t gda_clock_ns(void); */
/* Runs a GDA_KERNEL on the CPU, and waits for it. Each of its `blocks` has `lanes` threads.
 *     gda_status gda_cpu_launch(void (*kernel)(const void *), unsigned blocks, unsigned lanes,
 *                               const void *args); */

/* Selects channel `index` to `peer`. A rank may be its own peer. `comm` is from gda_comm_handle.
 * Returns the channel. If an argument is bad, every call on that channel returns the error. */
GDA_DEVICE gda_channel gda_channel_to(const gda_dev_comm *comm, int peer, unsigned index);
/* Names a byte offset in a window, which is from gda_window_handle. Returns that place. */
GDA_DEVICE gda_place gda_at(gda_dev_window window, uint64_t offset);

/* Starts a copy from this rank to the peer. `from` is in this rank's memory, and `to` in the
 * peer's, and the two must not overlap. The source may be reused after gda_flush. The peer may read
 * the data once it sees a later gda_signal on the channel. `call` may be NULL. */
GDA_DEVICE gda_status gda_put(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call);
/* Starts a copy from the peer to this rank. `from` is in the peer's memory, and `to` in this
 * rank's. The data is there after gda_flush. `call` may be NULL. */
GDA_DEVICE gda_status gda_get(gda_group group, gda_channel channel, gda_place to, gda_place from,
                              uint64_t bytes, const gda_call *call);
/* Signals the peer, alone or after putting data. Both calls add `increment`, from gda_by, to one of
 * its counters. A peer that sees the signal in gda_wait also sees every put and accumulate made
 * before it on the channel. `call` may be NULL. */
GDA_DEVICE gda_status gda_signal(gda_group group, gda_channel channel, gda_increment increment,
                                 const gda_call *call);
GDA_DEVICE gda_status gda_put_signal(gda_group group, gda_channel channel, gda_place to,
                                     gda_place from, uint64_t bytes, gda_increment increment,
                                     const gda_call *call);
/* Puts every entry of `list`, and then signals once. If any entry is bad, none is written. See
 * gda_put and gda_signal. */
GDA_DEVICE gda_status gda_put_list(gda_group group, gda_channel channel, gda_list list,
                                   gda_increment increment, const gda_call *call);
/* Gets every entry of `list`, whose `from` is the peer's window. If any entry is bad, none is
 * written. See gda_get. */
GDA_DEVICE gda_status gda_get_list(gda_group group, gda_channel channel, gda_list list,
                                   const gda_call *call);
/* Puts evenly spaced rows, such as a tile of a matrix. The rows must not overlap at the target. If
 * any row is bad, none is written. See gda_put. */
GDA_DEVICE gda_status gda_put_strided(gda_group group, gda_channel channel, gda_rows rows,
                                      const gda_call *call);
/* Atomically adds `value` to a 64-bit word of the peer. The word must be aligned, and in a window
 * made with GDA_WINDOW_ACCUMULATE. Only accumulates may write it meanwhile. `call` may be NULL. */
GDA_DEVICE gda_status gda_accumulate(gda_group group, gda_channel channel, gda_place to,
                                     int64_t value, const gda_call *call);

/* Waits or tests for a signal from the channel's peer. `condition` is from gda_until or gda_next.
 * Returns GDA_OK if it holds, else GDA_ERR_TIMEOUT from the wait, GDA_PENDING from the test, or
 * another error. A timeout consumes nothing, and the communicator stays usable. */
GDA_DEVICE gda_status gda_wait(gda_group group, gda_channel channel, gda_condition condition,
                               uint64_t timeout);
GDA_DEVICE gda_status gda_test(gda_group group, gda_channel channel, gda_condition condition);
/* Waits until one of `count` conditions holds, and consumes only that one. Of several that hold it
 * takes the first. Each thread gets its index in `*which`. `count` is not 0. It fails as a gda_wait
 * for any of the entries would. */
GDA_DEVICE gda_status gda_wait_any(gda_group group, const gda_dev_comm *comm,
                                   const gda_wait_entry *entries, unsigned count, unsigned *which,
                                   uint64_t timeout);

/* Orders the puts on a channel: the peer gets the earlier ones before any later one. */
GDA_DEVICE gda_status gda_fence(gda_group group, gda_channel channel);
/* Waits until a channel's puts and gets are complete. The puts' sources may then be reused, and the
 * gets' data has arrived. The peer still needs a gda_signal before it reads a put. */
GDA_DEVICE gda_status gda_flush(gda_group group, gda_channel channel);
/* Tests or waits for the completion of one call, as gda_flush does for all. That call was made on
 * this channel by the same group, with `request` in its gda_call. Returns GDA_OK if it is complete,
 * else GDA_PENDING from the test, GDA_ERR_TIMEOUT from the wait, or another error. */
GDA_DEVICE gda_status gda_request_test(gda_group group, gda_channel channel, gda_request *request);
GDA_DEVICE gda_status gda_request_wait(gda_group group, gda_channel channel, gda_request *request,
                                       uint64_t timeout);

/* Waits for one group of every connected rank. `index` is below GDA_BARRIERS, and picks one of
 * several independent barriers. Afterwards the caller sees all that those groups wrote, put and
 * signalled before it. A timeout fails the communicator. */
GDA_DEVICE gda_status gda_barrier(gda_group group, const gda_dev_comm *comm, unsigned index);

/* Gives a pointer for loads and stores in the peer's window. Returns the address of `place`, or
 * NULL if `bytes` there are out of range or the peer's memory is not mapped. */
GDA_DEVICE void *gda_peer_pointer(gda_channel channel, gda_place place, uint64_t bytes);

/* Sends a few bytes with the lowest latency, like NCCL's LL protocol. `flag` travels inside the
 * data, so gda_packet_wait needs no signal, but no other call is ordered by it. `data` need not be
 * in a window. `to` is aligned to 16 bytes and has room for GDA_PACKET_BYTES(bytes). `flag` must
 * not be 0, nor one that `to` may still hold, and the peer must have read the last packet there. */
GDA_DEVICE gda_status gda_packet_put(gda_group group, gda_channel channel, gda_place to,
                                     const void *data, uint64_t bytes, uint32_t flag);
/* Waits for a packet from gda_packet_put, and unpacks it. `from` is in this rank's memory, and
 * `bytes` and `flag` are the sender's. Each thread of the group writes its share of `data`. */
GDA_DEVICE gda_status gda_packet_wait(gda_group group, gda_channel channel, void *data,
                                      gda_place from, uint64_t bytes, uint32_t flag,
                                      uint64_t timeout);

#include <gdactl/device/rma/calls.h>
#include <gdactl/device/rma/lists.h>

#endif

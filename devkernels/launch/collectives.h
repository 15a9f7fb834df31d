/* The arguments of the collectives' kernels, and the layout of their staging. */
#pragma once

#include "devkernels/launch/kernels.h"
#include "devkernels/launch/trace.h"

/* Half of what an SM is known to hold, so that two communicators can run at once. */
#define GDA_COLLECTIVE_LANES (GDA_GPU_LANES / 2)

/* A block alternates between two sets of packet buffers, each set with one for every member. It
 * receives at most GDA_PACKET_ITEMS packets in a call. */
#define GDA_PACKET_BUFFER(members, block, set, member)                                             \
    ((2U * (block) + (set)) * (members) + (member))
#define GDA_PACKET_ITEMS 768U
#define GDA_HEADER_PACKETS 5U
#define GDA_RECIPROCAL_BITS 20

/* Flags repeat after twice this many calls, so packets are cleared whenever this many have run. */
#define GDA_CLEAR_PERIOD (UINT64_C(1) << 30)

/* What ranks must agree on. A count that does not fit is compared in full besides. */
#define GDA_SIGNATURE_MAX_COUNT ((UINT64_C(1) << 33) - 1)
#define GDA_SIGNATURE(func, type, op, root, count)                                                 \
    ((uint64_t)(func) | (uint64_t)(type) << 4 | (uint64_t)(op) << 8 | (uint64_t)(root) << 11 |     \
     ((count) < GDA_SIGNATURE_MAX_COUNT ? (count) : GDA_SIGNATURE_MAX_COUNT) << 31)

/* The words in host memory that gda_comm_activity reads. Each of the last calls has two: its
 * number, then GDA_BUSY, then its func; and its label. */
#define GDA_ACTIVITY_CALL_AT(number) (2 * ((unsigned)(number) % GDA_RECENT_CALLS))
enum {
    GDA_ACTIVITY_TRANSFER = 2 * GDA_RECENT_CALLS, /* the func of a running send or receive */
    GDA_ACTIVITY_WAITS, /* by member: whether a short collective is held up by it */
};

enum gda_busy {
    GDA_IDLE = 0,
    GDA_BUSY = 128,
};

/* What every collective has. */
struct gda_common {
    uint64_t signature;
    const char *send;
    char *recv;
    uint64_t *activity, *trace; /* the second is NULL unless calls are traced */
    uint64_t label;
    uint32_t buffers_at; /* where the packet buffers start in the control words */
    uint32_t buffer_words;
    uint8_t func, type, op;
    bool reports_end;   /* long enough to report its end to the host at no cost */
    bool skips_release; /* peers use only its windows on the GPU, which earlier kernels released */
    gda_dev_comm comm;
    uint64_t scalar; /* of a pre-multiplied sum, unless scalar_at points to it */
    const void *scalar_at;
};

/* Consecutive members. */
struct gda_member_range {
    uint16_t first, count;
};

struct gda_one_shot_call {
    uint32_t bytes;                    /* from one rank to another */
    uint32_t send_stride, recv_stride; /* between ranks' slices, or 0 */
    uint32_t lead, width;              /* a buffer's packets before the data, and in all */
    uint32_t reciprocal;               /* of width */
    struct gda_member_range destinations, sources; /* of this rank's data */
    bool reduces;
    struct gda_common common;
};

/* Where a member finds one of this rank's buffers: at views[member] + offset. Without views it is
 * just `offset`, which is 0 for a buffer that must be staged. */
struct gda_peer_pointers {
    const uint64_t *views;
    uint64_t offset;
    uint64_t serial; /* unless it is 0, the views hold only while views[-1] equals it */
};

/* A rank as this one sees it. */
struct gda_route {
    int32_t team;
    int32_t member;  /* in this rank's team, or -1 */
    int32_t reducer; /* the member of this rank's team that reduces and receives its slice */
    int32_t slot;    /* where, if it is of another team */
};

/* A rank of another team, and the slot that its team or this one keeps for a slice's result. */
struct gda_peer_slot {
    int32_t rank, slot;
};

/* One rank's part of an all-to-all-v, as its receiver works it out. In bytes. */
struct gda_part_range {
    uint64_t bytes, offset;
    uint64_t max_bytes; /* that the rank sends to anyone */
};

/*
 * Each block has staging of its own. In the control words, for the team:
 *
 *   result | input[rank] | part range[rank]
 *
 * and in the net window, as slots (a header, then a chunk) for other teams:
 *
 *   result | partial[team] | result[slot] | outgoing[slot] | from[rank] | to[rank]
 */
#define GDA_SLOT_HEAD 64U
#define GDA_NET_BLOCKS 16U
#define GDA_STRIPE_BYTES 32768U

struct gda_staging {
    uint64_t intra_at, intra_bytes, inter_bytes; /* the last two are one block's */
    uint32_t chunk, all_to_all_chunk;            /* the second is an all-to-all's, and no larger */
    int32_t team, teams, slots, remote_owner_count;
    const struct gda_route *routes;            /* by rank */
    const struct gda_peer_slot *remote_owners; /* whose slices this rank reduces for its team */
    const struct gda_peer_slot *rail_peers;    /* by team: who reduces this rank's slice there */
    gda_dev_window net_window;
};

struct gda_varying {
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts, *recv_offsets;
    uint64_t send_capacity, recv_capacity;
    bool learns, packs;
};

struct gda_large_call {
    struct gda_common common;
    int32_t broadcast_root, reduce_root; /* or -1 */
    uint64_t count;
    uint64_t slice, total; /* in bytes; the last slices may be short, or empty */
    uint64_t chunk;        /* of each slice, in one step through the staging */
    struct gda_peer_pointers send, recv;
    struct gda_staging staging;
    struct gda_varying varying;
};

#define GDA_LAUNCH_TRANSFERS 64
#define GDA_SMEM_WORK_QUEUES 32U

/* A work queue is a call's transfers through one pipe, in order. A list starts with the first
 * transfer of every queue. */
struct gda_listed {
    void *data;
    uint64_t count;
    uint64_t zero_copy; /* a send's data as its receiver has mapped it, or 0 */
    int32_t peer;
    uint16_t next; /* in the queue, or 0 */
    uint8_t type;
    bool receive;
};

struct gda_work_queue {
    struct gda_pipe pipe;
    uint16_t next;
    bool live, due; /* a transfer is open, and a piece of it moves in this pass */
};

/* A longer list is first written to `list`, by launches that do nothing else. */
struct gda_send_recv_call {
    gda_dev_pipes pipes;
    gda_transfer_options options;
    uint64_t *activity;
    struct gda_listed *list;         /* or NULL */
    struct gda_work_queue *overflow; /* for each block, where its shared memory is too small */
    uint32_t listed, count, queues;
    /* Each queue is one transfer within the team, of one small piece for each block. */
    bool eager;
    uint32_t sends; /* which then come first */
    struct gda_listed transfers[GDA_LAUNCH_TRANSFERS];
};

/* A collective call that has been checked and planned. */
struct gda_launch {
    unsigned kernel, blocks, lanes;
    union {
        struct gda_one_shot_call small;
        struct gda_large_call large;
        struct gda_send_recv_call transfers;
    } args;
};

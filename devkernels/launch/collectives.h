/* The arguments of the collectives' kernels, and the layout of their staging. */
#pragma once

#include "devkernels/launch/kernels.h"
#include "devkernels/launch/schedule.h"
#include "devkernels/launch/trace.h"

/* A block alternates between two sets of packet buffers, each set with one for every member. In
 * a one-shot it receives at most GDA_PACKET_ITEMS packets. */
#define GDA_PACKET_BUFFER(members, block, set, member)                                             \
    ((2U * (block) + (set)) * (members) + (member))
#define GDA_PACKET_ITEMS 768U
#define GDA_HEADER_PACKETS 5U
#define GDA_RECIPROCAL_BITS 20

/* A block's counters have a line each, in front of the packet buffers. */
#define GDA_COUNTERS_AT(buffers_at, block) ((buffers_at) - GDA_LINE * ((block) + 1))
#define GDA_FIFO_TURNS_AT(buffers_at, block) (GDA_COUNTERS_AT(buffers_at, block) + 2)
#define GDA_PAIR_TURNS_AT(buffers_at, block) (GDA_COUNTERS_AT(buffers_at, block) + 3)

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
    GDA_ACTIVITY_EXPERTS, /* the first such word of the last call in experts/, which count apart */
    GDA_ACTIVITY_WAITS,   /* by member: whether a short collective is held up by it */
};

enum gda_busy {
    GDA_IDLE = 0,
    GDA_BUSY = 128,
};

/* See primitives/budget.h. */
#define GDA_BUDGET_GROUP 32U

struct gda_budget {
    uint64_t *words;
    uint16_t blocks;   /* or 0, where all the process's communicators fit */
    uint16_t unshared; /* what one launch from each of its ranks takes, with no halving */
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
    bool skips_release; /* what peers map of it is on the GPU, and earlier kernels released that */
    gda_dev_comm comm;
    uint64_t scalar; /* of a pre-multiplied sum, unless scalar_at points to it */
    const void *scalar_at;
    struct gda_budget budget;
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

/* A lane of a two-shot by packets sends this many in a trip, at most. */
#define GDA_LANE_PACKETS 4U

/* How a call that makes one or two trips cuts its buffers, and whom this rank sends to. */
struct gda_trips {
    uint32_t bytes, total;                         /* of a slice, and of all together */
    uint32_t send_stride, recv_stride;             /* between slices, or 0 */
    struct gda_member_range destinations, sources; /* of the first trip */
    bool two_trips, reduces;
};

struct gda_packets_call {
    struct gda_trips trips;
    uint32_t lead, units;              /* a buffer's packets before the data, and in each trip */
    uint32_t width_bits;               /* log2 of the lanes for each member */
    uint32_t unit_bits;                /* log2 of `units`, rounded up */
    uint32_t parts;                    /* the lanes that work out each result, if there are any */
    struct gda_member_range receivers; /* of the second trip */
    bool aligned;                      /* both buffers are whole words */
    struct gda_common common;
};

/* Where a member finds one of this rank's buffers: at views[member] + offset. Without views it is
 * just `offset`, which is 0 for a buffer that must be staged. */
struct gda_peer_pointers {
    const uint64_t *views;
    uint64_t offset;
    uint64_t serial; /* unless it is 0, the views hold only while views[-1] equals it */
};

/* One rank's part of an all-to-all-v, as its receiver works it out. In bytes. */
struct gda_part_range {
    uint64_t bytes, offset;
    uint64_t max_bytes; /* that the rank sends to anyone */
};

/*
 * Each block has staging of its own. In the control words, with one team and with several:
 *
 *   slot[GDA_PIPELINE_SLOTS], each with inputs[member] and results[member] | part range[rank]
 *   2 halves, each with inputs[rail], or an all-to-all's inputs[slot][member] | part range[rank]
 */
#define GDA_PIPELINE_SLOTS 4U

struct gda_staging {
    uint64_t intra_at, intra_bytes; /* the second is one block's */
    uint32_t slot_bytes;            /* of a pipeline */
};

/* A short two-shot's most members, and the most vectors that a lane of it copies in a stage. */
#define GDA_SHORT_MEMBERS 8
#define GDA_SHORT_COPY_LOADS 16U

struct gda_short_call {
    struct gda_trips trips;
    uint32_t share, chunk; /* a block's part of a slice, and the room for it in a slot */
    uint32_t width_bits;   /* log2 of the lanes for each member */
    float factor;          /* of a sum */
    bool receives, reads_results;
    bool aligned; /* both buffers start on vectors */
    /* A sum takes only aligned operands. */
    bool stages_own_input, stages_own_output;
    uint64_t count;
    struct gda_peer_pointers send, recv;
    struct gda_staging staging;
    struct gda_common common;
};

struct gda_varying {
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts, *recv_offsets;
    uint64_t send_capacity, recv_capacity;
    bool learns, packs;
};

/* One of `parts` equal shares that cover `bytes`. They start on cache lines, so that no two blocks
 * or ranks write the same one. */
#define GDA_SHARE_OF(bytes, parts) ((((bytes) + (parts) - 1) / (parts) + 127) / 128 * 128)

/* The members that own a slice in a two-shot: all, or all but one. */
struct gda_owners {
    uint64_t slice; /* how far apart those lie */
    int32_t except; /* or -1 */
};

struct gda_large_call {
    struct gda_common common;
    int32_t broadcast_root, reduce_root; /* or -1 */
    uint64_t count;
    /* In bytes. `slice` is the whole buffer unless the collective itself has slices. */
    uint64_t slice, total;
    uint64_t chunk; /* of each slice, in one step through the staging */
    /* In one team: */
    uint64_t share; /* of `slice`, for each block */
    uint32_t chunks;
    /* In a slot. A stride is 0 where only one member writes. */
    uint32_t results_at, input_stride, result_stride;
    bool reads_results;
    bool returns_results; /* an all-reduce's, in the slots that their inputs came in */
    struct gda_owners owners, staged_owners;

    struct gda_peer_pointers send, recv;
    struct gda_staging staging;
    struct gda_varying varying;
};

/*
 * Between teams, the net window holds:
 *
 *   for each block      signatures[set][neighbour]
 *   then for each       small slot[2] | slot[]
 *   then for each       an all-to-all's slots, each with from[other team] | to[other team]
 *
 * A slot of the first kind is a rail buffer, and then each level's inboxes.
 */
#define GDA_NET_BLOCKS 16U
#define GDA_SIGNATURE_SETS 4U
#define GDA_SIGNATURE_BYTES 32U
#define GDA_PAIR_SLOTS 4U
#define GDA_CELL_HEAD 32U

/* A rank's team, its place there and the team's size. */
struct gda_seat {
    uint32_t team;
    uint16_t member, members;
};

struct gda_inter_call {
    union {
        struct gda_common common;
        struct gda_large_call large;
    };
    struct gda_schedule schedule;
    gda_dev_window window;
    const int32_t *neighbours;   /* the ranks of each level's group */
    const int32_t *slice_owners; /* by pass, piece and rail: a rank, or -1 */
    uint64_t block_bytes, signature_set_bytes;
    uint64_t output; /* its GDA_ADDRESS, if the schedule uses outputs and it has one; or 0 */
    /* For an all-to-all: */
    const int32_t *rail_peers;    /* by team: the rank with this one's place, or -1 */
    const struct gda_seat *seats; /* by rank */
    struct gda_seat seat;
    uint64_t pairs_at;
    uint32_t pair_bytes, teams;
};

#define GDA_LAUNCH_TRANSFERS 64
#define GDA_SMEM_WORK_QUEUES 32U

#define GDA_ROOM_SLOTS 4U
#define GDA_REMOTE UINT8_MAX /* in place of a member */

/* Where a long transfer between teams may have its pieces: see primitives/grant.h. */
struct gda_room {
    uint64_t address;  /* GDA_ADDRESS */
    uint32_t bytes;    /* that may be under way, or 0 */
    uint32_t in_place; /* it is the transfer's own data, and no staging */
};

/* A work queue is a call's transfers through one pipe, in order. A list starts with the first
 * transfer of every queue. */
struct gda_listed {
    void *data;
    uint64_t count;
    union {
        struct gda_peer_pointers zero_copy; /* a send's data as its receiver has mapped it */
        struct gda_room room;               /* for the first block, if the peer is GDA_REMOTE */
    };
    int32_t peer;
    uint16_t next;  /* in the queue, or 0 */
    uint8_t member; /* the peer, for `zero_copy` */
    uint8_t type : 7;
    bool receive : 1;
};

struct gda_work_queue {
    struct gda_pipe pipe;
    struct gda_room own, granted;
    uint16_t next;
    bool in_rooms;
    bool live, due; /* a transfer is open, and a piece of it moves in this pass */
};

/* A longer list is first written to `list`, by launches that do nothing else. */
struct gda_send_recv_call {
    gda_dev_pipes pipes;
    gda_transfer_options options;
    uint64_t *activity;
    struct gda_listed *list; /* or NULL */
    struct gda_work_queue
        *overflow; /* where shared memory is too small: by block, and then as many for a leader */
    struct gda_budget budget;
    uint32_t listed, count, queues;
    uint32_t room_bytes; /* the staging of one block's long transfers */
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
        struct gda_packets_call packets;
        struct gda_short_call short_call;
        struct gda_large_call large;
        struct gda_inter_call inter;
        struct gda_send_recv_call transfers;
    } args;
};

/* The arguments of the collectives' kernels, and the layout of their staging. */
#ifndef DEVKERNELS_LAUNCH_COLLECTIVES_H
#define DEVKERNELS_LAUNCH_COLLECTIVES_H

#include <gdactl/device/transfer.h>

#include "devkernels/launch/kernels.h"

/* Half of what a processor is known to hold, so that two communicators can run at once. */
#define GDA_COLLECTIVE_LANES (GDA_GPU_LANES / 2)

/* A block alternates between two sets of mailboxes for packets, each set with one for every member.
 * It takes in at most GDA_PACKET_ITEMS packets in a round. */
#define GDA_MAILBOX(members, block, set, member) ((2U * (block) + (set)) * (members) + (member))
#define GDA_PACKET_ITEMS 768U
#define GDA_HEADER_PACKETS 5U
#define GDA_RECIPROCAL_BITS 20

/* Flags repeat after twice this many calls, so packets are wiped whenever this many have run. */
#define GDA_WIPE_PERIOD (UINT64_C(1) << 30)

/* What ranks must agree on. A count that does not fit is compared in full besides. */
#define GDA_SIGNED_COUNT ((UINT64_C(1) << 33) - 1)
#define GDA_SIGNATURE(site, type, op, root, count)                                                 \
    ((uint64_t)(site) | (uint64_t)(type) << 4 | (uint64_t)(op) << 8 | (uint64_t)(root) << 11 |     \
     ((count) < GDA_SIGNED_COUNT ? (count) : GDA_SIGNED_COUNT) << 31)

/* The words in host memory that gda_comm_activity reads. */
enum {
    GDA_ACTIVITY_CALL,     /* the collectives started, then GDA_BUSY, then the last one's site */
    GDA_ACTIVITY_TRANSFER, /* the site of a running send or receive */
    GDA_ACTIVITY_WAITS,    /* by member: whether a short collective is held up by it */
    GDA_BUSY = 128,
};

/* What every collective has. The packets kernel reads nothing else, and is quicker for it. */
struct gda_common {
    uint64_t signature;
    const char *send;
    char *recv;
    uint64_t *activity;
    uint32_t boxes, box_words; /* where the mailboxes start in the control words, and their size */
    uint8_t site, type, op;
    bool lengthy; /* long enough to report its end to the host at no cost */
    bool at_rest; /* peers use only its windows on the GPU, as earlier kernels left them */
    gda_dev_comm comm;
    uint64_t scalar; /* of a pre-multiplied sum, unless scalar_at points to it */
    const void *scalar_at;
};

/* Some members in a row. */
struct gda_run {
    uint16_t first, count;
};

struct gda_small_call {
    uint32_t bytes;                    /* from one rank to another */
    uint32_t send_stride, recv_stride; /* between ranks' slices, or 0 */
    uint32_t lead, width;              /* a mailbox's packets before the data, and in all */
    uint32_t reciprocal;               /* of width */
    struct gda_run takers, givers;     /* of the data that this rank sends and receives */
    bool folds;
    struct gda_common common;
};

/* Where a member finds one of this rank's buffers: at views[member] + offset. Without views it is
 * just `offset`, which is 0 for a buffer that must be staged. */
struct gda_exposure {
    const uint64_t *views;
    uint64_t offset;
};

/* A rank as this one sees it. */
struct gda_route {
    int32_t team;
    int32_t member; /* in this rank's team, or -1 */
    int32_t holder; /* the member of this rank's team that reduces and receives its slice */
    int32_t slot;   /* where, if it is of another team */
};

/* A rank of another team, and the slot that its team or this one keeps for a slice's result. */
struct gda_partner {
    int32_t rank, slot;
};

/* One rank's part of an all-to-all-v, as its receiver works it out. In bytes. */
struct gda_arrival {
    uint64_t bytes, offset;
    uint64_t most; /* that the rank sends to anyone */
};

/*
 * Each block has staging of its own. In the control words, for the team:
 *
 *   result | input[rank] | arrival[rank]
 *
 * and in the `far` window, as letters (a head, then a chunk) between teams:
 *
 *   result | partial[team] | result[slot] | outgoing[slot] | from[rank] | to[rank]
 */
#define GDA_LETTER_HEAD 64U
#define GDA_FAR_BLOCKS 16U
#define GDA_STRIPE_BYTES 32768U

struct gda_staging {
    uint64_t near_at, near_bytes, far_bytes; /* the last two are one block's */
    uint32_t chunk, exchange_chunk;          /* the second is an all-to-all's, and no larger */
    int32_t team, teams, slots, ward_count;
    const struct gda_route *routes;     /* by rank */
    const struct gda_partner *wards;    /* whose slices this rank holds for its team */
    const struct gda_partner *deputies; /* by team: who holds this rank's slice there */
    gda_dev_window far;
};

struct gda_varying {
    const uint64_t *send_counts, *send_offsets;
    uint64_t *recv_counts, *recv_offsets;
    uint64_t send_capacity, recv_capacity;
    bool learns, packs;
};

struct gda_large_call {
    struct gda_common common;
    int32_t only_from, only_to; /* the root of a broadcast and of a reduce, or -1 */
    uint64_t count;
    uint64_t slice, total; /* in bytes; the last slices may be short, or empty */
    uint64_t chunk;        /* of each slice, in one step through the staging */
    struct gda_exposure send, recv;
    struct gda_staging staging;
    struct gda_varying varying;
};

#define GDA_LAUNCH_TRANSFERS 64
#define GDA_DESK_STRANDS 32U

/* A strand is a call's transfers through one pipe, in order. A list starts with the first
 * transfer of every strand. */
struct gda_listed {
    void *data;
    uint64_t count;
    uint64_t lent; /* a send's data as its receiver has mapped it, or 0 */
    int32_t peer;
    uint16_t next; /* in the strand, or 0 */
    uint8_t type;
    bool receive;
};

struct gda_strand {
    struct gda_pipe pipe;
    uint16_t next;
    bool live, due; /* a transfer is open, and a piece of it moves in this turn */
};

/* A longer list is first written to `list`, by launches that do nothing else. */
struct gda_transfers_call {
    gda_dev_pipes pipes;
    gda_transfer_options options;
    uint64_t *activity;
    struct gda_listed *list;  /* or NULL */
    struct gda_strand *spare; /* for each block, where the strands are too many for its desk */
    uint32_t listed, count, strands;
    /* Each strand is one transfer within the team, of one small piece for each block. */
    bool brief;
    uint32_t sends; /* which then come first */
    struct gda_listed transfers[GDA_LAUNCH_TRANSFERS];
};

/* A collective call that has been checked and planned. */
struct gda_launch {
    unsigned kernel, blocks, lanes;
    union {
        struct gda_small_call small;
        struct gda_large_call large;
        struct gda_transfers_call transfers;
    } args;
};

#endif

/* The handles that kernels take by value. Their fields are private, and change with GDA_LAYOUT. */
#pragma once

#include <gdactl/device/fault.h>
#include <gdactl/types.h>

#define GDA_LAYOUT 3U

/* A team is the ranks that map each other's memory, numbered from 0 in rank order. */
struct gda_member {
    uint64_t *control;
    int32_t rank;
};

/* Of a rank on another rail, `index` is the number of this rank's place in its team, as in
 * pipe_forward.h, and `member` is one more than its own place. */
struct gda_peer {
    /* A member's control words, or where another peer's signals arrive. NULL if not connected. */
    uint64_t *words;
    uint32_t index; /* among the connected ranks */
    uint16_t path, member;
};

/* A rank's part of a window. Where this rank has not mapped it, `base` has only its alignment. */
struct gda_extent {
    char *base;
    uint64_t bytes;
};

/* Values of a hook's `receive`. */
enum {
    GDA_SEND_ONLY,
    GDA_SEND_AND_RECEIVE,
};

/* Lets a CPU that posts or waits run the engine. Returns whether there was anything to do. */
struct gda_progress_hook {
    bool (*run)(struct gda_progress_hook *hook, bool receive);
};

/* Words that follow the host's copy of the abort flag. */
#define GDA_GAVE_UP_WORD 4U /* also after the kernels' copy: see gda_broadcast_fault */
#define GDA_GONE_WORD 5U    /* 0, or where there is a bit for each rank that has gone */
#define GDA_AWAKE_WORD 6U   /* see gda_timed_out */
#define GDA_HOLD_WORD 15U   /* while it is set, a kernel that has failed does not end */

/* The bits of the awake word that count its updates, and are never all zero after the first. */
#define GDA_TICK_BITS 0xfeU

/* Everything that can end a wait early. */
struct gda_wait_control {
    /* The communicator's fault, or 0. It lies in the communicator's memory, so kernels read it
     * cheaply. On a GPU the next word holds the time at which they last read the host's copy. */
    uint64_t *abort_flag;
    uint64_t *host_abort_flag; /* the copy in host memory, where hosts write aborts */
    uint64_t timeout;
    struct gda_progress_hook *hook; /* or NULL */
    uint32_t awaited;               /* one more than the rank that is waited for, or 0 */
};

/* What late waits leave for `gdactl status`, in words from each of the two abort flags. */
enum {
    GDA_WAITED_UNTIL_AT = 2, /* the time up to which the next word counts */
    GDA_WAITED_AT,           /* the ns in which any of the rank's waits was late */
    GDA_LATE_WAITS_AT = 16,  /* on the host only: a GDA_LATE_WAIT, by peer modulo the next */
    GDA_LATE_WAITS = 64,
};
#define GDA_LATE_WAIT(awaited, microseconds) ((uint64_t)(microseconds) << 21 | (awaited))
#define GDA_LATE_WAIT_PEER(word) ((int)((word) & 0x1fffff) - 1)
#define GDA_LATE_WAIT_NS(word) (((word) >> 21) * 1000)

/* See trigger_ring.h. An endpoint is one channel to one peer: peer index * channels + channel. */
struct gda_ring {
    uint64_t *slots, *tail; /* in host memory */
    uint64_t *finished;     /* in host memory, by endpoint: where its last flush ended */
    uint64_t *head;         /* in the producers' memory; the next line has their copy of the tail */
    unsigned order;         /* log2 of the slots */
};

/* See direct.h. */
struct gda_direct {
    struct gda_sq *queues;   /* by endpoint */
    const uint64_t *windows; /* by number: the address of its keys */
    bool needs_flush;        /* this GPU may miss a NIC's writes until that NIC has read it */
};

/* How a kernel reaches what is not mapped. */
struct gda_net_queues {
    struct gda_ring ring;
    struct gda_direct direct;
    int32_t rank;
};

typedef struct gda_dev_comm {
    uint32_t layout;
    int32_t rank, size; /* public */
    uint32_t channels;  /* public */
    int32_t member, members;
    int32_t connected; /* ranks, this one included */
    uint32_t independent;
    uint64_t *control;
    const struct gda_member *team; /* by member, and then again with each one's host abort flag */
    const struct gda_peer *peers;  /* by rank */
    const struct gda_net_queues *net;
    struct gda_wait_control wait;
} gda_dev_comm;

/* Who carries out all accumulates into a window. Atomics of two domains are not atomic together. */
enum gda_atomic_domain {
    GDA_ATOMICS_NONE,
    GDA_ATOMICS_PROCESSORS, /* those of the team, and on host memory the engine's too */
    GDA_ATOMICS_ENGINE,
    GDA_ATOMICS_NIC,           /* which every channel reaches */
    GDA_ATOMICS_FIRST_CHANNEL, /* the first of several NICs */
};

#define GDA_MAX_WINDOWS 32768U

typedef struct gda_dev_window {
    uint32_t layout;
    uint16_t number;
    uint8_t atomics;
    uint8_t mapped;                   /* each team has mapped all its members' parts */
    char *base;                       /* public */
    uint64_t bytes;                   /* public */
    const uint64_t *owner;            /* its communicator's control words */
    const struct gda_extent *extents; /* by rank */
} gda_dev_window;

/*
 * Every member has the same control words, counted here in words. Each area starts on a cache line
 * of its own. The first GDA_BARRIERS barrier slots are the users', the rest the collectives'.
 *
 *   abort flag, poll time, time waited | epoch[slot] | progress[slot][member] |
 *   signals[member][channel] | consumed[endpoint] | collectives' scratch
 */
#define GDA_LINE 16U
#define GDA_SLOTS (2U * GDA_BARRIERS)
#define GDA_EPOCH_AT(slot) (GDA_LINE + (slot))
#define GDA_PROGRESS_AT(members, slot, member)                                                     \
    (GDA_EPOCH_AT(GDA_SLOTS) + (slot) * (((members) + GDA_LINE - 1) & ~(GDA_LINE - 1)) + (member))
/* Signals past the users' are the collectives'. Outside the team, each barrier has one too. */
#define GDA_ALL_SIGNALS 64U
#define GDA_NET_SIGNALS (GDA_ALL_SIGNALS + GDA_BARRIERS)
#define GDA_SIGNALS_AT(members, channels, member, channel)                                         \
    (GDA_PROGRESS_AT(members, GDA_SLOTS, 0) + ((member) * (channels) + (channel)) * GDA_ALL_SIGNALS)
#define GDA_CONSUMED_AT(members, channels, endpoint)                                               \
    (GDA_SIGNALS_AT(members, channels, members, 0) + (size_t)(endpoint) * GDA_ALL_SIGNALS)

/* A fault is one word, so that it is never seen half written. Zero means none. */
#define GDA_MAX_RANKS (1 << 20)
#define GDA_FAULT(status, func, mismatch, reporter, peer)                                          \
    ((uint64_t)(status) | (uint64_t)(func) << 8 | (uint64_t)(mismatch) << 16 |                     \
     (uint64_t)(reporter) << 24 | (uint64_t)(peer) << 44)
#define GDA_FAULT_STATUS(fault) ((gda_status)((fault) & 0xff))
#define GDA_FAULT_FUNC(fault) ((unsigned)((fault) >> 8 & 0xff))
#define GDA_FAULT_MISMATCH(fault) ((unsigned)((fault) >> 16 & 0xff))
#define GDA_FAULT_REPORTER(fault) ((int)((fault) >> 24 & (GDA_MAX_RANKS - 1)))
#define GDA_FAULT_PEER(fault) ((int)((fault) >> 44))

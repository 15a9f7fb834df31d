/* The handles that kernels take by value. Their fields are private, and change with GDA_LAYOUT. */
#ifndef GDACTL_DEVICE_HANDLES_H
#define GDACTL_DEVICE_HANDLES_H

#include <gdactl/device/fault.h>
#include <gdactl/types.h>

#define GDA_LAYOUT 2U

/* A team is the ranks that map each other's memory, numbered from 0 in rank order. */
struct gda_member {
    uint64_t *control;
    int32_t rank;
};

struct gda_peer {
    /* A member's control words, or where another peer's signals arrive. NULL if not connected. */
    uint64_t *words;
    uint32_t link; /* its place among the connected ranks */
    uint16_t path, member;
};

/* A rank's part of a window. Where this rank has not mapped it, `base` has only its alignment. */
struct gda_extent {
    char *base;
    uint64_t bytes;
};

/* Lets a CPU that posts or waits drive the engine. Returns whether there was anything to do. */
struct gda_hook {
    bool (*drive)(struct gda_hook *hook, bool receive);
};

/* Everything that can end a wait early. */
struct gda_watch {
    /* In the communicator's memory: cheap to read, and written by kernels. On a GPU, the time of
     * their last glance at the alarm follows it. */
    uint64_t *fault;
    uint64_t *alarm; /* the same word in host memory, where hosts read it and write aborts */
    uint64_t timeout;
    struct gda_hook *hook; /* or NULL */
};

/* See ring.h. A track is one channel to one peer, numbered link * channels + channel. */
struct gda_ring {
    uint64_t *slots, *tail; /* in host memory */
    uint64_t *finished;     /* in host memory, by track: where its last finished flush ended */
    uint64_t *head;         /* in the producers' memory; their copy of the tail is a line on */
    unsigned order;         /* log2 of the slots */
};

/* See direct.h. */
struct gda_direct {
    struct gda_sq *queues;   /* by track */
    const uint64_t *windows; /* by number: the address of its keys */
    bool flushes;            /* this GPU must be read by a NIC before it shows that NIC's writes */
};

/* How a kernel reaches what is not mapped. */
struct gda_links {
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
    uint64_t *control;
    const struct gda_member *team; /* by member, and then again with each one's alarm */
    const struct gda_peer *peers;  /* by rank */
    const struct gda_links *links;
    struct gda_watch watch;
} gda_dev_comm;

/* Who carries out all accumulates into a window, since no two of these are atomic together. */
enum gda_agent {
    GDA_AGENT_NONE,
    GDA_AGENT_PROCESSORS, /* those of the team, and on host memory the engine's too */
    GDA_AGENT_ENGINE,
    GDA_AGENT_NIC,           /* which every channel reaches */
    GDA_AGENT_FIRST_CHANNEL, /* the first of several NICs */
};

#define GDA_MAX_WINDOWS 32768U

typedef struct gda_dev_window {
    uint32_t layout;
    uint16_t number;
    uint8_t agent;
    uint8_t mapped;                   /* each team has mapped all its members' parts */
    char *base;                       /* public */
    uint64_t bytes;                   /* public */
    const uint64_t *owner;            /* its communicator's control words */
    const struct gda_extent *extents; /* by rank */
} gda_dev_window;

/*
 * Every member has the same control words, counted here in words. Each area starts on a cache
 * line of its own. The first GDA_BARRIERS barrier slots are the users', the rest the collectives'.
 *
 *   fault, glance | epoch[slot] | progress[slot][member] | signals[member][channel] |
 *   consumed[track] | collectives' scratch
 */
#define GDA_LINE 16U
#define GDA_SLOTS (2U * GDA_BARRIERS)
#define GDA_EPOCH_AT(slot) (GDA_LINE + (slot))
#define GDA_PROGRESS_AT(members, slot, member)                                                     \
    (GDA_EPOCH_AT(GDA_SLOTS) + (slot) * (((members) + GDA_LINE - 1) & ~(GDA_LINE - 1)) + (member))
/* Signals past the users' are the collectives'. Outside the team, each barrier has one too. */
#define GDA_ALL_SIGNALS 64U
#define GDA_FAR_SIGNALS (GDA_ALL_SIGNALS + GDA_BARRIERS)
#define GDA_SIGNALS_AT(members, channels, member, channel)                                         \
    (GDA_PROGRESS_AT(members, GDA_SLOTS, 0) + ((member) * (channels) + (channel)) * GDA_ALL_SIGNALS)
#define GDA_CONSUMED_AT(members, channels, track)                                                  \
    (GDA_SIGNALS_AT(members, channels, members, 0) + (size_t)(track) * GDA_ALL_SIGNALS)

/* A fault is one word, so that it is never seen half written. Zero means none. */
#define GDA_MAX_RANKS (1 << 20)
#define GDA_FAULT(status, site, dispute, reporter, culprit)                                        \
    ((uint64_t)(status) | (uint64_t)(site) << 8 | (uint64_t)(dispute) << 16 |                      \
     (uint64_t)(reporter) << 24 | (uint64_t)(culprit) << 44)
#define GDA_FAULT_STATUS(fault) ((gda_status)((fault) & 0xff))
#define GDA_FAULT_SITE(fault) ((unsigned)((fault) >> 8 & 0xff))
#define GDA_FAULT_DISPUTE(fault) ((unsigned)((fault) >> 16 & 0xff))
#define GDA_FAULT_REPORTER(fault) ((int)((fault) >> 24 & (GDA_MAX_RANKS - 1)))
#define GDA_FAULT_CULPRIT(fault) ((int)((fault) >> 44))

#endif

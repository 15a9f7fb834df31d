/* The handles that kernels take by value. Their fields are private, and change with GDA_LAYOUT. */
#ifndef GDACTL_DEVICE_HANDLES_H
#define GDACTL_DEVICE_HANDLES_H

#include <gdactl/device/sites.h>
#include <gdactl/types.h>

#define GDA_LAYOUT 1U

/* A team is the ranks that map each other's memory, numbered from 0 in rank order. */
struct gda_member {
    uint64_t *control;
    int32_t rank;
};

struct gda_peer {
    uint64_t *control; /* NULL when it is not connected */
    int32_t member;
};

/* A rank's part of a window, as this rank reaches it. */
struct gda_extent {
    char *base;
    uint64_t bytes;
};

/* Everything that can end a wait early. */
struct gda_watch {
    uint64_t *fault; /* in the communicator's memory: cheap to read, and written by kernels */
    uint64_t *alarm; /* the same word in host memory, where hosts read it and write aborts */
    uint64_t timeout;
};

typedef struct gda_dev_comm {
    uint32_t layout;
    int32_t rank, size; /* public */
    uint32_t channels;  /* public */
    int32_t member, members;
    uint64_t *control;
    const struct gda_member *team; /* by member */
    const struct gda_peer *peers;  /* by rank */
    struct gda_watch watch;
} gda_dev_comm;

typedef struct gda_dev_window {
    uint32_t layout;
    uint32_t accumulates;
    char *base;                       /* public */
    uint64_t bytes;                   /* public */
    const uint64_t *owner;            /* its communicator's control words */
    const struct gda_extent *extents; /* by rank */
} gda_dev_window;

/*
 * Every member has the same control words, counted here in words. Each area starts on a cache
 * line of its own. The first GDA_BARRIERS barrier slots are the users', the rest the collectives'.
 *
 *   fault | epoch[slot] | progress[slot][member] | signals[member][channel] | collectives' scratch
 */
#define GDA_LINE 16U
#define GDA_SLOTS (2U * GDA_BARRIERS)
#define GDA_EPOCH_AT(slot) (GDA_LINE + (slot))
#define GDA_PROGRESS_AT(members, slot, member)                                                     \
    (GDA_EPOCH_AT(GDA_SLOTS) + (slot) * (((members) + GDA_LINE - 1) & ~(GDA_LINE - 1)) + (member))
/* A channel has GDA_SIGNALS counters, then how much of each has been consumed. */
#define GDA_SIGNALS_AT(members, channels, member, channel)                                         \
    (GDA_PROGRESS_AT(members, GDA_SLOTS, 0) + ((member) * (channels) + (channel)) * 2 * GDA_SIGNALS)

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

/* What ranks tell their service of their collectives, for `gdactl status` and for a trace. */
#pragma once

#include "dataplane/private.h"

enum {
    REPORTED_WAITS = 4,
    REPORTED_CALLS = 8,
};

/* A rank sends a member of its group, and the service replaces that by the job's rank, or -1. */
struct wait_report {
    uint64_t age; /* in ns; 0 for an unused entry */
    int32_t peer;
    uint32_t unused;
};

/* Of the communicator in which the rank waits, or else the last in which it began a collective. */
struct activity_report {
    uint64_t group, finished;
    struct gda_call_record calls[REPORTED_CALLS]; /* newest first, and then zeros */
    struct wait_report waits[REPORTED_WAITS];     /* the longest first */
    struct wait_report unacknowledged;            /* a peer whose host does not confirm its data */
};

/* A better path that the rank could have had, and why it has not. */
struct fallback_report {
    uint32_t path; /* or 0 */
    char why[156];
};

/* Zero unless the rank keeps coming late. */
struct straggle {
    uint64_t per_call; /* ns for which the others wait for it, on average */
    uint32_t permille; /* of their time */
    uint32_t unused;
};

enum trace_kind {
    TRACE_OPEN,  /* followed by the file's name: the group's calls will come */
    TRACE_CALLS, /* followed by each struct gda_traced_call, with the service's times */
    TRACE_CLOCK, /* the service sends it back, with its own time */
    TRACE_EXIT,  /* likewise, once the calls are safe from the process's exit */
};

/* The head of a MSG_TRACE. */
struct trace_head {
    uint32_t kind, generation;
    uint64_t group;
    int32_t members;
    uint32_t unused;
    uint64_t lost; /* calls that were overwritten before these were read */
    uint64_t asked_at, answered_at;
};

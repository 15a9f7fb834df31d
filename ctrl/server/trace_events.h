/* A trace's JSON, in Chrome's format of trace events. */
#pragma once

#include <stdio.h>

#include "dataplane/private.h"

/* What follows the last event. */
#define TRACE_ENDING "\n]}\n"

struct trace_events {
    FILE *out;
    uint64_t origin; /* the gda_now() that is time 0 */
};

/* One rank's part of a call. */
struct held_call {
    struct gda_traced_call traced;
    uint64_t received_at;
    uint32_t track; /* its communicator, as the events' tid */
    int32_t rank, members;
};

void trace_events_begin(const struct trace_events *events);
void trace_events_names(const struct trace_events *events, int rank, const char *host,
                        uint32_t track, int members);
/* `last` is the last rank's part of the call, or NULL if not all parts have come. */
void trace_events_call(const struct trace_events *events, const struct held_call *held,
                       const struct held_call *last);
void trace_events_lost(const struct trace_events *events, const struct held_call *next,
                       uint64_t count);

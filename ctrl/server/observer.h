/* What a service makes of its ranks' reports: the trace, the stragglers, and the job's record. */
#pragma once

#include "ctrl/server/service.h"

/* Starts as zero. */
struct observer {
    struct trace_file *trace;
    struct rank_round *rounds; /* by rank */
    uint64_t round_due;

    char cause[CAUSE_SIZE]; /* the first failure since the last shrink */
    uint32_t shrinks;
    bool unrecorded;
    bool
        has_reports; /* not in the service of an id, which only brings independent ranks together */
};

/* observer.c: the service's hooks. */
void observer_take_report(struct service *service, struct report *report);
void observer_note_failure(struct service *service, const char *cause);
void observer_step(struct service *service);
void observer_close(struct service *service);

/* trace.c. The first is false for a message that breaks the protocol. */
bool trace_file_handle(struct service *service, int rank, const struct message *message);
/* Before the job gets that many ranks. False if memory has run out. */
bool trace_file_grow(struct service *service, int size);
void trace_file_step(struct service *service);
void trace_file_close(struct service *service);

/* stragglers.c */
void stragglers_step(struct service *service);

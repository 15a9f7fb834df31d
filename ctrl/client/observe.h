/* How a rank lets its job be watched: the trace, the debug log, and finding the job from its host.
 */
#pragma once

#include "ctrl/protocol/messages.h"

struct client;
struct bootstrap_group;

/* Both start as zero, and the client's lock guards them. */
struct client_view {
    char *trace_path; /* or NULL */
    struct gda_clock_bounds clock;
    uint64_t asked_at; /* for the service's time */
    unsigned questions, answers;

    struct activity_report activity;
    uint64_t active_at; /* when the last of its calls was first seen */

    int discovery;
    bool tried_discovery;
};

#define DEBUG_PATHS 5

struct group_view {
    uint64_t late_waits[GDA_LATE_WAITS], changed_at[GDA_LATE_WAITS];
    size_t passed_over[DEBUG_PATHS]; /* the length of the reasons that the debug log has given */
    uint64_t last_sent, last_ended;  /* the numbers of traced calls */
    uint64_t last_end;               /* on the service's clock */
};

/* observe.c: the client's hooks. */
/* `path` may be NULL. */
gda_status observe_set_trace(struct client *client, const char *path);
/* Comes before the group gets its communicator, and with NULL before it loses it. */
void observe_comm(struct bootstrap_group *group, gda_comm *comm);
void observe_close(struct client *client);
/* These with the lock held. Independent ranks have one service after another. */
void observe_next_service(struct client *client, const struct welcome *welcome);
void observe_progress(struct client *client);
void observe_exit(struct client *client);

/* trace.c. The first two take the lock, and the others need it. */
void trace_begin(struct bootstrap_group *group, gda_comm *comm);
void trace_end(struct bootstrap_group *group);
void trace_begin_again(struct client *client);
void trace_progress(struct client *client);
void trace_take_answer(struct client *client, const struct message *message);
void trace_exit(struct client *client);

/* report.c: whether a path was passed over that the rank's hardware or settings promised. */
bool report_is_fallback(const gda_comm *comm, gda_path path);

/* debug.c. The log is the process's, and goes to its stderr. */
void debug_enable(gda_debug level);
__attribute__((format(printf, 4, 5))) void debug_print(gda_debug level, int rank, int size,
                                                       const char *format, ...);
void debug_explain_comm(const gda_comm *comm, size_t *passed_over);
/* Explains the paths again if a later connection has added to those that were passed over. */
void debug_explain_changes(const gda_comm *comm, size_t *passed_over);
/* The cause and the last calls, if the communicator has failed. Sets gda_last_error. */
void debug_explain_failure(gda_comm *comm);

/* Finds running jobs, and queries or stops them. */
#pragma once

#include <jansson.h>

#include "ctrl/protocol/messages.h"

struct found_job {
    struct credentials credentials;
    bool unresponsive; /* its service does not answer, and only its number is known */
    int64_t ended_at;  /* in seconds since 1970, for a job of which only a record is left */
    struct job_summary summary;
    struct rank_summary *ranks; /* once they have been asked for */
};

/* Starts as zero. */
struct found_jobs {
    struct found_job *each;
    size_t count;
};

enum query_scope {
    QUERY_RUNNING,
    QUERY_ENDED_TOO, /* a name or number then means the running job, or else the last to end */
};

/* Replaces the list by this user's jobs on this host, or else by the one with this number, name or
 * address. Prints any error, and returns an enum cli_status. */
int query_find(const char *which, enum query_scope scope, struct found_jobs *jobs);
void query_free(struct found_jobs *jobs);

enum query_detail {
    QUERY_SUMMARY,
    QUERY_RANKS, /* each rank's summary too */
};

/* Brings the job up to date. */
gda_status query_ask(struct found_job *job, enum query_detail detail);

/* Returns once the job has ended. */
gda_status query_stop(const struct found_job *job);

/* views.c. A job's ranks are shown where they have been asked for. */
void view_job_list(const struct found_jobs *jobs);
void view_job(const struct found_job *job);
json_t *view_jobs_json(const struct found_jobs *jobs);
void view_jobs_prometheus(const struct found_jobs *jobs);

/* The records of this user's last jobs, each a file in $XDG_STATE_HOME/gdactl/jobs. */
#pragma once

#include "ctrl/protocol/messages.h"

struct job_record {
    struct job_summary summary;
    int64_t ended_at;           /* in seconds since 1970 */
    struct rank_summary *ranks; /* or NULL */
};

/* Replaces any record of the job that began at that gda_now(), and drops the oldest. `ranks` may be
 * NULL. A job does not fail for want of a home, so nor does this. */
void history_write(const struct job_summary *summary, uint64_t started_at,
                   const struct rank_summary *ranks);

/* Calls back with each record that this version can read, oldest first. The callee frees `ranks`.
 */
void history_read(void (*found)(void *context, struct job_record *record), void *context);

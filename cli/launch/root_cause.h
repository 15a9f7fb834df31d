/* Finds the root cause among a job's many errors. One death makes every other rank fail as well,
 * and each failure is reported twice, by the service and by an agent, in any order. */
#pragma once

#include "ctrl/protocol/messages.h"

enum rank_exit {
    RANK_SUCCEEDED,
    RANK_FAILED, /* by itself, perhaps only because another did */
    RANK_KILLED, /* from outside the job, or lost with its host */
};

/* Starts as zero. */
struct root_cause {
    bool failed;
    enum {
        EVIDENCE_NONE,
        EVIDENCE_HINT,    /* an error from which the ranks may yet recover */
        EVIDENCE_EXIT,    /* a rank's own exit, perhaps only because of another */
        EVIDENCE_CERTAIN, /* nothing that follows can explain it */
    } evidence;
    int rank; /* or -1 */
    uint64_t hinted_at;
    char cause[2 * CAUSE_SIZE];
};

/* A communicator failed (rank -1), or a rank exited without leaving. */
void root_cause_hint(struct root_cause *root_cause, int rank, const char *cause);

/* A rank's connection broke. Its process's status may follow, and say more. */
void root_cause_death(struct root_cause *root_cause, int rank, const char *cause);

/* A rank's process failed or was killed. */
void root_cause_exit(struct root_cause *root_cause, int rank, enum rank_exit how,
                     const char *cause);

/* Whatever else ends a job. */
void root_cause_fail(struct root_cause *root_cause, const char *cause);

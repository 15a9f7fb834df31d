/* Which of a job's many errors was its cause. One death makes every other rank fail as well, and
 * the news of each comes by two ways, from the service and from an agent, in any order. */
#ifndef CLI_LAUNCH_ROOT_CAUSE_H
#define CLI_LAUNCH_ROOT_CAUSE_H

#include "ctrl/protocol/messages.h"

/* Starts as zero. */
struct verdict {
    bool failed;
    enum {
        BLAME_NOBODY,
        BLAME_HINT,    /* something went wrong, which the ranks may yet get over */
        BLAME_EXIT,    /* a rank's own exit, perhaps only because of another */
        BLAME_CERTAIN, /* nothing that follows can explain it */
    } blame;
    int rank; /* or -1 */
    uint64_t hinted_at;
    char cause[2 * CAUSE_SIZE];
};

/* A communicator failed (rank -1), or a rank exited without leaving. */
void verdict_hint(struct verdict *verdict, int rank, const char *cause);

/* A rank's connection broke. Its process's status may follow, and say more. */
void verdict_death(struct verdict *verdict, int rank, const char *cause);

/* A rank's process failed. `from_outside`: it was killed, and not by the launcher. */
void verdict_exit(struct verdict *verdict, int rank, bool from_outside, const char *cause);

/* Whatever else ends a job. */
void verdict_fail(struct verdict *verdict, const char *cause);

#endif

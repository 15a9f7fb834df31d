/* Starts and reaps the processes of one host's ranks, for the agent and for the benchmark. */
#ifndef CLI_LAUNCH_SPAWN_H
#define CLI_LAUNCH_SPAWN_H

#include "cli/launch/process_tree.h"

struct spawner {
    const char *program; /* looked up in PATH; only spawner_start reads this and argv */
    char *const *argv;
    int first, count; /* of the ranks */
    enum process_session session;
    bool share_cpus; /* give each rank CPUs of its own */

    pid_t *pids; /* the caller's array, by local rank: 0 unless the rank runs */
    int running;
};

/* `stdio` has the rank's stdin, stdout and stderr. False, with errno, if the fork fails. A rank is
 * killed when the calling thread ends. */
bool spawner_start(struct spawner *spawner, int local_rank, const int stdio[static 3]);

/* Like waitpid(-1, status, flags), but reaps other children silently, and gives a local rank. */
pid_t spawner_wait(struct spawner *spawner, int flags, int *local_rank, int *status);

/* Sets a variable of the environment, for the ranks that are started next. */
bool setenv_number(const char *name, int value);

#endif

/* Starts and reaps processes, and ends all that descend from this one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* process_tree.c */

/* Blocks SIGCHLD and the signals that end a job, and returns a signalfd for them, or -1. A SIGHUP
 * that nohup has ignored stays so. */
int process_watch_signals(void);

/* The next of those that has come, or 0. */
int process_next_signal(int fd);

enum process_session {
    SESSION_NEW,    /* with default signal handling, and out of the terminal's reach */
    SESSION_SHARED, /* so that Ctrl-Z and nohup act on it as on this process */
};

/* Forks a child that gets `death_signal` when the calling thread ends. */
pid_t process_fork(enum process_session session, int death_signal);

/* Like process_fork with a new session, but the child gets exactly one SIGINT, and SIGTERM only
 * `grace` nanoseconds later. Returns the id of a supervisor in between, which passes on SIGTERM and
 * the exit status. */
pid_t process_fork_supervised(uint64_t grace);

/* A filter is a process that a rank has left behind, and whose standard input is a pipe, as with
 * `exec > >(tee log)`. It holds output, and ends by itself once its input does. */
enum process_children {
    CHILDREN_ALL,
    CHILDREN_BUT_FILTERS,
};

/* For a subreaper: signals children, adopted ones included, each with the group that it leads.
 * Returns the number of filters that it has left alone. */
int process_tree_signal(int signal, enum process_children which);

/* Kills and reaps until no child is left, or gives up on one that cannot die. */
void process_tree_kill(void);

/* "exited with status 3" or "was killed by signal 9 (Killed)". */
const char *process_describe_exit(int status, char text[static 80]);

/* spawn.c: the processes of one host's ranks, for the agent and for the benchmark. */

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

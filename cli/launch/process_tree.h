/* Forks processes, and ends all that descend from this one. */
#ifndef CLI_LAUNCH_PROCESS_TREE_H
#define CLI_LAUNCH_PROCESS_TREE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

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

/* For a subreaper: signals each child, adopted ones included, with the group that it leads. */
void process_tree_signal(int signal);

/* Kills and reaps until no child is left, or gives up on one that cannot die. */
void process_tree_kill(void);

/* "exited with status 3" or "was killed by signal 9 (Killed)". */
const char *process_describe_exit(int status, char text[static 80]);

#endif

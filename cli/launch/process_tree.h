/* Starting processes, and ending all that descend from this one. */
#ifndef CLI_LAUNCH_PROCESS_TREE_H
#define CLI_LAUNCH_PROCESS_TREE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Blocks SIGCHLD and the signals that end a job, and returns a signalfd for them, or -1. A SIGHUP
 * that nohup has ignored stays so. */
int family_watch_signals(void);

/* The next of those that has come, or 0. */
int family_next_signal(int fd);

/* Forks a child with a session of its own and ordinary signals, which gets `parting` when this
 * thread ends. */
pid_t family_fork(int parting);

/* Like family_fork, but the child gets exactly one SIGINT, and SIGTERM only `grace` nanoseconds
 * later. The id returned is of a keeper in between, which passes on SIGTERM and the status. */
pid_t family_fork_kept(uint64_t grace);

/* For a subreaper: signals each child, adopted ones included, with the group that it leads. */
void family_signal(int signal);

/* Kills and reaps until no child is left, or gives up on one that cannot die. */
void family_sweep(void);

/* "exited with status 3" or "was killed by signal 9 (Killed)". */
const char *family_describe(int status, char text[static 80]);

#endif

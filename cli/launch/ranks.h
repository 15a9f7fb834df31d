/* The ranks of one host, as its agent starts them and reads their output. */
#ifndef CLI_LAUNCH_RANKS_H
#define CLI_LAUNCH_RANKS_H

#include "cli/launch/agent_protocol.h"

struct stream {
    int fd;
    char *held; /* the line that has not ended yet */
    size_t size;
};

struct rank {
    pid_t pid; /* 0 unless it runs */
    struct stream streams[2];
    bool stopped;
    uint64_t stopped_for;
};

struct ranks {
    struct connection *connection;
    int first, count, running;
    struct rank *each;
    uint64_t uncredited, last_check;
};

/* Takes the body of MSG_SPAWN. False if it makes no sense or memory has run out; a rank that
 * cannot start is reported as one that ended. */
bool ranks_start(struct ranks *ranks, const struct message *request);
void ranks_free(struct ranks *ranks);

/* Sends on the whole lines that one read brings. Returns the bytes that it read. */
size_t ranks_read(struct ranks *ranks, int local_rank, int which);

/* Sends what a rank has written, its last line too if that has no end. */
void ranks_drain(struct ranks *ranks, int local_rank);

/* Reports the ranks that have ended. Returns whether this process has any child left. */
bool ranks_reap(struct ranks *ranks);

/* Reports the ranks that have been stopped for as long as a rank may be silent. */
void ranks_time_stops(struct ranks *ranks, uint64_t liveness);

/* Sets a variable of the environment, for the ranks that are started next. */
bool set_number(const char *name, int value);

/* Two spinning ranks that the scheduler leaves on one core would take turns. Leaves the calling
 * thread as it is where there are fewer CPUs than ranks. */
void take_share_of_cpus(int rank, int ranks);

#endif

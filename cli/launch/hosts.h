/* A job's hosts and their slots, from lists such as "node[01-04]:8" and from hostfiles. */
#pragma once

#include "ctrl/files/load.h"

#define SLOTS_UNSTATED (-1)

struct job_host {
    const char *name;
    int slots; /* the most ranks that it takes, or SLOTS_UNSTATED */
};

/* Starts as zero, and lives in a load's arena. */
struct job_hosts {
    struct job_host **each;
    size_t count;
    struct lookup by_name;
    bool have_slots; /* some host's are stated, if only by naming it twice */
};

enum host_repeats {
    REPEATS_REFUSED,
    REPEATS_ADD_SLOTS, /* as for mpirun and srun */
};

/* Adds names and ranges, with commas or blanks between them. ":SLOTS" may follow each. */
bool hosts_add_list(struct load *load, struct position at, const char *list,
                    enum host_repeats repeats, struct job_hosts *hosts);

/* Adds the hosts of a file in Open MPI's, MPICH's or Slurm's form. Its error is placed at `at`. */
bool hosts_add_file(struct load *load, struct position at, const char *path,
                    struct job_hosts *hosts);

/* Adds a name that is new and needs no check, without copying it. */
void hosts_add(struct load *load, const char *name, int slots, struct job_hosts *hosts);

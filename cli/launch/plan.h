/* From a job file to which ranks run where, the commands that start them, and running them. */
#pragma once

#include <stdio.h>

#include "cli/launch/job_file.h"
#include "ctrl/protocol/net.h"

struct plan_host {
    const char *name; /* NULL where Slurm is yet to choose it */
    int first, count; /* of its ranks */
    bool is_here;
};

/* Lives in its job file's load, where errors go too. */
struct plan {
    struct job_file *job;
    const char *program; /* gdactl itself, which every host has at the same path */
    enum launcher_kind launcher;
    bool allocated; /* inside a Slurm allocation */
    struct plan_host *hosts;
    int host_count;
    struct address address; /* of the service */
    struct words command;
    struct words env; /* the settings and the file's variables; a later entry overrides */
    uint64_t liveness, timeout;
};

/* Reads a loaded file, and checks all that does not depend on where it is run. */
bool plan_check(struct job_file *job, struct plan *plan);

/* Loads and checks the file, and chooses the launcher, the hosts and the address. Prints any error,
 * and returns an enum cli_status. */
int plan_read(const char *path, struct job_file *job, struct plan *plan);

/* The value that the ranks will have for a variable of the plan, or NULL. */
const char *plan_variable(const struct plan *plan, const char *name);

/* Without the user that ssh takes before an @. */
const char *plan_bare_name(const char *host);

/* commands.c: the commands that start the agents, one for each host or one for all. */
int plan_launch_command_count(const struct plan *plan);
struct words plan_launch_command(const struct plan *plan, int index, const char *address);
bool plan_sends_key_in_environment(const struct plan *plan);

/* The words as a POSIX shell reads them back. */
const char *shell_line(struct load *load, const struct words *words);

/* launcher.c: runs the plan, once in a process, whose signals it takes over. Each rank's stdout
 * goes to captures[rank] unless that is NULL, and a rank's status then counts as failure only
 * above 1. Returns a cli_status. */
int launcher_run(struct plan *plan, FILE **captures);

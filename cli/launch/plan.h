/* From a job file or flags to which ranks run where, the commands that start them, and running
 * them. */
#pragma once

#include <stdio.h>

#include "cli/common/command.h"
#include "cli/launch/job_file.h"
#include "ctrl/protocol/net.h"

struct plan_host {
    const char *name; /* NULL where Slurm is yet to choose it */
    int first, count; /* of its ranks */
    bool is_here;
};

struct dead_host {
    const char *name, *failure;
    int ranks; /* that it would have had */
};

/* Lives in its job file's load, where errors go too. */
struct plan {
    struct job_file *job;
    const char *program; /* gdactl itself, which every host has at the same path */
    enum launcher_kind launcher;
    bool allocated;              /* inside a Slurm allocation */
    struct job_hosts allocation; /* its nodes, with a slot for each task */
    struct plan_host *hosts;
    int host_count;
    struct dead_host *dead; /* that fanout_drop_dead_hosts has taken out */
    int dead_count;
    /* Unless 0, a host that fails or does not report within this time holds up no other. */
    uint64_t patience;
    bool start_apart;       /* srun or mpirun is run once for each host */
    struct address address; /* of the service */
    struct words command;
    const struct cli_command *own_command; /* where the ranks run one of gdactl's */
    struct words env; /* the settings and the file's variables; a later entry overrides */
    uint64_t liveness, timeout;
};

/* Reads a loaded file, and checks all that does not depend on where it is run. */
bool plan_check(struct job_file *job, struct plan *plan);

struct job_request {
    const char *path; /* of a job file, or NULL */
    const char *name;
    int ranks; /* 0 takes the file's, or else one for each slot */
    /* Ends with NULL. With no file either, the ranks run this process's own command line. */
    const char *const *command;
};

/* Makes a job of the request and of those of the HOSTS_OPTIONS and settings that the command has,
 * all of which override the file. Then chooses the launcher, the hosts and the address. Prints any
 * error, and returns an enum cli_status. */
int plan_make(const struct cli_args *args, const struct job_request *request, struct job_file *job,
              struct plan *plan);

/* Chooses the address anew, after the hosts have changed. */
bool plan_choose_address(struct plan *plan);

/* flags.c: the flags that stand for a job file's keys. */

/* clang-format off */
#define HOSTS_OPTIONS \
    {"hosts", 0, "LIST", .help = "Hosts, perhaps with slots: n1,n2 or n[01-16]:8"}, \
    {"hostfile", 0, "FILE", "Or a file of them, as for mpirun or srun", .file = true}, \
    {"ranks-per-host", 0, "N", .help = "Give each host so many ranks"}, \
    {"launcher", 0, "KIND", "What reaches the hosts (default: auto)", .choices = launcher_names}, \
    {"launcher-args", 0, "WORDS", .help = "More words for ssh, srun or mpirun, split at blanks"}, \
    {"address", 0, "ADDRESS", .help = "The name, IP address or interface at which the hosts reach this one"}
/* clang-format on */

/* Whether --hosts or --hostfile was given. */
bool plan_has_hosts(const struct cli_args *args);

/* Whether an option of this name says where ranks run, and so is not for the ranks themselves. */
bool flags_place_ranks(const char *name);

/* Lays the flags over the job. Later errors then name no place in its file. */
void flags_apply(const struct cli_args *args, const struct job_request *request,
                 struct job_file *job);

/* Adds the words of this process's command line, but for its program and what places ranks. */
void flags_pass_on(const struct cli_args *args, struct load *load, struct words *words);

/* The value that the ranks will have for a variable of the plan, or NULL. */
const char *plan_variable(const struct plan *plan, const char *name);

/* Without the user that ssh takes before an @. */
const char *plan_bare_name(const char *host);

/* slurm.c */
void slurm_read_allocation(struct plan *plan);
void slurm_take_hosts(struct plan *plan); /* gives the job the allocation's nodes */

/* Begins srun's line with `env`, if variables are set that would share GPUs out by task. */
void slurm_add_unsetting(const struct plan *plan, struct words *words);

/* Adds the job's launcher_args for a step on these hosts, and asks for their ranks' GPUs. */
void slurm_add_arguments(const struct plan *plan, const struct plan_host *hosts, int count,
                         struct words *words);

/* commands.c: the commands that start the agents, one for each host or one for all. */
int plan_launch_command_count(const struct plan *plan);
struct words plan_launch_command(const struct plan *plan, int index, const char *address);
bool plan_sends_key_in_environment(const struct plan *plan);

/* The words as a POSIX shell reads them back. */
const char *shell_line(struct load *load, const struct words *words);

/* What one host of a fan-out has printed, or why it has not. */
struct capture {
    FILE *out;
    const char *failure; /* in the job's load */
    bool arrived;        /* its agent has reported */
    bool finished;       /* with a cli_status, so what it has printed is whole */
};

/* launcher.c: runs the plan, and takes over this process's signals for good. A plan with patience
 * has one rank on each host and a capture for each. Other plans have NULL. Returns a cli_status. */
int launcher_run(struct plan *plan, struct capture *captures);

/* The launcher's state, which launcher.c, ranks.c and start.c share. */
#pragma once

#include "cli/launch/agent_protocol.h"
#include "cli/launch/plan.h"
#include "cli/launch/root_cause.h"
#include "ctrl/server/service.h"

/* For the survivors of a failure to print their errors and leave. */
#define SURVIVOR_GRACE (2 * GDA_SECOND)

enum host_state {
    HOST_AWAITED,
    HOST_PRESENT,
    HOST_GONE,
};

struct host {
    enum host_state state;
    bool lost;
    char name[64]; /* as it calls itself */
    int free_port;
    uint64_t uncredited; /* bytes of output that are still to be credited */
};

struct launch_command {
    pid_t pid;    /* 0 once reaped */
    int messages; /* in a fan-out, a file with what it has printed */
};

enum rank_outcome {
    OUTCOME_OPEN,
    OUTCOME_GIVEN_UP,  /* the job has gone on without it, or will end for it, whatever its status */
    OUTCOME_RESTARTED, /* and the others have not yet taken it in, so it decides nothing */
    OUTCOME_ENDED,
};

struct launcher {
    struct plan *plan;
    struct capture *captures;
    struct service *service;
    char number[JOB_NUMBER_SIZE], address[ADDRESS_TEXT];
    int signals, interruptions, restarts;

    struct host *hosts;
    int awaited, present;
    unsigned char *outcomes; /* by rank */
    int *host_of;            /* likewise */
    struct launch_command *commands;
    int commands_running;

    struct root_cause root_cause;
    char unjoined_cause[CAUSE_SIZE]; /* names the first rank that exited 0 without joining */
    bool spawned, ending;

    /* Deadlines, with UINT64_MAX for none: for the agents to report, for a fan-out's commands to
     * answer, for survivors to shrink, for the ranks to end by themselves, and for the agents to
     * end them. */
    uint64_t arrive_by, answer_by, shrink_by, end_at, give_up_at;
    uint64_t last_step;
};

/* launcher.c */
void launcher_end_within(struct launcher *launcher, uint64_t time);
__attribute__((format(printf, 2, 3))) void launcher_end_for(struct launcher *launcher,
                                                            const char *format, ...);

/* ranks.c. `what` says in words what happened to the rank's process. */
void launcher_set_rank_hooks(struct service_hooks *hooks);
void launcher_rank_ended(struct launcher *launcher, int rank, enum rank_exit how, const char *what);
void launcher_rank_exited(struct launcher *launcher, const struct message *message);
void launcher_rank_stopped(struct launcher *launcher, int rank);

/* start.c */
gda_status launcher_start_agents(struct launcher *launcher, const char *secret);
/* Passes on what a fan-out's launch command printed before it ended. If it had one host, which
 * never arrived, the line with the reason replaces `why` instead. */
void launcher_take_messages(struct launcher *launcher, int index, char why[static CAUSE_SIZE]);
bool launcher_spawn_ranks(const struct launcher *launcher, int host); /* false without memory */
const char *launcher_host_name(const struct launcher *launcher, int host);

/* The launcher's state, which launcher.c and start.c share. */
#pragma once

#include "cli/launch/agent_protocol.h"
#include "cli/launch/plan.h"
#include "cli/launch/root_cause.h"
#include "ctrl/server/service.h"

struct host {
    enum {
        HOST_AWAITED,
        HOST_PRESENT,
        HOST_GONE,
    } state;
    bool lost;
    char name[64]; /* as it calls itself */
    int free_port;
    uint64_t uncredited; /* bytes of output that are still to be credited */
};

enum rank_outcome {
    OUTCOME_OPEN,
    OUTCOME_GIVEN_UP, /* the job has gone on without it, or will end for it, whatever its status */
    OUTCOME_ENDED,
};

struct launcher {
    struct plan *plan;
    FILE **captures;
    struct service *service;
    char number[JOB_NUMBER_SIZE], address[ADDRESS_TEXT];
    int signals, interruptions;

    struct host *hosts;
    int awaited, present;
    unsigned char *outcomes; /* by rank */
    int *host_of;            /* likewise */
    pid_t *command_pids;     /* 0 once reaped */
    int commands_running;

    struct root_cause root_cause;
    char unjoined_cause[CAUSE_SIZE]; /* names the first rank that exited 0 without joining */
    bool spawned, ending;

    /* Deadlines, with UINT64_MAX for none: for the agents to report, for survivors to shrink, for
     * the ranks to end by themselves, and for the agents to end them. */
    uint64_t arrive_by, shrink_by, end_at, give_up_at;
};

/* start.c */
gda_status launcher_start_agents(struct launcher *launcher, const char *secret);
bool launcher_spawn_ranks(const struct launcher *launcher, int host); /* false without memory */
const char *launcher_host_name(const struct launcher *launcher, int host);

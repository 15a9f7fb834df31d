/* What the launcher's own files share. */
#ifndef CLI_LAUNCH_STATE_H
#define CLI_LAUNCH_STATE_H

#include "cli/launch/agent_protocol.h"
#include "cli/launch/launcher.h"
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
    uint64_t owed; /* bytes of output that are still to be credited */
};

enum fate {
    FATE_OPEN,
    FATE_GIVEN_UP, /* the job has gone on without it, or will end for it, whatever its status */
    FATE_ENDED,
};

struct launch {
    struct plan *plan;
    FILE **captures;
    struct service *service;
    char number[JOB_NUMBER_SIZE], address[ADDRESS_TEXT];
    int signals, interruptions;

    struct host *hosts;
    int awaited, present;
    unsigned char *fates; /* by rank */
    pid_t *carriers;      /* 0 once reaped */
    int carriers_running;

    struct verdict verdict;
    char absentee[CAUSE_SIZE]; /* the first rank to end well unjoined, which fails any that join */
    bool ordered, ending;

    /* Deadlines, with UINT64_MAX for none: for the agents to report, for survivors to shrink, for
     * the ranks to end by themselves, and for the agents to end them. */
    uint64_t arrive_by, mend_by, end_at, give_up_at;
};

/* start.c */
gda_status launch_carriers(struct launch *launch, const char *secret);
void launch_send_orders(struct launch *launch);
const char *launch_host_name(const struct launch *launch, int host);

#endif

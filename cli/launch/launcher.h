/* Runs a plan: runs the job's service, starts the agents, relays output, and ends the job. */
#ifndef CLI_LAUNCH_LAUNCHER_H
#define CLI_LAUNCH_LAUNCHER_H

#include <stdio.h>

#include "cli/launch/plan.h"

/* Once in a process, whose signals it takes over. Each rank's stdout goes to captures[rank] unless
 * that is NULL, and a rank's status then counts as failure only above 1. Returns a cli_status. */
int launcher_run(struct plan *plan, FILE **captures);

#endif

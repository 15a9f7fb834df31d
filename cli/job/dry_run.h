/* gdactl run --dry-run */
#ifndef CLI_JOB_DRY_RUN_H
#define CLI_JOB_DRY_RUN_H

#include "cli/common/command.h"
#include "cli/launch/plan.h"

/* Prints the plan as --format asks. Returns an enum cli_status. */
int plan_print(struct plan *plan, const struct cli_args *args);

#endif

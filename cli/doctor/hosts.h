/* gdactl doctor --job */
#ifndef CLI_DOCTOR_HOSTS_H
#define CLI_DOCTOR_HOSTS_H

#include "cli/launch/fanout.h"

/* Runs the checks on each of the job's hosts. Returns an enum cli_status. */
int doctor_on_hosts(const struct cli_args *args);

#endif

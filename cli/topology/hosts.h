/* The topologies of a job's hosts, and how they differ. */
#ifndef CLI_TOPOLOGY_HOSTS_H
#define CLI_TOPOLOGY_HOSTS_H

#include <jansson.h>

#include "cli/launch/fanout.h"

/* Fills `all` with the hosts, which it borrows from the survey. */
int survey_topologies(struct survey *survey, const struct cli_args *args, struct topo *all);

/* How each host differs from the commonest kind, as objects of host, model, device and detail. */
json_t *survey_differences(const struct topo *all);

/* To stdout, or as warnings. */
void survey_print_differences(const json_t *differences, bool as_warnings);

#endif

/* The topologies of a job's hosts, and how they differ. */
#ifndef CLI_TOPOLOGY_HOSTS_H
#define CLI_TOPOLOGY_HOSTS_H

#include <jansson.h>

#include "cli/launch/fanout.h"

/* Fills `all` with the hosts, which it borrows from the fanout. */
int hosts_collect(struct fanout *fanout, const struct cli_args *args, struct topo *all);

/* How each host differs from the most common kind, as objects of host, model, device and detail. */
json_t *hosts_differences(const struct topo *all);

/* On stderr they are warnings. */
void hosts_print_differences(FILE *out, const json_t *differences);

#endif

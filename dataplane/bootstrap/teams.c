/* Finds which ranks share a host, and which map each other's memory. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "dataplane/bootstrap/bootstrap.h"

/* Probes the ranks' IPC sockets. Host names prove nothing: containers share a kernel under
 * different names, and clones share one name. */
static gda_status lowest_on_this_host(const struct gda_bootstrap *boot, int *lowest)
{
    for (const int *near = boot->near;; near++) {
        *lowest = *near;
        const struct gda_peer_info *info = &boot->peer_info[*lowest];
        if (gda_same_process(info, &boot->peer_info[boot->rank]))
            return GDA_OK;
        int fd = gda_unix_connect(info->ipc_address, SOCK_SEQPACKET);
        if (fd >= 0)
            close(fd);
        if (fd >= 0 || errno == EAGAIN)
            return GDA_OK;
        if (errno != ECONNREFUSED && errno != EACCES)
            return gda_fail_errno("cannot tell whether rank %d is on this host", *lowest);
    }
}

gda_status gda_find_hosts(struct gda_bootstrap *boot, gda_status mine)
{
    int lowest = 0;

    if (mine == GDA_OK)
        mine = lowest_on_this_host(boot, &lowest);
    GDA_TRY(
        gda_bootstrap_gather(boot, GDA_STEP_CREATE, mine, &lowest, sizeof lowest, &boot->host_of));
    for (int rank = 0; rank < boot->size; rank++)
        if (boot->host_of[rank] < 0 || boot->host_of[rank] > rank)
            return gda_fail(GDA_ERR_MISMATCH, "the exchange has garbled what rank %d said", rank);
    return GDA_OK;
}

/* Cuts each group's ranks, in order, into runs of `span` that map each other and teams of `most`.
 */
static void place_ranks(struct gda_bootstrap *boot, const int *group_of, int most, int span)
{
    int size = boot->size, self = boot->rank;
    int *places = boot->team_of + size, *counts = places + size, *latest = counts + size;

    boot->teams = boot->largest_team = boot->local_count = 0;
    boot->smallest_team = most;
    for (int rank = 0; rank < size; rank++) {
        int group = group_of[rank];
        places[rank] = counts[group]++;
        if (places[rank] % most == 0)
            latest[group] = boot->teams++;
        boot->team_of[rank] = latest[group];
    }
    for (int rank = 0; rank < size; rank++) {
        int group = group_of[rank], left = counts[group] - places[rank] / most * most;
        int members = left < most ? left : most;
        boot->largest_team = members > boot->largest_team ? members : boot->largest_team;
        boot->smallest_team = members < boot->smallest_team ? members : boot->smallest_team;
        if (group == group_of[self] && places[rank] / span == places[self] / span)
            boot->local_ranks[boot->local_count++] = rank;
    }
}

gda_status gda_form_teams(struct gda_bootstrap *boot, const int *group_of)
{
    const gda_comm_options *options = &boot->options;
    int most = options->paths & GDA_PATH_MAPPED ? (int)options->team_size : 1;
    int span = options->paths & GDA_PATH_COPY ? GDA_MAX_TEAM / most * most : most;

    free(boot->team_of);
    boot->team_of = calloc(4 * (size_t)boot->size, sizeof *boot->team_of); /* and scratch behind */
    if (!boot->team_of)
        return gda_out_of_memory();
    place_ranks(boot, group_of, most, span);

    boot->members = 0;
    for (int local = 0; local < boot->local_count; local++) {
        int rank = boot->local_ranks[local];
        if (rank == boot->rank) {
            boot->local_self = local;
            boot->member = boot->members;
        }
        boot->members += boot->team_of[rank] == boot->team_of[boot->rank];
    }
    boot->team = boot->local_ranks + (boot->local_self - boot->member);
    if (options->paths & GDA_PATH_MAPPED && boot->members < boot->connected)
        gda_skip_path(
            boot, GDA_PATH_MAPPED, "%s",
            boot->members == most
                ? "the team is full"
                : "not every peer is on this host, as this user and in this network namespace");
    return GDA_OK;
}

/* Finds which ranks are connected, which share a host, and which map each other's memory. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "dataplane/bootstrap/bootstrap.h"

static int by_value(const void *a, const void *b)
{
    int left = *(const int *)a, right = *(const int *)b;
    return (left > right) - (left < right);
}

int gda_peer_index(const struct gda_bootstrap *boot, int rank)
{
    if (boot->connected == boot->size && rank >= 0 && rank < boot->size)
        return rank;
    const int *found = bsearch(&rank, boot->peers, (size_t)boot->connected, sizeof rank, by_value);
    return found ? (int)(found - boot->peers) : -1;
}

gda_status gda_list_peers(struct gda_bootstrap *boot, const gda_comm_options *given,
                          uint64_t *digest)
{
    int count = given->peers ? given->peer_count : boot->size;

    if (count < 1 || count > boot->size)
        return gda_fail(GDA_ERR_INVALID, "%d peers cannot be this rank and some of %d others",
                        count, boot->size - 1);
    int *peers = boot->peers = calloc((size_t)count, sizeof *peers);
    if (!peers)
        return gda_out_of_memory();
    for (int i = 0; i < count; i++)
        peers[i] = given->peers ? given->peers[i] : i;
    qsort(peers, (size_t)count, sizeof *peers, by_value);
    for (int i = 0; i < count; i++) {
        if (peers[i] < 0 || peers[i] >= boot->size || (i && peers[i] == peers[i - 1]))
            return gda_fail(GDA_ERR_INVALID, "peer %d is listed twice, or is not one of %d ranks",
                            peers[i], boot->size);
        *digest = (*digest + (uint64_t)peers[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
        *digest ^= *digest >> 29;
    }
    boot->connected = count;
    if (gda_peer_index(boot, boot->rank) < 0)
        return gda_fail(GDA_ERR_INVALID, "a rank must be in its own set of peers");
    return GDA_OK;
}

/* Probes the peers' IPC sockets. Host names prove nothing: containers share a kernel under
 * different names, and clones share one name. */
static gda_status lowest_on_this_host(const struct gda_bootstrap *boot, int *lowest)
{
    for (const int *peer = boot->peers;; peer++) {
        const struct gda_peer_info *info = &boot->peer_info[*peer];
        *lowest = *peer;
        if (gda_same_process(info, &boot->peer_info[boot->rank]))
            return GDA_OK;
        int fd = gda_unix_connect(info->ipc_address, SOCK_SEQPACKET);
        if (fd >= 0)
            close(fd);
        if (fd >= 0 || errno == EAGAIN)
            return GDA_OK;
        if (errno != ECONNREFUSED && errno != EACCES)
            return gda_fail_errno("cannot tell whether rank %d is on this host", *peer);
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

/* Cuts each host's ranks, in order, into runs of `span` that map each other and teams of `most`. */
static void place_ranks(struct gda_bootstrap *boot, int most, int span)
{
    int size = boot->size, self = boot->rank;
    int *places = boot->team_of + size, *counts = places + size, *latest = counts + size;

    boot->teams = boot->largest_team = boot->local_count = 0;
    boot->smallest_team = most;
    for (int rank = 0; rank < size; rank++) {
        int host = boot->host_of[rank];
        places[rank] = counts[host]++;
        if (places[rank] % most == 0)
            latest[host] = boot->teams++;
        boot->team_of[rank] = latest[host];
    }
    for (int rank = 0; rank < size; rank++) {
        int host = boot->host_of[rank], left = counts[host] - places[rank] / most * most;
        int members = left < most ? left : most;
        boot->largest_team = members > boot->largest_team ? members : boot->largest_team;
        boot->smallest_team = members < boot->smallest_team ? members : boot->smallest_team;
        if (host == boot->host_of[self] && places[rank] / span == places[self] / span)
            boot->local_ranks[boot->local_count++] = rank;
    }
}

gda_status gda_form_teams(struct gda_bootstrap *boot, enum gda_teaming teaming)
{
    const gda_comm_options *options = &boot->options;
    bool alone = teaming == GDA_TEAMS_OF_ONE;
    int most = alone || !(options->paths & GDA_PATH_MAPPED) ? 1 : (int)options->team_size;
    int span = !alone && options->paths & GDA_PATH_COPY ? GDA_MAX_TEAM / most * most : most;

    free(boot->team_of);
    boot->team_of = calloc(4 * (size_t)boot->size, sizeof *boot->team_of); /* and scratch behind */
    if (!boot->team_of)
        return gda_out_of_memory();
    place_ranks(boot, most, span);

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
    if (!alone && options->paths & GDA_PATH_MAPPED && boot->members < boot->connected)
        gda_skip_path(
            boot, GDA_PATH_MAPPED, "%s",
            boot->members == most
                ? "the team is full"
                : "not every peer is on this host, as this user and in this network namespace");
    return GDA_OK;
}

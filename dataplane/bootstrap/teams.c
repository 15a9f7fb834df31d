#include "dataplane/bootstrap/teams.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dataplane/memory/ipc.h"

static int by_rank(const void *a, const void *b)
{
    int left = ((const struct gda_net_peer *)a)->rank,
        right = ((const struct gda_net_peer *)b)->rank;
    return (left > right) - (left < right);
}

struct gda_net_peer *gda_peer_of(const gda_comm *comm, int rank)
{
    if (comm->handle.connected == comm->handle.size && rank >= 0 && rank < comm->handle.size)
        return &comm->peers[rank];
    return bsearch(&(struct gda_net_peer){.rank = rank}, comm->peers,
                   (size_t)comm->handle.connected, sizeof *comm->peers, by_rank);
}

gda_status gda_list_peers(gda_comm *comm, const gda_comm_options *options, uint64_t *digest)
{
    int count = options->peers ? options->peer_count : options->size;

    if (count < 1 || count > options->size)
        return gda_fail(GDA_ERR_INVALID, "%d peers cannot be this rank and some of %d others",
                        count, options->size - 1);
    comm->peers = calloc((size_t)count, sizeof *comm->peers);
    if (!comm->peers)
        return gda_out_of_memory();
    for (int i = 0; i < count; i++)
        comm->peers[i].rank = options->peers ? options->peers[i] : i;
    qsort(comm->peers, (size_t)count, sizeof *comm->peers, by_rank);
    for (int i = 0; i < count; i++) {
        int rank = comm->peers[i].rank;
        if (rank < 0 || rank >= options->size || (i && rank == comm->peers[i - 1].rank))
            return gda_fail(GDA_ERR_INVALID, "peer %d is listed twice, or is not one of %d ranks",
                            rank, options->size);
        *digest = (*digest + (uint64_t)rank + 1) * UINT64_C(0x9e3779b97f4a7c15);
        *digest ^= *digest >> 29;
    }
    comm->handle.connected = count;
    comm->own_peer = gda_peer_of(comm, options->rank);
    return comm->own_peer ? GDA_OK
                          : gda_fail(GDA_ERR_INVALID, "a rank must be in its own set of peers");
}

/* Names say nothing: containers share a kernel under different ones, and clones share one name. */
static gda_status lowest_on_this_host(const gda_comm *comm, int *lowest)
{
    for (const struct gda_net_peer *peer = comm->peers;; peer++) {
        const struct gda_peer_info *info = &comm->peer_info[peer->rank];
        *lowest = peer->rank;
        if (gda_same_process(info, &comm->peer_info[comm->handle.rank]))
            return GDA_OK;
        int fd = gda_unix_connect(info->ipc_address, SOCK_SEQPACKET);
        if (fd >= 0)
            close(fd);
        if (fd >= 0 || errno == EAGAIN)
            return GDA_OK;
        if (errno != ECONNREFUSED && errno != EACCES)
            return gda_fail_errno("cannot tell whether rank %d is on this host", peer->rank);
    }
}

gda_status gda_find_hosts(gda_comm *comm, gda_status mine)
{
    int lowest = 0;

    if (mine == GDA_OK)
        mine = lowest_on_this_host(comm, &lowest);
    GDA_TRY(
        gda_bootstrap_gather(comm, GDA_STEP_CREATE, mine, &lowest, sizeof lowest, &comm->host_of));
    for (int rank = 0; rank < comm->handle.size; rank++)
        if (comm->host_of[rank] < 0 || comm->host_of[rank] > rank)
            return gda_fail(GDA_ERR_MISMATCH, "the exchange has garbled what rank %d said", rank);
    return GDA_OK;
}

/* A host's ranks go in order: `span` to a run that map each other, and `most` to a team. */
static void place_ranks(gda_comm *comm, int most, int span, int *scratch)
{
    int size = comm->handle.size, self = comm->handle.rank, own_run = 0;
    int *places = scratch, *counts = scratch + size, *latest = counts + size;

    comm->teams = comm->largest_team = comm->local_count = 0;
    for (int rank = 0; rank < size; rank++) {
        int host = comm->host_of[rank];
        places[rank] = counts[host]++;
        if (places[rank] % most == 0)
            latest[host] = comm->teams++;
        comm->team_of[rank] = latest[host];
        if (places[rank] % most >= comm->largest_team)
            comm->largest_team = places[rank] % most + 1;
        own_run = rank == self ? places[rank] / span : own_run;
    }
    for (int rank = 0; rank < size; rank++)
        if (comm->host_of[rank] == comm->host_of[self] && places[rank] / span == own_run)
            comm->local_ranks[comm->local_count++] = rank;
}

gda_status gda_form_teams(gda_comm *comm, bool alone)
{
    const gda_comm_options *options = &comm->options;
    gda_dev_comm *handle = &comm->handle;
    int most = options->team_size ? (int)options->team_size : GDA_MAX_TEAM;
    int *scratch = calloc(3 * (size_t)handle->size, sizeof *scratch);

    free(comm->team_of);
    comm->team_of = calloc((size_t)handle->size, sizeof *comm->team_of);
    if (!scratch || !comm->team_of) {
        free(scratch);
        return gda_out_of_memory();
    }
    most = alone || !(options->paths & GDA_PATH_MAPPED) ? 1 : most;
    place_ranks(comm, most,
                !alone && options->paths & GDA_PATH_COPY ? GDA_MAX_TEAM / most * most : most,
                scratch);
    free(scratch);

    handle->members = 0;
    for (struct gda_net_peer *peer = comm->peers; peer < comm->peers + handle->connected; peer++)
        *peer = (struct gda_net_peer){.rank = peer->rank, .local_index = -1};
    for (int local = 0; local < comm->local_count; local++) {
        struct gda_net_peer *peer = gda_peer_of(comm, comm->local_ranks[local]);
        peer->local_index = local;
        if (peer == comm->own_peer) {
            comm->local_self = local;
            handle->member = handle->members;
        }
        if (comm->team_of[peer->rank] != comm->team_of[handle->rank])
            continue;
        peer->path = GDA_PATH_MAPPED;
        peer->signals_on_gpu = comm->device >= 0;
        handle->members++;
    }
    comm->team = comm->local_ranks + (comm->local_self - handle->member);
    if (!alone && options->paths & GDA_PATH_MAPPED && handle->members < handle->connected)
        gda_skip_path(
            comm, GDA_PATH_MAPPED, "%s",
            handle->members == most
                ? "the team is full"
                : "not every peer is on this host, as this user and in this network namespace");
    return GDA_OK;
}

#include "dataplane/bootstrap/teams.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dataplane/memory/ipc.h"

static int by_rank(const void *a, const void *b)
{
    int left = ((const struct gda_link *)a)->rank, right = ((const struct gda_link *)b)->rank;
    return (left > right) - (left < right);
}

struct gda_link *gda_link_to(const gda_comm *comm, int rank)
{
    if (comm->handle.connected == comm->handle.size && rank >= 0 && rank < comm->handle.size)
        return &comm->links[rank];
    return bsearch(&(struct gda_link){.rank = rank}, comm->links, (size_t)comm->handle.connected,
                   sizeof *comm->links, by_rank);
}

gda_status gda_list_peers(gda_comm *comm, const gda_comm_options *options, uint64_t *digest)
{
    int count = options->peers ? options->peer_count : options->size;

    if (count < 1 || count > options->size)
        return gda_fail(GDA_ERR_INVALID, "%d peers cannot be this rank and some of %d others",
                        count, options->size - 1);
    comm->links = calloc((size_t)count, sizeof *comm->links);
    if (!comm->links)
        return gda_out_of_memory();
    for (int i = 0; i < count; i++)
        comm->links[i].rank = options->peers ? options->peers[i] : i;
    qsort(comm->links, (size_t)count, sizeof *comm->links, by_rank);
    for (int i = 0; i < count; i++) {
        int rank = comm->links[i].rank;
        if (rank < 0 || rank >= options->size || (i && rank == comm->links[i - 1].rank))
            return gda_fail(GDA_ERR_INVALID, "peer %d is listed twice, or is not one of %d ranks",
                            rank, options->size);
        *digest = (*digest + (uint64_t)rank + 1) * UINT64_C(0x9e3779b97f4a7c15);
        *digest ^= *digest >> 29;
    }
    comm->handle.connected = count;
    comm->own_link = gda_link_to(comm, options->rank);
    return comm->own_link ? GDA_OK
                          : gda_fail(GDA_ERR_INVALID, "a rank must be in its own set of peers");
}

/* Names say nothing: containers share a kernel under different ones, and clones share one name. */
static gda_status lowest_on_this_host(const gda_comm *comm, int *lowest)
{
    for (const struct gda_link *link = comm->links;; link++) {
        const struct gda_card *card = &comm->cards[link->rank];
        *lowest = link->rank;
        if (gda_same_process(card, &comm->cards[comm->handle.rank]))
            return GDA_OK;
        int line = gda_unix_connect(card->mailbox, SOCK_SEQPACKET);
        if (line >= 0)
            close(line);
        if (line >= 0 || errno == EAGAIN)
            return GDA_OK;
        if (errno != ECONNREFUSED && errno != EACCES)
            return gda_fail_errno("cannot tell whether rank %d is on this host", link->rank);
    }
}

gda_status gda_find_hosts(gda_comm *comm, gda_status mine)
{
    int lowest = 0;

    if (mine == GDA_OK)
        mine = lowest_on_this_host(comm, &lowest);
    GDA_TRY(gda_gather(comm, GDA_STEP_CREATE, mine, &lowest, sizeof lowest, &comm->host_of));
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

    comm->teams = comm->largest_team = comm->near_count = 0;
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
            comm->near[comm->near_count++] = rank;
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
    for (struct gda_link *link = comm->links; link < comm->links + handle->connected; link++)
        *link = (struct gda_link){.rank = link->rank, .near = -1};
    for (int near = 0; near < comm->near_count; near++) {
        struct gda_link *link = gda_link_to(comm, comm->near[near]);
        link->near = near;
        if (link == comm->own_link) {
            comm->near_self = near;
            handle->member = handle->members;
        }
        if (comm->team_of[link->rank] != comm->team_of[handle->rank])
            continue;
        link->path = GDA_PATH_MAPPED;
        link->inbox_on_gpu = comm->device >= 0;
        handle->members++;
    }
    comm->team = comm->near + (comm->near_self - handle->member);
    if (!alone && options->paths & GDA_PATH_MAPPED && handle->members < handle->connected)
        gda_pass_over(
            comm, GDA_PATH_MAPPED, "%s",
            handle->members == most
                ? "the team is full"
                : "not every peer is on this host, as this user and in this network namespace");
    return GDA_OK;
}

/* Finds which ranks share a host, and which map each other's memory. */
#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>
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
 * `latest` has room for each group's newest team, and `sizes` for each team's size. */
static void place_ranks(struct gda_bootstrap *boot, const int *group_of, int most, int span,
                        int *latest, int *sizes)
{
    int self = boot->rank, place = 0;

    boot->teams = boot->largest_team = boot->local_count = 0;
    boot->smallest_team = most;
    for (int rank = 0; rank < boot->size; rank++) {
        int *after = &latest[group_of[rank]]; /* one more than the team's number */
        if (!*after || sizes[*after - 1] == most)
            *after = ++boot->teams;
        boot->team_of[rank] = *after - 1;
        sizes[*after - 1]++;
        if (group_of[rank] != group_of[self])
            continue;
        if (place++ % span == 0 && rank <= self)
            boot->local_count = 0;
        if (boot->local_count < span)
            boot->local_ranks[boot->local_count++] = rank;
    }
    for (int team = 0; team < boot->teams; team++) {
        boot->largest_team = MAX(boot->largest_team, sizes[team]);
        boot->smallest_team = MIN(boot->smallest_team, sizes[team]);
    }
}

/* Leaves only the team and the rail as peers, and numbers the places that teams lack. */
static gda_status keep_to_rail(struct gda_bootstrap *boot)
{
    size_t size = (size_t)boot->size;

    free(boot->member_of);
    boot->member_of = calloc(size + 2 * (size_t)boot->teams, sizeof *boot->member_of);
    if (!boot->member_of)
        return gda_out_of_memory();
    boot->rail_peers = boot->member_of + size;
    int *placed = boot->rail_peers + boot->teams;
    for (int rank = 0; rank < boot->size; rank++) {
        int team = boot->team_of[rank], member = boot->member_of[rank] = placed[team]++;
        if (member == boot->member)
            boot->rail_peers[team] = rank;
        boot->listed[rank] = member == boot->member || team == boot->team_of[boot->rank];
    }
    for (int team = 0, next = boot->size; team < boot->teams; team++) {
        if (boot->member >= placed[team])
            boot->rail_peers[team] = next + boot->member - placed[team];
        if (team == boot->team_of[boot->rank])
            boot->lacked_places = next - placed[team];
        next += boot->largest_team - placed[team];
    }
    boot->forwards = boot->teams > 1 && boot->largest_team > 1;
    return GDA_OK;
}

gda_status gda_form_teams(struct gda_bootstrap *boot, const int *group_of)
{
    const gda_comm_options *options = &boot->options;
    int most = options->paths & GDA_PATH_MAPPED ? (int)options->team_size : 1;
    int span = options->paths & GDA_PATH_COPY ? GDA_MAX_TEAM / most * most : most;

    free(boot->team_of);
    boot->team_of = malloc((size_t)boot->size * sizeof *boot->team_of);
    int *scratch = boot->team_of ? calloc(2 * (size_t)boot->size, sizeof *scratch) : NULL;
    if (!scratch)
        return gda_out_of_memory();
    place_ranks(boot, group_of, most, span, scratch, scratch + boot->size);
    free(scratch);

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
    return options->cross_nic == GDA_SWITCH_OFF && boot->complete ? keep_to_rail(boot) : GDA_OK;
}

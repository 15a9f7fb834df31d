/* Turns the levels of teams into tables of ranks, and connects those that a collective needs. */
#include <stdlib.h>

#include "dataplane/collectives/collectives.h"

/* The ranks, sorted by team. */
struct team_table {
    int *ranks, *first;
};

static int rank_in(struct team_table table, int team, unsigned member)
{
    if (team < 0 || (int)member >= table.first[team + 1] - table.first[team])
        return -1;
    return table.ranks[table.first[team] + (int)member];
}

/* `first` is zeroed. */
static void sort_ranks(struct gda_collectives *state, struct team_table table)
{
    const struct gda_bootstrap *boot = state->boot;

    for (int rank = 0; rank < boot->size; rank++)
        state->seats[rank].member = (uint16_t)table.first[boot->team_of[rank] + 1]++;
    for (int team = 0; team < boot->teams; team++)
        table.first[team + 1] += table.first[team];
    for (int rank = 0; rank < boot->size; rank++) {
        struct gda_seat *seat = &state->seats[rank];
        const int *first = &table.first[boot->team_of[rank]];
        seat->team = (uint32_t)boot->team_of[rank];
        seat->members = (uint16_t)(first[1] - first[0]);
        table.ranks[*first + seat->member] = rank;
    }
}

static void list_neighbours(struct gda_collectives *state, struct team_table table,
                            int32_t *by_position)
{
    const struct gda_levels *levels = &state->limits.levels;
    struct gda_seat self = state->inter.seat;
    struct gda_team_path path = gda_team_path_of(levels, self.team);
    struct gda_schedule schedule = gda_schedule_of(
        &state->limits, &(struct gda_inter_request){GDA_FUNC_BARRIER, .self = self});

    for (int level = 0; level <= levels->top; level++) {
        const struct gda_level *group = &schedule.levels[level];
        for (int entry = 0; entry < group->size - 1; entry++) {
            unsigned position = (unsigned)gda_position_in_turn(group, entry);
            int team = (int)gda_neighbour_team(levels, path, level, position);
            state->neighbours[state->neighbour_count++] = by_position[group->first + position] =
                rank_in(table, team, self.member);
        }
    }
}

static void list_slice_owners(const struct gda_limits *limits, struct team_table table,
                              int32_t *owners)
{
    const struct gda_levels *levels = &limits->levels;
    unsigned rails = limits->shape.fewest;

    for (unsigned pass = 0; pass < gda_passes(limits); pass++) {
        for (unsigned piece = 0; piece < levels->pieces; piece++) {
            int team = gda_team_of_piece(levels, pass, piece);
            for (unsigned rail = 0; rail < rails; rail++)
                *owners++ = rank_in(table, team, (pass >> levels->pass_bits) * rails + rail);
        }
    }
}

static void list_rail_peers(struct gda_collectives *state, struct team_table table,
                            int32_t *by_team)
{
    struct gda_seat self = state->inter.seat;

    for (unsigned team = 0; team < state->limits.shape.teams; team++) {
        by_team[team] = team == self.team ? -1 : rank_in(table, (int)team, self.member);
        if (by_team[team] >= 0)
            state->rail_peers[state->rail_peer_count++] = by_team[team];
    }
}

/* The kernels' tables are seats | neighbours | slice owners | rail peers. The host's lists follow.
 */
gda_status gda_inter_team_open(struct gda_collectives *state)
{
    const struct gda_limits *limits = &state->limits;
    struct gda_inter_call *inter = &state->inter;
    size_t ranks = limits->shape.ranks, teams = limits->shape.teams;
    size_t positions = limits->levels.first[limits->levels.top + 1];
    size_t peers_at =
        positions + (size_t)gda_passes(limits) * limits->levels.pieces * limits->shape.fewest;
    size_t seat_bytes = ranks * sizeof *state->seats;
    size_t bytes = seat_bytes + (peers_at + teams) * sizeof(int32_t);
    int *sorted = calloc(ranks + teams + 1, sizeof *sorted);
    const char *shown = NULL;

    state->seats = calloc(1, bytes + (positions + teams) * sizeof(int));
    if (!sorted || !state->seats) {
        free(sorted);
        return gda_out_of_memory();
    }
    struct team_table table = {sorted, sorted + ranks};
    int32_t *tables = (int32_t *)(state->seats + ranks);
    state->neighbours = tables + peers_at + teams;
    state->rail_peers = state->neighbours + positions;
    sort_ranks(state, table);
    inter->seat = state->seats[state->boot->rank];
    list_neighbours(state, table, tables);
    list_slice_owners(limits, table, tables + positions);
    list_rail_peers(state, table, tables + peers_at);
    free(sorted);
    GDA_TRY(gda_mirror(state->device, state->seats, bytes, &state->tables, &shown));

    inter->seats = (const struct gda_seat *)shown;
    inter->neighbours = (const int32_t *)(shown + seat_bytes);
    inter->slice_owners = inter->neighbours + positions;
    inter->rail_peers = inter->neighbours + peers_at;
    inter->block_bytes = gda_inter_block_bytes(limits);
    inter->signature_set_bytes = gda_signature_set_bytes(limits);
    inter->pairs_at = gda_policy_areas(limits).inter_slots;
    inter->pair_bytes = limits->shape.largest * (GDA_CELL_HEAD + limits->all_to_all_chunk);
    inter->teams = limits->shape.teams;
    return GDA_OK;
}

/* A barrier follows the program's own puts, which may go to any peer. */
gda_status gda_inter_team_connect(struct gda_collectives *state, enum gda_func func)
{
    bool exchanges = func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V;

    if (exchanges && !state->limits.all_to_all_chunk)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%d ranks are too many to stage for",
                        state->boot->size);
    if (exchanges)
        return gda_net_connect(state->rma->net, state->rail_peers, state->rail_peer_count);
    if (func == GDA_FUNC_BARRIER)
        return gda_net_connect_all(state->rma->net);
    return gda_net_connect(state->rma->net, state->neighbours, state->neighbour_count);
}

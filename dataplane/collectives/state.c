/* Sets up and takes down what a communicator's collectives need. */
#include "dataplane/collectives/state.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE 4096

/* The process's open communicators on GPUs. */
static struct gda_collectives *residents;
static pthread_mutex_t residents_lock = PTHREAD_MUTEX_INITIALIZER;

/* The teams' ranks, one team after another. */
struct team_table {
    int teams;
    int *first; /* by team, and one more */
    int *ranks;
};

static gda_status list_teams(const gda_comm *comm, struct team_table *table)
{
    int size = comm->handle.size, *first = calloc(2 * (size_t)size + 2, sizeof *first);

    if (!first)
        return gda_out_of_memory();
    *table = (struct team_table){comm->teams, first, first + size + 2};
    for (int rank = 0; rank < size; rank++)
        first[comm->team_of[rank] + 2]++;
    for (int team = 1; team < table->teams; team++)
        first[team + 1] += first[team];
    for (int rank = 0; rank < size; rank++)
        table->ranks[first[comm->team_of[rank] + 1]++] = rank;
    return GDA_OK;
}

static int team_size(const struct team_table *table, int team)
{
    return table->first[team + 1] - table->first[team];
}

/* Everything that does not depend on where memory will be. Counts in words from `first`. */
static size_t lay_out(gda_comm *comm, size_t first)
{
    const struct gda_limits *limits = &comm->limits;
    struct gda_collectives *state = comm->collectives;
    struct gda_areas areas = gda_policy_areas(limits);
    size_t boxes = first + GDA_LINE * limits->staged_blocks;
    unsigned box_words = (2 * (limits->packet_units + 2) + GDA_LINE - 1) / GDA_LINE * GDA_LINE;
    size_t near_at =
        8 * (boxes + GDA_MAILBOX(limits->shape.members, limits->staged_blocks, 0, 0) * box_words);

    state->large.common = (struct gda_common){.boxes = (uint32_t)boxes, .box_words = box_words};
    state->large.staging = (struct gda_staging){
        .near_at = near_at,
        .near_bytes = areas.intra_block,
        .far_bytes = areas.inter_block,
        .chunk = limits->chunk,
        .exchange_chunk = limits->exchange_chunk,
        .team = comm->team_of[comm->handle.rank],
        .teams = (int32_t)limits->shape.teams,
        .slots = (int32_t)limits->slots,
    };
    state->pipes = (gda_dev_pipes){
        .near_bytes = limits->intra_ring,
        .far_bytes = limits->inter_ring,
        .share_bits = limits->pipe_share_bits,
        .near_at = near_at + limits->staged_blocks * areas.intra_block,
        .far_at = limits->staged_blocks * areas.inter_block,
    };
    state->list_at = (state->pipes.near_at + areas.intra_pipes) / 8;
    size_t strands = 2 * (size_t)comm->handle.size;
    strands = strands < GDA_MAX_TRANSFERS ? strands : GDA_MAX_TRANSFERS;
    return state->list_at - first +
           (GDA_MAX_TRANSFERS * sizeof(struct gda_listed) +
            limits->pipes * strands * sizeof(struct gda_strand)) /
               8;
}

gda_status gda_collectives_plan(gda_comm *comm, size_t first, size_t *words)
{
    const struct gda_peer_info *own = &comm->peer_info[comm->handle.rank];
    struct team_table table;

    GDA_TRY(list_teams(comm, &table));
    struct gda_shape shape = {
        .gpu = own->gpu,
        .ranks = (unsigned)comm->handle.size,
        .teams = (unsigned)table.teams,
        .members = (unsigned)comm->handle.members,
        .fewest = (unsigned)comm->handle.members,
        .fixed_blocks = own->fixed_blocks,
    };
    for (int team = 0; team < table.teams; team++)
        if ((unsigned)team_size(&table, team) < shape.fewest)
            shape.fewest = (unsigned)team_size(&table, team);
    free(table.first);

    comm->limits = gda_policy_limits(shape);
    comm->collectives = calloc(1, sizeof *comm->collectives);
    if (!comm->collectives)
        return gda_out_of_memory();
    *words = lay_out(comm, first);
    return GDA_OK;
}

/* The rank at place p of the roster has member p % n as its deputy in a team of n, in slot p / n.
 * So equal teams pair off member by member, as their NICs' rails do. */
static void fill_tables(gda_comm *comm, const struct team_table *table, struct gda_route *routes,
                        struct gda_partner *rail_peers, struct gda_partner *remote_owners)
{
    struct gda_staging *staging = &comm->collectives->large.staging;
    int members = comm->handle.members, self = comm->handle.member;
    int own_place = table->first[staging->team] + self, size = comm->handle.size;

    for (int i = 1; i <= size; i++) {
        int place = (own_place + i) % size, rank = table->ranks[place], team = comm->team_of[rank];
        int member = team == staging->team ? place - table->first[team] : -1;
        routes[rank] = (struct gda_route){team, member, member < 0 ? place % members : member,
                                          place / members};
        if (routes[rank].holder == self)
            remote_owners[staging->ward_count++] = (struct gda_partner){rank, routes[rank].slot};
    }
    staging->ward_count--; /* the last is this rank itself */
    for (int team = 0; team < table->teams; team++) {
        int count = team_size(table, team);
        assert(count > 0);
        rail_peers[team] = (struct gda_partner){
            table->ranks[table->first[team] + own_place % count], own_place / count};
    }
}

static gda_status write_tables(gda_comm *comm)
{
    struct gda_collectives *state = comm->collectives;
    struct gda_staging *staging = &state->large.staging;
    size_t size = (size_t)comm->handle.size, rail_peers_at = size * sizeof(struct gda_route);
    size_t remote_owners_at = rail_peers_at + (size_t)staging->teams * sizeof(struct gda_partner);
    size_t bytes = remote_owners_at + size * sizeof(struct gda_partner);
    struct team_table table;

    GDA_TRY(list_teams(comm, &table));
    char *tables = calloc(1, bytes);
    if (tables)
        fill_tables(comm, &table, (struct gda_route *)tables,
                    (struct gda_partner *)(tables + rail_peers_at),
                    (struct gda_partner *)(tables + remote_owners_at));
    gda_status status =
        tables ? gda_upload(comm, tables, bytes, &state->tables) : gda_out_of_memory();
    free(tables);
    free(table.first);
    GDA_TRY(status);
    staging->routes = (const struct gda_route *)state->tables.base;
    staging->deputies = (const struct gda_partner *)(state->tables.base + rail_peers_at);
    staging->wards = (const struct gda_partner *)(state->tables.base + remote_owners_at);
    return GDA_OK;
}

static gda_status open_activity(gda_comm *comm)
{
    struct gda_collectives *state = comm->collectives;
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (page == MAP_FAILED)
        return gda_out_of_memory();
    state->activity = page;
    return comm->backend->pin(page, PAGE, (void **)&state->activity_device_ptr);
}

/* A communicator that is made beside another, as by a split, leaves room for that one's ranks. */
static gda_status take_share(gda_comm *comm, unsigned *share)
{
    const struct gda_peer_info *peer_info = comm->peer_info, *own = &peer_info[comm->handle.rank];
    struct gda_collectives *state = comm->collectives;
    unsigned sharers = 0;

    if (!own->gpu)
        return GDA_OK;
    for (const struct gda_peer_info *other = peer_info; other < peer_info + comm->handle.size;
         other++)
        sharers += memcmp(own->uuid, other->uuid, sizeof own->uuid) == 0;
    pthread_mutex_lock(&residents_lock);
    for (const struct gda_collectives *other = residents; other; other = other->next)
        if (memcmp(own->uuid, other->uuid, sizeof own->uuid) == 0 && other->sharers > sharers)
            sharers = other->sharers;
    state->sharers = sharers;
    memcpy(state->uuid, own->uuid, sizeof state->uuid);
    state->next = residents;
    residents = state;
    pthread_mutex_unlock(&residents_lock);

    *share = gda_policy_share(own->capacity, sharers);
    return *share ? GDA_OK
                  : gda_fail(GDA_ERR_UNSUPPORTED, "%u ranks share GPU %s, which holds %u blocks",
                             sharers, own->bus_id, own->capacity);
}

/* Where the engine cannot reach GPU memory, its calls to the GPU could wait behind a kernel. */
static gda_status open_inter_team_window(gda_comm *comm)
{
    struct gda_collectives *state = comm->collectives;
    gda_window_options options = {sizeof options,
                                  .flags = comm->stage_on_host ? GDA_WINDOW_HOST : 0};
    gda_window *window = NULL;

    if (comm->teams == 1)
        return GDA_OK;
    if (comm->handle.connected > comm->handle.members)
        options.bytes = state->pipes.far_at + gda_policy_areas(&comm->limits).inter_pipes;
    GDA_TRY(gda_window_create(comm, &options, &window));
    if (!window->handle.mapped)
        return gda_fail(GDA_ERR_UNSUPPORTED, "a team could not map its collectives' staging");
    state->large.staging.far = state->pipes.far = window->handle;
    return GDA_OK;
}

gda_status gda_collectives_open(gda_comm *comm)
{
    struct gda_collectives *state = comm->collectives;
    struct gda_limits *limits = &comm->limits;
    unsigned share = limits->blocks, *shares = NULL;

    gda_status status = take_share(comm, &share);
    if (status == GDA_OK)
        status = write_tables(comm);
    if (status == GDA_OK)
        status = open_activity(comm);
    GDA_TRY(gda_bootstrap_gather(comm, GDA_STEP_CREATE, status, &share, sizeof share, &shares));
    for (int rank = 0; rank < comm->handle.size; rank++)
        limits->blocks = shares[rank] < limits->blocks ? shares[rank] : limits->blocks;
    free(shares);

    state->large.common.activity = state->activity_device_ptr;
    state->large.common.comm = state->pipes.comm = comm->handle;
    state->small.common = state->large.common;
    state->pipes.blocks = limits->pipes < limits->blocks ? limits->pipes : limits->blocks;
    state->pipes.usual_blocks = gda_policy_blocks(limits, UINT64_MAX);
    if (state->pipes.usual_blocks > state->pipes.blocks)
        state->pipes.usual_blocks = state->pipes.blocks;
    return open_inter_team_window(comm);
}

void gda_collectives_close(gda_comm *comm)
{
    struct gda_collectives *state = comm->collectives, **entry = &residents;

    if (!state)
        return;
    pthread_mutex_lock(&residents_lock);
    while (*entry && *entry != state)
        entry = &(*entry)->next;
    if (*entry)
        *entry = state->next;
    pthread_mutex_unlock(&residents_lock);
    if (state->activity_device_ptr)
        comm->backend->unpin(state->activity);
    if (state->activity)
        munmap(state->activity, PAGE);
    if (state->tables.base)
        comm->backend->free(&state->tables);
    free(state->premuls);
    free(state);
}

gda_status gda_launch_in_order(gda_comm *comm, unsigned kernel, unsigned blocks, unsigned lanes,
                               const void *args, void *stream)
{
    int outer;

    GDA_TRY(gda_comm_status(comm));
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    gda_status status = comm->backend->queue_launch(
        comm->queue, kernel, gda_policy_grid(&comm->limits, blocks), lanes, args, stream);
    comm->backend->leave(outer);
    /* On a GPU the kernel is only queued, and a fault may well come from a later call. */
    return status != GDA_OK || comm->limits.shape.gpu ? status : gda_comm_status(comm);
}

const char *gda_site_name(unsigned site)
{
    static const char *const names[GDA_SITES] = {
        [GDA_IN_NO_CALL] = "a call",
        [GDA_IN_RING] = "a full queue",
        [GDA_IN_DETOUR] = "a detour through the engine",
        [GDA_IN_TRANSPORT] = "a transport",
        [GDA_IN_BARRIER] = "barrier",
        [GDA_IN_REDUCE_SCATTER] = "reduce_scatter",
        [GDA_IN_ALL_REDUCE] = "all_reduce",
        [GDA_IN_ALL_GATHER] = "all_gather",
        [GDA_IN_BROADCAST] = "broadcast",
        [GDA_IN_REDUCE] = "reduce",
        [GDA_IN_ALL_TO_ALL] = "all_to_all",
        [GDA_IN_ALL_TO_ALL_V] = "all_to_all_v",
        [GDA_IN_SEND] = "send",
        [GDA_IN_RECV] = "recv",
    };
    return site < GDA_SITES ? names[site] : NULL;
}

const char *gda_dispute_name(unsigned dispute)
{
    static const char *const names[GDA_DISPUTES] = {
        [GDA_ON_NOTHING] = "call",
        [GDA_ON_COLLECTIVE] = "collective",
        [GDA_ON_COUNT] = "count",
        [GDA_ON_TYPE] = "type",
        [GDA_ON_OP] = "operation",
        [GDA_ON_ROOT] = "root",
        [GDA_ON_OPTIONS] = "options",
        [GDA_ON_SEND_ROOM] = "send buffer for its part to",
        [GDA_ON_RECV_ROOM] = "receive buffer for the part from",
    };
    return dispute < GDA_DISPUTES ? names[dispute] : NULL;
}

gda_status gda_comm_activity(const gda_comm *comm, gda_activity *activity)
{
    if (!comm || !activity || activity->struct_size < sizeof *activity)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_activity: an argument is NULL, or struct_size is not set");
    const uint64_t *words = comm->collectives->activity;
    uint64_t last = __atomic_load_n(words + GDA_ACTIVITY_CALL, __ATOMIC_RELAXED);
    uint64_t site = __atomic_load_n(words + GDA_ACTIVITY_TRANSFER, __ATOMIC_RELAXED);
    bool busy = last & GDA_BUSY;

    for (int member = 0; member < comm->handle.members && last; member++)
        busy |= __atomic_load_n(words + GDA_ACTIVITY_WAITS + member, __ATOMIC_RELAXED) != 0;
    site = busy ? last % GDA_BUSY : site;
    activity->call = site ? gda_site_name((unsigned)site) : NULL;
    activity->started = last >> 8;
    activity->bytes = __atomic_load_n(&comm->collectives->bytes, __ATOMIC_RELAXED);
    activity->finished = activity->started - busy;
    return GDA_OK;
}

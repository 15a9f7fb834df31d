/* Plans a call for a job that is only described, and adds up its messages. */
#include "dataplane/collectives/describe.h"

#include <sys/param.h>

#include "dataplane/base/options.h"

#define H100_BLOCKS 132U

_Static_assert(sizeof((struct gda_plan_summary *)0)->groups == GDA_LEVELS * sizeof(unsigned),
               "a summary holds every level");

static unsigned largest_team(const struct gda_described_call *call)
{
    const gda_comm_options *options = call->options;
    bool maps = !options->paths || options->paths & GDA_PATH_MAPPED;

    return MIN(!maps ? 1 : options->team_size ? options->team_size : GDA_MAX_TEAM, call->per_host);
}

/* A host's last team has the ranks that are left. */
static unsigned members_of(const struct gda_described_call *call, unsigned team)
{
    unsigned largest = largest_team(call);
    return MIN(largest, call->per_host - team % howmany(call->per_host, largest) * largest);
}

struct gda_limits gda_described_limits(const struct gda_described_call *call)
{
    unsigned largest = largest_team(call), teams = call->hosts * howmany(call->per_host, largest);
    struct gda_limits limits = gda_policy_limits((struct gda_shape){
        .gpu = call->options->memory != GDA_MEMORY_HOST,
        .ranks = call->hosts * call->per_host,
        .teams = teams,
        .members = largest,
        .fewest = members_of(call, teams - 1),
        .fixed_blocks = call->options->blocks,
        .largest = largest,
        .radix = gda_radix_of(call->options),
        .forwards = call->options->cross_nic == GDA_SWITCH_OFF && teams > 1 && largest > 1,
    });
    unsigned paths = call->options->paths;
    bool on_sockets = paths & GDA_PATH_TCP && !(paths & (GDA_PATH_DIRECT | GDA_PATH_VERBS));

    if (limits.shape.gpu && (call->options->gpudirect == GDA_SWITCH_OFF || on_sockets))
        gda_policy_stage_on_host(&limits, on_sockets);
    if (limits.shape.gpu)
        gda_policy_lower(&limits, gda_policy_share(limits.shape, H100_BLOCKS, 1));
    return limits;
}

struct gda_schedule gda_described_schedule(const struct gda_limits *limits,
                                           const struct gda_described_call *call, unsigned team)
{
    bool exchanges = call->func == GDA_FUNC_ALL_TO_ALL;

    return gda_schedule_of(limits, &(struct gda_inter_request){
                                       call->func, exchanges ? 0 : call->bytes, .self.team = team});
}

static bool are_neighbours(const struct gda_levels *levels, unsigned one, unsigned other)
{
    struct gda_team_path a = gda_team_path_of(levels, one), b = gda_team_path_of(levels, other);
    bool owns = true;
    int differences = 0;

    for (int level = 0; level <= levels->top; level++) {
        differences += a.positions[level] != b.positions[level];
        owns &= differences || a.positions[level] < levels->fewest[level];
    }
    return owns && differences == 1;
}

/* Its neighbours, and the ranks that it meets in the ring of teams that every communicator has. */
static unsigned peers_of(const struct gda_limits *limits, const struct gda_described_call *call,
                         unsigned team)
{
    const struct gda_levels *levels = &limits->levels;
    unsigned teams = limits->shape.teams, before = (team + teams - 1) % teams;
    struct gda_schedule schedule = gda_described_schedule(limits, call, team);
    unsigned peers = !are_neighbours(levels, team, before) +
                     !are_neighbours(levels, team, (team + 1) % teams) +
                     MAX(members_of(call, before), members_of(call, team)) - members_of(call, team);

    for (int level = 0; level <= levels->top; level++)
        peers += (unsigned)MAX(schedule.levels[level].size - 1, 0);
    return peers;
}

static void add_messages(struct gda_traffic *traffic, uint64_t bytes, uint64_t times,
                         unsigned channels)
{
    uint32_t stripes = gda_stripes(bytes, channels);
    uint64_t each = gda_stripe_bytes(bytes, stripes);

    if (!bytes || !times)
        return;
    traffic->shortest = MIN(traffic->messages ? traffic->shortest : UINT64_MAX, each);
    traffic->longest = MAX(traffic->longest, bytes - (stripes - 1) * each);
    traffic->messages += times * stripes;
    traffic->bytes += times * bytes;
}

static void add_chunks(struct gda_traffic *traffic, const struct gda_schedule *schedule,
                       struct gda_rail_chunk chunk, uint64_t times, unsigned channels)
{
    for (int number = 0; number < 2 * gda_hops(schedule); number++) {
        struct gda_hop hop = gda_hop_at(schedule, number / 2);
        hop.to_leaves = number % 2;
        if (hop.to_leaves && schedule->levels[hop.level].fan == 1)
            continue;
        const struct gda_level *group = &schedule->levels[hop.level];
        for (int entry = 0; entry < group->size - 1; entry++) {
            int self = group->position, other = gda_position_in_turn(group, entry);
            uint64_t bytes = gda_message_of(schedule, hop, chunk, self, other).bytes;
            add_messages(traffic, bytes, times, channels);
            traffic->signals +=
                times * gda_sends_signature(schedule, hop, chunk, self, other, bytes);
        }
    }
}

/* All of a pass's chunks are alike, but for the last. */
static struct gda_traffic traffic_of(const struct gda_schedule *schedule, unsigned channels)
{
    struct gda_traffic traffic = {0};
    bool sliced = gda_has_slices(schedule);
    uint64_t step = sliced ? schedule->piece : (uint64_t)schedule->rails * schedule->span;
    uint64_t whole = sliced ? howmany(schedule->bytes, step) : schedule->bytes / step;
    struct gda_rail_chunk last = {
        .index = 1, .bytes = sliced ? 0 : MIN(schedule->bytes % step, schedule->span)};
    struct gda_rail_chunk first = gda_rail_chunk_at(schedule, 0, 0);
    struct gda_traffic signatures = {0};

    first.signs = true;
    first.bytes = schedule->agrees_first ? 0 : first.bytes;
    add_chunks(&signatures, schedule, first, schedule->blocks, channels);
    traffic.signals = signatures.signals;
    add_chunks(&traffic, schedule, last, 1, channels);
    for (uint32_t pass = 0; pass < schedule->chunks / schedule->rounds; pass++)
        add_chunks(&traffic, schedule, (struct gda_rail_chunk){0, 1, pass, .bytes = schedule->span},
                   whole, channels);
    for (int level = 0; schedule->has_credits && level <= schedule->top; level++)
        traffic.signals += (uint64_t)schedule->blocks * schedule->chunks *
                           (unsigned)MAX(schedule->levels[level].size - 1, 0);
    return traffic;
}

/* Every place that a team can have in its group is taken in one of the first two groups. */
static void find_busiest(const struct gda_limits *limits, const struct gda_described_call *call,
                         unsigned channels, struct gda_plan_summary *summary)
{
    const struct gda_levels *levels = &limits->levels;
    unsigned candidates = levels->top ? 2 * levels->most[0] : 2;

    for (unsigned team = 0; team < limits->shape.teams; team++) {
        unsigned peers = peers_of(limits, call, team);
        if (team >= candidates && peers <= summary->peers)
            continue;
        struct gda_schedule schedule = gda_described_schedule(limits, call, team);
        struct gda_traffic traffic = traffic_of(&schedule, channels);
        summary->peers = MAX(summary->peers, peers);
        if (!team || traffic.bytes > summary->traffic.bytes)
            summary->traffic = traffic;
    }
}

/* A block sends each other team at least one chunk, which is a bare signal if it is empty. */
static void add_pairs(const struct gda_limits *limits, const struct gda_described_call *call,
                      const struct gda_plan *plan, struct gda_plan_summary *summary)
{
    uint64_t whole = call->bytes / plan->chunk, rest = roundup(call->bytes % plan->chunk, 16);
    uint64_t chunks = whole + (rest > 0), cells = limits->shape.largest;
    unsigned others = limits->shape.teams - 1, channels = MAX(call->options->channels, 1);

    add_messages(&summary->traffic, cells * plan->chunk, whole * others, channels);
    add_messages(&summary->traffic, cells * rest, others, channels);
    summary->traffic.signals += (plan->blocks - MIN(chunks, plan->blocks)) * others;
    summary->chunks = MAX(howmany(chunks, plan->blocks), 1);
    /* The members beyond the smallest team's meet its last one in the ring of teams. */
    summary->peers = others + limits->shape.largest - limits->shape.fewest;
}

unsigned gda_describe(const struct gda_described_call *call, struct gda_plan_summary *summary)
{
    struct gda_limits limits = gda_described_limits(call);
    unsigned channels = MAX(call->options->channels, 1);
    bool exchanges = call->func == GDA_FUNC_ALL_TO_ALL;

    if (exchanges && limits.shape.teams > 1 && !limits.all_to_all_chunk)
        return GDA_KERNELS;
    struct gda_plan plan = gda_plan_of(&limits, call->func, call->bytes);
    *summary = (struct gda_plan_summary){
        .teams = limits.shape.teams,
        .blocks = plan.blocks,
        .staging_bytes = gda_staging_bytes(&limits),
        .nanoseconds = gda_plan_estimate(&limits, call->func, call->bytes),
    };
    if (limits.shape.teams == 1)
        return plan.kernel;

    summary->levels = (unsigned)limits.levels.top + 1;
    for (unsigned level = 0; level < summary->levels; level++)
        summary->groups[level] = limits.levels.most[level];
    summary->chunks = gda_described_schedule(&limits, call, 0).chunks;
    find_busiest(&limits, call, channels, summary);
    if (exchanges) {
        summary->traffic.signals /= gda_described_schedule(&limits, call, 0).blocks;
        summary->traffic.signals *= plan.blocks;
        add_pairs(&limits, call, &plan, summary);
    } else if (call->func == GDA_FUNC_BARRIER) {
        summary->peers = limits.shape.forwards ? limits.shape.teams - 1
                                               : limits.shape.ranks - limits.shape.fewest;
        summary->traffic.signals += summary->traffic.signals + (uint64_t)summary->peers * channels;
    }
    summary->peers = limits.shape.forwards ? limits.shape.teams - 1 : summary->peers;
    return plan.kernel;
}

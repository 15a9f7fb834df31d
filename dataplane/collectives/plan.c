/* Chooses a collective's algorithm and grid from its size and the communicator's shape. */
#include "dataplane/collectives/plan.h"

#include <sys/param.h>

#define PACKET_BLOCKS 16U
/* A block of a two-shot by packets sends at least this many in a trip. */
#define LEAST_PACKETS 256U

static unsigned packet_blocks(const struct gda_limits *limits)
{
    return MIN(limits->blocks, PACKET_BLOCKS);
}

uint64_t gda_one_shot_limit(const struct gda_limits *limits)
{
    return UINT64_C(8) * packet_blocks(limits) * limits->one_shot_units;
}

/* Spreads a slice's packets over the fewest blocks that leave each at most `wanted`. */
static struct gda_plan spread(const struct gda_limits *limits, unsigned kernel, uint64_t slice,
                              unsigned wanted)
{
    unsigned units = slice ? (unsigned)howmany(slice, 8) : 1, blocks = packet_blocks(limits);

    if (blocks > 1) {
        blocks = MIN(howmany(units, wanted), blocks);
        units = howmany(units, blocks);
    }
    return (struct gda_plan){kernel, blocks, limits->lanes, slice, .units = units};
}

/* Every packet gets a lane of its own, if that can be. Idle warps would only slow them. */
static struct gda_plan one_shot(const struct gda_limits *limits, uint64_t bytes)
{
    unsigned members = limits->shape.members;
    unsigned each = MIN(GDA_ONE_SHOT_LANES / members, limits->one_shot_units + 2);
    struct gda_plan plan = spread(limits, GDA_KERNEL_ONE_SHOT, bytes, each > 2 ? each - 2 : 1);

    if (limits->shape.gpu)
        plan.lanes = MIN(roundup((plan.units + 2) * members, 32), GDA_ONE_SHOT_LANES);
    return plan;
}

/* Whether ranks own slices that the collective itself does not have. */
static bool is_unsliced(enum gda_func func)
{
    return func == GDA_FUNC_ALL_REDUCE || func == GDA_FUNC_REDUCE || func == GDA_FUNC_BROADCAST;
}

/* Has no blocks if the call is too large. Between two ranks a second trip would save nothing. */
static struct gda_plan two_shot_packets(const struct gda_limits *limits, enum gda_func func,
                                        uint64_t bytes)
{
    unsigned members = limits->shape.members;
    bool two_trips = is_unsliced(func) && members > 2;
    uint64_t slice = two_trips ? roundup(howmany(bytes, members), 8) : bytes;
    unsigned widest = 1U << (31 - __builtin_clz(GDA_GPU_LANES / members));
    unsigned most = MIN(GDA_LANE_PACKETS * widest, limits->packet_units >> two_trips);

    if (slice > UINT64_C(8) * packet_blocks(limits) * most)
        return (struct gda_plan){0};
    struct gda_plan plan =
        spread(limits, GDA_KERNEL_PACKETS, slice, MIN(LEAST_PACKETS / members, most));
    plan.two_trips = two_trips;
    /* A GPU has lanes to spare, and the CPU gives each as many packets as it takes. */
    unsigned width =
        limits->shape.gpu ? MIN(plan.units, widest) : howmany(plan.units, GDA_LANE_PACKETS);
    while (1U << plan.width_bits < width)
        plan.width_bits++;
    if (limits->shape.gpu)
        plan.lanes = roundup(members << plan.width_bits, 32);
    return plan;
}

/* Has no blocks if the call does not fit. An all-reduce in place needs the second trip even between
 * two ranks. */
static struct gda_plan two_shot_short(const struct gda_limits *limits, enum gda_func func,
                                      uint64_t bytes)
{
    unsigned members = limits->shape.members;
    bool two_trips = func == GDA_FUNC_ALL_REDUCE || (is_unsliced(func) && members > 2);
    uint64_t slice = two_trips ? GDA_SHARE_OF(bytes, members) : bytes;

    if (members < 2 || members > GDA_SHORT_MEMBERS || bytes % 16)
        return (struct gda_plan){0};
    unsigned blocks = MIN(gda_policy_blocks(limits, slice * members / 2), limits->blocks);
    unsigned width_bits = 31U - (unsigned)__builtin_clz(MAX(limits->lanes / members, 1));
    if (GDA_SHARE_OF(slice, blocks) > MIN(16 * GDA_SHORT_COPY_LOADS << width_bits, limits->chunk))
        return (struct gda_plan){0};
    return (struct gda_plan){GDA_KERNEL_SHORT,
                             blocks,
                             limits->lanes,
                             slice,
                             .width_bits = width_bits,
                             .two_trips = two_trips,
                             .chunk = limits->chunk,
                             .reads_results =
                                 limits->reads_results && two_trips && func != GDA_FUNC_BROADCAST};
}

/* A collective that keeps fewer chunks in a slot makes them longer. */
static void size_pipeline(const struct gda_limits *limits, enum gda_func func,
                          struct gda_plan *plan)
{
    unsigned members = limits->shape.members;
    bool spreads = func == GDA_FUNC_ALL_REDUCE || func == GDA_FUNC_ALL_GATHER ||
                   (func == GDA_FUNC_BROADCAST && members > 2);

    /* A result that goes back in its input's cache lines halves their moves between cores. */
    plan->returns_results = limits->returns_results && func == GDA_FUNC_ALL_REDUCE;
    plan->reads_results = limits->reads_results && spreads && !plan->returns_results;
    plan->inputs = func == GDA_FUNC_ALL_GATHER ? 0 : func == GDA_FUNC_BROADCAST ? 1 : members;
    plan->results = plan->reads_results                                   ? 1
                    : spreads || (func == GDA_FUNC_REDUCE && members > 2) ? members
                                                                          : 0;
    /* Where every member has a slice, the steps are long enough with half of the slot. */
    bool one_owner = members == 2 && (func == GDA_FUNC_REDUCE || func == GDA_FUNC_BROADCAST);
    unsigned chunks = MAX(plan->inputs + plan->results, one_owner ? 1 : members);
    plan->chunk *= GDA_SLOT_CHUNKS(members) / chunks;
}

/* A call takes another block once each has long messages, or much to copy. Its chunks are equal. */
static void size_pairwise(const struct gda_limits *limits, uint64_t slice, struct gda_plan *plan)
{
    uint64_t longest = MIN(slice, UINT32_MAX);
    uint64_t wanted = MAX(longest * limits->shape.largest / GDA_BLOCK_MESSAGE,
                          longest * limits->shape.ranks >> 20);

    plan->kernel = GDA_KERNEL_PAIRWISE;
    plan->blocks = MIN(limits->blocks, limits->all_to_all_blocks);
    if (!limits->shape.fixed_blocks)
        plan->blocks = (unsigned)MIN(MAX(wanted, 1), plan->blocks);
    uint64_t share = MAX(howmany(longest, plan->blocks), 1);
    plan->chunk =
        (unsigned)roundup(howmany(share, howmany(share, MAX(limits->all_to_all_chunk, 1))), 16);
}

struct gda_plan gda_plan_large(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    bool exchanges = func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V;
    struct gda_plan plan = {
        .kernel = exchanges ? GDA_KERNEL_ALL_TO_ALL : GDA_KERNEL_TWO_SHOT,
        .lanes = limits->lanes,
        .slice = is_unsliced(func) ? GDA_SHARE_OF(bytes, limits->shape.ranks) : bytes,
        .chunk = limits->chunk,
    };

    /* Only the kernel knows the sizes of varying parts. */
    uint64_t slice = func == GDA_FUNC_ALL_TO_ALL_V ? UINT64_MAX : plan.slice;
    plan.blocks = MIN(gda_policy_blocks(limits, slice), limits->blocks);
    if (limits->shape.teams == 1) {
        size_pipeline(limits, func, &plan);
    } else if (exchanges) {
        size_pairwise(limits, slice, &plan);
    } else {
        plan.kernel = GDA_KERNEL_HIERARCHICAL;
        plan.blocks = gda_schedule_blocks(limits, func, bytes);
    }
    return plan;
}

struct gda_plan gda_plan_of(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    /* Packets do not order other memory, so they cannot serve for a barrier. */
    if (limits->shape.teams > 1 || func == GDA_FUNC_BARRIER || func == GDA_FUNC_ALL_TO_ALL_V)
        return gda_plan_large(limits, func, bytes);
    if (bytes <= gda_one_shot_limit(limits))
        return one_shot(limits, bytes);
    struct gda_plan plan = two_shot_packets(limits, func, bytes);
    if (!plan.blocks)
        plan = two_shot_short(limits, func, bytes);
    return plan.blocks ? plan : gda_plan_large(limits, func, bytes);
}

/* A GPU's are an H100's, and the links' those of its usual host. */
const struct gda_costs *gda_costs_of(struct gda_shape shape)
{
    static const struct gda_costs gpu = {1500, 1200, 3500, 15000, 45, 370, 45},
                                  cpu = {200, 150, 300, 10000, 8, 8, 4};
    return shape.gpu ? &gpu : &cpu;
}

/* The team's work and the network's overlap. */
static uint64_t estimate_by_levels(const struct gda_limits *limits, enum gda_func func,
                                   uint64_t bytes)
{
    const struct gda_costs *costs = gda_costs_of(limits->shape);
    struct gda_schedule schedule =
        gda_schedule_of(limits, &(struct gda_inter_request){func, .bytes = bytes});
    uint64_t moved = bytes * (gda_has_slices(&schedule)     ? limits->shape.ranks
                              : func == GDA_FUNC_ALL_REDUCE ? 2
                                                            : 1);
    uint64_t kept =
        func == GDA_FUNC_BROADCAST || func == GDA_FUNC_REDUCE ? 0 : moved / limits->shape.teams;
    uint64_t trips = (uint64_t)(gda_hops(&schedule) - schedule.one_trip);

    for (int level = 0; level <= schedule.top; level++)
        trips += schedule.levels[level].fan > 1 ? 2 : 0;
    return costs->launch + 2 * costs->fenced_trip + trips * costs->network_trip +
           MAX(moved / MIN(schedule.blocks * costs->block_rate, costs->team_rate),
               (moved - kept) / limits->shape.fewest / costs->network_rate);
}

uint64_t gda_plan_estimate(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    const struct gda_costs *costs = gda_costs_of(limits->shape);
    struct gda_plan plan = gda_plan_of(limits, func, bytes);
    uint64_t ranks = limits->shape.ranks, teams = limits->shape.teams;
    uint64_t phases = func == GDA_FUNC_ALL_REDUCE ? 2 : 1;
    uint64_t sent = func == GDA_FUNC_SEND ? bytes : phases * plan.slice * (ranks - 1);
    uint64_t trips =
        plan.units ? (1U + plan.two_trips) * costs->packet_trip : 2 * costs->fenced_trip;
    uint64_t time =
        costs->launch + trips + sent / MIN(plan.blocks * costs->block_rate, costs->team_rate);

    if (teams <= 1)
        return time;
    if (func != GDA_FUNC_SEND && plan.kernel == GDA_KERNEL_HIERARCHICAL)
        return estimate_by_levels(limits, func, bytes);
    /* The copies into and out of the staging overlap the network's work. */
    return costs->launch + trips + costs->network_trip +
           MAX(2 * sent / MIN(plan.blocks * costs->block_rate, costs->team_rate),
               sent * (teams - 1) / teams / costs->network_rate);
}

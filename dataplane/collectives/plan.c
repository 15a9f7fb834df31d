/* Chooses a collective's algorithm and grid from its size and the communicator's shape. */
#include "dataplane/collectives/plan.h"

#include <sys/param.h>

#define PACKET_BLOCKS 16U
/* More lanes would slow a one-shot's barriers by more than they save. */
#define ONE_SHOT_LANES 256U
/* A block of a two-shot by packets sends at least this many in a trip. */
#define LEAST_PACKETS 512U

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
    unsigned each = MIN(ONE_SHOT_LANES / members, limits->one_shot_units + 2);
    struct gda_plan plan = spread(limits, GDA_KERNEL_ONE_SHOT, bytes, each > 2 ? each - 2 : 1);

    if (limits->shape.gpu)
        plan.lanes = MIN(roundup((plan.units + 2) * members, 32), ONE_SHOT_LANES);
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

    if (slice > UINT64_C(8) * packet_blocks(limits) * (limits->packet_units >> two_trips))
        return (struct gda_plan){0};
    struct gda_plan plan = spread(limits, GDA_KERNEL_PACKETS, slice,
                                  MIN(LEAST_PACKETS / members, limits->packet_units >> two_trips));
    plan.two_trips = two_trips;
    /* One more warp takes the signatures. */
    if (limits->shape.gpu)
        plan.lanes = MIN(roundup(plan.units, 32) + 32, limits->lanes);
    return plan;
}

static struct gda_plan large(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    bool exchanges = func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V;
    struct gda_plan plan = {
        .kernel = exchanges ? GDA_KERNEL_ALL_TO_ALL : GDA_KERNEL_TWO_SHOT,
        .lanes = limits->lanes,
        .slice = is_unsliced(func) ? GDA_SHARE_OF(bytes, limits->shape.ranks) : bytes,
        .chunk = exchanges ? limits->all_to_all_chunk : limits->chunk,
    };

    /* Only the kernel knows the sizes of varying parts. */
    uint64_t slice = func == GDA_FUNC_ALL_TO_ALL_V ? UINT64_MAX : plan.slice;
    plan.blocks = MIN(gda_policy_blocks(limits, slice), limits->blocks);
    if (limits->shape.teams > 1) {
        uint64_t share = MIN(slice / plan.blocks, plan.chunk);
        plan.kernel = exchanges ? GDA_KERNEL_PAIRWISE : GDA_KERNEL_HIERARCHICAL;
        plan.chunk = (unsigned)MIN(roundup(share + 1, 256), plan.chunk);
    }
    return plan;
}

struct gda_plan gda_plan_of(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    /* Packets do not order other memory, so they cannot serve for a barrier. */
    if (limits->shape.teams > 1 || func == GDA_FUNC_BARRIER || func == GDA_FUNC_ALL_TO_ALL_V)
        return large(limits, func, bytes);
    if (bytes <= gda_one_shot_limit(limits))
        return one_shot(limits, bytes);
    struct gda_plan plan = two_shot_packets(limits, func, bytes);
    return plan.blocks ? plan : large(limits, func, bytes);
}

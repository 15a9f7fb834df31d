/* The launch policy. */
#include <stdlib.h>
#include <sys/param.h>

#include <sys/param.h>

#include "dataplane/collectives/describe.h"
#include "tests/support/suite.h"

#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

static struct gda_limits one_team(bool gpu, unsigned members, unsigned fixed_blocks)
{
    return gda_policy_limits(
        (struct gda_shape){gpu, members, 1, members, members, fixed_blocks, members, 0, false});
}

static void the_ladder_rises_with_size(void)
{
    struct gda_limits limits = one_team(true, 8, 0);
    unsigned last = 0;

    for (uint64_t bytes = 1; bytes; bytes *= 2) {
        CU_ASSERT(gda_policy_blocks(&limits, bytes) >= last);
        last = gda_policy_blocks(&limits, bytes);
    }
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, 0), 1);
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, 128 << 10), 16);
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, UINT64_MAX), 64);
}

static void the_algorithm_goes_by_size(void)
{
    struct gda_limits limits = one_team(true, 8, 0), pair = one_team(true, 2, 0);

    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 0).kernel, GDA_KERNEL_ONE_SHOT);
    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 32 << 10).kernel, GDA_KERNEL_PACKETS);
    CU_ASSERT(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 32 << 10).two_trips);
    CU_ASSERT(!gda_plan_of(&pair, GDA_FUNC_ALL_REDUCE, 128 << 10).two_trips);
    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 1 << 20).kernel, GDA_KERNEL_SHORT);
    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 4 << 20).kernel, GDA_KERNEL_TWO_SHOT);
    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_BARRIER, 0).kernel, GDA_KERNEL_TWO_SHOT);
    CU_ASSERT_EQUAL(gda_plan_of(&limits, GDA_FUNC_ALL_REDUCE, 1 << 30).blocks, 16);
}

static void the_cpu_runs_one_block_unless_fixed(void)
{
    struct gda_limits plain = one_team(false, 8, 0), fixed = one_team(false, 8, 3);

    CU_ASSERT_EQUAL(gda_plan_of(&plain, GDA_FUNC_ALL_REDUCE, 1 << 30).blocks, 1);
    CU_ASSERT_EQUAL(gda_plan_of(&fixed, GDA_FUNC_ALL_REDUCE, 1 << 30).blocks, 3);
}

static bool fits_its_buffers(const struct gda_limits *limits, struct gda_plan plan, uint64_t bytes)
{
    uint64_t members = limits->shape.members, covered = UINT64_C(8) * plan.blocks * plan.units;

    if (plan.kernel == GDA_KERNEL_ONE_SHOT)
        return plan.units + 2 <= limits->packet_lead + limits->packet_units &&
               (plan.units + 2) * members <= GDA_PACKET_ITEMS && bytes <= covered;
    if (plan.kernel == GDA_KERNEL_PACKETS)
        return plan.units << plan.two_trips <= limits->packet_units &&
               plan.units <= GDA_LANE_PACKETS << plan.width_bits &&
               members << plan.width_bits <= GDA_GPU_LANES &&
               bytes <= covered * (plan.two_trips ? members : 1);
    if (plan.kernel == GDA_KERNEL_SHORT)
        return GDA_SHARE_OF(plan.slice, plan.blocks) <= limits->chunk &&
               plan.slice <= (uint64_t)plan.blocks * 16 * GDA_SHORT_COPY_LOADS << plan.width_bits &&
               bytes <= plan.slice * (plan.two_trips ? members : 1);
    return plan.chunk &&
           (plan.inputs + plan.results) * plan.chunk <= GDA_SLOT_CHUNKS(members) * limits->chunk &&
           plan.chunk % 16 == 0;
}

static void check_all_sizes(bool gpu, unsigned capacity, unsigned sharers, unsigned fixed_blocks)
{
    struct gda_limits limits = one_team(gpu, sharers * 3, fixed_blocks);
    bool holds = true;

    gda_policy_lower(&limits, gda_policy_share(limits.shape, capacity, sharers));
    for (uint64_t bytes = 0, i = 0; bytes < UINT64_C(1) << 40; bytes += bytes / 5 + 1, i++) {
        struct gda_plan plan =
            gda_plan_of(&limits, i % 2 ? GDA_FUNC_ALL_REDUCE : GDA_FUNC_ALL_GATHER, bytes);
        holds &= fits_its_buffers(&limits, plan, bytes);
        holds &= plan.blocks >= 1 && plan.blocks <= limits.staged_blocks;
        holds &= plan.blocks * sharers <= capacity && plan.lanes >= 1 && plan.lanes <= limits.lanes;
        if (fixed_blocks)
            holds &=
                plan.blocks == fixed_blocks ||
                (plan.blocks < fixed_blocks && (plan.units || fixed_blocks * sharers > capacity));
        else
            holds &= plan.blocks == 1 || (plan.blocks <= 16 && 4 * plan.blocks <= capacity &&
                                          2 * plan.blocks * sharers <= capacity);
    }
    CU_ASSERT(holds);
}

static void every_grid_fits_the_packet_buffers_and_the_budget(void)
{
    static const unsigned capacities[] = {1, 7, 108, 132, 608}, pins[] = {0, 1, 5, 48, 128};
    struct gda_shape usual = {0}, fixed = {.fixed_blocks = 16};

    for (size_t c = 0; c < COUNT_OF(capacities); c++)
        for (unsigned sharers = 1; sharers <= 40 && sharers <= capacities[c]; sharers++)
            for (size_t p = 0; p < 2 * COUNT_OF(pins); p++)
                check_all_sizes(p % 2, capacities[c], sharers, pins[p / 2]);
    CU_ASSERT_EQUAL(gda_policy_share(usual, 132, 1).budget, 33);
    CU_ASSERT_EQUAL(gda_policy_share(usual, 132, 8).launch, 8);
    CU_ASSERT_EQUAL(gda_policy_share(fixed, 132, 8).launch, 16);
    CU_ASSERT_EQUAL(gda_policy_share(usual, 7, 8).resident, 0);
}

static void check_buffering(const struct gda_limits *limits)
{
    gda_dev_pipes pipes = {.usual_blocks = MIN(limits->blocks, limits->pipes),
                           .share_bits = limits->pipe_share_bits};
    unsigned ring =
        limits->shape.teams > 1 ? MIN(limits->intra_ring, limits->inter_ring) : limits->intra_ring;

    for (unsigned bytes = GDA_BUFFERED_BYTES; bytes; bytes -= bytes % 2 ? 4095 : 1)
        CU_ASSERT(roundup(howmany(bytes, gda_pipe_blocks(&pipes, 0, bytes)), 256) <= ring);
}

static void check_staging(struct gda_shape shape)
{
    struct gda_limits limits = gda_policy_limits(shape);

    CU_ASSERT(gda_staging_bytes(&limits) <=
              (shape.teams > 16 ? 4 * howmany(shape.teams, 16384) : 1) * GDA_STAGING_LIMIT);
    CU_ASSERT(limits.intra_ring >= GDA_MIN_PIPE_BYTES);
    CU_ASSERT(shape.teams == 1 || limits.staged_blocks <= GDA_NET_BLOCKS);
    if (!shape.fixed_blocks && shape.ranks <= (shape.gpu ? 94 : 47))
        check_buffering(&limits);
    CU_ASSERT(shape.ranks > 4096 ||
              ((shape.teams == 1 || limits.all_to_all_chunk >= 256) && limits.pipes));

    /* A team's own staging is laid out before the paths are known. */
    for (int on_sockets = 0; shape.gpu && on_sockets < 2; on_sockets++) {
        struct gda_limits later = limits;
        gda_policy_stage_on_host(&later, on_sockets);
        CU_ASSERT(gda_policy_areas(&later).intra_block == gda_policy_areas(&limits).intra_block);
        CU_ASSERT(shape.teams > 16 || gda_staging_bytes(&later) <= GDA_STAGING_LIMIT);
    }

    /* Teams of other sizes must lay out what they share in the same way. */
    shape.members = shape.fewest;
    struct gda_limits other = gda_policy_limits(shape);
    CU_ASSERT(other.chunk == limits.chunk && other.all_to_all_chunk == limits.all_to_all_chunk &&
              other.pipes == limits.pipes && other.inter_ring == limits.inter_ring &&
              other.staged_blocks == limits.staged_blocks && other.net_slot == limits.net_slot);
}

static void staging_is_bounded_whatever_the_ranks(void)
{
    static const unsigned pins[] = {0, 1, 7, 128}, teams[] = {1, 2, 8, 72, 128};

    for (unsigned ranks = 1; ranks <= GDA_MAX_RANKS; ranks += ranks / 2 + 1) {
        for (size_t i = 0; i < 2 * COUNT_OF(pins) * COUNT_OF(teams); i++) {
            unsigned team = teams[i / 2 / COUNT_OF(pins)], members = team < ranks ? team : ranks;
            check_staging((struct gda_shape){i % 2, ranks, (ranks + members - 1) / members, members,
                                             (ranks - 1) % members + 1,
                                             pins[i / 2 % COUNT_OF(pins)], members, 64, ranks % 2});
        }
    }
}

/* Whatever `other` is, it has the same inboxes if it has the same slots. No inbox may overlap what
 * a rank writes itself. */
static bool keeps_to_its_areas(const struct gda_schedule *own, const struct gda_schedule *other)
{
    uint64_t end = own->partials_at + ((uint64_t)own->span << own->wide);
    bool holds = true;

    for (int level = 0; !own->agrees_first && level <= own->top; level++) {
        const struct gda_level *group = &own->levels[level];
        uint64_t part = (uint64_t)group->part << own->wide;
        holds &=
            end + part <= group->inbox_at &&
            (own->slots_at != other->slots_at || group->inbox_at == other->levels[level].inbox_at);
        end = group->inbox_at + (uint64_t)group->size * part;
    }
    return holds && end <= own->slot_bytes;
}

/* Both ends must come to the same message, and it must lie in a slot. */
static bool ends_agree(const struct gda_limits *limits, const struct gda_described_call *call,
                       unsigned team, uint32_t seed)
{
    struct gda_schedule own = gda_described_schedule(limits, call, team);
    struct gda_team_path path = gda_team_path_of(&limits->levels, team);
    struct gda_rail_chunk chunk = gda_rail_chunk_at(&own, seed % own.blocks, seed % own.chunks);
    uint64_t step = gda_has_slices(&own) ? own.piece : (uint64_t)own.rails * own.span;
    bool holds = step * own.rounds * own.blocks >= call->bytes;

    for (int number = 0; number < gda_hops(&own); number++) {
        struct gda_hop hop = gda_hop_at(&own, number);
        const struct gda_level *group = &own.levels[hop.level];
        hop.to_leaves = gda_has_leaves(&own, hop, chunk) && seed >> 29;
        if (group->size < 2)
            continue;
        int from = group->position,
            to = gda_position_in_turn(group, (int)(seed >> 8) % (group->size - 1));
        struct gda_schedule theirs = gda_described_schedule(
            limits, call, gda_neighbour_team(&limits->levels, path, hop.level, (unsigned)to));
        struct gda_byte_range sent = gda_message_of(&own, hop, chunk, from, to);
        holds &= sent.bytes == gda_message_of(&theirs, hop, chunk, from, to).bytes &&
                 gda_sends_signature(&own, hop, chunk, from, to, sent.bytes) ==
                     gda_sends_signature(&theirs, hop, chunk, from, to, sent.bytes);
        holds &= !sent.bytes || (group->relays_data && hop.direction == GDA_UP
                                     ? sent.bytes <= (uint64_t)(group->size - from) * group->part
                                     : sent.at + sent.bytes <= own.span);
    }
    struct gda_schedule mean = gda_schedule_of(
        limits, &(struct gda_inter_request){GDA_FUNC_REDUCE_SCATTER, 2, .self.team = team,
                                            .averages = true, .type = GDA_FLOAT16});
    return holds && keeps_to_its_areas(&own, &mean) && keeps_to_its_areas(&mean, &mean);
}

static void schedules_agree_at_any_scale(void)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER,
                                          GDA_FUNC_ALL_GATHER, GDA_FUNC_BROADCAST, GDA_FUNC_REDUCE};
    unsigned short state[3] = {1, 2, 3};
    bool holds = true;

#define DRAW(bound) ((unsigned)nrand48(state) % (bound))
    for (unsigned round = 0; round < 20000; round++) {
        gda_comm_options options = {.memory = GDA_MEMORY_HOST + round % 2};
        struct gda_described_call call = {funcs[round % COUNT_OF(funcs)], .options = &options};
        options.blocks = DRAW(20);
        options.team_size = DRAW(9);
        options.paths = DRAW(2) ? GDA_PATH_MAPPED | GDA_PATH_TCP : 0;
        options.reduce_order = DRAW(4) ? GDA_REDUCE_ORDER_TREE : GDA_REDUCE_ORDER_SEQUENTIAL;
        options.reduce_radix = 2 + DRAW(63);
        call.bytes = DRAW(1U << 30) >> round / 10 % 31;
        call.hosts = 2 + (DRAW(1U << 16) >> round / 10 % 16);
        call.per_host = 1 + DRAW(12);
        call.bytes /= round % COUNT_OF(funcs) - 1 < 2 ? howmany(call.hosts, 64) : 1;
        struct gda_limits limits = gda_described_limits(&call);
        unsigned team = round % 3 ? DRAW(limits.shape.teams) : 0;
        holds &= ends_agree(&limits, &call, team, DRAW(1U << 30));
    }
    CU_ASSERT(holds);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_ladder_rises_with_size),   TEST(the_cpu_runs_one_block_unless_fixed),
        TEST(the_algorithm_goes_by_size),   TEST(every_grid_fits_the_packet_buffers_and_the_budget),
        TEST(schedules_agree_at_any_scale), TEST(staging_is_bounded_whatever_the_ranks),
    };
    return SUITE_RUN(argc, argv, tests);
}

/* The launch policy. */
#include "dataplane/collectives/policy.h"
#include "devkernels/launch/collectives.h"
#include "tests/support/suite.h"

#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

static struct gda_limits one_team(bool gpu, unsigned members, unsigned fixed_blocks)
{
    return gda_policy_limits((struct gda_shape){gpu, members, 1, members, members, fixed_blocks});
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
    CU_ASSERT_EQUAL(gda_policy_small(&limits, 0).units, 1);
    CU_ASSERT_EQUAL(gda_policy_small(&limits, 1 << 20).units, 0);
}

static void the_cpu_runs_one_block_unless_fixed(void)
{
    struct gda_limits plain = one_team(false, 8, 0), fixed = one_team(false, 8, 3);

    CU_ASSERT_EQUAL(gda_policy_large(&plain, 1 << 30, plain.chunk).blocks, 1);
    CU_ASSERT_EQUAL(gda_policy_large(&fixed, 1 << 30, plain.chunk).blocks, 3);
}

static void check_all_sizes(bool gpu, unsigned capacity, unsigned sharers, unsigned fixed_blocks)
{
    unsigned share = gda_policy_share(capacity, sharers), members = sharers * 3;
    struct gda_limits limits = one_team(gpu, members, fixed_blocks);
    bool holds = true;

    limits.blocks = share < limits.blocks ? share : limits.blocks;
    for (uint64_t bytes = 0; bytes < UINT64_C(1) << 40; bytes += bytes / 3 + 1) {
        struct gda_plan plan = gda_policy_small(&limits, bytes);
        if (plan.units) {
            holds &= plan.units <= limits.packet_units &&
                     (plan.units + 2) * members <= GDA_PACKET_ITEMS &&
                     bytes <= UINT64_C(8) * plan.blocks * plan.units;
        } else {
            plan = gda_policy_large(&limits, bytes, limits.chunk);
            holds &= plan.chunk && plan.chunk <= limits.chunk && plan.chunk % 16 == 0;
            holds &= !fixed_blocks || fixed_blocks > share || plan.blocks == fixed_blocks;
        }
        holds &=
            plan.blocks >= 1 && plan.blocks <= GDA_BARRIERS && plan.blocks <= limits.staged_blocks;
        holds &=
            plan.blocks * sharers <= capacity && (!fixed_blocks || plan.blocks <= fixed_blocks);
        /* Half of what `capacity` counts, so a second communicator fits too. */
        holds &= plan.lanes >= 1 && (gpu + 1) * plan.lanes <= limits.lanes;
    }
    CU_ASSERT(holds);
}

static void every_grid_fits_the_barriers_the_ll_buffers_and_half_the_gpu(void)
{
    static const unsigned capacities[] = {1, 7, 108, 132, 608}, pins[] = {0, 1, 5, 48, 128};

    for (size_t c = 0; c < COUNT_OF(capacities); c++)
        for (unsigned sharers = 1; sharers <= 40 && sharers <= capacities[c]; sharers++)
            for (size_t p = 0; p < 2 * COUNT_OF(pins); p++)
                check_all_sizes(p % 2, capacities[c], sharers, pins[p / 2]);
    CU_ASSERT_EQUAL(gda_policy_share(132, 8), 16);
    CU_ASSERT_EQUAL(gda_policy_share(7, 8), 0);
}

static void check_staging(struct gda_shape shape)
{
    struct gda_limits limits = gda_policy_limits(shape);
    struct gda_areas areas = gda_policy_areas(&limits);

    CU_ASSERT(limits.staged_blocks * (areas.intra_block + areas.inter_block) + areas.intra_pipes +
                  areas.inter_pipes <=
              GDA_STAGING_LIMIT);
    CU_ASSERT(limits.all_to_all_chunk <= limits.chunk && limits.intra_ring >= GDA_MIN_PIPE_BYTES);
    CU_ASSERT(shape.teams == 1 || limits.staged_blocks <= GDA_NET_BLOCKS);
    CU_ASSERT(shape.ranks > 4096 || (limits.all_to_all_chunk >= 256 && limits.pipes));

    /* Teams of other sizes must lay out what they share in the same way. */
    shape.members = shape.fewest;
    struct gda_limits other = gda_policy_limits(shape);
    CU_ASSERT(other.chunk == limits.chunk && other.all_to_all_chunk == limits.all_to_all_chunk &&
              other.pipes == limits.pipes && other.inter_ring == limits.inter_ring &&
              other.staged_blocks == limits.staged_blocks);
}

static void staging_is_bounded_whatever_the_ranks(void)
{
    static const unsigned pins[] = {0, 1, 7, 128}, teams[] = {1, 2, 8, 72, 128};

    for (unsigned ranks = 1; ranks <= GDA_MAX_RANKS; ranks += ranks / 2 + 1) {
        for (size_t i = 0; i < 2 * COUNT_OF(pins) * COUNT_OF(teams); i++) {
            unsigned team = teams[i / 2 / COUNT_OF(pins)], members = team < ranks ? team : ranks;
            check_staging((struct gda_shape){i % 2, ranks, (ranks + members - 1) / members, members,
                                             (ranks - 1) % members + 1,
                                             pins[i / 2 % COUNT_OF(pins)]});
        }
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_ladder_rises_with_size),
        TEST(the_cpu_runs_one_block_unless_fixed),
        TEST(every_grid_fits_the_barriers_the_ll_buffers_and_half_the_gpu),
        TEST(staging_is_bounded_whatever_the_ranks),
    };
    return SUITE_RUN(argc, argv, tests);
}

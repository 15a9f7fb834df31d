/* The launch policy. */
#include "dataplane/collectives/policy.h"
#include "tests/support/suite.h"

static void the_ladder_rises_with_size(void)
{
    struct gda_limits limits = gda_policy_limits(true, 8, 132, 0);
    unsigned last = 0;

    for (uint64_t bytes = 1; bytes; bytes *= 2) {
        CU_ASSERT(gda_policy_blocks(&limits, bytes) >= last);
        last = gda_policy_blocks(&limits, bytes);
    }
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, 0), 1);
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, 128 << 10), 16);
    CU_ASSERT_EQUAL(gda_policy_blocks(&limits, UINT64_MAX), 64);
    CU_ASSERT(gda_policy_plan(&limits, 0).packets);
    CU_ASSERT_FALSE(gda_policy_plan(&limits, 1 << 20).packets);
}

static void the_cpu_runs_one_block_unless_pinned(void)
{
    struct gda_limits plain = gda_policy_limits(false, 8, 128, 0);
    struct gda_limits pinned = gda_policy_limits(false, 8, 128, 3);

    CU_ASSERT_EQUAL(gda_policy_plan(&plain, 1 << 30).blocks, 1);
    CU_ASSERT_EQUAL(gda_policy_plan(&pinned, 1 << 30).blocks, 3);
}

static void check_all_sizes(unsigned capacity, unsigned sharers, unsigned pin)
{
    unsigned share = gda_policy_share(capacity, sharers);
    struct gda_limits limits = gda_policy_limits(true, 8, share, pin);
    bool holds = true;

    for (uint64_t bytes = 0; bytes < UINT64_C(1) << 40; bytes += bytes / 3 + 1) {
        struct gda_plan plan = gda_policy_plan(&limits, bytes);
        holds &= plan.blocks >= 1 && plan.blocks <= GDA_BARRIERS;
        holds &= plan.blocks * sharers <= capacity && (!pin || plan.blocks <= pin);
        holds &= plan.lanes >= 1 && plan.lanes <= limits.lanes;
        if (plan.packets)
            holds &= plan.blocks <= limits.packet_blocks &&
                     bytes <= UINT64_C(8) * plan.blocks * limits.packet_units;
        else if (pin && pin <= share && pin <= GDA_BARRIERS)
            holds &= plan.blocks == pin;
    }
    CU_ASSERT(holds);
}

static void every_grid_fits_the_barriers_the_mailboxes_and_the_gpu(void)
{
    static const unsigned capacities[] = {1, 7, 108, 132, 608}, pins[] = {0, 1, 5, 48, 128, 4096};

    for (size_t c = 0; c < sizeof capacities / sizeof *capacities; c++)
        for (unsigned sharers = 1; sharers <= 40 && sharers <= capacities[c]; sharers++)
            for (size_t p = 0; p < sizeof pins / sizeof *pins; p++)
                check_all_sizes(capacities[c], sharers, pins[p]);
    CU_ASSERT_EQUAL(gda_policy_share(132, 8), 16);
    CU_ASSERT_EQUAL(gda_policy_share(7, 8), 0);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_ladder_rises_with_size),
        TEST(the_cpu_runs_one_block_unless_pinned),
        TEST(every_grid_fits_the_barriers_the_mailboxes_and_the_gpu),
    };
    return SUITE_RUN(argc, argv, tests);
}

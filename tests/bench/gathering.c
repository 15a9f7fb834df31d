/* The benchmark's sums over more ranks than a team holds. One rank is real, and the rest made up,
 * since starting so many takes a small machine most of a minute. */
#include <string.h>

#include "cli/bench/bench.h"
#include "tests/support/suite.h"

#define RANKS (8 * GDA_MAX_TEAM + 1)

static struct bench_device devices[RANKS];
static struct bench_timing timings[RANKS];
static uint64_t spans[RANKS][2];
static void (*make_up)(int rank, void *record);

gda_status share_made_up(gda_comm *comm, const void *mine, size_t bytes,
                         void *all) __asm__("__wrap_gda_comm_share");

gda_status share_made_up(gda_comm *comm, const void *mine, size_t bytes, void *all)
{
    (void)comm;
    (void)mine;
    for (int rank = 0; bytes && rank < RANKS; rank++)
        make_up(rank, (char *)all + (size_t)rank * bytes);
    return GDA_OK;
}

static struct bench_run run_of(const struct bench_config *config)
{
    return (struct bench_run){config, .ranks = RANKS, .devices = devices, .timings = timings,
                              .spans = spans};
}

static void slower_by_rank(int rank, void *record)
{
    *(struct bench_timing *)record = (struct bench_timing){10.0 + rank, rank == RANKS - 1 ? 3 : 0};
}

static void every_rank_counts_in_a_row(void)
{
    static const double expected[] = {
        [BENCH_RANK_ZERO] = 10, [BENCH_MEAN] = 522, [BENCH_FASTEST] = 10, [BENCH_SLOWEST] = 1034};

    make_up = slower_by_rank;
    for (uint64_t average = BENCH_RANK_ZERO; average <= BENCH_SLOWEST; average++) {
        struct bench_config config = {.average = average};
        struct bench_run run = run_of(&config);
        struct bench_timing timing = {0};

        CU_ASSERT_EQUAL(bench_combine(&run, &timing), GDA_OK);
        CU_ASSERT_DOUBLE_EQUAL(timing.micros, expected[average], 1e-6);
        CU_ASSERT_EQUAL(run.wrong, 3);
    }
}

static void copies_for_a_second(int rank, void *record)
{
    /* The second of two hosts has been up for a day longer. */
    uint64_t start = (rank % 2 ? 86401 : 1) * GDA_SECOND;

    devices[rank].lowest_on_host = rank % 2;
    memcpy(record, (uint64_t[]){start, start + GDA_SECOND}, sizeof *spans);
}

static void every_rank_counts_in_the_copy_rate(void)
{
    struct bench_config config = {.op.kind = BENCH_COLLECTIVE, .last = 4096};
    gda_comm_options alone = {sizeof alone, .size = 1, .memory = GDA_MEMORY_HOST};
    struct bench_run run = run_of(&config);
    double rates[2];

    make_up = copies_for_a_second;
    for (int rank = 0; rank < RANKS; rank++)
        devices[rank].gpu = -1;
    CU_ASSERT_EQUAL_FATAL(gda_comm_create(&alone, &run.comm), GDA_OK);
    CU_ASSERT_EQUAL_FATAL(bench_open_device(&run), GDA_OK);
    for (int all = 0; all < 2; all++) {
        run.ranks = all ? RANKS : 1;
        CU_ASSERT_EQUAL(bench_measure_copy(&run), GDA_OK);
        rates[all] = run.copy_rate;
    }
    CU_ASSERT_DOUBLE_EQUAL(rates[1] / rates[0], RANKS, 1e-6);
    CU_ASSERT_EQUAL(gda_comm_destroy(run.comm), GDA_OK);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(every_rank_counts_in_a_row),
        TEST(every_rank_counts_in_the_copy_rate),
    };
    return SUITE_RUN(argc, argv, tests);
}

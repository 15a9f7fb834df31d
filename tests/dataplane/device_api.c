/* The device API, called by threads, warps and blocks. The kernels are in scenarios.c. */
#include "cli/bench/pattern.h"
#include "tests/dataplane/scenarios.h"
#include "tests/dataplane/stage.h"

#ifndef GDA_TEST_GPU
#define scenario_launch_gpu scenario_launch_cpu
#endif

static enum scenario scenario;
static enum grouping grouping;

static void launch(struct rank *self, const struct scenario_args *args)
{
    MUST((on_gpu ? scenario_launch_gpu : scenario_launch_cpu)(args, self->stream));
}

static struct scenario_args set_up(struct rank *self, gda_comm *comm)
{
    gda_window_options options = {sizeof options, NULL, SCENARIO_BYTES, GDA_WINDOW_ACCUMULATE};
    struct scenario_args args = {.grouping = grouping};
    gda_window *window = NULL;

    MUST(gda_comm_handle(comm, &args.comm));
    MUST(gda_window_create(comm, &options, &window));
    MUST(gda_window_handle(window, &args.window));
    MUST(gda_window_alloc(comm, 64 * (size_t)self->rank, &window));
    MUST(gda_window_handle(window, &args.plain));
    args.verdict = (struct verdict *)stage_window(self, sizeof *args.verdict);
    /* The kernel is loaded before any rank's spins. */
    launch(self, &args);
    MUST(gda_comm_sync(comm, self->stream));
    ranks_meet();
    args.scenario = scenario;
    return args;
}

static void play(struct rank *self, const struct scenario_args *args)
{
    struct verdict verdict;

    launch(self, args);
    CHECK((gda_comm_sync(self->comm, self->stream) != GDA_OK) == self->world->fails);
    ranks_copy(self, &verdict, args->verdict, sizeof verdict);
    if (verdict.failed_line)
        gda_fail(GDA_OK, "scenarios.c:%d, grouping %d", (int)verdict.failed_line, grouping);
    CHECK(verdict.checks > 0 && verdict.failed_line == 0);
}

/* The second launch finds the counts that the first one left in device memory. */
static void play_twice(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);

    for (; args.launch < 2; args.launch++) {
        play(self, &args);
        ranks_meet();
    }
}

static void run(enum scenario which, struct world world)
{
    scenario = which;
    world.channels = SCENARIO_CHANNELS;
    for (int by = BY_THREAD; by <= BY_BLOCK; by++) {
        grouping = (enum grouping)by;
        ranks_run(world);
    }
}

static void puts_gets_and_lists_arrive_with_their_signal(void)
{
    run(SCENARIO_RING, (struct world){3, .body = play_twice});
    run(SCENARIO_RING, (struct world){1, .body = play_twice});
}

static void no_accumulate_is_lost(void)
{
    run(SCENARIO_ACCUMULATE, (struct world){4, .body = play_twice});
}

static void packets_carry_any_length(void)
{
    run(SCENARIO_PACKETS, (struct world){2, .body = play_twice});
}

static void a_barrier_shows_what_came_before(void)
{
    run(SCENARIO_BARRIER, (struct world){3, .body = play_twice});
}

static void an_expired_wait_harms_nothing(void)
{
    run(SCENARIO_WAITS, (struct world){1, .body = play_twice});
}

static void an_arrival_is_consumed_once(void)
{
    run(SCENARIO_CONSUMERS, (struct world){2, .body = play_twice});
}

static void refuse(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);
    gda_comm *other = stage_parity_comm(self);
    gda_window *foreign = NULL;
    struct pattern pattern;
    uint64_t wrong = 0;

    MUST(gda_window_alloc(other, 4096, &foreign));
    MUST(gda_window_handle(foreign, &args.foreign));
    pattern_of_inputs(&pattern, GDA_UINT64, GDA_SUM, 1, self->rank, SCENARIO_BYTES / 8);
    MUST(pattern_fill(self->comm, &pattern, args.window.base));
    ranks_meet();
    play(self, &args);
    MUST(pattern_check(self->comm, &pattern, args.window.base, &wrong));
    CHECK(wrong == 0);
    MUST(gda_comm_destroy(other));
}

static void bad_arguments_write_nothing(void)
{
    run(SCENARIO_BAD_ARGUMENTS, (struct world){3, .body = refuse});
}

static void play_in_teams(struct rank *self)
{
    gda_comm *comm = stage_parity_comm(self);
    struct scenario_args args = set_up(self, comm);

    CHECK(gda_comm_path(comm, self->rank % 2) == GDA_PATH_MAPPED);
    CHECK(gda_comm_path(comm, 1 - self->rank % 2) == GDA_PATH_NONE);
    play(self, &args);
    MUST(gda_comm_destroy(comm));
}

static void peers_go_by_rank_and_not_by_place_in_the_team(void)
{
    run(SCENARIO_UNCONNECTED, (struct world){5, .body = play_in_teams});
}

static void abort_on_the_last(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);

    if (self->rank + 1 < self->size) {
        play(self, &args);
    } else {
        ranks_nap(20000);
        gda_comm_abort(self->comm, "out of coffee");
    }
    CHECK_FAILS(gda_comm_status(self->comm), GDA_ERR_ABORTED,
                "rank 3 aborted the communicator: out of coffee");
}

static void an_abort_ends_waits_that_have_no_deadline(void)
{
    run(SCENARIO_ENDLESS_WAITS, (struct world){4, abort_on_the_last, .fails = true});
}

static void wait_alone(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);

    args.comm.watch.timeout = GDA_SECOND / 50;
    if (self->rank == 0) {
        play(self, &args);
        CHECK_FAILS(gda_comm_status(self->comm), GDA_ERR_TIMEOUT,
                    "barrier: rank 0 gave up waiting for rank 1");
    }
    ranks_meet();
    /* The absent rank is told too, and does not sail through on rank 0's arrival. */
    if (self->rank == 1)
        play(self, &args);
}

static void an_expired_barrier_names_the_absent_rank(void)
{
    run(SCENARIO_LONELY_BARRIER, (struct world){2, wait_alone, .fails = true});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(puts_gets_and_lists_arrive_with_their_signal),
        TEST(no_accumulate_is_lost),
        TEST(packets_carry_any_length),
        TEST(a_barrier_shows_what_came_before),
        TEST(an_expired_wait_harms_nothing),
        TEST(an_arrival_is_consumed_once),
        TEST(bad_arguments_write_nothing),
        TEST(peers_go_by_rank_and_not_by_place_in_the_team),
        TEST(an_abort_ends_waits_that_have_no_deadline),
        TEST(an_expired_barrier_names_the_absent_rank),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

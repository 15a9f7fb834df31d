/* The device API, called by threads, warps and blocks. The kernels are in scenarios.c. */
#include <stdio.h>

#include "tests/conformance/conformance.h"
#include "tests/conformance/scenarios.h"

#ifndef GDA_TEST_GPU
#define scenario_launch_gpu scenario_launch_cpu
#endif

static enum scenario scenario;
static enum grouping grouping;

static enum {
    ALLOCATED,
    PINNED,
    FROM_MALLOC, /* which other processes cannot map */
} memory;

static void launch(struct rank *self, const struct scenario_args *args)
{
    MUST((on_gpu ? scenario_launch_gpu : scenario_launch_cpu)(args, self->stream));
}

static struct scenario_args set_up_in(struct rank *self, gda_comm *comm, gda_window *window)
{
    struct scenario_args args = {.grouping = grouping};

    MUST(gda_comm_handle(comm, &args.comm));
    MUST(gda_window_handle(window, &args.window));
    MUST(gda_window_handle(conformance_window(comm, 64 * (size_t)self->rank, 0), &args.plain));
    args.result = gda_window_base(conformance_window(self->comm, sizeof *args.result, 0));
    /* The kernel is loaded before any rank's spins. */
    launch(self, &args);
    MUST(gda_comm_sync(comm, self->stream));
    ranks_barrier();
    args.scenario = scenario;
    return args;
}

static struct scenario_args set_up(struct rank *self, gda_comm *comm)
{
    return set_up_in(self, comm, conformance_window(comm, SCENARIO_BYTES, GDA_WINDOW_ACCUMULATE));
}

static void judge(struct rank *self, const struct scenario_args *args)
{
    struct scenario_result result;

    CHECK((gda_comm_sync(self->comm, self->stream) != GDA_OK) == self->world->fails);
    ranks_copy(self, &result, args->result, sizeof result);
    if (result.failed_line)
        gda_fail(GDA_OK, "scenarios.c:%d, grouping %d", (int)result.failed_line, grouping);
    CHECK(result.checks > 0 && result.failed_line == 0);
}

static void play(struct rank *self, const struct scenario_args *args)
{
    launch(self, args);
    judge(self, args);
}

static void play_once(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);

    play(self, &args);
}

/* The second launch finds the counts that the first one left in device memory. */
static void play_twice(struct rank *self)
{
    bool has_fallback =
        self->comm->boot.options.paths & (GDA_PATH_TCP | GDA_PATH_VERBS | GDA_PATH_DIRECT) &&
        !(self->comm->boot.options.paths & GDA_PATH_COPY);
    gda_window_options options = {sizeof options, NULL, SCENARIO_BYTES, 0};
    gda_window *window = NULL;

    if (memory == FROM_MALLOC && (has_fallback || !(as_processes || by_launcher)))
        options.base = calloc(1, SCENARIO_BYTES);
    /* A GPU's kernels cannot add into host memory, so that takes an engine. */
    if (memory != ALLOCATED && (!on_gpu || has_fallback || scenario != SCENARIO_ACCUMULATE))
        options.flags = GDA_WINDOW_HOST;
    if (scenario == SCENARIO_ACCUMULATE)
        options.flags |= GDA_WINDOW_ACCUMULATE;
    if (!(options.flags & GDA_WINDOW_HOST)) {
        free(options.base);
        options.base = NULL;
    }
    MUST(gda_window_create(self->comm, &options, &window));
    for (struct scenario_args args = set_up_in(self, self->comm, window); args.launch < 2;
         args.launch++) {
        play(self, &args);
        ranks_barrier();
    }
    MUST(gda_window_free(window));
    free(options.base);
}

static void run_by(enum grouping by, enum scenario which, struct world world)
{
    scenario = which;
    grouping = by;
    conformance_run(world);
}

static void run(enum scenario which, struct world world)
{
    for (int by = BY_THREAD; by <= BY_BLOCK; by++)
        run_by((enum grouping)by, which, world);
}

static void puts_gets_and_lists_arrive_with_their_signal(void)
{
    run(SCENARIO_RING, (struct world){3, .body = play_twice});
    run_by(BY_WARP, SCENARIO_RING, (struct world){1, .body = play_twice});
}

static void a_fence_holds_back_every_later_put(void)
{
    run_by(BY_THREAD, SCENARIO_FENCES, (struct world){2, .body = play_twice});
    run_by(BY_BLOCK, SCENARIO_FENCES, (struct world){2, .body = play_twice});
}

static void a_full_queue_drops_nothing(void)
{
    run_by(BY_THREAD, SCENARIO_FLOOD, (struct world){2, .body = play_twice});
}

static void no_accumulate_is_lost(void)
{
    run_by(BY_THREAD, SCENARIO_ACCUMULATE, (struct world){8, .body = play_twice});
    run_by(BY_WARP, SCENARIO_ACCUMULATE, (struct world){3, .body = play_twice});
    run_by(BY_BLOCK, SCENARIO_ACCUMULATE, (struct world){3, .body = play_twice});
}

/* Between processes, malloc's memory takes the proxy fallback, and signals wait for that. */
static void any_host_memory_will_do(void)
{
    for (memory = on_gpu ? PINNED : FROM_MALLOC; memory <= FROM_MALLOC; memory++) {
        run_by(BY_WARP, SCENARIO_RING, (struct world){3, .body = play_twice});
        run_by(BY_WARP, SCENARIO_ROWS, (struct world){2, .body = play_twice});
        run_by(BY_WARP, SCENARIO_PACKETS, (struct world){2, .body = play_twice});
        run_by(BY_WARP, SCENARIO_ACCUMULATE, (struct world){3, .body = play_twice});
    }
    memory = ALLOCATED;
}

static void packets_carry_any_length(void)
{
    run(SCENARIO_PACKETS, (struct world){2, .body = play_twice});
}

static void a_flush_or_a_barrier_orders_signals(void)
{
    run_by(BY_WARP, SCENARIO_SIGNALS, (struct world){3, .body = play_twice});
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

static void a_wait_for_any_takes_one_arrival(void)
{
    run_by(BY_THREAD, SCENARIO_ANY, (struct world){3, .body = play_once});
}

static void rows_and_listed_gets_leave_their_gaps(void)
{
    run_by(BY_THREAD, SCENARIO_ROWS, (struct world){2, .body = play_once});
    run_by(BY_BLOCK, SCENARIO_ROWS, (struct world){2, .body = play_once});
}

static void several_warps_make_a_group(void)
{
    run_by(BY_WARP_PAIR, SCENARIO_ROWS, (struct world){1, .body = play_once});
    run_by(BY_WARP_PAIR, SCENARIO_ANY, (struct world){2, .body = play_once});
}

static void refuse(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);
    gda_comm *other = conformance_parity_comm(self);
    gda_window *window = gda_window_numbered(&self->comm->window_table, args.window.number);

    MUST(gda_window_handle(conformance_window(other, 4096, 0), &args.foreign));
    conformance_fill(window, 0, SCENARIO_BYTES, 1 + self->rank);
    ranks_barrier();
    play(self, &args);
    CHECK(conformance_holds(window, 0, SCENARIO_BYTES, 1 + self->rank));
    MUST(gda_comm_destroy(other));
}

static void bad_arguments_write_nothing(void)
{
    run(SCENARIO_BAD_ARGUMENTS, (struct world){3, .body = refuse});
}

static void play_in_teams(struct rank *self)
{
    gda_comm *comm = conformance_parity_comm(self);
    struct scenario_args args = set_up(self, comm);

    CHECK(gda_comm_path(comm, self->rank % 2) != GDA_PATH_NONE);
    CHECK(gda_comm_path(comm, 1 - self->rank % 2) == GDA_PATH_NONE);
    play(self, &args);
    MUST(gda_comm_destroy(comm));
}

static void peers_go_by_rank_and_not_by_place_in_the_team(void)
{
    run_by(BY_WARP, SCENARIO_UNCONNECTED, (struct world){5, .body = play_in_teams});
}

static void abort_on_the_last(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);

    if (self->rank + 1 < self->size) {
        play(self, &args);
    } else {
        ranks_sleep(20000);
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

    args.comm.wait.timeout = GDA_SECOND / 50;
    if (self->rank == 0) {
        play(self, &args);
        CHECK_FAILS(gda_comm_status(self->comm), GDA_ERR_TIMEOUT,
                    "barrier: rank 0 gave up waiting for rank 1");
    }
    ranks_barrier();
    /* The absent rank is told too, and does not pass the barrier on rank 0's arrival. */
    if (self->rank == 1) {
        CHECK(gda_comm_path(self->comm, 0) != GDA_PATH_MAPPED ||
              gda_comm_status(self->comm) == GDA_ERR_TIMEOUT);
        play(self, &args);
    }
}

static void an_expired_barrier_names_the_absent_rank(void)
{
    run(SCENARIO_LONELY_BARRIER, (struct world){2, wait_alone, .fails = true});
}

/* Whether a rank's host reaches rank 0 without a kernel, for which a full GPU has no room. */
static bool reaches_without_kernel(const struct rank *self)
{
    unsigned paths = self->comm->boot.options.paths;
    return !on_gpu || !(paths & (GDA_PATH_MAPPED | GDA_PATH_DIRECT));
}

static void add_to_a_hog(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);
    gda_host_place word = {gda_window_numbered(&self->comm->window_table, args.window.number), 8};
    gda_host_channel root = {self->comm, 0, 0};
    gda_gpu_info gpu = {.struct_size = sizeof gpu};
    bool fills = on_gpu && reaches_without_kernel(self);

    if (fills)
        MUST(gda_gpu_query(gda_comm_gpu(self->comm), &gpu));
    else if (on_gpu && self->rank == 0)
        printf("(the GPU is not filled, since the writers need it on this path) ");
    MUST(gda_host_signal(root, (gda_increment){0, 0}, NULL));
    MUST(gda_host_flush(root));
    ranks_barrier();
    if (self->rank == 0) {
        args.blocks = 8 * (unsigned)gpu.processors;
        play(self, &args);
        return;
    }
    ranks_sleep(30000);
    MUST(gda_host_accumulate(root, word, INT64_MAX, NULL));
    MUST(gda_host_accumulate(root, word, INT64_MAX, NULL));
    MUST(gda_host_accumulate(root, word, -1, NULL));
    MUST(gda_host_signal(root, (gda_increment){0, 1}, NULL));
}

static void accumulates_arrive_while_the_targets_kernel_spins(void)
{
    run_by(BY_BLOCK, SCENARIO_HOG, (struct world){8, .body = add_to_a_hog});
}

/* On a GPU, a free holds up the engine's copies until the waiting kernel has given up. */
static void free_during_a_wait(struct rank *self)
{
    struct scenario_args args = set_up(self, self->comm);
    gda_host_place start = {gda_window_numbered(&self->comm->window_table, args.window.number), 0};
    gda_host_channel other = {self->comm, 1 - self->rank, 0};
    struct gda_block block;

    conformance_fill(start.window, 0, 64, self->rank);
    MUST(self->comm->device.backend->alloc(1 << 20, &block));
    ranks_barrier();
    if (self->rank == 0) {
        launch(self, &args);
    } else {
        ranks_sleep(30000);
        MUST(gda_host_put_signal(other, start, start, 64, (gda_increment){0, 1}, NULL));
        MUST(gda_host_flush(other));
    }
    self->comm->device.backend->free(&block);
    if (self->rank == 0) {
        judge(self, &args);
        MUST(gda_host_wait(other, (gda_condition){0, false, 1}, GDA_DEFAULT_TIMEOUT));
    }
    CHECK(conformance_holds(start.window, 0, 64, 1));
}

static void a_put_that_is_held_up_arrives_after_the_deadline(void)
{
    run_by(BY_BLOCK, SCENARIO_BRIEF_WAIT, (struct world){2, .body = free_during_a_wait});
}

const struct test kernel_tests[] = {
    TEST(puts_gets_and_lists_arrive_with_their_signal),
    TEST(a_fence_holds_back_every_later_put),
    TEST(a_full_queue_drops_nothing),
    TEST(no_accumulate_is_lost),
    TEST(accumulates_arrive_while_the_targets_kernel_spins),
    TEST(any_host_memory_will_do),
    TEST(packets_carry_any_length),
    TEST(a_barrier_shows_what_came_before),
    TEST(a_flush_or_a_barrier_orders_signals),
    TEST(an_expired_wait_harms_nothing),
    TEST(a_put_that_is_held_up_arrives_after_the_deadline),
    TEST(an_arrival_is_consumed_once),
    TEST(a_wait_for_any_takes_one_arrival),
    TEST(rows_and_listed_gets_leave_their_gaps),
    TEST(several_warps_make_a_group),
    TEST(bad_arguments_write_nothing),
    TEST(peers_go_by_rank_and_not_by_place_in_the_team),
    TEST(an_abort_ends_waits_that_have_no_deadline),
    TEST(an_expired_barrier_names_the_absent_rank),
    {0},
};

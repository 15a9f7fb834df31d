/* Collectives with ranks that are late, early, absent or in disagreement. */
#include <stdio.h>
#include <sys/mman.h>

#include "tests/collectives/rig.h"

#define CALLS 24

/*
 * A rank writes each input only just before its call, and overwrites it straight after. Nothing
 * but the collective orders the ranks, so under TSan this also fails for a missing acquire.
 */
static void reuse_the_buffers(struct rank *self)
{
    static const enum gda_func sites[] = {GDA_FUNC_REDUCE_SCATTER, GDA_FUNC_ALL_REDUCE,
                                          GDA_FUNC_ALL_TO_ALL, GDA_FUNC_ALL_GATHER,
                                          GDA_FUNC_BROADCAST};
    uint64_t most = 4 * stage_read_bytes(self), whole = most * (uint64_t)self->size;
    char *used = stage_window(self, 2 * whole), *stock = stage_window(self, CALLS * 2 * whole);
    const struct gda_backend *backend = self->comm->device.backend;
    struct workload works[CALLS];

    for (uint64_t i = 0; i < CALLS; i++) {
        uint64_t slice = i % 4 == 3 ? stage_packet_bytes(self) : most;
        works[i] = (struct workload){sites[i % COUNT_OF(sites)],
                                     GDA_INT32,
                                     .count = slice / 4,
                                     .seed = i,
                                     .send = stock + 2 * i * whole,
                                     .recv = stock + (2 * i + 1) * whole};
        MUST(workload_fill(self->comm, &works[i]));
    }
    ranks_barrier();
    for (uint64_t i = 0; i < CALLS; i++) {
        struct workload work = works[i];
        if (reference_random(i, (uint64_t)self->rank, 0) % 4 == 0)
            ranks_sleep(1000);
        work.send = used;
        work.recv = used + whole;
        MUST(backend->stream_copy(used, works[i].send, 2 * whole, self->stream));
        MUST(rig_launch(self, &work));
        MUST(backend->stream_copy(works[i].recv, work.recv, whole, self->stream));
    }
    for (uint64_t i = 0; i < CALLS; i++)
        rig_check(self, &works[i]);
}

static void buffers_may_be_used_again_as_soon_as_the_call_ends(void)
{
    rig_run((struct rig){3, .body = reuse_the_buffers});
    rig_run((struct rig){8, reuse_the_buffers, .team_size = 4});
}

static void every_block_waits_for_a_late_rank(void)
{
    rig_run((struct rig){3, reuse_the_buffers, .blocks = 4, .lanes = 2, .team_size = 2});
}

/* In memory that forked ranks share too. */
static uint64_t *rounds_done;

/* Each rank has a counter that the others read, but only between barriers. */
static void count_between_barriers(struct rank *self)
{
    for (uint64_t round = 1; round <= 20; round++) {
        if (round % (uint64_t)self->size == (uint64_t)self->rank)
            ranks_sleep(500);
        rounds_done[self->rank] = round;
        MUST(gda_comm_barrier(self->comm, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        for (int rank = 0; rank < self->size; rank++)
            CHECK(rounds_done[rank] == round);
        MUST(gda_comm_barrier(self->comm, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
    }
}

static void no_rank_leaves_a_barrier_before_all_have_come(void)
{
    rounds_done = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CU_ASSERT_FATAL(rounds_done != MAP_FAILED);
    rig_run((struct rig){5, count_between_barriers, .team_size = 2});
    rig_run((struct rig){5, count_between_barriers, .radix = 2});
    munmap(rounds_done, 4096);
}

static void many_small_calls(struct rank *self)
{
    enum {
        COUNT = 4,
        TIMES = 1000
    };
    uint64_t *base = (uint64_t *)stage_window(self, 8 * (TIMES + COUNT * (size_t)self->size));
    uint64_t *out = (uint64_t *)stage_window(self, 8 * TIMES * COUNT), numbers[TIMES * COUNT];
    bool right = true;

    for (uint64_t i = 0; i < TIMES + COUNT * (uint64_t)self->size; i++)
        numbers[i] = i;
    ranks_copy(self, base, numbers, 8 * (TIMES + COUNT * (size_t)self->size));
    for (size_t i = 0; i < TIMES; i++)
        MUST(gda_reduce_scatter(base + i, out + i * COUNT, COUNT, GDA_UINT64, GDA_SUM, self->comm,
                                self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, numbers, out, sizeof numbers);
    for (int i = 0; i < TIMES * COUNT; i++)
        right &= numbers[i] ==
                 (uint64_t)(i / COUNT + i % COUNT + self->rank * COUNT) * (uint64_t)self->size;
    CHECK(right);
}

static void a_quick_rank_does_not_overrun_an_ll_buffer(void)
{
    rig_run((struct rig){2, .body = many_small_calls});
    rig_run((struct rig){5, many_small_calls, .team_size = 3});
}

/* Packets from the first call bear the same flag as call 2^31 + 1 will look for. */
static void wrap_the_flags(struct rank *self)
{
    const struct gda_common *common = &self->comm->collectives.small.common;
    uint64_t slice = stage_packet_bytes(self), before = 2 * GDA_CLEAR_PERIOD - 1, stale = 0;
    char *send = stage_window(self, 2 * slice);
    struct scatter full = {GDA_FLOAT32, GDA_SUM, slice / 4, 1, send, NULL}, tiny = full;
    uint64_t *boxes = self->comm->rma.handle.control + common->buffers_at;
    uint64_t *packet = boxes + GDA_PACKET_BUFFER(2, 0, 0, 1) * common->buffer_words + 4;

    stage_scatter(self, &full);
    ranks_barrier();
    ranks_copy(self, &stale, packet, sizeof stale);
    CHECK(stale != 0);
    ranks_copy(self, boxes - GDA_LINE, &before, sizeof before);
    ranks_barrier();
    tiny.count = 2;
    stage_scatter(self, &tiny);
    ranks_copy(self, &stale, packet, sizeof stale);
    CHECK(stale == 0);
    ranks_barrier();
    for (full.seed = 2; full.seed < 5; full.seed++)
        stage_scatter(self, &full);
}

static void stale_packets_are_wiped_before_their_flag_returns(void)
{
    ranks_run((struct world){2, .body = wrap_the_flags});
    ranks_run((struct world){2, wrap_the_flags, .lanes = 4});
}

/* What rank 1 calls, where the others call the same with its zeros. */
static const struct mismatch {
    enum gda_func func, other_site;
    bool large, others_large;
    uint64_t more;
    gda_type type, usual;
    int op, root;
    const char *text;
} disputes[] =
    {
        {GDA_FUNC_REDUCE_SCATTER, .more = 1, .text = "count"},
        {GDA_FUNC_ALL_REDUCE, .large = true, .others_large = true, .more = 1, .text = "count"},
        {GDA_FUNC_ALL_GATHER, .large = true, .text = "count"},
        {GDA_FUNC_ALL_TO_ALL, .others_large = true, .text = "count"},
        {GDA_FUNC_ALL_REDUCE, .more = 2, .usual = GDA_FLOAT32, .type = GDA_FLOAT32,
         .text = "count"},
        {GDA_FUNC_ALL_GATHER, .type = GDA_UINT8, .text = "type"},
        {GDA_FUNC_REDUCE, .large = true, .others_large = true, .op = GDA_AVG, .text = "operation"},
        {GDA_FUNC_ALL_REDUCE, .op = REFERENCE_MULSUM, .text = "operation"},
        {GDA_FUNC_BROADCAST, .root = 1, .text = "root"},
        {GDA_FUNC_ALL_REDUCE, GDA_FUNC_ALL_GATHER, .text = "collective"},
        {GDA_FUNC_BARRIER, GDA_FUNC_BROADCAST, .text = "collective"},
        {GDA_FUNC_BARRIER, GDA_FUNC_ALL_TO_ALL, .text = "collective"},
        {GDA_FUNC_ALL_TO_ALL, GDA_FUNC_ALL_REDUCE, true, true, .text = "collective"},
        {GDA_FUNC_BROADCAST, .more = 100, .text = "count"},
        {GDA_FUNC_ALL_GATHER, .more = 100, .text = "count"},
        {GDA_FUNC_ALL_REDUCE, .more = 100, .text = "count"},
},
  *mismatch;

static void disagree(struct rank *self)
{
    stage_limit_packets(self);
    uint64_t large = stage_read_bytes(self), small = 2;
    uint64_t room = (large + 8) * (size_t)self->size;
    char *send = stage_window(self, 2 * room), text[64];
    struct workload work = {mismatch->other_site ? mismatch->other_site : mismatch->func,
                            mismatch->usual, .count = mismatch->others_large ? large : small,
                            .send = send, .recv = send + room};

    /* The same call first succeeds, and leaves its traces. */
    rig_try(self, &work);
    ranks_barrier();
    /* Of many, each half agrees within itself, so a tree finds the difference only at its top. */
    if (self->size > 3 ? self->rank >= self->size / 2 : self->rank == 1)
        work = (struct workload){mismatch->func,
                                 mismatch->type,
                                 mismatch->op,
                                 mismatch->root,
                                 (mismatch->large ? large : small) + mismatch->more,
                                 0,
                                 send,
                                 .recv = send + room};
    rig_launch(self, &work);
    snprintf(text, sizeof text, "disagree on the %s", mismatch->text);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_MISMATCH, text);
    CHECK(self->size > 3 || strstr(gda_last_error(), ": ranks 0 and 1") ||
          strstr(gda_last_error(), ": ranks 1 and 2"));
    CHECK(mismatch->func != GDA_FUNC_BROADCAST || strstr(gda_last_error(), "broadcast: "));
    CHECK(rig_launch(self, &work) == GDA_ERR_MISMATCH);
}

static void ranks_that_disagree_all_get_an_error(void)
{
    for (mismatch = disputes; mismatch < disputes + COUNT_OF(disputes); mismatch++)
        rig_run((struct rig){3, disagree, .lanes = mismatch->usual ? 9 : 2, .fails = true});
    for (mismatch = disputes + 1;
         rig_path != GDA_PATH_MAPPED && mismatch < disputes + COUNT_OF(disputes); mismatch += 2)
        rig_run((struct rig){mismatch->others_large ? 10 : 8, disagree, .fails = true,
                             .radix = mismatch->others_large ? 0 : 2});
}

static uint64_t dispute_seed;

/* Counts of every magnitude give each half of the ranks another layout, or another algorithm. */
static struct workload draw_call(const struct rank *self, uint64_t half, char *data)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER,
                                          GDA_FUNC_ALL_GATHER, GDA_FUNC_BROADCAST,
                                          GDA_FUNC_REDUCE,     GDA_FUNC_ALL_TO_ALL};
    uint64_t random = reference_random(dispute_seed, half, 0);
    struct workload work = {funcs[random % COUNT_OF(funcs)], GDA_INT8, .send = data,
                            .recv = data + 32768};

    work.count = 2 * ((random >> 8) % 16000 >> (random >> 32) % 3 * 5) /
                     (workload_is_sliced(work.func) ? (uint64_t)self->size : 1) / 2 * 2 +
                 half;
    return work;
}

static void disagree_at_random(struct rank *self)
{
    uint64_t odd_ones = 1 + reference_random(dispute_seed, 2, 0) % ((1U << self->size) - 2);
    /* Whole teams differ, since a team finds its own difference before it sends anything. */
    bool is_odd =
        self->comm->boot.members > 1 ? self->rank >= self->size / 2 : odd_ones >> self->rank & 1;
    struct workload work = draw_call(self, is_odd, stage_window(self, 65536));

    /* A GPU's copies can wait for kernels, which would be waiting for this rank. */
    ranks_barrier();
    if (dispute_seed % 2)
        rig_shrink(self);
    rig_launch(self, &work);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_MISMATCH, "disagree on the");
}

/* Under TSan this also fails if what one rank sends can meet what another is using. GDA_TEST_SEED
 * picks other calls. */
static void teams_that_lay_out_their_slots_otherwise_get_an_error(void)
{
    static const struct rig rigs[] = {{3, .channels = 2},
                                      {4, .team_size = 2},
                                      {5, .radix = 2},
                                      {9, .channels = 1},
                                      {8, .team_size = 2, .radix = 2}};
    const char *seed = getenv("GDA_TEST_SEED");

    for (uint64_t i = 0; rig_path != GDA_PATH_MAPPED && i < 2 * COUNT_OF(rigs); i++) {
        struct rig rig = rigs[i % COUNT_OF(rigs)];
        dispute_seed = i + 100 * (seed ? strtoull(seed, NULL, 10) : 0);
        rig.body = disagree_at_random;
        rig.fails = true;
        rig_run(rig);
    }
}

static bool large_call;

/* Rank 0 gives up and is free to reuse its input, so rank 1 must not take that for a result. */
static void come_too_late(struct rank *self)
{
    stage_limit_packets(self);
    uint64_t count = large_call ? stage_read_bytes(self) : stage_packet_bytes(self);
    char *data = stage_window(self, count);

    ranks_set_timeout(self, self->rank == 0 ? GDA_SECOND / 50 : GDA_FOREVER);
    for (int turn = 0; turn < 2; turn++) {
        if (turn == self->rank) {
            gda_all_reduce(data, data, count, GDA_INT8, GDA_SUM, self->comm, self->stream);
            /* Another team has a copy of the input, so there only the next call must fail. */
            if (rig_path != GDA_PATH_MAPPED)
                gda_comm_barrier(self->comm, self->stream);
            CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_TIMEOUT,
                        "all_reduce: rank 0 gave up waiting for rank 1");
        }
        ranks_barrier();
    }
}

static void an_absent_rank_is_named_and_fails_too(void)
{
    for (int i = 0; i < 2; i++) {
        large_call = i;
        rig_run((struct rig){2, come_too_late, .fails = true});
    }
}

static void await_the_stuck_call(const gda_comm *comm)
{
    gda_activity seen;

    while (!(seen = rig_activity(comm)).call)
        ranks_sleep(100);
    CHECK(strcmp(seen.call, "all_gather") == 0 && seen.started == 2 && seen.finished == 1);
}

static void be_watched(struct rank *self)
{
    char *data = stage_window(self, 64);
    struct workload work = {GDA_FUNC_ALL_GATHER, GDA_INT8, .count = 4, .send = data,
                            .recv = data + 32};

    CHECK(rig_activity(self->comm).started == 0 && !rig_activity(self->comm).call);
    MUST(gda_all_reduce(data, data, 2, GDA_INT32, GDA_SUM, self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    rig_watch(self, &work, await_the_stuck_call);
    gda_activity after = rig_activity(self->comm);
    CHECK(!after.call && after.started == 2 && after.finished == 2 && after.bytes == 12);
}

static void another_thread_sees_which_call_is_stuck(void)
{
    rig_run((struct rig){2, .body = be_watched});
}

static void *abort_soon(void *comm)
{
    ranks_sleep(20000);
    gda_comm_abort(comm, NULL);
    return NULL;
}

static void abort_from_another_thread(struct rank *self)
{
    struct scatter call = {GDA_INT8, GDA_SUM, 8, 1, NULL, NULL};
    struct rank second = *self;
    pthread_t thread;

    MUST(gda_comm_split(self->comm, 0, 0, &second.comm));
    ranks_set_timeout(self, GDA_FOREVER);
    if (self->rank == 0 && CHECK(pthread_create(&thread, NULL, abort_soon, self->comm) == 0)) {
        gda_comm_barrier(self->comm, self->stream);
        CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_ABORTED, "rank 0 aborted");
        pthread_join(thread, NULL);
    }
    ranks_barrier();
    call.send = stage_window(&second, 64);
    stage_scatter(&second, &call);
    MUST(gda_comm_destroy(second.comm));
}

static void an_abort_ends_a_collective_and_spares_other_communicators(void)
{
    ranks_run((struct world){2, abort_from_another_thread, .fails = true});
}

static void refusals(struct rank *self)
{
    gda_comm *comm = self->comm;
    char *base = stage_window(self, 4096), *out = stage_window(self, 4096), plain[64];
    gda_op premul = GDA_SUM;
    float half = 0.5F;

#define REFUSES(text, ...)                                                                         \
    CHECK_FAILS(gda_reduce_scatter(__VA_ARGS__, comm, NULL), GDA_ERR_INVALID, text)
    REFUSES("not a gda_type", base, out, 1, (gda_type)14, GDA_SUM);
    REFUSES("not an operation", base, out, 1, GDA_INT8, (gda_op)5);
    REFUSES("not an operation", base, out, 1, GDA_INT8, GDA_OP_LIMIT);
    REFUSES("do not fit", base, out, SIZE_MAX / 4 + 2, GDA_FLOAT32, GDA_SUM);
    REFUSES("do not fit", base, out, SIZE_MAX / 2 + 2, GDA_INT8, GDA_SUM);
    REFUSES("send is", NULL, out, 1, GDA_INT8, GDA_SUM);
    REFUSES("recv is", base, NULL, 1, GDA_INT8, GDA_SUM);
    REFUSES("elements of 4 bytes", base + 2, out, 1, GDA_FLOAT32, GDA_SUM);
    REFUSES("send run past the end", base + 1, out, 2048, GDA_INT8, GDA_SUM);
    REFUSES("recv run past the end", base, out + 4090, 8, GDA_INT8, GDA_SUM);
    REFUSES("overlaps", base, base + 4, 8, GDA_INT8, GDA_SUM);
    if (on_gpu)
        REFUSES("not GPU memory", plain, out, 8, GDA_INT8, GDA_SUM);
    MUST(gda_op_create_premul_sum(comm, &half, GDA_FLOAT32, GDA_SCALAR_IMMEDIATE, &premul));
    REFUSES("another type", base, out, 1, GDA_INT32, premul);
    MUST(gda_op_destroy(comm, premul));
    REFUSES("not an operation", base, out, 1, GDA_FLOAT32, premul);
    CHECK(gda_op_destroy(comm, premul) == GDA_ERR_INVALID);
    CHECK_FAILS(gda_all_reduce(base, base + 4, 8, GDA_INT8, GDA_SUM, comm, NULL), GDA_ERR_INVALID,
                "all_reduce: recv overlaps send");
    CHECK_FAILS(gda_all_gather(base + 4, base, 8, GDA_INT8, comm, NULL), GDA_ERR_INVALID,
                "overlaps");
    CHECK_FAILS(gda_all_to_all(base, base + 8, 8, GDA_INT8, comm, NULL), GDA_ERR_INVALID,
                "overlaps");
    CHECK_FAILS(gda_broadcast(base, out, 8, GDA_INT8, 2, comm, NULL), GDA_ERR_INVALID,
                "the root is 2");
    CHECK_FAILS(gda_reduce(base, out, 8, GDA_INT8, GDA_SUM, -1, comm, NULL), GDA_ERR_INVALID,
                "the root is -1");
    CHECK_FAILS(gda_comm_barrier(NULL, NULL), GDA_ERR_INVALID, "barrier: comm is NULL");

    /* None of that has counted as a call. */
    MUST(gda_reduce_scatter(NULL, NULL, 0, GDA_INT8, GDA_SUM, comm, self->stream));
    MUST(gda_broadcast(self->rank ? NULL : base, out, 4096, GDA_INT8, 0, comm, self->stream));
    MUST(gda_reduce(base, self->rank ? NULL : out, 4096, GDA_INT8, GDA_SUM, 0, comm, self->stream));
    MUST(gda_comm_sync(comm, self->stream));
    ranks_barrier();
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, 2048, 1, base, out});
}

static void bad_arguments_are_refused_and_harm_nothing(void)
{
    rig_run((struct rig){2, .body = refusals});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(buffers_may_be_used_again_as_soon_as_the_call_ends),
        TEST(no_rank_leaves_a_barrier_before_all_have_come),
        TEST(every_block_waits_for_a_late_rank),
        TEST(a_quick_rank_does_not_overrun_an_ll_buffer),
        TEST(stale_packets_are_wiped_before_their_flag_returns),
        TEST(an_absent_rank_is_named_and_fails_too),
        TEST(an_abort_ends_a_collective_and_spares_other_communicators),
        TEST(another_thread_sees_which_call_is_stuck),
        TEST(bad_arguments_are_refused_and_harm_nothing),
        TEST(ranks_that_disagree_all_get_an_error),
        TEST(teams_that_lay_out_their_slots_otherwise_get_an_error),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

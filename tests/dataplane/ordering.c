/* Reduce-scatter with ranks that are late, early, absent or in disagreement. */
#include "cli/bench/pattern.h"
#include "cli/bench/reference.h"
#include "dataplane/collectives/state.h"
#include "tests/dataplane/stage.h"

#define CALLS 24

/*
 * A rank writes each input only just before its call, and overwrites it straight after. Nothing
 * but the collective orders the ranks, so under TSan this also fails for a missing acquire.
 */
static void reuse_the_input(struct rank *self)
{
    uint64_t most = 16 * stage_read_bytes(self), whole = most * (uint64_t)self->size;
    char *send = stage_window(self, whole), *stock = stage_window(self, CALLS * (whole + most));
    struct scatter calls[CALLS];

    for (uint64_t i = 0; i < CALLS; i++) {
        char *input = stock + i * (whole + most);
        uint64_t slice = i % 4 == 3 ? stage_packet_bytes(self) : most;
        calls[i] = (struct scatter){GDA_INT32, GDA_SUM, slice / 4, i, input, input + whole};
        stage_fill(self, &calls[i]);
    }
    ranks_meet();
    for (uint64_t i = 0; i < CALLS; i++) {
        if (reference_random(i, (uint64_t)self->rank, 0) % 4 == 0)
            ranks_nap(1000);
        MUST(self->comm->backend->stream_copy(send, calls[i].send, whole, self->stream));
        calls[i].send = send;
        MUST(stage_launch(self, &calls[i]));
    }
    for (uint64_t i = 0; i < CALLS; i++)
        stage_check(self, &calls[i]);
}

static void an_input_may_be_overwritten_as_soon_as_the_call_ends(void)
{
    ranks_run((struct world){3, .body = reuse_the_input});
    ranks_run((struct world){8, .body = reuse_the_input});
}

static void every_block_waits_for_a_late_rank(void)
{
    ranks_run((struct world){3, reuse_the_input, .blocks = 4, .lanes = 2});
}

static void many_small_calls(struct rank *self)
{
    enum {
        COUNT = 4,
        TIMES = 3000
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

static void a_quick_rank_does_not_overrun_a_mailbox(void)
{
    ranks_run((struct world){2, .body = many_small_calls});
    ranks_run((struct world){5, .body = many_small_calls});
}

/* Packets from the first call bear the same flag as call 2^31 + 1 will look for. */
static void wrap_the_flags(struct rank *self)
{
    uint64_t slice = stage_packet_bytes(self), epoch = 2 * GDA_WIPE_PERIOD - 1, stale = 0;
    char *send = stage_window(self, 2 * slice);
    struct scatter full = {GDA_INT32, GDA_SUM, slice / 4, 1, send, NULL}, tiny = full;
    uint64_t *control = self->comm->handle.control;

    stage_scatter(self, &full);
    ranks_copy(self, control + GDA_EPOCH_AT(GDA_BARRIERS), &epoch, sizeof epoch);
    tiny.count = 1;
    stage_scatter(self, &tiny);
    ranks_copy(self, &stale,
               control + self->comm->collectives->scratch + GDA_PACKETS_AT(2) +
                   GDA_MAILBOX(2, 0, 1, 1) * 2 * self->comm->limits.packet_units + 2,
               sizeof stale);
    CHECK(stale == 0);
    ranks_meet();
    for (full.seed = 2; full.seed < 5; full.seed++)
        stage_scatter(self, &full);
}

static void stale_packets_are_wiped_before_their_flag_returns(void)
{
    ranks_run((struct world){2, .body = wrap_the_flags});
}

static const struct dispute {
    bool large, others_large;
    uint64_t more;
    gda_type type;
    int op;
    const char *text;
} disputes[] =
    {
        {false, false, 1, GDA_INT32, GDA_SUM, "disagree on the count"},
        {true, true, 1, GDA_INT32, GDA_SUM, "disagree on the count"},
        {true, false, 0, GDA_INT32, GDA_SUM, "disagree on the count"},
        {false, true, 0, GDA_INT32, GDA_SUM, "disagree on the count"},
        {false, false, 0, GDA_FLOAT32, GDA_SUM, "disagree on the type"},
        {true, true, 0, GDA_INT32, GDA_AVG, "disagree on the operation"},
        {false, false, 0, GDA_INT32, REFERENCE_MULSUM, "disagree on the operation"},
},
  *dispute;

static void disagree(struct rank *self)
{
    uint64_t large = stage_read_bytes(self) / 4, small = stage_packet_bytes(self) / 8;
    char *send = stage_window(self, 4 * (large + 1) * (size_t)self->size);
    struct scatter call = {GDA_INT32, GDA_SUM, dispute->others_large ? large : small,
                           1,         send,    NULL};

    if (self->rank == 1)
        call = (struct scatter){
            dispute->type, dispute->op, (dispute->large ? large : small) + dispute->more, 1,
            send,          NULL};
    stage_launch(self, &call);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_MISMATCH, dispute->text);
    CHECK(strstr(gda_last_error(), "reduce_scatter: ranks 0 and 1") ||
          strstr(gda_last_error(), "reduce_scatter: ranks 1 and 2"));
    CHECK(stage_launch(self, &call) == GDA_ERR_MISMATCH);
}

static void ranks_that_disagree_all_get_an_error(void)
{
    for (dispute = disputes; dispute < disputes + sizeof disputes / sizeof *disputes; dispute++)
        ranks_run((struct world){3, disagree, .lanes = 2, .fails = true});
}

static bool large_call;

/* Rank 0 gives up and is free to reuse its input, so rank 1 must not take that for a result. */
static void come_too_late(struct rank *self)
{
    uint64_t slice = large_call ? stage_read_bytes(self) : stage_packet_bytes(self);
    struct scatter call = {GDA_INT8, GDA_SUM, slice, 1, stage_window(self, 2 * slice), NULL};

    ranks_set_timeout(self, self->rank == 0 ? GDA_SECOND / 50 : GDA_FOREVER);
    for (int turn = 0; turn < 2; turn++) {
        if (turn == self->rank) {
            stage_launch(self, &call);
            CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_TIMEOUT,
                        "reduce_scatter: rank 0 gave up waiting for rank 1");
        }
        ranks_meet();
    }
}

static void an_absent_rank_is_named_and_fails_too(void)
{
    for (int i = 0; i < 2; i++) {
        large_call = i;
        ranks_run((struct world){2, come_too_late, .fails = true});
    }
}

static void *abort_soon(void *comm)
{
    ranks_nap(20000);
    gda_comm_abort(comm, NULL);
    return NULL;
}

static void abort_from_another_thread(struct rank *self)
{
    struct scatter call = {GDA_INT8, GDA_SUM, 8, 1, stage_window(self, 64), NULL};
    struct rank second = *self;
    pthread_t thread;

    MUST(gda_comm_split(self->comm, 0, 0, &second.comm));
    ranks_set_timeout(self, GDA_FOREVER);
    if (self->rank == 0 && CHECK(pthread_create(&thread, NULL, abort_soon, self->comm) == 0)) {
        stage_launch(self, &call);
        CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_ABORTED, "rank 0 aborted");
        pthread_join(thread, NULL);
    }
    ranks_meet();
    call.send = stage_window(&second, 64);
    stage_scatter(&second, &call);
    MUST(gda_comm_destroy(second.comm));
}

static void an_abort_ends_a_collective_and_spares_other_communicators(void)
{
    ranks_run((struct world){2, abort_from_another_thread, .fails = true});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(an_input_may_be_overwritten_as_soon_as_the_call_ends),
        TEST(every_block_waits_for_a_late_rank),
        TEST(a_quick_rank_does_not_overrun_a_mailbox),
        TEST(stale_packets_are_wiped_before_their_flag_returns),
        TEST(ranks_that_disagree_all_get_an_error),
        TEST(an_absent_rank_is_named_and_fails_too),
        TEST(an_abort_ends_a_collective_and_spares_other_communicators),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

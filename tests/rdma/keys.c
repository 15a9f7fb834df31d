/* Which key each write takes and how requests are cut and batched, as the counters tell. */
#include <gdactl/device.h>

#include "dataplane/net/rdma/qp.h"
#include "tests/nic/model.h"
#include "tests/rdma/rig.h"

static const gda_call deferred = {GDA_DEFER, NULL};
static void (*script)(const struct rig *rig);

static void put(const struct rig *rig, unsigned place, const gda_call *call)
{
    MUST(
        gda_host_put(rig->peer, RIG_AT(*rig, 1024 * (uint64_t)place), RIG_AT(*rig, 0), 1024, call));
}

static uint64_t strict_writes(const struct rig *rig)
{
    MUST(gda_host_flush(rig->peer));
    return rig_counters(rig, 0).strict_writes;
}

static void play(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);

    if (self->rank == 0)
        script(&rig);
    ranks_barrier();
    rig_close(&rig);
}

static void signals(const struct rig *rig)
{
    put(rig, 0, NULL);
    put(rig, 1, NULL);
    CHECK(strict_writes(rig) == 0);
    MUST(gda_host_signal(rig->peer, gda_by(0, 1), NULL));
    put(rig, 2, NULL);
    CHECK(strict_writes(rig) == 1);
    MUST(gda_host_put_signal(rig->peer, RIG_AT(*rig, 0), RIG_AT(*rig, 0), 512, gda_by(0, 0), NULL));
    CHECK(strict_writes(rig) == 2);
}

static void only_the_signal_is_strict(void)
{
    script = signals;
    rig_run_both("", play);
    rig_run(GDA_PATH_VERBS, "ATOMICS=0", play);
}

/* Deferred, so that nothing can be known to have been delivered in between. */
static void fences(const struct rig *rig)
{
    put(rig, 0, &deferred);
    MUST(gda_host_fence(rig->peer));
    put(rig, 1, &deferred);
    put(rig, 2, &deferred);
    CHECK(strict_writes(rig) == 2);
    put(rig, 3, NULL);
    MUST(gda_host_fence(rig->peer));
    CHECK(strict_writes(rig) == 2);
    put(rig, 4, NULL);
    CHECK(strict_writes(rig) == 2);

    /* It wears off without a flush, too. */
    MUST(gda_host_fence(rig->peer));
    put(rig, 5, NULL);
    MUST(gda_host_fence(rig->peer));
    for (unsigned i = 0; i < 4000; i++)
        MUST(gda_host_put(rig->peer, RIG_AT(*rig, 8 * (uint64_t)i), RIG_AT(*rig, 0), 8, NULL));
    CHECK(strict_writes(rig) > 2 && strict_writes(rig) < 1100);
}

static void puts_after_a_fence_are_strict_until_the_rest_is_delivered(void)
{
    script = fences;
    rig_run_both("", play);
}

static void messages(const struct rig *rig)
{
    put(rig, 0, NULL);
    MUST(gda_host_message(rig->peer, "some", 4));
    put(rig, 1, NULL);
    MUST(gda_host_fence(rig->peer));
    MUST(gda_host_message(rig->peer, "done", 4));
    put(rig, 2, NULL);
    CHECK(strict_writes(rig) == 0);
}

static void a_message_takes_no_strict_key_and_leaves_none(void)
{
    script = messages;
    rig_run_both("", play);
}

static void one_key(const struct rig *rig)
{
    put(rig, 0, NULL);
    CHECK(strict_writes(rig) == 1);
}

static void without_relaxed_ordering_the_strict_key_serves(void)
{
    script = one_key;
    rig_run_both("RELAXED=refused", play);
}

static void batches(const struct rig *rig)
{
    for (unsigned place = 0; place < 20; place++)
        put(rig, place, &deferred);
    CHECK(rig_counters(rig, 0).doorbells == 0);
    MUST(gda_host_flush(rig->peer));
    gda_counters counted = rig_counters(rig, 0);
    CHECK(counted.doorbells == 1 && counted.operations == 20 && counted.bytes == 20480);
}

static void deferred_puts_share_a_doorbell(void)
{
    script = batches;
    rig_run_both("", play);
}

static void exercise(struct rank *self)
{
    struct rig rig =
        rig_open(self, (gda_comm_options){.nics = self->rank ? "mlx5_1" : NULL}, RIG_BYTES);

    rig_exercise(&rig);
    rig_close(&rig);
}

/* To the model a longer request is a violation. One last piece is short enough to go inline. */
static void transfers_are_split_at_the_smaller_limit(void)
{
    rig_run_both("MAX_MESSAGE=4990,65536", exercise);
    rig_run_both("MAX_MESSAGE=65536,512", exercise);
}

/* The rest makes host memory look as GPU memory may. */
static struct rdma *state_of(const struct rig *rig)
{
    return *rig->comm->net.peers[rig->peer.peer].shared;
}

static void stage(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.channels = 3}, RIG_BYTES);
    struct gda_registration *registration = rig.window->registration;

    memset(registration->keys, 0, RDMA_KEY_AT(2, 0) * sizeof *registration->keys);
    if (registration->table.base)
        memset(registration->table.base, 0, registration->table.bytes);
    rig.window->handle.atomics = GDA_ATOMICS_ENGINE;
    ranks_barrier();
    rig_exercise(&rig);
    CHECK(rig_counters(&rig, 2).strict_writes == 1);
    rig_close(&rig);
}

static void a_window_without_keys_goes_through_the_engines(void)
{
    rig_run_both("", stage);
}

static uint64_t requests_since(uint64_t before, uint64_t expected)
{
    /* The model counts a request a moment after it has completed it. */
    for (uint64_t end = gda_deadline(10 * GDA_SECOND);
         nic_model_counts().requests - before < expected && gda_now() < end;)
        ranks_sleep(100);
    return nic_model_counts().requests - before;
}

static void read_back(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    struct rdma *rdma = state_of(&rig);

    rdma->info.unordered = rdma->peers[rig.peer.peer].info->unordered = true;
    rig.window->on_gpu = true;
    ((struct gda_net_queues *)rig.comm->rma.handle.net)->direct.needs_flush = true;
    ranks_sleep(20000);
    ranks_barrier();
    uint64_t before = nic_model_counts().requests;
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_host_put_signal(rig.peer, RIG_AT(rig, 0), RIG_AT(rig, 0), 64, gda_by(0, 1), NULL));
        MUST(gda_host_get(rig.peer, RIG_AT(rig, 64), RIG_AT(rig, 64), 64, NULL));
        MUST(gda_host_flush(rig.peer));
    } else {
        MUST(gda_host_wait(rig.peer, gda_until(0, 1), GDA_DEFAULT_TIMEOUT));
    }
    /* Besides the three, one read of each rank's memory; a direct flush is a read as well. */
    uint64_t expected = rig_path == GDA_PATH_DIRECT ? 6 : 5;
    CHECK(requests_since(before, expected) >= expected);
    rig.window->on_gpu = false;
    rig_close(&rig);
}

static void read_a_total_back(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);

    state_of(&rig)->peers[rig.peer.peer].info->unordered = true;
    ranks_sleep(20000);
    ranks_barrier();
    uint64_t before = nic_model_counts().requests;
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_host_signal(rig.peer, gda_by(0, 1), NULL));
        MUST(gda_host_flush(rig.peer));
    }
    /* Without atomics a signal is a write, which a flush must read back like any other. */
    CHECK(requests_since(before, 2) >= 2);
    ranks_barrier();
    rig_close(&rig);
}

static void a_gpu_that_reorders_is_read_before_it_is_trusted(void)
{
    rig_run_both("", read_back);
    rig_run(GDA_PATH_VERBS, "ATOMICS=0", read_a_total_back);
}

static void write_to_host_memory(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    struct rdma *rdma = state_of(&rig);
    struct gda_sq *queue = rdma->queues ? rdma_shared_queues(rdma) + rig.peer.peer : NULL;

    /* With no strict key to help, only the read and the wait for it keep a flag behind its data. */
    rdma->peers[rig.peer.peer].info->on_gpu = true;
    rdma->peers[rig.peer.peer].info->signals[0].strict =
        rdma->peers[rig.peer.peer].info->signals[0].relaxed;
    if (queue) {
        queue->peer_signals.strict = queue->peer_signals.relaxed;
        ((uint64_t *)rdma->window_table.base)[rig.window->handle.number] |= GDA_KEYS_HOST_RESIDENT;
    }
    rig_launch(&rig, (struct kernel_args){KERNEL_SIGNALS, 1, 1, .rounds = 100});
    rig_close(&rig);
}

static void a_signal_waits_for_data_in_another_memory(void)
{
    rig_run_both("DELAY_US=100", write_to_host_memory);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(only_the_signal_is_strict),
        TEST(puts_after_a_fence_are_strict_until_the_rest_is_delivered),
        TEST(a_message_takes_no_strict_key_and_leaves_none),
        TEST(without_relaxed_ordering_the_strict_key_serves),
        TEST(deferred_puts_share_a_doorbell),
        TEST(transfers_are_split_at_the_smaller_limit),
        TEST(a_window_without_keys_goes_through_the_engines),
        TEST(a_gpu_that_reorders_is_read_before_it_is_trusted),
        TEST(a_signal_waits_for_data_in_another_memory),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

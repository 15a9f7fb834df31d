/* Order and flow control as kernels see them, on a NIC that reorders all that it may. */
#include <stdio.h>

#include "dataplane/net/rdma/qp.h"
#include "tests/rdma/rig.h"

static enum test_kernel kernel;
static gda_doorbell doorbell;

static void keep_order(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.doorbell = doorbell}, RIG_BYTES);

    rig_launch(&rig, (struct kernel_args){kernel, 1, 1, .rounds = 300});
    rig_close(&rig);
}

static void a_signal_follows_its_data(void)
{
    kernel = KERNEL_SIGNALS;
    rig_run_both("DELAY_US=100", keep_order);
    rig_run(GDA_PATH_VERBS, "DELAY_US=100 ATOMICS=0", keep_order);
}

static void no_put_overtakes_a_fence(void)
{
    kernel = KERNEL_FENCES;
    rig_run_both("DELAY_US=100", keep_order);
}

static void a_signal_follows_an_accumulate(void)
{
    kernel = KERNEL_ADDS;
    rig_run_both("DELAY_US=100", keep_order);
}

static void a_barrier_follows_a_signal(void)
{
    kernel = KERNEL_BARRIERS;
    rig_run_both("DELAY_US=100", keep_order);
}

static void barrier_after_signals(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);

    for (uint64_t round = 1; round <= 200; round++) {
        MUST(gda_host_signal(rig.peer, (gda_increment){0, 1}, NULL));
        MUST(gda_comm_barrier(rig.comm, self->stream));
        MUST(gda_comm_sync(rig.comm, self->stream));
        CHECK(gda_host_test(rig.peer, (gda_condition){0, false, round}) == GDA_OK);
    }
    rig_close(&rig);
}

/* Only on the CPU are the host's calls a kernel's. */
static void so_does_the_collective_one(void)
{
    rig_run_both("DELAY_US=100", barrier_after_signals);
}

static gda_switch gpudirect;

static void exercise_staged(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.gpudirect = gpudirect}, RIG_BYTES);
    const char *why = gda_comm_passed_over(rig.comm, GDA_PATH_VERBS);

    CHECK(gda_comm_path(rig.comm, rig.peer.peer) == (on_gpu ? GDA_PATH_VERBS : GDA_PATH_DIRECT));
    CHECK((strstr(why, "stages GPU data") != NULL) == on_gpu);
    rig_exercise(&rig);
    rig_close(&rig);
}

static void only_a_gpu_that_the_nic_cannot_reach_is_staged(void)
{
    rig_run(RIG_PATHS, "GPU=unreachable", exercise_staged);
    gpudirect = GDA_SWITCH_OFF;
    rig_run(RIG_PATHS, "", exercise_staged);
}

static void flood(struct rank *self)
{
    /* Three wraps of the NIC's 16-bit counter, the first of which wraps the 64-bit indices too. */
    unsigned lanes = on_gpu ? 512 : 2, rounds = 3 * 65536 / (2 * lanes);
    struct rig rig = rig_open(self, (gda_comm_options){.doorbell = doorbell},
                              KERNEL_FLOOD_BYTES(2 * lanes, rounds));

    rig_launch(&rig, (struct kernel_args){KERNEL_FLOOD, 2, lanes, .rounds = rounds});
    const struct rdma *rdma = *rig.comm->net.peers[rig.peer.peer].shared;
    CHECK(rdma->engine_rings == (doorbell == GDA_DOORBELL_ENGINE));
    gda_counters counted = rig_counters(&rig, 0);
    CHECK(self->rank || counted.bytes == 8 * (3 * UINT64_C(65536) + KERNEL_ENTRIES));
    CHECK(self->rank || (counted.doorbells && counted.doorbells < counted.operations));
    rig_close(&rig);
}

static void many_threads_share_a_queue(void)
{
    rig_run(GDA_PATH_DIRECT, "DELAY_US=2", flood);
}

static void the_engine_can_ring_for_them(void)
{
    doorbell = GDA_DOORBELL_ENGINE;
    rig_run(GDA_PATH_DIRECT, "DELAY_US=2", flood);
    doorbell = GDA_DOORBELL_DEFAULT;
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_signal_follows_its_data),
        TEST(no_put_overtakes_a_fence),
        TEST(a_signal_follows_an_accumulate),
        TEST(many_threads_share_a_queue),
        TEST(only_a_gpu_that_the_nic_cannot_reach_is_staged),
        TEST(the_engine_can_ring_for_them),
        TEST(a_barrier_follows_a_signal),
        TEST(so_does_the_collective_one),
    };

    ranks_choose(&argc, &argv);
    if (on_gpu)
        puts("so_does_the_collective_one is skipped: it needs host memory");
    return suite_run(argc, argv, tests, sizeof tests / sizeof *tests - on_gpu);
}

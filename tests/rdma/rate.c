/* A benchmark: how fast kernels post 8-byte puts to a NIC model that only completes them. */
#include <stdio.h>

#include "tests/rdma/rig.h"

#define RUNS 5

static unsigned channels;
static gda_doorbell doorbell;
static gda_memory queues;

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void measure(struct rank *self, const struct rig *rig, struct kernel_args args)
{
    double puts = (double)args.blocks * args.lanes * args.rounds;
    uint64_t times[RUNS];

    rig_launch(rig, args);
    uint64_t before = rig_counters(rig, 0).doorbells;
    for (int run = 0; run < RUNS; run++)
        times[run] = rig_launch(rig, args);
    qsort(times, RUNS, sizeof *times, by_value);
    uint64_t median = times[RUNS / 2], doorbells = rig_counters(rig, 0).doorbells - before;
    if (self->rank == 0)
        printf("\n    %s queues, the %s rings, %3u channels x %3u threads%s: %7.2f M puts/s, "
               "%.0f a doorbell",
               queues == GDA_MEMORY_GPU ? "gpu" : "host",
               doorbell == GDA_DOORBELL_ENGINE ? "engine" : "kernel", channels, args.lanes,
               args.kernel == KERNEL_DEFERRED_RATE ? ", deferred" : "", 1e3 * puts / (double)median,
               RUNS * puts / channels / (double)doorbells);
    fflush(stdout);
}

static void post(struct rank *self)
{
    struct rig rig = rig_open(
        self, (gda_comm_options){.channels = channels, .doorbell = doorbell, .queues = queues},
        RIG_BYTES);

    CHECK(!*gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT));
    measure(self, &rig,
            (struct kernel_args){KERNEL_RATE, channels, 1, .rounds = on_gpu ? 20000 : 500000});
    if (channels == 1)
        measure(
            self, &rig,
            (struct kernel_args){KERNEL_DEFERRED_RATE, 1, 1, .rounds = on_gpu ? 20000 : 500000});
    if (on_gpu)
        measure(self, &rig, (struct kernel_args){KERNEL_RATE, channels, 512, .rounds = 300});
    rig_close(&rig);
}

static void run(gda_memory memory, gda_doorbell ringer)
{
    static const unsigned counts[] = {1, 32, 128};

    queues = memory;
    doorbell = ringer;
    for (size_t i = 0; i < (on_gpu ? 3 : 1); i++) {
        channels = counts[i];
        /* A thread of the model serves a MiB of queues, and 128 of them reach into a ninth. */
        rig_run(GDA_PATH_DIRECT, channels > 1 ? "SINK=9" : "SINK=1", post);
    }
}

static void gpu_queues(void)
{
    run(GDA_MEMORY_GPU, GDA_DOORBELL_KERNEL);
}

static void host_queues(void)
{
    run(GDA_MEMORY_HOST, GDA_DOORBELL_KERNEL);
}

static void host_queues_that_the_engine_rings(void)
{
    run(GDA_MEMORY_HOST, GDA_DOORBELL_ENGINE);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(gpu_queues), TEST(host_queues),
                                        TEST(host_queues_that_the_engine_rings)};

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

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
        printf("\n    %2u channels, %2u x %3u threads, %s queues, the %s rings: %7.2f M puts/s, "
               "%.0f a doorbell",
               channels, args.blocks, args.lanes, queues == GDA_MEMORY_GPU ? "gpu" : "host",
               doorbell == GDA_DOORBELL_ENGINE ? "engine" : "kernel", 1e3 * puts / (double)median,
               RUNS * puts / channels / (double)doorbells);
}

static void post(struct rank *self)
{
    struct rig rig = rig_open(
        self, (gda_comm_options){.channels = channels, .doorbell = doorbell, .queues = queues},
        RIG_BYTES);

    CHECK(!*gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT));
    measure(self, &rig,
            (struct kernel_args){KERNEL_RATE, channels, 1, .rounds = on_gpu ? 5000 : 500000});
    if (on_gpu)
        measure(self, &rig, (struct kernel_args){KERNEL_RATE, channels, 512, .rounds = 300});
    rig_close(&rig);
}

static void posting_rate(void)
{
    for (doorbell = GDA_DOORBELL_KERNEL; doorbell <= GDA_DOORBELL_ENGINE; doorbell++)
        for (channels = 1; channels <= (on_gpu ? 32 : 1); channels *= 32)
            rig_run(GDA_PATH_DIRECT, channels > 1 ? "SINK=8" : "SINK=1", post);
    /* The model copies these out of the GPU under one lock, so more would only measure that. */
    queues = GDA_MEMORY_GPU;
    doorbell = GDA_DOORBELL_KERNEL;
    channels = 1;
    rig_run(GDA_PATH_DIRECT, "SINK=1", post);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(posting_rate)};

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

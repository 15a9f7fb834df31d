/* Collectives finish on a GPU that other work has filled, or whose runtime is blocked. */
#include <cuda_runtime_api.h>

#include "tests/collectives/filler.h"
#include "tests/collectives/rig.h"

#define CUDA(call) MUST((call) == 0 ? GDA_OK : GDA_ERR_SYSTEM)
#define STREAMS 40

static enum hazard {
    FULL_GPU,
    QUEUED_STREAMS,
    THREAD_IN_FREE,
    HAZARDS,
} hazard;

static void *free_memory(void *memory)
{
    CUDA(cudaFree(memory));
    return NULL;
}

static void await_activity(const struct rank *self, uint64_t started, uint64_t finished)
{
    gda_activity seen;

    do {
        ranks_sleep(100);
        MUST(gda_comm_status(self->comm));
        seen = rig_activity(self->comm);
    } while (seen.started < started || seen.finished < finished);
}

/* The collective is long enough for the hazard to begin well inside it. */
static void under_a_hazard(struct rank *self)
{
    const size_t bytes = (size_t)256 << 20;
    char *data = stage_window(self, bytes);
    struct workload work = {GDA_FUNC_ALL_REDUCE, GDA_FLOAT32, .count = bytes / 4, .send = data,
                            .recv = data};
    int streams = self->rank == 0 ? STREAMS : 0, *release = NULL;
    cudaStream_t others[STREAMS];
    cudaEvent_t behind = NULL;
    void *spare = NULL;
    pthread_t thread;

    CUDA(cudaMallocHost((void **)&release, sizeof *release));
    CUDA(cudaMalloc(&spare, 4096));
    CUDA(cudaEventCreateWithFlags(&behind, cudaEventDisableTiming));
    *release = 1;
    for (int i = 0; i < streams; i++) {
        CUDA(cudaStreamCreateWithFlags(&others[i], cudaStreamNonBlocking));
        CHECK(filler_launch(1, release, others[i]));
        CUDA(cudaStreamSynchronize(others[i]));
    }
    *release = hazard != FULL_GPU;
    MUST(workload_fill(self->comm, &work));
    ranks_barrier();
    MUST(rig_launch(self, &work));
    CUDA(cudaEventRecord(behind, self->stream));
    await_activity(self, 1, 0);
    ranks_barrier();

    bool freeing =
        hazard == THREAD_IN_FREE && CHECK(pthread_create(&thread, NULL, free_memory, spare) == 0);
    if (hazard == FULL_GPU && streams)
        CHECK(filler_launch(4096, release, others[0]));
    for (int i = 0; hazard == QUEUED_STREAMS && i < streams; i++) {
        CUDA(cudaStreamWaitEvent(others[i], behind, 0));
        CHECK(filler_launch(1, release, others[i]));
    }
    await_activity(self, 1, 1);
    ranks_barrier();
    __atomic_store_n(release, 1, __ATOMIC_RELAXED);
    if (freeing)
        pthread_join(thread, NULL);
    else
        free_memory(spare);
    rig_check(self, &work);
    for (int i = 0; i < streams; i++)
        CUDA(cudaStreamDestroy(others[i]));
    CUDA(cudaEventDestroy(behind));
    CUDA(cudaFreeHost(release));
}

static void the_engine_needs_nothing_from_the_gpu_runtime(void)
{
    for (hazard = FULL_GPU; hazard < HAZARDS; hazard++)
        rig_run((struct rig){4, under_a_hazard, .team_size = 2});
}

/* Every rank is in a row and in a column, and half of them start with each. */
static void in_rows_and_columns(struct rank *self)
{
    const size_t bytes = (size_t)64 << 20;
    struct rank parts[2] = {*self, *self};
    struct workload works[2];

    for (int i = 0; i < 2; i++) {
        struct rank *part = &parts[i];
        MUST(gda_comm_split(self->comm, i ? self->rank % 2 : self->rank / 4, 0, &part->comm));
        part->rank = gda_comm_rank(part->comm);
        part->size = gda_comm_size(part->comm);
        char *data = stage_window(part, 2 * bytes);
        works[i] = (struct workload){GDA_FUNC_ALL_REDUCE, GDA_FLOAT32,  .count = bytes / 4,
                                     .seed = (uint64_t)i, .send = data, .recv = data + bytes};
        MUST(workload_fill(part->comm, &works[i]));
    }
    rig_own_stream(&parts[1]);
    ranks_barrier();
    for (int round = 0; round < 10; round++) {
        int first = (self->rank / 2 + round) % 2;
        MUST(rig_launch(&parts[first], &works[first]));
        ranks_barrier();
        MUST(rig_launch(&parts[!first], &works[!first]));
        for (int i = 0; i < 2; i++)
            MUST(gda_comm_sync(parts[i].comm, parts[i].stream));
        ranks_barrier();
    }
    for (int i = 0; i < 2; i++)
        rig_check(&parts[i], &works[i]);
    CUDA(cudaStreamDestroy(parts[1].stream));
    for (int i = 0; i < 2; i++)
        MUST(gda_comm_destroy(parts[i].comm));
}

static void two_communicators_do_not_starve_each_other_of_blocks(void)
{
    ranks_run((struct world){8, .body = in_rows_and_columns});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(two_communicators_do_not_starve_each_other_of_blocks),
        TEST(the_engine_needs_nothing_from_the_gpu_runtime),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

/* How NICs are given GPU memory, on the model of CUDA's runtime, whose dma-bufs they can read. */
#include "dataplane/comm.h"
#include "dataplane/engine/exports.h"
#include "dataplane/net/rdma/rdma.h"
#include "tests/nic/model.h"
#include "tests/rdma/rig.h"

static const char *note; /* for verbs, or "" for none */

static void exercise(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.queues = GDA_MEMORY_GPU}, RIG_BYTES);
    const char *said = gda_comm_passed_over(rig.comm, GDA_PATH_VERBS);
    gda_window *inner = NULL;

    gda_fail(GDA_OK, "%s; %s", said, gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT));
    CHECK(*note ? strstr(said, note) != NULL : !*said);
    CHECK(!*gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT));
    /* So that it does not begin with a page. */
    MUST(gda_window_create(rig.comm,
                           &(gda_window_options){sizeof(gda_window_options), rig.window->base + 72,
                                                 RIG_BYTES - 72, GDA_WINDOW_ACCUMULATE},
                           &inner));
    rig.window = inner;
    rig_exercise(&rig);
    rig_close(&rig);
}

/* Returns what the run has added. */
static struct nic_model_counts run(const char *model, const char *expected)
{
    struct nic_model_counts before = nic_model_counts();

    note = expected;
    rig_run(RIG_PATHS, model, exercise);
    struct nic_model_counts counts = nic_model_counts();
    CU_ASSERT_EQUAL(counts.live, 0);
    counts.dmabuf_regions -= before.dmabuf_regions;
    counts.data_direct_regions -= before.data_direct_regions;
    counts.dmabuf_umems -= before.dmabuf_umems;
    return counts;
}

static void queues_and_windows_go_as_dmabufs_where_they_can(void)
{
    struct nic_model_counts counts = run("GPU=dmabuf", "");

    CU_ASSERT(counts.dmabuf_umems == 2 && counts.dmabuf_regions && !counts.data_direct_regions);
    counts = run("GPU=peermem", "");
    CU_ASSERT(!counts.dmabuf_umems && !counts.dmabuf_regions);
}

static void data_direct_takes_all_regions_or_says_why_not(void)
{
    setenv("MODEL_TRAIT", "grace", 1);
    struct nic_model_counts counts = run("DATA_DIRECT=yes", "");

    CU_ASSERT(counts.data_direct_regions && !counts.dmabuf_regions);
    counts = run("DATA_DIRECT=elsewhere", "that of mlx5_0 leads to another GPU");
    CU_ASSERT(!counts.data_direct_regions && counts.dmabuf_regions);
    counts = run("DATA_DIRECT=unreachable", "it does without Data Direct: mlx5_0");
    CU_ASSERT(counts.dmabuf_regions != 0);
    unsetenv("MODEL_TRAIT");
}

static void ask_for_flush_reads(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    const struct rdma *rdma = *rig.comm->net.peers[rig.peer.peer].shared;

    CHECK(rdma->peers[rig.peer.peer].info->unordered == (getenv("MODEL_TRAIT") != NULL));
    rig_close(&rig);
}

static void only_older_gpus_and_those_beside_grace_need_flush_reads(void)
{
    static const char *const traits[] = {"ampere", "grace", NULL};

    for (const char *const *trait = traits; trait < traits + 3; trait++) {
        CU_ASSERT((*trait ? setenv("MODEL_TRAIT", *trait, 1) : unsetenv("MODEL_TRAIT")) == 0);
        rig_run(RIG_PATHS, "", ask_for_flush_reads);
    }
}

static gda_switch gpudirect;

static void stage_everything(struct rank *self)
{
    gda_comm_options options = {.nics = "absent_0,mlx5_0", .gpudirect = gpudirect};
    struct rig rig = rig_open(self, options, RIG_BYTES);

    CHECK(gda_comm_path(rig.comm, rig.peer.peer) == GDA_PATH_VERBS);
    CHECK(strstr(gda_comm_passed_over(rig.comm, GDA_PATH_VERBS), note));
    rig_exercise(&rig);
    rig_close(&rig);
}

static void a_gpu_that_the_nic_does_not_reach_is_staged(void)
{
    note = "; it stages GPU data in host memory: mlx5_0";
    rig_run(RIG_PATHS, "GPU=unreachable", stage_everything);
    note = "; it stages GPU data in host memory: gpudirect is off";
    gpudirect = GDA_SWITCH_OFF;
    rig_run(RIG_PATHS, "", stage_everything);
}

/* The one registration that fails is rank 0's, since rank 1's part is empty. */
static void stage_a_window(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    gda_window *window = NULL;

    ranks_barrier();
    if (self->rank == 0)
        nic_model_fail_call(1);
    ranks_barrier();
    MUST(gda_window_alloc(rig.comm, self->rank ? 0 : RIG_BYTES, &window));
    const char *said = gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT);
    CHECK(self->rank ? !*said : strstr(said, "a window of rank 0 is staged") != NULL);
    rig_close(&rig);
}

/* With Data Direct, there is no second way to try. */
static void a_window_that_no_nic_takes_is_reported(void)
{
    setenv("MODEL_TRAIT", "grace", 1);
    rig_run(RIG_PATHS, "DATA_DIRECT=yes", stage_a_window);
    unsetenv("MODEL_TRAIT");
}

static void register_while_capturing(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    const struct gda_backend *backend = rig.comm->device.backend;
    struct gda_block block;
    gda_buffer *buffer = NULL;
    void *graph = NULL;

    MUST(backend->alloc(RIG_BYTES, &block));
    MUST(backend->graph_begin(self->stream));
    MUST(gda_buffer_register(rig.comm, block.base, RIG_BYTES, &buffer));
    MUST(backend->graph_end(self->stream, &graph));
    CHECK(gda_has_exports(rig.comm->engine));
    backend->graph_free(graph);
    MUST(gda_buffer_deregister(buffer));
    backend->free(&block);
    rig_close(&rig);
}

static void a_buffer_reaches_the_nics_without_breaking_a_capture(void)
{
    rig_run(RIG_PATHS, "GPU=dmabuf", register_while_capturing);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(queues_and_windows_go_as_dmabufs_where_they_can),
        TEST(data_direct_takes_all_regions_or_says_why_not),
        TEST(only_older_gpus_and_those_beside_grace_need_flush_reads),
        TEST(a_gpu_that_the_nic_does_not_reach_is_staged),
        TEST(a_window_that_no_nic_takes_is_reported),
        TEST(a_buffer_reaches_the_nics_without_breaking_a_capture),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

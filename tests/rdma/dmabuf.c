/* How NICs are given GPU memory, on the model of CUDA's runtime, whose dma-bufs they can read. */
#include "dataplane/comm.h"
#include "dataplane/engine/exports.h"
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
    struct nic_model_counts counts = run("DATA_DIRECT=yes", "");

    CU_ASSERT(counts.data_direct_regions && !counts.dmabuf_regions);
    counts = run("DATA_DIRECT=elsewhere", "that of mlx5_0 leads to another GPU");
    CU_ASSERT(!counts.data_direct_regions && counts.dmabuf_regions);
    counts = run("DATA_DIRECT=unreachable", "it does without Data Direct: mlx5_0");
    CU_ASSERT(counts.dmabuf_regions != 0);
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
        TEST(a_buffer_reaches_the_nics_without_breaking_a_capture),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

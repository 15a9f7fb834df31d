/* Offsets past 4 GiB, and on a GPU, counts past 2^32. */
#include "dataplane/base/system.h"
#include "tests/collectives/rig.h"

#define GIB (UINT64_C(1) << 30)

static void past_4_gib(struct rank *self)
{
    uint64_t count = (on_gpu ? 4 : 2) * GIB + 4099;
    char *send = stage_window(self, 2 * count);

    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, count, 1, send, NULL});
    rig_try(self, &(struct workload){GDA_FUNC_ALL_TO_ALL, GDA_INT8, .count = count, .send = send,
                                     .recv = send});
}

static void a_buffer_past_4_gib_is_reduced_whole(void)
{
    ranks_run((struct world){2, .body = past_4_gib});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(a_buffer_past_4_gib_is_reduced_whole)};
    gda_gpu_info info = {.struct_size = sizeof info};

    rig_choose(&argc, &argv);
    if (on_gpu ? gda_gpu_query(0, &info) != GDA_OK || info.memory_bytes < 20 * GIB
               : gda_available_memory() < 12 * GIB)
        suite_skip(on_gpu ? "needs a GPU with 20 GiB" : "needs 12 GiB of free memory");
    return SUITE_RUN(argc, argv, tests);
}

/* A million small collectives neither hang nor take more memory. */
#include <malloc.h>
#include <sys/resource.h>

#include "tests/collectives/rig.h"

#define KINDS 8

/* Over a network a million take a minute, and are left to those who ask. */
#define CALLS (rig_path == GDA_PATH_MAPPED || getenv("GDA_TEST_LONG") ? 1000000 : 20000)

struct usage {
    size_t heap;
    long resident_kib;
};

static struct usage usage_now(void)
{
    struct rusage usage;

    ranks_barrier();
    getrusage(RUSAGE_SELF, &usage);
    struct usage now = {mallinfo2().uordblks, usage.ru_maxrss};
    ranks_barrier();
    return now;
}

static void soak(struct rank *self)
{
    static const enum gda_func sites[KINDS] = {
        GDA_FUNC_ALL_REDUCE, GDA_FUNC_ALL_GATHER, GDA_FUNC_BROADCAST,    GDA_FUNC_REDUCE_SCATTER,
        GDA_FUNC_REDUCE,     GDA_FUNC_ALL_TO_ALL, GDA_FUNC_ALL_TO_ALL_V, GDA_FUNC_BARRIER};
    char *data = stage_window(self, KINDS * 1024);
    struct workload works[KINDS];
    struct usage warm = {0};

    for (uint64_t tenth = 0; tenth < 10; tenth++) {
        for (size_t i = 0; i < KINDS; i++) {
            char *own = data + 1024 * i;
            works[i] = (struct workload){sites[i],
                                         GDA_FLOAT32,
                                         GDA_SUM,
                                         0,
                                         sites[i] == GDA_FUNC_BARRIER ? 0 : 2 + tenth,
                                         tenth,
                                         own,
                                         own + 256,
                                         (uint64_t *)(own + 512)};
            MUST(workload_fill(self->comm, &works[i]));
        }
        ranks_barrier();
        gda_status status = GDA_OK;
        for (int call = 0; call < CALLS / 10 && status == GDA_OK; call++)
            status = workload_launch(self->comm, &works[call % KINDS], GDA_SUM, self->stream);
        MUST(status);
        for (size_t i = 0; i < KINDS; i++)
            rig_check(self, &works[i]);
        if (tenth == 3)
            warm = usage_now();
    }
    struct usage last = usage_now();
    CHECK(last.heap <= warm.heap + 65536 && last.resident_kib <= warm.resident_kib + 2048);
}

static void small_collectives_go_on_and_on(void)
{
    rig_run((struct rig){2, .body = soak});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(small_collectives_go_on_and_on)};

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

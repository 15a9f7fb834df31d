/* A benchmark: what an idle engine costs, and how long the first call after a rest takes. */
#include <stdio.h>
#include <time.h>

#include "dataplane/engine/engine.h"
#include "tests/support/ranks.h"

#define TRIALS 5

/* The ranks' own threads are asleep, so this is the time of the process's engines. */
static double process_seconds(void)
{
    struct timespec used = {0};

    CHECK(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

/* Rank 1 makes no call, so only its engine's thread can answer. */
static void rest_and_ask(struct rank *self)
{
    gda_host_channel other = {self->comm, 1, 0};
    gda_host_place start = {NULL, 0};

    MUST(gda_window_alloc(self->comm, 8, &start.window));
    for (int trial = 0; self->rank == 0 && trial < TRIALS; trial++) {
        double before = process_seconds();
        ranks_sleep(1000000);
        double used = (process_seconds() - before) / (as_processes ? 1 : self->size);
        uint64_t began = gda_now();
        MUST(gda_host_get(other, start, start, 8, NULL));
        MUST(gda_host_flush(other));
        printf("\nidle: %.2f%% of a core; then a get takes %.0f us", 100 * used,
               (double)(gda_now() - began) / 1e3);
    }
}

static void idle(void)
{
    ranks_run((struct world){2, rest_and_ask, .paths = GDA_PATH_TCP});
}

int main(int argc, char **argv)
{
    static const struct test benchmarks[] = {TEST(idle)};

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, benchmarks);
}

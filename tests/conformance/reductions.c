/* A reduction's bits. */
#include "cli/bench/workload.h"
#include "tests/conformance/conformance.h"

#define BYTES 400000U

/* The longer calls take the FIFO's slots, and wait for its credits. */
static void reduce(struct rank *self)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER,
                                          GDA_FUNC_REDUCE};
    char *base = conformance_window(self->comm, 2 * BYTES, 0)->base;

    for (unsigned i = 0; i < 9; i++) {
        uint64_t slices = workload_is_sliced(funcs[i % 3]) ? (uint64_t)self->size : 1, wrong = 0;
        struct workload work = {funcs[i % 3],
                                GDA_BFLOAT16,
                                .root = funcs[i % 3] == GDA_FUNC_REDUCE ? (int)i % self->size : 0,
                                .count = i < 3 ? 100 : BYTES / 2 / slices,
                                .seed = i,
                                .send = base,
                                .recv = base + BYTES};
        MUST(workload_fill(self->comm, &work));
        /* A GPU's copies can wait for kernels, which would be waiting for this rank. */
        ranks_barrier();
        MUST(workload_launch(self->comm, &work, GDA_SUM, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        ranks_barrier();
        MUST(workload_check(self->comm, &work, &wrong));
        CHECK(wrong == 0);
    }
}

/* Five teams in groups of two make three levels. */
static void a_reduction_keeps_its_order(void)
{
    conformance_run((struct world){5, reduce, .radix = 2});
}

const struct test reduction_tests[] = {
    TEST(a_reduction_keeps_its_order),
    {0},
};

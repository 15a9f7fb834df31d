/* The collectives' results, and a reduction's bits. */
#include "cli/bench/workload.h"
#include "tests/conformance/conformance.h"

#define BYTES 400000U

/* First come short calls, then a long one, and then calls that use each of the FIFO's slots again,
 * since those have been made small. */
static void run_each(struct rank *self)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER,
                                          GDA_FUNC_REDUCE,     GDA_FUNC_ALL_GATHER,
                                          GDA_FUNC_BROADCAST,  GDA_FUNC_ALL_TO_ALL};
    struct gda_limits *limits = &self->comm->collectives.limits;
    char *base = conformance_window(self->comm, 2 * BYTES, 0)->base;

    for (unsigned i = 0; i < 13; i++) {
        enum gda_func func = funcs[i % 6];
        uint64_t slices = workload_is_sliced(func) ? (uint64_t)self->size : 1, wrong = 0;
        struct workload work = {func,
                                GDA_BFLOAT16,
                                .root = workload_has_root(func) ? (int)i % self->size : 0,
                                .count = i < 6 ? 100 : BYTES / (i == 6 ? 2 : 8) / slices,
                                .seed = i,
                                .send = base,
                                .recv = base + BYTES};
        if (i == 7) {
            limits->net_slot = 8192;
            limits->all_to_all_chunk = 2048;
        }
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
static void collectives_give_the_same_bits_on_three_levels(void)
{
    conformance_run((struct world){5, run_each, .radix = 2});
}

const struct test reduction_tests[] = {
    TEST(collectives_give_the_same_bits_on_three_levels),
    {0},
};

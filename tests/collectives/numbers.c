/* Reductions give the reference's bits for every type, operation and corner value. */
#include <fenv.h>

#include "tests/collectives/rig.h"
#include "tests/collectives/specials.h"

/* As packets, straight from windows, and staged; with sources that are aligned alike or not. */
static void sweep(struct rank *self)
{
    stage_limit_packets(self);
    size_t large = stage_read_bytes(self), room = ((size_t)self->size * large + 511) / 256 * 256;
    struct rig_memory memory = rig_memory(self, 2 * room);

    for (uint64_t i = 0; i < 3 * REFERENCE_TYPES * REFERENCE_OPS; i++) {
        gda_type type = (gda_type)(i / 3 % REFERENCE_TYPES);
        uint64_t size = reference_size(type), seed = i + 1000 * (uint64_t)self->size;
        uint64_t random = reference_random(seed, 0, 0),
                 own = reference_random(seed, 1, (uint64_t)self->rank);
        char *base = i % 3 == 2 ? memory.ordinary : memory.window;
        struct workload work = {
            .func = random >> 40 & 1 ? GDA_FUNC_ALL_REDUCE : GDA_FUNC_REDUCE_SCATTER,
            .type = type,
            .op = (int)(i / 3 / REFERENCE_TYPES),
            .count = (i % 3 ? large - random % 2048 : random % stage_packet_bytes(self)) / size,
            .seed = seed,
            .send = base + ((random >> 41) % 4 ? random >> 44 : own) % 16 * size,
            .recv = base + room + (own >> 8) % 16 * size,
        };
        rig_try(self, &work);
    }
    rig_free(self, &memory);
}

static void every_type_and_operation_at_any_count_and_alignment(void)
{
    rig_run((struct rig){2, .body = sweep});
    rig_run((struct rig){rig_path == GDA_PATH_MAPPED ? 9 : 5, sweep, .team_size = 2});
}

static void reduce_specials(struct rank *self, gda_type type, int op, char *send, uint64_t count)
{
    size_t size = reference_size(type);
    uint64_t first = (uint64_t)self->rank * count,
             scalar = reference_input(type, GDA_PROD, 0, self->rank, 0);
    char *recv = send + 8 * (SPECIALS + GDA_MAX_TEAM), *results = malloc(count * size);
    gda_op handle = (gda_op)op;
    uint64_t wrong = 0;

    if (op == REFERENCE_MULSUM) {
        ranks_copy(self, recv - 8, &scalar, size);
        MUST(gda_op_create_premul_sum(self->comm, recv - 8, type, GDA_SCALAR_DEVICE, &handle));
    }
    MUST(gda_reduce_scatter(send, recv, count, type, handle, self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, results, recv, count * size);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t got = 0, expected = special_result(type, op, self->size, first + i);
        memcpy(&got, results + i * size, size);
        if (!special_matches(type, got, expected) && !wrong++)
            gda_fail(GDA_OK, "type %d, op %d, element %d of %d: %llx is not %llx", type, op, (int)i,
                     (int)count, (unsigned long long)got, (unsigned long long)expected);
    }
    CHECK(wrong == 0);
    free(results);
}

static void specials(struct rank *self)
{
    char *send = stage_window(self, 16 * (SPECIALS + GDA_MAX_TEAM)), *inputs = malloc(8 * SPECIALS);
    int types = self->comm->device.backend->lacks_fnuz ? REFERENCE_TYPES : REFERENCE_ALL_TYPES;

    for (int type = 0; type < types; type++) {
        size_t size = reference_size((gda_type)type);
        /* The CPU's inner loops get all of these in a test of their own. */
        uint64_t total = on_gpu && size <= 2 ? SPECIALS : 2048,
                 count = total / (uint64_t)self->size;
        uint64_t packets = stage_packet_bytes(self) / size;
        for (uint64_t i = 0; i < total; i++)
            memcpy(inputs + i * size, &(uint64_t){special_input((gda_type)type, self->rank, i)},
                   size);
        ranks_copy(self, send, inputs, total * size);
        for (int op = 0; op < REFERENCE_OPS; op++) {
            reduce_specials(self, (gda_type)type, op, send, count);
            reduce_specials(self, (gda_type)type, op, send, packets < count ? packets : count);
        }
    }
    free(inputs);
}

/* The quickest kernels. */
static void short_sums(struct rank *self)
{
    static const gda_type types[] = {GDA_FLOAT16, GDA_FLOAT32, GDA_BFLOAT16};
    char *base = stage_window(self, 65536);

    for (uint64_t i = 0; i < 24; i++) {
        gda_type type = types[i % 3];
        uint64_t bytes = 8 * (i / 6) * (on_gpu ? 101 : 1);
        /* Now and then one rank's input is out of line, and it takes the general kernel alone. */
        rig_try(self, &(struct workload){i / 3 % 2 ? GDA_FUNC_ALL_REDUCE : GDA_FUNC_REDUCE_SCATTER,
                                         type, .count = bytes / reference_size(type), .seed = i,
                                         .send = base + (i % 5 == (uint64_t)self->rank ? 4 : 0),
                                         .recv = base + 32768});
    }
}

static void short_sums_have_the_same_bits(void)
{
    rig_run((struct rig){2, short_sums, .lanes = 9});
}

/* These are reduced on one level, as by one team. */
static void zeros_subnormals_infinities_and_nans(void)
{
    for (int size = 1; size <= 3; size++)
        ranks_run((struct world){size, .body = specials});
}

static void with_odd_float_mode(struct rank *self)
{
    char *base = stage_window(self, 8192);
    struct workload work = {GDA_FUNC_ALL_REDUCE, GDA_FLOAT32, GDA_PROD, 0, 1000, 1, base,
                            .recv = base + 4096};

    MUST(workload_fill(self->comm, &work));
    fesetround(FE_UPWARD);
    MUST(rig_launch(self, &work));
    CHECK(fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    rig_check(self, &work);
}

static void the_callers_float_mode_changes_no_bit(void)
{
    rig_run((struct rig){2, .body = with_odd_float_mode});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(every_type_and_operation_at_any_count_and_alignment),
        TEST(short_sums_have_the_same_bits),
        TEST(zeros_subnormals_infinities_and_nans),
        TEST(the_callers_float_mode_changes_no_bit),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

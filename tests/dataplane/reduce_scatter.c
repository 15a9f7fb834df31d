/* Reduce-scatter gives the reference's bits, whatever the size, alignment, grid and target. */
#include <fenv.h>

#include "cli/bench/pattern.h"
#include "tests/dataplane/specials.h"
#include "tests/dataplane/stage.h"

#define GUARD 32

static uint64_t random_slice(const struct rank *self, uint64_t seed)
{
    uint64_t random = reference_random(seed, 0, 0), packets = stage_packet_bytes(self);

    switch (seed % 5) {
    case 0: return random % 40;
    case 1: return random % packets;
    case 2: return packets - 8 + random % 24;
    default: return packets + random % (stage_read_bytes(self) - packets);
    }
}

static void scatter_between_guards(struct rank *self, const struct scatter *call)
{
    char guard[GUARD], before[GUARD], after[GUARD];
    char *end = call->recv + call->count * reference_size(call->type);

    memset(guard, 0x5a, GUARD);
    ranks_copy(self, call->recv - GUARD, guard, GUARD);
    ranks_copy(self, end, guard, GUARD);
    stage_scatter(self, call);
    ranks_copy(self, before, call->recv - GUARD, GUARD);
    ranks_copy(self, after, end, GUARD);
    CHECK(memcmp(before, guard, GUARD) == 0 && memcmp(after, guard, GUARD) == 0);
}

/* Each rank has its own offsets, its own choice of window, and its own choice of placement. */
static void sweep(struct rank *self)
{
    size_t room = (size_t)self->size * stage_read_bytes(self) + 256;
    char *inputs[2] = {stage_window(self, room),
                       stage_window(self, room + 64 * (size_t)self->rank)};
    char *outputs = stage_window(self, stage_read_bytes(self) + 256);
    unsigned passes = self->size <= 3 && !self->world->lanes ? 5 : 1;

    for (uint64_t i = 0; i < passes * REFERENCE_TYPES * REFERENCE_OPS; i++) {
        gda_type type = (gda_type)(i % REFERENCE_TYPES);
        uint64_t size = reference_size(type), seed = i + 1000 * (uint64_t)self->size;
        uint64_t own = reference_random(seed, (uint64_t)self->rank, 1);
        uint64_t skew = (reference_random(seed, 0, 2) % 2 ? own >> 8 : seed) % 16 * size;
        struct scatter call = {type,
                               (int)(i / REFERENCE_TYPES % REFERENCE_OPS),
                               random_slice(self, seed) / size,
                               seed,
                               inputs[own % 2] + skew,
                               NULL};
        if (own >> 1 & 1) {
            stage_scatter(self, &call);
        } else {
            call.recv = outputs + GUARD + (own >> 16) % 16 * size;
            scatter_between_guards(self, &call);
        }
    }
}

static void every_type_and_operation_at_any_count_and_alignment(void)
{
    static const int sizes[] = {1, 2, 3, 5, 8, 11};

    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        ranks_run((struct world){sizes[i], .body = sweep});
}

static void the_grid_changes_no_bit(void)
{
    ranks_run((struct world){2, sweep, .blocks = 1, .lanes = 5});
    ranks_run((struct world){3, sweep, .blocks = 3, .lanes = 2});
    if (on_gpu)
        ranks_run((struct world){8, sweep, .blocks = GDA_BARRIERS});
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

    for (int type = 0; type < REFERENCE_TYPES; type++) {
        size_t size = reference_size((gda_type)type);
        /* The CPU's inner loops meet all of these in a test of their own. */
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

static void zeros_subnormals_infinities_and_nans(void)
{
    for (int size = 1; size <= 3; size++)
        ranks_run((struct world){size, .body = specials});
}

static void with_odd_float_mode(struct rank *self)
{
    char *base = stage_window(self, 8192);
    struct scatter call = {GDA_FLOAT32, GDA_PROD, 500, 1, base, base + 4096};

    stage_fill(self, &call);
    fesetround(FE_UPWARD);
    MUST(stage_launch(self, &call));
    CHECK(fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    stage_check(self, &call);
}

static void the_callers_float_mode_changes_no_bit(void)
{
    ranks_run((struct world){2, .body = with_odd_float_mode});
}

static void in_teams(struct rank *self)
{
    struct rank team = *self;

    team.comm = stage_parity_comm(self);
    uint64_t slices[] = {stage_packet_bytes(&team), stage_read_bytes(&team)};
    char *send = stage_window(&team, (size_t)self->size * slices[1]);
    for (int i = 0; i < 2; i++) {
        struct scatter call = {GDA_FLOAT32, GDA_SUM, slices[i] / 4, 1, send, NULL};
        stage_fill(&team, &call);
        CHECK_FAILS(stage_launch(&team, &call), GDA_ERR_UNREACHABLE, "needs all 5 ranks");
        MUST(gda_private_reduce_scatter(send, stage_output(self, &call), call.count, call.type,
                                        GDA_SUM, team.comm, self->stream,
                                        (struct gda_rounds){.count = 1}));
        stage_check(&team, &call);
    }
    MUST(gda_comm_destroy(team.comm));
}

static void slices_go_by_rank_and_mailboxes_by_place_in_the_team(void)
{
    ranks_run((struct world){5, .body = in_teams});
}

static void refusals(struct rank *self)
{
    gda_comm *comm = self->comm;
    char *base = stage_window(self, 4096), *out = stage_window(self, 4096), plain[64];
    gda_op premul = GDA_SUM;
    float half = 0.5F;

#define REFUSES(text, ...)                                                                         \
    CHECK_FAILS(gda_reduce_scatter(__VA_ARGS__, comm, NULL), GDA_ERR_INVALID, text)
    REFUSES("not a gda_type", base, out, 1, (gda_type)12, GDA_SUM);
    REFUSES("not an operation", base, out, 1, GDA_INT8, (gda_op)5);
    REFUSES("not an operation", base, out, 1, GDA_INT8, GDA_OP_LIMIT);
    REFUSES("do not fit", base, out, SIZE_MAX / 4 + 2, GDA_FLOAT32, GDA_SUM);
    REFUSES("do not fit", base, out, SIZE_MAX / 2 + 2, GDA_INT8, GDA_SUM);
    REFUSES("send is", NULL, out, 1, GDA_INT8, GDA_SUM);
    REFUSES("recv is", base, NULL, 1, GDA_INT8, GDA_SUM);
    REFUSES("elements of 4 bytes", base + 2, out, 1, GDA_FLOAT32, GDA_SUM);
    REFUSES("send run past the end", base + 1, out, 2048, GDA_INT8, GDA_SUM);
    REFUSES("recv run past the end", base, out + 4090, 8, GDA_INT8, GDA_SUM);
    REFUSES("overlaps", base, base + 4, 8, GDA_INT8, GDA_SUM);
    REFUSES(on_gpu ? "not GPU memory" : "in no window", plain, out, 8, GDA_INT8, GDA_SUM);
    MUST(gda_op_create_premul_sum(comm, &half, GDA_FLOAT32, GDA_SCALAR_IMMEDIATE, &premul));
    REFUSES("another type", base, out, 1, GDA_INT32, premul);
    MUST(gda_op_destroy(comm, premul));
    REFUSES("not an operation", base, out, 1, GDA_FLOAT32, premul);
    CHECK(gda_op_destroy(comm, premul) == GDA_ERR_INVALID);

    /* None of that has counted as a call. */
    MUST(gda_reduce_scatter(NULL, NULL, 0, GDA_INT8, GDA_SUM, comm, self->stream));
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, 2048, 1, base, out});
}

static void bad_arguments_are_refused_and_harm_nothing(void)
{
    ranks_run((struct world){2, .body = refusals});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(every_type_and_operation_at_any_count_and_alignment),
        TEST(the_grid_changes_no_bit),
        TEST(zeros_subnormals_infinities_and_nans),
        TEST(the_callers_float_mode_changes_no_bit),
        TEST(slices_go_by_rank_and_mailboxes_by_place_in_the_team),
        TEST(bad_arguments_are_refused_and_harm_nothing),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

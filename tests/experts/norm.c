/* The fused norm, against the benchmark's reference, in which a row's bits depend only on that row.
 */
#include <math.h>
#include <stdio.h>

#include "cli/bench/layer.h"
#include "tests/collectives/rig.h"

static uint64_t round_seed;

/* The reference keeps the kernels' order of additions, so this holds both to the definition. */
static void check_definition(const struct norm_layer *layer)
{
    char *const *host = layer->memory.host;
    const uint16_t *sums = (uint16_t *)host[LAYER_RECV_RESIDUAL];
    double squares = 0;
    bool close = true;

    for (unsigned i = 0; i < layer->hidden; i++)
        squares += pow(reference_to_double(layer->type, sums[i]), 2);
    for (unsigned i = 0; i < layer->hidden; i++) {
        double gamma = reference_to_double(layer->type, ((uint16_t *)host[LAYER_GAMMA])[i]);
        double exact = reference_to_double(layer->type, sums[i]) /
                       sqrt(squares / layer->hidden + 1e-5) * (gamma + layer->gamma_bias);
        double found = reference_to_double(layer->type, ((uint16_t *)host[LAYER_RECV])[i]);
        close &= fabs(found - exact) <= fabs(exact) / 250 + 1e-7;
    }
    CHECK(close);
}

static void try_layer(struct rank *self, struct norm_layer layer)
{
    uint64_t wrong = 0;

    layer.memory.registered = reference_random(layer.seed, (uint64_t)self->rank, 0) % 3;
    MUST(norm_layer_allocate(&layer));
    MUST(norm_layer_fill(&layer));
    gda_norm_args args = norm_layer_args(&layer);
    ranks_barrier();
    for (int i = 0; i < (layer.in_place ? 1 : 5); i++)
        MUST(gda_all_reduce_norm(&args, layer.norm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(layer_check(self->comm, &layer.memory, &wrong));
    if (!CHECK(wrong == 0))
        fprintf(stderr, "%llu wrong with seed %llu: %u tokens of %u\n", (unsigned long long)wrong,
                (unsigned long long)layer.seed, layer.tokens, layer.hidden);
    if (!layer.one_scale && !layer.group_scales)
        check_definition(&layer);
    ranks_barrier();
    layer_free(self->comm, &layer.memory);
}

static void any_batch(struct rank *self)
{
    /* The last has too many groups for one pass, and is more than max_tokens. */
    static const unsigned tokens[] = {1, 2, 7, 30, 3, 45};
    unsigned hidden = 128 * (1 + (unsigned)(round_seed * 5 % 7)) * (on_gpu ? 11 : 1);
    gda_norm *norm = NULL;

    hidden = self->size == 1 ? 128 * 70 : hidden;
    if (round_seed >= 6)
        rig_limit_blocks(self, round_seed == 6 ? 1 : 7);
    MUST(gda_norm_create(self->comm, hidden, 40, &norm));
    for (uint64_t i = 0; i < COUNT_OF(tokens); i++) {
        uint64_t draw = reference_random(round_seed, i, 0);
        try_layer(self, (struct norm_layer){
                            self->comm, norm, hidden, tokens[i],
                            .type = draw % 2 ? GDA_FLOAT16 : GDA_BFLOAT16, .seed = draw >> 16,
                            .in_place = draw / 2 % 2, .no_residual = draw / 4 % 4 == 0,
                            .one_scale = draw / 16 % 4 == 0, .group_scales = draw / 16 % 4 == 1,
                            .gamma_bias = (float)(draw / 64 % 2)});
    }
    MUST(gda_norm_destroy(norm));
}

static void any_batch_and_grid_give_the_references_bits(void)
{
    const struct rig rigs[] = {
        {2, any_batch, .blocks = 0},
        {1, any_batch, .blocks = 1},
        {3, any_batch, .blocks = 3, .lanes = 5},
        {9, any_batch, .team_size = 4},
        {2, any_batch, .blocks = 2, .lanes = 3},
        {4, any_batch, .blocks = 0},
        /* These two are over the SM budget. */
        {2, any_batch, .blocks = 4, .lanes = 2},
        {3, any_batch, .blocks = 5, .lanes = 2},
    };

    for (round_seed = 0; round_seed < COUNT_OF(rigs); round_seed++)
        rig_run(rigs[round_seed]);
}

/* Words of all ones are those that a polled call must tell from absent ones. */
static void all_ones(struct rank *self)
{
    struct norm_layer layer = {self->comm, .hidden = 128, .tokens = 1, .type = GDA_BFLOAT16};
    uint16_t row[128];

    memset(row, 0xff, sizeof row);
    MUST(gda_norm_create(self->comm, 128, 1, &layer.norm));
    MUST(norm_layer_allocate(&layer));
    MUST(norm_layer_fill(&layer));
    gda_norm_args args = norm_layer_args(&layer);
    ranks_copy(self, (void *)args.send, row, sizeof row);
    ranks_barrier();
    MUST(gda_all_reduce_norm(&args, layer.norm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, row, args.recv_residual, sizeof row);
    for (size_t i = 0; i < COUNT_OF(row); i++)
        CHECK(isnan(reference_to_double(GDA_BFLOAT16, row[i])));
    gda_activity activity = rig_activity(self->comm);
    CHECK(!activity.call && activity.started == 1 && activity.finished == 1 &&
          activity.bytes == sizeof row);
    ranks_barrier();
    layer_free(self->comm, &layer.memory);
}

static void a_call_of_nans_ends_and_is_counted(void)
{
    rig_run((struct rig){2, all_ones, .blocks = 0});
}

static void disagreeing(struct rank *self)
{
    struct norm_layer layer = {self->comm, .hidden = 128, .tokens = 2, .type = GDA_BFLOAT16};

    CHECK_FAILS(gda_norm_create(self->comm, 100, 1, &layer.norm), GDA_ERR_INVALID, "multiple");
    CHECK_FAILS(gda_norm_create(self->comm, 128, 1 + (unsigned)self->rank, &layer.norm),
                GDA_ERR_MISMATCH, "disagree");
    MUST(gda_norm_create(self->comm, 128, 4, &layer.norm));
    MUST(norm_layer_allocate(&layer));
    gda_norm_args good = norm_layer_args(&layer), args = good;
    args.type = GDA_FLOAT32;
    CHECK_FAILS(gda_all_reduce_norm(&args, layer.norm, self->stream), GDA_ERR_INVALID, "type");
    args = good;
    args.recv = args.recv_residual;
    CHECK_FAILS(gda_all_reduce_norm(&args, layer.norm, self->stream), GDA_ERR_INVALID, "overlaps");
    args = good;
    args.recv_residual = (char *)args.send + 16;
    CHECK_FAILS(gda_all_reduce_norm(&args, layer.norm, self->stream), GDA_ERR_INVALID,
                "recv_residual overlaps send");
    args = good;
    args.gamma = NULL;
    CHECK_FAILS(gda_all_reduce_norm(&args, layer.norm, self->stream), GDA_ERR_INVALID, "gamma");
    MUST(gda_comm_suspend(self->comm));
    CHECK_FAILS(gda_all_reduce_norm(&good, layer.norm, self->stream), GDA_ERR_INVALID, "suspended");
    MUST(gda_comm_resume(self->comm));

    ranks_barrier();
    good.tokens -= self->rank == 1;
    gda_all_reduce_norm(&good, layer.norm, self->stream);
    gda_comm_sync(self->comm, self->stream);
    ranks_barrier();
    CHECK_FAILS(gda_comm_status(self->comm), GDA_ERR_MISMATCH, "disagree on the count");
    layer_free(self->comm, &layer.memory);
}

static void bad_arguments_and_disagreement_are_errors(void)
{
    rig_run((struct rig){3, disagreeing, .fails = true});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(any_batch_and_grid_give_the_references_bits),
        TEST(a_call_of_nans_ends_and_is_counted),
        TEST(bad_arguments_and_disagreement_are_errors),
    };

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}

/* The code that plans and judges `bench pairs`, on made-up clusters. Only the samples are modelled.
 * SEEDS gives the number of clusters of each kind. */
#include <stdlib.h>
#include <string.h>

#include "cli/bench/pairs/findings.h"
#include "tests/support/suite.h"

#define MOST_RANKS 32
#define ROUND_TIME (GDA_SECOND / 10)
#define NONE ((struct pairs_ends){-1, -1})

struct model {
    int hosts, each; /* ranks on a host */
    bool busy, rails;
    double minimum;
    struct pairs_ends slow, dead, corrupt, flaky;
    float part;             /* of its bandwidth, that the slow link or rank has */
    int slow_rank, cut_off; /* -1 for none */

    uint64_t random;
    float own[MOST_RANKS][MOST_RANKS]; /* healthy links differ by 6% */
    int busy_for[MOST_RANKS];          /* by host: rounds */
    int rounds, patient_tests;
    struct pairs pairs;
    struct pairs_config config;
    struct pairs_findings found;
};

static float chance(struct model *model)
{
    model->random = model->random * 6364136223846793005U + 1442695040888963407U;
    return (float)(model->random >> 40) / (1 << 24);
}

static int below(struct model *model, int count)
{
    return (int)(chance(model) * (float)count);
}

static struct model healthy(int seed)
{
    static const int shapes[][2] = {{2, 1}, {3, 1}, {4, 1}, {4, 2}, {7, 1}, {2, 4}, {4, 4}};
    const int *shape = shapes[seed % (int)(sizeof shapes / sizeof *shapes)];
    struct model model = {
        shape[0],        shape[1],        .slow = NONE,
        .dead = NONE,    .corrupt = NONE, .flaky = NONE,
        .slow_rank = -1, .cut_off = -1,   .random = 0x9e3779b97f4a7c15U * (uint64_t)(seed + 1)};

    for (int i = 0; i < MOST_RANKS * MOST_RANKS; i++)
        model.own[i / MOST_RANKS][i % MOST_RANKS] = 0.97F + 0.06F * chance(&model);
    return model;
}

static struct pairs_ends any_link(struct model *model)
{
    int ranks = model->hosts * model->each, from = below(model, ranks);

    return (struct pairs_ends){from, (from + 1 + below(model, ranks - 1)) % ranks};
}

static bool joins(struct pairs_ends link, int a, int b)
{
    return (link.from == a && link.to == b) || (link.from == b && link.to == a);
}

/* On a busy cluster, half of all trials lose up to 80%. Hosts also have spells of up to 4 rounds,
 * for a fifth of the time, in which every trial loses 30% or more. */
static float trial(struct model *model, int from, int to)
{
    float part = 1 - 0.03F * chance(model);

    if (model->busy_for[from / model->each] || model->busy_for[to / model->each])
        return part * (0.1F + 0.6F * chance(model));
    return model->busy && chance(model) < 0.5F ? part * (0.2F + 0.8F * chance(model)) : part;
}

static struct pairs_sample sample(struct model *model, int from, struct pairs_order order)
{
    int to = order.peer;
    bool leaves = from / model->each != to / model->each;
    struct pairs_sample made = {.latency = 2, .path = leaves ? GDA_PATH_VERBS : GDA_PATH_MAPPED};
    float full = (leaves ? 48.0F : 370.0F) * model->own[from][to];

    if ((from == model->slow.from && to == model->slow.to) || (leaves && from == model->slow_rank))
        full *= model->part;
    for (int i = 0; i < order.trials; i++) {
        float bandwidth = full * trial(model, from, to);
        made.bandwidth = bandwidth > made.bandwidth ? bandwidth : made.bandwidth;
    }
    made.wrong = from == model->corrupt.to && to == model->corrupt.from && !model->pairs.pass;
    if (joins(model->dead, from, to) ||
        (leaves && (from == model->cut_off || to == model->cut_off)) ||
        (joins(model->flaky, from, to) && order.patience != PAIRS_PATIENT))
        made = (struct pairs_sample){.status = GDA_ERR_TIMEOUT, .error = "no answer"};
    return made;
}

static void pass_a_rounds_time(struct model *model)
{
    for (int host = 0; host < model->hosts; host++) {
        model->busy_for[host] -= model->busy_for[host] > 0;
        if (model->busy && !model->busy_for[host] && chance(model) < 0.09F)
            model->busy_for[host] = 1 + below(model, 4);
    }
}

static void run_round(struct model *model, struct pairs_order (*orders)[PAIRS_BATCH], int round)
{
    pass_a_rounds_time(model);
    for (int rank = 0; rank < model->pairs.ranks; rank++) {
        struct pairs_order order = orders[rank][round];
        if (order.peer >= 0 && orders[order.peer][round].peer != rank)
            CU_FAIL_FATAL("a rank has two partners");
        if (order.peer < rank)
            continue;
        struct pairs_sample there = sample(model, rank, order);
        struct pairs_sample back = sample(model, order.peer, orders[order.peer][round]);
        pairs_record(&model->pairs, (struct pairs_ends){rank, order.peer}, &there, &back);
        model->patient_tests += order.patience == PAIRS_PATIENT;
    }
    model->rounds++;
}

/* The caller closes model->pairs. */
static const struct pairs_findings *survey(struct model *model)
{
    struct pairs_identity ranks[MOST_RANKS] = {0};
    struct pairs_order orders[MOST_RANKS][PAIRS_BATCH];
    int count = model->hosts * model->each;

    for (int rank = 0; rank < count; rank++)
        snprintf(ranks[rank].host, sizeof ranks->host, "n%d", rank / model->each);
    model->pairs = (struct pairs){model->minimum, .by_rails = model->rails};
    CU_ASSERT_EQUAL_FATAL(pairs_open(&model->pairs, ranks, count), GDA_OK);
    for (int rounds; (rounds = pairs_plan(&model->pairs, orders));) {
        for (uint64_t i = 0; i < model->pairs.pause / ROUND_TIME; i++)
            pass_a_rounds_time(model);
        for (int round = 0; round < rounds; round++)
            run_round(model, orders, round);
    }
    model->found = (struct pairs_findings){&model->config, .pairs = &model->pairs};
    CU_ASSERT_EQUAL_FATAL(pairs_find(&model->found, &model->pairs.arena), GDA_OK);
    return &model->found;
}

static int seeds(void)
{
    const char *text = getenv("SEEDS");

    return text ? (int)strtol(text, NULL, 10) : 3000;
}

static void a_busy_cluster_draws_no_false_alarm(void)
{
    int alarms = 0;

    for (int seed = 0; seed < seeds(); seed++) {
        struct model model = healthy(seed);
        model.busy = true;
        model.minimum = 40;
        const struct pairs_findings *found = survey(&model);
        alarms += found->slow || found->undecided || *found->failure;
        pairs_close(&model.pairs);
    }
    printf("false alarms: %d of %d\n", alarms, seeds());
    CU_ASSERT_EQUAL(alarms, 0);
}

static void a_link_at_70_percent_is_always_found(void)
{
    int missed = 0, others = 0;

    for (int seed = 0; seed < 2 * seeds(); seed++) {
        struct model model = healthy(seed);
        model.busy = seed % 2;
        model.slow = any_link(&model);
        model.part = 0.7F;
        const struct pairs_findings *found = survey(&model);
        bool named = pairs_verdict(&model.pairs, model.slow).slow &&
                     !pairs_slowness_explained(found, model.slow);
        missed += !named;
        others += found->slow > named;
        pairs_close(&model.pairs);
    }
    printf("missed: %d, and others named: %d, of %d\n", missed, others, 2 * seeds());
    CU_ASSERT_EQUAL(missed, 0);
    CU_ASSERT_EQUAL(others, 0);
}

static void a_slow_rank_is_named_in_place_of_its_links(void)
{
    for (int seed = 0; seed < 20; seed++) {
        struct model model = healthy(seed);
        model.hosts = 4;
        model.each = 2;
        model.busy = true;
        model.rails = seed % 2;
        model.slow_rank = seed % 8;
        model.part = 0.7F;
        const struct pairs_findings *found = survey(&model);
        CU_ASSERT_EQUAL(found->slow, model.rails ? 3 : 6);
        for (int rank = 0; rank < 8; rank++) {
            CU_ASSERT_EQUAL(pairs_rank_is_slow(found, rank, PAIRS_SENDING), rank == seed % 8);
            CU_ASSERT_FALSE(pairs_rank_is_slow(found, rank, PAIRS_RECEIVING));
        }
        pairs_close(&model.pairs);
    }
}

static void failures_are_tested_again_but_wrong_data_stands(void)
{
    struct model model = healthy(2);

    model.dead = (struct pairs_ends){0, 1};
    model.flaky = (struct pairs_ends){1, 2};
    model.corrupt = (struct pairs_ends){3, 2};
    const struct pairs_findings *found = survey(&model);
    CU_ASSERT_STRING_EQUAL(found->failure, "pairs with a dead link: 2");
    CU_ASSERT_STRING_EQUAL(pairs_link(&model.pairs, model.dead)->error, "no answer");
    CU_ASSERT_STRING_EQUAL(pairs_link(&model.pairs, model.corrupt)->error,
                           "1 bytes from rank 3 reached rank 2 wrong");
    CU_ASSERT_FALSE(pairs_verdict(&model.pairs, model.flaky).dead);
    CU_ASSERT_EQUAL(found->recovered_pairs, 1);
    CU_ASSERT_EQUAL(found->measured, 8);
    pairs_close(&model.pairs);
}

static void a_cut_off_rank_costs_few_long_waits(void)
{
    struct model model = healthy(0);

    model.hosts = 8;
    model.each = 4;
    model.cut_off = 13;
    const struct pairs_findings *found = survey(&model);
    for (int rank = 0; rank < 32; rank++)
        CU_ASSERT_EQUAL(found->ranks[rank].cut_off != NULL, rank == 13);
    CU_ASSERT_EQUAL(found->dead_pairs, 28);
    CU_ASSERT_EQUAL(model.patient_tests, 3);
    /* Nor does a quiet cluster take many more rounds than it has ranks. */
    CU_ASSERT(model.rounds <= 31 + 16);
    pairs_close(&model.pairs);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_busy_cluster_draws_no_false_alarm),
        TEST(a_link_at_70_percent_is_always_found),
        TEST(a_slow_rank_is_named_in_place_of_its_links),
        TEST(failures_are_tested_again_but_wrong_data_stands),
        TEST(a_cut_off_rank_costs_few_long_waits),
    };
    return SUITE_RUN(argc, argv, tests);
}

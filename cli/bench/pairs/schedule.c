/* Chooses the pairs of each pass, and packs them into rounds in which a rank has one partner. */
#include "cli/bench/pairs/survey.h"
#include "dataplane/base/clock.h"

/* The first few are always made, to learn what the links reach when few others are at work. Two
 * ranks make twice as many, since a link then has only the other to be compared with. */
#define FEWEST_PASSES 6
#define MOST_PASSES 32
/* Before suspects are tested again, so that one busy spell does not cover all their tests. */
#define PAUSE (GDA_SECOND / 5)
#define CONTROLS 2 /* pairs of each kind, in a pass */
#define FIRST_TRIALS 3
#define LATER_TRIALS 6
#define LATENCY_TESTS 2
/* A rank that has failed this many tests with other hosts, and passed none, seems cut off. Waiting
 * in full for each of its links would take minutes, so only this many are tested again. */
#define MISSES 3

int pairs_partner(int width, int round, int position)
{
    int circle = width - 1 + width % 2;

    if (position == circle)
        return round;
    return position == round ? circle : (2 * round + circle - position) % circle;
}

int pairs_rounds(const struct pairs *pairs)
{
    return pairs->width - 1 + pairs->width % 2;
}

/* The end that seems cut off from the other, or NULL. */
static struct pairs_rank *cut_off_end(const struct pairs *pairs, struct pairs_ends ends)
{
    struct pairs_rank *both[] = {&pairs->each[ends.from], &pairs->each[ends.to]};

    for (int end = 0; end < 2 && pairs_leaves_host(pairs, ends); end++)
        if (!both[end]->reached && both[end]->missed >= MISSES)
            return both[end];
    return NULL;
}

static bool can_test(const struct pairs *pairs, struct pairs_ends ends)
{
    const struct pairs_link *link = pairs_link(pairs, ends);

    return pairs_both_live(pairs, ends) && !link->corrupts && link->failures < 2;
}

static bool needs_test(const struct pairs *pairs, struct pairs_ends ends)
{
    const struct pairs_link *link = pairs_link(pairs, ends);
    struct pairs_rank *cut_off = cut_off_end(pairs, ends);

    if (link->failures)
        return !cut_off || cut_off->retries++ < MISSES;
    return !link->tests || pairs_in_doubt(pairs, ends) ||
           pairs_in_doubt(pairs, (struct pairs_ends){ends.to, ends.from});
}

/* A pair's kind is that of its first direction. The least tested serve, so that they take turns. */
static void offer_control(const struct pairs *pairs, struct pairs_ends ends,
                          struct pairs_ends chosen[CONTROLS])
{
    if (!pairs_link(pairs, ends)->control &&
        !pairs_link(pairs, (struct pairs_ends){ends.to, ends.from})->control)
        return;
    for (int i = 0; i < CONTROLS && ends.to; i++) {
        struct pairs_ends other = chosen[i];
        if (other.to && pairs_link(pairs, other)->tests <= pairs_link(pairs, ends)->tests)
            continue;
        chosen[i] = ends;
        ends = other;
    }
}

static void begin_pass(struct pairs *pairs)
{
    struct pairs_ends controls[PAIRS_KINDS][CONTROLS] = {0}; /* `to` is 0 where there is none */
    bool doubted[PAIRS_KINDS] = {0};

    pairs_judge(pairs);
    pairs->round = 0;
    if (++pairs->pass >= MOST_PASSES)
        return;
    for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);) {
        if (ends.from > ends.to || !can_test(pairs, ends))
            continue;
        if (needs_test(pairs, ends)) {
            pairs->queue[pairs->queued++] = ends;
            doubted[pairs_kind(pairs, ends)] = true;
        } else if (!pairs_link(pairs, ends)->failures) {
            offer_control(pairs, ends, controls[pairs_kind(pairs, ends)]);
        }
    }
    bool early = pairs->pass < (pairs->ranks == 2 ? 2 : 1) * FEWEST_PASSES;
    pairs->pause = pairs->queued ? PAUSE : early ? PAUSE / 2 : 0;
    for (unsigned kind = 0; kind < PAIRS_KINDS; kind++)
        for (int i = 0; i < CONTROLS && (doubted[kind] || early); i++)
            if (controls[kind][i].to)
                pairs->queue[pairs->queued++] = controls[kind][i];
}

static void give_orders(struct pairs *pairs, struct pairs_ends ends, int round,
                        struct pairs_order (*orders)[PAIRS_BATCH])
{
    struct pairs_order order = {.trials = pairs->pass ? LATER_TRIALS : FIRST_TRIALS};

    if (!can_test(pairs, ends))
        return;
    order.times_latency = pairs_link(pairs, ends)->tests < LATENCY_TESTS;
    order.patience = pairs_link(pairs, ends)->error ? PAIRS_PATIENT
                     : cut_off_end(pairs, ends)     ? PAIRS_HASTY
                                                    : PAIRS_USUAL;
    orders[ends.from][round] = orders[ends.to][round] = order;
    orders[ends.from][round].peer = ends.to;
    orders[ends.to][round].peer = ends.from;
}

static void plan_round_robin(struct pairs *pairs, int round,
                             struct pairs_order (*orders)[PAIRS_BATCH])
{
    for (int rank = 0; rank < pairs->ranks; rank++) {
        const struct pairs_rank *own = &pairs->each[rank];
        int position = pairs_partner(pairs->width, pairs->round, own->position);
        int peer =
            position < pairs->width ? pairs->members[own->rail * pairs->width + position] : -1;
        if (peer > rank)
            give_orders(pairs, (struct pairs_ends){rank, peer}, round, orders);
    }
}

static void plan_from_queue(struct pairs *pairs, int round,
                            struct pairs_order (*orders)[PAIRS_BATCH])
{
    size_t kept = 0;

    for (size_t i = 0; i < pairs->queued; i++) {
        struct pairs_ends ends = pairs->queue[i];
        if (orders[ends.from][round].peer < 0 && orders[ends.to][round].peer < 0)
            give_orders(pairs, ends, round, orders);
        else
            pairs->queue[kept++] = ends;
    }
    pairs->queued = kept;
}

static bool pass_goes_on(const struct pairs *pairs)
{
    return pairs->pass ? pairs->queued > 0 : pairs->round < pairs_rounds(pairs);
}

int pairs_plan(struct pairs *pairs, struct pairs_order (*orders)[PAIRS_BATCH])
{
    int round = 0;

    pairs->pause = 0;
    if (!pass_goes_on(pairs))
        begin_pass(pairs);
    for (int rank = 0; rank < pairs->ranks; rank++)
        for (int i = 0; i < PAIRS_BATCH; i++)
            orders[rank][i] = (struct pairs_order){.peer = -1};
    for (; round < PAIRS_BATCH && pass_goes_on(pairs); round++, pairs->round++)
        (pairs->pass ? plan_from_queue : plan_round_robin)(pairs, round, orders);
    return round;
}

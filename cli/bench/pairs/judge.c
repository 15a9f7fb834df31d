/* Decides which links are slow. Other work can only slow a test down, so a link's figure is its
 * best. A suspect is named once that has stayed low through tests in which typical links, the
 * controls, were fast: a busy spell would have slowed those too. */
#include <sys/param.h>

#include "cli/bench/pairs/survey.h"

/* Tests that must confirm a suspicion: against the controls, and against a fixed figure. */
#define CONFIRMATIONS 8
#define UNCONTROLLED_CONFIRMATIONS 12
/* A suspect that the controls do not outpace is left after this many, and later for each that does.
 */
#define FRUITLESS_TESTS 14
/* For a link that is far from the best: on a busy cluster, what is typical starts out too low. */
#define SETTLING_TESTS 6
/* Parts of the typical bandwidth that a control has, and of the controls' that outpaces a link. */
#define CONTROL 0.9F
#define OUTPACED 0.85F

static float fresh_control(const struct pairs_link *link)
{
    return link->control ? link->fresh : 0;
}

void pairs_judge(struct pairs *pairs)
{
    float controls[PAIRS_KINDS];

    for (unsigned kind = 0; kind < PAIRS_KINDS; kind++) {
        struct pairs_level *level = &pairs->levels[kind];
        size_t count = pairs_sort(pairs, kind, fresh_control);

        controls[kind] = count ? pairs->sorted[count / 2] : 0;
        count = pairs_sort(pairs, kind, pairs_bandwidth);
        if (!count)
            continue;
        /* Not the median, since one bad host of three spoils most of the links. */
        level->typical = pairs->sorted[count * 3 / 4];
        level->peak = MAX(level->peak, MAX(controls[kind], pairs->sorted[count * 19 / 20]));
    }
    for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);) {
        struct pairs_link *link = pairs_link(pairs, ends);
        unsigned kind = pairs_kind(pairs, ends);

        link->outpaced += link->fresh > 0 && link->bandwidth < OUTPACED * controls[kind];
        link->control = link->tests && link->bandwidth >= CONTROL * pairs->levels[kind].typical;
        link->fresh = 0;
    }
}

static bool lags(const struct pairs *pairs, struct pairs_ends ends)
{
    return pairs_link(pairs, ends)->bandwidth <
           PAIRS_SLOW * pairs->levels[pairs_kind(pairs, ends)].typical;
}

static bool has_regressed(const struct pairs_link *link)
{
    return link->bandwidth < PAIRS_SLOW * link->baseline;
}

bool pairs_in_doubt(const struct pairs *pairs, struct pairs_ends ends)
{
    const struct pairs_link *link = pairs_link(pairs, ends);

    if (lags(pairs, ends) && link->outpaced < CONFIRMATIONS &&
        link->steady < FRUITLESS_TESTS + 4 * link->outpaced)
        return true;
    if ((link->bandwidth < pairs->minimum || has_regressed(link)) &&
        link->steady < UNCONTROLLED_CONFIRMATIONS)
        return true;
    return link->tests < SETTLING_TESTS &&
           link->bandwidth < PAIRS_SLOW * pairs->levels[pairs_kind(pairs, ends)].peak;
}

struct pairs_verdict pairs_verdict(const struct pairs *pairs, struct pairs_ends ends)
{
    const struct pairs_link *link = pairs_link(pairs, ends);
    bool live = pairs_both_live(pairs, ends);
    struct pairs_verdict verdict = {.dead = link->corrupts || (link->failures && live)};

    /* The links of a rank that has died could not be tested again. */
    if (verdict.dead || !link->tests || !live)
        return verdict;
    verdict.below_minimum = link->bandwidth < pairs->minimum;
    verdict.regressed = has_regressed(link);
    verdict.slow = verdict.below_minimum || (lags(pairs, ends) && link->outpaced >= CONFIRMATIONS);
    verdict.undecided = !verdict.slow && lags(pairs, ends);
    return verdict;
}

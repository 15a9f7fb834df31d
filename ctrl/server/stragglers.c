/* Finds the ranks that keep coming late. Ranks leave a collective together, so one that waits less
 * than the others has arrived later by the difference. That needs no common clock, and no trace. */
#include <stdlib.h>

#include "ctrl/server/state.h"

/* A round lasts for at least this many heartbeats, and this many calls of the median rank. */
#define ROUND_HEARTBEATS 2
#define ROUND_CALLS 2
/* A straggler has been late in all but one of this many rounds. */
#define ROUNDS 5
/* A late rank costs the others at least this share of their time, and of their waiting. */
#define SHARE_OF_TIME 0.05
#define SHARE_OF_WAITING 0.25

struct rank_round {
    uint64_t clock, waited, calls; /* as reported when the round began */
    unsigned late;                 /* a bit for each round, the newest lowest */
    struct straggle last;          /* of the last round in which it was late */
};

struct usage {
    double time, calls, waiting; /* the last as a share of the time */
};

/* False for a rank that has not reported at both ends of the round. */
static bool measure(const struct service *service, int rank, struct usage *usage)
{
    const struct rank_summary *summary = service_rank(service, rank);
    const struct rank_round *round = &service->observer.rounds[rank];
    const struct report *report = &summary->report;

    if (summary->state != RANK_JOINED || !round->clock || report->clock <= round->clock)
        return false;
    usage->time = (double)(report->clock - round->clock);
    usage->calls = (double)report->traffic.collectives - (double)round->calls;
    usage->waiting = ((double)report->traffic.waited - (double)round->waited) / usage->time;
    return true;
}

static int ascending(const void *a, const void *b)
{
    double first = *(const double *)a, second = *(const double *)b;

    return (first > second) - (first < second);
}

/* Of two in the middle the higher, so that half of the ranks may be late. */
static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

/* False if no two ranks could be measured. */
static bool measure_median(const struct service *service, struct usage *usual)
{
    size_t size = (size_t)service->job.size, count = 0;
    double *calls = calloc(2 * size, sizeof *calls);
    struct usage usage;

    for (int rank = 0; calls && rank < service->job.size; rank++) {
        if (measure(service, rank, &usage)) {
            calls[count] = usage.calls;
            calls[size + count++] = usage.waiting;
        }
    }
    if (count > 1)
        *usual =
            (struct usage){.calls = median(calls, count), .waiting = median(calls + size, count)};
    free(calls);
    return count > 1;
}

static void judge(struct service *service, int rank, double usual_waiting)
{
    struct rank_round *round = &service->observer.rounds[rank];
    struct usage usage = {0};
    bool called = measure(service, rank, &usage) && usage.calls > 0;
    double cost = usual_waiting - usage.waiting;
    bool late = called && cost > SHARE_OF_TIME && cost > SHARE_OF_WAITING * usual_waiting;

    round->late = (round->late << 1 | late) % (1U << ROUNDS);
    if (late)
        round->last = (struct straggle){.per_call = (uint64_t)(cost * usage.time / usage.calls),
                                        .permille = (uint32_t)(1000 * (cost < 1 ? cost : 1))};
    service->entries[rank].summary.straggle =
        __builtin_popcount(round->late) >= ROUNDS - 1 ? round->last : (struct straggle){0};
}

void stragglers_step(struct service *service)
{
    struct observer *observer = &service->observer;
    struct usage usual = {0};

    if (service->job.joined < 2 || gda_now() < observer->round_due)
        return;
    observer->round_due = gda_deadline(ROUND_HEARTBEATS * service_heartbeat_period(service));
    if (!observer->rounds)
        observer->rounds = calloc((size_t)service->job.size, sizeof *observer->rounds);
    if (!observer->rounds)
        return;
    bool measured = measure_median(service, &usual);
    /* The counts fall when a launcher's command runs its next program. */
    if (measured && usual.calls >= 0 && usual.calls < ROUND_CALLS)
        return;
    for (int rank = 0; rank < service->job.size; rank++) {
        const struct report *report = &service_rank(service, rank)->report;
        struct rank_round *round = &observer->rounds[rank];
        if (measured)
            judge(service, rank, usual.waiting);
        round->clock = report->clock;
        round->waited = report->traffic.waited;
        round->calls = report->traffic.collectives;
    }
}

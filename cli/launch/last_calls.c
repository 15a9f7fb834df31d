/* Sorts ranks into sets by their last calls. The smallest sets come first, as a cause is rare. */
#include "cli/launch/last_calls.h"

#include <stdlib.h>
#include <string.h>

#include "ctrl/protocol/describe.h"

#define SHOWN_SETS 6

struct rank_calls {
    struct call_list {
        struct gda_call_record calls[REPORTED_CALLS];
        uint64_t group, finished;
        uint64_t stale; /* the rank could send no last report */
    } list;
    int rank, alike;
};

static int by_calls(const void *a, const void *b)
{
    const struct rank_calls *first = a, *second = b;
    int order = memcmp(&first->list, &second->list, sizeof first->list);

    return order ? order : first->rank - second->rank;
}

static int by_rarity(const void *a, const void *b)
{
    const struct rank_calls *first = a, *second = b;

    return first->alike != second->alike ? first->alike - second->alike : by_calls(a, b);
}

static void count_alike(struct rank_calls *ranks, int size)
{
    qsort(ranks, (size_t)size, sizeof *ranks, by_calls);
    for (int first = 0, next = 0; first < size; first = next) {
        while (next < size &&
               memcmp(&ranks[first].list, &ranks[next].list, sizeof ranks->list) == 0)
            next++;
        for (int i = first; i < next; i++)
            ranks[i].alike = next - first;
    }
}

static void print_set(const struct last_calls *job, const struct rank_calls *set)
{
    struct rank_ranges ranks = {0};
    char text[CALL_TEXT];

    for (int i = 0; i < set->alike; i++)
        rank_ranges_add(&ranks, set[i].rank);
    job->say("  %s%s:%s", rank_ranges_text(&ranks), set->list.stale ? ", when last heard from" : "",
             set->list.calls->number ? "" : " none");
    for (int at = 0; (at = describe_calls(set->list.calls, at, set->list.finished, text));)
        job->say("    %s", text);
}

void last_calls_print(const struct last_calls *job)
{
    struct rank_calls *ranks = calloc((size_t)job->size + 1, sizeof *ranks);
    bool any = false;
    int shown = 0;

    for (int rank = 0; ranks && rank < job->size; rank++) {
        const struct rank_summary *summary = job->rank(job->context, rank);
        const struct activity_report *activity = &summary->report.activity;
        ranks[rank] = (struct rank_calls){.list = {.group = activity->group,
                                                   .finished = activity->finished,
                                                   .stale = summary->state == RANK_DEAD},
                                          .rank = rank};
        memcpy(ranks[rank].list.calls, activity->calls, sizeof activity->calls);
        any |= activity->calls->number != 0;
    }
    if (any) {
        count_alike(ranks, job->size);
        qsort(ranks, (size_t)job->size, sizeof *ranks, by_rarity);
        job->say("The last collectives, newest first:");
        for (int sets = 0; sets < SHOWN_SETS && shown < job->size; sets++) {
            print_set(job, ranks + shown);
            shown += ranks[shown].alike;
        }
        if (shown < job->size)
            job->say("  and %d more; 'gdactl status --all --format json JOB' has every rank's",
                     job->size - shown);
    }
    free(ranks);
}

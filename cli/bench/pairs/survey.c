/* Keeps the table of ranks and links, and enters the tests' samples in it. */
#include "cli/bench/pairs/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A link whose best rises by this much had been disturbed in all its earlier tests. */
#define RISE 1.1F

static void *take(struct pairs *pairs, size_t count, size_t size)
{
    return arena_alloc(&pairs->arena, count * size);
}

/* A rail is the ranks that have the same local rank on their hosts. */
static gda_status form_rails(struct pairs *pairs, const struct pairs_identity *ranks)
{
    int *sizes = take(pairs, (size_t)pairs->ranks, sizeof *sizes);

    pairs->each = take(pairs, (size_t)pairs->ranks, sizeof *pairs->each);
    if (!sizes || !pairs->each)
        return gda_out_of_memory();
    for (int i = 0; i < pairs->ranks; i++) {
        struct pairs_rank *rank = &pairs->each[i];
        rank->is = ranks[i];
        for (int other = 0; other < i; other++)
            rank->local += strcmp(ranks[other].host, ranks[i].host) == 0;
        rank->rail = pairs->by_rails ? rank->local : 0;
        rank->position = sizes[rank->rail]++;
        pairs->rails += !rank->position;
    }
    pairs->width = sizes[0];
    if (pairs->width < 2)
        return GDA_FAIL(GDA_ERR_INVALID, "rails run between hosts, and every rank is on %s",
                        ranks[0].host);
    return GDA_OK;
}

gda_status pairs_open(struct pairs *pairs, const struct pairs_identity *ranks, int count)
{
    pairs->ranks = count;
    GDA_TRY(form_rails(pairs, ranks));

    size_t positions = (size_t)pairs->rails * (size_t)pairs->width;
    size_t links = (size_t)count * (size_t)pairs->width;
    pairs->members = take(pairs, positions, sizeof *pairs->members);
    pairs->links = take(pairs, links, sizeof *pairs->links);
    pairs->queue = take(pairs, links, sizeof *pairs->queue);
    pairs->sorted = take(pairs, links, sizeof *pairs->sorted);
    if (!pairs->members || !pairs->links || !pairs->queue || !pairs->sorted)
        return gda_out_of_memory();
    memset(pairs->members, -1, positions * sizeof *pairs->members);
    for (int rank = 0; rank < count; rank++)
        pairs->members[pairs->each[rank].rail * pairs->width + pairs->each[rank].position] = rank;
    return GDA_OK;
}

void pairs_close(struct pairs *pairs)
{
    arena_free(&pairs->arena);
}

struct pairs_link *pairs_link(const struct pairs *pairs, struct pairs_ends ends)
{
    return &pairs->links[(size_t)ends.from * pairs->width + pairs->each[ends.to].position];
}

bool pairs_next(const struct pairs *pairs, struct pairs_ends *ends)
{
    for (; ends->from < pairs->ranks; ends->from++, ends->to = -1) {
        const struct pairs_rank *from = &pairs->each[ends->from];
        int position = ends->to < 0 ? 0 : pairs->each[ends->to].position + 1;

        position += position == from->position;
        if (position >= pairs->width)
            continue;
        ends->to = pairs->members[from->rail * pairs->width + position];
        if (ends->to >= 0)
            return true;
    }
    return false;
}

bool pairs_leaves_host(const struct pairs *pairs, struct pairs_ends ends)
{
    return strcmp(pairs->each[ends.from].is.host, pairs->each[ends.to].is.host) != 0;
}

unsigned pairs_kind(const struct pairs *pairs, struct pairs_ends ends)
{
    return 2U * pairs_link(pairs, ends)->path + pairs_leaves_host(pairs, ends);
}

bool pairs_both_live(const struct pairs *pairs, struct pairs_ends ends)
{
    return !*pairs->each[ends.from].is.error && !*pairs->each[ends.to].is.error;
}

static int by_figure(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

size_t pairs_sort(const struct pairs *pairs, unsigned kind,
                  float (*figure)(const struct pairs_link *link))
{
    size_t count = 0;

    if (!(pairs->kinds >> kind & 1))
        return 0;
    for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);) {
        const struct pairs_link *link = pairs_link(pairs, ends);
        if (link->path == kind / 2 && figure(link) > 0 && pairs_kind(pairs, ends) == kind)
            pairs->sorted[count++] = figure(link);
    }
    qsort(pairs->sorted, count, sizeof *pairs->sorted, by_figure);
    return count;
}

float pairs_bandwidth(const struct pairs_link *link)
{
    return link->bandwidth;
}

static void record_figures(struct pairs_link *link, const struct pairs_sample *sample)
{
    link->steady++;
    if (sample->bandwidth > RISE * link->bandwidth)
        link->steady = link->outpaced = 0;
    if (sample->bandwidth > link->bandwidth)
        link->bandwidth = sample->bandwidth;
    if (!link->tests++ || (sample->latency > 0 && sample->latency < link->latency))
        link->latency = sample->latency;
    link->fresh = sample->bandwidth;
    link->path = (uint8_t)sample->path;
    link->failures = 0;
}

/* NULL if the test passed. */
static const char *describe_failure(struct pairs *pairs, struct pairs_ends ends,
                                    const struct pairs_sample *from, const struct pairs_sample *to)
{
    if (!from->status && !to->status && !from->wrong && !to->wrong)
        return NULL;
    char *text = take(pairs, 1, PAIRS_WHY);
    if (!text)
        return "out of memory for the cause";
    /* The rank that fails first aborts the other. */
    bool second = !from->status || (from->status == GDA_ERR_ABORTED && to->status);
    if (from->wrong || to->wrong)
        snprintf(text, PAIRS_WHY, "%" PRIu64 " bytes from rank %d reached rank %d wrong",
                 to->wrong ? to->wrong : from->wrong, to->wrong ? ends.from : ends.to,
                 to->wrong ? ends.to : ends.from);
    else
        memcpy(text, (second ? to : from)->error, PAIRS_WHY - 1);
    return text;
}

void pairs_record(struct pairs *pairs, struct pairs_ends ends, const struct pairs_sample *from,
                  const struct pairs_sample *to)
{
    const char *error = describe_failure(pairs, ends, from, to);
    bool leaves = pairs_leaves_host(pairs, ends);

    for (int side = 0; side < 2; side++, ends = (struct pairs_ends){ends.to, ends.from}) {
        struct pairs_link *link = pairs_link(pairs, ends);
        struct pairs_rank *rank = &pairs->each[ends.from];

        *(error ? &rank->missed : &rank->reached) += leaves;
        if (!error) {
            record_figures(link, side ? to : from);
            pairs->kinds |= UINT64_C(1) << pairs_kind(pairs, ends);
            continue;
        }
        link->failures++;
        link->corrupts = from->wrong || to->wrong;
        link->error = error;
    }
}

/* Follows each stuck rank's wait to its end: a rank that waits for nobody, or a cycle. Ranks of one
 * collective cannot wait for each other unless data is lost, so their cycle holds a cut link. */
#include "cli/job/diagnose.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/protocol/describe.h"

bool is_silent(const struct found_job *job, const struct rank_summary *rank)
{
    return rank->state == RANK_JOINED &&
           rank->silence > 3 * heartbeat_period(job->summary.liveness, job->summary.size);
}

static bool is_lasting(const struct found_job *job, int rank, struct wait_report wait)
{
    return !job->ended_at && job->ranks[rank].state == RANK_JOINED &&
           !is_silent(job, &job->ranks[rank]) &&
           wait.age > heartbeat_period(job->summary.liveness, job->summary.size) / 2 * 3 &&
           wait.peer >= 0 && wait.peer < job->summary.size;
}

int stuck_waits(const struct found_job *job, int rank,
                struct wait_report waits[static REPORTED_WAITS])
{
    const struct wait_report *reported = job->ranks[rank].report.activity.waits;
    int count = 0;

    for (int i = 0; i < REPORTED_WAITS; i++)
        if (is_lasting(job, rank, reported[i]))
            waits[count++] = reported[i];
    return count;
}

struct graph {
    const struct found_job *job;
    struct diagnosis *findings;
    struct node {
        struct wait_report waits[REPORTED_WAITS];
        int count;
        int waiters, visitor; /* the second is one more than the rank whose walk came by */
    } *nodes;
};

__attribute__((format(printf, 5, 6))) static void add(struct graph *graph, enum finding_kind kind,
                                                      int rank, int peer, const char *format, ...)
{
    struct diagnosis *findings = graph->findings;
    va_list values;

    if (findings->count == MOST_FINDINGS) {
        findings->left_out++;
        return;
    }
    struct job_finding *finding = &findings->each[findings->count++];
    *finding = (struct job_finding){kind, rank, peer, ""};
    va_start(values, format);
    vsnprintf(finding->text, sizeof finding->text, format, values);
    va_end(values);
}

static const char *host_of(const struct graph *graph, int rank)
{
    return graph->job->ranks[rank].host;
}

static const struct activity_report *activity_of(const struct graph *graph, int rank)
{
    return &graph->job->ranks[rank].report.activity;
}

static bool waits_for(const struct graph *graph, int rank, int peer)
{
    for (int i = 0; i < graph->nodes[rank].count; i++)
        if (graph->nodes[rank].waits[i].peer == peer)
            return true;
    return false;
}

static bool is_in_collective(const struct graph *graph, int rank)
{
    return activity_of(graph, rank)->calls->number > activity_of(graph, rank)->finished;
}

static bool are_apart(const struct graph *graph, int rank, int peer)
{
    return strcmp(host_of(graph, rank), host_of(graph, peer)) != 0;
}

/* One cut link stops all the ranks behind it, and is one finding. */
static bool link_is_known(const struct graph *graph, int rank, int peer)
{
    for (const struct job_finding *known = graph->findings->each;
         known < graph->findings->each + graph->findings->count; known++)
        if (known->kind == FINDING_LINK &&
            ((!are_apart(graph, known->rank, rank) && !are_apart(graph, known->peer, peer)) ||
             (!are_apart(graph, known->rank, peer) && !are_apart(graph, known->peer, rank))))
            return true;
    return false;
}

static void find_unacknowledged(struct graph *graph)
{
    for (int rank = 0; rank < graph->job->summary.size; rank++) {
        struct wait_report sent = activity_of(graph, rank)->unacknowledged;
        if (is_lasting(graph->job, rank, sent) &&
            !is_silent(graph->job, &graph->job->ranks[sent.peer]) &&
            !link_is_known(graph, rank, sent.peer))
            add(graph, FINDING_LINK, rank, sent.peer,
                "The link between %s and %s is cut: what rank %d sent to rank %d has not been "
                "acknowledged for %" PRIu64 " s.",
                host_of(graph, rank), host_of(graph, sent.peer), rank, sent.peer,
                (sent.age + GDA_SECOND / 2) / GDA_SECOND);
    }
}

static const char *why_awaited(const struct graph *graph, int rank)
{
    const struct rank_summary *summary = &graph->job->ranks[rank];

    if (summary->state != RANK_JOINED)
        return summary->state == RANK_LEFT ? "it has left the job" : "it has died";
    if (is_silent(graph->job, summary))
        return "it is stopped, or its host is cut off";
    if (summary->gathering)
        return "it is in a call that sets something up or frees it";
    return summary->lags ? "it has not entered their collective" : "it is not waiting for any rank";
}

/* A rank that has only just begun to wait will be judged at the next report. */
static void find_awaited(struct graph *graph)
{
    for (int rank = 0; rank < graph->job->summary.size; rank++) {
        const struct rank_summary *summary = &graph->job->ranks[rank];
        bool answers = summary->state == RANK_JOINED && !is_silent(graph->job, summary);
        struct rank_ranges waiters = {0};
        if (!graph->nodes[rank].waiters || (answers && activity_of(graph, rank)->waits->age))
            continue;
        /* Listing the waiters takes a pass, which only a finding that is kept is worth. */
        for (int other = 0;
             graph->findings->count < MOST_FINDINGS && waiters.count < graph->nodes[rank].waiters;
             other++)
            if (waits_for(graph, other, rank))
                rank_ranges_add(&waiters, other);
        add(graph, FINDING_HOLDS_UP, rank, -1, "Rank %d on %s holds up %s: %s.", rank,
            host_of(graph, rank), rank_ranges_text(&waiters), why_awaited(graph, rank));
    }
}

/* `next` gives each rank's successor in the cycle. */
static void explain_cycle(struct graph *graph, int first, const int *next)
{
    bool one_group = true, collective = true;
    char chain[200] = "";
    int links = 0, rank = first;

    do {
        one_group &= activity_of(graph, rank)->group == activity_of(graph, first)->group;
        collective &= is_in_collective(graph, rank);
        links += are_apart(graph, rank, next[rank]);
        text_append(chain, sizeof chain, "%d -> ", rank);
    } while ((rank = next[rank]) != first);
    text_append(chain, sizeof chain, "%d", first);

    int peer = next[first];
    if (one_group && collective && links && next[peer] == first) {
        if (!link_is_known(graph, first, peer))
            add(graph, FINDING_LINK, first, peer,
                "The link between %s and %s seems cut: ranks %d and %d are in a collective, and "
                "each waits for the other's data.",
                host_of(graph, first), host_of(graph, peer), first, peer);
        return;
    }
    add(graph, FINDING_CYCLE, first, peer, "Ranks wait for each other (%s): %s.", chain,
        !one_group   ? "they use their communicators in different orders"
        : !links     ? "their calls do not match"
        : collective ? "one of the links between them seems cut"
                     : "their calls do not match, or a link between them is cut");
}

/* A peer that waits in return, if there is one, since the shortest cycle says the most. */
static int successor(const struct graph *graph, int rank)
{
    const struct node *node = &graph->nodes[rank];

    for (int i = 0; i < node->count; i++)
        if (waits_for(graph, node->waits[i].peer, rank))
            return node->waits[i].peer;
    return node->count ? node->waits->peer : -1;
}

static void find_cycles(struct graph *graph, int *next)
{
    int size = graph->job->summary.size;

    for (int rank = 0; rank < size; rank++)
        next[rank] = successor(graph, rank);
    for (int start = 0; start < size; start++) {
        int rank = start;
        for (; rank >= 0 && !graph->nodes[rank].visitor; rank = next[rank])
            graph->nodes[rank].visitor = start + 1;
        if (rank >= 0 && graph->nodes[rank].visitor == start + 1)
            explain_cycle(graph, rank, next);
    }
}

static void find_stragglers(struct graph *graph)
{
    for (int rank = 0; rank < graph->job->summary.size; rank++) {
        struct straggle straggle = graph->job->ranks[rank].straggle;
        if (straggle.permille)
            add(graph, FINDING_STRAGGLER, rank, -1,
                "Rank %d on %s is a straggler: on average it arrives %.*f ms late at a collective, "
                "which costs the others %" PRIu32 "%% of their time.",
                rank, host_of(graph, rank), straggle.per_call < GDA_MILLISECOND ? 3 : 1,
                (double)straggle.per_call / (double)GDA_MILLISECOND, (straggle.permille + 5) / 10);
    }
}

/* One for each path, with the lowest rank's reason. */
static void find_fallbacks(struct graph *graph)
{
    const struct rank_summary *ranks = graph->job->ranks;

    for (unsigned path = 1; gda_path_name(path); path *= 2) {
        struct rank_ranges fallen = {0};
        int first = -1;
        for (int rank = 0; rank < graph->job->summary.size; rank++) {
            if (ranks[rank].report.fallback.path != path)
                continue;
            first = first < 0 ? rank : first;
            rank_ranges_add(&fallen, rank);
        }
        if (first >= 0)
            add(graph, FINDING_FALLBACK, first, -1, "The %s path %s on %s: %s", gda_path_name(path),
                ranks[first].report.paths & path ? "is limited" : "was passed over",
                rank_ranges_text(&fallen), ranks[first].report.fallback.why);
    }
}

void diagnose(const struct found_job *job, struct diagnosis *findings)
{
    size_t size = (size_t)job->summary.size + 1;
    struct graph graph = {job, findings, calloc(size, sizeof *graph.nodes)};
    int *next = calloc(size, sizeof *next);

    findings->count = findings->left_out = 0;
    for (int rank = 0; graph.nodes && rank < job->summary.size; rank++) {
        struct node *node = &graph.nodes[rank];
        node->count = stuck_waits(job, rank, node->waits);
        for (int i = 0; i < node->count; i++)
            graph.nodes[node->waits[i].peer].waiters++;
    }
    find_unacknowledged(&graph);
    /* A link that is known to be cut explains the waits. */
    if (!findings->count && graph.nodes && next) {
        find_awaited(&graph);
        find_cycles(&graph, next);
    }
    find_stragglers(&graph);
    find_fallbacks(&graph);
    free(graph.nodes);
    free(next);
}

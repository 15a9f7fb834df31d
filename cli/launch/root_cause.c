#include "cli/launch/root_cause.h"

#include <stdio.h>

#include "ctrl/files/text.h"

/* Ranks that have gone on for this long after an error have got over it. */
#define HINT_TIME (5 * GDA_SECOND)

static void follow(struct verdict *verdict, const char *cause)
{
    text_append(verdict->cause, sizeof verdict->cause, "; then %s", cause);
}

static void blame(struct verdict *verdict, int how, int rank, const char *cause)
{
    verdict->blame = how;
    verdict->rank = rank;
    snprintf(verdict->cause, sizeof verdict->cause, "%s", cause);
}

void verdict_hint(struct verdict *verdict, int rank, const char *cause)
{
    bool stale = verdict->blame == BLAME_HINT && !verdict->failed &&
                 gda_now() - verdict->hinted_at > HINT_TIME;

    if (verdict->blame != BLAME_NOBODY && !stale)
        return;
    blame(verdict, BLAME_HINT, rank, cause);
    verdict->hinted_at = gda_now();
}

void verdict_death(struct verdict *verdict, int rank, const char *cause)
{
    verdict_hint(verdict, rank, cause);
    if (verdict->blame == BLAME_HINT && verdict->rank != rank && !verdict->failed)
        follow(verdict, cause);
    verdict->failed = true;
}

void verdict_exit(struct verdict *verdict, int rank, bool from_outside, const char *cause)
{
    bool hinted = verdict->blame == BLAME_HINT;

    if (verdict->blame == BLAME_CERTAIN) {
        /* It stands. */
    } else if (from_outside || (hinted && verdict->rank == rank)) {
        blame(verdict, BLAME_CERTAIN, rank, cause);
    } else if (verdict->blame == BLAME_NOBODY) {
        blame(verdict, BLAME_EXIT, rank, cause);
    } else if (hinted && !verdict->failed) {
        follow(verdict, cause);
    }
    verdict->failed = true;
}

void verdict_fail(struct verdict *verdict, const char *cause)
{
    if (!verdict->failed)
        blame(verdict, BLAME_CERTAIN, -1, cause);
    verdict->failed = true;
}

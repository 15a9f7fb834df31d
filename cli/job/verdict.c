#include "cli/job/verdict.h"

#include <stdio.h>

#include "ctrl/files/text.h"

static void blame(struct verdict *verdict, int how, int rank, const char *cause)
{
    verdict->blame = how;
    verdict->rank = rank;
    snprintf(verdict->cause, sizeof verdict->cause, "%s", cause);
}

void verdict_hint(struct verdict *verdict, int rank, const char *cause)
{
    if (verdict->blame == BLAME_NOBODY)
        blame(verdict, BLAME_HINT, rank, cause);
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
    } else if (hinted && verdict->rank < 0 && !verdict->failed) {
        text_append(verdict->cause, sizeof verdict->cause, "; then %s", cause);
    }
    verdict->failed = true;
}

void verdict_fail(struct verdict *verdict, const char *cause)
{
    if (!verdict->failed)
        blame(verdict, BLAME_CERTAIN, -1, cause);
    verdict->failed = true;
}

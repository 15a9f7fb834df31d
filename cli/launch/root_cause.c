/* Keeps the cause with the strongest evidence, and the earliest among equals. */
#include "cli/launch/root_cause.h"

#include <stdio.h>

#include "ctrl/files/text.h"

/* Ranks that have gone on for this long after an error have recovered from it. */
#define HINT_TIME (5 * GDA_SECOND)

static void append_effect(struct root_cause *root_cause, const char *cause)
{
    text_append(root_cause->cause, sizeof root_cause->cause, "; then %s", cause);
}

static void set_cause(struct root_cause *root_cause, int evidence, int rank, const char *cause)
{
    root_cause->evidence = evidence;
    root_cause->rank = rank;
    snprintf(root_cause->cause, sizeof root_cause->cause, "%s", cause);
}

void root_cause_hint(struct root_cause *root_cause, int rank, const char *cause)
{
    bool stale = root_cause->evidence == EVIDENCE_HINT && !root_cause->failed &&
                 gda_now() - root_cause->hinted_at > HINT_TIME;

    if (root_cause->evidence != EVIDENCE_NONE && !stale)
        return;
    set_cause(root_cause, EVIDENCE_HINT, rank, cause);
    root_cause->hinted_at = gda_now();
}

void root_cause_death(struct root_cause *root_cause, int rank, const char *cause)
{
    root_cause_hint(root_cause, rank, cause);
    if (root_cause->evidence == EVIDENCE_HINT && root_cause->rank != rank && !root_cause->failed)
        append_effect(root_cause, cause);
    root_cause->failed = true;
}

void root_cause_exit(struct root_cause *root_cause, int rank, enum rank_exit how, const char *cause)
{
    bool hinted = root_cause->evidence == EVIDENCE_HINT;

    if (root_cause->evidence == EVIDENCE_CERTAIN) {
        /* The first certain cause stands. */
    } else if (how == RANK_KILLED || (hinted && root_cause->rank == rank)) {
        set_cause(root_cause, EVIDENCE_CERTAIN, rank, cause);
    } else if (root_cause->evidence == EVIDENCE_NONE) {
        set_cause(root_cause, EVIDENCE_EXIT, rank, cause);
    } else if (hinted && !root_cause->failed) {
        append_effect(root_cause, cause);
    }
    root_cause->failed = true;
}

void root_cause_fail(struct root_cause *root_cause, const char *cause)
{
    if (!root_cause->failed)
        set_cause(root_cause, EVIDENCE_CERTAIN, -1, cause);
    root_cause->failed = true;
}

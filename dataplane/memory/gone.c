/* Which ranks of an independent communicator have gone, for the waits that need one of them. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/memory/control.h"

/* What a rank sent may still be on its way. Its waits go on until the engine has been idle for the
 * first of these, or for the second where other traffic keeps it busy. */
#define IDLE_TIME (100 * GDA_MILLISECOND)
#define LONGEST_DELAY (2 * GDA_SECOND)

static uint64_t *word_of(const struct gda_control *control, int rank)
{
    return &control->own->abort_flag + control->gone.bits_at + rank / 64;
}

bool gda_has_gone(const struct gda_control *control, int rank)
{
    return control->gone.causes &&
           __atomic_load_n(word_of(control, rank), __ATOMIC_RELAXED) >> rank % 64 & 1;
}

static void tell_waits(struct gda_control *control, int rank)
{
    /* Pairs with the acquire in gda_rank_has_gone. */
    __atomic_fetch_or(word_of(control, rank), UINT64_C(1) << rank % 64, __ATOMIC_RELEASE);
    __atomic_store_n(&control->own->gone_at, control->gone.bits_at, __ATOMIC_RELAXED);
}

void gda_fault_lose(struct gda_control *control, int rank, const char *cause, enum gda_witness by)
{
    const struct gda_bootstrap *boot = control->ipc->boot;
    struct gda_gone *gone = &control->gone;

    pthread_mutex_lock(&control->lock);
    bool known = gone->causes[rank];
    char *copy = known && by == GDA_BY_TRANSPORT ? NULL : strdup(cause);
    if (copy) {
        free(gone->causes[rank]);
        gone->causes[rank] = copy;
        gone->any = true;
    }
    if (boot->team_of[rank] == boot->team_of[boot->rank] || !gone->causes[rank]) {
        tell_waits(control, rank);
    } else if (!known) {
        gone->idle_since = gda_now();
        __atomic_store_n(&gone->latest, gone->idle_since, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&control->lock);
}

void gda_fault_settle(struct gda_control *control, bool busy)
{
    struct gda_gone *gone = &control->gone;

    if (!__atomic_load_n(&gone->latest, __ATOMIC_RELAXED))
        return;
    pthread_mutex_lock(&control->lock);
    uint64_t now = gda_now();
    if (busy)
        gone->idle_since = now;
    if (now - gone->idle_since >= IDLE_TIME || now - gone->latest >= LONGEST_DELAY) {
        for (int rank = 0; rank < control->ipc->boot->size; rank++)
            if (gone->causes[rank])
                tell_waits(control, rank);
        __atomic_store_n(&gone->latest, 0, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&control->lock);
}

gda_status gda_gone_explain(const struct gda_control *control, int rank)
{
    const char *cause = control->gone.causes[rank];

    return cause ? gda_fail(GDA_ERR_ABORTED, "%s", cause)
                 : gda_fail(GDA_ERR_ABORTED, "rank %d (on %s) has gone", rank,
                            gda_host_name(control->ipc->boot, rank));
}

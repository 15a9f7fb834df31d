/* Follows the ranks through what the service and the agents report, and ends the job for a failure
 * that it cannot go on from. */
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>

#include "cli/common/command.h"
#include "cli/launch/output.h"
#include "cli/launch/spawn.h"
#include "cli/launch/state.h"

static void after_failure(struct launcher *launcher, const char *cause)
{
    if (!launcher->plan->job->shrink) {
        /* The status of the rank that died first may still be on its way. */
        bool settled =
            service_is_empty(launcher->service) && launcher->root_cause.evidence != EVIDENCE_HINT;
        launcher_end_within(launcher, settled ? 0 : SURVIVOR_GRACE);
        return;
    }
    output_say("%s", cause);
    launcher->shrink_by = MIN(launcher->shrink_by, gda_deadline(launcher->plan->timeout));
}

/* The service's hooks */

static void kill_rank(struct launcher *launcher, int rank)
{
    service_send_to_agent(launcher->service, launcher->host_of[rank], MSG_KILL, &(int32_t){rank},
                          sizeof(int32_t));
}

/* A death counts by itself, as a script around the rank may hide its status, or go on. */
static void rank_lost(void *context, int rank, enum loss loss, const char *cause)
{
    struct launcher *launcher = context;

    if (launcher->outcomes[rank] == OUTCOME_RESTARTED && loss == LOSS_SILENCE)
        kill_rank(launcher, rank);
    if (launcher->ending || launcher->outcomes[rank] == OUTCOME_RESTARTED)
        return;
    if (loss == LOSS_EXIT) {
        root_cause_hint(&launcher->root_cause, rank, cause);
        return;
    }
    if (loss == LOSS_DEATH) {
        root_cause_death(&launcher->root_cause, rank, cause);
    } else {
        root_cause_exit(&launcher->root_cause, rank, RANK_KILLED, cause);
        launcher->outcomes[rank] = OUTCOME_GIVEN_UP;
        kill_rank(launcher, rank);
    }
    after_failure(launcher, cause);
}

static void communicator_failed(void *context, const char *cause)
{
    struct launcher *launcher = context;

    if (!launcher->ending)
        root_cause_hint(&launcher->root_cause, -1, cause);
}

static void job_shrunk(void *context, int survivors)
{
    struct launcher *launcher = context;

    if (launcher->end_at != UINT64_MAX)
        return;
    launcher->root_cause = (struct root_cause){0};
    launcher->shrink_by = UINT64_MAX;
    for (int rank = 0; rank < launcher->plan->job->ranks; rank++) {
        enum rank_state state = service_rank(launcher->service, rank)->state;
        if (launcher->outcomes[rank] == OUTCOME_RESTARTED && state == RANK_JOINED)
            launcher->outcomes[rank] = OUTCOME_OPEN;
        if (launcher->outcomes[rank] != OUTCOME_OPEN || state == RANK_JOINED)
            continue;
        launcher->outcomes[rank] = OUTCOME_GIVEN_UP;
        if (state != RANK_LEFT)
            kill_rank(launcher, rank);
    }
    output_say("%d of %d ranks go on", survivors, launcher->plan->job->ranks);
}

static void stop_asked(void *context)
{
    launcher_end_for(context, "stopped by 'gdactl stop'");
}

void launcher_set_rank_hooks(struct service_hooks *hooks)
{
    hooks->lost = rank_lost;
    hooks->failed = communicator_failed;
    hooks->shrunk = job_shrunk;
    hooks->stop = stop_asked;
}

/* The agents' reports */

void launcher_rank_ended(struct launcher *launcher, int rank, enum rank_exit how, const char *what)
{
    enum rank_outcome outcome = launcher->outcomes[rank];
    char cause[CAUSE_SIZE];

    if (outcome == OUTCOME_ENDED)
        return;
    launcher->outcomes[rank] = OUTCOME_ENDED;
    if (launcher->captures) {
        if (how != RANK_SUCCEEDED)
            launcher->captures[rank].failure = load_strdup(&launcher->plan->job->load, what);
        return;
    }
    snprintf(cause, sizeof cause, "rank %d (on %s) %s", rank,
             launcher_host_name(launcher, launcher->host_of[rank]), what);
    bool counts = outcome == OUTCOME_OPEN && !launcher->ending;
    bool joined = service_rank(launcher->service, rank)->state != RANK_ABSENT;
    if (how != RANK_SUCCEEDED && counts) {
        if (joined && *launcher->unjoined_cause)
            root_cause_hint(&launcher->root_cause, -1, launcher->unjoined_cause);
        root_cause_exit(&launcher->root_cause, rank, how, cause);
        after_failure(launcher, cause);
    } else if (counts && !joined && !*launcher->unjoined_cause) {
        snprintf(launcher->unjoined_cause, sizeof launcher->unjoined_cause,
                 "%.400s without joining", cause);
    }
    service_rank_reaped(launcher->service, rank, cause, false);
    /* Ranks that a shrink left behind, or that were never taken in, do not hold the job. */
    size_t ranks = (size_t)launcher->plan->job->ranks;
    if (launcher->plan->job->shrink && !memchr(launcher->outcomes, OUTCOME_OPEN, ranks) &&
        (memchr(launcher->outcomes, OUTCOME_GIVEN_UP, ranks) ||
         memchr(launcher->outcomes, OUTCOME_RESTARTED, ranks)))
        launcher_end_within(launcher, SURVIVOR_GRACE);
}

/* Only if the others still wait for it to join, or some are left to take it in. */
static bool may_restart(const struct launcher *launcher, int rank)
{
    enum rank_state state = service_rank(launcher->service, rank)->state;
    bool wanted = state == RANK_ABSENT;

    for (int other = 0; other < launcher->plan->job->ranks && state != RANK_LEFT; other++)
        wanted |= other != rank && service_rank(launcher->service, other)->state == RANK_JOINED;
    return wanted && launcher->restarts < launcher->plan->job->restarts &&
           launcher->end_at == UINT64_MAX && launcher->outcomes[rank] != OUTCOME_ENDED;
}

static void restart_rank(struct launcher *launcher, int rank, enum rank_exit how, const char *what)
{
    char cause[CAUSE_SIZE];

    snprintf(cause, sizeof cause, "rank %d (on %s) %s", rank,
             launcher_host_name(launcher, launcher->host_of[rank]), what);
    output_say("%s; restart %d of %d", cause, ++launcher->restarts, launcher->plan->job->restarts);
    if (service_rank(launcher->service, rank)->state == RANK_ABSENT)
        return;
    if (launcher->outcomes[rank] == OUTCOME_OPEN) {
        root_cause_exit(&launcher->root_cause, rank, how, cause);
        launcher->shrink_by = MIN(launcher->shrink_by, gda_deadline(launcher->plan->timeout));
    }
    launcher->outcomes[rank] = OUTCOME_RESTARTED;
    service_rank_reaped(launcher->service, rank, cause, true);
}

/* The service watches only the ranks that are in the job. */
void launcher_rank_stopped(struct launcher *launcher, int rank)
{
    if (launcher->outcomes[rank] == OUTCOME_RESTARTED)
        kill_rank(launcher, rank);
    if (launcher->outcomes[rank] != OUTCOME_OPEN ||
        service_rank(launcher->service, rank)->state == RANK_JOINED)
        return;
    kill_rank(launcher, rank);
    launcher_rank_ended(launcher, rank, RANK_KILLED, "is stopped");
}

void launcher_rank_exited(struct launcher *launcher, const struct message *message)
{
    const struct ending *ending = (const struct ending *)message->body;
    int status = ending->status;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    char how[160];

    if (launcher->captures)
        launcher->captures[ending->rank].finished =
            WIFEXITED(status) && WEXITSTATUS(status) <= CLI_USAGE;
    if (message->size > sizeof *ending)
        snprintf(how, sizeof how, "could not start: %s", message->body + sizeof *ending);
    else
        process_describe_exit(status, how);
    bool answers = status && launcher->plan->job->restarts;
    bool restarts = answers && may_restart(launcher, ending->rank);
    (restarts ? restart_rank : launcher_rank_ended)(launcher, ending->rank,
                                                    killed   ? RANK_KILLED
                                                    : status ? RANK_FAILED
                                                             : RANK_SUCCEEDED,
                                                    how);
    if (answers)
        service_send_to_agent(launcher->service, launcher->host_of[ending->rank], MSG_RESTART,
                              &(struct restart){ending->rank, restarts ? launcher->restarts : 0},
                              sizeof(struct restart));
}

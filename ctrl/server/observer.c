/* Follows how a job is going, and records how it ended. */
#include <stdio.h>
#include <stdlib.h>

#include "ctrl/server/history.h"
#include "ctrl/server/state.h"

/* More ranks than this would make a record of several megabytes. */
#define MOST_RECORDED_RANKS 4096

void observer_take_report(struct service *service, struct report *report)
{
    struct activity_report *activity = &report->activity;

    service->observer.has_reports = true;
    report->fallback.why[sizeof report->fallback.why - 1] = '\0';
    for (int i = 0; i <= REPORTED_WAITS; i++) {
        struct wait_report *wait =
            i < REPORTED_WAITS ? &activity->waits[i] : &activity->unacknowledged;
        if (wait->age)
            wait->peer = groups_job_rank(service, activity->group, wait->peer);
    }
}

void observer_note_failure(struct service *service, const char *cause)
{
    struct observer *observer = &service->observer;

    if (*observer->cause)
        return;
    snprintf(observer->cause, sizeof observer->cause, "%s", cause);
    observer->unrecorded = true;
}

static void record(struct service *service, const char *cause)
{
    struct job_summary job = service->job;
    bool with_ranks = *cause && job.size <= MOST_RECORDED_RANKS;
    struct rank_summary *ranks = with_ranks ? calloc((size_t)job.size, sizeof *ranks) : NULL;

    job.age = gda_now() - service->started_at;
    job.liveness = service->welcome.liveness;
    snprintf(job.cause, sizeof job.cause, "%s", cause);
    for (int rank = 0; ranks && rank < job.size; rank++)
        ranks[rank] = *service_rank(service, rank);
    history_write(&job, service->started_at, ranks);
    free(ranks);
}

void observer_step(struct service *service)
{
    struct observer *observer = &service->observer;

    if (observer->shrinks != service->job.shrinks)
        *observer->cause = '\0';
    observer->shrinks = service->job.shrinks;
    if (service->used && *service->job.cause)
        observer_note_failure(service, service->job.cause);
    /* A rank's process may well exit before it closes the service. */
    if (observer->unrecorded && !service->hooks.agent)
        record(service, observer->cause);
    observer->unrecorded = false;
    stragglers_step(service);
    trace_file_step(service);
}

const char *service_finish_trace(struct service *service)
{
    trace_file_close(service);
    return *service->job.trace_error ? service->job.trace_error : NULL;
}

void service_record_end(struct service *service, const char *cause)
{
    record(service, cause ? cause : "");
}

void observer_close(struct service *service)
{
    trace_file_close(service);
    /* A job's later services would each record the same success. */
    if (!service->hooks.agent &&
        (*service->observer.cause || (service->observer.has_reports && !service->own_rank)))
        record(service, service->observer.cause);
    free(service->observer.rounds);
}

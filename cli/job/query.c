/* Finds jobs through their discovery sockets, and talks to their services as an observer. */
#include "cli/job/query.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"
#include "ctrl/files/text.h"
#include "ctrl/server/history.h"

#define DISCOVERY_TIMEOUT (2 * GDA_SECOND)
#define ANSWER_TIME (10 * GDA_SECOND)
#define STOP_TIME (25 * GDA_SECOND)

/* Leaves the connection open, because it holds the answer's body. */
static gda_status ask(const struct found_job *job, uint32_t type, enum query_detail detail,
                      struct connection **connection, struct message *answer)
{
    struct service_hello hello = hello_from(ROLE_OBSERVER, 0);
    uint64_t deadline = gda_deadline(ANSWER_TIME);
    struct welcome welcome;

    if (job->unresponsive)
        return GDA_FAIL(GDA_ERR_TIMEOUT,
                        "job %s does not answer: its launcher, or its rank 0, is stopped",
                        job->summary.number);
    GDA_TRY(service_connect(&job->credentials, &hello, deadline, connection, &welcome));
    connection_send(*connection, type, "\1", detail == QUERY_RANKS ? 1 : 0, NULL, 0);
    if (!connection_await(*connection, deadline, answer) || answer->type != type)
        return GDA_FAIL(GDA_PENDING, "the job's service does not answer");
    return GDA_OK;
}

static gda_status take_status(struct found_job *job, enum query_detail detail,
                              const struct message *answer)
{
    struct job_summary summary = {0};
    bool with_ranks = detail == QUERY_RANKS;

    memcpy(&summary, answer->body, answer->size < sizeof summary ? 0 : sizeof summary);
    size_t bytes = with_ranks ? (size_t)summary.size * sizeof *job->ranks : 0;
    if (summary.size < 0 || answer->size != sizeof summary + bytes)
        return gda_fail(GDA_ERR_MISMATCH, "the job's service speaks another protocol");
    job->summary = summary;
    free(job->ranks);
    job->ranks = with_ranks ? malloc(bytes + 1) : NULL;
    if (job->ranks)
        memcpy(job->ranks, answer->body + sizeof summary, bytes);
    return with_ranks && !job->ranks ? gda_out_of_memory() : GDA_OK;
}

gda_status query_ask(struct found_job *job, enum query_detail detail)
{
    struct connection *connection = NULL;
    struct message answer = {0};

    if (job->ended_at)
        return GDA_OK;
    gda_status status = ask(job, MSG_STATUS, detail, &connection, &answer);

    if (status == GDA_OK)
        status = take_status(job, detail, &answer);
    connection_close(connection);
    return status;
}

gda_status query_stop(const struct found_job *job)
{
    struct connection *connection = NULL;
    struct message answer;
    gda_status status = ask(job, MSG_STOP, QUERY_SUMMARY, &connection, &answer);

    if (status == GDA_OK && (connection_await(connection, gda_deadline(STOP_TIME), &answer) ||
                             connection->state == CONNECTION_OPEN))
        status = gda_fail(GDA_ERR_TIMEOUT,
                          "every communicator of job %s has failed, but some of its ranks have not "
                          "left; 'gdactl status %s' lists their processes",
                          job->summary.number, job->summary.number);
    connection_close(connection);
    return status;
}

static void add(struct found_jobs *jobs, const struct found_job *job)
{
    struct found_job *larger = realloc(jobs->each, (jobs->count + 1) * sizeof *larger);

    if (!larger) {
        cli_warn("out of memory; job %s is left out", job->summary.number);
        free(job->ranks);
        return;
    }
    jobs->each = larger;
    jobs->each[jobs->count++] = *job;
}

/* A socket that refuses belongs to a job that has just ended, or to another user. */
static void add_local_job(void *jobs, const char *number)
{
    struct found_job job = {0};

    snprintf(job.summary.number, sizeof job.summary.number, "%s", number);
    bool answered = discovery_fetch(number, gda_deadline(DISCOVERY_TIMEOUT), &job.credentials);
    job.unresponsive = !answered && errno == ETIMEDOUT;
    gda_status status = answered ? query_ask(&job, QUERY_SUMMARY) : GDA_PENDING;
    if (status == GDA_OK || job.unresponsive)
        add(jobs, &job);
    else if (status == GDA_ERR_MISMATCH)
        cli_warn("job %s: %s", number, gda_last_error());
}

static int by_age(const void *a, const void *b)
{
    uint64_t first = ((const struct found_job *)a)->summary.age;
    uint64_t second = ((const struct found_job *)b)->summary.age;

    return (first < second) - (first > second);
}

static int find_at_address(const struct address *address, struct found_jobs *jobs)
{
    struct found_job job = {.credentials.address = *address};
    gda_status status = key_from_environment(&job.credentials.key);

    if (status == GDA_PENDING)
        return cli_error(CLI_USAGE, "a job's address needs its key, in GDA_KEY_FILE or GDA_KEY");
    if (status != GDA_OK || query_ask(&job, QUERY_SUMMARY) != GDA_OK)
        return cli_error(status == GDA_OK ? CLI_FAILED : CLI_USAGE, "%s", gda_last_error());
    add(jobs, &job);
    return jobs->count ? CLI_OK : CLI_FAILED;
}

struct record_search {
    const char *which;
    struct found_jobs *jobs;
    size_t running;
};

/* A failed job has a record while its service still runs. */
static void add_record(void *context, struct job_record *record)
{
    const struct record_search *search = context;
    const struct job_summary *summary = &record->summary;
    struct found_job job = {.ended_at = record->ended_at, .summary = *summary};
    bool wanted = !search->which || strcmp(search->which, summary->number) == 0 ||
                  strcmp(search->which, summary->name) == 0;

    for (size_t i = 0; i < search->running; i++) {
        const struct job_summary *running = &search->jobs->each[i].summary;
        wanted &= running->pid != summary->pid || strcmp(running->number, summary->number) != 0;
    }
    if (wanted && search->which) {
        query_free(search->jobs);
        job.ranks = record->ranks;
    } else {
        free(record->ranks);
    }
    if (wanted)
        add(search->jobs, &job);
}

static int find_ended(const char *which, enum query_scope scope, struct found_jobs *jobs)
{
    history_read(add_record, &(struct record_search){which, jobs, 0});
    if (!jobs->count)
        return cli_error(CLI_FAILED,
                         "no job '%s' of yours runs on this host; 'gdactl status' lists them",
                         which);
    const struct job_summary *summary = &jobs->each->summary;
    if (scope == QUERY_ENDED_TOO)
        return CLI_OK;
    return cli_error(
        CLI_FAILED,
        "no job '%s' of yours runs on this host; the last ('gdactl status --all %s') %s%s", which,
        summary->number, *summary->cause ? "failed: " : "succeeded", summary->cause);
}

int query_find(const char *which, enum query_scope scope, struct found_jobs *jobs)
{
    char numbers[256] = "";
    struct address address;
    size_t kept = 0;
    bool unresponsive = false;

    query_free(jobs);
    if (which && strlen(which) == JOB_NUMBER_SIZE - 1)
        add_local_job(jobs, which);
    if (jobs->count)
        return CLI_OK;
    if (discovery_list(add_local_job, jobs) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    if (jobs->count)
        qsort(jobs->each, jobs->count, sizeof *jobs->each, by_age);
    if (!which && scope == QUERY_ENDED_TOO)
        history_read(add_record, &(struct record_search){NULL, jobs, jobs->count});
    if (!which)
        return CLI_OK;

    for (size_t i = 0; i < jobs->count; i++) {
        unresponsive |= jobs->each[i].unresponsive;
        if (jobs->each[i].unresponsive || strcmp(jobs->each[i].summary.name, which) != 0)
            continue;
        text_append(numbers, sizeof numbers, "%s%s", kept ? ", " : "",
                    jobs->each[i].summary.number);
        jobs->each[kept++] = jobs->each[i];
    }
    jobs->count = kept;
    if (kept > 1)
        return cli_error(CLI_USAGE, "%zu jobs are called '%s'; give one of %s", kept, which,
                         numbers);
    if (kept)
        return CLI_OK;
    if (address_parse("", which, PORT_REQUIRED, &address) == GDA_OK)
        return find_at_address(&address, jobs);
    if (unresponsive)
        return cli_error(CLI_FAILED,
                         "no job '%s' of yours answers on this host; 'gdactl status' lists them",
                         which);
    return find_ended(which, scope, jobs);
}

void query_free(struct found_jobs *jobs)
{
    for (size_t i = 0; i < jobs->count; i++)
        free(jobs->each[i].ranks);
    free(jobs->each);
    *jobs = (struct found_jobs){0};
}

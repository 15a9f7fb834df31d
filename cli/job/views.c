/* What `gdactl status` prints: tables, JSON and Prometheus text. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cli/common/print.h"
#include "cli/common/table.h"
#include "cli/job/diagnose.h"
#include "cli/launch/last_calls.h"
#include "ctrl/files/text.h"
#include "ctrl/protocol/describe.h"

static double seconds(uint64_t nanoseconds)
{
    return (double)nanoseconds / (double)GDA_SECOND;
}

static const char *job_state(const struct found_job *job)
{
    if (job->unresponsive)
        return "silent";
    return *job->summary.cause ? "failed" : job->ended_at ? "succeeded" : "running";
}

static const char *rank_state(const struct found_job *job, const struct rank_summary *rank)
{
    static const char *const names[] = {[RANK_ABSENT] = "absent",
                                        [RANK_LEFT] = "left",
                                        [RANK_DEAD] = "dead",
                                        [RANK_ENDED] = "ended"};

    if (rank->state != RANK_JOINED && rank->state <= RANK_ENDED)
        return names[rank->state];
    if (job->ended_at)
        return "ended";
    if (is_silent(job, rank))
        return "silent";
    return rank->shrinking ? "shrinking" : rank->gathering ? "exchanging" : "running";
}

/* The communicator that is in a collective, or else the oldest, which is reported last. */
static const struct group_report *focus(const struct rank_summary *rank)
{
    const struct group_report *groups = rank->report.groups;
    int i = 0;

    while (i + 1 < REPORTED_GROUPS && !*groups[i].collective && groups[i + 1].group)
        i++;
    return &groups[i];
}

static struct cli_text duration_text(uint64_t nanoseconds)
{
    uint64_t whole = nanoseconds / GDA_SECOND;
    struct cli_text text;

    snprintf(text.chars, sizeof text.chars, "%" PRIu64 ":%02" PRIu64 ":%02" PRIu64, whole / 3600,
             whole / 60 % 60, whole % 60);
    return text;
}

static struct cli_text end_text(const struct found_job *job)
{
    struct cli_text text = {""};
    struct tm local;

    if (job->ended_at && localtime_r(&(time_t){job->ended_at}, &local))
        strftime(text.chars, sizeof text.chars, "%F %T", &local);
    return text;
}

static void put_bytes(struct table *table, uint64_t bytes)
{
    const char *unit = " KMGTPE";
    double amount = (double)bytes;

    for (; amount >= 1024; unit++)
        amount /= 1024;
    if (bytes < 1024)
        table_cell(table, "%" PRIu64 " B", bytes);
    else
        table_cell(table, "%.1f %ciB", amount, *unit);
}

static void fill_jobs(struct table *table, void *context)
{
    const struct found_jobs *jobs = context;
    bool any_ended = jobs->each[jobs->count - 1].ended_at;

    table_heading(table, any_ended ? "JOB\tNAME\tJOINED\tTIME\tPID\tSTATE\tENDED\tCAUSE"
                                   : "JOB\tNAME\tJOINED\tTIME\tPID\tSTATE");
    for (const struct found_job *job = jobs->each; job < jobs->each + jobs->count; job++) {
        table_cell(table, "%s", job->summary.number);
        table_cell(table, "%s", job->summary.name);
        if (job->ended_at)
            table_cell(table, "-");
        else
            table_cell(table, "%d/%d", job->summary.joined, job->summary.size);
        table_cell(table, "%s", duration_text(job->summary.age).chars);
        table_cell(table, "%.0d", job->summary.pid);
        table_cell(table, "%s", job_state(job));
        if (any_ended) {
            table_cell(table, "%s", end_text(job).chars);
            table_cell(table, "%s", job->summary.cause);
        }
        table_end_row(table);
    }
}

void view_job_list(const struct found_jobs *jobs)
{
    if (jobs->count)
        table_print(TABLE_ALL_COLUMNS, fill_jobs, (void *)jobs);
    else
        puts("You have no jobs on this host.");
}

static int by_peer(const void *a, const void *b)
{
    return ((const struct wait_report *)a)->peer - ((const struct wait_report *)b)->peer;
}

static struct cli_text waits_text(const struct found_job *job, int number)
{
    struct wait_report waits[REPORTED_WAITS];
    struct rank_ranges peers = {0};
    struct cli_text text = {""};
    int count = stuck_waits(job, number, waits);

    qsort(waits, (size_t)count, sizeof *waits, by_peer);
    for (int i = 0; i < count; i++)
        rank_ranges_add(&peers, waits[i].peer);
    if (count)
        text_append(text.chars, sizeof text.chars, ", waits for %s", rank_ranges_text(&peers));
    return text;
}

static void put_rank(struct table *table, const struct found_job *job, int number)
{
    const struct rank_summary *rank = &job->ranks[number];
    const struct group_report *group = focus(rank);
    const char *state = rank_state(job, rank);
    char gpu[16] = "", since[48] = "";

    if (rank->report.gpu >= 0)
        snprintf(gpu, sizeof gpu, "%d", rank->report.gpu);
    if (strcmp(state, "silent") == 0)
        snprintf(since, sizeof since, " for %.0f s", seconds(rank->silence));
    else if (rank->state == RANK_JOINED && *group->collective && group->unchanged > 2 * GDA_SECOND)
        snprintf(since, sizeof since, ", in it for %.0f s", seconds(group->unchanged));
    table_cell(table, "%d", number);
    table_cell(table, "%s", rank->host);
    table_cell(table, "%.0d", rank->pid);
    table_cell(table, "%s", gpu);
    table_cell(table, "%s", rank->report.nics);
    table_cell(table, "%s", cli_paths_text(rank->report.paths).chars);
    put_bytes(table, rank->report.traffic.sent_bytes);
    put_bytes(table, rank->report.traffic.collective_bytes);
    table_cell(table, "%" PRIu64, group->started);
    table_cell(table, "%s", group->collective);
    table_cell(table, "%s%s%s%s", state, since, waits_text(job, number).chars,
               rank->lags                ? "  <- LAGS"
               : rank->straggle.permille ? "  <- STRAGGLER"
                                         : "");
    table_end_row(table);
}

static void fill_ranks(struct table *table, void *context)
{
    const struct found_job *job = context;

    table_heading(table, "RANK\tHOST\tPID\tGPU\tNICS\tPATHS\tSENT\tHANDLED\tSTARTED\tIN\tSTATE");
    for (int rank = 0; rank < job->summary.size; rank++)
        put_rank(table, job, rank);
}

static const struct rank_summary *summary_of(const void *job, int rank)
{
    return &((const struct found_job *)job)->ranks[rank];
}

__attribute__((format(printf, 1, 2))) static void say(const char *format, ...)
{
    va_list values;

    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    putchar('\n');
}

static void print_findings(const struct found_job *job)
{
    struct diagnosis findings;

    diagnose(job, &findings);
    if (findings.count || *job->summary.cause)
        putchar('\n');
    for (int i = 0; i < findings.count; i++)
        cli_print_line(stdout, "%s", findings.each[i].text);
    if (findings.left_out)
        printf("There are %d more such findings.\n", findings.left_out);
    if (*job->summary.cause)
        last_calls_print(&(struct last_calls){job->summary.size, summary_of, job, say});
}

void view_job(const struct found_job *job)
{
    const struct job_summary *summary = &job->summary;

    if (job->ended_at)
        cli_print_line(stdout, "Job %s (%s): %d rank%s, %s at %s after %s", summary->name,
                       summary->number, summary->size, summary->size == 1 ? "" : "s",
                       job_state(job), end_text(job).chars, duration_text(summary->age).chars);
    else
        cli_print_line(stdout, "Job %s (%s): %d of %d ranks joined, %s for %s", summary->name,
                       summary->number, summary->joined, summary->size,
                       summary->shrinks ? "shrunk, up" : "up", duration_text(summary->age).chars);
    if (*summary->cause)
        cli_print_line(stdout, "It has failed: %s", summary->cause);
    if (*summary->trace_error)
        cli_print_line(stdout, "Its trace has ended: %s", summary->trace_error);
    if (!job->ranks)
        return;
    putchar('\n');
    table_print(TABLE_ALL_COLUMNS, fill_ranks, (void *)job);
    print_findings(job);
}

static json_t *text_or_null(const char *text)
{
    return cli_json_text(*text ? text : NULL);
}

static json_t *waits_json(const struct found_job *job, int number)
{
    struct wait_report waits[REPORTED_WAITS];
    json_t *list = json_array();

    for (int i = 0, count = stuck_waits(job, number, waits); i < count; i++)
        json_array_append_new(
            list, json_pack("{si sf}", "rank", waits[i].peer, "seconds", seconds(waits[i].age)));
    return list;
}

static json_t *calls_json(const struct activity_report *activity)
{
    json_t *list = json_array();

    for (int i = 0; i < REPORTED_CALLS && activity->calls[i].number; i++) {
        struct gda_call_record call = activity->calls[i];
        struct gda_call_names names = gda_private_call_names(call.label);
        json_array_append_new(
            list, json_pack("{sI ss sI ss? ss? ss sb}", "number", (json_int_t)call.number,
                            "collective", names.collective, "bytes", (json_int_t)names.bytes,
                            "type", names.type, "op", names.op, "algorithm", names.algorithm,
                            "finished", call.number <= activity->finished));
    }
    return list;
}

static json_t *straggle_json(struct straggle straggle)
{
    return straggle.permille ? json_pack("{sf sf}", "late_seconds", seconds(straggle.per_call),
                                         "share_of_time", straggle.permille / 1000.0)
                             : json_null();
}

static json_t *findings_json(const struct found_job *job)
{
    static const char *const kinds[] = {[FINDING_HOLDS_UP] = "holds_up",
                                        [FINDING_LINK] = "cut_link",
                                        [FINDING_CYCLE] = "cycle",
                                        [FINDING_STRAGGLER] = "straggler",
                                        [FINDING_FALLBACK] = "fallback"};
    struct diagnosis findings;
    json_t *list = json_array();

    diagnose(job, &findings);
    for (const struct job_finding *each = findings.each; each < findings.each + findings.count;
         each++)
        json_array_append_new(
            list, json_pack("{ss si so so}", "kind", kinds[each->kind], "rank", each->rank, "peer",
                            each->peer < 0 ? json_null() : json_integer(each->peer), "text",
                            cli_json_text(each->text)));
    return list;
}

static json_t *rank_json(const struct found_job *job, int number)
{
    const struct rank_summary *rank = &job->ranks[number];
    const struct report *report = &rank->report;
    const struct group_report *group = focus(rank);

    return json_pack(
        "{si so so so so so sI sI so sI sf ss sf sb so sf so so}", "rank", number, "host",
        text_or_null(rank->host), "pid", rank->pid ? json_integer(rank->pid) : json_null(), "gpu",
        report->gpu >= 0 ? json_integer(report->gpu) : json_null(), "nics",
        cli_json_list(report->nics), "paths", cli_json_list(cli_paths_text(report->paths).chars),
        "sent_bytes", (json_int_t)report->traffic.sent_bytes, "collective_bytes",
        (json_int_t)report->traffic.collective_bytes, "collective", text_or_null(group->collective),
        "collectives_started", (json_int_t)group->started, "unchanged_seconds",
        seconds(group->unchanged), "state", rank_state(job, rank), "silent_seconds",
        seconds(rank->silence), "lagging", rank->lags, "waits_for", waits_json(job, number),
        "waited_seconds", seconds(report->traffic.waited), "straggler",
        straggle_json(rank->straggle), "last_calls", calls_json(&report->activity));
}

json_t *view_jobs_json(const struct found_jobs *jobs)
{
    json_t *list = json_array();

    for (const struct found_job *job = jobs->each; job && job < jobs->each + jobs->count; job++) {
        const struct job_summary *summary = &job->summary;
        json_t *ranks = job->ranks ? json_array() : NULL;

        for (int rank = 0; ranks && rank < summary->size; rank++)
            json_array_append_new(ranks, rank_json(job, rank));
        json_array_append_new(
            list, json_pack("{ss so ss so si si si si sf so so so* so*}", "id", summary->number,
                            "name", cli_json_text(summary->name), "state", job_state(job), "cause",
                            text_or_null(summary->cause), "size", summary->size, "joined",
                            summary->joined, "shrinks", (int)summary->shrinks, "pid", summary->pid,
                            "seconds", seconds(summary->age), "ended_at",
                            job->ended_at ? json_integer(job->ended_at) : json_null(),
                            "trace_error", text_or_null(summary->trace_error), "findings",
                            ranks ? findings_json(job) : NULL, "ranks", ranks));
    }
    return json_pack("{si so}", "version", 1, "jobs", list);
}

static void put_label(const char *name, const char *value)
{
    char text[sizeof((struct job_summary *)0)->name];

    snprintf(text, sizeof text, "%s", value);
    text_repair(text);
    printf(",%s=\"", name);
    for (const char *at = text; *at; at++) {
        if (*at == '\n' || *at == '"' || *at == '\\')
            putchar('\\');
        putchar(*at == '\n' ? 'n' : (unsigned char)*at < ' ' ? '?' : *at);
    }
    putchar('"');
}

/* Prometheus keeps the label `job` for itself. */
static void begin_sample(const char *metric, const struct found_job *job)
{
    printf("gdactl_%s{id=\"%s\"", metric, job->summary.number);
    put_label("name", job->summary.name);
}

enum metric {
    JOB_RANKS,
    JOB_JOINED,
    JOB_FAILED,
    RANK_INFO,
    RANK_UP,
    RANK_LAGGING,
    RANK_COLLECTIVES,
    RANK_SENT,
    RANK_HANDLED,
    RANK_WAITED,
    RANK_LATE,
    METRICS,
};

static const char *const metrics[METRICS][2] = {
    {"job_ranks", "The ranks that the job began with."},
    {"job_joined_ranks", "The ranks that are in the job."},
    {"job_failed", "Whether the job's communicators have failed."},
    {"rank_info", "Where the rank runs, and what it uses."},
    {"rank_up", "Whether the rank is in the job and answers."},
    {"rank_lagging", "Whether other ranks have been waiting for this one."},
    {"rank_collectives_total", "The collectives that the rank has started."},
    {"rank_sent_bytes_total",
     "The bytes that the rank has sent, but for one-sided calls on the mapped path."},
    {"rank_collective_bytes_total", "The bytes that the rank has given to collectives."},
    {"rank_waited_microseconds_total", "The time for which the rank has waited for peers."},
    {"rank_late_microseconds", "How late a straggler arrives at a collective, or else 0."},
};

static void put_rank_sample(enum metric metric, const struct found_job *job, int number)
{
    const struct rank_summary *rank = &job->ranks[number];
    const uint64_t values[METRICS] = {
        [RANK_INFO] = 1,
        [RANK_UP] = rank->state == RANK_JOINED && strcmp(rank_state(job, rank), "silent") != 0,
        [RANK_LAGGING] = rank->lags,
        [RANK_COLLECTIVES] = rank->report.traffic.collectives,
        [RANK_SENT] = rank->report.traffic.sent_bytes,
        [RANK_HANDLED] = rank->report.traffic.collective_bytes,
        [RANK_WAITED] = rank->report.traffic.waited / GDA_MICROSECOND,
        [RANK_LATE] = rank->straggle.per_call / GDA_MICROSECOND,
    };

    begin_sample(metrics[metric][0], job);
    printf(",rank=\"%d\"", number);
    if (metric == RANK_INFO) {
        put_label("host", rank->host);
        printf(",pid=\"%d\",gpu=\"%d\"", rank->pid, rank->report.gpu);
        put_label("nics", rank->report.nics);
        put_label("paths", cli_paths_text(rank->report.paths).chars);
        put_label("collective", focus(rank)->collective);
    }
    printf("} %" PRIu64 "\n", values[metric]);
}

void view_jobs_prometheus(const struct found_jobs *jobs)
{
    for (enum metric metric = 0; metric < METRICS; metric++) {
        const char *name = metrics[metric][0];

        printf("# HELP gdactl_%s %s\n# TYPE gdactl_%s %s\n", name, metrics[metric][1], name,
               strstr(name, "_total") ? "counter" : "gauge");
        for (const struct found_job *job = jobs->each; job && job < jobs->each + jobs->count;
             job++) {
            const int values[] = {job->summary.size, job->summary.joined, *job->summary.cause != 0};
            if (metric < RANK_INFO && job->ranks) {
                begin_sample(name, job);
                printf("} %d\n", values[metric]);
            }
            for (int rank = 0; metric >= RANK_INFO && job->ranks && rank < job->summary.size;
                 rank++)
                put_rank_sample(metric, job, rank);
        }
    }
}

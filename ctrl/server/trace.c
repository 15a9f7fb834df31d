/* Merges the ranks' calls into one file of Chrome's trace events. The file is a whole document
 * after every batch, so it survives a job that is killed. Calls that have not ended come last, and
 * the next batch overwrites them. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ctrl/server/state.h"
#include "ctrl/server/trace_events.h"

/* A call is held back this long for the other ranks' parts of it, which tell when it started. */
#define HOLD_TIME (3 * GDA_SECOND)
#define WRITE_PERIOD (GDA_SECOND / 4)
/* A service whose own rank is ending waits this long for the other ranks' last calls. */
#define LINGER_TIME GDA_SECOND
#define MOST_HELD (1U << 17)
#define OPEN_PER_RANK 4

struct trace_file {
    int fd;
    char path[PATH_MAX + JOB_NUMBER_SIZE];
    off_t size; /* without the open calls and the ending */
    uint64_t write_due;
    uint64_t linger_until;  /* 0 until its rank is ending */
    struct trace_head exit; /* that rank's question, while the answer is held back */
    int exiting_rank;

    struct trace_events batch; /* the events that have not been written */
    char *text;
    size_t text_size;

    size_t count;
    struct held_call held[MOST_HELD];
    struct held_call *open; /* OPEN_PER_RANK for each rank, with number 0 where there is none */
};

enum release {
    RELEASE_COMPLETE,
    RELEASE_ALL,
};

static int by_call(const void *a, const void *b)
{
    const struct held_call *first = a, *second = b;
    uint64_t ours = first->traced.call.number, theirs = second->traced.call.number;

    if (first->track != second->track)
        return first->track < second->track ? -1 : 1;
    return (ours > theirs) - (ours < theirs);
}

static void release_calls(struct trace_file *trace, enum release which)
{
    struct held_call *end = trace->held + trace->count, *kept = trace->held;
    uint64_t now = gda_now();

    qsort(trace->held, trace->count, sizeof *trace->held, by_call);
    for (struct held_call *first = trace->held, *next; first < end; first = next) {
        const struct held_call *last = first;
        for (next = first; next < end && by_call(first, next) == 0; next++)
            last = next->traced.arrival > last->traced.arrival ? next : last;
        bool complete = next - first == first->members;
        bool due = complete || which == RELEASE_ALL || now - first->received_at > HOLD_TIME;
        for (const struct held_call *held = first; held < next; held++) {
            if (due)
                trace_events_call(&trace->batch, held, complete ? last : NULL);
            else
                *kept++ = *held;
        }
    }
    trace->count = (size_t)(kept - trace->held);
}

static bool write_at(int fd, const char *text, size_t size, off_t offset)
{
    for (size_t at = 0; at < size;) {
        ssize_t done = pwrite(fd, text + at, size - at, offset + (off_t)at);
        if (done < 0)
            return false;
        at += (size_t)done;
    }
    return true;
}

static void free_trace(struct service *service)
{
    struct trace_file *trace = service->observer.trace;

    if (trace->batch.out)
        fclose(trace->batch.out);
    net_close(trace->fd);
    free(trace->text);
    free(trace->open);
    free(trace);
    service->observer.trace = NULL;
}

static void give_up(struct service *service, const char *why)
{
    snprintf(service->job.trace_error, sizeof service->job.trace_error,
             "cannot write the trace %.120s: %.100s", service->observer.trace->path, why);
    free_trace(service);
}

/* A full disk ends the trace, and not the job. The file is left as it was. */
static void write_batch(struct service *service, enum release which)
{
    struct trace_file *trace = service->observer.trace;

    trace->write_due = gda_deadline(WRITE_PERIOD);
    release_calls(trace, which);
    off_t lasting = ftello(trace->batch.out);
    for (int i = 0; i < OPEN_PER_RANK * service->job.size; i++)
        if (trace->open[i].traced.call.number)
            trace_events_call(&trace->batch, &trace->open[i], NULL);
    if (!ftello(trace->batch.out))
        return;
    fputs(TRACE_ENDING, trace->batch.out);
    if (fflush(trace->batch.out) == 0 && !ferror(trace->batch.out) &&
        write_at(trace->fd, trace->text, trace->text_size, trace->size) &&
        ftruncate(trace->fd, trace->size + (off_t)trace->text_size) == 0) {
        trace->size += lasting;
        fseeko(trace->batch.out, 0, SEEK_SET);
        return;
    }
    const char *why = strerror(errno);
    if (ftruncate(trace->fd, trace->size) == 0 && trace->size)
        write_at(trace->fd, TRACE_ENDING, strlen(TRACE_ENDING), trace->size);
    give_up(service, why);
}

static int open_file(const char *path)
{
    return net_own(open(path, O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC, 0666));
}

/* Returns why the file cannot be had, or NULL. The trace of a running job, or of this one's earlier
 * service, is left alone, and this one goes beside it, with the job's id before the extension. */
static const char *claim_file(const struct service *service, const char *path)
{
    struct trace_file *trace = service->observer.trace;
    bool successor = service->standbys && service->own_rank > 0;
    const char *dot = strrchr(path, '.');
    struct stat status;

    snprintf(trace->path, sizeof trace->path, "%s", path);
    trace->fd = successor ? -1 : open_file(path);
    if (successor ||
        (trace->fd >= 0 && flock(trace->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)) {
        dot = dot && !strchr(dot, '/') ? dot : strchr(path, '\0');
        snprintf(trace->path, sizeof trace->path, "%.*s.%s%s", (int)(dot - path), path,
                 service->job.number, dot);
        net_close(trace->fd);
        trace->fd = open_file(trace->path);
    }
    if (trace->fd < 0 || fstat(trace->fd, &status) != 0)
        return strerror(errno);
    if (!S_ISREG(status.st_mode))
        return "it is not a regular file";
    return ftruncate(trace->fd, 0) == 0 ? NULL : strerror(errno);
}

static void open_trace(struct service *service, const char *path)
{
    struct held_call *open = calloc(OPEN_PER_RANK * (size_t)service->job.size, sizeof *open);
    struct trace_file *trace = service->observer.trace = open ? calloc(1, sizeof *trace) : NULL;

    if (!trace) {
        free(open);
        snprintf(service->job.trace_error, sizeof service->job.trace_error,
                 "there is no memory for the trace");
        return;
    }
    trace->open = open;
    const char *why = claim_file(service, path);
    trace->batch.out = why ? NULL : open_memstream(&trace->text, &trace->text_size);
    if (!trace->batch.out) {
        give_up(service, why ? why : strerror(errno));
        return;
    }
    trace->batch.origin = service->started_at;
    trace_events_begin(&trace->batch);
    write_batch(service, RELEASE_ALL);
}

bool trace_file_grow(struct service *service, int size)
{
    struct trace_file *trace = service->observer.trace;
    size_t each = OPEN_PER_RANK * sizeof(struct held_call);

    if (!trace)
        return true;
    struct held_call *open = realloc(trace->open, (size_t)size * each);
    if (open) {
        memset(open + OPEN_PER_RANK * (size_t)service->job.size, 0,
               (size_t)(size - service->job.size) * each);
        trace->open = open;
    }
    return open;
}

/* The job's first communicator is 0, and the others get numbers that fit a tid. */
static uint32_t track_of(const struct trace_head *head)
{
    uint64_t number = (head->group - FIRST_GROUP) * UINT64_C(0x9e3779b97f4a7c15);

    return (uint32_t)((number >> 33) + head->generation) & INT32_MAX;
}

static void make_room(struct service *service)
{
    write_batch(service, RELEASE_COMPLETE);
    if (service->observer.trace && service->observer.trace->count > MOST_HELD / 4 * 3)
        write_batch(service, RELEASE_ALL);
}

/* Replaces the rank's open call on that track by this one, or by none if it has ended. */
static void set_open_call(struct trace_file *trace, struct held_call newest)
{
    struct held_call *slots = trace->open + OPEN_PER_RANK * (size_t)newest.rank, *free_slot = NULL;

    for (struct held_call *slot = slots; slot < slots + OPEN_PER_RANK; slot++) {
        if (slot->track == newest.track)
            slot->traced.call.number = 0;
        if (!slot->traced.call.number)
            free_slot = slot;
    }
    if (free_slot && !newest.traced.end)
        *free_slot = newest;
}

static void take_calls(struct service *service, int rank, const struct trace_head *head,
                       size_t count)
{
    const struct gda_traced_call *calls = (const struct gda_traced_call *)(head + 1);
    struct trace_file *const *trace = &service->observer.trace; /* NULL once a write has failed */
    uint64_t now = gda_now();

    if (head->lost && count)
        trace_events_lost(&(*trace)->batch,
                          &(struct held_call){*calls, now, track_of(head), rank, 0}, head->lost);
    if (count)
        set_open_call(*trace, (struct held_call){calls[count - 1], now, track_of(head), rank, 0});
    for (size_t i = 0; i < count && calls[i].end && *trace; i++) {
        (*trace)->held[(*trace)->count++] =
            (struct held_call){calls[i], now, track_of(head), rank, head->members};
        if ((*trace)->count == MOST_HELD)
            make_room(service);
    }
}

static void answer(struct service *service, int rank, struct trace_head head)
{
    head.answered_at = gda_now();
    session_send(service, service->entries[rank].session, MSG_TRACE, &head, sizeof head);
}

/* A job whose trace cannot begin fails. One that is under way, with a new service, goes on. */
static void take_open(struct service *service, int rank, const struct trace_head *head)
{
    if (!service->observer.trace && !*service->job.trace_error) {
        open_trace(service, (const char *)(head + 1));
        bool fails = !service->observer.trace && !service->own_rank;
        if (fails && service->hooks.failed)
            service->hooks.failed(service->hooks.context, service->job.trace_error);
        if (fails)
            service_stop(service, service->job.trace_error);
    }
    if (service->observer.trace)
        trace_events_names(&service->observer.trace->batch, rank, service_rank(service, rank)->host,
                           track_of(head), head->members);
}

bool trace_file_handle(struct service *service, int rank, const struct message *message)
{
    const struct trace_head *head = (const struct trace_head *)message->body;
    struct trace_file *trace = service->observer.trace;

    if (message->size < sizeof *head || head->kind > TRACE_EXIT)
        return false;
    bool own_exit = head->kind == TRACE_EXIT && service_rank(service, rank)->pid == getpid();
    if (head->kind == TRACE_OPEN) {
        take_open(service, rank, head);
    } else if (head->kind == TRACE_CALLS) {
        if (trace)
            take_calls(service, rank, head,
                       (message->size - sizeof *head) / sizeof(struct gda_traced_call));
    } else if (own_exit && trace && trace->exit.kind != TRACE_EXIT) {
        trace->exit = *head;
        trace->exiting_rank = rank;
    } else {
        answer(service, rank, *head);
    }
    return true;
}

static bool lingers(struct trace_file *trace)
{
    if (!trace->linger_until)
        trace->linger_until = gda_deadline(LINGER_TIME);
    return gda_now() < trace->linger_until;
}

bool service_awaits_trace(struct service *service)
{
    return service->observer.trace && service->job.joined && lingers(service->observer.trace);
}

void trace_file_step(struct service *service)
{
    struct trace_file *trace = service->observer.trace;

    if (trace && trace->exit.kind == TRACE_EXIT && (service->job.joined < 2 || !lingers(trace))) {
        struct trace_head head = trace->exit;
        int rank = trace->exiting_rank;
        trace->exit.kind = TRACE_OPEN;
        write_batch(service, RELEASE_ALL);
        answer(service, rank, head);
    } else if (trace && gda_now() >= trace->write_due) {
        write_batch(service, RELEASE_COMPLETE);
    }
}

void trace_file_close(struct service *service)
{
    if (service->observer.trace)
        write_batch(service, RELEASE_ALL);
    if (service->observer.trace)
        free_trace(service);
}

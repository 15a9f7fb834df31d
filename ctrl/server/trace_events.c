/* Writes trace events. Each but the first begins with its comma. */
#include "ctrl/server/trace_events.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/clock.h"

/* In microseconds, whatever the program's locale. */
static void put_time(FILE *out, const char *key, int64_t nanoseconds)
{
    uint64_t magnitude = (uint64_t)llabs(nanoseconds);

    fprintf(out, ",\"%s\":%s%" PRIu64 ".%03u", key, nanoseconds < 0 ? "-" : "", magnitude / 1000,
            (unsigned)(magnitude % 1000));
}

static void begin_event(const struct trace_events *events, const char *name, char phase, int rank,
                        uint32_t track)
{
    fprintf(events->out, ",\n{\"name\":\"%s\",\"ph\":\"%c\",\"pid\":%d,\"tid\":%" PRIu32, name,
            phase, rank, track);
}

void trace_events_call(const struct trace_events *events, const struct held_call *held,
                       const struct held_call *last)
{
    const struct gda_traced_call *traced = &held->traced;
    struct gda_call_names names = gda_private_call_names(traced->call.label);
    int64_t arrival = (int64_t)(traced->arrival - events->origin);
    int64_t end = (int64_t)((traced->end ? traced->end : gda_now()) - events->origin);
    FILE *out = events->out;

    end = end < arrival ? arrival : end;
    begin_event(events, names.collective, 'X', held->rank, held->track);
    put_time(out, "ts", arrival);
    put_time(out, "dur", end - arrival);
    fprintf(out, ",\"args\":{\"number\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"algorithm\":\"%s\"",
            traced->call.number, names.bytes, names.algorithm);
    if (names.type)
        fprintf(out, ",\"type\":\"%s\"", names.type);
    if (names.op)
        fprintf(out, ",\"op\":\"%s\"", names.op);
    put_time(out, "arrival", arrival);
    if (last) {
        int64_t start = (int64_t)(last->traced.arrival - events->origin);
        put_time(out, "start", start < end ? start : end);
        fprintf(out, ",\"last_rank\":%d", last->rank);
    }
    if (traced->end)
        put_time(out, "end", end);
    fputs("}}", out);
}

void trace_events_begin(const struct trace_events *events)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    fprintf(events->out,
            "{\"displayTimeUnit\":\"ns\",\"baseTimeNanoseconds\":%" PRIu64 ",\"traceEvents\":[\n"
            "{\"name\":\"process_sort_index\",\"ph\":\"M\",\"pid\":0,\"args\":{\"sort_index\":0}}",
            (uint64_t)now.tv_sec * GDA_SECOND + (uint64_t)now.tv_nsec -
                (gda_now() - events->origin));
}

void trace_events_names(const struct trace_events *events, int rank, const char *host,
                        uint32_t track, int members)
{
    begin_event(events, "process_name", 'M', rank, track);
    fprintf(events->out, ",\"args\":{\"name\":\"rank %d on ", rank);
    for (const char *at = host; *at; at++)
        putc(*at < ' ' || *at > '~' || strchr("\"\\", *at) ? '?' : *at, events->out);
    fputs("\"}}", events->out);
    begin_event(events, "thread_name", 'M', rank, track);
    fprintf(events->out, ",\"args\":{\"name\":\"communicator of %d\"}}", members);
}

void trace_events_lost(const struct trace_events *events, const struct held_call *next,
                       uint64_t count)
{
    begin_event(events, "lost calls", 'i', next->rank, next->track);
    put_time(events->out, "ts", (int64_t)(next->traced.arrival - events->origin));
    fprintf(events->out, ",\"args\":{\"count\":%" PRIu64 "}}", count);
}

/* Reads the ring in which kernels trace their calls, and puts its times on the host's clock. A
 * thread follows the device's clock, so that a reader makes no GPU call, which could block. */
#include <stdlib.h>

#include "dataplane/base/thread.h"
#include "dataplane/collectives/collectives.h"

#define RING_WORDS ((size_t)GDA_TRACE_CALLS * GDA_TRACE_WORDS)
#define CLOCK_PERIOD (GDA_SECOND / 4)
#define STOP_TIMEOUT GDA_SECOND
#define FIRST_READINGS 4

struct gda_trace {
    const struct gda_device *device;
    struct gda_block memory; /* the ring, and then the word for the device's time */
    struct gda_block words;  /* GDA_TRACE_LAST_END and GDA_TRACE_RING */
    struct gda_clock_reading reading;
    void *stream;
    pthread_t thread;
    bool has_thread;
    uint64_t taken; /* the number of the last call that was read, or lost */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct gda_clock_bounds clock;
    bool stopping, stopped;
};

static gda_status read_clock(struct gda_trace *trace)
{
    const struct gda_backend *backend = trace->device->backend;
    uint64_t before = gda_now();

    GDA_TRY(backend->stream_launch(GDA_KERNEL_CLOCK, &trace->reading, trace->stream));
    GDA_TRY(backend->queue_sync(trace->device->queue, trace->stream));
    uint64_t after = gda_now(), *time = (uint64_t *)trace->memory.base + RING_WORDS;

    pthread_mutex_lock(&trace->lock);
    gda_clock_bounds_add(&trace->clock, before, __atomic_load_n(time, __ATOMIC_RELAXED), after);
    pthread_mutex_unlock(&trace->lock);
    return GDA_OK;
}

/* It reads once more when it is stopped, for the last call's end. A device that fails here has
 * failed the program's own calls too, which report it. */
static void *follow_clock(void *argument)
{
    struct gda_trace *trace = argument;
    gda_status status = trace->device->backend->bind_thread(trace->device->gpu);

    for (bool last = false; status == GDA_OK && !last; status = read_clock(trace)) {
        uint64_t due = gda_deadline(CLOCK_PERIOD);
        pthread_mutex_lock(&trace->lock);
        while (!trace->stopping && gda_cond_wait(&trace->changed, &trace->lock, due))
            continue;
        last = trace->stopping;
        pthread_mutex_unlock(&trace->lock);
    }
    pthread_mutex_lock(&trace->lock);
    trace->stopped = true;
    pthread_cond_broadcast(&trace->changed);
    pthread_mutex_unlock(&trace->lock);
    return NULL;
}

static gda_status open_trace(struct gda_trace *trace)
{
    const struct gda_backend *backend = trace->device->backend;
    uint64_t *ring = NULL;

    GDA_TRY(gda_pinned_alloc(backend, 8 * RING_WORDS + 4096, &trace->memory, (void **)&ring));
    const uint64_t words[] = {[GDA_TRACE_LAST_END] = 0, [GDA_TRACE_RING] = (uintptr_t)ring};
    GDA_TRY(gda_upload(trace->device, words, sizeof words, &trace->words));
    trace->reading = (struct gda_clock_reading){ring + RING_WORDS, (uint64_t *)trace->words.base};
    GDA_TRY(backend->stream_open(&trace->stream));
    for (int i = 0; i < FIRST_READINGS; i++)
        GDA_TRY(read_clock(trace));
    GDA_TRY(gda_thread_start(follow_clock, trace, &trace->thread));
    trace->has_thread = true;
    return GDA_OK;
}

gda_status gda_trace_start(struct gda_collectives *state)
{
    const struct gda_device *device = state->device;
    int outer;

    state->trace = malloc(sizeof *state->trace);
    if (!state->trace)
        return gda_out_of_memory();
    *state->trace = (struct gda_trace){device, .lock = PTHREAD_MUTEX_INITIALIZER};
    gda_cond_init(&state->trace->changed);
    GDA_TRY(device->backend->enter(device->gpu, &outer));
    gda_status status = open_trace(state->trace);
    device->backend->leave(outer);
    if (status == GDA_OK)
        state->trace_ring = (uint64_t *)state->trace->words.base;
    return status;
}

/* Another communicator's stuck kernel may hold up the last reading, and must not hold up an abort.
 */
void gda_trace_stop(struct gda_trace *trace)
{
    uint64_t deadline = gda_deadline(STOP_TIMEOUT);

    if (!trace || !trace->has_thread)
        return;
    pthread_mutex_lock(&trace->lock);
    trace->stopping = true;
    pthread_cond_broadcast(&trace->changed);
    while (!trace->stopped && gda_cond_wait(&trace->changed, &trace->lock, deadline))
        continue;
    pthread_mutex_unlock(&trace->lock);
}

void gda_trace_free(struct gda_trace *trace)
{
    if (!trace)
        return;
    gda_trace_stop(trace);
    if (trace->has_thread)
        pthread_join(trace->thread, NULL);
    if (trace->stream)
        trace->device->backend->stream_close(trace->stream);
    gda_device_free(trace->device, &trace->words);
    gda_pinned_free(trace->device->backend, &trace->memory);
    pthread_cond_destroy(&trace->changed);
    pthread_mutex_destroy(&trace->lock);
    free(trace);
}

/* The host's time nearest to `now` at which the device's clock had the low bits of this word. */
static uint64_t host_time(uint64_t word, uint64_t now, int64_t offset)
{
    const uint64_t half = UINT64_C(1) << (GDA_TRACE_BITS - 1);

    return now + GDA_TRACE_VALUE(word - (now + (uint64_t)offset) + half) - half;
}

/* Returns how many of the entry's words, from the first, belong to that call. */
static unsigned load_entry(const struct gda_trace *trace, uint64_t number, uint64_t *words)
{
    const uint64_t *entry = GDA_TRACE_ENTRY((const uint64_t *)trace->memory.base, number);
    unsigned count = 0;

    for (; count < GDA_TRACE_WORDS; count++) {
        words[count] = __atomic_load_n(entry + count, __ATOMIC_RELAXED);
        if (words[count] != GDA_TRACE_WORD(number, words[count]))
            break;
    }
    return count;
}

size_t gda_trace_read(struct gda_collectives *state, struct gda_traced_call *calls, size_t most)
{
    struct gda_trace *trace = state->trace;
    uint64_t now = gda_now(), words[GDA_TRACE_WORDS];
    gda_activity activity;
    size_t count = 0;

    if (!state->trace_ring)
        return 0;
    pthread_mutex_lock(&trace->lock);
    int64_t offset = gda_clock_offset(&trace->clock);
    pthread_mutex_unlock(&trace->lock);

    gda_collectives_activity(state, &activity);
    if (activity.started - trace->taken > GDA_TRACE_CALLS)
        trace->taken = activity.started - GDA_TRACE_CALLS;
    while (count < most && trace->taken < activity.started) {
        uint64_t number = trace->taken + 1;
        unsigned whole = load_entry(trace, number, words);
        bool overwritten = activity.started - number > GDA_TRACE_CALLS / 2;
        bool ended = whole == GDA_TRACE_WORDS;
        if (ended || (whole == GDA_TRACE_END && !overwritten))
            calls[count++] = (struct gda_traced_call){
                {number, GDA_TRACE_VALUE(words[GDA_TRACE_LABEL_LOW]) | words[GDA_TRACE_LABEL_HIGH]
                                                                           << GDA_TRACE_BITS},
                host_time(words[GDA_TRACE_ARRIVAL], now, offset),
                ended ? host_time(words[GDA_TRACE_END], now, offset) : 0,
            };
        if (!ended && !overwritten)
            break;
        trace->taken = number;
    }
    return count;
}

/* Counts and labels each collective, and reads what kernels have reported of their progress. */
#include "dataplane/collectives/collectives.h"

#define LOAD(word) __atomic_load_n(word, __ATOMIC_RELAXED)

_Static_assert(sizeof((struct gda_progress *)0)->calls ==
                   GDA_RECENT_CALLS * sizeof(struct gda_call_record),
               "gda_progress holds the calls that kernels keep");

static const char *const algorithm_names[GDA_KERNELS] = {
    [GDA_KERNEL_ONE_SHOT] = "one-shot",        [GDA_KERNEL_SUM_FLOAT16] = "one-shot",
    [GDA_KERNEL_SUM_FLOAT32] = "one-shot",     [GDA_KERNEL_SUM_BFLOAT16] = "one-shot",
    [GDA_KERNEL_TWO_SHOT] = "two-shot",        [GDA_KERNEL_ALL_TO_ALL] = "pairwise",
    [GDA_KERNEL_PACKETS] = "two-shot-packets", [GDA_KERNEL_HIERARCHICAL] = "hierarchical",
    [GDA_KERNEL_PAIRWISE] = "pairwise",        [GDA_KERNEL_SHORT] = "two-shot",
};

static const char *const type_names[] = {
    [GDA_INT8] = "int8",
    [GDA_UINT8] = "uint8",
    [GDA_INT32] = "int32",
    [GDA_UINT32] = "uint32",
    [GDA_INT64] = "int64",
    [GDA_UINT64] = "uint64",
    [GDA_FLOAT16] = "float16",
    [GDA_FLOAT32] = "float32",
    [GDA_FLOAT64] = "float64",
    [GDA_BFLOAT16] = "bfloat16",
    [GDA_FLOAT8_E4M3] = "f8e4m3",
    [GDA_FLOAT8_E5M2] = "f8e5m2",
    [GDA_FLOAT8_E4M3_FNUZ] = "f8e4m3fnuz",
    [GDA_FLOAT8_E5M2_FNUZ] = "f8e5m2fnuz",
};

static const char *const op_names[] = {
    [GDA_SUM] = "sum", [GDA_PROD] = "prod", [GDA_MAX] = "max",
    [GDA_MIN] = "min", [GDA_AVG] = "avg",   [GDA_PREMUL_SUM] = "mulsum",
};

/* A label may have come over the network. */
#define NAME_IN(names, index)                                                                      \
    ((index) < sizeof(names) / sizeof *(names) && (names)[index] ? (names)[index] : "unknown")

struct gda_call_names gda_private_call_names(uint64_t label)
{
    unsigned func = GDA_LABEL_FUNC(label);
    bool reduces =
        func == GDA_FUNC_ALL_REDUCE || func == GDA_FUNC_REDUCE_SCATTER || func == GDA_FUNC_REDUCE;

    return (struct gda_call_names){
        .collective = gda_func_name(func) ? gda_func_name(func) : "unknown",
        .algorithm = NAME_IN(algorithm_names, GDA_LABEL_KERNEL(label)),
        .type = func == GDA_FUNC_BARRIER ? NULL : NAME_IN(type_names, GDA_LABEL_TYPE(label)),
        .op = reduces ? NAME_IN(op_names, GDA_LABEL_OP(label)) : NULL,
        .bytes = GDA_LABEL_BYTES(label),
    };
}

/* This rank's share of what the call must move within the team, whichever algorithm moves it. */
static uint64_t mapped_bytes(const struct gda_bootstrap *boot, enum gda_func func, uint64_t bytes)
{
    uint64_t members = (uint64_t)boot->members, to_others = bytes * (members - 1);

    switch (func) {
    case GDA_FUNC_ALL_TO_ALL: return to_others;
    case GDA_FUNC_ALL_GATHER:
    case GDA_FUNC_REDUCE_SCATTER: return to_others * (uint64_t)boot->size / members;
    case GDA_FUNC_ALL_REDUCE: return 2 * to_others / members;
    default: return to_others / members;
    }
}

/* Calls do not overlap, so only readers race with this. */
static void count(uint64_t *total, uint64_t bytes)
{
    __atomic_store_n(total, *total + bytes, __ATOMIC_RELAXED);
}

void gda_note_call(struct gda_collectives *state, struct gda_common *call, unsigned kernel,
                   uint64_t bytes)
{
    call->label = GDA_LABEL(call->func, call->type, call->op, kernel, bytes);
    call->trace = state->trace_ring;
    count(&state->bytes, bytes);
    count(&state->mapped_bytes, mapped_bytes(state->boot, call->func, bytes));
}

void gda_note_transfer(struct gda_collectives *state, const struct gda_listed *transfer)
{
    const struct gda_bootstrap *boot = state->boot;
    uint64_t bytes = transfer->count * GDA_SIZE_OF((gda_type)transfer->type);

    count(&state->bytes, bytes);
    if (!transfer->receive && transfer->peer != boot->rank &&
        boot->team_of[transfer->peer] == boot->team_of[boot->rank])
        count(&state->mapped_bytes, bytes);
}

void gda_note_bytes(struct gda_collectives *state, uint64_t bytes)
{
    count(&state->bytes, bytes);
}

static const uint64_t *words_of(const struct gda_collectives *state)
{
    return (const uint64_t *)state->activity.base;
}

void gda_collectives_activity(const struct gda_collectives *state, gda_activity *activity)
{
    const uint64_t *words = words_of(state);
    uint64_t last = 0, func = LOAD(words + GDA_ACTIVITY_TRANSFER);

    for (unsigned number = 0; number < GDA_RECENT_CALLS; number++) {
        uint64_t word = LOAD(words + GDA_ACTIVITY_CALL_AT(number));
        last = word > last ? word : last;
    }
    bool busy = last & GDA_BUSY;
    for (int member = 0; member < state->boot->members && last; member++)
        busy |= LOAD(words + GDA_ACTIVITY_WAITS + member) != 0;
    func = busy ? last % GDA_BUSY : func;
    activity->call = func ? gda_func_name((unsigned)func) : NULL;
    activity->started = last >> 8;
    activity->bytes = LOAD(&state->bytes);
    activity->finished = activity->started - busy;
}

void gda_activity_read(const struct gda_collectives *state, gda_activity *activity)
{
    uint64_t last = LOAD(words_of(state) + GDA_ACTIVITY_EXPERTS);
    bool busy = last & GDA_BUSY;

    gda_collectives_activity(state, activity);
    activity->call = busy ? gda_func_name((unsigned)(last % GDA_BUSY)) : activity->call;
    activity->started += last >> 8;
    activity->finished += (last >> 8) - busy;
}

void gda_progress_read(const struct gda_collectives *state, struct gda_progress *progress)
{
    const struct gda_host_control *host = state->control->own;
    gda_activity activity;

    gda_collectives_activity(state, &activity);
    *progress = (struct gda_progress){.mapped_bytes = LOAD(&state->mapped_bytes),
                                      .waited = LOAD(&host->waited)};
    for (unsigned slot = 0; slot < GDA_LATE_WAITS; slot++)
        progress->late_waits[slot] = LOAD(host->late_waits + slot);
    for (uint64_t age = 0; age < GDA_RECENT_CALLS && age < activity.started; age++) {
        uint64_t number = activity.started - age;
        const uint64_t *record = words_of(state) + GDA_ACTIVITY_CALL_AT(number);
        uint64_t label = LOAD(record + 1);
        if (LOAD(record) >> 8 != number)
            break; /* a later call has its place */
        progress->calls[age] = (struct gda_call_record){number, label};
    }
    progress->finished = activity.finished;
    progress->may_mask =
        LOAD(&state->masks) && LOAD(words_of(state) + GDA_ACTIVITY_EXPERTS) & GDA_BUSY;
}

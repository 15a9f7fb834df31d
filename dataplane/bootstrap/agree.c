/* Status all-reduce and all-gather over the exchange, so that all ranks succeed or all fail. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/system.h"
#include "dataplane/bootstrap/bootstrap.h"

#define FEW 256

struct outcome_record {
    uint16_t step, is_false;
    uint32_t status;
    uint64_t bytes; /* of the record that follows */
};

/* A pair holds a value and its complement, whose least gives the most. */
struct reduced_outcomes {
    uint64_t totals[GDA_TOTALS];
    uint64_t step_and_status[2], bytes[2], holds;
};

/* What a tree can carry along with the outcomes. Either may be NULL. */
struct extras {
    uint64_t *totals;
    struct gda_neighbor_gather *among;
};

static const char *step_name(uint32_t step)
{
    switch (step) {
    case GDA_STEP_CREATE: return "creating the communicator";
    case GDA_STEP_CONNECT: return "connecting to its peers";
    case GDA_STEP_SPLIT: return "splitting the communicator";
    case GDA_STEP_WINDOW: return "creating a window";
    case GDA_STEP_FREE: return "freeing a window";
    case GDA_STEP_DESTROY: return "destroying the communicator";
    case GDA_STEP_SUSPEND: return "suspending the communicator";
    case GDA_STEP_RESUME: return "resuming the communicator";
    default: return "in gda_comm_share";
    }
}

static gda_status may_call(const struct gda_bootstrap *boot, const void *buffer)
{
    if (!buffer)
        return gda_out_of_memory();
    if (boot->exchange_broken)
        return GDA_FAIL(GDA_ERR_ABORTED, "the exchange has failed before");
    if (boot->size > 1)
        gda_fail(GDA_OK, "the exchange's all_gather failed");
    return GDA_OK;
}

/* After a failure the ranks may be at different steps, so the exchange is not used again. */
static gda_status check_call(struct gda_bootstrap *boot, enum gda_step step, gda_status status)
{
    if (status == GDA_OK)
        return GDA_OK;
    boot->exchange_broken = true;
    return GDA_FAIL(status, "%s: %s", step_name(step), gda_last_error());
}

static gda_status collect(struct gda_bootstrap *boot, enum gda_step step, const void *mine,
                          size_t bytes, void *all)
{
    gda_status status = may_call(boot, all);

    if (status == GDA_OK && all && boot->size == 1)
        memcpy(all, mine, bytes);
    else if (status == GDA_OK)
        status = boot->exchange.all_gather(boot->exchange.context, mine, all, bytes, boot->timeout);
    return check_call(boot, step, status);
}

static gda_status compare(struct gda_bootstrap *boot, const struct outcome_record *outcomes,
                          char *why)
{
    int size = boot->size, failed = -1;

    for (int rank = size - 1; rank >= 0; rank--) {
        if (outcomes[rank].step != outcomes[0].step)
            return gda_fail(GDA_ERR_MISMATCH, "rank 0 is %s, but rank %d is %s",
                            step_name(outcomes[0].step), rank, step_name(outcomes[rank].step));
        if (outcomes[rank].status != GDA_OK)
            failed = rank;
    }
    for (int rank = 1; failed < 0 && rank < size; rank++)
        if (outcomes[rank].bytes != outcomes[0].bytes)
            return gda_fail(GDA_ERR_MISMATCH, "%s: rank 0 gives %llu bytes, but rank %d %llu",
                            step_name(outcomes[0].step), (unsigned long long)outcomes[0].bytes,
                            rank, (unsigned long long)outcomes[rank].bytes);
    if (failed < 0)
        return GDA_OK;

    /* A tree sends the others' zeros only once. */
    if (boot->rank != failed)
        memset(why, 0, GDA_ERROR_TEXT);
    char *reasons = calloc((size_t)size, GDA_ERROR_TEXT);
    gda_status status =
        collect(boot, (enum gda_step)outcomes[0].step, why, GDA_ERROR_TEXT, reasons);
    if (status == GDA_OK)
        status = gda_fail((gda_status)outcomes[failed].status, "rank %d: %.*s", failed,
                          GDA_ERROR_TEXT - 1, reasons + (size_t)failed * GDA_ERROR_TEXT);
    free(reasons);
    return status;
}

/* Gives GDA_PENDING unless all ranks have succeeded in the same step. Only their records tell more.
 */
static gda_status reduce_outcomes(struct gda_bootstrap *boot, struct outcome_record own,
                                  bool *holds, const struct extras *extras)
{
    uint64_t word = (uint64_t)own.step << 32 | own.status;
    struct reduced_outcomes all = {{0}, {word, ~word}, {own.bytes, ~own.bytes}, !own.is_false};
    uint64_t *totals = extras->totals;
    gda_status status = may_call(boot, &all);

    if (totals)
        memcpy(all.totals, totals, sizeof all.totals);
    if (status == GDA_OK)
        status = boot->tree->all_reduce(boot->exchange.context, (uint64_t *)&all, sizeof all / 8,
                                        own.status == GDA_OK ? extras->among : NULL, boot->timeout);
    GDA_TRY(check_call(boot, (enum gda_step)own.step, status));
    if (own.status != GDA_OK || all.step_and_status[0] != ~all.step_and_status[1] ||
        all.bytes[0] != ~all.bytes[1])
        return GDA_PENDING;
    if (totals)
        memcpy(totals, all.totals, sizeof all.totals);
    if (holds)
        *holds = all.holds;
    return GDA_OK;
}

static gda_status agree(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                        size_t bytes, bool *holds, struct extras extras)
{
    size_t size = (size_t)boot->size;
    struct outcome_record own = {(uint16_t)step, holds && !*holds, mine, bytes};
    char why[GDA_ERROR_TEXT] = {0};

    if (mine != GDA_OK)
        snprintf(why, sizeof why, "%s", gda_last_error());
    gda_status status = boot->tree ? reduce_outcomes(boot, own, holds, &extras) : GDA_PENDING;
    if (status == GDA_OK)
        return mine;

    /* A rank that has run out of memory should still be able to say so. */
    struct outcome_record few[FEW] = {{0}},
                          *outcomes = size <= FEW ? few : calloc(size, sizeof *outcomes);
    if (status == GDA_PENDING)
        status = collect(boot, step, &own, sizeof own, outcomes);
    if (status == GDA_OK)
        status = compare(boot, outcomes, why);
    else if (mine != GDA_OK && status != GDA_ERR_ABORTED) /* a peer's death is the root cause */
        status = gda_fail(mine, "%s", why);
    for (size_t rank = 0; holds && status == GDA_OK && rank < size; rank++)
        *holds &= !outcomes[rank].is_false;
    if (outcomes != few)
        free(outcomes);
    return status == GDA_OK ? mine : status;
}

static gda_status gather_some(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                              const void *record, size_t bytes, char **all, struct extras extras)
{
    char *records = mine == GDA_OK ? gda_sparse_alloc((size_t)boot->size, bytes) : NULL;

    if (extras.among)
        *extras.among = (struct gda_neighbor_gather){extras.among->ranks, extras.among->count,
                                                     record, records, bytes};
    gda_status status = agree(boot, step, mine == GDA_OK && !records ? gda_out_of_memory() : mine,
                              bytes, NULL, extras);
    if (status == GDA_OK && !extras.among)
        status = collect(boot, step, record, bytes, records);
    if (status == GDA_OK)
        *all = records;
    else
        gda_sparse_free(records);
    return status;
}

/* Short records are mostly alike, which a tree finds as the ranks agree. */
static gda_status gather_all(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                             const void *record, size_t bytes, char **all, bool *alike)
{
    bool fits = bytes < SIZE_MAX / (size_t)boot->size;
    char *records = mine == GDA_OK && fits ? malloc((size_t)boot->size * bytes + 1) : NULL;
    bool may_be_alike = boot->tree && bytes <= 16 && records;
    uint64_t range[GDA_TOTALS] = {0};

    if (may_be_alike)
        memcpy(range + 1, record, bytes);
    range[3] = ~range[1];
    range[4] = ~range[2];
    gda_status status = agree(boot, step, mine == GDA_OK && !records ? gda_out_of_memory() : mine,
                              bytes, NULL, (struct extras){.totals = range});
    *alike = may_be_alike && range[1] == ~range[3] && range[2] == ~range[4];
    if (status == GDA_OK && *alike)
        memcpy(records, record, bytes);
    else if (status == GDA_OK)
        status = collect(boot, step, record, bytes, records);
    if (status == GDA_OK)
        *all = records;
    else
        free(records);
    return status;
}

int gda_agreed_rank(void)
{
    const char *number = gda_last_error() + strlen("rank ");
    char *end = NULL;

    if (strncmp(gda_last_error(), "rank ", strlen("rank ")) != 0)
        return -1;
    long rank = strtol(number, &end, 10);
    return end != number && strncmp(end, ": ", 2) == 0 ? (int)rank : -1;
}

gda_status gda_agree_on(struct gda_bootstrap *boot, enum gda_step step, gda_status mine)
{
    return agree(boot, step, mine, 0, NULL, (struct extras){0});
}

gda_status gda_agree_if(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                        bool *holds)
{
    return agree(boot, step, mine, 0, holds, (struct extras){0});
}

gda_status gda_bootstrap_gather(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                                const void *record, size_t bytes, void *all)
{
    bool alike = false;

    GDA_TRY(gather_all(boot, step, mine, record, bytes, all, &alike));
    for (size_t rank = 1; alike && rank < (size_t)boot->size; rank++)
        memcpy(*(char **)all + rank * bytes, record, bytes);
    return GDA_OK;
}

gda_status gda_bootstrap_gather_alike(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const void *record, size_t bytes, void *all,
                                      int *count)
{
    bool alike = false;

    GDA_TRY(gather_all(boot, step, mine, record, bytes, all, &alike));
    *count = alike ? 1 : boot->size;
    return GDA_OK;
}

gda_status gda_bootstrap_gather_near(struct gda_bootstrap *boot, enum gda_step step,
                                     gda_status mine, const void *record, size_t bytes, void *all,
                                     uint64_t totals[GDA_TOTALS])
{
    struct gda_neighbor_gather near = {boot->near, .count = boot->near_count};

    return gather_some(boot, step, mine, record, bytes, all,
                       (struct extras){totals, boot->near_count < boot->size ? &near : NULL});
}

gda_status gda_bootstrap_gather_among(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const int *ranks, int count,
                                      const void *record, size_t bytes, void *all)
{
    struct gda_neighbor_gather among = {ranks, .count = count};

    return gather_some(boot, step, mine, record, bytes, all, (struct extras){.among = &among});
}

gda_status gda_bootstrap_gather_peers(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const void *record, size_t bytes, void *all)
{
    if (!boot->tree || boot->most_connected > boot->size / 2)
        return gather_some(boot, step, mine, record, bytes, all, (struct extras){0});
    return gda_bootstrap_gather_among(boot, step, mine, boot->peers, boot->connected, record, bytes,
                                      all);
}

gda_status gda_find_near(struct gda_bootstrap *boot, gda_status mine)
{
    int *near = boot->near = calloc((size_t)boot->size, sizeof *near);
    char why[GDA_ERROR_TEXT];

    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_status status = boot->tree ? may_call(boot, near) : GDA_OK;
    if (boot->tree && status == GDA_OK)
        status = boot->tree->classify(boot->exchange.context, gda_boot_id(), near, boot->timeout);
    GDA_TRY(check_call(boot, GDA_STEP_CREATE, status));
    for (int rank = 0, own = near ? near[boot->rank] : 0; near && rank < boot->size; rank++)
        if (near[rank] == own)
            near[boot->near_count++] = rank;
    int *shorter = near ? realloc(near, (size_t)boot->near_count * sizeof *near) : NULL;
    boot->near = shorter ? shorter : near;
    return mine != GDA_OK ? GDA_FAIL(mine, "%s", why) : boot->near ? GDA_OK : gda_out_of_memory();
}

/* One rank's run: it takes orders from the leader, tests its pairs, and returns the samples. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/bench/pairs/leader.h"
#include "ctrl/files/text.h"

struct pairs_run {
    const struct pairs_config *config;
    struct pairs_control control;
    struct pairs_tester tester;
    struct pairs_identity own;
    struct pairs_identity *started; /* every rank that was */
    int count;
    int32_t *ranks;  /* by member, in rising order */
    int32_t *rounds; /* likewise; only the leader's counts */
    struct pairs_leader leader;
    gda_status opened; /* of the leader */
    char refusal[GDA_ERROR_TEXT];
};

static int by_rank(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* -1 for a rank that has died. */
static int member_of(const struct pairs_run *run, int32_t rank)
{
    const int32_t *found =
        bsearch(&rank, run->ranks, (size_t)run->control.members, sizeof rank, by_rank);

    return found ? (int)(found - run->ranks) : -1;
}

/* All ranks take each step together. So setting up disturbs no measurement, and no thread frees GPU
 * memory, which waits for the process's kernels, while those wait for each other. */
static gda_status run_round(struct pairs_run *run, struct pairs_order order,
                            struct pairs_sample *sample)
{
    gda_exchange exchange;
    char why[GDA_ERROR_TEXT];

    if (order.peer >= 0) {
        GDA_TRY(control_open_pair(&run->control, member_of(run, order.peer), &exchange));
        tester_connect(&run->tester, order, exchange, sample);
    }
    gda_status status = control_barrier(&run->control);
    if (status == GDA_OK) {
        tester_measure(&run->tester);
        status = control_barrier(&run->control);
    }
    snprintf(why, sizeof why, "%s", gda_last_error());
    tester_disconnect(&run->tester);
    return status == GDA_OK ? status : gda_fail(status, "%s", why);
}

static gda_status scatter(struct pairs_run *run, struct pairs_order own[PAIRS_BATCH])
{
    size_t bytes = PAIRS_BATCH * sizeof *own;

    if (run->control.member)
        return control_trade(&run->control, 0, own, bytes);
    for (int member = run->control.members; member-- > 0;) {
        memcpy(own, run->leader.orders[run->ranks[member]], bytes);
        if (member)
            GDA_TRY(control_trade(&run->control, member, own, bytes));
    }
    return GDA_OK;
}

static gda_status gather(struct pairs_run *run, struct pairs_sample own[PAIRS_BATCH])
{
    size_t bytes = PAIRS_BATCH * sizeof *own;

    if (run->control.member)
        return control_trade(&run->control, 0, own, bytes);
    memcpy(run->leader.samples[run->own.rank], own, bytes);
    for (int member = 1; member < run->control.members; member++)
        GDA_TRY(
            control_trade(&run->control, member, run->leader.samples[run->ranks[member]], bytes));
    leader_record(&run->leader);
    return GDA_OK;
}

static gda_status run_batch(struct pairs_run *run, int rounds)
{
    struct pairs_order orders[PAIRS_BATCH] = {0};
    struct pairs_sample samples[PAIRS_BATCH];

    memset(samples, 0, sizeof samples);
    GDA_TRY(scatter(run, orders));
    GDA_TRY(control_barrier(&run->control));
    for (int round = 0; round < rounds; round++)
        GDA_TRY(run_round(run, orders[round], &samples[round]));
    return gather(run, samples);
}

/* A rank that takes over from a dead leader begins the survey anew. */
static void lead(struct pairs_run *run)
{
    if (!run->leader.config) {
        run->opened = leader_open(&run->leader, run->config, run->started, run->count);
        snprintf(run->refusal, sizeof run->refusal, "%s", gda_last_error());
    }
    for (int rank = 0; run->opened == GDA_OK && rank < run->leader.pairs.ranks; rank++) {
        char *error = run->leader.pairs.each[rank].is.error;
        if (!*error && member_of(run, rank) < 0)
            text_append(error, PAIRS_WHY, "it died or was cut off during the run");
    }
}

static gda_status run_batches(struct pairs_run *run)
{
    bool leads = run->control.member == 0;

    GDA_TRY(control_share(&run->control, &run->own.rank, sizeof *run->ranks, run->ranks));
    if (leads)
        lead(run);
    for (;;) {
        int32_t rounds = leads && run->opened == GDA_OK ? leader_plan(&run->leader) : 0;
        GDA_TRY(control_share(&run->control, &rounds, sizeof rounds, run->rounds));
        if (!run->rounds[0])
            return GDA_OK;
        GDA_TRY(run_batch(run, run->rounds[0]));
    }
}

/* The ranks keep the numbers that they would have had with every host alive. */
static gda_status introduce(struct pairs_run *run, const struct identity *identity,
                            const gda_job_options *job)
{
    struct pairs_identity *absent = NULL;
    int missing = 0;

    GDA_TRY(pairs_absent_ranks(&absent, &missing));
    run->own.rank = identity->rank;
    for (int i = 0; i < missing; i++)
        run->own.rank += absent[i].rank <= run->own.rank;
    free(absent);
    gethostname(run->own.host, sizeof run->own.host - 1);
    tester_open(&run->tester, job, identity->local_rank, &run->own);

    run->count = identity->size;
    run->started = calloc((size_t)run->count, sizeof *run->started);
    run->ranks = calloc((size_t)run->count, sizeof *run->ranks);
    run->rounds = calloc((size_t)run->count, sizeof *run->rounds);
    if (!run->started || !run->ranks || !run->rounds)
        return gda_out_of_memory();
    return control_share(&run->control, &run->own, sizeof run->own, run->started);
}

/* Only the leader fails for a finding, so that it is said once, and after the results. */
static gda_status take_part(struct pairs_run *run)
{
    for (gda_status status; (status = run_batches(run)) != GDA_OK;)
        GDA_TRY(control_shrink(&run->control, status));
    if (run->opened != GDA_OK)
        return gda_fail(run->opened, "%s", run->refusal);
    return run->control.member ? GDA_OK : leader_report(&run->leader);
}

gda_status pairs_run_rank(const struct bench_config *config, const gda_job_options *given,
                          bool *joined)
{
    struct pairs_run run = {(const struct pairs_config *)config, .tester.run.config = config};
    gda_job_options job = *given;
    struct identity identity;
    char why[GDA_ERROR_TEXT];

    settings_from_defaults(&job);
    GDA_TRY(identity_find(&job, &identity));
    GDA_TRY(control_join(&run.control, &identity, &job));
    *joined = true;
    gda_status status = introduce(&run, &identity, &job);
    if (status == GDA_OK)
        status = take_part(&run);
    snprintf(why, sizeof why, "%s", gda_last_error());
    leader_close(&run.leader);
    tester_close(&run.tester);
    control_leave(&run.control);
    free(run.started);
    free(run.ranks);
    free(run.rounds);
    return status == GDA_OK ? status : gda_fail(status, "%s", why);
}

/* Opens the survey and the files, shows the progress, and ends with the report. */
#include "cli/bench/pairs/leader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/bench/pairs/findings.h"
#include "cli/common/print.h"

/* Between two lines of progress, where they cannot overwrite each other. */
#define PROGRESS_PERIOD (10 * GDA_SECOND)

static gda_status open_survey(struct pairs *pairs, const struct pairs_identity *present, int count)
{
    struct pairs_identity *absent = NULL;
    int missing = 0;

    GDA_TRY(pairs_absent_ranks(&absent, &missing));
    struct pairs_identity *all = calloc((size_t)count + (size_t)missing, sizeof *all);
    gda_status status = all ? GDA_OK : gda_out_of_memory();
    for (int i = 0; status == GDA_OK && i < count + missing; i++) {
        const struct pairs_identity *one = i < count ? &present[i] : &absent[i - count];
        if (one->rank < count + missing)
            all[one->rank] = *one;
        else
            status = gda_fail(GDA_ERR_MISMATCH, "the ranks were told of different dead hosts");
    }
    if (status == GDA_OK)
        status = pairs_open(pairs, all, count + missing);
    free(absent);
    free(all);
    return status;
}

gda_status leader_open(struct pairs_leader *leader, const struct pairs_config *config,
                       const struct pairs_identity *present, int count)
{
    struct pairs *pairs = &leader->pairs;

    leader->config = config;
    leader->said_at = gda_now();
    *pairs = (struct pairs){config->minimum, .by_rails = config->rails};
    GDA_TRY(open_survey(pairs, present, count));
    leader->orders = arena_alloc(&pairs->arena, (size_t)pairs->ranks * sizeof *leader->orders);
    leader->samples = arena_alloc(&pairs->arena, (size_t)pairs->ranks * sizeof *leader->samples);
    if (!leader->orders || !leader->samples)
        return gda_out_of_memory();
    GDA_TRY(pairs_read_baseline(config, pairs));
    GDA_TRY(bench_file_open(&leader->json, config->bench.output));
    return bench_file_open(&leader->plot, config->bench.plot);
}

static void clear_progress(struct pairs_leader *leader)
{
    if (leader->progress_shown)
        fputs("\r\033[K", stderr);
    leader->progress_shown = false;
}

static void show_progress(struct pairs_leader *leader, int rounds)
{
    const struct pairs *pairs = &leader->pairs;
    bool terminal = isatty(STDERR_FILENO);

    clear_progress(leader);
    if (!rounds || (!terminal && gda_now() - leader->said_at < PROGRESS_PERIOD))
        return;
    if (pairs->pass)
        fprintf(stderr, "gdactl: testing suspects again, pass %d%s", pairs->pass,
                terminal ? "" : "\n");
    else
        fprintf(stderr, "gdactl: testing pairs, %d of %d rounds done%s", pairs->round - rounds,
                pairs_rounds(pairs), terminal ? "" : "\n");
    leader->progress_shown = terminal;
    leader->said_at = gda_now();
}

int leader_plan(struct pairs_leader *leader)
{
    int rounds = pairs_plan(&leader->pairs, leader->orders);

    show_progress(leader, rounds);
    gda_sleep(leader->pairs.pause);
    return rounds;
}

void leader_record(struct pairs_leader *leader)
{
    for (int round = 0; round < PAIRS_BATCH; round++) {
        for (int rank = 0; rank < leader->pairs.ranks; rank++) {
            int peer = leader->orders[rank][round].peer;
            if (peer > rank)
                pairs_record(&leader->pairs, (struct pairs_ends){rank, peer},
                             &leader->samples[rank][round], &leader->samples[peer][round]);
        }
    }
}

static gda_status write_results(struct pairs_leader *leader, const struct pairs_findings *found)
{
    bool json = leader->config->bench.json;
    json_t *document = json || leader->json.file ? pairs_json(found) : NULL;
    gda_status status = GDA_OK;

    if (!json)
        pairs_print_table(found);
    if (!json && leader->json.file)
        cli_print_line(stdout, "JSON written to %s", leader->json.path);
    if (!json && leader->plot.file)
        cli_print_line(stdout, "Heat map written to %s", leader->plot.path);
    if ((json && cli_print_json(json_incref(document), CLI_OK) != CLI_OK) || fflush(stdout) != 0)
        status = gda_fail_errno("cannot write the results to stdout");
    if (leader->json.file)
        status = bench_file_close_json(&leader->json, document, status);
    if (leader->plot.file) {
        pairs_draw_heat_map(leader->plot.file, found);
        status = bench_file_close(&leader->plot, status);
    }
    json_decref(document);
    return status;
}

gda_status leader_report(struct pairs_leader *leader)
{
    struct pairs_findings found = {leader->config, .pairs = &leader->pairs};

    GDA_TRY(pairs_find(&found, &leader->pairs.arena));
    GDA_TRY(write_results(leader, &found));
    return *found.failure ? gda_fail(GDA_ERR_UNSUPPORTED, "%s", found.failure) : GDA_OK;
}

void leader_close(struct pairs_leader *leader)
{
    clear_progress(leader);
    bench_file_discard(&leader->json);
    bench_file_discard(&leader->plot);
    pairs_close(&leader->pairs);
}

/* Computes a run's figures, and sends each row to the table, the JSON and the plot. */
#include "cli/bench/report.h"

#include <stdlib.h>
#include <string.h>

double bench_bandwidth(const struct bench_row *row, int placement)
{
    double micros = row->timings[placement].micros;
    return micros > 0 ? (double)row->size / micros / 1e3 : 0;
}

double bench_bus_bandwidth(const struct bench_row *row, int placement)
{
    return bench_bandwidth(row, placement) * row->bus;
}

double bench_average_bus_bandwidth(const struct bench_run *run)
{
    const struct bench_report *report = run->report;
    double sum = 0;

    for (size_t i = 0; i < report->count; i++)
        sum += bench_bus_bandwidth(&report->rows[i], 0) + bench_bus_bandwidth(&report->rows[i], 1);
    return report->count ? sum / 2 / (double)report->count : 0;
}

double bench_rate(const struct bench_row *row)
{
    return row->timings[0].micros > 0 ? 1 / row->timings[0].micros : 0;
}

double bench_copy_share(const struct bench_run *run, const struct bench_row *row)
{
    double micros = row->timings[0].micros;
    return micros > 0 ? row->moved * 1e6 / micros / run->copy_rate : 0;
}

int bench_gpu_sharers(const struct bench_run *run, int rank)
{
    const gda_gpu_info *own = &run->devices[rank].info;
    int sharers = 0;

    for (const struct bench_device *each = run->devices; each < run->devices + run->ranks; each++)
        sharers += each->gpu >= 0 && memcmp(each->info.uuid, own->uuid, sizeof own->uuid) == 0;
    return sharers;
}

const char *bench_row_redop(const struct bench_row *row)
{
    return row->op < 0 ? "none" : bench_redop_names[row->op];
}

gda_status bench_report_open(struct bench_run *run)
{
    if (run->rank != 0)
        return GDA_OK;
    run->report = calloc(1, sizeof *run->report);
    if (!run->report)
        return gda_out_of_memory();
    run->report->started = time(NULL);
    GDA_TRY(bench_file_open(&run->report->json, run->config->output));
    return bench_file_open(&run->report->plot, run->config->plot);
}

void bench_report_header(struct bench_run *run)
{
    if (run->report && !run->config->json)
        bench_table_header(run);
    fflush(stdout);
}

gda_status bench_report_row(struct bench_run *run, const struct bench_row *row)
{
    struct bench_report *report = run->report;

    if (!report)
        return GDA_OK;
    /* An endless run has no footer to keep them for. */
    if (!run->config->cycles)
        report->count = 0;
    struct bench_row *rows = reallocarray(report->rows, report->count + 1, sizeof *rows);
    if (!rows)
        return gda_out_of_memory();
    report->rows = rows;
    rows[report->count++] = *row;
    if (!run->config->json)
        bench_table_row(run, row);
    fflush(stdout);
    return GDA_OK;
}

gda_status bench_report_close(struct bench_run *run, const char *error)
{
    struct bench_report *report = run->report;
    gda_status status = GDA_OK;

    if (!report)
        return GDA_OK;
    if (!error && !report->count) {
        error = "nothing was measured";
        status = gda_fail(GDA_ERR_INVALID, "%s", error);
    }
    if (!error && !run->config->json)
        bench_table_footer(run);

    json_t *document =
        report->json.file || run->config->json ? bench_json_document(run, error) : NULL;
    if ((run->config->json && !bench_write_json(stdout, document)) || fflush(stdout) != 0 ||
        ferror(stdout))
        status = gda_fail(GDA_ERR_SYSTEM, "cannot write the results to stdout");
    if (report->json.file)
        status = bench_file_close_json(&report->json, document, status);
    /* A run that failed leaves no image. */
    if (error) {
        bench_file_discard(&report->plot);
    } else if (report->plot.file) {
        bench_plot(report->plot.file, run);
        status = bench_file_close(&report->plot, status);
    }
    json_decref(document);
    free(report->rows);
    free(report);
    run->report = NULL;
    return status;
}

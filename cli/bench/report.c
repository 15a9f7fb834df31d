/* Computes a run's figures, and sends each row to the table, the JSON and the plot. */
#include "cli/bench/report.h"

#include <errno.h>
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
    return run->report->rows ? run->report->bus_sum / 2 / (double)run->report->rows : 0;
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

    for (const struct bench_device *other = run->devices; other < run->devices + run->ranks;
         other++)
        sharers += other->gpu >= 0 && memcmp(other->info.uuid, own->uuid, sizeof own->uuid) == 0;
    return sharers;
}

const char *bench_row_redop(const struct bench_row *row)
{
    return row->op < 0 ? "none" : bench_redop_names[row->op];
}

/* x.json is followed by x.1.json, x.2.json and so on. */
static gda_status open_new_file(struct bench_file *made, const char *path)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');
    size_t stem = dot && dot != name ? (size_t)(dot - path) : strlen(path);

    errno = *name ? ENAMETOOLONG : EISDIR;
    if (!*name || strlen(path) + 16 > sizeof made->path)
        return gda_fail_errno("cannot write '%s'", path);
    snprintf(made->path, sizeof made->path, "%s", path);
    for (unsigned number = 1;; number++) {
        made->file = fopen(made->path, "wxe");
        if (made->file)
            return GDA_OK;
        if (errno != EEXIST)
            return gda_fail_errno("cannot write '%s'", made->path);
        snprintf(made->path, sizeof made->path, "%.*s.%u%s", (int)stem, path, number, path + stem);
    }
}

gda_status bench_report_open(struct bench_run *run)
{
    if (run->rank != 0)
        return GDA_OK;
    run->report = calloc(1, sizeof *run->report);
    if (!run->report)
        return gda_out_of_memory();
    run->report->started = time(NULL);
    run->report->results = json_array();
    if (run->config->output)
        GDA_TRY(open_new_file(&run->report->json, run->config->output));
    return run->config->plot ? open_new_file(&run->report->plot, run->config->plot) : GDA_OK;
}

void bench_report_header(struct bench_run *run)
{
    if (run->report && !run->config->json)
        bench_table_header(run);
    fflush(stdout);
}

static void keep_row(struct bench_report *report, const struct bench_row *row)
{
    struct bench_row *all = reallocarray(report->all, report->rows + 1, sizeof *all);

    report->short_of_memory |= !all;
    if (all) {
        all[report->rows] = *row;
        report->all = all;
    }
}

void bench_report_row(struct bench_run *run, const struct bench_row *row)
{
    struct bench_report *report = run->report;

    if (!report)
        return;
    if (report->plot.file)
        keep_row(report, row);
    report->rows++;
    report->bus_sum += bench_bus_bandwidth(row, 0) + bench_bus_bandwidth(row, 1);
    report->last = *row;
    if (report->json.file || run->config->json)
        json_array_append_new(report->results, bench_json_row(run, row));
    if (!run->config->json)
        bench_table_row(run, row);
    fflush(stdout);
}

static bool dump(const json_t *document, FILE *file)
{
    return document && json_dumpf(document, file, JSON_INDENT(2) | JSON_REAL_PRECISION(7)) == 0 &&
           fputc('\n', file) != EOF;
}

/* A run that failed leaves no image. */
static gda_status close_plot(const struct bench_run *run, bool failed)
{
    struct bench_file *plot = &run->report->plot;

    if (failed || run->report->short_of_memory) {
        fclose(plot->file);
        remove(plot->path);
        return failed ? GDA_OK : gda_out_of_memory();
    }
    bench_plot(plot->file, run);
    bool whole = !ferror(plot->file);
    return fclose(plot->file) == 0 && whole ? GDA_OK
                                            : gda_fail_errno("cannot write '%s'", plot->path);
}

gda_status bench_report_close(struct bench_run *run, const char *error)
{
    struct bench_report *report = run->report;
    gda_status status = GDA_OK;

    if (!report)
        return GDA_OK;
    if (!error && !report->rows) {
        error = "nothing was measured";
        status = gda_fail(GDA_ERR_INVALID, "%s", error);
    }
    if (!error && !run->config->json)
        bench_table_footer(run);

    json_t *document =
        report->json.file || run->config->json ? bench_json_document(run, error) : NULL;
    if ((run->config->json && !dump(document, stdout)) || fflush(stdout) != 0 || ferror(stdout))
        status = gda_fail(GDA_ERR_SYSTEM, "cannot write the results to stdout");
    if (report->json.file) {
        bool whole = dump(document, report->json.file);
        if (fclose(report->json.file) != 0 || !whole)
            status = gda_fail_errno("cannot write '%s'", report->json.path);
    }
    if (report->plot.file && close_plot(run, error != NULL) != GDA_OK)
        status = GDA_ERR_SYSTEM;
    free(report->all);
    json_decref(document);
    json_decref(report->results);
    free(report);
    run->report = NULL;
    return status;
}

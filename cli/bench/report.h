/* The figures of a run, and the two forms that they are written in. */
#pragma once

#include <time.h>

#include "cli/bench/bench.h"
#include "cli/bench/files.h"

struct bench_report {
    struct bench_file json, plot;
    time_t started;
    struct bench_row *rows;
    size_t count;
};

/* In GB/s. */
double bench_bandwidth(const struct bench_row *row, int placement);
double bench_bus_bandwidth(const struct bench_row *row, int placement);
double bench_average_bus_bandwidth(const struct bench_run *run);
/* Operations a microsecond, which is millions a second. */
double bench_rate(const struct bench_row *row);
/* The part of the copy rate that the row reached, where 1 is all of it. */
double bench_copy_share(const struct bench_run *run, const struct bench_row *row);
/* The ranks on this rank's GPU, itself included. */
int bench_gpu_sharers(const struct bench_run *run, int rank);

void bench_table_header(const struct bench_run *run);
void bench_table_row(const struct bench_run *run, const struct bench_row *row);
void bench_table_footer(const struct bench_run *run);

const char *bench_row_redop(const struct bench_row *row);

void bench_plot(FILE *file, const struct bench_run *run);

json_t *bench_json_document(const struct bench_run *run, const char *error);

/* A table whose columns fit their text. Its rows are given twice: to measure, then to print. */
#ifndef CLI_JOB_GRID_H
#define CLI_JOB_GRID_H

#include <stdbool.h>

/* Starts as zero. */
struct grid {
    int widths[12], column;
    bool printing;
};

__attribute__((format(printf, 2, 3))) void grid_cell(struct grid *grid, const char *format, ...);
__attribute__((format(printf, 2, 3))) void grid_last(struct grid *grid, const char *format, ...);

/* A whole row, with tabs between its cells. */
void grid_heading(struct grid *grid, const char *cells);

#endif
